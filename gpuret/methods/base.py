"""What the engine asks of a method."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from gpuret.options import check_fields
from gpuret.tensors import Features, cache_blocks, join, length, take


class Metric(ABC):
    """Features x features -> distances."""

    resolution: ClassVar[float] = 0.0
    """Scores below this are lost in float32 rounding. The engine scores such pairs again in float64."""

    block_side: ClassVar[int] = 256
    """Rows in a square block on a CPU: enough to amortise overhead, and no more."""

    def prepare(self, features: Features) -> Features:
        """Whatever can be computed once for each row, in the features' dtype."""
        return features

    @abstractmethod
    def score(self, a: Features, b: Features) -> Tensor:
        """All pairs of two prepared sets, (N, M). `a is b` for a set against itself."""

    def score_pairs(self, a: Features, b: Features, rows: Tensor, columns: Tensor) -> Tensor:
        """The listed pairs (a[rows[i]], b[columns[i]])."""
        raise NotImplementedError

    def screen(self, a: Features, b: Features) -> Tensor | None:
        """Lower bounds on the squared distances, if these are much cheaper than `score`."""
        return None

    def proxy(self) -> "Metric | None":
        """A much cheaper metric with nearly the same neighbours, for shortlists."""
        return None


@dataclass(frozen=True)
class Method(Metric):
    """A frozen dataclass of options that turns pixels into features and compares them."""

    name: ClassVar[str]
    gray: ClassVar[bool] = False
    """Whether the method sees luminance only."""

    def __post_init__(self) -> None:
        check_fields(self)
        self.validate()

    def validate(self) -> None:
        """Check what the options' types cannot say."""

    @property
    @abstractmethod
    def min_side(self) -> int:
        """The smallest height and width that can be modelled."""

    @abstractmethod
    def extract(self, pixels: Tensor) -> Features:
        """Float32 features for pixels (B, windows, C, H, W) on a scale of 0 to 255.

        There is one window unless the picture is very large; statistics are pooled over the windows.
        """

    def extract_mixed(self, stacks: Sequence[Tensor]) -> Features:
        """The same for batches of different sizes. Override it if they can share some of the work."""
        return join([self.extract(pixels) for pixels in stacks])


@dataclass(frozen=True)
class Calibrated(Method):
    """A method whose stored statistics become features by a map learned from the collection."""

    calibration_rows: ClassVar[int]

    @abstractmethod
    def calibrate(self, sample: Iterable[Features]) -> Features:
        """Learn the map from batches of stored statistics."""

    @abstractmethod
    def project(self, statistics: Features, calibration: Features) -> Features:
        """Stored statistics -> features."""


class ClosedForm(Metric):
    """A metric given by one broadcasting formula."""

    resolution = 0.02

    @abstractmethod
    def formula(self, a: Features, b: Features) -> Tensor:
        """Distances of rows whose leading axes broadcast."""

    def score(self, a: Features, b: Features) -> Tensor:
        first = next(iter(a.values()))
        out = first.new_empty((length(a), length(b)), dtype=torch.float32)
        for rows, columns in cache_blocks(out, max(value.shape[1:].numel() for value in a.values())):
            left = {name: value[rows, None] for name, value in a.items()}
            out[rows, columns] = self.formula(left, {name: value[None, columns] for name, value in b.items()})
        return out

    def score_pairs(self, a: Features, b: Features, rows: Tensor, columns: Tensor) -> Tensor:
        return self.formula(take(a, rows), take(b, columns))
