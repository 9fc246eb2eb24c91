"""One host of a `jax.distributed` cluster: `python hosts_program.py FOLDER PORT HOSTS INDEX`.

It runs every case on 8 CPU devices spread over the hosts, and pickles what its own devices received for
test_hosts.py to judge. Four hosts end with one of them killed. Two hosts resume from that run's checkpoint, and end
with one of them past `max_errors`.
"""

import itertools
import json
import os
import pickle
import resource
import signal
import sys
import threading
import traceback
import warnings
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pyarrow as pa
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_dataloader import ConcatDataset, MixedDataset, ParquetDataset, Subset, TarDataset
from jax_dataloader.engine import hosts
from jax_dataloader.exceptions import DataLoaderError, RecordError
from jax_dataloader.loaders.jax import DataLoaderJAX
from jax_dataloader.sharding import (
    GrainArrayRecordsDataConfig,
    HFHubDataConfig,
    MultiHostDataLoadIterator,
    SyntheticDataConfig,
    TokenFilesDataConfig,
    create_data_iterator,
    create_mixed_data_iterator,
    get_process_loading_data,
)
from jax_dataloader.source import Dataset
from tools.shard_server import ShardServer

FOLDER, PORT, HOSTS, INDEX = Path(sys.argv[1]), *map(int, sys.argv[2:5])
SAVED_AT, KILLED_AT = 5, 7

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # jax.distributed ends a host by aborting it
# Standard input closes when the test run ends, however it ends.
threading.Thread(target=lambda: os.read(0, 1) or os._exit(1), daemon=True).start()

