"""URLs as sources, against servers on loopback."""

import base64
import io
import json
import shutil
import tarfile
import zipfile
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import fsspec.config
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tifffile
from PIL import Image

import gpuret
from bench.servers import SeaweedFS, free_ports
from gpuret import Index, index_into
from tests.pictures import assert_same_index, texture, textures, write_folder


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """No store has its real address, in this process or a worker, and none looks for credentials."""
    nowhere = f"http://127.0.0.1:{free_ports(1)[0]}"
    for name, value in {"ENDPOINT_URL": nowhere, "EC2_METADATA_DISABLED": "true"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon", "endpoint_url": nowhere, "project": "test"})
    monkeypatch.setattr("gpuret.sources.remote.client.FIRST_PAUSE", 0.01)


@pytest.fixture(scope="module")
def seaweed(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS is not installed")
    server = SeaweedFS(tmp_path_factory.mktemp("seaweed"))
    yield server
    server.stop()


@pytest.fixture
def bucket(seaweed, folder, monkeypatch):
    """A function that makes s3://data/... hold what the folder does, and returns the URL."""
    for name, value in seaweed.environment.items():
        monkeypatch.setenv(name, value)
    files, place = seaweed.files(), f"data/{folder.parent.name}/pictures"

    def upload():
        wanted = {f"{place}/{one.relative_to(folder)}": one.read_bytes() for one in folder.rglob("*") if one.is_file()}
        for gone in set(files.find(place)) - set(wanted):
            files.rm_file(gone)
        files.pipe(wanted, batch_size=1)
        return f"s3://{place}"

    return upload


def png(pixels):
    Image.fromarray(pixels).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def add_archives(folder):
    """One of each kind, with files that a part of a download does not hold, and names that need quoting."""
    pictures = [png(one) for one in textures(4, 10)]
    for name, mode in [("a.tar", "w"), ("b.tar.gz", "w:gz")]:
        with tarfile.open(folder / name, mode) as archive:
            for number, data in enumerate(pictures):
                (info := tarfile.TarInfo(f"{number}.png")).size = len(data)
                archive.addfile(info, io.BytesIO(data))
    with pa.CompressedOutputStream(folder / "c.tar.zst", "zstd") as file:
        file.write((folder / "a.tar").read_bytes())
    with zipfile.ZipFile(folder / "d.zip", "w") as archive:
        for number, data in enumerate(pictures):
            archive.writestr(f"{number}.png", data)
    pq.write_table(pa.table({"image": pictures}), folder / "e.parquet", row_group_size=7, use_dictionary=False)
    np.save(folder / "f.npy", textures(4, 10))
    tifffile.imwrite(
        folder / "deep #1 é&%20.tif", texture(1, 0, 400, 400) * np.uint16(16) + texture(2, 0, 400, 400) // 16
    )
    (folder / "empty.png").touch()
    (folder / "notes.md").write_text("no picture")


def downloads(server):
    return sum(count for (method, path), count in server.requests.items() if method == "GET" and path[-1] != "/")


@pytest.mark.parametrize(("ranges", "workers"), [(True, 0), (True, 2), (False, 0)])
def test_a_web_folder_indexes_as_its_files_do(web, folder, ranges, workers):
    add_archives(folder)
    web.ranges = ranges
    local, remote = Index.build(folder, "weibull"), Index.build(f"{web.url}/pictures", "weibull", workers=workers)
    assert_same_index(remote, local)
    assert remote.skipped == {f"{web.url}/pictures/empty.png": "the file is empty"} and remote.ranges == local.ranges
    assert remote.sources == {"pictures": f"{web.url}/pictures"}


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_a_bucket_indexes_as_its_files_do(bucket, folder, workers):
    add_archives(folder)
    remote = Index.build(url := bucket(), "weibull", workers=workers)
    assert_same_index(remote, Index.build(folder, "weibull"))
    assert remote.skipped == {f"{url}/empty.png": "the file is empty"}
    hits = remote.search([f"{url}/kind1/2.png", f"{url}/kind0/"], 1)
    assert hits.distances.max() < 1e-5 and hits.to_html().count("<img") == 10
    with pytest.raises(gpuret.ImageError, match="404"):
        remote.search(f"{url}/kind1/none.png")


def edit(folder):
    (folder / "kind0" / "0.png").unlink()
    (folder / "kind0" / "1.png").rename(folder / "kind1" / "moved.png")
    for name in ("kind2/0.png", "kind2/new.png"):
        Image.fromarray(texture(4, len(name))).save(folder / name)


def assert_caught_up(path, done, folder):
    assert (done.indexed, done.moved, done.pruned) == (2, 1, 1)
    stored, expected = Index.load(path), Index.build(folder, "weibull")
    assert sorted(stored.keys) == expected.keys and expected.knn(1, other=stored).distances.max() < 1e-5


@pytest.mark.slow
def test_a_bucket_is_caught_up_with(bucket, folder, tmp_path):
    index_into(tmp_path / "i", bucket(), method="weibull")
    edit(folder)
    assert_caught_up(tmp_path / "i", index_into(tmp_path / "i", bucket(), prune=True), folder)


@pytest.mark.parametrize("etags", [True, False])
def test_a_web_folder_is_caught_up_with(web, folder, tmp_path, etags):
    web.etags = etags
    index_into(tmp_path / "i", f"{web.url}/pictures/", method="weibull")
    edit(folder)
    assert_caught_up(tmp_path / "i", index_into(tmp_path / "i", f"{web.url}/pictures/", prune=True), folder)


def test_what_is_unchanged_is_not_downloaded_again(web, folder, tmp_path):
    add_archives(folder)
    (folder / "empty.png").unlink()
    first = index_into(tmp_path / "i", f"{web.url}/pictures/", method="weibull")
    web.requests.clear()
    again = index_into(tmp_path / "i", f"{web.url}/pictures/", prune=True)
    assert (again.unchanged, again.rows, downloads(web)) == (first.indexed, first.rows, 0)
    Index.load(tmp_path / "i").remove("pictures/a.tar/3.png").save(tmp_path / "i")
    assert index_into(tmp_path / "i", f"{web.url}/pictures/").indexed == 1
    assert {path for method, path in web.requests if method == "GET" and path[-1] != "/"} == {"/pictures/a.tar"}


def test_opening_and_searching_fetch_nothing(web, folder, tmp_path, cli):
    add_archives(folder)
    cli("index", f"{web.url}/pictures/", "--method", "weibull", "--tile", 64, "-o", path := tmp_path / "i")
    web.requests.clear()
    found = cli("search", path, folder / "kind0" / "0.png", "-k", 300, "--format", "json").out
    assert f"{web.url}/pictures/kind0/0.png" in found and "deep%20%231%20%C3%A9&%2520.tif" in found
    for command in (["info"], ["verify"], ["compact"], ["outliers"], ["cluster"], ["classify", "--labels", "folder"]):
        cli(command[0], path, *command[1:])
    cli("knn", path, "-k", 2, "-o", tmp_path / "graph.csv")
    cli("index", write_folder(tmp_path / "more", 1, 1), "-o", path)
    assert not web.requests
    hits = Index.load(path).search_keys(["pictures/a.tar/0.png#0,0", "pictures/kind1/1.png#0,0"], 1)
    assert hits.to_html().count("<img") == 4
    web.requests.clear()
    members = Index.load(path).search_keys([f"pictures/a.tar/{number}.png#0,0" for number in range(9)], 1)
    assert members.to_html().count("<img") == 18 and web.requests["HEAD", "/pictures/a.tar"] <= 2
    web.stop()
    assert hits.to_html().count("<img") == 0


def test_requests_are_in_flight_together(web, folder):
    for number in range(200):
        shutil.copy(folder / "kind0" / "0.png", folder / f"{number}.jpg")
    web.delay = 0.05
    assert len(Index.build(f"{web.url}/pictures/", "weibull", workers=0)) == 212 and 32 <= web.most_at_once <= 64


@pytest.mark.parametrize("fault", [503, 429, "cut", "hang"])
def test_a_passing_failure_costs_nothing_and_a_lasting_one_only_its_file(web, folder, fault, monkeypatch):
    monkeypatch.setenv("GPURET_TIMEOUT", "1")
    with tarfile.open(folder / "a.tar", "w") as archive:
        archive.add(folder / "kind1", "inner")
    expected = Index.build(folder, "weibull").remove("pictures/kind2/3.png")
    web.fault = lambda method, path, _: fault if "2/3" in path or web.requests[method, path] in (1, 3) else None
    web.fault = lambda method, path, _, fault=web.fault: None if path[-1] == "/" else fault(method, path, _)
    index = Index.build(f"{web.url}/pictures/", "weibull", workers=0)
    assert_same_index(index, expected)
    ((url, reason),) = index.skipped.items()
    assert url.endswith("kind2/3.png") and {"cut": "cut short", "hang": "timed out"}.get(fault, str(fault)) in reason


@pytest.mark.slow
def test_a_part_of_an_archive_that_is_never_served_prunes_nothing(web, folder, tmp_path):
    add_archives(folder)
    rows = index_into(tmp_path / "i", f"{web.url}/pictures/", method="weibull").rows
    (folder / "a.tar").touch()
    web.fault = lambda _, path, headers: (
        500 if path.endswith("a.tar") and "=0-" not in headers.get("range", "=0-") else None
    )
    done = index_into(tmp_path / "i", f"{web.url}/pictures/", prune=True)
    assert (done.rows, done.pruned) == (rows, 0) and "500" in done.skipped[f"{web.url}/pictures/a.tar"]


def test_a_damaged_archive_is_never_taken_for_a_whole_one(web, folder, tmp_path):
    with tarfile.open(path := tmp_path / "a.tar", "w") as archive:
        archive.add(folder, "")
    index_into(tmp_path / "i", f"{web.url}/a.tar", method="weibull")
    with tarfile.open(path) as archive:
        path.write_bytes(path.read_bytes()[: archive.getmembers()[8].offset])
    for _ in range(2):
        done = index_into(tmp_path / "i", f"{web.url}/a.tar", prune=True)
        assert (done.rows, list(done.skipped)) == (12, [f"{web.url}/a.tar"])


def test_a_folder_that_is_not_found_is_not_taken_for_a_picture(web, folder, tmp_path, cli):
    cli("index", folder, "--method", "weibull", "-o", tmp_path / "i")
    assert "404" in cli("index", f"{web.url}/pictures/none", "-o", tmp_path / "i", status=1).err
    assert list(Index.load(tmp_path / "i").sources) == ["pictures"]


def test_an_archive_that_is_sent_as_compressed_content(web, folder, tmp_path):
    add_archives(folder)

    def answer(target, headers, plain=web.answer):
        status, fields, body = plain(target, headers)
        return status, fields | {"Content-Encoding": "gzip"}, body

    web.answer = answer
    assert len(Index.build(f"{web.url}/pictures/b.tar.gz", "weibull", workers=0)) == 40


@pytest.mark.parametrize("how", ["stopped", 403, 404, 503, "blank page", "files refused"])
@pytest.mark.parametrize("listed", [False, True])
def test_a_store_that_fails_is_not_taken_for_deleted_files(web, folder, tmp_path, how, listed):
    source = f"{web.url}/pictures/"
    if listed:
        urls = [f"{source}{path.relative_to(folder)}\n" for path in folder.glob("*/*")]
        (source := tmp_path / "list.txt").write_text("".join(urls))
    index_into(tmp_path / "i", source, method="weibull")
    if how == "stopped":
        web.stop()
    elif how == "blank page":
        web.fault = lambda _, path, __: 200 if path.rstrip("/").endswith("kind1") else None
    else:
        web.fault = lambda _, path, __: (403 if "kind1/" in path[:-1] else None) if how == "files refused" else how
    try:
        assert index_into(tmp_path / "i", source, prune=True).pruned == 0
    except gpuret.GpuretError as error:
        assert web.url in str(error)
    assert len(Index.load(tmp_path / "i")) == 12


def stop_then_resume(source, stop, start, path, expected, cli, monkeypatch):
    """The store stops once the job has committed something."""
    write, stops = gpuret.store.folder.Folder.write_shard, iter([stop])
    with monkeypatch.context() as patch:
        patch.setattr("gpuret.pipeline.stages.BATCH_BYTES", 1)
        patch.setattr(gpuret.store.folder.Folder, "write_shard", lambda *a: (write(*a), next(stops, int)())[0])
        command = ["index", source, "--method", "weibull", "--memory", "16M", "--workers", 2, "-o", path]
        assert "cannot be reached" in cli(*command, status=1).err
    assert 0 < len(Index.load(path)) < len(expected) and "unfinished" in cli("info", path).out
    start()
    cli(*command)
    assert_same_index(Index.load(path), expected)
    assert not Index.load(path).skipped and "complete" in cli("info", path).out


def many_tiles(folder, shards):
    tiles = [png(one) for one in textures(5, 8)]
    for shard in range(20):
        with tarfile.open(folder / f"{shard}.tar", "w") if shards else io.BytesIO() as archive:
            for number, data in enumerate(tiles):
                (info := tarfile.TarInfo(f"{number}.png")).size = len(data)
                archive.addfile(info, io.BytesIO(data)) if shards else (folder / f"{shard}-{number}.png").write_bytes(
                    data
                )
    return Index.build(folder, "weibull")


@pytest.mark.slow
@pytest.mark.parametrize("shards", [False, True])
def test_a_web_server_stops_in_mid_job(web, folder, tmp_path, cli, monkeypatch, shards):
    expected, web.delay = many_tiles(folder, shards), 0.05
    stop_then_resume(f"{web.url}/pictures/", web.stop, web.start, tmp_path / "i", expected, cli, monkeypatch)


@pytest.mark.slow
def test_an_s3_server_stops_in_mid_job(seaweed, bucket, folder, tmp_path, cli, monkeypatch):
    expected = many_tiles(folder, shards=True)
    stop_then_resume(bucket(), seaweed.stop, seaweed.start, tmp_path / "i", expected, cli, monkeypatch)


def test_a_dead_host_in_a_list_of_several_costs_only_its_files(web, folder, tmp_path):
    dead = f"http://127.0.0.1:{free_ports(1)[0]}"
    urls = [f"{web.url}/pictures/kind0/0.png", f"{web.url}/pictures/kind0/none.png", f"{dead}/a.png", f"{dead}/b.png"]
    (tmp_path / "list.txt").write_text("\n".join(urls))
    done = index_into(tmp_path / "i", tmp_path / "list.txt", method="weibull")
    assert done.rows == 1 and done.skipped == dict(
        zip(urls[1:], ["the server answered 404 Not Found", *["no connection"] * 2])
    )


@pytest.mark.parametrize(
    "query", ["X-Amz-Date={0}&X-Amz-Signature=hush{0}", "sv=1&se={0}&sig=hush%2B{0}", "token=hush{0}"]
)
def test_no_secret_is_stored_or_printed(web, folder, tmp_path, cli, query):
    def check(method, target, headers):
        is_user = headers.get("authorization") == "Basic " + base64.b64encode(b"me:hushword").decode()
        return None if method == "GET" and is_user and target.endswith(query.format(signing)) else 403

    web.fault, printed, path = check, [], tmp_path / "i"
    names = [*(f"pictures/{one.relative_to(folder)}" for one in sorted(folder.glob("*/*"))), "pictures/none.png"]
    for signing in range(2):  # the second list is signed anew
        urls = [f"{web.url.replace('//', '//me:hushword@')}/{name}?{query.format(signing)}" for name in names]
        (tmp_path / "list.txt").write_text("\n".join(urls))
        printed += cli("index", tmp_path / "list.txt", "--method", "weibull", "-o", path)
    assert "0 files indexed, 12 unchanged" in printed[-1] and Index.load(path).keys == names[:-1]
    printed += cli("search", path, urls[0], urls[-1], "--format", "json", "--html", tmp_path / "page.html", status=1)
    printed += cli("duplicates", *urls, "--format", "csv")
    printed += cli("info", path, urls[0], status=2)
    printed += cli("info", urls[0], status=2)
    printed += cli("index", urls[0].replace("0.png", "list.txt"), "-o", path, status=1)
    printed += cli("info", path)
    web.stop()
    printed += cli("index", urls[0], "-o", path, status=1)
    written = [file.read_bytes().decode("latin-1") for file in (*path.iterdir(), tmp_path / "page.html")]
    assert not [text for text in (*printed, *written) if "hush" in text]


def test_urls_that_differ_only_in_their_queries_are_different_files(web, folder):
    answer = web.answer
    web.answer = lambda target, headers: answer(f"/pictures/kind0/{target[-1]}.png", headers)
    urls = [f"{web.url}/get?{name}={number}" for name in ("id", "token") for number in range(3)]
    index = Index.build(urls, "weibull")
    assert len(set(index.keys)) == 6 and index.search(urls[:3], 2).distances.max() < 1e-5
    assert not gpuret.duplicates(urls).groups


def test_a_bucket_of_google_cloud_storage(web, folder, monkeypatch):
    """The server gives the three calls of that store's JSON API that gcsfs makes."""
    add_archives(folder)

    def described(path):
        return {"name": str(path.relative_to(folder.parent)), "size": str(path.stat().st_size), "generation": "1"}

    def answer(target, headers, plain=web.answer):
        url = urlsplit(target)
        name, query = unquote(url.path.partition("/o")[2].partition("/")[2]), parse_qs(url.query)
        if "download" in url.path:
            return plain(f"/{url.path.partition('/o/')[2]}", headers)
        if name:
            found = (folder.parent / name).is_file()
            return (200, {}, json.dumps(described(folder.parent / name)).encode()) if found else (404, {}, b"")
        items = [described(path) for path in sorted(folder.rglob("*")) if path.is_file()]
        items = [item for item in items if item["name"].startswith(query.get("prefix", [""])[0])]
        return 200, {}, json.dumps({"kind": "storage#objects", "items": items}).encode()

    web.answer = answer
    monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon", "endpoint_url": web.url, "project": "test"})
    index = Index.build("gs://data/pictures", "weibull", workers=1)
    assert_same_index(index, Index.build(folder, "weibull"))
    assert index.search("gs://data/pictures/kind1/0.png", 1).distances.item() < 1e-5


def test_labels_and_keys_may_be_signed_urls(web, folder, tmp_path):
    paths = sorted(folder.glob("*/*"))
    urls = [f"{web.url}/pictures/{path.relative_to(folder)}?w=2&X-Amz-Signature=hush" for path in paths]
    (tmp_path / "list.csv").write_text("url,label\n" + "".join(f"{url},{n // 4}\n" for n, url in enumerate(urls)))
    listed, expected = f"{web.url}/list.csv?token=hush", [str(n // 4) for n in range(12)]
    index = Index.build(listed, "weibull")
    vectors = Index.from_vectors(index.features["scale"], keys=listed)
    assert vectors.keys == [url.partition("&")[0] for url in urls]
    assert gpuret.labels_for(index, listed) == gpuret.labels_for(vectors, listed) == expected


def test_mistakes_are_named(folder, tmp_path, cli, monkeypatch):
    assert "ftp:// is not supported" in cli("index", "ftp://127.0.0.1/a.png", "-o", tmp_path / "i", status=1).err
    assert "on a disk" in cli("index", folder, "-o", "s3://data/index", status=2).err
    monkeypatch.setattr("gpuret.sources.remote.stores.find_spec", lambda name: None)
    for url, package in [("s3://data/a", "s3fs"), ("gs://data/a.tar", "gcsfs"), ("https://127.0.0.1/a.png", "aiohttp")]:
        assert package in cli("index", url, "-o", tmp_path / "i", status=1).err
    assert not Path("s3:").exists() and len(Index.build(folder.as_uri(), "weibull")) == 12


def test_a_source_can_be_relocated_to_a_store(web, folder, tmp_path, cli):
    index_into(tmp_path / "i", folder, method="weibull")
    cli("relocate", tmp_path / "i", "pictures", f"{web.url}/pictures/")
    done = index_into(tmp_path / "i", f"{web.url}/pictures/", prune=True)
    assert (done.rows, done.unchanged, done.indexed) == (12, 12, 0)


@pytest.mark.parametrize("url", ["https://me:hush@host/a b.png?sig=hush", "s3:/me:hush@bucket/a", "http://h/x?hush"])
def test_no_error_quotes_a_secret(url):
    message = str(gpuret.UsageError(f"is it a list? {url!r} and {url}: mend it"))
    assert "hush" not in message and message.startswith("is it a list? '") and message.endswith(": mend it")
