"""Checks of what the pairwise engine takes beside its data: operands, a seed, a start, times."""

import math
from typing import Any

import numpy as np

from arrayattn._calls.arguments import Arguments, Continued
from arrayattn._calls.data import check_kind
from arrayattn._calls.options import UNBOUNDED, count, dropout_rate, is_integer, is_number
from arrayattn._engines.arrays import cast
from arrayattn._engines.times import exact_parts
from arrayattn._routing.dispatch import NUMPY
from arrayattn_backends.problems import Array

ANY_TYPE = ("float", "integer", "bool")
_GRAPH_TYPES = {"float": "float", "integer": "int", "bool": "bool"}


def add_operand(
    arguments: Arguments,
    name: str,
    x: Any,
    kind: str,
    types: tuple[str, ...] = ("float",),
    exact: bool = False,
) -> str:
    """Add it in the engines' layout, and describe it as `operands_of` reads: "name:kind:type ".

    It goes as the cheapest kind that holds it: a number as "head", one row of pairs as "key", and
    a batch item's number as "query". If it is to stay `exact`, float64 is not narrowed, and its
    type is "wide". A decoding step's "key" and "pair" operands keep their kinds.
    """
    earlier = None
    if isinstance(x, Continued):
        x, earlier = x
        if kind == "key" and (isinstance(x, bool) or is_number(x)):
            found = arguments.per_head(name, x, kinds=types)
            dtype = arguments.xp.float64 if exact and found == "float" else None
            dtype = dtype or arguments.dtype_for(found)
            x = arguments.xp.full((), x, dtype=dtype, device=arguments.device)
    if kind == "span":
        arguments.check(name, x, "float")
        _add_by_token(arguments, name, x, "key", "float", exact=True)
        return f"{name}:span:float "
    is_plain = isinstance(x, bool) or is_number(x)
    if kind == "head" or (is_plain and types == ANY_TYPE and kind != "lag"):
        kind, found = "head", arguments.per_head(name, x, kinds=types, exact=exact)
    elif kind == "lag":
        found = arguments.per_head(name, x, None, kinds=types, exact=exact)
        if x.shape[-1] % 2 == 0:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}; a lag table has an odd size, 2R + 1, with the "
                "entry for a lag of zero in the middle"
            )
    else:
        found = arguments.check(name, x, *types)
        kind = _add_by_token(arguments, name, x, kind, found, exact, earlier)
    if exact and found == "float":
        if is_plain:
            xp, heads = arguments.xp, (arguments.heads,)
            arguments.arrays[name] = xp.full(heads, x, dtype=xp.float64, device=arguments.device)
        if arguments.arrays[name].dtype == arguments.xp.float64:
            return f"{name}:{kind}:wide "
    return f"{name}:{kind}:{_GRAPH_TYPES[found]} "


def _add_by_token(
    arguments: Arguments,
    name: str,
    x: Array,
    kind: str,
    found: str,
    exact: bool,
    earlier: int | None = None,
) -> str:
    queries, keys = arguments.length("q"), arguments.length("k")
    given = x
    if kind == "batch":
        arguments.require_batch(name, x)
        kind, x = "query", arguments.xp.reshape(x, (*x.shape, 1, 1))
    tokens = {"query": (queries,), "key": (keys,), "pair": (queries, keys + (earlier or 0))}[kind]
    heads, *own = arguments.require_broadcast(name, x, tokens)
    if kind == "pair" and 1 in own and earlier is None:
        kind, tokens = ("key", (1, keys)) if own[0] == 1 else ("query", (queries, 1))
    arguments.add_batched(name, x, (heads, *tokens), found == "float", shareable=True)
    if x is not given:
        arguments.sources[name] = (name, given, *arguments.sources[name][2:])
    added = arguments.arrays[name]
    if kind != "pair":
        added = arguments.xp.reshape(
            added, (*added.shape[:2], queries if kind == "query" else keys)
        )
    # A dense bias stays as narrow as it came, since a wider copy would be the call's largest array.
    if exact and added.dtype == arguments.xp.float64:
        arguments.arrays[name] = added
    elif kind != "pair" or found != "float":
        arguments.arrays[name] = cast(arguments.xp, added, arguments.dtype_for(found))
    return kind


