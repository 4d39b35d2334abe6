"""Outputs, locks, limits, ranks, and the host program's settings."""

import errno
import itertools
import os
import subprocess
import sys
import tarfile
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image

from gpuret import GpuretError, Index, StoreError
from gpuret.report.outputs import check_output, output_file
from gpuret.report.plots import save_figure
from gpuret.runtime import device, limits
from gpuret.runtime.files import exclusive, exclusive_when_free
from tests.pictures import texture, textures

# Outputs


def write_tar(path):
    with tarfile.open(path, "w:gz" if path.suffix == ".tgz" else "w") as archive:
        archive.add(__file__, "a.png")


INPUTS = {
    "a.png": lambda path: Image.fromarray(texture(0)).save(path),
    "spectrogram.png": lambda path: Figure((1, 1)).savefig(path),
    "misnamed.html": lambda path: Image.fromarray(texture(0)).save(path, "JPEG"),
    "a.tar": write_tar,
    "a.tgz": write_tar,
    "stack.npy": lambda path: np.save(path, textures()),
    "labels.npy": lambda path: np.save(path, np.arange(9)),
    "pictures.npz": lambda path: np.savez(path, x=textures()),
    "labels.csv": lambda path: path.write_text("key,label\na.png,oak\n"),
    "wide.csv": lambda path: path.write_text("a.png,oak\n", "utf-16"),
    "paths": lambda path: path.write_text("{0F1E}.png\n"),
}


@pytest.mark.parametrize("name", INPUTS)
def test_no_output_replaces_an_input(name, tmp_path):
    INPUTS[name](path := tmp_path / name)
    before = path.read_bytes()
    (tmp_path / "link.png").symlink_to(path)
    with pytest.raises(StoreError, match="not an earlier output"):
        check_output(path)
    with pytest.raises(StoreError, match="not an earlier output"):
        save_figure(Figure(), tmp_path / "link.png")
    assert path.read_bytes() == before


def test_an_earlier_output_may_be_replaced(tmp_path):
    index = Index.build(textures(), "weibull")
    index.knn(1).save(tmp_path / "k.csv")
    index.knn(1).save(tmp_path / "k.npz")
    index.knn(1).save_html(tmp_path / "k.html")
    index.write_pairwise(tmp_path / "d.npy")
    index.export(tmp_path / "e.npz")
    (tmp_path / "empty.png").touch()
    for kind in ("png", "jpg", "tif", "webp", "svg", "pdf", "eps"):
        (figure := Figure((2, 2))).figimage(texture(0, height=200, width=200))
        save_figure(figure, tmp_path / f"plot.{kind}")
    assert [check_output(path) for path in tmp_path.iterdir()] == list(tmp_path.iterdir())
    with pytest.raises(StoreError, match="an input of this command"):
        check_output(tmp_path / "k.csv", [tmp_path / "absent", tmp_path / "k.csv"])


def test_an_output_is_written_through_a_link(tmp_path):
    (link := tmp_path / "latest.json").symlink_to("run.json")
    for text in ('{"run": 1}', '{"run": 2}'):
        with output_file(link, text=True) as file:
            file.write(text)
        assert link.is_symlink() and (tmp_path / "run.json").read_text() == text


def test_no_output_lands_inside_an_index_or_on_a_pipe(tmp_path):
    Index.build(textures(), "weibull").save(folder := tmp_path / "i")
    (folder / "below").mkdir()
    (tmp_path / "alias").symlink_to(folder)
    (tmp_path / "link.html").symlink_to(folder / "manifest.json")
    for lock in folder.glob("*.lock"):
        lock.unlink()
    for name in ("i/manifest.json", "i/new.csv", "i/below/new.csv", "alias/new.csv", "link.html"):
        with pytest.raises(StoreError, match="inside the index"):
            check_output(tmp_path / name)
    assert check_output(tmp_path / "i/../beside.csv") == tmp_path / "beside.csv"
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(StoreError, match="pipe"):
        check_output(tmp_path / "pipe")


# Locks


