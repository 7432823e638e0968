"""Each mechanism but RFA as a layer, with the papers' starting values, for any framework."""

from collections.abc import Callable
from typing import Unpack

import numpy as np

from arrayattn._calls.options import TINY, choice, count, flag, number
from arrayattn._engines.arrays import cast
from arrayattn._mechanisms.agf import Basis, agf_attention, jacobi_pair
from arrayattn._mechanisms.linear import linear_attention
from arrayattn._mechanisms.orthogonality import agf_orthogonality
from arrayattn._mechanisms.rotary import PAIRINGS, rope_in_layer
from arrayattn._mechanisms.rpc import MOST_ITERATIONS, RULES, rpc_attention
from arrayattn._mechanisms.scaled import scaled_attention
from arrayattn._mechanisms.softmax import alibi_slopes, softmax_attention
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
from arrayattn.layers._positions import ALIBI_RULES, by_pair, whole_positions
from arrayattn_backends.problems import Array


class Softmax(Layer):
    """Softmax attention. `symmetric` uses the keys as queries, as SymViT does."""

    _name = "softmax"
    _call_options = call_options(softmax_attention)

    @shows_shared
    def __init__(
        self,
        width: int,
        heads: int,
        *,
        window: Window = None,
        symmetric: bool = False,
        **shared: Unpack[Shared],
    ) -> None:
        letters = "kv" if flag("symmetric", symmetric) else "qkv"
        super().__init__(width, heads, letters, **shared)
        self.window = checked_window(window)

    def _call(self, q: Array, k: Array, v: Array, inputs: Inputs) -> BoundCall:
        return BoundCall(softmax_attention, (q, k, v), {"window": self.window})


class RoPE(Layer):
    """Softmax attention with `rope` on queries and keys, at times / time_scale if given."""

    _name = "rope"
    _call_options = call_options(softmax_attention) - {"query_start"}
    takes_times = knows_positions = reads_positions = True

    @shows_shared
    def __init__(
        self,
        width: int,
        heads: int,
        *,
        window: Window = None,
        base: float = 10000.0,
        pairing: str = "halves",
        time_scale: float = 1.0,
        **shared: Unpack[Shared],
    ) -> None:
        super().__init__(width, heads, "qkv", **shared)
        if self.head_width % 2:
            raise ValueError(f"RoPE needs an even head_width, not {self.head_width}")
        self.window, self.base = checked_window(window), number("base", base, above=TINY)
        self.pairing = choice("pairing", pairing, PAIRINGS)
        self.time_scale = number("time_scale", time_scale, above=TINY)

    def _call(self, q: Array, k: Array, v: Array, inputs: Inputs) -> BoundCall:
        queries, keys, key_mask = q.shape[2], k.shape[2], inputs.key_mask
        if inputs.times is None:
            stop = inputs.start + keys
            q, k = self._turn_up_to(stop, q), self._turn_up_to(stop, k)
            return BoundCall(softmax_attention, (q, k, v), {"window": self.window})

        k = self._turn(k, inputs.times, key_mask, self.time_scale)
        if inputs.query_times is not None:
            q = self._turn(q, inputs.query_times, None, self.time_scale)
        elif queries <= keys:
            last = (..., slice(keys - queries, None))
            key_mask = None if key_mask is None else key_mask[last]
            q = self._turn(q, inputs.times[last], key_mask, self.time_scale)
        else:
            raise ValueError(f"{queries} queries cannot take {keys} keys' times: give query_times")
        return BoundCall(softmax_attention, (q, k, v), {"window": self.window})

    def _turn_up_to(self, stop: int, x: Array) -> Array:
        backend, start = backend_of(x=x), stop - x.shape[2]
        # As an array, since a compiler would trace again for each new option.
        positions = backend.xp.arange(start, stop, device=backend.device(x)) if start else None
        return self._turn(x, positions, None, 1.0)

    def _turn(self, x: Array, times: Array | None, key_mask: Array | None, unit: float) -> Array:
        return rope_in_layer(
            x, times=times, key_mask=key_mask, time_scale=unit, base=self.base, pairing=self.pairing
        )


class ALiBi(Layer):
    """Softmax attention less a fixed slope per head times the distance."""

    _name = "alibi"
    _call_options = call_options(softmax_attention)
    knows_positions = reads_positions = True
    slopes: Array

    @shows_shared
    def __init__(
        self, width: int, heads: int, *, window: Window = None, **shared: Unpack[Shared]
    ) -> None:
        super().__init__(width, heads, "qkv", **shared)
        self.window = checked_window(window)
        self._add_array("slopes", alibi_slopes(heads), learned=False)

    def _call(self, q: Array, k: Array, v: Array, inputs: Inputs) -> BoundCall:
        options = {"alibi": self.slopes, "window": self.window}
        return BoundCall(softmax_attention, (q, k, v), options)

    def _at_positions(self, call: BoundCall, positions: Array) -> BoundCall:
        rule = ALIBI_RULES["softcap" in call.options, "bias" in call.options]
        return BoundCall(rule, call.args, call.options | {"times": positions})


