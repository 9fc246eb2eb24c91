"""The same small programs through PyTorch's DataLoader and ours."""

import collections
import math

import jax
import numpy as np
import pytest
import torch
from torch.utils import data

import jax_dataloader as jdl

Pair = collections.namedtuple("Pair", ["x", "y"])


class Made(data.Dataset):
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return 7

    def __getitem__(self, key):
        return self.make(key)


class Together(Made):
    def __getitems__(self, keys):
        return [key * 10 for key in keys]


def values(batches):
    """Plain lists of each field, whatever the type of array or container."""
    return [[np.asarray(leaf).tolist() for leaf in jax.tree.leaves(batch)] for batch in batches]


PROGRAMS = {
    "tensors": (data.TensorDataset(torch.arange(14.0).view(7, 2), torch.arange(7)), {"batch_size": 3}),
    "drop_last": (Made(int), {"batch_size": 3, "drop_last": True}),
    "dict rows": (Made(lambda row: {"b": torch.ones(2) * row, "a": row / 2}), {"batch_size": 4}),
    "named tuples": (Made(lambda row: Pair(np.full(2, row), row > 2)), {"batch_size": 4}),
    "__getitems__": (Together(int), {"batch_size": 3}),
    "shuffle=None": (Made(int), {"batch_size": 3, "shuffle": None}),
    "batch_size=None": (Made(lambda row: (torch.ones(row), row)), {"batch_size": None}),
    "batch_size=None, converted": (Made(int), {"batch_size": None, "collate_fn": lambda row: row + 1}),
    "lists as keys": (Made(torch.tensor), {"batch_size": None, "sampler": data.BatchSampler(range(7), 3, False)}),
    "words as keys": (Made(len), {"batch_size": 2, "sampler": ["a", "three", "to"]}),
    "pairs as keys": (Made(sum), {"batch_sampler": [[(1, 2), (3, 4)], [(5, 6)]]}),
    "keys past the end": (Made(int), {"batch_size": 2, "sampler": [100, 3, 50]}),
    "a tensor as sampler": (Made(int), {"batch_size": 2, "sampler": torch.tensor([4, 4, 1])}),
    "collate_fn": (Made(torch.ones), {"batch_size": 3, "collate_fn": torch.cat}),
    "subset of a join": (
        data.Subset(data.ConcatDataset([Made(int), Made(np.negative)]), [9, 2, 13]),
        {"batch_size": 2},
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_same_batches(name):
    dataset, options = PROGRAMS[name]
    theirs, ours = data.DataLoader(dataset, **options), jdl.DataLoader(dataset, backend="pytorch", **options)
    assert values(ours) == values(theirs) and len(ours) == len(theirs)


def test_get_worker_info_answers_in_a_process():
    def start(number):
        data.get_worker_info().dataset.started = number

    def describe(row):
        info = data.get_worker_info()
        return info.num_workers, info.dataset.started == info.id

    with jdl.DataLoader(Made(describe), batch_size=7, num_workers=1, worker_init_fn=start) as loader:
        assert values(loader) == [[[1] * 7, [True] * 7]]
    assert data.get_worker_info() is None


def test_a_stream_that_worker_init_fn_sets_up_gives_every_row():
    class Span(data.IterableDataset):
        start = end = 0

        def __iter__(self):
            assert data.get_worker_info() is not None
            return iter(range(self.start, self.end))

    def split(number):
        info = data.get_worker_info()
        share = math.ceil(9 / info.num_workers)
        info.dataset.start, info.dataset.end = number * share, min((number + 1) * share, 9)

    with jdl.DataLoader(Span(), batch_size=4, num_workers=2, worker_init_fn=split) as loader:
        assert np.concatenate(list(loader)).tolist() == list(range(9))
    assert data.get_worker_info() is None
