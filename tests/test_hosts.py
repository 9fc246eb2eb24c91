"""The same loaders on 1, 2 and 4 real `jax.distributed` processes, which run hosts_program.py."""

import json
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from PIL import Image

from jax_dataloader import ParquetDataset, TarDataset
from jax_dataloader.loaders.jax import DataLoaderJAX

on_any_hosts = pytest.mark.parametrize("hosts", [1, 2, 4])
on_several_hosts = pytest.mark.parametrize("hosts", [2, 4])

SAVED_AT, KILLED_AT = 5, 7
END = 1
# Every token occurs once. Some documents are longer than a row of 16.
WORDS = np.split(np.arange(2, 1500), np.cumsum([3, 40, 7, 16, 15, 1, 9, 22] * 13))
IDS = np.split(np.arange(70_000, 70_200), np.arange(11, 200, 11))


def write_shards(folder):
    """Rows 0 to 1,023 in two tar files and the next 1,024 in two Parquet files, in blocks of 8, and their indexes."""
    import pyarrow as pa
    import pyarrow.parquet as pq
    import webdataset

    (folder / "shards").mkdir()
    for number, rows in enumerate(np.arange(1024).reshape(2, -1)):
        noise = np.random.default_rng(number).integers(0, 256, (512, 3000), np.uint8)
        with webdataset.TarWriter(f"{folder}/shards/{number}.tar", mtime=0) as writer:
            for row, values in zip(rows.tolist(), noise, strict=True):
                writer.write({"__key__": str(row), "cls": row, "npy": values})
        table = pa.table({"cls": rows + 1024, "npy": pa.FixedSizeListArray.from_arrays(noise.ravel(), 3000)})
        pq.write_table(table, folder / f"shards/{number}.parquet", row_group_size=8)
    TarDataset(folder / "shards", block_size=8 * 5120).save_index(folder / "tar.index")
    ParquetDataset(folder / "shards").save_index(folder / "parquet.index")


def write_inputs(folder):
    from array_record.python.array_record_module import ArrayRecordWriter

    texts = [" ".join(f"w{word}" for word in words) for words in WORDS]
    (folder / "lines").mkdir(parents=True)
    (folder / "lines" / "train.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    for name, records in {
        "words": [text.encode() for text in texts],
        "ids": [ids.astype(np.int32).tobytes() for ids in IDS],
    }.items():
        (folder / name / "train").mkdir(parents=True)
        writer = ArrayRecordWriter(str(folder / name / "train" / "part_0.arecord"), "group_size:16")
        for record in records:
            writer.write(record)
        writer.close()
    model = {"type": "WordLevel", "vocab": {f"w{word}": word for word in range(1500)}, "unk_token": "w0"}
    (folder / "tokenizer").mkdir()
    spec = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    (folder / "tokenizer" / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "tokenizer" / "tokenizer_config.json").write_text(json.dumps({"eos_token": f"w{END}"}))

    np.save(folder / "web.npy", np.arange(400))
    np.save(folder / "code.npy", np.arange(1000, 1400))

    (folder / "table.csv").write_text("a,b,label\n" + "".join(f"{row},{row / 2},{row}\n" for row in range(21)))
    for number in range(12):
        path = folder / "images" / "ab"[number % 2] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (6, 6), (20 * number,) * 3).save(path)
    (folder / "images" / "a" / "broken.png").write_bytes(b"\x89PNG")


