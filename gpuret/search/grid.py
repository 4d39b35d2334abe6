"""Cutting an all-pairs job into numbered blocks."""

from collections.abc import Iterator
from dataclasses import dataclass

Block = tuple[range, range]
"""Some rows and some columns of a matrix."""


@dataclass(frozen=True)
class Grid:
    """Blocks of a rows x columns matrix.

    If `symmetric`, only the lower triangle, by wrapped diagonals: all rows' running bests then tighten together.
    """

    rows: int
    columns: int
    height: int
    width: int
    symmetric: bool

    def __len__(self) -> int:
        down, across = -(-self.rows // self.height), -(-self.columns // self.width)
        return down * (down + 1) // 2 if self.symmetric else down * across

    def __getitem__(self, number: int) -> Block:
        across = -(-self.columns // self.width)
        i, j = divmod(number, across)
        if self.symmetric:
            j, i = sorted((j, (i + j) % across))
        return (
            range(i * self.height, min((i + 1) * self.height, self.rows)),
            range(j * self.width, min((j + 1) * self.width, self.columns)),
        )

    def __iter__(self) -> Iterator[Block]:
        return (self[number] for number in range(len(self)))

    def pairs(self, block: Block | None = None) -> int:
        """Entries of the whole matrix that a block settles, or all of them."""
        if block is None:
            return self.rows * self.columns
        return len(block[0]) * len(block[1]) * (2 if self.symmetric and block[0] != block[1] else 1)


def halves_of_range(span: range) -> list[range]:
    """The two halves of a range, or none if it cannot be divided."""
    return [span[: len(span) // 2], span[len(span) // 2 :]] if len(span) > 1 else []


def halves(block: Block, symmetric: bool) -> list[Block]:
    """The parts to try when a block is too large: none for one entry, and in a symmetric job no mirror images."""
    rows, columns = block
    if symmetric and rows == columns and len(rows) > 1:
        top, bottom = halves_of_range(rows)
        return [(top, top), (bottom, bottom), (bottom, top)]
    if len(rows) >= len(columns):
        return [(half, columns) for half in halves_of_range(rows)]
    return [(rows, half) for half in halves_of_range(columns)]
