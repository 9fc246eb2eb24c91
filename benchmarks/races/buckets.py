"""Rows of unequal length in buckets: an epoch, the padding, planning and resuming."""

import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks import Bound, Figure, Race, Ratio, data_folder, median_seconds, peak_memory
from benchmarks.races.text import LENGTH, documents, write_corpus

WIDTHS, BUDGET = 8, 32_768
Rows = list[NDArray[np.int32]]


def rows() -> Rows:
    return [ids[:LENGTH] for ids in documents()]


def best_widths(lengths: NDArray[np.int64]) -> list[int]:
    """The widths with the least padding, from trying every length as the last but one, independently of the package."""
    held = np.bincount(lengths).cumsum()
    best = [(width * int(held[width]), [width]) for width in range(len(held))]
    for _ in range(WIDTHS - 1):
        cells = np.array([cost for cost, _ in best])
        options = [cells[: width + 1] + width * (held[width] - held[: width + 1]) for width in range(len(held))]
        best = [(int(costs.min()), [*best[costs.argmin()][1], width]) for width, costs in enumerate(options)]
    return sorted(set(best[-1][1]))


def epoch_figures(batches: Callable[[], Iterable[NDArray[Any]]], repeat: int) -> dict[str, float]:
    """Checks on a first epoch that every token came, then times whole epochs. `batches` leaves filler rows out."""
    data, first = rows(), list(batches())
    assert sum(map(len, first)) == len(data)
    assert sum(int(batch.sum()) for batch in first) == sum(int(ids.sum()) for ids in data)
    lengths = np.array(list(map(len, data)))
    padding, widths = 1 - lengths.sum() / sum(batch.size for batch in first), best_widths(lengths)
    least = 1 - lengths.sum() / np.take(widths, np.searchsorted(widths, lengths)).sum()
    del first
    seconds = median_seconds(lambda: sum(1 for _ in batches()), repeat=repeat, warmup=0)
    return {"epoch": 1e3 * seconds, "padding": 100 * padding, "above the least": 100 * (padding - least)}


bucketing = Race(
    "bucket-epoch",
    title="Text in buckets",
    job="Batch texts of unequal length",
    method="""One shuffled epoch of the 46,072 documents of the packing race, cut to at most 2,048 tokens, in 8 buckets
    of 32,768 tokens a batch, as NumPy arrays; the median of several epochs after a first. Ours reads a Hugging Face
    dataset in memory, or a Python list of arrays, and chooses its own widths. tf.data reads a `RaggedTensor`, with
    `bucket_by_sequence_length`, `pad_to_bucket_boundary` and `prefetch`, and is given the best widths there are, which
    an exhaustive search finds. Padding leaves out the rows that fill a bucket's last batch.""",
    figures=[Figure("epoch", "ms"), Figure("padding", "%"), Figure("above the least", "points")],
    targets=[
        Ratio(25, over="tf.data"),
        Ratio(25, over="tf.data", of="jax_dataloader, from a list"),
        Bound(1, figure="above the least"),
    ],
    prepare=write_corpus,
    rounds=3,
)


def bucketing_ours(data: Any, tokens_of: Callable[[Any], NDArray[Any]]) -> dict[str, float]:
    import jax_dataloader as jdl

    loader = jdl.DataLoader(data, shuffle=True, buckets=jdl.Buckets(WIDTHS, budget=BUDGET))
    return epoch_figures(lambda: (tokens_of(batch)[: np.count_nonzero(mask)] for batch, mask in loader), repeat=15)


@bucketing.ours()
def bucketing_from_arrow() -> dict[str, float]:
    import datasets

    return bucketing_ours(datasets.Dataset.from_dict({"tokens": rows()}), lambda batch: batch["tokens"])


@bucketing.ours("jax_dataloader, from a list")
def bucketing_from_list() -> dict[str, float]:
    return bucketing_ours(rows(), lambda batch: batch)


@bucketing.peer("tf.data")
def bucketing_tf() -> dict[str, float]:
    import tensorflow as tf

    data = rows()
    lengths = np.array(list(map(len, data)))
    widths, ragged = best_widths(lengths), tf.RaggedTensor.from_row_lengths(np.concatenate(data), lengths)
    dataset = (
        tf.data.Dataset.from_tensor_slices(ragged)
        .map(lambda ids: ids, num_parallel_calls=tf.data.AUTOTUNE)  # Makes each row the plain tensor that padding needs
        .cache()
        .shuffle(len(data))
        .bucket_by_sequence_length(
            lambda ids: tf.shape(ids)[0],
            bucket_boundaries=[width + 1 for width in widths],
            bucket_batch_sizes=[BUDGET // width for width in widths] + [1],
            pad_to_bucket_boundary=True,
        )
        .prefetch(tf.data.AUTOTUNE)
    )
    return epoch_figures(dataset.as_numpy_iterator, repeat=2)


planning = Race(
    "bucket-planning",
    title="Buckets for 10 million rows",
    method="""The same buckets over 10 M lengths drawn from those above, on a source that makes up its rows. Planning is
    from building the loader until it has given its `len`, its shapes and a first batch. A resume is on a new loader,
    from `set_state` with a state of nine tenths into the epoch until its first batch; the median of five. Memory is the
    peak of the whole process, with JAX imported and the lengths themselves.""",
    figures=[Figure("planning", "s"), Figure("resume", "s"), Figure("peak memory", "MB")],
    targets=[Bound(5), Bound(0.1, figure="resume")],
    prepare=write_corpus,
)


@planning.ours()
def planning_ours() -> dict[str, float]:
    import jax_dataloader as jdl

    stored = np.load(data_folder("text") / "ids.npz")["lengths"]
    lengths = np.random.default_rng(0).choice(np.minimum(stored, LENGTH).astype(np.int64), 10_000_000)

    class MadeUp(jdl.Source):
        def __len__(self) -> int:
            return len(lengths)

        def read_rows(self, ids: NDArray[np.int64], context: jdl.Context) -> list[Any]:
            return [np.full(lengths[row], row, np.int32) for row in ids.tolist()]

        def row_lengths(self, field: object = None) -> NDArray[np.int64]:
            return lengths

    def build() -> Any:
        loader = jdl.DataLoader(MadeUp(), shuffle=True, buckets=jdl.Buckets(WIDTHS, budget=BUDGET))
        assert len(loader.shapes) == WIDTHS and len(loader)
        return loader

    start = time.perf_counter()
    next(original := build())
    planned, peak = time.perf_counter() - start, peak_memory()

    step = len(original) * 9 // 10
    original._engine.cursor.move(original._engine.locate(step - 1, 0).after)  # Saves reading 9 M rows to get there
    state, expected = original.get_state(), original.batch_at(step)[0]

    def resume(loader: Any) -> float:
        start = time.perf_counter()
        loader.set_state(state)
        batch, _ = next(loader)
        seconds = time.perf_counter() - start
        assert np.array_equal(batch, expected)
        return seconds

    return {"planning": planned, "resume": statistics.median(resume(build()) for _ in range(5)), "peak memory": peak}
