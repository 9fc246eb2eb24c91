"""Workers against real processes and signals."""

import dataclasses
import gc
import json
import os
import random
import resource
import signal
import subprocess
import sys
import textwrap
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

import jax_dataloader as jdl
from jax_dataloader.engine.workers import wire
from jax_dataloader.exceptions import WorkerError


class Rows:
    def __init__(self, count, make):
        self.count, self.make = count, make

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        return self.make(row)


class Noisy(jdl.Dataset):
    def __len__(self):
        return 53

    def __getitem__(self, row, rng):
        if row == 17:
            raise OSError("bad row")
        return {"row": row, "noise": rng.random(1000)}


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def worker_pids():
    return {child.pid for child in psutil.Process().children() if not is_gone(child.pid)}


def as_lists(batch):
    return jax.tree.map(np.ndarray.tolist, batch)


@pytest.mark.filterwarnings("ignore:Skipping bad rows")
@pytest.mark.parametrize("worker_type", ["thread", "process"])
@pytest.mark.parametrize("workers", [1, 2, 5])
def test_batches_and_state_do_not_depend_on_workers(worker_type, workers):
    rng = random.Random(workers)
    options = {"batch_size": rng.randint(3, 9), "shuffle": True, "pad_last": True, "on_error": "skip"}
    alone = jdl.DataLoader(Noisy(), **options)
    with jdl.DataLoader(Noisy(), num_workers=workers, worker_type=worker_type, **options) as parallel:
        for _ in range(12):
            cut = rng.randint(0, len(alone))
            for step, (ours, theirs) in enumerate(zip(alone, parallel, strict=True)):
                assert as_lists(ours) == as_lists(theirs)
                assert alone.get_state() == parallel.get_state()
                if step == cut:
                    break
            state = json.loads(json.dumps(parallel.get_state()))
            alone.set_state(state)
            parallel.set_state(state)
        assert [error.row for error in parallel.skipped] == [17]


def test_processes_take_jax_arrays_lambdas_and_an_initialiser_and_last_across_epochs():
    jnp.ones(3).block_until_ready()

    def make(row):
        assert jax.config.jax_platforms == "cpu" and os.environ["CUDA_VISIBLE_DEVICES"] == ""
        return jnp.full(2, row), os.getpid(), int(os.environ["NUMBER"])

    before = worker_pids()
    loader = jdl.DataLoader(
        Rows(15, make),
        batch_size=5,
        num_workers=2,
        transform=lambda batch: (batch[0] + 1, *batch[1:]),
        worker_init_fn=lambda number: os.environ.update(NUMBER=str(number)),
    )
    batches = [*loader, *loader]
    assert [batch[0][:, 0].tolist() for batch in batches[:3]] == np.arange(1, 16).reshape(3, 5).tolist()
    pids = worker_pids() - before
    assert len(pids) == 2 and {int(batch[1][0]) for batch in batches} <= pids
    assert {int(batch[2][0]) for batch in batches} <= {0, 1}
    gc.disable()  # Dropping the loader must be enough
    try:
        next(loader)
        del loader
        assert eventually(lambda: all(map(is_gone, pids)))
    finally:
        gc.enable()


def test_global_random_numbers_are_distinct_and_repeatable():
    def draws(workers):
        dataset = type("Tried", (Rows, jdl.Dataset), {})(16, lambda row: [np.random.random(), random.random()])
        with jdl.DataLoader(dataset, batch_size=2, num_workers=workers) as loader:
            return np.concatenate([*loader, *loader]).ravel().tolist()

    first = draws(4)
    assert len(set(first)) == 64 and first == draws(1)


def test_processes_know_local_pytrees_and_attributes_set_between_epochs():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Example:
        x: int

    dataset = Rows(2, Example)
    with jdl.DataLoader(dataset, batch_size=2, num_workers=1) as loader:
        assert loader.get_state() == jdl.DataLoader(dataset, batch_size=2).get_state()
        assert [batch.x.tolist() for batch in loader] == [[0, 1]]
        dataset.make = lambda row: Example(row + 5)
        assert [batch.x.tolist() for batch in loader] == [[5, 6]]


def test_processes_follow_deep_changes_and_stay_while_there_are_none():
    settings, values = {"k": 1}, np.arange(5000)
    source = jdl.Subset(values, [0, 4999]).map(lambda value: (value * settings["k"], os.getpid()))
    with jdl.DataLoader(source, batch_size=2, num_workers=1) as loader:
        [(_, first)], _, [(_, second)] = list(loader), loader.get_state(), list(loader)
        assert first[0] == second[0]
        settings["k"] = 2
        assert [batch[0].tolist() for batch in loader] == [[0, 9998]]
        values[4999] = 3
        assert loader.batch_at(0)[0].tolist() == [0, 6]


