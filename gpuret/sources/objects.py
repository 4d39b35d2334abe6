"""What a Python caller passes as images -> paths, single pictures and batches, one after another."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from gpuret.decode import HEAD_BYTES, PICTURE_SUFFIXES, sniff
from gpuret.decode.raster import Array, Raster, array_module, array_raster, to_numpy
from gpuret.runtime.errors import UsageError
from gpuret.sources.listing import Listing
from gpuret.sources.source import ArraySources, InMemory, Source
from gpuret.sources.storage import file_at
from gpuret.sources.urls import is_url

Images = Any
"""Paths, folders, PIL images, encoded bytes, arrays, tensors, batches of either, or any iterable of these.
A Dataset or DataLoader may give samples such as (image, label) or {"image": ...}."""

_BYTES = bytes | bytearray | memoryview
_PICTURE_FIELDS = ("image", "images", "img", "pixel_values", "picture", "bytes", "jpg", "jpeg", "png", "x", "input")
_OTHER_FIELDS = ("mask", "label", "target", "annotation", "segment", "depth")
_MOST_LENT_PIXELS = 1 << 20
_MOST_OBJECTS = 1024
_MOST_FIELDS = 8
_MOST_BANDS = 15  # an axis longer than this is a height or a width


class Single(NamedTuple):
    """One picture, or why there is none."""

    source: Source | None
    pixel_count: int = 0
    lent: bool = False
    error: str | None = None


def unpack(images: Images, banded: bool, lent: bool = False) -> Iterator[str | Single | Listing]:
    """Paths as strings, pictures in memory, and a nameless listing for each batch.

    What an iterator lends is copied, since it may reuse its buffer.
    `banded` says that bands will be picked, so that a picture may have any number of them.
    """
    if isinstance(images, str | os.PathLike):
        yield os.fsdecode(images)
    elif isinstance(images, np.ndarray) and images.ndim == 1 and images.dtype.kind in "OU":
        yield from unpack(images.tolist(), banded, lent)
    elif isinstance(images, np.ndarray | Tensor):
        yield _from_array(images, banded, lent, leading_axis=None)
    elif isinstance(images, io.BufferedIOBase):
        yield _sample(images.read(), banded, lent)
    elif isinstance(images, Image.Image | _BYTES):
        yield _sample(images, banded, lent)
    elif isinstance(images, DataLoader):
        for element in images:
            yield from _loaded(element, images, banded)
    elif isinstance(images, Dataset) or (_is_indexable(images) and not isinstance(images, Iterable)):
        by_position = isinstance(images, Sized) and not isinstance(images, IterableDataset)
        for sample in map(images.__getitem__, range(len(images))) if by_position else images:  # type: ignore
            yield _sample_or_batch(sample, banded)
    elif isinstance(images, Iterable) and not isinstance(images, Mapping):
        yield from _elements(images, banded, lent or not isinstance(images, list | tuple))
    else:
        raise UsageError(f"a {type(images).__name__} is not an image; give paths, arrays, tensors or PIL images")


def object_listings(objects: Iterable[Single | Listing]) -> Iterator[Listing]:
    """Listings, whose names are still empty, of what `unpack` gives besides paths."""
    singles, lent_pixels = list[Single](), 0
    for one in chain(objects, [Listing.of([], [])]):
        if isinstance(one, Single):
            singles.append(one)
            lent_pixels += one.lent * one.pixel_count
        if singles and (isinstance(one, Listing) or lent_pixels >= _MOST_LENT_PIXELS or len(singles) == _MOST_OBJECTS):
            sources, _, lent, errors = map(list, zip(*singles))
            yield Listing.of([""] * len(singles), sources, errors=errors, in_memory=True, lent=any(lent))
            singles, lent_pixels = [], 0
        if isinstance(one, Listing) and len(one):
            yield one


def _elements(images: Iterable[Any], banded: bool, lent: bool) -> Iterator[str | Single | Listing]:
    """The first list or tuple in an iterable decides whether all of them are records, and whether of batches."""
    are_records = are_batches = None
    for part in images:
        if are_records is None and isinstance(part, list | tuple) and len(part) > 1:
            are_records = _is_record(part)
            are_batches = are_records and _is_collated(part)
        if not (isinstance(part, Mapping) or (are_records and isinstance(part, list | tuple))):
            yield from unpack(part, banded, lent)
        elif getattr(picture := _picture_in(part), "ndim", 0) == 4 or are_batches:
            yield _from_array(picture, banded, lent, leading_axis=True)
        else:
            yield _sample(picture, banded, lent)


def _is_indexable(value: Any) -> bool:
    return hasattr(value, "__getitem__") and isinstance(value, Sized)


def _is_picture(value: Any) -> bool:
    if isinstance(value, np.ndarray | Tensor):
        return value.ndim >= 2 and sorted(value.shape)[-2] >= 8
    if isinstance(value, str | os.PathLike):
        return (path := os.fsdecode(value)).lower().endswith(PICTURE_SUFFIXES) or is_url(path) or os.path.isfile(path)
    if isinstance(value, _BYTES):
        return sniff(bytes(value[:HEAD_BYTES])) is not None
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_picture, value))
    return isinstance(value, Image.Image) or (isinstance(value, Mapping) and _is_picture(value.get("bytes")))


def _layout(picture: Any) -> tuple[set[int], object]:
    """A picture's height and width, and what else it has in common with others of its collection."""
    if isinstance(picture, Image.Image):
        return set(picture.size), picture.mode
    return set(sorted(picture.shape)[-2:]), (tuple(picture.shape), picture.dtype)


