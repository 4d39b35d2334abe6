"""Files as users bring them."""

import io
import os
import struct
import tarfile
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps

import gpuret
from gpuret import Index
from gpuret.decode import pillow as decoding
from gpuret.decode.rules import Rules
from gpuret.methods import WITHOUT_WEIGHTS
from gpuret.methods.base import Extractor
from gpuret.pipeline.extract import extract
from gpuret.pipeline.scheduler import Scheduler
from gpuret.runtime.device import Resources
from tests.pictures import assert_close, assert_same_index, texture, textures, write_folder

RGB = texture(1, height=48, width=64)
GRAY = RGB[..., 0]
DEEP = RGB.astype(np.uint16) * 256 + texture(2, height=48, width=64)
OPAQUE = np.dstack([RGB, np.full_like(GRAY, 255)])


class Pixels(Extractor):
    min_side = 1

    def extract(self, pixels):
        return {"pixels": pixels[:, 0]}


def levels(path, **rules):
    """The (H, W, 3) gray levels that methods would see."""
    found = extract(path, Pixels(), Rules(**rules), Resources.choose("cpu"), strict=True)
    return next(found).features["pixels"][0].permute(1, 2, 0)


def saver(pixels, mode=None, **options):
    return lambda path: Image.fromarray(pixels).convert(mode).save(path, **options)


def tiff(pixels, **options):
    return lambda path: tifffile.imwrite(path, pixels, **options)


def raw(data):
    return lambda path: path.write_bytes(data)


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(width, height, colour, interlaced, data):
    header = struct.pack(">IIBBBBB", width, height, 8, colour, 0, 0, interlaced)
    return (
        b"\x89PNG\r\n\x1a\n"
        + png_chunk(b"IHDR", header)
        + png_chunk(b"IDAT", zlib.compress(data))
        + png_chunk(b"IEND", b"")
    )


