"""The result of `classify`: from the votes of rows to the labels of pictures, and their page."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from gpuret.report.overlays import Overlay
from gpuret.report.page import Card, Report, Section
from gpuret.report.result import TableResult, counted
from gpuret.tasks.pictures import Pictures

UNKNOWN = "unknown"
_SHOWN, _SHOWN_TILED = 24, 6
_SUSPECTS_SHOWN = 200
_LEGEND = 6


@dataclass(eq=False, repr=False)
class Classes(TableResult):
    """A label for each of P pictures. After a check of labels, the table lists the most doubtful first."""

    columns: ClassVar[dict[str, type]] = {
        "key": str,
        "label": str,
        "confidence": float,
        "given_label": str,
        "doubt": float,
    }

    confidence: Tensor
    """(P,) on the CPU: the label's share of the vote, from 0 to 1. It is 0 for "unknown", and 1 for a given label."""
    doubt: Tensor | None
    """(P,) after a check of labels, from 0 to 1. Above 0.5, another label got more of the vote than the given one."""
    _numbers: np.ndarray
    _given_numbers: np.ndarray
    _row_numbers: np.ndarray
    _names: list[Any]
    _pictures: Pictures

    @classmethod
    def from_votes(
        cls, votes: csr_array, given: np.ndarray, names: list[Any], pictures: Pictures, is_check: bool
    ) -> "Classes":
        """From N rows' shares for each class, (N, classes), and given classes, (N,). An unknown row has no shares."""
        rows, sizes = np.arange(len(given)), np.diff(pictures.starts)
        mean = csr_array((1 / sizes[pictures.of_row], (pictures.of_row, rows)))
        row_numbers, _ = _winners(votes)
        numbers, confidence = _winners(mean @ votes)
        is_unknown = mean @ (row_numbers < 0) > 0.5 + 1e-9
        numbers[is_unknown], confidence[is_unknown] = -1, 0
        has_label = given >= 0
        labelled = csr_array((np.ones(has_label.sum()), (rows[has_label], given[has_label])), shape=votes.shape)
        given_numbers, _ = _winners(mean @ labelled)
        given_numbers[mean @ ~has_label > 0] = -1
        doubt = None
        if is_check:
            for_given = votes.multiply(labelled)
            against = _winners(mean @ (votes - for_given))[1] - mean @ for_given.sum(1)
            doubt = torch.from_numpy((1 + against) / 2).float().clamp(0, 1)
        shares = torch.from_numpy(confidence).float().clamp(0, 1)
        return cls(shares, doubt, numbers, given_numbers, row_numbers, [*names, UNKNOWN], pictures)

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
        return [self._names[number] for number in self._numbers.tolist()]

    @cached_property
    def given_labels(self) -> list[Any]:
        """The label that each picture came with, or None."""
        return [self._names[number] if number >= 0 else None for number in self._given_numbers.tolist()]

    @cached_property
    def row_labels(self) -> list[Any]:
        """The label of each tile. For an index's own pictures, these are in the order of its keys."""
        return [self._names[number] for number in self._row_numbers.tolist()]

    @property
    def suspects(self) -> list[str]:
        """After a check of labels, the keys of the pictures whose label is likely wrong, the most doubtful first."""
        return [self.keys[picture] for picture in self._suspects()]

    def _order(self) -> list[int]:
        if self.doubt is None:
            return list(range(len(self._numbers)))
        return np.lexsort((-self.doubt.numpy(), self._numbers == self._given_numbers)).tolist()

    def _suspects(self) -> list[int]:
        return [] if self.doubt is None else self._order()[: (self._numbers != self._given_numbers).sum()]

    def _new(self) -> np.ndarray:
        return np.flatnonzero(self._given_numbers < 0)

    def _rows(self, pictures: list[int]) -> Iterator[Sequence[Any]]:
        doubt = [None] * len(self.keys) if self.doubt is None else self.doubt.tolist()
        columns = self.keys, self.labels, self.confidence.tolist(), self.given_labels, doubt
        return ([column[picture] for column in columns] for picture in pictures)

    def rows(self) -> Iterator[Sequence[Any]]:
        return self._rows(self._order())

    def brief(self) -> tuple[Sequence[str], Iterator[Sequence[Any]]]:
        return self.header, self._rows(self._new().tolist() if self.doubt is None else self._suspects())

    def summary(self) -> str:
        if self.doubt is not None:
            return f"{counted(len(self._numbers), 'label')} checked, and {len(self._suspects()):,} likely wrong."
        new = self._numbers[self._new()]
        return f"{counted(len(new), 'picture')} classified, {(new < 0).sum():,} of them as unknown."

    def report(self) -> Report:
        if self.doubt is not None:
            suspects = self._suspects()
            section = Section(
                "Likely wrong, most doubtful first", map(self._card, suspects[:_SUSPECTS_SHOWN]), len(suspects)
            )
            return Report("Labels", self.summary(), [section] if suspects else [])
        new = self._new()
        new = new[np.lexsort((self.confidence.numpy()[new], self._numbers[new]))]
        groups = np.split(new, np.flatnonzero(np.diff(self._numbers[new])) + 1)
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
        note = str(label) if self._numbers[picture] < 0 else f"{label} · {self.confidence[picture]:.0%}"
        classes = self._row_numbers[self._pictures.page_rows(row)]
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
