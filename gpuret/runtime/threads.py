"""Threads in which torch runs every operation on one core.

Threads inside thousands of small operations gain little, and they spin when anything else wants a core.
Independent batches, one on each core, do neither.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import torch

T = TypeVar("T")
_starting = threading.Lock()


def in_new_thread(work: Callable[[], T]) -> T:
    """The result of `work`, run in a thread that has none of the calling thread's torch settings."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def single_core_pool(purpose: str, size: int) -> ThreadPoolExecutor:
    """A pool of `size` such threads, which lasts as long as the process and is shared by all its jobs."""
    with _starting:
        return _pool(purpose, size)


@cache
def _pool(purpose: str, size: int) -> ThreadPoolExecutor:
    # `set_num_threads` sets the calling thread's count, and also the count that threads yet to use torch will
    # start with. So all threads are started at once, and that second count is then put back.
    default = in_new_thread(torch.get_num_threads)
    pool, all_started = ThreadPoolExecutor(size, f"gpuret-{purpose}"), threading.Barrier(size)

    def start() -> None:
        torch.get_num_threads()  # a thread's first use of torch would overwrite its count
        all_started.wait()
        torch.set_num_threads(1)

    try:
        for started in [pool.submit(start) for _ in range(size)]:
            started.result()
    finally:
        all_started.abort()
        in_new_thread(lambda: torch.set_num_threads(default))
    return pool


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # a forked child has none of the threads
