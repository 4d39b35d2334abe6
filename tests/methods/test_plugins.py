"""A method from another package, installed from a wheel."""

import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import gpuret
from gpuret.methods.plugins import load_plugin
from gpuret.store.folder import Folder
from tests.pictures import assert_close, texture

SOURCE = """
from dataclasses import dataclass
from gpuret.methods.base import Calibrated, Cosine, Euclidean, Method

@dataclass(frozen=True)
class Spread(Method):
    name = "spread"
    min_side = 8
    distance = Cosine()
    power: float = 1.0

    def extract(self, pixels):
        return {"vector": pixels.diff(dim=4).std((1, 3, 4)) ** self.power}

@dataclass(frozen=True)
class Centred(Calibrated):
    name = "centred"
    min_side = 8
    calibration_rows = 100
    distance = Euclidean()

    def extract(self, pixels):
        return {"spread": pixels.std((1, 3, 4))}

    def calibrate(self, sample):
        return {"mean": next(iter(sample))["spread"].mean(0)}

    def project(self, statistics, calibration):
        return {"vector": statistics["spread"] - calibration["mean"]}
"""
POINTS = """[gpuret.methods]
spread = spread_plugin:Spread
centred = spread_plugin:Centred
broken = absent_module:Broken
misnamed = spread_plugin:Spread
copula = absent_module:Shadow
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("plugin")
    about = {
        "METADATA": "Metadata-Version: 2.1\nName: spread-plugin\nVersion: 1\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "entry_points.txt": POINTS,
        "RECORD": "",
    }
    with zipfile.ZipFile(wheel := root / "spread_plugin-1-py3-none-any.whl", "w") as archive:
        archive.writestr("spread_plugin.py", SOURCE)
        for name, text in about.items():
            archive.writestr(f"spread_plugin-1.dist-info/{name}", text)
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-index", "-t", root / "site", wheel], check=True)
    return root / "site"


@pytest.fixture
def uninstall(site, monkeypatch):
    """The plug-in is installed in this process until this is called."""

    def forget():
        monkeypatch.undo()
        sys.modules.pop("spread_plugin", None)
        load_plugin.cache_clear()

    monkeypatch.syspath_prepend(site)
    yield forget
    forget()


@pytest.mark.slow
def test_it_indexes_under_torchrun_and_searches(site, folder, tmp_path):
    def run(*arguments):
        variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *sys.path])}
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=variables, text=True)

    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    run(*launcher, "-m", "gpuret", "index", folder, "-o", "i", "--method", "spread", "--set", "power=2")
    (found,) = json.loads(run("-m", "gpuret", "search", "i", folder / "kind1" / "2.png", "-k", "4", "--format", "json"))
    assert {hit["key"] for hit in found["hits"]} == {f"pictures/kind1/{number}.png" for number in range(4)}


def test_it_is_listed_and_a_faulty_one_is_named(uninstall, folder, tmp_path, cli):
    assert "spread" in cli("info").out and "spread_plugin" not in sys.modules
    assert "spread" in cli("compare", folder, "--labels", "folder", "--methods", "copula,spread").out
    for name, message in [("broken", "spread-plugin cannot be loaded"), ("misnamed", "name = "), ("x", "spread")]:
        assert message in cli("index", folder, "-o", tmp_path / "i", "--method", name, status=2).err


@pytest.mark.parametrize("method", ["spread", "centred"])
def test_without_it_info_and_export_still_work(method, uninstall, folder, tmp_path, cli):
    path = tmp_path / "i"
    gpuret.Index.build(folder, method, tile=16).save(path)
    index = gpuret.Index.load(path).add(texture(7, 0, 16, 16)).remove("pictures/kind0/0.png#0,0")
    index.save(path)
    uninstall()
    before = Folder(path).manifest_path.read_bytes()
    assert f"{method!r} is not installed" in cli("info", path).out
    cli("verify", path)
    cli("export", path, "-o", tmp_path / "x.npz")
    with np.load(tmp_path / "x.npz") as exported:
        assert exported["keys"].tolist() == index.keys
        assert_close(exported["vector"], index.features["vector"], 0)
    for command in (["search", path, folder], ["index", folder, "-o", path], ["compact", path], ["cluster", path]):
        assert f"{method!r} is not installed" in cli(*command, status=1).err
    assert Folder(path).manifest_path.read_bytes() == before


@pytest.mark.parametrize("name", ["planted", "planted:Method", "planted.Method"])
def test_a_name_in_an_index_is_never_imported(name, folder, tmp_path, cli, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    gpuret.index_into(tmp_path / "i", folder, method="wc")
    manifest = Folder(tmp_path / "i").manifest()
    manifest.settings["method"] = name
    Folder(tmp_path / "i").commit(manifest)
    assert name in cli("info", tmp_path / "i").out
    assert f"{name!r} is not installed" in cli("cluster", tmp_path / "i", status=1).err
