"""The figure of `gpuret diagnose`."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from gpuret.evaluation.diagnosis import ChiPlot, Diagnosis
from gpuret.transforms.gabor import GaborBank

_SHOWN_POINTS = 1500


def draw_chi_plot(axes: Any, plot: ChiPlot, title: str) -> None:
    """Draw a chi-plot over the band that independent variables stay in."""
    axes.axhspan(-plot.band, plot.band, color="0.8")
    axes.plot(plot.lambdas, plot.chi, ".", markersize=2)
    coefficients = f"Pearson {plot.pearson:.2f}, Spearman {plot.spearman:.2f}, Kendall {plot.kendall:.2f}"
    axes.set_title(f"{title}\n{coefficients}", fontsize=9)
    axes.set(xlabel="λ", ylabel="χ", xlim=(-1, 1), ylim=(-0.5, 1.05))


def draw_margin(axes: Any, found: Diagnosis, band: int) -> None:
    """Draw one subband's histogram under its Weibull fit."""
    values = found.magnitudes[band]
    top = float(np.quantile(values, 0.99))
    weights = np.full(len(values), 40 / top / len(values))
    heights, *_ = axes.hist(values, 40, range=(0, top), weights=weights, color="0.75")
    x = np.linspace(top / 400, top, 200)
    axes.plot(x, stats.weibull_min.pdf(x, found.shape[band], scale=found.scale[band]))
    axes.set_title(
        f"{found.subbands[band]}: shape {found.shape[band]:.2f}, KS {found.margin_gaps[band]:.3f}", fontsize=9
    )
    axes.set(xlabel="magnitude", ylabel="density", ylim=(0, 1.25 * heights.max()))


def draw_samples(axes: Any, found: Diagnosis, pair: list[int]) -> None:
    """Draw two subbands' coefficients beside the model's samples."""
    real = found.magnitudes[pair]
    real = real[:, np.random.RandomState(0).permutation(real.shape[1])[:_SHOWN_POINTS]]
    axes.loglog(*found.samples[pair], ".", color="tab:orange", markersize=2, alpha=0.5, label="model")
    axes.loglog(*real, "+", color="black", markersize=2.5, markeredgewidth=0.5, label="picture")
    axes.set(xlabel=found.subbands[pair[0]], ylabel=found.subbands[pair[1]])
    axes.legend(fontsize=8, markerscale=3, loc="upper left")


def draw_criteria(axes: Any, found: Diagnosis) -> None:
    """Draw each copula's AIC and BIC."""
    rows = np.arange(len(found.copulas))
    for shift, name in ((-0.2, "aic"), (0.2, "bic")):
        values = np.array([getattr(fit, name) for fit in found.copulas.values()])
        bars = axes.barh(rows + shift, values - values.min(), 0.4, label=name.upper())
        axes.bar_label(bars, [f" {value:,.0f}" for value in values], fontsize=8)
    axes.set_yticks(rows, list(found.copulas))
    axes.set(xscale="symlog", xlabel="excess over the best; lower is better", title="Copulas")
    axes.set_xlim(0, max(10, axes.get_xlim()[1]) * 40)
    axes.invert_yaxis()
    axes.legend(fontsize=8, loc="upper right")


def draw_bank(space: Any, frequency: Any, bank: GaborBank) -> None:
    """The kernels at their true relative sizes, and the envelope of their spectra."""
    radius = bank.radius(bank.scales - 1)
    rows = []
    for scale in range(bank.scales):
        kernels, margin = bank.kernels(scale), radius - bank.radius(scale)
        rows.append(np.pad(kernels, ((0, 0), (margin, margin), (margin, margin))))
    mosaic = np.block([[kernel / abs(kernel).max() for kernel in row] for row in rows])
    space.imshow(mosaic, cmap="RdBu_r", vmin=-1, vmax=1)
    space.set(title="Gabor bank in space", xticks=[], yticks=[])
    size = max(256, 2 * radius + 1)
    gains = np.fft.fftshift(abs(np.fft.fft2(np.concatenate(rows), (size, size))), (1, 2))
    frequency.imshow((gains / gains.max((1, 2), keepdims=True)).max(0), extent=(-0.5, 0.5, 0.5, -0.5), cmap="gray")
    frequency.set(title="Gabor bank in frequency", xlabel="cycles a pixel")


def draw(found: Diagnosis, bank: GaborBank | None = None) -> Figure:
    """The whole figure of a diagnosis."""
    colour = len(found.subbands) > 6
    pairs = [[0, 5], [0, 2], [1, 7] if colour else [1, 4]]
    figure = Figure((12, 13), layout="constrained")
    name = found.name.encode(errors="replace").decode()
    figure.suptitle(f"{name}\n{found.verdict()}", parse_math=False)
    chi, margins, samples, rest = figure.subplots(4, 3)
    for column, pair in enumerate(pairs):
        draw_chi_plot(chi[column], found.chi_plot(*pair), " against ".join(found.subbands[i] for i in pair))
        draw_samples(samples[column], found, pair)
    by_gap = np.argsort(found.margin_gaps)
    for axes, band, word in zip(margins, by_gap[[0, len(by_gap) // 2, -1]], ("Best", "Median", "Worst")):
        draw_margin(axes, found, band)
        axes.set_title(f"{word} margin, {axes.get_title()}", fontsize=9)
    draw_criteria(rest[0], found)
    draw_bank(rest[1], rest[2], bank or GaborBank())
    return figure
