"""Causal attention one chunk, or one token, at a time."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from arrayattn._calls.arguments import Arguments, Continued
from arrayattn._calls.cache import Cache
from arrayattn._calls.call import Job, Operation, Results
from arrayattn._calls.options import UNBOUNDED, count
from arrayattn._calls.public import prepare
from arrayattn._routing.dispatch import NUMPY, backend_of, find_backend
from arrayattn_backends.problems import Array

_NOT_DECODED = {
    "segments": "give each document a batch item or a state of its own",
    "query_start": "the new tokens follow those in the state",
    "dropout": "it is for inference",
}
_OPTIONAL = {"key_mask", "mask", "query_times", "initial_state"}  # in any one call


class DecodeState:
    """What one attention remembers of a sequence. Each layer needs its own.

    Its size is constant for state rules, AGF and linear attention, bounded under a `window` or a
    `horizon`, and otherwise grows with the sequence, in amortised constant time. It drops the keys
    that a score rule hides from all later queries.

    `horizon` is for RFA: keys more than this many positions back are taken to have decayed to
    nothing, and only their number is kept. That is exact once exp(−μ·gap) is below rounding, at a
    gap near 17/μ in float32. A head with μ = 0 loses such keys altogether. With `times`, the gap
    is from the query's time, so they must be sorted, and a padded query's output is not exact.
    """

    _derived: tuple[Any, Any] = (None, None)  # a layer's: its weights' stamp, and what they gave

    def __init__(self, *, horizon: int | None = None) -> None:
        if horizon is not None:
            horizon = min(count("horizon", horizon, least=0), UNBOUNDED)
        self._cache = Cache(horizon)
        self._first_call: dict[str, Any] | None = None

    @property
    def length(self) -> int:
        """The number of tokens so far, padding included."""
        return self._cache.length

    @property
    def nbytes(self) -> int:
        """The memory that it holds, spare room included."""
        return sum(map(_nbytes, self._cache.arrays()))

    def copy(self) -> "DecodeState":
        """A state that goes on independently from here."""
        copy = DecodeState()
        vars(copy).update(vars(self), _cache=self._cache.branch())
        return copy

    __copy__ = copy

    def select(self, indices: Any) -> None:
        """Reorder, repeat or drop batch items in place, as `x[indices]` would, for beam search."""
        backend = find_backend(indices)
        chosen = np.asarray(indices if backend is None else backend.to_numpy(indices))
        if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "iu"):
            raise TypeError(f"indices must be a flat list or array of integers, not {indices!r}")
        if self._first_call is None:
            return
        if not (batch := self._first_call["batch shape"]):
            raise ValueError("this state's arrays have no batch axis to select from")
        if outside := [x for x in chosen.tolist() if not -batch[0] <= x < batch[0]]:
            raise IndexError(f"indices holds {outside[0]}, but there are {batch[0]} batch items")
        items = np.arange(math.prod(batch)).reshape(batch)[chosen.astype(np.int64)]

        def selected(x: Array) -> Array:
            backend = backend_of(x=x)
            places = backend.from_numpy(items.reshape(-1), x, backend.index_dtype)
            return backend.xp.take(x, places, axis=0)

        self._cache = self._cache.mapped(selected)
        self._first_call = {**self._first_call, "batch shape": items.shape}

    def truncate(self, length: int) -> None:
        """Keep the first `length` tokens, and forget the rest.

        State rules, AGF and linear attention cannot, nor can a `window` or `horizon` that tokens
        have left. A state that has dropped keys can return to 64 tokens before the call that did.
        """
        length, cache = count("length", length, least=0, most=self.length), self._cache
        if length == cache.length:
            return
        if length == 0:
            self._cache, self._first_call, self._derived = Cache(cache.horizon), None, (None, None)
        elif cache.gaps is not None:
            if length < cache.gaps.shortest:
                raise ValueError(
                    "this state has dropped keys that its rule hides from later queries, so it "
                    f"cannot go back before length {cache.gaps.shortest}: keep a copy() for that"
                )
            self._cache = cache.shortened(length)
        elif cache.summed or any(cache.held(name) < cache.length for name in cache.runs):
            held = "sums of its tokens" if cache.summed else "the tokens of its window or horizon"
            raise ValueError(
                f"this state holds only {held}, so it cannot go back: keep a copy() to return to"
            )
        else:
            self._cache = cache.shortened(length)

    def __repr__(self) -> str:
        return f"DecodeState(length={self.length}, horizon={self._cache.horizon})"


def decode(
    function: Callable[..., Array], state: DecodeState, /, *args: Any, **options: Any
) -> Array:
    """The outputs of `function(*args, causal=True, **options)` for the next tokens of a sequence.

    The arrays, `key_mask` and `times` hold the new tokens alone, and `state` is updated in place,
    unless the call fails. `mask`, `bias` and "pair" operands hold the new tokens' rows, over all
    keys so far. Options and parameters must stay the same from call to call. Decoding is for
    inference, and runs eagerly: not under autograd, `jax.jit` or `mx.compile`.
    """
    if not isinstance(state, DecodeState):
        raise TypeError(f"state must be a DecodeState, not {type(state).__name__}")
    operands = getattr(function, "operands", {})
    for name, advice in _NOT_DECODED.items():
        value = None if name in operands else options.get(name)
        if value is not None and not (name == "dropout" and value == 0):
            raise ValueError(f"decode takes no {name}; {advice}")
    for name in ("mask", "bias"):
        if options.get(name) is not None and name not in operands:
            options[name] = Continued(options[name], state.length)
    for place, (name, kind) in enumerate(operands.items(), 3):
        if kind in ("key", "pair") and place < len(args):
            args = (*args[:place], Continued(args[place], state.length), *args[place + 1 :])
        elif kind in ("key", "pair") and name in options:
            options[name] = Continued(options[name], state.length)
    keywords = getattr(getattr(function, "_check", None), "__kwdefaults__", None) or ()
    if "causal" not in keywords and "initial_state" not in keywords:  # a state rule is causal
        raise TypeError(f"decode takes one of arrayattn's attentions, not {function!r}")
    if "causal" in keywords and not options.setdefault("causal", True):
        raise ValueError("decoding is causal, but causal=False was given")
    job, arguments = prepare(function, *args, **options)
    return arguments.backend.uncompiled(_step, arguments.arrays)(job, arguments, state)


def _step(job: Job, arguments: Arguments, state: DecodeState) -> Array:
    operation, call, _ = job
    arguments.require_same("length", "k", arguments.lead_name)
    description = _description(operation, arguments)
    _check_against_state(operation, description, state)
    if call.backend.tracks_gradients(arguments.arrays.values()):
        raise RuntimeError(
            "decoding has no gradients, and changes its state in place: call it under "
            "torch.no_grad(), and outside torch.func, jax.jit and JAX's other transforms"
        )

    cache = state._cache.draft()
    if state._first_call is None:
        # A compiler would build a program for each length of the cache.
        cache.in_numpy = call.backend.compiles_loops or job.host(arguments.lead) is not None
    if cache.in_numpy:
        outputs = _step_in_numpy(job, arguments, cache)
    else:
        with call.backend.scope(arguments.lead):
            outputs = operation.decode(call, arguments.arrays, cache)
    cache.length += arguments.length("k")
    state._cache, state._first_call = cache, description
    return arguments.unflatten_all(outputs)


def _step_in_numpy(job: Job, arguments: Arguments, cache: Cache) -> Results:
    backend, lead, arrays = arguments.backend, arguments.lead, arguments.arrays
    views = host.views(arrays) if (host := backend.host(lead)) else None
    job, views = job.on_numpy(views or {name: backend.to_numpy(x) for name, x in arrays.items()})
    with NUMPY.scope(lead):
        out, *others = job.operation.decode(job.call, views, cache)
    return [
        backend.from_numpy(out, lead, lead.dtype),
        *(backend.from_numpy(x, lead) for x in others),
    ]


def _nbytes(x: Array) -> int:
    if hasattr(x, "nbytes"):  # not in the standard, but CuPy's finfo lacks bfloat16
        return int(x.nbytes)
    backend = backend_of(x=x)
    kind = backend.kind(x)
    info = backend.xp.finfo if kind == "float" else backend.xp.iinfo
    bits: int = 8 if kind == "bool" else info(x.dtype).bits
    return math.prod(x.shape) * bits // 8


def _description(operation: Operation, arguments: Arguments) -> dict[str, object]:
    """All that must stay the same along a sequence."""
    options = dict(vars(operation))
    for name in ("return_lse", "return_state", "state_heads"):
        options.pop(name, None)
    if "left" in options:
        options["window's left"] = options.pop("left")
    return {
        "mechanism": type(operation).__name__,
        "library": arguments.backend.name,
        # As text, since not every library can copy or pickle these.
        "device": str(arguments.device),
        "dtype": str(arguments.lead.dtype),
        "batch shape": arguments.batch,
        "heads and widths": {name: shape[::2] for name, shape in arguments.shapes.items()},
        "set of arrays": arguments.arrays.keys() - _OPTIONAL,
        **options,
    }


def _check_against_state(
    operation: Operation, description: dict[str, object], state: DecodeState
) -> None:
    if state._cache.horizon is not None and not operation.has_far_field:
        raise ValueError("a state's horizon is for rfa_attention alone; others take a window")
    if state._first_call is None:
        return
    for name, value in description.items():
        if state._first_call[name] != value:
            if name == "rule":
                raise ValueError("this call's rule is not the one that the state began with")
            layout = ". Arrays are (..., heads, length, width)" * (name == "heads and widths")
            raise ValueError(
                f"this call's {name} is {value}, but the state began with "
                f"{state._first_call[name]}{layout}"
            )
