"""The result of `classify`: from the votes of rows to the labels of pictures, and their page."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, repeat
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from scipy import ndimage
from scipy.sparse import csr_array
from torch import Tensor

from gpuret.report.overlays import Overlay
from gpuret.report.page import Card, Report, Section
from gpuret.report.result import TableResult, counted
from gpuret.tasks.pictures import BOX_COLUMNS, Pictures, key_cells, with_box

UNKNOWN = "unknown"
_SHOWN, _SHOWN_TILED = 24, 6
_SUSPECTS_SHOWN = 200
_LEGEND = 6
_MAJORITY = 0.5  # of the vote, which one other label must have for the given one to be suspect
_SCANT = 0.1  # of the share that a class usually gets from its own pictures, which the given label must fall below


class Twins(NamedTuple):
    """For each of P pictures the first of its twins or else itself, and whether their labels differ. Each is (P,)."""

    firsts: np.ndarray
    in_conflict: np.ndarray


class _Tally(NamedTuple):
    """The votes for N rows, or for N pictures, each (N,). A class is a number, and -1 stands for none."""

    winners: np.ndarray
    shares: np.ndarray
    given: np.ndarray
    for_given: np.ndarray
    for_rival: np.ndarray

    @classmethod
    def of(cls, votes: csr_array, given: np.ndarray, groups: np.ndarray) -> "_Tally":
        """For the `groups` of rows, (N,), from each row's shares (N, classes) and its given class (N,)."""
        rows, has_label = np.arange(len(given)), given >= 0
        mean = csr_array((1 / np.bincount(groups)[groups], (groups, rows)))
        winners, shares = _winners(mean @ votes)
        is_unknown = mean @ (votes.sum(1) == 0) > 0.5 + 1e-9
        winners[is_unknown], shares[is_unknown] = -1, 0
        labelled = csr_array((np.ones(has_label.sum()), (rows[has_label], given[has_label])), shape=votes.shape)
        commonest, _ = _winners(mean @ labelled)
        commonest[mean @ ~has_label > 0] = -1
        for_given = votes.multiply(labelled)
        rivals = _winners(mean @ (votes - for_given))[1]
        return cls(winners, shares.clip(0, 1).astype(np.float32), commonest, mean @ for_given.sum(1), rivals)

    @property
    def doubt(self) -> np.ndarray:
        return ((1 + self.for_rival - self.for_given) / 2).clip(0, 1).astype(np.float32)


