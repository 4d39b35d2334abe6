"""Each Triton kernel against its PyTorch twin, on odd shapes.

A module here has functions `check_*(device)`, and `compile_cases()`, which names what must compile for a GPU.
`python -m tests.twins interpret MODULE` runs the checks in Triton's interpreter, and `python -m tests.twins 90 MODULE`
compiles for that compute capability.
"""

import pkgutil
from contextlib import contextmanager
from importlib import import_module
from typing import Any, NamedTuple
from unittest import mock

MODULES = [module.name for module in pkgutil.iter_modules(__path__) if module.name != "__main__"]


class Case(NamedTuple):
    """A kernel as its launcher calls it."""

    kernel: Any
    constants: dict
    options: dict  # such as num_warps
    pointers: dict  # the types of the pointers that are not *fp32
    tf32: bool = False  # whether it multiplies on tensor cores, as tf32x3


def checks(module):
    return [value for name, value in vars(import_module(f"tests.twins.{module}")).items() if name.startswith("check_")]


def unfused():
    return mock.patch("gpuret.kernels.triton_runs", return_value=False)


@contextmanager
def fused():
    """Use the Triton twins on any device, and fail if one falls back to PyTorch."""
    with mock.patch("gpuret.kernels.triton_runs", return_value=True), mock.patch("gpuret.kernels.log") as log:
        yield
    assert not log.warning.called, log.warning.call_args
