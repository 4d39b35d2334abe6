"""Crowds, links, leaks, sources of every kind, and the result's tables."""

import csv
import json
import os
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from gpuret import duplicates
from gpuret.runtime.errors import GpuretError, ImageError, StoreError, UsageError
from gpuret.tasks.duplicates import alignment, candidates, pictures
from gpuret.tasks.duplicates.thumbnails import Thumbnails
from tests.pictures import assert_close
from tests.tasks.duplicates import encoded, form, names, reasons, scene, write


@pytest.fixture
def read_again(monkeypatch):
    """The numbers of the pictures whose pixels are read a second time."""
    numbers, files = [], pictures.PictureSet.files

    def counted(self, wanted, with_pixels):
        numbers.extend(wanted if with_pixels else ())
        return files(self, wanted, with_pixels)

    monkeypatch.setattr(pictures.PictureSet, "files", counted)
    return numbers


def test_a_crowd_of_copies_makes_one_group():
    image = scene(0)
    crops = [image.crop((left, top, left + 136, top + 104)) for left in (0, 8, 16, 24) for top in (0, 8, 16)]
    found = duplicates([scene(1), *crops, *(encoded(image, quality=quality) for quality in range(50, 90, 4)), image])
    assert (found.groups, found.similar) == ([["23", *map(str, range(1, 23))]], [])


def test_a_copy_is_found_among_forms_of_its_template():
    forms = [form(f"{amount}.00") for amount in (1358, 2769, 4100)]
    found = duplicates([*forms, encoded(forms[1], quality=80)])
    assert (found.groups, found.similar) == ([["1", "3"]], [["0", "1", "2"]])
    assert {row[6] for row in found.rows()} == {2}  # one family


def test_a_crop_of_a_crop_is_dropped_only_for_a_picture_that_stays():
    image = scene(0, 200, 200)
    found = duplicates([image, image.crop((0, 0, 160, 160)), image.crop((0, 0, 128, 128))])
    assert (found.groups, found.similar) == ([["0", "1"]], [["0", "2"]])


def test_only_proposed_pairs_are_read_again(read_again):
    images = [np.asarray(scene(0, 64, 64))] * 300 + [scene(0, 64, 64).resize((50, 50)), scene(1), scene(2)]
    (group,) = duplicates(images).groups
    assert len(group) == 301 and read_again == [0, 300]


def test_each_level_looks_no_further(read_again):
    images = [scene(0), scene(0), scene(0).resize((80, 60)), form("38"), form("88")]
    found = duplicates(images, level="identical")
    assert (found.groups, found.similar, read_again) == ([["0", "1"]], [], [])
    found = duplicates(images, level="copy")
    assert (found.groups, found.similar) == ([["0", "1", "2"]], [])
    assert [row[5] for row in duplicates(images).rows()] == ["copy", "identical", "copy", "similar", "similar"]
    with pytest.raises(UsageError, match="identical, copy or similar"):
        duplicates(images, level="exact")


