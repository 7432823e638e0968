"""The launches of the recurrent engine, for CUDA and Metal alike.

Only the scan goes along the sequence. All other work is on one chunk, so any shape fills a device.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from arrayattn_backends.formulas.recurrence import DECAY
from arrayattn_backends.gpu.declarations import members
from arrayattn_backends.gpu.limits import DTYPES, LONGEST
from arrayattn_backends.gpu.rules import RuleStages, StateRuleVariant, rule_stages
from arrayattn_backends.gpu.stages import ROWS, STRIP, THREADS, Stage, steps
from arrayattn_backends.problems import Array, Gradients, Recurrent, StateCotangents

LARGEST_STATE = (128, 256)
_FEWEST_RUNS = 4  # finding the runs' maps triples a scan's work
_AXES = {"head": "hc", "token": "bhr", "like_k": "bhrc", "like_v": "bhrc"}
_CARRIED = {"earlier_peak": "peak", "running_total": "total", "later_total": "total"}

Shape = tuple[int, ...]


class Device(Protocol):
    """What differs between CUDA and Metal, beside the dialect of the source."""

    @property
    def scans_at_once(self) -> int:
        """The blocks of a scan that fill it."""

    def strided(self, x: Array) -> tuple[Array, Sequence[int]]:
        """The array to launch with, and the strides that a kernel will see, in elements."""

    def launch(
        self, stage: Stage, blocks: int, values: Mapping[str, Any], shapes: Mapping[str, Shape]
    ) -> Sequence[Array]:
        """New arrays for the outputs that have `shapes`. The stage must write to no other."""


def _padded(width: int) -> int:
    return 32 * math.ceil(width / 32)


def variant_of(
    problem: Recurrent, dtype_name: Callable[[Array], str], place: str
) -> StateRuleVariant:
    names = [dtype_name(x) for x in (*problem[:3], *problem.operands)]
    storage = tuple({"float32": "float", "bool": "bool"}.get(x, "Data") for x in names)
    widths = _padded(problem.k.shape[3]), _padded(problem.v.shape[3])
    return StateRuleVariant(problem.formula, names[0], storage, *widths, place)


def refusal(
    problem: Recurrent, variant: StateRuleVariant, kernels: str, most_blocks: int
) -> str | None:
    (batch, _, tokens, width), value_width = problem.k.shape, problem.v.shape[3]
    if variant.dtype not in DTYPES:
        return f"the {kernels} kernels take {', '.join(DTYPES)}, not {variant.dtype}"
    if width > LARGEST_STATE[0] or value_width > LARGEST_STATE[1]:
        most = "{} × {}".format(*LARGEST_STATE)
        return f"the {kernels} kernels take states up to {most}, not {width} × {value_width}"
    if tokens > LONGEST:
        return f"the {kernels} kernels take up to {LONGEST} tokens, not {tokens}"
    chunks = math.ceil(tokens / _span(variant, width))
    if batch * problem.heads * max(chunks, variant.value_width // STRIP) > most_blocks:
        return f"{batch * problem.heads} heads of this length are too many for one {kernels} launch"
    return None


def _span(variant: StateRuleVariant, width: int) -> int:
    """The tokens of a chunk. Many more writes than features would erase a state by cancelling."""
    stages = rule_stages(variant, None)
    return (min(max(2 * width, 8), ROWS) if stages.has_feedback else ROWS) // stages.slots or 1


class Launches:
    """One pass over a problem. Its `values` are the numbers and arrays that stages take by name."""

    def __init__(self, device: Device, problem: Recurrent, variant: StateRuleVariant) -> None:
        self.device, self.problem, self.variant = device, problem, variant
        self.stages = stages = rule_stages(variant, None)
        self.steps = steps(variant.width, variant.value_width, variant.dtype == "float32")
        (batch, _, tokens, width), value_width = problem.k.shape, problem.v.shape[3]
        span, self.lanes = _span(variant, width), batch * problem.heads
        self.chunks = math.ceil(tokens / span)
        self.count = self.lanes * self.chunks
        self.like_k: Shape = (self.count, ROWS, variant.width)
        self.like_v: Shape = (self.count, ROWS, variant.value_width)
        self.last = (batch, problem.state_heads, width, value_width)
        starts = sum(1 << row for row in range(0, ROWS, stages.slots))
        self.values: dict[str, Any] = {
            **{"heads": problem.heads, "tokens": tokens, "width": width},
            **{"value_width": value_width, "span": span, "chunks": self.chunks},
            **{"all_chunks": self.count, "slots": stages.slots, "by_feature": stages.by_feature},
            **{"starts": starts, "before": starts * stages.before % 2**ROWS},
            **{"initial_step": 1, "last_step": problem.heads // problem.state_heads},
            **{"wants_last": False, "keeps": False},
        }
        arrays = zip(problem.formula.operands, (*problem[:3], *problem.operands), strict=True)
        for place, (operand, x) in enumerate(arrays):
            self.values |= self._described(f"x{place}", x, _AXES[operand.kind])
        self.values |= self._described("key_mask", problem.key_mask, "br")
        self.values |= self._described("firsts", problem.segments and problem.segments.first, "br")
        state, peak, total = (*(problem.initial or ()), None, None, None)[:3]
        self.values |= self._described("initial", state, "bhrc")
        self.values |= self._described("peak", peak, "bhc") | self._described("total", total, "bhc")

    def forward(self) -> tuple[Array, tuple[Array, ...]]:
        problem, values = self.problem, self.values
        out = {"out": (*self.last[:1], problem.heads, *problem.v.shape[2:])}
        last = {"last": self.last} if problem.wants_last else {}
        if values["tokens"] == 1 and (decode := self.stages.decode):
            shapes = out | last | self._carried_shapes()
            self._launch(decode, self.lanes, shapes, wants_last=problem.wants_last)
        else:
            self._prepare(keeps=False)
            self._drop("keys", "readers", "feedback", "values", "fades", "feeds")
            self._scan(False, {"reads": self.like_v} | last)
            self._sweep(self.stages.output, out)
        names = ["last", *self._carried_shapes()] * problem.wants_last
        return values["out"], tuple(values[name] for name in names)

    def backward(self, cotangents: StateCotangents) -> Gradients:
        problem, values = self.problem, self.values
        stages = rule_stages(self.variant, cotangents.wanted - {"initial_state"})
        states = (self.count, self.variant.value_width, self.variant.width)
        kept = {"written": self.like_v, "states": states}
        self._prepare(keeps=True)
        self._drop("values")
        self._scan(False, kept | ({"reads": self.like_v} if stages.plan.needs_reads else {}))
        self._drop("given")
        forward = {name: values[name] for name in kept}

        values |= self._described("cotangent", cotangents.out, "bhrc")
        self._sweep(stages.d_reads, {"d_reads": self.like_v})
        values |= self._described("initial", cotangents.state, "bhrc")
        values |= {"given": values["d_reads"], "initial_step": values["last_step"], "last_step": 1}
        first = {"last": (self.last[0], problem.heads, *self.last[2:])}
        self._scan(True, kept | (first if "initial_state" in cotangents.wanted else {}))
        found = {"initial_state": values["last"]} if "last" in values else {}
        if not stages.plan.gradients:
            return found

        self._drop("faded_keys", "faded_readers", "solved_feedback", "pairs")
        values |= {"d_states": values["states"], "d_written": values["written"]} | forward
        values["d_values"], wants_decay = values["d_written"], DECAY in stages.plan.d_terms
        shapes = {"d_keys": self.like_k, "d_readers": self.like_k}
        shapes |= {"d_decays": self.like_k} if wants_decay else {}
        if stages.has_feedback:
            shapes |= {"d_feedback": self.like_k, "d_values": self.like_v}
        self._launch(self.steps.pull, self.count, shapes, wants_decay=wants_decay)
        return found | self._operand_gradients(stages)

    def _operand_gradients(self, stages: RuleStages) -> Gradients:
        problem, values = self.problem, self.values
        found: Gradients = {}
        operands, arrays = problem.formula.operands, (*problem[:3], *problem.operands)
        lanes = (self.last[0], problem.heads)
        if "later_total" in stages.summaries:
            values |= self._described("total", None, "")
            self._carry("later_total", stages.summaries["later_total"])
        for number, stage in enumerate(stages.gradients):
            places = [int(x.name[3:]) for x in members(stage.outputs) if x.name != "sums"]
            shapes = {f"d_x{n}": (*lanes, *arrays[n].shape[2:]) for n in places}
            if stages.sums and number == 0:
                shapes["sums"] = (*lanes, self.chunks, len(stages.sums))
            self._sweep(stage, shapes)
            found |= {operands[n].name: values[f"d_x{n}"] for n in places}
        for place in dict.fromkeys(stages.sums):
            own = slice(stages.sums.index(place), len(stages.sums) - stages.sums[::-1].index(place))
            found[operands[place].name] = values["sums"][..., own].sum(2)
        return found

    def _prepare(self, keeps: bool) -> None:
        stages, like_k, like_v = self.stages, self.like_k, self.like_v
        for operation, stage in stages.summaries.items():
            self._carry(operation, stage)
        shapes = {"keys": like_k, "readers": like_k, "values": like_v}
        shapes |= {"feedback": like_k} if stages.has_feedback else {}
        shapes |= {"fades": like_k[: 2 + stages.by_feature], "rates": like_k[::2]}
        shapes |= {f"{x.op}s": like_k for x in stages.plan.scans if keeps}
        self._sweep(stages.terms, shapes | self._carried_shapes(), keeps=keeps)

        square = (self.count, ROWS, ROWS)
        shapes = {"faded_keys": like_k, "faded_readers": like_k}
        shapes |= {"pairs": square, "table": (self.count, 4, ROWS)}
        if stages.has_feedback:
            shapes |= {"solved_feedback": like_k, "solved_values": like_v, "feeds": square}
        self._launch(self.steps.prepare, self.count, shapes)
        self.values["given"] = self.values.pop("solved_values", self.values["values"])

    def _carry(self, operation: str, summary: Stage) -> None:
        """Replaces the peak or total before the first chunk by one before each."""
        if self.chunks == 1:
            return
        name, width = _CARRIED[operation], self.variant.width
        start = {"initial": self.values[name], "initial_layout": self.values[f"{name}_layout"]}
        self._sweep(summary, {"summaries": (self.count, 2, width)}, **{name: None})
        shape = (self.last[0], self.problem.heads, self.chunks, width)
        flags = {"is_peak": name == "peak", "backward": operation == "later_total"}
        self._launch(self.steps.carry, self.lanes, {"entering": shape}, **start, **flags)
        self.values |= self._described(name, self.values.pop("entering"), "bhrc")

    def _scan(self, backward: bool, shapes: Mapping[str, Shape]) -> None:
        """With too few heads to fill the device, runs of chunks go side by side."""
        stage = self.steps.scan_back if backward else self.steps.scan
        width, value_width = self.variant.width, self.variant.value_width
        strips = self.lanes * value_width // STRIP
        runs = min(self.device.scans_at_once // strips, math.isqrt(self.chunks))
        run_chunks = math.ceil(self.chunks / runs) if runs >= _FEWEST_RUNS else self.chunks
        runs = math.ceil(self.chunks / run_chunks)
        self.values |= {"runs": runs, "run_chunks": run_chunks}
        if runs > 1:
            maps = {"maps": (self.lanes * runs, value_width + width, width)}
            blocks = self.lanes * runs * (value_width + width) // STRIP
            self._launch(stage, blocks, maps, summarises=True, wants_reads=False)
            entering = {"entering": (self.lanes * runs, value_width, width)}
            self._launch(self.steps.join, strips, entering, backward=backward)
        flags = {"wants_reads": "reads" in shapes, "wants_last": "last" in shapes}
        self._launch(
            stage, strips * runs, shapes, summarises=False, keeps="states" in shapes, **flags
        )
        self._drop("maps", "entering")

    def _carried_shapes(self) -> dict[str, Shape]:
        names = ("last_peak", "last_total") * self.problem.formula.carries
        return dict.fromkeys(names, self.last[:3])

    def _described(self, name: str, x: Array | None, axes: str) -> dict[str, Any]:
        """An array whose axes are some of batch, head, row and column, with its layout."""
        layout = [0, 0, 0, 0, 1]
        if x is not None:
            x, strides = self.device.strided(x)
            for axis, size, stride in zip(axes, x.shape, strides, strict=True):
                layout["bhrc".index(axis)] = stride if size > 1 else 0
                if axis == "h":
                    layout[4] = self.problem.heads // size
        return {name: x, f"{name}_layout": layout}

    def _sweep(self, stage: Stage, shapes: Mapping[str, Shape], **flags: Any) -> None:
        self._launch(stage, math.ceil(self.count / (THREADS // 32)), shapes, **flags)

    def _launch(self, stage: Stage, blocks: int, shapes: Mapping[str, Shape], **flags: Any) -> None:
        outputs = self.device.launch(stage, blocks, self.values | flags, shapes)
        self.values |= zip(shapes, outputs, strict=True)

    def _drop(self, *names: str) -> None:
        """Gives scratch memory back as soon as it has served."""
        for name in names:
            self.values.pop(name, None)
