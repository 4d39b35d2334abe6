"""Results as text: CSV that a spreadsheet opens safely, and JSON."""

import csv
import json
from collections.abc import Iterable
from typing import IO, Any

from gpuret.ingest.sheets import FORMULA_STARTS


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
