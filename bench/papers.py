"""Both papers' tables and curves, and their other claims."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

import gpuret
from bench.harness import Run, brief
from gpuret.evaluation.metrics import query_figures
from gpuret.methods.signature import rotated
from gpuret.report.plots import draw_curves, save_figure

SUBBAND_MODELS: list[Any] = [gpuret.Copula(), gpuret.GaussianCopula(), gpuret.MGGD(), gpuret.Weibull(), gpuret.GGD()]
CORRELOGRAMS = ["gwc", "ewc", "wc"]


def tables(run: Run) -> None:
    curves: list[dict[str, list[float]]] = [{}, {}]
    for method in SUBBAND_MODELS:
        variants = {
            "default": method,
            "other normalisation": replace(method, normalize=not method.normalize),
            "levels 1 to 3": replace(method, levels=(1, 2, 3)),
        }
        if method.name == "copula":
            variants["1,000 random draws"] = replace(method, estimator="random", samples=1000, seed=0)
        if method.name in ("ggd", "mggd"):
            variants |= {wavelet: replace(method, wavelet=wavelet) for wavelet in ("db2", "db4")}
        scores = {name: gpuret.evaluate(run.index("vistex40", one), "source") for name, one in variants.items()}
        curves[0][method.name] = scores["default"].rate_at_k[:100]
        run.record(
            "VisTex-40 retrieval rate", method=method.name, **{name: s.retrieval_rate for name, s in scores.items()}
        )
    for name, method in [
        *zip(CORRELOGRAMS, CORRELOGRAMS),
        ("gwc untuned", gpuret.GWC(thresholds=gpuret.GWC.plain_thresholds, weights=(1,))),
    ]:
        index = run.index("corel1k", method)
        matrix, labels = index.pairwise().cpu(), np.array([key.split("/")[1] for key in index.keys])
        result = gpuret.evaluate(matrix, labels)
        curves[1][name] = result.rate_at_k
        odd = np.array([key[-5] in "13579" for key in index.keys])
        figures = (
            query_figures(torch.tensor(labels[matrix[odd].argsort(dim=1, stable=True)] == labels[odd, None]))
            .mean(0)
            .tolist()
        )
        run.record(
            "Corel-1k",
            method=name,
            **brief(result),
            odd_queries={"rate": figures[0], "p_at_10": figures[1], "mean_rank": figures[4]},
        )
        run.record("Corel-1k by class", method=name, **{label: brief(one) for label, one in result.per_class.items()})
    figure = Figure((11, 4), layout="constrained")
    for axes, title, lines, start in zip(figure.subplots(1, 2), ("VisTex-40", "Corel-1k"), curves, (16, 1)):
        draw_curves(axes, lines, start)
        axes.set_title(title)
    save_figure(figure, run.output / "rate-against-k.png", overwrite=True)


def monte_carlo_error(run: Run) -> None:
    index = run.index("vistex40", "copula")
    rows = torch.arange(3, 640, 32, device=run.device)
    columns = index.pairwise()[rows].argsort(1)[:, 8]
    pairs = [{name: value[torch.stack(pair)] for name, value in index.features.items()} for pair in zip(rows, columns)]

    def distances(**options: Any) -> np.ndarray:
        method = gpuret.Copula(**options)
        return np.array(
            [float(method.distance.score(prepared := method.distance.prepare(pair), prepared)[0, 1]) for pair in pairs]
        )

    exact = distances(estimator="random", samples=10**6, seed=100)
    for estimator, counts in (("random", (100, 1000, 10**4, 10**5)), ("sobol", (128, 1024, 8192))):
        for samples in counts:
            errors = [distances(estimator=estimator, samples=samples, seed=seed) / exact - 1 for seed in range(5)]
            run.record(
                "Monte-Carlo error against 10^6 draws, 20 pairs, 5 seeds",
                estimator=estimator,
                samples=samples,
                rms_percent=100 * np.sqrt(np.mean(np.square(errors))),
            )
    run.record("the same, default points", rms_percent=100 * np.sqrt(np.mean((distances() / exact - 1) ** 2)))


def information_criteria(run: Run) -> None:
    fits = [gpuret.diagnose(tile, device=run.device).copulas for tile in run.tiles]
    wins = {name: sum(min(one, key=lambda k: getattr(one[k], name)) == "t" for one in fits) for name in ("aic", "bic")}
    run.record("tiles on which the t copula is best", tiles=len(fits), **wins)


def turned_centres(pictures: list[np.ndarray], degrees: list[float], side: int) -> list[torch.Tensor]:
    """The central square of each picture after turning it. `side` must leave out the filled corners."""
    out = []
    for picture, angle in zip(pictures, degrees):
        x = torch.tensor(picture).permute(2, 0, 1)[None].float()
        x = rotated(x, math.radians(angle)) if angle else x
        top, left = (x.shape[2] - side) // 2, (x.shape[3] - side) // 2
        out.append(x[0, :, top : top + side, left : left + side].round().clamp(0, 255).byte())
    return out


def rotation(run: Run) -> None:
    photos = run.pictures("corel1k")
    classes = torch.arange(1000) // 100
    upright = turned_centres(photos, [0] * 1000, 180)
    indexes = {name: gpuret.Index.build(upright, name, device=run.device) for name in ("gwc", "wc")}
    for angle in (0, 10, 30, 45, 90):
        queries, rows = turned_centres(photos[1::4], [angle] * 250, 180), torch.arange(1000)[1::4, None]
        found = {name: index.search(queries, 10).indices.cpu() for name, index in indexes.items()}
        run.record(
            "rotated Corel queries, central 180 pixels",
            degrees=angle,
            **{
                name: {
                    "p_at_10": 100 * float((classes[hits] == classes[rows]).float().mean()),
                    "original_in_10": 100 * float((hits == rows).any(1).float().mean()),
                }
                for name, hits in found.items()
            },
        )


MEASURES = [tables, monte_carlo_error, information_criteria, rotation]
