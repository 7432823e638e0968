"""What a backend provides: one adapter for its library, and any kernels for the engines."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

from arrayattn_backends.problems import (
    Array,
    Attended,
    Cotangents,
    Factorised,
    FactorisedGradients,
    Gradients,
    Pairwise,
    Pursued,
    Pursuit,
    Recurrent,
    Rotation,
    SoftmaxFactor,
    StateCotangents,
    Summary,
)

Arrays = Mapping[str, Array]


class Kernel(Hashable, Protocol):
    """Compiled code for some of the engines. It takes and returns its backend's own arrays."""

    @property
    def name(self) -> str: ...

    @property
    def engines(self) -> tuple[type, ...]:
        """The problems that it has code for. It follows each one's protocol below."""

    @property
    def compiled_on_use(self) -> bool:
        """Whether it is a `CompiledOnUse`, whose variants are checked before they are trusted."""

    def refusal(self, problem: Any) -> str | None:
        """Why it cannot take a problem of its engines, forward and backward, or None.

        It reads no values.
        """


class PairwiseKernel(Kernel, Protocol):
    @property
    def has_backward(self) -> bool:
        """If not, it refuses `needs_statistics`, and what takes that runs both passes again."""

    @property
    def turns_as_it_reads(self) -> bool:
        """Whether a few queries read an unturned cache as fast as a turned one."""

    @property
    def pursuit(self) -> "PursuitKernel | None": ...

    def pairwise_forward(self, problem: Pairwise) -> Attended: ...


class UsualTraits:
    """A kernel inherits these and states only where it differs, so a new trait has one default."""

    compiled_on_use = False
    has_backward = True
    turns_as_it_reads = False

    @property
    def pursuit(self) -> "PursuitKernel | None":
        return None


class PairwiseBackward(PairwiseKernel, Protocol):
    """One that `has_backward`."""

    def pairwise_backward(
        self, problem: Pairwise, attended: Attended, cotangents: Cotangents
    ) -> Gradients: ...


class RecurrentKernel(Kernel, Protocol):
    def recurrent_forward(self, problem: Recurrent) -> tuple[Array, tuple[Array, ...]]:
        """The output, and the last state."""

    def recurrent_backward(self, problem: Recurrent, cotangents: StateCotangents) -> Gradients: ...


class FactorisedKernel(Kernel, Protocol):
    def factorised_forward(self, problem: Factorised) -> tuple[Array, Summary]:
        """The output, and the summary of all keys."""

    def factorised_backward(
        self, problem: Factorised, summary: Summary, cotangent: Array
    ) -> FactorisedGradients: ...


class PursuitKernel(Protocol):
    """What a kernel may add to shorten the time between RPC's iterations."""

    most_kept_iterations: int

    def pursuit_forward(self, problem: Pursuit) -> tuple[Array, Array]:
        """The cleaned keys and the next `pending`."""

    def pursuit_backward(self, problem: Pursuit, d_cleaned: Array, d_next: Array | None) -> Pursuit:
        """The gradient of each field. `d_next` is None, for zeros, in the last iteration."""

    def pursuit_output(self, problem: Pursued) -> Array:
        """The last L, keeping nothing for a backward."""

    def pursuit_kept(self, problem: Pursued) -> Sequence[Array]:
        """Each iteration's cleaned keys, L, its peak and total, and the next `pending`."""

    def pursuit_gradients(
        self, problem: Pursued, kept: Sequence[Array], cotangent: Array
    ) -> Sequence[Array]:
        """Those of k and v. A masked key's may be anything."""


@runtime_checkable
class TokenwiseKernel(Protocol):
    """What a kernel may add for the calls that use no engine. Results have the working dtype."""

    @property
    def name(self) -> str: ...

    def tokenwise_refusal(self) -> str | None: ...

    def rotate(self, problem: Rotation) -> Array: ...

    def gram_forward(self, problem: SoftmaxFactor) -> Array:
        """The excess."""

    def gram_backward(self, problem: SoftmaxFactor, d_excess: Array) -> Array:
        """The gradient of x. That of the excess is (B, 1)."""


class Axes(NamedTuple):
    """The names of a job's arrays that are not (B or 1, a divisor of H, ...)."""

    parameters: Collection[str] = ()  # (heads, ...)
    headless: Collection[str] = ()  # (B or 1, ...)
    broadcast: Collection[str] = ()  # (B or 1, H or 1, ...)


class Differentiable(Hashable, Protocol):
    """A job as autodiff sees it. A backend may wrap one, to change where it computes.

    Its arrays go by name, and the first is data. Its results are its `outputs`, which have
    derivatives, then whatever the backward wants kept.
    """

    @property
    def variables(self) -> tuple[str, ...]:
        """The arrays that the caller may want gradients for."""

    @property
    def outputs(self) -> int: ...

    def output(self, arrays: Arrays) -> Sequence[Array]:
        """The outputs alone, when no backward will follow."""

    def forward(self, arrays: Arrays) -> tuple[Array, ...]: ...

    def backward(
        self,
        arrays: Arrays,
        results: Sequence[Array],
        cotangents: Sequence[Array | None],
        wanted: Sequence[str],
    ) -> tuple[Array, ...]:
        """The closed-form gradient of each wanted array. A cotangent of None is zero."""

    def traceable(self) -> "Differentiable":
        """The same job in array operations alone, which autodiff can see through."""

    def axes(self, names: Collection[str]) -> Axes | None:
        """Those of its arrays, or None if a result depends on its batch item's place."""

    def with_heads(self, times: int) -> Self:
        """The same job, which has parameters, for that many times the heads."""