@dataclass(eq=False, repr=False)
class Classes(TableResult):
    """A label for each of P pictures. The table has a row for each tile, and after a check lists the suspects first."""

    columns: ClassVar[dict[str, type]] = {
        "key": str,
        "label": str,
        "confidence": float,
        "given_label": str,
        "doubt": float,
        "path": str,
        **BOX_COLUMNS,
        "picture": str,
        "picture_label": str,
        "suspect": bool,
        "conflict": str,
    }

    _tally: _Tally
    _row_tally: _Tally
    _names: list[Any]
    _pictures: Pictures
    _twins: Twins | None

    @classmethod
    def from_votes(
        cls, votes: csr_array, given: np.ndarray, names: list[Any], pictures: Pictures, twins: Twins | None
    ) -> "Classes":
        """From N rows' shares for each class, (N, classes), and given classes, (N,). An unknown row has no shares.

        Only a check of labels has `twins`.
        """
        tally = _Tally.of(votes, given, pictures.of_row)
        row_tally = _Tally.of(votes, given, np.arange(len(given))) if len(pictures) < len(given) else tally
        return cls(tally, row_tally, [*names, UNKNOWN], pictures, twins)

    @property
    def confidence(self) -> Tensor:
        """(P,) on the CPU: the label's share of the vote, from 0 to 1. It is 0 for "unknown", and 1 for a given one."""
        return torch.from_numpy(self._tally.shares)

    @cached_property
    def doubt(self) -> Tensor | None:
        """(P,) after a check of labels, from 0 to 1. Above 0.5, another label got more votes than the given one."""
        return None if self._twins is None else torch.from_numpy(self._tally.doubt)

    @property
    def skipped(self) -> dict[str, str]:
        """Key -> why that query cannot be used, and has no result."""
        return self._pictures.skipped

    @property
    def keys(self) -> list[str]:
        """The key of each picture."""
        return self._pictures.keys

    @cached_property
    def labels(self) -> list[Any]:
        """Each picture's label, or "unknown". In a check of labels, it is the one that its neighbours vote for."""
        return [self._names[number] for number in self._tally.winners.tolist()]

    @cached_property
    def given_labels(self) -> list[Any]:
        """The label that each picture came with, or None."""
        return [self._names[number] if number >= 0 else None for number in self._tally.given.tolist()]

    @cached_property
    def row_labels(self) -> list[Any]:
        """The label of each tile. For an index's own pictures, these are in the order of its keys."""
        return [self._names[number] for number in self._row_tally.winners.tolist()]

    @property
    def suspects(self) -> list[str]:
        """After a check of labels, the keys of the pictures whose label is likely wrong, the most doubtful first."""
        return [self.keys[picture] for picture in self._suspects()]

    @property
    def conflicts(self) -> list[list[str]]:
        """After a check of labels, the keys of each set of twins that do not all have one label."""
        return [[self.keys[picture] for picture in twins] for twins in self._conflicts]

    @cached_property
    def _conflicts(self) -> list[list[int]]:
        sets: dict[int, list[int]] = {}
        if self._twins is not None:
            for picture in np.flatnonzero(self._twins.in_conflict).tolist():
                sets.setdefault(self._twins.firsts[picture], []).append(picture)
        return list(sets.values())

    @cached_property
    def _rivals(self) -> dict[int, str]:
        """For each picture in a conflict, the key of a twin, with another label unless only a few tiles differ."""
        rivals: dict[int, int] = {}
        given = self._tally.given
        for first, *others in self._conflicts:
            other = next((one for one in others if given[one] != given[first]), others[0])
            rivals |= {one: first if given[one] != given[first] or one == other else other for one in (first, *others)}
        return {picture: self.keys[rival] for picture, rival in rivals.items()}

    @cached_property
    def _is_suspect(self) -> np.ndarray:
        """(P,). Where a class's pictures seldom get votes for it, a lack of them says nothing about a label."""
        tally = self._tally
        if self._twins is None:
            return np.zeros(len(self._pictures), bool)
        distinct = np.unique(self._twins.firsts)
        usual = np.array(ndimage.median(tally.for_given[distinct], tally.given[distinct], np.arange(len(self._names))))
        is_outvoted = (tally.for_rival > _MAJORITY) & (tally.for_given < _SCANT * usual[tally.given])
        return (is_outvoted | self._twins.in_conflict) & (tally.winners != tally.given)

    def _order(self) -> np.ndarray:
        if self._twins is None:
            return np.arange(len(self._pictures))
        return np.lexsort((-self._tally.doubt, ~self._twins.in_conflict, ~self._is_suspect))

    def _suspects(self) -> list[int]:
        return self._order()[: self._is_suspect.sum()].tolist()

    def _new(self) -> np.ndarray:
        return np.flatnonzero(self._tally.given < 0)

    def _cells(self, tally: _Tally, which: np.ndarray) -> Iterator[tuple[Any, ...]]:
        """The label, confidence, given label and doubt of some pictures or rows."""
        given = (self._names[number] if number >= 0 else None for number in tally.given[which].tolist())
        doubt = repeat(None) if self._twins is None else tally.doubt[which].tolist()
        return zip((self._names[n] for n in tally.winners[which].tolist()), tally.shares[which].tolist(), given, doubt)

    def rows(self) -> Iterator[Sequence[Any]]:
        rows, keys, labels = self._pictures.rows_of(self._order()), self.keys, self.labels
        are_suspect = [None] * len(keys) if self._twins is None else self._is_suspect.tolist()
        parts = key_cells(self._pictures.shown_rows, rows), self._cells(self._row_tally, rows)
        for (key, *where), cells, picture in zip(*parts, self._pictures.of_row[rows].tolist()):
            yield key, *cells, *where, keys[picture], labels[picture], are_suspect[picture], self._rivals.get(picture)

    def records(self) -> Iterator[dict[str, Any]]:
        return map(with_box, super().records())

    def brief(self) -> tuple[Sequence[str], Iterator[Sequence[Any]]]:
        listed = (
            self._new() if self._twins is None else self._order()[: (self._is_suspect | self._twins.in_conflict).sum()]
        )
        rows = zip(listed.tolist(), self._cells(self._tally, listed))
        return (*self.header[:5], "conflict"), ((self.keys[n], *cells, self._rivals.get(n)) for n, cells in rows)

    def summary(self) -> str:
        if self._twins is None:
            new = self._tally.winners[self._new()]
            return f"{counted(len(new), 'picture')} classified, {(new < 0).sum():,} of them as unknown."
        text = f"{counted(len(self._pictures), 'label')} checked, and {self._is_suspect.sum():,} likely wrong."
        if not self._conflicts:
            return text
        return f"{text} {counted(len(self._conflicts), 'conflict')}: the same picture has different labels."

    def report(self) -> Report:
        if self._twins is not None:
            lists = {
                "Conflicts: the same picture with different labels": list(chain.from_iterable(self._conflicts)),
                "Likely wrong, most doubtful first": self._suspects(),
            }
            parts = [Section(t, map(self._card, one[:_SUSPECTS_SHOWN]), len(one)) for t, one in lists.items() if one]
            return Report("Labels", self.summary(), parts)
        new = self._new()
        new = new[np.lexsort((self.confidence.numpy()[new], self._tally.winners[new]))]
        groups = np.split(new, np.flatnonzero(np.diff(self._tally.winners[new])) + 1)
        shown = _SHOWN_TILED if self._pictures.table.tiled else _SHOWN
        if self._pictures.table.tiled and len(new) <= _SHOWN:  # a few class maps are best seen side by side
            return Report("Classes", self.summary(), [Section("", map(self._card, np.sort(new).tolist()), len(new))])
        sections = (
            Section(f"{self.labels[group[0]]} · {len(group):,}", map(self._card, group[:shown].tolist()), len(group))
            for group in groups
        )
        return Report("Classes", f"{self.summary()} The least sure come first.", sections, len(groups), "classes")

    def _card(self, picture: int) -> Card:
        label, given, row = self.labels[picture], self.given_labels[picture], int(self._pictures.starts[picture])
        note = str(label) if self._tally.winners[picture] < 0 else f"{label} · {self.confidence[picture]:.0%}"
        classes = self._row_tally.winners[self._pictures.page_rows(row)]
        numbers, counts = np.unique(classes, return_counts=True)
        commonest = np.argsort(-counts, kind="stable")[:_LEGEND]
        legend = [(int(numbers[i]), f"{self._names[numbers[i]]} {counts[i] / len(classes):.0%}") for i in commonest]
        detail = "" if given is None else f"labelled {given}"
        return self._pictures.card(row, note, detail, Overlay(classes=classes, legend=legend))


def _winners(votes: csr_array) -> tuple[np.ndarray, np.ndarray]:
    """The column and the value of each row's largest entry, each (N,). An empty row gives -1 and 0."""
    entries = votes.tocoo()
    order = np.lexsort((entries.col, -entries.data, entries.row))
    rows, firsts = np.unique(entries.row[order], return_index=True)
    columns, values = np.full(votes.shape[0], -1), np.zeros(votes.shape[0])
    columns[rows], values[rows] = entries.col[order[firsts]], entries.data[order[firsts]]
    return columns, values
