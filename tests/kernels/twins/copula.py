import torch

import gpuret
from gpuret.kernels import copula
from gpuret.kernels.samples import join_samples
from gpuret.kernels.weibull import fit_weibull
from gpuret.stats.copula import Sample, log_likelihood
from tests.kernels.twins import both, extraction_cases, launched_cases, recorded_launches, unfused
from tests.pictures import assert_close, texture


def pixels_of(picture, device):
    return torch.tensor(picture, device=device).permute(2, 0, 1)[None, None].float()


def scores_of(pictures, dof, device, dither=0.5):
    with unfused():
        method = gpuret.Copula(dither=dither)
        y, lengths = join_samples([method.coefficients(pixels_of(one, device))[0] for one in pictures])
        shape, log_scale = fit_weibull(y, lengths)
        z = ((y - log_scale[..., None]) * shape[..., None]).float()
        return Sample(z, lengths).scores(dof and torch.tensor(dof, device=device))


def assert_same_factor(actual, expected, tolerance):
    """Compared in whitened axes, where the smallest eigenvalues count as much as the largest."""
    eye = torch.eye(expected.lower.shape[1]).expand(expected.lower.shape)
    assert_close(torch.linalg.solve(expected.lower, actual.lower), eye, tolerance)
    assert_close(actual.whiten.double() @ actual.lower, eye, 1e-3)
    assert not actual.lower.triu(1).any() and not actual.whiten.triu(1).any()


def assert_same_steps(scores, first_tolerance=1e-3, tolerance=1e-4):
    actual, start = both(copula.first_factor, scores)
    assert_same_factor(actual, start, first_tolerance)
    assert_same_factor(*both(copula.scoring_step, start, scores), tolerance)
    actual, expected = both(copula.log_likelihood, start, scores)
    assert_close(actual / scores.counts, expected / scores.counts, tolerance)


def check_colour(device):
    assert_same_steps(scores_of([texture(1, height=50, width=70)], [7.0], device))


def check_gray_of_mixed_sizes(device):
    """The first picture has more samples than one program takes, and the second ends in the first part."""
    pictures = [texture(2, height=190, width=183)[..., :1], texture(3, height=33, width=40)[..., :1]]
    pictures[1][:20] = 0
    for dof in ([2.0, 200.0], None):
        assert_same_steps(scores_of(pictures, dof, device))


def check_singular_pictures(device):
    """Equal channels without dither leave only the ridge, which is near float32's step."""
    assert_same_steps(scores_of([texture(1, height=40, width=40)[..., [0, 0, 0]]], [9.0], device, 0), 0.05, 1e-3)
    assert_same_steps(scores_of([0 * texture(1, height=32, width=32)[..., :1]], [9.0], device, 0), 0.05, 1e-3)


def check_a_step_that_overshoots(device):
    """For margins this wide and alike the proposal is not positive definite, so the rescaled scatter is taken."""
    noise = torch.randn((1, 7, 100), generator=torch.Generator().manual_seed(0)).to(device)
    with unfused():
        scores = Sample(2 * noise[:, :1] + 0.3 * noise[:, 1:]).scores(None)
    start = copula.Factor.of(torch.eye(6, dtype=torch.float64, device=device)[None], torch.float32)
    actual, expected = both(copula.scoring_step, start, scores)
    assert_same_factor(actual, expected, 1e-4)
    unit = torch.nn.functional.normalize(scores.t.double(), dim=2)
    assert_close(actual.lower @ actual.lower.mT, unit @ unit.mT, 1e-5)


def check_a_picture_without_samples_changes_no_other(device):
    scores = scores_of([texture(kind, height=32, width=32)[..., :1] for kind in (0, 1)], [5.0, 8.0], device)
    start, _ = both(copula.first_factor, scores)
    masked = scores._replace(positions=scores.positions.masked(torch.tensor([False, True], device=device)))
    for operation in (lambda one: copula.scoring_step(start, one).lower, lambda one: copula.log_likelihood(start, one)):
        assert torch.equal(both(operation, masked)[0][1], both(operation, scores)[0][1])


def compile_cases():
    with recorded_launches() as launches:  # only a diagnosis takes a Gaussian copula's likelihood
        z = torch.empty(1, 18, 64, device="meta")
        log_likelihood(z[..., :18].double(), Sample(z).scores(None))
    return extraction_cases("copula", gpuret.Copula(), gpuret.GaussianCopula()) + launched_cases("copula", launches)
