"""Small files that stand for gigabytes are refused quickly, in a process whose memory is capped."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces the cap")

READ = """
import resource, sys, psutil, pyarrow.parquet, pyarrow.compute
import jax_dataloader as jdl

cap = psutil.Process().memory_info().data + (1 << 30)
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
for path in sys.argv[1:]:
    try:
        if path.endswith(".wav"):
            jdl.as_source([{"audio": path}]).map(jdl.decode_audio(16_000))[0]
        else:
            jdl.ParquetDataset(path)[0]
    except jdl.RecordError as error:
        print(error)
"""


def refusals(paths):
    run = subprocess.run([sys.executable, "-c", READ, *paths], capture_output=True, text=True, timeout=60)
    assert run.returncode == 0, run.stderr
    return run.stdout.splitlines()


def test_parquet_that_expands_to_gigabytes_is_refused(tmp_path):
    texts = pa.DictionaryArray.from_arrays(np.zeros(100_000, np.int32), ["a" * 60_000])
    columns = {
        "texts": texts,
        "one list": pa.ListArray.from_arrays([0, len(texts)], texts),
        "struct": pa.StructArray.from_arrays([texts.indices, texts], ["number", "text"]),
        "wide nulls": pa.chunked_array([pa.nulls(100, pa.binary(60_000))] * 1000),
    }
    for name, column in columns.items():
        pq.write_table(pa.table({"x": column}), tmp_path / name, compression="zstd", store_schema=False)
        assert (tmp_path / name).stat().st_size < 10_000
    # Each text is the one before it again, which this encoding stores as a length.
    deltas = pa.table({"x": pa.chunked_array([pa.array(["a" * 60_000] * 100)] * 720)})
    options = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY", "write_statistics": False}
    pq.write_table(deltas, tmp_path / "deltas", compression="zstd", **options)
    found = refusals(tmp_path.iterdir())
    assert len(found) == len(columns) + 1 and all("the limit of 4" in line for line in found), found


def test_a_sound_of_one_sample_a_second_is_not_resampled(tmp_path):
    soundfile.write(tmp_path / "slow.wav", np.zeros(50_000), 1)
    (line,) = refusals([tmp_path / "slow.wav"])
    assert "slow.wav" in line and "the limit is 1/64" in line
