import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file

import gpuret
from gpuret import Index, StoreError, index_into
from gpuret.store.folder import Folder
from tests.pictures import assert_close, assert_same_index, texture, textures, write_folder

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"
POOL = textures(4, 2, height=32, width=64)


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix != ".lock"}


FIRST_METHODS = [path.name for path in sorted(FIXTURES.iterdir()) if path.is_dir()]


@pytest.mark.parametrize("method", FIRST_METHODS)
def test_stored_fixtures_open_and_search_as_they_did(method, device):
    """These files stand for users' indexes: never regenerate them."""
    index, expected = (
        Index.load(FIXTURES / method, device),
        json.loads((FIXTURES / "expected.json").read_text())[method],
    )
    assert index.keys == expected["keys"] and list(index.skipped.values()) == expected["skipped"]
    hits = index.search(FIXTURES / "query.png", 3)
    assert hits.keys[0] == expected["hits"]
    if method == "signature":  # it is calibrated anew, so its old distances are checked on the stored statistics
        statistics, folder = index.snapshot().collection.stored_rows().take(range(6))["statistics"], FIXTURES / method
        old = load_file(folder / json.loads((folder / "manifest.json").read_text())["calibration"]["file"])
        y = (statistics - old["mean"]) @ old["projection"]
        y /= (y.square().sum(1, True) + 1).sqrt()
        assert_close(torch.cdist(y, y), expected["pairwise"], 2e-3)
        return
    assert_close(index.pairwise(), expected["pairwise"], 2e-3)
    assert_close(hits.distances[0], expected["distances"], 5e-3)


@pytest.mark.parametrize("method", ["weibull", "signature"])
def test_format_2_fixtures_open_and_search_as_they_did(method, device):
    """These too stand for users' indexes: never regenerate them."""
    folder = FIXTURES.with_name("format-2")
    index, expected = Index.load(folder / method, device), json.loads((folder / "expected.json").read_text())[method]
    assert index.keys == expected["keys"] and list(index.skipped.values()) == ["the file is empty"]
    assert_close(index.pairwise(), expected["pairwise"], 2e-3)
    assert_close(index.search(FIXTURES / "query.png", 3).distances[0], expected["distances"], 5e-3)


@pytest.mark.parametrize("method", ["weibull", "signature"])
@pytest.mark.parametrize("compact", [False, True])
def test_a_format_1_index_grows(method, compact, tmp_path, folder, cli):
    path = shutil.copytree(FIXTURES / method, tmp_path / "i")
    before, files = Index.load(path), snapshot(path)
    cli("remove", path, "no such key", status=2)
    assert snapshot(path) == files
    Index.load(path).add(texture(5), keys=["new"]).remove(before.keys[1]).save(path)
    index_into(path, folder.rename(tmp_path / "more") / "kind1")
    if compact:
        cli("compact", path)
    after = Index.load(path)
    assert after.keys == [before.keys[0], *before.keys[2:], "new#0,0", *(f"kind1/{n}.png#0,0" for n in range(4))]
    assert after.skipped == before.skipped and after.settings.rules.pages == "first" and not gpuret.verify(path)
    kept = before.remove(before.keys[1]).snapshot().collection.stored_rows().take(range(5))
    for name, value in after.snapshot().collection.stored_rows().take(range(5)).items():
        assert torch.equal(value, kept[name])


STEPS = st.lists(
    st.tuples(st.sampled_from(["add", "add", "remove", "save", "load", "copy", "look"]), st.integers(0, 99)),
    max_size=14,
)


