"""Tables, from the disk to the end of an epoch."""

import json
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
    job="Train on a CSV file of numbers",
    title="A CSV file, to the end of an epoch",
    method="""500,000 rows of 20 floats and a label (110 MB), from the path to the last of one shuffled epoch of
    `jax.Array` batches of 256. Every run parses the file again; the figure is the median of five after a first that
    pays for imports. polars and pandas (with its pyarrow engine, the faster one) are told the column types, and are
    followed by NumPy indexing and `jax.device_put`. `datasets` builds its Arrow cache afresh and, as its guide advises
    for speed, shuffles only shards and a buffer; tf.data batches lines before `decode_csv`, shuffles the whole file and
    prefetches. These two are timed once. The limit is pyarrow parsing the file and delivering nothing.""",
    figures=[Figure("time", "ms")],
    targets=[Ratio(1.3, over=["polars", "pandas"]), Ratio(1.5, over=["polars", "pandas"])],
    prepare=write_csv,
    rounds=3,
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


NUMBERS, TEXTS = [f"n{number}" for number in range(13)], [f"c{number}" for number in range(8)]
SIZES = [3, 5, 10, 30, 100, 300, 1000, 10_000]  # How many values each text column has


def mixed_path() -> Path:
    return data_folder("tables") / "mixed.csv"


def write_mixed() -> None:
    """Seven columns of floats and six of counts, eight of codes whose frequencies follow Zipf's law, and a label."""
    if mixed_path().exists():
        return
    import pyarrow as pa
    from pyarrow import csv

    rng, columns = np.random.default_rng(0), dict[str, Any]()
    for number, name in enumerate(NUMBERS):
        columns[name] = rng.geometric(0.01, ROWS) if number % 2 else rng.standard_normal(ROWS, np.float32)
    for name, size in zip(TEXTS, SIZES, strict=True):
        codes, shares = [f"{name}_{code:06x}" for code in rng.choice(1 << 24, size, False)], 1 / np.arange(1, size + 1)
        columns[name] = pa.array(codes).take(rng.choice(size, ROWS, p=shares / shares.sum()))
    partial = mixed_path().with_suffix(".partial")
    options = csv.WriteOptions(quoting_style="none", quoting_header="none")
    csv.write_csv(pa.table({**columns, "label": rng.integers(0, 2, ROWS)}), partial, options)
    partial.rename(mixed_path())


def drain_fields(batches: Iterable[Any]) -> None:
    """Draw every batch, wait for the last, and check that all rows came, typed and on the device."""
    import jax

    count = 0
    for batch in batches:
        count += batch["label"].shape[0]
    jax.block_until_ready(batch)
    assert count == ROWS and isinstance(batch["ids"], jax.Array)
    assert [(batch[key].dtype, batch[key].shape[1]) for key in ["numbers", "ids"]] == [("float32", 13), ("int32", 8)]


typed_epoch = Race(
    "table-dataset",
    title="A CSV file of numbers and categories, to the end of an epoch",
    method="""500,000 rows of 13 numbers, 8 text columns with 3 to 10,000 values, and a label (90 MB), from the path to
    the last of one shuffled epoch of `jax.Array` batches of 256: float32 numbers, int32 ids into each column's sorted
    values, and the label. Every run parses the file again; the figure is the median of five after a first that pays for
    imports. `TableDataset` works out the column types. polars is told them, and is followed by NumPy indexing and
    `jax.device_put`. It has two ways to the same ids: reading text and casting it to an `Enum`, or reading a
    `Categorical` and renumbering its codes. pandas reads categories with its pyarrow engine.""",
    figures=[Figure("time", "ms")],
    targets=[Ratio(1.3, over=["polars, Enum", "polars, Categorical", "pandas"])],
    prepare=write_mixed,
    job="Train on a table of numbers and categories",
    rounds=3,
)


@typed_epoch.ours()
def typed_ours() -> float:
    import jax

    import jax_dataloader as jdl

    def epoch() -> None:
        table = jdl.TableDataset(mixed_path(), {"numbers": NUMBERS, "ids": TEXTS, "label": "label"})
        drain_fields(jdl.DataLoader(table, batch_size=BATCH, shuffle=True, sharding=jax.devices()[0]))

    return 1e3 * median_seconds(epoch)


