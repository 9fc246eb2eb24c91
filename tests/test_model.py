"""Random datasets, views, options and chains of resumes, against a model in plain Python. Seeded.

The model holds a dataset as a list. From the package it takes only the order in which bare row numbers come.
"""

import functools
import itertools
import json
import random
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

import jax_dataloader as jdl
from tests.test_listing import link_again, litter, write

EPOCHS = 3


class Listed:
    def __init__(self, values):
        self.values = values

    def __len__(self):
        return len(self.values)

    def __getitem__(self, row):
        return self.values[row]


class Replayable:
    def __init__(self, values):
        self.values = values

    def __iter__(self):
        return iter(self.values)


def in_a_folder(rng, root, values):
    """A source of `values` from a folder of files, among stray files and links."""
    files = [write(root / "class" / f"{value:03}.jpg", b"%d" % value) for value in values]
    litter(rng, root, files)
    link_again(rng, root, files)
    return jdl.ImageFolder(root).map(lambda row: int(row["image"]))


def random_source(rng, stream, root):
    """A source of distinct numbers, and the list that it stands for."""
    values = list(range(1, rng.randint(2, 200 if rng.random() < 0.2 else 30)))
    stores = [np.array, list, Listed, functools.partial(in_a_folder, rng, root)]
    source = jdl.as_source((Replayable if stream else rng.choice(stores))(values))
    for _ in range(rng.randint(0, 3)):
        view, step = (
            rng.choice(["map", "batched", "filter"] + ["subset", "concat", "zip", "mix"] * (not stream)),
            rng.randint(2, 5),
        )
        if view in ("map", "batched"):
            source = source.map(lambda value, step=step: value * step + 1, batched=view == "batched")
            values = [value * step + 1 for value in values]
        elif view == "filter" and any(value % step for value in values):
            source = source.filter(lambda value, step=step: bool(value % step))
            values = [value for value in values if value % step]
        elif view == "subset":
            rows = rng.sample(range(len(values)), rng.randint(1, len(values)))
            source, values = jdl.Subset(source, rows), [values[row] for row in rows]
        elif view == "concat":
            more = [max(values) + 1 + number for number in range(step)]
            source, values = jdl.ConcatDataset([source, np.array(more)]), values + more
        elif view == "mix":  # Of equal parts, so that no row repeats. The subset gives it a plain order
            more = [max(values) + 1 + number for number in range(len(values))]
            source = jdl.Subset(jdl.MixedDataset([source, np.array(more)]), slice(None))
            values = [value for pair in zip(values, more, strict=True) for value in pair]
        elif view == "zip":
            source = jdl.ZipDataset({"a": source, "b": np.arange(len(values))}).map(lambda row: row["a"])
    return source, values


def failing_on(bad):
    def check(value):
        if value in bad:
            raise ValueError("a bad row")
        return value

    return check


def pairs(item):
    """Each row of a padded batch, with whether it counts."""
    return list(zip(item[0].tolist(), item[1].tolist(), strict=True))


