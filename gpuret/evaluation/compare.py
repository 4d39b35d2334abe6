"""Several methods side by side on labelled pictures: their scores, time and bytes."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from decimal import Decimal
from os import PathLike as AnyPath
from typing import TYPE_CHECKING, Any, ClassVar

from gpuret.decode.rules import Rules
from gpuret.evaluation.labels import check_labels, labels_for
from gpuret.evaluation.lineup import Lineup
from gpuret.evaluation.metrics import Figures, Scores, evaluate
from gpuret.index import Index
from gpuret.jobs.adding import add_pictures
from gpuret.jobs.indexing import nothing_indexable
from gpuret.methods import WITHOUT_WEIGHTS, Method, make_method
from gpuret.report.page import Report
from gpuret.report.result import TableResult, counted
from gpuret.runtime.device import DeviceLike, Resources
from gpuret.runtime.errors import check_count, require
from gpuret.runtime.files import PathLike
from gpuret.runtime.tensors import Features, row_bytes
from gpuret.sources.objects import Images
from gpuret.sources.patterns import Globs
from gpuret.store.collection import Collection
from gpuret.store.rows import Change, RowTable
from gpuret.store.settings import Settings, given_values

if TYPE_CHECKING:
    from matplotlib.figure import Figure

QUERIES = 1000
"""More rows than this are scored by a sample of them, so that the time grows linearly with the pictures."""


@dataclass(frozen=True)
class Entry:
    """How one method did."""

    method: Method
    scores: Scores
    indexing_seconds: float
    """For extracting and calibrating the features of all rows. Decoding is shared, and is not counted."""
    ranking_seconds: float
    """For ranking all rows for every query."""
    bytes_each: int
    """Of a row's features, which a search reads."""
    disk_bytes_each: int
    """The same, with the statistics that a calibrated method also stores."""


def compare(
    images: Images,
    labels: Any,
    methods: Sequence[str | Method] | None = None,
    *,
    queries: int = QUERIES,
    leave_out: bool = False,
    keys: Sequence[str] | None = None,
    include: Globs = None,
    exclude: Globs = None,
    strict: bool = False,
    device: DeviceLike = "auto",
    memory: int | str | None = None,
    workers: int | None = None,
    **rules: Any,
) -> "Comparison":
    """Score methods on the same pictures, each of which is decoded once. Their features are held in memory.

    `labels` is "source", "folder", a file, or a class for each row. `methods` are names or objects; by default,
    all that need no pretrained network. `queries` and `leave_out` are those of `evaluate`. The other arguments, and
    the picture `rules` such as `tile`, are those of `Index.build`. Raises UsageError for a wrong argument.
    """
    for name in rules.keys() - {field.name for field in fields(Rules)}:
        require(False, f"{name} is not a picture rule; give an option within its method, as in Signature(dims=32)")
    check_count("queries", queries)
    picture_rules, resources = Rules(**given_values(rules)), Resources.choose(device, memory)
    if isinstance(labels, str | AnyPath):
        check_labels(labels, bool(picture_rules.tile))
    else:
        labels = labels.tolist() if hasattr(labels, "tolist") else list(labels)
    chosen = _chosen(methods)
    settings = [Settings(method, picture_rules).pinned() for method in chosen.values()]
    lineup = Lineup(tuple(one.extractor for one in settings))
    lineup.warm_up(resources.device, picture_rules.gray)
    read = Collection(Settings(lineup, picture_rules))
    add_pictures(
        read,
        resources,
        images,
        keys,
        include=include,
        exclude=exclude,
        strict=strict,
        workers=workers,
        value_range=rules.get("value_range"),
    )
    if not len(read.table):
        raise nothing_indexable(read.skipped_paths())
    batches, skipped, entries = list(read.batches()), read.skipped_paths(), {}
    del read
    for number, name in enumerate(chosen):
        own = [(rows, lineup.features_of(number, features)) for rows, features in batches]
        began = time.perf_counter()
        index = _index_of(settings[number], own, resources)
        indexing_seconds = lineup.stopwatch.seconds[number] + time.perf_counter() - began
        labels = labels if isinstance(labels, list) else labels_for(index, labels)
        began = time.perf_counter()
        scores = evaluate(index, labels, leave_out=leave_out, queries=queries)
        size = index.engine.features.row_bytes
        on_disk = size + row_bytes(own[0][1]) * bool(index.snapshot().collection.projection)
        entries[name] = Entry(
            index.settings.extractor, scores, indexing_seconds, time.perf_counter() - began, size, on_disk
        )
    best_first = sorted(entries.items(), key=lambda item: -item[1].scores.retrieval_rate)
    return Comparison(dict(best_first), len(index), skipped)


