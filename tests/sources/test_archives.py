"""Tar, zip, parquet and NumPy stacks, whole and damaged."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile
from contextlib import closing

import imagecodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuret.runtime.errors import ImageError
from gpuret.sources.archives import MemberReader, list_archive
from gpuret.sources.source import File

STACK = np.random.default_rng(0).integers(256, size=(12, 16, 20, 3), dtype=np.uint8)
PNGS = [imagecodecs.png_encode(picture) for picture in STACK]
FILES = {f"kind/{number}.png": data for number, data in enumerate(PNGS[:4])} | {"é" * 60 + ".png": PNGS[4]}


def tar(files, kind=tarfile.PAX_FORMAT):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", format=kind) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), 1.5
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def zipped(files, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, compression)
    return buffer.getvalue()


def parquet(**columns):
    pq.write_table(pa.table(columns), buffer := io.BytesIO(), row_group_size=3, write_page_checksum=True)
    return buffer.getvalue()


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def image_column(files):
    return [{"bytes": data, "path": name} for name, data in files.items()]


def unpack(path, data, order=1):
    """The archive's contents, and by name what reading each member gives or raises."""
    path.write_bytes(data)
    contents, found = list_archive(File(str(path))), {}
    with closing(MemberReader()) as reader:
        for name, locator, error in list(zip(contents.names, contents.locators, contents.errors, strict=True))[::order]:
            try:
                found[name] = ImageError(error) if error else reader.read(File(str(path)), locator)
            except ImageError as error:
                found[name] = error
    assert len(found) == len(contents.names)
    return contents, found


COMPRESSORS = {
    "a.tar": bytes,
    "a.TGZ": lambda data: gzip.compress(data, mtime=0),
    "a.tar.bz2": bz2.compress,
    "a.tar.xz": lzma.compress,
    "a.tar.zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "a.tar.lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
}
ARCHIVES = {name: compress(tar(FILES)) for name, compress in COMPRESSORS.items()} | {
    "gnu.tar": tar(FILES, tarfile.GNU_FORMAT),
    "a.zip": zipped(FILES),
    "stored.zip": zipped(FILES, zipfile.ZIP_STORED),
    "a.parquet": parquet(label=range(5), image=image_column(FILES)),
}


@pytest.mark.parametrize("name", ARCHIVES)
@pytest.mark.parametrize("order", [1, -1])
def test_members_read_in_any_order(name, order, tmp_path):
    contents, found = unpack(tmp_path / name, ARCHIVES[name], order)
    assert found == FILES and contents.names == list(FILES) and not contents.problem and not contents.passed_over
    assert bool(contents.runs) == (name in COMPRESSORS and name != "a.tar")


@pytest.mark.parametrize("name", COMPRESSORS)
def test_tars_joined_by_cat_keep_every_member(name, tmp_path):
    large = np.random.default_rng(0).bytes(200_000)
    parts = [{"a.png": PNGS[0], "b.png": large}, {"./a.png": PNGS[1]}, {"a.png": PNGS[2]}]
    streams = [COMPRESSORS[name](tar(files)) for files in parts]
    contents, found = unpack(tmp_path / name, b"".join(streams))
    assert found == {"a.png~1": PNGS[0], "b.png": large, "a.png~2": PNGS[1], "a.png": PNGS[2]} and not contents.problem
    assert unpack(tmp_path / name, streams[0] + b"?" + streams[1][1:])[0].problem


def test_joined_zips_are_reported(tmp_path):
    assert "joined" in unpack(tmp_path / "a.zip", zipped(FILES) + zipped({"z.png": PNGS[0]}))[0].problem


@pytest.mark.parametrize("name", ["a.tar", "gnu.tar"])
@pytest.mark.parametrize("filler", [b"\0", b"x"])
def test_a_damaged_tar_header_costs_one_member(name, filler, tmp_path):
    data = ARCHIVES[name]
    at = data.index(b"kind/1.png")
    contents, found = unpack(tmp_path / name, data[:at] + filler * 512 + data[at + 512 :])
    assert "damaged" in contents.problem and found == {key: FILES[key] for key in FILES if key != "kind/1.png"}


def test_a_tar_cut_between_members_is_reported(tmp_path):
    for size in range(0, ARCHIVES["a.tar"].index(PNGS[4]) + len(PNGS[4]) + 512, 512):
        assert "truncated" in unpack(tmp_path / "a.tar", ARCHIVES["a.tar"][:size])[0].problem


def differing_bytes(actual, expected):
    actual, expected = (np.frombuffer(bytes(value), np.uint8) for value in (actual, expected))
    return (actual != expected).sum() if len(actual) == len(expected) else len(expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [*ARCHIVES, "a.npy"])
@settings(max_examples=120)
@given(random=st.randoms(use_true_random=True), cut=st.booleans())
def test_an_archive_cut_or_damaged_at_any_byte_gives_its_members_or_a_problem(name, tmp_path_factory, random, cut):
    data = bytearray(ARCHIVES.get(name) or npy(STACK[:5]))
    at = random.choice([random.randrange(len(data)), random.randrange(128), len(data) - 1 - random.randrange(600)])
    data[at:] = b"" if cut else bytes([data[at] ^ random.randrange(1, 256)]) + data[at + 1 :]
    contents, found = unpack(tmp_path_factory.getbasetemp() / name, data)
    if contents.problem or contents.passed_over or any(isinstance(value, ImageError) for value in found.values()):
        return
    # Without a checksum, the damaged byte itself is for the picture's decoder to find.
    expected = STACK[:5] if name == "a.npy" else PNGS[:5]
    assert len(found) == 5
    if cut or not name.endswith((".zst", ".lz4")):  # where one byte may be copied to many places
        unchecked = not cut and name.endswith((".tar", ".npy"))
        assert sum(map(differing_bytes, found.values(), expected)) <= unchecked


