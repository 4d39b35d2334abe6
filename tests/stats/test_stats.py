import math

import numpy as np
import pytest
import torch
from scipy import integrate, linalg, optimize, stats

import gpuret
from bench import reference
from bench.optimum import likelihood_gap
from gpuret.evaluation.diagnosis import clayton_log_likelihood
from gpuret.kernels import matrices
from gpuret.kernels.closed_form import ggd_kl, weibull_kl
from gpuret.stats import copula, gengauss, student, weibull
from gpuret.stats.points import base_points
from tests.pictures import assert_close, textures


def true_model(dof, dims=6):
    random = np.random.default_rng(1)
    factor = random.standard_normal((dims, dims + 2)) + 1
    scatter = factor @ factor.T
    correlation = scatter / np.sqrt(np.outer(np.diag(scatter), np.diag(scatter)))
    return reference.Model(random.uniform(0.8, 2.5, dims), random.uniform(0.1, 5, dims), correlation, dof)


def logs_of(model, count, device):
    return torch.tensor(np.log(model.sample(count, np.random.default_rng(2)).T), device=device).float()[None]


def symmetric_integral(a, b, low, high):
    def integrand(x):
        return (a.pdf(x) - b.pdf(x)) * (a.logpdf(x) - b.logpdf(x)) / 2

    return integrate.quad(integrand, low, high, limit=400)[0]


@pytest.mark.parametrize("dof", [2.0, 3.7, 25.0, 200.0])
def test_score_tables_equal_scipy(dof, device):
    z = torch.linspace(-20, 2.3, 997, dtype=torch.float64, device=device)[None, None]
    scores = copula.Sample(z).scores(z.new_tensor([dof])).t * math.sqrt(dof)
    assert_close(scores, stats.t.ppf(-np.expm1(-np.exp(z.cpu().numpy())), dof), 4e-3)
    assert_close(scores[..., 700:930], stats.t.ppf(-np.expm1(-np.exp(z.cpu().numpy())), dof)[..., 700:930], 3e-4)


@pytest.mark.parametrize("dof", [2.0, 11.0, 200.0])
def test_samples_follow_scipys_quantiles(dof, device):
    normals = np.random.default_rng(0).standard_normal((3, 500))
    scores = normals[1:] / np.sqrt(stats.chi2.ppf(stats.norm.cdf(normals[0]), dof) / dof)
    points = torch.tensor(normals, device=device)
    assert_close(
        student.sample_z(points[None, 1:], points[0], points.new_tensor([dof]))[0],
        np.log(-stats.t.logsf(scores, dof)),
        1e-4,
    )


def test_base_points_are_white_and_never_change():
    points = base_points("sobol", 128, 18, 9, torch.device("cpu"))
    assert_close(points[1:] @ points[1:].T / 128, torch.eye(18), 1e-12)
    assert points[[0, 1, 18], [0, 5, 127]].tolist() == pytest.approx(
        [-1.7172281175, 0.7021443321, 0.4909708216], abs=1e-9
    )


@pytest.mark.parametrize("shape", [0.4, 1.0, 2.0, 12.0])
def test_weibull_fit_equals_scipy(shape, device):
    x = stats.weibull_min.rvs(shape, scale=3, size=800, random_state=0)
    fitted, log_scale = weibull.fit(torch.tensor(np.log(x), device=device).float()[None, None])
    expected, _, scale = stats.weibull_min.fit(x, floc=0)
    assert [float(fitted), float(log_scale.exp())] == pytest.approx([expected, scale], rel=1e-3)


@pytest.mark.parametrize("shape", [0.4, 1.0, 2.0, 3.5])
def test_generalised_gaussian_fit_equals_scipy(shape, device):
    x = stats.gennorm.rvs(shape, scale=3, size=2000, random_state=0)
    fitted, log_scale = gengauss.fit(torch.tensor(x, device=device).float()[None, None])
    expected, _, scale = stats.gennorm.fit(x, floc=0)
    assert [float(fitted), float(log_scale.exp())] == pytest.approx([expected, scale], rel=2e-3)