def run_cluster(folder, hosts):
    """Runs the program on `hosts` processes, until all have ended."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # The hosts of one cluster share a cache and race to build it. Another cluster builds its own.
    env = os.environ | {"JAX_DATALOADER_CACHE": str(folder / f"cache-{hosts}")}
    env |= {"JAX_PLATFORMS": "cpu", "HF_HUB_OFFLINE": "1", "no_proxy": "127.0.0.1"}
    command = [sys.executable, Path(__file__).with_name("hosts_program.py"), folder, str(port), str(hosts)]
    processes = []
    try:
        for index in range(hosts):
            with (folder / f"{hosts}-{index}.log").open("w") as log:
                streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
                processes.append(subprocess.Popen([*command, str(index)], env=env, **streams))
        (folder / f"{hosts}.json").write_text(json.dumps([process.wait(timeout=600) for process in processes]))
    finally:
        for process in processes:
            process.kill()
            process.communicate()


class Cluster:
    """What a run left behind."""

    def __init__(self, folder, hosts):
        self.folder, self.hosts = folder, hosts
        self.codes = json.loads((folder / f"{hosts}.json").read_text())
        self.logs = [(folder / f"{hosts}-{index}.log").read_text(errors="replace") for index in range(hosts)]

    def __call__(self, case, *keys):
        """What each host reported for `case`, or the part of it under `keys`."""
        paths = [self.folder / f"{self.hosts}-{index}-{case}.pickle" for index in range(self.hosts)]
        assert all(path.exists() for path in paths), "\n\n".join(log[-3000:] for log in self.logs)
        reports = [pickle.loads(path.read_bytes()) for path in paths]
        for key in keys:
            reports = [report[key] for report in reports]
        return reports


@pytest.fixture(scope="module")
def clusters(tmp_path_factory):
    """Each cluster runs once, even if pytest-xdist hands these tests to several workers."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "hosts"
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            write_inputs(folder)
            write_shards(folder)
            with ThreadPoolExecutor() as pool:
                alone = pool.submit(run_cluster, folder, 1)
                run_cluster(folder, 4)
                run_cluster(folder, 2)
                alone.result()
    return {hosts: Cluster(folder, hosts) for hosts in (1, 2, 4)}


def assemble(reports):
    """Global batches, as `[step][field]`, from the shards of all hosts, which must agree wherever they overlap."""
    steps = []
    for step in zip(*reports, strict=True):
        steps.append([])
        for field in zip(*step, strict=True):
            (shape,) = {shape for shape, _, _ in field}
            shards = [shard for _, shards, _ in field for shard in shards]
            whole, covered = np.zeros(shape, shards[0][1].dtype), np.zeros(shape, bool)
            for index, data in shards:
                whole[index], covered[index] = data, True
            assert covered.all() and all((whole[index] == data).all() for index, data in shards)
            assert [total for _, _, total in field] == pytest.approx([whole.sum()] * len(field), rel=1e-5)
            steps[-1].append(whole)
    return steps


def global_batches(clusters, hosts, *keys):
    """The batches of a case, which must be those that one host gets."""
    steps = assemble(clusters[hosts](*keys))
    np.testing.assert_equal(steps, assemble(clusters[1](*keys)))
    return steps


def columns(steps):
    return [np.concatenate(field) for field in zip(*steps, strict=True)]


@on_any_hosts
@pytest.mark.parametrize("layout", ["rows", "replicas", "across", "sequence", "scrambled", "replicated"])
def test_each_host_reads_only_the_rows_it_holds(clusters, hosts, layout):
    loader = DataLoaderJAX(np.arange(32), 16, shuffle=True, seed=42)
    features, rows = columns(global_batches(clusters, hosts, "layouts", layout, "steps"))
    assert rows.tolist() == np.concatenate([*loader, *loader]).tolist()
    assert (features == rows[:, None] * 8 + np.arange(8)).all()
    for report in clusters[hosts]("layouts", layout):
        held = {row for step in report["steps"][2:] for _, data in step[1][1] for row in data.tolist()}
        assert report["read"] == sorted(held)
        if layout in ("rows", "scrambled"):
            assert len(held) == 32 // hosts


@pytest.mark.parametrize(
    "name, rows",
    [("tar", range(1024)), ("parquet", range(1024, 2048)), ("subset", range(0, 1024, 2))]
    + [("concatenation", range(2048)), ("mix", range(2048))],
)
def test_shards_give_the_same_batches_and_stay_local_to_their_hosts(clusters, name, rows):
    (alone,) = clusters[1]("shards", name, "fetched")
    for hosts in (2, 4):
        steps = global_batches(clusters, hosts, "shards", name, "steps")
        assert sorted(columns(steps)[0]) == list(rows)
        assert alone <= sum(clusters[hosts]("shards", name, "fetched")) <= (1.3 if name == "mix" else 1.15) * alone
    np.testing.assert_equal(assemble(clusters[2]("shards", name, "resumed")), steps[2:])


def test_processes_of_one_replica_get_the_same_rows(clusters):
    a, b, c, d = clusters[4]("layouts", "replicas", "read")
    assert a == b and c == d and sorted(a + c) == list(range(32))