def _chosen(methods: Sequence[str | Method] | str | Method | None) -> dict[str, Method]:
    """The methods by their names in the table. Those that share a name add the options in which they differ."""
    given = WITHOUT_WEIGHTS if methods is None else [methods] if isinstance(methods, str | Method) else methods
    made = [make_method(method, {}) for method in given]
    require(made, "there are no methods to compare; name some")
    names = []
    for method in made:
        others = [asdict(other) for other in made if other.name == method.name]
        differing = (f"{k}={v!s:.40}" for k, v in asdict(method).items() if any(v != one.get(k) for one in others))
        names.append(" ".join([method.name, *differing]))
    repeated, count = Counter(names).most_common(1)[0]
    require(count == 1, f"the method {repeated} is named twice")
    return dict(zip(names, made))


def _index_of(settings: Settings, batches: list[tuple[RowTable, Features]], resources: Resources) -> Index:
    collection = Collection(settings)
    for rows, features in batches:
        collection.record(Change(rows), features)
    index = Index(collection, resources)
    index.snapshot()
    return index


@dataclass(eq=False, repr=False)
class Comparison(TableResult):
    """How each method did, the highest retrieval rate first."""

    columns: ClassVar[dict[str, Any]] = {"method": str} | {f.name: f.type for f in fields(Figures) + fields(Entry)[2:]}

    entries: dict[str, Entry]
    """By the method's name."""
    row_count: int
    skipped: dict[str, str]
    """Path -> why that picture has no rows."""

    def rows(self) -> Iterator[Sequence[Any]]:
        for name, entry in self.entries.items():
            yield name, *entry.scores.values(), *(getattr(entry, field.name) for field in fields(Entry)[2:])

    def brief(self) -> tuple[Sequence[str], Iterator[Sequence[Any]]]:
        header = "method", "rate %", "P@10 %", "P@20 %", "mAP %", "mean rank", "index s", "rank s", "bytes", "on disk"
        digits = 1, 1, 1, 1, 1, 2, 2, 0, 0
        return header, ([name, *(Decimal(f"{x:.{n}f}") for x, n in zip(row, digits))] for name, *row in self.rows())

    def summary(self) -> str:
        name, best = next(iter(self.entries.items()))
        text = f"{counted(len(self.entries), 'method')} on {counted(self.row_count, 'row')}"
        text += f", scored by {counted(best.scores.queries, 'query', 'queries')}"
        text += f"; {counted(len(self.skipped), 'picture')} skipped" * bool(self.skipped)
        return f"{text}. {name} has the highest retrieval rate, {best.scores.retrieval_rate:.1f}%."

    def plot(self, path: PathLike | None = None, overwrite: bool = False) -> "Figure":
        """Draw each method's rate against K, and its retrieval rate against its time. `path` saves the plot."""
        from gpuret.report import plots

        entries = self.entries.values()
        figure = plots.comparison_plot(
            {name: entry.scores.rate_at_k for name, entry in self.entries.items()},
            [entry.scores.retrieval_rate for entry in entries],
            [1e3 * entry.indexing_seconds / self.row_count for entry in entries],
        )
        if path is not None:
            plots.save_figure(figure, path, overwrite)
        return figure

    def report(self) -> Report:
        from gpuret.report.plots import as_image

        return Report("Methods", self.summary(), [], table=self.brief_text(), plot=as_image(self.plot()))
