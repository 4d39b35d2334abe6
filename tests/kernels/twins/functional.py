"""The public functions reach the copula's kernels with numbers of margins that no method has."""

import torch

from gpuret import functional as F
from gpuret.kernels import copula
from gpuret.stats.copula import Sample
from tests.kernels.twins import both, launched_cases, recorded_launches
from tests.pictures import assert_close


def models_of(dims, device):
    correlation = torch.full((dims, dims), 0.4).fill_diagonal_(1)
    shape = torch.linspace(1, 2, 4 * dims).view(2, 2, dims)
    return F.CopulaModel(shape, shape.flip(0), correlation, torch.tensor([3.0, 20.0])).to(device)


def check_gaussian_fit(device):
    for dims in (2, 5):
        x = F.sample_copula(models_of(dims, device)[0, 0], 70, seed=0)
        actual, expected = both(F.fit_copula, x, gaussian=True)
        for name, value in actual.parameters.items():
            assert_close(value, expected.parameters[name], 1e-4)


def check_divergences(device):
    for dims, options in [(2, {"samples": 33}), (5, {"samples": 7, "estimator": "random"})]:
        models = models_of(dims, device)
        for a, b in [(models[0, :, None], models[1]), (models[0], models[1])]:
            assert_close(*both(F.copula_kl, a, b, **options), 1e-4)


def check_float64_and_gradients_take_no_kernel(device):
    x = F.sample_copula(models_of(2, device)[0, 0], 30, seed=0).requires_grad_()
    with recorded_launches() as launches:
        model = F.fit_copula(x.double())
        F.copula_kl(model, model)
        F.copula_log_density(model.to(torch.float32), x).sum().backward()
    assert not launches and x.grad.any()


def compile_cases():

    with recorded_launches() as launches:
        for dims in (2, 5):
            scores = Sample(torch.empty(2, dims, 64, device="meta")).scores(torch.empty(2, device="meta"))
            copula.log_likelihood(copula.scoring_step(copula.first_factor(scores), scores), scores)
    return launched_cases("copula", launches)