def polars_ms(text_type: Any, encode: Callable[[Any], Any]) -> float:
    """The time for polars to read text as `text_type`, `encode` the frame's as ids, and send an epoch to the device."""
    import jax
    import polars as pl

    def epoch() -> None:
        schema = {**dict.fromkeys(NUMBERS, pl.Float32), **dict.fromkeys(TEXTS, text_type), "label": pl.Int32}
        frame = pl.read_csv(mixed_path(), schema=schema)
        numbers, ids = frame.select(NUMBERS).to_numpy(order="c"), encode(frame)
        labels, order = frame["label"].to_numpy(), np.random.default_rng(0).permutation(len(frame))
        chunks = (order[start : start + BATCH] for start in range(0, len(order), BATCH))
        drain_fields(
            jax.device_put({"numbers": numbers[rows], "ids": ids[rows], "label": labels[rows]}) for rows in chunks
        )

    return 1e3 * median_seconds(epoch)


@typed_epoch.peer("polars, Enum")
def typed_enum() -> float:
    import polars as pl

    def encode(frame: Any) -> Any:
        found = frame.select(pl.col(TEXTS).unique().sort().implode())
        ids = (pl.col(name).cast(pl.Enum(found[name][0])).to_physical().cast(pl.Int32) for name in TEXTS)
        return frame.select(ids).to_numpy(order="c")

    return polars_ms(pl.String, encode)


@typed_epoch.peer("polars, Categorical")
def typed_categorical() -> float:
    import polars as pl

    def renumber(column: Any) -> Any:
        codes = column.unique().sort().to_physical().to_numpy()
        ids = np.zeros(codes.max() + 1, np.int32)
        ids[codes] = np.arange(len(codes))
        return ids.take(column.to_physical().to_numpy())

    return polars_ms(pl.Categorical, lambda frame: np.stack([renumber(frame[name]) for name in TEXTS], 1))


@typed_epoch.peer("pandas")
def typed_pandas() -> float:
    import jax
    import pandas as pd

    def epoch() -> None:
        types = {**dict.fromkeys(NUMBERS, "float32"), **dict.fromkeys(TEXTS, "category"), "label": "int32"}
        frame = pd.read_csv(mixed_path(), engine="pyarrow", dtype=types)
        arrays = {
            "numbers": np.ascontiguousarray(frame[NUMBERS].to_numpy()),
            "ids": np.stack([frame[name].cat.codes for name in TEXTS], 1).astype(np.int32),
            "label": frame["label"].to_numpy(),
        }
        order = np.random.default_rng(0).permutation(len(frame))
        chunks = (order[start : start + BATCH] for start in range(0, len(order), BATCH))
        drain_fields(jax.device_put({key: array[rows] for key, array in arrays.items()}) for rows in chunks)

    return 1e3 * median_seconds(epoch, repeat=3)


one_record = Race(
    "table-serving",
    title="One record through a saved schema",
    method="""A dict of 13 numbers and 8 categories, from the table above, to a NumPy batch. Each call builds a
    new `TableDataset` from the schema, which has been read back from JSON and has 11,448 category names. The figure is
    the median of 200 calls.""",
    figures=[Figure("time", "ms")],
    targets=[Bound(2, figure="time")],
    prepare=write_mixed,
)


@one_record.ours()
def serving_ours() -> float:
    import jax_dataloader as jdl

    table = jdl.TableDataset(mixed_path(), {"numbers": NUMBERS, "ids": TEXTS, "label": "label"})
    schema = json.loads(json.dumps(table.schema))
    record = {name: 3 if number % 2 else 0.5 for number, name in enumerate(NUMBERS)}
    record |= {name: names[-1] for name, names in table.categories.items()}
    return 1e3 * median_seconds(lambda: jdl.TableDataset([record], ["numbers", "ids"], schema=schema)[:], repeat=200)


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
