"""Finding copies: what counts as one, which is kept, and what a drop list may name."""

import csv
import json
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageEnhance, ImageOps
from scipy import ndimage

from gpuret.runtime.errors import GpuretError, ImageError, StoreError, UsageError
from gpuret.tasks.duplicates import alignment, candidates, duplicates, groups
from gpuret.tasks.duplicates.candidates import Views
from gpuret.tasks.duplicates.thumbnails import Thumbnails
from tests.pictures import assert_close, textures


def scene(seed, height=120, width=160):
    """A picture with detail at several scales, as a photo has."""
    random = np.random.default_rng(seed)
    layers = sum(s * ndimage.gaussian_filter(random.standard_normal((height, width)), s) for s in (1, 2, 4, 8))
    return Image.fromarray(np.clip(120 + layers[..., None] / layers.std() * [40, 35, 30], 0, 255).astype(np.uint8))


def write(folder, **images):
    """Each image under its name, with a dot for the last underscore."""
    folder.mkdir(exist_ok=True)
    for name, image in images.items():
        image.save(folder / ".".join(name.rsplit("_", 1)))
    return folder


def names(result):
    return [[Path(key).name for key in group] for group in result.groups]


EDITS = {
    "shrunk": lambda image: image.resize((80, 60)),
    "tiny": lambda image: image.resize((40, 30)),
    "squashed": lambda image: image.resize((100, 100)),
    "corner": lambda image: image.crop((40, 30, 160, 120)),
    "strip": lambda image: image.crop((0, 0, 120, 120)),
    "bars": lambda image: ImageOps.expand(image, (0, 30)),
    "frames": lambda image: ImageOps.expand(ImageOps.expand(image, 20, "white"), 15, "red"),
    "rotated": lambda image: image.rotate(4, Image.Resampling.BICUBIC),
    "rotated on a larger canvas": lambda image: image.rotate(-4, Image.Resampling.BICUBIC, expand=True),
    "framed and rotated": lambda image: ImageOps.expand(image, 10, "green").rotate(3, Image.Resampling.BICUBIC),
    "darker and cropped": lambda image: ImageEnhance.Brightness(image).enhance(0.6).crop((9, 9, 150, 110)),
} | {turn.name: lambda image, turn=turn: image.crop((0, 12, 136, 120)).transpose(turn) for turn in Image.Transpose}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_copy_is_found_and_its_original_kept(edit):
    assert duplicates([scene(1), EDITS[edit](scene(0)), scene(2), scene(0)]).groups == [["3", "1"]]


def test_patches_of_one_material_are_not_copies():
    random = np.random.default_rng(0)
    stripes = 128 + 60 * np.sin(np.arange(64) * 0.7) + 6 * random.standard_normal((12, 64, 64))
    ramps = [np.tile(np.linspace(low, 200, 64), (64, 1)) for low in (0, 100)]
    assert duplicates([*textures(3, 12), *stripes.astype(np.uint8), *np.uint8(ramps)]).groups == []


def test_flat_pictures_are_copies_only_in_one_colour():
    flats = [Image.new("RGB", (64, 64), colour) for colour in ("white", "black", (0, 0, 255), (97, 0, 0))]
    framed = [ImageOps.expand(flat, 9, "gray") for flat in flats]
    assert duplicates([*flats, *framed, Image.new("RGB", (90, 90), "black")]).groups == [["8", "1"]]


def test_one_pattern_in_two_colours_is_no_copy_but_a_gray_one_is():
    gray = scene(0).convert("L")
    red, blue = (ImageOps.colorize(gray, "black", "white", colour) for colour in ("red", "blue"))
    assert duplicates([red, blue]).groups == []
    assert duplicates([red, gray]).groups == [["0", "1"]]


def test_a_batch_stays_on_its_device_and_never_waits_for_it():
    """The meta device has no values, so reading one fails, and so does meeting a tensor on the CPU."""
    features = Thumbnails().extract_mixed([torch.empty(2, 1, 3, side, 90, device="meta") for side in (70, 200)])
    thumbnails, chroma = features["thumbnail"].float(), features["chroma"].float()
    warps = Views(torch.device("meta")).crops[:4]
    warps, _ = alignment._align(thumbnails, thumbnails, warps, alignment._LEVELS[0])
    similarities = alignment._similarity(thumbnails, thumbnails, warps, features["content"])
    assert similarities.masked_fill(alignment._is_recoloured(chroma, chroma, warps), 0).shape == (4,)


