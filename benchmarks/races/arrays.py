"""Arrays in memory and Hugging Face datasets."""

import functools
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any
from unittest import mock

import numpy as np

from benchmarks import OURS, Bound, Figure, Race, Ratio, data_folder, fashion_mnist, median_seconds, private_memory

BATCH = 128


def epoch_ms(batches: Callable[[], Iterable[Any]], repeat: int, labels: int | str = 1) -> float:
    """The median time to draw one epoch, after a first one that checks that every row came."""
    assert sum(len(batch[labels]) for batch in batches()) == 60_000

    def epoch() -> None:
        for _ in batches():
            pass

    return 1e3 * median_seconds(epoch, repeat=repeat, warmup=0)


gather = Race(
    "gather",
    job="An epoch of arrays in memory",
    title="Arrays in memory",
    method="""One shuffled epoch of Fashion-MNIST (60,000 uint8 images of 28 x 28, with labels) in host batches of 128,
    with no workers; the median of several epochs after a first. torch uses `TensorDataset`, once as usual and once
    indexed by a `BatchSampler`, its fastest form. tf.data shuffles the whole set and prefetches. Grain reads a
    `MapDataset` with no threads, as its guide advises for data in memory. The limit draws a NumPy permutation and
    calls `ndarray.take`.""",
    figures=[Figure("epoch", "ms")],
    targets=[Ratio(4, over="jax-dataloader 0.1.4"), Ratio(0.7, over="ndarray.take")],
    rounds=5,
)


@gather.ours()
@gather.peer("jax-dataloader 0.1.4", namesake=True)
def gather_either_package() -> float:
    import jax_dataloader

    jdl: Any = jax_dataloader
    loader = jdl.DataLoader(jdl.ArrayDataset(*fashion_mnist()), "jax", batch_size=BATCH, shuffle=True)
    return epoch_ms(lambda: loader, repeat=21)


@gather.limit("ndarray.take")
def gather_bare() -> float:
    images, labels = fashion_mnist()
    rng = np.random.default_rng(0)

    def batches() -> Iterable[Any]:
        order = rng.permutation(len(images))
        for start in range(0, len(order), BATCH):
            ids = order[start : start + BATCH]
            yield images.take(ids, axis=0), labels.take(ids)

    return epoch_ms(batches, repeat=41)


@gather.peer("torch", once=True)
def gather_torch() -> float:
    import torch
    from torch.utils import data

    loader = data.DataLoader(data.TensorDataset(*map(torch.from_numpy, fashion_mnist())), BATCH, shuffle=True)
    return epoch_ms(lambda: loader, repeat=3)


@gather.peer("torch, batch sampler", once=True)
def gather_torch_batched() -> float:
    import torch
    from torch.utils import data

    dataset = data.TensorDataset(*map(torch.from_numpy, fashion_mnist()))
    sampler = data.BatchSampler(data.RandomSampler(dataset), BATCH, drop_last=False)
    loader = data.DataLoader(dataset, batch_size=None, sampler=sampler)
    return epoch_ms(lambda: loader, repeat=7)


@gather.peer("tf.data", once=True)
def gather_tensorflow() -> float:
    import tensorflow as tf

    dataset = tf.data.Dataset.from_tensor_slices(fashion_mnist()).shuffle(60_000).batch(BATCH)
    return epoch_ms(dataset.prefetch(tf.data.AUTOTUNE).as_numpy_iterator, repeat=3)


@gather.peer("Grain", once=True)
def gather_grain() -> float:
    import grain

    rows = grain.MapDataset.source(list(zip(*fashion_mnist(), strict=True))).shuffle(seed=0)
    dataset = rows.batch(BATCH).to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    return epoch_ms(lambda: dataset, repeat=3)


idle_workers = Race(
    "idle-workers",
    title="Workers on arrays in memory",
    method="""The same epoch with `num_workers=4` and with none. Workers cannot speed up a gather this short, so asking
    for them must cost nothing. Equal code differs by a few percent from run to run, which the target allows for.""",
    figures=[Figure("epoch", "ms")],
    targets=[Ratio(0.95, of=f"{OURS}, 4 workers", over=f"{OURS}, no workers")],
    rounds=3,
)


def gather_with_workers(count: int) -> float:
    import jax_dataloader as jdl

    loader = jdl.DataLoader(jdl.ArrayDataset(*fashion_mnist()), batch_size=BATCH, shuffle=True, num_workers=count)
    return epoch_ms(lambda: loader, repeat=41)


idle_workers.ours(f"{OURS}, 4 workers")(functools.partial(gather_with_workers, 4))
idle_workers.ours(f"{OURS}, no workers")(functools.partial(gather_with_workers, 0))


