"""The four shard sources, written by other libraries and read through a loader, from a folder and from a server."""

import json
import pickle
import shutil
import threading
import warnings
from pathlib import Path

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jax_dataloader as jdl
from jax_dataloader.storage.blockcache import BlockCache, block_name
from jax_dataloader.storage.objects import Span, StoredObject
from tools.shard_server import ShardServer

SAMPLES = Path(__file__).parent / "samples" / "shards"
SHARDS, EACH = 3, 40
ROWS = SHARDS * EACH
FILLER = [np.random.default_rng(row).bytes(200) for row in range(ROWS)]
SOURCES = {
    "tar": (jdl.TarDataset, 20_000),
    "parquet": (jdl.ParquetDataset, None),
    "tfrecord": (jdl.TFRecordDataset, 1200),
    "arecord": (jdl.ArrayRecordDataset, 1000),
}

each_format = pytest.mark.parametrize("format", SOURCES)


def write_tar(path, rows):
    import webdataset

    with webdataset.TarWriter(path) as writer:
        for row in rows:
            writer.write({"__key__": f"s{row}", "cls": row, "bin": FILLER[row]})


def write_parquet(path, rows):
    pq.write_table(pa.table({"cls": rows, "bin": [FILLER[row] for row in rows]}), path, row_group_size=5)


def write_tfrecord(path, rows, compression=""):
    import tensorflow as tf

    with tf.io.TFRecordWriter(path, compression) as writer:
        for row in rows:
            example = tf.train.Example()
            example.features.feature["cls"].int64_list.value.append(row)
            example.features.feature["bin"].bytes_list.value.append(FILLER[row])
            writer.write(example.SerializeToString())


def write_arecord(path, rows):
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(path, "group_size:5")
    for row in rows:
        writer.write(bytes([row]) + FILLER[row])
    writer.close()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for format, write in zip(SOURCES, [write_tar, write_parquet, write_tfrecord, write_arecord], strict=True):
        for shard in range(SHARDS):
            write(f"{folder}/{shard}.{format}", range(shard * EACH, (shard + 1) * EACH))
    return folder


@pytest.fixture
def server(folder):
    with ShardServer(folder) as server:
        yield server


@pytest.fixture
def shards(folder, server, tmp_path):
    """Opens a format's shards as rows of `cls` and `bin`, with a cold cache unless one is named."""

    def open_shards(format, remote=True, **options):
        kind, block_size = SOURCES[format]
        paths = f"{{0..{SHARDS - 1}}}.{format}"
        if not (index := tmp_path / f"{format}.index").exists():
            kind(folder / paths, block_size=block_size).save_index(index)
        options.setdefault("cache_dir", tmp_path / f"cache-{len(opened)}")
        opened.append(source := kind(f"{server.url if remote else folder}/{paths}", index=index, **options))
        if format == "arecord":
            return source.map(lambda record: {"cls": record[0], "bin": record[1:]})
        return source.select("cls", "bin")

    opened = []
    return open_shards


def numbers(batches):
    """The rows of each batch, once their bytes have been checked."""
    found = [(batch["cls"].tolist(), list(batch["bin"])) for batch in batches]
    assert all(data == [FILLER[row] for row in rows] for rows, data in found)
    return [rows for rows, _ in found]


def shuffled(source, batch_size=16, **options):
    return jdl.DataLoader(source, batch_size=batch_size, **{"shuffle": True, "seed": 3} | options)


@each_format
def test_moving_the_data_changes_no_batch(shards, format):
    assert numbers(shuffled(shards(format), ROWS, shuffle=False)) == [list(range(ROWS))]
    local, remote = shuffled(shards(format, remote=False)), shuffled(shards(format))
    first, second = numbers(local), numbers(local)
    assert first != second and sorted(sum(first, [])) == list(range(ROWS))
    assert [numbers(remote), numbers(remote)] == [first, second]
    assert numbers([remote.batch_at(3, epoch=1)]) == [second[3]] == [remote.indices_at(3, epoch=1).tolist()]


@each_format
def test_conformance(shards, format):
    jdl.tests.test_source(source := shards(format))
    assert [*jdl.source.all_sources(source)][-1].worker_preference() == "thread"


