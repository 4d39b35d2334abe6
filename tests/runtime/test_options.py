"""`--set` reads a value by its option's annotation."""

from dataclasses import dataclass
from typing import Annotated, Literal

import pytest
from msgspec import Meta

import gpuret
from gpuret.methods import METHODS


@dataclass(frozen=True)
class Custom(gpuret.Weibull):
    name = "custom"

    title: str = ""
    note: str | None = "given"
    side: int | Literal["auto"] = 1
    size: str | int = ""
    gain: Annotated[float, Meta(gt=0, description="a factor")] = 1.0
    names: tuple[str, ...] = ()
    band: tuple[float, float] | None = None
    order: Literal[1, 2] = 1


@pytest.fixture(autouse=True)
def _registered(monkeypatch, tmp_path):
    monkeypatch.setitem(METHODS, Custom.name, Custom)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("title=2024", "2024"),
        ("title=off", "off"),
        ("title=[a, b]", "[a, b]"),
        ("note=null", None),
        ("note=1e3", "1e3"),
        ("side=64", 64),
        ("side=auto", "auto"),
        ("size=7", 7),
        ("size=large", "large"),
        ("gain=.5", 0.5),
        ("gain=2", 2.0),
        ("names=no", ("no",)),
        ("names=1, 2", ("1", "2")),
        ("band=(0,1e-1)", (0.0, 0.1)),
        ("order=2", 2),
        ("levels=1", (1,)),
        ("levels=[1,2]", (1, 2)),
        ("normalize=On", True),
    ],
)
def test_a_value_takes_its_options_type(setting, value, folder, cli):
    cli("index", folder, "-o", "i", "--method", "custom", "--set", setting)
    stored = getattr(gpuret.Index.load("i").method, setting.partition("=")[0])
    assert stored == value and type(stored) is type(value)
    cli("index", folder, "-o", "i", "--set", setting)  # the index names the method


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("levels=1,x", "levels='1,x' is not valid: 'x' is not a whole number"),
        ("gain=much", "'much' is not a number"),
        ("gain=-1", "gain=-1.0 is not valid"),
        ("normalize=maybe", "use one of true, on"),
        ("order=3", "use one of 1, 2"),
        ("band=1", "give 2 values"),
    ],
)
def test_a_wrong_value_is_refused_by_name(setting, message, folder, cli):
    assert message in cli("index", folder, "-o", "i", "--method", "custom", "--set", setting, status=2).err


def test_compare_reads_each_methods_own_types(folder, cli):
    command = "compare", folder, "--labels", "folder", "--methods", "custom,weibull", "--set", "custom.title=7"
    assert "custom" in cli(*command, "--set", "weibull.levels=1,2").out
    assert "not a whole number" in cli(*command, "--set", "weibull.levels=1.5", status=2).err
