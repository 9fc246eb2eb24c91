"""Shards in stores: MinIO behind a faulty proxy, and stand-ins for the rest. All are on 127.0.0.1 with dummy keys."""

import collections
import gc
import io
import json
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import threading
import time
import traceback
from datetime import timedelta
from pathlib import Path
from unittest import mock
from urllib.parse import parse_qs, unquote

import numpy as np
import obstore
import pytest

import jax_dataloader as jdl
from jax_dataloader.cli import main
from jax_dataloader.storage import blockcache, remote
from jax_dataloader.storage.access import Storage
from tools.shard_server import ShardServer

MINIO = shutil.which("minio") or shutil.which("minio", path=Path(__file__).parents[1] / ".venv-s3" / "bin")
KEYS = {"access_key_id": "dummy-key-id", "secret_access_key": "dummy-secret-key"}
QUICK = {"retry_config": {"max_retries": 3, "backoff": {"init_backoff": timedelta(milliseconds=1)}}}
ROWS, BLOCK = 96, 40_000


def content(row, version=0):
    return np.random.default_rng([row, version]).bytes(9000)


def shard(number, version=0):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        for row in range(32 * number, 32 * number + 32):
            for name, data in [(f"{row}.cls", b"%d" % row), (f"{row}.bin", content(row, version))]:
                member = tarfile.TarInfo(name)
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
    return file.getvalue()


def loader_of(source, **options):
    return jdl.DataLoader(source, batch_size=8, shuffle=True, seed=0, **options)


def rows_of(batches):
    pairs = [pair for batch in batches for pair in zip(batch["cls"].tolist(), batch["bin"], strict=True)]
    assert all(data == content(row) for row, data in pairs)
    return [row for row, _ in pairs]


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch, tmp_path):
    """No setting of this machine may lead anywhere else, and each test has a cold cache."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "AZURE_", "MINIO_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "*")

    def resolve(host, *rest, _resolve=socket.getaddrinfo, **options):
        if host != "127.0.0.1":
            pytest.fail(f"A test asked for {host}")
        return _resolve(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setenv("JAX_DATALOADER_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The shards in a folder called bucket, and their index."""
    (folder := tmp_path_factory.mktemp("store") / "bucket").mkdir()
    for number in range(3):
        (folder / f"{number}.tar").write_bytes(shard(number))
    jdl.TarDataset(folder, block_size=BLOCK).save_index(folder / "index")
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    rows = rows_of(loader_of(jdl.TarDataset(folder, block_size=BLOCK)))
    assert sorted(rows) == list(range(ROWS))
    return rows


@pytest.fixture
def server(folder):
    with ShardServer(folder.parent) as server:
        yield server


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    """The port of a real S3 server, and a client of its one bucket."""
    if MINIO is None:
        pytest.skip("MinIO is not installed, so S3 was not tested. `make s3` installs it.")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    (data := tmp_path_factory.mktemp("minio") / "data" / "bucket").mkdir(parents=True)
    env = {"MINIO_ROOT_USER": KEYS["access_key_id"], "MINIO_ROOT_PASSWORD": KEYS["secret_access_key"]}
    env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CI_CD": "on", "HOME": str(data.parents[1])}
    command = [MINIO, "server", "--quiet", "--address", f"127.0.0.1:{port}", data.parent]
    with subprocess.Popen(command, env=env) as process:
        try:
            options = {"endpoint": f"http://127.0.0.1:{port}", "client_options": {"allow_http": True}}
            store = obstore.store.S3Store("bucket", retry_config={"max_retries": 0}, **KEYS, **options)
            deadline = time.monotonic() + 120
            while True:
                try:
                    store.put("ready", b"")
                    break
                except obstore.exceptions.GenericError:
                    assert process.poll() is None and time.monotonic() < deadline, "MinIO did not start"
                    time.sleep(0.1)
            yield port, store
        finally:
            process.kill()


