"""The manifest: the one file that says what an index holds. docs/format.md describes it."""

import json
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import xxhash
from msgspec import Meta, Struct, field

from gpuret.decode.rules import Range
from gpuret.runtime.errors import StoreError, UsageError
from gpuret.store.settings import Settings

FORMAT, VERSION = "gpuret-index", 2
MAX_BYTES = 64 << 20
_OPTIONAL = ("unfinished_sources", "mounts")  # left out if empty, since earlier releases refuse them
_EARLIER_RULES = {"bright_strays": True}  # what a manifest means by not naming them
SHARD_NAME = r"^[0-9a-f]{16}\.safetensors\Z"


def token() -> str:
    """16 random hexadecimal digits."""
    return secrets.token_hex(8)


def checksum(data: bytes | memoryview) -> str:
    """XXH3-64 in hexadecimal."""
    return xxhash.xxh3_64_hexdigest(data)


class Blob(Struct, frozen=True, forbid_unknown_fields=True):
    """An immutable safetensors file in the index's folder."""

    file: Annotated[str, Meta(pattern=SHARD_NAME)]
    size: int
    checksum: str


class Shard(Blob, frozen=True):
    """One change, and the features of the rows that it adds."""

    change_checksum: str
    """Covers the change alone, so that it can be read without the features."""
    rows: Annotated[int, Meta(ge=0)] | None = None
    """The slots that it holds. A format 1 manifest does not say."""
    version: Literal[1, 2] = 1


def shard_finder(shards: list[Shard]) -> Callable[[np.ndarray], np.ndarray]:
    """A function from slots (K,) to the numbers (K,) of the shards in which they lie."""
    ends = np.cumsum([shard.rows or 0 for shard in shards])
    return lambda slots: np.searchsorted(ends, slots, "right")


class Table(Blob, frozen=True):
    """The sum of the first `shards` changes, so that opening the index need not replay them."""

    shards: int


class Vectors(Blob, frozen=True):
    """The calibrated features of the next `rows` slots."""

    rows: int


class Calibration(Blob, frozen=True):
    """The tensors of a calibrated method's map, and the features that it has given."""

    rows: int
    """The index's size when it was calibrated."""
    version: int
    """The method's `calibration_version` at that time."""
    vectors: tuple[Vectors, ...] = ()


class Manifest(Struct, forbid_unknown_fields=True):
    """An index's settings and files. docs/format.md describes each field."""

    settings: dict[str, Any]
    ranges: dict[str, Range] = {}
    whites: dict[str, list[float]] = {}
    has_stated_ranges: bool = False
    ranges_checked: bool = False
    sources: dict[str, str] = {}
    identity: str = field(default_factory=token)
    revision: str = field(default_factory=token)
    compacted_from: str | None = None
    epoch: int = 0
    unfinished: bool = False
    unfinished_sources: list[str] = []
    mounts: dict[str, int] = {}
    churn: int = 0
    shards: list[Shard] = []
    table: Table | None = None
    calibration: Calibration | None = None

    def parsed_settings(self) -> Settings:
        """`settings` as objects. Raises UsageError if this version does not know them."""
        return Settings.from_values(self.settings, stored=True)

    @property
    def is_complete(self) -> bool:
        """Whether no job has left anything undone."""
        return not (self.unfinished or self.unfinished_sources)

    def leave_unfinished(self, names: list[str]) -> None:
        """Shorten `unfinished_sources`. Once none is left, nor is a stopped job."""
        if self.unfinished_sources and not names:
            self.unfinished = self.ranges_checked = False
        self.unfinished_sources = names

    def blobs(self) -> list[Blob]:
        """Every file that the manifest names."""
        calibration = [self.calibration, *self.calibration.vectors] if self.calibration else []
        return [*self.shards, *([self.table] if self.table else []), *calibration]

    def encode(self) -> bytes:
        """The bytes of manifest.json."""
        body = {"format": FORMAT, "version": VERSION, **msgspec.to_builtins(self)}
        body = {name: value for name, value in body.items() if value or name not in _OPTIONAL}
        data = json.dumps(body | {"checksum": _body_checksum(body)}, indent=1).encode()
        if len(data) > MAX_BYTES:
            raise StoreError("the manifest would pass its limit of 64 MiB; run gpuret compact")
        return data


def _body_checksum(body: dict[str, Any]) -> str:
    return checksum(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())


def read_manifest(path: Path) -> Manifest:
    """A manifest of any format version, in today's form. Raises StoreError."""
    if path.stat().st_size > MAX_BYTES:
        raise StoreError(f"{path} is over the limit of 64 MiB for a manifest; it is not one of gpuret's")
    try:
        body = json.loads(path.read_bytes())
        if not isinstance(body, dict) or body.get("format") != FORMAT:
            raise StoreError(f"{path} is not a gpuret manifest; choose another folder")
        if body.get("version") not in (1, VERSION):
            raise StoreError(f"{path} has format version {body.get('version')}, not {VERSION}; upgrade gpuret")
        if body.pop("checksum", None) != _body_checksum(body):
            raise ValueError("its checksum does not match")
        del body["format"]
        if body.pop("version") == 1:
            # Its calibration is made again from the statistics, which its shards hold.
            body |= {"settings": body["settings"] | {"pages": "first"}, "calibration": None}
        settings = body["settings"] = _EARLIER_RULES | body["settings"]
        settings.setdefault("edges", bool(settings.get("stride") or not settings.get("tile")))  # a stride implied it
        manifest = msgspec.convert(body, Manifest)
        manifest.parsed_settings()
    except UsageError as error:
        raise StoreError(f"{path} has settings unknown to this version ({error}); upgrade gpuret") from None
    except (ValueError, KeyError, TypeError, RecursionError, msgspec.ValidationError) as error:
        raise StoreError(f"{path} is damaged ({error}); restore it from a copy, or index again") from None
    return manifest