ADAM7 = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]
INTERLACED = png(64, 48, 2, 1, b"".join(b"\0" + row.tobytes() for y, x, dy, dx in ADAM7 for row in RGB[y::dy, x::dx]))
INKS = np.dstack([255 - RGB, 0 * GRAY])
FORMS = {
    "a.png": (saver(RGB), RGB),
    "a.BMP": (saver(RGB), RGB),
    "a.tif": (saver(RGB, compression="tiff_lzw"), RGB),
    "a.ppm": (saver(RGB), RGB),
    "a.webp": (saver(RGB, lossless=True), RGB),
    "a.jp2": (saver(RGB), RGB),
    "png.JPG": (saver(RGB, format="PNG"), RGB),
    "gif.jpeg": (saver(GRAY, format="GIF"), GRAY),
    "no-suffix": (saver(RGB, format="PNG"), RGB),
    "interlaced.png": (raw(INTERLACED), RGB),
    "rgba.png": (saver(OPAQUE), RGB),
    "rgba.tif": (saver(OPAQUE), RGB),
    "palette.png": (saver(GRAY, "P"), GRAY),
    "palette.tif": (saver(GRAY, "P"), GRAY),
    "bilevel.tif": (saver(GRAY > 128, compression="group4"), (GRAY > 128) * 255),
    "bilevel.pbm": (saver(GRAY > 128), (GRAY > 128) * 255),
    "white-is-zero.tif": (tiff(255 - GRAY, photometric="miniswhite"), GRAY),
    "planar.tif": (tiff(RGB.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"), RGB),
    "cmyk.tif": (tiff(INKS, photometric="separated"), RGB),
    "frames.gif": (saver(GRAY, save_all=True, append_images=[Image.fromarray(255 - GRAY)]), GRAY),
    "deep.png": (raw(imagecodecs.png_encode(DEEP)), DEEP / 257),
    "deep-gray.png": (raw(imagecodecs.png_encode(DEEP[..., 0].copy())), DEEP[..., 0] / 257),
    "deep.tif": (tiff(DEEP, compression="lzw", byteorder=">"), DEEP / 257),
    "deep.ppm": (raw(b"P6\n# note\n64 48\n65535\n" + DEEP.astype(">u2").tobytes()), DEEP / 257),
    "deep.pgm": (raw(b"P5 64 48 65535\n" + DEEP[..., 0].astype(">u2").tobytes()), DEEP[..., 0] / 257),
    "twelve.pgm": (
        raw(b"P2 64 48 4095\n" + " ".join(map(str, (DEEP[..., 0] >> 4).ravel())).encode()),
        (DEEP[..., 0] >> 4) / 4095 * 255,
    ),
    "twelve.jpg": (
        raw(imagecodecs.jpeg8_encode(DEEP[..., 0] >> 4, lossless=True, bitspersample=12)),
        (DEEP[..., 0] >> 4) / 4095 * 255,
    ),
    "unit.tif": (tiff((RGB / 255).astype(np.float32), photometric="rgb"), RGB),
    "float.tif": (tiff(GRAY.astype(np.float64)), GRAY),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_picture_gives_its_pixels(name, tmp_path):
    write, expected = FORMS[name]
    write(tmp_path / name)
    assert_close(levels(tmp_path / name), np.broadcast_to(np.atleast_3d(expected), RGB.shape).copy(), 1e-5)
    assert Index.build(tmp_path, "weibull").keys == [f"{tmp_path.name}/{name}"]


@pytest.mark.parametrize(("mode", "options"), [("CMYK", {}), ("L", {}), ("RGB", {"progressive": True})])
def test_jpeg_variants(mode, options, tmp_path):
    saver(RGB, mode, quality=100, subsampling=0, **options)(tmp_path / "a.jpg")
    expected = np.asarray(Image.fromarray(RGB).convert(mode).convert("RGB"))
    assert abs(levels(tmp_path / "a.jpg").numpy() - expected).max() <= 4


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif", "a.webp", "deep.png"])
@pytest.mark.parametrize("lazily", [False, True])
def test_exif_orientation_gives_the_upright_picture(orientation, name, lazily, tmp_path, monkeypatch):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(GRAY * np.uint16(257) if name == "deep.png" else RGB).save(tmp_path / name, exif=exif)
    monkeypatch.setattr(decoding, "STRIP_PIXELS", 1 if lazily else 1 << 21)
    with open(tmp_path / name, "rb") as file:
        upright = np.atleast_3d(ImageOps.exif_transpose(Image.open(file))) / (257 if name == "deep.png" else 1)
    assert_close(levels(tmp_path / name)[..., : upright.shape[2]], upright)
    tiles = Index.build(tmp_path / name, "weibull", tile=32).features["scale"]
    assert_close(tiles, Index.build(upright, "weibull", tile=32, value_range=(0, 255)).features["scale"])


@pytest.mark.parametrize("write", [saver, lambda pixels: raw(imagecodecs.png_encode(pixels * np.uint16(257))), tiff])
def test_colour_under_transparent_pixels_does_not_count(write, tmp_path):
    pixels, expected = OPAQUE.copy(), RGB.astype(float)
    pixels[:20, :, 3], expected[:20] = 0, 127.5
    write(pixels)(tmp_path / "a.png")
    assert_close(levels(tmp_path / "a.png"), expected)


@pytest.mark.parametrize("method", WITHOUT_WEIGHTS)
def test_deep_collections_retrieve_like_their_8_bit_version(method):
    pictures = textures()
    expected = Index.build(pictures, method).pairwise()
    for deep in (np.rint(pictures * (4095 / 255)).astype(np.uint16), pictures / 255, pictures.astype(np.float32)):
        actual = Index.build(deep, method).pairwise()
        assert (actual - expected).abs().mean() < 0.03 * expected.mean()


def test_the_value_range_is_stored_and_later_values_are_not_clipped(tmp_path):
    twelve = textures().astype(np.uint16) * 16
    Index.build(twelve, gpuret.Weibull(dither=0)).save(tmp_path / "i")
    index = Index.load(tmp_path / "i").add(twelve[0] * np.uint16(8), value_range=(0, 4095))
    assert index.ranges == {"integer": (0, 4095)}
    assert_close(index.features["scale"][-1], 8 * index.features["scale"][0])
    ranged = Index.build([twelve[0] + np.uint16(500), textures()[0]], gpuret.Weibull(dither=0), value_range=(500, 4580))
    assert ranged.pairwise()[0, 1] < 1e-6


def test_a_hot_pixel_or_a_stray_picture_does_not_set_the_range():
    twelve = textures().astype(np.uint16) * 16
    twelve[:, 3, 3], twelve[5] = 65535, twelve[5] * 16
    assert Index.build(twelve, "weibull").ranges == {"integer": (0, 4095)}


CUBE = np.dstack([RGB] * 4 + [GRAY])
STACK = np.stack([CUBE, 0 * CUBE]).transpose(0, 3, 1, 2)


@pytest.mark.parametrize(
    "write",
    [
        tiff(CUBE, photometric="minisblack", planarconfig="contig"),
        tiff(CUBE),
        tiff(STACK, imagej=True, metadata={"axes": "ZCYX"}),
        tiff(STACK.swapaxes(0, 1), ome=True, metadata={"axes": "CZYX"}),
    ],
)
def test_many_bands_are_named_and_can_be_picked(write, tmp_path):
    write(tmp_path / "a.tif")
    for source in (tmp_path, CUBE):
        with pytest.raises(gpuret.GpuretError, match=r"13 bands.*--bands"):
            Index.build(source)
    assert_close(levels(tmp_path / "a.tif", bands=(5, 4, 3)), RGB[..., ::-1].copy())
    with pytest.raises(gpuret.GpuretError, match="cannot pick band 13"):
        Index.build(tmp_path, bands=13)


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"byteorder": ">"},
        {"compression": "lzw", "rowsperstrip": 7},
        {"compression": "zlib", "tile": (48, 32)},
        {"planarconfig": "separate"},
        {"planarconfig": "separate", "tile": (16, 16)},
    ],
)
@pytest.mark.parametrize("rules", [{}, {"tile": 40}, {"max_side": 64}, {"bands": 1, "tile": 40}])
def test_a_streamed_tiff_equals_a_whole_one(layout, rules, tmp_path, monkeypatch):
    pixels = texture(1, height=150, width=90) * np.uint16(16)
    stored = pixels.transpose(2, 0, 1) if "planarconfig" in layout else pixels
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb", **layout)
    monkeypatch.setattr("gpuret.decode.tiff.WHOLE_BYTES", 0)
    actual, expected = (Index.build(source, "weibull", **rules).features["scale"] for source in (tmp_path, pixels))
    assert_close(actual, expected, 1e-6)


