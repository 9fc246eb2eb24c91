"""Train a small classifier on the UCI handwritten digits, which come with scikit-learn. Run it with `make demo`."""

import time

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits

import jax_dataloader as jdl

EPOCHS = 40
LEARNING_RATE = 0.3

Params = dict[str, jax.Array]


def initialise(key: jax.Array) -> Params:
    first, second = jax.random.split(key)
    return {
        "hidden": jax.random.normal(first, (64, 128)) / 8,
        "bias": jnp.zeros(128),
        "output": jax.random.normal(second, (128, 10)) / 11,
    }


def predict(params: Params, images: jax.Array) -> jax.Array:
    return jax.nn.relu(images @ params["hidden"] + params["bias"]) @ params["output"]


def loss(params: Params, images: jax.Array, labels: jax.Array) -> jax.Array:
    return -(jax.nn.log_softmax(predict(params, images)) * jax.nn.one_hot(labels, 10)).sum(axis=1).mean()


@jax.jit
def train_step(params: Params, images: jax.Array, labels: jax.Array) -> Params:
    gradients = jax.grad(loss)(params, images, labels)
    return {name: value - LEARNING_RATE * gradients[name] for name, value in params.items()}


@jax.jit
def count_correct(params: Params, images: jax.Array, labels: jax.Array, mask: jax.Array) -> jax.Array:
    return ((predict(params, images).argmax(axis=1) == labels) & mask).sum()


def main() -> None:
    images, labels = load_digits(return_X_y=True)
    digits = jdl.ArrayDataset((images / 16).astype(np.float32), labels.astype(np.int32))
    train, test = jdl.random_split(digits, [0.8, 0.2], seed=0)
    # Every batch has one shape, so each function compiles once: training drops the short batch, and testing masks it.
    train_loader = jdl.DataLoader(train, batch_size=64, shuffle=True, drop_last=True, seed=0)
    test_loader = jdl.DataLoader(test, batch_size=64, pad_last=True)
    print(f"{len(train):,} digits to train on and {len(test):,} to test on")

    params = initialise(jax.random.key(0))
    rows, seconds = 0, 0.0
    for epoch in range(1, EPOCHS + 1):
        start = time.perf_counter()
        for batch in train_loader:
            params = train_step(params, *batch)
        jax.block_until_ready(params)
        if epoch > 1:  # The first epoch includes compiling
            rows += len(train_loader) * train_loader.batch_size
            seconds += time.perf_counter() - start
        if epoch == 1 or epoch % 10 == 0:
            correct = sum(int(count_correct(params, *batch, mask)) for batch, mask in test_loader)
            print(f"epoch {epoch:2}: test accuracy {correct / len(test):.1%}")
    print(f"{rows / seconds:,.0f} rows per second, loading and training together")

    start = time.perf_counter()
    rows = sum(len(batch_labels) for _ in range(EPOCHS) for _, batch_labels in train_loader)
    print(f"{rows / (time.perf_counter() - start):,.0f} rows per second from the loader alone")


if __name__ == "__main__":
    main()
