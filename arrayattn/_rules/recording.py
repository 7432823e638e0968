"""A traced rule, and the formula that it becomes once its operands' types are known.

A recording is JSON, so it crosses `torch.compile` and `torch.export` as text, and runs no code when
it is read.
"""

import json
from functools import lru_cache
from typing import Any, NamedTuple

from arrayattn._rules.arithmetic import converted, operate
from arrayattn._rules.differences import SIDES, SUMS, Differences, running_sum
from arrayattn_backends.formulas import graph
from arrayattn_backends.formulas.graph import Formula, Node, Operand

# What `pair` offers that reaches a kernel as one more operand.
SCALE = Operand("pair.scale", "head", "float")
QUERY_INDEX = Operand("pair.query_index", "query", "int")
KEY_INDEX = Operand("pair.key_index", "key", "int")

_BY_INDEX = " by index"
_LEAVES = {
    "dot": graph.DOT,
    "query_norm2": graph.QUERY_NORM2,
    "key_norm2": graph.KEY_NORM2,
    "width": graph.WIDTH,
    "offset": graph.OFFSET,
}


class Recording(NamedTuple):
    """Each step is ("constant", number), ("operand", name), ("pair", field) or (op, *steps).

    A layer adds ("sum", name, side): a "span" operand's running sum at the query or at the key.
    """

    name: str
    kinds: dict[str, str]  # of the operands, in order
    steps: list[tuple[Any, ...]]
    logit: int | None  # None without a softmax
    gain: int | None
    built_in: bool

    def reads(self, field: str) -> bool:
        return any(tuple(step) == ("pair", field) for step in self.steps)

    @property
    def scales_queries(self) -> bool:
        """Whether `scale` can go into q, because the rule sees q in no other way."""
        return self.reads("score") and not (self.reads("dot") or self.reads("query_norm2"))

    @property
    def subtracted(self) -> frozenset[str]:
        """The operands that may be terms of a difference, or be compared."""
        used = (step[1:] for step in self.steps if step[0] in (*SUMS, *graph.COMPARISONS))
        terms = (self.steps[index] for indices in used for index in indices)
        return frozenset(step[1] for step in terms if step[0] == "operand")

    def with_running_sums(self, sources: dict[str, str]) -> "Recording":
        """With some "query" and "key" operands as running sums of the spans that `sources` names.

        Each span takes the place of the operand of that name.
        """
        steps = list(self.steps)
        for place, (op, name, *_) in enumerate(self.steps):
            if op == "operand" and name in sources:
                kind, source = self.kinds[name], sources[name]
                steps[place] = (op, source) if kind == "span" else ("sum", source, kind)
        kinds = {
            name: "span" if name in sources else kind
            for name, kind in self.kinds.items()
            if sources.get(name, name) == name
        }
        return self._replace(kinds=kinds, steps=steps)

    def as_text(self) -> str:
        return json.dumps(self, separators=(",", ":"))


@lru_cache(maxsize=256)
def from_text(text: str) -> Recording:
    return Recording(*json.loads(text))


@lru_cache(maxsize=256)
def across_gaps(text: str) -> str:
    """The recording for keys that do not stand at their positions, which its indices then give."""
    recording = from_text(text)
    lags = (["pair", "offset"], ["pair", "lag"])
    steps = [("pair", x[1] + _BY_INDEX) if list(x) in lags else x for x in recording.steps]
    return recording._replace(steps=steps).as_text()


@lru_cache(maxsize=256)
def operands_of(described: str) -> tuple[Operand, ...]:
    """From words of the form name:kind:type. The type "wide" is float64 beside narrower data."""
    return tuple(Operand(*word.split(":")) for word in described.split())


@lru_cache(maxsize=512)
def formula_of(
    text: str, given: tuple[Operand, ...], timed: bool, ordinary: bool = False
) -> Formula:
    """The formula for these operands. Their parts, and what it needs of `pair`, follow them.

    It is shorter if every "span" operand is known to be `ordinary`.
    """
    recording = from_text(text)
    narrow = {x.name: x._replace(type="float") if x.type == "wide" else x for x in given}
    operands = [x for x in narrow.values() if x.kind != "span"]

    def operand(wanted: Operand) -> Node:
        if wanted not in operands:
            operands.append(wanted)
        return graph.operand_leaf(tuple(operands), operands.index(wanted))

    def field(name: str) -> Node:
        if name == "score":
            scaled = recording.scales_queries
            return graph.DOT if scaled else operate("multiply", operand(SCALE), graph.DOT)
        if name.startswith("lag"):
            offset = name.replace("lag", "offset")
            return graph.TIME_LAG if timed else converted(field(offset), "float")
        if name.endswith(_BY_INDEX):
            return operate("subtract", operand(QUERY_INDEX), operand(KEY_INDEX))
        return _LEAVES.get(name) or operand(QUERY_INDEX if name == "query_index" else KEY_INDEX)

    wide = {operand(narrow[x.name]): x.name for x in given if x.type == "wide"}
    differences = Differences(operand, wide, ordinary)
    nodes: list[Node] = []
    for op, *args in recording.steps:
        if op == "constant":
            nodes.append(graph.constant(args[0]))
        elif op == "sum":
            nodes.append(running_sum(*args))
        elif op == "operand" and narrow[args[0]].kind == "span":
            nodes.append(differences.between(*(running_sum(args[0], side) for side in SIDES)))
        elif op == "operand":
            nodes.append(operand(narrow[args[0]]))
        elif op == "pair":
            nodes.append(field(args[0]))
        else:
            try:
                nodes.append(operate(op, *(nodes[index] for index in args)))
            except TypeError as error:
                floats = ", ".join(x.name for x in narrow.values() if x.type == "float")
                raise TypeError(
                    f"{recording.name} was given floats for {floats}: {error}"
                ) from None

    logit, gain = (
        None if index is None else converted(nodes[index], "float")
        for index in (recording.logit, recording.gain)
    )
    if wide or any(step[0] == "sum" for step in recording.steps):
        logit, gain = (x and differences.resolved(x) for x in (logit, gain))
    if recording.built_in:  # a user's rule rounds each step, as NumPy would
        fused = graph.rewritten([x for x in (logit, gain) if x], _fuse)
        logit, gain = logit and fused[logit], gain and fused[gain]
    softmax = logit is not None
    return Formula(
        recording.name, tuple(operands), logit or graph.ZERO, gain, softmax, recording.built_in
    )


def _fuse(node: Node, args: list[Node]) -> Node | None:
    if node.op == "add" and node.type == "float":
        for product, rest in (args, args[::-1]):
            if product.op == "multiply" and product.scope == node.scope:
                return graph.apply("multiply_add", *product.args, rest)
    return None
