"""Search results as one self-contained HTML page."""

import base64
import io
from collections.abc import Iterable
from importlib.resources import files
from itertools import islice

from PIL import Image

from gpuret.ingest.thumbnails import Album
from gpuret.runtime.errors import require

SIDE = 128
MAX_PICTURES = 50_000


def _data_uri(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=88)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def gallery(
    results: Iterable[tuple[str, list[tuple[str, float]]]],
    total: int,
    queries: Album,
    hits: Album,
    max_queries: int | None,
    page: bool,
) -> str:
    from jinja2 import Environment

    shown, count = [], 0
    for query, found in islice(results, max_queries):
        count += 1 + len(found)
        require(count <= MAX_PICTURES, f"a page holds at most {MAX_PICTURES:,} pictures; use fewer queries or hits")
        shown.append((query, found))
    wanted = ((queries, [query for query, _ in shown]), (hits, [key for _, found in shown for key, _ in found]))
    query_pictures, hit_pictures = (
        {key: _data_uri(image) for key, image in album.thumbnails(keys, SIDE).items()} for album, keys in wanted
    )
    template = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(
        files(__package__).joinpath("gallery.html").read_text(encoding="utf-8")
    )
    return template.render(
        results=shown, hidden=total - len(shown), queries=query_pictures, hits=hit_pictures, page=page, side=SIDE
    )
