"""Pre-training and fine-tuning data: token files, a trillion tokens, stored plans, `tokenize` and packed chats."""

import contextlib
import io
import json
import time
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks import Bound, Figure, Race, Ratio, data_folder, median_seconds, peak_memory, private_memory
from benchmarks.races import text
from benchmarks.races.text import BATCH, END, LENGTH, TOKENIZER


def shuffled(dataset: Any) -> Any:
    import jax

    import jax_dataloader as jdl

    return jdl.DataLoader(dataset, batch_size=BATCH, shuffle=True, drop_last=True, sharding=jax.devices()[0])


def write_raw() -> None:
    if not (path := data_folder("tokens") / "raw.bin").exists():
        text.write_corpus()
        stored = np.load(data_folder("text") / "ids.npz")
        np.insert(stored["ids"], stored["lengths"].cumsum(), END).astype("<u2").tofile(path)


token_files = Race(
    "token-files",
    title="Token files",
    job="Pre-train from token files",
    method="""One shuffled epoch of the 14 M tokens of the packing race, as one raw uint16 file, in rows of 2,048 and
    batches of 32, as six int32 arrays on the device, each batch waited for; the median of several epochs after a first,
    whose tokens and segments are checked. Grain reads a memory map with no threads, as its guide advises for data in
    memory, and makes the same arrays with NumPy, either for each row or for each batch.""",
    figures=[Figure("tokens", "M/s", better="higher")],
    targets=[Ratio(5, over="Grain")],
    rounds=3,
    prepare=write_raw,
)


def tokens_a_second(batches: Iterable[Any], repeat: int) -> float:
    import jax

    count = 0
    for batch in batches:
        inputs, segments = np.asarray(batch["inputs"]), np.asarray(batch["targets_segmentation"])
        assert np.array_equal(segments[:, -1], 1 + (inputs[:, 1:] == END).sum(1))
        count += inputs.size
    assert 0 < (data_folder("tokens") / "raw.bin").stat().st_size // 2 - count <= BATCH * LENGTH

    def epoch() -> None:
        for batch in batches:
            jax.block_until_ready(batch)

    return count / median_seconds(epoch, repeat=repeat, warmup=0) / 1e6


@token_files.ours()
def token_files_ours() -> float:
    import jax_dataloader as jdl

    rows = jdl.TokenDataset(data_folder("tokens") / "raw.bin", LENGTH, dtype="uint16", eod_token_id=END)
    return tokens_a_second(shuffled(rows), repeat=9)


def six_arrays(window: NDArray[Any]) -> dict[str, NDArray[np.int32]]:
    tokens, places = window.astype(np.int32), np.arange(LENGTH, dtype=np.int32)
    opens = tokens[..., :-1] == END
    opens[..., 0] = True
    segments, positions = opens.cumsum(-1, np.int32), places - np.maximum.accumulate(opens * places, -1)
    fields = {"inputs": tokens[..., :-1], "inputs_position": positions, "inputs_segmentation": segments}
    return fields | {"targets": tokens[..., 1:], "targets_position": positions, "targets_segmentation": segments}


def token_files_grain(by_row: bool) -> float:
    import grain
    import jax

    tokens = np.asarray(np.memmap(data_folder("tokens") / "raw.bin", "<u2", "r"))
    windows = np.lib.stride_tricks.sliding_window_view(tokens, LENGTH + 1)[::LENGTH]
    rows = grain.MapDataset.source(windows).shuffle(seed=0)
    batches = (
        rows.map(six_arrays).batch(BATCH, drop_remainder=True)
        if by_row
        else rows.batch(BATCH, drop_remainder=True).map(six_arrays)
    )
    return tokens_a_second(batches.to_iter_dataset(grain.ReadOptions(0, 0)).map(jax.device_put), repeat=3)


@token_files.peer("Grain")
def token_files_grain_by_row() -> float:
    return token_files_grain(by_row=True)


