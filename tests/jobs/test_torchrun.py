"""Real torchrun launches, with gloo on loopback."""

import os
import socket
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import gpuret.pipeline.stages
import gpuret.runtime.ranks
from gpuret import Index
from gpuret.pipeline.parcels import Packer
from tests.pictures import assert_close, assert_same_index, assert_same_rows, texture, write_folder

pytestmark = pytest.mark.slow

# Runs several commands in one launch, since starting ranks takes longer than the work. The rank named in
# KILL_RANK dies once, at its third shard or block.
PROGRAM = """
import json, os, signal, sys
from contextlib import nullcontext
from pathlib import Path
import gpuret.cli, gpuret.cli.commands, gpuret.pipeline.stages, gpuret.jobs.outputs
from gpuret.search.scoring import Scorer
from gpuret.store.folder import Folder

gpuret.pipeline.stages.BATCH_BYTES = 1
gpuret.jobs.outputs.CHECKPOINT_SECONDS = gpuret.jobs.outputs.CHECKPOINT_RATIO = -1

def dying(function, calls):
    def call(*arguments):
        calls.append(None)
        if len(calls) == 3 and os.environ.get("KILL_RANK") == os.environ["RANK"] and not Path("killed").exists():
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments)
    return call

Folder.write_shard, Scorer.block = dying(Folder.write_shard, []), dying(Scorer.block, [])
with gpuret.launched_team() as team:
    gpuret.cli.commands.launched_team = lambda: nullcontext(team)
    for command in sys.argv[1:]:
        assert gpuret.cli.run([*command.split(), "--memory", "1M"]) == 0
        team.wait()
"""
INDEX, PAIRWISE, KNN = "index pictures -o i", "pairwise i -o d.npy", "knn i -k 5 -o k.npz"


@pytest.fixture
def expected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("program.py").write_text(PROGRAM)
    return Index.build(write_folder(tmp_path / "pictures", 6, 10))


def torchrun(ranks, *arguments, nodes=1, restarts=0, **environment):
    """Exit statuses of the launchers, and what they printed."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = {
        "nnodes": nodes,
        "nproc-per-node": ranks,
        "max-restarts": restarts,
        "local-addr": "127.0.0.1",
        "rdzv-backend": "c10d",
        "rdzv-endpoint": f"127.0.0.1:{port}",
        "rdzv-id": port,
    }
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *(f"--{name}={value}" for name, value in options.items()),
        *arguments,
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | environment
    with open("log", "w") as log:
        launchers = [subprocess.Popen(command, env=environment, stdout=log, stderr=log) for _ in range(nodes)]
    try:
        return [launcher.wait(240) for launcher in launchers], Path("log").read_text()
    finally:
        for launcher in launchers:
            launcher.terminate()


def succeeds(*arguments, **options):
    statuses, printed = torchrun(*arguments, **options)
    assert not any(statuses), printed
    return printed


def assert_outputs(expected):
    assert_same_index(Index.load("i"), expected)
    assert_close(np.load("d.npy"), expected.pairwise())
    assert np.load("k.npz")["indices"].tolist() == expected.knn(5).indices.tolist()
    assert not list(Path().glob("*.partial"))


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_any_number_of_ranks_gives_the_results_of_one_process(ranks, expected):
    others = ["knn i -k 5 --shortlist 20 --rerank diffusion -o r.npz", "index pictures -o s --method signature"]
    succeeds(ranks, "program.py", INDEX, PAIRWISE, KNN, *others)
    assert_outputs(expected)
    assert_close(np.load("r.npz")["distances"], expected.knn(5, shortlist=20, rerank="diffusion").distances, 0.02)
    assert_same_index(Index.load("s"), Index.build("pictures", "signature"))


def test_ranks_share_the_rest_after_files_have_moved(expected):
    expected.save("i")
    for kind in range(6):  # each name that is given up is taken by a new picture
        Path(f"pictures/kind{kind}/0.png").rename(f"pictures/kind{5 - kind}/moved.png")
        Image.fromarray(texture(kind, 99)).save(f"pictures/kind{kind}/0.png")
    assert "66 rows; 6 files indexed, 54 unchanged" in succeeds(2, "program.py", INDEX)
    assert_same_rows(Index.load("i"), Index.build("pictures"))


def test_ranks_share_a_remote_source_and_agree_on_its_value_range(expected, web):
    for kind in range(6):
        Image.fromarray(texture(kind)[..., 0] * np.uint16(4 + 2 * kind)).save(f"pictures/kind{kind}/deep.png")
    with tarfile.open("pictures/more.tar", "w") as archive:
        archive.add("pictures/kind1", "")
    succeeds(2, "program.py", f"index {web.url}/pictures/ -o i")
    assert_same_index(index := Index.load("i"), Index.build("pictures"))
    assert index.ranges == {"integer": (0, 4095)} and index.sources == {"pictures": f"{web.url}/pictures"}


def test_a_rank_claims_little_more_than_it_has_done(expected, monkeypatch):
    claimed, seen, team = [], [], gpuret.runtime.ranks.Team()
    team.size, team.wait, team.broadcast_from_first = 2, lambda: None, lambda decision: decision()
    team.claim_work = lambda count: (claimed.append(lot) or lot for lot in range(count))
    add = Packer.add
    monkeypatch.setattr(Packer, "add", lambda *arguments: seen.append(len(claimed)) or add(*arguments))
    gpuret.index_into("i", "pictures", method="weibull", team=team)
    assert len(seen) == 60 and all(lots <= done + 3 for done, lots in enumerate(seen))


def test_the_module_runs_with_fewer_images_than_ranks(expected):
    succeeds(3, "-m", "gpuret", "index", "pictures/kind0/0.png", "pictures/kind0/1.png", "-o", "i", "--max-side", "64")
    assert Index.load("i").keys == ["kind0/0.png", "kind0/1.png"]


def test_a_killed_rank_ends_the_job_and_another_count_resumes_it(expected):
    for command, left, ranks in [(INDEX, "i", 3), (PAIRWISE, "d.npy.partial", 1), (KNN, "k.npz.partial", 1)]:
        assert torchrun(2, "program.py", command, KILL_RANK="1")[0] == [1]
        assert Path(left).exists() and not Path(left.removesuffix(".partial")).is_file()
        printed = succeeds(ranks, "program.py", command)
        assert "resuming" in printed or (command == INDEX and " 0 unchanged" not in printed)
        Path("killed").unlink()
    assert_outputs(expected)


@pytest.mark.parametrize(
    ("nodes", "ranks", "environment"), [(1, 2, {}), (2, 1, {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"})]
)
def test_torchrun_restarts_a_job_on_one_node_or_two(nodes, ranks, environment, expected):
    succeeds(ranks, "program.py", INDEX, PAIRWISE, KNN, nodes=nodes, restarts=3, KILL_RANK="1", **environment)
    assert Path("killed").exists()
    assert_outputs(expected)
