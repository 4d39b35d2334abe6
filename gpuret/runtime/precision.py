"""Keeping torch's float32 products and convolutions at full precision, and giving the host its settings back.

torch has two interfaces for this. The newer is a tree of `fp32_precision` settings, in which "none" inherits from
the parent. The older is a flag for products and one for cuDNN, and reading a flag raises if the tree disagrees
with it. So both are changed together.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import backends

_FULL = ("none", "ieee")


class _AllOfOneDnn:
    """oneDNN's node of the tree. Assigning to `backends.mkldnn.fp32_precision` would set the root instead."""

    @property
    def fp32_precision(self) -> str:
        return str(backends.mkldnn.fp32_precision)

    @fp32_precision.setter
    def fp32_precision(self, precision: str) -> None:
        backends.mkldnn.set_flags(_fp32_precision=precision)


class _Family(NamedTuple):
    """One of the older flags, and the leaves of the tree that setting it overwrites."""

    read_flag: Callable[[], Any]
    write_flag: Callable[[Any], None]
    full_flag: Any
    leaves: tuple[tuple[Any, Any], ...]  # each with its parent

    def is_reduced(self) -> bool:
        return any(leaf.fp32_precision not in _FULL for leaf, _ in self.leaves)

    def settings(self) -> tuple[Any, list[str]]:
        """The flag, or None if the host has left it unreadable, and the leaves as they were set."""
        flag = None
        with suppress(RuntimeError):
            flag = self.read_flag()
        return flag, [_own_precision(leaf, parent, backends) for leaf, parent in self.leaves]

    def assign(self, flag: Any, precisions: list[str]) -> None:
        if flag is not None:
            self.write_flag(flag)
        for (leaf, _), precision in zip(self.leaves, precisions):
            leaf.fp32_precision = precision


def _own_precision(setting: Any, *ancestors: Any) -> str:
    """A precision as it was set: "none" if it is inherited, which shows only when the parent changes."""
    precision: str = setting.fp32_precision
    if precision == "none" or not ancestors or ancestors[0].fp32_precision != precision:
        return precision
    parents_own = _own_precision(*ancestors)
    ancestors[0].fp32_precision = "tf32" if precision == "ieee" else "ieee"
    is_inherited = setting.fp32_precision != precision
    ancestors[0].fp32_precision = parents_own
    return "none" if is_inherited else precision


def _cudnn_flag() -> bool | None:
    """None if the host has forbidden changing it, as torch's own test helpers do."""
    return None if backends.flags_frozen() else backends.cudnn.allow_tf32


class FullPrecision:
    """A context for all threads. The settings belong to the process, so they come back when the last thread leaves."""

    def __init__(self, *families: _Family) -> None:
        self._lock, self._inside, self._families = threading.Lock(), 0, families
        self._replaced: dict[int, tuple[Any, list[str]]] = {}

    def __enter__(self) -> None:
        with self._lock:
            for number, family in enumerate(self._families):
                if family.is_reduced():
                    flag, precisions = self._replaced[number] = family.settings()
                    family.assign(None if flag is None else family.full_flag, ["ieee"] * len(precisions))
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            while not self._inside and self._replaced:
                number, settings = self._replaced.popitem()
                if not self._families[number].is_reduced():  # else the host has chosen again meanwhile
                    self._families[number].assign(*settings)


_cudnn: Any = backends.cudnn  # also the parent of CUDA's products
_onednn: Any = backends.mkldnn
_PRODUCTS = (backends.cuda.matmul, _cudnn), (_onednn.matmul, _AllOfOneDnn())
_CUDNN_LAYERS = (_cudnn.conv, _cudnn), (_cudnn.rnn, _cudnn)

ALL_BUT_CUDNN = FullPrecision(
    _Family(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest", _PRODUCTS),
    _Family(lambda: None, lambda _: None, None, ((_onednn.conv, _AllOfOneDnn()),)),  # it has no flag
)
CUDNN = FullPrecision(_Family(_cudnn_flag, partial(setattr, _cudnn, "allow_tf32"), False, _CUDNN_LAYERS))
"""Enter this only for work that needs it. torch 2.14's default for cuDNN follows its parents, and once it has been
replaced it cannot be assigned again: it comes back as plain TF32."""
