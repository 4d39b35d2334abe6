"""locate, classify, outliers and cluster: known answers, degenerate indexes, and their files and pages."""

import csv
import io
import json
import pickle
from functools import partial
from html.parser import HTMLParser
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage
from sklearn.metrics import adjusted_rand_score

import gpuret
from gpuret import ImageError, Index, StoreError, UsageError
from gpuret.methods import WITHOUT_WEIGHTS
from gpuret.report.overlays import Overlay
from gpuret.report.page import Report, Section, cards, render
from gpuret.tasks import neighbours
from gpuret.tasks.pictures import Pictures
from tests.pictures import assert_close, texture, textures

KINDS = np.repeat([0, 1, 2], 8)
PATCH = (150, 70, 100, 90)


@pytest.fixture(scope="module")
def index():
    return Index.build(textures(3, 8), "signature")


def scene(seed=0):
    """Kind 0, with kind 2 in PATCH."""
    pixels, (left, top, width, height) = texture(0, seed, 224, 320), PATCH
    pixels[top : top + height, left : left + width] = texture(2, seed, height, width)
    return pixels


def is_on_patch(box, scale=1):
    return all(0 < (box[i] + box[i + 2] / 2) / scale - PATCH[i] < PATCH[i + 2] for i in (0, 1))


def parsed(html):
    tags, text, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, attributes: tags.append(tag), text.append
    parser.feed(html)
    return tags, "".join(text)


@pytest.mark.parametrize("few_tiles", [0, 64])
@pytest.mark.parametrize("step", [1, 3])
def test_neighbours_leave_out_the_same_picture_or_the_same_pixels(few_tiles, step, device, monkeypatch):
    monkeypatch.setattr(neighbours, "_FEW_TILES", few_tiles)
    pictures = [texture(n % 2, n, 32 + 20 * n, 70) for n in range(5)]
    tiled = Index.build(pictures, "weibull", tile=32, stride=12, device=device)
    now, matrix = tiled.snapshot(), tiled.pairwise().cpu().numpy()
    names, corners = np.array(tiled.pictures), now.table.rows["box"][:, :2]
    same = names[:, None] == names
    overlap = same & (abs(corners[:, None] - corners).max(-1) < 32)
    among = np.delete(np.arange(len(tiled)), [2, 30])
    asked = among[::step]
    for search, barred in ((neighbours.nearest_elsewhere, same), (neighbours.nearest_apart, overlap)):
        distances, rows = search(now.engine, Pictures.of_index(now), asked, among, 4)
        allowed = np.where(barred, np.inf, matrix)
        assert_close(distances, np.sort(allowed[np.ix_(asked, among)])[:, :4])
        assert_close(distances, allowed[asked[:, None], rows.cpu().numpy()])


@pytest.mark.parametrize("scale", [1, 2])
def test_locate_gives_boxes_on_disk(scale, tmp_path, device):
    for name, pixels in (("plain.png", texture(0, 5, 224, 320)), ("scene.png", scene())):
        Image.fromarray(pixels.repeat(scale, 0).repeat(scale, 1)).save(tmp_path / name)
    tiled = Index.build(tmp_path, "weibull", tile=32, stride=16, max_side=320, device=device)
    found = gpuret.locate(tiled, [texture(2, 9), texture(0, 9)], k=3)
    best = found.regions[0][0]
    assert best.picture.endswith("scene.png") and abs(np.divide(best.box, scale) - PATCH).max() <= 32
    assert all([r.distance for r in regions] == sorted(r.distance for r in regions) for regions in found.regions)
    by_box = gpuret.locate(tiled, tmp_path / "scene.png", np.multiply((165, 85, 64, 64), scale), k=1)
    assert is_on_patch(by_box.regions[0][0].box, scale)
    assert found.to_html().count('class="box"') == 6


def test_separate_patches_are_separate_regions_however_queries_are_batched():
    pixels = scene()
    pixels[:64, :64] = texture(2, 4)
    tiled, queries = Index.build([pixels], "weibull", tile=32, stride=16), [texture(2, n) for n in (7, 8, 9)]
    found = gpuret.locate(tiled, queries, k=2)
    assert all(sorted(is_on_patch(one.box) for one in regions) == [False, True] for regions in found.regions)
    assert gpuret.locate(tiled, queries[2], k=2).regions[0][0].box == found.regions[2][0].box


