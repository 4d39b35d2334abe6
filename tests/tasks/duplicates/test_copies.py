"""What is a copy, and which of two copies is kept."""

import io

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from PIL.ExifTags import GPS, IFD, Base

from gpuret import duplicates
from tests.tasks.duplicates import encoded, form, names, reasons, scene, write

BICUBIC = Image.Resampling.BICUBIC
EDITS = {
    "shrunk": lambda image: image.resize((80, 60)),
    "tiny": lambda image: image.resize((40, 30)),
    "squashed": lambda image: image.resize((100, 100)),
    "enlarged": lambda image: image.resize((230, 172)),
    "corner": lambda image: image.crop((40, 30, 160, 120)),
    "strip": lambda image: image.crop((0, 0, 120, 120)),
    "two pixels": lambda image: image.crop((2, 0, 160, 120)),
    "cropped and enlarged": lambda image: image.crop((0, 0, 130, 100)).resize((390, 300)),
    "bars": lambda image: ImageOps.expand(image, (0, 30)),
    "cropped and framed": lambda image: ImageOps.expand(image.crop((9, 9, 150, 110)), 14, "orange"),
    "rotated": lambda image: image.rotate(4, BICUBIC),
    "rotated on a larger canvas": lambda image: image.rotate(-4, BICUBIC, expand=True),
    "framed and rotated": lambda image: ImageOps.expand(image, 10, "green").rotate(3, BICUBIC),
    "darker and cropped": lambda image: ImageEnhance.Brightness(image).enhance(0.6).crop((9, 9, 150, 110)),
    "clipped": lambda image: ImageEnhance.Brightness(image).enhance(1.3),
    "gamma": lambda image: image.point(lambda level: round(255 * (level / 255) ** 0.75)),
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(0.7)),
    "gray": lambda image: image.convert("L"),
    "compressed": lambda image: encoded(image, quality=50),
} | {turn.name: lambda image, turn=turn: image.crop((0, 12, 136, 120)).transpose(turn) for turn in Image.Transpose}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_copy_is_dropped_and_its_original_kept(edit):
    found = duplicates([scene(1), EDITS[edit](scene(0)), scene(2), scene(0)])
    assert (found.groups, found.similar) == ([["3", "1"]], [])


def test_copies_are_verified_on_the_device(device):
    copies = [EDITS[edit](scene(0)) for edit in ("framed and rotated", "enlarged", "gamma", "compressed")]
    found = duplicates([*copies, scene(0), form("38"), form("88")], device=device)
    assert (found.groups, found.similar) == ([["4", "0", "1", "2", "3"]], [["5", "6"]])


def shot(time="2024:05:01 12:00:00", position=False):
    exif = Image.Exif()
    exif[Base.Make] = "Camera"
    exif.get_ifd(IFD.Exif)[Base.DateTimeOriginal] = time
    if position:
        exif.get_ifd(IFD.GPSInfo)[GPS.GPSLatitude] = (48, 8, 0)
    return exif


