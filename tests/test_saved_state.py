"""States that earlier releases saved must go on with the same rows. Never regenerate a sample: add a version."""

import json
from pathlib import Path

import numpy as np
import pytest

import jax_dataloader as jdl

SAMPLES = Path(__file__).parent / "samples" / "state-v1.json"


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
@pytest.mark.parametrize(("name", "sample"), json.loads(SAMPLES.read_text()).items())
def test_version_1_goes_on_with_the_same_rows(name, sample):
    loader = build(name)
    loader.set_state(sample["state"])
    assert [next(loader).tolist() for _ in sample["batches"]] == sample["batches"]
