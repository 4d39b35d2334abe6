"""A new index sees every pixel of a picture, and a stored one keeps the rules that it was made with."""

import tracemalloc
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import gpuret
from gpuret import Index
from gpuret.methods import WITHOUT_WEIGHTS
from gpuret.methods.base import Euclidean, Method
from tests.pictures import assert_close, texture

FIXTURES = Path(__file__).parents[1] / "fixtures"
LARGE = 2100, 2203  # a little over what is described whole


def cloth(seed, height, width):
    y, x = np.ogrid[:height, :width]
    noise = np.random.default_rng(seed).integers(-12, 13, (height, width))
    return (128 + 25 * np.sin(0.7 * x + seed) + 25 * np.sin(0.7 * y) + noise).astype(np.uint8)


def mosaic(height, width, kinds=(0, 1, 2, 3)):
    """Four textures, one in each quadrant."""
    quadrants = [np.tile(texture(kind, 0, 128, 128), (height // 256 + 1, width // 256 + 1, 1)) for kind in kinds]
    return np.vstack([np.hstack(quadrants[:2]), np.hstack(quadrants[2:])])[:height, :width]


@dataclass(frozen=True)
class Mean(Method):
    """A method as a user writes it, which knows nothing of parts."""

    name = "mean"
    gray = True
    min_side = 8
    distance = Euclidean()

    def extract(self, pixels):
        assert pixels[0].numel() <= 1 << 22
        return {"vector": pixels.double().mean((1, 3, 4))}


@dataclass(frozen=True)
class Seen(Mean):
    """Counts the distinct gray levels of a picture."""

    def extract(self, pixels):
        return {"vector": torch.stack([one.flatten().long().bincount(minlength=256) for one in pixels]).float()}

    def pool(self, parts, shares):
        return {"vector": parts["vector"].sum(0)}


@pytest.mark.parametrize("corner", [(-20, -20), (-20, 40), (40, -20)])
def test_a_hole_beyond_the_last_whole_tile_is_the_oddest(corner):
    pictures = [cloth(seed, 150, 215) for seed in range(5)]
    pictures[2][corner[0] :, corner[1] :][:20, :20] = 20
    found = gpuret.outliers(Index.build(pictures, "weibull", tile=64))
    left, top, _, _ = found.box(2)
    assert found.order[0] == 2 and (left == 215 - 64 or top == 150 - 64)
    assert found.scores[2] > 5 * found.scores.median()


@pytest.mark.parametrize(
    ("rules", "rows"),
    [({}, 3 * 4), ({"edges": False}, 2 * 3), ({"stride": 32}, 4 * 6), ({"stride": 32, "edges": False}, 3 * 5)],
)
def test_transform_gives_the_tiles_that_build_does(rules, rows):
    picture = texture(1, 0, 150, 215)
    index = Index.build(picture, "weibull", tile=64, **rules)
    assert len(index) == rows
    assert_close(index.transform(picture)["scale"], index.features["scale"])


def test_a_tile_is_not_compared_with_the_edge_tile_that_overlaps_it():
    picture = cloth(0, 129, 129)
    picture[90:110, 90:110] = 20
    index = Index.build(picture, "weibull", tile=64)
    corners = torch.cartesian_prod(*[torch.tensor([0, 64, 65])] * 2)
    overlap = ((corners[:, None] - corners).abs() < 64).all(-1)
    expected = index.pairwise().cpu().masked_fill(overlap, torch.inf).amin(1)
    assert_close(gpuret.outliers(index, k=1).row_scores, expected)


def test_no_edges_is_stored_and_needs_tiles(cli, tmp_path):
    (tmp_path / "in").mkdir()
    for number, rules in enumerate((["--tile", 64, "--no-edges"], [])):
        Image.fromarray(cloth(number, 150, 215)).save(tmp_path / "in" / f"{number}.png")
        cli("index", tmp_path / "in", "-o", tmp_path / "i", "--method", "weibull", *rules)
    assert len(Index.load(tmp_path / "i")) == 2 * 6
    assert "needs tile" in cli("index", tmp_path / "in", "-o", tmp_path / "j", "--no-edges", status=2).err


@pytest.mark.parametrize(("name", "rows"), [("format-1/copula", 2 * 2), ("format-2/signature", 4 * 4)])
def test_a_stored_index_keeps_its_rules(name, rows):
    """Both have tiles of 48. Only the second has a stride, which has always reached the edges."""
    index = Index.load(FIXTURES / name)
    before = len(index)
    assert len(index.add(texture(1, 0, 100, 100), keys=["new"])) == before + rows
    assert index.settings.rules.max_area == 1 << 22 and not index.method.faint


@pytest.mark.parametrize("size", [LARGE, (33, 140_001), (140_001, 33), (6001, 6007)])
def test_single_pixels_of_a_large_picture_count_wherever_they_are(size):
    picture, random = np.zeros(size, np.uint8), np.random.default_rng(0)
    rows, columns = (random.choice(length, 251, replace=length < 251) for length in size)
    picture[rows, columns] = np.arange(1, 252)
    picture[[0, 0, -1, -1], [0, -1, 0, -1]] = 252, 253, 254, 255
    counts = Index.build(picture, Seen()).features["vector"][0].cpu().numpy()
    assert np.array_equal(np.flatnonzero(counts), np.unique(picture))
    assert picture.size <= counts.sum() < 1.05 * picture.size


@pytest.mark.parametrize("method", ["weibull", "signature"])
def test_a_hole_in_a_large_picture_is_the_oddest(method):
    good, holed = [cloth(seed, *LARGE) for seed in range(3)], [cloth(3, *LARGE), cloth(4, *LARGE)]
    holed[0][-120:, -120:] = holed[1][480:600, :120] = 20
    index = Index.build(good, method, gray=True)
    assert gpuret.outliers(index, holed, k=1).scores.min() > gpuret.outliers(index, k=1).scores.max()


@pytest.mark.parametrize(
    "method", [pytest.param(name, marks=[] if name == "mggd" else pytest.mark.slow) for name in WITHOUT_WEIGHTS]
)
def test_pooled_features_are_nearly_those_of_the_whole_picture(method):
    large = mosaic(*LARGE)
    others = [mosaic(512, 512, (0, 1, 2, 4)), *(texture(kind, 0, 128, 128) for kind in range(8))]
    whole = Index.build([large, *others], method, max_area=1 << 23)
    distances = whole.pairwise(Index.build(large, method))[:, 0]
    # A correlogram loses the pairs that straddle two windows.
    assert distances[0] < (0.4 if method.endswith("wc") else 0.2) * distances[1:].min()


def test_large_tiles_and_pictures_among_small_ones_give_one_row_each(device):
    large, small = mosaic(*LARGE)[..., 0], texture(1)[..., 0]
    index = Index.build([small, large, small[:40], np.stack([large, large // 2])[..., None]], Mean(), device=device)
    expected = [small.mean(), large.mean(), small[:40].mean(), large.mean(), (large // 2).mean()]
    assert_close(index.features["vector"][:, 0], expected)
    tiles = Index.build(large, Mean(), tile=2100, device=device).features["vector"][:, 0]
    assert_close(tiles, [large[:, :2100].mean(), large[:, -2100:].mean()])


def test_a_large_picture_has_the_same_features_however_it_is_read(tmp_path, device):
    large = mosaic(*LARGE)[..., 0]
    tifffile.imwrite(tmp_path / "a.tif", large)
    tifffile.imwrite(tmp_path / "b.tif", large * np.uint16(257), tile=(256, 256))
    expected = Index.build(large, "weibull", gray=True, device="cpu").features["scale"]
    for how in ({"workers": 1}, {"workers": 0, "memory": "32M"}):
        index = Index.build(tmp_path, "weibull", gray=True, device=device, **how)
        assert_close(index.features["scale"], expected.expand(2, -1), 1e-4)


def test_missing_pixels_of_a_large_picture_are_filled_in_every_part():
    picture = np.linspace(0.2, 0.8, LARGE[0], dtype=np.float32)[:, None].repeat(LARGE[1], 1)
    picture[::300, ::300] = np.nan
    assert_close(Index.build(picture, Mean()).features["vector"], [[127.5]], 0.01)


def test_max_area_asks_for_a_sample():
    counts = Index.build(np.zeros(LARGE, np.uint8), Seen(), max_area=1 << 20).features["vector"]
    assert counts.sum() == 1 << 20


def test_compare_pools_as_each_method_does():
    pictures = [np.full(LARGE, level, np.uint8) for level in (1, 1, 2, 2)]
    pools = []

    @dataclass(frozen=True)
    class Noting(Mean):
        def pool(self, parts, shares):
            pools.append(float(shares.sum()))
            return super().pool(parts, shares)

    assert gpuret.compare(pictures, [0, 0, 1, 1], [Noting()]).entries["mean"].scores.retrieval_rate == 100
    assert pools == pytest.approx([1] * 4)


@pytest.mark.slow
def test_a_huge_tiff_is_never_held_whole(tmp_path):
    side, tile = 20_480, np.full((512, 512), 7, np.uint8)
    tiles = (tile for _ in range((side // 512) ** 2))
    tifffile.imwrite(tmp_path / "a.tif", tiles, shape=(side, side), dtype=np.uint8, tile=tile.shape, compression="zstd")
    tracemalloc.start()
    try:
        index = Index.build(tmp_path, Mean(), workers=0, device="cpu")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_close(index.features["vector"], [[7]])
    assert peak < side * side / 3
