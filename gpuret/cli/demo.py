"""The main job in small, on pictures that come with scikit-image."""

from importlib.resources import files
from pathlib import Path
from typing import Any

from gpuret.evaluation.metrics import Scores, evaluate
from gpuret.hits import Hits
from gpuret.index import Index
from gpuret.jobs.indexing import index_into
from gpuret.runtime.errors import StoreError

# scikit-image's documentation gives each as CC0, public domain, or free of known restrictions.
PICTURES = ("brick.png", "grass.png", "gravel.png", "ihc.png", "hubble_deep_field.jpg", "chelsea.png", "coffee.png")
TILE = 128
_MARK = "README.txt"
_NOTE = "Made by gpuret demo, from pictures that come with scikit-image.\n"


def run_demo(folder: Path, **resources: Any) -> tuple[Hits, Scores, Path]:
    """Index, write the matrix, search and score. Returns one search, the scores, and a page of results."""
    mark = folder / _MARK
    if folder.exists() and any(folder.iterdir()) and not (mark.is_file() and mark.read_bytes() == _NOTE.encode()):
        raise StoreError(f"{folder} is not empty; choose a new folder with -o")
    pictures = folder / "pictures"
    pictures.mkdir(parents=True, exist_ok=True)
    mark.write_bytes(_NOTE.encode())
    for name in PICTURES:
        if not (pictures / name).exists():
            (pictures / name).write_bytes(files("skimage").joinpath("data", name).read_bytes())
    index_into(folder / "demo.idx", pictures, tile=TILE, **resources)
    index = Index.load(folder / "demo.idx", **resources)
    index.write_pairwise(folder / "distances.npy")
    queries = [f"pictures/{name}#{TILE},{TILE}" for name in PICTURES]
    index.search_keys(queries, 7).save_html(page := folder / "results.html")
    return index.search_keys(queries[0], 5), evaluate(index, "source"), page
