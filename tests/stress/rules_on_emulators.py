"""A fuzzed rule on a GPU's emulator, beside the CPU's results, which have been judged already."""

import numpy as np
import pytest

from arrayattn_backends.skipping import device
from tests.gpu.conftest import Emulator, unchecked
from tests.literal_rules import TOLERANCE

FAR = 200  # keys, from which the fuzzer's rules leave tiles out


def check_emulated(name, call, on_cpu):
    """Each result and gradient may err as much as float32 makes the `on_cpu` backends err."""
    exact = call.run(on_cpu[0], "float64")
    narrow = [call.run(backend, "float32") for backend in on_cpu]
    if not all(np.isfinite(x).all() for results in (exact, *narrow) for x in results.values()):
        return ["not finite"]
    with pytest.MonkeyPatch.context() as patch:
        unchecked(patch)
        patch.setattr(device, "_KEYS_TO_HIDE", FAR)
        patch.setattr(device, "_KEYS_TO_FADE", FAR)
        emulator = Emulator(name, patch)
        found = call.run(emulator.backend, "float32")
    assert emulator.launches
    for what, right in exact.items():
        error, size = np.linalg.norm(found[what] - right), np.linalg.norm(right)
        rounding = max(np.linalg.norm(x[what] - right) for x in narrow)
        allowed = TOLERANCE["float32"] * size + 8 * rounding + 64 * np.finfo("float32").eps
        assert error <= allowed, f"{name}: {what} is off by {error:.3g} in {size:.3g}"
    return []
