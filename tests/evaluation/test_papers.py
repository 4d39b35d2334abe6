"""The papers' tables and the signature's figures, on the real collections."""

import numpy as np
import pytest
import tifffile
from PIL import Image

import gpuret
from gpuret import Index
from gpuret.methods import WITHOUT_WEIGHTS


@pytest.mark.parametrize(
    ("method", "rate"),
    {"copula": 91.6, "gaussian-copula": 89.5, "mggd": 89.1, "weibull": 74, "ggd": 72, "signature": 98}.items(),
)
def test_vistex(method, rate, data):
    index = Index.build(data / "vistex40", method, tile=128)
    assert len(index) == 640 and gpuret.evaluate(index, "source").retrieval_rate >= rate
    assert method != "signature" or gpuret.evaluate(index, "source", rerank="diffusion").retrieval_rate >= 99


@pytest.mark.parametrize(
    ("method", "precision", "recall", "rank"),
    [("gwc", 70, 44, 225), ("ewc", 64.1, 38, 263.6), ("wc", 62.3, 36.1, 271.4), ("signature", 86, 60, 150)],
)
def test_corel(method, precision, recall, rank, data):
    scores = gpuret.evaluate(Index.build(data / "corel1k", method), "folder")
    assert scores.precision_at_10 >= precision and scores.retrieval_rate >= recall and scores.mean_rank <= rank


def test_gray_pictures_saved_as_rgb_do_as_well_as_gray(data):
    pictures = [Image.open(path).convert("L").convert("RGB") for path in sorted((data / "vistex40").glob("*.png"))]
    as_rgb, as_gray = (gpuret.evaluate(Index.build(pictures, tile=128, gray=gray), "source") for gray in (False, True))
    assert as_rgb.retrieval_rate > as_gray.retrieval_rate - 1


@pytest.mark.parametrize(
    "method", [pytest.param(name, marks=[] if name == "signature" else pytest.mark.slow) for name in WITHOUT_WEIGHTS]
)
def test_kth_tips_indexes_whole_and_as_12_bit_tiff(method, data, tmp_path):
    for path in (data / "kth_tips_gray").glob("*/*.png"):
        (tmp_path / path.parent.name).mkdir(exist_ok=True)
        tifffile.imwrite(tmp_path / path.parent.name / f"{path.stem}.tif", np.asarray(Image.open(path)) * np.uint16(16))
    plain, deep = (
        gpuret.evaluate(Index.build(source, method), "folder") for source in (data / "kth_tips_gray", tmp_path)
    )
    assert plain.queries == deep.queries == 810
    assert abs(plain.precision_at_10 - deep.precision_at_10) < 1 > abs(plain.retrieval_rate - deep.retrieval_rate)
    assert method != "signature" or plain.precision_at_10 >= 92


def test_interlaced_pngs_equal_plain_ones(data):
    interlaced = sorted((data / "formats" / "pngsuite").glob("basi*.png"))
    plain = [path.with_name(path.name.replace("basi", "basn")) for path in interlaced]
    first, second = (Index.build(paths, "weibull", value_range=(0, 65535)) for paths in (interlaced, plain))
    assert len(first) == 15 and first.pairwise(second).diagonal().max() == 0


def test_format_samples_are_read_or_too_small(data):
    index = Index.build(data / "formats", "weibull")
    files = [path for path in (data / "formats").glob("*/*") if "LICENSE" not in path.name]
    assert len(index) + len(index.skipped) == len(files)
    assert all("too small" in reason and min(Image.open(path).size) < 32 for path, reason in index.skipped.items())
    upright = index.search(data / "formats" / "exif" / "Landscape_1.jpg", 8)
    assert all("Landscape" in key for key in upright.keys[0]) and upright.distances.max() < 0.05
