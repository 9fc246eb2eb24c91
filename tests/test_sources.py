"""Sources and views with real libraries and processes: wrappers, Hugging Face features, HDF5 and Zarr."""

import io
import os
import pickle
import tracemalloc
import warnings
from collections import Counter

import datasets
import h5py
import numpy as np
import pytest
import scipy.sparse
import torch
import zarr
from PIL import Image

import jax_dataloader as jdl
from jax_dataloader.adapters import lazy
from jax_dataloader.ordering import Blocks

ROWS = 3000
X, Y = np.arange(ROWS * 6, dtype=np.float32).reshape(ROWS, 2, 3), np.arange(ROWS)


def epoch(data, **options):
    with jdl.DataLoader(data, **{"batch_size": 8} | options) as loader:
        return np.concatenate(list(loader)).tolist()


@pytest.mark.parametrize("kind", ["jax", "hf", "torch", "tf"])
def test_the_loader_conforms(kind):
    jdl.tests.test_dataloader(jdl.DataLoader, kind, samples=50)


class Noise(jdl.Source):
    def __len__(self):
        return 64

    def read_batch(self, ids, context):
        return np.array([row + context.rng(row).random() for row in ids.tolist()])

    def row_blocks(self):
        return Blocks(np.arange(0, 65, 8), 1)


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, row):
        return self.inner[row]


class Iterates:
    def __iter__(self):
        yield from Noise()


@pytest.mark.parametrize("options", [{}, {"shuffle": True, "seed": 3}, {"sampler": [4, 4, 9]}])
def test_a_wrapper_keeps_the_randomness_and_a_view_the_order_too(options):
    assert epoch(jdl.View(Noise()), **options) == epoch(Noise(), **options)
    in_full = options | {"shuffle": "full"} if "shuffle" in options else options
    for wrapper in [Wrapper(Noise()), torch.utils.data.Subset(Noise(), range(64))]:
        assert epoch(wrapper, **options) == epoch(Noise(), **in_full)


def test_a_hugging_face_stream_that_shuffles_itself_goes_on_only_in_the_same_order():
    def loader(seed, epoch=0):
        stream = datasets.Dataset.from_dict({"x": range(40)}).to_iterable_dataset(4).shuffle(seed, buffer_size=9)
        stream.set_epoch(epoch)
        return jdl.DataLoader(stream, batch_size=10)

    first, second = loader(0), loader(0)
    head = next(first)
    second.set_state(first.get_state())
    assert sorted(np.concatenate([batch["x"] for batch in [head, *second]])) == list(range(40))
    for other in [loader(1), loader(0, epoch=1)]:
        other.set_state(first.get_state())
        with pytest.raises(jdl.ConfigurationError, match="other rows than before"):
            next(other)


def test_a_generator_around_a_source_keeps_the_randomness():
    assert epoch(Iterates(), seed=1) == epoch(Noise(), seed=1) != epoch(Iterates(), seed=2)


def test_a_view_that_renumbers_a_mix_is_shuffled_but_not_split():
    class Reversed(jdl.View):
        def source_rows(self, ids):
            return len(self) - 1 - ids

    data = Reversed(jdl.MixedDataset([Y[:4], Y[:9]]))
    shuffled = epoch(data, shuffle=True)
    assert shuffled != epoch(data) and sorted(shuffled) == sorted(epoch(data))
    assert len(epoch(data, shuffle="full")) == len(epoch(data)) == len(data)
    with pytest.raises(ValueError, match="both sides"):
        jdl.random_split(data, [0.5, 0.5])


def test_a_file_loader_is_a_dataset(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1,0\n2,1\n3,0\n4,1\n")
    loader = jdl.CSVLoader(tmp_path / "a.csv", "y")
    for data in [jdl.Subset(loader, range(4)), jdl.ConcatDataset([loader]), jdl.MixedDataset([loader])]:
        assert data[:][1].tolist() == [0, 1, 0, 1]
    assert jdl.ZipDataset((loader, Y[:4]))[3][0][0] == 4 and len(jdl.random_split(loader, [3, 1])[0]) == 3


def test_getitems_may_stack_its_own_batch():
    class Stacks(torch.utils.data.Dataset):
        def __len__(self):
            return 5

        def __getitems__(self, keys):
            return torch.tensor(keys), torch.tensor(keys) * 2

    for options in [{}, {"sampler": [4, 4, 1]}]:
        theirs = torch.utils.data.DataLoader(Stacks(), batch_size=2, collate_fn=lambda batch: batch, **options)
        for collate_fn in [None, lambda batch: batch]:
            ours = jdl.DataLoader(Stacks(), batch_size=2, collate_fn=collate_fn, **options)
            assert [(x.tolist(), y.tolist()) for x, y in ours] == [(x.tolist(), y.tolist()) for x, y in theirs]


def test_a_tensor_dataset_is_gathered_as_arrays_and_collated_as_tensors():
    source = jdl.as_source(torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y)))
    assert source.worker_preference() == "none" and type(source[:2][1]) is np.ndarray
    assert isinstance(next(jdl.DataLoader(source, collate_fn=list))[0][0], torch.Tensor)
    assert jdl.DataLoader(jdl.ArrayDataset(torch.tensor(X), asnumpy=False)).get_state()["epoch"] == 0


