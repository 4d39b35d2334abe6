"""Results as tables: CSV that a spreadsheet opens safely, JSON, Arrow and parquet."""

import csv
import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import IO, TYPE_CHECKING, Any

from gpuret.ingest.sheets import FORMULA_STARTS

if TYPE_CHECKING:
    import pyarrow as pa

_ARROW_TYPES = {str: "string", int: "int64", float: "float64", bool: "bool"}
_ROWS_AT_ONCE = 1 << 16


def write_csv(file: IO[str], header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Write rows, putting an apostrophe before any text that a spreadsheet would run as a formula.

    For a name that is not UTF-8 to keep its bytes, `file` must have errors="surrogateescape".
    """
    writer = csv.writer(file)
    writer.writerow(header)
    for row in rows:
        writer.writerow(f"'{c}" if isinstance(c, str) and c.startswith(FORMULA_STARTS) else c for c in row)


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


def write_parquet(file: IO[bytes], schema: "pa.Schema", batches: Iterable["pa.RecordBatch"]) -> None:
    """Write each batch as it comes."""
    from pyarrow.parquet import ParquetWriter

    with ParquetWriter(file, schema, compression="zstd") as writer:
        for batch in batches:
            writer.write_batch(batch)
