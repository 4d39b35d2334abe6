"""A tiny DINOv2 with random weights, and the real one where it can be had."""

import pytest
import torch

import gpuret


def save_tiny_model(folder, seed=0, kind="dinov2"):
    from transformers import AutoConfig, AutoModel

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 70, "patch_size": 14}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = AutoModel.from_config(AutoConfig.for_model(kind, initializer_range=0.1, **sizes))
        for parameter in model.parameters():  # biases and scales start as constants, which would hide mistakes
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return str(folder)


def real_model():
    try:
        return gpuret.DINOv2().pinned().model
    except gpuret.GpuretError as error:
        pytest.skip(str(error))


def by_transformers(model, pictures, **processing):
    """Unit vectors as the model card gives them."""
    from transformers import AutoModel, BitImageProcessorPil

    settings = {"size": {"shortest_edge": 256}, "image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    inputs = BitImageProcessorPil(**settings | processing)(pictures, return_tensors="pt")
    with torch.no_grad():
        return torch.nn.functional.normalize(AutoModel.from_pretrained(model)(**inputs).pooler_output)
