"""States that earlier releases saved of a pipeline must go on with the same elements."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import jax_dataloader as jdl
from jax_dataloader.pipeline import Dataset


def loader():
    return jdl.DataLoader(np.arange(20), batch_size=4, shuffle=True, seed=5)


CHAINS = {
    "slices": lambda: Dataset.from_pytree_slices(np.arange(10)).shuffle(4, seed=1).repeat().batch(3).prefetch(2),
    "sequence": lambda: Dataset(range(99)).filter(lambda number: number % 3).skip(2).batch(4).unbatch().enumerate(),
    "loader": lambda: Dataset(loader()).repeat().prefetch(4),
    "replayed loader": lambda: Dataset(loader()).repeat().fmap(lambda next_fn: lambda: next_fn() + next_fn()),
    "generator": lambda: Dataset(number**2 for number in range(99)).as_jit_compatible().batch(2).jit(),
}
SAMPLE = Path(__file__).parent / "samples" / "pipeline-state-v1.json"  # Never regenerate it: add a version


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", CHAINS)
def test_version_1_goes_on_with_the_same_elements(name):
    sample, dataset = json.loads(SAMPLE.read_text())[name], CHAINS[name]()
    dataset.set_state(sample["state"])
    found = [[np.asarray(leaf).tolist() for leaf in jax.tree.leaves(next(dataset))] for _ in sample["elements"]]
    assert found == sample["elements"]
