"""What the mechanisms with a score rule share: softmax, RFA and users' rules."""

import math
from dataclasses import dataclass
from typing import Any

from arrayattn._calls.arguments import Arguments, unplaced
from arrayattn._calls.cache import Cache
from arrayattn._calls.call import BY_TOKEN, Call, Operation, Results
from arrayattn._calls.operands import add_dropout, add_query_start, refuse_wrapped_times
from arrayattn._calls.options import band, flag
from arrayattn._engines.arrays import (
    cast,
    nonzero,
    pulled,
    sum_heads,
    widen,
    working_dtype,
)
from arrayattn._engines.documents import key_indices
from arrayattn._engines.rotation import angle_gradient
from arrayattn._mechanisms.clock import engine_times, time_gradients
from arrayattn._mechanisms.dropping import Kinds
from arrayattn._mechanisms.pairwise_decoding import with_history
from arrayattn._rules.recording import KEY_INDEX, QUERY_INDEX, SCALE, operands_of
from arrayattn_backends.formulas.graph import Formula
from arrayattn_backends.problems import (
    Array,
    Attended,
    Cotangents,
    Dropout,
    FarField,
    Gradients,
    Pairwise,
    Segments,
)
from arrayattn_backends.protocols import Arrays, Axes
from arrayattn_backends.spoiled import finite_part, with_clear_times
from arrayattn_backends.tiles import counted, repeat_heads, tokens_from

SPAN = ":span:"  # in the description of a rule's operands

# The first query's position, the documents, and the keys' and queries' times.
Layout = tuple[int | Array, Segments | None, Array | None, Array | None]
Shared = tuple[int | None, int | None, int | None, float, bool]


def shared_options(
    arguments: Arguments,
    causal: object,
    key_mask: Array | None,
    mask: Array | None,
    window: object,
    segments: Array | None,
    query_start: Any,
    dropout: object,
    seed: Any,
    return_lse: object,
    operands: str = "",
) -> Shared:
    """Check them, after any times. The result is the first fields of a `PairwiseOperation`."""
    arguments.key_mask(key_mask)
    if "times" in arguments.arrays:
        refuse_wrapped_times(arguments)
    arguments.mask(mask)
    start = add_query_start(arguments, query_start)
    if segments is not None or "times" in arguments.arrays or SPAN in operands:
        arguments.segments(segments)
        if "query_start" not in arguments.arrays:
            _require_places(arguments.arrays, operands, start)
    rate = add_dropout(arguments, dropout, seed)
    return (*band(causal, window), start, rate, flag("return_lse", return_lse))


def _lacked_without_place(arrays: Arrays, operands: str) -> str | None:
    """What a query takes from its position among the keys, if anything."""
    if "segments" in arrays:
        return "segment"
    if SPAN in operands:
        return 'span to the keys, which a "span" operand needs'
    return "time: give query_times" if "times" in arrays and "query_times" not in arrays else None


def _require_places(arrays: Arrays, operands: str, start: int | None) -> None:
    lacked = _lacked_without_place(arrays, operands)
    if lacked and (reason := unplaced(arrays["q"].shape[2], arrays["k"].shape[2], start)):
        raise ValueError(f"{reason}, so some have no {lacked}")


