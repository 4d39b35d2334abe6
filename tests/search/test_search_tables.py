"""Searching rows that lie in many segments, that change, and that several threads or ranks share."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gpuret
from gpuret.distances.copula import CopulaKL
from gpuret.distances.copula_proxy import GaussianProxy
from gpuret.distances.euclidean import Euclidean
from gpuret.jobs import outputs
from gpuret.runtime.device import Resources
from gpuret.runtime.feature_table import FeatureTable, Segment
from gpuret.runtime.ranks import Team
from gpuret.runtime.tensors import length, move
from gpuret.search.engine import Engine, Request
from gpuret.search.matrix import matrix
from tests.pictures import assert_close, textures
from tests.search.test_search_launches import Launches
from tests.vectors import assert_exact, engine_of, random_vectors, table_of

NEAREST, SHORTLISTED = Request(3), Request(3, shortlist=8)
METHOD = gpuret.GaussianCopula(samples=32)


def in_segments(x, rows, slots=None):
    return FeatureTable([Segment.of({"vector": part}) for part in x.split(rows)], slots)


@pytest.fixture(scope="module")
def models():
    """200 different copula models."""
    features = gpuret.Index.build(textures(5, 4), METHOD, gray=True, device="cpu").engine.features
    features = features.take(np.arange(200) % 20)
    return features | {"scale": features["scale"] * (random_vectors(200, 6) / 3).exp()}


@pytest.fixture
def prepared(monkeypatch):
    """How many float32 rows the distance and its proxy have prepared."""
    counts = {CopulaKL: 0, GaussianProxy: 0}
    for kind in counts:

        def prepare(self, features, plain=kind.prepare):
            counts[type(self)] += length(features) * (features["shape"].dtype == torch.float32)
            return plain(self, features)

        monkeypatch.setattr(kind, "prepare", prepare)
    return counts


@given(st.integers(1, 900), st.lists(st.integers(0, 1999), max_size=30), st.integers(0, 999), st.integers(0, 1000))
def test_a_table_gives_its_rows_however_they_lie(segment_rows, moved, start, count):
    x, slots = random_vectors(2000, 2), np.arange(2000)
    slots[moved] = slots[moved[::-1]]
    table = in_segments(x, segment_rows, slots)
    for rows in (range(start, start + count), np.array(moved, np.int64), torch.tensor(moved, dtype=torch.int64)):
        assert torch.equal(table.take(rows)["vector"], x[slots[np.array(list(rows), np.int64)]])


def test_a_query_among_mapped_vectors_keeps_and_copies_next_to_nothing():
    x, slots = random_vectors(200_000, 65), np.arange(200_000)
    slots[::5000] = slots[::5000][::-1].copy()
    engine = Engine(Euclidean(), in_segments(x, 6000, slots), Resources.choose("cpu", "4G"))
    with Launches() as launches:
        result = engine.search(table_of(x[:1] + 0.5), NEAREST)
    assert_exact(result, x[:1] + 0.5, x[slots], NEAREST)
    assert launches.largest < x.numel() / 10 and engine.scorer().b.table() is engine.features


def test_changes_prepare_only_the_new_rows(models, prepared, device):
    everything, resources = FeatureTable.of(move(models, device)), Resources.choose(device, "1G")
    rows = np.arange(100)
    engine = Engine(METHOD.distance, everything.select(rows), resources)
    first, first_result = engine, engine.search(None, SHORTLISTED)
    changes = [
        [np.arange(101)],  # an append
        [np.array([*range(40), 150, *range(41, 101)])],  # a replacement
        [np.arange(3, 103), np.arange(5, 110)],  # two changes with no search between them
        [np.arange(60, 90)],  # most rows go
    ]
    for steps in changes:
        before = set(rows)
        for changed in steps:
            earlier = np.array([list(rows).index(row) if row in rows else -1 for row in changed])
            engine, rows = engine.updated(everything.select(changed), earlier), changed
        prepared.update(dict.fromkeys(prepared, 0))
        results = engine.search(None, SHORTLISTED), engine.search(None, NEAREST)
        assert set(prepared.values()) == {len(set(rows) - before)}
        fresh = Engine(METHOD.distance, everything.select(rows), resources)
        for result, request in zip(results, (SHORTLISTED, NEAREST)):
            assert torch.equal(result[1], fresh.search(None, request)[1])
    assert sum(segment.rows for segment in engine.scorer().b.table().segments) == 30
    assert torch.equal(first.search(None, SHORTLISTED)[1], first_result[1])


def test_appends_leave_the_prepared_rows_where_they_are(models):
    everything = FeatureTable.of(models)
    engine = Engine(METHOD.distance, everything.select(np.arange(120)), Resources.choose("cpu", "1G"))
    address = engine.scorer().b.table().segments[0].features["samples0"].data_ptr()
    for count in range(121, 200):
        engine = engine.updated(everything.select(np.arange(count)), np.array([*range(count - 1), -1]))
        segments = engine.scorer().b.table().segments
        assert segments[0].features["samples0"].data_ptr() == address and len(segments) <= 8
    assert_close(matrix(engine.scorer()), matrix(engine.among(list(range(199)))))


def test_an_engine_can_be_emptied_and_filled(models):
    table, nothing = FeatureTable.of(models), np.empty(0, np.int64)
    engine = Engine(METHOD.distance, table, Resources.choose("cpu"))
    expected = engine.search(None, SHORTLISTED)[1]
    empty = engine.updated(table.select(nothing), nothing)
    assert empty.search(None, SHORTLISTED)[1].shape == (0, 0)
    assert torch.equal(empty.updated(table, np.full(200, -1)).search(None, SHORTLISTED)[1], expected)


@pytest.mark.parametrize("memory", ["1M", "1G"])
def test_threads_share_an_engine(memory, models, prepared):
    table = FeatureTable.of(models).select(np.arange(30))
    requests = [NEAREST, SHORTLISTED, Request(3, rerank="diffusion"), Request(radius=1.0)] * 2
    alone, shared = (Engine(METHOD.distance, table, Resources.choose("cpu", memory)) for _ in range(2))
    expected = [alone.search(None, request) for request in requests]
    serial = dict(prepared)
    with ThreadPoolExecutor(8) as pool:
        for result, wanted in zip(pool.map(partial(shared.search, None), requests), expected):
            assert torch.equal(result[1], wanted[1])
    assert memory == "1M" or all(prepared[kind] <= 2 * serial[kind] + 8 for kind in prepared)


@pytest.mark.parametrize("request_", [NEAREST, SHORTLISTED, Request(radius=1.0), Request(3, rerank="diffusion")])
def test_another_table_is_searched_and_the_job_resumes(request_, models, tmp_path, monkeypatch):
    table = FeatureTable.of(models)
    engine = Engine(METHOD.distance, table.select(np.arange(40)), Resources.choose("cpu", "1M"))
    queries, results, units = table.select(np.arange(200)[::-1].copy()), [], []
    expected = engine.search(queries, request_)
    done = outputs._Checkpoints.done

    def interrupted(checkpoints, unit):
        done(checkpoints, unit)
        if (tmp_path / "k.partial").exists():  # and not the job that makes the graph for diffusion
            units.append(unit)
            if len(units) == 2:
                raise InterruptedError

    monkeypatch.setattr(outputs._Checkpoints, "done", interrupted)
    monkeypatch.setattr(outputs, "CHECKPOINT_SECONDS", -1)
    monkeypatch.setattr(outputs, "CHECKPOINT_RATIO", -1)
    with pytest.raises(InterruptedError):
        outputs.write_knn(engine, request_, tmp_path / "k", Team(), results.append, queries)
    outputs.write_knn(engine, request_, tmp_path / "k", Team(), results.append, queries)
    assert torch.equal(results[0][1], expected[1]) and not list(tmp_path.iterdir())
    assert units == list(range(len(units)))


def test_unproven_rows_stay_unproven_across_a_restart(cuda, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(outputs, "CHECKPOINT_SECONDS", -1)
    monkeypatch.setattr(outputs, "CHECKPOINT_RATIO", -1)
    x, results = random_vectors(1500, 4), []
    x[::30] = x[0] + 1e-5 * random_vectors(50, 4, 1)
    x = x.to(cuda)
    with pytest.raises(ZeroDivisionError):
        outputs.write_knn(engine_of(x, "64M"), NEAREST, tmp_path / "k", Team(), lambda result: 1 / 0)
    caplog.set_level(logging.DEBUG, "gpuret")
    outputs.write_knn(engine_of(x, "64M"), NEAREST, tmp_path / "k", Team(), results.append)
    assert_exact(results[0], None, x, NEAREST)
    _, again, *_ = (record.args[0] for record in caplog.records if record.msg.startswith("searching"))
    assert "resuming" in caplog.text and 50 <= again < 1500


@pytest.mark.skipif(os.name != "posix", reason="only POSIX systems lock pages")
def test_ranks_write_the_matrix_only_under_a_lock_on_whole_pages(tmp_path, monkeypatch):
    import fcntl
    import io

    held, writes, lockf = {}, [], fcntl.lockf

    def recording(file, command, size, start):
        lockf(file, command, size, start)
        assert start % outputs.LOCK_BYTES == size % outputs.LOCK_BYTES == 0
        held[file.name] = range(start, start + size) if command == fcntl.LOCK_EX else range(0)

    class Watched(io.FileIO):
        def write(self, data):
            writes.append(self.tell() in held[self.name] and self.tell() + len(data) - 1 in held[self.name])
            return super().write(data[:100])  # a system may take only part of what it is given

    team, scorer = Team(), engine_of(random_vectors(300, 3), "4M").scorer()
    team.size, team.wait, team.broadcast_from_first, team.claim_work = 2, lambda: None, lambda decide: decide(), range
    monkeypatch.setattr(fcntl, "lockf", recording)
    monkeypatch.setattr(outputs, "open", lambda path, *_: Watched(path, "r+"), raising=False)
    monkeypatch.delattr(os, "pwrite")
    outputs.write_matrix(scorer, tmp_path / "m.npy", team, lambda: None)
    assert writes and all(writes) and not any(held.values())
    assert_close(np.load(tmp_path / "m.npy"), matrix(scorer), 0)