def test_damage_deep_in_a_streamed_tiff_shifts_no_key(folder, monkeypatch):
    clean = Index.build(folder, "weibull", tile=32)
    tifffile.imwrite(path := folder / "kind1" / "0.tif", texture(1, height=256), compression="zlib", rowsperstrip=32)
    path.write_bytes(path.read_bytes()[:-2000] + bytes(2000))
    monkeypatch.setattr("gpuret.decode.tiff.WHOLE_BYTES", 0)
    index = Index.build(folder, "weibull", tile=32)
    assert_same_index(index, clean)
    assert "from row 224" in index.skipped[str(path)]


def test_max_side_shrinks_like_pillow(tmp_path):
    saver(GRAY)(tmp_path / "a.png")
    expected = Image.fromarray(GRAY).convert("F").resize((40, 30), Image.Resampling.BILINEAR)
    assert_close(levels(tmp_path / "a.png", max_side=40)[..., 0], np.array(expected))


@pytest.mark.parametrize("method", WITHOUT_WEIGHTS)
def test_a_very_large_picture_is_described_by_windows(method):
    large, other = texture(1, 0, 1100, 1300), texture(2, 0, 512, 512)
    whole = Index.build([large, other], method)
    sampled = Index.build(large, method, max_area=1 << 19)
    near, far = whole.pairwise(sampled)[:, 0]
    assert 0 < near < 0.25 * far


