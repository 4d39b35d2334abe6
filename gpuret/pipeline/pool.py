"""A pool of worker processes that decode into memory shared with this one.

They are plain subprocesses, so they need no `__main__` guard and inherit nothing but what they are sent.
One thread drives the pool; only a parcel's `release` may be called from others.
"""

import mmap
import os
import selectors
import socket
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import IO, Any

import numpy as np

from gpuret.pipeline.parcels import ORIGIN, Parcel
from gpuret.pipeline.read import read_run
from gpuret.pipeline.tiling import Piece
from gpuret.runtime.errors import GpuretError
from gpuret.sources.listing import FACTS, Listing

ORDERS_EACH = 2  # one in hand and one waiting, so that a worker never waits for its next
_MOST_FAILED_STARTS = 3
_PROGRAM = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = sys.argv[3:]; "
    "from gpuret.pipeline.worker_main import main; main(int(sys.argv[1]), int(sys.argv[2]))"
)
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    # Without these, glibc hands every parcel's pictures back to the system and faults them in again: mallopt(3).
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}

Pin = Callable[[np.ndarray], AbstractContextManager[object]]


@dataclass(eq=False)
class Order:
    """A call to make in a worker. `read_run` answers with parcels, and any other function with its result."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    reported: int = 0
    """For `read_run`, the pictures finished so far."""
    pixel_count: int = 0
    result: Any = None
    is_done: bool = False
    crashes: int = 0


@dataclass
class Crash:
    """The worker died before it finished an order. `number` is that of the picture it was reading, if any."""

    number: int | None


def _anonymous_file() -> IO[bytes]:
    """On Linux it lies in memory, but not under /dev/shm, which containers keep small."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("gpuret"), "r+b")
    return tempfile.TemporaryFile()


class _Worker:
    def __init__(self, pool: "Pool", number: int) -> None:
        from gpuret.pipeline.worker_main import HEADER_BYTES, IDLE, Setup

        self.number, self.orders = number, deque[Order]()
        with ExitStack() as stack, _anonymous_file() as file:
            file.truncate(HEADER_BYTES + pool.slots * pool.slot_bytes)
            self.ring = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
            self.ring[:8].view(np.int64)[0] = IDLE
            (ours, theirs), (self.free_slots, their_slots) = socket.socketpair(), socket.socketpair()
            for end in (ours, theirs, self.free_slots, their_slots):
                end.setblocking(True)  # whatever the host program's default time-out is
            self.connection = stack.enter_context(Connection(ours.detach()))
            self.errors = stack.enter_context(_anonymous_file())
            stack.enter_context(self.free_slots)
            with theirs, their_slots:
                shared = file.fileno(), their_slots.fileno(), pool.decoding_lock.fileno()
                self.process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _PROGRAM, str(theirs.fileno()), str(os.getpid()), *map(str, sys.path)],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=self.errors,
                    pass_fds=(theirs.fileno(), *shared),
                    env=os.environ | _ENVIRONMENT,
                )
            stack.callback(self.process.wait)
            stack.callback(self.process.kill)
            storage = getattr(sys.modules.get("fsspec.config"), "conf", {})
            self.send(Setup(*shared, pool.slots, pool.slot_bytes, number, pool.size, pool.decoding_share, storage))
            for slot in range(pool.slots):
                self.release(slot)
            stack.enter_context(pool.pin(self.ring))
            self.close = stack.pop_all().close

    def send(self, message: object) -> None:
        with suppress(OSError):  # a dead worker is noticed when its answer is awaited
            self.connection.send(message)

    def release(self, slot: int) -> None:
        with suppress(OSError):
            self.free_slots.send(bytes([slot]))

    def parcel(self, order: Order, message: tuple[Any, ...]) -> Parcel:
        slot, shipped, errors, facts, *flags = message
        pieces = []
        for pixels, encoding, grid, origins in shipped:
            if isinstance(pixels, tuple):
                shape, dtype, offset, strides = pixels
                pixels = np.ndarray(shape, dtype, self.ring.data, offset, strides)
            pieces.append(Piece(pixels, encoding, grid, origins=np.frombuffer(origins, ORIGIN)))
        names = order.arguments[0].names[order.reported : order.reported + len(errors)]
        order.reported += len(errors)
        parcel = Parcel(pieces, Listing(names, [None] * len(names), errors, np.frombuffer(facts, FACTS)), *flags)
        if slot is not None:
            parcel.give_back = partial(self.release, slot)
        return parcel


