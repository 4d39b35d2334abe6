"""What every launcher shares, and the smallest kernel that proves Triton can run."""

from contextlib import AbstractContextManager

import torch
import triton
import triton.language as tl


def on(tensor: torch.Tensor) -> AbstractContextManager[object]:
    """Triton launches on the current device, which need not be the tensor's."""
    return torch.cuda.device_of(tensor)


@triton.jit
def _mark(out: tl.tensor) -> None:
    tl.store(out, 1.0)


def probe(device: torch.device) -> None:
    out = torch.zeros(1, dtype=torch.float32, device=device)
    with on(out):
        _mark[(1,)](out)
    if out.item() != 1:
        raise RuntimeError("the probe kernel did not write its result")
