"""What every layer does, in any framework: project, attend, and project back."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, TypedDict, TypeVar

from arrayattn._calls.decoding import DecodeState, decode
from arrayattn._calls.options import band, count, flag, implementation, number
from arrayattn._routing.dispatch import backend_of
from arrayattn.layers._inputs import Inputs, check_inputs, check_tokens
from arrayattn_backends.problems import Array

Initialiser = TypeVar("Initialiser", bound=Callable[..., None])
T = TypeVar("T")
Window = tuple[int, int] | None
Heads = tuple[Any, Array, Array]  # q, which a symmetric layer lacks, k and v

_CALL_OPTIONS = {"causal", "key_mask", "mask", "window", "segments", "query_start"}
_CALL_OPTIONS |= {"scale", "bias", "softcap", "sinks", "dropout", "seed"}


class BoundCall(NamedTuple):
    """A call of one of the library's attentions, not yet made."""

    function: Callable[..., Array]
    args: tuple[Any, ...]
    options: dict[str, Any]


class Shared(TypedDict, total=False):
    """The keywords that every layer passes on to `Layer`."""

    head_width: int | None  # width // heads by default, but free of the model's width
    kv_heads: int | None  # fewer key and value heads than query heads
    causal: bool  # attend only to earlier tokens; needed for decoding
    bias: bool  # whether the projections add a constant
    impl: str  # as in `softmax_attention`
    dropout: float  # of the attention's weights, in training mode
    projections: bool  # False leaves q, k, v and the output to the model, which calls `attend`
    device: Any
    dtype: Any  # of the projections; the mechanism's own arrays have at least 32 bits


def shows_shared(initialiser: Initialiser) -> Initialiser:
    """Spell out `**shared`, for `help` and for those who read a layer's options by inspection."""
    *own, _ = inspect.signature(initialiser).parameters.values()
    shared = [inspect.signature(Layer.__init__).parameters[name] for name in Shared.__annotations__]
    vars(initialiser)["__signature__"] = inspect.Signature([*own[:3], *shared, *own[3:]])
    initialiser.__annotations__ |= Shared.__annotations__
    return initialiser


def checked_window(window: Window) -> Window:
    band(False, window)
    return None if window is None else (window[0], window[1])


def call_options(function: Callable[..., Array]) -> frozenset[str]:
    """The function's keywords that a caller of `attend` may set."""
    return frozenset(_CALL_OPTIONS & inspect.signature(function).parameters.keys())


