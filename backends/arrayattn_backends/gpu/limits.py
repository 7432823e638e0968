"""The dtypes and sizes that the kernels of both GPUs take."""

from arrayattn_backends.problems import Pairwise

DTYPES = ("float32", "float16", "bfloat16")
LONGEST = 2**28  # offsets are 64-bit, but sums of a few positions must fit in 32
_UNBOUNDED = 2**42  # further than any query stands from a key


def band(problem: Pairwise) -> dict[str, int]:
    """How far a query sees to each side, as numbers."""
    sides = {"left": problem.left, "right": problem.right}
    return {side: _UNBOUNDED if x is None else x for side, x in sides.items()}
