"""How many operations a call on the Metal kernels adds to MLX's graph, at any great length."""

import arrayattn as aa

from ._libraries import MLX, Array
from ._traces import as_on_a_mac, operations
from ._workloads import DATA_ARRAYS, PASSES, parameters

HEADS, WIDTH = 8, 64


def traced_call(case: str, passes: str, length: int) -> list[str]:
    """The names of the operations. Plain softmax is one call of mx.fast, so this has ALiBi."""
    library, (mechanism, _, form) = MLX(), case.partition(", ")
    mx = library.mx
    data = [mx.zeros((1, HEADS, length, WIDTH), mx.float16)] * DATA_ARRAYS[mechanism]
    learned = [mx.array(x) for x in parameters(mechanism, HEADS, WIDTH, damping=0.05)]
    options = {"causal": form != "whole"}
    if mechanism == "softmax":
        options["alibi"] = mx.ones(HEADS)

    def forward(*args: Array) -> Array:
        args = (*args[:3], aa.Dynamics(*args[3:])) if mechanism == "rfa" else args
        return getattr(aa, f"{mechanism}_attention")(*args, **options)

    def both(*args: Array) -> list[Array]:
        return library.differentiate(forward, args, args[0])

    with as_on_a_mac():
        arrays = [mx.array(x) for x in (*data, *learned)]
        return operations(forward if passes == "forward" else both, *arrays)


class Operations:
    params = (["softmax", "rfa", "agf", "linear", "agf, whole"], PASSES, [4096, 65536])
    param_names = ("case", "passes", "length")
    unit = "operations"

    def setup(self, case: str, passes: str, length: int) -> None:
        MLX()

    def track_operations(self, case: str, passes: str, length: int) -> int:
        return len(traced_call(case, passes, length))