def add_dropout(arguments: Arguments, dropout: object, seed: Any) -> float:
    """The rate. If that is above zero, the seed's two halves become the array "seed"."""
    if type(dropout) is float and dropout == 0 and seed is None:
        return 0.0
    rate, xp, backend = dropout_rate(dropout), arguments.xp, arguments.backend
    if seed is None:
        words = backend.random_seed(arguments.lead) if rate else None
        if rate and words is None:
            raise ValueError(
                f"dropout needs a seed on {backend.name} arrays: pass an integer as seed=, and a "
                "new one for each step"
            )
    elif is_integer(seed):
        seed = int(seed)
        if not -(2**63) <= seed < 2**63:
            seed = (seed + 2**63) % 2**64 - 2**63
        halves = ((seed + 2**31) % 2**32 - 2**31, seed // 2**32)
        words = xp.stack([xp.full((), x, dtype=xp.int32, device=arguments.device) for x in halves])
    else:
        words = _seed_words(arguments, seed)
    if rate:
        arguments.add("seed", words, ("seed", seed, (), (), False))
    return rate


def _seed_words(arguments: Arguments, seed: Array) -> Array:
    xp, backend = arguments.xp, arguments.backend
    if not backend.owns(seed) or backend.kind(seed) != "integer" or seed.ndim:
        raise TypeError(
            f"seed must be an integer, or a 0-d {backend.name} array of one, not {seed!r}"
        )
    arguments.check("seed", seed, "integer")
    seed = xp.reshape(seed, (1,))
    high = seed >> 32 if xp.iinfo(seed.dtype).bits == 64 else -xp.astype(seed < 0, xp.int32)
    return xp.concat([xp.astype(seed, xp.int32), xp.astype(high, xp.int32)])


def add_query_start(arguments: Arguments, start: Any) -> int | None:
    """The start if it is one number. Otherwise it becomes the (B,) array "query_start"."""
    if start is None:
        return None
    xp, dtype = arguments.xp, arguments.backend.index_dtype
    if is_integer(start):
        furthest = UNBOUNDED if dtype == xp.int64 else 2**29
        return count("query_start", start, least=-furthest, most=furthest)
    if not arguments.backend.owns(start):
        raise TypeError(
            f"query_start must be an integer or a {arguments.backend.name} array of integers, "
            f"not {type(start).__name__}"
        )
    arguments.check("query_start", start, "integer")
    arguments.require_batch("query_start", start)
    arguments.add_batched("query_start", cast(xp, start, dtype), (), False)
    return None


def add_times(
    arguments: Arguments, name: str, times: Array | None, tokens: str, label: str | None = None
) -> None:
    """Times as (B or 1, N, parts). They may be NumPy on any backend."""
    if times is None:
        return
    backend, dtype = arguments.backend, arguments.backend.widest_float(arguments.lead)
    times, label = backend.adopted(times, arguments.lead), label or name
    on_host = not backend.owns(times) and NUMPY.owns(times)
    if on_host:
        check_kind(kind := NUMPY.kind(times), label, times, ("float", "integer"))
    else:
        kind = arguments.check(label, times, "float", "integer")
    arguments.require_per_token(label, times, arguments.length(tokens))
    if on_host:
        host_dtype = np.float64 if dtype == arguments.xp.float64 else np.float32
        parts = backend.from_numpy(exact_parts(NUMPY, times, host_dtype), arguments.lead)
    else:
        parts = exact_parts(backend, times, dtype)
    arguments.add_batched(name, parts, tuple(parts.shape[-2:]), False, shareable=True)
    _, _, lifted, spread, _ = arguments.sources[name]
    arguments.add(name, arguments.arrays[name], (label, times, lifted, spread, kind == "float"))


def refuse_wrapped_times(arguments: Arguments) -> None:
    """Call it after `add_times` and `key_mask`.

    A library without 64-bit integers has wrapped larger ones round before they get here. Their
    differences are still right unless some wrapped more often than others, which spreads them over
    half the range or more. Where a trace hides the values, such an item's times become NaN.
    """
    backend, xp, arrays = arguments.backend, arguments.xp, arguments.arrays
    if backend.index_dtype == xp.int64:
        return
    label, value, *_ = arguments.sources["times"]
    if not backend.owns(value) or backend.kind(value) != "integer" or 0 in value.shape:
        return
    times, real = xp.sum(arrays["times"], axis=2), arrays.get("key_mask", True)
    latest = xp.max(xp.where(real, times, -math.inf), axis=1)
    earliest = xp.min(xp.where(real, times, math.inf), axis=1)
    if "query_times" in arrays:
        asked = xp.sum(arrays["query_times"], axis=2)
        latest = xp.maximum(latest, xp.max(asked, axis=1, initial=-math.inf))
        earliest = xp.minimum(earliest, xp.min(asked, axis=1, initial=math.inf))
    wrapped = latest - earliest >= 2.0**31
    known = None if backend.on_accelerator(wrapped) else backend.host_copy(wrapped)
    if known is not None and known.any():
        raise ValueError(
            f"{label} lie 2³¹ or more apart, as they do once {backend.name} has narrowed large "
            "integers to 32 bits. Pass a NumPy array, subtract their start first, or enable 64 bits"
        )
    if known is None:
        lost = xp.any(wrapped) if arrays["times"].shape[0] == 1 else wrapped[:, None, None]
        arrays["times"] = xp.where(lost, math.nan, arrays["times"])
