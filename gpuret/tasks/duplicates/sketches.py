"""Pictures of all sizes -> squares of one size, on which a batch of pairs is aligned and its edits are fitted."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpuret.decode.pixels import with_channels
from gpuret.tasks.duplicates.picture import Picture
from gpuret.tasks.duplicates.planes import Size, from_the_edges, luminance, widened

PLAIN = 10.0  # gray levels by which compression may change a plain border
_SIDES = (48, 64, 96, 128, 192, 256, 384, 512)


class Sketches(NamedTuple):
    """B pictures, each squashed to S x S."""

    planes: Tensor
    """(B, 3, S, S)."""
    corner: Tensor
    """(B, 3, 1, 1): the colour that most of a picture's corners have, and so its border if it has one."""
    plain: Tensor
    """(B, S, S): the pixels that a row or a column in that colour's tone joins to an edge."""
    near_plain: Tensor
    """(B, S, S): 1 within two pixels of those."""

    def take(self, which: slice) -> "Sketches":
        """Some of the pictures."""
        return Sketches(*(column[which] for column in self))


def sketch_side(first: Size, second: Size) -> int:
    """The side for a pair of pictures: about half the resolution of the smaller, where compression matters little."""
    most = 0.55 * math.sqrt(min(math.prod(first), math.prod(second)))
    return max((side for side in _SIDES if side <= most), default=_SIDES[0])


def sketched(pictures: Sequence[Picture], side: int) -> Sketches:
    """A picture that is given several times is shrunk once."""
    squares = {one: with_channels(one.planes(one.whole, (side, side)), gray=False) for one in dict.fromkeys(pictures)}
    planes = torch.stack([squares[one] for one in pictures])
    corners = torch.stack([with_channels(one.corners(), gray=False).flatten(1) for one in pictures])
    distances = (corners[..., None] - corners[:, :, None]).abs_().sum(1).sqrt_().sum(1)
    corner = corners.gather(2, distances.argmin(1)[:, None, None].expand(-1, 3, 1))[..., None]
    plain = from_the_edges((luminance(planes) - luminance(corner)).abs_() < PLAIN)
    return Sketches(planes, corner, plain, widened(plain))