@pytest.mark.parametrize(("name", "pack"), [("a.tar", tar), ("a.zip", zipped)])
def test_junk_is_passed_over_and_other_members_are_counted(name, pack, tmp_path):
    junk = [
        "__MACOSX/a.png",
        "x/._a.png",
        "x/@eaDir/a.png/b.jpg",
        "#recycle/a.png",
        "@Recycle/a.png",
        "$Recycle.Bin/a.gif",
    ]
    others = ["a.cls", "b.CLS", "README", "inner.zip"]
    contents, found = unpack(tmp_path / name, pack(dict.fromkeys([*junk, *others, "a.png", "b.NEF"], PNGS[0])))
    assert list(found) == ["a.png", "b.NEF"] and "camera raw" in str(found["b.NEF"]) and not contents.problem
    assert contents.passed_over == {".cls": 2, "": 1, ".zip": 1}


def test_zips_from_other_systems(tmp_path):
    data = zipped({"dir\\XX.png": PNGS[0], "dir/": b""}).replace(b"XX.png", "é.png".encode())
    contents, found = unpack(tmp_path / "a.zip", data)
    assert found == {"dir/é.png": PNGS[0]} and not contents.passed_over
    locked = bytearray(zipped({"a.png": PNGS[0]}))
    locked[locked.index(b"PK\1\2") + 8] |= 1
    assert "encrypted" in str(unpack(tmp_path / "a.zip", locked)[1]["a.png"])


def test_a_missing_archive_is_a_problem_to_list_and_an_error_to_read(tmp_path):
    assert list_archive(File(str(tmp_path / "a.tar"))).problem == "No such file or directory"
    with pytest.raises(ImageError, match="No such file"):
        MemberReader().read(File(str(tmp_path / "a.tar")), (0, 1))


NAMELESS = [{"bytes": data, "path": None} for data in PNGS]


@pytest.mark.parametrize(
    "columns",
    [
        {"image": NAMELESS},
        {"image": pa.array(NAMELESS, pa.struct({"bytes": pa.binary(), "path": pa.string()}))},
        {"digest": [b"1234"] * 12, "photo": pa.array(PNGS, pa.large_binary())},
        {"images": [NAMELESS[:5], [], None, NAMELESS[5:6], NAMELESS[6:]]},
        {"mask": NAMELESS[::-1], "image": NAMELESS},
    ],
    ids=["untyped paths", "null paths", "plain bytes", "lists", "beside masks"],
)
def test_parquet_rows_without_names_sort_in_their_order(columns, tmp_path):
    contents, found = unpack(tmp_path / "a.parquet", parquet(**columns))
    assert [found[name] for name in sorted(found)] == PNGS and not contents.problem
    assert contents.passed_over == ({"column mask": 12} if "mask" in columns else {})


def test_a_parquet_row_without_a_picture_is_reported(tmp_path):
    _, found = unpack(tmp_path / "a.parquet", parquet(image=image_column({"a.png": None, "b.png": PNGS[0]})))
    assert "only its path" in str(found["a.png"]) and found["b.png"] == PNGS[0]


def test_a_parquet_row_group_is_streamed(tmp_path):
    random, path = np.random.default_rng(0), tmp_path / "a.parquet"
    table = pa.table({"image": [PNGS[0] + random.bytes(1 << 16) for _ in range(256)]})
    pq.write_table(table, path, write_batch_size=8, compression="none")
    before, most = pa.total_allocated_bytes(), 0
    with closing(MemberReader()) as reader:
        for member in list_archive(File(str(path))).locators:
            assert reader.read(File(str(path)), member).startswith(PNGS[0])
            most = max(most, pa.total_allocated_bytes() - before)
    assert 0 < most < path.stat().st_size / 2


CUBES = np.tile(STACK[:2, :, :16], 8)


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (STACK, STACK),
        (STACK.transpose(0, 3, 1, 2), STACK),
        (np.asfortranarray(STACK), STACK),
        (STACK[..., 0].astype(">f4"), STACK[..., 0]),
        (STACK[:, None, :, :, 0] > 99, (STACK[..., :1] > 99) * 255),
        (STACK[0], STACK[:1]),
        (STACK[0].transpose(2, 0, 1), STACK[:1]),
        (CUBES, CUBES),
        (CUBES.transpose(0, 3, 1, 2), CUBES),
    ],
    ids=range(9),
)
def test_a_numpy_stack_in_any_layout(stored, expected, tmp_path):
    contents, found = unpack(tmp_path / "a.npy", npy(stored))
    assert np.array_equal([found[name] for name in sorted(found)], expected) and not contents.problem
    assert all(picture.dtype.isnative for picture in found.values())


class Unpicklable:
    def __reduce__(self):
        return pytest.fail, ("the array was unpickled",)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.npy", npy(np.zeros((40, 40), np.float32))),
        ("a.npy", npy(np.arange(40))),
        ("a.npy", npy(np.zeros((20, 64, 7, 7)))),
        ("a.npy", npy(np.full((16, 16, 16), Unpicklable()))),
        ("a.parquet", parquet(path=list(FILES), label=range(5), embedding=[[0.5, 1.5]] * 5)),
        ("a.parquet", parquet(audio=image_column({"a.wav": b"RIFF....WAVE"}))),
    ],
    ids=range(6),
)
def test_a_table_without_pictures_is_passed_over(name, data, tmp_path):
    contents, found = unpack(tmp_path / name, data)
    assert not found and not contents.problem and contents.passed_over == {name[1:]: 1}
