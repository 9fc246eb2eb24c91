"""The chained pipeline, and a training epoch as one compiled loop."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from benchmarks import Figure, Race, Ratio, fashion_mnist, median_seconds

BATCH = 128
STEPS = 60_000 // BATCH


def delivery_ms(batches: Callable[[], Iterable[Any]], repeat: int) -> float:
    """The median time to build a chain and draw it to its end, after a first run that checks what it gives."""
    import jax

    first = list(batches())
    assert all(isinstance(leaf, jax.Array) for leaf in first[0])
    assert sum(len(labels) for _, labels in first) == STEPS * BATCH
    del first

    def epoch() -> None:
        batch = None
        for batch in batches():  # noqa: B007
            pass
        jax.block_until_ready(batch)

    return 1e3 * median_seconds(epoch, repeat=repeat, warmup=0)


chain = Race(
    "chain",
    title="A chained pipeline",
    method="""`from_pytree_slices(...).batch(128).prefetch(2)` over Fashion-MNIST, to the last full batch, as
    `jax.Array`s; the median of several epochs after a first. tf.data runs the same chain, built once, with
    `jax.device_put` on each batch. Two more of our chains are shown: one shuffles all rows first, and one batches
    inside `jit`, which costs a callback per batch and a compilation per chain.""",
    figures=[Figure("epoch", "ms")],
    targets=[Ratio(5, over="tf.data")],
)


def slices(data: Any) -> Any:
    from jax_dataloader.pipeline import Dataset

    return Dataset.from_pytree_slices(data)


@chain.ours()
def chain_ours() -> float:
    data = fashion_mnist()
    return delivery_ms(lambda: slices(data).batch(BATCH).prefetch(2), repeat=21)


@chain.ours("jax_dataloader, shuffled")
def chain_shuffled() -> float:
    data = fashion_mnist()
    return delivery_ms(lambda: slices(data).shuffle(60_000).batch(BATCH).prefetch(2), repeat=7)


@chain.ours("jax_dataloader, across the jit boundary")
def chain_compiled() -> float:
    data = fashion_mnist()
    return delivery_ms(lambda: slices(data).as_jit_compatible().batch(BATCH).jit().prefetch(2), repeat=3)


@chain.peer("tf.data")
def chain_tensorflow() -> float:
    import jax
    import tensorflow as tf

    dataset = tf.data.Dataset.from_tensor_slices(fashion_mnist()).batch(BATCH, drop_remainder=True).prefetch(2)
    return delivery_ms(lambda: map(jax.device_put, dataset.as_numpy_iterator()), repeat=7)


scan = Race(
    "scan",
    title="A training epoch",
    job="Train a small model for an epoch",
    method="""One shuffled epoch of SGD on a linear classifier of Fashion-MNIST, in 468 batches of 128 uint8 images; the
    median of several epochs after a first, which compiles. Everyone runs the same step, and the accuracy on the
    training set after three epochs shows that they learn alike. The Python loops call it jitted. cyreal's `scan_epoch`
    is inside `jax.jit`, as its tutorial advises. The limit is `lax.scan` over batches that are already on the device,
    in order.""",
    figures=[Figure("epoch", "ms"), Figure("accuracy", "%", better="higher")],
    targets=[Ratio(1.4, over="jax-dataloader 0.1.4"), Ratio(0.7, over="lax.scan, batches in order")],
    rounds=3,
)


def logits(weights: Any, images: Any) -> Any:
    return images.reshape(len(images), -1) / np.float32(255) @ weights[0] + weights[1]


def step(weights: Any, batch: Any) -> tuple[Any, Any]:
    import jax

    def loss(weights: Any) -> Any:
        return -(jax.nn.log_softmax(logits(weights, batch[0])) * jax.nn.one_hot(batch[1], 10)).sum(-1).mean()

    value, gradients = jax.value_and_grad(loss)(weights)
    return jax.tree.map(lambda weight, gradient: weight - 0.05 * gradient, weights, gradients), value


def training(epoch: Callable[[Any], Any], repeat: int = 21) -> dict[str, float]:
    """Train with `epoch`, which takes the weights and returns new ones."""
    import jax

    weights = jax.numpy.zeros((784, 10)), jax.numpy.zeros(10)

    def run() -> None:
        nonlocal weights
        weights = jax.block_until_ready(epoch(weights))

    for _ in range(3):
        run()
    images, labels = fashion_mnist()
    accuracy = float((logits(jax.device_get(weights), images).argmax(-1) == labels).mean())
    return {"epoch": 1e3 * median_seconds(run, repeat=repeat, warmup=0), "accuracy": 100 * accuracy}


def shuffled_loader() -> Any:
    import jax_dataloader

    jdl: Any = jax_dataloader
    return jdl.DataLoader(jdl.ArrayDataset(*fashion_mnist()), "jax", batch_size=BATCH, shuffle=True, drop_last=True)


@scan.ours()
def scan_ours() -> dict[str, float]:
    loader = shuffled_loader()
    return training(lambda weights: loader.scan(step, weights)[0])


@scan.ours("jax_dataloader, Python loop")
@scan.peer("jax-dataloader 0.1.4", namesake=True)
def scan_python_loop() -> dict[str, float]:
    import jax

    loader, compiled = shuffled_loader(), jax.jit(step)

    def epoch(weights: Any) -> Any:
        for batch in loader:
            weights, _ = compiled(weights, batch)
        return weights

    return training(epoch)


@scan.peer("cyreal", once=True)
def scan_cyreal() -> dict[str, float]:
    import jax
    from cyreal.loader import DataLoader
    from cyreal.sources import ArraySource
    from cyreal.transforms import BatchTransform

    source = ArraySource(jax.device_put(fashion_mnist()), ordering="shuffle")
    loader = DataLoader([source, BatchTransform(batch_size=BATCH, drop_last=True)])
    state = loader.init_state(jax.random.key(0))
    compiled = jax.jit(lambda state, weights: loader.scan_epoch(state, weights, lambda w, batch, _: step(w, batch)))

    def epoch(weights: Any) -> Any:
        nonlocal state
        state, weights, _ = compiled(state, weights)
        return weights

    return training(epoch, repeat=3)


@scan.limit("lax.scan, batches in order")
def scan_bare() -> dict[str, float]:
    import jax

    batches = jax.device_put([x[: STEPS * BATCH].reshape(STEPS, BATCH, *x.shape[1:]) for x in fashion_mnist()])
    compiled = jax.jit(lambda weights, batches: jax.lax.scan(step, weights, batches))
    return training(lambda weights: compiled(weights, batches)[0])
