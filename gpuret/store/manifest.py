"""The manifest: the one file that says what an index holds. docs/format.md describes it."""

import json
import secrets
from pathlib import Path
from typing import Annotated, Any

import msgspec
import xxhash
from msgspec import Meta, Struct, field

from gpuret.ingest.rules import Range
from gpuret.runtime.errors import StoreError, UsageError
from gpuret.store.settings import Settings

FORMAT, VERSION = "gpuret-index", 1
MAX_BYTES = 64 << 20
SHARD_NAME = r"^[0-9a-f]{16}\.safetensors\Z"


def token() -> str:
    return secrets.token_hex(8)


def checksum(data: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)


class Blob(Struct, frozen=True, forbid_unknown_fields=True):
    file: Annotated[str, Meta(pattern=SHARD_NAME)]
    size: int
    checksum: str


class Shard(Blob, frozen=True):
    change_checksum: str
    """Covers the record of pictures alone, so that it can be read without the features."""


class Calibration(Blob, frozen=True):
    rows: int
    """The index's size when it was calibrated."""
    churn: int
    """The catalog's count of added and removed rows at that time."""


class Manifest(Struct, forbid_unknown_fields=True):
    settings: dict[str, Any]
    ranges: dict[str, Range] = {}
    sources: dict[str, str] = {}
    identity: str = field(default_factory=token)
    revision: str = field(default_factory=token)
    epoch: int = 0
    """Numbers the jobs that added rows."""
    unfinished: bool = False
    shards: list[Shard] = []
    calibration: Calibration | None = None

    def parsed_settings(self) -> Settings:
        return Settings.from_values(self.settings)

    def encode(self) -> bytes:
        body = {"format": FORMAT, "version": VERSION, **msgspec.to_builtins(self)}
        data = json.dumps(body | {"checksum": _body_checksum(body)}, indent=1).encode()
        if len(data) > MAX_BYTES:
            raise StoreError("the manifest would pass its limit of 64 MiB; run gpuret compact")
        return data


def _body_checksum(body: dict[str, Any]) -> str:
    return checksum(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())


def read_manifest(path: Path) -> Manifest:
    if path.stat().st_size > MAX_BYTES:
        raise StoreError(f"{path} is over the limit of 64 MiB for a manifest; it is not one of gpuret's")
    try:
        body = json.loads(path.read_bytes())
        if not isinstance(body, dict) or body.get("format") != FORMAT:
            raise StoreError(f"{path} is not a gpuret manifest; choose another folder")
        if body.get("version") != VERSION:
            raise StoreError(f"{path} has format version {body.get('version')}, not {VERSION}; upgrade gpuret")
        if body.pop("checksum", None) != _body_checksum(body):
            raise ValueError("its checksum does not match")
        del body["format"], body["version"]
        manifest = msgspec.convert(body, Manifest)
        manifest.parsed_settings()
    except UsageError as error:
        raise StoreError(f"{path} has settings unknown to this version ({error}); upgrade gpuret") from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise StoreError(f"{path} is damaged ({error}); restore it from a copy, or index again") from None
    return manifest
