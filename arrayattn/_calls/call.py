"""A mechanism's `Operation`, the `Call` that leads it to the engines, and the `Job` of both."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, overload

import numpy as np

from arrayattn._calls.cache import Cache
from arrayattn._engines.arrays import cast, sum_heads, sum_to
from arrayattn._engines.documents import segments_of
from arrayattn._engines.portable import Blank
from arrayattn._routing.choice import Problem, Tokenwise, choose
from arrayattn._routing.dispatch import NUMPY, backend_of
from arrayattn._routing.first_use import Wanted
from arrayattn_backends.problems import (
    Array,
    Attended,
    Cotangents,
    Factorised,
    Gradients,
    Pairwise,
    Recurrent,
    Segments,
)
from arrayattn_backends.protocols import (
    Arrays,
    Axes,
    Backend,
    FactorisedKernel,
    Host,
    PairwiseBackward,
    PairwiseKernel,
    RecurrentKernel,
)
from arrayattn_backends.spoiled import with_spoiled_counted

Results = Sequence[Array]

BY_TOKEN = ("key_mask", "segments")  # which have no head axis

_OPERATIONS: dict[str, type["Operation"]] = {}
_CONSTANTS = {"None": None, "True": True, "False": False}


@dataclass(frozen=True)
class Operation:
    """A mechanism's maths. Its fields are the options: numbers, booleans, None or a line of text.

    `arrays` come checked, and hold only what was given. Data has the shape (B, H, N, D).
    """

    has_far_field = False  # whether decoding can use a horizon

    def __init_subclass__(cls) -> None:
        _OPERATIONS[cls.__name__] = cls  # a saved graph names it

    @property
    def outputs(self) -> int:
        return 1

    def axes(self) -> Axes:
        """Which of its arrays lack a batch axis or a head axis, for `vmap` to fold into."""
        return Axes()

    def with_heads(self, times: int) -> "Operation":
        """The same for that many times the heads."""
        return self

    def problem(self, call: "Call", arrays: Arrays) -> Problem | Tokenwise | None:
        """What it asks of an engine or a kernel, if anything."""
        return None

    def forward(self, call: "Call", arrays: Arrays) -> Results:
        """The outputs, then whatever `backward` wants kept."""
        raise NotImplementedError

    def output(self, call: "Call", arrays: Arrays) -> Results:
        """The outputs alone, for a mechanism that saves work by keeping nothing."""
        return self.forward(call, arrays)[: self.outputs]

    def backward(
        self, call: "Call", arrays: Arrays, results: Results, cotangents: Cotangents
    ) -> Gradients:
        """By array. Each may be wider, have axes still to be summed, or be left out if zero."""
        raise NotImplementedError

    def decode(self, call: "Call", arrays: Arrays, cache: Cache) -> Results:
        """The outputs of new tokens, which it adds to the cache."""
        raise NotImplementedError


class Call(NamedTuple):
    """Where an operation computes, and its way to the engines."""

    backend: Backend
    impl: str
    traced: bool = False  # autodiff follows the portable code
    blank: bool = False  # nothing is computed: results have the right shapes alone

    @overload
    def kernel(self, problem: Pairwise) -> PairwiseKernel: ...
    @overload
    def kernel(self, problem: Recurrent, wanted: Wanted = None) -> RecurrentKernel: ...
    @overload
    def kernel(self, problem: Factorised) -> FactorisedKernel: ...
    def kernel(self, problem: Problem, wanted: Wanted = None) -> Any:
        if self.blank:
            return Blank(self.backend)
        return choose(self.backend, self.impl, problem, wanted, self.traced)[0]

    def segments(self, arrays: Arrays) -> Segments | None:
        labels = arrays.get("segments")
        if labels is None or self.blank or 0 in labels.shape:
            return None
        backend = self.backend
        # Another library's dozen small operations would take a tenth of a short call.
        host = None if backend.on_accelerator(labels) else backend.host_copy(labels)
        if host is None or self.traced:
            return segments_of(backend, labels)
        return Segments(*(backend.from_numpy(x, labels) for x in segments_of(NUMPY, host)))

    def pairwise(self, problem: Pairwise) -> Attended:
        if not (problem.formula.built_in or self.blank):
            problem = with_spoiled_counted(self.backend, problem)
        return self.kernel(problem).pairwise_forward(problem)

    def pairwise_backward(
        self, problem: Pairwise, attended: Attended, cotangents: Cotangents
    ) -> Gradients:
        if self.blank:
            return {}
        if not problem.formula.built_in:
            problem = with_spoiled_counted(self.backend, problem)
        wanted = cotangents.wanted
        kernel: PairwiseBackward = choose(self.backend, self.impl, problem, wanted, self.traced)[0]
        # Only the code that found the statistics gets the same bits for a logit again.
        if not kernel.has_backward or kernel.name != self.kernel(problem).name:
            problem = problem._replace(needs_statistics=True)
            kernel, _ = choose(self.backend, "auto", problem, wanted)
            attended = kernel.pairwise_forward(problem)
        return kernel.pairwise_backward(problem, attended, cotangents)

    def data_gradients(self, problem: Pairwise, attended: Attended, d_out: Array) -> Results:
        """Those of q, k and v, each in its array's shape."""
        xp, start = self.backend.xp, Cotangents(d_out, None, frozenset("qkv"))
        found = self.pairwise_backward(problem, attended, start)
        return [
            sum_heads(xp, found[name], x.shape[1]) if name in found else xp.zeros_like(x)
            for name, x in zip("qkv", problem[:3], strict=True)
        ]