def test_a_subclass_of_tensor_dataset_is_asked_for_its_rows_whatever_its_name():
    class TensorDataset(torch.utils.data.TensorDataset):
        def __getitem__(self, row):
            return -self.tensors[0][row]

    assert jdl.as_source(TensorDataset(torch.arange(3)))[:].tolist() == [0, -1, -2]


def test_hugging_face_values_are_the_same_in_a_stream_and_beside_json():
    palette = Image.new("P", (2, 2), 1)
    palette.putpalette([0, 0, 0, 200, 100, 50])
    palette.save(file := io.BytesIO(), "PNG")
    picture = {"bytes": file.getvalue(), "path": None}
    value, sequence = datasets.Value, datasets.List
    columns = {
        "u": (value("uint8"), [1, 255]),
        "h": (sequence(value("float16")), [[0.5, 1], [2, 3]]),
        "gap": (value("float32"), [None, 0.25]),
        "exact": (value("float64"), [0.1, 0.2]),
        "grid": (datasets.Array2D((1, 2), "int16"), [[[1, 2]], [[3, 4]]]),
        "point": ({"x": value("int8")}, [{"x": 1}, {"x": 2}]),
        "when": (value("timestamp[s]"), [0, 60]),
        "image": (datasets.Image(mode="RGB"), [picture] * 2),
        "photo": (datasets.Image(), [Image.open(io.BytesIO(picture["bytes"])).convert("RGB")] * 2),
        "mask": (datasets.Image(mode="P"), [picture] * 2),
        "nested": ({"image": datasets.Image(mode="RGB")}, [{"image": picture}] * 2),
        "meta": (datasets.Json(), [{"n": 1}, {"n": 2}]),
    }
    features = datasets.Features({name: feature for name, (feature, _) in columns.items()})
    table = datasets.Dataset.from_dict({name: values for name, (_, values) in columns.items()}, features)

    def first(data):
        return next(jdl.DataLoader(data, batch_size=2))

    undeclared = table.select_columns("mask").cast_column("mask", datasets.Image())
    for data in [undeclared, undeclared.to_iterable_dataset()]:
        with pytest.raises(jdl.ConfigurationError, match="mask.*mode 'P'"):
            first(data)

    plain = first(table.remove_columns(["meta", "nested"]))
    assert plain["u"].dtype == np.uint8 and plain["photo"][0, 0, 0].tolist() == [200, 100, 50]
    stream = table.to_iterable_dataset()
    for data in [table, stream, stream.with_format("numpy"), datasets.IterableDatasetDict(train=stream)]:
        batch = first(data)
        np.testing.assert_equal({name: batch[name] for name in plain}, plain)
        assert {name: batch[name].dtype for name in plain if name != "point"} == {
            name: plain[name].dtype for name in plain if name != "point"
        }
        assert batch["meta"]["n"].tolist() == [1, 2] and np.array_equal(batch["nested"]["image"], plain["image"])
        assert batch["point"]["x"].dtype == np.int8
    for data in [table, stream]:
        step = jdl.decode_images(4, field="photo")
        assert next(jdl.DataLoader(jdl.as_source(data).select("photo").map(step)))["photo"].shape == (1, 4, 4, 3)


def store(kind, folder, values=X, rows=20):
    """`values` as a stored array with chunks of `rows` rows."""
    chunks, name = (rows, *values.shape[1:2], *[2] * (values.ndim - 2)), folder / os.urandom(4).hex()
    if kind == "zarr":
        return zarr.create_array(name, data=values, chunks=chunks)
    with h5py.File(name, "w") as file:
        file.create_dataset("x", data=values, **{"chunks": chunks, "compression": "gzip"} if kind == "hdf5" else {})
    return h5py.File(name)["x"]


