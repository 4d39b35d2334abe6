"""What the results of the tasks, `evaluate`, `compare` and `check` have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import IO, TYPE_CHECKING, Any, ClassVar

from gpuret.report.outputs import check_output, output_file, output_suffix
from gpuret.report.page import MAX_PICTURES, NOTEBOOK_PICTURES, Report, render, save_page
from gpuret.report.tables import arrow_table, write_csv, write_json, write_parquet
from gpuret.runtime.files import PathLike

if TYPE_CHECKING:
    import pyarrow as pa

TABLE_SUFFIXES = (".csv", ".json", ".parquet")


class TableResult(ABC):
    """A result that can be printed, saved as a table, and shown as a page of pictures."""

    columns: ClassVar[dict[str, type]]
    """The name of each of the table's columns, and its type: str, int, float or bool."""

    @property
    def header(self) -> Sequence[str]:
        """The names of the columns."""
        return tuple(self.columns)

    @abstractmethod
    def rows(self) -> Iterable[Sequence[Any]]:
        """The table's rows. A cell is a str, an int, a float, a bool, or None where it is empty."""

    @abstractmethod
    def summary(self) -> str:
        """What was found, in a sentence or two."""

    @abstractmethod
    def report(self) -> Report:
        """What the page shows."""

    def brief(self) -> tuple[Sequence[str], Iterable[Sequence[Any]]]:
        """The header and rows to print for a person to read: by default, the whole table."""
        return self.header, self.rows()

    def brief_text(self) -> list[Sequence[str]]:
        """That header and those rows as text, for a page."""
        header, rows = self.brief()
        return [header, *(["" if cell is None else str(cell) for cell in row] for row in rows)]

    def records(self) -> Iterable[dict[str, Any]]:
        """The items of the JSON list: by default, each row's cells by the names of their columns."""
        return (dict(zip(self.header, row)) for row in self.rows())

    def write(self, file: IO[str], format: str) -> None:
        """Write "csv" or "json" to an open text file."""
        if format == "json":
            write_json(file, self.records())
        else:
            write_csv(file, self.header, self.rows())

    def to_arrow(self) -> "pa.Table":
        """The whole table, in which an empty cell is null."""
        return arrow_table(self.columns, self.rows())

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write FILE.csv, FILE.json or FILE.parquet.

        Raises StoreError rather than replace a file that is not an earlier output, unless `overwrite`.
        """
        format = table_format(path)
        with output_file(path, format != "parquet", overwrite) as file:
            if format == "parquet":
                write_parquet(file, [self.to_arrow()])
            else:
                self.write(file, format)

    def to_html(self, max_pictures: int = MAX_PICTURES, page: bool = True) -> str:
        """A self-contained page, or without `page` a part for another page. It says what it has no room for."""
        return render([self.report()], max_pictures, page)

    def save_html(self, path: PathLike, max_pictures: int = MAX_PICTURES, overwrite: bool = False) -> None:
        """Write that page."""
        check_output(path, overwrite=overwrite)
        save_page(path, self.to_html(max_pictures), overwrite)

    def _repr_html_(self) -> str:
        return self.to_html(NOTEBOOK_PICTURES, page=False)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.summary()}>"


def table_format(path: PathLike) -> str:
    """The format that a path's suffix asks for: "csv", "json" or "parquet". Raises UsageError for another suffix."""
    return output_suffix(path, *TABLE_SUFFIXES)[1:]


def counted(count: int, noun: str, plural: str = "") -> str:
    """Such as "1 row" or "2,000 rows"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
