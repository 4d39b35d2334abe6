"""What two pictures' finest detail tells: which is sharper, enlarged or compressed, or that they are two shots."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpuret.tasks.duplicates.picture import Picture, Window
from gpuret.tasks.duplicates.planes import luminance
from gpuret.tasks.duplicates.rendering import Rendering

_LONGEST_SIDE = 1024  # of a window
_SHORTEST_SIDE = 16
_COARSE, _FINE, _FINEST = (0.05, 0.2), 0.3, 0.42  # cycles for each pixel of the picture that has fewer
_SOFT, CRISP = 0.006, 0.02  # fine power over coarse: below the one it may all be noise, and above the other it is not
_NOISE = 0.25  # power in squared gray levels, below which detail may be rounding or compression


class Detail(NamedTuple):
    """A picture's detail beside that of a copy with fewer pixels."""

    factor: float
    """How many times the pixels it has, along a side."""
    fine: float
    finest: float
    """Its power over the copy's, in two bands."""
    crispness: float
    """Its fine power over its coarse. In a soft picture the bands hold only noise, and prove nothing."""

    @property
    def is_more(self) -> bool:
        """Whether its further pixels may hold something."""
        return self.factor > 1.05 or self.finest > 1.5

    @property
    def may_be_enlarged(self) -> bool:
        """Whether it has little detail beyond the copy's, which compression may have added."""
        return self.crispness > _SOFT and (self.seems_enlarged or (self.fine < 0.95 and self.finest < 2.5))

    @property
    def seems_enlarged(self) -> bool:
        """Whether it lacks detail that the copy has. That is enough to go by if the copy is better in another way."""
        return self.crispness > _SOFT and self.finest < 0.9

    @property
    def is_enlarged(self) -> bool:
        """Whether that is beyond doubt."""
        return self.seems_enlarged and self.crispness > CRISP and self.factor < 2.1


class Grain(NamedTuple):
    """How a target's finest detail differs from its rendering's."""

    is_own: bool
    """Whether it is as strong and yet is other, as a second shot's noise is. Compression mostly takes it away."""
    blocks: float
    """By what share it changes more along JPEG's grid of 8 pixels. It is negative if the rendering does."""


def grain(rendering: Rendering, target: Picture, box: np.ndarray) -> Grain:
    """In the part of the target into which the warp `box` maps."""
    sides = np.maximum(1, box.diagonal()[:2] * target.size[::-1])
    window = _window(target, box @ np.diag([*np.minimum(1, _LONGEST_SIDE / sides), 1]))
    if min(window.size) < _SHORTEST_SIDE:
        return Grain(False, 0.0)
    wanted = target.planes(window, window.size)
    both = luminance(torch.stack([wanted, rendering.drawn(wanted, window, target.size)]))[:, 1:-1, 1:-1]
    finest = both.diff(n=2, dim=1).diff(n=2, dim=2).flatten(1) / 6  # white noise keeps its strength
    (own, shared), (_, drawn) = (finest @ finest.T / finest.shape[1]).tolist()

    # Real edges are capped, so that the faint ones between blocks decide.
    steps = (both.diff(dim=axis).abs_().clamp_(max=8).mean(3 - axis) for axis in (1, 2))
    by_phase = torch.stack([one[:, : one.shape[1] // 8 * 8].unflatten(1, (-1, 8)).mean(1) for one in steps])
    more = (by_phase[:, 0] - by_phase[:, 1]).sort().values
    blocks = (more[:, -1] + more[:, 0] - more[:, 3] - more[:, 4]).mean() / (by_phase.mean() + 0.1)
    return Grain(own > max(2 * _NOISE, 0.7 * drawn) and shared < 0.8 * math.sqrt(own * drawn), blocks.item())


def detail_powers(source: Picture, target: Picture, warp: np.ndarray, box: np.ndarray) -> np.ndarray:
    """(2, 2, 2): of the source and the target, the fine and the finest power, down and across the target.

    The warp `box` maps into the part of the target that shows the source. Each picture is measured on its own
    pixels, since resampling would blur it, and against its own coarser detail, since their contrasts may differ.
    """
    sides = [abs(into[:2, :2]).max(1) * picture.size[::-1] for picture, into in ((source, warp @ box), (target, box))]
    box = box @ np.diag([*[min(1, _LONGEST_SIDE / max(1, np.max(sides)))] * 2, 1])
    planes = [_plane(source, warp @ box), _plane(target, box)]
    if abs(warp[0, 1]) > abs(warp[0, 0]):
        planes[0] = planes[0].T
    counts = np.minimum(planes[0].shape, planes[1].shape)
    if counts.min() < _SHORTEST_SIDE:
        return np.full((2, 2, 2), 1e-9)
    powers = torch.stack([_powers(plane, counts) for plane in planes]).cpu().numpy() + 1e-9
    return (powers[:, 1:] / powers[:, :1] + _NOISE / powers[:, 0].max()).reshape(2, 2, 2)


def _window(picture: Picture, box: np.ndarray) -> Window:
    """The upright rectangle that is nearest to where `box` maps."""
    parts = []
    for (*halves, middle), side in zip(box[1::-1].tolist(), picture.size):
        start, stop = (round((middle + sign * max(map(abs, halves)) + 1) / 2 * side) for sign in (-1, 1))
        start = min(max(start, 0), side - 1)
        parts.append(slice(start, min(max(stop, start + 1), side)))
    return Window(*parts)


def _plane(picture: Picture, box: np.ndarray) -> Tensor:
    """The luminance (h, w) of that rectangle."""
    window = _window(picture, box)
    return luminance(picture.planes(window, window.size))


def _powers(plane: Tensor, counts: np.ndarray) -> Tensor:
    """(5,): the mean squares of a plane's coarse detail, and of its fine and finest detail down and across."""
    (height, width), device = plane.shape, plane.device
    taper = torch.outer(*(torch.hann_window(side, dtype=torch.float32, device=device) for side in plane.shape))
    power = torch.view_as_real(torch.fft.rfft2((plane - plane.mean()) * taper, norm="forward")).square_().sum(2)
    down = torch.fft.fftfreq(height, counts[0] / height, dtype=torch.float32, device=device).abs_()[:, None]
    across = torch.fft.rfftfreq(width, counts[1] / width, dtype=torch.float32, device=device)
    highest = torch.maximum(down, across)
    coarse = (power * ((highest > _COARSE[0]) & (highest < _COARSE[1]))).sum()
    along = (down[:, 0], power.sum(1)), (across, power.sum(0))
    fine = [sums @ (frequencies > least).float() for least in (_FINE, _FINEST) for frequencies, sums in along]
    return torch.stack([coarse, *fine]) * (2 / taper.square().mean())
