"""Results as tables: CSV that a spreadsheet opens safely, JSON, Arrow and parquet."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import IO, TYPE_CHECKING, Any

from gpuret.sources.tables import FORMULA_STARTS

if TYPE_CHECKING:
    import pyarrow as pa

_ARROW_TYPES = {str: "string", int: "int64", float: "float64", bool: "bool"}
_NEEDS_QUOTES = re.compile('[,"\r\n]')
_ROWS_AT_ONCE = 1 << 16


def csv_cell(cell: object) -> str:
    """A cell as CSV, with an apostrophe before any text that a spreadsheet would run as a formula."""
    if not isinstance(cell, str):
        return "" if cell is None else str(cell)
    text = "'" + cell if cell.startswith(FORMULA_STARTS) else cell
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def csv_line(cells: Iterable[object]) -> str:
    """A row as CSV."""
    return ",".join(map(csv_cell, cells)) + "\r\n"


def write_csv(file: IO[str], header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Write a table. For a name that is not UTF-8 to keep its bytes, `file` must have errors="surrogateescape"."""
    file.write(csv_line(header))
    file.writelines(map(csv_line, rows))


def write_json(file: IO[str], records: Iterable[dict[str, Any]]) -> None:
    """Write a JSON list with one record on each line."""
    file.write("[")
    for number, record in enumerate(records):
        file.write((",\n" if number else "\n") + json.dumps(record))
    file.write("\n]\n")


def arrow_array(cells: Sequence[Any], kind: type) -> "pa.Array":
    """Cells of type str, int, float or bool, or None. Bytes of a name that are not UTF-8 are spelt out, as in JSON."""
    import pyarrow as pa

    try:
        return pa.array(cells, _ARROW_TYPES[kind])
    except UnicodeEncodeError:
        return pa.array([cell and cell.encode(errors="backslashreplace") for cell in cells], "string")


def arrow_table(columns: Mapping[str, type], rows: Iterable[Sequence[Any]]) -> "pa.Table":
    """Rows under columns of those names and types. Other cells of a text column, such as labels, become text."""
    import pyarrow as pa

    schema, rows, batches = pa.schema({name: _ARROW_TYPES[kind] for name, kind in columns.items()}), iter(rows), []
    while some := list(islice(rows, _ROWS_AT_ONCE)):
        arrays = [
            arrow_array([None if cell is None else kind(cell) for cell in cells], kind)
            for kind, cells in zip(columns.values(), zip(*some), strict=True)
        ]
        batches.append(pa.record_batch(arrays, schema=schema))
    return pa.Table.from_batches(batches, schema)


def write_parquet(file: IO[bytes], parts: Iterable["pa.Table | pa.RecordBatch"]) -> None:
    """Write the one or more parts of a table, each as it comes."""
    from pyarrow.parquet import ParquetWriter

    first = next(parts := iter(parts))
    with ParquetWriter(file, first.schema, compression="zstd") as writer:
        for part in chain([first], parts):
            writer.write(part)
