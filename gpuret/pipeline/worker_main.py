"""The program that a worker process runs. Neither it nor anything that it imports may import torch.

A worker shares a ring of memory with its parent: a header, and then slots that each hold one parcel's pixels.
Orders arrive on one socket, and the numbers of slots that are free again on another.
"""

import fcntl
import logging
import math
import mmap
import os
import queue
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from gpuret.pipeline.parcels import Allocate, Parcel
from gpuret.pipeline.read import Host, read_run

HEADER_BYTES = mmap.PAGESIZE
"""The header's first int64 is the number of the picture that the worker is reading, or IDLE."""
IDLE = -1
_ALIGNMENT = 64


@dataclass(frozen=True)
class Setup:
    """The first message to a worker. The three numbers that it starts with are file descriptors."""

    ring: int
    free_slots: int
    decoding_lock: int
    slots: int
    slot_bytes: int
    number: int
    workers: int
    decoding_share: int
    """The bytes of decoded picture that each worker may hold without asking."""
    storage_options: dict[str, Any]
    """The parent's `fsspec.config.conf`."""


class _WorkerHost(Host):
    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.setup, self.slot = setup, None  # type: Setup, int | None
        self._ring = np.frombuffer(mmap.mmap(setup.ring, 0), np.uint8)
        self._current = self._ring[:8].data.cast("q")
        self._free_slots = socket.socket(fileno=setup.free_slots)

    def begin(self, number: int) -> None:
        self._current[0] = number

    def memory_for_parcel(self) -> Allocate:
        free = self._free_slots.recv(1)
        if not free:
            os._exit(0)
        self.slot = free[0]
        used = HEADER_BYTES + free[0] * self.setup.slot_bytes
        end = used + self.setup.slot_bytes

        def allocate(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
            nonlocal used
            start, size = used, math.prod(shape) * dtype.itemsize
            if start + size > end:
                return np.empty(shape, dtype)  # too large for a slot, so it travels in the message
            used += size + -size % _ALIGNMENT
            return self._ring[start : start + size].view(dtype).reshape(shape)

        return allocate

    def room_to_decode(self, size: int) -> AbstractContextManager[object]:
        return (
            self._shares(-(-size // self.setup.decoding_share)) if size > self.setup.decoding_share else nullcontext()
        )

    @contextmanager
    def _shares(self, count: int) -> Iterator[None]:
        """Lock `count` bytes of a file with one byte for each worker. The system frees them if this process dies."""
        count = min(count, self.setup.workers)
        start = self.setup.number % (self.setup.workers // count) * count
        fcntl.lockf(self.setup.decoding_lock, fcntl.LOCK_EX, count, start)
        try:
            yield
        finally:
            fcntl.lockf(self.setup.decoding_lock, fcntl.LOCK_UN, count, start)

    def message(self, parcel: Parcel) -> tuple[Any, ...]:
        """The parcel and its slot. An array in the ring is replaced by its shape, type, offset and strides."""
        pieces = []
        for piece in parcel.pieces:
            x = piece.pixels
            offset = x.ctypes.data - self._ring.ctypes.data
            pixels = (x.shape, x.dtype.str, offset, x.strides) if 0 <= offset < len(self._ring) else x
            pieces.append((pixels, piece.encoding, piece.grid, piece.origins.tobytes()))
        slot, self.slot = self.slot, None
        return slot, pieces, parcel.finished.errors, parcel.finished.facts.tobytes(), parcel.is_last, parcel.pixel_count


def _receive_orders(connection: Connection, orders: "queue.SimpleQueue[Any]", parent: int) -> None:
    """Keep the parent from ever blocking on a send, and end this process when the parent ends."""
    try:
        # A process that the parent forked may hold the socket open, so its closing is not the only sign.
        while os.getppid() == parent:
            if connection.poll(0.25):
                orders.put(connection.recv())
    finally:
        os._exit(0)


def main(descriptor: int, parent: int) -> None:
    """Serve orders until the parent closes the connection or dies."""
    logging.disable()  # a damaged file is reported once, by the parent
    connection = Connection(descriptor)
    orders: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_receive_orders, args=(connection, orders, parent), daemon=True).start()
    host = _WorkerHost(orders.get())
    if host.setup.storage_options:
        import_module("fsspec.config").conf.update(host.setup.storage_options)
    while True:
        function, arguments = orders.get()
        try:
            if function is read_run:
                run, plan, enough_pixels = arguments
                for parcel in read_run(run, plan, host, enough_pixels):
                    connection.send(("parcel", host.message(parcel)))
            else:
                host.begin(0)
                connection.send(("result", function(*arguments)))
        except Exception as error:
            connection.send(("error", error))
        host.begin(IDLE)