def add_rotation(
    arguments: Arguments, omega: Array, rotate_values: bool, label: str, *, shared: bool
) -> None:
    arguments.require_pairs("q", "adjacent features turn as complex numbers")
    width, value_width = arguments.shapes["q"][2], arguments.shapes["v"][2]
    if rotate_values and value_width != width:
        raise ValueError(
            f"v has width {value_width}; expected q's {width}, unless rotate_values=False"
        )
    arguments.per_head("omega", omega, (width // 2,), label=label, shared=shared, exact=True)


def default_scale(scale: float | None, k: Array) -> float:
    return k.shape[-1] ** -0.5 if scale is None else scale


@dataclass(frozen=True)
class PairwiseOperation(Operation):
    """One call of the pairwise engine."""

    left: int | None
    right: int | None
    query_start: int | None  # None for the default, or for an array
    dropout: float
    return_lse: bool
    operands: str  # as `add_operand` describes them
    scale: float | None
    rotate_values: bool

    def formula(self, timed: bool) -> Formula:
        raise NotImplementedError

    def far_field(self, arrays: Arrays) -> FarField | None:
        return None

    def beyond_horizon(self, call: Call, problem: Pairwise) -> Array:
        """The (B, H, Nq) logit of a key that decoding has dropped, if it `has_far_field`."""
        raise NotImplementedError

    @property
    def outputs(self) -> int:
        return 1 + self.return_lse

    def axes(self) -> Axes:
        operands = operands_of(self.operands)
        of_heads = [x.name for x in operands if x.kind in ("head", "lag")]
        return Axes(
            parameters=("omega", "sinks", *of_heads),
            headless=(*BY_TOKEN, "times", "query_times", "query_start"),
            broadcast=("mask", *(x.name for x in operands if x.name not in of_heads)),
        )

    def problem(self, call: Call, arrays: Arrays, wide_out: bool = False) -> Pairwise:
        q, k = arrays["q"], arrays["k"]
        start = k.shape[2] - q.shape[2] if self.query_start is None else self.query_start
        if "query_start" in arrays:
            start = arrays["query_start"]
            self._check_starts(call, arrays)
        segments = call.segments(arrays)
        key_times = query_times = None
        timed = "times" in arrays or "query_times" in arrays
        if timed and not call.blank:
            key_times, query_times = engine_times(call.backend, arrays, start, segments)
        return self._problem(
            call, arrays, (start, segments, key_times, query_times), wide_out, None
        )

    def _check_starts(self, call: Call, arrays: Arrays) -> None:
        if not call.blank and _lacked_without_place(arrays, self.operands):
            starts = call.backend.host_copy(arrays["query_start"])
            for start in () if starts is None else sorted(set(starts.tolist())):
                _require_places(arrays, self.operands, start)

    def _problem(
        self, call: Call, arrays: Arrays, layout: Layout, wide_out: bool, cache: Cache | None
    ) -> Pairwise:
        """With a `cache`, that of the new tokens among themselves."""
        start, segments, key_times, query_times = layout
        formula, get = self.formula(key_times is not None), arrays.get
        scale = default_scale(self.scale, arrays["k"])
        operands: list[Array] = [get(operand.name) for operand in formula.operands]
        for place, operand in enumerate(formula.operands):
            if operands[place] is None and operand in (SCALE, QUERY_INDEX, KEY_INDEX):
                operands[place] = _of_pair(call, arrays, operand.name, start, segments, scale)
                if operand != SCALE and cache and cache.length:
                    operands[place] = operands[place] + cache.length
        problem = Pairwise(
            q=arrays["q"],
            k=arrays["k"],
            v=arrays["v"],
            formula=formula,
            operands=tuple(operands),
            scale=1.0 if SCALE in formula.operands else scale,
            query_start=start,
            left=self.left,
            right=self.right,
            key_mask=get("key_mask"),
            mask=get("mask"),
            segments=segments,
            dropout=Dropout(self.dropout, arrays["seed"]) if self.dropout else None,
            sinks=get("sinks"),
            omega=get("omega"),
            rotate_values=self.rotate_values,
            key_times=key_times,
            query_times=query_times,
            far_field=self.far_field(arrays),
            wide_out=wide_out,
            needs_statistics=self.return_lse or "sinks" in arrays,
        )
        return problem if key_times is None else with_clear_times(call.backend, problem)

    def _outputs(self, xp: Any, attended: Attended, dtype: Any) -> list[Array]:
        out, peak, total = attended
        if not self.return_lse:
            return [cast(xp, out, dtype)]
        lse = xp.where(total == 0, -math.inf, peak + xp.log(nonzero(xp, total)))
        return [cast(xp, out, dtype), lse]

    def _attend(self, call: Call, arrays: Arrays, wide_out: bool) -> Attended:
        attended = call.pairwise(self.problem(call, arrays, wide_out))
        if "query_start" not in arrays or not _lacked_without_place(arrays, self.operands):
            return attended
        # A trace hides a start that would be refused.
        xp, q = call.backend.xp, arrays["q"]
        places = counted(call.backend, arrays["query_start"], q.shape[2], q)[:, None, :]
        placed = (places >= 0) & (places < arrays["k"].shape[2])
        out = xp.where(placed[..., None], attended.out, math.nan)
        return Attended(out, attended.peak, xp.where(placed, attended.total, math.nan))

    def output(self, call: Call, arrays: Arrays) -> Results:
        attended = self._attend(call, arrays, wide_out=False)
        return self._outputs(call.backend.xp, attended, arrays["q"].dtype)

    def forward(self, call: Call, arrays: Arrays) -> Results:
        xp, dtype = call.backend.xp, arrays["q"].dtype
        attended = self._attend(call, arrays, wide_out=True)
        # The backward subtracts the output from the values, so 16 bits of it would not do.
        wide = [] if dtype == attended.peak.dtype else [widen(xp, attended.out)]
        return [*self._outputs(xp, attended, dtype), attended.peak, attended.total, *wide]

    def backward(
        self, call: Call, arrays: Arrays, results: Results, cotangents: Cotangents
    ) -> Gradients:
        xp, problem = call.backend.xp, self.problem(call, arrays, wide_out=True)
        peak, total, *wide = results[self.outputs :]
        attended = Attended(wide[0] if wide else results[0], peak, total)
        d_out, d_lse, asked = cotangents
        d_lse = None if d_lse is None else xp.where(total == 0, 0.0, d_lse)
        wanted = asked - {"sinks", "query_times"}
        if wants_times := bool(asked & {"times", "query_times"}):
            wanted |= {"times"} if problem.omega is None else {"times", "q", "k", "v"}
        found = {}
        if wanted:
            start = Cotangents(d_out, d_lse, wanted)
            found = self._engine_gradients(call, arrays, problem, attended, start)
        if wants_times:
            by_token = _engine_time_gradients(call, problem, found, attended.out, d_out)
            found |= time_gradients(call.backend, arrays, problem, *by_token)
        if "sinks" in asked:
            pull = -xp.sum(pulled(xp, widen(xp, d_out), attended.out), axis=-1)
            pull = pull if d_lse is None else pull + d_lse
            share = xp.exp(arrays["sinks"][:, None] - peak) / nonzero(xp, total)
            found["sinks"] = xp.sum(pulled(xp, pull, share), axis=2)
        for name in found.keys() & {"k", "v"}:
            found[name] = sum_heads(xp, found[name], arrays[name].shape[1])
        return found

    def _engine_gradients(
        self, call: Call, arrays: Arrays, problem: Pairwise, attended: Attended, start: Cotangents
    ) -> Gradients:
        return call.pairwise_backward(problem, attended, start)

    def decode(self, call: Call, arrays: Arrays, cache: Cache) -> Results:
        if cache.horizon is not None and ("mask" in arrays or "bias" in arrays):
            raise ValueError("a horizon counts the keys past it alike, so it takes no mask or bias")
        return self._decode(call, arrays, cache, None)

    def _decode(self, call: Call, arrays: Arrays, cache: Cache, kinds: Kinds | None) -> Results:
        def new_tokens(key_times: Array | None, query_times: Array | None) -> Pairwise:
            return self._problem(call, arrays, (0, None, key_times, query_times), False, cache)

        attended = with_history(call, arrays, cache, new_tokens, self.beyond_horizon, kinds)
        return self._outputs(call.backend.xp, attended, arrays["q"].dtype)


def _of_pair(
    call: Call,
    arrays: Arrays,
    name: str,
    start: int | Array,
    segments: Segments | None,
    scale: float,
) -> Array:
    """One of the operands that stand for a field of a rule's `pair`."""
    backend, q = call.backend, arrays["q"]
    if name == SCALE.name:
        dtype = working_dtype(backend.xp, q.dtype)
        return backend.xp.full(q.shape[1:2], scale, dtype=dtype, device=backend.device(q))
    if name == QUERY_INDEX.name and segments is None:
        return counted(backend, start, q.shape[2], q)[:, None, :]
    indices = key_indices(backend, segments, arrays["k"].shape[2], q)
    if name != KEY_INDEX.name:
        indices = tokens_from(backend, indices, start, q.shape[2], 0)
    return indices[:, None, :]


def _engine_time_gradients(
    call: Call, problem: Pairwise, found: Gradients, out: Array, d_out: Array
) -> tuple[Array, Array]:
    """The (B, N) gradients of the keys' and queries' times: through the lag, and the rotation."""
    xp, q = call.backend.xp, problem.q

    def turning(x: Array, d: Array | None) -> list[Array]:
        if d is None or problem.omega is None:
            return []
        x = repeat_heads(xp, finite_part(xp, widen(xp, x)), q.shape[1])
        d_angle = angle_gradient(x, widen(xp, d))
        return [-xp.sum(d_angle * cast(xp, problem.omega, out.dtype)[:, None, :], axis=-1)]

    def total(name: str, length: int, parts: list[Array]) -> Array:
        zeros = xp.zeros((q.shape[0], length), dtype=out.dtype, device=call.backend.device(q))
        parts += [found.pop(name)] if name in found else []
        return sum((xp.sum(x, axis=1) for x in parts), zeros)

    of_keys = turning(problem.k, found.get("k"))
    of_queries = turning(q, found.get("q"))
    if problem.rotate_values:
        of_keys += turning(problem.v, found.get("v"))
        of_queries += turning(out, -d_out)
    return total("key_times", problem.k.shape[2], of_keys), total(
        "query_times", q.shape[2], of_queries
    )
