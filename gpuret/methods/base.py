"""What a method is: an extractor, which turns pixels into features, paired with a distance, which compares them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from torch import Tensor

from gpuret.distances.base import ClosedForm, Distance
from gpuret.distances.euclidean import Cosine, Euclidean
from gpuret.runtime.errors import UsageError
from gpuret.runtime.options import check_fields
from gpuret.runtime.tensors import Features, join

__all__ = ["Calibrated", "ClosedForm", "Cosine", "Distance", "Euclidean", "Extractor", "Method"]

Framing = Literal["windows", "centre", "whole"]
"""A way to see a picture that is too large to take whole: windows at full resolution, or shrunk to one window.

"centre" shrinks the largest central part that has a window's shape, and "whole" squeezes all of the picture.
"""


def pick_framings(pixels: Tensor, given: tuple[Framing, ...], wanted: tuple[Framing, ...]) -> Tensor:
    """Of pixels (B, windows, C, H, W) that hold the `given` framings, the windows of the `wanted` ones."""
    if pixels.shape[1] == 1 or given == wanted:
        return pixels
    sizes = [pixels.shape[1] - len(given) + 1 if framing == "windows" else 1 for framing in given]
    by_framing = dict(zip(given, pixels.split(sizes, 1)))
    return torch.cat([by_framing[framing] for framing in wanted], 1)


class Extractor(ABC):
    """Pixels -> features. This is all that the way from files to features needs.

    On a CPU several threads call one extractor at once, each with a batch of its own.
    """

    gray: ClassVar[bool] = False
    """Whether it sees luminance only."""

    cpu_batch_pixels: ClassVar[int] = 1 << 20
    """Pixels in one core's batch: few enough to stay near the cache, and enough to spread Python's overhead."""

    least_contrast: ClassVar[float] = 0
    """The gray levels between a picture's darkest and brightest values, under which its features say little."""

    @property
    @abstractmethod
    def min_side(self) -> int:
        """The smallest height and width that can be described."""

    @property
    def framings(self) -> tuple[Framing, ...]:
        """How it sees a very large picture. The framings follow each other along the pixels' window axis."""
        return ("windows",)

    @property
    def convolves(self) -> bool:
        """Whether it may run torch's convolutions in float32. On a card, cuDNN's TF32 is then turned off for it."""
        return False

    @property
    def gives_boxes(self) -> bool:
        """Whether it overrides `boxes`."""
        return type(self).boxes is not Extractor.boxes

    def boxes(self, height: int, width: int) -> np.ndarray:
        """The left, top, width and height (R, 4) of the rows that a picture or tile of that size gives.

        By default it gives one. Override this for several, with different corners: features are then (B * R, ...).
        """
        return np.array([(0, 0, width, height)])

    @abstractmethod
    def extract(self, pixels: Tensor) -> Features:
        """Features, each (B, ...), for float32 pixels (B, windows, C, H, W) on a scale of 0 to 255.

        There is one window unless the picture is very large; statistics are taken over all the windows.
        The pixels' memory is reused after the call, so copy any that must be kept.
        """

    def extract_mixed(self, stacks: Sequence[Tensor]) -> Features:
        """The same for several batches of different sizes, in turn. Override it if they can share some work."""
        return join([self.extract(pixels) for pixels in stacks])

    def pool(self, parts: Features, shares: Tensor) -> Features:
        """One row's features, without the first axis, from those (P, ...) of the parts of a very large picture.

        Each part is a set of windows that went through `extract`. Their `shares` (P,) are float64 and add up to 1.
        By default it is the weighted mean, which is rounded for features of whole numbers.
        """
        return {name: _weighted_mean(value, shares) for name, value in parts.items()}


def _weighted_mean(values: Tensor, shares: Tensor) -> Tensor:
    mean = (values.movedim(0, -1) * shares).sum(-1)
    return (mean if values.is_floating_point() or values.is_complex() else mean.round()).to(values.dtype)


@dataclass(frozen=True)
class Method(Extractor):
    """An extractor with a name and a distance. It is a frozen dataclass whose fields are its options.

    Either override `distance`, or inherit from a Distance such as ClosedForm as well.
    """

    name: ClassVar[str]
    earlier_options: ClassVar[dict[str, Any]] = {}
    """What a stored index means by not naming an option, where that is not the option's default."""

    def __post_init__(self) -> None:
        check_fields(self)
        self.validate()

    def validate(self) -> None:
        """Check what the options' types cannot say. Raises UsageError."""

    def pinned(self) -> Self:
        """This method as an index records it. One that loads weights sets options here that identify them.

        It is called before pictures are indexed, and never when an index is only opened.
        """
        return self

    @property
    def convolves(self) -> bool:
        """A method is taken to convolve unless it says otherwise."""
        return True

    @property
    def distance(self) -> Distance:
        """What compares this method's features."""
        if not isinstance(self, Distance):
            raise UsageError(f"{type(self).__name__} has no distance; override `distance`, or inherit from ClosedForm")
        return self


@dataclass(frozen=True)
class Calibrated(Method):
    """A method that extracts statistics, which become features by a map learned from the collection."""

    calibration_rows: ClassVar[int]
    """The most rows that `calibrate` is given."""
    calibration_version: ClassVar[int] = 1
    """Raise this when the map changes. Stored indexes then calibrate again, from their statistics."""

    @abstractmethod
    def calibrate(self, sample: Iterable[Features]) -> Features:
        """Learn the map from batches of statistics on the CPU. Its tensors have no row axis."""

    @abstractmethod
    def project(self, statistics: Features, calibration: Features) -> Features:
        """Statistics (N, ...) -> features (N, ...). Both arguments are on one device."""
