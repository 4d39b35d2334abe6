"""The copula method's accuracy and speed."""

from typing import Any

import numpy as np
import torch
from pytorch_wavelets import DTCWTForward

import gpuret
from bench import reference
from bench.gpu import time_pair_kernel
from bench.harness import Run
from bench.optimum import likelihood_gap
from gpuret.kernels import density
from gpuret.runtime.device import true_float32
from gpuret.transforms.dtcwt import dtcwt


def retrieval(run: Run) -> None:
    run.record("VisTex-40, defaults", **run.scores("vistex40", run.index("vistex40", "copula")))
    grays = [np.rint(picture @ [0.299, 0.587, 0.114]).astype(np.uint8) for picture in run.pictures("vistex40")]
    for gray in (False, True):
        index = gpuret.Index.build([np.dstack([one] * 3) for one in grays], tile=128, gray=gray, device=run.device)
        run.record("gray VisTex-40 saved as RGB", gray_option=gray, **run.scores("vistex40", index))


def _peer(run: Run, **options: Any) -> torch.nn.Module:
    return DTCWTForward(biort="near_sym_b", qshift="qshift_b", **options).to(run.device)


def transform_error(run: Run) -> None:
    errors = []
    for size in [(128, 128), (127, 93), (255, 382)]:
        x = (
            torch.tensor(run.pictures("vistex40")[0][: size[0], : size[1]])
            .permute(2, 0, 1)[None]
            .double()
            .to(run.device)
        )
        for level, expected in enumerate(_peer(run, J=3).double()(x)[1], 1):
            errors.append(float((torch.stack(dtcwt(x.float(), level), -1) - expected).norm() / expected.norm()))
    run.record("DT-CWT against pytorch_wavelets, levels 1 to 3", worst_relative_error=max(errors))


def fit_gap(run: Run) -> None:
    method = gpuret.Copula()
    for name, pictures in (("VisTex tiles", run.tiles[7::64]), ("photos", run.pictures("corel1k")[5::200])):
        gaps = []
        for picture in pictures:
            logs = method.coefficients(torch.tensor(picture, device=run.device).permute(2, 0, 1)[None, None].float())[0]
            gaps.append(likelihood_gap(logs[0].double().exp().cpu().numpy().T, reference.Model.of(method.fit(logs), 0)))
        run.record("log-likelihood below SciPy's optimum", on=name, pictures=len(gaps), worst_nats=max(gaps))


def estimator_error(run: Run) -> None:
    """The queries are not among those on which the default seed was chosen."""
    for name, images in (("VisTex", run.tiles), ("photos", run.files("corel1k")[1::2])):
        index = gpuret.Index.build(images, device=run.device)
        matrix, errors = index.pairwise().cpu(), []
        for row in range(3, len(index), 40):
            near = matrix[row].argsort()[2:33:10].tolist()
            model, *others = (reference.Model.of(index.features, one) for one in (row, *near))
            errors += list(matrix[row, near].numpy() / reference.distances(model, others, 20_000, row) - 1)
        rms = 100 * np.sqrt(np.mean(np.square(errors)))
        run.record("distance error against SciPy, 20,000 samples", on=name, pairs=len(errors), rms_percent=rms)


def matrix_speed(run: Run) -> None:
    index = gpuret.Index.build(run.tiles, device=run.device)
    seconds = run.seconds(lambda: index.to(run.device).pairwise(), 5)
    models = [reference.Model.of(index.features, row) for row in range(0, 640, 16)]
    for samples in (1000, 128):
        x = models[0].sample(samples, np.random.default_rng(0))
        each = run.seconds(lambda: [model.log_density(x) for model in models], 5) / len(models)
        run.record(
            "640 x 640 matrix",
            seconds=seconds,
            peer=f"SciPy, {samples} samples, scaled from 40 pairs",
            peer_seconds=each * 640**2,
        )


def extraction_speed(run: Run) -> None:
    tiles = torch.tensor(run.tiles, device=run.device).permute(0, 3, 1, 2).contiguous()
    tiles, batches = (tiles.repeat(25, 1, 1, 1), (256, 2048)) if tiles.is_cuda else (tiles, (8, 32, 64))
    peer, floats = _peer(run, J=2), tiles.float()
    ours, theirs = [], []
    for _ in range(3):
        ours.append(run.once(lambda: gpuret.Index.build(tiles, device=run.device)))
        theirs += [run.once(lambda: [peer(x) and None for x in floats.split(size)]) for size in batches]
    run.record(
        "transform and fit of a tile on the device",
        seconds=min(ours) / len(tiles),
        per_second=len(tiles) / min(ours),
        peer="pytorch_wavelets, two levels, transform alone, best batch size",
        peer_seconds=min(theirs) / len(tiles),
    )
    with true_float32():
        alone = run.seconds(lambda: [gpuret.Copula().extract(x[:, None]) for x in floats.split(batches[-1])])
    run.record("the same without keys and bookkeeping", per_second=len(tiles) / alone)


def kernel_speed(run: Run) -> None:
    real, cuda = gpuret.Index.build(run.tiles, device=run.device), run.device.type == "cuda"
    models, samples, seconds = time_pair_kernel(run, run.resampled(real, 4096 if cuda else 512))
    if cuda:
        compiled, y = torch.compile(compilable_density), samples[:64].transpose(0, 1).flatten(1)[None]
        with true_float32():
            plain = run.seconds(lambda: compiled(models, y)) * len(samples) / 64
        run.record("pair kernel", seconds=seconds, peer="torch.compile, scaled from 64 columns", peer_seconds=plain)


def compilable_density(models: density.Models, y: torch.Tensor) -> torch.Tensor:
    """The PyTorch path's arithmetic without its buffers and complex views, which the compiler cannot fuse."""
    position = (y * models.slope[..., None] + models.offset[..., None]).clamp(0, models.table.shape[1] - 1)
    intercept, slope = (part.gather(1, position.long().flatten(1)).view_as(position) for part in models.table.unbind(2))
    t, nu = intercept + slope * position, models.dof[:, None]
    both = (nu + 1) * (t * t).log1p().sum(1) - (nu + t.shape[1]) * (models.whiten @ t).square().sum(1).log1p()
    return both.unflatten(1, (-1, 128)).mean(2) / 2


MEASURES = [retrieval, transform_error, fit_gap, estimator_error, matrix_speed, extraction_speed, kernel_speed]
