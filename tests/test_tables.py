"""Tables in the disk cache: the stored layout, and a kill during conversion."""

import subprocess
import sys
from pathlib import Path

import numpy as np

import jax_dataloader as jdl
from jax_dataloader.storage.diskcache import entry_folders, open_entry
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
    """If this fails, raise `LAYOUT` and replace the sample, so that entries of earlier releases are not read."""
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


def test_a_kill_during_conversion_is_followed_by_a_clean_one(tmp_path):
    path, cache = tmp_path / "data.csv", tmp_path / "cache"
    path.write_text("x,y\n1.5,0\n2.5,1\n")
    with subprocess.Popen([sys.executable, "-c", STALLS, path, cache], stdout=subprocess.PIPE, text=True) as victim:
        assert victim.stdout.readline() == "writing\n"
        victim.kill()
    features, labels = jdl.CSVLoader(path, "y", chunk_size=10, cache_dir=cache).get_chunk(0, 9)
    assert (features.tolist(), labels.tolist()) == ([[1.5], [2.5]], [0, 1])
    assert [folder.suffix for folder in entry_folders(cache)] == [""]
