"""Whatever a caller passes as images -> a stream of named items."""

import os
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import count, groupby
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from gpuret.ingest.decoders.pillow import from_pillow
from gpuret.ingest.listing import Item, list_groups
from gpuret.ingest.raster import Raster
from gpuret.ingest.roots import Roots
from gpuret.runtime.errors import ImageError, UsageError, require

Images = Any
"""Paths, folders, PIL images, arrays, tensors, batches of either, or any iterable of these."""


def _is_batch(value: np.ndarray | Tensor, banded: bool) -> bool:
    """A NumPy array of three axes is a batch of gray pictures if its last axis is too long for bands."""
    gray_batch = isinstance(value, np.ndarray) and value.ndim == 3 and value.shape[2] >= 16 and not banded
    return value.ndim == 4 or gray_batch or (value.ndim == 1 and str(value.dtype)[:2] in ("ob", "<U"))


def _flatten(images: Images, banded: bool, borrowed: bool = False) -> Iterator[Any]:
    """Single pictures and paths. What an iterator lends is copied, since it may reuse its buffer."""
    if isinstance(images, str | os.PathLike):
        yield os.fsdecode(images)
    elif isinstance(images, Image.Image):
        yield _snapshot(images) if borrowed else images
    elif isinstance(images, np.ndarray | Tensor):
        if borrowed:
            images = images.clone() if isinstance(images, Tensor) else images.copy()
        if _is_batch(images, banded):
            for part in images:
                yield from (part,) if images.ndim == 4 else _flatten(part, banded)
        else:
            yield images
    elif isinstance(images, Iterable | torch.utils.data.Dataset) and not isinstance(images, bytes | dict):
        for part in images:  # type: ignore[union-attr]
            yield from _flatten(part, banded, borrowed or not isinstance(images, list | tuple))
    else:
        raise UsageError(f"a {type(images).__name__} is not an image; give paths, arrays, tensors or PIL images")


def _snapshot(image: Image.Image) -> Any:
    try:
        return from_pillow(image if image.height * image.width < 1 << 20 else image.copy())
    except (OSError, ValueError) as error:
        return ImageError(f"cannot be decoded: {error}")


def as_raster(value: Any, banded: bool) -> Raster:
    if isinstance(value, ImageError):
        raise value
    if isinstance(value, Raster):
        return value
    if isinstance(value, Image.Image):
        return from_pillow(value)
    tensor = isinstance(value, Tensor)
    if value.ndim not in (2, 3) or 0 in value.shape:
        expected = "(C, H, W)" if tensor else "(H, W) or (H, W, C)"
        raise ImageError(f"has shape {tuple(value.shape)}, and a picture is {expected}")
    if value.is_complex() if tensor else value.dtype.kind not in "biuf":
        raise ImageError(f"has type {value.dtype}, and pixels are real numbers")
    if tensor:
        value = value.detach()
    pixels = value[..., None] if value.ndim == 2 else value.permute(1, 2, 0) if tensor else value
    alpha = pixels.shape[2] in (2, 4) and not banded
    return Raster(pixels, alpha, 1.0 if str(pixels.dtype).endswith("bool") else None)


def items_of(
    images: Images,
    roots: Roots,
    *,
    banded: bool,
    keys: Sequence[str] | None = None,
    taken: Container[str] = (),
    first_number: int = 0,
    in_order: bool = False,
    reattach: Callable[[str], None] | None = None,
) -> Iterator[Item]:
    """Name each picture. Objects are numbered; paths given together are sorted, unless `in_order`."""
    numbers = (name for name in map(str, count(first_number)) if name not in taken)
    places = count()

    def unnamed() -> Iterator[Item]:
        for is_path, run in groupby(_flatten(images, banded), lambda value: isinstance(value, str)):
            if not is_path:
                yield from (Item(next(numbers), place=next(places), value=value) for value in run)
                continue
            groups = list_groups(list(run), roots if keys is None else Roots(), reattach)
            for group in groups if in_order or keys is not None else [(i for items in groups for i in items)]:
                place = next(places)
                found = {item.name: item for item in group}.values()
                # Archives are read front to back; the order of rows does not depend on that of reading.
                for item in sorted(found, key=lambda item: (item.path or "", item.member or (0, 0))):
                    item.place = place
                    yield item

    if keys is None:
        return unnamed()
    return _renamed(unnamed(), _checked(keys, taken))


def _checked(keys: Sequence[str], taken: Container[str]) -> list[str]:
    require(not isinstance(keys, str), "keys must be a list of strings, one for each image")
    seen: dict[str, None] = {}
    for key in keys:
        require(isinstance(key, str), f"key {key!r} is not a string")
        require(key not in seen, f"key {key!r} is given twice; keys must differ")
        require(key not in taken, f"key {key!r} is already in the index; remove it first")
        seen[str(key)] = None
    return list(seen)


def _renamed(items: Iterator[Item], keys: list[str]) -> Iterator[Item]:
    done = 0
    for done, item in enumerate(items, 1):
        require(done <= len(keys), f"there are more images than the {len(keys)} keys")
        item.name, item.place, item.stamp = keys[done - 1], done, 0
        yield item
    require(done == len(keys), f"there are {len(keys)} keys for {done} images")
