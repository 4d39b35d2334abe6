from unittest import mock

import torch

import gpuret
from gpuret.kernels.quadrants import detail_means, quadrant_moments
from tests.conftest import HAS_GPU
from tests.kernels.twins import both, extraction_cases
from tests.pictures import assert_close


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def check_moments(device):
    """The means are far from 0, so that sums of raw products would lose the covariances."""
    for shape in [(2, 1, 1, 4, 5), (1, 2, 3, 27, 25), (1, 1, 21, 13, 14)]:
        maps = (noise(*shape).cumsum(2) + 300).to(device)
        for actual, expected in zip(*both(quadrant_moments, maps)):
            assert_close(actual, expected, 2e-5)
    assert not both(quadrant_moments, torch.full((1, 1, 3, 9, 8), 7.25, device=device))[0][1].any()


def check_details(device):
    for shape, scale in [((2, 1, 1, 4, 5), 30), ((1, 2, 1, 37, 35), 30), ((1, 1, 1, 9, 8), 0)]:
        assert_close(*both(detail_means, (scale * noise(*shape)).to(device)), 1e-4)
    assert_close(*both(detail_means, (1e8 * noise(1, 1, 1, 9, 8)).to(device)), 1e-4)


def check_quadrants_of_several_parts(device):
    """Only a device runs the real sizes; the interpreter runs shorter parts."""
    import triton.language as tl

    turns, side = (256, 531) if HAS_GPU else (1, 37)
    maps = (30 * noise(2, 2, 3, side, side + 1) + 100).to(device)
    with mock.patch("gpuret.kernels.fused.quadrants.TURNS", tl.constexpr(turns)):
        for actual, expected in zip(*both(quadrant_moments, maps)):
            assert_close(actual / 100, expected / 100, 2e-5)
        assert_close(*(means / 100 for means in both(detail_means, maps[:, :, :1])), 2e-5)


def compile_cases():
    return extraction_cases("quadrants", gpuret.Signature())
