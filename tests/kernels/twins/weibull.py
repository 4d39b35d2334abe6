import torch

import gpuret
from gpuret.stats import weibull
from tests.kernels.twins import both, extraction_cases
from tests.pictures import assert_close


def check_weibull(device):
    random = torch.Generator().manual_seed(0)
    shapes = torch.tensor([0.3, 1.7, 12.0])[:, None]
    batches = [torch.empty(1, 3, n).exponential_(generator=random).log() / shapes + 4 for n in (601, 64, 257)]
    batches[1][0, 0] = -6.9  # a flat subband
    batches[2][0, 0, :150] = -6.9  # and a half-flat one
    for chosen in (batches, batches[:1]):
        for actual, expected in zip(*both(weibull.fit, *(y.to(device) for y in chosen))):
            assert_close(actual, expected, 2e-5)


def compile_cases():
    return extraction_cases("weibull", gpuret.Weibull())
