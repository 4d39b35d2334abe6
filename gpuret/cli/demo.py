"""The main job in small, on a few pictures."""

from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from gpuret.cli.demo_tasks import write_tasks_page
from gpuret.evaluation.metrics import Scores, evaluate
from gpuret.hits import Hits
from gpuret.index import Index
from gpuret.jobs.indexing import index_into
from gpuret.report.outputs import check_outside_indexes
from gpuret.runtime.errors import StoreError
from gpuret.runtime.progress import log

# scikit-image's documentation gives each as CC0, public domain, or free of known restrictions.
PICTURES = ("brick.png", "grass.png", "gravel.png", "ihc.png", "hubble_deep_field.jpg", "chelsea.png", "coffee.png")
TILE = 128
_MARK = "README.txt"
_NOTE = b"Made by gpuret demo"


def _write_pictures(folder: Path) -> list[str]:
    """Photographs from scikit-image if it is installed, and otherwise filtered noise. Returns their names."""
    if find_spec("skimage"):
        for name in PICTURES:
            if not (folder / name).exists():
                (folder / name).write_bytes(files("skimage").joinpath("data", name).read_bytes())
        return list(PICTURES)
    log.info("the pictures are synthetic; with scikit-image installed they are photographs")
    names, random = [f"synthetic{number}.png" for number in range(len(PICTURES))], np.random.default_rng(0)
    y, x = np.meshgrid(*[np.fft.fftfreq(4 * TILE)] * 2, indexing="ij")
    for name in names:
        (u, v), width = random.uniform(-0.1, 0.1, 2), random.uniform(0.01, 0.05)
        spectrum = np.fft.fft2(random.standard_normal((3, *x.shape))) / (1 + (np.hypot(x - u, y - v) / width) ** 3)
        noise = np.fft.ifft2(spectrum).real.T @ random.uniform(0.2, 1, (3, 3))
        pixels = random.uniform(90, 170, 3) + 35 * noise / noise.std()
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / name)
    return names


def run_demo(folder: Path, **resources: Any) -> tuple[Hits, Scores, Path, Path]:
    """Index, write the matrix, search, score, and run the tasks.

    Returns one search, the scores, the page of searches and the page of tasks.
    """
    check_outside_indexes(folder)
    mark = folder / _MARK
    if folder.exists() and any(folder.iterdir()) and not (mark.is_file() and mark.read_bytes().startswith(_NOTE)):
        raise StoreError(f"{folder} is not empty; choose a new folder with -o")
    pictures = folder / "pictures"
    pictures.mkdir(parents=True, exist_ok=True)
    mark.write_bytes(_NOTE + b". Any photographs come with scikit-image.\n")
    names = _write_pictures(pictures)
    index_into(folder / "demo.idx", pictures, tile=TILE, **resources)
    index = Index.load(folder / "demo.idx", **resources)
    index.write_pairwise(folder / "distances.npy")
    queries = [f"pictures/{name}#{TILE},{TILE}" for name in names]
    index.search_keys(queries, 7).save_html(page := folder / "results.html")
    tasks_page = write_tasks_page(folder, [pictures / name for name in names], **resources)
    return index.search_keys(queries[0], 5), evaluate(index, "source"), page, tasks_page
