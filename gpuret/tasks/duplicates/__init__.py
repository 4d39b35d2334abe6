"""Copies within a collection, or of one collection's pictures in another.

Each file is read once, for digests and a thumbnail (`pictures`). Digests settle the `identical` files. Thumbnails
propose pairs (`matching`), which are read again and compared at their real resolution (`comparison`).
"""

from collections.abc import Sequence
from contextlib import closing
from typing import Literal, get_args

from gpuret.decode.rules import Range, Rules
from gpuret.runtime.device import DeviceLike, Resources, true_float32
from gpuret.runtime.errors import require
from gpuret.runtime.progress import log
from gpuret.sources.objects import Images
from gpuret.sources.patterns import Globs, Patterns
from gpuret.tasks.duplicates.findings import findings
from gpuret.tasks.duplicates.groups import Copies
from gpuret.tasks.duplicates.identical import identical
from gpuret.tasks.duplicates.matching import Matches
from gpuret.tasks.duplicates.pictures import PictureSet
from gpuret.tasks.duplicates.result import Duplicates

__all__ = ["Duplicates", "duplicates"]

Level = Literal["identical", "copy", "similar"]


def duplicates(
    images: Images,
    against: Images | None = None,
    *,
    level: Level = "similar",
    include: Globs = None,
    exclude: Globs = None,
    device: DeviceLike = "auto",
    memory: int | str | None = None,
    workers: int | None = None,
    strict: bool = False,
    value_range: Range | None = None,
    no_data: float | None = None,
    bands: Sequence[int] | None = None,
    max_pixels: int = Rules.max_pixels,
) -> Duplicates:
    """Find the copies that are safe to drop, and the pictures that are only similar. Nothing is deleted.

    `level` is the loosest to look for. `images` and `against` are anything that `Index.build` takes, and the other
    arguments are as there. With `against`, only likenesses between the two are reported, and its pictures are kept.
    Raises GpuretError if there are no pictures, and with `strict` ImageError for one that cannot be used.
    """
    require(level in get_args(Level), f"level={level!r} must be identical, copy or similar")
    rules = Rules(
        value_range=value_range, no_data=no_data, bands=None if bands is None else tuple(bands), max_pixels=max_pixels
    )
    resources = Resources.choose(device, memory)
    with closing(PictureSet(rules, resources, workers, with_thumbnails=level != "identical")) as pictures:
        pictures.read(images, against, Patterns(include, exclude), strict)
        same, matches, copies = identical(pictures), None, None
        if level != "identical":
            distinct = sorted(set(range(len(pictures))).difference(same.links, same.twins))
            with true_float32():
                matches = Matches(pictures, distinct, resources, loose=level == "similar")
                copies = Copies(pictures, matches, resources)
        found = findings(pictures, same, matches, copies)
        is_against = pictures.is_against
        if shared := [link for link, file in same.links.items() if is_against[file] and not is_against[link]]:
            message = "%d of the images, such as %s, are the very files in against, so are not dropped"
            log.warning(message, len(shared), pictures.keys[shared[0]])
        return Duplicates(pictures, found if level == "similar" else found._replace(reviews=[]), same.links)