class Bucket(ShardServer):
    """A proxy in front of MinIO, which holds a new copy of the shards."""

    def __init__(self, port, store, folder):
        super().__init__(port)
        self.store, self.options = store, {**KEYS, **QUICK, "endpoint": self.url}
        for path in folder.iterdir():
            store.put(f"train/{path.name}", path.read_bytes())

    def open(self, paths="s3://bucket/train/{0..2}.tar", index="s3://bucket/train/index", **options):
        return jdl.TarDataset(paths, index=index, storage_options=self.options | options)


@pytest.fixture
def bucket(minio, folder):
    with Bucket(*minio, folder) as bucket:
        yield bucket


def failure(work, kind, *parts):
    """Checks that `work` raises `kind`, with each of `parts` in the message and no secret in the traceback."""
    with pytest.raises(kind) as caught:
        work()
    assert all(part in str(caught.value) for part in parts), caught.value
    error = caught.value
    while error is not None:
        assert "dummy-" not in "".join(traceback.format_exception_only(error)) + repr(error)
        error = error.__cause__ or error.__context__


@pytest.mark.parametrize("paths", ["train", "train/", "train/*.tar", "**/[0-2].tar", "train/{0..2}.tar"])
def test_s3_paths(bucket, expected, paths):
    assert rows_of(loader_of(bucket.open(f"s3://bucket/{paths}"))) == expected


def upload(bucket, folder, prefix):
    for path in folder.rglob("*"):
        if path.is_file():
            bucket.store.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
    return f"s3://bucket/{prefix}"


def test_a_tfds_folder_on_s3(bucket):
    local = Path(__file__).parent / "samples/tfds/shapes/1.0.0"
    source = jdl.TFDSDataset(upload(bucket, local, "shapes"), "validation", storage_options=bucket.options)
    np.testing.assert_equal(source[:], jdl.TFDSDataset(local, "validation")[:])
    assert source.classes == ["disc", "square", "triangle"]
    assert not [request for request in bucket.requests if "-train." in request.path]


@pytest.mark.filterwarnings("ignore:.*onsolidated metadata")
@pytest.mark.parametrize("version, consolidated", [(2, True), (2, False), (3, False)])
def test_a_zarr_store_on_s3(bucket, tmp_path, version, consolidated):
    import xarray

    data = xarray.Dataset({"n": ("time", np.arange(40)), "land": ("lat", [1, 0])})
    data.to_zarr(tmp_path / "a", zarr_format=version, consolidated=consolidated, encoding={"n": {"chunks": (4,)}})
    url = upload(bucket, tmp_path / "a", f"{version}{consolidated}.zarr")
    source = jdl.XarrayDataset(url, storage_options=bucket.options)
    assert source.windows(2)[[38, 3]]["n"].tolist() == [[38, 39], [3, 4]] and source.static["land"].tolist() == [1, 0]


def test_a_long_range_is_listed_and_a_longer_one_needs_only_the_index(bucket, tmp_path):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        tar.addfile(tarfile.TarInfo("a.txt"))
    for number in range(1100):
        (tmp_path / f"{number:04}.tar").write_bytes(file.getvalue())
    for number in range(70):
        bucket.store.put(f"many/{number:04}.tar", file.getvalue())
    jdl.TarDataset(tmp_path / "*.tar").save_index(tmp_path / "index")
    assert len(bucket.open("s3://bucket/many/{0000..0069}.tar", tmp_path / "index")) == 70
    assert len(bucket.requests) == 1
    source = bucket.open("s3://bucket/many/{0000..1099}.tar", tmp_path / "index")
    assert len(source) == 1100 and len(bucket.requests) == 1 and source[69] == {"__key__": "a", "txt": ""}
    failure(lambda: source[70], jdl.StorageError, "s3://bucket/many/0070.tar", "Check the path")


def test_the_scan_fills_the_cache_and_is_made_once(bucket, folder, expected):
    for _ in range(2):
        source = jdl.TarDataset("s3://bucket/train/{0..2}.tar", storage_options=bucket.options, block_size=BLOCK)
        assert rows_of(loader_of(source)) == expected
    assert bucket.bytes_sent == sum(path.stat().st_size for path in folder.glob("*.tar"))


