"""The two files of a pretrained model: finding them in a folder or on the Hugging Face Hub, and identifying them.

No other file of a model is ever fetched or read, so neither its code nor a pickle can run.
"""

import hashlib
import json
import os
import re
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import xxhash

from gpuret.runtime.errors import GpuretError, require
from gpuret.runtime.progress import log

CONFIG, WEIGHTS = "config.json", "model.safetensors"
MODEL_TYPES = ("dinov2", "dinov2_with_registers")
_ARCHITECTURE = (
    *("model_type", "hidden_size", "num_hidden_layers", "num_attention_heads", "mlp_ratio", "hidden_act"),
    *("layer_norm_eps", "image_size", "patch_size", "num_channels", "qkv_bias", "use_swiglu_ffn", "use_mask_token"),
    "num_register_tokens",
)
"""All that is read from a configuration. Some of its other entries would make transformers fetch code."""
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?", re.ASCII)
_OFFLINE_ADVICE = f"or put its {CONFIG} and {WEIGHTS} in a folder and give that as the model: --set model=FOLDER"


@dataclass(frozen=True)
class Checkpoint:
    """A model's files. Two checkpoints are equal if their files are in the same place and have the same contents."""

    address: str
    """What finds these very files again: an absolute folder, or OWNER/NAME@COMMIT."""
    folder: Path
    digest: str
    """XXH3-128 of the weights' file, in hexadecimal."""

    @classmethod
    def find(cls, model: str) -> "Checkpoint":
        """In a folder, or else by OWNER/NAME[@REVISION], downloaded unless it is cached. Raises GpuretError."""
        if not find_spec("transformers"):
            raise GpuretError('this method needs transformers; install it, or gpuret with pip install ".[networks]"')
        if os.path.isdir(path := os.path.expanduser(model)):
            folder = Path(os.path.abspath(path))
            for name in (CONFIG, WEIGHTS):
                require((folder / name).is_file(), f"the model {model} has no {name}; save it with save_pretrained")
            address = str(folder)
        elif named := _HUB_NAME.fullmatch(model):
            folder = _hub_file(named[1], named[2], CONFIG).parent  # a snapshot's folder is named by its commit
            _architecture(folder)
            address = f"{named[1]}@{folder.name}"
            _hub_file(named[1], folder.name, WEIGHTS)
        else:
            raise GpuretError(f"the model {model!r} is neither a folder nor OWNER/NAME; give one with --set model=...")
        _architecture(folder)
        status = (folder / WEIGHTS).stat()
        return cls(address, folder, _digest(folder / WEIGHTS, status.st_size, status.st_mtime_ns, status.st_ctime_ns))

    @property
    def architecture(self) -> dict[str, Any]:
        """The entries of the configuration that shape the network."""
        return _architecture(self.folder)


def _architecture(folder: Path) -> dict[str, Any]:
    try:
        config = json.loads((folder / CONFIG).read_bytes())
        kind = config["model_type"]
    except (ValueError, KeyError, TypeError) as error:
        raise GpuretError(f"{folder / CONFIG} is not a model's configuration ({error!r}); fetch it again") from None
    require(kind in MODEL_TYPES, f"the model is a {kind!r}, not a DINOv2; index its vectors with gpuret import")
    return {name: config[name] for name in _ARCHITECTURE if name in config}


@lru_cache(maxsize=16)
def _digest(path: Path, *_status: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


def _hub_file(repository: str, revision: str | None, name: str) -> Path:
    """A file in the Hub's local cache. The network is used only if it is not there yet."""
    import huggingface_hub as hub
    from huggingface_hub.errors import HfHubHTTPError

    try:
        if isinstance(cached := hub.try_to_load_from_cache(repository, name, revision=revision), str):
            return Path(cached)
        # This fails at once without a network, where the download itself would try again and again.
        size = hub.get_hf_file_metadata(hub.hf_hub_url(repository, name, revision=revision)).size
        if name == WEIGHTS:
            log.info("downloading %s, %s MB", repository, (size or 0) // 10**6)
        return Path(hub.hf_hub_download(repository, name, revision=revision))
    except HfHubHTTPError as error:
        problem = f"the Hub answers {error.response.status_code} for its {name}; check the name and your access"
    except Exception as error:  # the library passes on the errors of its HTTP client, which varies by version
        problem = f"{type(error).__name__}: {str(error).partition('. ')[0].strip()}; connect to the network"
    raise GpuretError(f"the model {repository} cannot be downloaded: {problem}, {_OFFLINE_ADVICE}")