@each_format
@pytest.mark.parametrize("worker_type", ["thread", "process"])
def test_workers_change_no_batch_and_fetch_nothing_twice(shards, server, format, worker_type):
    expected, source = numbers(shuffled(shards(format, remote=False))), shards(format)
    server.requests.clear()
    with shuffled(source, num_workers=2, worker_type=worker_type) as loader:
        assert numbers(loader) == expected
        fetched, stats = list(server.requests), loader.stats()
        assert sorted(sum(numbers(loader), [])) == list(range(ROWS))
    assert server.requests == fetched and len(set(fetched)) == len(fetched)
    assert 0 < stats.bytes_fetched <= server.bytes_sent and 0 < stats.requests <= len(fetched)
    assert {"cache_hits", "network_wait_seconds"} <= stats.keys()


@each_format
def test_a_local_run_goes_on_from_the_server_at_another_batch_size(shards, format):
    loader = shuffled(shards(format, remote=False))
    seen = numbers([next(loader), next(loader)])
    state = json.loads(json.dumps(loader.get_state()))
    resumed, other = shuffled(shards(format)), shuffled(shards(format), 10)
    resumed.set_state(state)
    other.set_state(state)
    assert numbers(resumed) == numbers(shuffled(shards(format)))[2:]
    assert sorted(sum(seen + numbers(other), [])) == list(range(ROWS))


@pytest.mark.parametrize("write, kind", [(write_tar, jdl.TarDataset), (write_tfrecord, jdl.TFRecordDataset)])
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}])
def test_the_first_batch_waits_for_its_own_rows_only(tmp_path, monkeypatch, write, kind, options):
    write(f"{tmp_path}/shard", range(ROWS))
    local = kind(tmp_path / "shard", block_size=(tmp_path / "shard").stat().st_size // 10).select("cls", "bin")
    local.save_index(tmp_path / "index")
    expected, later = numbers(shuffled(local, 4)), threading.Event()
    with ShardServer(tmp_path) as server:
        source = kind(f"{server.url}/shard", index=tmp_path / "index", cache_dir=tmp_path / "cache")
        from_folder = server.RequestHandlerClass.from_folder

        def withhold_blocks(handler, root):
            if len((reply := from_folder(handler, root))[2]) > local.block_size / 4:
                assert later.wait(60)
            return reply

        monkeypatch.setattr(server.RequestHandlerClass, "from_folder", withhold_blocks)
        with shuffled(source.select("cls", "bin"), 4, timeout=10 if options else None, **options) as loader:
            batches = iter(loader)
            first = next(batches)
            later.set()
            assert numbers([first, *batches]) == expected


@pytest.mark.parametrize("format", ["tar", "tfrecord"])
def test_an_index_with_the_sizes_of_rows_opens(format, tmp_path):
    kind, index = SOURCES[format][0], SAMPLES / "index-v1" / f"{format}-sizes.index"
    with ShardServer(SAMPLES / "data") as server:
        for row, expected in enumerate(kind(SAMPLES / "data" / f"a.{format}")):
            source = kind(f"{server.url}/a.{format}", index=index, cache_dir=tmp_path)
            np.testing.assert_equal(source[row], expected)
        assert server.bytes_sent == source.shard_index.lengths.sum()


def test_a_state_of_other_shards_is_refused(folder):
    state = shuffled(jdl.TarDataset(folder / "{0..1}.tar")).get_state()
    for other in [jdl.TarDataset(folder / "{1..2}.tar"), jdl.TarDataset(folder / "{0..1}.tar", block_size=1)]:
        with pytest.raises(jdl.ConfigurationError, match="file names|blocks"):
            shuffled(other).set_state(state)


@each_format
def test_a_full_shuffle_is_that_of_an_array(shards, format):
    assert numbers(shuffled(shards(format), shuffle="full")) == [rows.tolist() for rows in shuffled(np.arange(ROWS))]


@each_format
def test_devices_masks_weights_and_scan(shards, format):
    source, mesh = shards(format).select("cls"), jax.make_mesh((jax.device_count(),), ("data",))
    items = list(shuffled(source, 32, sharding=mesh, pad_last=True))
    assert sorted(np.concatenate([np.asarray(b["cls"])[np.asarray(mask)] for b, mask in items])) == list(range(ROWS))
    drawn = np.concatenate([batch["cls"] for batch in shuffled(source, weights=np.arange(ROWS) % 2)])
    assert len(drawn) == ROWS and (drawn % 2).all()
    _, scanned = shuffled(source, 24).scan(lambda carry, batch: (carry, batch["cls"]), 0)
    assert scanned.tolist() == [batch["cls"].tolist() for batch in shuffled(source, 24)]


@each_format
def test_views(shards, format):
    source = shards(format)
    odd = source.filter(lambda row: row["cls"] % 2)
    assert sorted(sum(numbers(shuffled(odd)), [])) == list(range(1, ROWS, 2))
    assert source.select("cls").windows(3, stride=EACH - 1)[1]["cls"].tolist() == [EACH - 1, EACH, EACH + 1]
    batch = next(shuffled(jdl.ZipDataset((source, np.arange(ROWS)))))
    assert numbers([batch[0]]) == [batch[1].tolist()]
    parts = jdl.random_split(source, [0.75, 0.25], seed=0)
    assert sorted(sum(numbers(shuffled(jdl.ConcatDataset(parts))), [])) == list(range(ROWS))
    assert set(sum(numbers(shuffled(jdl.MixedDataset([source, odd]))), [])) == set(range(ROWS))


def test_photos_go_from_tar_files_to_a_mesh(tmp_path):
    import webdataset

    with webdataset.TarWriter(f"{tmp_path}/photos.tar") as writer:
        for row in range(16):
            writer.write({"__key__": f"p{row}", "jpg": np.full((20, 30 + row, 3), 10 * row, np.uint8), "cls": row})
    crops = jdl.TarDataset(tmp_path / "photos.tar").map(jdl.decode_images(8, field="jpg", resize="random"))
    loader = shuffled(crops, sharding=jax.make_mesh((jax.device_count(),), ("data",)), num_workers="auto")
    (batch,) = loader
    assert batch["jpg"].shape == (16, 8, 8, 3) and len(batch["jpg"].sharding.device_set) == jax.device_count()
    np.testing.assert_allclose(np.asarray(batch["jpg"]).mean((1, 2, 3)), 10 * np.asarray(batch["cls"]), atol=2)
    flipped = shuffled(crops, 8, transform=jdl.Transform(field="jpg").add(jdl.random_flip()))
    assert flipped.scan(lambda total, batch: (total + batch["cls"].sum(), None), 0)[0] == sum(range(16))
    assert next(iter(flipped))["jpg"].shape == (8, 8, 8, 3)


def test_buckets_fetch_one_parquet_column_for_the_lengths(tmp_path):
    rng = np.random.default_rng(0)
    table = pa.table(
        {"ids": [[row] * (1 + row % 9) for row in range(200)], "bin": [rng.bytes(9000) for _ in range(200)]}
    )
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=20)
    with ShardServer(tmp_path) as server:
        source = jdl.ParquetDataset(f"{server.url}/a.parquet", cache_dir=tmp_path / "cache").select("ids")
        items = list(shuffled(source, 8, buckets=jdl.Buckets([4, 9])))
    assert sorted(np.concatenate([batch["ids"][mask, 0] for batch, mask in items])) == list(range(200))
    assert server.bytes_sent < table.nbytes / 10