@pytest.fixture
def requests(monkeypatch):
    """The rows of each request to h5py or Zarr."""
    made = []
    for kind in [h5py.Dataset, zarr.Array]:

        def read(self, index, read=kind.__getitem__):
            made.append(range(self.shape[0])[index])
            return read(self, index)

        monkeypatch.setattr(kind, "__getitem__", read)
    return made


@pytest.fixture
def large(monkeypatch):
    """Makes every array count as too large to be held."""
    monkeypatch.setattr(lazy, "_SMALL", 0)
    monkeypatch.setattr(lazy, "_HELD_WHOLE", 0)


@pytest.mark.parametrize("kind", ["hdf5", "plain", "zarr", "sparse"])
def test_lazy_arrays_give_the_rows_asked_for(kind, tmp_path):
    values = X[:200, 0]
    stored = (
        [scipy.sparse.csc_matrix(values)] if kind == "sparse" else [store(kind, tmp_path, values, n) for n in [1, 7]]
    )
    ids = np.array([199, 3, 4, 3, 50, 0, 5])
    for array in stored:
        for data, key in [((array, Y[:200]), 0), ({"x": array}, "x"), (jdl.ArrayDataset(array, asnumpy=False), 0)]:
            np.testing.assert_array_equal(jdl.as_source(data)[ids][key], values[ids], strict=True)
        assert pickle.loads(pickle.dumps(jdl.as_source(array)))[-1].tolist() == values[-1].tolist()
    jdl.tests.test_source({"x": array, "label": Y[:200]})


def test_requests_are_sorted_and_merged(tmp_path, requests):
    source = jdl.ArrayDataset(store("plain", tmp_path), store("hdf5", tmp_path))
    loader = jdl.DataLoader(source, shuffle=True)
    assert requests == []
    source[[90, 11, 12, 10, 11, 25]]
    assert requests == [range(10, 13), range(25, 26), range(90, 91), range(40), range(80, 100)]
    requests.clear()
    loader.get_state()  # It hashes a sample of the values
    assert 0 < sum(map(len, requests)) <= 40


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("hdf5", {}),
        ("hdf5", {"shuffle": False}),
        ("hdf5", {"num_workers": 3}),
        ("hdf5", {"shuffle_lanes": 40, "batch_size": 7}),
        ("zarr", {"batch_size": 32}),
    ],
)
def test_each_chunk_is_decoded_once_an_epoch_and_few_are_held(kind, options, tmp_path, requests, large):
    source = jdl.as_source((store(kind, tmp_path), Y))
    (cache,) = source.traits().caches
    with jdl.DataLoader(source, **{"batch_size": 8, "shuffle": "blocks"} | options) as loader:
        for _ in range(2):
            requests.clear()
            seen, held = [], 0
            for x, y in loader:
                assert np.array_equal(x, X[y])
                seen, held = seen + y.tolist(), max(held, len(cache.keys()))
            assert sorted(seen) == Y.tolist()
            assert Counter(row for request in requests for row in request) == Counter(Y.tolist())
            per_lane = 3 if kind == "zarr" or "num_workers" in options else 2  # These read some chunks early
            assert held <= per_lane * options.get("shuffle_lanes", loader.batch_size) + 3 and not cache.keys()
        assert loader.stats()["chunks_read"] == 2 * ROWS // 20


