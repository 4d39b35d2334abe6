"""Data sets, pages and archives as sources, and what is passed over."""

import io
import os
import zipfile
from dataclasses import dataclass

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import gpuret
from gpuret import Index, index_into
from gpuret.methods.base import ClosedForm, Method
from tests.pictures import assert_close, assert_same_index, texture, textures

PICTURES = textures(7, 1)
TENSORS = torch.tensor(PICTURES).permute(0, 3, 1, 2)
MASKS, LABELS = (TENSORS[:, 0] > 128).long(), torch.arange(7)


def encoded(picture):
    Image.fromarray(picture).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


SAMPLES = {
    "labels": lambda: TensorDataset(TENSORS, LABELS),
    "masks": lambda: TensorDataset(TENSORS, MASKS),
    "targets": lambda: TensorDataset(TENSORS, 255 - TENSORS),
    "loader": lambda: DataLoader(TensorDataset(TENSORS, LABELS), 3),
    "loader of masks": lambda: DataLoader(TensorDataset(TENSORS, MASKS), 3),
    "wrapped loader": lambda: iter(DataLoader(TensorDataset(TENSORS, MASKS, LABELS), 3)),
    "loader of arrays": lambda: DataLoader([(x, "oak") for x in PICTURES], 4),
    "loader of dicts": lambda: DataLoader([{"mask": m, "image": x, "id": "a"} for x, m in zip(TENSORS, MASKS)], 2),
    "unbatched loader": lambda: DataLoader(TensorDataset(TENSORS, LABELS), None),
    "lists of samples": lambda: DataLoader(TensorDataset(TENSORS, LABELS), 2, collate_fn=list),
    "lists of images": lambda: DataLoader(list(TENSORS), 2, collate_fn=list),
    "detection": lambda: DataLoader(TensorDataset(TENSORS, MASKS), 2, collate_fn=lambda b: tuple(zip(*b))),
    "pairs": lambda: [(Image.fromarray(x), "oak") for x in PICTURES],
    "zipped masks": lambda: zip(PICTURES, MASKS.numpy()),
    "dicts": lambda: ({"label": 1, "photo": x} for x in PICTURES),
    "undecoded": lambda: [{"image": {"bytes": encoded(x), "path": None}} for x in PICTURES],
    "open files": lambda: (io.BytesIO(encoded(x)) for x in PICTURES),
    "loader of bytes": lambda: DataLoader(list(map(encoded, PICTURES)), 3),
    "image and path": lambda: ((x, "a.png") for x in TENSORS),
    "image, mask and depth": lambda: zip(TENSORS, MASKS, MASKS.float()),
    "many-hot labels": lambda: iter(DataLoader(TensorDataset(TENSORS, torch.ones(7, 20)), 7)),
    "loader of ready batches": lambda: DataLoader(list(TENSORS.split(3)), None),
    "batches as tuples": lambda: [tuple(PICTURES[:5]), tuple(PICTURES[5:])],
    "bytes": lambda: map(encoded, PICTURES),
}


@pytest.mark.parametrize("form", SAMPLES)
def test_a_sample_is_one_row_keyed_by_its_position(form, tmp_path):
    make, expected = SAMPLES[form], Index.build(PICTURES, "weibull")
    assert_same_index(Index.build(make(), "weibull"), expected)
    assert expected.search(make(), 1).keys == [[key] for key in expected.keys]
    assert index_into(tmp_path / "i", make(), method="weibull").indexed == 7
    assert index_into(tmp_path / "i", make()).unchanged == 7
    assert_same_index(Index.load(tmp_path / "i"), expected)
    assert expected.add(make()).keys == list(map(str, range(14)))


def test_a_loader_of_gray_pictures_is_not_one_of_colour():
    loader = DataLoader(TensorDataset(TENSORS[:, 0], LABELS), 3)
    for images in (loader, iter(loader)):
        assert_same_index(Index.build(images, "weibull"), Index.build(PICTURES[..., 0], "weibull"))


def test_a_nested_list_of_pictures_loses_none(folder):
    index = Index.build(
        [[PICTURES[0], PICTURES[1, :4, :4], PICTURES[2]], [PICTURES[3], PICTURES[4, ..., 0]]], "weibull"
    )
    assert index.keys == ["0", "2", "3", "4"] and list(index.skipped) == ["1"]
    path = folder / "kind0" / "0.png"
    assert Index.build([path, PICTURES[0], path], "weibull").keys == ["kind0/0.png", "0"]


