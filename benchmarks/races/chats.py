"""Conversations for fine-tuning: rendering, tokenising and masking them."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import Bound, Figure, Race, Ratio, data_folder
from benchmarks.races.text import paragraphs

TOKENIZER, CHATS = "HuggingFaceTB/SmolLM2-135M-Instruct", 20_000
# transformers finds masks only in a template with tags. This writes the same text as the tokenizer's own.
TAGGED = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\n' }}{% if m['role'] == 'assistant' %}"
    "{% generation %}{{ m['content'] + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ m['content'] + '<|im_end|>' }}{% endif %}{{ '\n' }}{% endfor %}"
)


def write_chats() -> None:
    if (folder := data_folder("chats")).joinpath("chats.jsonl").exists():
        return
    texts, rng = [text.strip()[:300] for text in paragraphs()], np.random.default_rng(0)
    for name, turns in [
        ("short", [4] * 2000),
        ("long", [400] * 20),
        ("chats", list(map(int, rng.integers(2, 7, CHATS)))),
    ]:
        with open(folder / f"{name}.jsonl", "w", encoding="utf-8") as file:
            for count in turns:
                roles = ["system", *["user", "assistant"] * count]
                messages = [{"role": role, "content": texts[rng.integers(len(texts))]} for role in roles]
                print(json.dumps({"messages": messages}), file=file)


chats = Race(
    "chats",
    job="Prepare chats for fine-tuning",
    title="Preparing conversations",
    method="""20,000 conversations in JSON Lines, each a system message and 2 to 6 questions with answers, cut from
    the Python documentation. Timed from the file to ids and loss masks on disk, with SmolLM2's tokenizer loaded and an
    empty cache. Ours is `ChatDataset` with the tokenizer's own template, and also plans the packs. The peer is
    `apply_chat_template` with `return_assistant_tokens_mask`, on a template with `generation` tags, under a batched
    `datasets.map` with a process for each core. Each uses the newest `tokenizers` that it allows. The second figure is
    the time for 8,000 answers in conversations of 400, over that in conversations of 4: 1 is growth in proportion.""",
    figures=[Figure("time", "s"), Figure("long over short", "x")],
    targets=[Ratio(1.5, over="transformers"), Bound(1.25, figure="long over short")],
    prepare=write_chats,
)


@chats.ours()
def chats_ours() -> dict[str, float]:
    import jax_dataloader as jdl

    def seconds(name: str, length: int) -> float:
        start = time.perf_counter()
        jdl.ChatDataset(data_folder("chats") / f"{name}.jsonl", TOKENIZER, length)
        return time.perf_counter() - start

    jdl.ChatDataset([{"prompt": "Hi", "completion": "Hello"}], TOKENIZER, 64)
    return {"time": seconds("chats", 4096), "long over short": seconds("long", 1 << 17) / seconds("short", 4096)}


@chats.peer("transformers")
def chats_transformers() -> float:
    sys.path.insert(0, str(Path(sys.prefix, "transformers")))  # Where `make bench` puts it, with its own tokenizers
    import datasets
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)

    def encode(batch: Any) -> Any:
        found = tokenizer.apply_chat_template(
            batch["messages"], chat_template=TAGGED, return_dict=True, return_assistant_tokens_mask=True
        )
        return {name: found[name] for name in ["input_ids", "assistant_masks"]}

    start = time.perf_counter()
    rows = datasets.Dataset.from_json(str(data_folder("chats") / "chats.jsonl"))
    rows = rows.map(encode, batched=True, num_proc=len(os.sched_getaffinity(0)), remove_columns="messages")
    seconds = time.perf_counter() - start
    assert len(rows) == CHATS and any(rows[0]["assistant_masks"])
    return seconds