class Job(Differentiable, Protocol):
    """One call of a mechanism, as a backend is given it."""

    @property
    def impl(self) -> str: ...

    def traceable(self) -> "Job": ...

    def on_numpy(self, views: Arrays) -> tuple["Job", Arrays]:
        """The same job for NumPy's views of its arrays, and those in the widths that it takes."""

    def shapes_only(self) -> "Job":
        """The same job with engines that compute nothing, for a compiler's fake arrays."""

    def encode(self) -> tuple[str, list[float], list[int]]:
        """Text, floats and integers that a compiled graph can hold, the last as variables.

        The text's first word names, as `module:function`, what rebuilds the job from the three.
        """


class Host(Protocol):
    """The way to NumPy, for a library whose calls on a CPU are quicker made there whole."""

    @property
    def out_of_reach(self) -> str:
        """Why a call that was not made there has no CPU kernel."""

    def views(self, arrays: Arrays) -> Arrays | None:
        """The arrays in NumPy, or None where a trace has no values. Autodiff sees none of it."""

    def is_followed(self, arrays: Collection[Array]) -> bool:
        """Whether a transform follows any of these."""

    def hosted(self, job: Job) -> Differentiable:
        """The same job, which computes on `views` wherever there are any."""


class Backend(Hashable, Protocol):
    """One array library: its namespace, the gaps in it, its autodiff and its kernels."""

    name: str
    xp: Any
    compiles_loops: bool  # a Python loop would be unrolled into its program, so use `scan`
    is_lazy: bool  # it builds a graph, which reading a value would compute and keep
    is_quicker_in_numpy: bool  # on a CPU, for small operations, even with the arrays to convert

    @property
    def index_dtype(self) -> Any:
        """int64, or int32 if the library has nothing wider."""

    def owns(self, x: object) -> bool: ...

    def kind(self, x: Array) -> str:
        """One of "float", "integer" and "bool". Otherwise "other", or a word such as "nested"."""

    def device(self, x: Array) -> Any:
        """What the namespace takes as `device=` to make an array beside x."""

    def on_accelerator(self, x: Array) -> bool: ...

    def widest_float(self, x: Array) -> Any:
        """float64 if it can be used beside x, and otherwise float32."""

    def from_numpy(self, host: Array, like: Array, dtype: Any = None) -> Array:
        """A NumPy array on the device of `like`."""

    def to_numpy(self, x: Array) -> Array: ...

    def host_copy(self, x: Array) -> Array | None:
        """`to_numpy`, or None where a trace has no values. It waits for the device."""

    def adopted(self, x: Array, like: Array) -> Array:
        """x, unless it is a NumPy array that a compiler can only follow as one of this library."""

    def random_seed(self, like: Array) -> Array | None:
        """Two int32 from the library's global generator, if it has one that users seed."""

    def eigh(self, x: Array) -> tuple[Array, Array]:
        """As in the standard, on any device."""

    def short_convolution(self, line: Array, weight: Array) -> Array | None:
        """(B, N, channels) under (channels, taps), unpadded, if the library has a quick way."""

    def scope(self, like: Array) -> AbstractContextManager[Any]:
        """The settings to compute under: the device of `like`, and no automatic narrowing."""

    def after(self, arrays: Sequence[Array], earlier: Sequence[Array]) -> Sequence[Array]:
        """The same arrays, which a lazy library must not use until it has computed `earlier`."""

    def scan(
        self, step: Callable[[Any, Any], Any], carry: Any, inputs: Any, reverse: bool = False
    ) -> tuple[Any, Any]:
        """Repeat `carry, outputs = step(carry, slices)` along the first axis of the inputs.

        It gives the last carry, and the outputs stacked. Only a backend that `compiles_loops`
        has it.
        """

    def traceable(self) -> "Backend":
        """This backend, less whatever its library cannot transform."""

    def uncompiled(self, function: Callable[..., Array], arrays: Arrays) -> Callable[..., Array]:
        """The function, which keeps state, hidden from any compiler that traces the arrays.

        It raises if the library cannot hide it.
        """

    def write(self, buffer: Array, start: int, tokens: Array) -> Array:
        """Store tokens along axis 2, in place where the library can."""

    def tracks_gradients(self, arrays: Collection[Array]) -> bool:
        """Whether autodiff, or a transform such as `jax.jit`, is known to follow any of these."""

    def kernels(self, like: Array) -> Sequence[PairwiseKernel] | str:
        """The kernels for the device of `like`, the best first, or why there is none."""

    def host(self, like: Array) -> Host | None:
        """Where calls beside `like` go if a kernel may serve them, or None if they stay."""

    def directly(
        self,
        compute: Callable[[Arrays], Sequence[Array]],
        arrays: Arrays,
        likes: Sequence[Array] = (),
    ) -> Sequence[Array]:
        """`compute(arrays)` with no link to autodiff, however they are sharded or mapped.

        The results are the gradients of `likes`, and are split as those are, or else as the data.
        """

    def run(self, job: Job, arrays: Arrays) -> Sequence[Array]:
        """The job's outputs, linked to the library's autodiff."""

    def describe(self) -> str:
        """The library's version and devices."""