@pytest.mark.parametrize(("a", "b"), [((1.3, 2.0), (1.9, 1.5)), ((2.0, 1.0), (2.1, 1.05)), ((1.0, 0.5), (1.4, 2.0))])
def test_closed_forms_equal_numerical_integration(a, b):
    arguments = [torch.tensor(value, dtype=torch.float64) for k, s in (a, b) for value in (k, math.log(s))]
    laws = [stats.weibull_min(k, scale=s) for k, s in (a, b)]
    assert float(weibull_kl(*arguments)) == pytest.approx(symmetric_integral(*laws, 0, 60), rel=1e-5)
    laws = [stats.gennorm(k, scale=s) for k, s in (a, b)]
    assert float(ggd_kl(*arguments)) == pytest.approx(2 * symmetric_integral(*laws, 0, 60), rel=1e-5)


def test_very_unlike_shapes_stay_finite():
    arguments = torch.tensor([[0.05], [5.0], [50.0], [-9.0]])
    assert 1e20 < weibull_kl(*arguments) < math.inf


def mggd_log_density(x, dispersion, beta=0.5):
    radius = np.einsum("in,ij,jn->n", x, np.linalg.inv(dispersion), x)
    return -(radius**beta) / 2 - np.linalg.slogdet(dispersion)[1] / 2


def mggd_sample(dispersion, count, beta=0.5):
    random = np.random.default_rng(0)
    direction = random.standard_normal((3, count))
    radius = random.gamma(3 / (2 * beta), 2, count) ** (1 / (2 * beta))
    return np.linalg.cholesky(dispersion) @ (direction / np.linalg.norm(direction, axis=0) * radius)


DISPERSION = np.array([[4, 3, 1], [3, 3, 1], [1, 1, 2.0]])


@pytest.mark.parametrize("beta", [0.5, 1.0, 1.5])
def test_mggd_fit_equals_a_general_optimiser(beta, device):
    x = mggd_sample(DISPERSION, 1500, beta)

    def matrix(v):
        lower = np.zeros((3, 3))
        lower[np.tril_indices(3)] = v
        return lower @ lower.T

    best = optimize.minimize(
        lambda v: -mggd_log_density(x, matrix(v), beta).mean(), np.linalg.cholesky(DISPERSION)[np.tril_indices(3)]
    )
    assert_close(
        gengauss.fit_dispersion(torch.tensor(x, device=device).float()[None, None], beta=beta)[0, 0],
        matrix(best.x),
        2e-3,
    )


def test_mggd_distance_is_the_length_of_the_fisher_geodesic():
    """The Fisher metric is estimated from samples, and is constant along the path."""
    other = np.array([[2, 0.5, 0], [0.5, 1, 0.2], [0, 0.2, 6.0]])
    x = mggd_sample(DISPERSION, 400_000)
    step = DISPERSION @ linalg.fractional_matrix_power(np.linalg.solve(DISPERSION, other), 1e-5).real
    speed = ((mggd_log_density(x, step) - mggd_log_density(x, DISPERSION)) / 1e-5).std()
    method = gpuret.MGGD()
    prepared = method.distance.prepare({"dispersion": torch.tensor(np.stack([DISPERSION, other]))[:, None]})
    assert float(method.distance.score(prepared, prepared)[0, 1]) == pytest.approx(speed, rel=0.01)
    r, h = np.log(linalg.eigvalsh(other, DISPERSION)), 0.2
    assert float(method.distance.score(prepared, prepared)[0, 1]) ** 2 == pytest.approx(
        2 * h * r @ r + (h - 0.25) * r.sum() ** 2
    )


@pytest.mark.parametrize("dof", [3.0, 12.0, None])
def test_copula_fit_recovers_known_parameters(dof, device):
    truth = true_model(dof)
    fitted = (gpuret.Copula() if dof else gpuret.GaussianCopula()).fit(logs_of(truth, 40_000, device))
    assert_close(fitted["shape"][0], truth.shape, 0.015)
    assert_close(fitted["scale"][0], truth.scale, 0.02)
    assert_close(fitted["correlation"][0], truth.correlation, 0.015)
    assert dof is None or float(fitted["dof"]) == pytest.approx(dof, rel=0.06)


def test_copula_fit_is_within_a_nat_of_a_general_optimiser(device):
    method = gpuret.Copula()
    pixels = torch.tensor(textures(1, 1, height=96, width=96), device=device).permute(0, 3, 1, 2)[:, None].float()
    half_blank = pixels.clone()
    half_blank[..., :56] = 230
    for logs in (logs_of(true_model(4.0), 1024, device), *(method.coefficients(x)[0] for x in (pixels, half_blank))):
        assert (
            -1e-3 < likelihood_gap(logs[0].double().exp().cpu().numpy().T, reference.Model.of(method.fit(logs), 0)) < 1
        )


