"""--include and --exclude."""

import shutil
import tarfile

import pytest

import gpuret
from gpuret import Index, index_into


@pytest.fixture
def with_masks(folder):
    """A source whose own name would match, with masks beside its pictures, in a folder, and in an archive."""
    folder = folder.rename(folder.with_name("set_masks"))
    shutil.copy(folder / "kind0" / "0.png", folder / "kind0" / "0_MASK.png")
    shutil.copytree(folder / "kind1", folder / "kind2" / "masks")
    with tarfile.open(folder / "a.tar", "w") as archive:
        archive.add(folder / "kind0", "")
    return folder


@pytest.mark.parametrize(
    ("include", "exclude", "count"),
    [
        (None, None, 22),
        (None, "*_mask*", 20),
        (None, ["*_mask.png", "masks"], 16),
        (None, "kind2/masks/", 18),
        (None, "**/masks/**", 18),
        (None, "set_masks/kind2/*", 14),
        (None, "*.tar", 17),
        ("0*.png", None, 7),
        (["kind0", "kind1/*"], "*mask*", 8),
        ("a.tar", "[0-2].png", 2),
    ],
)
def test_patterns_choose_files_folders_and_members(with_masks, include, exclude, count):
    assert len(Index.build(with_masks, "weibull", include=include, exclude=exclude)) == count


def test_what_is_left_out_is_not_read_nor_pruned(with_masks, tmp_path, cli):
    index_into(tmp_path / "i", with_masks, method="weibull")
    (with_masks / "bad_mask.png").touch()
    assert "22 rows" in cli("index", with_masks, "--exclude", "*mask*", "--prune", "--strict", "-o", tmp_path / "i").err


def test_every_command_that_lists_sources_takes_them(with_masks, tmp_path, cli):
    patterns = ["--exclude", "*mask*", "--exclude", "*.tar"]
    assert "drop" not in cli("duplicates", with_masks, *patterns, "--format", "csv").out
    assert "12 " in cli("compare", with_masks, "--labels", "folder", "--methods", "wc", *patterns).err
    assert "pattern" in cli("index", with_masks, "--include", "*.tif", "-o", tmp_path / "i", status=1).err
    with pytest.raises(gpuret.UsageError, match="not a pattern"):
        Index.build(with_masks, "weibull", exclude="")