def test_a_datasets_own_generator_repeats_no_draw_and_needs_no_workers():
    def draws(workers):
        own = np.random.default_rng(0)
        dataset = Rows(16, lambda row: [own.random(), np.random.random()])
        with jdl.DataLoader(dataset, batch_size=2, num_workers=workers) as loader:
            first = list(loader)
            dataset.epoch = 1
            return np.concatenate([*first, *loader]).ravel().tolist()

    first = draws(2)
    assert len(set(first)) == 64 and first == draws(0)


@pytest.mark.parametrize("options", [{"num_workers": 3, "worker_type": "thread"}, {"timeout": 60}])
@pytest.mark.filterwarnings("ignore:.*read one at a time")
def test_threads_draw_what_the_caller_would_and_leave_its_numbers_alone(options):
    own = np.random.default_rng(0)
    dataset = Rows(16, lambda row: [own.random(), np.random.random()])
    expected = np.concatenate(list(jdl.DataLoader(dataset, batch_size=2))).tolist()
    np.random.seed(0)
    with jdl.DataLoader(dataset, batch_size=2, **options) as loader:
        batches, callers = zip(*((batch, np.random.random()) for batch in loader), strict=True)
        assert np.concatenate(batches).tolist() == expected and loader.batch_at(3).tolist() == expected[6:8]
    assert list(callers) == np.random.RandomState(0).random(8).tolist()


@pytest.mark.filterwarnings("ignore:.*read one at a time")
def test_threads_seed_draws_that_the_first_batch_does_not_make():
    own = np.random.default_rng(0)
    for draw, options in [(own.random, {"num_workers": 3, "worker_type": "thread"}), (None, {"timeout": 60})]:
        dataset = Rows(8, lambda row, draw=draw: (draw or np.random.random)() if row > 3 else 0.0)
        with jdl.DataLoader(dataset, **options) as loader:
            assert list(loader) == list(jdl.DataLoader(dataset))


def test_a_datasets_own_jax_key_repeats_no_draw():
    def split(row):
        state["key"], own = jax.random.split(state["key"])
        return jax.random.uniform(own)

    state = {"key": jax.random.key(0)}
    with jdl.DataLoader(Rows(16, split), batch_size=2, num_workers=2) as loader:
        drawn = np.concatenate(list(loader)).tolist()
    assert (
        len(set(drawn)) == 16 and drawn == np.concatenate(list(jdl.DataLoader(Rows(16, split), batch_size=2))).tolist()
    )


def test_a_dataset_that_grows_is_refused():
    rows = [1, 2]
    loader = jdl.DataLoader(jdl.as_source(rows).map(abs))
    assert len(list(loader)) == 2
    rows.append(3)
    with pytest.raises(jdl.ConfigurationError, match="gained or lost rows"):
        list(loader)


def test_a_stream_gives_each_row_once():
    with jdl.DataLoader(iter(range(10)), batch_size=3, num_workers=4, transform=np.negative) as loader:
        assert np.concatenate(list(loader)).tolist() == [-row for row in range(10)]


def test_an_exception_arrives_as_itself_with_traceback_and_row():
    class Refused(Exception):
        def __init__(self, *, code):
            super().__init__(f"code {code}")

    def fetch_from_the_archive(row):
        if row == 6:
            raise Refused(code=7)
        return row

    with jdl.DataLoader(Rows(9, fetch_from_the_archive), batch_size=4, num_workers=1) as loader:
        assert next(loader).tolist() == [0, 1, 2, 3]
        with pytest.raises(Refused, match="code 7") as caught:
            next(loader)
    notes = "\n".join(caught.value.__notes__)
    assert "row 6" in notes and "in fetch_from_the_archive" in notes


def test_start_up_failures_name_their_cause():
    lock = threading.Lock()
    with pytest.raises(jdl.ConfigurationError, match='worker_type="thread"'):
        next(jdl.DataLoader(Rows(4, lambda row: lock), num_workers=1))
    for worker_type in ["thread", "process"]:
        loader = jdl.DataLoader([1], num_workers=1, worker_type=worker_type, worker_init_fn=lambda number: 1 / number)
        with loader, pytest.raises(ZeroDivisionError):
            next(loader)


def test_a_killed_worker_changes_nothing():
    dataset = Rows(60, lambda row: (np.full(5000, row), os.getpid()))
    with jdl.DataLoader(dataset, batch_size=3, num_workers=2) as loader:
        batches = []
        for step, (values, pids) in enumerate(loader):
            batches.append(values)
            if step in (0, 8, 14) and not is_gone(int(pids[0])):
                os.kill(int(pids[0]), signal.SIGKILL)
    assert (np.concatenate(batches) == np.arange(60)[:, None]).all()


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_row_that_kills_its_worker_is_named(on_error):
    dataset = Rows(8, lambda row: os.kill(os.getpid(), signal.SIGKILL) if row == 7 else row)
    with jdl.DataLoader(dataset, batch_size=4, num_workers=1, pad_last=True, on_error=on_error) as loader:
        next(loader)
        if on_error == "raise":
            with pytest.raises(WorkerError, match="signal 9.*row 7"):
                next(loader)
        else:
            with pytest.warns(UserWarning, match="row 7"):
                assert next(loader)[1].tolist() == [True, True, True, False]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}])
