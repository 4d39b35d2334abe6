"""Search results as one self-contained HTML page."""

import base64
import io
from importlib.resources import files

import numpy as np
from PIL import Image

from gpuret.report.views import Shown
from gpuret.runtime.errors import require

SIDE = 128
MAX_PICTURES = 50_000


def _data_uri(image: Image.Image | None) -> str | None:
    if image is None:
        return None
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=88)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def _cards(shown: Shown, positions: np.ndarray) -> list[tuple[str, str | None]]:
    distinct, which = np.unique(positions, return_inverse=True)
    cards = list(zip(shown.keys_at(distinct), map(_data_uri, shown.thumbnails(distinct, SIDE))))
    return [cards[i] for i in which.tolist()]


def gallery(
    queries: Shown, rows: Shown, bounds: np.ndarray, hits: np.ndarray, distances: np.ndarray, page: bool
) -> str:
    """The first queries, of which query i has the `hits` and `distances` from `bounds[i]` to `bounds[i + 1]`."""
    from jinja2 import Environment

    count = len(bounds) - 1
    require(
        count + bounds[-1] <= MAX_PICTURES, f"a page holds at most {MAX_PICTURES:,} pictures; use fewer queries or hits"
    )
    found = list(zip(_cards(rows, hits[: bounds[-1]]), distances[: bounds[-1]].tolist()))
    results = [
        (card, found[start:stop]) for card, start, stop in zip(_cards(queries, np.arange(count)), bounds, bounds[1:])
    ]
    template = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(
        files(__package__).joinpath("gallery.html").read_text(encoding="utf-8")
    )
    return template.render(results=results, hidden=len(queries) - count, page=page, side=SIDE)
