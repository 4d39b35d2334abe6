"""The dinov2 and hybrid methods."""

import json
import os
import pickle
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

import gpuret
from gpuret import GpuretError, Index
from tests.networks import by_transformers, real_model, save_tiny_model
from tests.pictures import assert_close, texture, textures

both_methods = pytest.mark.parametrize("method", ["dinov2", "hybrid"])


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


def vectors(images, method="dinov2", **settings):
    return Index.build(images, method, **settings).features["vector"]


def mixed_sizes():
    sizes = [(64, 64), (64, 64), (224, 224), (257, 389), (601, 300), (40, 150), (14, 14)]
    return [Image.fromarray(texture(kind, 0, *size)) for kind, size in enumerate(sizes)]


@pytest.mark.parametrize("kind", ["dinov2", "dinov2_with_registers"])
@pytest.mark.parametrize("crop", [True, False])
def test_vectors_are_those_of_transformers(kind, crop, tmp_path, device):
    model, pictures = save_tiny_model(tmp_path, kind=kind), mixed_sizes()
    whole = {} if crop else {"size": {"height": 224, "width": 224}, "do_center_crop": False}
    actual = vectors(pictures, model=model, crop=crop, device=device, precision="float32")
    assert_close(actual, by_transformers(model, pictures, **whole), 2e-3)


@pytest.mark.slow
def test_the_real_model_agrees_with_transformers(device):
    pytest.importorskip("skimage")
    from skimage import data

    model, pictures = real_model(), list(map(Image.fromarray, (data.chelsea(), data.coffee(), data.brick())))
    expected = by_transformers(model.partition("@")[0], [picture.convert("RGB") for picture in pictures])
    assert (vectors(pictures, crop=True, device=device).cpu() - expected).norm(dim=1).max() < (
        0.003 if device.type == "cpu" else 0.02
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tile", "labels", "figure", "least"),
    [("vistex40", 128, "source", "retrieval_rate", 99), ("kth_tips_gray", None, "folder", "precision_at_10", 98.5)],
)
def test_hybrid_on_real_textures(data, name, tile, labels, figure, least):
    index = Index.build(data / name, "hybrid", tile=tile, model=real_model())
    assert getattr(gpuret.evaluate(index, labels), figure) >= least


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_half_precision_gives_nearly_the_same_float32_vectors(tiny, precision):
    actual, expected = (vectors(textures(2, 1), model=tiny, precision=one) for one in (precision, "float32"))
    assert actual.dtype == torch.float32 and 0 < (actual - expected).abs().max() < 0.03


@both_methods
def test_results_do_not_depend_on_batches_workers_or_torch_settings(method, tiny, folder):
    expected = vectors(folder, method, model=tiny, device="cpu")
    assert_close(vectors(folder, method, model=tiny, device="cpu", memory="1M", workers=1), expected, 1e-3)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"), torch.device("meta"), torch.inference_mode():
            actual = vectors(
                folder, method, model=shutil.copytree(tiny, folder.parent / "copy").as_posix(), device="cpu"
            )
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(actual, expected, 1e-4)


def test_loading_leaves_the_random_state_and_the_terminal_alone(tmp_path, capfd):
    model = save_tiny_model(tmp_path, 5)
    capfd.readouterr()
    state = torch.get_rng_state()
    vectors(textures(2, 1), model=model)
    assert torch.equal(state, torch.get_rng_state()) and capfd.readouterr() == ("", "")


@pytest.mark.parametrize("rules", [{}, {"gray": True}, {"max_area": 512 * 512}])
def test_hybrid_is_the_two_vectors_side_by_side(tiny, rules):
    pictures = [*textures(), texture(5, 0, 600, 1100)]
    parts = vectors(pictures, model=tiny, **rules), 0.8 * vectors(pictures, "signature", dims=16, **rules)
    assert_close(vectors(pictures, "hybrid", model=tiny, balance=0.8, dims=16, **rules), torch.cat(parts, 1), 1e-4)


