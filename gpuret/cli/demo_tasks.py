"""The five tasks in small, on copies and scenes made from the demo's pictures."""

from pathlib import Path
from typing import Any

from PIL import Image, ImageEnhance, ImageOps

import gpuret
from gpuret.index import Index
from gpuret.report.outputs import output_file
from gpuret.report.page import render

_TILES: dict[str, Any] = {"method": "signature", "tile": 64, "stride": 32}
_PATCH = 136


def save_picture(picture: Image.Image, path: Path, overwrite: bool) -> None:
    """Write a picture as an output, in the format of its suffix."""
    with output_file(path, overwrite=overwrite) as file:
        picture.save(file, Image.registered_extensions()[path.suffix], quality=70)


def _write_copies(pictures: list[Path], folder: Path, overwrite: bool) -> None:
    folder.mkdir(exist_ok=True)
    for path in pictures:
        picture = Image.open(path).convert("RGB")
        edited = {
            "small": picture.reduce(2),
            "cropped": ImageOps.crop(picture, min(picture.size) // 12),
            "mirrored": ImageEnhance.Brightness(ImageOps.mirror(picture)).enhance(1.2),
        }
        for name, copy in edited.items():
            save_picture(copy, folder / f"{path.stem}-{name}.jpg", overwrite)


def _write_scenes(textures: list[Path], stranger: Path, samples: Path, scenes: Path, overwrite: bool) -> None:
    """Each texture's top half is a sample. Its bottom half, with patches of the next one and a stranger, a scene."""
    samples.mkdir(exist_ok=True)
    scenes.mkdir(exist_ok=True)
    pictures, patch = [Image.open(path).convert("RGB") for path in textures], (200, 300, 200 + _PATCH, 300 + _PATCH)
    for number, (path, picture) in enumerate(zip(textures, pictures)):
        save_picture(picture.crop((0, 0, 512, 256)), samples / path.name, overwrite)
        scene = picture.crop((0, 256, 512, 512))
        scene.paste(pictures[(number + 1) % len(pictures)].crop(patch), (45 + 40 * number, 27 + 30 * number))
        if number == 1:
            scene.paste(Image.open(stranger).convert("RGB").crop(patch), (350, 100))
        save_picture(scene, scenes / f"scene{number + 1}.png", overwrite)


def write_task_pictures(folder: Path, pictures: list[Path], overwrite: bool) -> None:
    """Make what the tasks work on. The first three `pictures` are 512 x 512 textures."""
    _write_copies(pictures[-2:], folder / "copies", overwrite)
    _write_scenes(pictures[:3], pictures[3], folder / "samples", folder / "scenes", overwrite)


def tasks_html(folder: Path, pictures: list[Path], **resources: Any) -> str:
    """Run each task on those, and return the page that shows them all."""
    copies, samples, scenes = (folder / name for name in ("copies", "samples", "scenes"))
    known = Index.build(samples, **_TILES, **resources)
    searched = Index.build([scenes / "scene2.png", scenes / "scene3.png"], **_TILES, **resources)
    results = [
        gpuret.duplicates([*pictures, copies], **resources),
        gpuret.locate(searched, samples / pictures[0].name, (96, 64, 128, 128), k=1),
        gpuret.classify(known, [Path(picture).stem for picture in known.pictures], scenes),
        gpuret.outliers(known, scenes),
        gpuret.cluster(Index.build(pictures, "signature", tile=128, **resources)),
    ]
    return render([result.report() for result in results])
