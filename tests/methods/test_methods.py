"""What every method promises."""

import io
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import gpuret
from gpuret import Index
from gpuret.methods import METHODS, WITHOUT_WEIGHTS
from gpuret.methods.signature import rotated
from tests.pictures import assert_close, texture, textures

every_method = pytest.mark.parametrize("method", WITHOUT_WEIGHTS)


@every_method
@pytest.mark.parametrize("gray", [False, True])
def test_distances_are_sound_and_find_the_class(method, gray, device):
    matrix = Index.build(textures(height=96, width=96), method, gray=gray, device=device).pairwise()
    assert matrix.dtype == torch.float32 and matrix.device.type == device.type
    assert torch.equal(matrix, matrix.T) and matrix.isfinite().all()
    assert torch.equal(matrix > 0, ~torch.eye(12, dtype=torch.bool, device=device))
    assert gpuret.evaluate(matrix, np.arange(12) // 4).retrieval_rate > 90


@every_method
def test_degenerate_pictures_stay_finite_and_apart(method, device):
    y, x = np.mgrid[:64, :64]
    half = texture(0, 9)
    half[:32] = 0
    odd = [0 * x, 0 * x + 255, 128 + 100 * np.sin(x), (x + y) % 2 * 255, (x // 8 + y // 8) % 2 * 255]
    pictures = [*textures(), half, *(picture.astype(np.uint8) for picture in odd)]
    index = Index.build(pictures, method, device=device)
    assert all(value.isfinite().all() for value in index.features.values())
    matrix = index.pairwise()
    assert matrix.isfinite().all() and matrix.min() == 0
    assert (index.knn(2).indices[:12] < 13).all()
    found = index.search(pictures[12:], 1)
    assert (matrix[torch.arange(12, 18), found.indices[:, 0]] < 1e-3).all() and found.distances.max() < 1e-3


@every_method
@given(
    sizes=st.lists(st.tuples(st.sampled_from([32, 47, 64]), st.sampled_from([33, 64, 200])), min_size=2, max_size=5),
    memory=st.sampled_from(["1M", "8M", "1G"]),
)
@pytest.mark.slow
def test_results_do_not_depend_on_batches_or_blocks(method, sizes, memory):
    pictures = [texture(i, 0, *size) for i, size in enumerate(sizes)]
    together = Index.build(pictures, method, memory=memory)
    alone = Index.build(pictures[0], method)
    for picture in pictures[1:]:
        alone.add(picture)
    assert_close(together.pairwise(), alone.pairwise(), 5e-3)


@every_method
def test_an_exact_copy_ranks_before_near_ones(method, device):
    original = texture(1, height=128, width=128)
    near = [original.copy() for _ in range(3)]
    for picture, change in zip(near, (1, 8, 60)):
        picture[60:62, 60:62] += np.uint8(change)
    index = Index.build([*near, original, original, *textures()], method, device=device)
    row = index.pairwise()[3]
    assert row[4] == 0 and row[0] <= row[1:3].min() and row[:3].max() < row[5:].min()
    assert row[0] > 0 or method.endswith("wc")  # counts may well not change
    hits = index.search(original, 5)
    assert hits.indices[0, 0] == (3 if row[0] > 0 else 0)


@pytest.mark.parametrize("kind", [gpuret.Copula, gpuret.Weibull, gpuret.GGD])
def test_levels_gain_an_axis_and_their_distances_add(kind, device):
    both, first, second = (Index.build(textures(), kind(levels=levels), device=device) for levels in [(1, 2), 1, 2])
    assert both.features["shape"].shape == (12, 2, first.features["shape"].shape[1])
    assert_close(both.pairwise(), first.pairwise() + second.pairwise())


def test_copula_features_have_the_documented_shapes():
    for gray, p in ((False, 18), (True, 6)):
        shapes = {name: tuple(value.shape) for name, value in Index.build(textures(), gray=gray).features.items()}
        assert shapes == {"shape": (12, p), "scale": (12, p), "correlation": (12, p, p), "dof": (12,)}


def test_normalisation_removes_contrast():
    picture = texture(1).astype(np.float32)
    pair = [picture, picture / 2]
    on, off = (
        Index.build(pair, gpuret.Copula(normalize=flag, dither=0), value_range=(0, 255)).pairwise()[0, 1]
        for flag in (True, False)
    )
    assert on < 1e-4 and off > 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gpuret.Copula(samples=0), "samples=0"),
        (lambda: gpuret.Copula(samples=8), "at least 32"),
        (lambda: gpuret.Copula(estimator="halton"), "estimator"),
        (lambda: gpuret.Copula(levels=()), "levels"),
        (lambda: gpuret.GGD(wavelet="nope"), "wavelet"),
        (lambda: gpuret.GWC(thresholds=(3, 2, 1, 4)), "rise"),
        (lambda: gpuret.GWC(weights=(1, 2)), "192"),
        (lambda: gpuret.GWC(low=0.5), "low below high"),
        (lambda: Index.build(textures(), "nope"), "copula, gaussian-copula"),
        (lambda: Index.build(textures(), tile=8), "32 pixels"),
        (lambda: Index.build(textures(), device="tpu"), "cuda:N"),
        (lambda: Index.build(textures(), memory="lots"), "512M"),
    ],
)
def test_wrong_options_are_named(make, message):
    with pytest.raises(gpuret.UsageError, match=message):
        make()