@settings(max_examples=40)
@given(STEPS, st.sampled_from(["weibull", "signature"]))
@pytest.mark.slow
def test_any_history_agrees_with_a_dictionary(steps, method):
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "first")
        index = Index.build(POOL[0], method, tile=32, keys=["p"])
        index.save(path)
        model = {"p#0,0": POOL[0][:, :32], "p#0,32": POOL[0][:, 32:]}
        saved = dict(model)
        for number, (step, n) in enumerate(steps):
            if step == "add":
                index.add(POOL[n % 8], keys=[f"{n}#{number}"])
                model |= {f"{n}#{number}#0,{x}": POOL[n % 8][:, x : x + 32] for x in (0, 32)}
            elif step == "remove" and model:
                index.remove(key := list(model)[n % len(model)])
                del model[key]
            elif step in ("save", "copy"):
                index.save(path := path if step == "save" else Path(scratch, str(number)))
                saved = dict(model)
            elif step == "load":
                index, model = Index.load(path), dict(saved)
            elif step == "look":
                assert len(index.pairwise()) == len(model)
            assert index.keys == list(model) and len(index) == len(model)
        for actual, expected in ((index, model), (Index.load(path), saved)):
            assert actual.keys == list(expected)
            if expected:
                assert_close(actual.pairwise(), Index.build(list(expected.values()), method).pairwise())


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    path = tmp_path_factory.mktemp("stored") / "i"
    index = Index.build(POOL[:5], "signature")
    index.save(path)
    index.add(POOL[5:]).remove("1").save(path)
    return path, index


@settings(max_examples=120)
@given(
    st.integers(0, 99),
    st.one_of(st.floats(0, 1, exclude_max=True), st.floats(0, 0.01)),
    st.sampled_from(["flip", "cut", "delete"]),
    st.integers(0, 7),
)
def test_damage_gives_our_error_or_the_right_answer(stored, which, where, how, bit):
    files = snapshot(stored[0])
    name = sorted(files, key=lambda name: len(files[name]))[which % len(files)]
    data, at = bytearray(files.pop(name)), int(where * (stored[0] / name).stat().st_size)
    data[at] ^= 1 << bit
    files |= {"flip": {name: data}, "cut": {name: data[:at]}, "delete": {}}[how]
    with tempfile.TemporaryDirectory() as scratch:
        for other, content in files.items():
            Path(scratch, other).write_bytes(content)
        try:
            index = Index.load(scratch)
        except StoreError as error:
            assert name in str(error)
        else:
            assert_same_index(index, stored[1], 0)


def test_loading_refuses_other_versions_links_and_outside_paths(stored, tmp_path):
    copy = shutil.copytree(stored[0], tmp_path / "i")
    manifest = Folder(copy).manifest()
    shard = copy / manifest.shards[0].file
    shard.rename(tmp_path / shard.name)
    shard.symlink_to(tmp_path / shard.name)
    with pytest.raises(StoreError, match="is a link"):
        Index.load(copy)
    manifest.shards[0] = type(manifest.shards[0])(f"../{shard.name}", 0, "", "")
    Folder(copy).commit(manifest)
    with pytest.raises(StoreError, match=r"manifest\.json is damaged"):
        Index.load(copy)
    (copy / "manifest.json").write_text('{"format": "gpuret-index", "version": 3}')
    with pytest.raises(StoreError, match=r"manifest\.json has format version 3.*upgrade"):
        Index.load(copy)
    os.truncate(copy / "manifest.json", 1 << 36)
    with pytest.raises(StoreError, match="limit"):
        Index.load(copy)


def test_saving_back_writes_only_the_change_and_many_shards_keep_their_order(tmp_path):
    index = Index.build(POOL[0], "weibull")
    index.save(tmp_path / "i")
    for n in range(1, 13):
        before = snapshot(tmp_path / "i")
        index.add(POOL[n % 8]).save(tmp_path / "i")
        del before["manifest.json"]
        assert before.items() <= snapshot(tmp_path / "i").items()
    assert Index.load(tmp_path / "i").keys == list(map(str, range(13)))