def test_the_commands_take_keys_from_the_environment(bucket, expected, tmp_path, monkeypatch, capsys):
    for name, value in {**KEYS, "endpoint": bucket.url}.items():
        monkeypatch.setenv(f"AWS_{name.upper()}", value)
    assert main(["index", "s3://bucket/train", "--output", f"{tmp_path}/index", "--block-size", str(BLOCK)]) == 0
    assert rows_of(loader_of(bucket.open(index=tmp_path / "index"))) == expected
    assert main(["inspect", "s3://bucket/train/*.tar"]) == 0 and "jdl.TarDataset(" in capsys.readouterr().out


@pytest.mark.parametrize("fault", [503, 500, 429, "reset", "cut", "stall"])
def test_passing_faults_change_no_batch(bucket, expected, fault):
    left = collections.defaultdict(lambda: [fault] * (1 if fault == "stall" else 2))
    bucket.fault = lambda method, path: left[method, path].pop() if left[method, path] else None
    source = bucket.open(client_options={"read_timeout": "1s"} if fault == "stall" else {})
    with loader_of(source, num_workers=2) as loader:
        assert rows_of(loader) == expected and loader.stats().retries >= 3


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2}, {"num_workers": 1, "worker_type": "process"}])
def test_a_network_failure_is_never_skipped(bucket, expected, workers):
    with loader_of(bucket.open(), on_error="skip", **workers) as loader:
        bucket.fault = lambda method, path: "reset" if path.endswith("1.tar") else None
        failure(lambda: list(loader), jdl.StorageError, "s3://bucket/train/1.tar", "4 tries", "max_retries")
        bucket.fault = lambda method, path: None
        loader.set_epoch(0)
        rest = rows_of(loader)
        assert not loader.skipped and rest and rest == expected[-len(rest) :]


@pytest.mark.parametrize("what", ["has changed", "has been deleted"])
def test_an_object_that_changes_in_a_run(bucket, what):
    batches = iter(jdl.DataLoader(bucket.open(), batch_size=8, on_error="skip"))
    bucket.fault = lambda method, path: 400 if path.endswith("2.tar") else None  # Keeps it from being fetched ahead
    assert rows_of([next(batches)]) == list(range(8))
    bucket.store.put("train/2.tar", shard(2, version=1)) if "changed" in what else bucket.store.delete("train/2.tar")
    bucket.fault = lambda method, path: None
    failure(lambda: rows_of(batches), jdl.StorageError, f"s3://bucket/train/2.tar {what}", "open the dataset again")


def test_a_new_version_is_not_served_from_the_cache(bucket):
    assert bucket.open()[0]["bin"] == content(0)
    bucket.store.put("train/0.tar", shard(0, version=1))
    assert bucket.open()[0]["bin"] == content(0, version=1)


@pytest.mark.parametrize("wrong", KEYS)
@pytest.mark.parametrize("paths", ["s3://bucket/train/0.tar", "s3://bucket/train/*.tar"])
def test_a_wrong_key(bucket, paths, wrong):
    parts = "s3://bucket/train", "refused", "Check the keys"
    failure(lambda: bucket.open(paths, None, **{wrong: "dummy-wrong"}), jdl.StorageError, *parts)


@pytest.mark.parametrize("paths", ["s3://bucket/train/*.tgz", "s3://bucket/train/7.tar", "s3://absent/train"])
def test_paths_that_name_nothing(bucket, paths):
    failure(lambda: bucket.open(paths), FileNotFoundError, paths, "Check the path")


def test_a_stale_index(bucket):
    bucket.store.put("train/1.tar", shard(1) + shard(0))
    failure(bucket.open, jdl.ConfigurationError, "stale", "s3://bucket/train/1.tar", "jax-dataloader index")


def test_a_server_that_ignores_ranges(server, folder):
    server.fault = lambda method, path: "ignore ranges"
    source = jdl.TarDataset(f"{server.url}/bucket/0.tar", index=folder / "index")
    failure(lambda: list(loader_of(source, on_error="skip")), jdl.StorageError, "0.tar ignores byte ranges", "copy it")


