"""A simulated machine with two CUDA cards, so that the CUDA branches run with real values where there is no GPU.

    with SimulatedCard() as card:
        gpuret.Index.build(pictures, device="cuda:1")

Its tensors are CPU tensors that claim to be on a card, and keep to CUDA's rules (`tensors`, `lacking`). Triton's
launches are checked, and either stood in for by the PyTorch twins or run in Triton's interpreter (`kernels`).
It shows no timing, no race between streams, and only the inputs' rounding on tensor cores.
"""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import torch

from gpuret.kernels import matrices, verdicts
from gpuret.pipeline import batching
from tests.card import kernels, tensors

CU130 = ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120")


class SimulatedCard:
    """While it is entered, torch sees its cards in this thread and in all work that is given to thread pools."""

    COUNT = 2

    def __init__(self, *, interpret=False, capability=(9, 0), memory=8 << 30, architectures=CU130, driver="1.0"):
        self.interpret, self.capability, self.architectures, self.driver = interpret, capability, architectures, driver
        self.memory = memory
        """The bytes of each card. It may be changed at any time."""
        self.allocated = [0] * self.COUNT
        self.refusals = 0
        """How often a card has run out of memory."""
        self.launches = []
        """The name of each Triton kernel that has been launched."""
        self.streams = []
        """Those that have been created."""
        self.pinned = {}
        """The bytes of page-locked host memory, by address."""
        self._local, self._lock = threading.local(), threading.RLock()
        self._default_streams = [Stream(number) for number in range(self.COUNT)]

    def __enter__(self):
        import_module("torch._dynamo")  # it lists torch.cuda's functions when it is imported
        submit = ThreadPoolExecutor.submit

        def submit_in_mode(pool, work, /, *arguments, **keywords):
            return submit(pool, tensors.in_mode(self)(work), *arguments, **keywords)

        with ExitStack() as stack:
            stack.enter_context(mock.patch.multiple(torch.cuda, **self._cuda_functions()))
            stack.enter_context(mock.patch.object(torch, "Generator", tensors.Generator))
            stack.enter_context(mock.patch.object(torch.Tensor, "record_stream", _record_stream))
            stack.enter_context(mock.patch.object(ThreadPoolExecutor, "submit", submit_in_mode))
            stack.enter_context(mock.patch("gpuret.runtime.cards.driver_version", lambda: self.driver))
            stack.enter_context(tensors.in_mode(self))
            stack.enter_context(kernels.simulated(self))
            forget_cards()
            stack.callback(forget_cards)
            self._leave = stack.pop_all().close
        return self

    def __exit__(self, *_):
        self._leave()

    def number_of(self, device=None):
        """The number of the card that a device stands for in this thread."""
        number = device if device is None or isinstance(device, int) else torch.device(device).index
        if number is None:
            return getattr(self._local, "number", 0)
        if number >= self.COUNT:
            raise torch.AcceleratorError("CUDA error: invalid device ordinal")
        return number

    def allocate(self, storage, number):
        """Put a storage on a card, until it is freed. Raises OutOfMemoryError if it does not fit."""
        size = storage.nbytes()
        with self._lock:
            if self.allocated[number] + size > self.memory:
                self.refusals += 1
                raise torch.OutOfMemoryError(f"CUDA out of memory (simulated). Tried to allocate {size} bytes")
            self.allocated[number] += size
        storage.card = number
        weakref.finalize(storage, self._free, number, size)

    def _free(self, number, size):
        with self._lock:
            self.allocated[number] -= size

    @contextmanager
    def _setting(self, **values):
        before = vars(self._local).copy()
        vars(self._local).update(values)
        try:
            yield
        finally:
            vars(self._local).clear()
            vars(self._local).update(before)

    def _selected(self, device):
        return nullcontext() if device == -1 else self._setting(number=self.number_of(device))

    def _current_stream(self, device=None):
        number = self.number_of(device)
        return getattr(self._local, f"stream{number}", self._default_streams[number])

    def _properties(self, device=None):
        (major, minor), number = self.capability, self.number_of(device)
        name = "Interpreted card" if self.interpret else "Simulated card"
        return SimpleNamespace(name=name, major=major, minor=minor, total_memory=self.memory, uuid=number)

    def _pin(self, address, size, flags):
        assert address not in self.pinned, "simulated: host memory is registered twice"
        self.pinned[address] = size
        return 0

    def _unpin(self, address):
        del self.pinned[address]
        return 0

    def _cuda_functions(self):
        def giving(value):
            return lambda *_, **__: value

        def allocated(device=None):
            return self.allocated[self.number_of(device)]

        def on_stream(stream):
            return self._setting(number=stream.device.index, **{f"stream{stream.device.index}": stream})

        card = self

        class NewStream(Stream):
            def __init__(self, device=None):
                super().__init__(card.number_of(device))
                card.streams.append(self)

        constants = dict.fromkeys(["synchronize", "manual_seed_all", "get_rng_state", "set_rng_state", "init"])
        constants |= dict.fromkeys(["is_available", "is_initialized", "is_bf16_supported"], True)
        constants |= {"device_count": self.COUNT, "get_arch_list": list(self.architectures)}
        constants |= {"is_current_stream_capturing": False}
        constants |= {"cudart": SimpleNamespace(cudaHostRegister=self._pin, cudaHostUnregister=self._unpin)}
        return {name: giving(value) for name, value in constants.items()} | {
            "current_device": lambda: self.number_of(),
            "device": self._selected,
            "device_of": lambda tensor: self._selected(tensor.device if tensor.is_cuda else -1),
            "get_device_properties": self._properties,
            "memory_allocated": allocated,
            "memory_reserved": lambda device=None: allocated(device),
            "mem_get_info": lambda device=None: (max(0, self.memory - allocated(device)), self.memory),
            "Stream": NewStream,
            "current_stream": self._current_stream,
            "stream": on_stream,
        }


class Stream:
    """All work is done at once, so there is nothing to wait for."""

    def __init__(self, number):
        self.device = torch.device("cuda", number)

    def synchronize(self):
        pass


def _record_stream(tensor, stream):
    assert stream.device == tensor.device, "simulated: a stream of another device"


def forget_cards():
    """Drop what gpuret keeps about cards in a process, as a new process would."""
    for kept in (verdicts._opened, batching._copy_stream, matrices._load_solvers):
        kept.cache_clear()
