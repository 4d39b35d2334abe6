"""Large indexes: shortlists, ranks, memory, and a million rows."""

import re
from typing import Any

import numpy as np
from PIL import Image

import gpuret
from bench.harness import Run
from gpuret.runtime.tensors import row_bytes


def shortlist(run: Run) -> None:
    index = gpuret.Index.build(run.crops(50_000), device=run.device)
    rows = list(range(0, len(index), 200))
    found: list[gpuret.Hits] = []
    keys = [index.keys[row] for row in rows]
    index.search_keys(keys[0])
    # The whole exact graph scores each unordered pair once.
    exact = run.once(lambda: found.append(index.search_keys(keys, 17))) / len(rows) * len(index) / 2
    truth = found[0].indices
    for size in (64, 128):
        seconds = run.once(lambda: found.append(index.to(run.device).knn(16, shortlist=size)))
        recall = (found[-1].indices[rows, :, None] == truth[:, None]).any(2).float().mean()
        run.record(
            "knn of 50,000 real crops",
            shortlist=size,
            recall_percent=100 * float(recall),
            seconds=seconds,
            peer="exact, scaled from 250 queries",
            peer_seconds=exact,
        )


def million(run: Run) -> None:
    crops, folder = run.crops(3001), run.scratch()
    real = gpuret.Index.build(crops[1:], device=run.device)
    run.resampled(real, 10**6).save(folder)
    loaded: list[gpuret.Index] = []
    opening = run.once(lambda: loaded.append(gpuret.Index.load(folder, run.device)))
    index = loaded[0]
    cold = run.once(lambda: index.search(crops[0], 16, shortlist=128))
    warm = run.seconds(lambda: index.search(crops[0], 16, shortlist=128))
    size = sum(path.stat().st_size for path in folder.iterdir()) / len(index)
    run.record(
        "a million resampled copula rows",
        open_seconds=opening,
        first_query_seconds=cold,
        warm_query_seconds=warm,
        disk_bytes_each=size,
    )
    if run.device.type == "cuda":
        run.record("knn of a million, shortlist 128", seconds=run.once(lambda: index.knn(16, shortlist=128)))
        smaller = run.resampled(real, 10**5)
        run.record("exact knn of 100,000", seconds=run.once(lambda: smaller.knn(16)))


def ranks(run: Run) -> None:
    """Start-up is the same command on two pictures."""
    files, few = run.jpegs(run.crops(5000)), run.jpegs(run.crops(2))
    stored, tiny = run.scratch(), run.scratch()
    gpuret.Index.build(sorted(files.iterdir())[:1536], device=run.device).save(stored)
    gpuret.Index.build(few, device=run.device).save(tiny)

    def launch(count: int, command: Any, source: Any, *rest: Any) -> float:
        launcher = (
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={count}",
        )
        output = run.scratch() / {"index": "i", "pairwise": "d.npy", "knn": "k.npz"}[command]
        return run.command(
            command, source, "-o", output, *rest, launcher=launcher, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo"
        ).seconds

    for command, large, small, *rest in [
        ("index", files, few),
        ("pairwise", stored, tiny),
        ("knn", stored, tiny, "-k", "16"),
    ]:
        one, two = (launch(count, command, large, *rest) - launch(count, command, small, *rest) for count in (1, 2))
        run.record(
            f"{command}, two ranks of one thread, start-up aside", seconds=two, peer="one rank", peer_seconds=one
        )


def peak_memory(run: Run) -> None:
    """Above the same command on a few rows, which is the size of the libraries."""
    for method, sizes in (("copula", (300, 3000)), ("signature", (3000, 30_000))):
        crops, peaks = run.crops(sizes[1], 32 if method == "signature" else 64), dict[Any, int]()
        for count in (8, *sizes):
            index, folder = gpuret.Index.build(crops[:count], method, device=run.device), run.scratch()
            index.save(folder / "i")
            for command, *rest in (["knn", "-k", "16", "-o", folder / "k.npz"], ["pairwise", "-o", folder / "d.npy"]):
                peak = run.command(command, folder / "i", *rest, "--memory", "128M").peak_bytes
                if extra := peak - peaks.setdefault(command, peak):
                    run.record(
                        f"peak memory of {command}, --memory 128M",
                        method=method,
                        rows=count,
                        extra_mib=extra / 2**20,
                        features_mib=count * row_bytes(index.features) / 2**20,
                    )
            (folder / "d.npy").unlink()


def linear_indexing(run: Run) -> None:
    crops = run.crops(20_000)
    for count in (2000, 20_000):
        done = run.command("index", run.jpegs(crops[:count]), "-o", run.scratch())
        run.record(
            "indexing JPEG files",
            files=count,
            seconds_after_start_up=float(re.findall(r"([\d.]+) s$", done.printed)[0]),
            peak_mib=done.peak_bytes / 2**20,
        )


def large_files(run: Run) -> None:
    import tifffile

    folder, texture = run.scratch(), run.pictures("vistex40")[0]
    Image.fromarray(texture).save(folder / "small.png")
    Image.fromarray(np.tile(texture, (12, 16, 1))).save(folder / "photo.jpg")
    scan = np.tile(texture, (40, 40, 1))[:20_000, :20_000]
    tifffile.imwrite(folder / "scan.tif", scan, compression="zstd", tile=(512, 512))
    Image.fromarray(scan[..., 1]).save(folder / "scan.png", compress_level=1)
    del scan
    base = run.command("index", folder / "small.png", "-o", run.scratch()).peak_bytes
    for name, *options in [
        ("photo.jpg", "--memory", "1G"),
        ("scan.tif", "--tile", "512", "--memory", "512M"),
        ("scan.png", "--tile", "512", "--memory", "1G"),
    ]:
        done = run.command("index", folder / name, "-o", run.scratch(), *options)
        what = (
            "a 50-megapixel JPEG"
            if name == "photo.jpg"
            else f"a 20,000 x 20,000 {'RGB TIFF' if 'tif' in name else 'gray PNG'}"
        )
        run.record(what, options=" ".join(options), seconds=done.seconds, extra_mib=(done.peak_bytes - base) / 2**20)


MEASURES = [shortlist, million, ranks, peak_memory, linear_indexing, large_files]