def test_other_gabor_banks_work():
    index = Index.build(textures(), gpuret.GWC(scales=2, orientations=6, low=0.1, high=0.3, distances=(1, 2)))
    assert index.features["correlogram"].shape == (12, 2 * 6 * 4 * 2)


def test_the_callers_torch_settings_neither_matter_nor_change(device):
    expected = Index.build(textures(), device=device).pairwise()
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    torch.set_default_dtype(torch.float64)
    try:
        state = torch.get_rng_state()
        with torch.autocast(device.type):
            actual = Index.build(textures(), device=device).pairwise()
        assert torch.get_float32_matmul_precision() == "medium" and torch.equal(state, torch.get_rng_state())
    finally:
        torch.set_float32_matmul_precision(before)
        torch.set_default_dtype(torch.float32)
    assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("method", ["copula", "signature", "wc"])
def test_the_callers_default_device_does_not_leak_in(method, folder, tmp_path):
    def work(path):
        gpuret.index_into(path, folder, method=method, device="cpu", workers=1)
        index = Index.load(path, "cpu").add(textures(2, 1)).remove("12")
        index.merge(Index.build(texture(5), method, keys=["x"], device="cpu")).save(path)
        index.export(path.with_suffix(".npz"))
        blocks = [block for _, _, block in index.pairwise_blocks()]
        return [index.search(texture(1), 3).distances, index.knn(2).distances, index.pairwise(), *blocks]

    with torch.device("meta"):
        actual = work(tmp_path / "a")
        assert torch.empty(1).is_meta
    for one, expected in zip(actual, work(tmp_path / "b"), strict=True):
        assert_close(one, expected)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_signature_is_sound_for_very_few_pictures(count):
    index = Index.build(textures(count, 1), "signature")
    hits = index.search([texture(count - 1, 0), texture(count - 1, 5), texture(7)], 1)
    assert hits.indices[:2, 0].tolist() == [count - 1] * 2
    assert hits.distances[0] < 1e-3 < hits.distances[1] < hits.distances[2]


def test_signature_recalibrates_from_stored_statistics(tmp_path):
    pictures = textures(6, 5)
    Index.build(pictures[:5], "signature").save(tmp_path / "i")
    for start in range(5, 30, 5):
        Index.load(tmp_path / "i").add(pictures[start : start + 5]).save(tmp_path / "i")
    assert_close(Index.load(tmp_path / "i").pairwise(), Index.build(pictures, "signature").pairwise())
    Index.load(tmp_path / "i").add(pictures[0]).save(tmp_path / "i")  # too small a change to recalibrate
    with mock.patch.object(gpuret.Signature, "project", autospec=True, side_effect=gpuret.Signature.project) as project:
        assert Index.load(tmp_path / "i").pairwise()[0, 30] < 1e-4
    assert project.call_count == 1


@pytest.mark.parametrize("gray", [False, True])
def test_signature_lets_strangers_stand_out(gray):
    pictures = [*(texture(2, seed) for seed in range(100)), *(texture(kind) for kind in range(3, 8))]
    oddness = Index.build(pictures, "signature", gray=gray).knn(5).distances.mean(1)
    assert oddness[100:].min() > oddness[:100].max()


