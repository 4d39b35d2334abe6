"""Each Triton kernel against its PyTorch twin, on odd shapes.

Run as a program, it checks the kernels in Triton's interpreter or compiles them for a GPU.
"""

import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch

import gpuret
from gpuret.kernels import absolute, correlogram, density
from tests.pictures import assert_close, textures


def unfused():
    return mock.patch("gpuret.kernels.triton_runs", return_value=False)


def check_density(device):
    from gpuret.kernels.fused import density as fused

    cases = [
        (gpuret.Copula(), False),
        (gpuret.Copula(samples=150, estimator="random"), True),
        (gpuret.GaussianCopula(samples=37), True),
    ]
    for method, gray in cases:
        with unfused():
            prepared = method.prepare(gpuret.Index.build(textures(5, 1), method, gray=gray, device=device).features)
        models = density.Models(*(prepared[f"{name}0"][:3] for name in density.Models._fields))
        listed = torch.tensor([2, 0, 2], device=device), torch.tensor([4, 4, 1], device=device)
        for pairs in (None, listed):
            arguments = (models, prepared["samples0"], pairs, method.gaussian, method.estimator == "random")
            assert_close(fused.mean_density(*arguments), density.blocked_mean_density(*arguments), 1e-4)


def check_absolute(device):
    from gpuret.kernels.fused import absolute as fused

    random = torch.Generator().manual_seed(0)
    for rows, columns, dims, relative in [(67, 131, 19, True), (1, 3, 192, True), (65, 1, 7, False)]:
        a, b, weights = (
            torch.rand(shape, generator=random).to(device) for shape in [(rows, dims), (columns, dims), (dims,)]
        )
        with unfused():
            expected = absolute.absolute_distances(a, b, weights, relative)
        assert_close(fused.absolute_distances(a, b, weights, relative), expected, 1e-5)


def check_correlogram(device):
    from gpuret.kernels.fused import correlogram as fused

    response = torch.randn((2, 41, 83), generator=torch.Generator().manual_seed(0)).to(device)[:, 3:, 2:-4]
    for geometry in [correlogram.Geometry((1, -1), ((1, 1), (-5, 7), (50, 0))), correlogram.Geometry(None, ((0, 2),))]:
        arguments = (response, (0.1, 0.4, 0.9, 1.5), geometry)
        with unfused():
            expected = correlogram.level_counts(*arguments)
        assert torch.equal(fused.level_counts(*arguments), expected)


def check_dispatch(device):
    """Whole searches give the same with and without the kernels."""
    for method in (gpuret.Copula(samples=32), gpuret.WC()):
        with unfused():
            expected = gpuret.Index.build(textures(3, 1), method, gray=True, device=device).pairwise()
        with mock.patch("gpuret.kernels.triton_runs", return_value=True):
            assert_close(gpuret.Index.build(textures(3, 1), method, gray=True, device=device).pairwise(), expected)


CHECKS = [check_density, check_absolute, check_correlogram, check_dispatch]


def compile_all(capability):
    """Registers, spilled bytes and use of TF32, for each kernel as the default settings launch it."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from gpuret.kernels.fused import absolute, correlogram, density

    geometry = next(gpuret.GWC().subbands(torch.zeros(1, 32, 32)))[2]
    longs, ints = (
        dict.fromkeys(["table", "model_ids", "sample_ids"], "*i64"),
        dict.fromkeys(["offsets", "out"], "*i32"),
    )
    cases = {
        "density": (density, density.density_kernel, density.constants(18, 128, False, False, False), longs),
        "density, listed": (density, density.density_kernel, density.constants(18, 128, True, False, False), longs),
        "density, Gaussian, random": (
            density,
            density.density_kernel,
            density.constants(6, 1000, False, True, True),
            longs,
        ),
        "d1": (absolute, absolute.absolute_kernel, absolute.constants(192, True), {}),
        "correlogram": (correlogram, correlogram.counts_kernel, correlogram.constants(geometry), ints),
    }
    report = {}
    for name, (module, kernel, constants, pointers) in cases.items():
        signature = {
            p.name: "constexpr" if p.is_constexpr else p.annotation_type or pointers.get(p.name, "*fp32")
            for p in kernel.params
        }
        aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if kind[0] == "*"}
        source = ASTSource(kernel, signature, constants, aligned)
        built = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": module.WARPS})
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(built.asm["cubin"])
            file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        report[name] = {"registers": registers, "spilled": stack, "tf32": "tf32" in built.asm["ptx"]}
    return report


if __name__ == "__main__":
    if sys.argv[1] == "interpret":
        for check in CHECKS:
            check(torch.device("cpu"))
            print(check.__name__)
    else:
        print(json.dumps(compile_all(int(sys.argv[1]))))