def test_without_tiles_regions_are_the_hits_of_a_search(index):
    query = texture(1, 20)
    (regions,) = gpuret.locate(index, query, k=3).regions
    assert [one.picture for one in regions] == index.search(query, 3).keys[0]
    assert {one.box for one in regions} == {(0, 0, 64, 64)}


def test_sizes_of_format_1_come_from_the_files(tmp_path):
    fixtures = Path(__file__).parents[1] / "fixtures" / "format-1"
    old = Index.load(fixtures / "weibull")
    for kind in range(3):
        (tmp_path / f"kind{kind}").mkdir()
        Image.fromarray(texture(kind, 0, 50, 100)).save(tmp_path / f"kind{kind}" / "0.png")
    old.relocate("pictures", tmp_path)
    pictures = Pictures.of_index(old.snapshot())
    assert pictures.size(0) == (50, 100) and pictures.size(len(old) - 1) is None
    assert gpuret.locate(old, fixtures / "query.png").regions[0][0].box[2:] >= (48, 48)


def test_a_box_is_searched_as_the_crop_is(index):
    assert_close(index.search(scene(), 5, box=PATCH).distances, index.search(scene()[70:160, 150:250], 5).distances)
    for box in ((0, 0, 64), (-1, 0, 64, 64), (0, 0, 64, 0), (0.5, 0, 64, 64), "0,0,64,64"):
        with pytest.raises(UsageError, match="box"):
            index.search(scene(), box=box)


def test_classify_labels_queries_and_knows_a_stranger(index):
    noise = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    queries = [texture(2, 20), texture(0, 20), noise]
    found = gpuret.classify(index, KINDS, queries)
    assert found.labels == [2, 0, "unknown"] and found.confidence[:2].min() > 0.9 and found.confidence[2] == 0
    assert gpuret.classify(index, KINDS, queries, unknown=False).labels[2] in (0, 1, 2)


