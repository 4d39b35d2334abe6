"""What is drawn over a picture: a heat map, a class map, and outlined boxes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageColor

from gpuret.decode.rules import Box, fitted_size

MAP_SIDE = 192
# Neighbours in this list differ in both hue and lightness. Classes beyond its end use it again.
CLASS_COLOURS = (
    *("#e6194b", "#3cb44b", "#4363d8", "#ffe119", "#911eb4", "#42d4f4", "#f58231", "#f032e6"),
    *("#bfef45", "#800000", "#469990", "#fabed4", "#000075", "#9a6324", "#aaffc3", "#808000"),
)
NO_CLASS_COLOUR = "#808080"
_NO_CLASS_VOTE = 0.25  # tiles across a border often have no class, and should not hide those on either side of it


class Outline(NamedTuple):
    """A box to outline, with a few characters to write in its corner."""

    box: Box
    text: str = ""


@dataclass(frozen=True)
class Overlay:
    """Marks on a picture. All boxes are in the pixels of the upright picture on disk."""

    size: tuple[int, int] = (1, 1)
    """The picture's height and width."""
    outlines: Sequence[Outline] = ()
    tiles: np.ndarray | None = None
    """(T, 4), the boxes that `heat` or `classes` describe. They may overlap."""
    heat: np.ndarray | None = None
    """(T,), from 0 for nothing to see to 1 for the most."""
    classes: np.ndarray | None = None
    """(T,), each tile's class number, or -1."""
    legend: Sequence[tuple[int, str]] = ()
    """Class numbers, with what to write beside their colours."""

    def map(self) -> Image.Image | None:
        """The heat map or class map as a small, partly transparent picture."""
        if self.tiles is None or (self.heat is None and self.classes is None):
            return None
        covered = self._sums(self.tiles, 1)
        if self.heat is not None:
            heat = (self._sums(self.tiles, self.heat) / covered.clip(1)).clip(0, 1)
            # From clear, through red, to yellow.
            channels = [np.ones_like(heat), (2 * heat - 1).clip(0) * 0.9, np.zeros_like(heat), 0.6 * heat**0.7]
            return Image.fromarray((255 * np.stack(channels, -1)).round().astype(np.uint8))
        assert self.classes is not None
        pixels, most = np.zeros((*covered.shape, 4), np.uint8), np.zeros(covered.shape)
        for number in np.unique(self.classes).tolist():
            votes = self._sums(self.tiles[self.classes == number], 1 if number >= 0 else _NO_CLASS_VOTE)
            pixels[votes > most] = (*ImageColor.getrgb(class_colour(number)), 120)
            most = np.maximum(most, votes)
        return Image.fromarray(pixels)

    def _sums(self, boxes: np.ndarray, values: np.ndarray | float) -> np.ndarray:
        """For each cell of the map, the sum of the values of the boxes that cover it."""
        height, width = fitted_size(*self.size, MAP_SIDE)
        cells = np.array([width, height])
        scale = cells / self.size[::-1]
        starts = np.minimum((boxes[:, :2] * scale).round(), cells - 1).astype(np.int64)
        stops = ((boxes[:, :2] + boxes[:, 2:]) * scale).round().clip(starts + 1, cells).astype(np.int64)
        (left, top), (right, bottom), steps = starts.T, stops.T, np.zeros((height + 1, width + 1))
        for y, x, sign in ((top, left, 1), (top, right, -1), (bottom, left, -1), (bottom, right, 1)):
            np.add.at(steps, (y, x), sign * values)
        return steps.cumsum(0).cumsum(1)[:-1, :-1]

    def percentages(self, box: Box) -> list[float]:
        """A box in hundredths of the picture's width and height."""
        return [round(100 * value / whole, 2) for value, whole in zip(box, self.size[::-1] * 2)]


def class_colour(number: int) -> str:
    """The colour of a class on a map, such as "#e6194b"."""
    return NO_CLASS_COLOUR if number < 0 else CLASS_COLOURS[number % len(CLASS_COLOURS)]
