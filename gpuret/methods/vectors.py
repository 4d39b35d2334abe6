"""Vectors that were made elsewhere and imported."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from gpuret.distances.base import Distance
from gpuret.distances.euclidean import Cosine, Euclidean
from gpuret.runtime.options import check_fields

MAX_DIMS = 1 << 20
NO_PICTURES = "imported vectors have no method that describes pictures; give vectors, or files of them"


@dataclass(frozen=True)
class Vectors:
    """What an index of imported vectors has for a method: `vector` (N, dims) as given, compared by `metric`."""

    name: ClassVar[str] = "vectors"

    dims: Annotated[int, Meta(ge=1, le=MAX_DIMS)] = 1
    metric: Literal["euclidean", "cosine"] = "euclidean"
    dtype: Literal["float32", "float64"] = "float32"

    def __post_init__(self) -> None:
        check_fields(self)

    @property
    def distance(self) -> Distance:
        """What compares the vectors."""
        return Cosine() if self.metric == "cosine" else Euclidean()