stats_cost = Race(
    "stats-cost",
    title="What stats() costs",
    method="""The totals behind `stats()` are always kept, so this race swaps in an iterator step that reads no clock
    and keeps no total. Epochs of the same gather, the quickest kind of batch and so the worst case, alternate between
    the two, and the cost is the median of 150 pairs.""",
    figures=[Figure("cost", "%"), Figure("cost of a batch", "µs")],
    targets=[Bound(2)],
    rounds=5,
)


@stats_cost.ours()
def stats_cost_ours() -> dict[str, float]:
    import jax_dataloader as jdl
    from jax_dataloader.engine.cursor import _FORKS, Batches
    from jax_dataloader.read_ahead import drawing_ahead

    def next_unmetered(self: Any) -> Any:
        """`Batches.__next__` without its statistics."""
        with self._turn:
            items = self._items
            item, step = self._open(time.perf_counter()) if items is None or self._forks != len(_FORKS) else next(items)
            own = self._pass
            if step.epoch != own.start.epoch:
                raise AssertionError("Only `repeat` crosses epochs")
            own.place, own.drawn_ahead = step.after, drawing_ahead.get()
            own.handed += 1
            if self.left:
                self.left -= 1
            if self._bar:
                self._bar.update()
            return item

    loader = jdl.DataLoader(jdl.ArrayDataset(*fashion_mnist()), batch_size=BATCH, shuffle=True)

    def epoch(step: Callable[[Any], Any]) -> float:
        with mock.patch.object(Batches, "__next__", step):
            return median_seconds(lambda: deque(loader, maxlen=0), repeat=1, warmup=0)

    pairs = [(epoch(Batches.__next__), epoch(next_unmetered)) for _ in range(150)]
    assert loader.stats()["rows"] == len(pairs) * 60_000
    return {
        "cost": 100 * statistics.median(metered / bare - 1 for metered, bare in pairs),
        "cost of a batch": 1e6 * statistics.median(metered - bare for metered, bare in pairs) / len(loader),
    }


def save_hugging_face() -> None:
    import datasets
    import pyarrow as pa

    if not (data_folder("hugging-face") / "done").exists():
        images, labels = fashion_mnist()
        pixels = pa.ListArray.from_arrays(np.arange(len(images) + 1, dtype=np.int32) * 784, images.ravel())
        dataset = datasets.Dataset(pa.table({"image": pixels, "label": labels}))
        dataset.save_to_disk(data_folder("hugging-face") / "once")
        datasets.concatenate_datasets([dataset] * 10).save_to_disk(data_folder("hugging-face") / "ten", num_shards=10)
        (data_folder("hugging-face") / "done").touch()


def open_hugging_face(name: str) -> Any:
    import datasets

    return datasets.load_from_disk(data_folder("hugging-face") / name)


hugging_face = Race(
    "hugging-face",
    job="An epoch of a Hugging Face dataset",
    title="A Hugging Face dataset",
    method="""The same rows as a `datasets.Dataset` on disk, with each image a list of 784 uint8 values, in the chunks
    of 1,000 rows that `save_to_disk` writes. `datasets` runs `with_format("numpy").shuffle().iter(128)`. The limit is
    the gather from plain arrays.""",
    figures=[Figure("epoch", "ms")],
    targets=[Ratio(40, over="datasets")],
    prepare=save_hugging_face,
    rounds=3,
)
hugging_face.limit("ndarray.take")(gather_bare)


@hugging_face.ours()
def hugging_face_ours() -> float:
    import jax_dataloader as jdl

    loader = jdl.DataLoader(open_hugging_face("once"), batch_size=BATCH, shuffle=True)
    return epoch_ms(lambda: loader, repeat=21, labels="label")


@hugging_face.peer("datasets")
def hugging_face_own() -> float:
    dataset = open_hugging_face("once").with_format("numpy")
    return epoch_ms(lambda: dataset.shuffle(keep_in_memory=True).iter(BATCH), repeat=3, labels="label")


mapped = Race(
    "hugging-face-memory",
    title="A Hugging Face dataset stays on disk",
    method="""Ten copies of that dataset, 470 MB in 10 files and 600 chunks, are read for one shuffled epoch. The
    figure is the most private memory that the process gains from building the loader on; mapped files do not count.
    The target is a tenth of the data, and the limit is 0.""",
    figures=[Figure("memory", "MB"), Figure("epoch", "s")],
    targets=[Bound(47)],
    prepare=save_hugging_face,
)


@mapped.ours()
def mapped_ours() -> dict[str, float]:
    import jax_dataloader as jdl

    dataset = open_hugging_face("ten")
    before, start = private_memory(), time.perf_counter()
    loader = jdl.DataLoader(dataset, batch_size=BATCH, shuffle=True)
    most = max(private_memory() for step, _ in enumerate(loader) if step % 100 == 0)
    return {"memory": most - before, "epoch": time.perf_counter() - start}
