"""The embedding of a pretrained DINOv2 network."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Annotated, Literal, Self

import torch
from msgspec import Meta
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, interpolate, normalize

from gpuret.distances.base import Distance
from gpuret.distances.euclidean import Euclidean
from gpuret.methods.base import Framing, Method
from gpuret.methods.checkpoint import Checkpoint
from gpuret.methods.network import network
from gpuret.runtime.errors import GpuretError
from gpuret.runtime.memory import working_bytes
from gpuret.runtime.tensors import Features, as_slice, spans

CROP_SHARE = 224 / 256  # of the shorter side
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's, on a scale of 0 to 1
CPU_PICTURES, GPU_PICTURES = 4, 512  # in one pass through the network
_LONGEST_SHAPE = 4  # of a longer picture, the crop is taken from a middle part of this shape
_MOST_SHRINKING = 32

Side = Annotated[int, Meta(ge=28, le=1022, multiple_of=14)]
Precision = Literal["auto", "float32", "float16", "bfloat16"]


@dataclass(frozen=True)
class DINOv2(Method):
    """A pretrained network's class token at unit length: `vector` (N, D), with D = 384 for the default model.

    The Euclidean distance of unit vectors ranks as their cosine does. It needs the `networks` extra.
    """

    name = "dinov2"
    cpu_batch_pixels = 1 << 18  # a picture takes so long that small batches are needed to keep all cores busy

    model: str = field(default="facebook/dinov2-small", compare=False)
    """A folder, or OWNER/NAME[@REVISION] on the Hugging Face Hub. It says only where the weights are."""
    weights: str | None = None
    """The digest of the weights. An index records it, and from then on refuses others."""
    crop: bool = False
    """Show the network only the central square, as transformers does, and not the whole picture squeezed into one."""
    side: Side = 224
    """Of the square that the network sees, in pixels."""
    precision: Precision = "auto"
    """Of the network's arithmetic. "auto" is float16 on a GPU and float32 on a CPU."""

    @property
    def min_side(self) -> int:
        return 14

    @property
    def framings(self) -> tuple[Framing, ...]:
        return ("centre",) if self.crop else ("whole",)

    @property
    def convolves(self) -> bool:
        return self.precision == "float32"

    def pinned(self) -> Self:
        checkpoint = self._checkpoint()
        return replace(self, model=checkpoint.address, weights=checkpoint.digest)

    def _checkpoint(self) -> Checkpoint:
        found = Checkpoint.find(self.model)
        if self.weights not in (None, found.digest):
            raise GpuretError(
                f"the index was made with the weights {self.weights:.12}, and {self.model} has others, "
                f"{found.digest:.12}; put its own back, or name their place with gpuret index --set model=FOLDER"
            )
        return found

    def extract(self, pixels: Tensor) -> Features:
        return self.extract_mixed([pixels])

    def extract_mixed(self, stacks: Sequence[Tensor]) -> Features:
        """Pictures of all sizes share their passes through the network. Several windows are averaged."""
        device = stacks[0].device
        on_gpu = device.type == "cuda"
        precision = self.precision if self.precision != "auto" else "float16" if on_gpu else "float32"
        model = network(self._checkpoint(), device, getattr(torch, precision))
        step = min(GPU_PICTURES if on_gpu else CPU_PICTURES, working_bytes() // model.bytes_each(self.side))
        pictures, tokens = [stack.flatten(0, 1) for stack in stacks], []
        for span in spans(sum(map(len, pictures)), step):
            parts = [network_pixels(part, self.side, self.crop) for part in _rows_across(pictures, span)]
            tokens.append(model(torch.cat(parts)))
        by_stack = torch.cat(tokens).split(list(map(len, pictures)))
        pooled = [part.unflatten(0, stack.shape[:2]).mean(1) for part, stack in zip(by_stack, stacks)]
        return {"vector": normalize(torch.cat(pooled))}

    @property
    def distance(self) -> Distance:
        return Euclidean()


def _rows_across(parts: Sequence[Tensor], rows: range) -> list[Tensor]:
    """Views of consecutive rows, counted through all parts."""
    found, first = [], 0
    for part in parts:
        if inside := range(max(0, rows.start - first), min(len(part), rows.stop - first)):
            found.append(part[as_slice(inside)])
        first += len(part)
    return found


def network_pixels(pixels: Tensor, side: int, crop: bool) -> Tensor:
    """Gray levels (B, 1 or 3, H, W) -> (B, 3, side, side), as the model's image processor in transformers gives them.

    That resizes with Pillow: by a bicubic filter, first across and then down, rounding to 8 bits after each.
    """
    shorter = min(pixels.shape[2:])
    for axis in (3, 2):
        length, resized = pixels.shape[axis], side
        if crop:
            margin = max(0, length - _LONGEST_SHAPE * shorter) // 2
            pixels = pixels.narrow(axis, margin, length - 2 * margin)
            resized = round(side / CROP_SHARE) * pixels.shape[axis] // shorter
        pixels = _resized(pixels, axis, resized).narrow(axis, (resized - side) // 2, side)
        pixels = pixels.add(0.5).floor_().clamp_(0, 255)
    scale, shift = _normalisation(pixels.device)
    return torch.addcmul(shift, pixels, scale)


def _resized(pixels: Tensor, axis: int, length: int) -> Tensor:
    def size(along: int) -> tuple[int, int]:
        return (along, pixels.shape[3]) if axis == 2 else (pixels.shape[2], along)

    if pixels.shape[axis] > _MOST_SHRINKING * length:  # CUDA refuses a filter with very many taps
        pixels = adaptive_avg_pool2d(pixels, size(_MOST_SHRINKING * length))
    return interpolate(pixels, size(length), mode="bicubic", antialias=True)


@cache
def _normalisation(device: torch.device) -> tuple[Tensor, Tensor]:
    mean, deviation = torch.tensor([MEAN, DEVIATION], dtype=torch.float32, device=device)[..., None, None]
    return 1 / (255 * deviation), -mean / deviation
