"""Each format's decoder, on files that the tests write."""

import io
import struct
import subprocess
import sys
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageFile, ImageOps, PngImagePlugin

from gpuret.decode import open_pages, tiff
from gpuret.decode.pillow import from_pillow
from gpuret.runtime.errors import ImageError


def smooth(seed, height=48, width=64):
    """A colourful uint8 picture that lossy codecs keep well."""
    coarse = np.random.default_rng(seed).integers(30, 226, (height // 8, width // 8, 3), np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))


RGB = smooth(0)
GRAY = RGB[..., 0].copy()
RGBA = np.dstack([RGB, smooth(1)[..., 0]])
YCBCR = np.asarray(Image.fromarray(RGB).convert("YCbCr"))
PLANES = np.stack([smooth(seed)[..., 0] for seed in range(12)])


def saved(pixels, kind, mode=None, **options):
    Image.fromarray(pixels).convert(mode).save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def tiff_of(*pages, **whole):
    """A TIFF of pages that are each (pixels, options)."""
    with tifffile.TiffWriter(buffer := io.BytesIO(), **whole) as writer:
        for pixels, options in pages:
            writer.write(pixels, **options)
    return buffer.getvalue()


def opened(data, all_pages=True, max_pixels=1 << 30):
    return open_pages(io.BytesIO(data), max_pixels, all_pages)


def raster(data):
    (page,) = opened(data)
    return page.decode()


def pixels(data):
    return raster(data).pixels[:, :]


def pages(data, all_pages=True):
    return [page.decode().pixels[:, :] for page in opened(data, all_pages)]


def assert_near(actual, expected, tolerance=0):
    expected = np.atleast_3d(expected)
    assert actual.shape == expected.shape
    assert abs(actual.astype(float) - expected).max() <= tolerance


def assert_pages(data, expected):
    actual = pages(data)
    assert len(actual) == len(expected)
    for page, wanted in zip(actual, expected):
        assert_near(page, wanted)


def exif(orientation):
    block = Image.Exif()
    block[0x0112] = orientation
    return block.tobytes()


def turned(picture, orientation):
    image = Image.fromarray(picture)
    image.info["exif"] = exif(orientation)
    return np.asarray(ImageOps.exif_transpose(image))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_decoding_imports_only_what_a_file_needs(kind):
    program = """if True:
        import io, sys
        from gpuret.decode import open_pages
        open_pages(io.BytesIO(sys.stdin.buffer.read()), 1 << 20, True)[0].decode()
        assert not {"torch", "PIL", "tifffile", "pyarrow"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", program], input=saved(RGB, kind), check=True)


@pytest.mark.parametrize("kind", ["PNG", "GIF", "BMP", "WEBP", "JPEG", "TIFF"])
@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "LAB"])
def test_eight_bit_files_equal_pillows_reading(kind, mode):
    try:
        data = saved(RGB if mode in ("LAB", "P") else RGBA, kind, mode)
    except (OSError, ValueError):
        data = saved(GRAY, kind, **({"transparency": int(GRAY[0, 0])} if kind in ("PNG", "GIF") else {}))
    found = raster(data)
    as_read = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}[found.pixels.shape[2]]
    image = Image.open(io.BytesIO(data))
    assert found.alpha == image.has_transparency_data
    assert_near(found.pixels * np.uint8(255 // (found.white or 255)), np.asarray(image.convert(as_read)))


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "AVIF"])
@pytest.mark.parametrize("clear_border", [False, True])
def test_an_animation_is_its_first_frame(kind, clear_border):
    first = np.pad(np.dstack([RGB, 0 * GRAY + 255]), ((8, 4), (6, 2), (0, 0))) if clear_border else RGB
    data = saved(first, kind, save_all=True, append_images=[Image.fromarray(first[::-1])], disposal=2)
    found = raster(data)
    expected = np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))
    assert_near(found.pixels[..., :3], expected, 3 * (kind == "AVIF"))
    # Older Pillows call a WebP opaque if its clear border was cropped off, so the alpha is that which was saved.
    assert found.alpha == clear_border
    if clear_border:
        assert_near(found.pixels[..., 3:], first[..., 3], 3 * (kind == "AVIF"))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "PPM", "AVIF"])
def test_a_file_on_disk_reads_like_its_bytes_whatever_follows_them(kind, tmp_path):
    data = saved(RGB, kind)
    (tmp_path / "a").write_bytes(data + bytes(200_000))
    with open(tmp_path / "a", "rb") as file:
        (page,) = open_pages(file, 48 * 64)
        assert (page.height, page.width, page.deep) == (48, 64, False)
        assert_near(page.decode().pixels, pixels(data))
    with pytest.raises(ImageError, match="claims 64x48 pixels"):
        opened(data, max_pixels=48 * 64 - 1)


def test_a_gif_is_refused_before_pillow_takes_memory_for_it():
    data = bytearray(saved(GRAY, "GIF", disposal=2))
    frame = data.index(b",\0\0\0\0" + struct.pack("<HH", 64, 48))
    data[6:10] = data[frame + 5 : frame + 9] = b"\xff" * 4
    with pytest.raises(ImageError, match="claims 65535x65535 pixels"):
        opened(data)


# JPEG

JPEGS = {
    "baseline": saved(RGB, "JPEG"),
    "gray, optimised": saved(GRAY, "JPEG", optimize=True),
    "restarts": saved(RGB, "JPEG", restart_marker_blocks=1),
    "progressive": saved(RGB, "JPEG", progressive=True),
    "progressive, restarts": saved(RGB, "JPEG", progressive=True, restart_marker_rows=1),
    "inks": saved(RGB, "JPEG", "CMYK"),
    "flat end": saved(np.vstack([RGB, np.full((400, 64, 3), 128, np.uint8)]), "JPEG", optimize=True),
    "thumbnail": saved(RGB, "JPEG", exif=exif(1) + saved(RGB[:8, :8], "JPEG")),
    "twelve bits": imagecodecs.jpeg8_encode(GRAY * np.uint16(16), bitspersample=12),
}
TRAILERS = [
    b"",
    b"\xff",
    b"\0\0\x01\x02panorama info" + bytes(64),
    b"\0\0\0\x18ftypmp42" + np.random.default_rng(0).bytes(300_000),
    bytes(50_000),
    b"\xff" * 50_000,
    b"<note>some text</note>" * 2000,
    JPEGS["baseline"],
]


@pytest.mark.parametrize("form", JPEGS)
def test_a_jpeg_may_have_a_trailer(form):
    for trailer in TRAILERS:
        assert_near(pixels(JPEGS[form] + trailer), pixels(JPEGS[form]))


@pytest.mark.parametrize("form", ["baseline", "restarts", "inks", "thumbnail"])
def test_a_whole_jpeg_of_one_scan_needs_no_end_marker(form):
    for trailer in TRAILERS:
        assert_near(pixels(JPEGS[form][:-2] + trailer), pixels(JPEGS[form]))


@pytest.mark.parametrize("form", JPEGS)
def test_a_jpeg_cut_at_any_byte_is_refused_or_whole(form):
    data, expected, accepted = JPEGS[form], pixels(JPEGS[form]), 0
    for size in range(3, len(data) - 2):
        try:
            assert_near(pixels(data[:size]), expected)
            accepted += 1
        except ImageError as error:
            assert "truncated" in str(error)
    assert accepted <= 2


@pytest.mark.parametrize("form", ["baseline", "restarts", "progressive", "inks"])
def test_padding_or_an_end_marker_does_not_hide_a_cut(form):
    data = JPEGS[form]
    markers = [] if form == "progressive" else [b"\xff\xd9", data]
    for trailer in [bytes(50_000), b"\xff" * 50_000, *markers]:
        with pytest.raises(ImageError, match="truncated"):
            pixels(data[: (data.rindex(b"\xff\xda") + len(data)) // 2 - 70] + trailer)


def test_a_jpeg_may_have_stray_bytes_and_a_long_header():
    data, expected = JPEGS["baseline"], pixels(JPEGS["baseline"])
    at = data.index(b"\xff\xdb")
    for extra in (b"\xff\xff", b"\0\0junk", (b"\xff\xe2\xff\xff" + bytes(65533)) * 3):
        assert_near(pixels(data[:at] + extra + data[at:]), expected)


# Metadata


def with_chunk(data, kind, content, at=33):
    chunk = struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
    return data[:at] + chunk + data[at:]


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "JPEG"])
@pytest.mark.parametrize("block", [b"junk", b"II*\0\xff\xff\xff\x7f", b"MM\0*\0\0\0\x08\xff\xff\x01", b"II"])
def test_broken_exif_leaves_the_picture_as_stored(kind, block, recwarn):
    data = saved(RGB, kind, exif=b"Exif\0\0" + block)
    assert_near(pixels(data), pixels(saved(RGB, kind)))
    if kind != "JPEG":
        assert_near(from_pillow(Image.open(io.BytesIO(data))).pixels, pixels(data))
    assert not recwarn


@pytest.mark.parametrize("picture", [RGB, RGB * np.uint16(257)], ids=["8 bits", "16 bits"])
def test_no_metadata_stops_a_png(picture, caplog):
    data, text = imagecodecs.png_encode(picture), b"x" * (3 << 20)
    chunks = {
        b"tEXt": b"note\0" + text,
        b"zTXt": b"Raw profile type exif\0\0" + zlib.compress(text),
        b"iTXt": b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(text),
        b"iCCP": b"profile\0\0" + zlib.compress(text),
        b"pHYs": b"\1",
    }
    for kind, content in chunks.items():
        for at in (33, len(data) - 12):
            assert_near(pixels(with_chunk(data, kind, content, at)), picture)
    assert_near(pixels(data[:-12]), picture)
    assert not caplog.records
    with pytest.raises(ImageError, match="damaged"):
        pixels(data[:500] + bytes(4) + data[504:])


def test_a_png_keeps_its_orientation_in_any_of_three_places():
    text, xmp = PngImagePlugin.PngInfo(), PngImagePlugin.PngInfo()
    text.add_text("Raw profile type exif", f"\nexif\n 32\n{exif(6).hex()}\n", zip=True)
    xmp.add_itxt("XML:com.adobe.xmp", '<x tiff:Orientation="6"/>')
    late = with_chunk(plain := saved(RGB, "PNG"), b"eXIf", exif(6)[6:], len(plain) - 12)
    for data in (saved(RGB, "PNG", pnginfo=text), saved(RGB, "PNG", pnginfo=xmp), late):
        assert_near(pixels(data), turned(RGB, 6))


HOSTED = {
    **{kind: saved(RGB, kind) for kind in ("JPEG", "PNG", "BMP", "PPM", "WEBP")},
    "GIF": saved(RGB, "GIF", disposal=2),
    "animated WEBP": saved(RGB, "WEBP", save_all=True, append_images=[Image.fromarray(RGB[::-1])]),
    "CMYK": JPEGS["inks"],
    "LAB": saved(RGB, "TIFF", "LAB"),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", HOSTED)
def test_the_hosts_pillow_settings_neither_count_nor_change(kind, monkeypatch):
    expected = pixels(HOSTED[kind])
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    monkeypatch.setattr("gpuret.decode.pillow.STRIP_PIXELS", 1)
    assert_near(pixels(HOSTED[kind]), expected)
    assert_near(raster(HOSTED[kind]).pixels[5:30, 7:50], expected[5:30, 7:50])
    for percent in (50, 67, 90):
        with pytest.raises(ImageError, match="truncated"):
            pixels(HOSTED[kind][: len(HOSTED[kind]) * percent // 100])
    assert ImageFile.LOAD_TRUNCATED_IMAGES and Image.MAX_IMAGE_PIXELS == 10


# JPEG 2000, JPEG XL, AVIF and HEIC


def heic(picture, mode="RGB", **options):
    pillow_heif = pytest.importorskip("pillow_heif")
    image = pillow_heif.from_bytes(mode, picture.shape[1::-1], picture.tobytes())
    image.save(buffer := io.BytesIO(), quality=-1, chroma=444, **options)
    return buffer.getvalue()


WRITERS = {
    "jp2": lambda picture, bits: imagecodecs.jpeg2k_encode(picture, bitspersample=bits, reversible=True),
    "jxl": lambda picture, bits: imagecodecs.jpegxl_encode(picture, bitspersample=bits, lossless=True),
    "boxed jxl": lambda picture, bits: imagecodecs.jpegxl_encode(picture, bitspersample=bits, usecontainer=True),
    "avif": lambda picture, bits: imagecodecs.avif_encode(picture, 100, bitspersample=bits, speed=10),
}


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("bits", [8, 10, 12])
@pytest.mark.parametrize("picture", [GRAY, RGB, RGBA], ids=["gray", "rgb", "rgba"])
def test_newer_formats_keep_their_depth_and_alpha(kind, bits, picture):
    stored = picture.copy() if bits == 8 else picture.astype(np.uint16) << bits - 8
    if picture is RGBA:
        stored[2:, :, 3] = 2**bits - 1
    data = WRITERS[kind](stored, bits)
    found = raster(data)
    assert (found.white or 255, found.alpha) == (2**bits - 1, picture is RGBA)
    assert_near(found.pixels, stored, 2 * (kind == "avif"))
    with pytest.raises(ImageError, match="claims 64x48 pixels"):
        opened(data, max_pixels=48 * 64 - 1)
    with pytest.raises((ImageError, RuntimeError, SyntaxError, ValueError)):
        pixels(data[: len(data) * 3 // 4])


@pytest.mark.parametrize("size", [(1, 1), (8, 16), (30, 40), (33, 700), (9000, 3)])
def test_the_size_of_a_jpeg_xl_comes_from_its_header(size):
    for picture in (np.zeros(size, np.uint8), np.zeros((2, *size, 3), np.float32)):
        (page,) = opened(
            imagecodecs.jpegxl_encode(picture, effort=1, photometric="rgb" if picture.ndim > 2 else "gray")
        )
        assert (page.height, page.width) == size == page.decode().pixels.shape[:2]
        assert page.deep == (picture.ndim > 2)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_newer_formats_come_upright(orientation):
    expected = turned(RGB, orientation)
    assert_near(pixels(saved(RGB, "AVIF", exif=exif(orientation), quality=100, subsampling="4:4:4")), expected, 4)
    jpeg = saved(RGB, "JPEG", exif=exif(orientation), quality=100, subsampling=0)
    assert_near(pixels(imagecodecs.jpegxl_encode_jpeg(jpeg)), expected, 5)
    assert_near(pixels(heic(RGB, exif=exif(orientation))), expected, 4)


def test_an_avif_is_turned_by_its_container_alone():
    assert_near(pixels(saved(RGB, "AVIF", xmp=b'<x tiff:Orientation="6"/>')), pixels(saved(RGB, "AVIF")))


def test_heic_keeps_its_depth_and_alpha_and_registers_nothing(monkeypatch):
    monkeypatch.delitem(Image.OPEN, "HEIF", raising=False)  # imageio registers it, in the tests that use scikit-image
    found = raster(heic(RGBA[:, :61], "RGBA"))
    assert found.alpha
    assert_near(found.pixels, RGBA[:, :61], 4)
    deep = raster(heic(RGB * np.uint16(257), "RGB;16"))
    assert deep.white == 1023
    assert_near(deep.pixels / 1023 * 255, RGB, 2)
    assert "HEIF" not in Image.OPEN


def test_heic_without_the_extra_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ImageError, match=r"pillow-heif.*\[heic\]"):
        opened(b"\0\0\0\x18ftypheix\0\0\0\0mif1heix")


def test_a_jpeg_2000s_fourth_band_is_alpha_only_if_it_says_so_or_is_a_mask():
    declared = saved(RGBA, "JPEG2000")
    assert raster(declared).alpha
    infrared = declared.replace(b"\0\3\0\1\0\0", b"\0\3\xff\xff\xff\xff", 1)
    for data in (infrared, declared.replace(b"cdef", b"free"), saved(RGBA, "JPEG2000", no_jp2=True)):
        assert not raster(data).alpha
        assert_near(pixels(data), RGBA)
    assert raster(saved(np.dstack([RGB, (GRAY > 99) * np.uint8(255)]), "JPEG2000", no_jp2=True)).alpha
    cube = np.dstack([RGB, RGBA])
    assert_near(pixels(imagecodecs.jpeg2k_encode(cube, reversible=True, planar=False)), cube)


def test_a_jpeg_2000_in_cmyk():
    inks = np.dstack([255 - RGB, GRAY // 3])
    image = Image.frombytes("CMYK", (64, 48), inks.tobytes())
    image.save(buffer := io.BytesIO(), "JPEG2000")
    assert not raster(buffer.getvalue()).alpha
    assert_near(pixels(buffer.getvalue()), np.asarray(image.convert("RGB")), 1)


# TIFF

BARE = {"metadata": None}
YCBCR_TAGS = {"photometric": "ycbcr", "subsampling": (1, 1)}
PLANAR = YCBCR.transpose(2, 0, 1), {"planarconfig": "separate", **YCBCR_TAGS}
COLOUR_MODELS = {
    "aperio": (YCBCR, {"compression": 33003, "photometric": "rgb", "tile": (32, 32)}),
    "aperio, tagged": (YCBCR, {"compression": 33003, **YCBCR_TAGS}),
    "aperio rgb": (RGB, {"compression": 33005, "photometric": "rgb", "tile": (32, 32)}),
    "interleaved": (YCBCR, YCBCR_TAGS),
    "planar": PLANAR,
    "planar lzw": (PLANAR[0], {"compression": "lzw", **PLANAR[1]}),
    "planar jpeg": (PLANAR[0], {"compression": "jpeg", "compressionargs": {"level": 100}, **PLANAR[1]}),
    "jpeg": (RGB, {"compression": "jpeg", "compressionargs": {"level": 100}, "subsampling": (1, 1)}),
}


@pytest.mark.parametrize("form", COLOUR_MODELS)
@pytest.mark.parametrize("whole_bytes", [0, 1 << 20])
def test_ycbcr_tiffs_give_rgb(form, whole_bytes, monkeypatch):
    monkeypatch.setattr(tiff, "WHOLE_BYTES", whole_bytes)
    assert_near(pixels(tiff_of(COLOUR_MODELS[form])), RGB, 5)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_ycbcr_tiff_comes_upright(orientation):
    data = tiff_of((YCBCR, {"extratags": [(274, "H", 1, orientation, True)], **YCBCR_TAGS}))
    assert_near(pixels(data), turned(RGB, orientation), 4)


def test_aperio_tiles_that_the_codec_converts_are_not_converted_twice():
    tile = imagecodecs.jpeg2k_encode(YCBCR, colorspace="SYCC", codecformat="jp2", mct=False, reversible=True)
    options = {"shape": RGB.shape, "dtype": "u1", "tile": (48, 64), "compression": 33003, "photometric": "rgb"}
    assert_near(pixels(tiff_of((iter([tile]), options))), RGB, 4)


def test_aperio_tiles_with_subsampled_chroma():
    gray = np.dstack([GRAY, 0 * GRAY + 128, 0 * GRAY + 128])
    tile = bytearray(imagecodecs.jpeg2k_encode(gray, codecformat="j2k", mct=False, reversible=True))
    tile[46] = tile[49] = 2  # the steps across of Cb and Cr, whose empty packets suit any size
    options = {"shape": RGB.shape, "dtype": "u1", "tile": (48, 64), "compression": 33003, "photometric": "rgb"}
    assert_near(pixels(tiff_of((iter([bytes(tile)]), options))), np.dstack([GRAY] * 3))


def test_group_4_scans():
    sheets = [Image.fromarray(plane > 128) for plane in PLANES[1:3]]
    data = saved(PLANES[0] > 128, "TIFF", compression="group4", save_all=True, append_images=sheets)
    assert_pages(data, PLANES[:3] > 128)


def declaring(text):
    return {"extratags": [(42113, "s", 0, text, True)]}


@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
@pytest.mark.parametrize("whole_bytes", [0, 1 << 20])
@pytest.mark.parametrize(
    ("dtype", "value", "text"),
    [
        ("f4", -9999, "-9999"),
        ("f4", -9999.9, "-9999.9"),
        ("f4", 1e20, "1e+20"),
        ("f4", np.finfo("f4").min, "-3.4028234663852886e+38"),
        ("f4", np.finfo("f4").min, "-3.40282e+38"),
        ("f4", np.finfo("f4").min, "-1.7976931348623157e+308"),
        ("f8", -0.1, "-0,1"),
        ("i2", -32768, "-32768.0"),
        ("u2", 65535, " 65535 "),
        ("u1", 0, "0"),
    ],
)
def test_no_data_marks_just_the_missing_pixels(dtype, value, text, photometric, whole_bytes, monkeypatch):
    monkeypatch.setattr(tiff, "WHOLE_BYTES", whole_bytes)
    picture, hole = GRAY.clip(1).astype(dtype), GRAY > 170
    picture[hole] = value
    (page,) = opened(tiff_of((picture, {"photometric": photometric, **declaring(text)})))
    found = page.decode()
    assert page.streamed == (whole_bytes == 0)
    assert (np.isin(found.pixels[:, :][..., 0].astype(float), found.no_data) == hole).all()


@pytest.mark.parametrize(("dtype", "text"), [("f4", "nan"), ("u1", "-9999"), ("i2", "0.5"), ("u1", "nan"), ("f4", "?")])
def test_no_data_that_no_sample_can_equal_is_dropped(dtype, text):
    assert raster(tiff_of((GRAY.astype(dtype), declaring(text)))).no_data == ()


@pytest.mark.parametrize("whole_bytes", [0, 1 << 20])
def test_absent_tiles_and_a_palettes_missing_entry_are_no_data(whole_bytes, monkeypatch):
    monkeypatch.setattr(tiff, "WHOLE_BYTES", whole_bytes)
    options = {"shape": (32, 16), "dtype": "f4", "tile": (16, 16), "compression": "zlib"}
    found = raster(tiff_of((iter([np.ones((16, 16), "f4"), None]), options | declaring("-3.4028234663852886e+38"))))
    assert np.isin(found.pixels[:, :], found.no_data).mean(axis=(1, 2)).tolist() == [0] * 16 + [1] * 16
    found = raster(tiff_of((GRAY // 64, {"colormap": np.zeros((3, 256), "u2"), **declaring("2")})))
    assert (np.isin(found.pixels[:, :], found.no_data).all(2) == (GRAY // 64 == 2)).all()


HYPER = PLANES.reshape(2, 2, 3, 48, 64)  # time, depth, channel
WITH_BANDS = HYPER.reshape(4, 3, 48, 64).transpose(0, 2, 3, 1)
GRAYS = {"photometric": "minisblack"}
AXES = {"metadata": {"axes": "TZCYX"}}
TILED = {"tile": (16, 16), **BARE}
SLIDE = smooth(0, 128, 192)
STACKS = {
    "plain": (tiff_of((PLANES, BARE)), PLANES),
    "shaped": (tiff_of((PLANES, {"compression": "zlib"})), PLANES),
    "shaped, one directory": (tiff_of((PLANES, {"truncate": True})), PLANES),
    "volume": (tiff_of((PLANES, {"volumetric": True, "tile": (4, 16, 16)})), PLANES),
    "imagej": (tiff_of((PLANES, {"metadata": {"axes": "ZYX"}}), imagej=True), PLANES),
    "imagej rgb": (tiff_of((WITH_BANDS, {"metadata": {"axes": "ZYXS"}}), imagej=True), WITH_BANDS),
    "hyperstack": (tiff_of((HYPER, AXES), imagej=True), WITH_BANDS),
    "one directory": (tiff_of((HYPER, {"truncate": True, **AXES}), imagej=True, byteorder=">"), WITH_BANDS),
    "ome": (tiff_of((HYPER, {"compression": "zlib", **AXES, **GRAYS}), ome=True), WITH_BANDS),
    "ome, channels first": (
        tiff_of((WITH_BANDS.transpose(3, 0, 1, 2), {"metadata": {"axes": "CZYX"}, **GRAYS}), ome=True),
        WITH_BANDS,
    ),
    "ome pyramid and label": (
        tiff_of(
            (SLIDE, {"subifds": 1, "tile": (16, 16)}),
            (SLIDE[::2, ::2], {"subfiletype": 1, "tile": (16, 16)}),
            (RGB, {"metadata": {"Name": "label"}}),
            (GRAY, {"metadata": {"Name": "second"}}),
            ome=True,
        ),
        [SLIDE, GRAY],
    ),
    "bands last": (tiff_of((np.stack([PLANES.T, 255 - PLANES.T]), GRAYS)), [PLANES.T, 255 - PLANES.T]),
    "mixed sizes": (tiff_of((SLIDE, BARE), (GRAY, BARE), (SLIDE[::-1], BARE)), [SLIDE, GRAY, SLIDE[::-1]]),
    "appended": (tiff_of((SLIDE, {}), (GRAY, {}), (PLANES, {})), [SLIDE, GRAY, *PLANES]),
    "a page of half the size": (tiff_of((SLIDE, BARE), (SLIDE[:64, :96], BARE)), [SLIDE, SLIDE[:64, :96]]),
    "mask": (tiff_of((RGB, BARE), (GRAY > 99, {"subfiletype": 4, "photometric": 4, **BARE})), [RGB]),
    "pyramid": (tiff_of((SLIDE, BARE), (SLIDE[::2, ::2], {"subfiletype": 1, **BARE})), [SLIDE]),
    "unflagged pyramid": (tiff_of(*((SLIDE[::step, ::step], TILED) for step in (1, 2, 5))), [SLIDE]),
    "aperio": (
        tiff_of(
            (SLIDE, {"description": "Aperio Image Library\n192x128", **TILED}),
            (SLIDE[::4, ::4], BARE),
            (SLIDE[::2, ::2], TILED),
            (RGB, {"description": "Aperio Image Library\nlabel 64x48", **BARE}),
        ),
        [SLIDE],
    ),
}


@pytest.mark.parametrize("form", STACKS)
@pytest.mark.parametrize("whole_bytes", [0, 1 << 20])
def test_each_page_or_plane_is_a_picture(form, whole_bytes, monkeypatch):
    monkeypatch.setattr(tiff, "WHOLE_BYTES", whole_bytes)
    data, expected = STACKS[form]
    assert_pages(data, expected)
    (first,) = pages(data, all_pages=False)
    assert_near(first, expected[0][0] if form == "bands last" else expected[0])


@pytest.mark.parametrize("options", [BARE, {}, {"subifds": 1, **BARE}])
def test_a_preview_is_no_page_but_stays_the_picture_of_an_index_without_pages(options):
    preview = SLIDE[::4, ::4]
    data = tiff_of((preview, {"subfiletype": 1, **options}), (SLIDE, BARE if options else {}))
    assert_pages(data, [SLIDE])
    assert_near(pages(data, all_pages=False)[0], preview)
    assert_pages(tiff_of((preview, {"subfiletype": 1})), [preview])


@pytest.mark.parametrize("form", ["plain", "shaped", "shaped, one directory", "imagej", "one directory", "ome"])
def test_a_cut_stack_never_loses_pages_in_silence(form):
    data, expected = STACKS[form]
    for size in range(9, len(data), len(data) // 61):
        try:
            found = pages(data[:size])
        except (ValueError, struct.error, IndexError):  # ImageError and tifffile's errors are ValueErrors
            continue
        assert sum(page.size for page in found) == expected.size, size


def test_a_bad_page_costs_only_itself():
    data = tiff_of((GRAY, BARE), (SLIDE, BARE), (GRAY.astype("c8"), BARE), (RGB, BARE))
    first, large, complex_page, last = opened(data, max_pixels=48 * 64)
    assert_near(first.decode().pixels, GRAY)
    assert_near(last.decode().pixels, RGB)
    for page, problem in ((large, "--max-pixels"), (complex_page, "complex")):
        with pytest.raises(ImageError, match=problem):
            page.decode()


@pytest.mark.parametrize("form", ["plain", "volume", "shaped, one directory"])
def test_too_many_pages_are_refused(form, monkeypatch):
    monkeypatch.setattr("gpuret.decode.tiff.pages.MAX_PAGES", 11)
    with pytest.raises(ImageError, match="pages, the limit"):
        opened(STACKS[form][0])
