"""Several methods as one, so that each picture is decoded once for all of them."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import get_args

import torch
from torch import Tensor

from gpuret.decode.pixels import with_channels
from gpuret.methods.base import Framing, Method, pick_framings
from gpuret.pipeline.stages import check_rows
from gpuret.runtime.device import true_float32
from gpuret.runtime.errors import require
from gpuret.runtime.tensors import Features


class Stopwatch:
    """Divides the time that passes among the methods that are at work, in any threads."""

    def __init__(self, count: int) -> None:
        self.seconds = [0.0] * count
        self._lock, self._working, self._since = threading.Lock(), list[int](), 0.0

    @contextmanager
    def timing(self, number: int) -> Iterator[None]:
        """Count the method of that number as being at work."""
        with self._lock:
            self._share_out()
            self._working.append(number)
        try:
            yield
        finally:
            with self._lock:
                self._share_out()
                self._working.remove(number)

    def _share_out(self) -> None:
        now = time.perf_counter()
        for number in self._working:
            self.seconds[number] += (now - self._since) / len(self._working)
        self._since = now


@dataclass(frozen=True)
class Lineup(Method):
    """Extracts the features of all `methods`, which `features_of` tells apart. It is never stored or searched."""

    name = "one of the methods"

    methods: tuple[Method, ...]

    def validate(self) -> None:
        require(not any(method.gives_boxes for method in self.methods), "a method that gives boxes cannot be compared")

    @cached_property
    def stopwatch(self) -> Stopwatch:
        """The time that each method has taken."""
        return Stopwatch(len(self.methods))

    def __post_init__(self) -> None:
        self.stopwatch  # noqa: B018  (made before any thread asks for it)

    @property
    def min_side(self) -> int:
        """The largest of the methods' own, so that all describe the same pictures."""
        return max(method.min_side for method in self.methods)

    @property
    def least_contrast(self) -> float:  # type: ignore[override]
        """The largest of the methods' own."""
        return max(method.least_contrast for method in self.methods)

    @property
    def framings(self) -> tuple[Framing, ...]:
        return tuple(
            framing for framing in get_args(Framing) if any(framing in method.framings for method in self.methods)
        )

    @property
    def convolves(self) -> bool:
        return any(method.convolves for method in self.methods)

    def warm_up(self, device: torch.device, gray: bool) -> None:
        """Let each method load its weights and compile its kernels, which is not part of its time."""
        side, random = max(64, self.min_side), torch.Generator().manual_seed(0)
        with true_float32():
            pixels = (255 * torch.rand((2, 1, 3, side, side), generator=random, dtype=torch.float32)).to(device)
            for method in self.methods:
                method.extract(with_channels(pixels, method.gray or gray))

    def extract(self, pixels: Tensor) -> Features:
        return self.extract_mixed([pixels])

    def extract_mixed(self, stacks: Sequence[Tensor]) -> Features:
        found: Features = {}
        for number, method in enumerate(self.methods):
            with self.stopwatch.timing(number):
                seen = (pick_framings(pixels, self.framings, method.framings) for pixels in stacks)
                features = method.extract_mixed([with_channels(x, True) if method.gray else x for x in seen])
                if stacks[0].is_cuda:
                    torch.cuda.current_stream(stacks[0].device).synchronize()
            check_rows(method, features, sum(map(len, stacks)))
            found |= {f"{number}/{name}": value for name, value in features.items()}
        return found

    def pool(self, parts: Features, shares: Tensor) -> Features:
        return {
            f"{number}/{name}": value
            for number, method in enumerate(self.methods)
            for name, value in method.pool(self.features_of(number, parts), shares).items()
        }

    @staticmethod
    def features_of(number: int, features: Features) -> Features:
        """Those of the method of that number, under their own names."""
        prefix = f"{number}/"
        return {name.removeprefix(prefix): value for name, value in features.items() if name.startswith(prefix)}
