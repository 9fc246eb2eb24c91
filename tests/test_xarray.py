"""`XarrayDataset` against xarray itself, and packed arrays that are opened without it."""

import gc
import itertools
import pickle

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr

import jax_dataloader as jdl
from jax_dataloader.cli import main
from tools.shard_server import ShardServer

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
PACKED = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 280, "_FillValue": -32767}
LAYOUTS = {
    "two.zarr": ({"zarr_format": 2}, {"chunks": (4, 3, 5)}, 4),
    "three.zarr": ({"zarr_format": 3}, {"chunks": (2, 3, 5), "shards": (8, 3, 5)}, 8),
    "four.nc": ({}, {"chunksizes": (4, 3, 5), "zlib": True}, 4),
}


@pytest.fixture(scope="module", params=LAYOUTS)
def path(request, tmp_path_factory):
    heat = 280 + np.random.default_rng(0).random((40, 3, 5))
    heat[1, 1, 1] = np.nan
    variables = {"heat": (("time", "lat", "lon"), heat), "rain": (("lat", "time"), np.arange(120).reshape(3, 40))}
    times = xr.date_range("2020-01-01", periods=40)
    data = xr.Dataset(variables | {"land": ("lon", np.arange(5) > 2)}, {"time": times, "lat": [1, 2, 3]})
    path, (options, chunks, _) = tmp_path_factory.mktemp("stores") / request.param, LAYOUTS[request.param]
    (data.to_zarr if options else data.to_netcdf)(path, encoding={"heat": PACKED | chunks}, **options)
    return path


def assert_same_as_xarray(source, path, ids=(7, 1, 39, 1, 8)):
    with xr.open_dataset(path) as data:
        expected = data.isel(time=list(ids)).transpose("time", ...)
        np.testing.assert_equal(source[list(ids)], {name: expected[name].values for name in ["heat", "rain"]})


def test_rows_are_decoded_as_xarray_does(path):
    source = jdl.XarrayDataset(path)
    assert_same_as_xarray(source, path)
    assert np.isnan(source[1]["heat"][1, 1]) and source[0]["heat"].min() >= 280
    assert source.static["land"].tolist() == [False] * 3 + [True] * 2 and set(source.static) == {"land", "lat"}
    assert source.row_blocks().bounds.tolist() == list(range(0, 41, LAYOUTS[path.name][2]))
    assert len(jdl.XarrayDataset(path, "lat")) == 3
    jdl.test_source(source.windows(3), in_process=path.name != "two.zarr")


def test_stores_are_read_through_the_cache(path, tmp_path):
    with ShardServer(path.parent) as server:
        source = jdl.XarrayDataset(f"{server.url}/{path.name}", cache_dir=tmp_path)
        assert_same_as_xarray(source, path)
        sent = server.bytes_sent
        assert_same_as_xarray(pickle.loads(pickle.dumps(source)), path)
        assert server.bytes_sent == sent
        server.fault = lambda method, path: 403 if path.endswith(".zarr") else None  # As nginx answers for a folder
        assert_same_as_xarray(jdl.XarrayDataset(f"{server.url}/{path.name}?sig=dummy", cache_dir=tmp_path), path)
        with pytest.raises(jdl.ConfigurationError, match="other.zarr cannot be opened"):
            jdl.XarrayDataset(f"{server.url}/other.zarr", cache_dir=tmp_path)


def test_as_source_leaves_xarray_objects_unread(path):
    data = xr.open_dataset(path)
    assert_same_as_xarray(jdl.as_source(data), path)
    for given in [data.heat, {"x": data.heat}, (data.heat, np.arange(40)), data[["heat"]], data.heat.variable]:
        assert len(jdl.as_source(given)[[2, 0]]) in (1, 2)
    np.testing.assert_equal(jdl.as_source(data.heat)[3], data.heat[3].values)
    assert not data.heat.variable._in_memory


def test_packed_numbers_are_never_taken_for_values(path):
    if path.suffix == ".nc":
        arrays = [h5py.File(path)["heat"], netCDF4.Dataset(path)["heat"]]
    else:
        arrays = [zarr.open(path)["heat"]]
    for array in arrays:
        with pytest.raises(jdl.ConfigurationError, match="scale_factor.*XarrayDataset"):
            jdl.as_source({"heat": array})
    assert jdl.XarrayDataset(xr.open_dataset(path, mask_and_scale=False))[1]["heat"][1, 1] == -32767


