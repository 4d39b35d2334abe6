"""Remote sources on loopback: tar shards from an S3 server beside the disk, and single files with latency."""

import io
import os
import shutil
import subprocess
import sys
import tarfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
import psutil
from PIL import Image
from torch.utils.data import DataLoader, Dataset

import gpuret
from bench.harness import Run
from bench.ingest import Free, linked
from bench.servers import SeaweedFS
from gpuret.methods import METHODS
from gpuret.runtime.limits import usable_cores
from gpuret.runtime.tensors import spans

LATENCY = 0.05


class _Fetched(Dataset[np.ndarray]):
    """The peer: each picture is fetched by fsspec and decoded by Pillow."""

    def __init__(self, urls: list[str]) -> None:
        self._urls = urls

    def __len__(self) -> int:
        return len(self._urls)

    def __getitem__(self, number: int) -> np.ndarray:
        data = fsspec.filesystem("http").cat_file(self._urls[number])
        return np.array(Image.open(io.BytesIO(data)))


@contextmanager
def _free_method() -> Iterator[None]:
    METHODS[Free.name] = Free
    try:
        yield
    finally:
        del METHODS[Free.name]


@contextmanager
def _s3(run: Run) -> Iterator[SeaweedFS]:
    server, before = SeaweedFS(run.scratch()), dict(os.environ)
    os.environ.update(server.environment)
    try:
        yield server
    finally:
        server.stop()
        os.environ.clear()
        os.environ.update(before)


def _indexing(run: Run, source: Any, method: str) -> Any:
    return lambda: gpuret.index_into(run.scratch(), source, method=method, device=run.device)


def shards(run: Run) -> None:
    """The server runs on the same cores, so its CPU time, shared among them, is taken off."""
    if not shutil.which("weed"):
        print("SeaweedFS is not installed, so S3 is not measured", file=sys.stderr)
        return
    folder, files = run.scratch(), linked(run, run.jpegs(run.crops(4000)), max(8, int(20_000 * run.scale)))
    paths = sorted(files.iterdir())
    for span in spans(len(paths), 2000):
        with tarfile.open(folder / f"{span.start:07}.tar", "w", dereference=True) as archive:
            for path in paths[span.start : span.stop]:
                archive.add(path, path.name)
    with _s3(run) as server, _free_method():
        for shard in folder.iterdir():
            server.files().put_file(str(shard), f"data/shards/{shard.name}")
        process = psutil.Process(server.process.pid)
        for method in ("wc", "free"):
            local, remote = [], []
            for _ in range(3):
                local.append(run.once(_indexing(run, folder, method)))
                before = sum(process.cpu_times()[:2])
                seconds = run.once(_indexing(run, "s3://data/shards/", method))
                remote.append((seconds, sum(process.cpu_times()[:2]) - before))
            seconds, serving = min(remote)
            run.record(
                "tiles in tar shards, from S3",
                tiles=len(paths),
                method=method,
                seconds=seconds,
                server_cpu_seconds=serving,
                disk_seconds=min(local),
                share_of_disk_speed=min(local) / (seconds - serving / usable_cores()),
            )


def single_files(run: Run) -> None:
    """A list of URLs, on a web server in a process of its own that delays every reply."""
    folder = linked(run, run.jpegs(run.crops(4000)), max(8, int(20_000 * run.scale)))
    command = [sys.executable, str(Path(__file__).with_name("servers.py")), str(folder), str(LATENCY)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server, _free_method():
        assert server.stdout
        start = server.stdout.readline().strip()
        urls = [f"{start}/{name}" for name in sorted(os.listdir(folder))]
        (listed := run.scratch() / "urls.txt").write_text("\n".join(urls))
        seconds, peers = run.seconds(_indexing(run, listed, "free"), 2, warm=False), {}
        warnings.filterwarnings("ignore", "This DataLoader will create")  # its workers mostly wait
        for workers in (8, 32, 64) if run.scale >= 1 else (1,):
            some = urls[: 160 * workers]
            loader = DataLoader(_Fetched(some), batch_size=16, num_workers=workers, collate_fn=len)  # type: ignore[arg-type]
            peers[workers] = len(some) / run.once(lambda: sum(loader))
        gpuret.index_into(stored := run.scratch(), listed, method="free", device=run.device)
        run.record(
            "single files at 50 ms a request, a free method",
            files=len(urls),
            per_second=len(urls) / seconds,
            peer="a DataLoader over fsspec",
            peer_per_second=max(peers.values()),
            peer_workers=max(peers, key=peers.__getitem__),
            unchanged_per_second=len(urls) / run.once(lambda: gpuret.index_into(stored, listed)),
        )


MEASURES = [shards, single_files]
