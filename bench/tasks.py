"""How well and how quickly locate, classify, outliers and cluster answer.

Settings are chosen on the "tuning" half of each collection alone: every other texture of VisTex, and a seeded half of
the pictures of the others. Most measures report that half, the "held-out" half, and "all".
"""

import copy
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score, roc_auc_score

import gpuret
from bench.harness import Run
from gpuret.runtime.device import Resources
from gpuret.store.collection import Collection
from gpuret.store.rows import Change, RowTable

PARTS = ("tuning", "held-out", "all")
REPEATS = 5
STRANGERS = 5
PATCHES = 200
SCENE_INDEXES = 20


def _in_part(is_tuning: np.ndarray, part: str) -> np.ndarray:
    return np.flatnonzero({"tuning": is_tuning, "held-out": ~is_tuning, "all": is_tuning | True}[part])


def _textures(run: Run, part: str) -> list[np.ndarray]:
    pictures = run.pictures("vistex40")
    return [pictures[i] for i in _in_part(np.arange(len(pictures)) % 2 == 0, part)]


def _labelled(run: Run, collection: str, part: str, tile: int = 128) -> tuple[list[np.ndarray], np.ndarray]:
    """Pictures and their classes. Those of VisTex are tiles, and the class is their texture."""
    if collection == "vistex40":
        textures, corners = _textures(run, part), range(0, 512, tile)
        tiles = [one[y : y + tile, x : x + tile] for one in textures for y in corners for x in corners]
        return tiles, np.arange(len(tiles)) // len(corners) ** 2
    pictures = run.pictures(collection)
    labels = np.unique([path.parent.name for path in run.files(collection)], return_inverse=True)[1]
    chosen = _in_part(np.random.default_rng(0).permutation(len(pictures)) % 2 == 0, part)
    return [pictures[i] for i in chosen], labels[chosen]


def _cases() -> Iterator[dict[str, str]]:
    """The signature on each part, and the default method on all."""
    yield from ({"method": "signature", "part": part} for part in PARTS)
    yield {"method": "copula", "part": "all"}


def _overlap(a: tuple[int, ...], b: tuple[int, ...]) -> float:
    """The intersection of two boxes over their union."""
    shared = np.prod([max(0, min(a[i] + a[i + 2], b[i] + b[i + 2]) - max(a[i], b[i])) for i in (0, 1)])
    return float(shared / (a[2] * a[3] + b[2] * b[3] - shared))


def _scenes(textures: list[np.ndarray], random: np.random.Generator) -> tuple[list[Any], list[Any], list[Any]]:
    """Five textures with a patch of a further one pasted in each; each patch's box; and another crop of its texture."""
    chosen = [textures[i] for i in random.permutation(len(textures))[:10]]
    scenes, boxes, queries = [], [], []
    for ground, texture in zip(chosen[:5], chosen[5:]):
        width, height = random.integers(96, 161, 2).tolist()
        left, top = (int(random.integers(512 - side)) for side in (width, height))
        x, y, u, v = random.integers([256 - width, 512 - height, 256 - 96, 512 - 96])
        scenes.append(ground.copy())
        scenes[-1][top : top + height, left : left + width] = texture[y : y + height, x : x + width]
        boxes.append((left, top, width, height))
        queries.append(texture[v : v + 96, 256 + u : 256 + u + 96])  # the right half, and the patch is from the left
    return scenes, boxes, queries


def _is_on(box: tuple[int, ...], patch: tuple[int, ...]) -> bool:
    return all(0 <= box[i] + box[i + 2] / 2 - patch[i] <= patch[i + 2] for i in (0, 1))


