"""RFA as a layer, with the paper's starting values, for any framework."""

from typing import Any, ClassVar, Unpack

from arrayattn._calls.options import TINY, choice, flag, number
from arrayattn._mechanisms.dynamics import (
    Dynamics,
    constrain_heads,
    rfa_dynamics,
    unconstrain_dynamics,
)
from arrayattn._mechanisms.rfa import WEIGHTS, rfa_attention
from arrayattn._routing.dispatch import backend_of
from arrayattn.layers._base import (
    BoundCall,
    Layer,
    Shared,
    Window,
    call_options,
    checked_window,
    shows_shared,
)
from arrayattn.layers._inputs import Inputs
from arrayattn_backends.problems import Array

_DAMPING = 0.05
_RAW = [f"raw_{name}" for name in Dynamics._fields]


class RFA(Layer):
    """Robust Filter Attention, starting from `rfa_dynamics(coupled=False)`.

    It learns the noise, ν and τ through `constrain_dynamics`, and ω and μ on request. For
    ablations, `rotate=False` sets ω = 0 and `decay=False` sets μ = 0. The starting values suit time
    gaps near 1, so set `time_scale` to a typical gap of your `times`.
    """

    _name = "rfa"
    _call_options = call_options(rfa_attention)
    takes_times = knows_positions = reads_positions = True
    _coupled: ClassVar[bool] = False

    @shows_shared
    def __init__(
        self,
        width: int,
        heads: int,
        *,
        window: Window = None,
        damping: float = _DAMPING,
        weight: str = "student",
        rotate_values: bool = True,
        rotate: bool = True,
        decay: bool = True,
        learn_omega: bool = False,
        learn_mu: bool = False,
        time_scale: float = 1.0,
        **shared: Unpack[Shared],
    ) -> None:
        super().__init__(width, heads, "qkv", **shared)
        if self.head_width % 4:
            raise ValueError(f"RFA needs a head_width that 4 divides, not {self.head_width}")
        if flag("learn_omega", learn_omega) > flag("rotate", rotate):
            raise ValueError("learn_omega=True contradicts rotate=False")
        if flag("learn_mu", learn_mu) > flag("decay", decay):
            raise ValueError("learn_mu=True contradicts decay=False")
        if damping != _DAMPING and not decay:
            raise ValueError(f"damping={damping} contradicts decay=False")
        # Not `weight`: initialisers and quantisers take an attribute of that name for an array.
        self.window, self._weighting = checked_window(window), choice("weight", weight, WEIGHTS)
        self.rotate_values, self.learn_mu = flag("rotate_values", rotate_values), bool(learn_mu)
        self.time_scale = number("time_scale", time_scale, above=TINY)

        start = rfa_dynamics(
            heads,
            self.head_width,
            coupled=self._coupled,
            damping=damping,
            undamped_heads=None if decay else heads,
        )
        raw = unconstrain_dynamics(start._replace(omega=start.omega * bool(rotate)))
        on_request = {"omega": learn_omega, "mu": learn_mu}
        for name, field in raw._asdict().items():
            self._add_array(f"raw_{name}", field, learned=bool(on_request.get(name, True)))

    def dynamics(self) -> Dynamics:
        """The current dynamics, per unit of `time_scale`."""
        omega, scalars = self._omega(), [getattr(self, name) for name in _RAW[1:]]
        return constrain_heads(backend_of(omega=omega).xp, omega, *scalars)

    def dynamics_parameters(self) -> list[Array]:
        """The learned noise and decay parameters, which the paper gives their own optimiser."""
        names = Dynamics._fields[1 if self.learn_mu else 2 :]
        return [getattr(self, f"raw_{name}") for name in names]

    def _call(self, q: Array, k: Array, v: Array, inputs: Inputs) -> BoundCall:
        dynamics, unit = self._once_a_sequence(inputs, _RAW, self.dynamics), self.time_scale
        if inputs.times is not None and unit != 1:
            # Slowing the rates equals dividing the times, and leaves large times exact.
            omega, mu, sigma2, *rest = dynamics
            dynamics = Dynamics(omega / unit, mu / unit, sigma2 / unit, *rest)
        options: dict[str, Any] = {
            "times": inputs.times,
            "weight": self._weighting,
            "rotate_values": self.rotate_values,
            "window": self.window,
        }
        if inputs.query_times is not None:
            options["query_times"] = inputs.query_times
        return BoundCall(rfa_attention, (q, k, v, dynamics), options)


class SCRFA(RFA):
    """Spectrally coupled RFA: each head has its own band of frequencies, and decays to match."""

    _name = "sc-rfa"
    _coupled = True
