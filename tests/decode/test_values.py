"""Value ranges and missing pixels."""

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import gpuret
from gpuret import Index, index_into
from gpuret.store.folder import Folder
from tests.pictures import assert_close, texture, textures

PICTURES = textures(6, 1)
NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, PICTURES.shape)
DEPTHS = {
    "8 bits": lambda x: x.round().astype(np.uint8),
    "8 bits as int32": lambda x: x.round().astype(np.int32),
    "8 bits as float": lambda x: x.round().astype(np.float32),
    "0 to 1": lambda x: (x.round() / 255).astype(np.float32),
    "0 to 1, smooth": lambda x: (x + NOISE).clip(0, 255) / 255,
    "0 to 255, smooth": lambda x: (x + NOISE).clip(0, 255).astype(np.float32),
    "-1 to 1": lambda x: x.round() / 127.5 - 1,
    "standardised": lambda x: (x / 255 - 0.45) / 0.22,
    "10 bits": lambda x: x.round().astype(np.uint16) * 4,
    "12 bits": lambda x: x.round().astype(np.uint16) * 16,
    "12 bits, smooth": lambda x: ((x + NOISE).clip(0, 255) * 16).astype(np.uint16),
    "14 bits, smooth": lambda x: ((x + NOISE).clip(0, 255) * 64).astype(np.uint16),
    "16 bits": lambda x: x.round().astype(np.uint16) * 257,
    "16 bits, smooth": lambda x: ((x + NOISE).clip(0, 255) * 257).astype(np.uint16),
}
LAYOUTS = {
    "array": lambda x: x,
    "tensor": lambda x: torch.from_numpy(x).permute(2, 0, 1),
    "tensor, channels last": torch.from_numpy,
    "array, channels first": lambda x: x.transpose(2, 0, 1),
    "batch": lambda x: x[None],
    "batch, channels first": lambda x: x.transpose(2, 0, 1)[None],
}


@pytest.mark.parametrize("indexed", DEPTHS)
@pytest.mark.parametrize("asked", DEPTHS)
@settings(max_examples=4)
@given(layout=st.sampled_from(list(LAYOUTS)), number=st.integers(0, 5))
@pytest.mark.slow
def test_a_picture_finds_itself_or_is_refused_by_name(indexed, asked, layout, number):
    if {indexed, asked} == {"-1 to 1", "standardised"}:
        pytest.skip("values do not tell two unconventional ranges apart where these overlap")
    pictures, queries = (DEPTHS[name](PICTURES.astype(float)) for name in (indexed, asked))
    index = Index.build(pictures, "weibull")
    bits_apart = round(abs(np.log2(float(pictures.max()) / float(queries.max()))))
    if (
        "integer" in index.ranges
        and queries.dtype.kind != "f"
        and bits_apart == 2
        and asked not in ("8 bits", "16 bits")
    ):
        assert len(index.search(queries)) == 6  # two bits more or fewer are a brighter or dimmer scene
        return
    try:
        hits = index.search(LAYOUTS[layout](queries[number]), 1)
    except gpuret.GpuretError as error:
        assert "channels first" in str(error) if layout == "array, channels first" else "--range" in str(error)
        assert layout == "array, channels first" or indexed != asked
    else:
        assert hits.keys == [[str(number)]] and hits.distances.item() < 0.05


@pytest.mark.parametrize("indexed", ["8 bits", "16 bits", "0 to 1"])
@pytest.mark.parametrize("asked", ["8 bits", "16 bits", "0 to 1"])
def test_dark_pictures_keep_their_scale(indexed, asked):
    dark = PICTURES / 12
    index = Index.build(DEPTHS[indexed](dark), "weibull")
    hits = index.search(list(DEPTHS[asked](dark)), 1)
    assert hits.indices.flatten().tolist() == list(range(6)) and hits.distances.max() < 1e-3


