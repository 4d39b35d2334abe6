import torch

import gpuret
from gpuret.kernels.maps import joint_maps, log_colours
from gpuret.transforms.dtcwt import dtcwt_log_magnitudes
from tests.kernels.twins import both, extraction_cases, unfused
from tests.pictures import assert_close


def check_log_colours(device):
    pixels = 200 * torch.randn((2, 1, 3, 17, 19), generator=torch.Generator().manual_seed(0))
    pixels[0, 0, 0, 0, :3] = torch.tensor([-1e8, 0, 1e8])
    assert_close(*both(log_colours, pixels.to(device).mT), 1e-5)


def check_joint_maps(device):
    for shape in [(1, 2, 3, 32, 33), (2, 1, 1, 47, 61), (1, 1, 1, 42, 38)]:
        pixels = 255 * torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(device)
        with unfused():
            levels = [dtcwt_log_magnitudes(pixels, level, add=0.25) for level in (1, 2, 3)]
        assert_close(*both(joint_maps, *levels, pixels), 1e-5)


def compile_cases():
    return extraction_cases("maps", gpuret.Signature())