@pytest.mark.parametrize(
    "method",
    [
        gpuret.Copula(samples=4096),
        gpuret.GaussianCopula(samples=4096),
        gpuret.Copula(samples=20_000, estimator="random"),
    ],
)
def test_distances_equal_scipy(method, device):
    index = gpuret.Index.build(textures(2, 2), method, gray=True, device=device)
    models = [reference.Model.of(index.features, row) for row in range(4)]
    expected = reference.distances(models[0], models[1:], 20_000)
    assert index.pairwise()[0, 1:].tolist() == pytest.approx(expected, rel=0.04)


def test_clayton_density_integrates_to_one():
    def density(u, v):
        return math.exp(clayton_log_likelihood(torch.tensor([[u], [v]], dtype=torch.float64).log(), 0.7))

    assert integrate.quad(lambda v: density(0.3, v), 0, 1)[0] == pytest.approx(1)


def test_slow_pictures_get_the_same_fit_when_masked_as_when_picked_out(monkeypatch):
    """A CPU picks out the pictures that need more steps. A GPU, which must not be waited for, masks the others."""
    pixels = torch.tensor(textures(3, 1)).permute(0, 3, 1, 2)[:, None].float()
    pixels[1, ..., :48] = pixels[1, :, :1, :, :48].clone()  # gray for the most part, which is far from the model
    stacks, marks = [pixels, pixels[:1, ..., :40]], []
    picked = gpuret.Copula().extract_mixed(stacks)
    monkeypatch.setattr(copula, "_refit_rows", lambda *given: marks.append(given[2]) or copula._refit_masked(*given))
    masked = gpuret.Copula().extract_mixed(stacks)
    assert marks[0][1] and not marks[0].all()
    for name in picked:
        assert_close(masked[name], picked[name], 1e-4)


@pytest.mark.parametrize("scale", [0.0, 0.05, 3.0, 4e7])
def test_matrix_logarithms_equal_scipy(scale, device):
    x = np.random.default_rng(0).standard_normal((5, 40)) * np.array([scale, scale, 1, 0.1, 0])[:, None]
    covariance = torch.tensor(x @ x.T / 40, device=device).float()[None]
    shifted = covariance.double() + 1e-3 * torch.eye(5, device=device)
    values, vectors = linalg.eigh(shifted[0].cpu().numpy(), driver="ev")
    expected = vectors * np.log(values) @ vectors.T
    triangle = (expected * np.where(np.eye(5), 1, math.sqrt(2)))[np.triu_indices(5)]
    assert_close(matrices.log_triangle(covariance, 1e-3)[0], triangle, 2e-4)
    assert_close(matrices._logarithm_by_inverses(shifted / 1e-3)[0], expected - math.log(1e-3) * np.eye(5), 1e-4)


def test_every_rule_for_the_logarithm_holds_over_its_range():
    shifts, weights = matrices.logarithm_rules()
    for terms in range(matrices.MIN_TERMS, matrices.MAX_TERMS + 1):
        x = np.geomspace(1, shifts[terms - 1] / math.exp(matrices.SHIFT_MARGIN), 3001)
        assert abs(weights[terms, -1] + (1 / (x[:, None] + shifts)) @ weights[terms, :-1] - np.log(x)).max() < 1e-4
    assert x[-1] > 3 * (1e8 * 3 / 8 / 2) ** 2 / 1e-3  # the log colours of pixels from -1e8 to 0, over their ridge


def test_solvers_equal_numpy_on_more_matrices_than_one_call_takes(device):
    x = np.random.default_rng(0).standard_normal((3, 7000, 2, 9))
    scatters, expected = torch.tensor(x @ x.mT, device=device), np.linalg.cholesky(x @ x.mT)
    assert_close(lower := matrices.cholesky(scatters), expected, 1e-12)
    assert_close(matrices.invert_lower(lower), np.linalg.inv(expected), 1e-12)
    scatters[2, 6001] *= -1
    assert (~matrices.positive_definite(scatters)).nonzero().tolist() == [[2, 6001]]