def test_other_samples_never_replace_stored_ones(tmp_path):
    index_into(tmp_path / "i", PICTURES[:3], method="weibull")
    with pytest.raises(gpuret.UsageError, match="'0' is in the index for another picture"):
        index_into(tmp_path / "i", PICTURES[3:])
    assert index_into(tmp_path / "i", PICTURES[3:], keys=list("abcd")).rows == 7


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (PICTURES[0].transpose(2, 0, 1), "channels first, or 3 gray"),
        (np.dstack([PICTURES[0, ..., 0] // n for n in (1, 2, 3, 4)]).transpose(2, 0, 1), "or 4 gray"),
        (list(zip(PICTURES, PICTURES)), "image and its mask"),
        ([{"left": x, "right": x} for x in PICTURES], "which of the fields"),
    ],
)
def test_an_ambiguous_layout_is_named(images, message):
    with pytest.raises(gpuret.UsageError, match=message):
        Index.build(images, "weibull")


@pytest.mark.parametrize("tile", [None, 64])
def test_each_page_is_a_row(tile, tmp_path):
    (tmp_path / "p").mkdir()
    tifffile.imwrite(tmp_path / "p" / "a.tif", PICTURES[:3, ..., 0], imagej=True, metadata={"axes": "ZYX"})
    index, corner = Index.build(tmp_path / "p", "weibull", tile=tile), "#0,0" * bool(tile)
    assert index.keys == [f"p/a.tif{page}{corner}" for page in ("", "#page2", "#page3")]
    assert index.search(PICTURES[2, ..., 0], 1).keys == index.search_keys(index.keys[2], 1).keys == [index.keys[2:]]
    (thumbnail,) = index.knn(1).shown_rows.thumbnails(np.array([1]), 64)
    assert (np.asarray(thumbnail)[..., 0] == PICTURES[1, ..., 0]).all()
    assert len(index.remove("p/a.tif#page2")) == 2 and len(index.remove("p/a.tif")) == 0
    assert Index.build(tmp_path / "p", "weibull", pages="first").keys == ["p/a.tif"]
    os.truncate(tmp_path / "p" / "a.tif", 10_000)
    with pytest.raises(gpuret.ImageError, match=r"page \d.*truncated"):
        Index.build(tmp_path / "p", "weibull", strict=True)


@pytest.mark.parametrize("workers", [0, 1])
def test_archives_are_read_and_other_files_are_counted(workers, tmp_path, cli):
    root = tmp_path / "p"
    for junk in ("#recycle", "@Recycle", "$RECYCLE.BIN", "__MACOSX"):
        (root / junk).mkdir(parents=True)
        (root / junk / "a.png").write_bytes(encoded(PICTURES[0]))
    with zipfile.ZipFile(root / "a.zip", "w") as archive:
        for number in range(3):
            archive.writestr(f"{number}.png", encoded(PICTURES[number]))
        archive.writestr("notes.txt", "")
    np.save(root / "b.npy", PICTURES[3:])
    for name in ("c.txt", "d.mp4"):
        (root / name).write_text("x")
    printed = cli("index", root, "-o", tmp_path / "i", "--method", "weibull", "--workers", workers).err
    assert "passed over 2 .txt, 1 .mp4" in printed
    index = Index.load(tmp_path / "i")
    assert_close(index.pairwise(), Index.build(PICTURES, "weibull").pairwise())
    assert index.knn(1).to_html().count("<img") == 14


def test_a_key_given_as_a_query_names_the_remedy(folder):
    index = Index.build(folder, "weibull", tile=32)
    for query in (index.keys[1], f"{folder}/kind0/0.png#0,32"):
        with pytest.raises(gpuret.GpuretError, match="--key"):
            index.search(query)


@dataclass(frozen=True)
class Peak(ClosedForm, Method):
    name = "peak"
    min_side = 8

    def extract(self, pixels):
        return {"peak": pixels[:, 0, 0, 0, :4]}

    def formula(self, a, b):
        return (a["peak"] - b["peak"]).abs().sum(-1) - 1000


@pytest.mark.parametrize("workers", [0, 1])
def test_a_users_features_and_scores_are_used_as_given(workers, folder):
    index = Index.build(folder, Peak(), workers=workers, memory="1M")
    assert torch.equal(index.features["peak"].cpu(), torch.tensor(textures()[:, 0, :4, 0]).float())
    assert index.search(texture(1, 2), 1).distances.item() == -1000


def test_a_subclass_is_used_as_given_and_never_stored_as_its_base(tmp_path):
    class Doubled(gpuret.Weibull):
        def extract_mixed(self, stacks):
            return super().extract_mixed([2 * pixels for pixels in stacks])

    index = Index.build(PICTURES, Doubled(dither=0))
    assert_close(index.features["scale"], 2 * Index.build(PICTURES, "weibull", dither=0).features["scale"])
    for store in (index.save, lambda path: index_into(path, PICTURES, method=Doubled())):
        with pytest.raises(gpuret.UsageError, match="Doubled a name of its own"):
            store(tmp_path / "i")
    assert not (tmp_path / "i").exists()
