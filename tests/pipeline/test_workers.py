"""Worker processes, threads, and the way from files to rows."""

import os
import signal
import struct
import subprocess
import sys
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import tifffile
import torch
from PIL import Image

import gpuret
from gpuret import Index, index_into
from gpuret.pipeline import pool as workers
from gpuret.pipeline import scheduler, stages
from gpuret.sources import objects
from tests.pictures import assert_close, assert_same_index, texture, textures, write_folder


def children():
    return psutil.Process().children()


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Many sizes and depths, both kinds of tar, a scan, and files that cannot be used."""
    root = write_folder(tmp_path_factory.mktemp("mixed") / "pictures", 3, 8)
    for n in range(12):
        Image.fromarray(texture(n, 1, 40 + 7 * n, 130 - 5 * n)).save(root / f"size{n}.jpg")
        tifffile.imwrite(root / f"deep{n}.tif", texture(n, 2)[..., 0] * np.uint16(16))
    for name, mode in (("plain.tar", "w"), ("packed.tar.gz", "w:gz")):
        with tarfile.open(root / name, mode) as archive:
            archive.add(root / "kind1", "inner")
    tifffile.imwrite(root / "scan.tif", np.tile(texture(4, 0, 128, 128), (5, 4, 1)), tile=(64, 64))
    (root / "empty.png").touch()
    return root


@pytest.mark.parametrize("rules", [{}, {"tile": 40, "memory": "16M"}, {"tile": 64, "stride": 48}, {"max_side": 60}])
def test_workers_give_the_rows_of_the_calling_process(mixed, rules, device):
    here, there = (Index.build(mixed, "weibull", workers=count, device=device, **rules) for count in (0, 2))
    assert there.keys == here.keys and there.skipped == here.skipped and there.ranges == {"integer": (0, 4095)}
    assert_close(there.features["scale"], here.features["scale"], 1e-4)
    assert not children()


def test_queries_through_workers_keep_their_order(mixed):
    index = Index.build(mixed, "weibull")
    queries = [mixed / "size3.jpg", mixed / "kind2", texture(0), mixed / "packed.tar.gz", mixed / "deep1.tif"]
    here, there = (index.search(queries, 1, workers=count) for count in (0, 2))
    assert there.queries == here.queries and there.queries[:2] == ["pictures/size3.jpg", "pictures/kind2/0.png"]
    assert there.keys == here.keys and there.distances.max() < 1e-4


def test_a_piece_larger_than_a_slot_arrives_whole(folder, monkeypatch):
    pool = workers.Pool
    monkeypatch.setattr(scheduler, "Pool", lambda size, slots, slot_bytes, *rest: pool(size, slots, 4096, *rest))
    assert_same_index(Index.build(folder, "weibull", workers=1), Index.build(folder, "weibull", workers=0))


def test_only_a_large_job_starts_workers(folder, monkeypatch):
    started, start = [], workers._Worker
    monkeypatch.setattr(workers, "_Worker", lambda *arguments: started.append(1) or start(*arguments))
    Index.build(folder, "weibull")
    assert not started
    monkeypatch.setattr("gpuret.pipeline.scheduler.SMALL_JOB_BYTES", 50_000)
    assert len(Index.build(folder, "weibull")) == 12 and started


def sabotage(monkeypatch, code):
    """Run `code` in each worker as it opens a file at `path`."""
    hook = f"import os, sys; sys.addaudithook(lambda event, a: event == 'open' and (lambda path: {code})(str(a[0]))); "
    monkeypatch.setattr(workers, "_PROGRAM", hook + workers._PROGRAM)


def test_workers_never_import_torch(mixed, monkeypatch):
    sabotage(monkeypatch, "'torch' in sys.modules and os.abort()")
    assert list(Index.build(mixed, "weibull", workers=1, max_side=120).skipped) == [str(mixed / "empty.png")]


def test_a_file_that_crashes_its_worker_costs_only_itself(folder, monkeypatch):
    sabotage(monkeypatch, "path.endswith('kind1/2.png') and os.abort()")
    index = Index.build(folder, "weibull", workers=2)
    assert index.skipped == {str(folder / "kind1" / "2.png"): "it crashed the decoder twice"}
    assert_same_index(index, Index.build(folder, "weibull").remove("pictures/kind1/2.png"))


def test_a_killed_worker_costs_nothing(mixed, tmp_path, monkeypatch):
    """The scan is left out: it is long enough to be in hand at two deaths, and would then be blamed for them."""
    sources = [path for path in sorted(mixed.iterdir()) if path.name != "scan.tif"]
    clean = Index.build(sources, "weibull", tile=40)
    take, victims = stages.Stages.take, iter(["", "kill", "", "", "", "kill"] + [""] * 4 + ["kill"])

    def killing(self, parcel, at_once):
        if next(victims, None):
            children()[0].kill()
        return take(self, parcel, at_once)

    monkeypatch.setattr(stages.Stages, "take", killing)
    done = index_into(tmp_path / "i", sources, method="weibull", tile=40, workers=2, memory="8M")
    assert next(victims, None) is None and done.skipped == clean.skipped
    assert_same_index(Index.load(tmp_path / "i"), clean)


def test_a_scan_whose_worker_dies_midway_has_each_tile_once(mixed, monkeypatch):
    clean, take, count = Index.build(mixed / "scan.tif", "weibull", tile=32), stages.Stages.take, iter(range(999))
    monkeypatch.setattr(
        stages.Stages, "take", lambda *a, **k: (next(count) == 3 and children()[0].kill()) or take(*a, **k)
    )
    assert_same_index(Index.build(mixed / "scan.tif", "weibull", tile=32, workers=1, memory="8M"), clean)


def test_workers_that_cannot_start_are_reported(folder, monkeypatch):
    monkeypatch.setattr(workers, "_PROGRAM", "import no_such_module")
    with pytest.raises(gpuret.GpuretError, match=r"no_such_module.*--workers 0"):
        Index.build(folder, "weibull", workers=1)


def test_workers_need_no_main_guard_and_die_with_their_parent(folder, tmp_path):
    (tmp_path / "script.py").write_text(
        "import gpuret, os, sys, time\n"
        "gpuret.Weibull.extract_mixed = lambda *_: (os.fork() and print(flush=True), time.sleep(60))\n"
        "gpuret.Index.build(sys.argv[1], 'weibull', workers=2)\n"
    )
    parent = psutil.Popen([sys.executable, tmp_path / "script.py", folder], stdout=subprocess.PIPE, process_group=0)
    try:
        parent.stdout.readline()
        started = [child for child in parent.children() if "gpuret.pipeline.worker_main" in " ".join(child.cmdline())]
        assert len(started) == 2 and not any("/dev/shm" in mapping.path for mapping in started[0].memory_maps())
        parent.kill()
        parent.wait()
        for _ in range(300):
            alive = [one for one in started if one.is_running() and one.status() != psutil.STATUS_ZOMBIE]
            if alive:
                time.sleep(0.1)
        assert not alive
    finally:
        os.killpg(parent.pid, signal.SIGKILL)


@pytest.mark.parametrize("count", [0, 2])
def test_running_out_of_memory_gives_smaller_batches_and_the_same_rows(count, folder, monkeypatch):
    expected, extract, sizes = Index.build(folder, "weibull", tile=32), gpuret.Weibull.extract_mixed, []

    def limited(self, stacks):
        sizes.append(sum(map(len, stacks)))
        if sizes[-1] > most:
            raise torch.OutOfMemoryError
        return extract(self, stacks)

    monkeypatch.setattr(gpuret.Weibull, "extract_mixed", limited)
    most = 3
    assert_same_index(Index.build(folder, "weibull", tile=32, workers=count), expected)
    assert max(sizes) > 3 and sum(size for size in sizes if size <= 3) == 48
    most = 0
    with pytest.raises(torch.OutOfMemoryError):
        Index.build(folder, "weibull", workers=count)
    assert not children()


def test_batches_run_on_one_thread_each_and_the_hosts_settings_stay(monkeypatch):
    seen, extract, before = set(), gpuret.Weibull.extract_mixed, torch.get_num_threads()
    monkeypatch.setattr(gpuret.Weibull, "extract_mixed", lambda *a: seen.add(torch.get_num_threads()) or extract(*a))
    Index.build(textures(), "weibull", memory="4M", device="cpu")
    with ThreadPoolExecutor(1) as new_thread:
        assert seen == {1} and torch.get_num_threads() == new_thread.submit(torch.get_num_threads).result() == before


@pytest.mark.parametrize("rules", [{}, {"tile": 32}, {"max_side": 48}, {"bands": 1}])
def test_tensors_that_stay_tensors_give_the_rows_of_arrays(rules, monkeypatch):
    """On a GPU tensors are never turned into arrays. Here that path runs on the CPU."""
    pictures = textures() / np.float32(255)
    pictures[5, :9, :9] = np.nan
    expected, batch = Index.build(pictures, "weibull", **rules), torch.tensor(pictures).permute(0, 3, 1, 2)
    monkeypatch.setattr(objects, "to_numpy", lambda tensor: tensor)
    for images in (batch, list(batch)):
        assert_same_index(Index.build(images, "weibull", **rules), expected)


def test_overlapping_tiles_reach_the_edges(device):
    picture = texture(1, 0, 100, 80)
    index = Index.build(picture, "weibull", tile=64, stride=16, device=device)
    corners = [(top, left) for top in (0, 16, 32, 36) for left in (0, 16)]
    assert index.keys == [f"0#{top},{left}" for top, left in corners]
    crops = Index.build([picture[top : top + 64, left : left + 64] for top, left in corners], "weibull")
    assert_close(index.features["scale"], crops.features["scale"], 1e-5)


def test_an_iterator_is_not_read_far_ahead(monkeypatch):
    drawn, lead, extract, done = [], [], gpuret.Weibull.extract_mixed, []

    def counting(self, stacks):
        lead.append(len(drawn) - sum(done))
        done.append(sum(map(len, stacks)))
        return extract(self, stacks)

    monkeypatch.setattr(gpuret.Weibull, "extract_mixed", counting)
    picture = texture(0, 0, 256, 256)
    assert len(Index.build((drawn.append(1) or picture for _ in range(400)), "weibull", device="cpu")) == 400
    assert max(lead) < 64 + 16 * torch.get_num_threads()


def test_threads_add_while_others_search():
    pictures, index = textures(8, 5, height=32, width=32), Index.build(texture(9, 0, 32, 32), "weibull", keys=["seed"])
    stop, wrong = threading.Event(), []

    def add(number):
        index.add(pictures[number], keys=[f"p{number}"])
        found = index.search(pictures[number], 1).keys
        wrong.extend(found * (found != [[f"p{number}"]]))

    def churn():
        while not stop.is_set():
            index.add(pictures[0][::-1], keys=["extra"]).knn(2)
            index.remove("extra")

    with ThreadPoolExecutor(5) as pool:
        background = pool.submit(churn)
        try:
            list(pool.map(add, range(40)))
        finally:
            stop.set()
        background.result()
    assert not wrong and sorted(index.keys) == sorted(["seed", *(f"p{n}" for n in range(40))])


@pytest.mark.parametrize("depth", [8, 16])
def test_a_file_that_there_is_no_memory_to_decode_is_skipped(folder, monkeypatch, depth):
    import imagecodecs as png

    data, decode = bytearray((folder / "kind0/0.png").read_bytes()), png.png_decode
    data[16:25] = struct.pack(">IIB", 32_000, 32_000, depth)
    (folder / "huge.png").write_bytes(data)

    def capped(file):
        if file[16:24] == data[16:24]:
            raise MemoryError
        return decode(file)

    monkeypatch.setattr(png, "png_decode", capped)
    index = gpuret.Index.build(folder, "signature", workers=0)
    ((key, why),) = index.skipped.items()
    assert len(index) == 12 and Path(key).name == "huge.png" and "32000x32000" in why
