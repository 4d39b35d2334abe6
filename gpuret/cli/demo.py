"""The main job in small, on a few pictures."""

from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from gpuret.cli.demo_tasks import save_picture, tasks_html, write_task_pictures
from gpuret.evaluation.metrics import Scores, evaluate
from gpuret.hits import Hits
from gpuret.index import Index
from gpuret.jobs.indexing import index_into
from gpuret.report.outputs import check_output, check_outside_indexes, has_mark, output_file
from gpuret.report.page import save_page
from gpuret.runtime.errors import StoreError
from gpuret.runtime.progress import log

# scikit-image's documentation gives each as CC0, public domain, or free of known restrictions.
PICTURES = ("brick.png", "grass.png", "gravel.png", "ihc.png", "hubble_deep_field.jpg", "chelsea.png", "coffee.png")
TILE = 128


def _write_pictures(folder: Path, overwrite: bool) -> list[str]:
    """Photographs from scikit-image if it is installed, and otherwise filtered noise. Returns their names."""
    if find_spec("skimage"):
        for name in PICTURES:
            with output_file(folder / name, overwrite=overwrite) as file:
                file.write(files("skimage").joinpath("data", name).read_bytes())
        return list(PICTURES)
    log.info("the pictures are synthetic; with scikit-image installed they are photographs")
    names, random = [f"synthetic{number}.png" for number in range(len(PICTURES))], np.random.default_rng(0)
    y, x = np.meshgrid(*[np.fft.fftfreq(4 * TILE)] * 2, indexing="ij")
    for name in names:
        (u, v), width = random.uniform(-0.1, 0.1, 2), random.uniform(0.01, 0.05)
        spectrum = np.fft.fft2(random.standard_normal((3, *x.shape))) / (1 + (np.hypot(x - u, y - v) / width) ** 3)
        noise = np.fft.ifft2(spectrum).real.T @ random.uniform(0.2, 1, (3, 3))
        pixels = random.uniform(90, 170, 3) + 35 * noise / noise.std()
        save_picture(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), folder / name, overwrite)
    return names


def run_demo(folder: Path, overwrite: bool = False, **resources: Any) -> tuple[Hits, Scores, Path, Path]:
    """Index, write the matrix, search, score, and run the tasks.

    Returns one search, the scores, the page of searches and the page of tasks.
    """
    check_outside_indexes(folder)
    if folder.exists() and any(folder.iterdir()) and not (overwrite or has_mark(folder / "README.txt")):
        raise StoreError(f"{folder} is not empty, nor an earlier demo; choose a new folder with -o, or add --overwrite")
    pictures = folder / "pictures"
    pictures.mkdir(parents=True, exist_ok=True)
    distances, page, tasks_page = (folder / name for name in ("distances.npy", "results.html", "tasks.html"))
    for path in (distances, distances.with_suffix(".keys.json"), page, tasks_page):
        check_output(path, overwrite=overwrite)
    with output_file(folder / "README.txt", text=True, overwrite=overwrite) as file:
        file.write("Made by gpuret demo. Any photographs come with scikit-image.\n")
    names = _write_pictures(pictures, overwrite)
    write_task_pictures(folder, paths := [pictures / name for name in names], overwrite)
    index_into(folder / "demo.idx", pictures, tile=TILE, **resources)
    index = Index.load(folder / "demo.idx", **resources)
    index.write_pairwise(distances, overwrite=overwrite)
    queries = [f"pictures/{name}#{TILE},{TILE}" for name in names]
    index.search_keys(queries, 7).save_html(page, overwrite)
    save_page(tasks_page, tasks_html(folder, paths, **resources), overwrite)
    return index.search_keys(queries[0], 5), evaluate(index, "source"), page, tasks_page
