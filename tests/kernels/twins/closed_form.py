import torch

from gpuret.distances.closed_form import GGDKL, MGGDGeodesic, WeibullKL
from gpuret.runtime.tensors import move, take
from tests.kernels.twins import Case, fused, unfused


def compare(distance, features, rows, device, atol):
    """The twin against the PyTorch path, and against the formula in float64."""
    single, double = (distance.prepare(move(move(features, device), dtype)) for dtype in (torch.float32, torch.float64))
    with fused():
        actual = distance.score(take(single, rows), single)
    with unfused():
        for prepared in (single, double):
            torch.testing.assert_close(actual, distance.score(take(prepared, rows), prepared), rtol=3e-4, atol=atol)


def check_margins(device):
    random = torch.Generator().manual_seed(0)
    for distance, low, high in [(WeibullKL(), 0.3, 50.0), (GGDKL(), 0.1, 8.0)]:
        for count, rows, margins in [(37, range(2, 35), 5), (3, range(1), 18)]:
            shape, scale = 0.8 + torch.rand(2, count, margins, generator=random)
            shape[1], scale[1] = shape[0] * 1.01, scale[0]  # a near-duplicate
            if count > 3:  # the fits' limits, far enough apart to overflow an exponential
                shape[3], scale[3], shape[4], scale[4] = low, 1e-4, high, 1e3
                shape[5], scale[5] = high, 1e-4
            compare(distance, {"shape": shape, "scale": scale}, rows, device, 3e-5)


def check_geodesic(device):
    random = torch.Generator().manual_seed(0)
    for count, rows, colours in [(35, range(34), 3), (2, range(1), 1)]:
        x = torch.randn(count, 3, colours, 6, generator=random)
        if colours == 3:
            x[1] = x[0]
            x[2] = x[0] * 3  # the same shape, so three equal eigenvalues
            x[3:5] = x[3:5, :, :1] + 0.01 * x[3:5]  # nearly gray
        dispersion = x @ x.mT
        if colours == 3:  # two equal eigenvalues, above the third and below it
            dispersion[5], dispersion[6] = torch.eye(3), torch.diag(torch.tensor([4.0, 4.0, 1.0]))
        compare(MGGDGeodesic(0.5), {"dispersion": dispersion}, rows, device, 1e-3)


def compile_cases():
    from gpuret.kernels.fused import closed_form as kernels

    options, doubles = {"num_warps": kernels.WARPS}, {"a": "*fp64", "b": "*fp64"}
    margins = [{"MARGINS": 18, "SIDE": kernels.SIDE, "WEIBULL": weibull} for weibull in (True, False)]
    geodesics = [{"SUBBANDS": 3, "ENTRIES": entries, "SIDE": kernels.SIDE} for entries in (9, 1)]
    return [
        *(Case(kernels.margins_kernel, constants, options, {}) for constants in margins),
        *(
            Case(kernels.geodesic_kernel, constants, {"num_warps": kernels.GEODESIC_WARPS}, doubles)
            for constants in geodesics
        ),
    ]
