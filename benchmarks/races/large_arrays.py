"""Chunked, compressed HDF5 and Zarr arrays."""

import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import OURS, Bound, Figure, Race, Ratio, data_folder, fashion_mnist, median_seconds, private_memory

BATCH, CHUNK, COPIES = 128, 1024, 5
IN_ORDER = "in order"


def write_files() -> None:
    import h5py
    import zarr

    folder = data_folder("large-arrays")
    if (folder / "done").exists():
        return
    images, labels = (np.concatenate([each] * COPIES) for each in fashion_mnist())
    with h5py.File(folder / "data.h5", "w") as file:
        file.create_dataset("x", data=images, chunks=(CHUNK, 28, 28), compression="gzip")
        file.create_dataset("y", data=labels, chunks=True, compression="gzip")
    group = zarr.open_group(folder / "data.zarr", mode="w")
    group.create_array("x", data=images, chunks=(CHUNK, 28, 28))
    group.create_array("y", data=labels)
    (folder / "done").touch()


def open_arrays(kind: str) -> tuple[Any, Any]:
    group: Any
    if kind == "hdf5":
        import h5py

        group = h5py.File(data_folder("large-arrays") / "data.h5")
    else:
        import zarr

        group = zarr.open_group(data_folder("large-arrays") / "data.zarr", mode="r")
    return group["x"], group["y"]


def speeds(epoch: Callable[[], None]) -> dict[str, float]:
    first, later = (median_seconds(epoch, repeat=count, warmup=0) for count in [1, 3])
    return {"speed": 60_000 * COPIES / later, "first epoch": 60_000 * COPIES / first}


def in_blocks(kind: str) -> dict[str, float]:
    import jax_dataloader as jdl

    x, y = open_arrays(kind)
    loader = jdl.DataLoader((x, y), batch_size=BATCH, shuffle="blocks")

    def epoch() -> None:
        assert sum(len(labels) for _, labels in loader) == y.shape[0]

    return speeds(epoch)


def in_order(kind: str) -> dict[str, float]:
    x, y = open_arrays(kind)

    def epoch() -> None:
        y[:]
        for start in range(0, x.shape[0], 16 * CHUNK):
            x[start : start + 16 * CHUNK]

    return speeds(epoch)


class Rows:
    """Opens the file in each worker, as h5py's guide advises."""

    def __init__(self, kind: str) -> None:
        self.kind = kind

    @functools.cached_property
    def arrays(self) -> tuple[Any, Any]:
        x, y = open_arrays(self.kind)
        return x, y[:]

    def __len__(self) -> int:
        return 60_000 * COPIES

    def __getitem__(self, row: int) -> tuple[Any, Any]:
        x, y = self.arrays
        return x[row], y[row]


def by_torch(kind: str) -> float:
    from torch.utils import data

    rows: Any = Rows(kind)
    batches = iter(data.DataLoader(rows, BATCH, shuffle=True, num_workers=2))
    next(batches), next(batches)
    start = time.perf_counter()
    count = sum(len(labels) for _, labels in itertools.islice(batches, 10))
    return count / (time.perf_counter() - start)


def race_of(kind: str, title: str, codec: str, rounds: int, job: str = "") -> Race:
    race = Race(
        kind,
        title=f"{title} shuffled in blocks",
        method=f"""Five copies of Fashion-MNIST (300,000 images, 235 MB) and their labels, in chunks of 1,024 images
        compressed with {codec}. We give batches of 128 with `shuffle="blocks"` and no workers. The speed is the median
        of three epochs after the first, which also pays for fresh memory. torch's `DataLoader` reads shuffled rows in
        two workers, with the labels in memory, and is timed over ten batches once they run. The limit reads the arrays
        in stored order, 16 chunks to a request, and makes no batches.""",
        figures=[Figure("speed", "rows/s", "higher"), Figure("first epoch", "rows/s", "higher")],
        targets=[Ratio(10, over="torch"), Ratio(0.5, over=IN_ORDER)],
        prepare=write_files,
        rounds=rounds,
        job=job,
    )
    race.ours()(functools.partial(in_blocks, kind))
    race.peer("torch", once=True)(functools.partial(by_torch, kind))
    race.limit(IN_ORDER)(functools.partial(in_order, kind))
    return race


hdf5 = race_of("hdf5", "An HDF5 file", "gzip", rounds=1, job="Shuffle a compressed HDF5 file")
zarr_array = race_of("zarr", "A Zarr array", "Zstandard, Zarr's default", rounds=3)

SMALLER, LARGER = f"{OURS}, 0.5 GB", f"{OURS}, 2 GB"

memory = Race(
    "hdf5-memory",
    title="Memory does not grow with an HDF5 file",
    method="""One epoch with `shuffle="blocks"` in batches of 128, over files of 512 and 2,048 chunks of 1 MB. Each
    chunk holds the same quickly decoded bytes. The figure is the most private memory that the process gains. The 128
    lanes hold two chunks each, or 268 MB. Past 2,560 chunks the shuffle takes more lanes, up to 1,024, unless
    `shuffle_lanes` fixes their number.""",
    figures=[Figure("memory", "MB")],
    targets=[Ratio(0.9, of=LARGER, over=SMALLER), Bound(320, of=LARGER)],
)


def memory_of(chunks: int) -> float:
    import h5py

    import jax_dataloader as jdl

    with h5py.File("data.h5", "w") as file:
        array = file.create_dataset("x", (chunks * 256, 1024), np.float32, chunks=(256, 1024), compression="lzf")
        array[:256] = 1
        _, stored = array.id.read_direct_chunk((0, 0))
        for chunk in range(1, chunks):
            array.id.write_direct_chunk((chunk * 256, 0), stored)
    before = private_memory()
    loader = jdl.DataLoader(h5py.File("data.h5")["x"], batch_size=BATCH, shuffle="blocks")
    return max(private_memory() for step, _ in enumerate(loader) if step % 20 == 0) - before


memory.ours(SMALLER)(functools.partial(memory_of, 512))
memory.ours(LARGER)(functools.partial(memory_of, 2048))