def test_nothing_else_is_overwritten(folder, tmp_path):
    index_into(tmp_path / "i", folder, method="weibull", tile=32)
    before = snapshot(tmp_path / "i")
    for settings_, message in [
        ({"tile": 64}, "tile=32, not 64"),
        ({"method": "ggd"}, "method=weibull, not ggd"),
        ({"gray": True}, "gray"),
    ]:
        with pytest.raises(StoreError, match=message):
            index_into(tmp_path / "i", folder, **settings_)
    other = Index.build(POOL, "ggd")
    with pytest.raises(StoreError, match="method=weibull"):
        other.save(tmp_path / "i")
    for path in (folder, folder / "kind0" / "0.png"):
        with pytest.raises(StoreError, match="not an index"):
            other.save(path, overwrite=True)
    assert snapshot(tmp_path / "i") == before and len(list(folder.rglob("*"))) == 15
    first, second = Index.load(tmp_path / "i"), Index.load(tmp_path / "i")
    first.remove(first.keys[0]).save(tmp_path / "i")
    with pytest.raises(StoreError, match="changed since"):
        second.save(tmp_path / "i")
    other.save(tmp_path / "i", overwrite=True)
    assert_same_index(Index.load(tmp_path / "i"), other)


def test_nothing_indexable_leaves_no_index(tmp_path):
    (tmp_path / "p").mkdir()
    for message in ("found no pictures", "none of the 1 pictures.*empty"):
        with pytest.raises(gpuret.GpuretError, match=message):
            index_into(tmp_path / "i", tmp_path / "p")
        assert not (tmp_path / "i").exists()
        (tmp_path / "p" / "a.png").touch()


def test_running_again_reads_only_new_and_changed_files(folder, tmp_path):
    path = tmp_path / "i"
    assert index_into(path, folder, method="weibull").indexed == 12
    before = snapshot(path)
    assert index_into(path, folder).unchanged == 12 and snapshot(path) == before
    keys = Index.load(path).keys
    Image.fromarray(texture(7)).save(folder / "kind0" / "1.png")
    Image.fromarray(texture(8)).save(folder / "a.png")
    (folder / "kind2" / "3.png").write_bytes(b"spoilt")
    (folder / "kind1" / "0.png").unlink()
    done, index = index_into(path, folder), Index.load(path)
    assert (done.indexed, done.unchanged, len(done.skipped)) == (2, 9, 1)
    assert index.keys == [*keys[:-1], "pictures/a.png"] and index.search(texture(7), 1).indices.item() == 1
    (folder / "kind2" / "3.png").unlink()
    assert index_into(path, folder, prune=True) == gpuret.jobs.indexing.Summary(11, 0, 11, {}, pruned=1)


def test_a_file_that_was_out_of_reach_keeps_its_rows(folder, tmp_path):
    (folder / "link.png").symlink_to(target := shutil.copy(folder / "kind0" / "0.png", tmp_path / "target.png"))
    index_into(tmp_path / "i", folder, method="weibull")
    target.rename(tmp_path / "away")
    assert len(index_into(tmp_path / "i", folder).skipped) == 1
    (tmp_path / "away").rename(target)
    assert index_into(tmp_path / "i", folder) == gpuret.jobs.indexing.Summary(13, 0, 13, {})


def test_a_moved_source_is_recognised_and_a_namesake_is_not(folder, tmp_path):
    index_into(tmp_path / "i", folder, method="weibull")
    moved = shutil.copytree(folder, tmp_path / "moved" / "pictures", copy_function=shutil.copyfile)
    shutil.rmtree(folder)
    assert index_into(tmp_path / "i", moved).rows == 12 and Index.load(tmp_path / "i").sources == {
        "pictures": str(moved)
    }
    shutil.rmtree(moved)
    assert index_into(tmp_path / "i", write_folder(tmp_path / "other" / "pictures", height=40)).rows == 24


@pytest.mark.parametrize("method", ["weibull", "signature"])
def test_merging_equals_indexing_together(method, folder, tmp_path):
    namesake = write_folder(tmp_path / "b" / "pictures", 4, 1, height=40)
    first, second = Index.build(folder, method), Index.build(namesake, method)
    assert_same_index(first.merge(second).merge(second), Index.build(folder, method).add(namesake))
    with pytest.raises(StoreError, match="different settings"):
        first.merge(Index.build(folder, method, tile=32))
    with pytest.raises(StoreError, match="both indexes have '0'"):
        Index.build(POOL[0], method).merge(Index.build(POOL[1], method))


