"""The features of a large picture's parts -> one row for the picture."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from gpuret.runtime.tensors import Features, take


def pool_parts(
    origins: np.ndarray, features: Features, pool: Callable[[Features, Tensor], Features]
) -> tuple[np.ndarray, Features]:
    """Origins (N,) and features (N, ...), in which each box's parts follow each other -> one row for each box.

    `pool` is the extractor's.
    """
    if not origins["part"].any():
        return origins, features
    boxes = origins[["number", "page", "top", "left"]]
    starts = np.flatnonzero(np.concatenate([[True], boxes[1:] != boxes[:-1]]))
    rows, device = take(features, torch.from_numpy(starts)), next(iter(features.values())).device
    for row, (start, stop) in enumerate(zip(starts.tolist(), [*starts[1:].tolist(), len(origins)])):
        if stop - start > 1:
            weights = origins["weight"][start:stop]
            shares = torch.from_numpy(weights / weights.sum()).to(device)
            pooled = pool(take(features, range(start, stop)), shares)
            for name, value in rows.items():
                value[row] = pooled[name]
    return origins[starts], rows
