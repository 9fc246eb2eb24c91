"""Clocks, memory gauges and data that races share."""

import gzip
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import NDArray


def median_seconds(work: Callable[[], object], *, repeat: int = 5, warmup: int = 1) -> float:
    """The median wall time of `work`, which must itself wait for anything that JAX has queued."""
    for _ in range(warmup):
        work()
    seconds = []
    for _ in range(repeat):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def private_memory() -> float:
    """MB that this process holds now, not counting mapped files (Linux only)."""
    memory = psutil.Process().memory_info()
    return float(memory.rss - memory.shared) / 1e6


def peak_memory() -> float:
    """The most MB that this process has had resident, mapped files included (Linux only)."""
    # Not `ru_maxrss`, which starts from the size of the parent process.
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["VmHWM"].split()[0]) * 1024 / 1e6


def data_folder(name: str) -> Path:
    """A folder for generated inputs, kept between runs under $BENCH_DATA or the temporary folder."""
    folder = Path(os.environ.get("BENCH_DATA", Path(tempfile.gettempdir(), "jax_dataloader-bench")), name)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def fashion_mnist() -> tuple[NDArray[np.uint8], NDArray[np.int32]]:
    """The 60,000 training images, (N, 28, 28), and their labels."""
    folder = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
    if not folder.is_dir():
        raise FileNotFoundError(
            f"No {folder}: install Debian's dataset-fashion-mnist, or set FASHION_MNIST to the folder of its .gz files."
        )

    def read(name: str, header: int) -> NDArray[np.uint8]:
        return np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)

    images, labels = read("train-images-idx3-ubyte.gz", 16), read("train-labels-idx1-ubyte.gz", 8)
    return images.reshape(-1, 28, 28).copy(), labels.astype(np.int32)
