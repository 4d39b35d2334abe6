import torch

import gpuret
from gpuret.transforms.dtcwt import dtcwt_log_magnitudes
from tests.kernels.twins import both, extraction_cases
from tests.pictures import assert_close


def check_log_magnitudes(device):
    random = torch.Generator().manual_seed(0)
    # The long axes have several blocks that share one matrix, and ends that do not.
    for level, height, width in [(1, 37, 171), (1, 16, 18), (2, 331, 33), (2, 64, 65), (3, 33, 601), (4, 129, 130)]:
        x = 40 * torch.randn((2, 1, height, width + 3), generator=random).to(device)[..., 3:]
        offset = torch.tensor([[0.5], [-2.0]], device=device)
        actual, expected = both(dtcwt_log_magnitudes, x, level, floor=1e-3, offset=offset)
        assert_close((actual.exp() - expected.exp()) / 40, torch.zeros_like(expected), 2e-5)


def check_flat_and_huge_pictures(device):
    x = torch.zeros(3, 40, 35, device=device)
    x[1, :, 20:] = 255
    x[2] = 1e8 * torch.randn((40, 35), generator=torch.Generator().manual_seed(0))
    assert_close(*both(dtcwt_log_magnitudes, x, 2, add=0.25), 3e-3)
    assert_close(*both(dtcwt_log_magnitudes, x[:1], 1, floor=1e-3), 1e-6)


def compile_cases():
    return extraction_cases("dtcwt", gpuret.Weibull(), gpuret.Signature())
