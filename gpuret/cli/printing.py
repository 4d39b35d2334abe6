"""Results as text on standard output."""

import io
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpuret.evaluation.metrics import Figures
    from gpuret.hits import Hits
    from gpuret.report.result import TableResult


def visible(text: object) -> str:
    """Text with control characters spelt out, so that a name cannot steer the terminal."""
    text = str(text)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def print_table(rows: Iterable[Sequence[object]], align: str) -> None:
    """`align` has < or > for each column."""
    cells = [list(map(visible, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        print("  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths)).rstrip())


def print_whole(result: "TableResult | Hits", format: str) -> None:
    """Print "csv" or "json" as it would be saved: a name that is not UTF-8 keeps its bytes."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    result.write(sys.stdout, format)


def print_brief(result: "TableResult") -> None:
    """Print a result's brief form as a table, without the empty columns."""
    _print_cells(*result.brief())


def _print_cells(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    columns = [(name, cells) for name, *cells in zip(header, *rows) if any(cell is not None for cell in cells)]
    align = "".join("<" if any(isinstance(cell, str) for cell in cells) else ">" for _, cells in columns)
    print_table(zip(*([name, *map(_cell_text, cells)] for name, cells in columns)), align)


def _cell_text(cell: object) -> object:
    return "" if cell is None else f"{cell:.4g}" if isinstance(cell, float) else cell


def print_hits(hits: "Hits") -> None:
    """Print a table of each query's hits."""
    for query, found in hits:
        print(visible(query))
        rows = [(f"  {rank}", f"{distance:.5g}", key) for rank, (key, distance) in enumerate(found, 1)]
        print_table([("  rank", "distance", "key"), *rows] if rows else [("  no hits",)], ">><")


def print_figures(heading: str, rows: Iterable[tuple[str, "Figures"]]) -> None:
    """Print a table of retrieval scores, a row for each name."""
    from gpuret.evaluation.metrics import figures_table

    _print_cells(*figures_table(heading, rows))
