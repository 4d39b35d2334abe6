"""Retrieval scores as both papers define them: every row ranks the whole database, with ranks from 1."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields
from decimal import Decimal
from os import PathLike
from typing import IO, TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from gpuret.evaluation.labels import labels_for
from gpuret.index import Index
from gpuret.report.page import Report
from gpuret.report.result import TableResult, counted
from gpuret.runtime.device import cpu_by_default
from gpuret.runtime.errors import require
from gpuret.runtime.progress import progress
from gpuret.runtime.tensors import as_slice, spans
from gpuret.search.codes import columns_of
from gpuret.search.diffusion import REACH
from gpuret.search.engine import Engine, Request
from gpuret.search.matrix import matrix

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ENTRY_BYTES = 96  # for each entry of a strip that is being ranked
_STRIP_BYTES = 1 << 29
_CURVE_LIMIT = 2000


@dataclass(frozen=True)
class Figures:
    """Means over queries. All but the rank are in percent."""

    retrieval_rate: float
    """The share of a query's class among its first B results, B being the class size. Also called recall."""
    precision_at_10: float
    precision_at_20: float
    mean_average_precision: float
    mean_rank: float

    def values(self) -> list[float]:
        """The five figures, in that order."""
        return [getattr(self, one.name) for one in fields(Figures)]


def figures_table(heading: str, named: Iterable[tuple[str, Figures]]) -> tuple[Sequence[str], Iterator[Sequence[Any]]]:
    """The header and rows to print, with a row for each name."""
    rows = ([name, *(Decimal(f"{x:.2f}") for x in figures.values())] for name, figures in named)
    return (heading, "retrieval rate %", "P@10 %", "P@20 %", "mAP %", "mean rank"), rows


@dataclass(frozen=True)
class Scores(Figures, TableResult):
    """The figures over all queries, by class, and the curve of the rate against K.

    Its table has a row for each class, and a last row for all queries, whose class is empty.
    """

    columns: ClassVar[dict[str, type]] = {"class": str} | {one.name: float for one in fields(Figures)}

    queries: int
    per_class: dict[str, Figures] = field(repr=False)
    rate_at_k: list[float] = field(repr=False)
    """Entry K - 1 is the share of a query's class among its first K results."""

    def as_dict(self) -> dict[str, Any]:
        """All fields, as the JSON form has them."""
        return asdict(self)

    def rows(self) -> Iterator[Sequence[Any]]:
        for name, figures in (*self.per_class.items(), (None, self)):
            yield name, *figures.values()

    def write(self, file: IO[str], format: str) -> None:
        if format == "json":
            print(json.dumps(self.as_dict(), indent=1), file=file)
        else:
            super().write(file, format)

    def brief(self) -> tuple[Sequence[str], Iterator[Sequence[Any]]]:
        return figures_table("class", [*self.per_class.items(), (f"all {self.queries} queries", self)])

    def summary(self) -> str:
        return f"The retrieval rate is {self.retrieval_rate:.1f}%, over {counted(self.queries, 'query', 'queries')}."

    def plot(self, path: PathLike[str] | str | None = None, overwrite: bool = False) -> "Figure":
        """Draw the rate against K, and the rates of the weakest classes. `path` saves the plot."""
        from gpuret.report import plots

        figure = plots.score_plot(self.rate_at_k, {name: one.retrieval_rate for name, one in self.per_class.items()})
        if path is not None:
            plots.save_figure(figure, path, overwrite)
        return figure

    def report(self) -> Report:
        from gpuret.report.plots import as_image

        return Report("Retrieval", self.summary(), [], table=self.brief_text(), plot=as_image(self.plot()))


def query_figures(relevant: Tensor) -> Tensor:
    """The five figures of each query, (Q, 5), from whether each rank holds a member of its class, (Q, N)."""
    queries, ranks = relevant.nonzero(as_tuple=True)
    size = relevant.sum(1)
    nth = torch.arange(len(ranks), device=ranks.device) - (size.cumsum(0) - size)[queries] + 1
    ranks = ranks.double() + 1
    share = 1 / size[queries].double()
    terms = [
        100 * share * (ranks <= size[queries]),
        *(100 / min(n, relevant.shape[1]) * (ranks <= n).double() for n in (10, 20)),
        100 * share * nth / ranks,
        share * ranks,
    ]
    return ranks.new_zeros((len(relevant), 5)).index_add_(0, queries, torch.stack(terms, 1))