def test_views_and_unequal_chunks_do_not_decode_again_and_again(tmp_path, large):
    source = jdl.as_source((store("hdf5", tmp_path), store("hdf5", tmp_path, X[:, 0], 30)))
    train = jdl.random_split(source, [0.7, 0.3])[0]
    for data in [source, train, source.windows(5), jdl.MixedDataset([train])]:
        with warnings.catch_warnings(action="error"):
            loader = jdl.DataLoader(data, batch_size=4, shuffle="blocks")
            assert all(np.array_equal(x[..., 0, :], first) for x, first in loader)
        assert loader.stats()["chunks_read"] <= 1.5 * (ROWS // 20 + ROWS // 30)


def test_a_full_shuffle_of_large_chunks_warns_and_memory_limit_holds(tmp_path, large):
    with pytest.warns(UserWarning, match='shuffle="blocks"'):
        assert sorted(epoch(store("hdf5", tmp_path, Y, 100), shuffle=True)) == Y.tolist()
    loader = jdl.DataLoader(store("hdf5", tmp_path), batch_size=16, shuffle="blocks", memory_limit=4000)
    with pytest.warns(UserWarning, match="memory_limit"):
        assert sorted(np.concatenate(list(loader))[:, 0, 0]) == X[:, 0, 0].tolist()
    assert loader.get_memory_usage()["peak_usage"] <= 4000


def test_opening_a_huge_array_reads_nothing(tmp_path):
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.create_dataset("x", (10**7, 1000), np.float32, chunks=(100, 1000), compression="gzip", fillvalue=3)
        tracemalloc.start()
        assert next(jdl.DataLoader(jdl.ArrayDataset(file["x"]), batch_size=4, shuffle=True))[0].min() == 3
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 2**26


def test_open_files_survive_worker_processes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with h5py.File("open.h5", "w") as file:
        file["y"] = Y
        monkeypatch.chdir("/")
        data = jdl.ZipDataset(((store("hdf5", tmp_path), store("zarr", tmp_path)), file, Wrapper(file["y"])))
        options = {"batch_size": 500, "shuffle": "blocks", "shuffle_lanes": 4}
        with jdl.DataLoader(data, num_workers=1, worker_type="process", **options) as loader:
            for (first, second), group, y in loader:
                assert np.array_equal(first, X[y]) and np.array_equal(second, X[y]) and np.array_equal(group["y"], y)


def test_a_closed_file_is_opened_again_unless_it_was_replaced(tmp_path):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        file["y"] = Y
        first, second = jdl.ArrayDataset(file["y"]), jdl.ArrayDataset(file["y"])
    assert first[7] == (7,)
    os.replace(store("plain", tmp_path).file.filename, path)
    with pytest.raises(jdl.DataLoaderError, match="deleted or replaced"):
        second[7]
    with h5py.File(io.BytesIO(), "w") as file:
        file["y"] = Y
        with pytest.raises(jdl.DataLoaderError, match='worker_type="thread"'):
            epoch(file["y"], num_workers=1, worker_type="process")


def test_groups_text_and_ragged_rows(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["in/x"], file["label"] = X[:3], [0, 0, 1]
        file.create_dataset("name", data=["a", "bb", "c"], chunks=(2,))
        file.create_dataset("ids", (3,), h5py.vlen_dtype(np.int16))[1] = [4, 5]
        source = jdl.as_source(file)
        row = source[1]
        assert (row["name"], row["ids"].tolist(), row["in"]["x"].shape) == (b"bb", [4, 5], (2, 3))
        assert source.select("ids").map(jdl.pad(2))[:]["ids"].tolist() == [[0, 0], [4, 5], [0, 0]]
        assert source.row_labels().tolist() == [0, 0, 1]
    group = zarr.open_group(tmp_path / "a.zarr")
    group.create_array("name", shape=(3,), dtype=str, chunks=(2,))[:] = ["a", "bb", "c"]
    group.create_array("in/x", data=X[:3])
    assert jdl.as_source(group)[[2, 1]]["name"].tolist() == ["c", "bb"]


def test_an_hdf5_array_keeps_the_fingerprint_that_saved_states_have(tmp_path):
    array = store("hdf5", tmp_path)
    assert jdl.as_source(array).data_fingerprint() == jdl.as_source(Wrapper(array)).data_fingerprint()
    assert jdl.ArrayDataset(array).data_fingerprint() == jdl.ArrayDataset(X).data_fingerprint()


@pytest.mark.parametrize("small", [0, 1 << 20])
def test_a_released_state_over_sharded_zarr_goes_on(small, monkeypatch):
    """Release 0.1.0 saved this state, and gave these values next."""
    monkeypatch.setattr(lazy, "_SMALL", small)
    facts = {"seed": 1, "shuffle": "blocks", "rows": 96, "blocks": "577f3d6762dbab43"}
    facts["data"] = {"structure": {"batch": "int64[]"}}
    state = {"version": 1, "epoch": 0, "row": 16, "step": 2, "fingerprint": facts, "order": {"version": 1, "lanes": 8}}
    array = zarr.create_array({}, data=np.arange(96), chunks=(4,), shards=(32,))
    source = jdl.as_source(array).map(lambda n, rng: 100 * n + rng.integers(100))
    (loader := jdl.DataLoader(source, batch_size=8, shuffle="blocks", seed=1)).set_state(state)
    assert next(loader).tolist() == [556, 4470, 9592, 3425, 7408, 1879, 3106, 6587]
