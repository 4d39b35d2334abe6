"""Whole distance matrices, in memory or as a stream of blocks."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from gpuret.runtime.device import free_memory
from gpuret.runtime.errors import GpuretError
from gpuret.runtime.progress import progress, size_text
from gpuret.runtime.tensors import as_slice
from gpuret.search.grid import Block, halves
from gpuret.search.scoring import Scorer


def scored(scorer: Scorer, block: Block) -> list[tuple[range, range, Tensor]]:
    """The matrix entries that a block settles, its mirror image included: rows, columns and their distances."""
    parts = []

    def work(part: Block) -> None:
        rows, columns = part
        values = scorer.block(rows, columns)
        parts.append((rows, columns, values))
        if scorer.symmetric and rows != columns:
            parts.append((columns, rows, values.T))

    scorer.run(work, block, partial(halves, symmetric=scorer.symmetric))
    return parts


def blocks(scorer: Scorer, quiet: bool = False) -> Iterator[tuple[slice, slice, Tensor]]:
    """The matrix as rows, columns and their float32 distances on the device, each entry once."""
    grid = scorer.grid()
    with progress("scoring", grid.pairs(), "pairs", quiet) as bar:
        for block in grid:
            for rows, columns, values in scored(scorer, block):
                yield as_slice(rows), as_slice(columns), values
            bar.update(grid.pairs(block))


def matrix(scorer: Scorer, quiet: bool = False) -> Tensor:
    """All distances, (N, M) in float32: on the device if they fit, else on the host. Raises GpuretError if neither."""
    shape = len(scorer.a), len(scorer.b)
    home = scorer.resources.home(size := 4 * shape[0] * shape[1])
    if size > free_memory(home):
        raise GpuretError(
            f"the {shape[0]:,} x {shape[1]:,} matrix takes {size_text(size)}, more than is free; "
            "use knn, pairwise_blocks or write_pairwise"
        )
    out = torch.empty(shape, dtype=torch.float32, device=home)
    for rows, columns, values in blocks(scorer, quiet):
        out[rows, columns] = values
    return out
