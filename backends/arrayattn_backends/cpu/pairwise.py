"""Hands the pairwise engine's problems to src/pairwise_binding.cpp.

A task there is a run of one head's queries. It packs the unmasked keys, so scratch memory is about
one head's keys and values, or twice that going back. Queries go in blocks of 64 against tiles of 48
keys, which follow the edge of a band or a dense mask in steps of 16 queries.
"""

from functools import partial

import numpy as np

from arrayattn_backends import hashing
from arrayattn_backends.cpu import extension
from arrayattn_backends.cpu.binding import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    Arguments,
    Binding,
    Dtype,
)
from arrayattn_backends.cpu.program import MOST_OPERANDS, program
from arrayattn_backends.problems import Attended, Cotangents, Gradients, Pairwise
from arrayattn_backends.skipping.boxes import Boxes
from arrayattn_backends.skipping.live import LiveTiles
from arrayattn_backends.skipping.proof import may_choose_nothing, varies_by_place
from arrayattn_backends.skipping.relevance import Relevance

_MOST_KEYS = 2**31 - 1  # a key's number has to fit in a 32-bit lane
_FEW_KEYS = 48  # one tile, which neither a far field nor bfloat16 products would shorten
_BFLOAT16_BITS = np.dtype(np.uint16)
_STORED = {"int": INT64, "bool": BOOL}
_OPERAND_NAMES = [f"operand{place}" for place in range(MOST_OPERANDS)]

_SIDE = 64  # of a listed tile: a block of queries
_MOST_TILES = 4096  # along a side, past which they grow, so that the list stays small
# A look at the formula takes about a millisecond. These are each thread's multiply-adds that repay
# it: if the formula has a branch that hides pairs, and if it can only fade.
_WORK_TO_HIDE, _WORK_TO_FADE = 2**28, 2**32


