"""A field has the same names wherever an option names one."""

from collections import namedtuple

import numpy as np
import pytest

import jax_dataloader as jdl

Pair = namedtuple("Pair", "other x")

# How a row holds its field `x`, what the user calls it, and how to get it back out.
NAMES = {
    "key": (lambda x, other: {"x": x, "other": other}, "x", lambda row: row["x"]),
    "position": (lambda x, other: (other, x), 1, lambda row: row[1]),
    "position from the end": (lambda x, other: (other, x), -1, lambda row: row[1]),
    "named tuple": (lambda x, other: Pair(other, x), "x", lambda row: row[1]),
    "path": (lambda x, other: {"a": {"x": x}, "b": {"x": other}}, "a/x", lambda row: row["a"]["x"]),
    "path with a position": (lambda x, other: (other, {"x": x}), "1/x", lambda row: row[1]["x"]),
    "key as written": (lambda x, other: {"a/x": x, "a": {"x": other}}, "a/x", lambda row: row["a/x"]),
}


@pytest.fixture(params=NAMES.values(), ids=NAMES)
def naming(request):
    return request.param


def rows_of(make, values):
    return jdl.as_source(range(len(values))).map(lambda number: make(values[number], np.float32([number, 9])))


def test_transform(naming):
    make, name, get = naming
    batch = make(np.array([1, 0]), np.zeros(2))
    assert get(jdl.Transform(field=name).add(np.negative)(batch)).tolist() == [-1, 0]
    assert get(jdl.one_hot(2, label_field=name)(batch)).tolist() == [[0, 1], [1, 0]]


def test_pad_and_buckets(naming):
    make, name, get = naming
    source, padded = rows_of(make, [np.array([1]), np.array([2, 3])]), [[1, 7, 7], [2, 3, 7]]
    assert get(source.map(jdl.pad({name: 3}, value={name: 7}))[:]).tolist() == padded
    buckets = jdl.Buckets([3], field=name, value={name: 7})
    assert get(next(iter(jdl.DataLoader(source, batch_size=2, drop_last=True, buckets=buckets)))).tolist() == padded


def test_statistics_and_standardize(naming):
    make, name, get = naming
    source = rows_of(make, [1.0, 5.0])
    stats = jdl.statistics(source)
    assert get(stats)["mean"] == 3 and get(source.map(jdl.standardize(stats, name))[:]).tolist() == [-1, 1]
