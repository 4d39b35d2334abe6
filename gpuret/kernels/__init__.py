"""Hot operations in PyTorch, each with a Triton twin of the same signature under `fused`."""

from functools import cache

import torch
from torch import Tensor

from gpuret.progress import log


@cache
def triton_runs(device: torch.device) -> bool:
    """Whether Triton can build and launch a kernel here. Says why not, once."""
    if device.type != "cuda":
        return False
    try:
        from gpuret.kernels.fused.launch import probe

        probe(device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a missing package, compiler, header or cache folder: each has its own type
        log.warning("Triton cannot run on %s, so the slower PyTorch kernels are used: %r", device, error)
        return False
    return True


def use_fused(x: Tensor) -> bool:
    return x.dtype == torch.float32 and triton_runs(x.device)


def kernel_name(device: torch.device) -> str:
    return "Triton" if triton_runs(device) else "PyTorch"