class Linear(Layer):
    """Linear attention."""

    _name = "linear"
    _call_options = call_options(linear_attention)

    @shows_shared
    def __init__(self, width: int, heads: int, **shared: Unpack[Shared]) -> None:
        super().__init__(width, heads, "qkv", **shared)

    def _call(self, q: Array, k: Array, v: Array, inputs: Inputs) -> BoundCall:
        return BoundCall(linear_attention, (q, k, v), {})


class RPC(Layer):
    """RPC-Attention. The paper runs 4 or 6 iterations in the first layer alone, or 2 in all."""

    _name = "rpc"
    _call_options = call_options(rpc_attention)

    @shows_shared
    def __init__(
        self,
        width: int,
        heads: int,
        *,
        iterations: int = 4,
        lam: float = 4.0,
        rule: str = "released",
        **shared: Unpack[Shared],
    ) -> None:
        super().__init__(width, heads, "kv", **shared)
        self.iterations = count("iterations", iterations, most=MOST_ITERATIONS)
        self.lam, self.rule = number("lam", lam, least=0), choice("rule", rule, RULES)

    def _call(self, q: Array, k: Array, v: Array, inputs: Inputs) -> BoundCall:
        options = {"iterations": self.iterations, "lam": self.lam, "rule": self.rule}
        return BoundCall(rpc_attention, (k, v), options)


class Scaled(Layer):
    """Scaled Attention, starting from s = 0.

    It learns one s a head or, given a `length`, a matrix S a head for up to that many tokens.
    """

    _name = "scaled"
    _call_options = call_options(scaled_attention)
    s: Array

    @shows_shared
    def __init__(
        self,
        width: int,
        heads: int,
        *,
        length: int | None = None,
        symmetric: bool = False,
        **shared: Unpack[Shared],
    ) -> None:
        letters = "kv" if flag("symmetric", symmetric) else "qkv"
        super().__init__(width, heads, letters, **shared)
        self.length = None if length is None else count("length", length)
        self.reads_positions = length is not None
        self._reads_absolute_positions = self._has_position_table = self.reads_positions
        shape = (heads,) if length is None else (heads, length, length)
        self._add_array("s", np.broadcast_to(0.0, shape), learned=True)

    def _call(self, q: Array, k: Array, v: Array, inputs: Inputs) -> BoundCall:
        s, stop = self.s, inputs.start + k.shape[2]
        if self.length is not None:
            if stop > self.length:
                raise ValueError(f"this layer's S has length {self.length}, not enough for {stop}")
            s = s[:, :stop, :stop]
        return BoundCall(scaled_attention, (q, k, v, s), {})

    def _at_positions(self, call: BoundCall, positions: Array) -> BoundCall:
        backend, size = backend_of(s=self.s), self.s.shape[1]
        xp, at = backend.xp, whole_positions("Scaled", positions, call.options["key_mask"])
        # An impossible position reads the NaN that follows S.
        flat = xp.reshape(self.s, (self.heads, -1))
        flat = xp.concat([flat, xp.zeros_like(flat[:, :1]) + xp.nan], axis=1)
        fits = (at >= 0) & (at < size)
        entries = at[:, :, None] * size + at[:, None, :]
        s = by_pair(flat, xp.where(fits[:, :, None] & fits[:, None, :], entries, size * size))
        return call._replace(args=(*call.args[:3], s))


class AGF(Layer):
    """Attentive Graph Filter. theta_0 is 1 unless learned, and the other terms start at 0."""

    _name = "agf"
    _call_options = call_options(agf_attention)
    reads_input = True
    raw_theta: Array
    s_proj: Callable[[Array], Array]

    @shows_shared
    def __init__(
        self,
        width: int,
        heads: int,
        *,
        order: int = 4,
        basis: Basis = "legendre",
        learn_theta0: bool = False,
        **shared: Unpack[Shared],
    ) -> None:
        super().__init__(width, heads, "uskv", **shared)
        self.order, self.learn_theta0 = count("order", order), flag("learn_theta0", learn_theta0)
        jacobi_pair(basis, order)
        self.basis = basis if isinstance(basis, str) else (basis[0], basis[1])
        self._add_array("raw_theta", np.zeros(order + self.learn_theta0), learned=True)

    def theta(self) -> Array:
        """The (order + 1,) coefficients, each learned one the tanh of its parameter."""
        xp = backend_of(raw_theta=self.raw_theta).xp
        learned = xp.tanh(self.raw_theta)
        return learned if self.learn_theta0 else xp.concat([xp.ones_like(learned[:1]), learned])

    def _call(self, q: Array, k: Array, v: Array, inputs: Inputs) -> BoundCall:
        s = cast(backend_of(q=q).xp, self._split(self.s_proj(inputs.x)), q.dtype)
        return BoundCall(agf_attention, (q, s, k, v, self.theta()), {"basis": self.basis})

    def _penalty(self, call: BoundCall, out: Array) -> Array:
        masks = {key: call.options[key] for key in ("key_mask", "segments") if key in call.options}
        return agf_orthogonality(call.args[0], call.args[2], **masks)
