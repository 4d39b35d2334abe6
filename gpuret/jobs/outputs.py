"""Matrices and neighbour graphs written to disk by jobs that can be shared between ranks and resumed.

Work in progress lives in a folder named OUTPUT.partial. The output appears only when it is whole.
"""

import json
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors.torch
import torch
import xxhash

from gpuret.report.outputs import set_mark
from gpuret.runtime.errors import GpuretError, StoreError
from gpuret.runtime.feature_table import FeatureTable
from gpuret.runtime.files import TEMPORARY, atomic, check_writable, exclusive, sync_folder
from gpuret.runtime.progress import log, progress, size_text
from gpuret.runtime.ranks import Team
from gpuret.runtime.tensors import as_slice, spans
from gpuret.search.choice import as_named
from gpuret.search.codes import Found
from gpuret.search.engine import Engine, Request
from gpuret.search.grid import Grid
from gpuret.search.matrix import scored
from gpuret.search.plan import Plan
from gpuret.search.results import Nearest, Result
from gpuret.search.scoring import Scorer

CHECKPOINT_SECONDS = 1
CHECKPOINT_RATIO = 10  # work for at least this many times as long as saving took
LOCK_BYTES = 1 << 16  # locks cover whole pages, of the largest size in common use
_HASHED_BYTES = 1 << 24
_OWN_FILES = ("lock", "job.json", "matrix", "done")


