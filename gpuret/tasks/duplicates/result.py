"""What `duplicates` returns."""

import os
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from gpuret.report.outputs import output_file
from gpuret.report.page import Card, Report, Section
from gpuret.report.result import TableResult, counted
from gpuret.runtime.errors import require
from gpuret.runtime.files import PathLike
from gpuret.tasks.duplicates.findings import Findings, Member
from gpuret.tasks.duplicates.pictures import PictureSet

_SHOWN_MEMBERS = 24


class Duplicates(TableResult):
    """Groups of copies, and lists of similar pictures. A picture that is kept may also be in a list."""

    columns: ClassVar[dict[str, type]] = {
        "group": int,
        "action": str,
        "key": str,
        "reason": str,
        "similarity": float,
        "level": str,
        "family": int,
        "path": str,
    }

    def __init__(self, pictures: PictureSet, found: Findings, links: dict[int, int]) -> None:
        keys = pictures.keys
        self._sets = [*found.groups, *found.reviews]
        numbers = sorted({member.number for members in self._sets for member in members})
        self._positions = {number: position for position, number in enumerate(numbers)}
        self._shown, self._sizes = pictures.shown(numbers), pictures.sizes[numbers].tolist()
        self._paths = self._shown.paths_at(np.arange(len(numbers)))
        self._against = sum(pictures.is_against)
        self._images = len(pictures) - self._against
        self.groups: list[list[str]] = [[keys[member.number] for member in group] for group in found.groups]
        """The keys of each group, with the one to keep first. The others are safe to drop."""
        self.reasons: list[str] = [group[0].reason for group in found.groups]
        """For each group, why its first picture is the one to keep."""
        self.similar: list[list[str]] = [[keys[member.number] for member in review] for review in found.reviews]
        """Lists of keys that are alike, and are not to be dropped unseen. Any in `against` come first."""
        self.links: dict[str, str] = {keys[link]: keys[file] for link, file in links.items()}
        """Each further path to a file -> the key that stands for that file. These paths are in no group."""
        self.skipped: dict[str, str] = pictures.skipped
        """Key -> why that picture could not be used."""

    def save_drop_list(self, path: PathLike, overwrite: bool = False) -> None:
        """Write the full path of each copy to drop on a line of its own, or its key if it is not a file.

        Raises StoreError as `save` does, and UsageError if a name holds a line break.
        """
        names = [path or key for _, action, key, *_, path in self.rows() if action == "drop"]
        for name in names:
            require(len(name.splitlines()) == 1, f"{name!r} holds a line break; rename it, or save CSV or JSON")
        with output_file(path, overwrite=overwrite) as file:
            file.writelines(os.fsencode(name) + b"\n" for name in names)

    def _numbered(self) -> Iterator[tuple[int, int, list[Member]]]:
        """Each group and list with its number and its family: that of the list which its first picture is in."""
        first = len(self.groups) + 1
        families = {
            one.number: number for number, members in enumerate(self._sets[first - 1 :], first) for one in members
        }
        for number, members in enumerate(self._sets, 1):
            yield number, families.get(members[0].number, number), members

    def _fields(self, member: Member) -> dict[str, Any]:
        position = self._positions[member.number]
        similarity = round(member.similarity, 3)
        fields = {"key": self._shown.keys[position], "reason": member.reason, "similarity": similarity}
        return fields | {"level": member.level, "path": self._paths[position]}

    def rows(self) -> Iterator[tuple[Any, ...]]:
        for number, family, members in self._numbered():
            for member in members:
                *fields, path = self._fields(member).values()
                yield number, member.action, *fields, family, path

    def brief(self) -> tuple[list[str], Iterator[tuple[Any, ...]]]:
        return list(self.header[:6]), (row[:6] for row in self.rows())

    def records(self) -> Iterator[dict[str, Any]]:
        for number, family, members in self._numbered():
            first = self._fields(members[0])
            dropped, review = (
                [self._fields(one) for one in members if one.action == kind] for kind in ("drop", "review")
            )
            record = {"group": number, "keep": first["key"], "reason": first["reason"], "drop": dropped}
            yield record | {"review": review, "level": first["level"], "family": family, "path": first["path"]}

    def summary(self) -> str:
        text = f"Found {counted(sum(len(group) - 1 for group in self.groups), 'copy', 'copies')} to drop"
        text += f" in {counted(len(self.groups), 'group', 'groups')}," * bool(self.groups)
        if self.similar:
            pictures, lists = sum(map(len, self.similar)), counted(len(self.similar), "list")
            text += f" and {pictures:,} similar pictures to review in {lists},"
        text += f" among {counted(self._images, 'picture', 'pictures')}"
        text += f" checked against {self._against:,}." if self._against else "."
        if self.links:
            text += f" Left out {counted(len(self.links), 'further path', 'further paths')} to the same files."
        if self.skipped:
            text += f" Skipped {counted(len(self.skipped), 'picture', 'pictures')} that could not be used."
        return text

    def report(self) -> Report:
        def card(member: Member) -> Card:
            position = self._positions[member.number]
            height, width = self._sizes[position]
            note = f"drop, {member.level}" if member.action == "drop" else member.action
            return Card(self._shown, position, note, f"{width} x {height}, " * bool(width) + member.reason)

        def section(number: int, members: list[Member]) -> Section:
            if members[0].action == "review":
                title = f"Group {number}: similar, so look before you drop any"
                return Section(title, map(card, members[:_SHOWN_MEMBERS]), len(members))
            copies = map(card, members[1 : 1 + _SHOWN_MEMBERS])
            return Section(f"Group {number}", copies, len(members) - 1, lead=card(members[0]))

        # What needs a person's eye comes first.
        numbered = list(enumerate(self._sets, 1))
        sections = (section(*one) for one in numbered[len(self.groups) :] + numbered[: len(self.groups)])
        return Report("Duplicates", self.summary(), sections, len(numbered), "groups")
