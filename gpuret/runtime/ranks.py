"""The processes that share a job: one alone, or the ranks that torchrun started."""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")

# A rank may be slow for any length of time. One that dies closes its sockets, which ends the wait.
PATIENCE = timedelta(days=20)


class Team:
    """The ranks that share one job. `Team()` is a process on its own; `launched_team` gives torchrun's."""

    def __init__(self, rank: int = 0, size: int = 1, store: Any = None) -> None:
        self.rank, self.size, self._store = rank, size, store

    @property
    def is_first(self) -> bool:
        """Whether this is rank 0, which takes the locks and finishes the output."""
        return self.rank == 0

    def broadcast_from_first(self, compute: Callable[[], T]) -> T:
        """Call `compute` on the first rank alone, and return its result on all ranks."""
        box: list[Any] = [compute() if self.is_first else None]
        if self.size > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def wait(self) -> None:
        """Return once every rank has called this."""
        if self.size > 1:
            dist.barrier()

    def claim_work(self, count: int) -> Iterator[int]:
        """The numbers in 0..count that this rank gets. Each goes to the first that asks, so faster ranks do more."""
        if self.size == 1:
            return iter(range(count))
        counter = self.broadcast_from_first(lambda: secrets.token_hex(8))
        return iter(lambda: min(self._store.add(counter, 1) - 1, count), count)


@contextmanager
def launched_team() -> Iterator[Team]:
    """The ranks of this torchrun launch. Only small messages pass between them, so gloo serves GPUs too."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "RANK" not in os.environ:
        yield Team()
        return
    store, rank, size = next(dist.rendezvous("env://"))
    if os.environ.get("LOCAL_WORLD_SIZE") == str(size):
        # The launcher's store outlives a restart, with the dead ranks' addresses still in it.
        # Launchers on several nodes may count restarts differently; see docs/scale.md.
        store = dist.PrefixStore(f"gpuret-{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=PATIENCE)
    team = Team(rank, size, store)
    yield team
    team.wait()
    dist.destroy_process_group()