@token_files.peer("Grain, arrays made for each batch", once=True)
def token_files_grain_by_batch() -> float:
    return token_files_grain(by_row=False)


def write_trillion() -> None:
    for number in range(1000):
        if not (path := data_folder("trillion") / f"{number:03}.bin").exists():
            with path.open("wb") as file:
                file.truncate(2 * 10**9)


trillion = Race(
    "trillion-tokens",
    title="A trillion tokens",
    method="""10^12 tokens in 1,000 sparse files of uint16, shuffled, in rows of 2,048 and batches of 32. Each time runs
    from opening the files to the first batch on the device: once from the start, which also starts JAX's backend, and
    once from a state at step 10,000,000. Memory is the peak of the process above that after the import.""",
    figures=[Figure("first batch", "s"), Figure("resume", "s"), Figure("memory", "MB")],
    targets=[Bound(2), Bound(2, figure="resume"), Bound(300, figure="memory")],
    prepare=write_trillion,
)


@trillion.ours()
def trillion_ours() -> dict[str, float]:
    import jax

    import jax_dataloader as jdl

    def start(state: dict[str, Any] | None) -> tuple[float, Any]:
        began = time.perf_counter()
        loader = shuffled(jdl.TokenDataset(data_folder("trillion"), LENGTH, dtype="uint16", eod_token_id=END))
        if state:
            loader.set_state(state)
        jax.block_until_ready(next(loader))
        assert len(loader) == (10**12 - 1) // LENGTH // BATCH
        return time.perf_counter() - began, loader.get_state()

    imported, step = peak_memory(), 10_000_000
    first, state = start(None)
    resume, state = start(state | {"step": step, "row": step * BATCH})
    assert state["step"] == step + 1
    return {"first batch": first, "resume": resume, "memory": peak_memory() - imported}


def ten_million_packed() -> Any:
    import jax_dataloader as jdl

    folder = data_folder("documents")
    documents = jdl.TokenDataset(folder / "many", LENGTH, cache_dir=folder / "cache").documents
    return jdl.PackedDataset(documents, LENGTH, END)


def start_once() -> None:
    """A Megatron pair whose tokens are a sparse file, and a first start on it."""
    folder, count = data_folder("documents"), 10_000_000
    if not (folder / "many.bin").exists():
        text.write_corpus()
        lengths = np.random.default_rng(0).choice(np.load(data_folder("text") / "ids.npz")["lengths"], count)
        with (folder / "many.idx").open("wb") as index:
            index.write(b"MMIDIDX\0\0" + (1).to_bytes(8, "little") + b"\x08")
            index.write(np.array([count, count + 1], "<u8").data)
            index.write(lengths.astype("<i4").data)
            index.write((2 * (lengths.cumsum() - lengths)).astype("<i8").data)
            index.write(np.arange(count + 1, dtype="<i8").data)
        with (folder / "many.bin").open("wb") as file:
            file.truncate(2 * int(lengths.sum()))
    ten_million_packed()


second_start = Race(
    "second-start",
    title="A second start on 10 million packed documents",
    method="""A Megatron pair with 10 M documents whose lengths are drawn from those of the packing race, packed into
    rows of 2,048. Another process has made the plan. The time runs from opening the files to the first shuffled batch
    on the device. Memory is what the process then holds above that after the import. The last figure adds the pages of
    mapped files, which belong to the system's file cache and are mapped up to 2 MB at a time.""",
    figures=[Figure("first batch", "s"), Figure("memory", "MB"), Figure("with mapped files", "MB")],
    targets=[Bound(0.5), Bound(100, figure="memory"), Bound(100, figure="with mapped files")],
    prepare=start_once,
)


@second_start.ours()
def second_start_ours() -> dict[str, float]:
    import jax

    import jax_dataloader  # noqa: F401

    private, peak, began = private_memory(), peak_memory(), time.perf_counter()
    jax.block_until_ready(next(loader := shuffled(ten_million_packed())))
    seconds = time.perf_counter() - began
    assert loader.get_state()["step"] == 1
    return {"first batch": seconds, "memory": private_memory() - private, "with mapped files": peak_memory() - peak}


