"""The base points that every model turns into its own samples.

They are part of an index's definition, so they come only from sources that never change: the
unscrambled Sobol sequence and NumPy's frozen RandomState stream.
"""

from functools import lru_cache

import numpy as np
import torch
from scipy import special
from torch import Tensor

_BITS = 30


def _scrambled_sobol(count: int, dims: int, random: np.random.RandomState) -> np.ndarray:
    """Sobol points under a random linear scramble and digital shift, inside the open unit cube."""
    plain = torch.quasirandom.SobolEngine(dims).draw(count, dtype=torch.float64).numpy()
    digits = (plain * 2**_BITS).astype(np.int64)
    mixed = np.tile(random.randint(2**_BITS, size=dims, dtype=np.int64), (count, 1))
    for bit in range(_BITS):
        column = (1 << bit) | random.randint(1 << bit, size=dims, dtype=np.int64)
        mixed ^= (digits >> bit & 1) * column
    return (mixed + 0.5) / 2**_BITS


@lru_cache(maxsize=8)
def base_points(estimator: str, count: int, dims: int, seed: int, device: torch.device) -> Tensor:
    """Standard normals (dims + 1, count) in float64. Row 0 drives the radius."""
    random = np.random.RandomState(seed)
    if estimator == "random":
        return torch.tensor(random.standard_normal((dims + 1, count)), device=device)
    ranks = _scrambled_sobol(count, dims + 1, random).argsort(axis=0).argsort(axis=0)
    points = special.ndtri((ranks.T + 0.5) / count)
    radial, rest = points[0], points[1:]
    rest -= np.outer(rest @ radial, radial) / (radial @ radial)
    values, vectors = np.linalg.eigh(rest @ rest.T / count)
    return torch.tensor(np.vstack([radial, (vectors / np.sqrt(values)) @ vectors.T @ rest]), device=device)