def test_sorted_data_is_shuffled_across_hosts(clusters):
    for steps in clusters[2]("one_row_over", "dropped"):
        rows = np.concatenate([data for step in steps for _, data in step[0][1]])
        assert 0.45 < (rows < 2048).mean() < 0.55 and 0.45 < (rows % 2).mean() < 0.55


@on_any_hosts
def test_five_rows_are_padded_to_equal_steps(clusters, hosts):
    steps = global_batches(clusters, hosts, "five_rows")
    rows, mask = columns(steps)
    assert len(steps) == 2 and rows[mask].tolist() == [1, 2, 3, 4, 5]


@on_any_hosts
def test_a_schedule_of_batch_sizes(clusters, hosts):
    steps = global_batches(clusters, hosts, "batch_schedule")
    rows, mask = columns(steps)
    assert len(steps) == 9 and len(rows) == 2 * 8 + 4 * 16 + 3 * 24
    assert [sorted(epoch) for epoch in rows[mask][:120].reshape(3, 40).tolist()] == [list(range(40))] * 3


@on_any_hosts
def test_one_row_more_than_whole_batches(clusters, hosts):
    rows, mask = columns(global_batches(clusters, hosts, "one_row_over", "padded"))
    assert len(rows) == 5 * 1024 and sorted(rows[mask]) == list(range(4097))
    assert len(global_batches(clusters, hosts, "one_row_over", "dropped")) == 4
    assert all("drop_last" in error and "pad_last" in error for error in clusters[hosts]("one_row_over", "neither"))


@on_several_hosts
@pytest.mark.parametrize("fact", ["seed", "rows", "batch_size", "place"])
def test_every_host_hears_of_a_disagreement(clusters, hosts, fact):
    assert clusters[1]("disagreement", fact) == [None]
    assert all(error and fact in error for error in clusters[hosts]("disagreement", fact))


@on_several_hosts
@pytest.mark.parametrize(
    ("case", "words"),
    [
        *((case, "differ in shape") for case in ["shapes", "later dtype", "our shapes"]),
        *((case, "same on every host") for case in ["sampler", "later sampler", "stream", "shorter stream"]),
        ("empty stream", "same on every host"),
    ],
)
def test_every_host_hears_when_the_users_code_makes_them_differ(clusters, hosts, case, words):
    assert all(error and words in error for error in clusters[hosts]("not_ours", case))


@on_several_hosts
def test_every_host_hears_that_one_could_not_read(clusters, hosts):
    *others, last = clusters[hosts]("not_ours", "failure")
    assert "unreadable" in last and all(f"process {hosts - 1}" in error for error in others)


@on_any_hosts
def test_a_sampler_that_is_the_same_on_all_hosts(clusters, hosts):
    (rows,) = columns(global_batches(clusters, hosts, "not_ours", "alike"))
    assert rows.tolist() == [*range(-31, 1), *range(-31, -15)]


@on_several_hosts
def test_our_own_order_and_shapes_need_no_exchange_after_the_first_step(clusters, hosts):
    assert clusters[hosts]("exchanges") == [2] * hosts


@on_any_hosts
def test_a_mesh_on_some_of_the_hosts(clusters, hosts):
    reports, first = clusters[hosts]("some_hosts"), hosts // 2
    assert all(report["loading"] == [list(range(hosts)), list(range(first, hosts))] for report in reports)
    assert all(f"Process {index} holds no device" in reports[index]["refusal"] for index in range(first))
    steps = assemble([report["steps"] for report in reports[first:]])
    np.testing.assert_equal(steps, assemble(clusters[1]("some_hosts", "steps")))


@on_any_hosts
def test_a_stream(clusters, hosts):
    rows, mask = columns(global_batches(clusters, hosts, "stream"))
    assert sorted(rows[mask]) == list(range(21)) != rows[mask].tolist()


@on_any_hosts
def test_an_epoch_as_one_compiled_loop(clusters, hosts):
    sums = [rows.sum() for rows, _ in global_batches(clusters, hosts, "scan", "steps")]
    assert all(report["total"] == sum(range(40)) and report["sums"] == sums for report in clusters[hosts]("scan"))


@on_any_hosts
def test_bad_rows_are_skipped_alike(clusters, hosts):
    rows, mask = columns(global_batches(clusters, hosts, "skipping", "steps"))
    assert sorted(rows[mask]) == sorted(set(range(64)) - {3, 40})
    assert {row for rows in clusters[hosts]("skipping", "skipped") for row in rows} == {3, 40}


