"""Small pictures of an index's rows, as the methods see them."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from PIL import Image

from gpuret.ingest.listing import Item, item_at
from gpuret.ingest.pixels import Encoding, Raster, shrink, to_levels
from gpuret.ingest.reading import read
from gpuret.ingest.roots import Roots
from gpuret.ingest.rules import Range, Rules


@dataclass
class Album:
    """Finds the picture behind a key."""

    roots: Roots
    rules: Rules
    ranges: dict[str, Range]
    memory: int
    tiled: bool
    """Whether keys end in #top,left."""
    items: dict[str, Item] = field(default_factory=dict)
    """Pictures known by other means than `roots`."""

    def thumbnails(self, keys: Iterable[str], side: int) -> dict[str, Image.Image]:
        """Each file is decoded once. Keys whose pictures cannot be found are left out."""
        wanted: dict[str, list[str]] = {}
        for key in dict.fromkeys(keys):
            wanted.setdefault(key.rpartition("#")[0] if self.tiled else key, []).append(key)
        located = []
        for name in wanted:
            path = self.roots.locate(name)
            items = [self.items[name]] if name in self.items else item_at(path) if path else []
            located += [(item, name) for item in items]
        located.sort(key=lambda pair: (pair[0].path or "", pair[0].member or (0, 0)))
        out = {}
        loads = read((item for item, _ in located), self.rules, self.ranges, self.memory)
        for loaded, (_, name) in zip(loads, located):
            for key in wanted[name] if loaded.raster else ():
                assert loaded.raster
                if raster := self._region(loaded.raster, key[len(name) + 1 :]):
                    out[key] = thumbnail(raster, loaded.encoding, side)
        return out

    def _region(self, raster: Raster, corner: str) -> Raster | None:
        if not self.tiled:
            return raster
        top, left = map(int, corner.split(","))
        side, (height, width) = self.rules.tile or 0, raster.pixels.shape[:2]
        inside = top + side <= height and left + side <= width  # the file may have changed since
        return Raster(raster.pixels[top : top + side, left : left + side]) if inside else None


def thumbnail(raster: Raster, encoding: Encoding, side: int) -> Image.Image:
    small, encoding = shrink(raster, encoding, side)
    levels = to_levels([small.pixels[:, :]], encoding, torch.device("cpu"))[0]
    pixels = levels.nan_to_num().round().clamp(0, 255).expand(3, -1, -1).permute(1, 2, 0)
    return Image.fromarray(np.ascontiguousarray(pixels.byte().numpy()))
