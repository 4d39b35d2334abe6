"""Results as one self-contained HTML page: reports, made of sections, made of cards.

    sections = (Section(f"Group {n}", cards(shown, rows, notes), len(rows)) for n, (rows, notes) in ...)
    html = render([Report("Duplicates", "3 groups.", sections, total=3, noun="groups")])

Sections and cards may be generators. Only those that the page has room for are made, and it says how many are left.
"""

import base64
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from importlib.resources import files
from itertools import islice, repeat
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from gpuret.report.outputs import output_file
from gpuret.report.overlays import Overlay, class_colour
from gpuret.report.views import Shown
from gpuret.runtime.files import PathLike

SIDE = 128
LARGE_SIDE = 384
"""Of a card with an overlay, which counts as `LARGE_COST` pictures."""
LARGE_COST = 6
MAX_PICTURES = 1200
NOTEBOOK_PICTURES = 200
_DIRECTION_CONTROLS = re.compile("[\u202a-\u202e\u2066-\u2069]")  # spelt out, since they reverse the text after them


class Card(NamedTuple):
    """The picture at one position of `shown`, above a `note` in bold, its key, and any `detail`."""

    shown: Shown
    position: int
    note: str = ""
    detail: str = ""
    overlay: Overlay | None = None


class Section(NamedTuple):
    """Cards under a title. A `lead`, such as a query or the file to keep, stands apart on their left."""

    title: str
    cards: Iterable[Card]
    total: int = 0
    """How many cards there could be. If the section shows fewer, it says how many more there are."""
    text: str = ""
    lead: Card | None = None


class Report(NamedTuple):
    """The sections of one result."""

    title: str
    summary: str
    sections: Iterable[Section]
    total: int = 0
    """How many sections there could be. If the page shows fewer, it says how many more `noun` there are."""
    noun: str = "sections"
    table: Sequence[Sequence[str]] = ()
    """A header and rows, shown before the sections."""
    plot: Image.Image | None = None


def cards(shown: Shown, positions: Iterable[int], notes: Iterable[str] | None = None) -> Iterator[Card]:
    """A plain card for each position."""
    return (Card(shown, int(at), note) for at, note in zip(positions, repeat("") if notes is None else notes))


def render(reports: Sequence[Report], max_pictures: int = MAX_PICTURES, page: bool = True) -> str:
    """The reports as a page, or without `page` as a part for another page. They share `max_pictures` equally."""
    fitted = [(report, list(_fitting(report.sections, max_pictures // len(reports)))) for report in reports]
    every = [card for _, sections in fitted for one in sections for card in (one.lead, *one.cards) if card]
    pictures = _pictures(every)
    html: str = _template().render(
        reports=fitted,
        picture_of=lambda card: pictures[id(card.shown), _side(card)][card.position],
        data_uri=_data_uri,
        class_colour=class_colour,
        page=page,
        side=SIDE,
        large_side=LARGE_SIDE,
    )
    return _DIRECTION_CONTROLS.sub(lambda found: ascii(found[0])[1:-1], html)


def save_page(path: PathLike, html: str, overwrite: bool = False) -> None:
    """Write a page. Bytes of a name that are not UTF-8 are spelt out."""
    with output_file(path, overwrite=overwrite) as file:
        file.write(html.encode(errors="backslashreplace"))


def _side(card: Card) -> int:
    return LARGE_SIDE if card.overlay else SIDE


def _fitting(sections: Iterable[Section], room: int) -> Iterator[Section]:
    """The first sections, with lists of their first cards. Each section counts as one picture, besides its cards."""
    for section in sections:
        if room <= 0:
            return
        kept = []
        room -= 1
        for card in islice(section.cards, max(1, room)):
            kept.append(card)
            room -= LARGE_COST if card.overlay else 1
            if room <= 0:
                break
        yield section._replace(cards=kept)


def _pictures(every: list[Card]) -> dict[tuple[int, int], dict[int, tuple[str, str | None]]]:
    """The key and thumbnail at each position, by the identity of a `Shown` and a side. Each is drawn once."""
    wanted: dict[tuple[int, int], list[Card]] = {}
    for card in every:
        wanted.setdefault((id(card.shown), _side(card)), []).append(card)
    found = {}
    for (identity, side), some in wanted.items():
        shown, positions = some[0].shown, np.unique([card.position for card in some])
        thumbnails = map(_data_uri, shown.thumbnails(positions, side))
        found[identity, side] = dict(zip(positions.tolist(), zip(shown.keys_at(positions), thumbnails)))
    return found


def _data_uri(image: Image.Image | None) -> str | None:
    if image is None:
        return None
    buffer, kind = io.BytesIO(), "png" if image.mode == "RGBA" else "jpeg"
    image.save(buffer, kind, quality=82)
    return f"data:image/{kind};base64," + base64.b64encode(buffer.getvalue()).decode()


@cache
def _template() -> Any:
    from jinja2 import Environment

    text = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(text)
