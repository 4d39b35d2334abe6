import os
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from bench.servers import WebServer
from gpuret.cli import run
from gpuret.kernels.fallback import STRICT
from tests.card import SimulatedCard
from tests.card.kernels import HAS_TRITON
from tests.pictures import write_folder

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")

HAS_GPU = torch.cuda.is_available()
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests marked slow")
    parser.addoption("--always-card", action="store_true", help="let every test see the simulated card")


def _is_slow(item):
    on_card = "triton_device" in item.fixturenames or ("cuda" in item.name.partition("[")[2])
    return item.get_closest_marker("slow") or (item.get_closest_marker("slow_if_simulated") and on_card and not HAS_GPU)


def pytest_collection_modifyitems(config, items):
    """Leave out the slow tests, unless all are asked for, or tests are chosen by a marker or by name."""
    if not (config.option.all or config.option.markexpr or config.option.keyword or "::" in "".join(config.args)):
        config.hook.pytest_deselected(items=list(filter(_is_slow, items)))
        items[:] = [item for item in items if not _is_slow(item)]


@pytest.fixture(scope="session", autouse=True)
def _surroundings(tmp_path_factory, pytestconfig):
    """No verdict is taken from the user's cache, and a kernel that falls back fails its test, in any process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPURET_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv(STRICT, str(int(HAS_TRITON)))
        with SimulatedCard() if pytestconfig.option.always_card and not HAS_GPU else nullcontext():
            yield


@pytest.fixture
def cuda():
    """The GPU, or where there is none the simulated card. There the second, which is not the current one."""
    with nullcontext() if HAS_GPU else SimulatedCard():
        yield torch.device("cuda", 0 if HAS_GPU else 1)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else torch.device("cpu")


@pytest.fixture
def triton_device():
    """A card on which the Triton kernels themselves run: the GPU, or else Triton's interpreter."""
    if not HAS_TRITON:
        pytest.skip("Triton is not installed")
    with nullcontext() if HAS_GPU else SimulatedCard(interpret=True):
        yield torch.device("cuda", 0 if HAS_GPU else 1)


@pytest.fixture
def simulated():
    """`SimulatedCard`, for a test that sets up a card of its own."""
    if HAS_GPU:
        pytest.skip("simulated tensors cannot share a process with a GPU's; hide it with CUDA_VISIBLE_DEVICES=")
    return SimulatedCard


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


@pytest.fixture
def web(tmp_path):
    """A web server on loopback, whose root is `tmp_path`."""
    server = WebServer(tmp_path)
    yield server
    server.stop()
