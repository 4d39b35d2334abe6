"""The simulated card refuses what CUDA refuses. On a machine with a GPU, the first tests check that claim itself."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.functional import interpolate

from tests.conftest import needs_triton

REFUSED = {
    "a sum with the host": lambda x: x + torch.ones(3),
    "a host's scalar that is written": lambda x: torch.ones(()).add_(x[0, 0]),
    "a list with the host": lambda x: torch.cat([x, torch.ones(3, 3)]),
    "an array": lambda x: x.numpy(),
    "a host's tensor by the card's indices": lambda x: torch.ones(3)[x[0].long()],
    "a host's generator": lambda x: torch.rand(3, device=x.device, generator=torch.Generator()),
    "a product of integers": lambda x: x.long() @ x.long(),
    "a histogram": lambda x: torch.histogram(x, 4),
    "bilinear bytes": lambda x: interpolate(x.byte()[None, None], (2, 2), mode="bilinear"),
    "a very long filter": lambda x: interpolate(x.new_ones(1, 1, 2, 900), (2, 2), mode="bilinear", antialias=True),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_works_on_a_cpu_and_not_on_cuda(case, cuda):
    REFUSED[case](torch.ones(3, 3))
    with pytest.raises((RuntimeError, TypeError)):
        REFUSED[case](torch.ones(3, 3, device=cuda))


def test_results_stay_on_the_card_and_copies_are_copies(cuda):
    host = torch.ones(3, 3)
    x = host.to(cuda)
    results = x * torch.tensor(2.0), x[torch.tensor([0])], x.T, x.max(0).indices, torch.ones_like(x), x.new_ones(1)
    assert {result.device for result in results} == {cuda} and x.is_cuda and not x.is_cpu
    x.cpu().add_(1), x.add_(2)
    assert host.tolist() == [[1] * 3] * 3 and x.tolist() == [[3] * 3] * 3 and host.copy_(x).is_cpu
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(lambda: (x + 1).device).result() == cuda


def test_two_cards_do_not_mix(simulated):
    with simulated():
        first, second = (torch.ones(2, device=name) for name in ("cuda", "cuda:1"))
        with pytest.raises(RuntimeError, match="same device"):
            first + second
        with pytest.raises(torch.AcceleratorError):
            first.to("cuda:2")
        with pytest.raises(NotImplementedError):
            first.to(torch.uint16)[[0]]
        with torch.cuda.device(1):
            assert (first.cuda() + second).device == second.device
        assert first.device == torch.device("cuda", 0)


def test_memory_is_counted_until_it_is_freed(simulated):
    with simulated(memory=1000) as card:
        x = torch.ones(200, device="cuda")
        view = x[:10]
        del x
        assert torch.cuda.mem_get_info() == (200, 1000) and torch.cuda.memory_allocated(1) == 0
        with pytest.raises(torch.OutOfMemoryError):
            view.repeat(6)
        del view
        assert card.allocated == [0, 0] and card.refusals == 1


@needs_triton
def test_a_kernel_is_launched_on_the_current_card(simulated):
    from gpuret.kernels.fused.launch import _mark

    with simulated(interpret=True):
        _mark[(1,)](out := torch.zeros(1, device="cuda:0"))
        assert out.item() == 1
        for elsewhere in ("cuda:1", "cpu"):
            with pytest.raises(ValueError, match="not on the current card"):
                _mark[(1,)](torch.zeros(1, device=elsewhere))
