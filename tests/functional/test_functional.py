import math
import re
from contextlib import contextmanager

import numpy as np
import pytest
import pywt
import torch
from pytorch_wavelets import DTCWTForward
from scipy import integrate, ndimage, optimize, special, stats
from torch.autograd import gradcheck, gradgradcheck

import gpuret
from bench import reference
from gpuret import functional as F
from gpuret.runtime.memory import working_limit
from gpuret.stats import student
from gpuret.transforms import gabor
from tests.pictures import assert_close, textures
from tests.pipeline.test_extraction_launches import WAITING, Operations
from tests.stats.test_stats import true_model
from tests.transforms.test_transforms import relative_error

both_precisions = pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-10)])


def noise(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, device="cpu", generator=torch.Generator().manual_seed(seed))


def tensors_of(result):
    if isinstance(result, F.Pyramid):
        return result.lowpass, *result.subbands
    return (result,) if torch.is_tensor(result) else tuple(result.parameters.values())


def copula_of(model):
    return F.CopulaModel(model.shape, model.scale, model.correlation, model.dof)


def copulas(*leading, dims=3, seed=0, gaussian=False):
    """Float64 models that are not far apart."""
    factor = noise(*leading, dims, 4 * dims, seed=seed) + 0.5
    factor = torch.nn.functional.normalize(factor, dim=-1)
    shape, scale = (0.1 * noise(2, *leading, dims, seed=seed + 1)).exp()
    dof = None if gaussian else 3 + 4 * noise(*leading, seed=seed + 2).abs()
    return F.CopulaModel(1.5 * shape, scale, factor @ factor.mT, dof)


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


TRANSFORMS = {
    "dtcwt": lambda x: F.dtcwt(x, 2),
    "dwt": lambda x: F.dwt(x, 2),
    "gabor": lambda x: F.gabor(x, 2, 2, 0.2, 0.4),
}
# Each takes positive values (..., 5, 40).
FUNCTIONS = TRANSFORMS | {
    "fit_weibull": F.fit_weibull,
    "fit_ggd": F.fit_ggd,
    "fit_copula": F.fit_copula,
    "fit_gaussian_copula": lambda x: F.fit_copula(x, gaussian=True),
    "sample_weibull": lambda x: F.sample_weibull(F.fit_weibull(x), 7, seed=1),
    "sample_copula": lambda x: F.sample_copula(F.fit_copula(x, gaussian=True), 7, seed=1),
    "weibull_log_density": lambda x: F.weibull_log_density(F.fit_weibull(x), x),
    "copula_log_density": lambda x: F.copula_log_density(F.fit_copula(x, gaussian=True), x),
    "weibull_kl": lambda x: F.weibull_kl(F.fit_weibull(x), F.WeibullModel(2, 100)),
    "ggd_kl": lambda x: F.ggd_kl(F.fit_ggd(x), F.GGDModel(2, 100)),
    "copula_kl": lambda x: F.copula_kl(*(F.fit_copula(part, gaussian=True) for part in (x, x[..., :30]))),
}
every_function = pytest.mark.parametrize("name", FUNCTIONS)


def gray_levels(*leading):
    return (60 * noise(*leading, 5, 40).abs() + 1).clamp(1, 255).round().float()


def assert_same(actual, expected):
    torch.testing.assert_close(tensors_of(actual), tensors_of(expected), rtol=0, atol=0)


@both_precisions
@pytest.mark.parametrize("size", [(64, 64), (37, 51), (2, 3), (9, 203), (270, 259)])
def test_dtcwt_equals_pytorch_wavelets(size, dtype, tolerance, device):
    x, levels = noise(1, 2, *size), int(math.log2(min(size)))
    with default_dtype(torch.float64):
        lowpass, subbands = DTCWTForward(J=levels, biort="near_sym_b", qshift="qshift_b")(x)
    actual = F.dtcwt(x.to(device, dtype), levels)
    assert (actual.lowpass.dtype, actual.lowpass.shape, len(actual.subbands)) == (dtype, lowpass.shape, levels)
    assert relative_error(actual.lowpass, lowpass) < tolerance
    for level, (ours, theirs) in enumerate(zip(actual.subbands, subbands), 1):
        assert ours.shape[-3:] == (6, *(math.ceil(side / 2**level) for side in size))
        assert relative_error(torch.view_as_real(ours), theirs) < tolerance