def _is_record(value: list[Any] | tuple[Any, ...]) -> bool:
    """Whether an element of an iterable is one sample with several fields, rather than several pictures."""
    if len(value) > _MOST_FIELDS or not any(map(_is_picture, value)) or all(map(_is_path, value)):
        return False
    in_memory = [field for field in value if isinstance(field, Image.Image) or getattr(field, "ndim", 0) >= 2]
    is_batched = any(getattr(field, "ndim", 0) == 4 for field in in_memory)
    if len(in_memory) < len(value):
        return not all(_is_picture(field) or _is_path(field) for field in value) or bool(
            in_memory and (is_batched or isinstance(value, tuple))
        )
    (size, form), *others = map(_layout, value)
    if is_batched:
        return any(other_form != form for _, other_form in others) and len({len(field) for field in value}) == 1
    if isinstance(value, tuple) and others == [(size, form)]:
        raise UsageError("a pair of like pictures may be an image and its mask, or two images; pass the images alone")
    return others[0][1] != form and all(other_size == size for other_size, _ in others)


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and (_is_picture(value) or os.path.exists(value))


def _is_collated(record: list[Any] | tuple[Any, ...]) -> bool:
    """Whether a record's array of three axes is a batch of gray pictures: another field has an entry for each."""
    picture = _picture_in(record)
    if getattr(picture, "ndim", 0) != 3 or min(picture.shape[1:]) <= _MOST_BANDS:
        return False
    labels = [one for one in record if isinstance(one, list | tuple) or getattr(one, "ndim", 0) == 1]
    return any(len(one) == len(picture) for one in labels) and (isinstance(record, list) or len(picture) not in (1, 3))


def _picture_in(sample: Any) -> Any:
    """The image among a sample's fields: the first that is one, or in a mapping the one so named."""
    if isinstance(sample, list | tuple) and sample:
        return next(filter(_is_picture, sample), sample[0])
    if not isinstance(sample, Mapping):
        return sample
    names = {str(name).lower().lstrip("."): name for name in sample}
    chosen = [names[name] for name in _PICTURE_FIELDS if name in names and sample[names[name]] is not None][:1]
    chosen = chosen or [
        name
        for plain, name in names.items()
        if _is_picture(sample[name]) and not any(x in plain for x in _OTHER_FIELDS)
    ]
    if len(chosen) != 1:
        raise UsageError(f"cannot tell which of the fields {', '.join(names)} is the image; name it 'image'")
    return _picture_in(sample[chosen[0]]) if isinstance(sample[chosen[0]], Mapping) else sample[chosen[0]]


def _loaded(element: Any, loader: DataLoader[Any], banded: bool) -> Iterator[Single | Listing]:
    """The pictures in one element of a DataLoader."""
    if loader.batch_sampler is None:
        yield _sample_or_batch(element, banded)
        return
    # The default collate function gives a list of fields; another may give a list of samples.
    is_samples = isinstance(element, list) and loader.collate_fn is not default_collate
    if is_samples and len(element) > 1 and isinstance(element[0], np.ndarray | Tensor):
        is_samples = element[0].ndim < 4 and all(map(_is_picture, element))
    is_samples = is_samples or (isinstance(element, list) and all(isinstance(one, str | bytes) for one in element))
    pictures = element if is_samples else _picture_in(element)
    if isinstance(pictures, np.ndarray | Tensor):
        yield _from_array(pictures, banded, True, leading_axis=True)
    else:
        yield from (_sample(sample, banded, True) for sample in pictures)


