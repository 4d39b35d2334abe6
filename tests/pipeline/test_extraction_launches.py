"""What extraction asks of a GPU, counted without one.

Meta tensors hold no values, so reading one fails, as a wait for the device would be needed. Triton's launches
are listed instead of run.
"""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gpuret
from gpuret.methods import METHODS, WITHOUT_WEIGHTS
from tests.conftest import needs_triton
from tests.kernels.twins import blank_pixels, recorded_launches, unfused
from tests.pictures import textures

every_method = pytest.mark.parametrize("name", WITHOUT_WEIGHTS)

# On CUDA each of these copies a result or an error code to the host, which meta tensors would not show.
WAITING = {"_linalg_eigh", "_linalg_svd", "_linalg_check_errors", "_local_scalar_dense", "nonzero", "masked_select"}
SOLVERS = {"linalg_cholesky_ex", "linalg_solve_triangular"}


class Operations(TorchDispatchMode):
    """Lists the PyTorch operations that do work: all but views and allocations."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result, name = operation(*arguments, **keywords or {}), operation.overloadpacket.__name__
        if not (operation.is_view or "empty" in name or name == "_unsafe_view"):
            self.calls.append((name, [x for x in tree_leaves((arguments, keywords, result)) if torch.is_tensor(x)]))
        return result


def pixels_for(method, **size):
    return blank_pixels(1 if method.gray else 3, **size)


@needs_triton
@pytest.mark.parametrize(("name", "most"), [("copula", 600), ("signature", 200), ("weibull", 35)])
@pytest.mark.parametrize("size", [(4096, 128, 128), (680, 256, 384)])
def test_a_batch_takes_few_operations_and_launches(name, most, size):
    """The copula's count includes the extra steps of slow pictures, which are launched for every batch."""
    method, pixels = METHODS[name](), blank_pixels(count=size[0], height=size[1], width=size[2])
    with recorded_launches() as launches:
        method.extract(pixels)  # the first batch also sets up filters and tables
        launches.clear()
        with Operations() as operations:
            method.extract(pixels)
    assert launches and len(operations.calls) + len(launches) <= most
    assert not any(name.startswith("linalg_cholesky") for name, _ in operations.calls)


@every_method
@pytest.mark.parametrize("path", [pytest.param(recorded_launches, marks=needs_triton), unfused])
@pytest.mark.slow
def test_extraction_neither_waits_for_the_device_nor_copies_from_the_host(name, path):
    method = gpuret.Signature(any_angle=True) if name == "signature" else METHODS[name]()
    stacks = [pixels_for(method, height=800, width=700, windows=2), pixels_for(method, height=64, width=81)]
    with path():
        method.extract_mixed(stacks)
        with (
            mock.patch("torch.tensor", side_effect=AssertionError("a constant is copied to the device again")),
            Operations() as operations,
        ):
            method.extract_mixed(stacks)
    for operation, tensors in operations.calls:
        assert operation not in WAITING
        assert all(x.is_meta or x.dim() == 0 for x in tensors), operation


@needs_triton
@every_method
def test_no_kernel_is_compiled_again_for_another_size(name):
    method, variants = METHODS[name](), []
    for count, windows, height, width in [(16, 1, 128, 128), (1, 1, 33, 47), (3, 4, 1021, 514), (1, 1, 32, 32)]:
        pixels = pixels_for(method, count=count + 1, windows=windows, height=height, width=width)[1:]
        with recorded_launches() as launches:
            method.extract_mixed([pixels] * count if count == 3 else [pixels])
        variants.append(defaultdict(set))
        for launch in launches:
            variants[-1][launch.kernel.__name__].add(str(launch.binding()[1:]))
            assert all(x.is_meta for x in launch.arguments if torch.is_tensor(x))
            assert len(launch.grid) == 1  # a CUDA grid's other axes end at 65,535
    assert all(one == variants[0] for one in variants)


@pytest.mark.parametrize("name", ["signature", "gaussian-copula", "mggd"])
def test_the_pytorch_path_gives_cusolver_bounded_batches(name):
    with Operations() as operations:
        method = METHODS[name]()
        features = method.extract(blank_pixels(count=40_000))
        if name != "signature":
            method.distance.prepare(features)
    batches = [tensors[0].shape[:-2].numel() for name, tensors in operations.calls if name in SOLVERS]
    assert 1000 < max(batches) <= 10_000  # its batched routines can fail on some tens of thousands


@every_method
def test_threads_extract_what_one_thread_does(name):
    """The sizes are new to this process, so the threads also set up the filters together."""
    method, side = METHODS[name](), 67 + 2 * list(METHODS).index(name)
    pixels = torch.tensor(textures(4, 2, height=side, width=side + 80)).permute(0, 3, 1, 2)[:, None].float()
    batches = (pixels[:, :, :1] if method.gray else pixels).contiguous().split(2)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(method.extract, batches))
    torch.testing.assert_close(together, [method.extract(batch) for batch in batches], rtol=1e-3, atol=1e-3)
