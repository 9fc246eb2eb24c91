"""Every route to a batch gives the batches of the full one, under any options. Seeded."""

import random
from collections import Counter

import jax
import numpy as np
import pytest

import jax_dataloader as jdl
from jax_dataloader.engine import gather, routes
from jax_dataloader.engine.options import OPTION_NAMES
from jax_dataloader.engine.scan import epoch

ROWS = 260
COLUMNS = {"x": np.arange(ROWS * 2.0).reshape(-1, 2), "y": np.arange(ROWS) % 5}
JITTER = jdl.Transform(field="x").add_random(lambda x, key: x + jax.random.randint(key, (), 0, 999))


def double(batch):
    return batch | {"y": batch["y"] * 2}


def stack(rows):
    return {name: np.stack([row[name] for row in rows[::-1]]) for name in COLUMNS}


class Chunked(jdl.View):
    def row_blocks(self):
        return jdl.Blocks(np.arange(0, ROWS + 1, 20), block_bytes=1)


SOURCES = {
    "arrays": lambda: COLUMNS,
    "subset": lambda: jdl.Subset(COLUMNS, np.arange(ROWS)[::-1]),
    "random": lambda: jdl.as_source(COLUMNS).map(lambda row, rng: row | {"y": rng.integers(999)}),
    "blocks": lambda: Chunked(COLUMNS),
}
# One entry for every option, so that a new one cannot be added without being tried on every route.
CHOICES = {
    "batch_size": [2, 4],
    "shuffle": [True, "full"],
    "shuffle_lanes": [2],
    "seed": [5],
    "drop_last": [True],
    "pad_last": [True, "zeros"],
    "sharding": [jax.devices()[-1], jax.sharding.Mesh(np.array(jax.devices()[:2]), ("data",))],
    "host_fields": [],  # Only the full route takes them, and scan refuses them
    "num_workers": [2],
    "worker_type": ["thread"],
    "prefetch_factor": [1],
    "memory_limit": ["1MB"],
    "timeout": [60],
    "transform": [double, JITTER],
    "weights": [np.arange(ROWS) % 9 == 0],
    "buckets": [],  # test_buckets.py compares their routes
    "on_error": ["skip"],
    "max_errors": [0],
    "progress": [True],
    "dataset_id": ["columns"],
    "shuffle_buffer": [3],
    "collate_fn": [stack],
    "sampler": [[7, 7, 3, 9] * 65],
    "batch_sampler": [[[7, 7], [3, 9]] * 40],
    "worker_init_fn": [abs],
}


def test_every_option_is_tried():
    assert sorted(CHOICES) == sorted(OPTION_NAMES)


def cases():
    """Each value of each option, on the host and on a device, beside a few others at random."""
    rng = random.Random(0)
    for name, values in CHOICES.items():
        for value in values:
            for placed in [{}, {"sharding": jax.devices()[-1]}]:
                others = rng.sample([other for other in CHOICES if CHOICES[other]], rng.choice([0, 0, 2]))
                options = {"batch_size": 4, "worker_type": "thread"} | placed
                options |= {other: rng.choice(CHOICES[other]) for other in others} | {name: value}
                if "batch_sampler" in options:
                    del options["batch_size"]
                yield rng.choice(["arrays", *SOURCES]), options


def flat(item):
    return [np.asarray(leaf).tolist() for leaf in jax.tree.leaves(item)]


def keep(carry, item):
    return carry, item


def test_all_routes_agree(monkeypatch):
    taken, forced = Counter(), []

    def choose(*args, **kwargs):
        route = routes.Route.FULL if forced else routes.choose_route(*args, **kwargs)
        taken[route] += not forced
        return route

    for module in [gather, epoch]:
        monkeypatch.setattr(module, "choose_route", choose)
    for number, (source, options) in enumerate(cases()):
        try:
            full, quick = (jdl.DataLoader(SOURCES[source](), **options) for _ in range(2))
        except jdl.ConfigurationError as error:
            assert "conflicts" in str(error)
            continue
        forced.append(True)
        items = list(full)
        forced.clear()
        found, expected = list(quick), list(map(flat, items))
        assert list(map(flat, found)) == expected, (source, options)
        assert jax.tree.map(type, found[0]) == jax.tree.map(type, items[0]) and quick.get_state() == full.get_state()
        assert flat(quick.batch_at(9)) == expected[9]
        if number % 2:
            quick.set_epoch(0)
            assert [list(step) for step in zip(*flat(quick.scan(keep, 0)[1]), strict=True)] == expected, (
                source,
                options,
            )
    assert all(taken[route] >= 3 for route in routes.Route), taken


@pytest.mark.parametrize("route", [routes.Route.GATHER, routes.Route.GROUPS, routes.Route.RESIDENT])
def test_a_short_cut_is_not_taken_under_an_option_that_it_does_not_list(route, monkeypatch):
    placed = {"sharding": jax.devices()[0]} if route is routes.Route.GROUPS else {}
    engine = jdl.DataLoader(COLUMNS, batch_size=4, **placed)._engine
    assert routes.choose_route(engine.feed, route is routes.Route.RESIDENT) is route
    monkeypatch.setitem(routes._HONOURS, route, routes._HONOURS[route] - {"batch_size"})
    assert routes.choose_route(engine.feed, route is routes.Route.RESIDENT) is routes.Route.FULL
