"""A layer from a state rule, for any framework."""

import inspect
from itertools import accumulate
from typing import Any, ClassVar, Unpack

import numpy as np

from arrayattn._calls.decoding import DecodeState
from arrayattn._calls.options import count, flag
from arrayattn._engines.arrays import cast, sigmoid, widen
from arrayattn._routing.dispatch import backend_of
from arrayattn.layers._base import BoundCall, Heads, Shared, shows_shared
from arrayattn.layers._convolution import convolve, latest
from arrayattn.layers._inputs import Inputs
from arrayattn.layers._operands import Declared, PerFeature, PerToken
from arrayattn_backends.problems import Array

_MOST_TAPS = 64
_UNIT_EPSILON, _NORM_EPSILON = 1e-6, 1e-5
_EARLIER = "convolution"  # its name in a `DecodeState`


def is_state_rule(rule: Any) -> bool:
    return hasattr(rule, "operands") and "initial_state" in inspect.signature(rule).parameters


def silu(xp: Any, z: Array) -> Array:
    return xp.nn.functional.silu(z) if hasattr(xp, "nn") else z * sigmoid(xp, z)


def unit_rms(xp: Any, x: Array, axis: int | tuple[int, ...]) -> Array:
    # A quotient's backward, or that of x * x, takes twice the passes over memory.
    return x * xp.rsqrt(xp.mean(xp.square(x), axis=axis, keepdims=True) + _NORM_EPSILON)


def _unit_length(xp: Any, x: Array) -> Array:
    return x * xp.rsqrt(xp.sum(xp.square(x), axis=-1, keepdims=True) + _UNIT_EPSILON)


def _in_parts(xp: Any, x: Array, sizes: list[int]) -> list[Array]:
    """Along the last axis. The gradient of a slice for each would be a copy of the whole."""
    return list(xp.split(x, sizes if hasattr(xp, "nn") else [*accumulate(sizes)][:-1], -1))


