import torch

import gpuret
from gpuret.kernels import correlogram
from tests.kernels.twins import Case, unfused


def check_correlogram(device):
    from gpuret.kernels.fused import correlogram as fused

    response = torch.randn((2, 41, 83), generator=torch.Generator().manual_seed(0)).to(device)[:, 3:, 2:-4]
    for geometry in [correlogram.Geometry((1, -1), ((1, 1), (-5, 7), (50, 0))), correlogram.Geometry(None, ((0, 2),))]:
        arguments = (response, (0.1, 0.4, 0.9, 1.5), geometry)
        with unfused():
            expected = correlogram.bin_counts(*arguments)
        assert torch.equal(fused.bin_counts(*arguments), expected)


def compile_cases():
    from gpuret.kernels.fused import correlogram as fused

    geometry = next(gpuret.GWC().subbands(torch.zeros(1, 32, 32)))[2]
    ints = dict.fromkeys(["offsets", "out"], "*i32")
    return [Case(fused.counts_kernel, fused.constants(geometry), {"num_warps": fused.WARPS}, ints)]