@pytest.mark.parametrize("lock", [exclusive, exclusive_when_free])
@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_flock_is_refused(lock, number, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", flock)
    with pytest.raises(StoreError, match="no file locks"), lock(tmp_path / "lock", tmp_path):
        pass
    monkeypatch.undo()
    with lock(tmp_path / "lock", tmp_path):  # nothing was left in the way
        pass


def test_one_lock_refuses_and_the_other_waits(tmp_path):
    def take(lock):
        with lock(tmp_path / "lock", tmp_path):
            return "taken"

    with ThreadPoolExecutor(1) as pool:
        with exclusive(tmp_path / "lock", tmp_path):
            assert "another process" in str(pool.submit(take, exclusive).exception())
            waiting = pool.submit(take, exclusive_when_free)
            with pytest.raises(TimeoutError):
                waiting.result(0.1)
        assert waiting.result() == "taken"


# Limits

CGROUPS = {
    "v2, limited above": {
        "cgroup": "0::/job/step",
        "mountinfo": "1 0 0:1 / {0} rw shared:4 - cgroup2 cgroup2 rw",
        "job/step/cpu.max": "max 100000",
        "job/step/memory.max": "max",
        "job/cpu.max": "550000 100000",
        "job/memory.max": "9000",
        "job/memory.current": "8000",
        "job/memory.stat": "anon 2000\nshmem 1000\nfile 6000\nactive_file 1000\ninactive_file 4000",
    },
    "v1, in a container": {
        "cgroup": "3:cpu,cpuacct:/docker/1\n2:memory:/docker/1\n0::/",
        "mountinfo": "1 0 0:1 /docker/1 {0}/c rw - cgroup cgroup rw,cpu,cpuacct\n"
        "2 0 0:2 /docker/1 {0}/m rw - cgroup cgroup rw,memory",
        "c/cpu.cfs_quota_us": "600000",
        "c/cpu.cfs_period_us": "100000",
        "m/memory.limit_in_bytes": "9000",
        "m/memory.usage_in_bytes": "8000",
        "m/memory.stat": "inactive_file 7\ntotal_active_file 1000\ntotal_inactive_file 4000",
    },
}


@pytest.mark.parametrize("form", CGROUPS)
def test_cores_and_memory_follow_the_cgroup(form, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PROC", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    assert limits.usable_cores() == 64 and limits.available_memory() > 1 << 20
    limits._cgroups.cache_clear()
    for name, text in CGROUPS[form].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text.format(tmp_path) + "\n")
    assert limits.usable_cores() == 6 and device.free_memory(torch.device("cpu")) == 6000
    for ranks, cores in (("2", 3), ("8", 1)):
        monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
        assert limits.usable_cores() == cores


# The device

TOO_OLD = "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver."


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("warned_before", [False, True])
def test_an_old_driver_is_named_in_one_line(warned_before, monkeypatch):
    def is_available():
        if not warned_before:
            warnings.warn(f"CUDA initialization: {TOO_OLD}", stacklevel=1)
        return False

    def init():
        raise RuntimeError(TOO_OLD if warned_before else "Found no NVIDIA driver on your system.")

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, function in {"is_available": is_available, "init": init, "is_initialized": lambda: False}.items():
        monkeypatch.setattr(torch.cuda, name, function)
    for name in ("auto", "cuda"):
        with pytest.raises(GpuretError, match=r"^[^\n]*CUDA 12\.4, is too old.*update the driver.*--device cpu$"):
            device.resolve_device(name)
    assert device.resolve_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert device.resolve_device("auto").type == "cpu"


LEVELS = (torch.backends, torch.backends.cudnn, torch.backends.cuda.matmul)  # each inherits from the one before
LEAVES = (*LEVELS[2:], torch.backends.cudnn.conv, torch.backends.mkldnn.matmul, torch.backends.mkldnn.conv)


@pytest.fixture
def precisions():
    def assign(*values):
        for level, value in zip(LEVELS, values):
            level.fp32_precision = value

    yield assign
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32, torch.backends.mkldnn.matmul.fp32_precision = True, "none"
    assign("none", "none", "none")


def test_precisions_come_back_pinned_or_inherited_as_they_were(precisions):
    def after_changes(*changes):
        return [precisions(*values) or [leaf.fp32_precision for leaf in LEAVES] for values in changes]

    torch.backends.cudnn.allow_tf32 = True  # torch's own default for cuDNN cannot be assigned again
    changes = [(), ("ieee",), ("tf32",), ("none", "ieee"), ("none", "tf32")]
    for values in itertools.product(("none", "ieee", "tf32"), repeat=3):
        precisions(*values)
        expected = after_changes(*changes)
        precisions(*values)
        with device.true_float32(cudnn=True):
            assert {leaf.fp32_precision for leaf in LEAVES} <= {"none", "ieee"}
        assert after_changes(*changes) == expected, values


@pytest.mark.parametrize(
    "choose",
    [
        lambda: None,
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.cudnn, "allow_tf32", False),
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: torch.set_float32_matmul_precision("medium"),
    ],
)
def test_the_older_flags_can_be_read_all_along(choose, precisions):
    def flags():
        legacy = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
        return *legacy, torch.get_float32_matmul_precision(), [leaf.fp32_precision for leaf in LEAVES]

    choose()
    before = flags()
    with device.true_float32(cudnn=True):
        assert flags()[:3] == (False, False, "highest") and set(flags()[3]) <= {"none", "ieee"}
        with torch.backends.cudnn.flags(enabled=True):  # as some networks do, which reads and restores the flag
            pass
    assert flags() == before


