"""The pairwise engine's launches. Their number does not depend on the length."""

import math
from typing import Any

from arrayattn_backends import hashing
from arrayattn_backends.formulas.graph import KEY_NORM2, QUERY_NORM2, TIME_LAG, Node
from arrayattn_backends.formulas.plan import Plan
from arrayattn_backends.formulas.source import slots
from arrayattn_backends.gpu.limits import band
from arrayattn_backends.metal import programs
from arrayattn_backends.metal.launch import Launcher, groups_for
from arrayattn_backends.metal.operands import packed_operands
from arrayattn_backends.metal.search import list_tiles, probing
from arrayattn_backends.problems import Array, Attended, Cotangents, Gradients, Pairwise
from arrayattn_backends.skipping import device
from arrayattn_backends.skipping.live import LiveTiles
from arrayattn_backends.spoiled import finite_part

_FEW_QUERIES = 8  # so few leave the GPU idle, unless their keys are split between threadgroups
_KEYS_IN_SPLIT, _MOST_SPLITS = 256, 32
_LAG_MARGIN = 64  # places at each end of a lag's table of gradients: see backward_queries.metal


def term_count(planned: Plan, store: str, places: int) -> int:
    """How many "float" or "int" terms a head has, as head.metal lays them out."""
    return sum(
        1 if scope == "head" else places
        for scope, terms in planned.terms.items()
        for kind, _ in slots(terms).values()
        if kind == store
    )


def dtype_name(x: Array) -> str:
    return str(x.dtype).rpartition(".")[2]


