"""Random datasets, views, options and chains of resumes, against a model in plain Python. Seeded.

The model holds a dataset as a list. From the package it takes only the order in which bare row numbers come.
"""

import itertools
import json
import random
from collections import Counter

import numpy as np
import pytest

import jax_dataloader as jdl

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


def random_source(rng, stream):
    """A source of distinct numbers, and the list that it stands for."""
    values = list(range(1, rng.randint(2, 200 if rng.random() < 0.2 else 30)))
    source = jdl.as_source((Replayable if stream else rng.choice([np.array, list, Listed]))(values))
    for _ in range(rng.randint(0, 3)):
        view, step = (
            rng.choice(["map", "batched", "filter"] + ["subset", "concat", "zip"] * (not stream)),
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
def test_any_chain_of_resumes_gives_the_models_rows(kind):
    rng = random.Random(kind)
    for trial in range(25):
        source, values = random_source(rng, "stream" in kind)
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
    with pytest.warns(UserWarning, match="goes on where it stopped"):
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
