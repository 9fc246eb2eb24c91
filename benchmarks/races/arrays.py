"""Arrays in memory, Hugging Face datasets, and the cost of starting up."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from benchmarks import Figure, Race, Ratio, fashion_mnist, median_seconds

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
    title="Arrays in memory",
    method="""One shuffled epoch of Fashion-MNIST (60,000 uint8 images of 28 x 28, with labels) in host batches of 128,
    with no workers; the median of several epochs after a first. torch uses `TensorDataset`, once as usual and once
    indexed by a `BatchSampler`, its fastest form. tf.data shuffles the whole set and prefetches. Grain reads a
    `MapDataset` with no threads, as its guide advises for data in memory. The limit draws a NumPy permutation and
    calls `ndarray.take`.""",
    figures=[Figure("epoch", "ms")],
    targets=[Ratio(4, over="jax-dataloader 0.1.4"), Ratio(0.7, over="ndarray.take")],
)


@gather.ours()
@gather.peer("jax-dataloader 0.1.4", namesake=True)
def gather_either_package() -> float:
    import jax_dataloader

    jdl: Any = jax_dataloader
    loader = jdl.DataLoader(jdl.ArrayDataset(*fashion_mnist()), "jax", batch_size=BATCH, shuffle=True)
    return epoch_ms(lambda: loader, repeat=41)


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


@gather.peer("torch")
def gather_torch() -> float:
    import torch
    from torch.utils import data

    loader = data.DataLoader(data.TensorDataset(*map(torch.from_numpy, fashion_mnist())), BATCH, shuffle=True)
    return epoch_ms(lambda: loader, repeat=3)


@gather.peer("torch, batch sampler")
def gather_torch_batched() -> float:
    import torch
    from torch.utils import data

    dataset = data.TensorDataset(*map(torch.from_numpy, fashion_mnist()))
    sampler = data.BatchSampler(data.RandomSampler(dataset), BATCH, drop_last=False)
    loader = data.DataLoader(dataset, batch_size=None, sampler=sampler)
    return epoch_ms(lambda: loader, repeat=7)


@gather.peer("tf.data")
def gather_tensorflow() -> float:
    import tensorflow as tf

    dataset = tf.data.Dataset.from_tensor_slices(fashion_mnist()).shuffle(60_000).batch(BATCH)
    return epoch_ms(dataset.prefetch(tf.data.AUTOTUNE).as_numpy_iterator, repeat=3)


@gather.peer("Grain")
def gather_grain() -> float:
    import grain

    rows = grain.MapDataset.source(list(zip(*fashion_mnist(), strict=True))).shuffle(seed=0)
    dataset = rows.batch(BATCH).to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    return epoch_ms(lambda: dataset, repeat=3)
