"""Where a run happens: the device, its precision, and the other processes under torchrun."""

import atexit
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as distributed

from arrayattn.training._errors import InputError, TrainingError

T = TypeVar("T")

# The others wait while the first process evaluates, which can take long at full size.
_PATIENCE = timedelta(hours=12)


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    present = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    present += ["mps"] if torch.backends.mps.is_available() else []
    if name not in present:
        raise InputError(f"there is no device {name!r} here; torch finds {', '.join(present)}")
    return torch.device(name)


def pick_dtype(precision: str, device: torch.device) -> torch.dtype:
    """The type of matrix products while training. Weights and evaluation stay float32."""
    if precision != "auto":
        dtype: torch.dtype = getattr(torch, precision)
        return dtype
    if device.type == "cpu":
        return torch.float32
    before_ampere = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8
    return torch.float16 if before_ampere else torch.bfloat16


@dataclass(frozen=True)
class World:
    """The processes of a run. The first alone reads and writes the run folder."""

    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls, device: torch.device) -> "World":
        if not distributed.is_available():
            return cls()
        if not distributed.is_initialized():
            if "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
                return cls()
            if device.type == "cuda":
                torch.cuda.set_device(device)
            has_nccl = device.type == "cuda" and distributed.is_nccl_available()  # not on Windows
            backend = "nccl" if has_nccl else "gloo"
            distributed.init_process_group(backend, timeout=_PATIENCE)
            atexit.register(distributed.destroy_process_group)
        return cls(distributed.get_rank(), distributed.get_world_size())

    def on_first(self, action: Callable[[], T]) -> T:
        """Run `action` in the first process, and give all of them its result or its refusal."""
        if self.size == 1:
            return action()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = action()
            except (InputError, TrainingError, OSError, MemoryError) as error:
                outcome[1] = error
        distributed.broadcast_object_list(outcome)
        result: T = outcome[0]
        if outcome[1] is not None:
            raise outcome[1]
        return result

    def mean(self, value: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            distributed.all_reduce(value)
        return value / self.size


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"
