"""One host of a `jax.distributed` cluster: `python buckets_program.py FOLDER PORT HOSTS INDEX`.

It runs bucketed loaders on 4 CPU devices spread over the hosts, and writes the rows that its own devices received for
test_bucket_hosts.py to judge. Two hosts also go on from the states that four have saved.
"""

import json
import os
import sys
import threading
from pathlib import Path

import jax
import numpy as np

import jax_dataloader as jdl

FOLDER, PORT, HOSTS, INDEX = Path(sys.argv[1]), *map(int, sys.argv[2:5])
SAVED_AT = 5

# Standard input closes when the test run ends, however it ends.
threading.Thread(target=lambda: os.read(0, 1) or os._exit(1), daemon=True).start()
jax.config.update("jax_num_cpu_devices", 4 // HOSTS)
address = f"127.0.0.1:{PORT}"
jax.distributed.initialize(
    address, HOSTS, INDEX, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
MESH = jax.sharding.Mesh(np.array(jax.devices()), ("data",))


def pair(row, rng):
    if row == 13:
        raise ValueError("A bad row")
    return {"row": row, "tokens": rng.integers(1, 99, 1 + row * 7 % 30), "target": np.full(1 + row % 11, row)}


def build(name):
    pairs, table = jdl.as_source(range(60)).map(pair), jdl.ParquetDataset(FOLDER / "rows.parquet")
    source, options = {
        "mapped": (pairs, {"on_error": "skip"}),
        "weighted": (pairs, {"weights": np.arange(60) % 13, "drop_last": True}),
        "parquet": (table, {}),
        "mix": (jdl.MixedDataset([table, jdl.Subset(table, range(30))], [3, 1]), {}),
    }[name]
    buckets = jdl.Buckets(3, budget=160, field="tokens", multiple_of=4)
    return jdl.DataLoader(source, shuffle=True, seed=3, sharding=MESH, buckets=buckets, **options)


def own_rows(item):
    shards = [sorted(leaf.addressable_shards, key=lambda shard: shard.device.id) for leaf in jax.tree.leaves(item)]
    return [np.concatenate([shard.data for shard in field]).tolist() for field in shards]


report = {}
for name in ["mapped", "weighted", "parquet", "mix"]:
    loader = build(name)
    count, steps = len(loader), list(map(own_rows, loader.repeat(SAVED_AT)))
    report[name] = {"state": loader.get_state(), "len": count, "shapes": loader.shapes}
    report[name]["steps"] = steps + list(map(own_rows, loader.repeat(count)))
    if HOSTS == 2:
        loader = build(name)
        loader.set_state(json.loads((FOLDER / "4-0.json").read_text())[name]["state"])
        report[name]["resumed"] = list(map(own_rows, loader.repeat(count)))


def predictions(sharding, buckets):
    """Each id with its prediction, from a run that resumes after two steps. A prediction is the sum of a row."""
    rows = [{"id": f"q{row}", "tokens": np.full(1 + row * 7 % 30, row)} for row in range(45)]
    source = jdl.as_source(rows).with_row_numbers()
    options = {"buckets": jdl.Buckets([8, 32], field="tokens")} if buckets else {"pad_last": True}
    options |= {"batch_size": 8, "shuffle": True, "seed": 3, "sharding": sharding, "host_fields": ["id", "row"]}
    first, second = (jdl.DataLoader(source if buckets else source.map(jdl.pad(32)), **options) for _ in range(2))
    items = list(first.repeat(2))
    second.set_state(first.get_state())
    found, everywhere = [], jax.NamedSharding(MESH, jax.P())
    for batch, mask in [*items, *second]:
        real, tokens = jdl.local_rows((mask, batch["tokens"]))
        sums = second.local_rows(jax.jit(lambda tokens: tokens.sum(1), out_shardings=everywhere)(batch["tokens"]))
        assert np.array_equal(tokens[:, 0], batch["row"]) and len(sums) == len(real) == len(batch["id"])
        found += zip(batch["id"][real].tolist(), sums[real].tolist(), strict=True)
    return found


GRID = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("data", "model"))
BY_ROW, BY_BOTH = (jax.NamedSharding(GRID, spec) for spec in [jax.P("data"), jax.P("data", "model")])
report["predictions"] = {
    "buckets": predictions(MESH, buckets=True),
    "padded": predictions(MESH, buckets=False),
    "model axis": predictions(BY_ROW, buckets=True),
    "by field": predictions({"tokens": BY_BOTH}, buckets=False),
}
try:  # The first batch is alike on all hosts, and only a later one is not
    rows = [np.ones(2)] * 4 + [np.ones(5)] * 4
    next(jdl.DataLoader(rows, batch_size=4, sharding=MESH, buckets=jdl.Buckets([2, 8 + INDEX])))
except jdl.ConfigurationError as error:
    report["other widths"] = str(error)
(FOLDER / f"{HOSTS}-{INDEX}.json").write_text(json.dumps(report))
