"""Finding edited copies: accuracy beside pHash and DINOv2-small, and time beside decoding and ImageHash.

Recall is the share of copies that are put with their original. Precision is the share of all pairs put together
that are such pairs. Each collection is split in two, and only the first half was used to choose settings.
"""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import combinations
from multiprocessing import get_context
from pathlib import Path
from pkgutil import resolve_name
from typing import Any
from unittest.mock import patch

import imagehash
import numpy as np
from PIL import Image

from bench.edits import edited
from bench.embeddings import MODEL
from bench.harness import Run
from bench.signature import _embedder
from gpuret.runtime.limits import usable_cores
from gpuret.tasks.duplicates import duplicates

_NETWORK_ORIGINALS = 130  # of each held-out half, since the network is slow on a CPU
_SIDE = 224  # of the files that are timed
_COPY_EVERY = 20
_STAGES = {
    "reading": "duplicates.read_pictures",
    "filing": "duplicates.candidates.CandidateSearch.__init__",
    "candidates": "duplicates.candidates.CandidateSearch.pairs",
    "vector_search_within_candidates": "duplicates.candidates.Engine.search_table",
    "verifying": "duplicates.groups.verify",
}


def _halves(run: Run) -> Iterator[tuple[str, str, list[np.ndarray], float]]:
    """A collection's name, the half's name, its originals, and the precision at which peers are read."""
    photos, textures = run.pictures("corel1k"), run.tiles.reshape(40, 16, 128, 128, 3)
    shots = list(zip(run.files("kth_tips_gray"), run.pictures("kth_tips_gray")))
    materials = sorted({path.parent.name for path, _ in shots})
    for start, half in enumerate(("tuning", "held out")):
        yield "corel1k", half, photos[start::2], 0.99
        yield "vistex40", half, list(textures[start::2].reshape(-1, 128, 128, 3)), 0.98
        tiles = {path: shot[:128, :128] for path, shot in shots if path.parent.name in materials[start::2]}
        # KTH-TIPS shows one patch of each material from nine distances, each a crop to 84% of the next.
        distinct = [tile for path, tile in tiles.items() if any(f"scale_{n}_" in path.name for n in (1, 5, 9))]
        yield "kth_tips_gray, distances 1, 5 and 9", half, distinct, 0.98
        yield "kth_tips_gray, all distances", half, list(tiles.values()), 0.98


def _with_copies(originals: list[np.ndarray], half: str) -> list[np.ndarray]:
    """N originals, and then a copy of each."""
    random = np.random.default_rng(list(half.encode()))
    return [*originals, *(edited(one, random)[0] for one in originals)]


def _own_scores(run: Run, pictures: list[np.ndarray]) -> dict[str, Any]:
    count = len(pictures) // 2
    groups = [list(map(int, group)) for group in duplicates(pictures, device=run.device).groups]
    pairs = [pair for group in groups for pair in combinations(group, 2)]
    right = sum(abs(a - b) == count for a, b in pairs)
    return {"recall": right / count, "precision": right / max(1, len(pairs)), "false_pairs": len(pairs) - right}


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


def _phash_similarities(pictures: list[np.ndarray]) -> np.ndarray:
    signs = np.stack([imagehash.phash(Image.fromarray(one)).hash.ravel() for one in pictures]) * 2.0 - 1
    return signs @ signs.T


def accuracy(run: Run) -> None:
    for name, half, originals, precision in _halves(run):
        pictures = _with_copies(originals, half)
        common = {"half": half, "originals": len(originals)}
        run.record(name, **common, method="gpuret", **_own_scores(run, pictures))
        run.record(name, **common, method="pHash", **_at_best_threshold(_phash_similarities(pictures), precision))


def beside_a_network(run: Run) -> None:
    """On an even sample of the held-out halves. Needs the networks extra."""
    embed = _embedder(MODEL, run.device)
    for name, half, originals, precision in _halves(run):
        if half == "held out" and "all distances" not in name:
            chosen = np.linspace(0, len(originals) - 1, _NETWORK_ORIGINALS).astype(int)
            pictures = _with_copies([originals[number] for number in chosen], half)
            vectors, common = embed(pictures).cpu().numpy(), {"half": half, "originals": len(chosen)}
            run.record(name, **common, method="gpuret", **_own_scores(run, pictures))
            run.record(name, **common, method=MODEL, **_at_best_threshold(vectors @ vectors.T, precision))


def _write_files(run: Run, count: int) -> list[Path]:
    """JPEGs that each blend two random crops, and so are distinct. Every twentieth is a copy of the one before."""
    pool, folder = [one // 2 for one in run.pictures("corel1k") + run.pictures("vistex40") * 4], run.scratch()
    pool += [np.ascontiguousarray(one[::-1]) for one in pool]

    def blend(number: int) -> np.ndarray:
        random = np.random.default_rng(number)
        if number % _COPY_EVERY == 1:
            return edited(blend(number - 1), random)[0]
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


def _hash(path: Path) -> str:
    return str(imagehash.phash(Image.open(path)))


def _timed_by_stage(run: Run, folder: Path) -> tuple[list[list[str]], float, dict[str, float]]:
    stages: Any = Counter()

    def timing(stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **options: Any) -> Any:
            results = []
            stages[stage] += run.once(lambda: results.append(function(*arguments, **options)))
            return results[0]

        return timed

    with ExitStack() as stack:
        for stage, name in _STAGES.items():
            target = f"gpuret.tasks.{name}"
            stack.enter_context(patch(target, timing(stage, resolve_name(target))))
        began = time.perf_counter()
        return duplicates(folder, device=run.device).groups, time.perf_counter() - began, dict(stages)


def speed(run: Run) -> None:
    """Peers run on all cores, on the smaller set alone. ImageHash's time is for hashing, without any comparing."""
    counts = [max(_COPY_EVERY, round(count * run.scale)) for count in (10_000, 100_000)]
    paths, few = _write_files(run, counts[1]), run.scratch()
    for path in paths[: counts[0]]:
        os.link(path, few / path.name)
    with ProcessPoolExecutor(usable_cores(), get_context("fork")) as processes:
        for name, work in (("decoding alone, Pillow", _decode), ("ImageHash pHash", _hash)):
            list(processes.map(work, paths[:_COPY_EVERY]))  # start the processes, and import in them
            began = time.perf_counter()
            list(processes.map(work, paths[: counts[0]], chunksize=64))
            seconds = time.perf_counter() - began
            run.record(name, files=counts[0], side=_SIDE, seconds=seconds, ms_each=1e3 * seconds / counts[0])
    for count, folder in zip(counts, (few, paths[0].parent)):
        groups, seconds, stages = _timed_by_stage(run, folder)
        pairs = [pair for group in groups for pair in combinations(sorted(int(Path(key).stem) for key in group), 2)]
        right = sum(a % _COPY_EVERY == 0 and b == a + 1 for a, b in pairs)
        run.record(
            "duplicates",
            files=count,
            side=_SIDE,
            seconds=seconds,
            ms_each=1e3 * seconds / count,
            stage_seconds=stages,
            recall=right / len(range(1, count, _COPY_EVERY)),
            false_pairs=len(pairs) - right,
        )


MEASURES = [accuracy, beside_a_network, speed]
