"""Finding copies: accuracy and look-alikes beside pHash, PDQ and DINOv2-small, and time beside decoding and hashing.

Each collection is split in two, and only the first half was used to choose settings. Copies are listed before
their originals, so that a tie counts against gpuret.
"""

import io
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from pathlib import Path
from pkgutil import resolve_name
from typing import Any
from unittest.mock import patch

import imagehash
import numpy as np
import pdqhash
from PIL import Image

from bench import lookalikes
from bench.edits import DERIVATIVES, Random, as_file, edited, encode, resize, saved
from bench.embeddings import MODEL
from bench.harness import Run
from bench.signature import _embedder
from gpuret.runtime.limits import usable_cores
from gpuret.tasks.duplicates import Duplicates, duplicates

_NETWORK_ORIGINALS = 130  # of each held-out half, since the network is slow on a CPU
_SIDE = 224  # of the files that are timed
_COPY_EVERY = 20
_FAINT = 15  # the standard deviation of a faint tile's luminance, at most
_USUAL_DISTANCES = {"pHash": 10, "PDQ": 31}  # bits of 64 and of 256
_STAGES = {
    "reading": "pictures.PictureSet.read",
    "proposing": "matching.Matches.__init__",
    "verifying": "groups.verify",
}


def _opened(file: bytes) -> Image.Image:
    return Image.open(io.BytesIO(file)).convert("RGB")


def _halves(run: Run) -> Iterator[tuple[str, str, list[bytes], float]]:
    """A collection's name, the half's name, its originals as files, and the precision at which peers are read."""
    photos, textures, shots = run.files("corel1k"), run.tiles.reshape(40, 16, 128, 128, 3), run.files("kth_tips_gray")
    materials = sorted({path.parent.name for path in shots})
    for start, half in enumerate(("tuning", "held out")):
        yield "corel1k", half, [path.read_bytes() for path in photos[start::2]], 0.99
        tiles = textures[start::2].reshape(-1, 128, 128, 3)
        yield "vistex40", half, [as_file(Image.fromarray(tile)) for tile in tiles], 0.98
        # KTH-TIPS shows one patch of each material from nine distances, each a crop to 84% of the next.
        chosen = (Image.open(path) for path in shots if path.parent.name in materials[start::2])
        yield "kth_tips_gray", half, [as_file(shot.convert("RGB").crop((0, 0, 128, 128))) for shot in chosen], 0.98


def _with_copies(originals: list[bytes], half: str) -> list[bytes]:
    """A copy of each of N originals, and then the originals."""
    random = np.random.default_rng(list(half.encode()))
    return [*(as_file(edited(np.asarray(_opened(one)), random)[0]) for one in originals), *originals]


def _kept_for(found: Duplicates) -> dict[str, str]:
    return {key: group[0] for group in found.groups for key in group[1:]}


def _scores(found: Duplicates, pairs: Sequence[tuple[str, str]]) -> dict[str, Any]:
    """For pairs of a copy and its original. A drop is right if the other of its pair is kept for it."""
    kept, table = _kept_for(found), found.to_arrow().to_pydict()
    families = dict(zip(table["key"], table["family"]))
    reasons = {
        key: reason for key, action, reason in zip(table["key"], table["action"], table["reason"]) if action == "drop"
    }
    dropped = sum(kept.get(copy) == original for copy, original in pairs)
    swapped = Counter(reasons[original] for copy, original in pairs if kept.get(original) == copy)
    return {
        "copy_dropped": dropped / len(pairs),
        "original_dropped": dict(swapped),
        "found_at_some_level": sum(families.get(a, -1) == families.get(b, -2) for a, b in pairs) / len(pairs),
        "precision_of_drops": (dropped + swapped.total()) / len(kept) if kept else None,
    }


def _own_scores(run: Run, files: Sequence[bytes]) -> dict[str, Any]:
    """For N copies, and then their originals."""
    count = len(files) // 2
    return _scores(duplicates(list(files), device=run.device), [(str(n), str(n + count)) for n in range(count)])


def _at_best_threshold(similarities: np.ndarray, precision: float) -> dict[str, float]:
    """From (2N, 2N): the most recall at that precision, and the recall and precision where F1 is highest."""
    count = len(similarities) // 2
    first, second = np.triu_indices(2 * count, 1)
    values = similarities[first, second]
    order = np.argsort(-values)
    ends = np.flatnonzero(np.diff(values[order], append=-np.inf))  # a threshold cannot part equal values
    right = np.cumsum((second - first == count)[order])[ends]
    recalls, precisions, best = right / count, right / (ends + 1), np.argmax(right / (count + ends + 1))
    return {
        "wanted_precision": precision,
        "recall_at_wanted_precision": float(recalls[precisions >= precision].max(initial=0)),
        "recall_at_best_f1": recalls[best],
        "precision_at_best_f1": precisions[best],
    }