jax.config.update("jax_num_cpu_devices", 8 // HOSTS)
address = f"127.0.0.1:{PORT}"
jax.distributed.initialize(
    address,
    HOSTS,
    INDEX,
    coordinator_bind_address=address,
    cluster_detection_method="deactivate",
    heartbeat_timeout_seconds=16,  # How long the others take to notice a killed host
    shutdown_timeout_seconds=3,  # How long a failed host waits before it takes the others down
)
DEVICES = np.array(jax.devices())
MESH = Mesh(DEVICES, ("data",))
GRID = Mesh(DEVICES.reshape(2, 4), ("data", "model"))
ONE_EACH = Mesh(DEVICES[:: 8 // HOSTS], ("data",))
LAYOUTS = {
    "rows": MESH,
    "replicas": NamedSharding(GRID, P("data")),
    "across": NamedSharding(GRID, P("model")),
    "sequence": NamedSharding(jax.make_mesh((2, 4), ("data", "model"), devices=DEVICES), P("data", "model")),
    "scrambled": Mesh(DEVICES[[5, 0, 7, 2, 1, 6, 3, 4]], ("data",)),
    "replicated": NamedSharding(MESH, P()),
}
cases = {}


def case(function):
    cases[function.__name__] = function
    return function


@jax.jit
def totals(item):
    return [leaf.sum() for leaf in jax.tree.leaves(item)]


def received(items):
    """For each step and field: the global shape, this host's shards, and a jitted sum over the global array."""
    return [
        [
            (leaf.shape, [(shard.index, np.array(shard.data)) for shard in leaf.addressable_shards], total.item())
            for leaf, total in zip(jax.tree.leaves(item), totals(item), strict=True)
        ]
        for item in items
    ]


def refusal(work):
    try:
        work()
    except DataLoaderError as error:
        return str(error)


def report(name, value):
    path = FOLDER / f"{HOSTS}-{INDEX}-{name}"
    path.with_suffix(".partial").write_bytes(pickle.dumps(value))
    path.with_suffix(".partial").rename(path.with_suffix(".pickle"))


class Logged(Dataset):
    """Row n is eight numbers from 8n on. Remembers which rows were read."""

    batched = True

    def __init__(self):
        self.read = []

    def __len__(self):
        return 32

    def __getitem__(self, index):
        self.read += index.tolist()
        return index[:, None] * 8 + np.arange(8), index


class Flawed(Dataset):
    batched = False

    def __init__(self, bad):
        self.bad = bad

    def __len__(self):
        return 64

    def __getitem__(self, index):
        if index in self.bad:
            raise RecordError("unreadable", row=index)
        return index


@case
def layouts():
    results = {}
    for name, sharding in LAYOUTS.items():
        dataset = Logged()
        loader = DataLoaderJAX(dataset, 16, shuffle=True, sharding=sharding, dataset_id="logged")
        first = received(loader)
        dataset.read.clear()
        results[name] = {"steps": first + received(loader), "read": sorted(dataset.read)}
    return results


@case
def five_rows():
    return received(DataLoaderJAX(np.arange(1, 6), 4, pad_last=True, sharding=ONE_EACH))


@case
def batch_schedule():
    """Nine steps through three epochs and three batch sizes, with a resume after the fourth."""
    first, second = (
        DataLoaderJAX(np.arange(40), {0: 8, 2: 16, 6: 24}, shuffle=True, pad_last=True, sharding=MESH) for _ in range(2)
    )
    steps = received(first.repeat(4))
    second.set_state(json.loads(json.dumps(first.get_state())))
    return steps + received(second.repeat(5))


@case
def one_row_over():
    rows = np.arange(4097)
    return {
        "padded": received(DataLoaderJAX(rows, 1024, shuffle=True, pad_last=True, sharding=MESH)),
        "dropped": received(DataLoaderJAX(rows, 1024, shuffle=True, drop_last=True, sharding=MESH)),
        "neither": refusal(lambda: next(DataLoaderJAX(rows, 1024, sharding=MESH))),
    }


@case
def disagreement():
    last = INDEX == HOSTS - 1

    def start(rows=32, batch_size=16, epoch=0, **options):
        loader = DataLoaderJAX(np.arange(rows), batch_size, shuffle=True, sharding=MESH, **options)
        loader.set_epoch(epoch)
        next(loader)

    return {
        "seed": refusal(lambda: start(seed=int(last))),
        "rows": refusal(lambda: start(rows=32 + 16 * last)),
        "batch_size": refusal(lambda: start(batch_size=16 + 16 * last)),
        "place": refusal(lambda: start(epoch=int(last))),
    }


@case
def not_ours():
    """Orders and shapes that the user's code decides. Each host must hear when they differ."""
    last, per_host = INDEX == HOSTS - 1, 8 // HOSTS

    def run(data, **options):
        return refusal(lambda: received(DataLoaderJAX(data, 8, sharding=MESH, **options)))

    def to_longest(rows):
        return np.array([np.pad(row, (0, max(map(len, rows)) - len(row))) for row in rows])

    def later_only(batch):
        return batch.astype(np.float32) if last and batch[0] >= 16 else batch

    uneven = pa.table({"x": [[0] * (1 + (row >= 16 - per_host)) for row in range(8, 16)]})
    results = {
        "shapes": run([np.ones(row + 1) for row in range(8)], collate_fn=to_longest),
        "later dtype": run(np.arange(24), transform=later_only),
        "sampler": run(np.arange(32 * HOSTS), sampler=range(INDEX, 32 * HOSTS, HOSTS)),
        "later sampler": run(np.arange(32), sampler=[*range(23), 23 + last]),
        "stream": run(iter(range(INDEX, 64, HOSTS)), drop_last=True),
        "shorter stream": run(iter(range(16 + 8 * last)), drop_last=True),
        "empty stream": run(iter(range(4 + 8 * last)), drop_last=True),
        "failure": run(Flawed({15})),
        "our shapes": run(uneven),
    }
    alike = DataLoaderJAX(np.arange(32), 8, sharding=MESH, sampler=range(31, -1, -1), transform=np.negative)
    return results | {"alike": received(alike.repeat(6))}


@case
def exchanges():
    """How often hosts talk in two epochs of a loader whose order and shapes are ours."""
    with mock.patch.object(hosts, "exchange", wraps=hosts.exchange) as exchange:
        received(DataLoaderJAX(np.arange(64), 8, shuffle=True, sharding=MESH).repeat(16))
    return exchange.call_count


@case
def some_hosts():
    """A mesh over the devices of the last half of the hosts, which must not wait for the others."""
    mesh, config = Mesh(DEVICES[4:], ("data",)), SyntheticDataConfig(global_batch_size=8, max_target_length=4)
    result = {"loading": [get_process_loading_data(config, some) for some in (MESH, mesh)]}
    if mesh.local_devices:
        return result | {"steps": received(DataLoaderJAX(np.arange(16), 8, shuffle=True, sharding=mesh))}
    return result | {"refusal": refusal(lambda: next(DataLoaderJAX(np.arange(16), 8, sharding=mesh)))}


@case
def stream():
    class Stream:
        def __iter__(self):
            return iter(range(21))

    return received(DataLoaderJAX(Stream(), 8, shuffle=True, shuffle_buffer=6, pad_last=True, sharding=MESH))


@case
def scan():
    loader = DataLoaderJAX(np.arange(40), 16, shuffle=True, pad_last=True, sharding=MESH)
    total, sums = loader.scan(lambda total, item: (total + (item[0] * item[1]).sum(), item[0].sum()), np.int32(0))
    return {"total": total.item(), "sums": sums.tolist(), "steps": received(loader.batch_at(step) for step in range(3))}


@case
def skipping():
    options = {"pad_last": True, "on_error": "skip", "num_workers": int(HOSTS == 2), "sharding": MESH}
    loader = DataLoaderJAX(Flawed({3, 40}), 16, shuffle=True, **options)
    return {"steps": received(loader), "skipped": [error.row for error in loader.skipped]}


@case
def csv():
    from jax_dataloader.loaders.tables import CSVLoader

    loader = CSVLoader(FOLDER / "table.csv", "label", batch_size=8, seed=1, pad_last=True, sharding=MESH)
    return received(loader)


@case
def images():
    from jax_dataloader.loaders.image import ImageLoader
    from jax_dataloader.transforms import Transform

    noise = Transform()
    noise.add_random(lambda image, key: image + jax.random.uniform(key, ()) / 1024)
    options = {"batch_size": 8, "num_workers": 2, "pad_last": True, "on_error": "skip", "sharding": MESH}
    return received(ImageLoader(FOLDER / "images", (4, 4), transform=noise, **options))


def text_config(name, **fields):
    ids = {"tokenize_data": False, "tokenizer_path": None, "eod_token_id": 1} if name != "words" else {}
    return GrainArrayRecordsDataConfig(
        data_path=FOLDER / name,
        global_batch_size=8,
        max_target_length=16,
        grain_packing=True,
        worker_count=HOSTS - 1,
        **{"tokenizer_path": FOLDER / "tokenizer"} | ids | fields,
    )


def mixture():
    configs = [text_config(name, shuffle_data=True, batch_rampup_factors={3: 2}) for name in ("words", "ids")]
    return create_mixed_data_iterator(configs, MESH, [3, 1])


@case
def text():
    shared = {
        name: value
        for name, value in vars(text_config("words")).items()
        if name in HFHubDataConfig.__dataclass_fields__
    }
    lines = HFHubDataConfig(hf_path=FOLDER / "lines", **shared | {"hf_cache_dir": FOLDER / f"hf-{HOSTS}"})
    return {
        "hugging face": received(create_data_iterator(lines, GRID)),
        "validation": received(create_data_iterator(text_config("words"), GRID)),
        "sequence": received(create_data_iterator(text_config("words"), GRID, sharding=LAYOUTS["sequence"])),
        "mixture": received(itertools.chain(*[mixture()] * 2)),
    }


@case
def schedule():
    """Four hosts take four steps, and two take the next four. One takes all eight."""
    sizes = {"global_batch_size": 8, "max_target_length": 4, "shuffle_data": True, "block_size": 64}
    configs = [TokenFilesDataConfig(name=name, data_path=FOLDER / f"{name}.npy", **sizes) for name in ("web", "code")]
    iterator, path = create_mixed_data_iterator(configs, MESH, {0: [3, 1], 6: [0, 1]}), FOLDER / "schedule.json"
    if HOSTS == 2:
        iterator.set_state(json.loads(path.read_text()))
    steps = received(iterator.repeat(8 if HOSTS == 1 else 4))
    if INDEX == 3:
        path.write_text(json.dumps(iterator.get_state()))
    return steps


@case
def foreign():
    """Batches that each host makes for itself. The first host has the fewest."""
    rows = 8 // HOSTS
    batches = [np.arange(rows) + INDEX * rows + 100 * step for step in range(3 + INDEX)]

    def failing():
        yield batches[0]
        if INDEX == HOSTS - 1:
            raise DataLoaderError("The last host's own error")
        yield batches[1]

    ragged = [batches[0], np.arange(rows * (1 + INDEX))]
    with jax.set_mesh(MESH), jax.transfer_guard("disallow"):
        hosts.agree(NamedSharding(MESH, P()), {"seed": 1})
    return {
        "no length": received(MultiHostDataLoadIterator(iter(batches), MESH, drop_last=True)),
        "lengths": received(MultiHostDataLoadIterator(batches, MESH, drop_last=True)),
        "one length": received(MultiHostDataLoadIterator(iter(batches) if INDEX else batches, MESH, drop_last=True)),
        "uneven": [
            refusal(lambda kind=kind: list(MultiHostDataLoadIterator(kind(batches), MESH))) for kind in [list, iter]
        ],
        "given": received(MultiHostDataLoadIterator(itertools.cycle(batches), MESH, 3)),
        "failing": refusal(lambda: list(MultiHostDataLoadIterator(failing(), MESH))),
        "ragged": refusal(lambda: list(MultiHostDataLoadIterator(ragged, MESH))),
    }


@case
def shards():
    """Each host has a server and a cache of its own, as a machine would. Two hosts go on from a state of four."""
    reports = {}
    with ShardServer(FOLDER / "shards") as server:
        for name in ["tar", "parquet", "subset", "concatenation", "mix"]:
            cache = FOLDER / f"blocks-{HOSTS}-{INDEX}-{name}"
            tar, parquet = (
                kind(f"{server.url}/{{0..1}}.{end}", index=FOLDER / f"{end}.index", cache_dir=cache).select(
                    "cls", "npy"
                )
                for kind, end in [(TarDataset, "tar"), (ParquetDataset, "parquet")]
            )
            source = {
                "subset": Subset(tar, np.arange(0, len(tar), 2)),
                "concatenation": ConcatDataset([tar, parquet]),
                "mix": MixedDataset([tar, parquet]),
                "parquet": parquet,
            }.get(name, tar)
            loader, steps = DataLoaderJAX(source, 128, shuffle=True, seed=1, sharding=MESH, num_workers=1), []
            saved, resumed = FOLDER / f"{name}.state", []
            for batch in loader:
                steps += received([batch["cls"]])
                if (HOSTS, INDEX, len(steps)) == (4, 0, 2):
                    saved.write_text(json.dumps(loader.get_state()))
            fetched = loader.stats().bytes_fetched
            if HOSTS == 2:
                loader.set_state(json.loads(saved.read_text()))
                resumed = received(batch["cls"] for batch in loader)
            reports[name] = {"steps": steps, "fetched": fetched, "resumed": resumed}
    return reports


def training():
    """Sums the targets into a "model", with an Orbax checkpoint of that and of the iterator."""
    import orbax.checkpoint as ocp

    iterator, steps = mixture(), []
    model = {"seen": jax.make_array_from_callback((), NamedSharding(MESH, P()), lambda _: np.int32(0))}
    train_step = jax.jit(lambda model, batch: {"seen": model["seen"] + batch.targets.sum()})
    checkpointer, path = ocp.Checkpointer(ocp.CompositeCheckpointHandler()), FOLDER / "checkpoint"
    if HOSTS == 2:
        saved = checkpointer.restore(
            path, ocp.args.Composite(model=ocp.args.StandardRestore(model), data=ocp.args.JsonRestore())
        )
        model = saved.model
        iterator.set_state(saved.data)
    for step, batch in enumerate(iterator, 1):
        if HOSTS == 4 and step == KILLED_AT and INDEX == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        model = train_step(model, batch)
        steps += received([batch])
        report("training", {"steps": steps, "seen": model["seen"].item()})
        if HOSTS == 4 and step == SAVED_AT:
            state = ocp.args.JsonSave(iterator.get_state())
            checkpointer.save(path, ocp.args.Composite(model=ocp.args.StandardSave(model), data=state))


warnings.simplefilter("ignore")
for name, function in cases.items():
    try:
        with jax.thread_guard(True):
            report(name, function())
    except Exception:
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)  # At once, so that the others are not left waiting in a collective
if HOSTS > 1:
    training()
if HOSTS == 2:
    # Only the second host holds rows 24 to 31, so the first learns of the failure from jax.distributed alone.
    received(DataLoaderJAX(Flawed(range(24, 32)), 16, on_error="skip", max_errors=2, sharding=MESH))