@pytest.mark.filterwarnings("ignore:Skipping bad rows")
@pytest.mark.parametrize("kind", ["plain", "shuffled", "weighted", "sampler", "stream", "shuffled stream"])
def test_any_chain_of_resumes_gives_the_models_rows(kind, tmp_path):
    rng = random.Random(kind)
    for trial in range(25):
        source, values = random_source(rng, "stream" in kind, tmp_path / str(trial) / "data")
        count, seed = len(values), rng.randrange(2**40)
        order = {
            "shuffled": {"shuffle": True},
            "weighted": {"weights": [1 + row % 3 for row in range(count)]},
            "sampler": {"sampler": [*range(count), *rng.choices(range(count), k=5)][::-1]},
            "shuffled stream": {"shuffle": True, "shuffle_buffer": rng.randint(1, 9)},
        }.get(kind, {})
        numbers = jdl.DataLoader((Replayable if "stream" in kind else list)(range(count)), seed=seed, **order)
        epochs = [[row.item() for row in numbers] for _ in range(EPOCHS)]
        if kind != "weighted":
            assert all(Counter(rows) == Counter(order.get("sampler", range(count))) for rows in epochs)
        expected = [values[row] for rows in epochs for row in rows]
        bad = set(rng.sample(values, min(count // 4, 3))) if trial % 2 else set()
        source = source.map(failing_on(bad)) if bad else source

        def build(size, source=source, options=order | {"seed": seed, "on_error": "skip" if bad else "raise"}):
            workers = rng.choice([0, 0, 2])
            return jdl.DataLoader(source, batch_size=size, num_workers=workers, worker_type="thread", **options)

        unbroken = build(7)
        whole = [value for _ in range(EPOCHS) for batch in unbroken for value in batch.tolist()]
        assert len(whole) == len(expected) and not bad & set(whole) and set(whole) <= set(values)
        assert all(found == wanted for found, wanted in zip(whole, expected, strict=True) if wanted not in bad)
        assert {values[error.row] for error in unbroken.skipped} == bad & set(expected)

        got, state = [], build(1).get_state()
        while state["epoch"] < EPOCHS:
            loader, steps = build(rng.randint(1, count + 2)), rng.randint(0, 5)
            loader.set_state(json.loads(json.dumps(state)))
            for batch in loader.repeat(steps) if rng.random() < 0.5 else itertools.islice(loader, steps):
                got += batch.tolist()
                if rng.random() < 0.2:
                    loader.close()
            state = loader.get_state()
        assert got[: len(whole)] == whole, trial

        padded = jdl.DataLoader(source, batch_size=6, pad_last=True, on_error="skip", seed=seed, **order)
        counted = [value for item in padded for value, counts in pairs(item) if counts]
        assert counted == [value for value in expected[: len(epochs[0])] if value not in bad]


def random_repeats(rng, make):
    """Views over a mix of `make(numbers)`, which repeat rows, and the stored number of each row."""
    first, second = list(range(rng.randint(4, 20))), list(range(100, 100 + rng.randint(1, 6)))
    weights = [rng.randint(1, 3), rng.randint(1, 3)]
    source = jdl.MixedDataset([make(first), make(second)], weights)
    values = jdl.MixedDataset([first, second], weights)[:].tolist()
    for _ in range(rng.randint(0, 3)):
        view = rng.choice(["subset", "mask", "concat", "map"])
        if view == "subset":
            rows = rng.choices(range(len(values)), k=rng.randint(2, 30))
            source, values = jdl.Subset(source, rows), [values[row] for row in rows]
        elif view == "mask":
            mask = [row < 2 or rng.random() < 0.7 for row in range(len(values))]
            source, values = source.filter(mask), list(itertools.compress(values, mask))
        elif view == "concat":
            source, values = jdl.ConcatDataset([source, source]), values * 2
        else:
            source = source.map(tuple)
    return source, values


def noisy(kind):
    """A function that makes a dataset of `(number, noise)`, with new generators each time."""
    own, legacy, plain = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
    add_noise = {
        "rng": lambda number, rng: (number, rng.random()),
        "global": lambda number: (number, np.random.rand()),
        "own": lambda number: (number, own.random() + legacy.normal() + plain.random()),
    }[kind]
    return lambda numbers: jdl.as_source(numbers).map(add_noise)


@pytest.mark.filterwarnings("ignore:Your code draws from a random generator")
@pytest.mark.parametrize("kind", ["rng", "global", "own"])
def test_views_over_a_mix_repeat_no_draw_through_resumes(kind):
    for trial in range(12):

        def build(workers=0, trial=trial):
            np.random.seed(0)
            source, values = random_repeats(random.Random(trial), noisy(kind))
            options = {"shuffle": trial % 3 > 0, "seed": trial, "num_workers": workers, "worker_type": "thread"}
            return jdl.DataLoader(source, batch_size=5, **options), values

        def rows(batches):
            return [row for batch in batches for row in zip(*(field.tolist() for field in batch), strict=True)]

        unbroken, values = build()
        epochs = [rows(unbroken) for _ in range(2)]
        assert np.random.rand() == np.random.RandomState(0).rand()
        assert all(len(epoch) == len(values) and {number for number, _ in epoch} == set(values) for epoch in epochs)
        assert len({noise for epoch in epochs for _, noise in epoch}) == 2 * len(values)

        got, state = [], build()[0].get_state()
        while state["epoch"] < 2:
            loader = build(workers=trial % 2 * 2)[0]
            loader.set_state(json.loads(json.dumps(state)))
            got += rows(itertools.islice(loader, 3))
            state = loader.get_state()
        assert got == epochs[0] + epochs[1], trial


def test_a_split_of_views_over_a_mix_is_refused_only_if_it_would_leak():
    rng, refused = random.Random(0), 0
    for seed in range(60):
        source, values = random_repeats(rng, lambda numbers: np.array(numbers)[:, None])
        sizes = [len(values) - 1, 1]
        train, test = (set(part) for part in [part[:].tolist() for part in jdl.random_split(values, sizes, seed)])
        if train & test:
            refused += 1
            with pytest.raises(jdl.ConfigurationError, match="both sides"):
                jdl.random_split(source, sizes, seed)
        else:
            assert set(np.ravel(jdl.random_split(source, sizes, seed)[1][:])) == test
    assert 0 < refused < 60


OVER_THE_LIMITS = """
import functools, resource
import numpy as np, pytest
import jax_dataloader as jdl

resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
rows = [np.ones(1 + row % 7) for row in range(20_000)]
mix = jdl.MixedDataset([rows, rows], [100_000, 1])
for too_much in [
    lambda: jdl.DataLoader(mix, batch_size=8, buckets=jdl.Buckets([4, 8])),
    lambda: mix.filter(len),
    lambda: jdl.random_split(mix, [0.5, 0.5]),
]:
    with pytest.raises(jdl.ConfigurationError, match="The limit for that is"):
        too_much()
assert len(next(jdl.DataLoader(jdl.Subset(mix, range(99)), batch_size=8, buckets=jdl.Buckets([4, 8])))[0]) == 8

for wrap in [lambda ds, _: ds.map(abs), lambda ds, _: jdl.Subset(ds, [0, 1]), lambda ds, _: jdl.ConcatDataset([ds])]:
    with pytest.raises(jdl.ConfigurationError, match="at most 150"):
        functools.reduce(wrap, range(1500), jdl.as_source(np.arange(2)))
    longest = functools.reduce(wrap, range(150), jdl.as_source(np.arange(2)))
    loader = jdl.DataLoader(longest, batch_size=2, num_workers=1)
    loader.set_state(loader.get_state())
    assert next(loader).tolist() == [0, 1]
"""


def test_what_is_over_a_limit_is_refused_within_a_cap_on_memory_and_time():
    run = subprocess.run([sys.executable, "-c", OVER_THE_LIMITS], capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr[-2000:]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_generator_loses_no_row_to_an_interruption(workers, shuffle):
    interrupts = [KeyboardInterrupt]

    def once(batch):
        if 20 in batch and interrupts:
            raise interrupts.pop()
        return batch

    options = {"batch_size": 4, "shuffle": shuffle, "shuffle_buffer": 5}
    expected = np.concatenate(list(jdl.DataLoader(iter(range(60)), **options))).tolist()
    loader = jdl.DataLoader(
        (n for n in range(60)), num_workers=workers, worker_type="thread", transform=once, **options
    )
    batches, got = iter(loader), []
    with pytest.raises(KeyboardInterrupt):
        got.extend(batches)
    got.append(next(batches))
    loader.close()
    got.append(next(batches))
    del batches
    got.extend(loader)
    assert np.concatenate(got).tolist() == expected
    with pytest.raises(jdl.DataLoaderError, match="only once"):
        list(loader)


def test_a_generator_that_an_interruption_ended_does_not_look_finished():
    def rows():
        yield from range(6)
        raise KeyboardInterrupt

    batches = iter(jdl.DataLoader(rows(), batch_size=2))
    with pytest.raises(KeyboardInterrupt):
        list(batches)
    with pytest.raises(jdl.DataLoaderError, match="before its last row"):
        list(batches)
