import torch

import gpuret
from gpuret.stats import student
from tests.kernels.twins import blank_pixels, both, launched_cases, recorded_launches
from tests.pictures import assert_close


def check_score_table(device):
    like = torch.empty(4, device=device)
    dof = torch.tensor([[2.0, 3.7, 25.0, 200.0]] * 2, device=device).T.contiguous()[:, 0]
    for one in (dof, dof.double(), None):
        assert_close(*both(student.score_table, one, like), 1e-6)
    actual, expected = both(student.score_table, dof, like, dof.new_tensor([0, 9, 0, 1], dtype=torch.float64))
    assert_close(actual[1::2], expected[1::2], 1e-6)


def compile_cases():
    with recorded_launches() as launches:
        for method in (gpuret.Copula(), gpuret.GaussianCopula()):
            method.distance.prepare(method.extract(blank_pixels()))
    return launched_cases("tables", launches)