def test_groups_are_not_chains():
    wide = scene(0, 120, 500)
    result = duplicates([wide.crop((left, 0, left + 120, 120)) for left in range(0, 380, 10)])
    assert len(result.groups) > 3
    assert all(abs(int(key) - int(group[0])) <= 3 for group in result.groups for key in group)


def test_crowds_of_close_copies_make_one_group():
    random, image = np.random.default_rng(0), scene(0)
    kinds = [image, image.rotate(4, Image.Resampling.BICUBIC), image.crop((20, 10, 160, 120))]
    noisy = [(np.asarray(kind) + random.normal(0, 2, (*kind.size[::-1], 1))).clip(0, 255) for kind in kinds * 15]
    (group,) = duplicates([scene(1), *(one.astype(np.uint8) for one in noisy)]).groups
    assert sorted(map(int, group)) == list(range(1, 46))


def test_identical_pictures_are_compared_once(monkeypatch):
    verify, counts = groups.verify, []
    monkeypatch.setattr(groups, "verify", lambda *a: counts.append(len(a[2].first)) or verify(*a))
    (group,) = duplicates([np.asarray(scene(0, 64, 64))] * 300 + [scene(0, 64, 64).resize((50, 50))]).groups
    assert len(group) == 301
    assert sum(counts) <= 2


def test_cells_and_a_small_budget_find_the_same(monkeypatch):
    originals = [scene(seed, 64, 64) for seed in range(30)]
    copies = [one.crop((3, 0, 64, 58)).transpose(Image.Transpose(n % 7)) for n, one in enumerate(originals)]
    monkeypatch.setattr(candidates, "PICTURES_A_CELL", 12)
    assert duplicates(originals + copies, memory="2M").groups == [[str(n), str(n + 30)] for n in range(30)]


def test_turning_a_vector_equals_turning_the_thumbnail():
    views, thumbnail = Views(torch.device("cpu")), torch.tensor(np.asarray(scene(0, 64, 64))[None, ..., 0]).float()
    grids = torch.nn.functional.affine_grid(views.turns[:, :2], [8, 1, 64, 64], align_corners=False)
    turned = torch.nn.functional.grid_sample(thumbnail.expand(8, 1, 64, 64), grids, align_corners=False)[:, 0]
    vector = views.describe(thumbnail, whole_only=True)
    assert_close(views.turned(vector.expand(8, -1), torch.arange(8)), views.describe(turned, whole_only=True))


def test_the_reasons_and_the_outputs(tmp_path):
    image = scene(0)
    folder = write(
        tmp_path / "=p",
        a_jpg=image,
        b_png=image.resize((80, 60)),
        c_png=image.crop((0, 0, 130, 100)).resize((390, 300)),
        d_png=ImageOps.expand(image, 20),
        e_png=image,
        f_png=image,
        other_png=scene(1),
    )
    before, result = sorted(folder.iterdir()), duplicates(folder)
    assert result.reasons == ["least cropped, largest, least border, least compressed"]
    result.save(tmp_path / "out.csv")
    header, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header == ["group", "action", "key", "reason", "similarity"]
    assert rows[0] == ["1", "keep", "'=p/e.png", result.reasons[0], "1.0"]
    result.save(tmp_path / "out.json")
    (record,) = json.loads((tmp_path / "out.json").read_text())
    assert {one["key"]: one["reason"] for one in record["drop"]} == {
        "=p/f.png": "identical",
        "=p/a.jpg": "more compressed",
        "=p/d.png": "has a border",
        "=p/b.png": "smaller",
        "=p/c.png": "cropped",
    }
    for _ in range(2):
        result.save_drop_list(tmp_path / "drop.txt")
    assert (tmp_path / "drop.txt").read_text().splitlines() == [str(tmp_path / key) for key in result.groups[0][1:]]
    assert result.to_html().count("data:image/jpeg") == 6
    assert sorted(folder.iterdir()) == before