def test_balanced_weights_read_the_labels_of_examples():
    shapes = jdl.TFRecordDataset(SAMPLES.parent / "tfds/shapes/1.0.0/*-train.*").select("label")
    counts = np.bincount(labels := shapes[:]["label"])
    balanced, by_hand = (shuffled(shapes, weights=weights) for weights in ["balanced", 1 / counts[labels]])
    assert len(set(counts)) > 1
    np.testing.assert_equal(list(balanced), list(by_hand))


def test_examples_are_what_tensorflow_parses(tmp_path):
    import tensorflow as tf

    rng, records = np.random.default_rng(0), []
    for _ in range(100):
        features = (example := tf.train.Example()).features.feature
        features["label"].int64_list.value.append(int(rng.integers(-(2**63), 2**63)))
        features["ids"].int64_list.value.extend(rng.integers(0, 50_000, rng.integers(0, 9)).tolist())
        features["box"].float_list.value.extend(rng.normal(size=4).tolist())
        features["name"].bytes_list.value.append(rng.bytes(rng.integers(300)))
        records.append(example.SerializeToString())
    spec = {"label": tf.io.FixedLenFeature([], tf.int64), "ids": tf.io.RaggedFeature(tf.int64)}
    spec |= {"box": tf.io.FixedLenFeature([4], tf.float32), "name": tf.io.FixedLenFeature([], tf.string)}
    theirs = {name: column.numpy() for name, column in tf.io.parse_example(records, spec).items()}
    for compression, block_size in [("", None), ("", 1000), ("GZIP", None), ("ZLIB", None)]:
        with tf.io.TFRecordWriter(path := f"{tmp_path}/{compression}{block_size}", compression) as writer:
            for record in records:
                writer.write(record)
        ours = list(jdl.TFRecordDataset(path, block_size=block_size))
        np.testing.assert_equal(ours, [{name: theirs[name][row] for name in theirs} for row in range(100)])
        assert ours[0]["box"].dtype == np.float32 and list(jdl.TFRecordDataset(path, features=False)) == records


