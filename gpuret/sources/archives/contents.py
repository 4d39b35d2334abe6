"""What an archive holds, and the rules by which all kinds of archive name their members."""

import posixpath
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from gpuret.decode import PICTURE_SUFFIXES, RAW_REFUSAL, RAW_SUFFIXES

JUNK_FOLDERS = frozenset({"__macosx", "@eadir", "#recycle", "@recycle", "$recycle.bin", "#snapshot", ".@__thumb"})
"""In lower case, the folders in which systems keep thumbnails, deleted files and earlier versions."""
MAX_MEMBER_BYTES = 1 << 31
DAMAGED = "the archive is damaged or truncated"
LINK = "a link inside an archive; store the file itself"
TOO_LARGE = "over the limit of 2 GiB for a member of an archive; unpack it"

Locator = tuple[int, int]
"""Where a member lies, in terms that its archive's reader understands."""


@dataclass
class Contents:
    """What an archive holds, in the order in which it is quickest to read."""

    names: list[str] = field(default_factory=list)
    """Of the pictures, all different. A picture's key is the archive's key, a slash, and this."""
    locators: list[Locator] = field(default_factory=list)
    errors: list[str | None] = field(default_factory=list)
    """For each name, where the picture lies, and why it cannot be read."""
    stamp: int = 0
    is_remote: bool = False
    problem: str | None = None
    """Why the list may be incomplete."""
    passed_over: Counter[str] = field(default_factory=Counter)
    """The other members, counted by their suffix in lower case, which may be empty."""
    runs: list[int] = field(default_factory=list)
    """Where each run of members starts that one worker should read in order. Empty if any can be read alone."""

    def add_file(self, path: str, size: int, locator: Locator, refusal: str | None = None) -> bool:
        """List a member that has a picture's suffix, and return True; count any other unless it is junk."""
        name = plain_name(path)
        *folders, base = name.lower().split("/")
        if base.startswith("._") or not JUNK_FOLDERS.isdisjoint(folders):
            return False
        if not base.endswith(PICTURE_SUFFIXES):
            self.passed_over[posixpath.splitext(base)[1]] += 1
            return False
        if not refusal:
            refusal = RAW_REFUSAL if base.endswith(RAW_SUFFIXES) else TOO_LARGE if size > MAX_MEMBER_BYTES else None
        self.names.append(name)
        self.locators.append(locator)
        self.errors.append(refusal)
        return True

    def runs_of(self, most_bytes: int) -> list[int]:
        """Where runs start that have about so many bytes each, if a locator ends in a member's size."""
        totals = np.cumsum([size for _, size in self.locators]) // most_bytes
        return np.flatnonzero(np.diff(totals, prepend=-1)).tolist()

    def number_repeats(self) -> None:
        """Add ~1, ~2 and so on to names that come again. The last, which unpacking would keep, stays as it is."""
        taken = set(self.names)
        if len(taken) == len(self.names):
            return
        left, numbers = Counter(self.names), Counter[str]()
        for position, name in enumerate(self.names):
            left[name] -= 1
            if left[name]:
                while self.names[position] in taken:
                    numbers[name] += 1
                    self.names[position] = f"{name}~{numbers[name]}"
                taken.add(self.names[position])


def plain_name(path: str) -> str:
    """A member's path without a leading slash or needless dots."""
    return posixpath.normpath(path).lstrip("/")


def numbered(count: int) -> list[str]:
    """Names for members that have none, which sort in their order. They stay the same if an archive grows a little."""
    digits = max(6, len(str(count - 1)))
    return [str(number).zfill(digits) for number in range(count)]