def test_classify_fills_in_from_one_label_a_class(index):
    given = {index.keys[row]: "abc"[row // 8] for row in (0, 8, 16)}
    found = gpuret.classify(index, given)
    assert found.labels == list("a" * 8 + "b" * 8 + "c" * 8) and found.doubt is None
    assert found.given_labels == [given.get(key) for key in index.keys]
    for labels, message in (([None] * 24, "no row"), ([1, 2], "2 labels"), ({"x": 1}, "'x'"), ([1] * 24, "every row")):
        with pytest.raises(UsageError, match=message):
            gpuret.classify(index, labels)


def test_wrong_labels_lead_the_list(index):
    spoilt = KINDS.copy()
    spoilt[[3, 20]] = 1
    found = gpuret.classify(index, spoilt)
    assert found.labels == KINDS.tolist() and set(found.suspects) == {index.keys[3], index.keys[20]}
    assert [row[0] for row in found.rows()][:2] == found.suspects
    assert (found.doubt > 0.5).nonzero().flatten().tolist() == [3, 20]


def write(folder, pictures):
    """Save pictures by their paths within a folder."""
    for name, pixels in pictures.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / name)
    return folder


def blobs(sizes, spread, seed=0):
    """Vectors of 16 numbers around a random centre for each size, and their centres' numbers."""
    random, kinds = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    return random.normal(size=(len(sizes), 16))[kinds] + random.normal(0, spread, (len(kinds), 16)), kinds


def test_only_confident_disagreements_are_suspects():
    vectors, kinds = blobs([30] * 10, 1.0)
    spoilt, changed = kinds.copy(), np.arange(5, 300, 20)
    spoilt[changed] = (kinds[changed] + 3) % 10
    found = gpuret.classify(Index.from_vectors(vectors), spoilt)
    named = np.isin(np.array(found.suspects, int), changed)
    assert (np.array(found.labels, object) != spoilt).sum() > 30 and named.mean() >= 0.6 and named.sum() >= 12
    assert [row[0] for row in found.brief()[1]] == found.suspects


@pytest.mark.parametrize("tile", [None, 32])
@pytest.mark.parametrize("twin", ["twin.png", "twin.bmp"])
def test_twins_with_two_labels_conflict_and_do_not_vote_for_each_other(twin, tile, tmp_path, device):
    pictures = {f"{name}/{n}.png": texture(kind, n) for kind, name in enumerate("abc") for n in range(7)}
    pictures |= {f"b/{twin}": texture(0, 3)} | {f"c/stray{n}.png": texture(1, 30) for n in range(12)}
    built = Index.build(write(tmp_path / "p", pictures), "weibull", tile=tile, device=device)
    found = gpuret.classify(built, "folder")
    assert found.conflicts == [["p/a/3.png", f"p/b/{twin}"]] and "1 conflict" in found.summary()
    assert set(found.suspects) == {f"p/b/{twin}", *(f"p/c/stray{n}.png" for n in range(12))}
    rivals = {row["picture"]: row["conflict"] for row in found.records() if row["conflict"]}
    assert rivals == {"p/a/3.png": f"p/b/{twin}", f"p/b/{twin}": "p/a/3.png"}
    assert "Conflicts" in parsed(found.to_html())[1]


def test_a_check_of_nothing_but_twins():
    built = Index.build([texture(0)] * 3 + [texture(2)] * 3, "weibull")
    assert gpuret.classify(built, [0] * 3 + [2] * 3).suspects == []
    assert gpuret.classify(built, [0, 1] * 3).conflicts == [built.keys[:3], built.keys[3:]]


@pytest.mark.parametrize("how", [{}, {"tile": 32}, {"tile": 32, "stride": 6}], ids=["whole", "tiles", "many tiles"])
def test_a_query_in_the_index_is_scored_without_its_own_rows(how, tmp_path, device):
    pictures = {f"{n}.png": texture(0, n, 80, 80) for n in range(7)}
    for pixels in pictures.values():
        pixels[:32, :32] = 0  # a tile that all have does not make them twins
    folder = write(tmp_path / "good", pictures)
    write(tmp_path, {"copy.png": pictures["4.png"], "copy.bmp": pictures["4.png"]})
    built, new = Index.build(folder, "weibull", device=device, **how), texture(0, 9, 80, 80)
    new[:32, :32] = 0
    queries = [folder / "4.png", new, tmp_path / "copy.png", tmp_path / "copy.bmp", pictures["4.png"]]
    found = gpuret.outliers(built, queries).row_scores.view(5, -1)
    assert_close(found[1], gpuret.outliers(built, [new]).row_scores)
    expected = gpuret.outliers(built.remove("good/4.png"), folder / "4.png").row_scores
    assert_close(found[[0, 2, 3, 4]], expected.expand(4, -1))


def test_own_rows_of_vectors_and_of_an_only_picture():
    vectors = blobs([20], 1.0)[0] + 1e7
    built = Index.from_vectors(vectors)
    assert_close(gpuret.outliers(built, vectors[3:6]).scores, gpuret.outliers(built).scores[3:6])
    assert gpuret.outliers(built, vectors[3] + 0.01, k=1).scores < 0.1
    alone = Index.build([scene()], "weibull", tile=32, stride=16)
    assert_close(gpuret.outliers(alone, [scene()]).row_scores, gpuret.outliers(alone, k=5).row_scores)


def test_a_query_in_the_index_does_not_vote_for_itself(index):
    spoilt, query = KINDS.copy(), textures(3, 8)[3]
    spoilt[3] = 1
    assert gpuret.classify(index, spoilt, query).labels == [0]
    spoilt[3] = 7  # its class's only example
    assert gpuret.classify(index, spoilt, query).labels == [7]


@pytest.mark.parametrize("sample", [2048, 400])
def test_a_rare_kind_cannot_hide_itself(sample, monkeypatch, device):
    monkeypatch.setattr(import_module("gpuret.tasks.outliers"), "_SAMPLE", sample)
    random = np.random.default_rng(1)
    kinds = [3 * random.normal(size=16) + random.normal(0, spread, (20, 16)) for spread in (0, 0.05)]
    built = Index.from_vectors(np.concatenate([*kinds, blobs([400] * 5, 0.6)[0], [np.full(16, 2)]]), device=device)
    assert set(gpuret.outliers(built).order[:41]) == {*range(40), 2040}
    assert set(gpuret.outliers(built, k=5).order[-40:]) == set(range(40))


def test_a_rare_kind_of_large_pictures_cannot_hide_its_tiles():
    pictures = [texture(2, n, 96, 96) for n in range(2)] + [texture(0, n, 32, 32) for n in range(200)]
    assert set(gpuret.outliers(Index.build(pictures, "weibull", tile=32)).order[:2]) == {0, 1}


@pytest.mark.parametrize(("repeats", "noise"), [(4, 0), (4, 0.05), (16, 0), (16, 0.05)])
def test_repeats_do_not_break_the_clusters(repeats, noise, device):
    vectors, kinds = blobs([50, 15, 15, 10], 0.4)
    vectors = np.tile(vectors, (repeats, 1)) + np.random.default_rng(1).normal(0, noise, (90 * repeats, 16))
    built, kinds = Index.from_vectors(vectors, device=device), np.tile(kinds, repeats)
    assert adjusted_rand_score(kinds, gpuret.cluster(built, 4).labels) == 1
    if repeats < 10 or not noise:
        found = gpuret.cluster(built)
        assert len(found.members) < 8 and all(len(set(kinds[rows])) == 1 for rows in found.members)


def test_many_exact_repeats_beside_a_few_near_ones():
    vectors, kinds = blobs([60, 60], 0.4)
    rows = np.repeat(np.arange(120), [16, 5, 5, 5] * 30)
    noise = np.random.default_rng(1).normal(0, 0.06, (len(rows), 16)) * (rows % 4 > 0)[:, None]
    found = gpuret.cluster(Index.from_vectors(vectors[rows] + noise))
    assert len(found.members) < 8 and all(len(set(kinds[rows[members]])) == 1 for members in found.members)


def test_tight_classes_and_many_copies_are_not_taken_for_repeats():
    vectors, kinds = blobs([10] * 30 + [120], 0.2)
    vectors[300:] = vectors[300]
    assert adjusted_rand_score(kinds, gpuret.cluster(Index.from_vectors(vectors)).labels) == 1


def test_a_wide_area_of_a_like_texture_does_not_outrank_a_true_patch():
    def grain(side, smoothness, seed):
        noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(side, side)), smoothness)
        return (128 + 30 * noise / noise.std()).clip(0, 255).astype(np.uint8)

    scenes = [grain(160, 0.4, seed) for seed in range(3)]
    for seed, pixels in enumerate(scenes):
        pixels[33:65, 48:96] = grain(48, 1.5, 10 + seed)[:32]
    built = Index.build([*scenes, grain(256, 2, 20)], "signature", tile=32, stride=16)
    (regions,) = gpuret.locate(built, grain(64, 1.5, 30), k=3).regions
    assert sorted(one.picture for one in regions) == ["0", "1", "2"]


