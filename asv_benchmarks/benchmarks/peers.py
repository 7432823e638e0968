"""The softmax kernel on one thread, against other libraries and the core's peak; and on two."""

import ctypes
import math
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import arrayattn as aa

from ._libraries import Array, require
from ._measure import QUICK
from ._peers import PEERS, Attention
from ._ratio import Ratio
from ._workloads import CHECKED_ROWS, assert_close, random_arrays

SHAPE = (1, 8, 256 if QUICK else 2048, 64)
TOLERANCE = {"float32": 1e-4, "bfloat16": 1.6e-2}
FORMS = ["whole", "causal"]


class Softmax:
    """One set of torch tensors, and what attention over them must give. It leaves one thread."""

    def __init__(self, dtype: str, form: str = "whole") -> None:
        self.torch = torch = require("torch")
        torch.set_num_threads(1)  # the pools of two libraries would time each other's spinning
        self.dtype, self.causal = dtype, form == "causal"
        arrays = random_arrays(3, SHAPE)
        self.tensors = [torch.from_numpy(x).to(getattr(torch, dtype)) for x in arrays]
        q, k, v = (x.double().numpy() for x in self.tensors)
        last = q[:, :, -CHECKED_ROWS:]
        self.expected = aa.softmax_attention(last, k, v, causal=self.causal, impl="portable")

    def checked(self, attend: Attention) -> Attention:
        found = attend()[:, :, -CHECKED_ROWS:].double().numpy()
        assert_close(found, self.expected, TOLERANCE[self.dtype])
        return attend

    def ours(self, threads: int = 1) -> Attention:
        def attend() -> Array:
            self.torch.set_num_threads(threads)
            return aa.softmax_attention(*self.tensors, causal=self.causal, impl="fused")

        return self.checked(attend)


class AgainstPeers(Ratio):
    """The forward pass. A peer that is not installed, or lacks the dtype, shows as n/a."""

    params = (list(TOLERANCE), FORMS, list(PEERS))
    param_names = ("dtype", "form", "peer")

    def setup(self, dtype: str, form: str, peer: str) -> None:
        softmax = Softmax(dtype, form)
        self.baseline = softmax.checked(PEERS[peer](softmax.tensors, softmax.causal))
        self.work, self.limit = softmax.ours(), 0.9 if dtype == "float32" else 1.0


class TwoThreads(Ratio):
    """The forward pass on two threads against one. A half is perfect."""

    params = (list(TOLERANCE), FORMS)
    param_names = ("dtype", "form")
    limit = math.inf

    def setup(self, dtype: str, form: str) -> None:
        softmax = Softmax(dtype, form)
        self.work, self.baseline = softmax.ours(threads=2), softmax.ours()


def multiply_adds(dtype: str) -> Callable[[int], float]:
    """A function of _peak.c, built for this very processor."""
    compiler = shutil.which("cc")
    if compiler is None:
        raise NotImplementedError("there is no C compiler")
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    if os.environ.get("ARRAYATTN_INSTRUCTION_SET") == "avx2":
        native = "-march=haswell"
    flags = ["-O2", native, "-ffp-contract=fast", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("_peak.c"), str(Path(folder, "peak.so"))
        subprocess.run([compiler, *flags, source, "-o", library], check=True)
        function = ctypes.CDLL(library)[dtype]
    function.argtypes, function.restype = [ctypes.c_long], ctypes.c_double
    return function


class AgainstPeak(Ratio):
    """The forward pass against its two products' multiply-adds alone, made in registers.

    The inverse of this ratio is the kernel's share of the core's peak in that dtype.
    """

    params = (list(TOLERANCE),)
    param_names = ("dtype",)
    flops = 2 * 2 * math.prod(SHAPE) * SHAPE[2]

    def setup(self, dtype: str, **_: Any) -> None:
        products = multiply_adds(dtype)
        if not (flops_per_round := products(1)):
            raise NotImplementedError(f"this processor has no {dtype} products")
        rounds = round(self.flops / flops_per_round)
        self.work, self.baseline = Softmax(dtype).ours(), lambda: products(rounds)
