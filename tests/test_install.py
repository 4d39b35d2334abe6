"""`run` installs no package in a version that is newer than the tests have passed with."""

import tomllib
from itertools import chain
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]


def test_every_dependency_but_torch_has_a_cap_within_its_range():
    lines = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]
    caps = [(one.name, cap) for one in map(Requirement, lines) for cap in one.specifier]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for wanted in map(Requirement, chain(project["dependencies"], *project["optional-dependencies"].values())):
        own = [cap for name, cap in caps if name == canonicalize_name(wanted.name)]
        assert bool(own) == (wanted.name not in ("torch", "triton", "gpuret")), wanted
        assert all(cap.operator == "<=" and cap.version in wanted.specifier for cap in own), wanted
