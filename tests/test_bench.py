"""The GPU benchmark runs from end to end, at a small scale on generated pictures. No timing is judged."""

import json

import pytest
from PIL import Image

from bench import gpu
from bench.__main__ import main
from gpuret.kernels.fallback import STRICT
from tests.broken_kernels import break_kernel
from tests.conftest import needs_triton
from tests.pictures import texture


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Run measures, and return the results that were written."""
    monkeypatch.setenv(STRICT, "0")
    monkeypatch.setenv("GPURET_CACHE", str(tmp_path))
    (tmp_path / "vistex40").mkdir()
    for kind in range(4):
        Image.fromarray(texture(kind, 0, 300, 400)).save(tmp_path / "vistex40" / f"{kind}.png")

    def run(name, device):
        main([name, "--scale", "0.0002", "--device", str(device), "--data", str(tmp_path), "-o", str(tmp_path)])
        return json.loads((tmp_path / "gpu.json").read_text())

    return run


@needs_triton
@pytest.mark.slow
def test_the_gpu_suite_records_every_measure(bench, device):
    results = bench("gpu", device)
    assert list(results) == [measure.__name__ for measure in gpu.MEASURES]
    assert all(len(rows) > 1 for rows in results.values())
    assert results["vector_neighbours"][1]["share_equal_to_float64"] == 1


@needs_triton
@pytest.mark.parametrize("how", ["raises", "is wrong"])
def test_a_measure_with_a_fall_back_fails_and_records_nothing(how, bench, cuda, tmp_path, monkeypatch):
    break_kernel(monkeypatch, "mean_density", how)
    with pytest.raises(SystemExit, match=r"failed: gpu\.pair_kernel"):
        bench("gpu.pair_kernel", cuda)
    assert not (tmp_path / "gpu.json").exists()


def test_no_measure_begins_once_the_suites_time_is_up(bench, monkeypatch):
    monkeypatch.setattr(gpu, "MINUTES", -1)
    with pytest.raises(SystemExit, match=r"gpu\.kernels \(out of time.*gpu\.dinov2 \(out of time"):
        bench("gpu", "cpu")
