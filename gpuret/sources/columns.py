"""Parquet files and JSON lines -> Arrow columns of texts, numbers and vectors."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
import pyarrow.parquet as pq

from gpuret.decode import sniff
from gpuret.runtime.errors import GpuretError

_SAMPLE_ROWS = 8


@contextmanager
def open_parquet(path: str, file: BinaryIO) -> Iterator[Any]:
    """A ParquetFile that reads a page at a time. Damage that is met inside the block raises GpuretError."""
    try:
        yield pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):  # Arrow's own OSErrors have no number
            raise
        raise GpuretError(f"{path} cannot be read as parquet ({_first_line(error)}); copy or save it again") from None


def parquet_columns(path: str, file: BinaryIO, first_rows: int | None = None) -> pa.Table:
    """The columns with one text or number in each row. Hugging Face's class numbers become their names.

    A column of lists is there, but empty. Pictures and vectors are not read, nor any but the `first_rows`.
    """
    with open_parquet(path, file) as parquet:
        leaves = [leaf for leaf in parquet.schema if not _is_binary(leaf) and not leaf.path.startswith("__index_level")]
        wanted = [leaf.path for leaf in leaves if not leaf.max_repetition_level]
        batches = list(islice(parquet.iter_batches(first_rows, columns=wanted), 1)) if first_rows else []
        table = _flat(pa.Table.from_batches(batches) if batches else parquet.read(wanted, use_threads=False))
        table.validate(full=True)
        columns = dict(zip(table.column_names, table.columns))
        for name, classes in _class_names(parquet.schema_arrow.metadata).items():
            if name in columns and pa.types.is_integer((numbers := columns[name]).type):
                unlabelled = pc.less(numbers, 0)
                columns[name] = pa.array(classes, pa.string()).take(pc.if_else(unlabelled, None, numbers))
        lists = (leaf.path.partition(".")[0] for leaf in leaves if leaf.max_repetition_level)
        return _scalars(pa.table(columns | dict.fromkeys(lists, pa.nulls(len(table)))))


def json_columns(path: str, text: bytes) -> pa.Table:
    """The same for JSON lines, which have an object on each line."""

    def parsed(schema: pa.Schema | None) -> pa.Table:
        reading = pyarrow.json.ReadOptions(use_threads=False, block_size=1 << 24)  # no line may be longer
        return pyarrow.json.read_json(pa.BufferReader(text), reading, pyarrow.json.ParseOptions(schema))

    try:
        table = parsed(None)
        if dates := [(field.name, pa.string()) for field in table.schema if pa.types.is_timestamp(field.type)]:
            table = parsed(pa.schema(dates))  # Arrow takes texts such as "2024-05-01" for times
        table.validate(full=True)
    except pa.ArrowInvalid as error:
        raise GpuretError(
            f"{path} cannot be read as JSON lines ({_first_line(error)}); "
            "put one object on each line, in UTF-8, with one type of value for each name"
        ) from None
    return _scalars(_flat(table))


def has_pictures(path: str, file: BinaryIO) -> bool:
    """Whether a parquet file has a column of encoded pictures."""
    with open_parquet(path, file) as parquet:
        for leaf in filter(_is_binary, parquet.schema):
            for batch in parquet.iter_batches(_SAMPLE_ROWS, columns=[leaf.path], use_threads=False):
                values = batch.column(0)
                while pa.types.is_nested(values.type):
                    values = values.flatten()[0] if pa.types.is_struct(values.type) else values.flatten()
                if values := values.drop_null().to_pylist():
                    if any(isinstance(value, bytes) and sniff(value) for value in values):
                        return True
                    break
    return False


def number_lists(path: str, file: BinaryIO) -> dict[str, np.dtype]:
    """The columns of a parquet file that hold lists of numbers, or lists of such lists, with the numbers' type."""
    found = {}
    with open_parquet(path, file) as parquet:
        for field in parquet.schema_arrow:
            kind = outer = getattr(field.type, "storage_type", field.type)  # a tensor type is stored as lists
            while pa.types.is_nested(kind) and hasattr(kind, "value_type"):
                kind = kind.value_type
            if kind is not outer and (pa.types.is_floating(kind) or pa.types.is_integer(kind)):
                found[field.name] = np.dtype(kind.to_pandas_dtype())
    return found


def vector_shape(path: str, file: BinaryIO, column: str) -> tuple[int, int]:
    """(N, D) for one of the `number_lists`, going by its first row."""
    with open_parquet(path, file) as parquet:
        first = next(parquet.iter_batches(1, columns=[column], use_threads=False), None)
        return parquet.metadata.num_rows, _vectors(path, first.column(0), 0).shape[1] if first else 0


def vector_batches(path: str, file: BinaryIO, column: str, dims: int, rows: int) -> Iterator[np.ndarray]:
    """That column as arrays (`rows` or fewer, `dims`). Raises GpuretError for a row with more or fewer numbers."""
    start = 0
    with open_parquet(path, file) as parquet:
        for batch in parquet.iter_batches(rows, columns=[column], use_threads=False):
            yield _vectors(path, batch.column(0), start, dims)
            start += len(batch)


def _vectors(path: str, lists: pa.Array, start: int, dims: int | None = None) -> np.ndarray:
    values, sizes, long_axes = getattr(lists, "storage", lists), np.ones(len(lists), np.int64), 0
    while pa.types.is_nested(values.type):
        lengths = pc.list_value_length(values).fill_null(0).to_numpy()
        sizes = np.diff(np.concatenate([[0], lengths.cumsum()])[sizes.cumsum()], prepend=0)
        values, long_axes = values.flatten(), long_axes + (lengths > 1).any()
    if long_axes > 1:
        raise GpuretError(f"{path} has several lists of numbers in a row; give one vector in each")
    for row in np.flatnonzero((sizes != (dims or sizes[0])) | (sizes == 0))[:1]:
        raise GpuretError(
            f"{path}, row {start + row + 1} has {sizes[row]} numbers; give each row a vector, all of one length"
        )
    return values.to_numpy(zero_copy_only=False).reshape(len(lists), -1)  # a null becomes NaN


def _is_binary(leaf: Any) -> bool:
    return leaf.physical_type == "BYTE_ARRAY" and leaf.logical_type.type == "NONE"


def _flat(table: pa.Table) -> pa.Table:
    while any(pa.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()
    return table


def _scalars(table: pa.Table) -> pa.Table:
    """With nulls in the columns that have no text for a value."""

    def has_text(column: pa.ChunkedArray) -> bool:
        try:
            column[:1].cast(pa.large_string())
        except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
            return False
        return True

    return pa.table([one if has_text(one) else pa.nulls(len(one)) for one in table.columns], table.column_names)


def _class_names(metadata: dict[bytes, bytes] | None) -> dict[str, list[str]]:
    """For each column that the datasets library stored as a ClassLabel, the names of its numbers."""
    features = json.loads((metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    described = ((name, feature) for name, feature in features.items() if isinstance(feature, dict))
    return {name: one["names"] for name, one in described if one.get("_type") == "ClassLabel" and one.get("names")}


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".")
