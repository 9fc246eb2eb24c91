"""What only whole processes show: `scan` and pipelines on a mesh that spans two of them, and a silent exit."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

HOST = """
import sys
import jax, numpy as np
from jax.sharding import AxisType

jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
import jax_dataloader as jdl

class Numbers(jdl.Dataset):
    batched, read = True, 0

    def __len__(self):
        return 21

    def __getitem__(self, index):
        self.read += len(index)
        return index.astype(np.float32)[:, None]

def step(total, item):
    batch, mask = item
    traces.append(batch)
    return total + (batch[:, 0] * mask).sum(), item

for kind, transform, scale in [(AxisType.Explicit, None, 1), (AxisType.Auto, jdl.normalize(0.0, 0.5), 2)]:
    mesh, traces, numbers = jax.make_mesh((4,), ("data",), (kind,)), [], Numbers()
    options = dict(batch_size=8, shuffle=True, pad_last=True, sharding=mesh, transform=transform, dataset_id="numbers")
    scanned, iterated = jdl.DataLoader(numbers, **options), jdl.DataLoader(Numbers(), **options)
    total = np.float32(0)
    for epoch in range(2):
        total, outs = scanned.scan(step, total)
        for number, item in enumerate(iterated):
            for stacked, leaf in zip(outs, item):
                for ours, theirs in zip(stacked.addressable_shards, leaf.addressable_shards, strict=True):
                    np.testing.assert_array_equal(np.asarray(ours.data)[number], theirs.data)
        assert scanned.get_state() == iterated.get_state()
    assert float(total) == 2 * 210 * scale and len(traces) == 1
    assert numbers.read == 2 * 12
"""

PIPELINE_HOST = """
import sys, threading
import jax, numpy as np

index = int(sys.argv[2])
jax.distributed.initialize(
    sys.argv[1], 2, index, coordinator_bind_address=sys.argv[1], cluster_detection_method="deactivate"
)
import jax_dataloader as jdl
from jax_dataloader.pipeline import Dataset
from jax_dataloader.sharding import MultiHostDataLoadIterator

mesh, readers = jax.sharding.Mesh(np.array(jax.devices()), "data"), set()
double, total = jax.jit(lambda batch: 2 * batch), jax.jit(lambda batch: batch.sum())
whole = np.arange(24).reshape(6, 4)

def halves():
    for batch in whole:
        readers.add(threading.current_thread())
        yield batch[2 * index : 2 * index + 2]

def loader():
    return jdl.DataLoader(whole.ravel(), batch_size=4, sharding=mesh, transform=jdl.Transform().add(abs))

sources = [
    lambda: Dataset(MultiHostDataLoadIterator(halves(), mesh)),
    lambda: Dataset(batch for batch in MultiHostDataLoadIterator(halves(), mesh)).prefetch(1),
    lambda: Dataset(loader()),
    lambda: Dataset(loader().repeat(6)),
    lambda: Dataset(whole).prefetch(2).device_put(mesh),
]
with jax.thread_guard(True):
    for source in sources:
        for workers in [0, 2]:
            chain, resumed = (source().map(double, num_workers=workers).prefetch(2) for _ in range(2))
            sums = [int(total(next(chain))) for _ in range(2)]
            resumed.set_state(chain.get_state())
            assert sums + [int(total(batch)) for batch in resumed] == (2 * whole.sum(1)).tolist()
    assert readers and threading.main_thread() not in readers

    # What stays on its host is still prefetched by a thread.
    readers.clear()
    assert len(list(Dataset(halves()).prefetch(2))) == 6 and readers - {threading.main_thread()}
"""

PIPELINE = """
import jax
from jax_dataloader.pipeline import Dataset

pairs = Dataset(range(5)).as_jit_compatible().fmap(lambda next_fn: lambda: next_fn() + next_fn()).jit()
print([int(total) for total in pairs])
abandoned = Dataset(range(5)).repeat().as_jit_compatible().batch(2).jit().prefetch(2)
print(next(abandoned))
"""


def start(script, *args):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", script, *args]
    return subprocess.Popen(
        command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def finish(*processes):
    try:
        return [(*process.communicate(timeout=120), process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


def run_on_two_hosts(script):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    for _, errors, status in finish(start(script, address, "0"), start(script, address, "1")):
        assert status == 0, errors


def test_scan_across_processes_matches_iteration_and_each_reads_its_own_rows():
    run_on_two_hosts(HOST)


def test_no_thread_of_a_pipeline_computes_across_hosts():
    run_on_two_hosts(PIPELINE_HOST)


def test_a_compiled_pipeline_writes_nothing_to_stderr_at_its_end_or_at_exit():
    assert finish(start(PIPELINE)) == [("[1, 5]\n[0 1]\n", "", 0)]