@on_any_hosts
def test_a_csv(clusters, hosts):
    features, labels, mask = columns(global_batches(clusters, hosts, "csv"))
    assert sorted(labels[mask]) == list(range(21)) and (features == labels[:, None] * [1, 0.5]).all()


@on_any_hosts
def test_an_image_folder_with_a_random_transform(clusters, hosts):
    images, labels, mask = columns(global_batches(clusters, hosts, "images"))
    numbers, noise = np.divmod(images[mask, 0, 0, 0] * 255, 20)
    assert sorted(numbers) == list(range(12)) and (labels[mask] == numbers % 2).all()
    assert len(set(noise.round(4))) == 12 and noise.max() < 0.25


@on_any_hosts
def test_packed_text_holds_every_token_once(clusters, hosts):
    steps = global_batches(clusters, hosts, "text", "validation")
    for variant in ["sequence", "hugging face"]:
        np.testing.assert_equal(global_batches(clusters, hosts, "text", variant), steps)
    inputs, targets, *_, segments = columns(steps)
    assert Counter(targets[segments > 0].tolist()) == Counter(range(2, 1500)) + Counter({END: len(WORDS)})
    before = {int(word): int(previous) for words in WORDS for previous, word in zip([END, *words], words, strict=False)}
    assert [before[word] for word in targets[targets > END]] == inputs[targets > END].tolist()


@on_any_hosts
def test_a_mixture_that_ramps_up(clusters, hosts):
    steps = global_batches(clusters, hosts, "text", "mixture")
    assert [len(step[0]) for step in steps[:5]] == [8, 8, 8, 16, 16]
    from_ids = columns(steps[:8])[0].max(axis=1) >= 70_000
    assert np.abs(from_ids.cumsum() - np.arange(1, len(from_ids) + 1) / 4).max() <= 2


@on_any_hosts
@pytest.mark.parametrize("kind", ["no length", "lengths", "one length", "given"])
def test_other_loaders_stop_on_the_same_step(clusters, hosts, kind):
    steps = global_batches(clusters, hosts, "foreign", kind)
    assert [step[0].tolist() for step in steps] == [list(range(start, start + 8)) for start in (0, 100, 200)]


@on_several_hosts
def test_another_loaders_fault_reaches_every_host(clusters, hosts):
    *others, last = clusters[hosts]("foreign", "failing")
    assert "own error" in last and all(f"process {hosts - 1}" in error for error in others)
    assert all("shape" in error for error in clusters[hosts]("foreign", "ragged"))
    assert all("drop_last=True" in error for errors in clusters[hosts]("foreign", "uneven") for error in errors)


def test_a_schedule_goes_on_with_another_number_of_hosts(clusters):
    steps = assemble(clusters[4]("schedule")) + assemble(clusters[2]("schedule"))
    np.testing.assert_equal(steps, assemble(clusters[1]("schedule")))
    assert [(step[0][:, 0] >= 1000).sum() for step in steps] == [2] * 6 + [8] * 2
    assert len(set(columns(steps)[0][:, 0])) == 64


def test_a_run_killed_on_four_hosts_goes_on_with_two(clusters):
    assert clusters[4].codes[2] == -signal.SIGKILL and all(clusters[4].codes)
    # A survivor may have been told of the kill before it had finished the step before.
    before = assemble([steps[:SAVED_AT] for steps in clusters[4]("training", "steps")])
    assert all(len(steps) < KILLED_AT for steps in clusters[4]("training", "steps"))
    after = assemble(clusters[2]("training", "steps"))
    unbroken = assemble(clusters[1]("text", "mixture"))[: SAVED_AT + len(after)]
    assert SAVED_AT + len(after) > KILLED_AT
    np.testing.assert_equal(before + after, unbroken)
    assert clusters[2]("training", "seen") == [sum(step[1].sum() for step in unbroken)] * 2


def test_too_many_bad_rows_on_one_host_end_the_other(clusters):
    assert clusters[1].codes == [0], clusters[1].logs[0]
    assert all(clusters[2].codes)
    assert "max_errors" in clusters[2].logs[1] and "max_errors" not in clusters[2].logs[0]
