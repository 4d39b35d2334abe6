import torch

import gpuret
from gpuret.kernels import density
from tests.kernels.twins import Case, unfused
from tests.pictures import assert_close, textures


def check_density(device):
    from gpuret.kernels.fused import density as fused

    cases = [
        (gpuret.Copula(), False),
        (gpuret.Copula(samples=150, estimator="random"), True),
        (gpuret.GaussianCopula(samples=37), True),
    ]
    for method, gray in cases:
        with unfused():
            prepared = method.distance.prepare(
                gpuret.Index.build(textures(5, 1), method, gray=gray, device=device).features
            )
        models = density.Models(*(prepared[f"{name}0"][:3] for name in density.Models._fields))
        listed = torch.tensor([2, 0, 2], device=device), torch.tensor([4, 4, 1], device=device)
        for pairs in (None, listed):
            arguments = (models, prepared["samples0"], pairs, method.gaussian, method.estimator == "random")
            assert_close(fused.mean_density(*arguments), density.mean_density.__wrapped__(*arguments), 1e-4)


def compile_cases():
    from gpuret.kernels.fused import density as fused

    longs = dict.fromkeys(["table", "model_ids", "sample_ids"], "*i64")
    settings = [(18, 128, False, False, False), (18, 128, True, False, False), (6, 1000, False, True, True)]
    return [Case(fused.density_kernel, fused.constants(*one), {"num_warps": fused.WARPS}, longs) for one in settings]