def test_tables_give_paths_and_each_tiles_box_on_disk(tmp_path):
    pictures = {"a/0.png": texture(0, 0, 128, 192), "b/0.png": texture(2, 0, 128, 192)}
    folder = write(tmp_path / "p", {name: pixels.repeat(2, 0).repeat(2, 1) for name, pixels in pictures.items()})
    built, path = Index.build(folder, "weibull", tile=64, max_side=192), str(folder / "a" / "0.png")
    boxes = [[left, top, 128, 128] for top in (0, 128) for left in (0, 128, 256)]
    classes, clusters = gpuret.classify(built, "folder", path), gpuret.cluster(built)
    for result in (classes, clusters):
        records, table = list(result.records())[:6], result.to_arrow().to_pylist()[:6]
        assert [(one["key"], one["path"], one["box"]) for one in records] == list(zip(built.keys, [path] * 6, boxes))
        assert [[one[name] for name in ("left", "top", "width", "height")] for one in table] == boxes
    assert classes.to_arrow()["label"].to_pylist() == classes.row_labels and len(list(classes.brief()[1])) == 1
    assert gpuret.outliers(built, [path, scene()]).to_arrow().sort_by("key")["path"].to_pylist() == [None, path]
    assert gpuret.locate(built, path, k=1).to_arrow()["path"].to_pylist() == [path]


