"""The labels that archives hold for their own pictures, which are named as they are in an index."""

import tarfile
from collections import Counter, defaultdict
from typing import TYPE_CHECKING

from gpuret.runtime.errors import GpuretError
from gpuret.sources import storage
from gpuret.sources.archives import ARCHIVE_SUFFIXES, Contents
from gpuret.sources.archives.contents import plain_name
from gpuret.sources.archives.streams import plain_stream
from gpuret.sources.other_files import HEAD_BYTES, refuse_other_kind

if TYPE_CHECKING:
    import pyarrow as pa

TAR_SUFFIXES = tuple(suffix for suffix in ARCHIVE_SUFFIXES if suffix.startswith(".t"))
_MAX_LABEL_BYTES = 1 << 16
_TEXTS_TO_LOOK_AT = 5


def labelled_files(folder: str) -> list[str]:
    """The tar and parquet files below a folder. Raises GpuretError if there are none."""
    files = storage.files_below(folder)
    if found := [path for path in files if storage.suffix_name(path).endswith((*TAR_SUFFIXES, ".parquet"))]:
        return found
    for path in [path for path in files if storage.suffix_name(path).endswith(".txt")][:_TEXTS_TO_LOOK_AT]:
        with storage.open_file(path) as file:
            refuse_other_kind(path, file.read(HEAD_BYTES), "a list")
    raise GpuretError(
        f"{folder} has no tar or parquet files; name a file of labels, or the word folder for its folders"
    )


def tar_labels(path: str) -> list[tuple[str, str]]:
    """The pictures of a WebDataset shard that have a .cls member, each with that member's text."""
    contents, texts = Contents(), defaultdict(list)
    with storage.open_file(path) as file:
        try:
            archive = tarfile.TarFile(fileobj=(stream := plain_stream(file)), ignore_zeros=True)
            for member in (member for member in archive if member.isreg()):
                stem, _, suffix = plain_name(member.name).rpartition(".")
                if suffix.lower() == "cls" and not stem.rpartition("/")[2].startswith("._"):
                    stream.seek(member.offset_data)
                    texts[stem].append(stream.read(min(member.size, _MAX_LABEL_BYTES)).decode("utf-8-sig"))
                else:
                    contents.add_file(member.name, member.size, (0, 0))
        except Exception as error:  # the libraries report damage with every kind of exception
            if isinstance(error, GpuretError) or getattr(error, "errno", None):
                raise
            raise GpuretError(f"{path} cannot be read as a tar file ({error}); copy or write it again") from None
    if not texts:
        raise GpuretError(f"{path} has no .cls members; give the labels as a CSV file with the columns path and label")
    labels, repeats = [], Counter[str]()
    for name in contents.names:
        stem = name
        while stem and stem not in texts:  # 0.left.png belongs to 0.cls
            stem = stem.rpartition(".")[0]
        labels.append("".join(texts.get(stem, [])[repeats[name] :][:1]))
        repeats[name] += 1
    contents.number_repeats()
    return list(zip(contents.names, labels))


def parquet_members(path: str) -> "tuple[list[str], pa.Table] | None":
    """The name of each row's picture, and the other columns. None if the file holds no encoded pictures."""
    from gpuret.sources.archives.parquet import list_members
    from gpuret.sources.columns import has_pictures, open_parquet, parquet_columns

    with storage.open_file(path) as file:
        if not has_pictures(path, file):
            return None
        with open_parquet(path, file):
            list_members(file, contents := Contents())
        table = parquet_columns(path, file)
    contents.number_repeats()
    if len(contents.names) != len(table) and table.num_columns:
        raise GpuretError(f"{path} has rows with several pictures; give a CSV file with the columns key and label")
    return contents.names, table.select([i for i, name in enumerate(table.column_names) if not name.endswith(".path")])
