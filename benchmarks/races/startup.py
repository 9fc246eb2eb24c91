"""What it costs to import the package, to get a first batch, and to resume."""

import functools
import json
import statistics
import subprocess
import sys
import time
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from benchmarks import Bound, Figure, Race, peak_memory

importing = Race(
    "import",
    title="Importing",
    method="""A fresh interpreter imports JAX and then the library, with every extra and peer installed and bytecode
    cached. The ratio is the time for both over the time for JAX alone, taken within each process. Figures are medians
    of several processes. The limit imports only JAX.""",
    figures=[Figure("import", "s"), Figure("over JAX alone", "x"), Figure("added", "ms")],
    targets=[Bound(1.15, figure="over JAX alone")],
)


def time_import(module: str, repeat: int) -> dict[str, float]:
    script = (
        f"from time import perf_counter as now; a = now(); import jax; b = now(); import {module}; print(b-a, now()-a)"
    )
    runs = [subprocess.check_output([sys.executable, "-c", script], text=True).split()[-2:] for _ in range(repeat + 1)]
    times = [(float(jax), float(both)) for jax, both in runs[1:]]
    return {
        "import": statistics.median(both for _, both in times),
        "over JAX alone": statistics.median(both / jax for jax, both in times),
        "added": 1e3 * statistics.median(both - jax for jax, both in times),
    }


importing.ours()(functools.partial(time_import, "jax_dataloader", 7))
importing.limit("jax")(functools.partial(time_import, "jax", 3))
importing.peer("Grain")(functools.partial(time_import, "grain", 3))
importing.peer("jax-dataloader 0.1.4", namesake=True)(functools.partial(time_import, "jax_dataloader", 1))


class VirtualRows:
    """Each row is its own number."""

    batched: bool | None = True

    def __len__(self) -> int:
        return 10**10

    def __getitem__(self, rows: Any) -> NDArray[np.int64]:
        return np.asarray(rows)


def resident_memory() -> float:
    return float(psutil.Process().memory_info().rss) / 1e6


STEP = 70_000_000

virtual = Race(
    "ten-billion-rows",
    title="Starting and resuming among 10,000,000,000 rows",
    method=f"""A dataset that computes its rows, shuffled, in batches of 128. "First batch" runs from building the
    loader, the first one in its process. "Resume" builds another, restores a state from step {STEP:,} and takes a
    batch. Memory is the rise in the process's peak over both. Grain's `MapDataset` also shuffles without a table, and
    starts at a step by its index; loaders that store a permutation would need 80 GB, and are left out.""",
    figures=[Figure("first batch", "ms"), Figure("resume", "ms"), Figure("memory", "MB")],
    targets=[Bound(50), Bound(50, figure="resume"), Bound(50, figure="memory")],
    rounds=3,
)


@virtual.ours()
def virtual_ours() -> dict[str, float]:
    import jax_dataloader as jdl

    class Rows(VirtualRows, jdl.Dataset):
        pass

    before, start = resident_memory(), time.perf_counter()
    loader = jdl.DataLoader(Rows(), batch_size=128, shuffle=True)
    next(loader)
    first = time.perf_counter() - start
    saved = json.dumps(loader.get_state() | {"row": STEP * 128, "step": STEP})

    start = time.perf_counter()
    resumed = jdl.DataLoader(Rows(), batch_size=128, shuffle=True)
    resumed.set_state(json.loads(saved))
    batch = next(resumed)
    resume = time.perf_counter() - start
    assert np.array_equal(batch, loader.indices_at(STEP))
    return {"first batch": 1e3 * first, "resume": 1e3 * resume, "memory": peak_memory() - before}


@virtual.peer("Grain")
def virtual_grain() -> dict[str, float]:
    import grain

    def take_batch(step: int) -> float:
        start = time.perf_counter()
        assert len(grain.MapDataset.source(VirtualRows()).shuffle(seed=0).batch(128)[step]) == 128
        return 1e3 * (time.perf_counter() - start)

    before = resident_memory()
    return {"first batch": take_batch(0), "resume": take_batch(STEP), "memory": peak_memory() - before}
