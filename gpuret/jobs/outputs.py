"""Matrices and neighbour graphs written to disk by jobs that can be shared between ranks and resumed.

Work in progress lives in a folder named OUTPUT.partial. The output appears only when it is whole.
"""

import json
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import xxhash

from gpuret.runtime.errors import GpuretError, StoreError
from gpuret.runtime.files import TEMPORARY, atomic, check_writable, exclusive, sync_folder
from gpuret.runtime.progress import log, progress, size_text
from gpuret.runtime.ranks import Team
from gpuret.runtime.tensors import as_slice, spans
from gpuret.search.engine import Engine, Request, Result, result_of
from gpuret.search.grid import Grid
from gpuret.search.matrix import scored
from gpuret.search.neighbours import Found, Neighbours
from gpuret.search.plans import Plan
from gpuret.search.scoring import Scorer

CHECKPOINT_SECONDS = 1
CHECKPOINT_RATIO = 10  # work for at least this many times as long as saving took
_OWN_FILES = ("lock", "job.json", "matrix", "done")


def _job_name(scorer: Scorer, request: Request | None) -> str:
    """A hash of all that determines the result."""
    digest = xxhash.xxh3_128(repr((scorer.distance, scorer.symmetric, request)).encode())
    for side in dict.fromkeys((scorer.a, scorer.b)):
        for span in spans(len(side), 1 << 16):
            for _, value in sorted(side.features.take(span).items()):
                digest.update(value.cpu().contiguous().numpy().data)
        digest.update(b"|")
    return digest.hexdigest()


@contextmanager
def _workplace(output: Path, job: str, grid: Grid, team: Team) -> Iterator[tuple[Path, Grid]]:
    """The folder of work in progress, and the grid that its job began with."""
    folder = output.with_name(output.name + ".partial")

    def enter() -> Grid:
        check_writable(output)
        folder.mkdir(exist_ok=True)
        if not all(name in _OWN_FILES or name.endswith((".best", TEMPORARY)) for name in os.listdir(folder)):
            raise StoreError(f"{folder} holds files that are not gpuret's; choose another output")
        stack.enter_context(exclusive(folder / "lock", output))
        record = folder / "job.json"
        if record.exists() and (earlier := json.loads(record.read_bytes()))["job"] == job:
            log.info("resuming %s", folder)
            return Grid(**earlier["grid"])
        for path in (record, *folder.iterdir()):
            if path.name != "lock":
                path.unlink(missing_ok=True)
        with atomic(record, text=True) as file:
            json.dump({"job": job, "grid": asdict(grid)}, file)
        return grid

    with ExitStack() as stack:
        leaders_job, agreed = team.broadcast_from_first(lambda: (job, enter()))
        if leaders_job != job:
            raise StoreError("the index changed while the ranks were loading it; run the job again")
        yield folder, agreed
        if team.is_first:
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


def _write_at(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written


def write_matrix(scorer: Scorer, output: Path, team: Team, before_rename: Callable[[], None]) -> None:
    """Stream the matrix to a .npy file. Ranks write disjoint byte ranges, which shared file systems allow."""
    shape = len(scorer.a), len(scorer.b)
    size = 4 * shape[0] * shape[1]
    check_writable(output)
    earlier = output.with_name(output.name + ".partial") / "matrix"
    if team.is_first:
        free = shutil.disk_usage(output.parent).free + (512 * earlier.stat().st_blocks if earlier.exists() else 0)
        if size > free:
            need = f"the {shape[0]:,} x {shape[1]:,} matrix takes {size_text(size)}"
            raise GpuretError(f"{need}, and {output.parent} has {size_text(free)} free; use knn instead")
    with _workplace(output, _job_name(scorer, None), scorer.grid(), team) as (folder, grid):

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
                    _write_at(marks.fileno(), memoryview(b"\1"), units.pop())

            checkpoints = _Checkpoints(save)
            total = grid.pairs() * int((done == 0).sum()) // max(1, len(grid) * team.size)
            with progress("scoring", total, "pairs", not team.is_first) as bar:
                for unit in _remaining(done, team):
                    for rows, columns, values in scored(scorer, grid[unit]):
                        for row, line in zip(rows, values.contiguous().cpu().numpy()):
                            _write_at(data.fileno(), line.data.cast("B"), start + 4 * (row * shape[1] + columns.start))
                    checkpoints.done(unit)
                    bar.update(grid.pairs(grid[unit]))
            save(checkpoints.units)
        team.wait()
        if team.is_first:
            output.unlink(missing_ok=True)  # an older matrix must never lie beside the new keys
            before_rename()
            (folder / "matrix").replace(output)
            sync_folder(output.parent)


def write_knn(engine: Engine, request: Request, output: Path, team: Team, finish: Callable[[Result], None]) -> None:
    """Search every row among the others. `finish` writes the output, on the first rank."""
    job = _job_name(engine.scorer(), request)
    if request.rerank:
        graphs: list[Neighbours] = []
        _search(engine.graph_plan(request), output.with_name(output.name + ".graph"), job, team, graphs.append)
        engine.graph(request, team.broadcast_from_first(lambda: graphs[0].nearest().cpu()))
    _search(engine.plan(None, request), output, job, team, lambda found: finish(result_of(found)))


def _search(plan: Plan, output: Path, job: str, team: Team, finish: Callable[[Neighbours], None]) -> None:
    """Each process keeps one file with its running best and the units that went into it."""
    into = plan.start()
    with _workplace(output, job, plan.grid, team) as (folder, grid):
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
        replace(plan, grid=grid).perform(units, into, checkpoints.done, team.size, not team.is_first)
        if not team.is_first:
            save(checkpoints.units)
        team.wait()
        if team.is_first:
            for path in set(folder.glob("*.best")) - {mine}:
                state = safetensors.torch.load_file(path)
                for span in map(as_slice, spans(len(state["rows"]), plan.scorer.memory >> 10)):
                    into.add(Found(state["rows"][span].to(into.device), state["codes"][span].to(into.device)))
            finish(into)
