"""Views over arrays in memory."""

import statistics
from collections import deque
from typing import Any

import numpy as np

from benchmarks import Bound, Figure, Race, Ratio, fashion_mnist, median_seconds
from benchmarks.races.arrays import BATCH, epoch_ms


def columns() -> dict[str, Any]:
    images, labels = fashion_mnist()
    return {"image": images, "label": labels}


def renamed(batch: dict[str, Any]) -> dict[str, Any]:
    return {"x": batch["image"], "label": batch["label"]}


def as_floats(batch: dict[str, Any]) -> dict[str, Any]:
    return {"x": batch["image"].astype(np.float32), "label": batch["label"]}


batched_views = Race(
    "batched-views",
    title="A batched map and a select",
    method="""Shuffled epochs of Fashion-MNIST as a dict of arrays, in host batches of 128 with no workers. Epochs of
    the plain gather and of each view take turns, and a figure is the view's share of the plain speed, as the median of
    80 turns. The function in `map` only renames a field, so that what shows is the view's own cost. `select` keeps the
    same two fields out of three. The last figure is a `map` that makes float32 images, which we copy in case the
    function fills one buffer again, as a share of the speed of calling that function in the loop.""",
    figures=[
        Figure("batched map", "%", "higher"),
        Figure("select", "%", "higher"),
        Figure("plain epoch", "ms"),
        Figure("map to new arrays", "%", "higher"),
    ],
    targets=[Bound(80), Bound(80, figure="select")],
)


@batched_views.ours()
def batched_views_ours() -> dict[str, float]:
    import jax_dataloader as jdl

    data = columns()
    plain, wider = jdl.as_source(data), jdl.as_source(data | {"copy": data["image"].copy()})
    sources = [
        plain,
        plain.map(renamed, batched=True),
        wider.select("image", "label"),
        plain.map(as_floats, batched=True),
    ]
    loaders = [jdl.DataLoader(source, batch_size=BATCH, shuffle=True) for source in sources]
    in_loop = jdl.DataLoader(plain, batch_size=BATCH, shuffle=True)

    def epoch(loader: Any) -> float:
        return median_seconds(lambda: deque(loader, maxlen=0), repeat=1, warmup=0)

    turns = [[*map(epoch, loaders), epoch(map(as_floats, in_loop))] for _ in range(80)]
    assert all(loader.stats()["rows"] == len(turns) * 60_000 for loader in loaders)
    return {
        "batched map": 100 * statistics.median(turn[0] / turn[1] for turn in turns),
        "select": 100 * statistics.median(turn[0] / turn[2] for turn in turns),
        "plain epoch": 1e3 * statistics.median(turn[0] for turn in turns),
        "map to new arrays": 100 * statistics.median(turn[4] / turn[3] for turn in turns),
    }


def scaled(row: dict[str, Any]) -> dict[str, Any]:
    return {"image": row["image"].astype(np.float32) / 255, "label": row["label"]}


row_map = Race(
    "row-map",
    job="Map a function over rows",
    title="A map of each row",
    method="""The same epoch, with a Python function that turns each image into float32 in [0, 1]. Neither loader has
    workers. Grain reads a `MapDataset` of a list of rows with no threads, as its guide advises for data in memory. The
    limit is a bare loop that calls the function and stacks its results.""",
    figures=[Figure("epoch", "ms")],
    targets=[Ratio(1, over="Grain")],
)


def listed_rows() -> list[dict[str, Any]]:
    return [{"image": image, "label": label} for image, label in zip(*fashion_mnist(), strict=True)]


@row_map.ours()
def row_map_ours() -> float:
    import jax_dataloader as jdl

    loader = jdl.DataLoader(jdl.as_source(columns()).map(scaled), batch_size=BATCH, shuffle=True)
    return epoch_ms(lambda: loader, repeat=3, labels="label")


@row_map.peer("Grain")
def row_map_grain() -> float:
    import grain

    batches = grain.MapDataset.source(listed_rows()).shuffle(seed=0).map(scaled).batch(BATCH)
    dataset = batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    return epoch_ms(lambda: dataset, repeat=3, labels="label")


@row_map.limit("bare loop")
def row_map_bare() -> float:
    rows, rng = listed_rows(), np.random.default_rng(0)

    def batch(ids: Any) -> dict[str, Any]:
        results = [scaled(rows[row]) for row in ids.tolist()]
        return {key: np.array([result[key] for result in results]) for key in results[0]}

    def batches() -> Any:
        return map(batch, np.split(rng.permutation(len(rows)), range(BATCH, len(rows), BATCH)))

    return epoch_ms(batches, repeat=3, labels="label")