class PairwiseBinding(Binding):
    def pairwise_forward(self, problem: Pairwise) -> Attended:
        if problem.q.shape[2] > _SIDE and (relevance := self._relevance(problem)):
            return relevance.forward(partial(self._forward, problem))
        return self._forward(problem, None)

    def pairwise_backward(
        self, problem: Pairwise, attended: Attended, cotangents: Cotangents
    ) -> Gradients:
        if problem.q.shape[2] > _SIDE and (relevance := self._relevance(problem)):
            run = partial(self._backward, problem, attended, cotangents)
            return relevance.backward(attended, cotangents, run)
        return self._backward(problem, attended, cotangents, None)

    def live_tiles(self, problem: Pairwise) -> LiveTiles | None:
        if problem.far_field is not None and self._far_field:
            return None  # the kernel finds its cut-off as it goes
        if problem.q.shape[2] > _SIDE and (relevance := self._relevance(problem)):
            live = relevance.live_tiles(partial(self._forward, problem))
        else:
            live = self._boxes(problem).search()
        return live if problem.mask is None else live.within(self._to_numpy(problem.mask))

    def _boxes(self, problem: Pairwise) -> Boxes:
        sides = (_SIDE * -(-x.shape[2] // (_SIDE * _MOST_TILES)) for x in problem[:2])
        return Boxes(problem, self._to_numpy, next(sides), next(sides), by_head=True)

    def _relevance(self, problem: Pairwise) -> Relevance | None:
        """None where the band, the documents and the masks, which the kernel follows, will do."""
        formula, (batch, heads, queries, width) = problem.formula, problem.q.shape
        if problem.far_field is not None or not varies_by_place(formula):
            return None
        least = _WORK_TO_HIDE if may_choose_nothing(formula) else _WORK_TO_FADE
        per_key = batch * heads * queries * (width + problem.v.shape[3])
        most = per_key * problem.k.shape[2]
        if most < least or most < least * self._threads():
            return None
        boxes = self._boxes(problem)
        if per_key * np.maximum(boxes.stop - boxes.first, 0).mean() < least * self._threads():
            return None
        relevance = Relevance(boxes, FLOAT64 if problem.q.dtype.itemsize == 8 else FLOAT32)
        return relevance if relevance.is_worth_a_search() else None

    def _forward(self, problem: Pairwise, live: LiveTiles | None) -> Attended:
        arguments, dtype = self._pairwise_arguments(problem, None, live)
        rows = arguments["q"].shape[:3]
        out = arguments["out"] = np.empty((*rows, arguments["v"].shape[3]), dtype)
        peak = arguments["peak"] = np.empty(rows, dtype)
        total = arguments["total"] = np.empty(rows, dtype)
        extension.native.pairwise(arguments)
        if live is not None and not problem.formula.softmax:
            total[total == 0] = 1  # weights of zero may still have gradients
        return Attended(self._from_numpy(out), self._from_numpy(peak), self._from_numpy(total))

    def _backward(
        self, problem: Pairwise, attended: Attended, cotangents: Cotangents, live: LiveTiles | None
    ) -> Gradients:
        wanted = cotangents.wanted
        arguments, dtype = self._pairwise_arguments(problem, wanted, live)
        arguments["cotangent"] = self._data(cotangents.out, dtype)
        arguments["d_lse"] = self._view(cotangents.lse, dtype)
        saved = [self._view(x, dtype) for x in attended]
        arguments["out"], arguments["peak"], arguments["total"] = saved

        batch, heads, queries, width = arguments["q"].shape
        found: Gradients = {}
        for name in ("q", "k", "v"):
            if name in wanted:
                shape = (batch, heads, *arguments[name].shape[2:])
                found[name] = arguments["d_" + name] = np.empty(shape, dtype)
        if "omega" in wanted and problem.omega is not None:
            found["omega"] = arguments["d_omega"] = np.zeros((batch, heads, width // 2), dtype)
        encoded = program(problem.formula, wanted)
        if encoded.has_time_gradient:
            for name, count in (("query_times", queries), ("key_times", arguments["k"].shape[2])):
                found[name] = arguments["d_" + name] = np.zeros((batch, heads, count), dtype)
        for place in encoded.operand_gradients:
            name, kind, _ = problem.formula.operands[place]
            shape = arguments[_OPERAND_NAMES[place]].shape
            if kind != "pair":
                shape = (batch, heads) if kind == "head" else (batch, heads, shape[-1])
            found[name] = arguments["d_" + _OPERAND_NAMES[place]] = np.zeros(shape, dtype)
        extension.native.pairwise(arguments)
        return {name: self._from_numpy(x) for name, x in found.items()}

    def _pairwise_refusal(self, problem: Pairwise) -> str | None:
        if len(problem.operands) > MOST_OPERANDS:
            return f"the CPU kernel takes at most {MOST_OPERANDS} operands"
        if problem.k.shape[2] > _MOST_KEYS:
            return f"the CPU kernel takes at most {_MOST_KEYS} keys"
        return None

    def _pairwise_arguments(
        self, problem: Pairwise, wanted: frozenset[str] | None, live: LiveTiles | None
    ) -> tuple[Arguments, Dtype]:
        """`wanted` is None going forward."""
        view = self._view
        arguments, dtype = self._start(
            problem.q, problem.k, problem.v, problem.key_mask, self._data
        )
        arguments["scale"] = problem.scale
        arguments["left"], arguments["right"] = problem.left, problem.right
        if isinstance(problem.query_start, int):
            arguments["query_start"] = problem.query_start
        else:
            arguments["query_starts"] = view(problem.query_start, INT64)
        if problem.mask is not None:
            arguments["mask"] = view(problem.mask, BOOL)
        if problem.segments is not None:
            arguments["first"], arguments["stop"] = (view(x, INT32) for x in problem.segments)
        if problem.sinks is not None:
            arguments["sinks"] = view(problem.sinks, dtype)
        if problem.dropout is not None:
            arguments["dropout_rate"] = problem.dropout.rate
            arguments["dropout_threshold"] = hashing.threshold(problem.dropout.rate)
            arguments["seed"] = view(problem.dropout.seed, INT32)
        if problem.omega is not None:
            arguments["omega"] = view(problem.omega, FLOAT64)
            arguments["rotate_values"] = problem.rotate_values
        if problem.key_times is not None:
            arguments["key_times"] = view(problem.key_times, FLOAT64)
            arguments["query_times"] = view(problem.query_times, FLOAT64)
        if live is not None:
            arguments["live_height"] = live.grid.height
            arguments["live_starts"], arguments["live_runs"] = live.as_runs()

        formula = problem.formula
        arguments["program"] = program(formula, wanted).words
        for name, operand, x in zip(_OPERAND_NAMES, formula.operands, problem.operands):  # noqa: B905
            arguments[name] = view(x, _STORED.get(operand.type, dtype))
        if arguments["k"].shape[2] > _FEW_KEYS:
            arguments["bfloat16_products"] = arguments["q"].dtype == _BFLOAT16_BITS
            arguments["wide_out"] = problem.wide_out
            if problem.far_field is not None and self._far_field:
                arguments["far_program"] = program(problem.far_field.formula, wanted).words
                arguments["student"] = problem.far_field.student
        return arguments, dtype