def test_a_later_batch_in_another_range_is_refused_until_its_range_is_stated(tmp_path, cli):
    for name in ("12 bits, smooth", "16 bits, smooth"):
        (tmp_path / name).mkdir()
        for number, picture in enumerate(DEPTHS[name](PICTURES)):
            tifffile.imwrite(tmp_path / name / f"{number}.tif", picture)
    path, twelve, sixteen = tmp_path / "i", tmp_path / "12 bits, smooth", tmp_path / "16 bits, smooth"
    cli("index", sixteen, "-o", path, "--method", "weibull")
    for command in (["index", twelve, "-o", path], ["search", path, twelve / "0.tif"]):
        message = cli(*command, status=1).err
        assert "0:4095" in message and "0:65535" in message and "--range" in message
        cli(*command, "--range", "0:4095")
    index = Index.load(path)
    assert index.pairwise()[:6, 6:].diagonal().max() < 1e-3 and index.ranges == {"integer": (0, 65535)}


def test_a_dark_first_frame_does_not_distort_later_ones():
    dark = np.random.default_rng(0).integers(100, 104, (64, 64, 3)).astype(np.uint16)
    index, later = Index.build(dark, "weibull"), DEPTHS["12 bits, smooth"](PICTURES)
    with pytest.raises(gpuret.ImageError, match=r"0:4095.*0:255.*--range"):
        index.add(later)
    assert len(index) == 1


def test_a_dark_file_of_the_index_is_a_good_query(tmp_path):
    pictures = np.repeat(DEPTHS["16 bits, smooth"](PICTURES), 11, 0)
    pictures[1] //= 20
    for number, picture in enumerate(pictures):
        tifffile.imwrite(tmp_path / f"{number:02}.tif", picture)
    assert Index.build(tmp_path, "weibull").search(tmp_path / "01.tif", 1).indices.item() == 1


@pytest.mark.parametrize(
    ("dtype", "scale", "fill", "declared"),
    [
        (np.float32, 1 / 255, -9999, False),
        (np.float32, 1 / 255, -7.5, False),
        (np.float32, 1 / 255, np.nan, False),
        (np.float32, 1 / 255, np.finfo(np.float32).min, True),
        (np.float64, 1, 9.96921e36, False),
        (np.int16, 8, -32768, False),
        (np.uint16, 16, 65535, True),
        (np.uint16, 16, 0, True),
        (np.uint8, 1, 0, True),
    ],
)
@pytest.mark.parametrize("rules", [{}, {"max_side": 96}])
def test_missing_pixels_set_no_range_and_are_filled(dtype, scale, fill, declared, rules, tmp_path):
    tags = [(42113, "s", 0, str(fill), True)] * declared
    clean = [(texture(kind, 0, 128, 128)[..., 0].clip(1) * float(scale)).astype(dtype) for kind in range(5)]
    for number, picture in enumerate(clean):
        tifffile.imwrite(tmp_path / f"{number}-clean.tif", picture, extratags=tags)
        holed = picture.copy()
        holed[:16, :16] = holed[77, 30] = fill
        tifffile.imwrite(tmp_path / f"{number}-holed.tif", holed, extratags=tags)
    index, alone = Index.build(tmp_path, "weibull", **rules), Index.build(clean, "weibull", **rules)
    assert index.ranges == alone.ranges and index.knn(1).indices.flatten().tolist() == [n ^ 1 for n in range(10)]
    assert_close(index.pairwise()[::2, ::2], alone.pairwise())
    assert index.knn(1).distances.max() < 0.05


def test_a_tile_that_is_mostly_missing_is_left_out_alone_and_counted(tmp_path, cli):
    scan = texture(1, 0, 128, 192)[..., 0] / np.float32(255)
    clean = Index.build(scan, "weibull", tile=64)
    scan[:64, 64:120] = scan[100, 5] = np.nan
    tifffile.imwrite(tmp_path / "scan.tif", scan)
    done = index_into(tmp_path / "i", tmp_path / "scan.tif", method="weibull", tile=64)
    index = Index.load(tmp_path / "i")
    assert (done.rows, done.left_out, done.skipped) == (5, 1, {}) and "1 tiles" in cli("info", tmp_path / "i").out
    assert [key.partition("#")[2] for key in index.keys] == ["0,0", "0,128", "64,0", "64,64", "64,128"]
    assert_close(index.features["scale"], clean.remove("0#0,64").features["scale"], 5e-3)
    assert index.search(tmp_path / "scan.tif", 5).to_html().count("<img") == 6


def test_a_black_and_white_16_bit_picture_has_no_missing_pixels(tmp_path):
    mask = texture(1)[..., 0] > 128
    Image.fromarray(mask * np.uint16(65535)).save(tmp_path / "a.png")
    assert_close(*(Index.build(source, "weibull").features["scale"] for source in (tmp_path, mask)))


