"""Packed text for language models: tokens a second, planning, resuming, and one host of many."""

import itertools
import os
import statistics
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks import Bound, Figure, Race, Ratio, data_folder, median_seconds, peak_memory

LENGTH, BATCH, TOKENS = 2048, 32, 14_000_000
TOKENIZER, END = "openai-community/gpt2", 50256


def paragraphs() -> list[str]:
    folder = Path(os.environ.get("PYTHON_DOCS", "/usr/share/doc/python3.11/html/_sources"))
    if not folder.is_dir():
        raise FileNotFoundError(f"No {folder}: install Debian's python3.11-doc, or set PYTHON_DOCS to its sources.")
    pages = (path.read_text(encoding="utf-8") for path in sorted(folder.rglob("*.txt")))
    return [paragraph for text in pages for paragraph in text.split("\n\n") if paragraph.strip()]


def texts() -> list[str]:
    """The paragraphs in documents of 1 to 12."""
    parts = paragraphs()
    cuts = np.cumsum(np.random.default_rng(0).integers(1, 13, len(parts)))
    return ["\n\n".join(some) for some in np.split(np.array(parts, object), cuts[cuts < len(parts)])]


def write_corpus() -> None:
    """The documents as ArrayRecord files of text, and their ids for those who start from ids."""
    from array_record.python.array_record_module import ArrayRecordWriter

    from jax_dataloader.text.tokenizer import Tokenizer

    folder = data_folder("text")
    if (folder / "ids.npz").exists():
        return
    ids, lengths = Tokenizer(TOKENIZER).encode(corpus := texts())
    repeats = round(TOKENS / len(ids))
    (folder / "train").mkdir(exist_ok=True)
    for number in range(repeats):
        writer = ArrayRecordWriter(str(folder / "train" / f"docs_{number}.arecord"), "group_size:256")
        for text in corpus:
            writer.write(text.encode())
        writer.close()
    np.savez(folder / "ids.npz", ids=np.tile(ids, repeats), lengths=np.tile(lengths, repeats))


def documents() -> list[NDArray[np.int32]]:
    stored = np.load(data_folder("text") / "ids.npz")
    return np.split(stored["ids"], np.cumsum(stored["lengths"])[:-1])


def text_config(**fields: Any) -> Any:
    from jax_dataloader.sharding import GrainArrayRecordsDataConfig

    return GrainArrayRecordsDataConfig(
        data_path=data_folder("text"),
        tokenizer_path=TOKENIZER,
        global_batch_size=BATCH,
        max_target_length=LENGTH,
        grain_packing=True,
        shuffle_data=True,
        **fields,
    )


def one_device() -> Any:
    import jax

    return jax.sharding.Mesh(np.array(jax.devices()[:1]), ("data",))


def feed_figures(batches: Iterable[Any], segments: str, repeat: int) -> dict[str, float]:
    """Checks on a first epoch that every token came, then times whole epochs."""
    import jax

    used = np.concatenate([np.count_nonzero(np.asarray(batch[segments]), axis=1) for batch in batches])
    assert used.sum() == sum(len(ids) + 1 for ids in documents())

    def epoch() -> None:
        for batch in batches:
            jax.block_until_ready(batch)

    seconds = median_seconds(epoch, repeat=repeat, warmup=0)
    return {"tokens": used.sum() / seconds / 1e6, "rows full": 100 * used[used > 0].mean() / LENGTH}


packing = Race(
    "packing",
    job="Pack tokenised documents",
    title="Packed text",
    method="""One shuffled epoch of about 14 M GPT-2 tokens (the Python documentation in documents of 1 to 12
    paragraphs, repeated), packed into rows of 2,048 in batches of 32, as six int32 arrays on the device, each waited
    for; the median of several epochs after a first. Ours starts from ArrayRecord files of text, with the default config
    and with `worker_count=0`. Its one-off work is timed apart: tokenising is the first start less the second, and
    planning is the plan alone. Grain starts from ids in memory, already cut to the row length and shifted, reads them
    with no threads, as its guide advises for data in memory, and packs them with `FirstFitPackIterDataset`. Its batches
    are placed with `jax.device_put`.""",
    figures=[
        Figure("tokens", "M/s", better="higher"),
        Figure("rows full", "%", better="higher"),
        Figure("tokenising, once", "s"),
        Figure("planning, once", "s"),
    ],
    targets=[
        Ratio(15, over=["Grain, 32 bins", "Grain, 1,024 bins"]),
        Ratio(0.9, over="jax_dataloader, worker_count=0"),
        Bound(99.9, figure="rows full"),
    ],
    prepare=write_corpus,
    rounds=3,
)


@packing.ours()
def packing_ours() -> dict[str, float]:
    from jax_dataloader.sharding import create_data_iterator
    from jax_dataloader.text.planning import plan_rows

    mesh, starts = one_device(), []
    for _ in range(2):
        start = time.perf_counter()
        iterator = create_data_iterator(text_config(), mesh)
        starts.append(time.perf_counter() - start)
    lengths = np.array([len(ids) + 1 for ids in documents()])
    return feed_figures(iterator, "targets_segmentation", repeat=15) | {
        "tokenising, once": starts[0] - starts[1],
        "planning, once": median_seconds(lambda: plan_rows(lengths, LENGTH)),
    }


@packing.ours("jax_dataloader, worker_count=0")
def packing_without_workers() -> dict[str, float]:
    from jax_dataloader.sharding import create_data_iterator

    return feed_figures(create_data_iterator(text_config(worker_count=0), one_device()), "targets_segmentation", 15)