@pytest.mark.parametrize("version", [2, 3])
def test_only_a_fill_value_that_hides_among_numbers_is_refused(tmp_path, version):
    data = xr.Dataset({name: ("time", [1.0, np.nan]) for name in ["plain", "marked"]})
    data.to_zarr(tmp_path, zarr_format=version, encoding={"marked": {"_FillValue": -9.0}})
    np.testing.assert_equal(jdl.as_source(zarr.open(tmp_path)["plain"])[:], [1, np.nan])
    with pytest.raises(jdl.ConfigurationError, match="_FillValue"):
        jdl.as_source(zarr.open(tmp_path)["marked"])


@pytest.mark.parametrize("chunk", [1, 2, 10])
def test_shuffled_windows_read_each_chunk_about_once(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(jdl.adapters.lazy, "_SMALL", 0)  # So that this store is too large to be kept
    count = 200 * chunk
    xr.Dataset({"n": ("time", np.arange(count))}).to_zarr(tmp_path, encoding={"n": {"chunks": (chunk,)}})
    source = jdl.XarrayDataset(tmp_path)
    loader = jdl.DataLoader(source.windows(3), batch_size=4, shuffle=True)
    assert len(list(loader)) == len(loader)  # The second epoch starts with chunks left from the first
    windows = np.concatenate([batch["n"] for batch in loader])
    assert np.array_equal(np.sort(windows, axis=0), np.arange(count - 2)[:, None] + np.arange(3))
    assert (np.diff(windows) == 1).all() and source.traits().counters["chunks_read"] <= 2 * 1.3 * 200
    assert source.traits().caches[0].room < 100


@pytest.mark.parametrize("small, most", [(1 << 20, 8), (0, 125)])
def test_a_small_array_is_read_by_shard_and_a_large_one_by_block(tmp_path, monkeypatch, small, most):
    monkeypatch.setattr(jdl.adapters.lazy, "_SMALL", small)

    class Counted(zarr.storage.WrapperStore):
        reads = 0

        async def get(self, *args, **options):
            Counted.reads += 1
            return await super().get(*args, **options)

    zarr.create_array(tmp_path, data=np.arange(1, 4001).reshape(1000, 4), chunks=(10, 4), shards=(250, 4))
    array, Counted.reads = zarr.open_array(Counted(zarr.storage.LocalStore(tmp_path)), mode="r"), 0
    rows = np.concatenate(list(jdl.DataLoader(array, batch_size=8, shuffle="blocks")))
    assert sorted(rows.ravel()) == list(range(1, 4001)) and 0 < Counted.reads <= most


def test_early_reads_are_dropped_when_select_changes_the_blocks(monkeypatch):
    monkeypatch.setattr(jdl.adapters.lazy, "_SMALL", 0)
    monkeypatch.setattr(jdl.adapters.lazy, "_PLAIN_BLOCK_BYTES", 160)
    source = jdl.XarrayDataset(xr.Dataset({"n": ("time", np.arange(4000)), "m": ("time", np.arange(4000))}))
    options = {"batch_size": 8, "shuffle": "blocks", "shuffle_lanes": 4, "seed": 0}
    for _ in range(3):
        list(itertools.islice(jdl.DataLoader(source, **options), 12))
    loader = jdl.DataLoader(source.select("n"), **options)
    assert np.sort(np.concatenate([batch["n"] for batch in loader])).tolist() == list(range(4000))


@pytest.mark.parametrize("format", ["NETCDF4", "NETCDF3_CLASSIC", "NETCDF3_64BIT", "NETCDF3_64BIT_DATA"])
@pytest.mark.parametrize("unlimited", [[], ["time"]])
@pytest.mark.filterwarnings("ignore:Cannot close a netcdf_file")
def test_a_cut_netcdf_file_is_refused(tmp_path, format, unlimited):
    data = xr.Dataset({"n": ("time", np.arange(1000.0)), "m": ("time", np.ones(1000))})
    data.to_netcdf(whole := tmp_path / "a.nc", format=format, engine="netcdf4", unlimited_dims=unlimited)
    source = pickle.loads(pickle.dumps(jdl.XarrayDataset(whole)))
    np.testing.assert_array_equal(source[[999, 3]]["n"], np.float64([999, 3]), strict=True)
    for kept in [30, 9000, -400 if format.endswith("DATA") else -8]:
        (cut := tmp_path / f"{kept}.nc").write_bytes(whole.read_bytes()[:kept])
        with pytest.raises(jdl.ConfigurationError, match=f"{kept}.nc cannot be opened.*is whole"):
            jdl.XarrayDataset(cut)
    gc.collect()  # SciPy warns when a file that it could not open is collected


def test_inspect_knows_the_store(path, capsys):
    main(["inspect", str(path)])
    report = capsys.readouterr().out
    assert "jdl.XarrayDataset(" in report and "Rows: 40" in report and "land" in report