def test_a_full_disk(server, folder, expected, tmp_path):
    def open_on_full_disk(path, mode, **options):
        return open("/dev/full" if str(path).endswith(".part") else path, mode, **options)

    if not os.path.exists("/dev/full"):
        pytest.skip("This system has no /dev/full")
    source = jdl.TarDataset(f"{server.url}/bucket/{{0..2}}.tar", index=folder / "index")
    with mock.patch.object(blockcache, "open", open_on_full_disk, create=True):
        parts = ".tar", str(tmp_path / "cache"), "free some space", "cache_dir"
        failure(lambda: list(loader_of(source, on_error="skip")), jdl.StorageError, *parts)
    assert rows_of(loader_of(source)) == expected


def test_no_secret_is_shown_or_kept(bucket, expected, tmp_path):
    signed = obstore.sign(bucket.store, "GET", [f"train/{number}.tar" for number in range(3)], timedelta(hours=1))
    secrets = [*KEYS.values(), *(parse_qs(url)["X-Amz-Signature"][0] for url in signed)]
    for source in [bucket.open(), jdl.TarDataset(signed, block_size=BLOCK)]:
        assert rows_of(loader := loader_of(source)) == expected
        source.save_index(tmp_path / "index")
        with np.load(tmp_path / "index") as index:
            shown = [index["header"].tobytes(), repr(source), repr(vars(source)), repr(loader), source.row_origin(0)]
        shown += [json.dumps(loader.get_state()), loader.get_metadata(), loader.stats()]
        assert "127.0.0.1" not in str(shown[0]) + shown[5] and "bucket" not in str(shown[0])
        shown += [(path, path.read_bytes()) for path in (tmp_path / "cache").rglob("*") if path.is_file()]
        assert not any(secret in str(shown) for secret in secrets)
    failure(lambda: jdl.TarDataset(signed[0][:-4] + "0000"), jdl.StorageError, "train/0.tar", "expired")


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_the_requests_for_gcs_and_azure(server, folder, expected, scheme):
    """Both read objects with plain ranged requests, so a web server can stand in. Their listings are not tested."""
    place = {"base_url": server.url} if scheme == "gs" else {"endpoint": server.url, "account_name": "dummy"}
    options = {"skip_signature": True, **place}
    source = jdl.TarDataset(f"{scheme}://bucket/{{0..2}}.tar", index=folder / "index", storage_options=options)
    assert rows_of(loader_of(source)) == expected


def test_a_hub_repository_is_read_at_the_commit_that_was_listed(server, folder, expected, monkeypatch):
    commit, files = "c0ffee" + "0" * 34, sorted(folder.glob("*.tar"))
    tree = [{"type": "file", "path": path.name, "size": path.stat().st_size, "oid": path.name} for path in files]
    from_folder = server.RequestHandlerClass.from_folder

    def as_hub(handler, root):
        path = unquote(handler.path).partition("?")[0]
        if path.startswith(prefix := f"/datasets/me/data/resolve/{commit}"):
            handler.path = path.replace(prefix, "/bucket")
            return from_folder(handler, root)
        assert path.startswith("/api/datasets/me/data")
        return 200, {}, json.dumps(tree if "/tree/" in path else {"id": "me/data", "sha": commit}).encode()

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(server.RequestHandlerClass, "from_folder", as_hub)
    options = {"endpoint": server.url, "token": False, **QUICK}
    source = jdl.TarDataset("hf://datasets/me/data/*.tar", index=folder / "index", storage_options=options)
    assert rows_of(loader_of(source)) == expected


