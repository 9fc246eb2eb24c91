"""A long run in which a random worker is killed again and again: `make bench RACES="soak --save"`."""

import contextlib
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import NDArray

from benchmarks import Bound, Figure, Race

KILLS = 200
WORKERS = 2
ROWS = 4096
MARKS = (20, 100, KILLS)  # kills after which memory is read

soak = Race(
    "soak",
    title=f"Killing a worker {KILLS} times",
    method=f"""{WORKERS} worker processes read shuffled epochs of {ROWS:,} rows of 48 kB. Another thread sends SIGKILL
    to a random one at a random moment, {KILLS} times, each time after its replacement has started to read. Every epoch
    is checked for rows lost or repeated, and every batch against `indices_at` and the values its rows should hold.
    Memory is the proportional set size of the loader's process and its children, shared memory included, at the first
    whole set of workers after that many kills. The limit is 0 rows. This race is too long for a full run, so it is run
    apart.""",
    figures=[
        Figure("lost or repeated", "rows"),
        Figure("wrong", "batches"),
        Figure("read", "rows", "higher"),
        *(Figure(f"after {kills} kills", "MB") for kills in MARKS),
        Figure("left after closing", "processes"),
    ],
    targets=[Bound(0), Bound(0, figure="wrong"), Bound(0, figure="left after closing")],
    timeout=3600,
    slow=True,
)


class SignedRows:
    """Rows filled with their number. Each process that reads one leaves a file named after its id in `folder`."""

    batched = False

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __len__(self) -> int:
        return ROWS

    def __getitem__(self, row: int) -> NDArray[np.float32]:
        (self.folder / str(os.getpid())).touch()
        time.sleep(0.0005)
        return np.full((64, 64, 3), row, np.float32)


def live_readers(folder: Path) -> list[psutil.Process]:
    """The children of this process that have read a row."""
    readers = []
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if (folder / str(child.pid)).exists() and child.status() != psutil.STATUS_ZOMBIE:
                readers.append(child)
    return readers


def kill_workers(folder: Path, stop: threading.Event) -> dict[str, float]:
    rng = random.Random(0)
    memory: dict[str, float] = {}
    for done in range(KILLS + 1):
        while len(readers := live_readers(folder)) < WORKERS:
            if stop.wait(0.02):
                return memory
        time.sleep(rng.uniform(0, 0.2))
        if done in MARKS:
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            memory[f"after {done} kills"] = sum(each.memory_full_info().pss for each in family) / 1e6
        if done < KILLS:
            victim = rng.choice(readers)
            victim.send_signal(signal.SIGKILL)
            while victim in live_readers(folder):
                time.sleep(0.005)
    return memory


@soak.ours()
def soak_ours() -> dict[str, float]:
    import jax_dataloader as jdl

    folder = Path("readers").resolve()
    folder.mkdir()
    miscounted = wrong = epoch = 0
    stop = threading.Event()
    loader = jdl.DataLoader(SignedRows(folder), batch_size=32, shuffle=True, num_workers=WORKERS)
    with loader, contextlib.ExitStack() as cleanup:
        cleanup.callback(stop.set)  # If the loader raises, the killer must not wait for workers for ever
        killing = ThreadPoolExecutor(1).submit(kill_workers, folder, stop)
        while not killing.done():
            seen = np.zeros(ROWS, int)
            for step, batch in enumerate(loader):
                np.add.at(seen, batch[:, 0, 0, 0].astype(int), 1)
                wrong += not (batch == loader.indices_at(step, epoch)[:, None, None, None]).all()
            miscounted += int(abs(seen - 1).sum())
            epoch += 1
    counts = {"lost or repeated": miscounted, "wrong": wrong, "read": epoch * ROWS}
    return counts | killing.result() | {"left after closing": len(live_readers(folder))}