def packing_grain(bins: int) -> dict[str, float]:
    import grain
    import jax

    pieces = []
    for ids in documents():
        marked = np.concatenate([[END], ids, [END]], dtype=np.int32)
        for start in range(0, len(ids) + 1, LENGTH):
            piece = marked[start : start + LENGTH + 1]
            pieces.append({"inputs": piece[:-1], "targets": piece[1:]})
    rows = grain.experimental.FirstFitPackIterDataset(
        grain.MapDataset.source(pieces).shuffle(seed=0).to_iter_dataset(grain.ReadOptions(0, 0)),
        length_struct={"inputs": LENGTH, "targets": LENGTH},
        num_packing_bins=bins,
    )
    return feed_figures(rows.batch(BATCH).map(jax.device_put), "targets_segment_ids", repeat=1)


@packing.peer("Grain, 32 bins", once=True)
def packing_grain_few_bins() -> dict[str, float]:
    return packing_grain(32)


@packing.peer("Grain, 1,024 bins", once=True)
def packing_grain_many_bins() -> dict[str, float]:
    return packing_grain(1024)


planning = Race(
    "planning",
    title="Planning 10 million documents",
    method="""Packs for rows of 2,048, from 10 M lengths drawn from those of the documents above. Memory is the peak of
    the whole process, with JAX imported and the lengths themselves.""",
    figures=[Figure("time", "s"), Figure("peak memory", "MB"), Figure("rows full", "%", better="higher")],
    targets=[Bound(30), Bound(1000, figure="peak memory")],
    prepare=write_corpus,
)


@planning.ours()
def planning_ours() -> dict[str, float]:
    from jax_dataloader.text.planning import plan_rows

    lengths = np.random.default_rng(0).choice(np.load(data_folder("text") / "ids.npz")["lengths"] + 1, 10_000_000)
    start = time.perf_counter()
    rows = len(plan_rows(lengths, LENGTH).bounds) - 1
    seconds = time.perf_counter() - start
    return {"time": seconds, "peak memory": peak_memory(), "rows full": 100 * lengths.sum() / rows / LENGTH}


resuming = Race(
    "mix-resume",
    title="Resuming a mixture",
    method="""Three packed sources of the text above at weights 3 : 1 : 0.0004; the last makes the epoch long enough
    to have a step 1,000,000. Timed on a new iterator, from `set_state` until the first batch is on the device, with the
    start of its worker; the median of five. The first figure keeps the weights and the second changes them.""",
    figures=[Figure("resume", "s"), Figure("with new weights", "s")],
    targets=[Bound(0.1), Bound(0.1, figure="with new weights")],
    prepare=write_corpus,
)


@resuming.ours()
def resuming_ours() -> dict[str, float]:
    import jax

    from jax_dataloader.engine.plans.base import Bookmark
    from jax_dataloader.sharding import create_mixed_data_iterator

    step, weights = 1_000_000, [3, 1, 4e-4]
    configs = [text_config(data_shuffle_seed=seed) for seed in range(3)]
    original = create_mixed_data_iterator(configs, one_device(), weights)
    original._engine.cursor.move(Bookmark(0, step * BATCH, step))  # Walking there would take a quarter of an hour
    state = original.get_state()

    def resume(new_weights: list[float]) -> float:
        iterator = create_mixed_data_iterator(configs, one_device(), new_weights)
        start = time.perf_counter()
        iterator.set_state(state)
        batch = jax.block_until_ready(next(iterator))
        seconds = time.perf_counter() - start
        assert iterator.get_state()["step"] == step + 1
        assert new_weights != weights or np.array_equal(batch.targets, original.batch_at(step).targets)
        return seconds

    return {
        "resume": statistics.median(resume(weights) for _ in range(5)),
        "with new weights": statistics.median(resume([1, 1, 2e-4]) for _ in range(5)),
    }


many_hosts = Race(
    "many-hosts",
    title="One host of 1,024",
    method="""What one host spends on a step of 32 rows of its own, from the mixture above: alone, and as one of
    1,024 with a global batch of 32,768. The cluster is simulated: the loader's own plan and reader run with a placement
    that holds one 1,024th of each batch, and nothing is transferred. The median of three runs of 1,024 steps.""",
    figures=[Figure("step", "ms")],
    targets=[Ratio(0.8, of="one host of 1,024", over="the only host")],
    prepare=write_corpus,
)


def step_ms(hosts: int) -> float:
    from jax_dataloader.engine.options import Options
    from jax_dataloader.engine.placement import Placement
    from jax_dataloader.engine.plans.base import Bookmark
    from jax_dataloader.engine.plans.indexed import IndexedPlan
    from jax_dataloader.engine.reader import Reader
    from jax_dataloader.ordering import OrderRequest
    from jax_dataloader.text.packed import PackedDataset
    from jax_dataloader.views.mixed import MixedDataset

    class MiddleHost(Placement):
        def local_rows(self, size: int) -> NDArray[np.int64]:
            return np.arange(size // hosts) + hosts // 2 * (size // hosts)

    mix = MixedDataset([PackedDataset(documents(), LENGTH, END, seed=seed) for seed in range(3)], [3, 1, 4e-4])
    options = Options(batch_size=BATCH * hosts, shuffle=True, drop_last=True)
    plan = IndexedPlan(mix.epoch_order(OrderRequest(options.seed, True)), options)
    plan.placement = MiddleHost()
    reader = Reader(mix, plan.order, options)

    def run() -> None:
        steps = itertools.islice(plan.steps(Bookmark(0)), 1024)
        assert sum(len(reader.load(step).batch.targets) for step in steps) == 1024 * BATCH

    return 1e3 * median_seconds(run, repeat=3, warmup=0) / 1024


@many_hosts.ours("the only host")
def one_host() -> float:
    return step_ms(1)


@many_hosts.ours("one host of 1,024")
def one_host_of_many() -> float:
    return step_ms(1024)
