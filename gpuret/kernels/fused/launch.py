"""What every launcher shares, and the smallest kernel that proves Triton can run."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import triton
import triton.language as tl


def on(tensor: torch.Tensor) -> AbstractContextManager[object]:
    """Triton launches on the current device, which need not be the tensor's."""
    return torch.cuda.device_of(tensor)


def any_size(*unaligned: str) -> Callable[[Callable[..., None]], Any]:
    """`triton.jit` for a kernel that is compiled once, whatever the sizes of its tensors.

    Triton would compile again when an integer becomes 1 or a multiple of 16, or a pointer stops being aligned
    to 16 bytes. This turns that off for the parameters annotated as integers, and for the pointers named in
    `unaligned`, which are those that may be views into a caller's tensor.
    """

    def decorate(kernel: Callable[..., None]) -> Any:
        integers = [name for name, kind in kernel.__annotations__.items() if kind is tl.int32 or kind is tl.int64]
        return triton.jit(kernel, do_not_specialize=integers, do_not_specialize_on_alignment=unaligned)

    return decorate


@triton.jit
def _mark(out: tl.tensor) -> None:
    tl.store(out, 1.0)


def probe(device: torch.device) -> None:
    """Compile and run a kernel on `device`, and raise whatever stops it."""
    out = torch.zeros(1, dtype=torch.float32, device=device)
    with on(out):
        _mark[(1,)](out)
    if out.item() != 1:
        raise RuntimeError("the probe kernel did not write its result")
