"""The examples in the README and the docs run, and their links lead somewhere.

Blocks fenced as `python` or `sh` run in page order, in a folder that holds `pictures/`. A `text` block is what the
last command printed. Examples that need a cluster, a GPU, a download or the benchmark images are fenced as `shell`.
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


def _steady_words(table):
    """Without decimals and tiles' corners. Times vary from run to run, and distances and near ties between devices."""
    return re.sub(r"\d+\.\d+|#\d+,\d+", "", table).split()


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
            assert _steady_words(printed) == _steady_words(code)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
