"""Every option and method of a loader against every source, bare and under each view."""

import io
import json
import struct
import tarfile
import wave

import google_crc32c
import h5py
import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
import zarr
from array_record.python.array_record_module import ArrayRecordWriter
from PIL import Image

import jax_dataloader as jdl

pytestmark = pytest.mark.filterwarnings("ignore:Skipping bad rows")

ROWS, WIDTH = 22, 9
N = np.arange(ROWS)
X, LABELS = np.stack([N, N / 4], 1).astype(np.float32), (N >= 16).astype(np.int32)
LENGTHS = (N * 5 % WIDTH + 1).astype(np.int32)
RAGGED = [np.arange(length) + 10 * row + 1 for row, length in enumerate(LENGTHS)]
PADDED = np.stack([np.pad(row, (0, WIDTH - len(row))) for row in RAGGED])
HALVES = [range(10), range(10, ROWS)]


def write_tar(path, rows):
    with tarfile.open(path, "w") as archive:
        for row in rows:
            np.save(array := io.BytesIO(), RAGGED[row])
            for name, data in [("cls", b"%d" % row), ("npy", array.getvalue())]:
                member = tarfile.TarInfo(f"{row}.{name}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))


def write_parquet(path, rows):
    pq.write_table(pa.table({"cls": rows, "npy": [RAGGED[row] for row in rows]}), path, row_group_size=4)


def write_tfrecord(path, rows):
    """By hand, since importing TensorFlow would take as long as all these tests."""

    def field(number, data):
        return bytes([number << 3 | 2, len(data)]) + data

    def feature(name, values):
        varints = b"".join(bytes([value] if value < 128 else [value & 127 | 128, value >> 7]) for value in values)
        return field(1, field(1, name) + field(2, field(3, field(1, varints))))

    def checked(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    records = [field(1, feature(b"cls", [row]) + feature(b"npy", RAGGED[row].tolist())) for row in rows]
    path.write_bytes(b"".join(checked(struct.pack("<Q", len(record))) + checked(record) for record in records))


def write_arecord(path, rows):
    writer = ArrayRecordWriter(str(path), "group_size:4")
    for row in rows:
        writer.write(np.append(row, RAGGED[row]).tobytes())
    writer.close()


def parse_record(record):
    values = np.frombuffer(record, np.int64)
    return {"cls": values[0], "npy": values[1:]}


@pytest.fixture(scope="module")
def ragged(tmp_path_factory):
    """By name, a source whose rows differ in length, and all its rows once they are padded."""
    folder = tmp_path_factory.mktemp("ragged")
    for write in [write_tar, write_parquet, write_tfrecord, write_arecord]:
        for number, rows in enumerate(HALVES):
            write(folder / f"{number}.{write.__name__.removeprefix('write_')}", rows)
    for row in N:
        (path := folder / "sounds" / "ab"[LABELS[row]] / f"{row:02}.wav").parent.mkdir(parents=True, exist_ok=True)
        with wave.open(str(path), "w") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes(RAGGED[row].astype("<i2").tobytes())
    records = {
        "tar": jdl.TarDataset(folder / "*.tar", block_size=8000).select("cls", "npy"),
        "parquet": jdl.ParquetDataset(folder / "*.parquet"),
        "tfrecord": jdl.TFRecordDataset(folder / "*.tfrecord", block_size=200),
        "arrayrecord": jdl.ArrayRecordDataset(folder / "*.arecord", block_size=1).map(parse_record),
        "rows": jdl.as_source([{"cls": row, "npy": values} for row, values in enumerate(RAGGED)]),
    }
    sounds = {"audio": (PADDED / 2**15).astype(np.float32), "audio_length": LENGTHS, "label": LABELS}
    return {name: (source, {"cls": N, "npy": PADDED, "npy_length": LENGTHS}) for name, source in records.items()} | {
        "audio": (jdl.AudioFolder(folder / "sounds").map(jdl.decode_audio(8000)), sounds)
    }


def chats():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(ROWS + 1)}, "0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    talks = [[{"role": role, "content": f"{row + 1} {row}"} for role in ["user", "assistant"]] for row in N]
    return jdl.ChatDataset(talks, tokenizer, 4, chat_template="{% for m in messages %}{{ m.content }} {% endfor %}")


@pytest.fixture(scope="module")
def sources(ragged, tmp_path_factory):
    """By name, a source and all its rows."""
    folder = tmp_path_factory.mktemp("fixed")
    pixels = np.broadcast_to((N * 10).astype(np.uint8)[:, None, None, None], (ROWS, 4, 4, 3))
    for row in N:
        (path := folder / "images" / "ab"[LABELS[row]] / f"{row:02}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[row, 0, 0] * np.ones((6, 5, 3), np.uint8)).save(path)
    (folder / "t.csv").write_text("a,b,kind\n" + "".join(f"{a},{b},{'pq'[int(a >= 16)]}\n" for a, b in X))
    tokens = np.arange(ROWS * 4 + 1, dtype=np.uint16)
    np.save(folder / "0.npy", tokens[:41]), np.save(folder / "1.npy", tokens[41:])
    cut = jax.tree.map(np.asarray, jdl.LLMBatch.from_inputs(tokens[:-1].reshape(-1, 4), tokens[1:].reshape(-1, 4)))
    with h5py.File(folder / "x.h5", "w") as file:
        file.create_dataset("x", data=X, chunks=(4, 2))
    zarr.create_array(folder / "x.zarr", data=X, chunks=(4, 2))
    packed, chat = jdl.PackedDataset([[row + 1] * 3 for row in N], 4, 99), chats()
    table = {"x": X, "label": LABELS}
    with h5py.File(folder / "x.h5") as file:
        yield {name: (source.map(jdl.pad(WIDTH)), rows) for name, (source, rows) in ragged.items()} | {
            "arrays": (jdl.ArrayDataset(X, LABELS), (X, LABELS)),
            "table": (jdl.TableDataset(folder / "t.csv", {"x": ["a", "b"], "label": "kind"}), table),
            "images": (
                jdl.ImageFolder(folder / "images").map(jdl.decode_images(4)),
                {"image": pixels, "label": LABELS},
            ),
            "tokens": (jdl.TokenDataset(folder / "*.npy", 4, block_size=32), cut),
            "packed": (packed, packed[:]),
            "chat": (chat, chat[:]),
            "hdf5": (jdl.ArrayDataset(file["x"], LABELS), (X, LABELS)),
            "zarr": (jdl.as_source({"x": zarr.open_array(folder / "x.zarr"), "label": LABELS}), table),
        }


RAGGED_SOURCES = ["tar", "parquet", "tfrecord", "arrayrecord", "rows", "audio"]
SOURCES = [*RAGGED_SOURCES, "arrays", "table", "images", "tokens", "packed", "chat", "hdf5", "zarr"]
LABELLED = ["audio", "arrays", "table", "images", "hdf5", "zarr"]
VIEWS = {
    "bare": lambda source: source,
    "subset": lambda source: jdl.Subset(source, N[:2:-1]),
    "concat": lambda source: jdl.ConcatDataset([source.filter(N >= 15), source.filter(N < 15)]),
    "mix": lambda source: jdl.MixedDataset([source.filter(N < 6), source.filter(N >= 6)], [1, 2]),
    "zip": lambda source: jdl.ZipDataset((source, jdl.Subset(source, N[::-1]))),
    "windows": lambda source: source.windows(2, groups=LABELS),
}


def take(rows, ids):
    return jax.tree.map(lambda leaf: leaf[ids], rows)


def viewed(view, source, rows):
    """`source` under `view`, and the rows to expect there, going by what the view does to row numbers."""
    return VIEWS[view](source), jax.tree.map(lambda ids: take(rows, ids), VIEWS[view](jdl.as_source(N))[:])


def same(found, expected):
    (leaves, structure), (others, other) = jax.tree.flatten(found), jax.tree.flatten(expected)
    assert structure == other
    for leaf, each in zip(leaves, others, strict=True):
        assert np.array_equal(leaf, each), (leaf, each)
        assert isinstance(leaf, jax.Array) or leaf.dtype == each.dtype


def load(source, **options):
    return jdl.DataLoader(source, **{"batch_size": 4, "shuffle": True, "seed": 1} | options)


def epoch(source, **options):
    with load(source, **options) as loader:
        return list(loader)


def steps(loader, epoch=0):
    return [loader.indices_at(step, epoch) for step in range(len(loader))]


def doubled(batch):
    return jax.tree.map(lambda leaf: leaf + leaf, batch)


def stacked(rows):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *rows)


def passed_on(carry, item):
    return carry, item


class Faulty(jdl.View):
    def read_batch(self, ids, context):
        return stacked(self.read_rows(ids, context))

    def read_rows(self, ids, context):
        if 3 in ids:
            raise OSError("bad row")
        return self.source.read_rows(ids, context)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", SOURCES)
def test_orders_and_places(sources, name, view):
    source, rows = viewed(view, *sources[name])
    count, loader = len(source), load(source)
    same(epoch(source, shuffle=False, batch_size=count), [rows])
    ids, first = steps(loader), list(loader)
    same(first, [take(rows, each) for each in ids])
    assert view == "mix" or sorted(np.concatenate(ids)) == list(range(count))
    assert loader.epoch == 1 and loader.get_metadata()["num_samples"] == count
    second = [take(rows, each) for each in steps(loader, 1)]
    same([loader.batch_at(2, 1), *loader.repeat(2)], [second[2], *second[:2]])

    state = json.loads(json.dumps(loader.get_state()))
    with load(source, num_workers=2, worker_type="thread", prefetch_factor=1, timeout=60) as threaded:
        threaded.set_state(state)
        same(list(threaded), second[2:])
    resumed = load(source, batch_size=count)
    resumed.set_state(state)
    assert len(jax.tree.leaves(next(resumed))[0]) == count - 8
    with pytest.raises(ValueError, match="seed"):
        load(source, seed=2).set_state(state)

    same(epoch(source, drop_last=True), first[: count // 4])
    padded = epoch(source, pad_last=True)
    assert {mask.shape for _, mask in padded} == {(4,)}
    same([take(batch, mask) for batch, mask in padded], first)


@pytest.mark.parametrize("name", SOURCES)
def test_other_orders(sources, name):
    source, rows = sources[name]
    weights = (N % 7 == 0) * 1.0
    balanced = 1 / np.bincount(LABELS)[LABELS]
    for options, on_numbers, possible in [
        ({"shuffle": "full"}, {}, True),
        ({"weights": weights}, {"weights": weights}, True),
        ({"weights": "balanced"}, {"weights": balanced}, name in LABELLED),
    ]:
        if possible:
            same(epoch(source, **options), [take(rows, ids) for ids in epoch(N, **on_numbers)])
        else:
            with pytest.raises(ValueError, match="balanced"):
                epoch(source, **options)
    if source.row_blocks() is None:
        with pytest.raises(ValueError, match="blocks"):
            epoch(source, shuffle="blocks")
    else:
        loader = load(source, shuffle="blocks", shuffle_lanes=2)
        assert sorted(np.concatenate(steps(loader))) == N.tolist()
        same(list(loader), [take(rows, ids) for ids in steps(load(source, shuffle="blocks", shuffle_lanes=2))])
    same(epoch(source, shuffle=False, sampler=[7, 7, 21]), [take(rows, [7, 7, 21])])
    same(epoch(source, shuffle=False, batch_size=1, batch_sampler=[[9, 2], [5]]), [take(rows, [9, 2]), take(rows, [5])])


@pytest.mark.parametrize("view", ["bare", "mix"])
@pytest.mark.parametrize("name", SOURCES)
def test_options_on_the_host(sources, name, view):
    source, rows = viewed(view, *sources[name])
    ids, plain = steps(load(source)), epoch(source)
    threads = {"num_workers": "auto", "worker_type": "thread"}
    same(epoch(source, memory_limit="1MB", progress=True, dataset_id="a", **threads), plain)
    same(epoch(source, transform=doubled, **threads), doubled(plain))
    same(epoch(source, collate_fn=stacked), plain)
    same(epoch(source.map(doubled).map(doubled, batched=True)), doubled(doubled(plain)))
    with pytest.raises(MemoryError, match="memory_limit"):
        epoch(source, memory_limit=8)

    with pytest.raises(OSError, match="bad row"):
        epoch(Faulty(source))
    skipping = load(Faulty(source), on_error="skip", pad_last=True)
    same([take(batch, mask) for batch, mask in skipping], [take(rows, each[each != 3]) for each in ids])
    assert [error.row for error in skipping.skipped] == [3] and skipping.stats()["rows_per_second"] > 0

    loader = load(source)
    loader.show_batch()
    same(next(loader), plain[0])


@pytest.mark.parametrize("name", SOURCES)
def test_options_on_devices(sources, name):
    source, mesh = sources[name][0], jax.make_mesh((2,), ("rows",))
    padded = epoch(source, pad_last=True)
    placed = epoch(source, pad_last=True, sharding=mesh, num_workers=1, worker_type="thread")
    same(placed, padded)
    assert {leaf.addressable_shards[0].data.shape[0] for leaf in jax.tree.leaves(placed)} == {2}
    with pytest.raises(ValueError, match="drop_last.*pad_last"):
        load(source, sharding=jax.make_mesh((4,), ("rows",)))
    same(load(source, pad_last=True).scan(passed_on, 0)[1], stacked(padded))

    batch, mask = padded[0]
    transform = jdl.Transform(field=(field := min(batch) if isinstance(batch, dict) else 0))
    transform.add(doubled)
    loader = load(source, pad_last=True, sharding=mesh, transform=transform)
    if isinstance(batch, jdl.LLMBatch):
        with pytest.raises(ValueError, match="field=0 names no field.*inputs"):
            next(loader)
    else:
        changed, same_mask = next(loader)
        same([changed[field], same_mask], [doubled(batch[field]), mask])


def check_buckets(items, ids, rows):
    assert len(items) == len(ids)
    for (batch, mask), each in zip(items, ids, strict=True):
        field = "audio" if "audio" in batch else "npy"
        expected = take(rows, each)
        assert batch[field].shape == (4, 4 if expected[f"{field}_length"].max() <= 4 else WIDTH)
        same(take(batch, np.asarray(mask)), expected | {field: expected[field][:, : batch[field].shape[1]]})


@pytest.mark.parametrize("view", ["bare", "subset", "concat", "mix"])
@pytest.mark.parametrize("name", RAGGED_SOURCES)
def test_buckets(ragged, name, view):
    source, rows = viewed(view, *ragged[name])
    buckets = {"buckets": jdl.Buckets([4, WIDTH])}
    loader = load(source, **buckets)
    ids, plain = steps(loader), list(loader)
    check_buckets(plain, ids, rows)
    assert view == "mix" or sorted(np.concatenate(ids)) == list(range(len(source)))
    assert loader.shapes == [(4, 4), (4, WIDTH)]
    same(loader.batch_at(1), plain[1])
    same(epoch(source, collate_fn=stacked, num_workers=2, worker_type="thread", **buckets), plain)
    same(epoch(source, sharding=jax.make_mesh((2,), ("rows",)), **buckets), plain)
    same(epoch(source, drop_last=True, **buckets), [batch for batch, mask in plain if mask.all()])
    loader.set_epoch(0), next(loader)
    resumed = load(source, **buckets)
    resumed.set_state(loader.get_state())
    same(list(resumed), plain[1:])
    with pytest.raises(ValueError, match="buckets"):
        loader.scan(passed_on, 0)
    if view != "mix":
        weighted = load(source, weights=np.arange(len(source)) % 3, **buckets)
        ids = steps(weighted)
        check_buckets(list(weighted), ids, rows)


def jittered(row, rng):
    return row, rng.random()


@pytest.mark.parametrize("name", SOURCES)
def test_each_draw_has_its_own_random_numbers(sources, name):
    source = sources[name][0].map(jittered)
    mix = jdl.MixedDataset([source.filter(N < 2), source])
    for data, options in [(source, {"weights": N < 2}), (mix, {}), (source, {"sampler": [1] * 5, "shuffle": False})]:
        numbers = np.concatenate([drawn for _, drawn in epoch(data, **options)])
        assert len(set(numbers)) == len(numbers)


def test_joined_folders_give_each_class_one_id(sources):
    folder = sources["images"][0].source.source
    other = jdl.ImageFolder(folder.paths[16:])
    assert other.classes[0] != folder.classes[0]
    labels = jdl.ConcatDataset([folder, other]).select("label")[:]["label"]
    assert labels.tolist() == [*folder.labels, *folder.labels[16:]]


def test_joining_tables_with_columns_in_another_order_is_refused(tmp_path):
    (tmp_path / "1.csv").write_text("a,b,y\n1,2,0\n")
    (tmp_path / "2.csv").write_text("b,a,y\n2,1,0\n")
    with pytest.raises(jdl.ConfigurationError, match="List them in one order"):
        jdl.MixedDataset([jdl.CSVLoader(path, "y") for path in sorted(tmp_path.iterdir())])


def test_documents_may_be_rows_of_one_field(ragged):
    packed = jdl.PackedDataset(ragged["parquet"][0].select("npy"), 16, 0)
    same(packed[:], jdl.PackedDataset(RAGGED, 16, 0)[:])


def test_worker_processes(sources):
    """All sources side by side, since starting a process for each would take too long."""
    source = jdl.ZipDataset({name: source for name, (source, _) in sources.items()}).map(jittered)
    with load(source, num_workers=2, worker_type="process", pad_last=True) as loader:
        plain = load(source, pad_last=True)
        same(list(loader.repeat(8)), list(plain.repeat(8)))
        assert loader.get_state() == plain.get_state()
        batch, _ = loader.batch_at(0)
    same(batch[0], {name: take(rows, plain.indices_at(0)) for name, (_, rows) in sources.items()})


def test_worker_processes_with_buckets(ragged):
    source = jdl.MixedDataset([source for name, (source, _) in ragged.items() if name != "audio"])
    buckets = jdl.Buckets(2, budget=36)
    same(epoch(source, buckets=buckets, num_workers=1, worker_type="process"), epoch(source, buckets=buckets))