def test_a_hub_bucket_is_read_by_range_and_a_change_is_seen(server, folder, expected, monkeypatch):
    files = {
        path.name: {"type": "file", "path": path.name, "size": path.stat().st_size, "xetHash": path.name}
        for path in folder.glob("*.tar")
    }
    from_folder = server.RequestHandlerClass.from_folder

    def as_hub(handler, root):
        path = unquote(handler.path).partition("?")[0]
        if path.startswith(prefix := "/buckets/me/data/resolve"):
            handler.path = path.replace(prefix, "/bucket")
            return from_folder(handler, root)
        reply = {"id": "me/data", "private": False, "createdAt": "2020-01-01T00:00:00.000Z", "size": 0, "totalFiles": 3}
        if handler.command == "POST":
            asked = json.loads(handler.rfile.read(int(handler.headers["Content-Length"])))["paths"]
            reply = [files[name] for name in asked if name in files]
        return 200, {}, json.dumps(list(files.values()) if "/tree" in path else reply).encode()

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(server.RequestHandlerClass, "from_folder", as_hub)
    monkeypatch.setattr(server.RequestHandlerClass, "do_POST", server.RequestHandlerClass.do_GET, raising=False)
    options = {"index": folder / "index", "storage_options": {"endpoint": server.url, "token": False, **QUICK}}
    for paths in ["*.tar", "{0..2}.tar"]:
        assert rows_of(loader_of(source := jdl.TarDataset(f"hf://buckets/me/data/{paths}", **options))) == expected
    assert sum(request.sent for request in server.requests if request.range) <= 3 * len(shard(0))
    assert sum("/tree" in request.path for request in server.requests) <= 3
    failure(lambda: jdl.TarDataset("hf://buckets/me/data/7.tar", **options), FileNotFoundError, "7.tar")
    files["0.tar"]["xetHash"] = "another"
    failure(lambda: source.storage.read(source.files[0]), jdl.StorageError, "0.tar has changed")


WRITER = """
import os, signal, sys
from jax_dataloader.storage import blockcache

cache = blockcache.BlockCache(sys.argv[1], 100_000)
for number in range(150):
    if number == int(sys.argv[2]):  # In the middle of writing a block, with its lock held
        blockcache._hashes = lambda data: os.kill(os.getpid(), signal.SIGKILL)
    with cache.locked(name := f"{number % 30:032x}"):
        cache.put(name, bytes([number % 30]) * 20_000)
"""


def test_processes_share_the_limit_and_survive_a_kill(tmp_path):
    cache, most = blockcache.BlockCache(tmp_path, 100_000), 0
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, tmp_path, killed_at]) for killed_at in ["70", "-1"]]
    while any(writer.poll() is None for writer in writers):
        with cache.locked("sum"):
            sizes = {stat.st_ino: stat.st_size for _, stat in blockcache._blocks_in(cache.folder)}
            most = max(most, sum(sizes.values()))  # A block that is renamed meanwhile is listed twice
        time.sleep(0.01)
    assert [writer.returncode for writer in writers] == [-signal.SIGKILL, 0] and 60_000 < most <= 100_000
    for number in range(30):
        with cache.locked(name := f"{number:032x}") as held:
            assert held and cache.get(name, [(0, 20_000)]) in (None, [bytes([number]) * 20_000])
            cache.put(name, bytes([number]) * 20_000)
    assert not list(cache.folder.glob("*.part"))


def test_a_damaged_block_is_fetched_again(server, folder, expected, tmp_path):
    source = jdl.TarDataset(f"{server.url}/bucket/{{0..2}}.tar", index=folder / "index")
    assert rows_of(loader_of(source)) == expected
    for path in (tmp_path / "cache/blocks/v1").glob("?" * 32):
        path.write_bytes(bytes(path.stat().st_size))
    assert rows_of(loader_of(source)) == rows_of(loader_of(pickle.loads(pickle.dumps(source)))) == expected


def test_a_glob_lists_only_its_prefix(bucket):
    for name in ["a-0", "shard-0", "shard-1", "shard-10", "shard-2", "z"]:
        bucket.store.put(f"wide/{name}", b"1")
    store = remote.Remote(bucket.options)
    for prefix, expected in [("shard-1", ["1", "10"]), ("shard-0", ["0"]), ("shard-", ["0", "1", "10", "2"])]:
        assert [url.rpartition("-")[2] for url in store.between(*[f"s3://bucket/wide/{prefix}"] * 2)] == expected
    assert all("start-after" in request.path for request in bucket.requests)


def test_the_errors_that_s3_gives_with_status_400(bucket, expected):
    replies = [(400, {}, b"<Error><Code>RequestTimeout</Code></Error>")] * 2
    bucket.fault = lambda method, path: replies.pop() if replies and method == "GET" else None
    assert rows_of(loader_of(bucket.open())) == expected
    expired = b"<Error><Code>ExpiredToken</Code></Error>"
    bucket.fault = lambda method, path: (400, {}, expired * (method == "GET"))
    failure(bucket.open, jdl.StorageError, "ExpiredToken", "Check the keys")


