"""The shuffle in blocks: how well it mixes sorted shards, and what it costs one host of a large cluster."""

import io
import shutil
import statistics
import tarfile
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks import Bound, Figure, Race, data_folder, fashion_mnist, peak_memory

TRAINED, SHARD, BATCH, SEEDS = 50_000, 2_000, 128, 3
SAMPLE_BYTES = 2_560  # In the tar file: two headers, the pixels and the label
HELD = TRAINED // 10
Batches = Iterable[tuple[NDArray[Any], NDArray[Any]]]


def write_sorted_shards() -> None:
    folder, partial = data_folder("sorted") / "shards", data_folder("sorted") / "partial"
    if folder.exists():
        return
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    images, labels = fashion_mnist()
    for number, rows in enumerate(np.argsort(labels[:TRAINED], kind="stable").reshape(-1, SHARD)):
        with tarfile.open(partial / f"{number:02}.tar", "w") as tar:
            for row in rows:
                for name, data in [("cls", str(labels[row]).encode()), ("raw", images[row].tobytes())]:
                    member = tarfile.TarInfo(f"{row}.{name}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
    partial.rename(folder)


def pixels(raw: Iterable[bytes]) -> NDArray[np.uint8]:
    return np.frombuffer(b"".join(raw), np.uint8).reshape(-1, 784)


def accuracy(epoch: Callable[[int], Batches]) -> float:
    """Of a linear classifier after one `epoch` of gradient descent, on the held-out images: the mean over the seeds."""
    images, labels = fashion_mnist()
    mean, scores = images[:TRAINED].reshape(-1, 784).mean(axis=0, dtype=np.float32), []
    for seed in range(SEEDS):
        kernel, bias, seen = np.zeros((784, 10), np.float32), np.zeros(10, np.float32), 0
        for x, y in epoch(seed):
            features, seen = (x - mean) / 255, seen + len(y)
            odds = np.exp(features @ kernel + bias)
            errors = 0.1 / BATCH * (odds / odds.sum(axis=1, keepdims=True) - np.eye(10, dtype=np.float32)[y])
            kernel, bias = kernel - features.T @ errors, bias - errors.sum(axis=0)
        assert seen == TRAINED
        guesses = ((images[TRAINED:].reshape(-1, 784) - mean) / 255 @ kernel + bias).argmax(axis=1)
        scores.append(100 * float((guesses == labels[TRAINED:]).mean()))
    return statistics.mean(scores)


def against_full(epoch: Callable[[int], Batches], held: int) -> dict[str, float]:
    images, labels = fashion_mnist()

    def shuffled(seed: int) -> Batches:
        parts = np.split(np.random.default_rng(seed).permutation(TRAINED), range(BATCH, TRAINED, BATCH))
        return ((images[rows].reshape(-1, 784), labels[rows]) for rows in parts)

    own = accuracy(epoch)
    return {"accuracy": own, "below a full shuffle": accuracy(shuffled) - own, "held": held}


mixing = Race(
    "sorted-shards",
    title="Shuffling shards that are sorted by class",
    method="""50,000 Fashion-MNIST images, sorted by class, in 25 tar files. A linear classifier gets one epoch of plain
    gradient descent in batches of 128, at a constant rate of 0.1, and is scored on the other 10,000 images; the mean of
    three seeds. Every contestant may hold a tenth of the rows. Ours has blocks of 32 rows and chooses its own lanes,
    and is also shown with fewer and larger blocks. webdataset shuffles the shards and then a buffer. The full shuffle
    is NumPy's permutation.""",
    figures=[
        Figure("accuracy", "%", better="higher"),
        Figure("below a full shuffle", "points"),
        Figure("held", "rows"),
    ],
    targets=[Bound(1, figure="below a full shuffle"), Bound(HELD, figure="held")],
    prepare=write_sorted_shards,
)


def mixing_ours(block_rows: int, lanes: int | None = None) -> dict[str, float]:
    import jax_dataloader as jdl

    shards = jdl.TarDataset(data_folder("sorted") / "shards", block_size=block_rows * SAMPLE_BYTES)

    def loader(seed: int) -> Any:
        return jdl.DataLoader(shards, batch_size=BATCH, shuffle=True, seed=seed, shuffle_lanes=lanes)

    held = loader(0).get_state()["order"]["lanes"] * int(np.diff(shards.row_blocks().bounds).max())
    return against_full(lambda seed: ((pixels(batch["raw"]), batch["cls"]) for batch in loader(seed)), held)


@mixing.ours()
def mixing_as_chosen() -> dict[str, float]:
    return mixing_ours(32)


@mixing.ours("jax_dataloader, 16 lanes")
def mixing_in_few_lanes() -> dict[str, float]:
    return mixing_ours(256, lanes=16)


@mixing.peer("webdataset")
def mixing_webdataset() -> dict[str, float]:
    import webdataset

    def epoch(seed: int) -> Batches:
        paths = sorted(map(str, (data_folder("sorted") / "shards").iterdir()))
        samples = webdataset.WebDataset(paths, shardshuffle=len(paths), detshuffle=True, seed=seed)
        for raw, labels in samples.shuffle(HELD, initial=HELD, seed=seed).to_tuple("raw", "cls").batched(BATCH):
            yield pixels(raw), np.array(list(map(int, labels)))

    return against_full(epoch, HELD)


HOSTS, SHARDS, SHARD_ROWS, OWN_ROWS = 1_024, 100_000, 10_000, 32
ROW_BYTES = 102_400


def write_large_index() -> None:
    """One real shard, as a sparse file, and an index that has its survey for each of the 100,000."""
    import jax_dataloader as jdl

    folder = data_folder("cluster")
    if (folder / "train.index").exists():
        return
    with (folder / "shard.tar").open("wb") as file:
        for row in range(SHARD_ROWS):
            member = tarfile.TarInfo(f"{row}.bin")
            member.size = ROW_BYTES - 512
            file.seek(row * ROW_BYTES)
            file.write(member.tobuf())
        file.truncate(SHARD_ROWS * ROW_BYTES + 1024)
    one = jdl.TarDataset(folder / "shard.tar", block_size="32MB").shard_index  # The default for 100 TB
    tiled: dict[str, Any] = {
        name: np.tile(getattr(one, name), SHARDS) for name in ["counts", "rows", "starts", "lengths"]
    }
    names = [f"train-{number:05}.tar" for number in range(SHARDS)]
    index = one._replace(names=names, sizes=one.sizes * SHARDS, facts=one.facts * SHARDS, **tiled)
    (folder / "train.index").write_bytes(index.to_bytes())


cluster = Race(
    "many-shards",
    title="One host of 1,024 over 100,000 shards",
    method="""10^9 rows of 100 kB in 100,000 tar shards, which is 100 TB in 3.1 M blocks, with a global batch of 32,768.
    Timed from opening the source with its index until the loader's first batch, and on a second loader from `set_state`
    at step 30,000. The cluster is simulated: the placement holds one 1,024th of each batch, and a local server answers
    for every shard with the same file. Memory is the peak of the whole process, that server included.""",
    figures=[Figure("start", "s"), Figure("resume", "s"), Figure("peak memory", "MB")],
    targets=[Bound(10), Bound(1000, figure="peak memory")],
    prepare=write_large_index,
)


@cluster.ours()
def cluster_ours() -> dict[str, float]:
    from pathlib import Path
    from unittest import mock

    import jax_dataloader as jdl
    from jax_dataloader.engine.placement import Placement
    from tools.shard_server import ShardServer

    def middle_host(_: Placement, size: int) -> NDArray[np.int64]:
        return np.arange(OWN_ROWS) + size // 2

    folder, links = data_folder("cluster"), Path("shards")
    links.mkdir()
    for number in range(SHARDS):
        (links / f"train-{number:05}.tar").symlink_to(folder / "shard.tar")
    with ShardServer(links) as server, mock.patch.object(Placement, "local_rows", middle_host):
        start = time.perf_counter()
        shards = jdl.TarDataset(f"{server.url}/train-{{00000..{SHARDS - 1}}}.tar", index=folder / "train.index")
        options: dict[str, Any] = {"batch_size": HOSTS * OWN_ROWS, "shuffle": True, "drop_last": True}
        with jdl.DataLoader(shards, **options) as loader:
            assert len(next(loader)["bin"]) == OWN_ROWS and len(shards) == 10**9
            started = time.perf_counter() - start
            state = loader.get_state() | {"step": 30_000, "row": 30_000 * HOSTS * OWN_ROWS}
        start = time.perf_counter()
        with jdl.DataLoader(shards, **options) as loader:
            loader.set_state(state)
            assert len(next(loader)["bin"]) == OWN_ROWS
            return {"start": started, "resume": time.perf_counter() - start, "peak memory": peak_memory()}