def test_picked_bands_are_just_those():
    four = np.concatenate([PICTURES, PICTURES[..., :1] // 2], 3)
    assert_close(
        *(
            index.features["scale"]
            for index in (Index.build(four, "weibull", bands=(0, 1, 2)), Index.build(PICTURES, "weibull"))
        )
    )


def write_tiffs(folder, pictures):
    folder.mkdir(exist_ok=True)
    for number, picture in enumerate(pictures):
        tifffile.imwrite(folder / f"{number:03}.tif", picture)
    return folder


def test_a_dark_file_does_not_stop_the_same_command_from_running_again(tmp_path):
    pictures = list(np.repeat(DEPTHS["16 bits, smooth"](PICTURES), 3, 0))
    pictures[1], pictures[2] = pictures[1] // 20, pictures[2][:9] // 20
    folder = write_tiffs(tmp_path / "p", pictures)
    assert index_into(tmp_path / "i", folder, method="weibull").rows == 17
    Index.load(tmp_path / "i").remove("p/001.tif").save(tmp_path / "i")
    assert index_into(tmp_path / "i", folder).rows == 17


@pytest.mark.parametrize("top", [3500, 4095])
def test_bright_and_saturated_pictures_among_dark_ones_are_kept(top):
    wells = np.random.default_rng(0).integers(100, 180, (40, 64, 64)).astype(np.uint16)
    wells[7, :40] = top if top == 4095 else DEPTHS["12 bits, smooth"](PICTURES)[0, :40, :, 0].clip(0, top)
    assert len(Index.build(wells, "weibull")) == 40


def test_deep_files_that_the_sample_misses_get_a_stored_range(tmp_path):
    for number in range(128):
        Image.fromarray(PICTURES[number % 5, :32, :32]).save(tmp_path / f"{number:03}.png")
    tifffile.imwrite(tmp_path / "001b.tif", DEPTHS["12 bits, smooth"](PICTURES)[5])
    index = Index.build(tmp_path, "weibull")
    assert index.ranges == {"integer": (0, 4095)} and index.search(tmp_path / "001b.tif", 1).distances.item() < 1e-4


def test_each_picture_of_a_batch_is_checked():
    batch = np.repeat(DEPTHS["0 to 1, smooth"](PICTURES), 7, 0)
    index, holed = Index.build(batch[::7], "weibull"), batch.copy()
    holed[8, 5:15, 5:15] = -99
    masked = np.ma.masked_less(holed, 0)
    for queries in (holed, masked):
        assert index.search(queries, 1).distances.max() < 0.1
    batch[8] *= 255
    with pytest.raises(gpuret.ImageError, match=r"image 8.*--range"):
        index.search(batch)


def test_an_index_with_a_stated_range_checks_later_pictures_too(tmp_path):
    sixteen, twelve = (write_tiffs(tmp_path / f"{n}", DEPTHS[f"{n} bits, smooth"](PICTURES)) for n in (16, 12))
    index_into(tmp_path / "i", sixteen, method="weibull", value_range=(0, 65535))
    with pytest.raises(gpuret.ImageError, match=r"0:4095.*0:65535"):
        index_into(tmp_path / "i", twelve)
    assert index_into(tmp_path / "i", twelve, value_range=(0, 4095)).rows == 12
    assert Index.load(tmp_path / "i").pairwise()[:6, 6:].diagonal().max() < 1e-3


@pytest.mark.parametrize(
    ("dtype", "low", "high", "expected"),
    [
        (np.uint16, 0, 200, (0, 255)),
        (np.uint16, 100, 900, (0, 1023)),
        (np.uint16, 0, 4000, (0, 4095)),
        (np.int32, 0, 16000, (0, 16383)),
        (np.uint16, 0, 20000, (0, 65535)),
        (np.uint16, 30000, 30500, (30000, 30500)),
        (np.int16, -1000, 2000, (0, 4095)),
        (np.int16, -2000, 2000, (-2000, 2000)),
        (np.float32, 0, 0.9, (0, 1)),
        (np.float32, 0, 200, (0, 255)),
        (np.float64, -3, 3, (-3, 3)),
    ],
)
def test_the_range_is_the_one_that_the_rule_names(dtype, low, high, expected):
    pictures = np.random.default_rng(0).uniform(low, high, (6, 64, 64)).astype(dtype)
    (found,) = Index.build(pictures, "weibull").ranges.values()
    assert found == pytest.approx(expected, abs=0.01 * (high - low))


@pytest.mark.parametrize("tops", [(900, 4000), (4000, 900), (900, 5000), (5000, 900)])
def test_two_batches_of_one_camera_index_in_turn_as_they_do_together(tops, tmp_path):
    batches = [((PICTURES + NOISE).clip(0, 255) * top / 255).astype(np.uint16) for top in tops]
    folders = [write_tiffs(tmp_path / name, batch) for name, batch in zip("ab", batches)]
    for folder in folders:
        index_into(tmp_path / "i", folder, method="weibull")
    in_turn, together = Index.load(tmp_path / "i"), Index.build(folders, "weibull")
    assert in_turn.keys == together.keys and in_turn.knn(1).keys == together.knn(1).keys
    assert in_turn.search(list(np.concatenate(batches)), 1).indices.flatten().tolist() == list(range(12))


def saturated():
    """Twelve 12-bit pictures of one texture, the sixth with a blob at 65535."""
    pictures = np.stack([texture(1, seed, 128, 128)[..., 0] * np.uint16(12) + np.uint16(seed) for seed in range(12)])
    pictures[5, 40:88, 40:88] = 65535
    return pictures


def test_a_saturated_blob_is_seen_unless_it_is_named_as_no_data(tmp_path, cli):
    folder = write_tiffs(tmp_path / "p", saturated())
    index = Index.build(folder, "weibull")
    gaps = index.knn(1).distances.flatten()
    assert index.ranges == {"integer": (0, 4095)} and gaps.argmax() == 5 and gaps[5] > 20 * gaps.median()
    cli("index", folder, "--method", "weibull", "--no-data", 65535, "-o", tmp_path / "i")
    filled = Index.load(tmp_path / "i")
    assert filled.knn(1).distances[5] < gaps[5] / 20 and filled.search(folder / "005.tif", 1).distances.item() < 1e-4


@pytest.mark.parametrize(("dtype", "scale", "value"), [(np.uint8, 1, 0), (np.float32, 1 / 255, 0.1)])
def test_the_no_data_value_may_lie_inside_the_range(dtype, scale, value):
    clean = (texture(1, 0, 128, 128)[..., 0].clip(40) * scale).astype(dtype)
    holed = clean.copy()
    holed[:30, :30] = value
    seen, filled = (Index.build([clean, holed], "weibull", no_data=one).pairwise()[0, 1] for one in (None, value))
    assert filled < seen / 4


def test_a_stored_index_goes_on_filling_bright_strays(tmp_path):
    pictures = saturated()
    Index.build(pictures, "weibull", no_data=65535).save(tmp_path / "i")
    folder = Folder(tmp_path / "i")
    manifest = folder.manifest()
    del manifest.settings["no_data"], manifest.settings["bright_strays"]
    folder.manifest_path.write_bytes(manifest.encode())
    hits = Index.load(tmp_path / "i").search(pictures[5], 1)
    assert hits.indices.item() == 5 and hits.distances.item() < 1e-4


@pytest.mark.parametrize("first", ["a", "z"])
def test_masks_that_alternate_with_deep_pictures_do_not_hide_them_from_the_sample(first, tmp_path):
    for number in range(32):
        Image.fromarray(DEPTHS["12 bits, smooth"](PICTURES)[number % 6, ..., 0]).save(tmp_path / f"{number:02}m.png")
        Image.fromarray(PICTURES[0, ..., 0] > 128).save(tmp_path / f"{number:02}{first}.png")
    assert Index.build(tmp_path, "weibull").ranges == {"integer": (0, 4095)}


def test_deep_pictures_beyond_the_sample_are_scaled_by_their_own_values_with_a_warning(caplog):
    deep = DEPTHS["12 bits, smooth"](PICTURES)
    index = Index.build(iter([*np.repeat(PICTURES, 50, 0), *deep[3:5]]), "weibull")
    assert index.pairwise()[[150, 200], [300, 301]].max() < 0.01 and "as 2 of" in caplog.messages[0]
