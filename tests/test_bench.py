"""The GPU benchmark runs from end to end, at a small scale on generated pictures. No timing is judged."""

import json
import subprocess
import sys
from pathlib import Path

from PIL import Image

from bench.gpu import MEASURES
from tests.pictures import texture


def test_the_gpu_suite_records_every_measure(tmp_path):
    (tmp_path / "vistex40").mkdir()
    for kind in range(4):
        Image.fromarray(texture(kind, 0, 300, 400)).save(tmp_path / "vistex40" / f"{kind}.png")
    command = [sys.executable, "-m", "bench", "gpu", "--scale", "0.0002", "--data", tmp_path, "-o", tmp_path / "out"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads((tmp_path / "out" / "gpu.json").read_text())
    assert list(results) == [measure.__name__ for measure in MEASURES] and all(
        len(rows) > 1 for rows in results.values()
    )
    assert results["vector_neighbours"][1]["share_equal_to_float64"] == 1