def test_queries_that_choose_an_object_share_no_cache(server, monkeypatch):
    def by_query(handler, root):
        body = b"%b" % parse_qs(handler.path.partition("?")[2])["file"][0].encode()
        return 200, {"ETag": '"same"'}, body

    monkeypatch.setattr(server.RequestHandlerClass, "from_folder", by_query)
    urls = [f"{server.url}/get?file={number}&signature=dummy-{number}" for number in range(2)]
    files = jdl.ImageFolder(urls)
    assert [row["image"] for row in files] == [b"0", b"1"] and len(set(files.listing.stamps)) == 2
    assert jdl.ImageFolder([urls[0] + "again"]).listing.stamps[0] == files.listing.stamps[0]


@pytest.mark.parametrize("fault", ["no version", "no length", "no HEAD", "escapes"])
def test_unusual_web_servers(tmp_path, fault):
    name = "a%2Fb%2Bc" if fault == "escapes" else "a/b+c"
    (tmp_path / "a").mkdir()
    with ShardServer(tmp_path) as server:
        faults = {"no HEAD": {"HEAD": 405}, "escapes": {}}.get(fault, {"HEAD": fault, "GET": fault})
        server.fault = lambda method, path: faults.get(method)
        for number in range(2):
            (tmp_path / "a/b+c.csv").write_text(f"n\n{number}\n")
            (tmp_path / "a/b+c.tar").write_bytes(shard(0, number))
            assert jdl.TableDataset(f"{server.url}/{name}.csv")[0] == {"n": number}
            source = jdl.TarDataset(f"{server.url}/{name}.tar")
            blockcache.BlockCache(None, 0).trim(0) if number == 0 else None
            assert source[31]["bin"] == content(31, number)
        assert all(request.path.startswith(f"/{name}.") for request in server.requests)


def test_retry_after_is_obeyed(server, monkeypatch):
    slept = []
    monkeypatch.setattr(remote, "time", mock.Mock(wraps=time, sleep=slept.append))
    server.fault = lambda method, path: (429, {"Retry-After": "60"}, b"") if sum(slept) < 60 else None
    assert remote.Remote({}).stat(f"{server.url}/bucket/0.tar").size == len(shard(0))
    assert slept[1:] == [60]
    slept.clear()  # A bucket's cannot be seen, so one long wait follows the short ones
    server.fault = lambda method, path: (429, {"Retry-After": "60"}, b"") if max(slept, default=0) < 60 else None
    assert remote.Remote({**KEYS, "endpoint": server.url}).stat("s3://bucket/0.tar").size == len(shard(0))


@pytest.mark.parametrize("shards", ["0", "{0..2}"])
def test_ctrl_c_does_not_wait_for_a_stalled_scan(server, shards, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore Ctrl-C
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    interrupts = [threading.main_thread().ident]

    def stall(method, path):
        if method == "GET" and interrupts:
            signal.pthread_kill(interrupts.pop(), signal.SIGINT)
        return "stall" if method == "GET" else None

    server.fault = stall
    with pytest.raises(KeyboardInterrupt):
        jdl.TarDataset(f"{server.url}/bucket/{shards}.tar", storage_options=QUICK)
    assert any(thread.name == "jdl-storage" and thread.daemon for thread in threading.enumerate())


def test_the_cache_folder_keeps_to_its_limit_and_spares_what_is_in_use(server, tmp_path, monkeypatch):
    def copy(storage, token):
        return storage.local_file(*storage.list_objects(f"{server.url}/bucket/0.tar?token={token}"))

    monkeypatch.setenv("JAX_DATALOADER_CACHE_LIMIT", str(int(3.5 * len(shard(0)))))
    copies = [copy(in_use := Storage(), 0)]
    for token in range(1, 6):
        copies.append(copy(Storage(), token))
        gc.collect()
    assert [path.exists() for path in copies] == [True, False, False, False, True, True] and in_use
