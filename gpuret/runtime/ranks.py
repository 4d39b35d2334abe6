"""The processes that share a job: one alone, or the ranks that torchrun started."""

import itertools
import os
import pickle
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from gpuret.runtime.progress import log

T = TypeVar("T")

# A rank may be slow for any length of time. One that dies closes its sockets, which ends the wait.
PATIENCE = timedelta(days=20)
# After how many seconds a rank says that it is waiting: for the others to join, and for them to catch up.
JOINING_NOTICE, WORKING_NOTICE = 5.0, 60.0

_teams_formed = itertools.count()


class Team:
    """The ranks that share one job. `Team()` is a process on its own; `launched_team` gives torchrun's."""

    def __init__(self, rank: int = 0, size: int = 1, store: Any = None, group: Any = None) -> None:
        self.rank, self.size, self._store, self._group = rank, size, store, group

    @property
    def is_first(self) -> bool:
        """Whether this is rank 0, which takes the locks and finishes the output."""
        return self.rank == 0

    def broadcast_from_first(self, compute: Callable[[], T]) -> T:
        """Call `compute` on the first rank alone, and return its result on all ranks."""
        if self.size == 1:
            return compute()
        result: Any = compute() if self.is_first else None
        message = bytearray(pickle.dumps(result))
        size = torch.tensor([len(message)], device="cpu")
        self._finish(self._group.broadcast(size, 0))
        if not self.is_first:
            message = bytearray(int(size))
        self._finish(self._group.broadcast(torch.frombuffer(message, dtype=torch.uint8), 0))
        return result if self.is_first else pickle.loads(message)

    def wait(self) -> None:
        """Return once every rank has called this."""
        if self.size > 1:
            self._finish(self._group.barrier())

    def claim_work(self, count: int) -> Iterator[int]:
        """The numbers in 0..count that this rank gets. Each goes to the first that asks, so faster ranks do more."""
        if self.size == 1:
            return iter(range(count))
        counter = self.broadcast_from_first(lambda: secrets.token_hex(8))
        return iter(lambda: min(self._store.add(counter, 1) - 1, count), count)

    def _finish(self, work: Any) -> None:
        with _notice(WORKING_NOTICE, f"rank {self.rank} of {self.size} is waiting for the others to catch up"):
            work.wait()


@contextmanager
def launched_team() -> Iterator[Team]:
    """The ranks of this torchrun launch, or of the program's own process group. Every rank must call this.

    The team has its own connections, so it may be formed any number of times, and leaves `torch.distributed` as it
    is. Only small messages pass between ranks, so gloo serves GPUs too. A program that a rank starts works alone.
    """
    has_group = dist.is_available() and dist.is_initialized()
    if has_group:
        rank, size = dist.get_rank(), dist.get_world_size()
    else:
        rank, size = launched_rank()
    if size == 1:
        yield Team()
        return
    joining = (
        f"rank {rank} of {size} is waiting for the others to join: all must run the same gpuret command, or call "
        "launched_team; to work alone, unset WORLD_SIZE or pass no team"
    )
    with _notice(JOINING_NOTICE, joining):
        shared = dist.distributed_c10d._get_default_store() if has_group else _launchers_store()
        # The launcher's store outlives a restart, with the dead ranks' addresses still in it.
        # Launchers on several nodes may count restarts differently; see docs/scale.md.
        one_node = os.environ.get("LOCAL_WORLD_SIZE") == str(size)
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT") if one_node else None
        store = dist.PrefixStore(f"gpuret-{restarts}-{next(_teams_formed)}", shared)
        team = Team(rank, size, store, dist.ProcessGroupGloo(store, rank, size, PATIENCE))
    try:
        yield team
        team.wait()
    finally:
        team._group = None  # closes the connections, so that after an error the other ranks stop waiting


def launched_rank() -> tuple[int, int]:
    """This process's rank and the count of ranks, as its launcher set them; (0, 1) if it only inherited them."""
    size = int(os.environ.get("WORLD_SIZE") or 1)
    if size == 1 or "RANK" not in os.environ or _descends_from_a_rank():
        return 0, 1
    return int(os.environ["RANK"]), size


def _descends_from_a_rank() -> bool:
    """Whether a Python program above this one is the same rank. Shells and the like only wrap a rank's command."""
    identity = ("RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID")
    with suppress(psutil.Error):
        for parent in psutil.Process().parents():
            inherited = parent.environ()
            if any(inherited.get(name) != os.environ.get(name) for name in identity):
                return False
            if Path(parent.exe()).name.lower().startswith("python"):
                return True
    return False


@cache
def _launchers_store() -> Any:
    """Kept for the life of the process, since the first rank may be serving it to the others."""
    return next(dist.rendezvous("env://"))[0]


@contextmanager
def _notice(seconds: float, message: str) -> Iterator[None]:
    """Log a message if the block takes longer than `seconds`."""
    timer = threading.Timer(seconds, log.warning, [message])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
