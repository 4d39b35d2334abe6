"""Every method and operation, through Python and the command line, beside a peer or a floor."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from scipy.spatial.distance import cdist

import gpuret
from bench.harness import Run, spawn
from gpuret.methods import WITHOUT_WEIGHTS
from gpuret.runtime.device import Resources
from gpuret.runtime.feature_table import FeatureTable
from gpuret.runtime.tensors import row_bytes
from gpuret.search.engine import Engine, Request
from gpuret.transforms import dtcwt, dwt
from gpuret.transforms.gabor import GaborBank


def decode_all(paths: list[Path]) -> None:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for _ in pool.map(lambda path: np.asarray(Image.open(path)).shape, paths):
            pass


def label_list(run: Run, paths: list[Path]) -> Path:
    """Arbitrary classes of ten."""
    path = run.scratch() / "labels.csv"
    path.write_text("".join(f"{one},{number // 10}\n" for number, one in enumerate(paths)))
    return path


def start_up(run: Run) -> None:
    run.record("gpuret --help", seconds=min(run.command("--help").seconds for _ in range(3)))
    run.record("python -c 'import torch'", seconds=min(spawn(["-c", "import torch"]).seconds for _ in range(3)))


def _method(run: Run, name: str, tiles: list[np.ndarray], tile_folder: Path, photos: list[np.ndarray]) -> None:
    files, folder, tile_files = run.files("corel1k")[::5], run.scratch(), sorted(tile_folder.iterdir())

    def build(images: Any) -> gpuret.Index:
        return gpuret.Index.build(images, name, device=run.device)

    def record(what: str, **figures: Any) -> None:
        run.record(what, method=name, **figures)

    build(photos[:20])
    record("index 10 tiles", seconds=run.seconds(lambda: build(tile_files[:10]), 2))
    for what, paths, pixels in (("200 photos", files, photos), ("1,000 tiles", tile_files, tiles)):
        floor = max(run.seconds(lambda: decode_all(paths), 2), run.seconds(lambda: build(pixels), 2, False))
        record(
            f"index {what} from JPEG",
            seconds=run.seconds(lambda: build(paths), 2, False),
            peer="the slower of decoding and extraction",
            peer_seconds=floor,
        )
    sizes = (
        np.random.default_rng(0).permutation(np.arange(200, 400)),
        np.random.default_rng(1).permutation(np.arange(200, 400)),
    )
    sources = run.pictures("vistex40") * 5
    mixed = [one[:h, :w] for one, h, w in zip(sources, *sizes)]
    same = run.once(lambda: build([one[:300, :300] for one in sources]))
    for cached in (dtcwt._bank, dtcwt._template, dwt._bank, dwt._template):
        cached.cache_clear()
    record(
        "index 200 different sizes",
        seconds=run.once(lambda: build(mixed)),
        peer="one size, as many pixels",
        peer_seconds=same,
    )

    index, labels = build(tiles), np.arange(len(tiles)) // 10
    index.save(folder / "i")
    stored = list((folder / "i").iterdir())
    reading = run.seconds(lambda: [path.read_bytes() for path in stored])
    record(
        "load 1,000",
        seconds=run.seconds(lambda: gpuret.Index.load(folder / "i", run.device)),
        peer="reading its files",
        peer_seconds=reading,
        bytes_each=row_bytes(index.features),
        disk_bytes_each=sum(path.stat().st_size for path in stored) // 1000,
    )
    record("one query in 1,000", seconds=run.seconds(lambda: index.search(tile_files[0])))
    record("100 queries in 1,000", seconds=run.once(lambda: index.search(tile_files[:100])))
    matrix = run.seconds(index.pairwise, 1 if "copula" in name else 3, False)
    record("pairwise 1,000", seconds=matrix, **_matrix_peer(run, index))
    record("knn 1,000", seconds=run.once(lambda: index.knn(16)), peer="pairwise", peer_seconds=matrix)
    record(
        "evaluate 1,000", seconds=run.once(lambda: gpuret.evaluate(index, labels)), peer="pairwise", peer_seconds=matrix
    )
    record("add 10 and save", seconds=run.once(lambda: index.add(tiles[:10]).save(folder / "i")))

    commands: dict[str, list[Any]] = {
        "index 1,000 tiles": ["index", tile_folder, "--method", name, "-o", folder / "c"],
        "search": ["search", folder / "c", tile_files[0]],
        "pairwise": ["pairwise", folder / "c", "-o", folder / "d.npy"],
        "knn": ["knn", folder / "c", "-k", 16, "-o", folder / "k.npz"],
        "evaluate": ["evaluate", folder / "c", "--labels", label_list(run, tile_files)],
    }
    record("command line", **{what: run.command(*arguments).seconds for what, arguments in commands.items()})


def _matrix_peer(run: Run, index: gpuret.Index) -> dict[str, Any]:
    name, x = index.method.name, next(iter(index.features.values()))
    if name == "signature":
        return {"peer": "torch.cdist", "peer_seconds": run.seconds(lambda: torch.cdist(x, x))}
    if name.endswith("wc"):
        metric: Any = "cityblock" if name == "wc" else "canberra"  # Canberra of x + 1/2 is d1
        shifted, weights = x.double().cpu().numpy() + 0.5, {} if name == "wc" else {"w": index.method.weights}  # type: ignore[union-attr]
        return {
            "peer": "SciPy cdist",
            "peer_seconds": run.seconds(lambda: cdist(shifted, shifted, metric, **weights), 2),
        }
    return {}


def methods(run: Run) -> None:
    tiles, photos = run.crops(1000), run.pictures("corel1k")[::5]
    folder = run.jpegs(tiles)
    for name in WITHOUT_WEIGHTS:
        _method(run, name, tiles, folder, photos)


def large_inputs(run: Run) -> None:
    sources = run.pictures("vistex40")
    big = run.jpegs(
        [np.tile(one, (8, 8, 1))[:h, :w] for one, (h, w) in zip(sources, [(1500, 2000), (3000, 4000), (4000, 2250)])]
    )
    many = run.jpegs(run.crops(20_000))
    for what, folder in (
        ("3 files of 3 to 12 megapixels", big),
        ("1,000 photos", run.data / "corel1k"),
        ("20,000 tiles", many),
    ):
        paths = sorted(folder.rglob("*.jpg"))
        decoding = run.once(lambda: decode_all(paths))
        for name in ("copula", "signature") if folder is many else ("copula", "signature", "gwc"):
            seconds = run.command("index", folder, "--method", name, "-o", stored := run.scratch()).seconds
            run.record(f"gpuret index, {what}", method=name, seconds=seconds, decoding_seconds=decoding)
            if folder is many:
                run.record(
                    "gpuret search, 20,000", method=name, seconds=run.command("search", stored, paths[0]).seconds
                )
                sampled = run.command("evaluate", stored, "--labels", label_list(run, paths), "--queries", 20).seconds
                run.record("gpuret evaluate --queries 20, 20,000", method=name, seconds=sampled)


def gabor(run: Run) -> None:
    import cv2

    bank, cuda = GaborBank(), run.device.type == "cuda"
    photos = np.stack([one for one in run.pictures("corel1k")[:60] if len(one) == 256][:24])
    gray = photos[..., 1].astype(np.float32)
    kernels, x = (
        [k.astype(np.float32) for s in range(3) for k in bank.kernels(s)],
        torch.tensor(gray, device=run.device),
    )
    theirs = run.seconds(lambda: [cv2.filter2D(one, -1, kernel).shape for one in gray for kernel in kernels])
    ours = run.seconds(lambda: [bank.responses(part, s).shape for part in x.split(24 if cuda else 2) for s in range(3)])
    run.record("Gabor bank, one photo", seconds=ours / 24, peer="OpenCV filter2D", peer_seconds=theirs / 24)
    batch = torch.tensor(photos, device=run.device).permute(0, 3, 1, 2).repeat(200 if cuda else 4, 1, 1, 1)
    run.record(
        "gwc features",
        images_per_second=len(batch) / run.seconds(lambda: gpuret.Index.build(batch, "gwc", device=run.device)),
    )
    method, features = (gpuret.GWC(), {"correlogram": torch.rand(16384 if cuda else 1024, 192, device=run.device)})
    run.record(
        "d1 kernel",
        pairs_per_second=len(features["correlogram"]) ** 2
        / run.seconds(lambda: method.distance.score(features, features)),
    )


def vector_search(run: Run) -> None:
    import faiss

    real = gpuret.Index.build(run.crops(2000), "signature", device="cpu").features["vector"]
    x = torch.nn.functional.normalize(
        real.repeat(50, 1) + 0.03 * torch.randn(100_000, 64, generator=torch.Generator().manual_seed(0))
    )
    engine, flat = (
        Engine(
            gpuret.Signature().distance, FeatureTable.of({"vector": x.to(run.device)}), Resources.choose(run.device)
        ),
        faiss.IndexFlatL2(64),
    )
    flat.add(x.numpy())
    ours = run.once(lambda: engine.search(None, Request(16)))
    run.record(
        "exact knn of 100,000 resampled signatures",
        seconds=ours,
        peer="faiss IndexFlatL2 on the CPU",
        peer_seconds=run.once(lambda: flat.search(x.numpy(), 17)),
    )


def tools(run: Run) -> None:
    files, folder = run.files("corel1k")[::5], run.scratch()
    run.record(
        "tune, 200 photos, 20 generations",
        seconds=run.once(lambda: gpuret.tune(files, "folder", generations=20, device=run.device)),
        command_line=run.command(
            "tune", *files, "--method", "gwc", "--labels", "folder", "--generations", 20, "-o", folder / "t.json"
        ).seconds,
    )
    run.record(
        "diagnose a photo",
        seconds=run.seconds(lambda: gpuret.diagnose(files[0], device=run.device)),
        command_line=run.command("diagnose", files[0], "-o", folder / "d.png").seconds,
    )


MEASURES = [start_up, methods, large_inputs, gabor, vector_search, tools]
