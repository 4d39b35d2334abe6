"""Readers beside a writer, and jobs that were stopped."""

import itertools
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

import gpuret
from gpuret import Index, index_into
from gpuret.jobs import upkeep
from gpuret.store.folder import Folder
from tests.pictures import assert_same_index, textures, write_folder

PICTURES = textures(2, 3)
WRITERS = {
    "compact": upkeep.compact,
    "remove": lambda path: upkeep.remove(path, ["1"]),
    "merge": lambda path: upkeep.merge(path, [path.with_name("other")]),
    "index": lambda path: index_into(path, PICTURES[:1], keys=["new"]),
}


@contextmanager
def writing_at(moment, write):
    """Call `write` just before the reader's touch of a file with that number. Yields a list of whether it came."""
    touches, came = itertools.count(), []

    def preceded(function):
        def call(*arguments, **options):
            if not came and next(touches) == moment:
                came.append(True)
                write()
            return function(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in [(Folder, "check_size"), (Path, "read_bytes"), (torch, "from_file")]:
            patch.setattr(owner, name, preceded(getattr(owner, name)))
        patch.setattr("safetensors.torch.load_file", preceded(gpuret.store.folder.safetensors.torch.load_file))
        patch.setattr("gpuret.store.folder.safe_open", preceded(gpuret.store.folder.safe_open))
        patch.setattr(torch.UntypedStorage, "from_file", staticmethod(preceded(torch.UntypedStorage.from_file)))
        yield came


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "writer", "mapped_from"),
    [("weibull", "compact", 1 << 30), ("signature", "compact", 0), *(("weibull", writer, 0) for writer in WRITERS)],
)
def test_an_index_opens_whenever_a_writer_strikes(method, writer, mapped_from, tmp_path, monkeypatch):
    monkeypatch.setattr("gpuret.store.folder.MAPPED_FROM_BYTES", mapped_from)
    first, path = tmp_path / "first", tmp_path / "i"
    before = Index.build(PICTURES[:4], method)
    before.save(first)
    before.add(PICTURES[4:]).save(first)
    Index.build(PICTURES[:1], method, keys=["other"]).save(tmp_path / "other")
    WRITERS[writer](shutil.copytree(first, tmp_path / "after"))
    after = Index.load(tmp_path / "after")

    def load():
        index = Index.load(path)
        assert_same_index(index, before if len(index) == len(before) else after)
        assert len(index.add(PICTURES[0], keys=["more"]).pairwise()) == len(index)  # this reads the statistics

    def describe():
        assert dict(upkeep.describe_index(path))["state"] == "complete"

    for read in (load, describe):
        for moment in itertools.count():
            shutil.rmtree(path, ignore_errors=True)
            shutil.copytree(first, path)
            with writing_at(moment, lambda: WRITERS[writer](path)) as came:
                read()
            if not came:
                break
        assert moment > 5


@contextmanager
def stopping():
    """Interrupt a job after its first shard."""
    calls, write = itertools.count(), Folder.write_shard

    def write_once(*arguments):
        if next(calls):
            raise KeyboardInterrupt
        return write(*arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("gpuret.pipeline.stages.BATCH_BYTES", 1)
        patch.setattr("gpuret.jobs.importing.SHARD_BYTES", 64)
        patch.setattr(Folder, "write_shard", write_once)
        yield


def unfinished(path):
    facts = upkeep.describe_index(path)
    places = [value for name, value in facts if name == "unfinished"]
    assert (dict(facts)["state"] == "complete") == (not places)
    return places


@pytest.mark.parametrize("ending", ["index", "add", "remove"])
def test_a_source_stays_unfinished_until_it_is_finished(ending, folder, tmp_path, cli):
    path, other = tmp_path / "i", write_folder(tmp_path / "other", 1, 2)
    with stopping():
        index_into(path, folder, method="weibull", memory="1M")
    cli("index", other, "-o", path)
    Index.load(path).add(PICTURES[0]).save(path)
    index_into(path, folder / "kind2")
    cli("compact", path)
    folder.rename(tmp_path / "hidden"), folder.mkdir()
    index_into(path, [folder, other])
    folder.rmdir(), (tmp_path / "hidden").rename(folder)
    assert unfinished(path) == [str(folder)] and "unfinished" in cli("info", path).out
    Index.build(other, "weibull").save(tmp_path / "small")
    cli("merge", tmp_path / "small", path, "-o", tmp_path / "merged")
    assert unfinished(tmp_path / "merged") == [str(folder)]
    if ending == "index":
        cli("index", folder, "-o", path)
    elif ending == "add":
        Index.load(path).add(folder).save(path)
    else:
        cli("remove", path, "pictures/")
    assert not unfinished(path) and len(Index.load(path)) == (3 if ending == "remove" else 15)
    assert "unfinished_sources" not in (path / "manifest.json").read_text()


def test_single_files_are_finished_by_a_job_that_names_them_all_or_their_folder(folder, tmp_path):
    files = sorted(folder.glob("*/*"))
    for number, finishing in enumerate([files[:-1], sorted(folder.iterdir())]):
        with stopping():
            index_into(path := tmp_path / str(number), files, method="weibull", memory="1M")
        index_into(path, files[:8])
        assert unfinished(path) == [f"{files[8]} and others"]
        files[-1].unlink(missing_ok=True)
        index_into(path, finishing)
        assert not unfinished(path)


def test_arrays_and_vectors_stay_unfinished_too(tmp_path):
    x = np.random.default_rng(0).standard_normal((6, 8), np.float32)
    for path, add in [
        (tmp_path / "a", lambda path, keys: index_into(path, PICTURES, keys=keys, method="weibull", memory="1M")),
        (tmp_path / "v", lambda path, keys: gpuret.import_vectors(path, x, keys)),
    ]:
        with stopping():
            add(path, list("abcdef"))
        add(path, list("uvwxyz"))
        assert unfinished(path) == ["key a"]
        assert add(path, list("abcdef")).rows == 12 and not unfinished(path)


def test_a_stopped_job_does_not_vouch_for_the_range_of_another_source(tmp_path):
    for name, factor in [("first", 16), ("more", 16), ("other", 200)]:
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "stack.npy", PICTURES.astype(np.uint16) * factor + PICTURES[::-1] % 16)
    index_into(tmp_path / "i", tmp_path / "first", method="weibull")
    with stopping():
        index_into(tmp_path / "i", tmp_path / "more", memory="1M")
    with pytest.raises(gpuret.GpuretError, match="--range"):
        index_into(tmp_path / "i", tmp_path / "other")
