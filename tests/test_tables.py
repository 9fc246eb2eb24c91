"""Tables in the disk cache: the stored layouts, entries of the release, and a kill during conversion."""

import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import jax_dataloader as jdl
from jax_dataloader.storage.diskcache import _locate, entry_folders, open_entry
from jax_dataloader.tables.files import find_files
from jax_dataloader.tables.options import table_options
from jax_dataloader.tables.table import LAYOUT, read_table

SAMPLES = Path(__file__).parent / "samples" / "tables"

# Converts a file, and stops for good once the first rows are on disk.
STALLS = """
import sys, time
import jax_dataloader as jdl
from jax_dataloader.storage.diskcache import Writer

append = Writer.append

def append_and_stall(*arguments):
    append(*arguments)
    print("writing", flush=True)
    time.sleep(60)

Writer.append = append_and_stall
len(jdl.CSVLoader(sys.argv[1], "y", chunk_size=10, cache_dir=sys.argv[2]))
"""


def test_the_stored_layout_is_that_of_its_version(tmp_path, monkeypatch):
    """If this fails, raise `LAYOUT` and add a sample, so that entries of earlier releases are not read."""
    monkeypatch.chdir(SAMPLES)
    entry = open_entry(SAMPLES / f"layout-{LAYOUT}")
    options = table_options("csv", target="kind", categorical_columns=["city"], max_errors=1)
    fresh = read_table(find_files("pets.csv"), options, to_disk=True, cache_dir=tmp_path)
    stored = {key: entry.arrays[name].reshape(-1, *shape) for key, name, shape, _ in entry.meta["arrays"]}
    np.testing.assert_equal(fresh.arrays, stored)
    for name in ["arrays", "feature_names", "classes", "categories", "columns"]:
        assert fresh.meta[name] == entry.meta[name]
    assert fresh.meta.keys() == entry.meta.keys()
    assert fresh.arrays["features"].tolist() == [[4.5, 1], [30, 0]] and fresh.skipped[0].line == 4


# The key under which release 0.1.0 stored a table that was read with its defaults.
RELEASED_KEY = {"layout": 1, "target": "y", "keep_shape": False, "dtype": "float32", "categorical": [], "max_errors": 0}
RELEASED_KEY |= dict.fromkeys(["features", "label_dtype", "fill_value", "classes", "delimiter", "decimal", "thousands"])
RELEASED_KEY |= dict.fromkeys(["encoding", "header", "skip_rows", "totals_row"])


def plant(entry, file, cache, **key):
    """Put `entry`, which the release wrote for `file`, where the release would have put it on this machine."""
    root, slot, stamp = _locate("table", RELEASED_KEY | key, [str(file)], cache)
    return Path(shutil.copytree(entry, root / f"{slot}-{stamp}"))


def test_the_first_layout_is_still_read(tmp_path):
    key = {"format": "csv", "target": "kind", "categorical": [["city", None]], "max_errors": 1}
    entry = plant(SAMPLES / "layout-1", SAMPLES / "pets.csv", tmp_path, **key)
    options = {"categorical_columns": ["city"], "on_error": "skip", "max_errors": 1, "cache_dir": tmp_path}
    loader = jdl.CSVLoader(SAMPLES / "pets.csv", "kind", chunk_size=1, **options)
    with pytest.warns(UserWarning, match="left out"):
        assert loader.get_chunk(0, 9)[0].tolist() == [[4.5, 1], [30, 0]] and loader.skipped[0].line == 4
    assert entry_folders(tmp_path) == [entry]


@pytest.mark.parametrize(
    ("name", "kept", "features", "classes"),
    [
        ("sound.parquet", True, [[1], [2]], ["a", "b"]),
        ("spaces.parquet", False, [[1], [2]], [" the", "the"]),
        ("spaces.jsonl", False, [1, 2], [" the", "the"]),
        ("turned.parquet", False, [[0, 2, 1, 3]], None),
    ],
)
def test_an_entry_of_the_release_is_rebuilt_only_if_it_is_wrong(tmp_path, name, kept, features, classes):
    file, json = SAMPLES / "released" / name, {"target": "labels", "features": ["data"], "keep_shape": True}
    key = {"format": "parquet"} if name.endswith("parquet") else {"format": "json", **json}
    entry = plant(file.with_name(name.replace(".", "-")), file, tmp_path, **key)
    for _ in range(2):
        make = jdl.ParquetLoader if name.endswith("parquet") else jdl.JSONLoader
        loader = make(file, *["y"] * name.endswith("parquet"), chunk_size=1, cache_dir=tmp_path)
        assert (loader.get_chunk(0, 9)[0].tolist(), loader.classes) == (features, classes)
        [present] = entry_folders(tmp_path)
        assert (present == entry) == kept


def test_an_entry_of_the_release_gives_the_warnings_of_a_new_one(tmp_path):
    file, found = SAMPLES / "released" / "signs.csv", []
    entry = plant(file.with_name("signs-csv"), file, tmp_path, format="csv")
    for chunk_size in [1, None]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            len(jdl.CSVLoader(file, "y", chunk_size=chunk_size, cache_dir=tmp_path))
        found.append([str(warning.message) for warning in caught])
    assert found[0] == found[1] and "'Up' and 'up'" in found[0][0] and "'NA'" in found[0][1]
    assert entry_folders(tmp_path) == [entry]


def test_a_kill_during_conversion_is_followed_by_a_clean_one(tmp_path):
    path, cache = tmp_path / "data.csv", tmp_path / "cache"
    path.write_text("x,y\n1.5,0\n2.5,1\n")
    with subprocess.Popen([sys.executable, "-c", STALLS, path, cache], stdout=subprocess.PIPE, text=True) as victim:
        assert victim.stdout.readline() == "writing\n"
        victim.kill()
    features, labels = jdl.CSVLoader(path, "y", chunk_size=10, cache_dir=cache).get_chunk(0, 9)
    assert (features.tolist(), labels.tolist()) == ([[1.5], [2.5]], [0, 1])
    assert [folder.suffix for folder in entry_folders(cache)] == [""]
