"""The examples in the README and the docs run, and their links lead somewhere.

Blocks fenced as `python` or `sh` run in page order, in a folder that holds `pictures/`. A `text` block is what the
last command printed, with its figures to a tolerance. Examples that need a cluster, a GPU, a download or the benchmark
images are fenced as `shell`.
"""

import re
import shlex
from pathlib import Path

import pytest

from gpuret.methods import METHODS
from tests.pictures import write_folder

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```(python|sh|text)\n(.*?)^```", re.MULTILINE | re.DOTALL)
TOLERANCE = 0.01


def _cells(printed):
    """The cells of a table, with each decimal as a number. A column of seconds is left out, and so are tiles' corners.

    Devices differ in their last digits, and so in which of two nearly tied tiles comes first.
    """
    lines = [re.split(r"\s{2,}", line.strip()) for line in re.sub(r"#\d+,\d+", "", printed).splitlines()]
    timed = [number for number, heading in enumerate(lines[0]) if heading.endswith(" s")]
    cells = [cell for line in lines for number, cell in enumerate(line) if number not in timed]
    return [float(cell) if re.fullmatch(r"\d+\.\d+", cell) else cell for cell in cells]


def _expected(documented):
    return [pytest.approx(cell, rel=TOLERANCE) if isinstance(cell, float) else cell for cell in _cells(documented)]


@pytest.mark.parametrize(
    ("printed", "agrees"),
    [("a.png#0,64  0.501  9.99", True), ("a.png#0,0  0.55  0.10", False), ("b.png#0,0  0.5  0.10", False)],
)
def test_figures_are_compared_to_a_tolerance(printed, agrees):
    header = "key  distance  index s\n"
    assert (_cells(header + printed) == _expected(header + "a.png#0,0  0.5  0.10")) == agrees


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[] if page.name == "README.md" else pytest.mark.slow)
        for page in PAGES
        if EXAMPLE.search(page.read_text("utf-8"))
    ],
)
def test_examples_run(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gpuret.methods.METHODS", dict(METHODS))  # an example registers a method
    write_folder(tmp_path / "pictures", 3, 6, height=128, width=256)
    names = {"__name__": __name__}
    for language, code in EXAMPLE.findall(page.read_text("utf-8")):
        if language == "python":
            exec(code, names)
        elif language == "sh":
            for program, *arguments in (shlex.split(line, comments=True) for line in code.splitlines()):
                if program == "cd":
                    monkeypatch.chdir(*arguments)
                    continue
                assert program == "gpuret"
                printed = cli(*arguments).out
        else:
            assert _cells(printed) == _expected(code)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