@both_precisions
@pytest.mark.filterwarnings("ignore:Level value")
@pytest.mark.parametrize(
    ("size", "wavelet"), [((64, 64), "haar"), ((37, 51), "db2"), ((2, 3), "sym8"), ((270, 531), "bior4.4")]
)
def test_dwt_equals_pywavelets(size, wavelet, dtype, tolerance, device):
    x, levels = noise(2, *size), int(math.log2(min(size)))
    lowpass, *details = pywt.wavedec2(x.numpy(), wavelet, level=levels)
    expected = [lowpass, *(np.stack(level, 1) for level in details[::-1])]
    for ours, theirs in zip(tensors_of(F.dwt(x.to(device, dtype), levels, wavelet)), expected, strict=True):
        assert (ours.dtype, ours.shape) == (dtype, theirs.shape)
        assert relative_error(ours, theirs) < tolerance


@both_precisions
@pytest.mark.parametrize("size", [(33, 20), (1, 7)])
def test_gabor_equals_direct_filtering(size, dtype, tolerance, device):
    x, bank = noise(*size), (2, 3, 0.15, 0.4)
    filters = F.gabor_filters(*bank, dtype=torch.float64)
    expected = np.array([[ndimage.correlate(x, one, mode="mirror") for one in scale] for scale in filters])
    actual = F.gabor(x.to(device, dtype), *bank)
    assert (actual.dtype, actual.shape) == (dtype, (2, 3, *size))
    assert relative_error(actual, expected) < tolerance


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("size", [(5, 7), (2, 141, 135)])
def test_transforms_pass_gradcheck_after_a_call_in_inference_mode(name, size, device):
    x, quickly = noise(*size).to(device).requires_grad_(), len(size) > 2
    gabor._gains.cache_clear()
    gabor._mirrored.cache_clear()
    with torch.inference_mode():
        expected = TRANSFORMS[name](x)
    assert_same(TRANSFORMS[name](x), expected)

    def transform(x):
        return tensors_of(TRANSFORMS[name](x))

    assert gradcheck(transform, x, fast_mode=quickly, check_forward_ad=True, nondet_tol=1e-12)
    assert gradgradcheck(transform, x, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_never_wait_for_the_device(name):
    with Operations() as operations:
        results = tensors_of(TRANSFORMS[name](torch.empty(3, 40, 50, device="meta")))
    assert all(result.is_meta for result in results)
    assert not WAITING & {operation for operation, _ in operations.calls}


def exact_weibull(x):
    """The root of the likelihood equation, by bisection."""
    y = np.log(x) - np.log(x).max()
    log_shape = optimize.brentq(
        lambda k: special.softmax(np.exp(k) * y) @ y - y.mean() - np.exp(-k), -9, 20, xtol=1e-14
    )
    shape = math.exp(log_shape)
    return [shape, x.max() * np.exp(shape * y).mean() ** (1 / shape)]


@both_precisions
@pytest.mark.parametrize("scale", [1e-20, 1e-6, 1, 1e6, 1e20])
def test_weibull_fit_is_the_maximum_for_any_scale_and_shape(scale, dtype, tolerance, device):
    rows = [stats.weibull_min.rvs(shape, size=3000, random_state=0) for shape in (0.3, 2, 400)]
    rows += [np.r_[rows[2][1:], outlier] for outlier in (1e-9, 1e9)] + [np.r_[np.ones(2999), 0.5]]
    x = torch.tensor(scale * np.stack(rows), dtype=dtype, device=device)
    actual = torch.stack(tensors_of(F.fit_weibull(x)), 1)
    assert actual.dtype == dtype
    np.testing.assert_allclose(actual.cpu(), [exact_weibull(row) for row in x.double().cpu().numpy()], tolerance)


def test_weibull_fit_equals_scipy():
    x = stats.weibull_min.rvs(1.7, scale=3, size=500, random_state=0)
    assert_close(tensors_of(F.fit_weibull(x)), stats.weibull_min.fit(x, floc=0)[::2], 1e-4)


@both_precisions
@pytest.mark.parametrize("scale", [1e-6, 1e6])
@pytest.mark.parametrize("shape", [0.3, 1.0, 4.0])
def test_ggd_fit_is_the_maximum_for_any_scale(shape, scale, dtype, tolerance, device):
    x = stats.gennorm.rvs(shape, size=2000, random_state=0)
    x[0], sizes = 0, abs(x[1:])

    def equation(b):  # Do and Vetterli's
        total = (sizes**b).sum()
        return 1 + special.digamma(1 / b) / b - sizes**b @ np.log(sizes) / total + np.log(b * total / len(x)) / b

    best = optimize.brentq(equation, 0.15, 8, xtol=1e-14)
    actual = F.fit_ggd(torch.tensor(x * scale, dtype=dtype, device=device))
    expected = [best, scale * (best * (abs(x) ** best).mean()) ** (1 / best)]
    assert [float(actual.shape), float(actual.scale)] == pytest.approx(expected, rel=3 * tolerance, abs=0)
    assert best == pytest.approx(stats.gennorm.fit(x, floc=0)[0], rel=2e-3)


@both_precisions
def test_weibull_log_density_equals_scipy(dtype, tolerance, device):
    shape, x = np.array([0.5, 1, 3.5]), np.array([-1, 0, 1e-9, 0.3, 2, 40])
    actual = F.weibull_log_density(F.WeibullModel(shape, 2).to(device, dtype), torch.tensor(x).to(device, dtype))
    with np.errstate(divide="ignore"):
        assert_close(actual, stats.weibull_min.logpdf(x, shape[:, None], scale=2), tolerance)
    assert actual.dtype == dtype


@pytest.mark.parametrize(
    ("kind", "kl", "law", "sides"),
    [(F.WeibullModel, F.weibull_kl, stats.weibull_min, 1), (F.GGDModel, F.ggd_kl, stats.gennorm, 2)],
)
def test_closed_form_kl_equals_quadrature(kind, kl, law, sides, device):
    shape, scale = np.array([1.3, 2.2]), np.array([2.0, 1.5])
    a, b = (law(k, scale=s) for k, s in zip(shape, scale))
    forward, backward = (
        sides * integrate.quad(lambda x, p=p, q=q: p.pdf(x) * (p.logpdf(x) - q.logpdf(x)), 0, 60, epsabs=1e-11)[0]
        for p, q in ((a, b), (b, a))
    )
    models = kind(shape, scale).to(device)
    assert_close(kl(models[:, None], models[None]), np.array([[0, forward], [backward, 0]]), 1e-8)
    assert_close(kl(models[0], models[1], symmetric=True), np.array((forward + backward) / 2), 1e-8)


def test_closed_form_kl_resolves_near_models_and_does_not_cap_far_ones():
    """Exponential distributions whose scales have the ratio r are r - 1 - log r apart."""
    near = F.WeibullModel(1, torch.tensor([1 + 2**-12, 1]))
    assert float(F.weibull_kl(near[0], near[1])) == pytest.approx(2**-12 - math.log1p(2**-12), rel=1e-5, abs=0)
    assert float(F.weibull_kl(F.WeibullModel(1, 1e100), F.WeibullModel(1, 1))) == pytest.approx(1e100)


def test_weibull_samples_follow_their_distributions(device):
    x = F.sample_weibull(F.WeibullModel(np.array([0.6, 4]), 1e-6).to(device), 5000, seed=0).cpu()
    assert all(stats.kstest(row, stats.weibull_min(k, scale=1e-6).cdf).pvalue > 0.01 for row, k in zip(x, (0.6, 4)))
    assert abs(stats.spearmanr(*x).statistic) < 0.05


@pytest.mark.parametrize("dof", [1.0, 3.7, 200.0, 1e5, None])
def test_copula_log_density_equals_scipy(dof, device):
    truth = true_model(dof, 5)
    x = truth.sample(200, np.random.default_rng(0))
    x[0] *= 30  # beyond the clamp
    model, samples = copula_of(truth).to(device), torch.tensor(x.T, device=device)
    assert_close(F.copula_log_density(model, samples), truth.log_density(x), 1e-8)
    single = F.copula_log_density(model.to(torch.float32), samples.float())
    assert single.dtype == torch.float32
    assert_close(single, truth.log_density(x), 1e-5)


@pytest.mark.parametrize("dof", [1.0, 5.0, None])
def test_copula_samples_follow_their_model(dof, device):
    truth = true_model(dof, 4)
    x = F.sample_copula(copula_of(truth).to(device), 4000, seed=0).cpu().numpy().T
    uniform = stats.weibull_min.cdf(x, truth.shape, scale=truth.scale)
    scores = truth.laws()[0].ppf(uniform)
    radius = np.einsum("ni,ij,nj->n", scores, np.linalg.inv(truth.correlation), scores)
    radial = stats.chi2.cdf(radius, 4) if dof is None else stats.f.cdf(radius / 4, 4, dof)
    assert all(stats.kstest(u, "uniform").pvalue > 0.002 for u in (*uniform.T, radial))


@pytest.mark.parametrize("sample", [F.sample_copula, lambda model, *n, **k: F.sample_weibull(model.margins, *n, **k)])
def test_a_seed_repeats_the_samples(sample, device):
    model, generator = copulas(2).to(device), torch.Generator(device).manual_seed(3)
    state, first = torch.get_rng_state(), sample(model, 5, seed=3)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(first, sample(model, 5, seed=generator))
    assert not torch.equal(first, sample(model, 5, seed=generator))
    assert not torch.equal(sample(model, 5), sample(model, 5))
    assert_close(sample(model.to(torch.float32), 5, seed=3), first, 1e-5)
    assert sample(model, 0).shape == (2, 3, 0)


@pytest.mark.parametrize(("dof", "dims"), [(4.0, 2), (9.0, 4), (None, 4)])
def test_copula_fit_is_where_scipys_likelihood_is_flat(dof, dims, device):
    x = true_model(dof, dims).sample(600, np.random.default_rng(0))
    samples = torch.tensor(x.T, device=device)
    fitted = F.fit_copula(samples, gaussian=dof is None)
    best = reference.Model.of(fitted[None].parameters, 0)
    assert_close(fitted.margins.shape, [exact_weibull(row)[0] for row in x.T], 1e-6)
    for step, dof_step in [(np.eye(dims)[::-1] * 1e-4, 0), (0, 1e-4)][: 2 if dof else 1]:
        moved = (
            reference.Model(best.shape, best.scale, best.correlation + k * step, dof and best.dof * (1 + k * dof_step))
            for k in (-1, 0, 1)
        )
        left, middle, right = (model.copula_log_density(x).sum() for model in moved)
        assert middle > max(left, right)
        assert abs((left - right) / (2 * middle - left - right)) < 1e-2  # so the top is within 1e-6
    for scale in (1e-6, 1e6):
        single = F.fit_copula((samples * scale).float(), gaussian=dof is None)
        assert_close(single.scale / scale, fitted.scale, 1e-5)
        assert_close(single.correlation, fitted.correlation, 1e-3)
        assert dof is None or float(single.dof) == pytest.approx(float(fitted.dof), rel=0.01)


def test_many_margins_are_fitted_and_compared(device):
    truth = copulas(dims=40).to(device, torch.float32)
    fitted = F.fit_copula(F.sample_copula(truth, 2000, seed=0))
    assert fitted.dof.dtype == torch.float32 and float(fitted.dof) == pytest.approx(float(truth.dof), rel=0.15)
    assert 0 < F.copula_kl(truth, fitted, samples=512) < 0.5  # about parameters / (2 n), or 0.2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("estimator", "samples"), [("sobol", 4096), ("random", 40_000)])
@pytest.mark.parametrize("dofs", [(4.0, 15.0), (None, None), (1.5, None)])
def test_copula_kl_equals_scipy_in_each_direction(dofs, estimator, samples, dtype, device):
    a, b = (reference.Model.of(copulas(1, dims=4, seed=seed).parameters, 0) for seed in (0, 5))
    a.dof, b.dof = dofs
    draws = [model.sample(20_000, np.random.default_rng(0)) for model in (a, b)]
    expected = [(p.log_density(x) - q.log_density(x)).mean() for p, q, x in zip((a, b), (b, a), draws)]
    p, q = (copula_of(model).to(device, dtype) for model in (a, b))
    options = {"estimator": estimator, "samples": samples}
    actual = [F.copula_kl(p, q, **options), F.copula_kl(q, p, **options), F.copula_kl(p, q, symmetric=True, **options)]
    assert {value.dtype for value in actual} == {dtype}
    assert list(map(float, actual)) == pytest.approx([*expected, np.mean(expected)], rel=0.06)


def test_the_default_samples_resolve_near_models_in_one_direction(device):
    a, b = (
        F.CopulaModel(np.ones(2), np.full(2, scale), np.array([[1, r], [r, 1]]), dof).to(device, torch.float32)
        for scale, r, dof in [(1, 0.5, 5), (1.03, 0.53, 6)]
    )
    assert float(F.copula_kl(a, b)) == pytest.approx(float(F.copula_kl(a, b, samples=1 << 17)), rel=0.1)


def test_gaussian_copula_kl_has_float64_accuracy(device):
    """With equal margins it is the KL of two normal laws, which whitened points integrate exactly."""
    a = copulas(gaussian=True).to(device)
    b = F.CopulaModel(a.shape, a.scale, copulas(seed=4).correlation.to(device))
    ratio = torch.linalg.solve(b.correlation, a.correlation)
    assert_close(F.copula_kl(a, b), (ratio.trace() - 3 - ratio.logdet()) / 2, 1e-10)


@pytest.mark.parametrize("method", [gpuret.Copula(), gpuret.Copula(estimator="random"), gpuret.GaussianCopula()])
def test_the_parts_reproduce_the_copula_method(method, device):
    index = gpuret.Index.build(textures(2, 2), method, device=device)
    x = F.dither(torch.tensor(textures(2, 2), device=device).permute(0, 3, 1, 2))
    x = (x - x.mean((2, 3), keepdim=True)) / (x.std((2, 3), keepdim=True, correction=0) if method.normalize else 1)
    models = F.fit_copula(F.dtcwt(x, 2).subbands[1].abs().flatten(3).flatten(1, 2), gaussian=method.gaussian)
    assert models.parameters.keys() == index.features.keys()
    for name, value in models.parameters.items():
        assert_close(value, index.features[name], 2e-3 if name == "dof" else 1e-4)
    for one in (models, F.CopulaModel(**index.features)):
        distances = F.copula_kl(one[:, None], one[None], symmetric=True, estimator=method.estimator)
        assert_close(distances, index.pairwise(), 1e-3)
        assert torch.equal(distances, distances.T) and not distances.diagonal().any()


@pytest.mark.parametrize("limit", [1, 1 << 40])
@pytest.mark.parametrize(
    ("first", "second"),
    [((), ()), ((3,), (3,)), ((3, 1), (2,)), ((2,), (3, 1)), ((1, 2, 2), (3, 1, 2)), ((0, 1), (2,)), ((2,), ())],
)
def test_leading_axes_broadcast_as_in_torch(first, second, limit, device):
    a, b = copulas(*first).to(device), copulas(*second, seed=7).to(device)
    x, shape = F.sample_copula(b, 4, seed=0), torch.broadcast_shapes(first, second)
    wide_a, wide_b = (F.CopulaModel(m.shape.expand(*shape, 3), m.scale, m.correlation, m.dof) for m in (a, b))

    def results(a, b, x):
        margins = F.weibull_kl(a.margins, b.margins), F.weibull_log_density(a.margins, x)
        return *margins, F.copula_log_density(a, x), F.copula_kl(a, b), F.copula_kl(a, b, symmetric=True)

    with working_limit(limit):
        together = results(a, b, x)
    assert [one.shape for one in together] == [(*shape, *item) for item in [(3,), (3, 4), (4,), (), ()]]
    for place in np.ndindex(shape):
        alone = results(wide_a[place], wide_b[place], x.expand(*shape, 3, 4)[place])
        torch.testing.assert_close([one[place] for one in together], list(alone), rtol=1e-9, atol=1e-9)


def test_all_pairs_need_no_tensor_with_an_axis_of_margins_or_samples():
    models = copulas(120, dims=6).to(torch.float32)
    with working_limit(1 << 20), Operations() as operations:
        F.copula_kl(models[:, None], models[None], samples=32)
    assert max(x.numel() for _, tensors in operations.calls for x in tensors) < 120 * 120 * 6


@pytest.mark.parametrize("dof", [2.0, None])
def test_densities_and_closed_forms_pass_gradcheck_after_a_call_in_inference_mode(dof, device):
    model = copulas(2).to(device)
    x = F.sample_copula(model, 2, seed=0)
    student._series_on.cache_clear()
    with torch.inference_mode():
        F.copula_log_density(model, x)

    def everything(x, shape, scale, correlation, dof=None):
        joint, ggd = F.CopulaModel(shape, scale, correlation, dof), F.GGDModel(shape, scale)
        return (
            F.copula_log_density(joint, x),
            F.weibull_log_density(joint.margins, x),
            F.weibull_kl(joint.margins[0], joint.margins[1]),
            F.ggd_kl(ggd[0], ggd[1], symmetric=True),
            F.sample_weibull(joint.margins, 2, seed=0),
        )

    inputs = [x, model.shape, model.scale, model.correlation] + ([x.new_tensor([dof, 30])] if dof else [])
    assert gradcheck(everything, [one.clone().requires_grad_() for one in inputs], fast_mode=True, nondet_tol=1e-10)


@every_function
@pytest.mark.parametrize("leading", [(), (1,), (2, 1, 2), (0,), (2, 0)])
def test_any_leading_axes(name, leading, device):
    x = gray_levels(*leading).to(device)
    with working_limit(1):
        together = tensors_of(FUNCTIONS[name](x))
    alone = tensors_of(FUNCTIONS[name](x.reshape(-1, 5, 40)[-1] if x.numel() else gray_levels().to(device)))
    assert [(one.shape, one.dtype, one.device) for one in together] == [
        (leading + one.shape, one.dtype, x.device) for one in alone
    ]
    if x.numel() and not name.startswith("sample"):
        torch.testing.assert_close(tuple(one[(-1,) * len(leading)] for one in together), alone, rtol=2e-3, atol=1e-3)


@every_function
def test_other_types_and_layouts_give_the_same_result_and_are_left_alone(name):
    x = gray_levels(2)
    expected, read_only = FUNCTIONS[name](x), x.numpy().astype(">u2")
    read_only.flags.writeable = False
    given = [x.to(dtype) for dtype in (torch.uint8, torch.int16, torch.uint16, torch.int64, torch.half, torch.bfloat16)]
    for one in [*given, read_only, x.numpy()[..., ::-1].copy()[..., ::-1]]:
        assert_same(FUNCTIONS[name](one), expected)
    strided = FUNCTIONS[name](x.mT.contiguous().mT)
    torch.testing.assert_close(tensors_of(strided), tensors_of(expected), rtol=2e-3, atol=1e-3)
    double = x.double()
    assert all(one.real.dtype == torch.float64 for one in tensors_of(FUNCTIONS[name](double)))
    assert all(one.real.dtype == torch.float32 for one in tensors_of(expected))
    assert torch.equal(x, gray_levels(2)) and torch.equal(double, x.double())


@every_function
def test_the_callers_settings_change_nothing(name, device):
    x = gray_levels(2).to(device)
    expected = FUNCTIONS[name](x)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device.type), default_dtype(torch.float64), torch.device("meta"), torch.inference_mode():
            actual = FUNCTIONS[name](x)
            assert torch.is_autocast_enabled(device.type) and torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_same(actual, expected)
    assert_same(FUNCTIONS[name](x.requires_grad_()), expected)