class Job(NamedTuple):
    """An operation and its call, as a backend takes them. It implements `protocols.Job`."""

    operation: Operation
    call: Call
    variables: tuple[str, ...] = ()

    @property
    def impl(self) -> str:
        return self.call.impl

    @property
    def outputs(self) -> int:
        return self.operation.outputs

    def output(self, arrays: Arrays) -> Results:
        with self.call.backend.scope(next(iter(arrays.values()))):
            return self.operation.output(self.call, arrays)

    def forward(self, arrays: Arrays) -> tuple[Array, ...]:
        with self.call.backend.scope(next(iter(arrays.values()))):
            return tuple(self.operation.forward(self.call, arrays))

    def backward(
        self,
        arrays: Arrays,
        results: Results,
        cotangents: Sequence[Array | None],
        wanted: Sequence[str],
    ) -> tuple[Array, ...]:
        xp = self.call.backend.xp
        with self.call.backend.scope(next(iter(arrays.values()))):
            d_out = xp.zeros_like(results[0]) if cotangents[0] is None else cotangents[0]
            d_second = cotangents[1] if len(cotangents) > 1 else None  # a log-sum-exp, or a state
            start = Cotangents(d_out, d_second, frozenset(wanted))
            found = self.operation.backward(self.call, arrays, results, start)
            return tuple(_gradient_of(xp, arrays[name], found.get(name)) for name in wanted)

    def traceable(self) -> "Job":
        return self._replace(call=Call(self.call.backend.traceable(), "portable", traced=True))

    def axes(self, names: Collection[str]) -> Axes | None:
        # Dropout hashes the batch item and the head, and a call has one seed.
        return None if "seed" in names else self.operation.axes()

    def with_heads(self, times: int) -> "Job":
        return self._replace(operation=self.operation.with_heads(times))

    def on_numpy(self, views: Arrays) -> tuple["Job", Arrays]:
        arrays = dict(views)
        for name, x in views.items():
            if name in ("times", "query_times"):
                arrays[name] = x.astype(np.float64, copy=False)
            elif x.dtype.kind == "i" and name != "seed":
                arrays[name] = x.astype(np.int64, copy=False)
        return Job(self.operation, Call(NUMPY, self.call.impl), self.variables), arrays

    def host(self, like: Array) -> Host | None:
        """Where its backend would make it, if not in the library of `like`."""
        return None if self.call.impl == "portable" else self.call.backend.host(like)

    def shapes_only(self) -> "Job":
        return self._replace(call=Call(self.call.backend, "portable", blank=True))

    def encode(self) -> tuple[str, list[float], list[int]]:
        lines = [f"{__name__}:rebuild", type(self.operation).__name__, self.impl]
        numbers: dict[str, list[Any]] = {"float": [], "int": []}
        for name in self.operation.__dataclass_fields__:
            option = getattr(self.operation, name)
            lines.append(_type_word(option))
            if lines[-1] in numbers:
                numbers[lines[-1]].append(option)
        return "\n".join(lines), numbers["float"], numbers["int"]


def _gradient_of(xp: Any, x: Array, gradient: Array | None) -> Array:
    if gradient is None:
        return xp.zeros_like(x)
    return cast(xp, sum_to(xp, gradient, tuple(x.shape)), x.dtype)


def _type_word(option: object) -> str:
    if isinstance(option, str):
        return "=" + option
    if option is None:
        return "None"
    if isinstance(option, bool):
        return "True" if option else "False"
    return "int" if isinstance(option, int) else "float"


def rebuild(text: str, floats: Sequence[float], integers: Sequence[int], like: Array) -> Job:
    """The inverse of `Job.encode`."""
    _, kind, impl, *words = text.split("\n")
    # An integer passes untouched, since `int` would tie a compiler's symbol to one value.
    numbers = {"float": iter(floats), "int": iter(integers)}
    options = [next(numbers[x]) if x in numbers else _CONSTANTS.get(x, x[1:]) for x in words]
    return Job(_OPERATIONS[kind](*options), Call(backend_of(like=like), impl))
