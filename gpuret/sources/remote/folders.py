"""Which URLs are folders, and what lies below them."""

from collections.abc import Sequence

from gpuret.runtime.errors import GpuretError
from gpuret.sources import urls
from gpuret.sources.remote import RemoteFile, new_client

MAX_DEPTH, MAX_FOLDERS = 64, 1_000_000


def are_folders(given: Sequence[str]) -> list[bool | OSError]:
    """For each URL what its store answers, or why it does not."""
    return list(new_client().each(map(RemoteFile, given), lambda store, file: store.is_folder(file.url)))


def files_below(folder: str) -> tuple[dict[str, RemoteFile], list[str]]:
    """By their sorted names, the files below a URL; and the names of the folders that seem to be empty.

    Hidden files and folders are left out. Raises GpuretError unless every folder could be listed.
    """
    client, files, empty = new_client(), dict[str, RemoteFile](), list[str]()
    level, count = [""], 0
    for _ in range(MAX_DEPTH):
        folders = [RemoteFile(urls.join(folder, name.rstrip("/")) + "/", is_vital=True) for name in level]
        deeper = []
        for start, one, found in zip(level, folders, client.each(folders, lambda store, x: store.entries(x.url))):
            if isinstance(found, OSError):
                raise GpuretError(f"{one.url} cannot be listed ({found.strerror}); check the URL, and your access")
            empty += [] if found else [start.rstrip("/")]
            visible = {start + name: file for name, file in found.items() if "/." not in f"/{name}"}
            files |= {name: file for name, file in visible.items() if file}
            deeper += [f"{name}/" for name, file in visible.items() if not file]
        if not (level := deeper):
            return dict(sorted(files.items())), empty
        if (count := count + len(level)) > MAX_FOLDERS:
            break
    raise GpuretError(f"{folder} is over the limit of {MAX_FOLDERS:,} folders, {MAX_DEPTH} deep; give a list of URLs")
