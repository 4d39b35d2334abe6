"""Where work runs, how much memory it may take, and at what precision."""

import os
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field

import torch

from gpuret.runtime.cards import require_code_for
from gpuret.runtime.errors import GpuretError, require
from gpuret.runtime.limits import available_memory, usable_cores
from gpuret.runtime.memory import MIN_MEMORY, SHARES, parse_size
from gpuret.runtime.precision import ALL_BUT_CUDNN, CUDNN
from gpuret.runtime.progress import log

DeviceLike = str | torch.device

_PROBING = threading.Lock()  # catch_warnings is not safe in two threads at once
# torch's words for cudaErrorInsufficientDriver, and CUDA's errors for a driver that its libraries do not match.
_WRONG_DRIVER = re.compile(r"driver.* (too old|insufficient)|Error 80[34]")


@dataclass(frozen=True)
class Resources:
    """A device, the bytes of working memory that a job may take beside features and results, and its cores."""

    device: torch.device
    memory: int
    cores: int = field(default_factory=usable_cores)

    @classmethod
    def choose(cls, device: DeviceLike = "auto", memory: int | str | None = None) -> "Resources":
        """From a user's arguments. By default the memory is half of what is free, and at most 4 GiB on a CPU."""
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
    """The device that "auto", "cpu", "cuda" or "cuda:N" stands for. Raises GpuretError if it cannot be used."""
    name = str(device)
    require(re.fullmatch(r"auto|cpu|cuda(:\d+)?", name), f"device {name!r} is not auto, cpu, cuda or cuda:N")
    count = 0 if name == "cpu" else _cuda_device_count()
    if name == "cpu" or (name == "auto" and not count):
        return torch.device("cpu")
    if ":" in name:
        number = int(name.partition(":")[2])
    elif count and "LOCAL_RANK" in os.environ:
        number = int(os.environ["LOCAL_RANK"]) % count
    else:
        number = torch.cuda.current_device() if count else 0
    if number >= count:
        raise GpuretError(f"device {name} is not available: torch sees {count} CUDA devices; use --device cpu")
    require_code_for(card := torch.device("cuda", number))
    return card


def _cuda_device_count() -> int:
    """Raises GpuretError if there is a GPU whose driver does not suit this build of torch."""
    if torch.cuda.is_initialized():
        return torch.cuda.device_count()
    with _PROBING, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            torch.cuda.current_device()  # starts CUDA here, which warns at length of each card that it has no code for
            return torch.cuda.device_count()
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return 0
    reasons = [str(warning.message) for warning in caught]
    try:
        torch.cuda.init()  # torch warns only once in a process, but this raises the cause every time
    except (RuntimeError, AssertionError) as error:  # the second from a build without CUDA
        reasons.append(str(error))
    if any(_WRONG_DRIVER.search(reason) for reason in reasons):
        found = re.search(r"found version (\d+)", " ".join(reasons))
        supported = f", which supports CUDA {int(found[1]) // 1000}.{int(found[1]) % 1000 // 10}," if found else ""
        raise GpuretError(
            f"the NVIDIA driver{supported} is too old for torch {torch.__version__} (CUDA {torch.version.cuda}); "
            "update the driver, install a torch built for its CUDA version, or use --device cpu"
        )
    for warning in caught:  # of some other fault, which torch has put in its own words
        log.warning("%s", str(warning.message).partition("\n")[0])
    return 0


def free_memory(device: torch.device) -> int:
    """The bytes that can still be allocated on a device."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return available_memory()


@contextmanager
def cpu_by_default() -> Iterator[None]:
    """Put tensors that name no device on the CPU, whatever this thread's default is. It also decorates a function."""
    with nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"):
        yield


@contextmanager
def true_float32(cudnn: bool = False) -> Iterator[None]:
    """Turn off gradients, autocast, TF32, bfloat16 products and a default device, then restore the caller's settings.

    Work that may run float32 convolutions on a card sets `cudnn`.
    Precision belongs to the whole process, so it is restored when the last thread leaves.
    """
    with torch.no_grad(), cpu_by_default(), ALL_BUT_CUDNN, ExitStack() as stack:
        if cudnn:
            stack.enter_context(CUDNN)
        for kind in ("cpu", "cuda"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield
