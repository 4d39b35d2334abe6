"""Plots of scores and distance matrices."""

import io
from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator
from PIL import Image

from gpuret.report.outputs import output_file
from gpuret.runtime.errors import require
from gpuret.runtime.files import PathLike

HEAT_MAP_ROWS = 2000
_NAMED_CLASSES = 60
_DPI = 110


def plot_format(path: PathLike) -> str:
    """The format that a plot's name asks for. Raises UsageError if there is no such format."""
    suffix = Path(path).suffix.lower()[1:]
    require(suffix in FigureCanvasBase.get_supported_filetypes(), f"{path} must end in .png, .svg or .pdf")
    return suffix


def save_figure(figure: Figure, path: PathLike, overwrite: bool = False) -> None:
    """Write a plot in the format that its name asks for."""
    kind = plot_format(path)
    with output_file(path, overwrite=overwrite) as file:
        figure.savefig(file, format=kind, dpi=_DPI)


def as_image(figure: Figure) -> Image.Image:
    """A plot as an RGBA picture, for a page."""
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=_DPI)
    return Image.open(buffer)


def _short(names: Sequence[str]) -> list[str]:
    names = [name.encode(errors="replace").decode() for name in names]
    return [name if len(name) <= 28 else "…" + name[-27:] for name in names]


def draw_curves(axes: Any, curves: Mapping[str, Sequence[float]], start: int = 1, legend: bool = True) -> None:
    """Draw named curves of the rate against K, from K = `start`."""
    for name, curve in curves.items():
        axes.plot(range(start, len(curve) + 1), curve[start - 1 :], label=name)
    axes.set(xlabel="K, results retrieved", ylabel="share of the query's class found (%)")
    axes.grid(alpha=0.3)
    if legend and len(curves) > 1:
        axes.legend()


def score_plot(curve: Sequence[float], rates: Mapping[str, float]) -> Figure:
    """The rate against K, beside the retrieval rates of the weakest classes."""
    weakest = sorted(rates, key=rates.__getitem__)[:_NAMED_CLASSES]
    figure = Figure((11, max(4.5, 0.16 * len(weakest) + 1)), layout="constrained")
    left, right = figure.subplots(1, 2)
    draw_curves(left, {"": curve})
    left.set(title="Rate against K", ylim=(0, 101))
    right.barh(range(len(weakest)), [rates[name] for name in weakest])
    right.set_yticks(range(len(weakest)), _short(weakest), fontsize=8, parse_math=False)
    title = "By class" if len(weakest) == len(rates) else f"The {len(weakest)} weakest of {len(rates)} classes"
    right.set(title=title, xlabel="retrieval rate (%)", xlim=(0, 100), ylim=(-1, len(weakest)))
    return figure


def comparison_plot(curves: Mapping[str, Sequence[float]], rates: Sequence[float], costs: Sequence[float]) -> Figure:
    """Each method's rate against K, beside its retrieval rate against its milliseconds for a row."""
    figure = Figure((12, 5), layout="constrained")
    left, right = figure.subplots(1, 2)
    colours = colormaps["tab20"](np.r_[0:20:2, 1:20:2])
    left.set_prop_cycle(color=colours)
    draw_curves(left, curves, legend=False)
    left.set(title="Rate against K", ylim=(0, 101))
    for line, rate, cost, marker in zip(left.lines, rates, costs, cycle("osD^vP*X<>h")):
        right.plot(cost, rate, marker, color=line.get_color(), markersize=9)
    right.set(title="Rate against cost", xlabel="time to describe a row (ms)", ylabel="retrieval rate (%)")
    right.set(xscale="log", xlim=(min(costs) / 2.5, max(costs) * 2.5))
    right.xaxis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter="{x:g}", minor_formatter="")
    right.grid(alpha=0.3)
    for text in figure.legend(right.lines, _short(list(curves)), loc="outside right upper").get_texts():
        text.set_parse_math(False)
    return figure


def heat_map_rows(count: int) -> np.ndarray:
    """The rows shown: all, or as many as a picture has room for, evenly spread."""
    return np.linspace(0, count - 1, min(count, HEAT_MAP_ROWS)).round().astype(np.int64)


def heat_map(matrix: Any, labels: Any = None, path: PathLike | None = None, overwrite: bool = False) -> Figure:
    """Draw a square distance matrix, ordered by label, or without labels by average-linkage clustering."""
    from scipy.cluster.hierarchy import leaves_list, linkage
    from scipy.spatial.distance import squareform

    shape = tuple(matrix.shape)
    require(
        len(shape) == 2 and shape[0] == shape[1] > 1, f"a heat map needs a square matrix of 2 rows or more, not {shape}"
    )
    require(labels is None or len(labels) == shape[0], f"a matrix of {shape[0]} rows needs as many labels")
    rows = heat_map_rows(shape[0])
    values = torch.as_tensor(matrix[rows[:, None], rows]).cpu().numpy()
    figure = Figure((9, 8), layout="constrained")
    axes = figure.subplots()
    if labels is None:
        order = leaves_list(linkage(squareform(values, checks=False), "average"))
        axes.set(title="Distances, ordered by clustering", xticks=[], yticks=[])
    else:
        names, which, counts = np.unique(
            np.asarray(labels.tolist() if hasattr(labels, "tolist") else labels)[rows],
            return_inverse=True,
            return_counts=True,
        )
        order, named = np.argsort(which, kind="stable"), len(names) <= _NAMED_CLASSES
        middles = (counts.cumsum() - counts / 2 - 0.5)[: len(names) * named]
        axes.set_yticks(middles, _short(list(map(str, names)))[: len(middles)], fontsize=8, parse_math=False)
        axes.set(title="Distances, ordered by label", xticks=[])
    # Divergences span orders of magnitude; the near ones matter.
    apart = values[values > 0]
    low, high = np.quantile(apart, [0.005, 0.95]) if apart.size else (1, 2)
    shown = values[np.ix_(order, order)].clip(low, high)
    image = axes.imshow(shown, norm="log" if high > 10 * low else "linear", cmap="magma_r")
    figure.colorbar(image, label="distance", extend="both", shrink=0.8)
    if path is not None:
        save_figure(figure, path, overwrite)
    return figure
