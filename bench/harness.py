"""Timing, test data, and the record of a run."""

import json
import os
import platform
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from PIL import Image

import gpuret
from gpuret.runtime.cards import wait_for
from gpuret.runtime.device import Resources
from gpuret.runtime.tensors import Features
from gpuret.store.collection import Collection
from gpuret.store.rows import Change, RowTable

COLLECTIONS = {"vistex40": (128, "source"), "corel1k": (None, "folder"), "kth_tips_gray": (None, "folder")}
PACKAGES = (
    "torch",
    "triton",
    "numpy",
    "scipy",
    "pillow",
    "pytorch_wavelets",
    "faiss-cpu",
    "opencv-python-headless",
    "transformers",
)


def environment(device: torch.device) -> dict[str, Any]:
    described = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    processor = next(
        (line.split(":")[1].strip() for line in described if line.startswith("model name")), platform.processor()
    )
    return {
        "date": time.strftime("%Y-%m-%d"),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "processor": processor,
        "threads": torch.get_num_threads(),
        "memory_gb": round(psutil.virtual_memory().total / 1e9),
        "python": platform.python_version(),
        "gpuret": gpuret.__version__,
        **{name: found.version for name in PACKAGES for found in metadata.distributions(name=name)},
    }


@dataclass
class Run:
    device: torch.device
    data: Path
    output: Path
    scale: float = 1.0
    rows: list[dict[str, Any]] = field(default_factory=list)

    def record(self, what: str, **figures: Any) -> None:
        """`seconds` and `peer_seconds` together also give `speedup`."""
        if "seconds" in figures and "peer_seconds" in figures:
            figures["speedup"] = figures["peer_seconds"] / figures["seconds"]
        self.rows.append({"what": what} | {name: _rounded(value) for name, value in figures.items()})
        print(json.dumps(self.rows[-1])[:400], flush=True)

    def write(self, suite: str, measure: str) -> None:
        """Store the recorded rows in the suite's file, in place of the measure's earlier ones."""
        path = self.output / f"{suite}.json"
        results = json.loads(path.read_text()) if path.exists() else {}
        results[measure], self.rows = [environment(self.device), *self.rows], []
        parts = (f'"{name}": [\n  ' + ",\n  ".join(map(json.dumps, rows)) + "\n]" for name, rows in results.items())
        path.write_text("{" + ",\n".join(parts) + "}\n")

    def seconds(self, work: Callable[[], object], repeats: int = 3, warm: bool = True) -> float:
        """The fastest of some runs, waiting for the device each time."""
        times = []
        for _ in range(repeats + warm):
            began = time.perf_counter()
            work()
            wait_for(self.device)
            times.append(time.perf_counter() - began)
        return min(times[warm:])

    def once(self, work: Callable[[], object]) -> float:
        return self.seconds(work, 1, warm=False)

    def command(self, *arguments: object, launcher: tuple[str, ...] = (), **variables: str) -> "Finished":
        computes = arguments[0] not in ("--help", "info", "remove", "export", "import")
        device = ["--device", self.device.type] * computes
        return spawn([*launcher, "-m", "gpuret", *map(str, arguments), *device], **variables)

    def index(self, collection: str, method: Any) -> gpuret.Index:
        return gpuret.Index.build(self.data / collection, method, tile=COLLECTIONS[collection][0], device=self.device)

    def scores(self, collection: str, index: gpuret.Index, **options: Any) -> dict[str, float]:
        return brief(gpuret.evaluate(index, COLLECTIONS[collection][1], **options))

    def files(self, collection: str) -> list[Path]:
        return sorted(path for path in (self.data / collection).rglob("*") if path.suffix in (".png", ".jpg", ".ppm"))

    def pictures(self, collection: str) -> list[np.ndarray]:
        return [np.asarray(Image.open(path).convert("RGB")) for path in self.files(collection)]

    @cached_property
    def tiles(self) -> np.ndarray:
        """VisTex's 640, (N, 128, 128, 3)."""
        return (
            np.stack(self.pictures("vistex40")).reshape(-1, 4, 128, 4, 128, 3).swapaxes(2, 3).reshape(-1, 128, 128, 3)
        )

    def crops(self, count: int, side: int = 128) -> list[np.ndarray]:
        """Distinct random crops of the photos and the textures."""
        pool, random = self.pictures("corel1k") + self.pictures("vistex40") * 4, np.random.default_rng(0)
        chosen = (pool[i] for i in random.integers(len(pool), size=count))
        corners = ((one, *random.integers(np.subtract(one.shape[:2], side - 1))) for one in chosen)
        return [one[y : y + side, x : x + side] for one, y, x in corners]

    @cached_property
    def _scratch(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="gpuret-bench-")

    def scratch(self) -> Path:
        """A new empty folder, removed when the run ends."""
        return Path(tempfile.mkdtemp(dir=self._scratch.name))

    def jpegs(self, pictures: list[np.ndarray]) -> Path:
        folder = self.scratch()
        for number, picture in enumerate(pictures):
            Image.fromarray(picture).save(folder / f"{number:06}.jpg", quality=90)
        return folder

    def resampled(self, real: gpuret.Index, count: int) -> gpuret.Index:
        """A large index of real copula models, drawn with replacement, each subband's scale moved by about 10%."""
        random = torch.Generator().manual_seed(0)
        rows = torch.randint(len(real), (count,), generator=random)
        features: Features = {name: value.cpu()[rows] for name, value in real.features.items()}
        features["scale"] *= (0.1 * torch.randn(features["scale"].shape, generator=random)).exp()
        collection, numbers = Collection(real.settings), np.arange(count)
        names = [f"rows/{n:08}.jpg" for n in range(count)]
        collection.record(Change(RowTable.of(names, {}, {"file": numbers, "slot": numbers}, False)), features)
        return gpuret.Index(collection, Resources.choose(self.device))


@dataclass
class Finished:
    seconds: float
    peak_bytes: int
    printed: str


def spawn(arguments: list[str], **variables: str) -> Finished:
    """Run Python. Its resident size and its workers' are polled, since a child's own peak starts from its parent's."""
    with tempfile.TemporaryFile("w+") as log:
        began, peak, polls, workers = time.perf_counter(), 0, 0, []
        process = psutil.Popen([sys.executable, *arguments], env=os.environ | variables, stdout=log, stderr=log)
        while process.poll() is None:
            with suppress(psutil.Error):  # a process may end at any moment
                if polls % 50 == 0:
                    workers = process.children()
                polls += 1
                peak = max(peak, sum(one.memory_info().rss for one in (process, *workers) if one.is_running()))
            time.sleep(0.005)
        seconds = time.perf_counter() - began
        log.seek(0)
        if process.returncode:
            raise RuntimeError(log.read())
        return Finished(seconds, peak, log.read())


def brief(scores: Any) -> dict[str, float]:
    return {"rate": scores.retrieval_rate, "p_at_10": scores.precision_at_10, "mean_rank": scores.mean_rank}


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _rounded(one) for name, one in value.items()}
    if isinstance(value, list):
        return list(map(_rounded, value))
    return float(f"{value:.4g}") if isinstance(value, float | np.floating) else value