DERIVATIVES = {
    "gray_png": (lambda image: image.convert("L"), "less colour"),
    "palette_gif": (lambda image: image.quantize(256), "reduced to a palette"),
    "dark_png": (lambda image: image.point(lambda level: 0.4 * level), "fewer tones"),
    "dim_png": (lambda image: image.point(lambda level: 0.85 * level), "converted"),
    "same_png": (lambda image: image, "converted"),
    "flipped_png": (ImageOps.mirror, "converted"),
    "export_webp": (lambda image: encoded(image, "WEBP", quality=95), "converted"),
    "worse_jpg": (lambda image: encoded(image, quality=40), "more compressed"),
    "bloated_jpg": (lambda image: encoded(image, quality=100, subsampling=0), "saved again"),
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_a_jpeg_is_never_dropped_for_a_poorer_derivative(tmp_path, name):
    derive, reason = DERIVATIVES[name]
    write(tmp_path, z_jpg=encoded(scene(0).resize((240, 180)), quality=85))
    found = duplicates(write(tmp_path, **{name: derive(Image.open(tmp_path / "z.jpg"))}))
    assert reasons(found) == {name.replace("_", "."): reason}


@pytest.mark.parametrize("gain", [1.2, 1.8])
@pytest.mark.parametrize("format", ["JPEG", "WEBP"])
def test_a_dim_original_is_not_dropped_for_a_brighter_compressed_copy(gain, format):
    dim = scene(0).point(lambda level: level // 2)
    found = duplicates([encoded(ImageEnhance.Brightness(dim).enhance(gain), format, quality=70), encoded(dim, "PNG")])
    assert found.groups == ([["1", "0"]] if gain < 1.4 else [])


def test_a_lossless_file_of_compressed_pixels_does_not_stand_for_their_source():
    original = encoded(scene(0).resize((240, 180)), quality=85)
    compressed = Image.open(io.BytesIO(encoded(Image.open(io.BytesIO(original)), quality=25)))
    assert duplicates([encoded(compressed, "PNG"), original]).groups in ([], [["1", "0"]])
    assert duplicates([compressed, Image.open(io.BytesIO(original))]).groups == [["1", "0"]]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_cameras_metadata_is_never_lost(tmp_path, format):
    options = {"quality": 95} if format != "TIFF" else {}
    larger = encoded(scene(0), format, **options)
    smaller = encoded(scene(0).resize((120, 90)), format, exif=shot().tobytes(), **options)
    found = duplicates([larger, smaller])
    assert (found.groups, found.similar) == ([], [["0", "1"]])
    assert duplicates([larger, encoded(scene(0), format, exif=shot().tobytes(), **options)]).groups == [["1", "0"]]


def test_other_capture_times_are_other_shots_and_a_position_is_kept():
    times = [encoded(scene(0), exif=shot(f"2024:05:01 12:00:0{second}")) for second in (0, 1)]
    found = duplicates([*times, encoded(scene(0), exif=shot(position=True))])
    assert (found.groups, found.similar) == ([["2", "0"]], [["1", "2"]])


def test_a_heic_is_kept_before_its_larger_jpeg_export(tmp_path):
    heif = pytest.importorskip("pillow_heif")
    heif.from_pillow(scene(0)).save(tmp_path / "z.heic", quality=70, exif=shot().tobytes())
    export = heif.open_heif(tmp_path / "z.heic").to_pillow()
    write(tmp_path, a_jpg=encoded(export, quality=97, exif=shot()))
    assert names(duplicates(tmp_path).groups) == [["z.heic", "a.jpg"]]


def test_depth_is_kept_and_each_picture_is_seen_in_its_own_range(tmp_path):
    gray = np.asarray(scene(0).convert("L")).astype(np.uint16)
    deep = 100 + 3 * gray + np.random.default_rng(0).integers(3, size=gray.shape, dtype=np.uint16)
    others = {f"bright{n}_png": Image.fromarray(np.asarray(scene(n).convert("L")) * np.uint16(250)) for n in (1, 2, 3)}
    dim = {f"dim{n}_png": Image.fromarray(np.asarray(scene(n).convert("L")) + np.uint16(100)) for n in (4, 5)}
    found = duplicates(write(tmp_path, a_png=scene(0).convert("L"), z_png=Image.fromarray(deep), **others, **dim))
    assert (reasons(found), found.similar) == ({"a.png": "fewer bits"}, [])


def test_a_cut_out_is_kept_before_its_flattened_copies(tmp_path):
    cut_out, mask = scene(0, 160, 160), Image.radial_gradient("L").resize((160, 160))
    cut_out.putalpha(mask.point(lambda level: 255 * (level < 150)))
    flat = {
        f"{ground}_jpg": Image.alpha_composite(Image.new("RGBA", cut_out.size, ground), cut_out).convert("RGB")
        for ground in ("white", "black")
    }
    found = duplicates(write(tmp_path, z_png=cut_out, small_png=cut_out.resize((100, 100)), **flat))
    assert reasons(found) == {"white.jpg": "flattened", "black.jpg": "flattened", "small.png": "smaller"}


def test_a_drawing_is_kept_before_its_jpeg_which_has_more_colours():
    page = form("38")
    copies = [encoded(page, quality=75), encoded(page.resize((512, 320)), quality=90), encoded(page, "PNG")]
    assert duplicates(copies).groups == [["2", "0", "1"]]


def test_a_soft_original_is_kept_before_a_smaller_copy_that_was_sharpened():
    soft = scene(0, 240, 320).filter(ImageFilter.GaussianBlur(0.8))
    assert duplicates([soft.resize((240, 180)).filter(ImageFilter.UnsharpMask(1, 60, 0)), soft]).groups in (
        [],
        [["1", "0"]],
    )


@pytest.mark.parametrize("quality", [40, 85])
def test_a_soft_original_is_not_taken_for_an_enlargement_of_its_compressed_copy(quality):
    soft = scene(0).resize((640, 480), Image.Resampling.LANCZOS)
    assert duplicates([encoded(soft.resize((400, 300)), quality=quality), encoded(soft, quality=92)]).groups == [
        ["1", "0"]
    ]


@pytest.mark.parametrize("format", ["JPEG", "WEBP"])
def test_the_blocks_of_a_compressed_copy_are_not_detail(format):
    soft = scene(0).resize((640, 480), Image.Resampling.LANCZOS)
    assert duplicates([encoded(soft, format, quality=60), encoded(soft, "PNG")]).groups == [["1", "0"]]


def test_jpegs_of_nearly_one_quality_are_left_for_review():
    original = encoded(scene(0), quality=88)
    found = duplicates([encoded(Image.open(io.BytesIO(original)), quality=91), original])
    assert set(reasons(found).values()) == {"either may be the original"}


def test_flat_pictures_are_copies_only_in_one_colour():
    flats = [Image.new("RGB", (64, 64), colour) for colour in ("white", "black", (0, 0, 255), (97, 0, 0), (1, 1, 1))]
    framed = [ImageOps.expand(flat, 9, "gray") for flat in flats[:4]]
    assert duplicates([*flats, *framed, Image.new("RGB", (90, 90), "black")]).groups == [["9", "1"]]


def test_identical_means_the_same_pixels_in_every_frame_and_page(tmp_path):
    frames = [scene(seed).convert("P") for seed in range(3)]
    for name, second, duration, comment in [
        ("a", 1, 50, ""),
        ("b", 1, 50, "again"),
        ("c", 2, 50, ""),
        ("d", 1, 90, ""),
    ]:
        frames[0].save(
            tmp_path / f"{name}.gif", save_all=True, append_images=[frames[second]], duration=duration, comment=comment
        )
    write(tmp_path, still_png=frames[0])
    for name, seeds, compression in [
        ("e", (5, 6), None),
        ("f", (5, 7), None),
        ("g", (5, 6), "zlib"),
        ("h", (5,), None),
    ]:
        with tifffile.TiffWriter(tmp_path / f"{name}.tif") as file:
            for seed in seeds:
                file.write(np.asarray(scene(seed)), metadata=None, compression=compression)
    gray = scene(8).convert("L")
    write(tmp_path, i_png=gray, j_bmp=gray.convert("RGB"), k_png=gray.convert("RGBA"))
    for level in ("identical", "similar"):
        groups = names(duplicates(tmp_path, level=level).groups)
        assert groups == [["b.gif", "a.gif"], ["e.tif", "g.tif"], ["i.png", "j.bmp", "k.png"]]


@pytest.mark.parametrize("format", ["PNG", "WEBP", "JXL"])
def test_animations_that_share_a_first_frame_are_not_dropped(format):
    def animation(*seeds):
        frames = [scene(seed) for seed in seeds]
        if format == "JXL":
            return bytes(pytest.importorskip("imagecodecs").jpegxl_encode(np.stack(frames).squeeze(), lossless=True))
        return encoded(frames[0], format, save_all=True, append_images=frames[1:], lossless=True)

    found = duplicates([animation(0, 1), animation(0, 2), animation(0)])
    assert (found.groups, found.similar) == ([], [["0", "1", "2"]])


def test_bands_and_gaps_that_are_not_compared_keep_a_picture():
    bands = np.dstack([np.asarray(scene(seed)) for seed in (0, 1)])
    other = np.dstack([bands[..., :3], bands[::-1, :, 3:]])
    assert duplicates([bands, other, bands[9:], bands.copy()], bands=(0, 1, 2)).groups == [["0", "3"]]
    whole = np.asarray(scene(0).convert("L"), np.float32)
    holed = np.where(np.arange(160) == 70, np.float32("nan"), whole)
    assert duplicates([holed, whole[5:]]).groups == []
