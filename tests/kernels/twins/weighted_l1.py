import torch

from gpuret.kernels import weighted_l1
from tests.kernels.twins import Case, unfused
from tests.pictures import assert_close


def check_weighted_l1(device):
    from gpuret.kernels.fused import weighted_l1 as fused

    random = torch.Generator().manual_seed(0)
    for rows, columns, dims, relative in [(67, 131, 19, True), (1, 3, 192, True), (65, 1, 7, False)]:
        a, b, weights = (
            torch.rand(shape, generator=random).to(device) for shape in [(rows, dims), (columns, dims), (dims,)]
        )
        with unfused():
            expected = weighted_l1.weighted_l1(a, b, weights, relative)
        assert_close(fused.weighted_l1(a, b, weights, relative), expected, 1e-5)


def compile_cases():
    from gpuret.kernels.fused import weighted_l1 as fused

    return [Case(fused.weighted_l1_kernel, fused.constants(192, True), {"num_warps": fused.WARPS}, {})]