def test_an_iterator_that_reuses_its_buffer_is_verified(device):
    def lent():
        buffer = torch.empty(3, 120, 160, dtype=torch.uint8, device=device)
        for image in [scene(0), *map(scene, range(1, 4)), scene(0).point(lambda level: level // 2)]:
            yield buffer.copy_(torch.tensor(np.asarray(image)).permute(2, 0, 1))

    found = duplicates(lent(), device=device)
    assert found.groups == [["0", "4"]] and found.to_html().count("data:image/jpeg") == 2


def test_a_file_that_changes_between_its_readings_is_not_dropped(tmp_path, monkeypatch):
    folder, files = write(tmp_path, a_png=scene(0), b_png=scene(0).resize((80, 60))), pictures.PictureSet.files

    def changing(self, *arguments, **options):
        write(folder, a_png=scene(0).point(lambda level: level + 1))
        return files(self, *arguments, **options)

    monkeypatch.setattr(pictures.PictureSet, "files", changing)
    assert set(reasons(duplicates(folder)).values()) == {"cannot be compared in full"}


def test_cells_and_a_small_budget_find_the_same(monkeypatch):
    originals = [scene(seed, 64, 64) for seed in range(20)]
    copies = [one.crop((3, 0, 64, 58)).transpose(Image.Transpose(n % 7)) for n, one in enumerate(originals)]
    monkeypatch.setattr(candidates, "PICTURES_A_CELL", 8)
    assert duplicates(originals + copies, memory="2M").groups == [[str(n), str(n + 20)] for n in range(20)]


def test_turning_a_vector_equals_turning_the_thumbnail():
    views = candidates.Views([([(0.0, 1.0)], [(0.0, 1.0)])], torch.device("cpu"))
    thumbnail = torch.tensor(np.asarray(scene(0, 64, 64))[None, ..., 0]).float()
    grids = torch.nn.functional.affine_grid(views.turns[:, :2], [8, 1, 64, 64], align_corners=False)
    turned = torch.nn.functional.grid_sample(thumbnail.expand(8, 1, 64, 64), grids, align_corners=False)[:, 0]
    assert_close(views.turned(views.describe(thumbnail).expand(8, -1), torch.arange(8)), views.describe(turned))


def test_a_batch_of_thumbnails_stays_on_its_device_and_never_waits_for_it():
    """The meta device has no values, so reading one fails, and so does meeting a tensor on the CPU."""
    features = Thumbnails().extract_mixed([torch.empty(2, 1, 1, side, 90, device="meta") for side in (70, 200)])
    thumbnails, warps = features["thumbnail"].float(), torch.empty(4, 3, 3, device="meta")
    warps, _ = alignment._align(thumbnails, thumbnails, warps, alignment._LEVELS[0])
    assert alignment._similarity(thumbnails, thumbnails, warps, features["tone"]).shape == (4,)


def test_the_reasons_and_the_outputs(tmp_path):
    image = scene(0)
    folder = write(
        tmp_path / "=p",
        a_jpg=image,
        b_png=image.resize((80, 60)),
        c_png=image.crop((0, 0, 130, 100)),
        d_png=ImageOps.expand(image, 20),
        e_png=image,
        f_png=image,
        g_png=image.crop((0, 0, 80, 120)),
        other_png=scene(1),
    )
    before, found = sorted(folder.iterdir()), duplicates(folder)
    assert found.reasons == ["least cropped, largest, least border, least compressed"]
    found.save(tmp_path / "out.csv")
    header, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header == ["group", "action", "key", "reason", "similarity", "level", "family", "path"]
    assert rows[0] == ["1", "keep", "'=p/e.png", found.reasons[0], "1.0", "copy", "2", str(folder / "e.png")]
    assert [row[:3] for row in rows[6:]] == [["2", "review", "'=p/e.png"], ["2", "review", "'=p/g.png"]]
    assert found.to_arrow()["path"].to_pylist() == [row[-1] for row in rows]
    found.save(tmp_path / "out.json")
    group, review = json.loads((tmp_path / "out.json").read_text())
    assert {one["key"]: one["reason"] for one in group["drop"]} == {
        "=p/f.png": "identical",
        "=p/a.jpg": "more compressed",
        "=p/d.png": "has a border",
        "=p/b.png": "smaller",
        "=p/c.png": "cropped",
    }
    assert review["drop"] == [] and [one["key"] for one in review["review"]] == found.similar[0]
    for _ in range(2):
        found.save_drop_list(tmp_path / "drop.txt")
    assert (tmp_path / "drop.txt").read_text().splitlines() == [str(tmp_path / key) for key in found.groups[0][1:]]
    assert found.to_html().count("data:image/jpeg") >= 7
    assert sorted(folder.iterdir()) == before


def test_a_drop_list_replaces_no_other_list_and_splits_no_name(tmp_path):
    folder = write(tmp_path / "p", a_png=scene(0), b_png=scene(0))
    (tmp_path / "mine.txt").write_text("p/a.png\n")
    with pytest.raises(StoreError):
        duplicates(folder).save_drop_list(tmp_path / "mine.txt")
    (folder / "b.png").rename(folder / "b\na.png")
    with pytest.raises(UsageError, match="line break"):
        duplicates(folder).save_drop_list(tmp_path / "drop.txt")


def test_paths_to_one_file_are_not_copies_and_no_file_gives_way_to_a_link(tmp_path):
    folder = write(tmp_path / "p", real_png=scene(0), small_png=scene(1).resize((80, 60)), z_png=scene(2))
    os.link(folder / "real.png", folder / "same.png")
    os.symlink("real.png", folder / "a.png")
    found = duplicates([folder, folder / "real.png"])
    assert found.groups == []
    assert found.links == {"p/a.png": "p/real.png", "p/same.png": "p/real.png"}
    for name in write(tmp_path / "elsewhere", large_png=scene(1), twin_png=scene(2)).iterdir():
        os.symlink(name, folder / name.name)
    found = duplicates(folder)
    assert (names(found.groups), names(found.similar)) == ([["z.png", "twin.png"]], [["large.png", "small.png"]])


def test_leaks_are_reported_at_every_level_and_nothing_in_against_is_dropped(tmp_path, caplog):
    small = scene(0).resize((80, 60))
    train = write(tmp_path / "train", better_png=scene(0), a_png=scene(1), b_png=scene(1), linked_png=scene(2))
    write(train, same_png=scene(3), crop_png=scene(4).crop((9, 0, 150, 110)), form_png=form("38"), twin_png=form("38"))
    test = write(tmp_path / "test", x_png=small, y_png=small, s_png=scene(3), w_png=scene(4), f_png=form("88"))
    write(test, v_jpg=scene(5), u_png=scene(5))
    os.symlink(train / "linked.png", test / "link.png")
    found = duplicates(train, against=test)
    assert names(found.groups) == [["s.png", "same.png"], ["w.png", "crop.png"]]
    assert names(found.similar) == [["f.png", "form.png", "twin.png"], ["x.png", "better.png"]]
    assert "train/linked.png" in caplog.text
    assert duplicates(train, against=train).groups == []
    assert duplicates([scene(3), small], against=iter([scene(0)])).groups == [["against/0", "1"]]


def test_every_crop_of_one_picture_in_against_leaks():
    crops = [scene(0).crop((left, top, left + 126, top + 96)) for left in (0, 17, 34) for top in (0, 12, 24)]
    assert duplicates(crops, against=[scene(0)]).groups == [["against/0", *map(str, range(9))]]


def test_archives_workers_and_bad_files(tmp_path):
    loose = write(tmp_path / "loose", a_png=scene(0))
    folder = write(tmp_path / "p", small_jpg=scene(0).resize((120, 90)), dot_png=Image.new("RGB", (1, 1)))
    with zipfile.ZipFile(folder / "more.zip", "w") as archive:
        for name in ("a.png", "b.png"):
            archive.write(loose / "a.png", name)
    (folder / "broken.png").write_bytes(b"not a picture")
    found = duplicates(folder, workers=1)
    assert found.groups == [["p/more.zip/a.png", "p/more.zip/b.png", "p/small.jpg"]]
    assert list(found.skipped) == ["p/broken.png"]
    assert duplicates(folder, level="identical", workers=1).groups == [found.groups[0][:2]]
    with pytest.raises(ImageError, match="broken"):
        duplicates(folder, strict=True)
    with pytest.raises(GpuretError, match=r"no usable picture .* against"):
        duplicates(loose, against=folder / "broken.png")
    with pytest.raises(GpuretError, match="no usable picture"):
        duplicates([])


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (1, 300), (300, 5), (9, 9), (17, 700)])
def test_tiny_and_thin_pictures_drop_only_what_is_the_same(size):
    first, second = (np.random.default_rng(seed).integers(256, size=(*size, 3), dtype=np.uint8) for seed in (0, 1))
    groups = duplicates(
        [first, second, first.copy(), first[::-1, ::-1], first // 2, first.repeat(2, 0).repeat(2, 1)]
    ).groups
    assert any({"0", "2"} <= set(group) for group in groups) and not any("1" in group for group in groups)


def test_a_default_of_float64_and_a_device_short_of_memory_change_nothing(monkeypatch):
    originals, align = [scene(seed) for seed in range(3)], alignment._align

    def align_one(first, *rest):
        if len(first) > 1:
            raise torch.OutOfMemoryError
        return align(first, *rest)

    monkeypatch.setattr(alignment, "_align", align_one)
    torch.set_default_dtype(torch.float64)
    try:
        copies = [originals[0].rotate(3, Image.Resampling.BICUBIC), encoded(originals[1], quality=60)]
        assert duplicates([*originals, *copies]).groups == [["0", "3"], ["1", "4"]]
    finally:
        torch.set_default_dtype(torch.float32)