def test_autocast_does_not_reach_a_transforms_gradient(device):
    x = gray_levels().to(device).requires_grad_()

    def gradient():
        return torch.autograd.grad(F.dtcwt(x, 2).subbands[1].abs().sum(), x)[0]

    with torch.autocast(device.type):
        actual = gradient()
    assert torch.equal(actual, gradient())


X, MODEL, UNIT = gray_levels(2), copulas(2), F.WeibullModel(1, 1)


def with_value(value):
    x = X.clone()
    x[1, 2, 3] = value
    return x


def correlated(*rows, dof=None):
    return F.CopulaModel(np.ones(len(rows)), np.ones(len(rows)), np.array(rows), dof)


def changed_later():
    model = F.WeibullModel(torch.ones(2), 1)
    model.shape[1] = -1
    return model


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.dtcwt(X > 9), "x must hold real numbers, not torch.bool"),
        (lambda: F.dwt(X * 1j), "x must hold real numbers, not torch.complex64"),
        (lambda: F.gabor(X.numpy() * 1j), "x must hold real numbers, not complex64"),
        (lambda: F.dtcwt("picture.png"), "x must be a tensor or a NumPy array, not str 'picture.png'"),
        (lambda: F.dtcwt(X.to_sparse()), "x must be dense"),
        (lambda: F.dtcwt(np.ma.masked_less(X.numpy(), 50)), "x has masked values"),
        (lambda: F.dtcwt(X[0, 0]), "x must have the shape (..., H, W), not (40,)"),
        (lambda: F.gabor(X[:, :0]), "x has no pixels"),
        (lambda: F.dtcwt(X, 0), "levels=0 must be a whole number from 1 to 2"),
        (lambda: F.dwt(X, 3), "levels=3 must be a whole number from 1 to 2, since the last two axes of x are 5 x 40"),
        (lambda: F.dtcwt(X, 1.5), "levels=1.5"),
        (lambda: F.dtcwt(X[:, :1], 1), "levels=1 is too many"),
        (lambda: F.dwt(X, 1, "db99"), "wavelet 'db99' is unknown"),
        (lambda: F.dwt(X, 1, ["db2"]), "wavelet=['db2']"),
        (lambda: F.gabor(X, scales=1), "scales=1"),
        (lambda: F.gabor(X, orientations=10**9), "orientations=1000000000"),
        (lambda: F.gabor(X, low=math.nan), "low=nan"),
        (lambda: F.gabor(X, low=0.3, high=0.2), "low=0.3 and high=0.2"),
        (lambda: F.gabor_filters(low=0.4, high=0.4001), "over 2048 pixels wide"),
        (lambda: F.gabor_filters(dtype=torch.int8), "dtype=torch.int8"),
        (lambda: F.dither(torch.ones(8, 8, 3)), "1 to 3 channels, not (8, 8, 3)"),
        (lambda: F.dither(X, -1), "amplitude=-1"),
        (lambda: F.fit_weibull(with_value(math.nan)), "x[1, 2, 3] is nan"),
        (lambda: F.fit_weibull(with_value(-2)), "x[1, 2, 3] is -2, but must be positive and finite"),
        (lambda: F.fit_copula(with_value(0)), "x[1, 2, 3] is 0"),
        (lambda: F.fit_ggd(with_value(math.inf)), "x[1, 2, 3] is inf"),
        (lambda: F.fit_weibull(X[..., :1]), "at least 2 samples along its last axis, not 1"),
        (lambda: F.fit_weibull(torch.ones(3, 9)), "x[0] is constant"),
        (lambda: F.fit_ggd(torch.zeros(9)), "x is constant"),
        (lambda: F.fit_copula(X.mT), "at least 42 samples along its last axis, not 5"),
        (lambda: F.fit_copula(X[:, :1]), "x (2, 1, 40) must be (..., p, n) with 2 to 256 margins"),
        (lambda: F.fit_copula(X[:, [0, 1, 0]]), "x[0] has a margin that the others fix"),
        (lambda: F.fit_copula(X, gaussian="no"), "gaussian='no'"),
        (lambda: F.WeibullModel(0, 1), "shape is 0"),
        (lambda: F.GGDModel(1, np.array([1, -3])), "scale[1] is -3"),
        (lambda: F.WeibullModel(np.ones(2), np.ones(3)), "shape (2,) and scale (3,) do not broadcast"),
        (lambda: F.weibull_kl(changed_later(), UNIT), "shape[1] is -1"),
        (lambda: F.weibull_kl(UNIT, F.GGDModel(1, 1)), "b must be a WeibullModel, not GGDModel"),
        (lambda: correlated([1, 0.5], [0.25, 1]), "correlation[0, 1] is 0.5, but must equal the entry across"),
        (lambda: correlated([1, 0], [0, 0.5]), "correlation[1, 1] is 0.5, but must be 1"),
        (lambda: correlated([1, math.nan], [0, 1]), "correlation[0, 1] is nan"),
        (lambda: correlated([1, 1], [1, 1]), "correlation is not positive definite"),
        (lambda: correlated([1, 0, 0], [0, 1, 0]), "correlation (2, 3) must end in (2, 2)"),
        (lambda: correlated([1, 0], [0, 1], dof=0), "dof is 0"),
        (lambda: correlated([1, 0], [0, 1], dof=math.inf), "dof=None gives the Gaussian copula"),
        (lambda: F.sample_weibull(UNIT, -1), "n=-1"),
        (lambda: F.sample_copula(MODEL, 10**12), "n=1000000000000"),
        (lambda: F.sample_copula(MODEL, 1, seed="a"), "seed='a'"),
        (lambda: F.weibull_log_density(UNIT, with_value(math.nan)), "x[1, 2, 3] is nan"),
        (lambda: F.weibull_log_density(MODEL.margins, X), "model (2, 3) and x (2, 5) do not broadcast"),
        (lambda: F.weibull_log_density(MODEL.margins[0, :1], X.to("meta")), "model is on cpu and x is on meta"),
        (lambda: F.copula_log_density(MODEL, X), "x (2, 5, 40) must be (..., 3, n)"),
        (lambda: F.copula_log_density(MODEL, -X[:, :3]), "must be positive and finite"),
        (lambda: F.weibull_kl(*(F.WeibullModel(np.ones(s), 1) for s in [(10**5, 1), 10**5])), "10,000,000,000 values"),
        (lambda: F.copula_kl(MODEL, copulas(3)), "a (2,) and b (3,) do not broadcast"),
        (lambda: F.copula_kl(MODEL, copulas(dims=4)), "a has 3 margins and b has 4"),
        (lambda: F.copula_kl(MODEL, MODEL, samples=8), "samples=8"),
        (lambda: F.copula_kl(MODEL, MODEL, samples=10**10), "samples=10000000000"),
        (lambda: F.copula_kl(MODEL, MODEL, estimator="halton"), "estimator='halton'"),
        (lambda: F.copula_kl(MODEL, MODEL, seed=-1), "seed=-1"),
    ],
)
def test_nonsense_is_refused_by_name(call, message):
    with pytest.raises(gpuret.UsageError, match=re.escape(message)):
        call()
