"""A field has the same names wherever an option names one."""

import io
import wave
from collections import namedtuple

import jax
import numpy as np
import pytest
from PIL import Image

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


def test_host_fields(naming):
    make, name, get = naming
    batch = next(jdl.DataLoader(rows_of(make, ["a", "b"]), batch_size=2, sharding=jax.devices()[0], host_fields=name))
    assert (
        get(batch).tolist() == ["a", "b"] and sum(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(batch)) == 1
    )


def test_sharding_by_field(naming):
    make, name, get = naming
    by_width = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "width"), jax.P(None, "width"))
    batch = next(jdl.DataLoader(rows_of(make, [np.arange(jax.device_count())]), sharding={name: by_width}))
    assert get(batch).sharding == by_width and sum(leaf.is_fully_replicated for leaf in jax.tree.leaves(batch)) == 1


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


def test_select(naming):
    make, name, _ = naming
    for source in [rows_of(make, [3, 4]), jdl.as_source(make(np.array([3, 4]), np.zeros(2)))]:
        assert [leaf.tolist() for leaf in jax.tree.leaves(source.select(name)[:])] == [[3, 4]]


def test_groups_and_stratify(naming):
    make, name, get = naming
    source = rows_of(make, [5, 5, 6, 6])
    assert get(source.windows(2, groups=name)[:]).tolist() == [[5, 5], [6, 6]]
    for option, expected in [("groups", [[5, 5], [6, 6]]), ("stratify", [[5, 6], [5, 6]])]:
        parts = jdl.random_split(source, [0.5, 0.5], **{option: name})
        assert sorted(sorted(get(part[:]).tolist()) for part in parts) == expected


def test_decode_images(naming):
    make, name, get = naming
    Image.new("RGB", (4, 4), (9, 9, 9)).save(file := io.BytesIO(), "PNG")
    images = get(rows_of(make, [file.getvalue()]).map(jdl.decode_images(2, field=name))[:])
    assert np.array_equal(images, np.full((1, 2, 2, 3), 9))


def wav_of(samples):
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(np.int16(np.multiply(samples, 2**15)).tobytes())
    return file.getvalue()


def test_decode_audio(naming):
    make, name, get = naming
    assert get(rows_of(make, [wav_of([0.5] * 3)]).map(jdl.decode_audio(8000, field=name))[:]).tolist() == [[0.5] * 3]


def test_decode_audio_takes_the_same_stretch_of_several_fields():
    rows = [{"noisy": wav_of([0, 0.5, 0.25]), "target": {"clean": wav_of([0, -0.5])}, "start": 1 / 8000}]
    step = jdl.decode_audio(8000, field=["noisy", "target/clean"], start_field="start")
    pairs = jdl.as_source(rows).map(step)
    assert pairs[0]["noisy"].tolist() == [0.5, 0.25] and pairs[:]["target"]["clean"].tolist() == [[-0.5]]
    assert [pairs.row_lengths(field).tolist() for field in ["noisy", "target/clean"]] == [[2], [1]]
    assert pairs.select("noisy")[0]["noisy"].tolist() == [0.5, 0.25]
    with pytest.raises(jdl.ConfigurationError, match="at least one field"):
        jdl.decode_audio(8000, field=[])


def test_a_list_names_several_fields():
    data = {"a": {"x": np.arange(8.0) % 2, "y": np.arange(8.0) // 4}, "z": np.arange(8.0)}
    negated = jdl.Transform(field=["a/x", "z"]).add(np.negative)(data)
    assert [leaf.sum() for leaf in jax.tree.leaves(negated)] == [-4, 4, -28]
    scaled = jdl.standardize(jdl.statistics(data), ["a/x", "z"])(data)
    assert [leaf.mean() for leaf in jax.tree.leaves(scaled)] == pytest.approx([0, 0.5, 0])
    for part in jdl.random_split(data, [0.5, 0.5], stratify=["a/x", "a/y"]):
        assert sorted((row["a"]["x"], row["a"]["y"]) for row in part) == [(0, 0), (0, 1), (1, 0), (1, 1)]