def test_timeout_names_the_rows_and_loses_nothing(options, tmp_path):
    mended = tmp_path / "mended"

    def make(row):
        while row == 3 and not mended.exists():
            time.sleep(0.01)
        return row

    with jdl.DataLoader(Rows(4, make), batch_size=2, timeout=1, **options) as loader:
        next(loader)
        with pytest.raises(TimeoutError, match=r"rows \[2, 3\]"):
            next(loader)
        mended.touch()
        assert next(loader).tolist() == [2, 3]


def test_timeout_covers_a_stream():
    release = threading.Event()
    with pytest.raises(TimeoutError, match="stream"):
        next(jdl.DataLoader((release.wait() for _ in range(2)), timeout=0.05))
    release.set()


@pytest.mark.parametrize("ending", ["exception", signal.SIGINT, signal.SIGKILL])
def test_a_script_without_a_guard_exits_and_leaves_nothing(ending, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        textwrap.dedent("""
            import signal, sys, time
            import numpy as np
            import jax_dataloader as jdl

            class Stuck:
                def __len__(self):
                    return 100
                def __getitem__(self, row):
                    time.sleep(0 if row < 2 else 600)
                    return np.zeros(100_000)

            signal.signal(signal.SIGINT, signal.default_int_handler)
            loaders = [jdl.DataLoader(Stuck(), num_workers=2, worker_type=kind) for kind in ["thread", "process"]]
            for step, _ in enumerate(zip(*loaders)):
                if step == 1:
                    print("ready", flush=True)
                    if sys.stdin.readline():
                        raise RuntimeError("the training loop failed")
        """)
    )
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, script], text=True, **pipes) as parent:
        assert parent.stdout.readline() == "ready\n"
        workers = psutil.Process(parent.pid).children(recursive=True)
        assert len(workers) == 2
        assert not any("/dev/shm" in mapping.path for worker in workers for mapping in worker.memory_maps())
        if ending == "exception":
            print(file=parent.stdin, flush=True)
        else:
            parent.send_signal(ending)
        # The reads are stuck for ten minutes, so this shows that nothing waits for them, even on a loaded machine.
        assert parent.wait(10) != 0
        assert eventually(lambda: all(is_gone(worker.pid) for worker in workers), 5)
        assert "Exception ignored" not in parent.stderr.read()


def test_a_script_that_ends_mid_epoch_prints_nothing():
    program = """if True:
        import jax, jax_dataloader as jdl
        options = [{"sharding": jax.devices()[0]}, {"num_workers": 2, "worker_type": "thread"}, {"num_workers": 1}]
        loaders = [jdl.DataLoader(list(range(99)), **each) for each in options]
        batches = list(map(next, loaders))
    """
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "Exception ignored" not in ended.stderr and "Traceback" not in ended.stderr


@pytest.mark.parametrize("worker_type", ["thread", "process"])
def test_breaking_out_of_a_thousand_epochs_leaks_nothing(worker_type):
    def usage():
        gc.collect()
        return threading.active_count(), psutil.Process().num_fds(), psutil.Process().memory_info().rss

    with jdl.DataLoader(np.ones((40, 20_000)), batch_size=2, num_workers=2, worker_type=worker_type) as loader:
        for epoch in range(1050):
            if epoch == 50:
                threads, files, memory = usage()
            next(iter(loader))
        after = usage()
        assert after[0] <= threads and after[1] <= files and after[2] < memory + 30e6
        assert loader.get_memory_usage()["current_usage"] == 0


def test_without_shared_memory_batches_take_the_socket():
    def fill_shared_memory(number):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    data = np.arange(40_000).reshape(4, -1)
    with jdl.DataLoader(data, batch_size=2, num_workers=1, worker_init_fn=fill_shared_memory) as loader:
        assert np.array_equal(np.concatenate(list(loader)), data)


def test_no_room_for_the_dataset_names_the_cause(monkeypatch):
    monkeypatch.setattr("jax_dataloader.engine.workers.processes.shared_file", lambda: wire.io.FileIO("/dev/full", "w"))
    with pytest.raises(WorkerError, match="too little shared memory"):
        next(jdl.DataLoader([1], num_workers=1))


