"""The way from files to stored rows, beside a plain pool of decoding processes as the floor."""

import json
import os
import subprocess
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import torch
from torch import Tensor

import gpuret
from bench.harness import Run, spawn
from gpuret.methods import METHODS
from gpuret.methods.base import ClosedForm, Method
from gpuret.runtime.limits import usable_cores
from gpuret.runtime.tensors import Features, spans
from gpuret.store.calibration import SEGMENT_ROWS
from gpuret.store.folder import Folder
from gpuret.store.manifest import Calibration, Shard, Table, Vectors, token
from gpuret.store.rows import Change, RowTable

_DECODER = """
import os, sys, imagecodecs
folder, first, step = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
for name in os.listdir(folder)[first::step]:
    with open(os.path.join(folder, name), "rb", buffering=0) as file:
        imagecodecs.jpeg8_decode(file.read())
"""
_OPENER = """
import json, sys, time, psutil, gpuret
gpuret.Index.load(sys.argv[1], "cpu").search(sys.argv[3])
before, began = psutil.Process().memory_info().rss, time.perf_counter()
index = gpuret.Index.load(sys.argv[2], "cpu")
opened = time.perf_counter()
assert index.search(sys.argv[3]).keys
print(json.dumps([opened - began, time.perf_counter() - opened, before, psutil.Process().memory_info().rss]))
"""


@dataclass(frozen=True)
class Free(ClosedForm, Method):
    """A method that costs nothing, so that all that is left is the way to it and from it."""

    name = "free"
    min_side = 8

    def extract(self, pixels: Tensor) -> Features:
        return {"corner": pixels[:, 0, :, 0, 0]}

    def formula(self, a: Features, b: Features) -> Tensor:
        return (a["corner"] - b["corner"]).abs().sum(-1)


def linked(run: Run, originals: Path, count: int) -> Path:
    """A folder of `count` JPEG files, which are hard links to fewer."""
    folder, paths = run.scratch(), sorted(originals.iterdir())
    for number in range(count):
        os.link(paths[number % len(paths)], folder / f"{number:07}.jpg")
    return folder


