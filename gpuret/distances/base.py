"""What search asks of a distance."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from gpuret.runtime.memory import cache_blocks
from gpuret.runtime.tensors import Features, length, take


class Distance(ABC):
    """Compares rows of features. Only `score` is required; the other hooks make search faster.

    A distance is a frozen dataclass, or has a `repr` that states its options: resumable jobs are named by it.
    """

    resolution: ClassVar[float] = 0.0
    """Scores below this are lost in float32 rounding. The engine scores such pairs again in float64."""

    block_side: ClassVar[int] = 256
    """Rows in a square block on a CPU: enough to amortise overhead, and no more."""

    def prepare(self, features: Features) -> Features:
        """Whatever can be computed once for each row: (N, ...) -> (N, ...), in the features' dtype."""
        return features

    @abstractmethod
    def score(self, a: Features, b: Features) -> Tensor:
        """All pairs of two prepared sets, (N, M). `a is b` for a set against itself."""

    def score_pairs(self, a: Features, b: Features, rows: Tensor, columns: Tensor) -> Tensor:
        """The listed pairs (a[rows[i]], b[columns[i]]) of two prepared sets, (P,)."""
        raise NotImplementedError

    def screen(self, a: Features, b: Features) -> Tensor | None:
        """Lower bounds on the squared distances, (N, M), if these are much cheaper than `score`."""
        return None

    def proxy(self) -> "Distance | None":
        """A much cheaper distance with nearly the same neighbours, for shortlists."""
        return None


class ClosedForm(Distance):
    """A distance given by one broadcasting formula."""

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
