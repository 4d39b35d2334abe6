"""Each Triton kernel against its PyTorch twin, on odd shapes.

A module here has functions `check_*(device)`, and `compile_cases()`, which names what must compile for a GPU.
"""

import pkgutil
from contextlib import contextmanager
from importlib import import_module
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch

MODULES = [module.name for module in pkgutil.iter_modules(__path__)]


class Case(NamedTuple):
    """A kernel as its launcher calls it."""

    kernel: Any
    constants: dict
    options: dict  # such as num_warps
    pointers: dict  # the types of the pointers that are not *fp32
    tf32: bool = False  # whether it multiplies on tensor cores, as tf32x3

    def compiled(self, capability):
        """The kernel, compiled for a card of that compute capability."""
        import triton
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource

        signature = {
            p.name: "constexpr" if p.is_constexpr else p.annotation_type or self.pointers.get(p.name, "*fp32")
            for p in self.kernel.params
        }
        aligned = {
            (p.num,): [["tt.divisibility", 16]]
            for p in self.kernel.params
            if signature[p.name][0] == "*" and not (p.do_not_specialize or p.do_not_specialize_on_alignment)
        }
        source = ASTSource(self.kernel, signature, self.constants, aligned)
        return triton.compile(source, GPUTarget("cuda", capability, 32), self.options)


def checks(module):
    return [
        value
        for name, value in vars(import_module(f"tests.kernels.twins.{module}")).items()
        if name.startswith("check_")
    ]


def unfused():
    """Use the PyTorch twins on every device."""
    return mock.patch("gpuret.kernels._has_kernels", return_value=False)


@contextmanager
def fused():
    """Use the Triton kernels on every device, with no trial and no fall-back."""

    def reject(name, error):
        raise error

    verdicts = SimpleNamespace(allow=lambda *_: True, reject=reject)
    with mock.patch.multiple("gpuret.kernels", _has_kernels=lambda _: True, _verdicts_on=lambda _: verdicts):
        yield


def both(operation, *arguments, **keywords):
    """The operation's result with the Triton kernels, and its result without them."""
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
    """Use the Triton kernels, and list their launches instead of running them. It suits meta tensors."""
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
