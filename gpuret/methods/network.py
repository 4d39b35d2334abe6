"""A DINOv2 network from transformers, loaded once for each device."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from gpuret.kernels.products import product
from gpuret.methods.checkpoint import WEIGHTS, Checkpoint
from gpuret.runtime.errors import GpuretError

_LOADING = threading.Lock()


class Network:
    """Several threads may call one at once."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        self._model, self.dtype = _load(checkpoint).to(device, dtype), dtype
        # Of the last layer only the class token is used. Its result is then added to all tokens, which does no harm.
        self._model.encoder.layer[-1].mlp.register_forward_pre_hook(lambda _, inputs: inputs[0][:, :1])
        if device.type == "cpu":
            for layer in self._model.modules():
                if type(layer) is torch.nn.Linear:
                    layer.forward = partial(product, y=layer.weight, bias=layer.bias)  # type: ignore[method-assign]

    def bytes_each(self, side: int) -> int:
        """About how much memory the activations of one picture take."""
        config = self._model.config
        return int(16 * (side // config.patch_size) ** 2 * config.hidden_size * self.dtype.itemsize)

    def __call__(self, pixels: Tensor) -> Tensor:
        """Normalised pixels (B, 3, H, W) -> the class token of the last layer, (B, D) in float32."""
        return self._model(pixel_values=pixels.to(self.dtype)).pooler_output.float()


def network(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> Network:
    """The network on a device. The two used last stay loaded. Raises GpuretError if the files do not make one."""
    with _LOADING:
        return _kept(checkpoint, device, dtype)


_kept = lru_cache(maxsize=2)(Network)


def _load(checkpoint: Checkpoint) -> Any:
    from transformers import MODEL_MAPPING, AutoConfig

    try:
        config = AutoConfig.for_model(**checkpoint.architecture)
        weights = safetensors.torch.load_file(checkpoint.folder / WEIGHTS)
        with _quiet():
            model, report = MODEL_MAPPING[type(config)].from_pretrained(
                None,
                config=config,
                state_dict={name: value.float().clone() for name, value in weights.items()},  # not the file's mapping
                dtype=torch.float32,
                attn_implementation="sdpa",
                output_loading_info=True,
            )
    except Exception as error:  # safetensors, the configuration's checks and the loader each have their own types
        reason = str(error).strip().partition("\n")[0]
        raise GpuretError(f"the model {checkpoint.address} cannot be loaded ({reason:.200}); fetch it again") from error
    if missing := sorted(report["missing_keys"]):  # transformers would leave these random
        raise GpuretError(f"the model {checkpoint.address} has no weights for {missing[0]}; give a whole DINOv2")
    return model.eval().requires_grad_(False)


@contextmanager
def _quiet() -> Iterator[None]:
    """Without the loader's progress bar and report, which would be printed before every search."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    hook = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