def _hash_distances(files: Sequence[bytes]) -> dict[str, np.ndarray]:
    """For each hash the bits (N, N) in which files differ. PDQ gets the best of its eight flips and turns."""
    images = list(map(_opened, files))
    phash = np.stack([imagehash.phash(one).hash.ravel() for one in images]) * 2.0 - 1
    pdq = np.stack([pdqhash.compute_dihedral(np.asarray(one))[0] for one in images]) * 2.0 - 1
    turned = (pdq @ pdq[:, 0].T).max(1)
    return {"pHash": (64 - phash @ phash.T) / 2, "PDQ": (256 - np.maximum(turned, turned.T)) / 2}


def accuracy(run: Run) -> None:
    for name, half, originals, precision in _halves(run):
        files, common = _with_copies(originals, half), {"half": half, "originals": len(originals)}
        run.record(name, **common, method="gpuret", **_own_scores(run, files))
        for method, distances in _hash_distances(files).items():
            run.record(name, **common, method=method, **_at_best_threshold(-distances, precision))


def beside_a_network(run: Run) -> None:
    """On an even sample of the held-out halves. Needs the networks extra."""
    embed = _embedder(MODEL, run.device)
    for name, half, originals, precision in _halves(run):
        if half == "held out":
            chosen = np.linspace(0, len(originals) - 1, _NETWORK_ORIGINALS).astype(int)
            files, common = _with_copies([originals[n] for n in chosen], half), {"half": half, "originals": len(chosen)}
            vectors = embed([np.asarray(_opened(one)) for one in files]).cpu().numpy()
            run.record(name, **common, method="gpuret", **_own_scores(run, files))
            run.record(name, **common, method=MODEL, **_at_best_threshold(vectors @ vectors.T, precision))


def _part(image: Image.Image, across: float, down: float, random: Random) -> Image.Image:
    width, height = round(image.width * across), round(image.height * down)
    left, top = (int(random.integers(room + 1)) for room in (image.width - width, image.height - height))
    return image.crop((left, top, left + width, top + height))


def hard_copies(run: Run) -> None:
    """Faint textures, crops to a half, and derivatives that are poorer than their original in one way."""
    random, photos = np.random.default_rng(0), [path.read_bytes() for path in run.files("corel1k")[1::10]]
    faint = [tile for tile in map(Image.fromarray, run.tiles) if np.asarray(tile.convert("L")).std() <= _FAINT]
    files = [*(as_file(encode(resize(tile, random), random)) for tile in faint), *map(as_file, faint)]
    run.record("faint vistex40 tiles, resized and compressed", originals=len(faint), **_own_scores(run, files))
    for name, shares in {
        "half the area": (0.7, 0.7),
        "half the width": (0.5, 1),
        "half of each side": (0.5, 0.5),
    }.items():
        parts = [as_file(_part(_opened(one), *shares, random)) for one in photos]
        run.record(f"crops to {name}", originals=len(photos), **_own_scores(run, parts + photos))
    for name, derive in DERIVATIVES.items():
        run.record(
            name, originals=len(photos), **_own_scores(run, [*(derive(_opened(one)) for one in photos), *photos])
        )


def look_alikes(run: Run) -> None:
    """Each pair is run alone. One of it is saved as PNG or JPEG of quality 50-90, and a third are shrunk to 80%."""
    random, photos = np.random.default_rng(1), run.files("corel1k")[1::2]
    for kind in lookalikes.KINDS:
        counts, pairs = Counter[str](), max(1, round(48 * run.scale))
        for number in range(pairs):
            first, second = kind(Image.open(photos[random.integers(len(photos))]).convert("RGB"), random)
            quality, size = (None, 90, 75, 50)[number % 4], [round(side * 0.8) for side in first.size]
            other, copy = (saved(one.resize(size) if number % 3 == 2 else one, quality) for one in (second, first))
            original = saved(first, quality and 92)
            found = duplicates([other, original], device=run.device)
            counts.update(dropped=len(found.groups), similar=len(found.similar))
            counts["true_copies_dropped"] += len(duplicates([copy, original], device=run.device).groups)
            halved = saved(second.reduce(2), quality)
            counts["dropped_if_halved"] += len(duplicates([halved, original], device=run.device).groups)
            for method, distances in _hash_distances([other, original]).items():
                counts[method] += int(distances[0, 1] <= _USUAL_DISTANCES[method])
        run.record(kind.__name__, pairs=pairs, **counts)
    # Real shots of the same pieces, from other distances or under other exposures. None is a copy.
    tiles = [path for path in run.files("defects/magnetic_tile") if path.suffix == ".jpg"]
    for name, paths in (("kth_tips_gray", run.files("kth_tips_gray")), ("magnetic_tile", tiles)):
        found, matched = duplicates(paths, device=run.device), {}
        for method, distances in _hash_distances([path.read_bytes() for path in paths]).items():
            matched[method] = int(np.tril(distances <= _USUAL_DISTANCES[method], -1).any(1).sum())
        run.record(
            name, pictures=len(paths), dropped=len(_kept_for(found)), similar=sum(map(len, found.similar)), **matched
        )


