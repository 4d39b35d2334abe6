"""Copies within a collection, or of one collection's pictures in another."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from gpuret.ingest.objects import Images
from gpuret.ingest.rules import Range, Rules
from gpuret.report.outputs import output_file
from gpuret.report.page import Card, Report, Section
from gpuret.report.result import TableResult, counted
from gpuret.runtime.device import DeviceLike, Resources, true_float32
from gpuret.runtime.errors import require
from gpuret.runtime.files import PathLike
from gpuret.runtime.progress import log
from gpuret.tasks.duplicates.groups import Copy, Grouping
from gpuret.tasks.duplicates.pictures import ThumbnailSet, read_pictures

_LONGEST_SIDE = 2048  # so that no picture exceeds `Rules.max_area`, and is seen through windows
_SHOWN_COPIES = 24


class Duplicates(TableResult):
    """Groups of copies. Each picture is in one group at most, and is a copy of the first in it."""

    columns: ClassVar[dict[str, type]] = {"group": int, "action": str, "key": str, "reason": str, "similarity": float}

    def __init__(self, pictures: ThumbnailSet, groups: list[list[Copy]], links: dict[int, int]) -> None:
        keys = pictures.shown.keys
        self._groups, self._shown, self._sizes = groups, pictures.shown, pictures.table.rows["size"]
        self._against = int(pictures.is_against.sum())
        self._paths = [pictures.path(copy.number) or keys[copy.number] for group in groups for copy in group[1:]]
        self.groups: list[list[str]] = [[keys[copy.number] for copy in group] for group in groups]
        """The keys of each group, with the one to keep first."""
        self.reasons: list[str] = [group[0].reason for group in groups]
        """For each group, why its first picture is the one to keep."""
        self.links: dict[str, str] = {keys[link]: keys[file] for link, file in links.items()}
        """Each further path to a file -> the key that stands for that file. These paths are in no group."""
        self.skipped: dict[str, str] = pictures.skipped
        """Key -> why that picture could not be used."""

    def save_drop_list(self, path: PathLike, overwrite: bool = False) -> None:
        """Write the full path of each copy to drop on a line of its own, or its key if it is not a file.

        Raises StoreError as `save` does, and UsageError if a name holds a line break.
        """
        for name in self._paths:
            require(len(name.splitlines()) == 1, f"{name!r} holds a line break; rename it, or save CSV or JSON")
        with output_file(path, overwrite=overwrite) as file:
            file.writelines(os.fsencode(name) + b"\n" for name in self._paths)

    def rows(self) -> Iterator[tuple[int, str, str, str, float]]:
        for number, (group, keys) in enumerate(zip(self._groups, self.groups), 1):
            for position, (copy, key) in enumerate(zip(group, keys)):
                yield number, "drop" if position else "keep", key, copy.reason, round(copy.similarity, 3)

    def records(self) -> Iterator[dict[str, Any]]:
        for number, (group, keys) in enumerate(zip(self._groups, self.groups), 1):
            dropped = [
                {"key": key, "reason": copy.reason, "similarity": round(copy.similarity, 3)}
                for copy, key in zip(group[1:], keys[1:])
            ]
            yield {"group": number, "keep": keys[0], "reason": group[0].reason, "drop": dropped}

    def summary(self) -> str:
        text = f"Found {counted(len(self._paths), 'copy', 'copies')} to drop"
        text += f" in {counted(len(self.groups), 'group', 'groups')}," * bool(self.groups)
        text += f" among {counted(len(self._shown) - self._against, 'picture', 'pictures')}"
        text += f" checked against {self._against:,}." if self._against else "."
        if self.links:
            text += f" Left out {counted(len(self.links), 'further path', 'further paths')} to the same files."
        if self.skipped:
            text += f" Skipped {counted(len(self.skipped), 'picture', 'pictures')} that could not be used."
        return text

    def report(self) -> Report:
        def card(copy: Copy, note: str) -> Card:
            height, width = self._sizes[copy.number].tolist()
            return Card(self._shown, copy.number, note, f"{width} x {height}, {copy.reason}")

        def section(number: int, group: list[Copy]) -> Section:
            copies = (card(copy, f"drop, {copy.similarity:.2f}") for copy in group[1 : 1 + _SHOWN_COPIES])
            return Section(f"Group {number}", copies, len(group) - 1, lead=card(group[0], "keep"))

        sections = (section(number, group) for number, group in enumerate(self._groups, 1))
        return Report("Duplicates", self.summary(), sections, len(self._groups), "groups")


def duplicates(
    images: Images,
    against: Images | None = None,
    *,
    device: DeviceLike = "auto",
    memory: int | str | None = None,
    workers: int | None = None,
    strict: bool = False,
    value_range: Range | None = None,
    bands: Sequence[int] | None = None,
    max_pixels: int = Rules.max_pixels,
) -> Duplicates:
    """Find the pictures that are copies of each other, though re-encoded, resized, cropped, turned or brightened.

    `images` and `against` are anything that `Index.build` takes, and the other arguments are as there. With
    `against`, each group is one of its pictures followed by that picture's copies among the `images`. Nothing is
    deleted. Raises GpuretError if there are no pictures, and with `strict` ImageError for one that cannot be used.
    """
    chosen = None if bands is None else tuple(bands)
    rules = Rules(max_side=_LONGEST_SIDE, value_range=value_range, bands=chosen, max_pixels=max_pixels)
    resources = Resources.choose(device, memory)
    pictures = read_pictures(images, against, rules, resources, workers, strict)
    with true_float32():
        grouping = Grouping(pictures, resources)
        groups = grouping.groups()
    is_against = pictures.is_against
    if shared := [link for link, file in grouping.links.items() if is_against[file] and not is_against[link]]:
        example = pictures.shown.keys[shared[0]]
        log.warning(
            "%d of the images, such as %s, are the very files in against, so are not dropped", len(shared), example
        )
    return Duplicates(pictures, groups, grouping.links)
