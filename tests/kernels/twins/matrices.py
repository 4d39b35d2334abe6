import torch

import gpuret
from gpuret.kernels.matrices import log_triangle
from tests.kernels.twins import both, extraction_cases
from tests.pictures import assert_close


def covariance(scales, samples=100):
    x = torch.randn((len(scales), samples), generator=torch.Generator().manual_seed(0)) * torch.tensor(scales)[:, None]
    return (x @ x.T / samples)[None]


def check_logarithms_of_every_size(device):
    for dims in (1, 3, 6, 21):
        assert_close(*both(log_triangle, covariance([0.3] * dims).to(device), 2e-2), 1e-4)


def check_logarithms_of_any_range(device):
    """Pixels of -1e8 give log colours of -4e7."""
    cases = [covariance([0.0] * 3), covariance([1.0] * 3, samples=1), covariance([30.0, 0.01, 1.0])]
    cases += [covariance([scale] * 3) for scale in (1e-2, 1e2, 1e4, 4e7)] + [covariance([1.0, 0.1, 1e4])]
    assert_close(*both(log_triangle, torch.cat(cases).to(device), 1e-3), 3e-4)


def check_huge_singular_covariances_stay_bounded(device):
    """Rounding leaves their small eigenvalues unknown, and possibly negative. The largest must still be right."""
    direction = torch.tensor([0.6, 0.64, 0.48])
    noise = 1 + 1e-6 * torch.randn((4, 3, 3), generator=torch.Generator().manual_seed(0))
    matrices = 1e15 * torch.outer(direction, direction) * (noise + noise.mT) / 2
    actual, expected = (one.cpu() for one in both(log_triangle, matrices.to(device), 1e-3))
    i, j = torch.triu_indices(3, 3)
    along = direction[i] * direction[j] * torch.where(i == j, 1, 2**0.5)
    assert actual.abs().max() < 60
    assert_close(actual @ along, expected @ along, 1e-3)


def compile_cases():
    return extraction_cases("matrices", gpuret.Signature())
