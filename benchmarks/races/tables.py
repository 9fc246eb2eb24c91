"""CSV files, from the disk to the end of an epoch."""

import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import Bound, Figure, Race, Ratio, data_folder, median_seconds, private_memory

ROWS, FEATURES, BATCH = 500_000, 20, 256
NAMES = [f"f{number}" for number in range(FEATURES)]


def csv_path(times: int = 1) -> Path:
    return data_folder("tables") / f"floats-{times}.csv"


def write_csv(times: int = 1) -> None:
    """`times` x 500,000 rows of 20 normal float32 values, written in full, and a label from 0 to 9."""
    if csv_path(times).exists():
        return
    import pyarrow as pa
    from pyarrow import csv

    rng, body = np.random.default_rng(0), pa.BufferOutputStream()
    columns = {name: rng.standard_normal(ROWS, np.float32) for name in NAMES}
    csv.write_csv(pa.table({**columns, "label": np.arange(ROWS) % 10}), body, csv.WriteOptions(include_header=False))
    rows, partial = body.getvalue(), csv_path(times).with_suffix(".partial")
    with open(partial, "wb") as file:
        file.writelines([",".join([*NAMES, "label"]).encode() + b"\n", *[rows] * times])
    partial.rename(csv_path(times))


def drain(batches: Iterable[Any], rows: int = ROWS) -> None:
    """Draw every batch, wait for the last, and check that all rows came."""
    import jax

    count = 0
    for batch in batches:
        count += batch[1].shape[0]
    jax.block_until_ready(batch)
    assert count == rows and isinstance(batch[0], jax.Array) and batch[0].dtype == np.float32


def our_epoch(times: int = 1, **options: Any) -> None:
    import jax_dataloader as jdl

    drain(jdl.CSVLoader(csv_path(times), "label", batch_size=BATCH, **options), ROWS * times)


def indexed_ms(read: Callable[[], tuple[Any, Any]]) -> float:
    """The time to `read` two NumPy arrays and send a shuffled epoch of them to the device."""
    import jax

    def epoch() -> None:
        features, labels = read()
        order = np.random.default_rng(0).permutation(len(labels))
        chunks = (order[start : start + BATCH] for start in range(0, len(order), BATCH))
        drain(jax.device_put((features[ids], labels[ids])) for ids in chunks)

    return 1e3 * median_seconds(epoch)


csv_epoch = Race(
    "csv",
    title="A CSV file, to the end of an epoch",
    method="""500,000 rows of 20 floats and a label (110 MB), from the path to the last of one shuffled epoch of
    `jax.Array` batches of 256. Every run parses the file again; the figure is the median of five after a first that
    pays for imports. polars and pandas (with its pyarrow engine, the faster one) are told the column types, and are
    followed by NumPy indexing and `jax.device_put`. `datasets` builds its Arrow cache afresh and, as its guide advises
    for speed, shuffles only shards and a buffer; tf.data batches lines before `decode_csv`, shuffles the whole file and
    prefetches. These two are timed once. The limit is pyarrow parsing the file and delivering nothing.""",
    figures=[Figure("time", "ms")],
    targets=[Ratio(1.5, over=["polars", "pandas"])],
    prepare=write_csv,
    rounds=5,
)


@csv_epoch.ours()
def csv_ours() -> float:
    return 1e3 * median_seconds(our_epoch)


@csv_epoch.peer("polars")
def csv_polars() -> float:
    import polars as pl

    def read() -> tuple[Any, Any]:
        frame = pl.read_csv(csv_path(), schema={**dict.fromkeys(NAMES, pl.Float32), "label": pl.Int32})
        return frame.select(NAMES).to_numpy(order="c"), frame["label"].to_numpy()

    return indexed_ms(read)


