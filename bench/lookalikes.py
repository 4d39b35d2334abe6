"""Pairs of pictures that are alike but are not copies: each differs from its partner in one small place."""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from bench.edits import Random

Pair = tuple[Image.Image, Image.Image]
_PAPERS_AND_INKS = (("white", "black"), ("#f6f3eb", "#32323c"), ("#1e2024", "#d2d2d2"))
_ALIKE_DIGITS = ("38", "56", "68", "89", "08", "17", "35", "06", "27", "49")


def _page(random: Random, size: tuple[int, int], font_size: int, changed: tuple[str, str]) -> Pair:
    """Two pages of numbers, in which one character is the first or the second of `changed`."""
    font, spacing = ImageFont.load_default(font_size), round(font_size * random.uniform(1.5, 3))
    paper, ink = _PAPERS_AND_INKS[random.integers(len(_PAPERS_AND_INKS))]
    page = Image.new("RGB", size, paper)
    draw, logo = ImageDraw.Draw(page), (size[0] // 12, 12, size[0] // int(random.integers(2, 6)), 12 + size[1] // 20)
    draw.rectangle(logo, tuple(random.integers(200, size=3).tolist()))
    tops = range(size[1] // 10, size[1] - 2 * spacing, spacing)
    for top in tops:
        words = random.integers(1, size[0] * 7 // (50 * font_size))
        text = " ".join(str(random.integers(10 ** random.integers(3, 9))) for _ in range(words))
        draw.text((size[0] // 12, top), text, ink, font)
    amount, place = str(random.integers(100, 1000)), (size[0] * 0.8, tops[random.integers(len(tops))])
    pages = page.copy(), page
    for one, character in zip(pages, changed):
        for column, letter in enumerate([*amount[:2], character, amount[2]]):
            ImageDraw.Draw(one).text((place[0] + column * round(0.6 * font_size), place[1]), letter, ink, font)
    return pages


def digit_on_a_page(photo: Image.Image, random: Random) -> Pair:
    """A4 at 150 or 300 dots an inch, in print of 7 to 11 points."""
    scale, digits = int(random.choice([1, 1, 1, 2])), _ALIKE_DIGITS[random.integers(len(_ALIKE_DIGITS))]
    return _page(random, (1240 * scale, 1754 * scale), int(scale * random.integers(15, 24)), (digits[0], digits[1]))


def digit_on_a_screen(photo: Image.Image, random: Random) -> Pair:
    """1280 x 720, in type of 11 to 16 pixels."""
    digits = _ALIKE_DIGITS[random.integers(len(_ALIKE_DIGITS))]
    return _page(random, (1280, 720), int(random.integers(11, 17)), (digits[0], digits[1]))


def decimal_point(photo: Image.Image, random: Random) -> Pair:
    """A point that one page has and the other lacks."""
    return _page(random, (1240, 1754), int(random.integers(15, 24)), (".", " "))


def _place(photo: Image.Image, side: int, random: Random) -> tuple[int, int, int, int]:
    left, top = random.integers(np.subtract(photo.size, side)).tolist()
    return left, top, left + side, top + side


def caption(photo: Image.Image, random: Random) -> Pair:
    """A time in outlined type of 12 to 18 pixels, one second apart."""
    place, font = _place(photo, 80, random)[:2], ImageFont.load_default(int(random.integers(12, 19)))
    pair, second = (photo.copy(), photo.copy()), random.integers(10, 59)
    for later, one in enumerate(pair):
        ImageDraw.Draw(one).text(place, f"12:07:{second + later}", "white", font, stroke_width=1, stroke_fill="black")
    return pair


def small_object(photo: Image.Image, random: Random) -> Pair:
    """A square of 8 to 24 pixels from elsewhere in the photo, which differs by 20 levels or more on average."""
    while True:
        side = int(random.integers(8, 25))
        place, part = _place(photo, side, random), photo.crop(_place(photo, side, random))
        if abs(np.asarray(part, float) - np.asarray(photo.crop(place))).mean() >= 20:
            changed = photo.copy()
            changed.paste(part, place)
            return photo, changed


def small_colour(photo: Image.Image, random: Random) -> Pair:
    """A lamp of 10 to 20 pixels that is red in one, and green of the same luminance in the other."""
    place, pair = _place(photo, int(random.integers(10, 21)), random), (photo.copy(), photo.copy())
    for one, colour in zip(pair, [(220, 60, 60), (50, 148, 50)]):
        ImageDraw.Draw(one).ellipse(place, colour)
    return pair


def faint_stain(photo: Image.Image, random: Random) -> Pair:
    """A disc of 16 to 40 pixels that is 16 levels nearer to mid-gray."""
    place, mask = _place(photo, int(random.integers(16, 41)), random), Image.new("L", photo.size)
    ImageDraw.Draw(mask).ellipse(place, 255)
    change = 16 if np.asarray(photo.crop(place)).mean() < 128 else -16
    return photo, Image.composite(photo.point(lambda level: level + change), photo, mask)


KINDS: list[Callable[[Image.Image, Random], Pair]] = [
    digit_on_a_page,
    digit_on_a_screen,
    decimal_point,
    caption,
    small_object,
    small_colour,
    faint_stain,
]
