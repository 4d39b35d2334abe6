"""Nothing that was indexed is lost: pruning, moved sources, saving over others, and damage."""

import os
import pickle
import shutil
import tarfile

import numpy as np
import pytest
from PIL import Image

import gpuret
from gpuret import Index, StoreError, index_into
from gpuret.store.folder import Folder
from gpuret.store.names import Names
from tests.pictures import assert_close, assert_same_index, texture, textures, write_folder


def emptied(folder):
    shutil.rmtree(folder)
    folder.mkdir()


def test_only_named_sources_that_are_there_are_pruned(folder, tmp_path):
    path, share, linked = tmp_path / "i", write_folder(tmp_path / "share", 1, 2), write_folder(tmp_path / "far", 1, 3)
    (folder / "link").symlink_to(linked)
    assert index_into(path, [folder, share], method="weibull").rows == 17
    emptied(share)
    emptied(linked)
    for sources in ([folder], [folder, share], [share]):
        assert index_into(path, sources, prune=True).rows == 17
    linked.rmdir()
    for name in ("kind0/0.png", "kind1/0.png"):
        (folder / name).unlink()
    assert index_into(path, folder / "kind1", prune=True).pruned == 1
    emptied(folder / "kind2")
    done = index_into(path, folder, prune=True)
    assert (done.pruned, done.rows) == (5, 11)


def test_members_gone_from_a_tar_are_pruned_unless_it_is_damaged(folder, tmp_path, cli):
    def pack(*kinds):
        with tarfile.open(tmp_path / "a.tar", "w") as archive:
            for kind in kinds:
                archive.add(folder / kind, kind)

    pack("kind0", "kind1")
    index_into(tmp_path / "i", tmp_path / "a.tar", method="weibull")
    os.truncate(tmp_path / "a.tar", 30_000)
    done = index_into(tmp_path / "i", tmp_path / "a.tar", prune=True)
    assert done.rows == 8 and done.skipped
    pack("kind1")
    printed = cli("index", tmp_path / "a.tar", "-o", tmp_path / "i", "--prune").err
    assert "4 rows; 0 files indexed, 4 unchanged, 0 skipped, 4 pruned" in printed


@pytest.mark.parametrize("workers", [0, 1])
def test_a_touched_file_keeps_its_rows_without_being_decoded(workers, folder, tmp_path, monkeypatch):
    index_into(tmp_path / "i", folder, method="weibull", tile=32)
    before = Index.load(tmp_path / "i")
    os.utime(folder / "kind1" / "1.png", (1, 1))
    monkeypatch.setattr(gpuret.Weibull, "extract_mixed", None)
    done = index_into(tmp_path / "i", folder, workers=workers)
    assert (done.indexed, done.unchanged) == (0, 12)
    assert_same_index(Index.load(tmp_path / "i"), before, 0)
    revision = Folder(tmp_path / "i").manifest().revision
    assert index_into(tmp_path / "i", folder).unchanged == 12 and Folder(tmp_path / "i").manifest().revision == revision


def test_files_of_one_size_and_time_that_swap_names_are_told_apart(tmp_path):
    (tmp_path / "p").mkdir()
    a, b = tmp_path / "p" / "a.bmp", tmp_path / "p" / "b.bmp"
    for kind, path in enumerate((a, b)):
        Image.fromarray(texture(kind)).save(path)
        os.utime(path, (1, 1))
    index_into(tmp_path / "i", tmp_path / "p", method="weibull")
    a.rename(tmp_path / "spare"), b.rename(a), (tmp_path / "spare").rename(b)
    done = index_into(tmp_path / "i", tmp_path / "p")
    assert (done.moved, done.indexed, done.unchanged) == (2, 0, 0)
    assert Index.load(tmp_path / "i").search(texture(0), 1).keys == [["p/b.bmp"]]


def test_merge_tells_apart_versions_that_share_their_start(tmp_path):
    picture, indexes = texture(1, 0, 256, 256), []
    for _ in range(2):
        picture[-8:] //= 2
        Image.fromarray(picture).save(tmp_path / "a.ppm")
        indexes.append(Index.build(tmp_path, "weibull"))
    with pytest.raises(StoreError, match="different pictures"):
        indexes[0].merge(indexes[1])