def _job_name(settings: object, *tables: FeatureTable) -> str:
    """A hash of all that determines the result."""
    digest = xxhash.xxh3_128(repr(settings).encode())
    for table in tables:
        for span in spans(len(table), _HASHED_BYTES // max(1, table.row_bytes)):
            for _, value in sorted(table.take(span).items()):
                digest.update(value.cpu().contiguous().numpy().data)
        digest.update(b"|")
    return digest.hexdigest()


def _earlier_job(folder: Path) -> dict[str, Any] | None:
    """The record of the job that left work in a folder, if any. Raises StoreError if the folder is not a job's.

    The record is written first and deleted last, so it vouches for the other files, even in a copy of the folder.
    """
    names = {name for name in os.listdir(folder) if not name.endswith(TEMPORARY)}
    if not names or (names == {"lock"} and not (folder / "lock").stat().st_size):
        return None
    if all(name in _OWN_FILES or name.endswith(".best") for name in names):
        with suppress(FileNotFoundError, ValueError):
            record = json.loads((folder / "job.json").read_bytes())
            if isinstance(record, dict) and record.keys() == {"job", "grid"}:
                return record
    raise StoreError(f"{folder} holds files that are not gpuret's; choose another output")


def _delete_work(folder: Path) -> None:
    for path in folder.iterdir():
        if path.name in ("matrix", "done") or path.suffix in (".best", TEMPORARY):
            path.unlink(missing_ok=True)


@contextmanager
def _work_folder(output: Path, job: str, grid: Grid, team: Team) -> Iterator[tuple[Path, Grid]]:
    """The folder of work in progress, and the grid that its job began with."""
    folder = output.with_name(output.name + ".partial")

    def enter() -> Grid:
        check_writable(output)
        folder.mkdir(exist_ok=True)
        _earlier_job(folder)  # before the lock, which is a new file
        stack.enter_context(exclusive(folder / "lock", output))
        if (earlier := _earlier_job(folder)) and earlier["job"] == job:
            log.info("resuming %s", folder)
            return Grid(**earlier["grid"])
        _delete_work(folder)
        with atomic(folder / "job.json", text=True) as file:
            json.dump({"job": job, "grid": asdict(grid)}, file)
        return grid

    with ExitStack() as stack:
        leaders_job, agreed = team.broadcast_from_first(lambda: (job, enter()))
        if leaders_job != job:
            raise StoreError(
                "the ranks differ in their kind of device, or the index changed while they loaded it; run again"
            )
        yield folder, agreed
        if team.is_first:
            _delete_work(folder)
            (folder / "job.json").unlink()
            shutil.rmtree(folder, ignore_errors=True)


class _Checkpoints:
    """Calls `save` with the units finished so far, as often as is cheap."""

    def __init__(self, save: Callable[[list[int]], None]) -> None:
        self.save, self.units, self.due = save, list[int](), time.monotonic() + CHECKPOINT_SECONDS

    def done(self, unit: int) -> None:
        self.units.append(unit)
        if (began := time.monotonic()) > self.due:
            self.save(self.units)
            self.due = (now := time.monotonic()) + max(CHECKPOINT_SECONDS, CHECKPOINT_RATIO * (now - began))


def _remaining(done: np.ndarray, team: Team) -> Iterator[int]:
    todo = np.flatnonzero(done == 0)
    return (int(todo[number]) for number in team.claim_work(len(todo)))


@contextmanager
def _locked(file: BinaryIO, start: int, stop: int, team: Team) -> Iterator[None]:
    """Keep other ranks off the pages that hold the bytes from `start` up to `stop`.

    An NFS client may send back a whole page, and with it stale bytes over what another node wrote there. Taking
    a lock makes it read the file afresh, and releasing one sends its writes. Windows has no such pages.
    """
    if team.size == 1 or os.name != "posix":
        yield
        return
    import fcntl

    first, end = start - start % LOCK_BYTES, stop + -stop % LOCK_BYTES
    fcntl.lockf(file, fcntl.LOCK_EX, end - first, first)
    try:
        yield
    finally:
        fcntl.lockf(file, fcntl.LOCK_UN, end - first, first)


def _write_lines(file: BinaryIO, lines: np.ndarray, start: int, stride: int, team: Team) -> None:
    """Write the rows of an array to an unbuffered file, the first at byte `start` and each `stride` further on."""
    lines = np.ascontiguousarray(lines).view(np.uint8)
    with _locked(file, start, start + (len(lines) - 1) * stride + lines.shape[1], team):
        for number, line in enumerate(lines.reshape(1, -1) if lines.shape[1] == stride else lines):
            file.seek(start + number * stride)
            while len(line):
                line = line[file.write(line.data) :]


def write_matrix(scorer: Scorer, output: Path, team: Team, before_rename: Callable[[], None]) -> None:
    """Stream the matrix to a .npy file. `before_rename` is called on the first rank, once all of it is on disk."""
    shape = len(scorer.a), len(scorer.b)
    size = 4 * shape[0] * shape[1]
    check_writable(output)
    earlier = output.with_name(output.name + ".partial") / "matrix"
    if team.is_first:
        # An earlier attempt's file is reused or deleted. It may be sparse, so this errs towards trying.
        free = shutil.disk_usage(output.parent).free + (earlier.stat().st_size if earlier.exists() else 0)
        if size > free:
            need = f"the {shape[0]:,} x {shape[1]:,} matrix takes {size_text(size)}"
            raise GpuretError(f"{need}, and {output.parent} has {size_text(free)} free; use knn instead")
    sides = [scorer.b.features] if scorer.symmetric else [scorer.a.features, scorer.b.features]
    with _work_folder(output, _job_name(scorer.distance, *sides), scorer.grid(), team) as (folder, grid):

        def begin() -> np.ndarray:
            if not ((folder / "done").exists() and (folder / "matrix").exists()):
                (folder / "done").unlink(missing_ok=True)
                with atomic(folder / "matrix") as file:
                    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
                    file.truncate(file.tell() + size)
                with atomic(folder / "done") as file:
                    file.truncate(len(grid))
            return np.fromfile(folder / "done", np.uint8)

        done = team.broadcast_from_first(begin)
        with open(folder / "matrix", "r+b", 0) as data, open(folder / "done", "r+b", 0) as marks:
            start = os.fstat(data.fileno()).st_size - size

            def save(units: list[int]) -> None:
                os.fsync(data.fileno())
                while units:
                    _write_lines(marks, np.ones((1, 1), np.uint8), units.pop(), 1, team)

            checkpoints = _Checkpoints(save)
            total = grid.pairs() * int((done == 0).sum()) // max(1, len(grid) * team.size)
            with progress("scoring", total, "pairs", not team.is_first) as bar:
                for unit in _remaining(done, team):
                    for rows, columns, values in scored(scorer, grid[unit]):
                        corner = start + 4 * (rows.start * shape[1] + columns.start)
                        _write_lines(data, values.contiguous().cpu().numpy(), corner, 4 * shape[1], team)
                    checkpoints.done(unit)
                    bar.update(grid.pairs(grid[unit]))
            save(checkpoints.units)
        team.wait()
        if team.is_first:
            before_rename()
            set_mark(folder / "matrix", output.name)
            (folder / "matrix").replace(output)
            sync_folder(output.parent)


def write_knn(
    engine: Engine,
    request: Request,
    output: Path,
    team: Team,
    finish: Callable[[Result], None],
    queries: FeatureTable | None = None,
) -> None:
    """Search every row among the others, or the rows of `queries` among the engine's.

    `finish` writes the output, on the first rank.
    """
    job = _job_name((engine.distance, request), engine.features, *([] if queries is None else [queries]))
    with ExitStack() as stack:
        if request.rerank:  # the graph's work is kept until the output is whole
            graph_output = output.with_name(output.name + ".graph")
            graph = stack.enter_context(_searched(engine.graph_plan(request.shortlist), graph_output, job, team))
            on_host = graph and Nearest(graph.distances.cpu(), graph.columns.cpu())
            engine.graph(request.shortlist, team.broadcast_from_first(lambda: on_host))
        result = stack.enter_context(_searched(engine.plan(queries, request), output, job, team))
        if result is not None:
            finish(result)


@contextmanager
def _searched(plan: Plan, output: Path, job: str, team: Team) -> Iterator[Result | None]:
    """The plan's result on the first rank, and None on the others. The work stays on disk until this is left.

    Each process keeps one file with its running best and the units that went into it.
    """
    plan = as_named(plan, team.broadcast_from_first(lambda: plan.name))
    into = plan.start()
    job = _job_name((job, type(plan).__name__, plan.kept))  # devices differ in what their running best holds
    with _work_folder(output, job, plan.grid(), team) as (folder, grid):
        mine = folder / f"{secrets.token_hex(8)}.best"

        def begin() -> np.ndarray:
            done = np.full(len(grid), plan.k == 0, np.uint8)
            for path in folder.glob("*.best"):
                with safetensors.safe_open(path, "numpy") as file:
                    done[file.get_tensor("units")] = 1
            return done

        def save(units: list[int]) -> None:
            rows, codes = into.found()
            tensors = {"rows": rows.cpu(), "codes": codes.cpu(), "units": torch.tensor(units, dtype=torch.int64)}
            with atomic(mine) as file:
                file.write(safetensors.torch.save(tensors))

        checkpoints = _Checkpoints(save)
        units = _remaining(team.broadcast_from_first(begin), team)
        plan.perform(grid, units, into, checkpoints.done, team.size, not team.is_first)
        if not team.is_first:
            save(checkpoints.units)
        team.wait()
        if team.is_first:
            for path in set(folder.glob("*.best")) - {mine}:
                state = safetensors.torch.load_file(path)
                for span in map(as_slice, spans(len(state["rows"]), into.most_waiting)):
                    into.add(Found(state["rows"][span].to(into.device), state["codes"][span].to(into.device)))
        yield plan.finish(into) if team.is_first else None