class Pool:
    """Up to `size` workers, each started when there is work for it. It must be closed.

    Together they hold about `decoding_bytes` of decoded pictures. `pin` is held around the life of each ring.
    """

    def __init__(self, size: int, slots: int, slot_bytes: int, decoding_bytes: int, pin: Pin = nullcontext) -> None:
        self.size, self.slots, self.slot_bytes, self.pin = size, min(slots, 255), slot_bytes + -slot_bytes % 4096, pin
        self.decoding_share = max(1, decoding_bytes // size)
        self._resources = ExitStack()
        self.decoding_lock = self._resources.enter_context(_anonymous_file())
        self._selector = self._resources.enter_context(selectors.DefaultSelector())
        self._workers: dict[int, _Worker] = {}
        self._failed_starts = self.pending = 0

    def close(self) -> None:
        """Kill the workers, and free their memory."""
        for worker in self._workers.values():
            worker.process.kill()
        self._resources.close()

    @property
    def has_room(self) -> bool:
        """Whether another order would be begun soon."""
        return self.pending < ORDERS_EACH * self.size

    def submit(self, order: Order) -> None:
        """Give an order to the worker with the fewest, or to a new one if none is idle."""
        worker = min(self._workers.values(), key=lambda one: len(one.orders), default=None)
        if worker is None or (worker.orders and len(self._workers) < self.size):
            worker = _Worker(self, min(set(range(self.size)) - set(self._workers)))
            self._resources.callback(worker.close)
            self._workers[worker.number] = worker
            self._selector.register(worker.connection, selectors.EVENT_READ, worker)
        worker.orders.append(order)
        self.pending += 1
        worker.send((order.function, order.arguments))

    def answers(self, wait: bool) -> list[tuple[Order, Parcel | Crash | None]]:
        """What has arrived. None stands for a result, which is in its order. An error in a worker is raised here."""
        found: list[tuple[Order, Parcel | Crash | None]] = []
        for key, _ in self._selector.select(None if wait and self.pending else 0):
            worker: _Worker = key.data
            try:
                kind, content = worker.connection.recv()
            except (EOFError, OSError):
                found += self._bury(worker)
                continue
            if kind == "error":
                raise content
            order, self._failed_starts = worker.orders[0], 0
            parcel = worker.parcel(order, content) if order.function is read_run else None
            if parcel is None or parcel.is_last:
                order.result, order.is_done = (None if parcel else content), True
                worker.orders.popleft()
                self.pending -= 1
            found.append((order, parcel))
        return found

    def _bury(self, worker: _Worker) -> list[tuple[Order, Parcel | Crash | None]]:
        self._selector.unregister(worker.connection)
        del self._workers[worker.number]
        number = int(worker.ring[:8].view(np.int64)[0])
        worker.errors.seek(0)
        last_words = worker.errors.read().decode(errors="replace").strip().rpartition("\n")[2]
        worker.close()
        self._failed_starts += number < 0
        if self._failed_starts > _MOST_FAILED_STARTS * self.size:
            why = last_words or f"exit status {worker.process.returncode}"
            raise GpuretError(f"the decoding processes cannot start ({why}); use --workers 0")
        self.pending -= len(worker.orders)
        return [(order, Crash(number if i == 0 and number >= 0 else None)) for i, order in enumerate(worker.orders)]
