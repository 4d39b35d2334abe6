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

import torch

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


def both(operation, *arguments, **keywords):
    """The operation's result with the Triton twins, and its result without them."""
    with fused():
        actual = operation(*arguments, **keywords)
    with unfused():
        return actual, operation(*arguments, **keywords)


class Launch(NamedTuple):
    """One call of a Triton kernel."""

    kernel: Any
    grid: tuple
    arguments: tuple
    keywords: dict

    def binding(self):
        """What Triton's own launcher makes of the call: values by name, what it compiles for, and options."""
        from triton.backends.compiler import GPUTarget
        from triton.compiler import make_backend
        from triton.runtime.jit import create_function_from_signature

        backend = make_backend(GPUTarget("cuda", 90, 32))
        bind = create_function_from_signature(self.kernel.signature, self.kernel.params, backend)
        return bind(*self.arguments, **self.keywords)


@contextmanager
def recorded_launches():
    """Use the Triton twins, and list their launches instead of running them. It suits meta tensors."""
    launches = []

    def record(kernel, *arguments, grid, warmup, **keywords):
        launches.append(Launch(kernel, grid, arguments, keywords))

    with fused(), mock.patch("triton.runtime.jit.JITFunction.run", record):
        yield launches


def blank_pixels(channels=3, height=64, width=64, count=2, windows=1):
    return torch.empty(count, windows, channels, height, width, device="meta")


def extraction_cases(module, *methods):
    """The kernels of `gpuret.kernels.fused.<module>`, as the methods launch them on gray and colour pictures."""
    with recorded_launches() as launches:
        for method in methods:
            for channels in (1, 3):
                method.extract(blank_pixels(channels))
    return launched_cases(module, launches)


def launched_cases(module, launches):
    """A case for each distinct launch of a kernel whose file's name starts with `module`."""
    cases = {}
    for launch in launches:
        if launch.kernel.fn.__module__.startswith(f"gpuret.kernels.fused.{module}"):
            values, kinds, options = launch.binding()
            types = {name: kind[0] for name, kind in zip(values, kinds)}
            constants = {name: values[name] for name in values if types[name] == "constexpr"}
            case = Case(launch.kernel, constants, options, types, tf32="tf32x3" in launch.kernel.src)
            cases[launch.kernel.__name__, str(kinds)] = case
    assert cases, f"no kernel of {module} was launched"
    return list(cases.values())