def test_a_second_writer_is_told_and_a_reader_sees_a_whole_state(folder, tmp_path, monkeypatch):
    index_into(tmp_path / "i", folder, method="weibull")
    with Folder(tmp_path / "i").writing():
        with pytest.raises(StoreError, match="another process"):
            index_into(tmp_path / "i", folder)
        assert len(Index.load(tmp_path / "i")) == 12
    mapped = Folder.map

    def rewritten_meanwhile(self, blob):
        monkeypatch.undo()
        Index.build(POOL, "weibull").save(tmp_path / "i", overwrite=True)
        return mapped(self, blob)

    monkeypatch.setattr(Folder, "map", rewritten_meanwhile)
    assert len(Index.load(tmp_path / "i")) == 8


@pytest.mark.parametrize("method", ["weibull", "signature"])
def test_a_disk_that_fills_at_any_write_loses_nothing(method, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("gpuret.pipeline.stages.BATCH_BYTES", 1)
    clean, fsync = Index.build(folder, method), os.fsync
    for allowed in range(0, 40, 3):
        left = iter(range(allowed))

        def filling(descriptor, left=left):
            if next(left, None) is None:
                raise OSError(errno.ENOSPC, "No space left on device")
            fsync(descriptor)

        path = tmp_path / str(allowed)
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(os, "fsync", filling)
            index_into(path, folder, method=method, memory="1M")
        kept = len(Index.load(path)) if path.exists() else 0
        assert index_into(path, folder, method=method).unchanged == kept >= (allowed - 4) // 4
        assert_same_index(Index.load(path), clean)


KILLED_AT_A_SYNC = """
import os, signal, sys, gpuret.cli, gpuret.pipeline.stages
gpuret.pipeline.stages.BATCH_BYTES, left, fsync = 20_000, iter(range(int(sys.argv.pop(1)))), os.fsync
os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL) if next(left, None) is None else fsync(descriptor)
gpuret.cli.main()
"""


@pytest.mark.slow
def test_the_same_command_finishes_a_killed_job(tmp_path):
    folder = write_folder(tmp_path / "pictures", 6, 20, height=96, width=96)
    (folder / "kind3" / "bad.png").touch()
    clean, partial = Index.build(folder, tile=48), 0
    for moment in range(50):
        path = tmp_path / str(moment)
        arguments = ["index", folder, "--tile", "48", "--memory", "16M", "--workers", str(moment % 3), "-o", path]
        done = subprocess.run([sys.executable, "-c", KILLED_AT_A_SYNC, str(moment), *arguments], capture_output=True)
        assert done.returncode == -signal.SIGKILL, done.stderr
        kept = Index.load(path).keys if (path / "manifest.json").exists() else []
        partial += 0 < len(kept) < len(clean)
        assert kept == [key for key in clean.keys if key in set(kept)]
        done = index_into(path, folder, tile=48)
        assert done.unchanged == len(kept) // 4 and len(done.skipped) == 1
        index = Index.load(path)
        assert index.keys == clean.keys
        assert_close(
            index.search_keys(clean.keys[::40], 480).distances, clean.search_keys(clean.keys[::40], 480).distances
        )
        assert not list(path.glob("*tmp"))
    assert partial


def test_names_that_are_not_utf8_survive(tmp_path):
    (tmp_path / "p").mkdir()
    name = os.fsdecode(b"caf\xe9.png")
    Image.fromarray(POOL[0]).save(tmp_path / "p" / name)
    index_into(tmp_path / "i", tmp_path / "p", method="weibull")
    index = Index.load(tmp_path / "i")
    index.export(tmp_path / "e.npz")
    assert index.keys == [f"p/{name}"] == np.load(tmp_path / "e.npz")["keys"].tolist()
    assert index_into(tmp_path / "i", tmp_path / "p").unchanged == 1
