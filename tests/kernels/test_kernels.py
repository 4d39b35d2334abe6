import re
import subprocess
from contextlib import nullcontext
from importlib import import_module
from unittest import mock

import numpy as np
import psutil
import pytest
import torch

import gpuret
from gpuret.kernels.correlogram import TIE, Geometry, bin_counts
from gpuret.kernels.verdicts import LEAST_CAPABILITY
from gpuret.kernels.weighted_l1 import weighted_l1
from gpuret.methods import METHODS, WITHOUT_WEIGHTS
from gpuret.methods.correlogram import frequencies
from gpuret.runtime.cards import capability
from tests.card.kernels import interpret
from tests.conftest import HAS_GPU, needs_triton
from tests.kernels import twins
from tests.pictures import assert_close, texture, textures


@pytest.mark.parametrize(
    "check",
    [pytest.param(check, id=f"{name}.{check.__name__}") for name in twins.MODULES for check in twins.checks(name)],
)
@pytest.mark.slow_if_simulated
def test_triton_equals_pytorch(check, triton_device):
    if capability(triton_device) < (80 if check.__module__.endswith("vectors") else LEAST_CAPABILITY):
        pytest.skip("this card does not use the kernel")
    check(triton_device)


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("module", twins.MODULES)
@pytest.mark.parametrize("card", [80, 90])
def test_triton_compiles_without_spills_or_tf32(card, module, tmp_path):
    import triton

    for case in import_module(f"tests.kernels.twins.{module}").compile_cases():
        built, name = case.compiled(card), f"{case.kernel.__name__} {case.constants}"
        (tmp_path / "cubin").write_bytes(built.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "cubin"])
        assert re.search(rb"STACK:(\d+)", usage)[1] == b"0", name
        assert case.tf32 or "tf32" not in built.asm["ptx"], name
        assert built.metadata.shared <= 99 << 10, name  # the most that a program gets on sm_86 and sm_89


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize(("dims", "half"), [(64, True), (65, True), (384, True), (380, False)])
def test_chained_products_are_not_pipelined_on_blackwell(dims, half):
    from gpuret.kernels.fused import vectors

    constants, kind = vectors.minima_constants(dims, half, half), "*fp16" if half else "*fp32"
    options = vectors.minima_options(constants, half, 103)
    code = twins.Case(vectors.minima_kernel, constants, options, {"x": kind, "y": kind}).compiled(103).asm
    assert "tc_gen5_mma" in code["ttgir"]
    assert ("async_copy" in code["ttgir"]) == (dims in (64, 384))


@pytest.mark.parametrize("method", WITHOUT_WEIGHTS)
def test_cuda_equals_cpu(method, cuda):
    on_cpu, on_card = (gpuret.Index.build(textures(), method, device=device).pairwise() for device in ("cpu", cuda))
    assert_close(on_card, on_cpu, 5e-3)


@needs_triton
def test_more_than_two_to_the_31_outputs():
    """The interpreter runs only the last programs, so the rest of the matrix is never touched."""
    if (torch.cuda.mem_get_info()[0] if HAS_GPU else psutil.virtual_memory().total) < 12 << 30:
        pytest.skip("needs 12 GB of memory")

    def last_programs(kernel, *arguments, grid, warmup, **constants):
        interpret(kernel, grid, arguments, constants, first_program=grid[0] - 20)

    a = torch.rand(47_000, 2, generator=torch.Generator().manual_seed(0)).to("cuda" if HAS_GPU else "cpu")
    with nullcontext() if HAS_GPU else mock.patch("triton.runtime.jit.JITFunction.run", last_programs):
        last_row = weighted_l1.kernel(a, a, a.new_ones(2), False)[-1]
    written = slice(0 if HAS_GPU else -1000, None)
    assert_close(last_row[written], (a - a[-1]).abs().sum(1)[written])