class Sweeps:
    """A problem, turned and with its rule's terms computed.

    What turns becomes float32, and the rest of the data with it, so that rounding to 16 bits
    does not blur the phases.
    """

    def __init__(self, launch: Launcher, problem: Pairwise, width: int, backward: bool) -> None:
        self.launch, self.xp, self.problem = launch, launch.xp, problem
        self.plan = programs.full_plan(problem.formula)
        self.dtype = dtype_name(problem.q) if problem.omega is None else "float32"
        self.programs = programs.sweeps(problem.formula, self.dtype, width)
        self.search = device.search_for(problem)
        batch, heads, queries, _ = problem.q.shape
        self.heads, keys = batch * heads, problem.k.shape[2]
        self.query_rows, self.key_rows = (batch, heads, queries), (batch, heads, keys)

        self.clocks: dict[str, dict[str, Any]] = {"query": {"start": 0}, "key": {"start": 0}}
        is_number = isinstance(problem.query_start, int)
        self.clocks["query"]["start" if is_number else "starts"] = problem.query_start
        for side, times in (("query", problem.query_times), ("key", problem.key_times)):
            if times is not None:
                self.clocks[side]["times"] = self.xp.broadcast_to(times, (batch, *times.shape[1:]))
        self.q, self.k = self.turned(problem.q, "query", -1), self.turned(problem.k, "key", -1)
        self.v = self.turned(problem.v, "key", -1) if problem.rotate_values else problem.v

        self.values = self._values()
        floats, ints = (term_count(self.plan, x, queries + keys) for x in ("float", "int"))
        if floats or ints:
            self.values["float_terms"], self.values["int_terms"] = launch(
                self.programs.terms,
                groups_for(self.heads * (queries + keys)),
                self.values | {"backward": backward},
                float_terms=(self.heads, floats),
                int_terms=(self.heads, ints),
            )

    def _values(self) -> dict[str, Any]:
        problem, (batch, heads, queries) = self.problem, self.query_rows
        firsts, stops = problem.segments or (None, None)
        rate, seed = problem.dropout or (0.0, None)
        pairs = (*self.query_rows, self.k.shape[2])
        return {
            **self.clocks["query"],
            **packed_operands(self.launch, problem),
            **device.numbers(problem, device.grid_of(problem)),
            **{"batch": batch, "heads": heads, "queries": queries, "keys": self.k.shape[2]},
            **{"key_sharing": heads // self.k.shape[1], "value_sharing": heads // self.v.shape[1]},
            **{"width": self.k.shape[3], "value_width": self.v.shape[3], "scale": problem.scale},
            **{"q_rows": self.q, "k_rows": self.k, "v_rows": self.v, "sinks": problem.sinks},
            **{f"{side}_times": clock.get("times") for side, clock in self.clocks.items()},
            **{"firsts": firsts, "stops": stops, "key_mask": problem.key_mask},
            **{"seed": seed, "threshold": hashing.threshold(rate), "boost": 1 / (1 - rate)},
            **band(problem),
            "dense": None if problem.mask is None else self.xp.broadcast_to(problem.mask, pairs),
        }

    def turned(self, x: Array, side: str, sign: int) -> Array:
        """x turned by sign·omega·time, in float32 and with a head for each query head."""
        if self.problem.omega is None:
            return x
        batch, heads, (_, own_heads, tokens, width) = *self.query_rows[:2], x.shape
        values = {"batch": batch, "heads": heads, "sharing": heads // own_heads, "tokens": tokens}
        values |= {"pairs": width // 2, "sign": sign, "rows": x, "omega": self.problem.omega}
        program, groups = programs.turn(dtype_name(x)), groups_for(self.heads * tokens * width // 2)
        shape = (batch, heads, tokens, width)
        return self.launch(program, groups, values | self.clocks[side], turned=shape)[0]

    def forward(self) -> Attended:
        listed = self.search and self._forward_list(self.search)
        out, peak, total = self._attend(self.values | {"listed": listed})
        if self.problem.rotate_values:
            out = self.turned(out, "query", 1)
        return Attended(out, peak, total)

    def live_tiles(self) -> LiveTiles | None:
        """It waits for the device."""
        backend = self.launch.runtime.backend
        words = self.search and backend.host_copy(self._forward_list(self.search))
        return None if words is None else device.as_live_tiles(device.grid_of(self.problem), words)

    def _forward_list(self, search: device.Search) -> Array:
        probe = self._attend(probing(self.values)) if search.fades else None
        return list_tiles(self.launch, self.problem, self.values, search, self.dtype, probe)[0]

    def _attend(self, values: dict[str, Any]) -> Attended:
        """The output is not yet turned back."""
        xp, rows, queries = self.xp, self.query_rows, self.query_rows[2]
        splits = 1
        if queries <= _FEW_QUERIES:
            splits = min(max(self.key_rows[2] // _KEYS_IN_SPLIT, 2), _MOST_SPLITS)
        shape = rows if splits == 1 else (splits, *rows)
        out, peak, total = self.launch(
            self.programs.forward,
            self.heads * _blocks(queries) * splits,
            values | {"splits": splits},
            out=(*shape, self.v.shape[3]),
            peaks=shape,
            totals=shape,
        )
        if splits > 1:
            peaks, peak = peak, xp.max(peak, axis=0)
            shares = total * xp.exp(peaks - peak)
            total = xp.sum(shares, axis=0)
            if self.problem.formula.softmax:
                out = out * (shares / xp.where(total == 0, 1.0, total))[..., None]
            out = xp.sum(out, axis=0)
        return Attended(out, peak, total)

    def backward(self, attended: Attended, cotangents: Cotangents) -> Gradients:
        xp, problem, wanted, cotangent = self.xp, self.problem, cotangents.wanted, cotangents.out
        wide = (self.launch.cast(x, xp.float32) for x in (cotangent, attended.out))
        mean = xp.sum(next(wide) * next(wide), axis=-1)
        mean = mean if cotangents.lse is None else mean - cotangents.lse
        share = 1 / xp.where(attended.total == 0, 1.0, attended.total)
        used = xp.any(cotangent != 0, axis=-1)
        used = used if cotangents.lse is None else used | (cotangents.lse != 0)
        sound = xp.isfinite(mean)
        share = xp.where(used, xp.where(sound, share, math.nan), 0.0)
        mean = xp.where(sound, mean, 0.0)
        if problem.rotate_values:
            cotangent = self.turned(cotangent, "query", -1)
        self.values["cotangent"] = cotangent
        self.values["statistics"] = xp.stack([attended.peak, share, mean], axis=-1)

        chosen = {n: x for n, x in enumerate(self.plan.gradients) if self._name(x) in wanted}
        self.values["wanted"] = sum(1 << n for n in chosen)
        by_queries = by_keys = self.values
        if search := self.search:
            near = probing(self.values)
            probed = self._gradients(near, near, chosen, wanted) if search.fades else None
            results = attended, cotangents, probed
            lists = list_tiles(self.launch, problem, self.values, search, self.dtype, *results)
            by_queries, by_keys = (self.values | {"listed": x} for x in lists)
        found = self._gradients(by_queries, by_keys, chosen, wanted)
        for name in wanted & {"q", "k", "v"}:
            found[name] = self.launch.cast(found[name], problem.q.dtype)
        return found

    def _gradients(
        self,
        by_queries: dict[str, Any],
        by_keys: dict[str, Any],
        chosen: dict[int, Node],
        wanted: frozenset[str],
    ) -> Gradients:
        """From the values for each of the two sweeps."""
        problem = self.problem
        found: Gradients = {}
        if "q" in wanted or any(leaf.scope != "key" for leaf in chosen.values()):
            found |= self._by_queries(by_queries, chosen, "q" in wanted)
        of_keys = {n: x for n, x in chosen.items() if x.scope == "key" or x is TIME_LAG}
        if wanted & {"k", "v"} or of_keys:
            flags = {"wants_rows": "k" in wanted, "wants_values": "v" in wanted}
            dk, dv, sums = self._by_keys(by_keys | flags)
            for n, leaf in of_keys.items():
                name = "key_times" if leaf is TIME_LAG else self._name(leaf)
                found[name] = -sums[..., n] if leaf is TIME_LAG else sums[..., n]
            found["k"] = self.turned(dk, "key", 1) if "k" in wanted else dk
            found["v"] = (
                self.turned(dv, "key", 1) if "v" in wanted and problem.rotate_values else dv
            )
        if "omega" in wanted and problem.omega is not None:
            found["omega"] = self._omega_gradient(by_keys)
        return {name: x for name, x in found.items() if name in wanted or name.endswith("_times")}

    def _name(self, leaf: Node) -> str:
        """What a gradient is wanted as."""
        named = {QUERY_NORM2: "q", KEY_NORM2: "k", TIME_LAG: "times"}
        return named.get(leaf) or self.problem.formula.operands[leaf.value].name

    def _by_queries(
        self, values: dict[str, Any], chosen: dict[int, Node], wants_q: bool
    ) -> Gradients:
        xp, rows, keys = self.xp, self.query_rows, self.key_rows[2]
        targets, lag_places, pairs = [0] * (2 * len(self.plan.gradients)), 0, 0
        for n, leaf in chosen.items():
            if leaf.scope == "lag":
                reach = self.problem.operands[leaf.value].shape[-1] // 2
                targets[2 * n : 2 * n + 2] = lag_places, reach
                lag_places += 2 * (reach + _LAG_MARGIN) + 1
            elif leaf.scope == "pair" and leaf is not TIME_LAG:
                targets[2 * n], pairs = pairs * math.prod(rows) * keys, pairs + 1
        # Each threadgroup has its own tables, so long ones mean fewer threadgroups.
        groups = min(_blocks(rows[2]), math.ceil(64 * (rows[2] + keys) / max(lag_places, 1)))
        numbers = {"groups": groups, "lag_places": lag_places, "targets": targets}
        dq, sums, d_lags, d_pairs = self.launch(
            self.programs.backward_queries,
            self.heads * groups,
            values | numbers | {"wants_rows": wants_q},
            zeroed=bool(lag_places or pairs),
            dq=self.q.shape,
            sums=(*rows, len(self.plan.gradients)),
            d_lags=(*rows[:2], groups, lag_places),
            d_pairs=(pairs, *rows, keys),
        )

        found: Gradients = {}
        for n, leaf in chosen.items():
            name, (start, reach) = self._name(leaf), targets[2 * n : 2 * n + 2]
            if leaf is TIME_LAG:
                found["query_times"] = sums[..., n]
            elif leaf.scope in ("head", "query"):
                found[name] = (
                    sums[..., n] if leaf.scope == "query" else xp.sum(sums[..., n], axis=-1)
                )
            elif leaf.scope == "pair":
                found[name] = d_pairs[start // (math.prod(rows) * keys), ...]
            elif leaf.scope == "lag":
                table = d_lags[..., start : start + 2 * (reach + _LAG_MARGIN) + 1]
                found[name] = _folded(xp, xp.sum(table, axis=2), reach)
        if wants_q:
            found["q"] = self.turned(dq, "query", 1)
        return found

    def _by_keys(self, values: dict[str, Any]) -> list[Array]:
        return self.launch(
            self.programs.backward_keys,
            self.heads * _blocks(self.key_rows[2]),
            {"by_lag": False} | values,
            dk=(*self.key_rows, self.k.shape[3]),
            dv=(*self.key_rows, self.v.shape[3]),
            sums=(*self.key_rows, len(self.plan.gradients)),
        )

    def _omega_gradient(self, values: dict[str, Any]) -> Array:
        # A pair turns by ω times its lag. Summing by token instead would cancel away most digits.
        xp, problem = self.xp, self.problem
        flags = {"wants_rows": True, "wants_values": problem.rotate_values}
        dk, dv, _ = self._by_keys(values | flags | {"by_lag": True, "wanted": 0})
        d_angle = _cross(finite_part(xp, self.k), dk)
        if problem.rotate_values:
            d_angle = d_angle + _cross(finite_part(xp, self.v), dv)
        return xp.sum(d_angle, axis=2)


def _blocks(tokens: int) -> int:
    return math.ceil(tokens / programs.ROWS)


def _cross(a: Array, b: Array) -> Array:
    return a[..., 0::2] * b[..., 1::2] - a[..., 1::2] * b[..., 0::2]


def _folded(xp: Any, table: Array, reach: int) -> Array:
    """The table's margins added to its first and last entries."""
    if reach == 0:
        return xp.sum(table, axis=-1, keepdims=True)
    end = _LAG_MARGIN + 1
    first, last = (xp.sum(x, axis=-1, keepdims=True) for x in (table[..., :end], table[..., -end:]))
    return xp.concat([first, table[..., end:-end], last], axis=-1)
