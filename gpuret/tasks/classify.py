"""Labels by a vote of the nearest labelled rows."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from gpuret.decode.rules import Range
from gpuret.evaluation.labels import labels_for
from gpuret.index import Index
from gpuret.runtime.device import true_float32
from gpuret.runtime.errors import require
from gpuret.runtime.feature_table import FeatureTable
from gpuret.snapshot import Snapshot
from gpuret.sources.objects import Images
from gpuret.tasks.classes import Classes, Twins
from gpuret.tasks.neighbours import (
    Nearest,
    closeness,
    narrowed,
    nearest,
    nearest_apart,
    nearest_elsewhere,
    searched_again,
    taken,
)
from gpuret.tasks.pictures import Pictures
from gpuret.tasks.twins import first_twins, own_pictures

VOTERS = 10
_SHARPNESS = 8  # a voter 9% farther than the nearest has half its weight
_LEAST_TRUST = 0.05
_WITNESSES = 5
_MARGIN = 1.25
_SAMPLE = 256


def classify(
    index: Index,
    labels: Any,
    queries: Images | None = None,
    *,
    unknown: bool = True,
    strict: bool = True,
    value_range: Range | None = None,
    workers: int | None = None,
) -> Classes:
    """Label `queries`, or else the unlabelled pictures of an index. If all have labels, look for the wrong ones.

    `labels` is "folder", "source" or a file; a sequence with a label or None for each row or each picture; or a
    mapping from keys to labels. What resembles no labelled row is "unknown", or without `unknown` gets the nearest
    class. A query that is in the index does not vote for itself, unless it is its class's only picture.

    Raises UsageError for labels that do not fit, and ImageError for a query that cannot be used. Without
    `strict`, such a query is listed in the result's `skipped`, unless no other is left.
    """
    now = index.snapshot()
    indexed = pictures = Pictures.of_index(now)
    names, given = _numbered(_row_labels(index, now, indexed, labels))
    labelled = np.flatnonzero(given >= 0)
    require(len(labelled), "no row of the index has a label; give some of its pictures one")
    is_check = queries is None and len(labelled) == len(given)
    require(not is_check or len(names) > 1, f"every row has the label {names[0]!r}; give queries, or other labels")
    spans_pictures = _classes_span_pictures(given[labelled], indexed.of_row[labelled])
    search = partial(nearest_elsewhere if spans_pictures else nearest_apart, now.engine, indexed)
    if queries is None:
        asked = labelled if is_check else np.flatnonzero(given < 0)
        features, known = now.engine.features.select(asked), given
    else:
        pictures, described = Pictures.of_queries(now, queries, value_range, workers=workers, strict=strict)
        features = FeatureTable.of(described.features)
        asked, known = np.arange(len(features)), np.full(len(features), -1)

    with true_float32():
        twins = None
        if is_check:
            (distances, voters), twins = _other_voters(now, indexed, given, search)
        else:
            distances, voters = found = nearest(now.engine, features, labelled, VOTERS)
            if queries is not None:
                own = own_pictures(now, indexed, pictures, features, found)
                is_barred = np.isin(own.owners, _dispensable(given[labelled], indexed.of_row[labelled]))
                elsewhere = partial(nearest_elsewhere, now.engine, indexed, among=labelled, k=VOTERS)
                distances, voters = searched_again(found, is_barred, lambda which: elsewhere(own.take(which)))
        row_classes = torch.from_numpy(given).to(voters.device)
        classes, weights = row_classes[voters], closeness(distances, distances[:, :1], _SHARPNESS)
        if is_check:  # a voter counts for as much as its own neighbours agree with its label
            weights *= (_shares(weights) * (classes == row_classes[:, None])).sum(1).add_(_LEAST_TRUST)[voters]
        is_unknown = distances[:, 0].isinf()
        if unknown:
            spacing = _spacing(distances) if is_check else _spacing_at(voters, distances, labelled, search)
            is_unknown |= distances[:, 0] > _reach(distances, voters, spacing, _sample(labelled))
        shares = _shares(weights).masked_fill_(is_unknown[:, None], 0)
    votes = _votes(asked, classes.cpu().numpy(), shares.cpu().numpy(), known, len(names), is_check)
    return Classes.from_votes(votes, known, names, pictures, twins)


def _other_voters(
    now: Snapshot, pictures: Pictures, given: np.ndarray, search: Callable[..., Nearest]
) -> tuple[Nearest, Twins]:
    """For a check, each row's voters. Twins have one vote between them, and none if their labels conflict."""
    rows = np.arange(len(given))
    found = search(rows, rows, VOTERS)
    first_rows = first_twins(now, pictures, found)
    firsts = pictures.of_row[first_rows]
    is_disputed = np.isin(firsts, firsts[given != given[first_rows]])
    distinct = np.flatnonzero(first_rows == rows)
    found = narrowed(found, distinct, distinct[~is_disputed[distinct]], search)
    starts = pictures.starts[:-1]
    return taken(found, np.searchsorted(distinct, first_rows)), Twins(firsts[starts], is_disputed[starts])