@pytest.mark.parametrize("tile", [None, 32])
def test_a_saved_result_is_a_list_of_labels(tile, tmp_path):
    folder = write(tmp_path / "p", {f"{kind}-{n}.png": texture(kind, n) for kind in (0, 2) for n in range(3)})
    built = Index.build(folder, "weibull", tile=tile)
    found = gpuret.classify(built, {"p/0-0.png": "oak", "p/2-0.png": "ash"}, unknown=False)
    found.save(tmp_path / "found.csv")
    assert gpuret.labels_for(built, tmp_path / "found.csv") == found.row_labels


@pytest.mark.parametrize(
    ("folders", "classes"),
    [
        ("d/train/a d/train/b d/val/a d/Test/b", "d/a d/b d/a d/b"),
        ("train/a train/b val/a", "a b a"),
        ("d/a/train d/a/test d/b/train d/b/test", "d/a d/a d/b d/b"),
        ("x_train/x_train/a x_test/x_test/a x_test/x_test/b", "a a b"),
        ("train2017/cats/black val2017/cats/black val2017/dogs/black", "cats/black cats/black dogs/black"),
        ("train/train train/car val/train", "train car train"),
        ("d/cats/black d/dogs/black", "d/cats/black d/dogs/black"),
        ("d/toy_train d/train d/car", "d/toy_train d/train d/car"),
        ("d/train d/test", "d/train d/test"),
        ("d/freight_train d/crash_test d/car", "d/freight_train d/crash_test d/car"),
    ],
)
def test_splits_are_not_classes(folders, classes):
    keys = [f"{folder}/0.png" for folder in folders.split()]
    assert gpuret.labels_for(Index.from_vectors(np.eye(len(keys)), keys), "folder") == classes.split()


def test_split_folders_have_no_suspects(tmp_path):
    names = [f"{'train' if n % 3 else 'val'}/{kind}/{n}.png" for n, kind in enumerate(KINDS)]
    folder = write(tmp_path, dict(zip(names, textures(3, 8))))
    for sources in (folder, [folder / "train", folder / "val"]):
        built = Index.build(sources, "weibull")
        found = gpuret.classify(built, "folder")
        assert len(set(found.given_labels)) == len(gpuret.evaluate(built, "folder").per_class) == 3
        assert found.labels == found.given_labels and not found.suspects


def test_tiles_give_a_class_map(device):
    samples = [texture(kind, 3, 128, 128) for kind in (0, 2)]
    tiled = Index.build(samples, "weibull", keys=["ground", "patch"], tile=32, stride=16, device=device)
    found = gpuret.classify(tiled, "source", [scene()])
    grid = np.array(found.row_labels).reshape(13, 19)
    assert found.labels == ["ground"] and (grid[5:9, 10:14] == "patch").mean() > 0.8
    assert (grid[:, :7] == "ground").mean() > 0.9 and 'class="map"' in found.to_html()


def test_outlier_scores_are_mean_distances(device):
    built = Index.build([*textures(1, 12), texture(2)], "weibull", device=device)
    found = gpuret.outliers(built)
    assert_close(found.scores, built.pairwise().sort().values[:, 1:6].mean(1))
    assert found.order[0] == 12 and found.box(12) is None
    queries = [texture(0, 30), texture(1)]
    assert_close(gpuret.outliers(built, queries, k=2).scores, built.search(queries, 2).distances.mean(1))


def test_a_tiled_picture_is_as_odd_as_its_worst_part():
    good, how = [texture(0, seed, 128, 128) for seed in range(1, 4)], {"tile": 32, "stride": 16}
    found = gpuret.outliers(Index.build([*good, scene()], "weibull", **how))
    assert len(found.scores) == 4 and found.order[0] == 3 and is_on_patch(found.box(3))
    found = gpuret.outliers(Index.build(good, "weibull", **how), [texture(0, 9), scene()])
    assert found.order == [1, 0] and is_on_patch(found.box(1))
    alone = texture(0, 0, 160, 160)
    alone[64:96, 32:64] = texture(2, 0, 32, 32)
    left, top, _, _ = gpuret.outliers(Index.build([alone], "weibull", **how)).box(0)
    assert abs(left - 32) <= 16 and abs(top - 64) <= 16