class Layer:
    """A mechanism with its weights. A framework's class adds `_place` and the `_add_` methods."""

    _name: ClassVar[str]  # its key in `LAYERS`
    _call_options: ClassVar[frozenset[str]]
    takes_times: ClassVar[bool] = False
    knows_positions: ClassVar[bool] = False  # so a model needs no position embedding
    reads_positions: bool = False  # so `attend` takes them
    _reads_absolute_positions: bool = False  # and not only their differences
    _has_position_table: bool = False  # which needs every key's position, and so cannot decode
    reads_input: ClassVar[bool] = False  # beside q, k and v, so `attend` needs x
    has_penalty: ClassVar[bool] = False
    causal_only: ClassVar[bool] = False  # a recurrence, whose function takes no `causal`
    _starts: dict[str, Array]  # the starting values of the mechanism's own arrays
    training: bool
    k_proj: Callable[[Array], Array]
    v_proj: Callable[[Array], Array]
    out_proj: Callable[[Array], Array]

    def __init__(
        self,
        width: int,
        heads: int,
        letters: str,
        /,
        *,
        head_width: int | None = None,
        kv_heads: int | None = None,
        causal: bool = False,
        bias: bool = True,
        impl: str = "auto",
        dropout: float = 0.0,
        projections: bool = True,
        device: Any = None,
        dtype: Any = None,
        **unknown: object,
    ) -> None:
        """`letters` has one for each projection of the tokens: "qkv", say, or "kv"."""
        if unknown:
            raise TypeError(f"{type(self).__name__} has no option {', '.join(unknown)}")
        super().__init__()
        self.width, self.heads = count("width", width), count("heads", heads)
        if head_width is None and width % heads:
            raise ValueError(f"{heads} heads do not divide the width {width}: give head_width")
        self.head_width = count("head_width", width // heads if head_width is None else head_width)
        self.kv_heads = self.heads if kv_heads is None else count("kv_heads", kv_heads)
        if self.heads % self.kv_heads:
            raise ValueError(f"kv_heads is {kv_heads}, which must divide the {heads} heads")
        self.symmetric = letters == "kv"
        if self.symmetric and self.kv_heads != self.heads:
            raise ValueError("symmetric attention cannot share heads: leave kv_heads out")
        self.causal, self.impl = flag("causal", causal), implementation(impl)
        if self.causal_only and not causal:
            raise self._not_causal("build it with causal=True")
        self.dropout = number("dropout", dropout, least=0)
        if self.dropout >= 1:
            raise ValueError(f"dropout must be below 1, not {dropout}")
        if self.dropout and not self.takes("dropout"):
            raise ValueError(f"{type(self).__name__} has no weights to drop: leave dropout out")

        self._query_projection = f"{letters[0]}_proj"
        self._has_projections = flag("projections", projections)
        vars(self)["_starts"] = {}  # past `__setattr__`, or MLX would take it for weights
        self._place(device, dtype)
        bias = flag("bias", bias)
        for letter in letters:
            if projections or letter == "s":  # no model has AGF's s
                outputs = math.prod(self._heads_of(letter))
                self._add_linear(f"{letter}_proj", self.width, outputs, bias)
        if projections:
            self._add_linear("out_proj", self.heads * self.head_width, self.width, bias)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.__doc__ = cls.__doc__ or cls.__bases__[0].__doc__
        cls.has_penalty = cls._penalty is not Layer._penalty

    @classmethod
    def takes(cls, option: str) -> bool:
        """Whether the mechanism has this option: "mask", "dropout" or "scale", say."""
        return cls.takes_times if option == "times" else option in cls._call_options

    def _heads_of(self, letter: str) -> tuple[int, int]:
        """The number and the width of a projection's heads."""
        return self.kv_heads if letter in "kv" else self.heads, self.head_width

    def _not_causal(self, advice: str) -> Exception:
        return ValueError(
            f"{type(self).__name__} is a recurrence, which is causal only and cannot be "
            f"bidirectional: choose another attention, or in a causal model {advice}"
        )

    def _place(self, device: Any, dtype: Any) -> None:
        """Note where the weights go, and their dtype."""
        raise NotImplementedError

    def _add_linear(self, name: str, inputs: int, outputs: int, bias: bool) -> None:
        raise NotImplementedError

    def _add_array(self, name: str, start: Array, *, learned: bool) -> None:
        """Keep a NumPy array with the weights, as a parameter or as a constant."""
        raise NotImplementedError

    def _uniform(self, shape: tuple[int, ...]) -> Array:
        """NumPy draws between 0 and 1 from the framework's generator, for starting values."""
        raise NotImplementedError

    def _omega(self) -> Array:
        """The layer's `raw_omega`, in at least 32 bits: a rounded ω drifts in phase."""
        return self.raw_omega  # type: ignore[attr-defined]

    def _stamp(self, names: Sequence[str]) -> object:
        """What changes when one of these arrays does, or None if there is no telling."""
        return None

    def _once_a_sequence(self, inputs: Inputs, names: Sequence[str], derive: Callable[[], T]) -> T:
        """`derive()`, which reads the named arrays alone. Decoding keeps it until they change."""
        state = inputs.past
        if not isinstance(state, DecodeState) or (stamp := self._stamp(names)) is None:
            return derive()
        if state._derived[0] != stamp:
            state._derived = stamp, derive()
        derived: T = state._derived[1]
        return derived

    def _call(self, q: Array, k: Array, v: Array, inputs: Inputs) -> BoundCall:
        """The mechanism's call on the heads, less the options that all share."""
        raise NotImplementedError

    def _at_positions(self, call: BoundCall, positions: Array) -> BoundCall:
        """The call with its tokens at those positions, for what `times` does not move."""
        return call

    def _keep_penalty(self, call: BoundCall | None, out: Array) -> None:
        """For a host model, which has no way to return one. None is a call that has none."""

    def _penalty(self, call: BoundCall, out: Array) -> Array:
        backend = backend_of(out=out)
        return backend.xp.zeros(out.shape[:1], dtype=out.dtype, device=backend.device(out))

    def _split(self, flat: Array, width: int | None = None) -> Array:
        (batch, length, features), width = flat.shape, width or self.head_width
        return flat.reshape(batch, length, features // width, width).swapaxes(1, 2)

    def _join(self, mixed: Array) -> Array:
        batch, heads, length, width = mixed.shape
        return mixed.swapaxes(1, 2).reshape(batch, length, heads * width)

    def bind_heads(
        self,
        q: Array | None,
        k: Array,
        v: Array,
        x: Array | None = None,
        *,
        context: Array | None = None,
        times: Array | None = None,
        query_times: Array | None = None,
        start: int | DecodeState = 0,
        positions: Array | None = None,
        **options: Any,
    ) -> BoundCall:
        """The call that `attend` makes. `start` is the first token's position, or the state."""
        name = type(self).__name__
        given = {key: value for key, value in options.items() if value is not None}
        dropout = given.pop("dropout", self.dropout if self.training else 0.0)
        if dropout:
            given["dropout"] = dropout
        for key in given:
            if not self.takes(key):
                raise ValueError(f"{name} takes no {key}")
        if self.reads_input and x is None:
            raise ValueError(f"{name} needs x, the input that q was projected from")
        if positions is not None:
            self._check_positions(positions, k, context, start)
            times = positions if times is None and self.takes_times else times
        key_mask, segments = given.get("key_mask"), given.get("segments")
        inputs = Inputs(x, context, key_mask, times, query_times, segments, start)
        check_inputs(name, inputs, takes_times=self.takes_times, symmetric=self.symmetric)
        function, args, own = self._call(k if self.symmetric else q, k, v, inputs)
        if own.get("window") is not None and "window" in given:
            (left, right), (own_left, own_right) = given["window"], own["window"]
            given["window"] = min(left, own_left), min(right, own_right)
        shared = {"causal": self.causal, "key_mask": None, "impl": self.impl}
        call = BoundCall(function, args, {**own, **shared, **given})
        # One token alone is the same either way, and its mask cannot tell which was meant.
        if self.causal_only and not call.options.pop("causal") and k.shape[2] > 1:
            raise self._not_causal("give the call a causal mask")
        return call if positions is None else self._at_positions(call, positions)

    def _check_positions(
        self, positions: Array, k: Array, context: Array | None, start: int | DecodeState
    ) -> None:
        name, (batch, _, length, _) = type(self).__name__, k.shape
        if not self.reads_positions:
            raise ValueError(f"{name} reads no positions")
        if (shape := tuple(positions.shape)) not in ((batch, length), (1, length), (length,)):
            raise ValueError(f"positions has shape {shape}; expected {(batch, length)}")
        if context is not None:
            raise ValueError("positions are for self-attention, so there can be no context")
        if self._has_position_table and isinstance(start, DecodeState):
            raise ValueError(f"{name} has a table by position, so it cannot decode with positions")

    def _run(self, call: BoundCall, state: DecodeState | None) -> Array:
        function, args, options = call
        if state is None:
            return function(*args, **options)
        if not (options.get("causal", True) and isinstance(state, DecodeState)):
            raise ValueError("state must be a DecodeState, and the layer built with causal=True")
        if "dropout" in options:
            raise ValueError("decoding has no dropout: put the layer in eval mode first")
        return decode(function, state, *args, **options)

    def _mix(
        self, heads: Heads, x: Array | None, state: DecodeState | None, **options: Any
    ) -> tuple[BoundCall, Array]:
        """All that lies between the projections: the call, and the heads that come out."""
        call = self.bind_heads(*heads, x, start=0 if state is None else state, **options)
        return call, self._run(call, state)

    def attend(
        self,
        q: Array | None,
        k: Array,
        v: Array,
        x: Array | None = None,
        *,
        state: DecodeState | None = None,
        **options: Any,
    ) -> Array:
        """The mechanism alone, on (batch, heads, length, head_width) arrays that a model made.

        Args:
            q: AGF takes it as its u. A `symmetric` layer ignores it.
            x: what q was projected from, for a layer that `reads_input`.
            state: decode, with every array holding the new tokens alone.
            options: `times` and `query_times`; `positions`, (batch, length), for a layer that
                `reads_positions`; `context`, what k and v were projected from if that is not x;
                and those that the layer `takes`, which override its own. None means not given.
        """
        call, mixed = self._mix((q, k, v), x, state, **options)
        if self.has_penalty:
            is_due = self.training and state is None and options.get("context") is None
            self._keep_penalty(call if is_due else None, mixed)
        return mixed

    def _project(self, x: Array, context: Array | None) -> Heads:
        if not self._has_projections:
            raise TypeError("this layer was built with projections=False: call its attend method")
        source = x if context is None else context
        q, width = None, self._heads_of("k")[1]
        if not self.symmetric:
            q = self._split(getattr(self, self._query_projection)(x), width)
        return q, self._split(self.k_proj(source), width), self._split(self.v_proj(source))

    def bind(
        self,
        x: Array,
        *,
        key_mask: Array | None = None,
        times: Array | None = None,
        start: int = 0,
        context: Array | None = None,
        mask: Array | None = None,
        segments: Array | None = None,
        query_times: Array | None = None,
    ) -> BoundCall:
        """The attention call that the layer makes on x, whose first token is at position `start`.

        Pass it on to `explain`, or to the analysis tools.
        """
        clocks = {"times": times, "query_times": query_times}
        masks = {"key_mask": key_mask, "mask": mask, "segments": segments}
        x, context = check_tokens(self.width, x, context, **masks)
        q, k, v = self._project(x, context)
        return self.bind_heads(q, k, v, x, context=context, start=start, **masks, **clocks)

    def forward(
        self,
        x: Array,
        *,
        key_mask: Array | None = None,
        times: Array | None = None,
        return_penalty: bool = False,
        state: DecodeState | None = None,
        context: Array | None = None,
        mask: Array | None = None,
        segments: Array | None = None,
        query_times: Array | None = None,
    ) -> Any:
        """Map (batch, length, width) to the same shape.

        Args:
            key_mask: boolean (batch, length), False for padding, which may hold anything.
            times: (batch, length) or (length,), for a layer that `takes_times`.
            return_penalty: also return the (batch,) penalty: AGF's orthogonality, else zeros.
            state: decode, with x the tokens that follow those already in the state.
            context: (batch, keys, width), which gives the keys and values in place of x.
                `key_mask` and `times` then describe it.
            mask: boolean (queries, keys) or (batch, heads, queries, keys), True to attend.
            segments: integer (batch, length). A new document starts wherever the value changes.
            query_times: the times of x, where they are not the last of `times`.
        """
        if state is not None and return_penalty:
            raise ValueError("the penalty is for training, and needs the whole sequence: no state")
        if return_penalty and self.has_penalty and context is not None and key_mask is not None:
            raise ValueError("the penalty takes one key_mask for queries and keys, so no context")
        clocks = {"times": times, "query_times": query_times}
        masks = {"key_mask": key_mask, "mask": mask, "segments": segments}
        x, context = check_tokens(self.width, x, context, **masks)
        heads = self._project(x, context)
        call, mixed = self._mix(heads, x, state, context=context, **masks, **clocks)
        out = self.out_proj(self._join(mixed))
        return (out, self._penalty(call, out)) if return_penalty else out
