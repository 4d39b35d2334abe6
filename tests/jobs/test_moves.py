"""Files and sources that have moved keep their rows, and nothing that is only out of reach loses any."""

import os
import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import gpuret
from gpuret import Index, index_into
from gpuret.store.folder import Folder
from gpuret.store.format1 import old_digest_of
from tests.pictures import assert_same_index, assert_same_rows, texture, textures, write_folder


@pytest.fixture
def extracted(monkeypatch):
    """The number of rows in each batch that `weibull` has extracted."""
    counts, extract = [], gpuret.Weibull.extract_mixed
    monkeypatch.setattr(
        gpuret.Weibull, "extract_mixed", lambda self, x: counts.append(sum(map(len, x))) or extract(self, x)
    )
    return counts


@pytest.fixture(params=["command", "python"])
def catch_up(request, tmp_path, cli):
    """Index sources into the stored index, by the command or by `add` and `save`, and load it."""

    def call(*sources):
        if request.param == "command":
            cli("index", *sources, "-o", tmp_path / "i")
        else:
            Index.load(tmp_path / "i").add(list(sources)).save(tmp_path / "i")
        return Index.load(tmp_path / "i")

    return call


def take_offline(folder, leave_mount_point=False):
    hidden = folder.rename(Path(tempfile.mkdtemp(dir=folder.parents[1])) / "hidden")
    if leave_mount_point:
        folder.mkdir()
    return hidden


@pytest.mark.parametrize("leave_mount_point", [False, True])
@pytest.mark.parametrize(("picked", "edited"), [(5, 0), (11, 0), (12, 1)])
def test_some_files_of_an_offline_source_are_another_source(
    picked, edited, leave_mount_point, folder, tmp_path, catch_up
):
    index_into(tmp_path / "i", folder, method="weibull")
    before, picks = Index.load(tmp_path / "i"), shutil.copytree(folder, tmp_path / "picks")
    for path in sorted(picks.rglob("*.png"))[picked:]:
        path.unlink()
    for name in ["other.png", "kind2/2.png"][: 1 + edited]:
        Image.fromarray(texture(7)).save(picks / name)
    take_offline(folder, leave_mount_point)
    assert len(catch_up(picks).sources) == 2
    done = index_into(tmp_path / "i", [picks, folder][: 1 + leave_mount_point], prune=True)
    assert (done.rows, done.pruned) == (13 + picked, 0)
    assert_same_index(Index.load(tmp_path / "i").remove("picks/"), before, 0)


@pytest.mark.parametrize("copied", [False, True])
def test_a_source_that_moved_whole_is_not_extracted_again(copied, folder, tmp_path, catch_up, extracted):
    index_into(tmp_path / "i", folder, method="weibull")
    (folder / "kind0" / "0.png").unlink()
    before = catch_up(folder)
    (shutil.copytree if copied else shutil.move)(folder, tmp_path / "new")
    shutil.rmtree(folder, ignore_errors=True)
    extracted.clear()
    after = catch_up(tmp_path / "new")
    assert after.sources == {"pictures": str(tmp_path / "new")} and not extracted
    assert_same_index(after, before, 0)
    assert index_into(tmp_path / "i", tmp_path / "new", prune=True).pruned == 1


@pytest.mark.parametrize("whole", [False, True])
def test_merging_takes_a_namesake_for_the_same_source_only_if_its_files_are_there(whole, folder, tmp_path):
    first = Index.build(folder, "weibull")
    other = write_folder(tmp_path / "node" / "pictures", 4)
    second = Index.build(other, "weibull")
    if whole:
        shutil.copytree(other / "kind3", folder / "kind3")
    take_offline(other)
    first.merge(second).save(tmp_path / "i")
    done = index_into(tmp_path / "i", folder, prune=True)
    assert (done.rows, done.pruned, done.indexed) == (16 if whole else 28, 0, 0)


def test_files_that_are_given_keys_prune_nothing(folder, tmp_path):
    index_into(tmp_path / "i", folder, method="weibull")
    namesake = write_folder(tmp_path / "b" / "pictures", 1, 1)
    assert index_into(tmp_path / "i", namesake, keys=["pictures/new"], prune=True).rows == 13


def test_a_share_inside_a_source_keeps_its_rows_while_it_is_not_mounted(folder, tmp_path, monkeypatch):
    path, share = tmp_path / "i", folder / "kind1"
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "ismount", lambda place: Path(place) == share)
        index_into(path, folder, method="weibull")
    hidden = take_offline(share, leave_mount_point=True)
    shutil.copy(hidden / "0.png", folder / "copy.png")
    Image.fromarray(texture(7)).save(share / "written meanwhile.png")
    for _ in range(2):
        done = index_into(path, folder, prune=True)
        assert (done.rows, done.moved, done.pruned) == (14, 0, 0)
    shutil.copy(hidden / "1.png", share)  # its files are back, on a plain disk
    assert index_into(path, folder, prune=True).pruned == 3


