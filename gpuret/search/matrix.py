"""Whole distance matrices, in memory or as a stream of blocks."""

from collections.abc import Iterator

import torch
from torch import Tensor

from gpuret.runtime.device import free_memory
from gpuret.runtime.errors import GpuretError
from gpuret.runtime.progress import progress, size_text
from gpuret.runtime.tensors import as_slice
from gpuret.search.grid import Block
from gpuret.search.scoring import Scorer


def scored(scorer: Scorer, block: Block) -> list[tuple[range, range, Tensor]]:
    """The matrix entries that a block settles, its mirror image included."""
    parts = []

    def work(rows: range, columns: range) -> None:
        values = scorer.block(rows, columns)
        parts.append((rows, columns, values))
        if scorer.symmetric and rows != columns:
            parts.append((columns, rows, values.T))

    scorer.visit(block, work)
    return parts


def blocks(scorer: Scorer, quiet: bool = False) -> Iterator[tuple[slice, slice, Tensor]]:
    grid = scorer.grid()
    with progress("scoring", grid.pairs(), "pairs", quiet) as bar:
        for block in grid:
            for rows, columns, values in scored(scorer, block):
                yield as_slice(rows), as_slice(columns), values
            bar.update(grid.pairs(block))


def matrix(scorer: Scorer, quiet: bool = False) -> Tensor:
    shape = len(scorer.a), len(scorer.b)
    home = scorer.b.resources.home(size := 4 * shape[0] * shape[1])
    if size > free_memory(home):
        raise GpuretError(
            f"the {shape[0]:,} x {shape[1]:,} matrix takes {size_text(size)}, more than is free; "
            "use knn, pairwise_blocks or write_pairwise"
        )
    out = torch.empty(shape, dtype=torch.float32, device=home)
    for rows, columns, values in blocks(scorer, quiet):
        out[rows, columns] = values
    return out