def _sample_or_batch(sample: Any, banded: bool) -> Single | Listing:
    picture = _picture_in(sample)
    return (
        _from_array(picture, banded, True, True) if getattr(picture, "ndim", 0) == 4 else _sample(picture, banded, True)
    )


def _sample(sample: Any, banded: bool, lent: bool) -> Single:
    """Exactly one picture, so that keys follow positions even where a sample cannot be used."""
    picture = _picture_in(sample)
    if isinstance(picture, np.ndarray | Tensor):
        return _from_array(picture, banded, lent, leading_axis=False)  # type: ignore[return-value]
    if isinstance(picture, Image.Image):
        try:
            return Single(InMemory(_copy_of(picture) if lent else picture), picture.height * picture.width, lent)
        except (OSError, ValueError) as error:
            return Single(None, error=f"cannot be decoded: {error}")
    if isinstance(picture, _BYTES):
        return Single(InMemory(bytes(picture)), len(picture), lent)
    if isinstance(picture, str | os.PathLike):
        return Single(file_at(os.fsdecode(picture)), 0, lent)
    return Single(None, error=f"is a {type(picture).__name__}, which is not an image")


def _copy_of(image: Image.Image) -> Raster:
    from gpuret.decode.pillow import from_pillow

    return from_pillow(image if image.height * image.width < 1 << 20 else image.copy())


def _from_array(value: Array, banded: bool, lent: bool, leading_axis: bool | None) -> Single | Listing:
    """`leading_axis` says whether the first axis counts pictures, if that is known."""
    is_tensor, shape = isinstance(value, Tensor), tuple(value.shape)
    if value.is_complex() if is_tensor else value.dtype.kind not in "biuf":
        return Single(None, error=f"has type {value.dtype}, and pixels are real numbers")
    if isinstance(value, np.ma.MaskedArray):
        value = np.where(value.mask, np.float32("nan"), value.data) if value.mask.any() else value.data
    if leading_axis is None:
        leading_axis = value.ndim == 4 or (not is_tensor and not banded and _is_gray_batch(value))
    each = shape[leading_axis:]
    if len(each) not in (2, 3) or 0 in each:
        expected = "(C, H, W)" if is_tensor else "(H, W) or (H, W, C)"
        return Single(None, error=f"has shape {shape}, and a picture is {expected}")
    if is_tensor:
        value = to_numpy(value) if value.is_cpu else value.detach()
    if lent:
        value = value.copy(order="K") if isinstance(value, np.ndarray) else value.clone()
    if len(each) == 2:
        value = value[..., None]
    elif each[0] <= _MOST_BANDS < each[2] or (is_tensor and not each[2] <= _MOST_BANDS < each[0]):
        value = array_module(value).moveaxis(value, -3, -1)
    if leading_axis:
        return Listing.of([""] * len(value), ArraySources(value), in_memory=True, lent=lent)
    return Single(InMemory(array_raster(value)), value.shape[0] * value.shape[1], lent)


def _is_gray_batch(x: np.ndarray) -> bool:
    """Whether a NumPy array is (N, H, W). Raises UsageError if it may as well be one picture, (C, H, W)."""
    if x.ndim != 3 or x.shape[2] <= _MOST_BANDS:
        return False
    if len(x) == 3 or (len(x) in (2, 4) and _show_one_scene(x[0], x[1])):
        raise UsageError(
            f"an array of shape {x.shape} may be one picture with its channels first, or {len(x)} gray pictures; "
            "pass np.moveaxis(array, 0, -1) for the one, or list(array) for the others"
        )
    return True


def _show_one_scene(first: np.ndarray, second: np.ndarray) -> bool:
    a, b = (np.diff(np.nan_to_num(plane[:256, :256].astype(np.float64))).ravel() for plane in (first, second))
    return bool(abs(a @ b) > 0.3 * np.sqrt((a @ a) * (b @ b))) and not np.array_equal(first, second)
