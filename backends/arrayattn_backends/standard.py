"""The adapter for any library that follows the array API standard. The others start from it."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from arrayattn_backends.problems import Array
from arrayattn_backends.protocols import Arrays, Backend, Host, Job, PairwiseKernel

_KINDS = {"real floating": "float", "integral": "integer", "bool": "bool"}


class StandardBackend:
    """Implements `protocols.Backend` with no autodiff and no kernels."""

    compiles_loops = is_lazy = is_quicker_in_numpy = False

    def __init__(self, name: str, xp: Any, array_type: type) -> None:
        self.name = name
        self.xp = xp
        self.array_type = array_type

    @property
    def index_dtype(self) -> Any:
        return self.xp.int64

    def owns(self, x: object) -> bool:
        return isinstance(x, self.array_type)

    def kind(self, x: Array) -> str:
        for standard_name, kind in _KINDS.items():
            if self.xp.isdtype(x.dtype, standard_name):
                return kind
        return "other"

    def device(self, x: Array) -> Any:
        return x.device

    def on_accelerator(self, x: Array) -> bool:
        return False

    def widest_float(self, x: Array) -> Any:
        dtypes = self.xp.__array_namespace_info__().dtypes(device=self.device(x))
        return dtypes.get("float64", self.xp.float32)

    def from_numpy(self, host: Array, like: Array, dtype: Any = None) -> Array:
        return self.xp.asarray(host, dtype=dtype, device=self.device(like))

    def to_numpy(self, x: Array) -> Array:
        return np.from_dlpack(x, device="cpu")

    def host_copy(self, x: Array) -> Array | None:
        return self.to_numpy(x)

    def adopted(self, x: Array, like: Array) -> Array:
        return x

    def random_seed(self, like: Array) -> Array | None:
        return None

    def eigh(self, x: Array) -> tuple[Array, Array]:
        values, vectors = self.xp.linalg.eigh(x)
        return values, vectors

    def short_convolution(self, line: Array, weight: Array) -> Array | None:
        return None

    def scope(self, like: Array) -> AbstractContextManager[Any]:
        return nullcontext()

    def after(self, arrays: Sequence[Array], earlier: Sequence[Array]) -> Sequence[Array]:
        return arrays

    def scan(
        self, step: Callable[[Any, Any], Any], carry: Any, inputs: Any, reverse: bool = False
    ) -> tuple[Any, Any]:
        raise NotImplementedError(f"{self.name} runs Python's own loops")

    def traceable(self) -> Backend:
        return self

    def uncompiled(self, function: Callable[..., Array], arrays: Arrays) -> Callable[..., Array]:
        return function

    def write(self, buffer: Array, start: int, tokens: Array) -> Array:
        buffer[:, :, start : start + tokens.shape[2], :] = tokens
        return buffer

    def tracks_gradients(self, arrays: Collection[Array]) -> bool:
        return False

    def kernels(self, like: Array) -> Sequence[PairwiseKernel] | str:
        return f"there is no kernel for {self.name} arrays"

    def host(self, like: Array) -> Host | None:
        return None

    def directly(
        self,
        compute: Callable[[Arrays], Sequence[Array]],
        arrays: Arrays,
        likes: Sequence[Array] = (),
    ) -> Sequence[Array]:
        return compute(arrays)

    def run(self, job: Job, arrays: Arrays) -> Sequence[Array]:
        return job.output(arrays)

    def describe(self) -> str:
        return str(self.xp.__version__)