@pytest.mark.parametrize("noise", [0, 2])
@pytest.mark.parametrize("gray", [False, True])
def test_blank_tiles_leave_the_signatures_distances_alone(noise, gray):
    real = textures(8, 8)
    blank = (240 + noise * np.random.default_rng(0).standard_normal((300, 64, 64, 3))).astype(np.uint8)
    alone, among = (
        Index.build(images, "signature", gray=gray).pairwise()[:64, :64] for images in (real, [real, blank])
    )
    assert float(among.mean() / alone.mean()) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("others", [0, 1, 10, 200])
def test_a_jpeg_copy_has_a_near_signature_in_an_index_of_any_size(others):
    picture, buffer = texture(1, 0, 128, 128)[..., 0], io.BytesIO()
    Image.fromarray(picture).save(buffer, "JPEG", quality=90)
    index = Index.build([picture, buffer.getvalue(), *(texture(2 + n % 9, n) for n in range(others))], "signature")
    assert index.pairwise()[0, 1] < 0.4 and index.knn(1).indices[0] == 1


def test_a_second_index_is_projected_by_the_firsts_calibration():
    first, queries = Index.build(textures(), "signature"), textures(5, 1)[::-1]
    across = first.pairwise(Index.build(queries, "signature"))
    assert_close(across.T.sort().values, first.search(queries, 12).distances)


def test_any_angle_finds_rotated_pictures():
    pictures = torch.tensor(textures(8, 3, height=128, width=128)).permute(0, 3, 1, 2).float().mean(1, True)
    pictures = (pictures - pictures.mean((2, 3), True)) / pictures.std((2, 3), keepdim=True) * 20 + 128
    queries = rotated(pictures, 1.2)[..., 20:-20, 20:-20]
    found = [
        Index.build(pictures, gpuret.Signature(any_angle=flag)).search(queries, 1).indices[:, 0].cpu()
        for flag in (False, True)
    ]
    upright, turned = ((rows // 3 == torch.arange(24) // 3).float().mean() for rows in found)
    assert turned > 0.8 > upright


def dim_among_bright(pictures, top=300):
    """As 16-bit pictures of up to `top`, followed by two bright ones."""
    return [*(pictures * (top / 255)).round().astype(np.uint16), *(texture(kind) * np.uint16(257) for kind in (20, 21))]


@pytest.mark.parametrize("name", [name for name in WITHOUT_WEIGHTS if not METHODS[name].least_contrast])
def test_dim_pictures_are_told_apart_as_ordinary_ones_are(name, device):
    pictures, labels = textures(12, 4), np.arange(48) // 4
    ordinary = Index.build(pictures, name, device=device).pairwise()
    dim = Index.build(dim_among_bright(pictures), name, value_range=(0, 65535), device=device).pairwise()[:48, :48]
    assert gpuret.evaluate(dim, labels).retrieval_rate > gpuret.evaluate(ordinary, labels).retrieval_rate - 3


@pytest.mark.parametrize("name", ["copula", "ggd", "signature"])
def test_faint_changes_nothing_for_pictures_of_8_bits(name):
    dark = np.random.default_rng(0).integers(2, size=(6, 64, 64, 3), dtype=np.uint8)
    pictures = [textures(), textures() // 32, dark, np.zeros_like(dark)]
    on, off = (Index.build(pictures, name, faint=flag).features for flag in (True, False))
    torch.testing.assert_close(on, off, rtol=0, atol=0)


def test_a_dark_8_bit_picture_has_the_same_features_as_floats():
    dark = textures() // 16
    expected, actual = (Index.build(x, value_range=(0, top)) for x, top in ((dark, 255), (dark / np.float32(255), 1)))
    assert expected.pairwise(actual).diagonal().max() < 1e-4


@pytest.mark.parametrize("level", [100, 60_000])
def test_deep_backgrounds_leave_the_signatures_distances_alone(level):
    real = textures(8, 8) * np.uint16(257)
    blank = np.random.default_rng(0).normal(level, 10, (300, 64, 64, 3)).astype(np.uint16)
    alone, among = (
        Index.build(images, "signature", value_range=(0, 65535)).pairwise()[:64, :64]
        for images in (real, [real, blank])
    )
    assert float(among.mean() / alone.mean()) == pytest.approx(1, abs=0.2)
