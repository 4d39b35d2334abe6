"""The figures that matter on a GPU, each beside its peer. It needs no faiss, no network, and under 30 MB of data.

The sizes are meant for an H100. `--scale` shrinks them, so that the same code also runs on a CPU.
"""

from collections.abc import Callable
from functools import cache
from inspect import unwrap
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

import gpuret
from bench.harness import Run
from bench.ingest import linked, main_process_time, plain_pool
from gpuret.evaluation.check import Check
from gpuret.kernels import density
from gpuret.kernels.closed_form import margins_kl_matrix
from gpuret.kernels.verdicts import Verdicts
from gpuret.methods import METHODS, WITHOUT_WEIGHTS
from gpuret.runtime.device import Resources, true_float32
from gpuret.runtime.feature_table import FeatureTable
from gpuret.runtime.limits import usable_cores
from gpuret.search.engine import Engine, Request

MINUTES = 8
TILE, PHOTO = (128, 128), (256, 384)


def _scaled(run: Run, count: int, least: int = 8) -> int:
    return max(least, int(count * run.scale))


@cache
def _sources(data: Path) -> list[np.ndarray]:
    """Up to 200 of the Corel photos and 20 of the VisTex textures: whichever are there."""
    photos, textures = sorted(data.glob("corel1k/**/*.jpg")), sorted(data.glob("vistex40/*.png"))
    chosen = photos[:: 1 + (len(photos) - 1) // 200 or 1] + textures[:20]
    return [np.asarray(Image.open(path).convert("RGB")) for path in chosen]


def _crops(run: Run, count: int, size: tuple[int, int]) -> np.ndarray:
    """Random crops, (count, H, W, 3)."""
    pool = [one for one in _sources(run.data) if one.shape[0] >= size[0] and one.shape[1] >= size[1]]
    random = np.random.default_rng(0)
    chosen = [pool[i] for i in random.integers(len(pool), size=count)]
    corners = [random.integers(np.subtract(one.shape[:2], size) + 1) for one in chosen]
    return np.stack([one[y : y + size[0], x : x + size[1]] for one, (y, x) in zip(chosen, corners)])


def _on_device(run: Run, distinct: int, repeats: int, size: tuple[int, int]) -> Tensor:
    batch = torch.from_numpy(_crops(run, _scaled(run, distinct), size)).to(run.device)
    return batch.permute(0, 3, 1, 2).repeat(_scaled(run, repeats, 1), 1, 1, 1)


def _network(device: torch.device) -> Callable[[Tensor], Tensor]:
    """The layers of DINOv2-small, in bfloat16 on a GPU. Its speed does not depend on its weights, which are random."""
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    patches = nn.Conv2d(3, 384, 14, 14).to(device, dtype)
    layer = nn.TransformerEncoderLayer(384, 6, 1536, 0, "gelu", batch_first=True, norm_first=True)
    layers = nn.TransformerEncoder(layer, 12, enable_nested_tensor=False).to(device, dtype).eval()

    @torch.inference_mode()
    def embed(pictures: Tensor) -> Tensor:
        tokens = patches(pictures.to(dtype)).flatten(2).mT
        return layers(torch.cat([tokens[:, :1], tokens], 1))[:, 0]

    return embed


def kernels(run: Run) -> None:
    """It comes first, so that the kernels are compiled and have passed their trials before anything else is timed."""
    checked: list[Check] = []
    seconds = run.once(lambda: checked.append(gpuret.check(run.device)))
    if not checked[0].passed:
        raise RuntimeError(checked[0].summary())
    run.record("gpuret check, with any compiling", seconds=seconds)
    for one in checked[0].outcomes:
        if one.verdict == "passed":
            times = {"seconds": one.kernel_seconds, "peer": "its PyTorch twin", "peer_seconds": one.twin_seconds}
            run.record(one.kernel, variant=one.variant, **times)
    if run.device.type == "cuda":
        run.record("reading the remembered verdicts", seconds=run.once(lambda: Verdicts(run.device).triton_runs()))


def from_tensors(run: Run) -> None:
    embed, batch = _network(run.device), torch.rand(_scaled(run, 512, 1), 3, 224, 224, device=run.device)
    network = len(batch) / run.seconds(lambda: embed(batch), 2)
    for what, pictures in (("tiles", _on_device(run, 4096, 16, TILE)), ("photos", _on_device(run, 680, 16, PHOTO))):
        for name in ("copula", "signature"):
            method = METHODS[name]()
            seconds = run.seconds(lambda: gpuret.Index.build(pictures, method, device=run.device), 2)
            one_batch = pictures[: (1 << 26) // pictures[0, 0].numel(), None].float()
            with true_float32():
                alone = run.seconds(lambda: method.extract(one_batch), 2)
            run.record(
                f"Index.build from {what} on the device",
                method=name,
                count=len(pictures),
                per_second=len(pictures) / seconds,
                extraction_alone_per_second=len(one_batch) / alone,
                peer="DINOv2-small's layers at 224 x 224",
                peer_per_second=network,
            )


def dinov2(run: Run) -> None:
    """It needs transformers, but no download: the weights are random."""
    from transformers import Dinov2Config, Dinov2Model

    model, folder = Dinov2Model(Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)), run.scratch()
    model.save_pretrained(folder)
    model = model.eval().to(run.device, torch.float16 if run.device.type == "cuda" else torch.float32)
    tiles, ready = _on_device(run, 4096, 4, TILE), torch.rand(_scaled(run, 512, 1), 3, 224, 224, device=run.device)
    with torch.inference_mode():
        rate = len(ready) / run.seconds(lambda: model(ready), 1)
    peer = {"peer": "transformers on resized pictures", "peer_per_second": rate}
    for name in ("dinov2", "hybrid"):
        seconds = run.seconds(lambda: gpuret.Index.build(tiles, name, model=str(folder), device=run.device), 1)
        run.record("Index.build from tiles on the device", method=name, per_second=len(tiles) / seconds, **peer)


def from_files(run: Run) -> None:
    for what, size, distinct, count in (("tiles", TILE, 4096, 200_000), ("photos", PHOTO, 680, 40_000)):
        originals, count = run.jpegs(list(_crops(run, _scaled(run, distinct), size))), _scaled(run, count)
        folder = linked(run, originals, count)
        decoding = run.once(lambda: plain_pool(folder, usable_cores()))
        for name in WITHOUT_WEIGHTS:
            gpuret.Index.build(originals, name, device=run.device)  # compiles the kernels
            seconds = run.once(lambda: gpuret.index_into(run.scratch(), folder, method=name, device=run.device))
            run.record(
                f"JPEG {what} to a stored index",
                method=name,
                count=count,
                per_second=count / seconds,
                peer=f"a plain pool of {usable_cores()} decoding processes",
                peer_per_second=count / decoding,
            )


def main_process(run: Run) -> None:
    main_process_time(run, linked(run, run.jpegs(list(_crops(run, _scaled(run, 2000), TILE))), _scaled(run, 20_000)))


def _real(run: Run, method: str) -> gpuret.Index:
    return gpuret.Index.build(_crops(run, _scaled(run, 4096, 24), TILE), method, device=run.device)


def vector_neighbours(run: Run) -> None:
    real, count = _real(run, "signature"), _scaled(run, 10**6, 64)
    x = real.features["vector"][torch.randint(len(real), (count,), device=run.device)]
    x += 0.03 * torch.randn_like(x)
    request, some, results = Request.checked(16, None, None, None), x[:16384], []

    def search() -> None:
        results.append(
            Engine(real.method.distance, FeatureTable.of({"vector": x}), Resources.choose(run.device)).search(
                None, request
            )
        )

    seconds, half_squares = run.seconds(search, 1), (x * x).sum(1) / -2
    with true_float32():
        plain = run.seconds(lambda: [torch.addmm(half_squares, part, x.T).topk(17) for part in some.split(2048)], 1)
    exact = torch.cdist(x[:256].double(), x.double()).topk(17, largest=False).indices[:, 1:]
    run.record(
        "exact 16 neighbours of resampled signatures",
        count=count,
        share_equal_to_float64=float((results[-1][1][:256] == exact).double().mean()),
        seconds=seconds,
        peer=f"a float32 product with topk, scaled from {len(some)} rows",
        peer_seconds=plain * count / len(some),
    )


def copula_neighbours(run: Run) -> None:
    real = _real(run, "copula")
    run.resampled(real, _scaled(run, 20_000, 200)).knn(16, shortlist=128)  # compiles the kernels
    index, found = run.resampled(real, _scaled(run, 10**6, 200)), list[gpuret.Hits]()
    seconds = run.once(lambda: found.append(index.knn(16, shortlist=128)))
    keys = index.keys[: _scaled(run, 256)]
    exact = run.once(lambda: found.append(index.search_keys(keys, 17)))
    recall = (found[0].indices[: len(keys), :, None] == found[1].indices[:, None]).any(2).double().mean()
    run.record(
        "16 neighbours of resampled copula models, shortlist 128",
        count=len(index),
        recall=float(recall),
        seconds=seconds,
        peer=f"exact search, scaled from {len(keys)} rows",
        peer_seconds=exact / len(keys) * len(index) / 2,
    )


def matrices(run: Run) -> None:
    for name in ("copula", "weibull"):
        index = run.resampled(_real(run, name), _scaled(run, 16_384, 32))
        seconds = run.seconds(lambda: index.to(run.device).pairwise(), 2)
        run.record("pairwise", method=name, count=len(index), seconds=seconds)
    with true_float32():
        margins = list(index.method.distance.prepare(index.features).values())
        plain = run.seconds(lambda: unwrap(margins_kl_matrix)(*margins, *margins, True), 1)
    run.record("pairwise", method="weibull", seconds=seconds, peer="the PyTorch path, all pairs", peer_seconds=plain)


def time_pair_kernel(run: Run, index: gpuret.Index) -> tuple[density.Models, Tensor, float]:
    """Record its speed on all pairs of an index, on a card beside its twin. Returns its inputs and its seconds."""
    with true_float32():
        prepared = index.method.distance.prepare(index.features)
        models = density.Models(*(prepared[f"{name}0"] for name in density.Models._fields))
        samples = prepared["samples0"]
        seconds = run.seconds(lambda: density.mean_density(models, samples, None, False, False))
        run.record("pair kernel", seconds=seconds, densities_per_second=len(index) ** 2 * samples.shape[2] / seconds)
        if run.device.type == "cuda":
            plain = run.seconds(lambda: unwrap(density.mean_density)(models, samples, None, False, False), 1)
            run.record("pair kernel", seconds=seconds, peer="the PyTorch path", peer_seconds=plain)
    return models, samples, seconds


def pair_kernel(run: Run) -> None:
    time_pair_kernel(run, run.resampled(_real(run, "copula"), _scaled(run, 4096, 32)))


def one_query(run: Run) -> None:
    tiles = _crops(run, _scaled(run, 1000), TILE)
    queries = sorted(run.jpegs(list(tiles[:8])).iterdir())

    def median_seconds(device: torch.device) -> float:
        index = gpuret.Index.build(tiles, device=device)
        return float(np.median([run.seconds(lambda: index.search(query), 2) for query in queries]))

    seconds, on_cpu = median_seconds(run.device), median_seconds(torch.device("cpu"))
    run.record("one warm copula query", among=len(tiles), seconds=seconds, peer="the CPU", peer_seconds=on_cpu)


def duplicates(run: Run) -> None:
    """Files that each blend two crops, and so are distinct. Every twentieth has a copy at four fifths of its size."""
    halves = _crops(run, _scaled(run, 10_000), (224, 224)) // 2
    crops = list(halves + np.roll(halves, 1, 0)[:, ::-1])
    folder = run.jpegs(crops + [np.asarray(Image.fromarray(one).resize((180, 180))) for one in crops[::20]])
    seconds = run.seconds(lambda: gpuret.duplicates(folder, device=run.device), 1)
    run.record("duplicates", files=len(crops) + len(crops[::20]), seconds=seconds)


MEASURES = [
    kernels,
    from_tensors,
    vector_neighbours,
    matrices,
    pair_kernel,
    one_query,
    copula_neighbours,
    main_process,
    from_files,
    duplicates,
    dinov2,
]
