"""One public call on random float32 data, ready to be checked, timed and weighed."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

import arrayattn as aa

from ._libraries import LIBRARIES, Array, Function, Library, Torch
from ._measure import Work

Shape = tuple[int, int, int, int]

MECHANISMS = ["softmax", "linear", "rpc", "scaled", "agf", "rfa"]
PASSES = ["forward", "forward+backward"]
DATA_ARRAYS = {"softmax": 3, "linear": 3, "rpc": 2, "scaled": 3, "agf": 4, "rfa": 3}
CHECKED_ROWS = 64


def random_arrays(count: int, shape: Sequence[int], seed: int = 0) -> list[Array]:
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(tuple(shape), np.float32) for _ in range(count)]


def parameters(mechanism: str, heads: int, width: int, damping: float) -> list[Array]:
    """SC-RFA at its starting values, AGF of order 5, and Scaled with one s a head."""
    if mechanism == "rfa":
        return list(aa.rfa_dynamics(heads, width, damping=damping, like=np.zeros(1, np.float32)))
    if mechanism == "agf":
        return [np.tile(np.float32([1, 0.5, -0.4, 0.3, -0.2, 0.1]), (heads, 1))]
    return [np.full(heads, 0.5, np.float32)] if mechanism == "scaled" else []


def assert_close(found: Array, expected: Array, tolerance: float, floor: float = 0.0) -> None:
    error = np.linalg.norm(found - expected) / (np.linalg.norm(expected) + floor)
    if not error <= tolerance:  # true of NaN too
        raise AssertionError(f"wrong result: relative error {error:.3g}, above {tolerance}")


def native_work(library: Library, function: Function, arrays: list[Array], passes: str) -> Work:
    """A function of NumPy's `arrays`, moved to `library`, whose output is shaped like the first."""
    args = [library.array(x) for x in arrays]
    if passes == "forward":
        return lambda: library.finish([function(*args)])
    cotangent = library.array(random_arrays(1, arrays[0].shape, seed=1)[0])
    return lambda: library.finish(library.differentiate(function, args, cotangent))


def sdpa_work(shape: Shape, passes: str, *, causal: bool) -> Work:
    """The baseline: torch's own attention, on the CPU."""
    library = Torch()
    sdpa = partial(library.torch.nn.functional.scaled_dot_product_attention, is_causal=causal)
    return native_work(library, sdpa, random_arrays(3, shape), passes)


class Workload:
    """Calling it runs the whole public call. The backward gives every argument's gradient."""

    def __init__(
        self,
        mechanism: str,
        library: str,
        shape: Shape,
        passes: str = "forward",
        *,
        impl: str = "fused",
        causal: bool = True,
        damping: float = 0.05,
    ) -> None:
        self.library = LIBRARIES[library]()
        if impl == "portable" and shape[2] > self.library.longest:
            raise NotImplementedError(f"{library} is too slow here for length {shape[2]}")
        self.mechanism, self.shape, self.causal = mechanism, shape, causal
        self.function = getattr(aa, f"{mechanism}_attention")
        self.options: dict[str, Any] = {"causal": causal, "impl": impl}
        self.data = random_arrays(DATA_ARRAYS[mechanism], shape)
        self.parameters = parameters(mechanism, shape[1], shape[3], damping)
        self.arrays = [self.library.array(x) for x in self.data + self.parameters]
        self.cotangent = None
        if passes != "forward":
            self.cotangent = self.library.array(random_arrays(1, shape, seed=1)[0])

    def __call__(self) -> Sequence[Array]:
        return self._run(self.library, self.arrays, self.cotangent, self.options)

    def positional(self, arrays: Sequence[Array]) -> list[Any]:
        return [*arrays[:3], aa.Dynamics(*arrays[3:])] if self.mechanism == "rfa" else [*arrays]

    def _run(
        self, library: Library, arrays: list[Array], cotangent: Array, options: dict[str, Any]
    ) -> Sequence[Array]:
        def apply(*arrays: Array) -> Array:
            return self.function(*self.positional(arrays), **options)

        if cotangent is None:
            return library.finish([apply(*arrays)])
        if library.has_autodiff:
            return library.finish(library.differentiate(apply, arrays, cotangent))
        out, pullback = aa.vjp(self.function, *self.positional(arrays), **options)
        return library.finish([out, *pullback(cotangent)])

    def checked(self) -> "Workload":
        """Itself, once its results match the portable path's in NumPy float64.

        The call runs at full size. What is compared is a part of the last batch item that can be
        computed alone at little cost: the last queries, or the first tokens where every token
        feeds all later ones. The data's gradients are compared too, for a cotangent that is zero
        elsewhere.
        """
        rows, keys = slice(-CHECKED_ROWS, None), slice(None)
        if self.mechanism in ("rpc", "scaled"):
            rows = keys = slice(4 * CHECKED_ROWS if self.causal else None)
        parts = [rows] * (len(self.data) - 2) + [keys, keys]

        cotangent = part_cotangent = None
        if self.cotangent is not None:
            weights = np.zeros(self.shape, np.float32)
            weights[-1, :, rows] = self.library.numpy(self.cotangent)[-1, :, rows]
            cotangent = self.library.array(weights)
            part_cotangent = weights[-1, :, rows].astype(np.float64)
        found = self._run(self.library, self.arrays, cotangent, self.options)

        part = [x[-1, :, p] for x, p in zip(self.data, parts, strict=True)] + self.parameters
        exact = [x.astype(np.float64) for x in part]
        expected = self._run(Library(), exact, part_cotangent, self.options | {"impl": "portable"})
        tolerance = 1e-3 if self.mechanism == "rpc" else 1e-4
        assert_close(self.library.numpy(found[0])[-1, :, rows], expected[0], tolerance)
        # A saturated RPC's key gradient is truly near zero, so the others set the scale too.
        floor = max((np.abs(x).max() for x in expected[1 : 1 + len(parts)]), default=0.0)
        for x, y, p in zip(found[1:], expected[1:], parts, strict=False):
            assert_close(self.library.numpy(x)[-1, :, p], y, tolerance, floor)
        return self

    def added_memory(self) -> int:
        """The peak bytes that a first call adds to its inputs, results included."""
        small = [x[:1, :, :8] if x.ndim == 4 else x for x in self.arrays]
        cotangent = None if self.cotangent is None else self.cotangent[:1, :, :8]
        self._run(self.library, small, cotangent, self.options)  # loads code, which is not counted
        added = self.library.added_memory(self)
        self.checked()  # only now, since it would leave a peak of its own
        return added