def test_process_workers_share_one_cache_within_the_memory_limit():
    cache, manager = jdl.Cache("1GB"), jdl.MemoryManager(400_000)
    small = jdl.CachedDataset(Rows(20, lambda row: np.full(500, row)), cache)
    with jdl.DataLoader(small, batch_size=4, shuffle=True, num_workers=2, memory_limit=manager) as loader:
        assert sorted(np.concatenate([*loader, *loader])[:, 0]) == sorted([*range(20)] * 2)
    assert (cache.misses, cache.hits) == (20, 20)
    large = jdl.CachedDataset(Rows(200, lambda row: np.full(500, row)), cache)
    assert len(list(jdl.DataLoader(large, batch_size=4, memory_limit=manager))) == 50
    assert 0 < cache.get_stats()["size"] <= manager.get_usage()["peak_usage"] <= 400_000


@pytest.mark.parametrize(
    ("options", "ahead"),
    [
        ({}, 0),
        ({"sharding": jax.devices()[0], "prefetch_factor": 3}, 3),
        ({"num_workers": 2, "prefetch_factor": 3}, 6),
        ({"num_workers": 2, "memory_limit": 2500}, 2),
    ],
)
def test_reading_goes_as_far_ahead_as_allowed(options, ahead):
    read = []
    dataset = Rows(50, lambda row: read.append(row) or np.zeros(1000, np.uint8))
    with jdl.DataLoader(dataset, worker_type="thread", **options) as loader:
        next(loader)
        assert eventually(lambda: len(read) == 1 + ahead)
        time.sleep(0.05)
        assert len(read) == 1 + ahead and loader.get_memory_usage()["current_usage"] == 1000 * ahead


def test_one_batch_above_the_limit_is_an_error():
    with pytest.raises(jdl.exceptions.MemoryError, match="batch_size"):
        next(jdl.DataLoader(np.zeros((10, 100)), batch_size=2, memory_limit="1KB"))


def test_stats_name_the_slow_stage_and_progress_is_shown(capsys):
    loader = jdl.DataLoader(np.arange(10), batch_size=4, transform=lambda x: time.sleep(0.05) or x, progress=True)
    assert loader.get_progress()["progress"] == 0
    next(loader)
    assert loader.get_progress()["current_batch"] == 1 and 0 < loader.get_progress()["eta"] < 60
    list(loader)
    stats = loader.stats()
    assert (stats["rows"], stats["batches"], stats["slowest_stage"]) == (14, 4, "transform")
    assert "3/3" in capsys.readouterr().err


def test_a_new_worker_reads_the_file_that_the_run_began_with(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(40_000))
    np.save(tmp_path / "other.npy", -np.arange(40_000))
    before, rows = worker_pids(), np.load(tmp_path / "rows.npy", mmap_mode="r")
    with jdl.DataLoader(rows, batch_size=4000, num_workers=1, worker_type="process") as loader:
        got = [next(loader)]
        os.replace(tmp_path / "other.npy", tmp_path / "rows.npy")
        os.kill(*worker_pids() - before, signal.SIGKILL)
        got += [next(loader) for _ in range(9)]
    assert np.array_equal(np.concatenate(got), np.arange(40_000))


@pytest.mark.parametrize("worker_type", ["thread", "process"])
def test_starting_a_worker_does_not_count_towards_timeout(worker_type, tmp_path):
    def make(row):
        if row == 3 and worker_type == "process" and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGKILL)
        return row

    options = {"num_workers": 1, "worker_type": worker_type, "worker_init_fn": lambda _: time.sleep(2), "timeout": 1.5}
    with jdl.DataLoader(Rows(6, make), batch_size=2, **options) as loader:
        assert np.concatenate(list(loader)).tolist() == list(range(6))


FORKS = """
import os, numpy as np, jax_dataloader as jdl

for kind in ["thread", "process"]:
    loader = jdl.DataLoader(np.arange(12), batch_size=2, num_workers=1, worker_type=kind)
    next(loader)
    if (child := os.fork()) == 0:
        rest = [next(loader)[0] for _ in range(5)]
        os._exit(int(rest != [2, 4, 6, 8, 10] or len(list(loader)) != 6))
    assert os.waitpid(child, 0)[1] == 0 and next(loader)[0] == 2 and len(list(loader)) == 6

import jax
loader = jdl.DataLoader(np.arange(12), num_workers=1, worker_type="thread", sharding=jax.devices()[0])
next(loader)
if (child := os.fork()) == 0:
    try:
        next(loader)
    except jdl.DataLoaderError as error:
        os._exit(int("forked" not in str(error)))
    os._exit(1)
assert os.waitpid(child, 0)[1] == 0
"""


def test_a_forked_child_starts_workers_of_its_own_or_hears_why_not():
    run = subprocess.run([sys.executable, "-c", FORKS], capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr
