"""Several methods side by side."""

import csv
import json
from collections import Counter
from unittest import mock

import imagecodecs
import numpy as np
import pytest
from PIL import Image

import gpuret
from gpuret import Index, UsageError
from gpuret.evaluation.lineup import Stopwatch
from gpuret.methods import WITHOUT_WEIGHTS
from tests.networks import save_tiny_model
from tests.pictures import texture, textures


@pytest.mark.parametrize("rules", [{"tile": 32}, {"gray": True}])
def test_scores_and_bytes_are_those_of_separate_indexes(folder, rules, device):
    labels = "source" if "tile" in rules else np.arange(12) % 3  # labels that no method gets right
    result = gpuret.compare(folder, labels, leave_out=True, device=device, **rules)
    assert set(result.entries) == set(WITHOUT_WEIGHTS)
    rates = [entry.scores.retrieval_rate for entry in result.entries.values()]
    assert rates == sorted(rates, reverse=True)
    for name, entry in result.entries.items():
        index = Index.build(folder, name, device=device, **rules)
        assert entry.scores.mean_rank == pytest.approx(gpuret.evaluate(index, labels, leave_out=True).mean_rank, 5e-3)
        assert entry.bytes_each * len(index) == sum(value.nbytes for value in index.features.values())
        assert (entry.disk_bytes_each > entry.bytes_each) == (name == "signature")
        assert entry.indexing_seconds > 0 < entry.ranking_seconds


def test_each_file_is_decoded_once_and_all_methods_see_the_same_ones(folder):
    Image.fromarray(texture(1, 0, 40, 40)).save(folder / "kind1" / "small.png")
    methods = [gpuret.GGD(levels=3), gpuret.GGD(), "wc"]
    with mock.patch.object(imagecodecs, "png_decode", side_effect=imagecodecs.png_decode) as opened:
        result = gpuret.compare(folder, "folder", methods, workers=0)
    assert list(Counter(call.args[0] for call in opened.call_args_list).values()) == [1] * 13
    assert set(result.entries) == {"ggd levels=(3,)", "ggd levels=(2,)", "wc"}
    assert result.row_count == 12 and "too small" in next(iter(result.skipped.values()))


def test_networks_and_textures_each_get_their_view_of_a_large_picture(tmp_path):
    model, rules = save_tiny_model(tmp_path), {"max_area": 512 * 512}
    methods = [gpuret.DINOv2(model=model, crop=False), gpuret.Hybrid(model=model), "wc"]
    pictures, indexes = [texture(5, 0, 600, 1100), *textures(3, 1)], []
    with mock.patch("gpuret.evaluation.compare.evaluate") as evaluate:
        evaluate.side_effect = lambda index, *rest, **how: indexes.append(index) or gpuret.evaluate(index, *rest, **how)
        gpuret.compare(iter(pictures), [0, 0, 1, 1], methods, **rules)
    for index, method in zip(indexes, methods, strict=True):
        np.testing.assert_allclose(
            index.pairwise().cpu(), Index.build(pictures, method, **rules).pairwise().cpu(), 1e-3
        )


def test_the_command_writes_its_table_plot_and_page(folder, tmp_path, cli):
    command = ["compare", folder, "--labels", "folder", "--methods", "signature, gaussian-copula"]
    for _ in range(2):  # its own outputs may be replaced
        files = ["-o", tmp_path / "t.csv", "--plot", tmp_path / "p.png", "--html", tmp_path / "p.html"]
        cli(*command, "--set", "signature.dims=8", "--set", "gaussian-copula.samples=64", *files)
    with open(tmp_path / "t.csv") as file:
        assert {row["method"]: row["bytes_each"] for row in csv.DictReader(file)}["signature"] == "32"
    assert Image.open(tmp_path / "p.png").width > 1000
    assert all(part in (tmp_path / "p.html").read_text() for part in ("<td>signature", "data:image/png"))
    assert json.loads(cli(*command, "--format", "json").out)[0]["retrieval_rate"] == 100
    assert len(cli(*command).out.splitlines()) == 3
    assert "methods compared" in cli(*command, "--set", "dims=8", status=2).err
    assert "is an input" in cli(*command, "--plot", folder / "kind0" / "0.png", status=1).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"methods": ["wc", "wc"]}, "named twice"),
        ({"methods": []}, "no methods"),
        ({"methods": ["nope"]}, "not one of"),
        ({"labels": "source"}, "tiled"),
        ({"labels": "absent.csv"}, "existing file"),
        ({"dims": 8}, "not a picture rule"),
        ({"tile": 8}, "32 pixels"),
        ({"queries": 0}, "queries=0"),
    ],
)
def test_mistakes_are_named_before_any_picture_is_read(arguments, message):
    with pytest.raises(UsageError, match=message):
        gpuret.compare("no such folder", **{"labels": "folder"} | arguments)


def test_time_is_shared_between_methods_that_overlap():
    watch = Stopwatch(2)
    with mock.patch("time.perf_counter", side_effect=[10, 11, 15, 17]), watch.timing(0), watch.timing(1):
        pass
    assert watch.seconds == [5, 2]