def locate(run: Run) -> None:
    """A region lies on the patch if its centre does."""
    for case in _cases():
        textures, random = _textures(run, case["part"]), np.random.default_rng(1)
        on_patch, overlaps = [], []
        for _ in range(PATCHES // 5):
            scenes, boxes, queries = _scenes(textures, random)
            index = gpuret.Index.build(
                scenes, case["method"], keys=list("01234"), tile=64, stride=32, device=run.device
            )
            for number, (patch, (best,)) in enumerate(zip(boxes, gpuret.locate(index, queries, k=1).regions)):
                on_patch.append(best.picture == str(number) and _is_on(best.box, patch))
                overlaps.append(_overlap(best.box, patch) * (best.picture == str(number)))
        run.record("patches pasted off the grid", **case, on_patch=100 * np.mean(on_patch), mean_iou=np.mean(overlaps))


def locate_among_scenes(run: Run) -> None:
    """Three scenes each hold a patch of the same three textures, and twelve whole pictures show further ones."""
    for case in _cases():
        textures, random, found, whole = _textures(run, case["part"]), np.random.default_rng(2), [], []
        for _ in range(SCENE_INDEXES):
            chosen = [textures[i] for i in random.permutation(len(textures))[:18]]
            scenes, patches = [one[:384, :384].copy() for one in chosen[3:6]], {}
            for number, scene in enumerate(scenes):
                for query, cell in enumerate(random.permutation(4)[:3]):
                    width, height = random.integers(80, 129, 2)
                    left, top = np.multiply(divmod(cell, 2), 192) + random.integers([192 - width, 192 - height])
                    x, y = random.integers([256 - width, 512 - height])
                    scene[top : top + height, left : left + width] = chosen[query][y : y + height, x : x + width]
                    patches[query, str(number)] = left, top, width, height
            pictures = [*scenes, *(one[:256, :256] for one in chosen[6:])]
            index = gpuret.Index.build(pictures, case["method"], tile=64, stride=32, device=run.device)
            queries = [one[192:320, 320:448] for one in chosen[:3]]
            for query, regions in enumerate(gpuret.locate(index, queries, k=3).regions):
                in_scenes = [one for one in regions if (query, one.picture) in patches]
                found.append(len({one.picture for one in in_scenes if _is_on(one.box, patches[query, one.picture])}))
                whole.append(len(regions) - len(in_scenes))
        figures = {"patches_found": 100 * np.mean(found) / 3, "in_whole_pictures": 100 * np.mean(whole) / 3}
        run.record("the first three regions", **case, **figures)


def classify(run: Run) -> None:
    """Unknown counts as wrong. One label in 20 is changed, and "leading" is their share among as many first rows."""
    for case in _cases():
        pictures, labels = _labelled(run, "kth_tips_gray", case["part"])
        index, random = gpuret.Index.build(pictures, case["method"], device=run.device), np.random.default_rng(1)
        right, unknown, leading, new_class = [], [], [], []
        for _ in range(REPEATS):
            is_given = random.permutation(len(labels)) % 2 == 0
            found = np.array(gpuret.classify(index, np.where(is_given, labels, np.nan)).labels, object)[~is_given]
            right.append(np.mean(found == labels[~is_given]))
            unknown.append(np.mean(found == "unknown"))
            planted, spoilt = random.choice(len(labels), len(labels) // 20, replace=False), labels.copy()
            spoilt[planted] = (labels[planted] + random.integers(1, 10, len(planted))) % 10
            first = [row[0] for row in gpuret.classify(index, spoilt).rows()][: len(planted)]
            leading.append(np.mean([index.keys[row] in first for row in planted]))
        for absent in range(10):
            found = np.array(
                gpuret.classify(index, np.where(is_given & (labels != absent), labels, np.nan)).labels, object
            )
            new_class.append(np.mean(found[labels == absent] == "unknown"))
        figures = {"right": right, "unknown": unknown, "planted_leading": leading, "new_class_unknown": new_class}
        run.record("KTH-TIPS, half labelled", **case, **{name: 100 * np.mean(x) for name, x in figures.items()})


def label_check(run: Run) -> None:
    """Each index holds 300 random pictures, and 15 of their labels are changed. It needs the networks extra."""
    for collection in ("corel1k", "kth_tips_gray", "vistex40"):
        pictures, labels = _labelled(run, collection, "all")
        for method in ("signature", "dinov2"):
            whole, random = gpuret.Index.build(pictures, method, device=run.device), np.random.default_rng(2)
            named = right = 0
            for _ in range(2 * REPEATS):
                rows = np.sort(random.choice(len(labels), 300, replace=False))
                index = copy.copy(whole).remove(np.delete(whole.keys, rows).tolist())
                planted, spoilt, classes = random.choice(300, 15, replace=False), labels[rows], labels.max() + 1
                spoilt[planted] = (spoilt[planted] + random.integers(1, classes, 15)) % classes
                suspects = gpuret.classify(index, spoilt).suspects
                named, right = named + len(suspects), right + sum(index.keys[row] in suspects for row in planted)
            figures = {"named": named / (2 * REPEATS), "precision": 100 * right / named}
            run.record("15 of 300", collection=collection, method=method, **figures, recall=100 * right / 30 / REPEATS)


def outliers(run: Run) -> None:
    """Each index holds one class and five random pictures of others, and is calibrated on these alone."""
    for collection in ("kth_tips_gray", "vistex40"):
        for case in _cases():
            pictures, labels = _labelled(run, collection, case["part"], tile=64)
            random, areas = np.random.default_rng(1), []
            for label in np.unique(labels):
                strangers = random.choice(np.flatnonzero(labels != label), STRANGERS, replace=False)
                rows = np.append(np.flatnonzero(labels == label), strangers)
                index = gpuret.Index.build([pictures[row] for row in rows], case["method"], device=run.device)
                areas.append(roc_auc_score(labels[rows] != label, gpuret.outliers(index).scores))
            run.record("5 strangers", collection=collection, **case, mean_auroc=np.mean(areas), least=min(areas))


def hidden_kinds(run: Run) -> None:
    """Ten white pictures and ten of noise among the 1,000 photos. It needs the networks extra."""
    noise = np.random.default_rng(2).integers(256, size=(10, 256, 384, 3), dtype=np.uint8)
    pictures = [*noise, *np.full_like(noise, 255), *run.pictures("corel1k")]
    for method in ("signature", "dinov2", "copula"):
        ranks = np.argsort(gpuret.outliers(gpuret.Index.build(pictures, method, device=run.device)).order) + 1
        run.record("20 odd pictures", method=method, last_rank=int(ranks[:20].max()))


def repeated_tiles(run: Run) -> None:
    """Gray scans of 1,024 pixels a side, with three patches on a ground. Each texture repeats every `period` pixels."""
    y, x = np.mgrid[:1024, :1024]
    parts = [np.hypot(y - 300, x - 300) < 220, (y > 700) & (x < 450), np.hypot(y - 600, x - 780) < 170]
    truth = np.select(parts, [1, 2, 3])
    textures = [np.asarray(Image.fromarray(one).convert("L")) for one in run.pictures("vistex40")]
    for (tile, stride), period, noise in product(((32, None), (64, 32)), (512, 256), (0, 2)):
        random, figures = np.random.default_rng(2), []
        for _ in range(REPEATS):
            chosen = [textures[i][y % period, x % period] for i in random.permutation(len(textures))[:4]]
            scan = (np.choose(truth, chosen) + random.normal(0, noise, truth.shape)).round().clip(0, 255)
            index = gpuret.Index.build(
                [scan.astype(np.uint8)], "signature", tile=tile, stride=stride, device=run.device
            )
            lefts, tops = index.snapshot().table.rows["box"][:, :2].T + tile // 2
            means = KMeans(4, n_init=10, random_state=0).fit_predict(index.features["vector"].cpu())
            found = gpuret.cluster(index, 4).labels, means, gpuret.cluster(index).labels
            figures.append([*(adjusted_rand_score(truth[tops, lefts], one) for one in found), max(found[2]) + 1])
        means = dict(zip(("count_given", "k_means", "no_count", "clusters"), np.mean(figures, 0)))
        run.record("adjusted Rand index", tile=tile, stride=stride, period=period, noise=noise, **means)


def cluster(run: Run) -> None:
    for collection in ("vistex40", "corel1k", "kth_tips_gray"):
        for case in _cases():
            pictures, labels = _labelled(run, collection, case["part"])
            index = gpuret.Index.build(pictures, case["method"], device=run.device)
            found, classes = gpuret.cluster(index).labels, len(set(labels))
            others = [gpuret.cluster(index, seed=n).labels for n in range(1, REPEATS) if case["method"] == "signature"]
            seeds = [adjusted_rand_score(labels, one) for one in (found, *others)]
            run.record(
                "adjusted Rand index",
                collection=collection,
                **case,
                no_count=adjusted_rand_score(labels, found),
                by_seed=seeds,
                clusters=len(set(found)),
                classes=classes,
                count_given=adjusted_rand_score(labels, gpuret.cluster(index, classes).labels),
            )


def _resampled(run: Run, real: gpuret.Index, count: int) -> Path:
    """A stored index of real tiles' statistics, each mixed with another of its texture, 16 to a picture."""
    random, numbers, source = np.random.default_rng(0), np.arange(count), real.snapshot()
    textures, each = len(source.table.names), len(real) // len(source.table.names)
    first, second = torch.from_numpy(numbers // 16 % textures * each + random.integers(each, size=(2, count)))
    stored = source.collection.stored_rows()
    features = stored.take(first)
    share = torch.from_numpy(random.random((count, 1))).to(features["statistics"])
    features["statistics"] = features["statistics"].lerp(stored.take(second)["statistics"], share)
    names = [f"{n % textures}/{n:07}.png" for n in range(-(-count // 16))]
    boxes = np.stack([numbers % 4, numbers // 4 % 4, *np.ones((2, count))], 1) * 64
    rows = {"file": numbers // 16, "slot": numbers, "box": boxes, "size": 256}
    collection, folder = Collection(real.settings), run.scratch()
    collection.record(Change(RowTable.of(names, {"place": np.arange(len(names))}, rows, True)), features)
    gpuret.Index(collection, Resources.choose(run.device)).save(folder)
    return folder


def times(run: Run) -> None:
    """With the signature. A command's time includes starting Python, loading the index, and writing CSV and a page."""
    real, out = gpuret.Index.build(run.data / "vistex40", "signature", tile=64, device=run.device), run.scratch()
    Image.fromarray(run.tiles[0]).save(query := out / "query.png")
    for count in (2560, int(100_000 * run.scale)):
        folder = _resampled(run, real, count)
        index = gpuret.Index.load(folder, run.device)
        run.record("knn, 10 neighbours", rows=count, python_seconds=run.once(lambda: index.knn(10)))
        tasks: dict[str, tuple[list[Any], list[Any]]] = {
            "locate": ([query], [query]),
            "classify": (["folder"], ["--labels", "folder"]),
            "outliers": ([], []),
            "cluster": ([], []),
        }
        for name, (arguments, words) in tasks.items():
            seconds = run.once(lambda: getattr(gpuret, name)(index, *arguments))
            done = run.command(name, folder, *words, "-o", out / "result.csv", "--html", out / "page.html")
            run.record(
                name, rows=count, python_seconds=seconds, command_seconds=done.seconds, peak_bytes=done.peak_bytes
            )


MEASURES = [locate, locate_among_scenes, classify, label_check, outliers, hidden_kinds, cluster, repeated_tiles, times]