@pytest.mark.parametrize("tile", [None, 32])
def test_a_moved_file_keeps_its_rows_under_its_new_key(tile, folder, tmp_path, catch_up, extracted):
    tifffile.imwrite(folder / "kind0" / "pages.tif", textures(2, 1)[..., 0], imagej=True, metadata={"axes": "ZYX"})
    with tarfile.open(folder / "old.tar.gz", "w:gz") as archive:
        archive.add(write_folder(tmp_path / "packed", 2, 1, height=96), "packed")
    index_into(tmp_path / "i", folder, method="weibull", tile=tile)
    (folder / "kind0" / "0.png").rename(folder / "kind1" / "right.png")
    (folder / "kind0" / "pages.tif").rename(folder / "kind1" / "pages.tif")
    (folder / "kind2").rename(folder / "renamed")
    (folder / "old.tar.gz").rename(folder / "new.tar.gz")
    extracted.clear()
    after = catch_up(folder)
    assert not extracted and not gpuret.verify(tmp_path / "i")
    assert_same_rows(after, Index.build(folder, "weibull", tile=tile))


@pytest.mark.parametrize(("named", "prune", "workers"), [("", True, 1), ("kind1", False, 0), ("kind1/a.png", True, 0)])
def test_a_move_is_counted_whichever_part_of_the_source_is_named(named, prune, workers, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("gpuret.jobs.moves._LOOKS_FOR_A_READ", 4)
    index_into(tmp_path / "i", folder, method="weibull")
    (folder / "kind0" / "0.png").rename(folder / "kind1" / "a.png")
    shutil.copy(folder / "kind2" / "0.png", folder / "kind1" / "copy.png")
    done, copies = index_into(tmp_path / "i", folder / named, prune=prune, workers=workers), named != "kind1/a.png"
    assert (done.rows, done.moved, done.indexed, done.pruned) == (12 + copies, 1, copies, 0)
    assert done.unchanged == {"": 11, "kind1": 4, "kind1/a.png": 0}[named]


def test_a_folder_that_is_out_of_reach_is_no_origin_of_a_move(folder, tmp_path, catch_up):
    far = write_folder(tmp_path / "far", 1, 2, height=40)
    (folder / "link").symlink_to(far)
    index_into(tmp_path / "i", folder, method="weibull")
    shutil.copytree(take_offline(far, leave_mount_point=True), folder / "copies")
    assert len(catch_up(folder)) == 16


def test_a_moved_file_whose_rows_are_incomplete_or_damaged_is_extracted_again(folder, tmp_path):
    path = tmp_path / "i"
    index_into(path, folder, method="weibull", tile=32)
    Index.load(path).remove("pictures/kind0/0.png#0,0").save(path)
    (folder / "kind0" / "0.png").rename(folder / "a.png")
    assert index_into(path, folder).indexed == 1
    (path / Folder(path).manifest().shards[0].file).unlink()
    (folder / "kind0" / "1.png").rename(folder / "b.png")
    index_into(path, folder)
    assert_same_rows(Index.load(path), Index.build(folder, "weibull", tile=32))


def test_a_folder_is_removed_only_by_a_name_that_ends_in_a_slash(folder):
    index = Index.build(folder, "weibull")
    with pytest.raises(gpuret.UsageError, match="end a folder's name with /"):
        index.remove("pictures/kind1")
    with pytest.raises(gpuret.UsageError, match="not in the index"):
        index.remove("pictures/kind/")
    assert len(index.remove("pictures/kind1/")) == 8


def test_a_moved_file_of_a_format_1_index_leaves_no_old_key(folder, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("gpuret.sources.opening.file_digest", lambda file: (old_digest_of(file)[0], file.seek(0))[0])
        index_into(tmp_path / "i", folder, method="weibull")
    (folder / "kind0" / "0.png").rename(folder / "kind1" / "a.png")
    done = index_into(tmp_path / "i", folder)
    assert (done.moved, done.unchanged) == (1, 11)
    assert_same_rows(Index.load(tmp_path / "i"), Index.build(folder, "weibull"))


EDITS = st.tuples(st.sampled_from(["move", "swap", "copy", "write", "delete"]), st.integers(0, 5), st.integers(0, 5))


@settings(max_examples=60)
@given(st.lists(st.tuples(st.lists(EDITS, max_size=5), st.booleans()), max_size=3))
@pytest.mark.slow
def test_any_reshuffle_gives_the_rows_of_a_fresh_index(rounds):
    with tempfile.TemporaryDirectory() as scratch:
        folder, path = write_folder(Path(scratch, "p"), 2, 2), Path(scratch, "i")
        Image.fromarray(texture(9)).save(folder / "stays.png")
        files = [folder / f"kind{n % 2}" / f"{n // 2}.png" for n in range(6)]
        index_into(path, folder, method="weibull", tile=32)
        for edits, in_memory in rounds:
            for edit, one, other in edits:
                a, b = files[one], files[other]
                if edit == "write":
                    Image.fromarray(np.roll(texture(other), one)).save(a)
                elif edit == "delete":
                    a.unlink(missing_ok=True)
                elif a.exists() and a != b and edit == "swap" and b.exists():
                    a.rename(folder / "spare"), b.rename(a), (folder / "spare").rename(b)
                elif a.exists() and a != b:
                    shutil.copy(a, b) if edit == "copy" else a.replace(b)
            if in_memory:
                index = Index.load(path).add(folder)
                index.save(path)
                assert_same_index(Index.load(path), index, 0)
            index_into(path, folder, prune=True)
            after = Index.load(path)
            assert_same_rows(after, Index.build(folder, "weibull", tile=32))
        keys = Index.load(path).keys
        (path / Folder(path).manifest().table.file).unlink()
        index_into(path, folder)
        assert Index.load(path).keys == keys
