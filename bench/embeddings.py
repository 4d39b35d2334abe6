"""The networks beside transformers, imported vectors beside faiss, and the commands around them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

import gpuret
from bench.harness import COLLECTIONS, Run

MODEL = "facebook/dinov2-small"
K = 16


class _Files(Dataset[torch.Tensor]):
    def __init__(self, paths: list[Path], processor: Any) -> None:
        self.paths, self.processor = paths, processor

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.processor(Image.open(self.paths[index]).convert("RGB"), return_tensors="pt").pixel_values[0]


def _data_loader_loop(device: torch.device) -> Callable[[list[Path], int, int], torch.Tensor]:
    """The model card's calls, over a DataLoader with a given batch size and workers. A GPU runs them in float16."""
    from transformers import AutoImageProcessor, AutoModel

    dtype = torch.float16 if device.type == "cuda" else torch.float32
    processor, model = AutoImageProcessor.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL).to(device, dtype)

    @torch.inference_mode()
    def embed(paths: list[Path], batch: int, workers: int) -> torch.Tensor:
        loader = DataLoader(_Files(paths, processor), batch, num_workers=workers, pin_memory=device.type == "cuda")
        tokens = [model(pixel_values=x.to(device, dtype, non_blocking=True)).pooler_output for x in loader]
        return torch.nn.functional.normalize(torch.cat(tokens).float())

    return embed