def _row_labels(index: Index, now: Snapshot, pictures: Pictures, labels: Any) -> list[Any]:
    """A label or None for each row."""
    if isinstance(labels, str | PathLike):
        labels = labels_for(index, labels, partial=True)
    elif isinstance(labels, Mapping):
        for stray in labels.keys() - {*pictures.keys, *now.key_list}:
            require(False, f"key {stray!r} has a label but is not in the index")
        labels = [labels.get(key, labels.get(whole)) for key, whole in zip(now.key_list, now.picture_list())]
    require(hasattr(labels, "__iter__"), f"labels={labels!r} must be folder, source, a file, a sequence or a mapping")
    labels, rows = labels.tolist() if hasattr(labels, "tolist") else list(labels), len(now.table)
    require(len(labels) in (rows, len(pictures)), f"there are {len(labels):,} labels for {rows:,} rows")
    return labels if len(labels) == rows else [labels[picture] for picture in pictures.of_row.tolist()]


def _numbered(labels: list[Any]) -> tuple[list[Any], np.ndarray]:
    """The distinct labels, and each row's number among them, (N,). None, NaN and "" are no label, and get -1."""
    labels = [label.item() if isinstance(label, np.generic | Tensor) else label for label in labels]
    require(all(isinstance(label, Hashable) for label in labels), "each label must be one text or number")
    names = [label for label in dict.fromkeys(labels) if label not in (None, "") and label == label]
    numbers = {label: number for number, label in enumerate(names)}
    return names, np.array([numbers.get(label, -1) for label in labels], np.int64)


def _classes_span_pictures(classes: np.ndarray, pictures: np.ndarray) -> bool:
    """Whether most classes occur in several pictures. Otherwise a tile's only peers are in its own picture."""
    pictures_in_class = np.bincount(np.unique(classes << 32 | pictures) >> 32)
    return bool((pictures_in_class > 1).mean() > 0.5)


def _dispensable(classes: np.ndarray, pictures: np.ndarray) -> np.ndarray:
    """The pictures whose classes all have other pictures too. A class's only example must be left to stand for it."""
    classes, pictures = np.divmod(np.unique(classes << 32 | pictures), 1 << 32)
    return np.setdiff1d(pictures, pictures[np.bincount(classes)[classes] == 1])


def _shares(weights: Tensor) -> Tensor:
    return (weights / weights.sum(1, keepdim=True)).nan_to_num_(0)


def _sample(rows: np.ndarray) -> np.ndarray:
    return rows[:: -(-len(rows) // _SAMPLE)]


def _spacing(distances: Tensor) -> Tensor:
    """How far apart the labelled rows lie around each of them: the distance to its fifth neighbour, (Q,)."""
    return distances[:, _WITNESSES - 1]


def _spacing_at(voters: Tensor, distances: Tensor, labelled: np.ndarray, search: Callable[..., Nearest]) -> Tensor:
    """`_spacing` by row, worked out only for the rows that `_reach` reads."""
    witnesses = voters[:, :_WITNESSES][distances[:, :_WITNESSES].isfinite()].unique().cpu().numpy()
    rows = np.union1d(witnesses, _sample(labelled))
    spacing = distances.new_full((labelled[-1] + 1,), torch.inf)
    spacing[torch.from_numpy(rows).to(spacing.device)] = _spacing(search(rows, labelled, _WITNESSES, quiet=True)[0])
    return spacing


def _reach(distances: Tensor, voters: Tensor, spacing: Tensor, sample: np.ndarray) -> Tensor:
    """How far each query may lie from its nearest voter, (Q,). Too few labels to tell give no limit."""
    nearby = spacing[voters[:, :_WITNESSES]].masked_fill(distances[:, :_WITNESSES].isinf(), torch.inf)
    # Copies lie no distance apart, which says nothing of how far a new picture may be.
    usual = spacing[torch.from_numpy(sample).to(spacing.device)]
    least = usual.masked_fill(usual <= 0, torch.nan).nanmedian().nan_to_num(torch.inf, torch.inf) / 2
    return torch.maximum(_MARGIN * nearby.mean(1), nearby.amax(1)).clamp_min(least)


def _votes(
    asked: np.ndarray, classes: np.ndarray, shares: np.ndarray, known: np.ndarray, count: int, is_check: bool
) -> csr_array:
    """Each row's share for each class, (N, classes). Unless labels are checked, a labelled row votes for its own."""
    own = np.flatnonzero((known >= 0) & (not is_check))
    voted = shares > 0
    rows, columns = np.append(asked[voted.nonzero()[0]], own), np.append(classes[voted], known[own])
    return csr_array((np.append(shares[voted], np.ones(len(own))), (rows, columns)), shape=(len(known), count))
