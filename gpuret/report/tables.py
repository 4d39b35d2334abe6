"""CSV that a spreadsheet opens safely."""

import csv
from collections.abc import Iterable
from typing import TextIO

from gpuret.ingest.sheets import FORMULA_STARTS


def write_csv(file: TextIO, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Write rows, putting an apostrophe before any text that a spreadsheet would run as a formula.

    For a name that is not UTF-8 to keep its bytes, `file` must have errors="surrogateescape".
    """
    writer = csv.writer(file)
    writer.writerow(header)
    for row in rows:
        writer.writerow(f"'{c}" if isinstance(c, str) and c.startswith(FORMULA_STARTS) else c for c in row)