def plain_pool(folder: Path, size: int) -> None:
    """Decode a folder in `size` processes, and keep nothing."""
    commands = [[sys.executable, "-c", _DECODER, str(folder), str(first), str(size)] for first in range(size)]
    processes = [subprocess.Popen(command, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"}) for command in commands]
    statuses = [process.wait() for process in processes]
    assert not any(statuses)


def main_process_time(run: Run, tiles: Path) -> None:
    """CPU time of all the main process's threads for one file, beside that of reading and decoding one."""
    paths = sorted(tiles.iterdir())

    def cpu_seconds(work: Any) -> float:
        began = time.process_time()
        work()
        return time.process_time() - began

    def decode() -> None:
        for path in paths[:2000]:
            with open(path, "rb", buffering=0) as file:
                imagecodecs.jpeg8_decode(file.read())

    decoding = min(cpu_seconds(decode) for _ in range(3)) / len(paths[:2000])
    options: dict[str, Any] = {"method": "free", "workers": 2, "device": run.device}
    jobs = {
        "Index.build": lambda: gpuret.Index.build(tiles, **options),
        "index_into": lambda: gpuret.index_into(run.scratch(), tiles, **options),
    }
    METHODS[Free.name] = Free
    try:
        for name, job in jobs.items():
            each = min(cpu_seconds(job) for _ in range(3)) / len(paths)
            run.record(
                "the main process's CPU time for a file, a free method, two workers",
                through=name,
                files=len(paths),
                microseconds=1e6 * each,
                decoding_microseconds=1e6 * decoding,
                share_of_decoding=each / decoding,
                seconds=run.seconds(job, 2, warm=False),
                peer="a plain pool of two decoding processes",
                peer_seconds=run.seconds(lambda: plain_pool(tiles, 2), 2, warm=False),
            )
    finally:
        del METHODS[Free.name]


def overhead(run: Run) -> None:
    main_process_time(run, linked(run, run.jpegs(run.crops(4000)), max(8, int(50_000 * run.scale))))


def containers(run: Run) -> None:
    """The same tiles as files, in tar shards, and as one scan, with the cheapest method."""
    import tifffile

    crops = run.crops(4000)
    files, shards, scan = linked(run, run.jpegs(crops), 20_000), run.scratch(), run.scratch() / "scan.tif"
    paths = sorted(files.iterdir())
    for span in spans(len(paths), 2000):
        with tarfile.open(shards / f"{span.start:07}.tar", "w", dereference=True) as archive:
            for path in paths[span.start : span.stop]:
                archive.add(path, path.name)
    mosaic = np.stack(crops * 5).reshape(160, 125, 128, 128, 3).swapaxes(1, 2).reshape(160 * 128, 125 * 128, 3)
    tifffile.imwrite(scan, mosaic, tile=(256, 256), compression="jpeg")
    del mosaic
    for what, source, tile in (("files", files, None), ("ten tar shards", shards, None), ("one TIFF", scan, 128)):
        began = time.process_time()
        seconds = run.once(lambda: gpuret.index_into(run.scratch(), source, method="wc", tile=tile, device=run.device))
        run.record("20,000 tiles, wc", source=what, seconds=seconds, main_cpu_seconds=time.process_time() - began)
    gpuret.index_into(stored := run.scratch(), files, method="wc", device=run.device)
    run.record("20,000 unchanged files again", seconds=run.seconds(lambda: gpuret.index_into(stored, files), 2))


def two_jobs(run: Run) -> None:
    tiles = run.jpegs(run.crops(4000))
    for name in ("copula", "signature"):

        def job(_: object = None) -> None:
            run.command("index", tiles, "--method", name, "-o", run.scratch())

        with ThreadPoolExecutor(2) as pool:
            one, two = run.once(job), run.once(lambda: list(pool.map(job, range(2))))
        run.record(
            "gpuret index of 4,000 tiles", method=name, cores=usable_cores(), one=one, two_at_once=two, ratio=two / one
        )


def ten_million(run: Run) -> None:
    """The row table and the vectors are real files. The statistics, which opening never reads, are one shard linked."""
    tiles, small, folder = run.jpegs(run.crops(3000)), Folder(run.scratch()), Folder(run.scratch())
    real = gpuret.Index.build(tiles, "signature", device="cpu")
    real.save(small.path)
    manifest = small.manifest()
    shard, stored = manifest.shards[0], manifest.calibration
    assert shard.rows and stored
    count = -(-int(10**7 * run.scale) // shard.rows) * shard.rows
    with folder.writing():
        fields = shard.size, shard.checksum, shard.change_checksum, shard.rows, shard.version
        manifest.shards = [Shard(f"{token()}.safetensors", *fields) for _ in range(count // shard.rows)]
        for blob, original in (*((one, shard) for one in manifest.shards), (stored, stored)):
            os.link(small.path / original.file, folder.path / blob.file)
        numbers, vectors = np.arange(count), []
        names = [f"pictures/{n // 10_000:04}/{n:08}.jpg" for n in range(count)]
        table = RowTable.of(names, {}, {"file": numbers, "slot": numbers}, False)
        manifest.table = Table(*folder.write_table(Change(table)), len(manifest.shards))
        del names, table
        for span in spans(count, SEGMENT_ROWS):
            x = real.features["vector"][torch.randint(len(real), (len(span),))]
            vectors.append(Vectors(*folder.write_tensors({"vector": x + 0.03 * torch.randn_like(x)}), len(span)))
        manifest.calibration = Calibration(
            stored.file, stored.size, stored.checksum, count, stored.version, tuple(vectors)
        )
        folder.commit(manifest)
    done = spawn(["-c", _OPENER, str(small.path), str(folder.path), str(next(tiles.iterdir()))])
    opening, query, before, after = json.loads(done.printed.splitlines()[-1])
    run.record(
        "opening resampled signature rows from the page cache, and one query",
        rows=count,
        open_seconds=opening,
        query_seconds=query,
        resident_bytes_a_row_beside_features=(after - before) / count - 256,
        peak_bytes_a_row_beside_features=(done.peak_bytes - before) / count - 256,
        table_bytes_a_row=manifest.table.size / count,
    )


MEASURES = [overhead, containers, two_jobs, ten_million]