def _strips(source: Engine | Tensor, rows: Tensor, rerank: str | None) -> Iterator[tuple[Tensor, Tensor]]:
    """Query rows and their rankings of the database."""
    count, engine = len(source), source if isinstance(source, Engine) else None
    room = engine.resources.share("block") if engine else _STRIP_BYTES
    whole = source if isinstance(source, Tensor) else None
    if engine and 2 * len(rows) > count and 4 * count * count < engine.resources.share("matrix to rank"):
        whole = matrix(engine.scorer())  # symmetry halves the work
    with progress("ranking", len(rows), "queries") as bar:
        for span in map(as_slice, spans(len(rows), min(room, _STRIP_BYTES) // (_ENTRY_BYTES * count))):
            if whole is not None:
                distances = whole[rows[span].to(whole.device)]
                require(not distances.isnan().any(), "the matrix holds NaN")
            else:
                assert engine
                distances = matrix(engine.scorer(engine.features.take(rows[span])), quiet=True)
            distances, order = distances.sort(dim=1, stable=True)
            if rerank and engine:
                device = engine.resources.device
                near = (part[:, :REACH].to(device) for part in (distances, order))
                order[:, :REACH] = columns_of(engine.graph().rerank(*near).sort(1).values)
            yield rows[span].to(order.device), order
            bar.update(len(order))


@cpu_by_default()
def evaluate(
    distances: Index | Tensor | np.ndarray,
    labels: Any,
    *,
    leave_out: bool = False,
    queries: int | None = None,
    rerank: str | None = None,
) -> Scores:
    """Score an (N, N) matrix, or an index without holding its matrix.

    `labels` has a class for each row; for an index it may also be "source", "folder" or a file of labels.
    `leave_out` drops each query from its own ranking. `queries` scores a fixed random sample of rows.
    """
    source: Engine | Tensor
    if isinstance(distances, Index):
        source, rerank = distances.engine, Request.checked(rerank=rerank).rerank
        labels = labels_for(distances, labels) if isinstance(labels, str | PathLike) else labels
    else:
        source = torch.as_tensor(distances).detach()
        require(source.ndim == 2 and len(source) == source.shape[1], f"the matrix is {tuple(source.shape)}, not square")
        require(rerank is None and not isinstance(labels, str), "rerank and labels by name need an Index, not a matrix")
    labels = labels.tolist() if hasattr(labels, "tolist") else list(labels)
    require(len(labels) == len(source) > 0, f"there are {len(labels)} labels for {len(source)} rows")
    require(queries is None or queries >= 1, f"queries={queries} must be 1 or more")
    numbers = {label: number for number, label in enumerate(dict.fromkeys(labels))}
    require(len(numbers) > 1, f"every row has the class {labels[0]!r}, so any ranking is perfect; use other labels")
    classes = torch.tensor([numbers[label] for label in labels])
    sizes = classes.bincount()
    rows = (sizes[classes] > leave_out).nonzero()[:, 0]
    require(len(rows), "every class has one member, so no query has anything to find")
    if queries is not None and queries < len(rows):
        rows = rows[np.sort(np.random.RandomState(0).choice(len(rows), queries, replace=False))]

    depth = min(len(labels) - leave_out, max(100, min(4 * int(sizes.max()), _CURVE_LIMIT)))
    totals, curve = (torch.zeros((len(numbers), 5), dtype=torch.float64), torch.zeros(depth, dtype=torch.float64))
    for own, order in _strips(source, rows, rerank):
        if leave_out:
            order = order[order != own[:, None]].view(len(own), -1)
        here = classes.to(order.device)
        relevant = here[order] == here[own, None]
        totals.index_add_(0, classes[own.cpu()], query_figures(relevant).cpu())
        curve += (relevant[:, :depth].double() / relevant.sum(1, True)).sum(0).cpu()
    asked = classes[rows].bincount(minlength=len(numbers))
    per_class = {str(label): Figures(*(totals[n] / asked[n]).tolist()) for label, n in numbers.items() if asked[n]}
    overall = Figures(*(totals.sum(0) / len(rows)).tolist())
    return Scores(
        **asdict(overall),
        queries=len(rows),
        per_class=per_class,
        rate_at_k=(100 * curve.cumsum(0) / len(rows)).tolist(),
    )
