from contextlib import nullcontext
from unittest import mock

import torch

import gpuret
from gpuret.stats import copula
from tests.conftest import HAS_GPU
from tests.kernels.twins import both
from tests.pictures import assert_close, texture, textures


def gray_pixels(picture, device):
    return torch.tensor(picture[..., 0], device=device).float()[None, None, None]


def rounds():
    """The interpreter is slow, so it gets fewer rounds. A device runs the real ones."""
    if HAS_GPU:
        return nullcontext()
    return mock.patch.multiple(copula, _QUICK=(copula.Round(0.13, 1, 1),), _THOROUGH=(copula.Round(0.05, 1, 0),))


def check_dispatch(device):
    """Whole searches give the same with and without the kernels."""

    def distances(method):
        return gpuret.Index.build(textures(3, 1), method, gray=True, device=device).pairwise()

    for method in (gpuret.Copula(samples=32), gpuret.WC()):
        with rounds():
            assert_close(*both(distances, method))


def check_signature(device):
    pixels = gray_pixels(texture(1, height=35, width=42), device)
    assert_close(*(features["statistics"] for features in both(gpuret.Signature().extract, pixels)))


def compile_cases():
    return []