@pytest.mark.parametrize("remote", [False, True])
@each_format
def test_a_truncated_shard_is_named(folder, tmp_path, format, remote):
    kind, path = SOURCES[format][0], Path(shutil.copy(folder / f"0.{format}", tmp_path))
    kind(path).save_index(tmp_path / "index")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2 + 1])
    with ShardServer(tmp_path) as server:
        address = f"{server.url}/{path.name}" if remote else path
        with pytest.raises(jdl.RecordError, match=f"0.{format}: .*(truncated|cut short).*Copy .* again"):
            kind(address)
        with pytest.raises(jdl.ConfigurationError, match=f"stale: .*0.{format} has .* Make the index again"):
            kind(address, index=tmp_path / "index")


@pytest.mark.parametrize("format", ["tfrecord", "arecord"])
def test_a_bad_checksum_is_an_error_or_is_skipped(folder, tmp_path, format):
    kind, block_size = SOURCES[format]
    data = bytearray((folder / f"0.{format}").read_bytes())
    data[data.index(FILLER[7][50:70])] ^= 1
    (path := tmp_path / f"0.{format}").write_bytes(data)
    source = kind(path, block_size=block_size)
    with pytest.raises(jdl.RecordError, match=f"0.{format}.* wrong checksum.*write the shard again"):
        list(shuffled(source))
    loader = shuffled(source, on_error="skip", pad_last=True)
    with pytest.warns(UserWarning, match="wrong checksum"):
        kept = sum(mask.sum() for _, mask in loader)
    bad = {7} if format == "tfrecord" else set(range(5, 10))
    assert {error.row for error in loader.skipped} == bad and kept == EACH - len(bad)


@each_format
def test_a_small_cache_is_never_exceeded(shards, tmp_path, format):
    limit = {"tar": 70_000, "parquet": 15_000, "tfrecord": 5000, "arecord": 70_000}[format]
    source, sizes = shards(format, cache_dir=tmp_path / "small", cache_limit=limit), []
    with warnings.catch_warnings(action="ignore"), shuffled(source, num_workers=3) as loader:
        for batch, expected in zip(loader, numbers(shuffled(shards(format, remote=False))), strict=True):
            assert numbers([batch]) == [expected]
            with BlockCache(tmp_path / "small", limit).locked("sum"):
                sizes.append(sum(path.stat().st_size for path in (tmp_path / "small/blocks/v1").glob("[!l]*")))
    assert 0 < max(sizes) <= limit
    with pytest.raises(jdl.ConfigurationError, match=r"cache_limit is 100 bytes, but one block of .* needs \d"):
        shards(format, cache_limit=100)


@each_format
def test_a_source_that_has_been_read_is_small_to_send(shards, format):
    *_, source = jdl.source.all_sources(shards(format))
    rows = source[:]
    assert len(data := pickle.dumps(source)) < 6000
    np.testing.assert_equal(pickle.loads(data)[:], rows)


@each_format
def test_an_index_of_version_1_opens(format):
    kind, path = SOURCES[format][0], SAMPLES / "data" / f"a.{format}"
    indexed = kind(path, index=SAMPLES / "index-v1" / f"{format}.index")
    assert len(indexed) == 6 and len(indexed.row_blocks().bounds) > 2
    np.testing.assert_equal(list(indexed), list(kind(path)))


def test_a_cached_block_of_version_1_opens():
    name = block_name(Span(StoredObject("s3://bucket/a.tar", 20480, '"v1"'), 512, 522))
    assert BlockCache(SAMPLES / "cache-v1", 1000).get(name, [(0, 10)]) == [b"0123456789"]
