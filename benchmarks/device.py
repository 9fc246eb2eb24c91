"""`make check-device`: placement, prefetching, transforms and `scan` on JAX's default device.

Each check compares values with NumPy or with the CPU, and prints what it timed. It takes about a minute.
"""

import contextlib
import functools
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jax_dataloader as jdl

DEVICE = jax.devices()[0]
ON_CPU = DEVICE.platform == "cpu"
BATCH = 32 if ON_CPU else 256
RNG = np.random.default_rng(0)
IMAGES = RNG.integers(0, 256, (BATCH * 16, 224, 224, 3), np.uint8)
LABELS = np.arange(len(IMAGES)) % 1000


def seconds(work: Callable[[], Any]) -> float:
    """The median of five runs, after one that compiles."""
    times = []
    for _ in range(6):
        started = time.perf_counter()
        jax.block_until_ready(work())
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def drain(items: Iterable[Any]) -> None:
    for item in items:
        jax.block_until_ready(item)


def photos(**options: Any) -> jdl.DataLoader:
    return jdl.DataLoader((IMAGES, LABELS), batch_size=BATCH, shuffle=True, **options)


def placement() -> str:
    mesh = Mesh(np.array(jax.devices()), ("data",))
    targets = [DEVICE, mesh, NamedSharding(mesh, PartitionSpec("data"), memory_kind="pinned_host")]
    for sharding in targets:
        for expected, found in zip(photos(), photos(sharding=sharding), strict=True):
            np.testing.assert_equal(jax.device_get(found), expected)
            assert found[0].devices() <= set(jax.devices())
    flipped = photos(sharding=targets[-1], transform=jdl.random_flip(1.0))
    np.testing.assert_equal(np.asarray(next(flipped)[0]), next(photos())[0][:, :, ::-1])
    loader = photos(sharding=DEVICE, num_workers=4, worker_type="thread")
    ours, bare = seconds(lambda: drain(loader)), seconds(lambda: drain(map(jax.device_put, photos())))
    size = IMAGES.nbytes / 1e9
    return f"{size / ours:.1f} GB/s with 4 threads; {size / bare:.1f} with a gather and device_put"


def overlap() -> str:
    width, depth = (512, 8) if ON_CPU else (8192, 16)
    weights = jnp.eye(width, dtype=jnp.float32 if ON_CPU else jnp.bfloat16)

    @jax.jit
    def step(weights: jax.Array, images: jax.Array) -> jax.Array:
        start = weights * (images[0, 0, 0, 0] % 2).astype(weights.dtype)
        return jnp.asarray(jax.lax.fori_loop(0, depth, lambda _, x: x @ weights, start)).sum()

    def train(batches: Iterable[Any]) -> None:
        for images, _ in batches:
            step(weights, images).item()  # As a loop that logs its loss does

    placed, loader = list(photos(sharding=DEVICE)), photos(sharding=DEVICE, num_workers=4, worker_type="thread")
    steps = len(loader)
    alone, serial = seconds(lambda: train(placed)), seconds(lambda: train(map(jax.device_put, photos())))
    with contextlib.closing(loader):
        endless = loader.repeat()
        ours = seconds(lambda: train(next(endless) for _ in range(steps)))
    return (
        f"{ours / steps * 1e3:.1f} ms a step with the loader; {alone / steps * 1e3:.1f} with no loading, "
        f"{serial / steps * 1e3:.1f} with a gather and device_put"
    )


def transforms() -> str:
    steps = {
        "flip": jdl.random_flip(),
        "crop": jdl.random_crop(200, padding=4),
        "resize": jdl.resize(160),
        "rotation": jdl.random_rotation((-30, 30)),
        "jitter": jdl.color_jitter(0.4, 0.4, 0.4, 0.1),
        "blur": jdl.gaussian_blur((0.1, 2.0)),
        "rand_augment": jdl.rand_augment(),
        "cutmix": jdl.cutmix(1.0, 1000),
    }
    for name, step in steps.items():
        found, expected = (
            next(jdl.DataLoader((IMAGES[:16], LABELS[:16]), batch_size=16, transform=step, sharding=device))
            for device in [DEVICE, jax.devices("cpu")[0]]
        )
        assert found[0].devices() == {DEVICE}, name
        for ours, theirs in zip(found, expected, strict=True):
            share = (np.abs(np.asarray(ours, np.float32) - np.asarray(theirs, np.float32)) > 1).mean()
            assert share < 1e-3, f"{name} differs from the CPU by more than a level in {share:.2%} of its values"
    recipe = jdl.Transform().chain(
        jdl.random_flip(),
        jdl.rand_augment(),
        jdl.normalize(127.5, 64.0),
        jdl.random_erasing(),
        jdl.mixup(0.2, 1000),
        jdl.cast(jnp.bfloat16),
    )
    loader = photos(sharding=DEVICE, transform=recipe, num_workers=4, worker_type="thread")
    with jax.transfer_guard_device_to_host("disallow"):
        rate = len(IMAGES) / seconds(lambda: drain(loader))
    return f"{len(steps)} steps match the CPU; the ImageNet recipe makes {rate:,.0f} images/s, transfer included"


def scan() -> str:
    features, labels = RNG.normal(size=(60_000, 784)).astype(np.float32), np.arange(60_000) % 10

    def step(weights: jax.Array, batch: Any) -> tuple[jax.Array, jax.Array]:
        def loss(weights: jax.Array) -> jax.Array:
            return -jax.nn.log_softmax(batch[0] @ weights)[jnp.arange(len(batch[1])), batch[1]].mean()

        value, slope = jax.value_and_grad(loss)(weights)
        return weights - 0.01 * slope, value

    def make(data: Any = (features, labels), **options: Any) -> jdl.DataLoader:
        return jdl.DataLoader(data, batch_size=128, shuffle=True, drop_last=True, sharding=DEVICE, **options)

    compiled = jax.jit(step)

    def iterate(loader: jdl.DataLoader, weights: jax.Array) -> jax.Array:
        for batch in loader:
            weights = compiled(weights, batch)[0]
        return weights

    start = jnp.zeros((784, 10))
    expected, on_device = iterate(make(), start), jdl.ArrayDataset(*jax.device_put((features, labels)), asnumpy=False)
    loaders = {"resident": make(), "from device arrays": make(on_device), "in stretches": make(memory_limit="64MB")}
    for loader in loaders.values():
        np.testing.assert_allclose(loader.scan(step, start)[0], expected, atol=1e-4)
    times = {name: seconds(functools.partial(loader.scan, step, start)) for name, loader in loaders.items()}
    times["as a Python loop"] = seconds(lambda: iterate(loaders["resident"], start))
    return "an epoch of 468 steps takes " + ", ".join(f"{taken * 1e3:.0f} ms {name}" for name, taken in times.items())


def pipeline() -> str:
    chain = jdl.pipeline.Dataset.from_pytree_slices(np.arange(10)).as_jit_compatible().batch(3).map(jnp.square).jit()
    assert [batch.tolist() for batch in chain.prefetch(1)] == [[0, 1, 4], [9, 16, 25], [36, 49, 64]]
    return "a jitted chain gives the right values"


def main() -> int:
    print(f"{DEVICE.device_kind} x {jax.device_count()}, JAX {jax.__version__}, batches of {BATCH} images of 224x224")
    failed = False
    for check in [placement, overlap, transforms, scan, pipeline]:
        try:
            print(f"{check.__name__:<11}ok      {check()}", flush=True)
        except Exception:
            failed = True
            print(f"{check.__name__:<11}FAILED\n{traceback.format_exc()}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