def test_bad_files_are_skipped_with_reasons_and_shift_no_key(folder, tmp_path):
    clean = Index.build(folder, "weibull")
    jpeg, bad = io.BytesIO(), folder / "kind1"
    Image.fromarray(RGB).save(jpeg, "JPEG")
    (bad / "0-half.jpg").write_bytes(jpeg.getvalue()[: jpeg.tell() // 2])
    (bad / "0-empty.png").touch()
    (bad / "0-text.png").write_text("not a picture")
    (bad / "0-link.png").symlink_to("nowhere.png")
    (bad / "0-bomb.png").write_bytes(png(100_000, 100_000, 0, 0, b""))
    saver(RGB[:20])(bad / "0-small.png")
    tiff(np.where(GRAY > 100, np.nan, GRAY))(bad / "0-nan.tif")
    tiff(RGB)(bad / "0-half.tif")
    os.truncate(bad / "0-half.tif", 5000)
    os.mkfifo(bad / "0-pipe.png")
    for junk in ("Thumbs.db", ".DS_Store", "._0.png", "notes.txt"):
        (bad / junk).write_text("BM P1 junk")
    (bad / "loop").symlink_to(folder)
    (bad / "self").symlink_to("self")
    index = Index.build(folder, "weibull")
    assert_same_index(index, clean)
    reasons = {
        "half.jpg": "truncated", "half.tif": "truncated", "empty.png": "empty", "text.png": "not a PNG",
        "link.png": "dangling",
        "bomb.png": "--max-pixels", "small.png": "32x32", "nan.tif": "NaN", "pipe.png": "regular file",
    }  # fmt: skip
    assert set(index.skipped) == {str(bad / f"0-{name}") for name in reasons}
    for name, reason in reasons.items():
        assert reason in index.skipped[str(bad / f"0-{name}")]
    with pytest.raises(gpuret.ImageError, match="0-bomb"):
        Index.build(folder, "weibull", strict=True)
    with pytest.raises(gpuret.ImageError, match="0-half"):
        index.search([bad / "0.png", bad / "0-half.jpg"])
    (bad / "0-half.jpg").write_bytes(jpeg.getvalue())
    assert index.add(folder).keys[-1] == "pictures/kind1/0-half.jpg" and len(index.skipped) == len(reasons) - 1


def test_a_file_that_vanishes_after_listing_is_skipped(folder, monkeypatch):
    monkeypatch.setattr(Scheduler, "weigh", lambda *_, **__: (folder / "kind0" / "1.png").unlink(missing_ok=True))
    index = Index.build(folder, "weibull")
    assert len(index) == 11 and list(index.skipped.values()) == ["No such file or directory"]


def test_keys_do_not_depend_on_how_the_folder_is_named(folder, monkeypatch):
    expected = [f"pictures/kind{kind}/{seed}.png" for kind in range(3) for seed in range(4)]
    monkeypatch.chdir(folder)
    for source in (".", f"{folder}/", "kind0/..", [folder / "kind1", folder, folder / "kind2" / "0.png"]):
        assert Index.build(source, "weibull").keys == expected
    assert Index.build("kind0/0.png", "weibull", tile=32).keys == [
        f"kind0/0.png#{y},{x}" for y in (0, 32) for x in (0, 32)
    ]


def test_namesakes_are_kept_apart(tmp_path):
    a, b, c = (write_folder(tmp_path / name / "images", 1, 1) for name in "abc")
    assert Index.build([b, a], "weibull").keys == ["a/images/kind0/0.png", "b/images/kind0/0.png"]
    assert Index.build(b, "weibull").add(c).add(b).keys == ["images/kind0/0.png", "c/images/kind0/0.png"]


@pytest.mark.parametrize("name", ["shard.tar", "shard.tar.gz"])
def test_tar_shards_index_like_their_files(name, folder, tmp_path):
    (folder / "kind0" / "0.cls").write_text("3")
    with tarfile.open(tmp_path / name, "w:gz" if name.endswith("gz") else "w") as archive:
        for path in sorted(folder.glob("*/*"), reverse=True):
            archive.add(path, f"./{path.relative_to(folder)}")
    index, expected = Index.build(tmp_path / name, "weibull"), Index.build(folder, "weibull")
    assert index.keys == [key.replace("pictures", f"{tmp_path.name}/{name}") for key in expected.keys]
    assert_close(index.pairwise(), expected.pairwise())
    assert index.knn(1).to_html().count("<img") == 24
    os.truncate(tmp_path / name, (tmp_path / name).stat().st_size // 2)
    index = Index.build(tmp_path / name, "weibull")
    assert 0 < len(index) < 12 and "truncated" in index.skipped[str(tmp_path / name)]


def test_every_kind_of_image_in_memory_gives_the_same_features(device):
    batch = textures()
    tensor, expected = torch.tensor(batch, device=device).permute(0, 3, 1, 2), Index.build(batch, "weibull")

    def reusing_one_buffer():
        buffer = np.empty_like(batch[0])
        for picture in batch:
            buffer[:] = picture
            yield buffer

    forms = [
        list(batch),
        tensor,
        list(tensor),
        tensor.split(5),
        map(Image.fromarray, batch),
        reusing_one_buffer(),
        batch.astype(">i4"),
        (tensor / 255).requires_grad_(),
    ]
    for images in forms:
        assert_same_index(Index.build(images, "weibull", device=device), expected)
    assert (batch == textures()).all()
    assert_same_index(Index.build(batch[..., 0], "weibull"), Index.build(list(tensor[:, 0]), "weibull"))


def test_a_bad_picture_in_a_batch_is_skipped_and_the_batch_is_left_alone():
    batch = torch.tensor(textures()).permute(0, 3, 1, 2).contiguous() / 255
    batch[3, 1, 5:] = torch.inf
    before, index = batch.clone(), Index.build(batch, "weibull")
    assert list(index.skipped) == ["3"] and "NaN, infinite" in index.skipped["3"] and torch.equal(batch, before)
    assert_same_index(index, Index.build(textures(), "weibull").remove("3"))


def test_keys_pair_with_images_in_the_order_given(folder):
    paths = [folder / "kind2" / "0.png", folder / "kind0" / "0.png"]
    index = Index.build(paths, "weibull", keys=["z", "a"])
    assert index.keys == ["z", "a"] and index.search(paths[::-1] * 2, 1).keys == [["a"], ["z"]] * 2
    for keys, message in [
        (["x"], "more images"),
        (["x", "x"], "twice"),
        (["x", "y", "w"], "3 keys for 2"),
        (["a", "b"], "already"),
    ]:
        with pytest.raises(gpuret.UsageError, match=message):
            index.add(paths, keys=keys)
    assert index.keys == ["z", "a"]