@pytest.mark.parametrize("task", [gpuret.outliers, gpuret.locate, partial(gpuret.classify, labels=KINDS)])
def test_a_truncated_query_need_not_cost_the_others_results(task, index, tmp_path, caplog):
    paths = [tmp_path / f"{kind}.png" for kind in range(3)]
    for kind, path in enumerate(paths):
        Image.fromarray(texture(kind, 30)).save(path)
    paths[1].write_bytes(paths[1].read_bytes()[:900])
    for queries, how in ((paths, {}), (paths[1], {"strict": False})):
        with pytest.raises(ImageError, match=r"1\.png"):
            task(index, queries=queries, **how)
    assert not caplog.text
    found, without = task(index, queries=paths, strict=False), task(index, queries=paths[::2])
    assert list(found.skipped) == [f"{tmp_path.name}/1.png"] and str(paths[1]) in caplog.text
    assert list(found.rows()) == list(without.rows()) and not without.skipped and found.to_html() == without.to_html()


def test_cluster_finds_the_kinds_and_any_count(index):
    found = gpuret.cluster(index)
    assert adjusted_rand_score(KINDS, found.labels) == 1 and gpuret.cluster(index).labels == found.labels
    assert adjusted_rand_score(KINDS, gpuret.cluster(index, 3).labels) == 1
    for n in (1, 2, 5, 23, 24):
        sizes = np.bincount(gpuret.cluster(index, n).labels)
        assert len(sizes) == n and sizes.min() > 0 and (np.diff(sizes) <= 0).all()


