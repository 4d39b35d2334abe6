"""What one of two files holds that the other lacks, and which to keep if neither holds more."""

from collections.abc import Iterable
from typing import NamedTuple

from gpuret.pipeline.inventory import Inventory

# The format that an export is less likely to have comes first. Any other counts as lossless, and comes before all.
_LOSSY = ("heic", "jpeg", "avif", "webp", "gif")
_BYTES_APART = 1.03


class Words(NamedTuple):
    """One way in which two copies differ, as it is said of the better one and of the poorer."""

    kept: str
    dropped: str


IN_AGAINST = Words("in against", "copy of a picture in against")
REAL_FILE = Words("not a link", "symbolic link")
METADATA = Words("more metadata", "less metadata")
FRAMES = Words("other frames", "other frames")
TRANSPARENCY = Words("has transparency", "flattened")
DEPTH = Words("deeper", "fewer bits")
COLOUR = Words("in colour", "less colour")
PALETTE = Words("more colours", "reduced to a palette")
AREA = Words("least cropped", "cropped")
PIXELS = Words("largest", "smaller")
NOT_ENLARGED = Words("not enlarged", "enlarged")
TONES = Words("more tones", "fewer tones")
BORDER = Words("least border", "has a border")
SHARPNESS = Words("sharper", "less sharp")
COMPRESSION = Words("least compressed", "more compressed")
NOT_SAVED_AGAIN = Words("not saved again", "saved again")
BYTES = Words("most bytes", "fewer bytes")
FORMAT = Words("original format", "converted")
FIRST = Words("listed first", "equally good")
IDENTICAL = Words("listed first", "identical")
_GRAVEST_FIRST = (
    *(IN_AGAINST, REAL_FILE, METADATA, TRANSPARENCY, DEPTH, COLOUR, PALETTE, AREA, PIXELS, NOT_ENLARGED, TONES),
    *(BORDER, SHARPNESS, COMPRESSION, NOT_SAVED_AGAIN, BYTES, FORMAT),
)


class File(NamedTuple):
    """One of the pictures, with all that is known of it without comparing."""

    number: int
    is_against: bool
    is_link: bool
    holds: Inventory


def why_kept(reasons: Iterable[Words]) -> str:
    """Everything that decided for one copy against the others."""
    decided = set(reasons)
    return ", ".join(words.kept for words in _GRAVEST_FIRST if words in decided) or FIRST.kept


def holds_more(one: File, other: File) -> Words | None:
    """Why `one` must not be dropped for `other`, whatever their pixels show; or None."""
    mine, theirs = one.holds, other.holds
    reasons = (
        (IN_AGAINST, one.is_against),
        (REAL_FILE, other.is_link and not (one.is_link or other.is_against)),
        (FRAMES, mine.frames != theirs.frames),
        (METADATA, not mine.metadata <= theirs.metadata),
        (TRANSPARENCY, mine.has_transparency and not theirs.has_transparency),
        (DEPTH, mine.bits > max(theirs.bits, 8)),
        (PALETTE, theirs.is_banded and mine.colours > 2 * theirs.colours),
    )
    return next((words for words, applies in reasons if applies), None)


def among_identical(file: File) -> tuple[bool, bool, int, int, int, int]:
    """The order in which files with the same pixels are kept. A lossy one is the others' source."""
    format = file.holds.format
    place = _LOSSY.index(format) if format in _LOSSY else len(_LOSSY)
    size = file.holds.size * (format in _LOSSY)  # of a lossless file, it says only how hard the encoder tried
    return not file.is_against, file.is_link, -len(file.holds.metadata), place, -size, file.number


def by_encoding(first: Inventory, second: Inventory) -> list[tuple[Words, int]]:
    """What two copies' formats and bytes say: each reason with 1 for the first, -1 for the second, or 0."""
    if not (is_lossy(first) or is_lossy(second)):  # the bytes of a lossless file say only how hard its encoder tried
        return [(PALETTE, ahead(first.colours, second.colours, 2) * (min(first.colours, second.colours) <= 256))]
    if first.format != second.format:
        places = [_LOSSY.index(one.format) if is_lossy(one) else -1 for one in (first, second)]
        return [(FORMAT, 1 if places[0] < places[1] else -1)]
    is_one_quality = first.step == second.step > 0
    return [] if is_one_quality else [(BYTES, ahead(first.size, second.size, _BYTES_APART))]


def is_lossy(one: Inventory) -> bool:
    """Whether its format usually loses detail."""
    return one.format in _LOSSY


def coarseness(one: Inventory) -> tuple[bool, float]:
    """What orders files from the least compressed to the most, as far as their headers tell."""
    return is_lossy(one), one.step


def ahead(first: float, second: float, factor: float) -> int:
    """1 if the first is over `factor` times the second, -1 for the reverse, and otherwise 0."""
    return int(first > factor * second) - int(second > factor * first)