@pytest.mark.parametrize("left_behind", [False, True])
@pytest.mark.parametrize("name", ["renamed", "moved/pictures"])
def test_a_source_that_was_renamed_or_moved_is_recognised(name, left_behind, folder, tmp_path):
    index_into(tmp_path / "i", folder, method="weibull")
    os.renames(folder, tmp_path / name)
    if left_behind:
        folder.mkdir()
    done = index_into(tmp_path / "i", tmp_path / name)
    assert (done.rows, done.indexed) == (12, 0) and Index.load(tmp_path / "i").sources == {
        "pictures": str(tmp_path / name)
    }


def test_save_replaces_only_its_own_earlier_state(tmp_path):
    first, second = (Index.build(texture(kind), "weibull") for kind in (0, 1))
    first.save(tmp_path / "i")
    with pytest.raises(StoreError, match=r"another index.*overwrite=True"):
        second.save(tmp_path / "i")
    first.save(tmp_path / "elsewhere")
    first.add(texture(2)).save(tmp_path / "i")
    first.save(tmp_path / "elsewhere")
    Index.load(tmp_path / "i").add(texture(3)).save(tmp_path / "i")
    with pytest.raises(StoreError, match="changed since"):
        first.save(tmp_path / "i")
    assert len(Index.load(tmp_path / "i")) == 3


