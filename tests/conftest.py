import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from gpuret.cli import run
from tests.pictures import write_folder

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("GPURET_DATA"):
        pytest.skip("GPURET_DATA does not name the folder of benchmark images")
    return Path(os.environ["GPURET_DATA"])


@pytest.fixture
def folder(tmp_path):
    """Three classes of four 64 x 64 pictures, a folder each."""
    return write_folder(tmp_path / "pictures")


@pytest.fixture
def cli(capsys):
    """Run a command in this process, check its status, and return what it printed."""

    def call(*arguments, status=0):
        capsys.readouterr()
        actual = run(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert actual == status, printed.err
        return printed

    return call