@pytest.mark.parametrize("name", WITHOUT_WEIGHTS)
def test_hot_paths_stay_on_their_device_and_never_read_it(name):
    """The meta device holds no values: reading one fails, and so does mixing in a CPU tensor."""
    method = METHODS[name]()
    features = method.extract(torch.empty(3, 1, 1 if method.gray else 3, 64, 80, device="meta"))
    if name == "signature":
        features = {"vector": torch.empty(3, 64, device="meta")}
    prepared = method.distance.prepare(features)
    assert {value.device.type for value in features.values()} == {"meta"}
    assert method.distance.score(prepared, prepared).shape == (3, 3)


def plain_correlogram(response, thresholds, across, partners):
    height, width = response.shape

    def inside(y, x):
        return 0 <= y < height and 0 <= x < width

    levels = np.zeros(response.shape, int)
    for y, x in np.ndindex(response.shape):
        beside = [(y + s * across[0], x + s * across[1]) for s in (1, -1)] if across else []
        if all(response[y, x] >= response[at] - TIE for at in beside if inside(*at)):
            levels[y, x] = sum(response[y, x] > threshold for threshold in thresholds)
    out = np.zeros((4, len(partners)))
    for level, k in np.ndindex(out.shape):
        pixels = np.argwhere(levels == level + 1)
        mates = [pixel + sign * np.array(partners[k]) for pixel in pixels for sign in (1, -1)]
        out[level, k] = sum(inside(*at) and levels[tuple(at)] == level + 1 for at in mates) / max(1, len(mates))
    return out


@pytest.mark.parametrize("geometry", [Geometry((1, 1), ((1, -1), (3, -3), (0, 9))), Geometry(None, ((2, 0), (400, 0)))])
def test_counts_equal_a_plain_loop(geometry, device):
    response = np.random.default_rng(0).standard_normal((300, 7)).astype(np.float32)
    response[:, 0] = 9  # a whole column at the top level, longer than a byte can count
    counts = bin_counts(torch.tensor(response, device=device)[None], (0.1, 0.5, 1.0, 2.0), geometry)
    assert_close(frequencies(counts)[0], plain_correlogram(response, (0.1, 0.5, 1.0, 2.0), *geometry), 1e-6)


def test_wc_equals_a_plain_loop_over_pywavelets(device):
    import pywt

    gray, expected = texture(1, height=50, width=41)[..., 0], []
    for scale, (horizontal, vertical, _) in enumerate(pywt.wavedec2(gray.astype(float), "db2", level=3)[:0:-1]):
        for band, (dy, dx) in ((horizontal, (0, 1)), (vertical, (1, 0))):
            expected.append(
                plain_correlogram(
                    abs(band) / 2**scale - TIE, (0.5, 2, 6, 18), None, [(k * dy, k * dx) for k in (1, 2, 3, 4)]
                )
            )
    assert_close(gpuret.Index.build(gray, "wc", device=device).features["correlogram"][0], np.ravel(expected), 1e-6)


def test_gwc_equals_a_plain_loop_over_direct_filtering(device):
    from scipy import ndimage

    method, gray, expected = gpuret.GWC(), texture(2, height=40, width=45)[..., 0], []
    for scale in range(3):
        for n, kernel in enumerate(method.bank.kernels(scale)):
            sin, cos = np.sin(n * np.pi / 4), np.cos(n * np.pi / 4)
            partners = [(round(k * 2**scale * cos), round(-k * 2**scale * sin)) for k in (1, 3, 5, 7)]
            response = ndimage.correlate(gray.astype(float), kernel, mode="mirror")
            expected.append(
                plain_correlogram(
                    response, method.thresholds[4 * scale : 4 * scale + 4], (round(sin), round(cos)), partners
                )
            )
    assert_close(gpuret.Index.build(gray, method, device=device).features["correlogram"][0], np.ravel(expected), 1e-6)


@pytest.mark.parametrize("name", ["gwc", "wc"])
def test_correlogram_distances_follow_their_formulas(name, device):
    index = gpuret.Index.build(textures(), name, device=device)
    a = index.features["correlogram"].cpu().numpy()
    terms = abs(a[:, None] - a) / (1 + a[:, None] + a if name == "gwc" else 1)
    assert_close(index.pairwise(), terms @ np.array(index.method.weights), 1e-5)