@pytest.mark.parametrize("method", ["weibull", "signature"])
@pytest.mark.parametrize("how", ["flip", "cut", "delete"])
@pytest.mark.parametrize("mapped_from", [0, 1 << 30])
def test_indexing_again_redoes_only_what_a_damaged_file_held(
    method, how, mapped_from, folder, tmp_path, cli, monkeypatch
):
    monkeypatch.setattr("gpuret.store.folder.MAPPED_FROM_BYTES", mapped_from)
    for kind in range(3):
        index_into(tmp_path / "whole", [*folder.glob(f"kind[0-{kind}]/*"), folder / "kind2" / "3.png"], method=method)
    clean, manifest = Index.load(tmp_path / "whole"), Folder(tmp_path / "whole").manifest()
    assert "as it was written" in cli("verify", tmp_path / "whole").err
    for number, blob in enumerate(manifest.blobs()):
        path = shutil.copytree(tmp_path / "whole", tmp_path / str(number))
        data = bytearray((path / blob.file).read_bytes())
        (path / blob.file).unlink()
        data[len(data) // 2] ^= 1
        if how != "delete":
            (path / blob.file).write_bytes(data if how == "flip" else data[:-9])
        assert blob.file in cli("verify", path, status=1).out and "damaged" in cli("info", path).out
        done = index_into(path, folder)
        assert done.indexed == (blob.rows if blob in manifest.shards else 0) and not gpuret.verify(path)
        repaired = Index.load(path)
        order = [repaired.keys.index(key) for key in clean.keys]
        assert_close(repaired.pairwise()[order][:, order], clean.pairwise())


def test_rows_of_other_sources_in_a_damaged_shard_are_given_up_only_on_request(folder, tmp_path):
    path = tmp_path / "i"
    index_into(path, folder, method="weibull")
    (path / Folder(path).manifest().shards[0].file).unlink()
    with pytest.raises(StoreError, match=r"8 other pictures.*--prune"):
        index_into(path, folder / "kind0")
    assert len(index_into(path, folder / "kind0", prune=True).skipped) == 8 and len(Index.load(path)) == 4
    done = index_into(path, folder)
    assert (done.rows, done.skipped) == (12, {})


def test_a_merge_that_was_killed_can_be_run_again(folder, tmp_path, cli, monkeypatch):
    for kind in range(2):
        index_into(tmp_path / str(kind), folder / f"kind{kind}", method="weibull")
    arguments = "merge", tmp_path / "0", tmp_path / "1", "-o"
    with monkeypatch.context() as patch:
        patch.setattr(Folder, "commit", lambda self, *_: shutil.copytree(self.path, tmp_path / "killed"))
        cli(*arguments, tmp_path / "scratch")
    assert list((tmp_path / "killed").glob("*.safetensors"))
    assert "8 rows" in cli(*arguments, tmp_path / "killed").err and not gpuret.verify(tmp_path / "killed")


def test_a_loaded_signature_index_outlives_a_compaction(tmp_path, cli, monkeypatch):
    monkeypatch.setattr("gpuret.store.folder.MAPPED_FROM_BYTES", 0)
    pictures = textures()
    Index.build(pictures[:8], "signature").save(tmp_path / "i")
    index = Index.load(tmp_path / "i")
    cli("compact", tmp_path / "i")
    index.add(pictures[8:]).save(tmp_path / "i")
    assert_same_index(Index.load(tmp_path / "i"), Index.build(pictures, "signature"))


@pytest.mark.parametrize("method", ["weibull", "signature"])
def test_an_index_pickles(method, folder, tmp_path):
    (folder / "bad.png").touch()
    index_into(tmp_path / "i", folder, method=method, tile=32)
    index = Index.load(tmp_path / "i").remove("pictures/kind0/0.png#0,0")
    data = pickle.dumps(index)
    shutil.rmtree(tmp_path / "i")
    copy = pickle.loads(data)
    assert_same_index(copy, index, 1e-6)
    assert (copy.skipped, copy.sources) == (index.skipped, index.sources) and len(copy.add(texture(5))) == 51


def test_adding_a_row_prepares_only_that_row(monkeypatch):
    index, prepared = Index.build(textures()), []
    index.search(texture(0))
    kind = type(index.method.distance)
    prepare = kind.prepare
    monkeypatch.setattr(kind, "prepare", lambda self, rows: prepared.append(len(rows["dof"])) or prepare(self, rows))
    index.add(texture(7)).remove("3").search(texture(8))
    assert max(prepared) == 1


def test_names_that_share_a_hash_are_told_apart():
    names = Names.of(["a", "é", "", "long name"] + [str(n) for n in range(30)])
    wanted = Names.of(["long name", "x", "", "é"] * 5)
    for count in (4, 20):
        same = [Names(one.text, one.ends, 0 * one.hashes) for one in (names, wanted.take(np.arange(count)))]
        assert same[0].find(same[1]).tolist() == [3, -1, 2, 1] * (count // 4)


def test_a_lost_shard_that_no_row_table_names_is_not_passed_over(folder, tmp_path):
    path = tmp_path / "i"
    index_into(path, folder, method="weibull")
    Index.load(path).add(textures(2, 1)).save(path)
    (path / Folder(path).manifest().shards[-1].file).unlink()
    with pytest.raises(StoreError, match="2 rows whose names are lost"):
        index_into(path, folder)
    assert index_into(path, folder, prune=True).rows == 12 and not gpuret.verify(path)


def test_a_lost_shard_brings_back_no_earlier_version_of_a_file(folder, tmp_path):
    path = tmp_path / "i"
    index_into(path, folder, method="weibull")
    for kind in (5, 6):
        Image.fromarray(texture(kind)).save(folder / "kind0" / "0.png")
        Index.load(path).add(folder).save(path)
    (path / Folder(path).manifest().shards[-2].file).unlink()
    index_into(path, folder, prune=True)
    assert_same_index(Index.load(path), Index.build(folder, "weibull"))


@pytest.mark.parametrize("named", ["", "pictures/kind1"])
def test_a_moved_source_is_recognised_from_above_and_below(named, folder, tmp_path):
    index_into(tmp_path / "i", folder, method="weibull")
    os.renames(folder, tmp_path / "moved" / "pictures")
    assert index_into(tmp_path / "i", tmp_path / "moved" / named).rows == 12


def test_an_empty_source_inside_another_is_not_pruned(folder, tmp_path):
    index_into(tmp_path / "i", folder, method="weibull")
    emptied(folder / "kind1")
    assert index_into(tmp_path / "i", [folder, folder / "kind1"], prune=True).rows == 12