def write_lines() -> None:
    if not (path := data_folder("tokens") / "corpus.jsonl").exists():
        path.write_text("".join(json.dumps({"text": document}) + "\n" for document in text.texts()) * 4)


tokenising = Race(
    "tokenize",
    job="Tokenise a corpus",
    title="Tokenising a corpus",
    method="""The text of the packing race as one JSON Lines file, with GPT-2's tokenizer on all cores. Ours is the
    `tokenize` command, from the file to Megatron files that are flushed to disk. The limit is `encode_batch` alone, on
    texts that are in memory, 1,024 at a time, with nothing done with the ids. Loading the tokenizer is not timed.""",
    figures=[Figure("tokens", "M/s", better="higher")],
    targets=[Ratio(0.75, over="bare encode_batch")],
    prepare=write_lines,
    rounds=3,
)


@tokenising.ours()
def tokenising_ours() -> float:
    import jax_dataloader as jdl
    from jax_dataloader.cli import main
    from jax_dataloader.text.tokenizer import Tokenizer

    def run(path: Path) -> float:
        began = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            assert main(["tokenize", str(path), "--output", path.stem, "--tokenizer", TOKENIZER]) == 0
        return time.perf_counter() - began

    Path("warm.txt").write_text("Loads the tokenizer")
    run(Path("warm.txt"))
    seconds = run(data_folder("tokens") / "corpus.jsonl")
    record = json.loads(Path("corpus/corpus.meta.json").read_text())
    first = text.texts()[0]
    assert Tokenizer(TOKENIZER).decode(jdl.TokenDataset("corpus", LENGTH).documents[0][:-1]) == first
    return float(record["tokens"] - record["documents"]) / seconds / 1e6


@tokenising.limit("bare encode_batch")
def tokenising_bare() -> float:
    import tokenizers
    from huggingface_hub import hf_hub_download

    tokenizer: Any = tokenizers.Tokenizer.from_file(hf_hub_download(TOKENIZER, "tokenizer.json"))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    texts = [json.loads(line)["text"] for line in (data_folder("tokens") / "corpus.jsonl").read_bytes().splitlines()]
    tokenizer.encode_batch(["Loads the tokenizer"])
    began, count = time.perf_counter(), 0
    for first in range(0, len(texts), 1024):
        count += sum(map(len, tokenizer.encode_batch(texts[first : first + 1024], add_special_tokens=False)))
    return count / (time.perf_counter() - began) / 1e6


chats = Race(
    "packed-chats",
    title="Packed chats",
    method="""4,000 conversations of 1 to 8 exchanges, in which each message is 1 to 3 paragraphs of the Python
    documentation, rendered with the template of SmolLM2-135M-Instruct and packed whole into rows of 2,048. The few that
    do not fit are dropped. The time is that of the first start, which renders, tokenises and finds the answers.""",
    figures=[Figure("rows full", "%", better="higher"), Figure("preparing, once", "s")],
    targets=[Bound(98)],
)


@chats.ours()
def chats_ours() -> dict[str, float]:
    import jax_dataloader as jdl

    paragraphs, rng = text.paragraphs(), np.random.default_rng(0)

    def message(role: str) -> dict[str, str]:
        first = rng.integers(len(paragraphs))
        return {"role": role, "content": "\n\n".join(paragraphs[first : first + rng.integers(1, 4)])}

    conversations = [list(map(message, ["user", "assistant"] * int(turns))) for turns in rng.integers(1, 9, 4000)]
    began = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        rows = jdl.ChatDataset(conversations, "HuggingFaceTB/SmolLM2-135M-Instruct", LENGTH, too_long="drop")
    seconds = time.perf_counter() - began
    return {"rows full": 100 * (rows[:].inputs_segmentation > 0).mean(), "preparing, once": seconds}
