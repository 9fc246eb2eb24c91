"""Views keep a shuffle in blocks on its hosts, and states of the newer orders go on with the same rows."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import jax_dataloader as jdl

BLOCK = 40


class Stored(jdl.Source):
    """The numbers from `first`, in blocks. As `ragged`, each is repeated 1 to 9 times."""

    def __init__(self, count, first=0, ragged=False):
        self.count, self.first, self.ragged = count, first, ragged

    def __len__(self):
        return self.count

    def read_batch(self, ids, context):
        return ids + self.first

    def read_rows(self, ids, context):
        numbers = self.read_batch(ids, context)
        return list(map(np.full, self.row_lengths()[ids], numbers) if self.ragged else numbers)

    def row_lengths(self, field=None):
        return 1 + np.arange(self.count) ** 2 % 1009 % 9

    def row_blocks(self):
        return jdl.Blocks(np.append(np.arange(0, self.count, BLOCK), self.count), 2**20)

    def data_fingerprint(self):
        return {"first": self.first}


A, B, C = Stored(24_000), Stored(9_001, 10**6), Stored(16_000, 2 * 10**6)


@pytest.mark.parametrize(
    ("source", "buckets", "most"),
    [
        (A, None, 1.05),
        (A.filter(np.arange(24_000) % 3 > 0).map(np.negative, batched=True), None, 1.05),
        (jdl.random_split(A, [0.7, 0.3], seed=0)[0], None, 1.05),
        (jdl.ConcatDataset([A, jdl.Subset(B, np.arange(9_001)[::-2])]), None, 1.05),
        (jdl.MixedDataset([A, jdl.ConcatDataset([B, C])], [2, 1]), None, 1.05),
        (jdl.MixedDataset([A, B, C], {0: [5, 2, 3], 9_000: [2, 2, 5]}), None, 1.3),
        (Stored(24_000, ragged=True), jdl.Buckets(4), 1.15),
        (jdl.MixedDataset([Stored(16_000, ragged=True), Stored(9_001, 10**6, ragged=True)]), jdl.Buckets(4), 1.3),
    ],
    ids=["plain", "filter", "split", "concatenation", "mix", "schedule", "buckets", "buckets of a mix"],
)
def test_four_hosts_open_each_block_about_once(source, buckets, most):
    loader = jdl.DataLoader(source, batch_size=64, shuffle=True, pad_last=True, buckets=buckets)
    batches = [np.abs(batch.reshape(64, -1)[:, 0]) // BLOCK for batch, _ in loader]
    by_host = np.hstack([blocks.reshape(4, -1) for blocks in batches[:-1]])
    assert sum(len(np.unique(blocks)) for blocks in by_host) <= most * len(np.unique(by_host))


def build(name):
    ragged, buckets = Stored(70_000, ragged=True), jdl.Buckets([2, 5, 9], budget=20)
    source, options = {
        "blocks": (A, {}),
        "blocks of a split": (jdl.random_split(B, [0.5, 0.5], seed=1)[0], {"shuffle_lanes": 3}),
        "mix of blocks": (jdl.MixedDataset({"a": A, "b": B, "c": np.arange(-5, 0)}, {0: [3, 1, 1], 26: [1, 2, 1]}), {}),
        "buckets": (ragged, {"buckets": buckets, "shuffle": "full"}),
        "buckets of blocks": (ragged, {"buckets": buckets}),
    }[name]
    return jdl.DataLoader(source, **{"batch_size": 8, "shuffle": True, "seed": 2**40 + 3} | options)


# Never regenerate a sample: add a version.
SAMPLES = json.loads((Path(__file__).parent / "samples" / "state-v1-orders.json").read_text())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("name", "sample"), SAMPLES.items(), ids=list(SAMPLES))
def test_a_saved_state_goes_on_with_the_same_rows(name, sample):
    loader = build(name)
    loader.set_state(sample["state"])
    assert [[leaf.tolist() for leaf in jax.tree.leaves(next(loader))] for _ in sample["batches"]] == sample["batches"]
