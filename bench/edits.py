"""Copies of pictures, made by seeded random chains of edits."""

import io
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

Random = np.random.Generator
_FILTERS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS)


def crop(image: Image.Image, random: Random) -> Image.Image:
    """Each side to 75-100%, anywhere. A quarter of the crops are to 75% of both."""
    shares = np.full(2, 0.75) if random.random() < 0.25 else random.uniform(0.75, 1, 2)
    size = np.ceil(shares * image.size).astype(int)
    corner = random.integers(np.subtract(image.size, size) + 1)
    return image.crop((*corner.tolist(), *(corner + size).tolist()))


def rotate(image: Image.Image, random: Random) -> Image.Image:
    """By up to 5 degrees, with black corners, on the same canvas or a larger one."""
    return image.rotate(random.uniform(-5, 5), Image.Resampling.BICUBIC, expand=random.random() < 0.3)


def turn(image: Image.Image, random: Random) -> Image.Image:
    """Any flip or quarter turn."""
    return image.transpose(Image.Transpose(int(random.integers(7))))


def brighten(image: Image.Image, random: Random) -> Image.Image:
    """Brightness or contrast times 0.7 to 1.3, or a gamma in that range."""
    factor, kind = random.uniform(0.7, 1.3), random.integers(3)
    if kind == 2:
        return image.point(lambda level: round(255 * (level / 255) ** factor))
    return (ImageEnhance.Brightness, ImageEnhance.Contrast)[kind](image).enhance(factor)


def border(image: Image.Image, random: Random) -> Image.Image:
    """Black, white or coloured bars of 3-20% of a side, on two sides or all four."""
    across, down = (random.uniform(0.03, 0.2) * np.array(image.size) * random.choice([(1, 0), (0, 1), (1, 1)])).tolist()
    colour = [(0, 0, 0), (255, 255, 255), tuple(random.integers(256, size=3).tolist())][random.integers(3)]
    return ImageOps.expand(image, (round(across), round(down)), colour)


def resize(image: Image.Image, random: Random) -> Image.Image:
    """To 50-150%. A fifth of the copies become square."""
    size = np.array(image.size) if random.random() < 0.8 else np.full(2, min(image.size))
    return image.resize((size * random.uniform(0.5, 1.5)).round().astype(int).tolist(), _FILTERS[random.integers(3)])


def encode(image: Image.Image, random: Random) -> Image.Image:
    """As JPEG or WebP of quality 30-95."""
    format = "JPEG" if random.random() < 0.75 else "WEBP"
    file = saved(image, int(random.integers(30, 96)), format)
    decoded = Image.open(io.BytesIO(file)).convert("RGB")
    decoded.info["encoded"] = file
    return decoded


EDITS = (crop, rotate, turn, brighten, border, resize, encode)


def edited(picture: np.ndarray, random: Random) -> tuple[Image.Image, list[str]]:
    """An RGB picture (H, W, 3) after one to four different edits in any order, and their names."""
    image = Image.fromarray(picture)
    chain = [EDITS[number] for number in random.permutation(len(EDITS))[: random.integers(1, 5)]]
    for edit in chain:
        image.info.clear()
        image = edit(image, random)
    return image, [edit.__name__ for edit in chain]


def saved(image: Image.Image, quality: int | None = None, format: str = "") -> bytes:
    """A file in a format: by default a JPEG of that quality, or without one a PNG."""
    options = {"quality": quality} if quality else {"compress_level": 1}
    image.save(buffer := io.BytesIO(), format or ("JPEG" if quality else "PNG"), **options)
    return buffer.getvalue()


def as_file(image: Image.Image) -> bytes:
    """The JPEG or WebP file if the last edit made one, and otherwise a PNG file."""
    return image.info.get("encoded") or saved(image)


DERIVATIVES: dict[str, Callable[[Image.Image], bytes]] = {
    "gray PNG": lambda image: saved(image.convert("L")),
    "GIF of 256 colours": lambda image: saved(image.quantize(256), format="GIF"),
    "PNG darkened to 40%": lambda image: saved(image.point(lambda level: 0.4 * level)),
    "PNG darkened to 85%": lambda image: saved(image.point(lambda level: 0.85 * level)),
    "JPEG brightened by a fifth": lambda image: saved(image.point(lambda level: 1.2 * level), 70),
    "PNG of the same pixels": saved,
    "blurred PNG": lambda image: saved(image.filter(ImageFilter.GaussianBlur(0.7))),
    "PNG enlarged to twice the size": lambda image: saved(image.resize((2 * image.width, 2 * image.height))),
    "JPEG of quality 60": lambda image: saved(image, 60),
    "JPEG of quality 98": lambda image: saved(image, 98),
    "WebP of quality 90": lambda image: saved(image, 90, "WEBP"),
}
"""Files made from a JPEG, of which many take more bytes than it."""
