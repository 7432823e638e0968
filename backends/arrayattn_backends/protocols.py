"""What a backend provides: one adapter for its library, and any kernels for the engines."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from arrayattn_backends.problems import (
    Array,
    Attended,
    Factorised,
    FactorisedGradients,
    Pairwise,
    PairwiseGradients,
    Pursuit,
    Summary,
)


class Kernel(Protocol):
    """Compiled code for the two engines. It takes and returns its backend's own arrays."""

    name: str

    def refusal(self, problem: Pairwise | Factorised) -> str | None:
        """Why it cannot take the problem, forward and backward, or None. Reads no values."""

    def pairwise_forward(self, problem: Pairwise) -> Attended: ...

    def pairwise_backward(
        self, problem: Pairwise, attended: Attended, cotangent: Array
    ) -> PairwiseGradients: ...

    def factorised_forward(self, problem: Factorised) -> tuple[Array, Summary]:
        """The output, and the summary of all keys, `past` included."""

    def factorised_backward(
        self, problem: Factorised, summary: Summary, cotangent: Array
    ) -> FactorisedGradients: ...


class PursuitKernel(Protocol):
    """What a kernel may add to shorten the time between RPC's iterations."""

    def pursuit_forward(self, problem: Pursuit) -> tuple[Array, Array]:
        """The cleaned keys and the next `pending`."""

    def pursuit_backward(self, problem: Pursuit, d_cleaned: Array, d_next: Array | None) -> Pursuit:
        """The gradient of each field. `d_next` is None, for zeros, in the last iteration."""
