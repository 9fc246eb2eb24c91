"""Worker processes, prefetching, and what the budget, the cache and the statistics cost."""

import functools
import itertools
import time
import tracemalloc
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from benchmarks import OURS, Bound, Figure, Race, Ratio, median_seconds

WORKERS = 2
BATCH = 32


class PythonRows:
    """Rows that hold the GIL for about half a millisecond each."""

    batched = False

    def __init__(self, count: int = 2048, turns: int = 7500) -> None:
        self.count, self.turns = count, turns

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, row: int) -> NDArray[np.float32]:
        total = 0
        for turn in range(self.turns):
            total += turn * turn % 7
        return np.full((64, 64, 3), row, np.float32)


def time_epochs(build: Callable[[], Iterable[Any]], rows: int) -> dict[str, float]:
    """Time from building a loader to its first batch, then whole epochs. Every value of every batch is read."""
    start = time.perf_counter()
    loader = build()
    batches = iter(loader)
    next(batches)
    first = time.perf_counter() - start
    for _ in batches:
        pass

    def epoch() -> None:
        total = sum(np.asarray(batch).reshape(BATCH, -1).max(axis=1).sum() for batch in loader)
        assert total == rows * (rows - 1) // 2

    return {"speed": rows / median_seconds(epoch, repeat=3, warmup=0), "first batch": first}


python_rows = Race(
    "python-rows",
    job="Rows from your own Python",
    title="Rows made by Python code",
    method=f"""A pure-Python `__getitem__` of about 0.5 ms returns a 64 x 64 x 3 float32 array. {WORKERS} worker
    processes read shuffled epochs of 2,048 rows in batches of {BATCH}, and the caller reads every value. The speed is
    the median of three epochs after a first. torch forks persistent workers, its default and quickest way, which is
    not safe in a process that runs JAX; it is also shown spawning them, which is. Grain uses `mp_prefetch` over a
    repeated dataset, so that its processes last too. The limit is one process that only calls `__getitem__`, times
    {WORKERS}.""",
    figures=[Figure("speed", "rows/s", "higher"), Figure("first batch", "s")],
    targets=[Ratio(1.1, over=["torch", "Grain"]), Ratio(1.2, over="torch")],
    rounds=3,
)


@python_rows.ours()
def python_rows_ours() -> dict[str, float]:
    import jax_dataloader as jdl

    rows = PythonRows()
    return time_epochs(lambda: jdl.DataLoader(rows, batch_size=BATCH, shuffle=True, num_workers=WORKERS), len(rows))


def python_rows_torch(method: str) -> dict[str, float]:
    from torch.utils.data import DataLoader

    rows = PythonRows()
    options = {"num_workers": WORKERS, "persistent_workers": True, "multiprocessing_context": method}
    return time_epochs(lambda: DataLoader(rows, BATCH, shuffle=True, **options), len(rows))


python_rows.peer("torch")(functools.partial(python_rows_torch, "fork"))
python_rows.peer("torch, spawned", once=True)(functools.partial(python_rows_torch, "spawn"))