def test_a_drop_list_replaces_no_other_list_and_splits_no_name(tmp_path):
    folder = write(tmp_path / "p", a_png=scene(0), b_png=scene(0))
    (tmp_path / "mine.txt").write_text("p/a.png\n")
    with pytest.raises(StoreError):
        duplicates(folder).save_drop_list(tmp_path / "mine.txt")
    (folder / "b.png").rename(folder / "b\na.png")
    with pytest.raises(UsageError, match="line break"):
        duplicates(folder).save_drop_list(tmp_path / "drop.txt")


def test_paths_to_one_file_are_not_copies(tmp_path):
    folder = write(tmp_path / "p", real_png=scene(0), small_png=scene(1).resize((80, 60)))
    os.link(folder / "real.png", folder / "same.png")
    os.symlink("real.png", folder / "a.png")
    result = duplicates([folder, folder / "real.png"])
    assert result.groups == []
    assert result.links == {"p/a.png": "p/real.png", "p/same.png": "p/real.png"}
    os.symlink(write(tmp_path / "elsewhere", large_png=scene(1)) / "large.png", folder / "large.png")
    assert names(duplicates(folder)) == [["small.png", "large.png"]]


def test_against_reports_only_leaks_and_drops_nothing_of_its_own(tmp_path, caplog):
    small = scene(0).resize((80, 60))
    train = write(tmp_path / "train", leak_png=scene(0), a_png=scene(1), b_png=scene(1), linked_png=scene(2))
    test = write(tmp_path / "test", x_png=small, y_png=small, z_jpg=small)
    os.symlink(train / "linked.png", test / "link.png")
    result = duplicates(train, against=test)
    assert result.groups == [["test/x.png", "train/leak.png"]]
    assert "train/linked.png" in caplog.text
    assert duplicates(train, against=train).groups == []
    assert duplicates([scene(3), scene(0)], against=iter([small])).groups == [["against/0", "1"]]


def test_stacks_that_share_a_page_are_not_copies(tmp_path):
    for name, seeds in {"a": (0, 1), "b": (0, 2), "c": (0, 1), "d": (0,)}.items():
        with tifffile.TiffWriter(tmp_path / f"{name}.tif") as file:
            for seed in seeds:
                file.write(np.asarray(scene(seed)), metadata=None)
    assert names(duplicates(tmp_path)) == [["a.tif", "c.tif"]]


def test_archives_workers_and_bad_files(tmp_path):
    loose = write(tmp_path / "loose", a_png=scene(0))
    folder = write(tmp_path / "p", small_jpg=scene(0).resize((120, 90)), dot_png=Image.new("RGB", (1, 1)))
    with zipfile.ZipFile(folder / "more.zip", "w") as archive:
        for name in ("a.png", "b.png"):
            archive.write(loose / "a.png", name)
    (folder / "broken.png").write_bytes(b"not a picture")
    result = duplicates(folder, workers=1)
    assert result.groups == [["p/more.zip/a.png", "p/more.zip/b.png", "p/small.jpg"]]
    assert list(result.skipped) == ["p/broken.png"]
    with pytest.raises(ImageError, match="broken"):
        duplicates(folder, strict=True)
    with pytest.raises(GpuretError, match=r"no usable picture .* against"):
        duplicates(loose, against=folder / "broken.png")


def test_a_default_of_float64_and_a_device_short_of_memory_change_nothing(monkeypatch):
    from gpuret.tasks.duplicates import alignment
    from tests.pictures import textures

    originals, align = textures(3, 1, height=128, width=128), alignment._align

    def align_one(first, *rest):
        if len(first) > 1:
            raise torch.OutOfMemoryError
        return align(first, *rest)

    monkeypatch.setattr(alignment, "_align", align_one)
    torch.set_default_dtype(torch.float64)
    try:
        assert duplicates([*originals, *originals[:2, 8:, 8:]]).groups == [["0", "3"], ["1", "4"]]
    finally:
        torch.set_default_dtype(torch.float32)