def _write_files(run: Run, count: int) -> list[Path]:
    """JPEGs that each blend two random crops, and so are distinct. Every twentieth is a copy of the one before."""
    pool, folder = [one // 2 for one in run.pictures("corel1k") + run.pictures("vistex40") * 4], run.scratch()
    pool += [np.ascontiguousarray(one[::-1]) for one in pool]

    def blend(number: int) -> np.ndarray:
        random = np.random.default_rng(number)
        if number % _COPY_EVERY == 1:
            return np.asarray(edited(blend(number - 1), random)[0])
        chosen = (pool[i] for i in random.choice(len(pool), 2, replace=False))
        corners = ((one, *random.integers(np.subtract(one.shape[:2], _SIDE - 1))) for one in chosen)
        first, second = (one[y : y + _SIDE, x : x + _SIDE] for one, y, x in corners)
        return first + second[:, ::-1]

    paths = [folder / f"{number:07}.jpg" for number in range(count)]
    with ThreadPoolExecutor(usable_cores()) as threads:
        list(threads.map(lambda number: Image.fromarray(blend(number)).save(paths[number], quality=90), range(count)))
    return paths


def _decode(path: Path) -> None:
    Image.open(path).load()


def _phash(path: Path) -> None:
    imagehash.phash(Image.open(path))


def _pdq(path: Path) -> None:
    pdqhash.compute(np.asarray(Image.open(path)))


def _timed_by_stage(run: Run, folder: Path) -> tuple[Duplicates, float, dict[str, float]]:
    stages: Any = Counter()

    def timing(stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **options: Any) -> Any:
            results = []
            stages[stage] += run.once(lambda: results.append(function(*arguments, **options)))
            return results[0]

        return timed

    with ExitStack() as stack:
        for stage, name in _STAGES.items():
            target = f"gpuret.tasks.duplicates.{name}"
            stack.enter_context(patch(target, timing(stage, resolve_name(target))))
        began = time.perf_counter()
        return duplicates(folder, device=run.device), time.perf_counter() - began, dict(stages)


def _time_all(run: Run, paths: list[Path], with_peers: bool) -> None:
    """On all files of a folder, of which every twentieth is a copy of the one before. Peers only hash, on all cores."""
    folder = paths[0].parent
    common = {"files": len(paths), "size": "x".join(map(str, Image.open(paths[0]).size))}
    if with_peers:
        with ProcessPoolExecutor(usable_cores(), get_context("fork")) as processes:
            for name, work in (("decoding alone, Pillow", _decode), ("ImageHash pHash", _phash), ("pdqhash", _pdq)):
                list(processes.map(work, paths[:4]))  # start the processes, and import in them
                chunks = max(1, len(paths) // 128)
                run.record(name, **common, seconds=run.once(lambda: list(processes.map(work, paths, chunksize=chunks))))
        run.record("gpuret duplicates, the command", **common, seconds=run.command("duplicates", folder).seconds)
    run.record(
        "identical", **common, seconds=run.once(lambda: duplicates(folder, level="identical", device=run.device))
    )
    found, seconds, stages = _timed_by_stage(run, folder)
    keys = [f"{folder.name}/{path.name}" for path in paths]
    scores = _scores(found, list(zip(keys[1::_COPY_EVERY], keys[::_COPY_EVERY])))
    run.record("duplicates", **common, seconds=seconds, stage_seconds=stages, **scores)


def speed(run: Run) -> None:
    counts = [max(_COPY_EVERY, round(count * run.scale)) for count in (10_000, 100_000)]
    paths, few = _write_files(run, counts[1]), run.scratch()
    for path in paths[: counts[0]]:
        os.link(path, few / path.name)
    _time_all(run, sorted(few.iterdir()), with_peers=True)
    _time_all(run, paths, with_peers=False)


def speed_on_large_photos(run: Run) -> None:
    """Mosaics of 12 megapixels, each of 120 photos. A copy is at three quarters of the size, and of quality 80."""
    photos, folder = [one for one in run.pictures("corel1k") if one.shape == (256, 384, 3)], run.scratch()
    paths = [folder / f"{number:03}.jpg" for number in range(max(_COPY_EVERY, round(200 * run.scale)))]
    for number, path in enumerate(paths):
        is_copy = number % _COPY_EVERY == 1
        chosen = np.random.default_rng(number - is_copy).choice(len(photos), (12, 10))
        mosaic = Image.fromarray(np.vstack([np.hstack([photos[i] for i in row]) for row in chosen]))
        (mosaic.resize((2880, 2304)) if is_copy else mosaic).save(path, quality=80 if is_copy else 90)
    _time_all(run, paths, with_peers=True)


MEASURES = [accuracy, beside_a_network, hard_copies, look_alikes, speed, speed_on_large_photos]