@python_rows.peer("Grain")
def python_rows_grain() -> dict[str, float]:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    rows = PythonRows()

    class Epochs:
        def __init__(self) -> None:
            batches = grain.MapDataset.source(rows).shuffle(seed=0).repeat().batch(BATCH)
            stream = batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
            self.batches = iter(stream.mp_prefetch(grain.MultiprocessingOptions(WORKERS, per_worker_buffer_size=2)))

        def __iter__(self) -> Any:
            return (next(self.batches) for _ in range(len(rows) // BATCH))

    return time_epochs(Epochs, len(rows))


@python_rows.limit("__getitem__ alone")
def python_rows_bare() -> float:
    rows = PythonRows(512)
    return WORKERS * len(rows) / median_seconds(lambda: [rows[row].size for row in range(len(rows))])


waiting = Race(
    "waiting",
    title="Waiting for data",
    method=f"""The same rows, with one worker process. After each batch the caller sleeps for as long as a batch takes
    to load, which is measured first with a caller that never sleeps. The figure is the share of the next three epochs
    that the caller spends asking for batches, by a clock outside the loader. With no worker it would be half. The
    limit is 0. Batches have {BATCH} rows.""",
    figures=[Figure("time waited", "%"), Figure("load", "ms a batch")],
    targets=[Bound(5)],
)


def share_waited(loader: Any) -> dict[str, float]:
    load = median_seconds(lambda: sum(1 for _ in loader), repeat=1) / len(loader)
    slept, start = 0.0, time.perf_counter()
    for _ in range(3):
        for _ in loader:
            slept -= time.perf_counter()
            time.sleep(load)
            slept += time.perf_counter()
    return {"time waited": 100 * (1 - slept / (time.perf_counter() - start)), "load": 1e3 * load}


@waiting.ours()
def waiting_ours() -> dict[str, float]:
    import jax_dataloader as jdl

    return share_waited(jdl.DataLoader(PythonRows(), batch_size=BATCH, shuffle=True, num_workers=1))


@waiting.peer("torch")
def waiting_torch() -> dict[str, float]:
    from torch.utils.data import DataLoader

    return share_waited(DataLoader(PythonRows(), BATCH, shuffle=True, num_workers=1, persistent_workers=True))


EDGE_STEPS, EDGE_EPOCHS = 8, 25

edges = Race(
    "epoch-edges",
    title="Waiting at an epoch's edge",
    method=f"""The same rows, with one worker process, for {EDGE_EPOCHS} shuffled epochs of {EDGE_STEPS} batches after a
    first. After each batch the caller sleeps for 1.5 times as long as a batch takes to load, so the worker can keep up.
    Each step of an epoch gets the median of its waits. "Edge" is that of the first step, and "within" the largest of
    the others. We use `repeat`, and also a loop over epochs. torch has persistent workers and a loop over epochs.""",
    figures=[Figure("edge", "ms"), Figure("within", "ms"), Figure("edge over within", "x")],
    targets=[Bound(1, figure="edge over within"), Ratio(1, over="torch")],
)


def edge_waits(batches: Iterator[Any]) -> dict[str, float]:
    rows, waits = PythonRows(BATCH), []
    load = median_seconds(lambda: [rows[row] for row in range(BATCH)])
    for _ in range(EDGE_STEPS * (1 + EDGE_EPOCHS)):
        asked = time.perf_counter()
        batch = next(batches)
        waits.append(1e3 * (time.perf_counter() - asked))
        assert len(batch) == BATCH
        time.sleep(1.5 * load)
    edge, *others = np.median(np.reshape(waits, (-1, EDGE_STEPS))[1:], axis=0).tolist()
    return {"edge": edge, "within": max(others), "edge over within": edge / max(others)}


def edge_loader() -> Any:
    import jax_dataloader as jdl

    return jdl.DataLoader(PythonRows(BATCH * EDGE_STEPS), batch_size=BATCH, shuffle=True, num_workers=1)


@edges.ours()
def edges_ours() -> dict[str, float]:
    return edge_waits(edge_loader().repeat())


@edges.ours(f"{OURS}, a loop over epochs")
def edges_looped() -> dict[str, float]:
    return edge_waits(itertools.chain.from_iterable(itertools.repeat(edge_loader())))


@edges.peer("torch")
def edges_torch() -> dict[str, float]:
    from torch.utils.data import DataLoader

    loader = DataLoader(PythonRows(BATCH * EDGE_STEPS), BATCH, shuffle=True, num_workers=1, persistent_workers=True)
    return edge_waits(itertools.chain.from_iterable(itertools.repeat(loader)))


LIMIT_MB = 50

budget = Race(
    "memory-limit",
    title="Prefetching within a memory limit",
    method=f"""Four workers with `prefetch_factor=8` make batches of 6.3 MB for a slow caller, under a `memory_limit`
    of {LIMIT_MB} MB and under none. Each time the workers have run ahead, the memory held is measured from outside:
    this process's allocations by `tracemalloc`, plus the growth of the system's shared memory, less the batch that the
    caller has. "Counted" is the peak of the loader's own `MemoryManager`.""",
    figures=[Figure("held", "MB"), Figure("counted", "MB")],
    targets=[Bound(LIMIT_MB, of=f"{OURS}, threads"), Bound(LIMIT_MB, of=f"{OURS}, processes")],
)


def bytes_held(worker_type: str, limit: int | None) -> dict[str, float]:
    import jax_dataloader as jdl

    options: dict[str, Any] = {"num_workers": 4, "prefetch_factor": 8, "worker_type": worker_type}
    shared = psutil.virtual_memory().shared
    with jdl.DataLoader(PythonRows(128 * 48, turns=0), batch_size=128, memory_limit=limit, **options) as loader:
        tracemalloc.start()
        most = 0
        for step, batch in enumerate(loader):
            if step % 8 == 0:
                time.sleep(0.3)
                held = tracemalloc.get_traced_memory()[0] + psutil.virtual_memory().shared - shared
                most = max(most, held - batch.nbytes)
        return {"held": most / 1e6} | ({"counted": loader.get_memory_usage()["peak_usage"] / 1e6} if limit else {})


budget.ours(f"{OURS}, threads")(functools.partial(bytes_held, "thread", LIMIT_MB * 10**6))
budget.ours(f"{OURS}, processes")(functools.partial(bytes_held, "process", LIMIT_MB * 10**6))
budget.ours(f"{OURS}, threads, no limit")(functools.partial(bytes_held, "thread", None))


cache = Race(
    "cache",
    title="A cache of a million entries",
    method="""A full LRU `Cache` takes 100,000 rounds of a `get` that hits a random entry and a `put` that evicts one.
    Growth is the time of a round among a million entries over that among a thousand: it would be 1,000 for linear
    time, and is above 1 for any structure, because a million entries do not fit the processor's caches. The limit does
    the same to a bare `OrderedDict`, with no lock and no sizes.""",
    figures=[Figure("round", "µs"), Figure("growth", "x")],
    targets=[Bound(3, figure="growth")],
)


def time_rounds(make: Callable[[int], tuple[Callable[[int], Any], Callable[[int, int], Any]]]) -> dict[str, float]:
    def one_round(entries: int, rounds: int = 100_000) -> float:
        get, put = make(entries)
        for key in range(entries):
            put(key, key)
        # Each round moves at most two keys to the back, so the newer half of the keys is always there.
        ages = np.random.default_rng(0).integers(1, entries // 2, rounds).tolist()
        start = time.perf_counter()
        for key, age in enumerate(ages, entries):
            assert get(key - age) is not None
            put(key, key)
        return (time.perf_counter() - start) / rounds

    small, large = min(one_round(1000) for _ in range(3)), one_round(1_000_000)
    return {"round": 1e6 * large, "growth": large / small}


@cache.ours()
def cache_ours() -> dict[str, float]:
    from jax_dataloader.memory import Cache

    def make(entries: int) -> tuple[Any, Any]:
        store = Cache(8 * entries)
        return store.get, store.put

    return time_rounds(make)


@cache.limit("OrderedDict")
def cache_bare() -> dict[str, float]:
    def make(entries: int) -> tuple[Any, Any]:
        store: OrderedDict[int, int] = OrderedDict()

        def get(key: int) -> int:
            store.move_to_end(key)
            return store[key]

        def put(key: int, value: int) -> None:
            if len(store) == entries:
                store.popitem(last=False)
            store[key] = value

        return get, put

    return time_rounds(make)