def against_transformers(run: Run) -> None:
    """From files, beside the quickest of several DataLoader settings. Both have their model loaded."""
    embed, on_gpu, photos = _data_loader_loop(run.device), run.device.type == "cuda", run.pictures("corel1k")
    count = max(8, int((8000 if on_gpu else 200) * run.scale))
    large = [np.asarray(Image.fromarray(one).resize((4000, 3000))) for one in photos[:: -(-12000 // count)]]
    sets = {"10 tiles": run.crops(10), "tiles": run.crops(count), "photos": photos[:: max(1, 1000 // count)]}
    cores = torch.get_num_threads()
    choices = [(64, cores), (256, cores)] if on_gpu else [(4, 0), (8, 1), (8, cores), (32, cores)]
    for name, pictures in (sets | {"12-megapixel photos": large}).items():
        folder = run.jpegs(pictures)
        paths, built, theirs = sorted(folder.iterdir()), list[gpuret.Index](), list[torch.Tensor]()
        embed(paths[:4], 4, 0)
        peer = {choice: run.once(lambda: theirs.append(embed(paths, *choice))) for choice in choices}
        as_peer = gpuret.DINOv2(crop=True)
        seconds = run.seconds(lambda: built.append(gpuret.Index.build(folder, as_peer, device=run.device)), 2)
        k = min(10, len(paths) - 1)
        nearest = torch.cdist(theirs[-1].double(), theirs[-1].double()).fill_diagonal_(torch.inf).argsort(1)[:, :k]
        run.record(
            name,
            files=len(paths),
            seconds=seconds,
            peer_seconds=min(peer.values()),
            peer_batch_and_workers=min(peer, key=peer.__getitem__),
            largest_error=float((built[-1].features["vector"] - theirs[-1]).norm(dim=1).max()),
            same_neighbours=100
            * float((built[-1].knn(k).indices[..., None] == nearest[:, None]).any(2).float().mean()),
        )


def accuracy(run: Run) -> None:
    """One `compare` for each collection."""
    methods: list[Any] = ["copula", "signature", "dinov2", gpuret.DINOv2(crop=True), "hybrid"]
    for collection, (tile, labels) in COLLECTIONS.items():
        result = gpuret.compare(run.data / collection, labels, methods, tile=tile, device=run.device)
        for record in result.records():
            run.record(collection, **record, ms_each=1e3 * record["indexing_seconds"] / result.row_count)


def _embeddings(count: int, dims: int, seed: int) -> np.ndarray:
    """Points around 200 centres, whose spread falls off from axis to axis as that of real embeddings does."""
    centres, random = np.random.default_rng(0).standard_normal((200, dims)), np.random.default_rng(seed + 1)
    points = centres[random.integers(200, size=count)] + random.standard_normal((count, dims))
    return (points / np.sqrt(np.arange(1, dims + 1))).astype(np.float32)


def _share_exact(found: Any, queries: np.ndarray, x: np.ndarray) -> float:
    """The percent of the first 50 queries whose lists are those of float64 brute force, in order."""
    a, b = (torch.from_numpy(side).double() for side in (queries[:50], x))
    exact = torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist").argsort(dim=1, stable=True)[:, :K]
    return 100 * float((torch.as_tensor(found[:50]).cpu() == exact).all(1).float().mean())


def against_faiss(run: Run) -> None:
    """Exact search beside IndexFlatL2, which runs on the CPU. The indexes are built beforehand."""
    import faiss

    count = max(100, int(100_000 * run.scale))
    for dims, offset in [(64, 0), (128, 0), (384, 0), (384, 1000), (1024, 0)]:
        x, queries = (_embeddings(n, dims, seed) + offset for seed, n in enumerate((count, 2000)))
        cases = [("search", x, queries[:n]) for n in (2000, 100, 1)]
        for what, rows, asked in [*cases, ("search", x[::10], queries), ("knn", x[::3], x[::3])]:
            rows, asked = np.ascontiguousarray(rows), np.ascontiguousarray(asked)
            index, flat = gpuret.Index.from_vectors(rows, device=run.device), faiss.IndexFlatL2(dims)
            flat.add(rows)
            ours, theirs = list[torch.Tensor](), list[np.ndarray]()
            repeats = 9 if len(asked) <= 100 else 2
            search = (lambda: index.knn(K - 1)) if what == "knn" else (lambda: index.search(asked, K))
            seconds = run.seconds(lambda: ours.append(search().indices.cpu()), repeats)
            peer = run.seconds(lambda: theirs.append(flat.search(asked, K)[1]), repeats, warm=False)
            found = torch.cat([torch.arange(len(rows))[:, None], ours[-1]], 1) if what == "knn" else ours[-1]
            exact = {"exact": _share_exact(found, asked, rows), "peer_exact": _share_exact(theirs[-1], asked, rows)}
            sizes = {"queries": len(asked), "rows": len(rows), "dims": dims, "offset": offset}
            run.record(what, **sizes, seconds=seconds, peer_seconds=peer, **exact)


def importing(run: Run) -> None:
    """`import` and what follows it, from Python and as commands."""
    for count, dims in [(1000, 384), (int(1_000_000 * run.scale), 128), (int(200_000 * run.scale), 1024)]:
        folder, x = run.scratch(), _embeddings(count, dims, 0)
        np.save(vectors := folder / "x.npy", x)
        np.save(queries := folder / "q.npy", x[:100] + 0.01)
        (keys := folder / "keys.txt").write_text("".join(f"photos/{n:08}.jpg\n" for n in range(count)))
        for distance in ("euclidean", "cosine"):
            stored, arguments = folder / distance, ["--keys", keys, "--distance", distance]
            index = gpuret.Index.from_vectors(x, distance=distance, device=run.device)
            run.record(
                distance,
                rows=count,
                dims=dims,
                from_vectors=run.seconds(lambda: gpuret.Index.from_vectors(x, None, distance, device=run.device), 1),
                search_100=run.seconds(lambda: index.search(queries), 2),
                import_vectors=run.once(lambda: gpuret.import_vectors(f"{stored}2", vectors, keys, distance)),
                import_command=run.command("import", vectors, *arguments, "-o", stored).seconds,
                search_command=run.command("search", stored, queries).seconds,
            )


def commands(run: Run) -> None:
    """The networks and `compare`, from Python and from a cold start."""
    for count in (10, max(20, int(500 * run.scale))):
        folder = run.jpegs(run.crops(count))
        query = next(folder.iterdir())
        for method in ("dinov2", "hybrid"):
            stored = run.scratch()
            command = run.command("index", folder, "--method", method, "-o", stored).seconds
            index = gpuret.Index.load(stored, run.device)
            run.record(
                method,
                tiles=count,
                one_query=run.seconds(lambda: index.search(query)),
                build=run.once(lambda: gpuret.Index.build(folder, method, device=run.device)),
                index_command=command,
                search_command=run.command("search", stored, query).seconds,
            )
    for collection, tile in [("vistex40", 256), ("vistex40", 128), ("corel1k", None)]:
        source, labels = run.data / collection, COLLECTIONS[collection][1]
        results, tiling = list[Any](), ["--tile", tile] if tile else []
        seconds = run.once(lambda: results.append(gpuret.compare(source, labels, tile=tile, device=run.device)))
        apart = run.once(
            lambda: [
                gpuret.evaluate(gpuret.Index.build(source, name, tile=tile, device=run.device), labels)
                for name in results[0].entries
            ]
        )
        command = run.command("compare", source, "--labels", labels, *tiling, "--plot", run.scratch() / "p.png").seconds
        run.record("compare", rows=results[0].row_count, seconds=seconds, one_by_one=apart, command=command)


MEASURES = [against_transformers, accuracy, against_faiss, importing, commands]