def test_hybrid_is_the_two_vectors_of_a_picture_in_several_parts(tiny):
    pictures = [*textures(2, 2), np.tile(texture(5, 0, 700, 1100), (3, 2, 1))]
    parts = vectors(pictures, model=tiny, gray=True), 0.55 * vectors(pictures, "signature", gray=True)
    assert_close(vectors(pictures, "hybrid", model=tiny, gray=True), torch.cat(parts, 1), 1e-4)


@both_methods
def test_the_network_sees_all_of_a_picture_unless_it_is_cropped(method, tiny):
    picture = texture(1, 0, 100, 400)
    painted = picture.copy()
    painted[:, -80:] = 255
    whole, cropped = (vectors([picture, painted], method, model=tiny, **how)[:, :32] for how in ({}, {"crop": True}))
    assert torch.dist(*cropped) < 1e-5 and torch.dist(*whole) > 0.05


@both_methods
@pytest.mark.parametrize("crop", [True, False])
def test_a_very_large_picture_is_seen_shrunk_whatever_its_form(method, crop, tiny):
    large = np.asarray(Image.fromarray(texture(3, 0, 30, 50)).resize((1500, 900), Image.Resampling.BICUBIC))
    holed = large / np.float32(255)
    holed[5, 5] = np.nan
    forms = [large, large.astype(np.uint16) * 257, holed, torch.tensor(large).permute(2, 0, 1), np.stack([large] * 2)]
    settings = {"model": tiny, "crop": crop}
    expected, other = vectors([large, large[::-1]], **settings)
    actual = vectors(forms, method, max_area=512 * 512, **settings)[:, :32]
    assert (actual - expected).norm(dim=1).max() < 0.2 * (other - expected).norm()


@pytest.mark.parametrize("crop", [True, False])
def test_a_very_long_picture_is_described(tiny, crop):
    assert_close(vectors([texture(1, 0, 16, 9000), texture(1, 0, 9000, 16)], model=tiny, crop=crop).norm(dim=1), [1, 1])


@both_methods
def test_an_index_records_its_weights_and_refuses_others(method, folder, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tiny_model("2024")
    query, command = folder / "kind1" / "0.png", ["index", folder, "-o", "i", "--method", method, "--set"]
    cli(*command, "model=2024")
    first = Index.load("i")
    assert first.method.model == str(tmp_path / "2024") and first.method.weights in cli("info", "i").out
    assert "12 unchanged" in cli(*command, "model=2024").err
    other = save_tiny_model("other", 1)
    assert "has others" in cli(*command, "model=other", status=1).err
    second = Index.build(folder, method, model=other)
    for refused in (first.merge, first.pairwise):
        with pytest.raises(GpuretError, match="weights="):
            refused(second)
    with pytest.raises(GpuretError, match="weights="):
        gpuret.index_into("i", folder, method=type(first.method)(model=other))

    os.rename("2024", "moved")
    assert "--set model=" in cli("search", "i", query, status=1).err
    os.rename("other", "2024")
    assert "has others" in cli("search", "i", query, status=1).err
    cli("search", "i", "--key", first.keys[0])  # which needs no weights
    cli(*command, "model=moved")
    assert pickle.loads(pickle.dumps(Index.load("i"))).search(query, 1).keys == [["pictures/kind1/0.png"]]


def test_nothing_but_the_architecture_and_weights_is_read(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    (model / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    extra = {"auto_map": {"AutoConfig": "custom.C", "AutoModel": "custom.M"}, "quantization_config": {"a": 1}}
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | extra))
    assert_close(vectors(textures(2, 1), model=str(model)), vectors(textures(2, 1), model=tiny), 1e-6)
    assert not (tmp_path / "ran").exists()


def _edit_weights(model, edit):
    weights = {name: x.clone() for name, x in safetensors.torch.load_file(model / "model.safetensors").items()}
    edit(weights)
    safetensors.torch.save_file(weights, model / "model.safetensors")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda model: (model / "model.safetensors").rename(model / "pytorch_model.bin"), "no model.safetensors"),
        (lambda model: (model / "model.safetensors").write_bytes(b"version https://git-lfs"), "cannot be loaded"),
        (lambda model: (model / "config.json").write_text("<html>"), "not a model's configuration"),
        (lambda model: (model / "config.json").write_text('{"model_type": "bert"}'), "'bert', not a DINOv2"),
        (lambda model: (model / "config.json").write_text('{"model_type": "dinov2"}'), "cannot be loaded"),
        (lambda model: _edit_weights(model, lambda w: w.pop("layernorm.bias")), "no weights for layernorm.bias"),
        (lambda model: _edit_weights(model, lambda w: w["layernorm.bias"].fill_(torch.inf)), "NaN or infinity for"),
        (shutil.rmtree, "neither a folder nor"),
    ],
)
def test_a_bad_model_is_one_line_and_leaves_no_index(spoil, message, tiny, folder, tmp_path, capsys):
    from gpuret.cli import run

    spoil(model := shutil.copytree(tiny, tmp_path / "model"))
    assert run(["index", str(folder), "-o", str(tmp_path / "i"), "--method", "dinov2", "--set", f"model={model}"])
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 2 and message in lines[1] and not (tmp_path / "i").exists()