class StateRuleLayer(Declared):
    """The attention of a `state_rule`, which is causal only. Subclass it, and set these:

    - `rule`: the decorated function.
    - `operands`: each operand's source. A "token" operand has a `PerToken`, and a "like_k" or
      "like_v" one a `PerFeature`. A "head" operand is learned from a number, an array, or a
      function of `(heads, head_width)` that gives one. A number is also an option.
    - `fixed`: the names of those that are not learned.
    - `convolution`, `qk_norm`, `output_norm`: the defaults of the options of those names.
    - `output_gate`: a `PerFeature` that multiplies the output, after its norm.
    - `knows_positions`: True if a model should leave out its own positions, such as its RoPE.

    Args:
        convolution: the taps of a causal convolution, and then SiLU, on q, k and v; 0 for neither.
        qk_norm: give q and k unit length.
        output_norm: RMS-normalise the output, with a learned gain.
        key_width: of q and k, if not `head_width`. A head's state is (key_width, head_width).
        key_heads: fewer heads of q and k than of v.
    """

    causal_only = True
    _call_options = frozenset({"causal", "key_mask", "segments"})
    convolution: int = 0
    qk_norm: bool = False
    output_norm: bool = False
    output_gate: ClassVar[PerFeature | None] = None
    _has_convolution_bias: ClassVar[bool] = False
    convolution_weight: Array
    convolution_bias: Array
    norm_weight: Array

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.rule is None:
            return
        layer = cls.__name__
        if not is_state_rule(cls.rule):
            raise TypeError(
                f"{layer}.rule must be a function under @state_rule, not {cls.rule!r}; "
                "a score rule's layer subclasses RuleAttention"
            )
        cls._declare(cls.rule.operands)
        taken = {*inspect.signature(StateRuleLayer.__init__).parameters, "output_gate", "norm"}
        for name, source in cls.operands.items():
            if name in taken:
                raise TypeError(f"{layer}: {name!r} is a part of the layer; rename the operand")
            if getattr(source, "cumulative", False):
                raise TypeError(f"{layer}: {name!r} cannot be cumulative, which is for score rules")
            if cls.rule.operands[name] != cls.rule.operands[cls._sources.get(name, name)]:
                raise TypeError(f"{layer}: {name!r} shares its source with another kind of operand")
        if not isinstance(cls.output_gate, PerFeature | None):
            raise TypeError(f"{layer}.output_gate must be a PerFeature, not {cls.output_gate!r}")
        cls.reads_input = bool(cls._sources) or cls.output_gate is not None

    @shows_shared
    def __init__(
        self,
        width: int,
        heads: int,
        *,
        convolution: int | None = None,
        qk_norm: bool | None = None,
        output_norm: bool | None = None,
        key_width: int | None = None,
        key_heads: int | None = None,
        **shared: Unpack[Shared],
    ) -> None:
        options: dict[str, Any] = {**shared}
        sources = self._take_numbers(options)
        self.key_width = None if key_width is None else count("key_width", key_width)
        self.key_heads = None if key_heads is None else count("key_heads", key_heads)
        super().__init__(width, heads, "qkv", **options)
        if key_heads and (heads % key_heads or self.kv_heads != heads):
            raise ValueError(
                f"key_heads is {key_heads}, which must divide the {heads} heads, without kv_heads"
            )
        taps = self.convolution if convolution is None else convolution
        self.convolution = count("convolution", taps, least=0, most=_MOST_TAPS)
        self.qk_norm = flag("qk_norm", self.qk_norm if qk_norm is None else qk_norm)
        has_norm = self.output_norm if output_norm is None else output_norm
        self.output_norm = flag("output_norm", has_norm)

        if self.convolution:
            self._add_convolution()
        for name, source in sources.items():
            if name not in self._sources:
                self._add_learned(name, source, (heads,))
            elif self._sources[name] == name and isinstance(source, PerToken):
                self._add_per_token(name, source)
            elif self._sources[name] == name:
                self._add_per_feature(name, source, self._features(name))
        if self.output_norm:
            self._add_array("norm_weight", np.ones(self._gains()), learned=True)
        if self.output_gate is not None:
            self._add_per_feature("output_gate", self.output_gate, self.head_width)

    def _heads_of(self, letter: str) -> tuple[int, int]:
        heads, width = super()._heads_of(letter)
        if letter == "v":
            return heads, width
        return self.key_heads or heads, self.key_width or width

    def _features(self, operand: str) -> int:
        return self._heads_of(self.rule.operands[operand].removeprefix("like_"))[1]

    def _gains(self) -> tuple[int, ...]:
        return (self.head_width,)

    def _add_convolution(self) -> None:
        channels, taps = sum(h * w for h, w in map(self._heads_of, "qkv")), self.convolution
        if self._has_projections:
            start = (2 * self._uniform((channels, taps + 1)) - 1) / taps**0.5
        else:  # a model's q, k and v may be trained, so each token starts as itself
            start = np.tile(np.eye(taps + 1)[taps - 1], (channels, 1))
        self._add_array("convolution_weight", start[:, :taps], learned=True)
        if self._has_convolution_bias:
            self._add_array("convolution_bias", start[:, taps], learned=True)

    def _call(self, q: Array, k: Array, v: Array, inputs: Inputs) -> BoundCall:
        if inputs.context is not None:
            raise ValueError(
                f"{type(self).__name__} is a recurrence along one sequence, so it takes no context"
            )
        xp, dtypes = backend_of(q=q, k=k, v=v).xp, [q.dtype, k.dtype, v.dtype]
        if self.convolution:
            q, k, v = self._convolved((q, k, v), inputs)
        if self.qk_norm:
            q, k = (_unit_length(xp, widen(xp, x)) for x in (q, k))
        projected = {
            name: self._per_token(name, inputs.x)
            if isinstance(source, PerToken)
            else self._per_feature(name, source, inputs.x, self._features(name))
            for name, source in self.operands.items()
            if self._sources.get(name) == name
        }
        operands = [
            projected[self._sources[name]]
            if name in self._sources
            else getattr(self, f"raw_{name}")
            for name in self.rule.operands
        ]
        heads = [cast(xp, x, dtype) for x, dtype in zip((q, k, v), dtypes, strict=True)]
        return BoundCall(self.rule, (*heads, *operands), {})

    def _convolved(self, heads: Heads, inputs: Inputs) -> list[Array]:
        earlier, tokens = self._channels(heads, inputs.past)
        xp = backend_of(tokens=tokens).xp
        out = convolve(earlier, tokens, self.convolution_weight, inputs.key_mask, inputs.segments)
        out = silu(xp, out + self.convolution_bias if self._has_convolution_bias else out)
        shapes = [self._heads_of(letter) for letter in "qkv"]
        parts = _in_parts(xp, out, [number * width for number, width in shapes])
        return [self._split(x, width) for x, (_, width) in zip(parts, shapes, strict=True)]

    def _channels(self, heads: Heads, past: int | DecodeState) -> tuple[Array, Array]:
        """What the convolution remembers, and q, k and v side by side."""
        backend, (batch, *_, length, _) = backend_of(v=heads[2]), heads[2].shape
        for letter, x in zip("qkv", heads, strict=True):
            number, width = self._heads_of(letter)
            if (shape := tuple(x.shape)) != (batch, number, length, width):
                raise ValueError(
                    f"{letter} has shape {shape}; expected {(batch, number, length, width)}"
                )
        tokens = backend.xp.concat([self._join(x) for x in heads], axis=2)
        shape = (batch, self.convolution - 1, tokens.shape[2])
        if not (isinstance(past, DecodeState) and past.length):
            zeros = backend.xp.zeros(shape, dtype=tokens.dtype, device=backend.device(tokens))
            return zeros, tokens
        earlier = past._cache.fixed.get(_EARLIER)
        if earlier is None or tuple(earlier.shape) != shape:
            raise ValueError("the state began with another layer, or with another batch shape")
        return earlier, tokens

    def _mix(
        self, heads: Heads, x: Array | None, state: DecodeState | None, **options: Any
    ) -> tuple[BoundCall, Array]:
        past = state.copy() if self.convolution and isinstance(state, DecodeState) else None
        call, mixed = super()._mix(heads, x, state, **options)
        # Only after the call, so that one which fails changes nothing.
        if state is not None and past is not None:
            remembered = latest(*self._channels(heads, past), options.get("key_mask"))
            state._cache.fixed[_EARLIER] = remembered
        xp, gate = backend_of(mixed=mixed).xp, None
        if self.output_gate is not None:
            gate = self._per_feature("output_gate", self.output_gate, x, self.head_width)
        return call, cast(xp, self._gated(xp, widen(xp, mixed), gate), mixed.dtype)

    def _gated(self, xp: Any, mixed: Array, gate: Array | None) -> Array:
        if self.output_norm:
            mixed = unit_rms(xp, mixed, -1) * self.norm_weight
        return mixed if gate is None else mixed * gate
