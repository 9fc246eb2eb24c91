"""`pad` and `Buckets` over every kind of source, and with the options that every loader has."""

import json

import datasets
import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset

import jax_dataloader as jdl

LENGTHS = np.random.default_rng(0).integers(0, 40, 120)
ROWS = [{"row": row, "tokens": [row + 1] * length} for row, length in enumerate(LENGTHS.tolist())]
TABLE = pa.Table.from_pylist(ROWS)


def from_parquet(folder):
    pq.write_table(TABLE, folder / "rows.parquet", row_group_size=16)
    return jdl.ParquetDataset(folder / "rows.parquet")


def from_tar(folder):
    with webdataset.TarWriter(f"{folder}/rows.tar") as writer:
        for row in ROWS:
            writer.write({"__key__": str(row["row"]), "cls": row["row"], "npy": np.array(row["tokens"], int)})
    shards = jdl.TarDataset(folder / "rows.tar", block_size=40_000)
    return shards.map(lambda sample: {"row": sample["cls"], "tokens": sample["npy"]})


SOURCES = {
    "list": lambda _: ROWS,
    "arrow": lambda _: pa.concat_tables([TABLE[:50], TABLE[50:]]),
    "pandas": lambda _: pd.DataFrame(ROWS),
    "hugging face": lambda _: datasets.Dataset(TABLE).shuffle(0).sort("row"),
    "transformed": lambda _: datasets.Dataset(TABLE).with_transform(dict),
    "zip": lambda _: jdl.ZipDataset({"row": np.arange(120), "tokens": [np.array(row["tokens"], int) for row in ROWS]}),
    "concatenation": lambda folder: jdl.ConcatDataset([jdl.Subset(from_parquet(folder), range(70)), ROWS[70:]]),
    "parquet": from_parquet,
    "tar": from_tar,
}


def build(source=TABLE, budget=160, **options):
    buckets = jdl.Buckets(4, budget=budget, multiple_of=2, value=-1)
    return jdl.DataLoader(source, **{"buckets": buckets, "shuffle": True, "seed": 1} | options)


def plain(items):
    return [jax.tree.map(lambda leaf: leaf.tolist(), item) for item in items]


def real_rows(items, value=-1):
    """The numbers of the rows that the masks count. Every row, filler too, must be whole and rightly padded."""
    found = []
    for batch, mask in plain(items):
        for row, tokens, length in zip(batch["row"], batch["tokens"], batch["tokens_length"], strict=True):
            assert tokens == ROWS[row]["tokens"] + [value] * (len(tokens) - length)
        found += np.compress(mask, batch["row"]).tolist()
    return found


@pytest.mark.parametrize("name", SOURCES)
def test_each_row_comes_once_from_any_source(name, tmp_path):
    source = SOURCES[name](tmp_path)
    loader = build(source)
    items = list(loader)
    assert len(items) == len(loader) and {batch["tokens"].shape for batch, _ in items} == set(loader.shapes)
    assert {batch["tokens"].dtype for batch, _ in items} == {np.dtype(int)} and loader.shapes == build().shapes
    assert sorted(seen := real_rows(items)) == [*range(120)] and real_rows(loader) != seen
    assert seen == [row for step in range(len(items)) for row in loader.indices_at(step)]

    padded = jdl.DataLoader(jdl.as_source(source).map(jdl.pad(39)), batch_size=50, pad_last=True)
    assert real_rows(padded, 0) == [*range(120)]
    with pytest.raises(jdl.ConfigurationError, match=r"pad\(width\).*buckets="):
        list(jdl.DataLoader(source, batch_size=50))


