"""Label lists, against an index that has only names."""

import csv
import os
from types import SimpleNamespace

import numpy as np
import pytest

import gpuret
from gpuret.report.tables import write_csv
from gpuret.runtime.files import atomic

NAMES = [f"train/{number}.png" for number in range(4)]


@pytest.fixture
def labels(tmp_path):
    def read(text, keys=NAMES, pictures=None, **options):
        if text is not None:
            (tmp_path / "labels.csv").write_bytes(os.fsencode(text))
        index = SimpleNamespace(keys=keys, pictures=pictures or keys, settings=SimpleNamespace(has_boxes=False))
        return gpuret.labels_for(index, tmp_path / "labels.csv", **options)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "image_id,label\n0,1\n1,1\n2,0\n3,0\n",
        "0,1\n1,1\n2,0\n3,0\n",
        "label;stem\n1;0\n1;1\n0;2\n0;3\n",
        ",image_id,label\n0,3,0\n1,2,0\n2,1,1\n3,0,1\n",
        ",photo,label\n0,3.png,0\n1,2.png,0\n2,1.png,1\n3,0.png,1\n",
        "id,file,label\n0,3.png,0\n1,2.png,0\n2,1.png,1\n3,0.png,1\n",
        "D:\\train\\0,1\ntrain/1,1\n2.png,0\n3,0\n",
        "train/0.png 1\ntrain/1.png 1\ntrain/2.png  0\ntrain/3.png 0\n",
        "1 data/train/0.png\n1 data/train/1.png\n0 data/train/2.png\n0 data/train/3.png\n",
        "'0.png','1'\n'1.png','1'\n'2.png','0'\n'3.png','0'\n",
        "path;label;size\n0.png;1;0,5\n1.png;1;0,5\n2.png;0;0,5\n3.png;0;0,5\n",
    ],
)
def test_names_with_or_without_suffixes_in_any_dialect(text, labels):
    assert labels(text) == ["1", "1", "0", "0"]


def test_row_numbers_never_pass_for_names(labels):
    others = "".join(f"{row},{1000 + row},other\n" for row in range(300))
    rows = "".join(f"{300 + number},{number},own\n" for number in range(4))
    assert labels(",image_id,label\n" + others + rows) == ["own"] * 4
    with pytest.raises(gpuret.GpuretError, match="several columns"):
        labels(",photo,label\n0,3,a\n1,2,a\n2,1,b\n3,0,b\n")


def test_a_stem_must_be_unique_and_may_hold_dots(labels):
    assert labels("Bark.0000,a\nBark.0001,b", ["v/Bark.0000.png", "v/Bark.0001.png"]) == ["a", "b"]
    for keys in (["v/x.png", "v/x.jpg"], ["v/x.png", "w/x.png"]):
        with pytest.raises(gpuret.GpuretError, match="'x' fits several pictures"):
            labels("x,a", keys)


def test_a_files_label_goes_to_its_pages_and_tiles_unless_they_have_their_own(labels):
    pictures = ["v/a.tif", "v/a.tif#page2", "v/a.tif#page2", "v/a.tif#page3"]
    keys = [f"{picture}#0,{left}" for picture, left in zip(pictures, (0, 0, 32, 0))]
    assert labels('a,x\na.tif#page3,y\n"v/a.tif#page2#0,32",z', keys, pictures) == ["x", "x", "z", "y"]


def test_partial_labels(labels):
    text = "file,species\n0.png,\n1.png,oak\n3.png,ash\n"
    assert labels(text, partial=True) == [None, "oak", None, "ash"]
    with pytest.raises(gpuret.GpuretError, match="no label for 2 of 4"):
        labels(text)
    with pytest.raises(gpuret.GpuretError, match="none of the pictures a label"):
        labels("0.png\n1.png\n", partial=True)


@pytest.mark.parametrize(
    "pair",
    [
        ("bark", "bark."),
        ("bark", "\uff42\uff41\uff52\uff4b"),
        ("bark", "bark\u200b"),
        ("bark", "'Bark'"),
        ("red oak", "red_oak"),
        ("a", "a."),
        ("1", "\uff11"),
        ("1", "1.0"),
        ("bark", '"ba\trk"'),
        ('"ba\r\nrk"', "bark"),
        ("red oak", '"red\noak"'),
        ('"oak\nsecond line"', "oak"),
    ],
)
def test_labels_that_differ_only_in_spelling_are_an_error(pair, labels):
    with pytest.raises(gpuret.GpuretError, match="spell them alike"):
        labels("0.png;{}\n1.png;{}\n".format(*pair), NAMES[:2])


@pytest.mark.parametrize("pair", ["a A", "A+ A-", "C C++", "1 -1", "1.5 15", ".5 5", "1.1 1.10", "<5 >5", "? !"])
def test_labels_that_differ_in_a_sign_are_different(pair, labels):
    assert labels("0.png;{}\n1.png;{}\n".format(*pair.split()), NAMES[:2]) == pair.split()


def test_a_line_break_that_a_label_always_has_is_a_space(labels):
    assert labels('0.png,"oak\nred"\n1.png,"oak\nwhite"\n', NAMES[:2]) == ["oak red", "oak white"]


def test_one_class_cannot_be_evaluated():
    with pytest.raises(gpuret.UsageError, match="every row has the class 'bark'"):
        gpuret.evaluate(np.zeros((3, 3)), ["bark"] * 3)


def test_a_name_that_is_not_utf8_still_matches_its_key_after_csv(labels, tmp_path):
    keys = [os.fsdecode(b"v/caf\xe9.png"), "v/café.png", "=v/a.png"]
    with atomic(tmp_path / "labels.csv", text=True) as file:
        write_csv(file, ["key", "label"], zip(keys, "abc"))
    assert labels(None, keys) == ["a", "b", "c"]
    with open(tmp_path / "labels.csv", encoding="utf-8", errors="surrogateescape") as file:
        assert [row[0] for row in csv.reader(file)] == ["key", *keys[:2], "'=v/a.png"]
    with pytest.raises(gpuret.GpuretError, match="line 2 is not UTF-8"):
        labels(None, keys[1:], partial=True)
