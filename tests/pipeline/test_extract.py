"""The one function from images to features."""

from dataclasses import dataclass

import numpy as np
import pytest

import gpuret
from gpuret import Index
from gpuret.decode.rules import Rules
from gpuret.distances.euclidean import Euclidean
from gpuret.methods import METHODS
from gpuret.methods.base import Method
from gpuret.pipeline.extract import extract
from gpuret.runtime.device import Resources
from tests.pictures import assert_close, texture, textures


@dataclass(frozen=True)
class Cells(Method):
    """The mean colour of each cell of 16 x 16 pixels."""

    name = "cells"
    min_side = 16
    distance = Euclidean()

    def boxes(self, height, width):
        return np.array([(16 * x, 16 * y, 16, 16) for y, x in np.ndindex(height // 16, width // 16)])

    def extract(self, pixels):
        cells = pixels[:, 0].unfold(2, 16, 16).unfold(3, 16, 16).mean((-1, -2))
        return {"vector": cells.permute(0, 2, 3, 1).flatten(0, 2)}


def test_batches_have_features_boxes_and_errors(folder):
    (folder / "bad.png").touch()
    batches = list(extract([folder, texture(1)], gpuret.Weibull(), Rules(tile=32), Resources.choose("cpu", "1M")))
    assert [batch.errors for batch in batches if batch.errors] == [{"pictures/bad.png": "the file is empty"}]
    origins = np.concatenate([batch.origins for batch in batches])
    assert sum(len(batch.features["scale"]) for batch in batches if batch.features) == len(origins) == 4 * 13
    assert set(origins[["left", "top", "width"]].tolist()) == {(x, y, 32) for x in (0, 32) for y in (0, 32)}


@pytest.mark.parametrize("tile", [None, 32])
def test_an_extractor_may_give_rows_with_boxes(tile, device, tmp_path, monkeypatch):
    monkeypatch.setitem(METHODS, "cells", Cells)
    pictures = [texture(1, 0, 64, 96), texture(2, 0, 32, 32)]
    Index.build(pictures, "cells", tile=tile, device=device).save(tmp_path / "i")
    index = Index.load(tmp_path / "i", "cpu")
    cells = [(n, 16 * y, 16 * x) for n, p in enumerate(pictures) for y, x in np.ndindex(len(p) // 16, p.shape[1] // 16)]
    assert index.keys == [f"{n}#{y},{x}" for n, y, x in cells]
    assert_close(
        index.features["vector"], np.array([pictures[n][y : y + 16, x : x + 16].mean((0, 1)) for n, y, x in cells])
    )
    hits = index.search(pictures[0][16:32, 48:64], 1)
    assert hits.keys == [["0#16,48"]] and hits.to_arrow()["left"].to_pylist() == [48]
    assert len(gpuret.outliers(index).scores) == 2 and len(gpuret.locate(index, pictures[1], k=1).to_arrow()) == 1


def test_pictures_that_are_too_faint_for_the_method_are_counted(caplog):
    pictures = textures().astype(np.uint16) + np.uint16(100)
    pictures[:3] *= 150
    for method, images in [("copula", pictures), ("gwc", pictures[3:])]:
        Index.build(images, method)
    assert not caplog.messages
    for images in (pictures, list(pictures)):
        Index.build(images, "gwc")
    assert len(caplog.messages) == 2 and all(text.startswith("9 of") and "--range" in text for text in caplog.messages)