@csv_epoch.peer("pandas")
def csv_pandas() -> float:
    import pandas as pd

    def read() -> tuple[Any, Any]:
        frame = pd.read_csv(csv_path(), engine="pyarrow", dtype={**dict.fromkeys(NAMES, "float32"), "label": "int32"})
        return np.ascontiguousarray(frame[NAMES].to_numpy()), frame["label"].to_numpy()

    return indexed_ms(read)


@csv_epoch.peer("datasets", once=True)
def csv_datasets() -> float:
    import datasets
    import jax

    def epoch() -> None:
        types = {name: datasets.Value("float32") for name in NAMES} | {"label": datasets.Value("int32")}
        table = datasets.Dataset.from_csv(str(csv_path()), features=datasets.Features(types))
        shuffled = table.to_iterable_dataset(num_shards=64).shuffle(seed=0, buffer_size=10_000)
        batches = shuffled.with_format("numpy").iter(BATCH)
        drain(jax.device_put((np.stack([batch[name] for name in NAMES], 1), batch["label"])) for batch in batches)

    return 1e3 * median_seconds(epoch, repeat=1, warmup=0)


@csv_epoch.peer("tf.data", once=True)
def csv_tf() -> float:
    import jax
    import tensorflow as tf

    def decode(lines: Any) -> Any:
        *features, labels = tf.io.decode_csv(lines, [0.0] * FEATURES + [0])
        return tf.stack(features, 1), labels

    def epoch() -> None:
        lines = tf.data.TextLineDataset(str(csv_path())).skip(1).shuffle(ROWS).batch(BATCH)
        batches = lines.map(decode, num_parallel_calls=tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)
        drain(map(jax.device_put, batches.as_numpy_iterator()))

    return 1e3 * median_seconds(epoch, repeat=1, warmup=0)


@csv_epoch.limit("pyarrow, parsing only")
def csv_parse_only() -> float:
    import pyarrow as pa
    from pyarrow import csv

    options = csv.ConvertOptions(column_types={**dict.fromkeys(NAMES, pa.float32()), "label": pa.int32()})
    return 1e3 * median_seconds(lambda: csv.read_csv(csv_path(), convert_options=options))


def write_both() -> None:
    write_csv()
    write_csv(10)


csv_growth = Race(
    "csv-growth",
    title="A CSV file ten times the size",
    method="""The race above on 5,000,000 rows (1.1 GB), held in memory. Growth is its time over that of 500,000 rows in
    the same process, both the median of three.""",
    figures=[Figure("time", "s"), Figure("growth", "x")],
    targets=[Bound(11, figure="growth")],
    prepare=write_both,
    rounds=3,
)


@csv_growth.ours()
def growth_ours() -> dict[str, float]:
    small = median_seconds(our_epoch, repeat=3)
    large = median_seconds(lambda: our_epoch(10), repeat=3, warmup=0)
    return {"time": large, "growth": large / small}


csv_mapped = Race(
    "csv-mapped",
    title="A large CSV file through the disk cache",
    method="""5,000,000 rows (1.1 GB) with `chunk_size=50_000` and an empty cache: conversion and one shuffled epoch.
    Memory is the most that the process held, sampled every 5 ms and not counting mapped files, above what it held after
    importing the package. The second open is a new loader on the same file, up to its first batch.""",
    figures=[Figure("memory", "MB"), Figure("first epoch", "s"), Figure("second open", "s")],
    targets=[Bound(300, figure="memory"), Bound(0.2, figure="second open")],
    prepare=write_both,
)


@csv_mapped.ours()
def mapped_ours() -> dict[str, float]:
    import jax_dataloader as jdl

    samples, done = [private_memory()], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            samples.append(private_memory())

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    first = median_seconds(lambda: our_epoch(10, chunk_size=50_000), repeat=1, warmup=0)
    done.set()
    watcher.join()
    started = time.perf_counter()
    next(jdl.CSVLoader(csv_path(10), "label", chunk_size=50_000, batch_size=BATCH))[0].block_until_ready()
    return {"memory": max(samples) - samples[0], "first epoch": first, "second open": time.perf_counter() - started}
