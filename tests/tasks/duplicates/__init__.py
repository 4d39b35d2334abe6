"""Pictures and shorthands for the tests of `duplicates`."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage


def scene(seed, height=120, width=160):
    """A picture with detail at several scales and patches of colour, as a photo has."""
    random = np.random.default_rng(seed)
    layers = sum(s * ndimage.gaussian_filter(random.standard_normal((height, width)), s) for s in (0.5, 1, 2, 4, 8))
    tints = ndimage.gaussian_filter(random.standard_normal((height, width, 3)), (8, 8, 0))
    pixels = 120 + layers[..., None] / layers.std() * [40, 35, 30] + 10 * tints / tints.std()
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def text(picture, place, words, size=14, colour="black"):
    """A copy of a picture with words on it."""
    picture = picture.copy()
    ImageDraw.Draw(picture).text(place, words, colour, ImageFont.load_default(size))
    return picture


def form(amount, size=(640, 400), font_size=14):
    """A page of numbers, of which only the last depends on the argument."""
    random, page = np.random.default_rng(0), Image.new("RGB", size, "white")
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(font_size)
    draw.rectangle((20, 10, size[0] // 3, 40), (20, 90, 60))
    for top in range(60, size[1] - 60, 2 * font_size):
        draw.text(
            (30, top), " ".join(map(str, random.integers(10**7, size=random.integers(1, size[0] // 90)))), 0, font
        )
    return text(page, (size[0] - 120, size[1] - 50), amount, font_size)


def encoded(picture, format="JPEG", **options):
    picture.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def write(folder, **images):
    """Each image, or bytes, under its name, with a dot for the last underscore."""
    folder.mkdir(exist_ok=True)
    for name, image in images.items():
        path = folder / ".".join(name.rsplit("_", 1))
        path.write_bytes(image) if isinstance(image, bytes) else image.save(path)
    return folder


def names(lists):
    return [[Path(key).name for key in keys] for keys in lists]


def reasons(result):
    """The reason of each picture that is not kept, by its name."""
    return {Path(key).name: reason for _, action, key, reason, *_ in result.rows() if action != "keep"}