def test_without_the_extra_one_line_says_so_and_stored_rows_still_serve(tiny, folder, tmp_path, cli, monkeypatch):
    cli("index", folder, "-o", tmp_path / "i", "--method", "dinov2", "--set", f"model={tiny}")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert '".[networks]"' in cli("index", folder, "-o", tmp_path / "j", "--method", "hybrid", status=1).err
    assert '".[networks]"' in cli("search", tmp_path / "i", folder / "kind0" / "0.png", status=1).err
    cli("knn", tmp_path / "i", "-k", 2, "-o", tmp_path / "graph.npz")
    cli("cluster", tmp_path / "i")


def test_without_the_network_one_line_says_so(folder, tmp_path):
    with socket.socket() as closed:  # bound but not listening, so it refuses
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HUB_CACHE": str(tmp_path / "cache")}
        command = [sys.executable, "-m", "gpuret", "index", folder, "-o", tmp_path / "i", "--method", "dinov2"]
        done = subprocess.run(command, env=os.environ | hub | {"no_proxy": "*"}, capture_output=True, text=True)
    lines = done.stderr.splitlines()
    assert done.returncode == 1 and len(lines) == 2 and "cannot be downloaded" in lines[1] and "FOLDER" in lines[1]


def test_other_methods_import_no_network_library(folder):
    code = "import gpuret, sys; gpuret.compare(sys.argv[1], 'folder'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, folder], text=True).split()
    assert "torch" in modules and not {"transformers", "huggingface_hub"} & set(modules)


@both_methods
def test_stored_fixtures_open_as_they_did(method):
    """These files stand for users' indexes: never regenerate them."""
    folder = Path(__file__).parents[1] / "fixtures" / "format-2"
    index, expected = Index.load(folder / method), json.loads((folder / f"{method}.json").read_text())
    assert index.keys == expected["keys"]
    assert_close(index.pairwise(), expected["pairwise"], 2e-3)
    real_model()
    assert_close(index.search(folder.with_name("format-1") / "query.png", 3).distances[0], expected["distances"], 0.01)


@pytest.mark.parametrize("kind", [gpuret.DINOv2, gpuret.Hybrid])
def test_extraction_stays_on_its_device_and_never_reads_it(kind, tiny):
    stacks = [torch.empty((count, 1, 3, side, 80), device="meta") for count, side in ((5, 64), (2, 300))]
    features = kind(model=tiny, precision="float16").extract_mixed(stacks)
    assert all(value.is_meta and len(value) == 7 for value in features.values())
