"""Parquet tables with a column of encoded pictures, as Hugging Face data sets have them. They are streamed.

A locator is a row group, and a position among the column's values in it.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from gpuret.decode import HEAD_BYTES, PICTURE_SUFFIXES, sniff
from gpuret.runtime.errors import ImageError
from gpuret.sources.archives.contents import DAMAGED, Contents, Locator, numbered, plain_name

_USUAL_COLUMNS = ("image", "images", "img", "pixel_values", "jpg", "jpeg")
_BATCH_ROWS = 8
_SAMPLE_VALUES = 32
_LARGE_GROUP_ROWS = 1024
_LEAST_RUN = 256


def list_members(file: BinaryIO, contents: Contents) -> None:
    """List one column's pictures, under their paths if all have one. Other columns, such as masks, are counted."""
    table = _open(file)
    columns = _picture_columns(table)
    if not columns:
        contents.passed_over[".parquet"] += 1
        return
    rows = [table.metadata.row_group(group).num_rows for group in range(table.num_row_groups)]
    if sum(rows) != table.metadata.num_rows:
        raise ImageError(f"{DAMAGED}: its counts of rows disagree")
    column, paths = columns[0], _path_column(table, columns[0])
    for other in columns[1:]:
        contents.passed_over[f"column {_field(other)}"] += sum(rows)
    names: list[str | None] = []
    locators: list[Locator] = []
    starts = [0]
    for group, count in enumerate(rows):
        if paths:
            found = [value.as_py() for value in _values(table, paths, [group])]
        else:  # a row may hold a list of pictures
            found = [None] * (sum(1 for _ in _values(table, column, [group])) if column.max_repetition_level else count)
        if len(found) != count and not column.max_repetition_level:
            raise ImageError(f"{DAMAGED}: its counts of rows disagree")
        if len(names) - starts[-1] >= _LEAST_RUN and found:
            starts.append(len(names))
        names += found
        locators += [(group, position) for position in range(len(found))]
    named = [plain_name(name) for name in names if name]
    contents.names = named if len(named) == len(names) else numbered(len(names))
    contents.locators, contents.errors = locators, [None] * len(names)
    # A row is reached through those before it in its group, so a large or remote group goes to one worker.
    contents.runs = starts if max(rows) > _LARGE_GROUP_ROWS or contents.is_remote else []


def _open(file: BinaryIO) -> Any:
    # With a buffer, Arrow reads a page at a time instead of a row group's whole column.
    return pq.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True)


def _field(column: Any) -> str:
    return column.path.partition(".")[0]


def _path_column(table: Any, column: Any) -> Any:
    """The `path` beside a column of `bytes`, or None."""
    wanted = column.path.removesuffix("bytes") + "path"
    return next((other for other in table.schema if other.path == wanted and other.logical_type.type == "STRING"), None)


def _picture_columns(table: Any) -> list[Any]:
    """The binary columns that begin with pictures or their names. One with a usual name comes first."""

    def sample(column: Any) -> Iterator[Any]:
        values = _values(table, column, list(range(table.num_row_groups))) if column else ()
        return islice((value.as_py() for value in values if value.is_valid), _SAMPLE_VALUES)

    def holds_pictures(column: Any) -> bool:
        return any(isinstance(data, bytes) and sniff(data[:HEAD_BYTES]) for data in sample(column)) or any(
            path.lower().endswith(PICTURE_SUFFIXES) for path in sample(_path_column(table, column))
        )

    binary = [c for c in table.schema if c.physical_type == "BYTE_ARRAY" and c.logical_type.type == "NONE"]
    return sorted(filter(holds_pictures, binary), key=lambda column: _field(column).lower() not in _USUAL_COLUMNS)


def _values(table: Any, column: Any, groups: list[int]) -> Iterator[Any]:
    """The Arrow scalars of one leaf of the schema, taken out of the structs and lists around them."""
    rows = 128 * _BATCH_ROWS if column.logical_type.type == "STRING" else _BATCH_ROWS
    for batch in table.iter_batches(rows, groups, [column.path], use_threads=False):
        values = batch.column(0)
        while pa.types.is_nested(values.type):
            values = values.flatten()[0] if pa.types.is_struct(values.type) else values.flatten()
        values.validate(full=True)
        yield from values


def member_reader(file: BinaryIO) -> Callable[[Locator], bytes]:
    """A function that gives a picture's encoded bytes, quickly if they are asked for in order."""
    table = _open(file)
    column, values, upcoming = _picture_columns(table)[0], iter(list[Any]()), (-1, 0)

    def read(locator: Locator) -> bytes:
        nonlocal values, upcoming
        group, position = locator
        if group != upcoming[0] or position < upcoming[1]:
            values, upcoming = _values(table, column, [group]), (group, 0)
        skipped, upcoming = position - upcoming[1], (group, position + 1)
        value = next(islice(values, skipped, None), None)
        if value is None:  # also once an error has ended the group's values
            raise ImageError(f"{DAMAGED}: this row cannot be reached")
        if not value.is_valid:
            raise ImageError("the row holds no picture, or only its path; index the files themselves")
        return value.as_py()

    return read