def test_frozen_flags_do_not_stop_a_job(monkeypatch):
    monkeypatch.setitem(vars(torch.backends.m), "__allow_nonbracketed_mutation_flag", False)
    assert torch.backends.flags_frozen()
    with device.true_float32(cudnn=True):
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.allow_tf32


def test_a_precision_set_for_all_of_onednn_stays_inherited():
    with torch.backends.mkldnn.flags(allow_tf32=None, fp32_precision="bf16"), device.true_float32():
        assert torch.backends.mkldnn.matmul.fp32_precision == torch.backends.mkldnn.conv.fp32_precision == "ieee"
    assert torch.backends.mkldnn.conv.fp32_precision == torch.backends.fp32_precision == "none"


def test_threads_may_leave_true_float32_in_any_order(precisions):
    precisions("none", "none", "tf32")
    entered, first_left = threading.Event(), threading.Event()

    def second():
        with device.true_float32():
            entered.set()
            first_left.wait()
            return torch.backends.cuda.matmul.fp32_precision

    with ThreadPoolExecutor(1) as pool:
        with device.true_float32():
            seen = pool.submit(second)
            entered.wait()
        first_left.set()
    assert (seen.result(), torch.backends.cuda.matmul.fp32_precision) == ("ieee", "tf32")


def test_the_hosts_default_device_stays_outside():
    def devices():
        with device.true_float32(), device.true_float32():
            inside = torch.zeros(1).device.type
        return inside, torch.zeros(1).device.type

    with torch.device("meta"):
        assert devices() == ("cpu", "meta")
    torch.set_default_device("meta")
    try:
        assert devices() == ("cpu", "meta")
    finally:
        torch.set_default_device(None)


# Ranks

USERS_JOB = """
import os, subprocess, sys, time
from pathlib import Path
import torch, torch.distributed as dist
from gpuret.runtime import ranks

def share_work():
    with ranks.launched_team() as team:
        assert (team.rank, team.size) == (rank, 2)
        assert team.broadcast_from_first(lambda: bytes(20_000_000)) == bytes(20_000_000)
        return len(list(team.claim_work(9)))

rank, ranks.JOINING_NOTICE = int(os.environ["RANK"]), 0.2
if rank == 1:  # joins only once the other has said that it waits
    while "waiting for the others to join" not in Path("log").read_text():
        time.sleep(0.05)
claimed = share_work() + share_work()
assert not dist.is_initialized()
if rank == 0:
    child = "from gpuret.runtime.ranks import launched_team\\nwith launched_team() as team: assert team.size == 1"
    subprocess.run(["sh", "-c", '"$0" -c "$1"; exit $?', sys.executable, child], check=True, timeout=100)
dist.init_process_group("gloo")
total = torch.tensor(claimed + share_work() + share_work())
dist.all_reduce(total)
assert total == 4 * 9
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_teams_inside_the_users_own_job(tmp_path):
    (tmp_path / "job.py").write_text(USERS_JOB)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    wrapped = ["--no-python", "sh", "-c", '"$0" job.py; exit $?', sys.executable]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(Path(__file__).parents[2])}
    with open(tmp_path / "log", "w") as log:
        job = subprocess.Popen(launcher + wrapped, cwd=tmp_path, env=environment, stdout=log, stderr=log)
    try:
        assert job.wait(240) == 0, (tmp_path / "log").read_text()
    finally:
        job.terminate()
