"""States that earlier releases saved must go on with the same rows. Never regenerate a sample: add a version."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import jax_dataloader as jdl

SAMPLES = Path(__file__).parent / "samples"


class Virtual(jdl.Dataset):
    batched = True

    def __len__(self):
        return 10**10

    def __getitem__(self, index):
        return index


class Stream:
    def __iter__(self):
        return iter(range(100))


def build(name):
    dataset, options = {
        "small": lambda: (np.arange(100), {}),
        "medium": lambda: (np.arange(1000), {}),
        "large": lambda: (np.arange(60_000), {}),
        "huge": lambda: (Virtual(), {}),
        "rows": lambda: (list(range(300)), {}),
        "weighted": lambda: (np.arange(100), {"weights": np.arange(100) % 7}),
        "split": lambda: (jdl.random_split(np.arange(500), [0.5, 0.5], seed=1)[0], {}),
        "mixed": lambda: (jdl.MixedDataset([np.arange(300), np.arange(-7, 0), np.arange(900, 950)], [5, 2, 3]), {}),
        "stream": lambda: (Stream(), {"shuffle_buffer": 10}),
        "sampler": lambda: (np.arange(100), {"sampler": range(99, 0, -1), "shuffle": False}),
    }[name]()
    return jdl.DataLoader(dataset, **{"batch_size": 8, "shuffle": True, "seed": 2**40 + 3} | options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("name", "sample"), json.loads((SAMPLES / "state-v1.json").read_text()).items())
def test_version_1_goes_on_with_the_same_rows(name, sample):
    loader = build(name)
    loader.set_state(sample["state"])
    assert [next(loader).tolist() for _ in sample["batches"]] == sample["batches"]


def test_a_state_under_a_schedule_goes_on_with_the_same_batches():
    sample = json.loads((SAMPLES / "state-v1-schedule.json").read_text())
    loader = jdl.DataLoader(np.arange(10), batch_size={0: 2, 11: 3}, shuffle=True, seed=5)
    loader.set_state(sample["state"])
    assert [batch.tolist() for batch in loader.repeat(6)] == sample["batches"]


def test_a_state_with_a_history_finds_its_steps_and_checks_its_values():
    sample = json.loads((SAMPLES / "state-v1-history.json").read_text())
    loader = jdl.DataLoader(np.arange(20), batch_size=3, shuffle=True, seed=5)
    loader.set_state(sample["state"])
    assert [loader.batch_at(step).tolist() for step in range(2, 10)] == sample["steps 2 to 9"]
    assert [batch.tolist() for batch in loader.repeat(6)] == sample["batches"]
    with pytest.raises(ValueError, match="before the resume"):
        loader.batch_at(1)
    with pytest.raises(ValueError, match="had other rows"):
        jdl.DataLoader(np.arange(20)[::-1], batch_size=3, shuffle=True, seed=5).set_state(sample["state"])


class Noisy(jdl.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index, rng):
        return index, rng.integers(1000)


def build_with_fields(name, folder):
    """Loaders whose batches have several fields, random numbers or files behind them."""
    options = {"batch_size": 4, "shuffle": True, "seed": 11}
    rows = [{"a": row, "b": row % 5, "label": "xyz"[row % 3]} for row in range(30)]
    if name == "csv":
        (folder / "rows.csv").write_text("a,b,label\n" + "".join("{a},{b},{label}\n".format(**row) for row in rows))
        return jdl.CSVLoader(folder / "rows.csv", "label", **options)
    if name == "json":
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return jdl.JSONLoader(folder / "rows.jsonl", ["a", "b"], "label", **options)
    if name == "images":
        for row in rows:
            (folder / row["label"]).mkdir(exist_ok=True)
            pixels = np.arange(48, dtype=np.uint8).reshape(4, 4, 3) * 4 + row["a"]
            Image.fromarray(pixels).save(folder / row["label"] / f"{row['a']}.bmp")
        return jdl.ImageLoader(folder, (1, 2), normalize=False, augment=True, **options)
    packed = jdl.PackedDataset([list(range(n, n + n % 7 + 1)) for n in range(60)], 6, 99, seed=3)
    dataset = {
        "packed": packed,
        "mixed packs": jdl.MixedDataset([packed, jdl.PackedDataset([[7] * 9, [8]], 6, 99, seed=3)], [3, 1]),
        "random": Noisy(),
        "random subset": jdl.Subset(jdl.ConcatDataset([Noisy(), Noisy()]), np.arange(79, 10, -2)),
    }[name]
    return jdl.DataLoader(dataset, **options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("name", "sample"), json.loads((SAMPLES / "state-v1-fields.json").read_text()).items())
def test_version_1_goes_on_with_the_same_values(name, sample, tmp_path):
    loader = build_with_fields(name, tmp_path)
    loader.set_state(sample["state"])
    found = [[leaf.tolist() for leaf in jax.tree.leaves(next(loader))] for _ in sample["batches"]]
    assert found == sample["batches"]