@pytest.mark.parametrize("name", ["list", "parquet"])
def test_a_chain_of_resumes_may_change_the_budget(name, tmp_path):
    source, rng, seen, state = SOURCES[name](tmp_path), np.random.default_rng(0), [], None
    while state is None or not state["epoch"]:
        loader = build(source, int(rng.integers(80, 400)))
        if state is not None:
            loader.set_state(state)
        seen += real_rows([next(loader)])
        state = json.loads(json.dumps(loader.get_state()))
    assert sorted(seen) == [*range(120)]


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 2},
        {"num_workers": 1, "worker_type": "process", "on_error": "skip"},
        {"memory_limit": "1MB", "timeout": 100, "progress": True, "pad_last": True, "dataset_id": "rows"},
        {"sharding": jax.sharding.Mesh(np.array(jax.devices()[:2]), ("data",))},
        {"transform": dict},
        {"transform": jdl.Transform(field="tokens").add(lambda tokens: tokens * 1)},
        {"collate_fn": lambda rows: {key: np.stack([row[key] for row in rows]) for key in rows[0]}},
    ],
    ids=lambda options: "-".join(options),
)
def test_these_options_change_no_batch(options):
    usual = build()
    with build(**options) as loader:
        assert plain(loader.repeat(len(loader) + 3)) == plain([*usual, *usual])[: len(loader) + 3]


def test_weights_and_mixes_draw_the_rows_that_they_draw_without_buckets():
    mix = jdl.MixedDataset({"a": TABLE[:100], "b": jdl.as_source(ROWS[100:]).map(dict)}, {0: [1, 0], 30: [1, 1]})
    for source, options in [(TABLE, {"weights": np.arange(120) % 3}), (mix, {})]:
        loader = build(source, **options)
        usual = jdl.DataLoader(jdl.as_source(source).select("row"), shuffle=True, seed=1, batch_size=7, **options)
        for _ in range(2):
            steps, items = len(loader), list(loader)
            assert sorted(real_rows(items)) == sorted(row for batch in usual for row in batch["row"])
            assert len(items) == steps


def test_a_repeated_row_gets_other_random_numbers():
    noisy = jdl.as_source(ROWS).map(lambda row, rng: row | {"noise": rng.random()})
    items = build(noisy, weights=np.arange(120) < 3)
    assert len({noise for batch, mask in items for noise in batch["noise"][mask]}) == 120


@pytest.mark.filterwarnings("ignore:Skipping bad rows")
def test_a_whole_bad_block_is_skipped(tmp_path):
    source = from_parquet(tmp_path).map(lambda row: row if row["row"] // 16 != 2 else 1 / 0)
    loader = build(source, on_error="skip")
    assert sorted(real_rows(loader)) == [*range(32), *range(48, 120)] and len(loader.skipped) == 16
    with pytest.raises(ZeroDivisionError):
        list(build(source))


@pytest.mark.parametrize(("too_long", "fate"), [("drop", "dropped"), ("truncate", "truncated")])
def test_rows_that_are_too_long_are_counted(too_long, fate):
    count = (LENGTHS > 30).sum()
    with pytest.warns(UserWarning, match=f"{count} of 120 rows are longer than 30 and will be {fate}"):
        loader = build(buckets=jdl.Buckets([10, 30], too_long=too_long), batch_size=8)
    lengths = sorted(length for batch, mask in loader for length in batch["tokens_length"][mask])
    assert lengths == sorted(LENGTHS[LENGTHS <= 30] if too_long == "drop" else LENGTHS.clip(max=30))
    assert loader.stats()[f"rows_{fate}"] == count


def test_what_cannot_work_is_refused_by_name():
    for message, attempt in {
        "scan.*buckets": lambda: build().scan(lambda carry, _: (carry, None), 0),
        "buckets needs random access": lambda: next(build(iter(ROWS))),
        "sampler conflicts with buckets": lambda: build(sampler=[0], shuffle=False),
        "batch_sampler conflicts with buckets": lambda: build(batch_sampler=[[0]], shuffle=False),
        "buckets needs batches": lambda: build(batch_size=None),
        "buckets is 'absent' in the state": lambda: build().set_state(build(buckets=None).get_state()),
    }.items():
        with pytest.raises(jdl.ConfigurationError, match=message):
            attempt()


def test_pad_works_on_a_stream_and_in_scan():
    streamed, stored = (jdl.as_source(rows).map(jdl.pad(39)) for rows in [iter(ROWS), TABLE])
    assert real_rows(jdl.DataLoader(streamed, batch_size=7, pad_last=True), 0) == [*range(120)]
    total, _ = jdl.DataLoader(stored, batch_size=8).scan(lambda total, batch: (total + batch["tokens"].sum(), None), 0)
    assert total == sum(sum(row["tokens"]) for row in ROWS)
