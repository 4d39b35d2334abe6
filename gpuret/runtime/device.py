"""Where work runs, how much memory it may take, and at what precision."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from gpuret.runtime.errors import GpuretError, require
from gpuret.runtime.memory import MIN_MEMORY, SHARES, parse_size

DeviceLike = str | torch.device


@dataclass(frozen=True)
class Resources:
    """A device, and the bytes of working memory that a job may take beside features and results."""

    device: torch.device
    memory: int

    @classmethod
    def choose(cls, device: DeviceLike = "auto", memory: int | str | None = None) -> "Resources":
        where = resolve_device(device)
        # Once glibc has seen a block this large freed, it reuses smaller ones instead of mapping fresh
        # pages for each (M_MMAP_THRESHOLD in mallopt(3)). The block is never touched.
        torch.empty(31 << 20, dtype=torch.uint8, device="cpu")
        if memory is not None:
            return cls(where, parse_size(memory))
        free = free_memory(where)
        return cls(where, max(MIN_MEMORY, free // 2 if where.type == "cuda" else min(free // 2, 4 << 30)))

    def share(self, use: str) -> int:
        """The bytes of the budget that are set aside for one of the uses in `memory.SHARES`."""
        return int(self.memory * SHARES[use])

    def count(self, use: str, item_bytes: int) -> int:
        """How many items fit a use's share: at least one."""
        return max(1, self.share(use) // max(1, item_bytes))

    def home(self, size: int) -> torch.device:
        """Where to keep `size` bytes: on the device if they leave room to work, else on the host."""
        fits = self.device.type != "cuda" or size < free_memory(self.device) // 2
        return self.device if fits else torch.device("cpu")


def resolve_device(device: DeviceLike) -> torch.device:
    name = str(device)
    require(re.fullmatch(r"auto|cpu|cuda(:\d+)?", name), f"device {name!r} is not auto, cpu, cuda or cuda:N")
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if ":" in name:
        number = int(name.partition(":")[2])
    elif count and "LOCAL_RANK" in os.environ:
        number = int(os.environ["LOCAL_RANK"]) % count
    else:
        number = torch.cuda.current_device() if count else 0
    if number >= count:
        raise GpuretError(f"device {name} is not available: torch sees {count} CUDA devices; use --device cpu")
    return torch.device("cuda", number)


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return int(psutil.virtual_memory().available)


@contextmanager
def true_float32() -> Iterator[None]:
    """Turn off gradients, autocast, TF32 and bfloat16 products, then restore the caller's settings."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        for kind in ("cpu", "cuda"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        for backend in backends:
            if backend.fp32_precision not in ("none", "ieee"):
                stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"
        yield