def test_unconnected_clusters_merge_with_the_nearest():
    bright = [(texture(1, seed) // share) for share in (1, 2) for seed in range(12)]
    built = Index.build([*bright, *(texture(1, seed) // 40 for seed in range(12))], "weibull")
    assert gpuret.cluster(built, 2).labels == [0] * 24 + [1] * 12


def every_task(built, query):
    pictures = len(set(built.pictures))
    results = [gpuret.locate(built, query), gpuret.outliers(built), gpuret.outliers(built, query)]
    results += [gpuret.cluster(built), gpuret.cluster(built, min(2, len(built)))]
    results.append(gpuret.classify(built, [row % 2 for row in range(len(built))], query))
    if pictures > 1:
        results += [gpuret.classify(built, [n % 2 or other for n in range(pictures)]) for other in (0, None)]
    for result in results:
        json.dumps(list(result.records()), allow_nan=False)
        assert len(list(result.rows())) and result.summary() in parsed(result.to_html())[1]
    return results


@pytest.mark.parametrize("method", WITHOUT_WEIGHTS)
def test_every_method_serves_every_task(method):
    options = {"samples": 64} if method == "copula" else {}
    places, *_ = every_task(built := Index.build(textures(2, 2), method, **options), texture(1, 1))
    assert places.regions[0][0].picture == built.keys[3]


@pytest.mark.parametrize("tile", [None, 32, 64])
@pytest.mark.parametrize(
    "pictures",
    [textures(1, 1), textures(2, 1), [texture(0)] * 14, np.zeros((3, 64, 64, 3), np.uint8)],
    ids=["one", "two", "copies", "blank"],
)
def test_tiny_and_degenerate_indexes(pictures, tile):
    built = Index.build(pictures, "signature", tile=tile)
    every_task(built, texture(1))
    built.remove(built.keys)
    for task in (gpuret.cluster, gpuret.outliers, lambda empty: gpuret.locate(empty, texture(1))):
        with pytest.raises(UsageError, match="empty"):
            task(built)


def test_copies_are_one_cluster_and_do_not_make_new_pictures_unknown():
    built = Index.build([texture(0)] * 40 + [texture(2)] * 40, "weibull")
    assert gpuret.cluster(built).labels == [0] * 40 + [1] * 40
    assert gpuret.classify(built, [0] * 40 + [2] * 40, [texture(2, 1)]).labels == [2]


def test_results_pickle_and_ignore_the_default_dtype(index):
    torch.set_default_dtype(torch.float64)
    try:
        results = every_task(index, texture(0, 30))
    finally:
        torch.set_default_dtype(torch.float32)
    assert all(list(pickle.loads(pickle.dumps(one)).rows()) == list(one.rows()) for one in results)


@pytest.mark.parametrize("method", ["weibull", "signature"])
def test_knn_among_another_index(method, cli, tmp_path):
    rows, columns = Index.build(textures(3, 2)[::-1].copy(), method), Index.build(textures(3, 4), method)
    hits = rows.knn(3, other=columns)
    assert_close(hits.distances, columns.search(textures(3, 2)[::-1].copy(), 3).distances)
    assert hits.to_sparse().shape == (6, 12) and hits.distances[:, 0].max() < 1e-2
    rows.save(tmp_path / "a")
    columns.save(tmp_path / "b")
    cli("knn", tmp_path / "a", "-k", 3, tmp_path / "b", "-o", tmp_path / "k.npz")
    with np.load(tmp_path / "k.npz") as saved:
        assert saved["keys"][saved["indices"]].tolist() == hits.keys and saved["queries"].tolist() == rows.keys


COMMANDS = [
    ("locate", "i", "=cmd/<b>/0.png", "--box", "0,0,40,40"),
    ("classify", "i", "--labels", "folder"),
    ("classify", "i", "--labels", "folder", "=cmd"),
    ("outliers", "i"),
    ("cluster", "i"),
    ("duplicates", "=cmd", "--drop-list", "drop.txt"),
]


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
def test_commands_write_every_form_and_keep_names_as_text(command, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for kind, name in enumerate(("<b>", "\"><script>\x1b\u202e{{ 1 }}'")):
        (tmp_path / "=cmd" / name).mkdir(parents=True)
        for seed in range(3):
            Image.fromarray(texture(kind, seed)).save(tmp_path / "=cmd" / name / f"{seed}.png")
    Image.fromarray(texture(1, 0)).save("=cmd/<b>/copy.png")
    cli("index", "=cmd", "-o", "i", "--method", "weibull", "--tile", 32)
    printed = cli(*command, "--html", "page.html").out
    assert "=cmd/" in printed and "\x1b" not in printed
    tags, text = parsed(Path("page.html").read_text("utf-8"))
    assert "script" not in tags and "img" in tags and "=cmd/<b>/" in text and "\u202e" not in text
    for kind in ("csv", "json", "csv", "json"):
        assert cli(*command, "-o", f"out.{kind}").out == ""
        assert Path(f"out.{kind}").read_bytes().decode() == cli(*command, "--format", kind).out
    cells = [cell for row in csv.reader(io.StringIO(Path("out.csv").read_text("utf-8"))) for cell in row]
    assert any(cell.startswith("'=cmd") for cell in cells) and not any(cell.startswith("=") for cell in cells)
    first = json.loads(Path("out.json").read_bytes())[0]
    if command[0] == "locate":
        assert list(first) == ["query", "regions"] and list(first["regions"][0]) == [
            "picture",
            "box",
            "distance",
            "path",
        ]
    if command[0] == "duplicates":
        assert len(Path("drop.txt").read_text("utf-8").splitlines()) == 1


@pytest.mark.parametrize(
    "text", ["key,label\na.png,oak\n", '[{"key": "a.png", "label": "oak"}]', '["a.png"]', "[1].png"]
)
def test_a_users_list_is_not_replaced(text, index, tmp_path):
    (path := tmp_path / "mine.json").write_text(text)
    with pytest.raises(StoreError, match="not an earlier output"):
        gpuret.cluster(index).save(path)
    assert path.read_text() == text


def test_a_page_is_bounded_and_says_so(index):
    shown = index.snapshot().shown
    sections = (Section(f"part {n}", cards(shown, range(24)), 24) for n in range(10**9))
    tags, text = parsed(render([Report("Many", "", sections, 10**9, "parts")], max_pictures=30))
    assert tags.count("figure") == 28 and "20 more not shown" in text and "first 2 of 1,000,000,000 parts" in text


def test_maps_average_heat_and_take_the_commonest_class():
    tiles = np.array([(0, 0, 4, 2), (2, 0, 4, 2), (2, 0, 2, 2)])
    alpha = np.asarray(Overlay((2, 8), tiles=tiles, heat=np.array([1.0, 0, 0])).map())[0, ::2, 3]
    assert alpha[0] > alpha[1] > alpha[2] == alpha[3] == 0
    colours = np.asarray(Overlay((2, 8), tiles=tiles, classes=np.array([0, 1, 1])).map())[0, ::2].tolist()
    assert colours[0] != colours[1] == colours[2] and colours[3][3] == 0
