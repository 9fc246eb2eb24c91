"""What it costs to know a run: ids beside each batch, and the origins of any step."""

import json
import statistics
import time
from typing import Any

from benchmarks import Bound, Figure, Race, data_folder, median_seconds
from benchmarks.races.text import BATCH, END, LENGTH, TOKENIZER, texts
from benchmarks.races.tokens import write_raw

host_fields = Race(
    "host-fields",
    title="Ids beside each batch",
    method="""The epoch of the token files race, with and without each row's number as a 64-bit host field. The two take
    turns, and the cost is the median of 40 turns. It includes that of `with_row_numbers`.""",
    figures=[Figure("cost", "%"), Figure("plain epoch", "ms")],
    targets=[Bound(5)],
    prepare=write_raw,
)


@host_fields.ours()
def host_fields_ours() -> dict[str, float]:
    import jax

    import jax_dataloader as jdl

    rows = jdl.TokenDataset(data_folder("tokens") / "raw.bin", LENGTH, dtype="uint16", eod_token_id=END)
    options: Any = {"batch_size": BATCH, "shuffle": True, "drop_last": True, "sharding": jax.devices()[0]}
    plain = jdl.DataLoader(rows, **options)
    numbered = jdl.DataLoader(rows.with_row_numbers(), host_fields="row", **options)
    assert numbered.batch_at(7)["row"].tolist() == plain.indices_at(7).tolist()

    def epoch(loader: Any, field: str | None) -> float:
        start = time.perf_counter()
        for batch in loader:
            jax.block_until_ready(batch if field is None else batch[field])
        return time.perf_counter() - start

    turns = [(epoch(plain, None), epoch(numbered, "data")) for _ in range(40)]
    return {
        "cost": 100 * statistics.median(second / first - 1 for first, second in turns),
        "plain epoch": 1e3 * statistics.median(first for first, _ in turns),
    }


def write_tokenized() -> None:
    import jax_dataloader as jdl

    if not (path := data_folder("origins") / "docs.jsonl").exists():
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts()))
    jdl.tokenize(path, data_folder("origins") / "tokens", TOKENIZER)


origins = Race(
    "origins",
    title="The documents behind a step",
    method="""`origins_at` for a batch of 32 rows of 2,048 tokens, which hold about 250 documents. The rows are a mix of
    `tokenize`'s output as running text and as packed documents, with a schedule of weights and a ramp of batch sizes.
    The figure is the slowest of steps 0, 1,000, 10^6 and 10^9, each as the first call on new sources and a new
    loader.""",
    figures=[Figure("slowest", "s")],
    targets=[Bound(0.1)],
    prepare=write_tokenized,
)


@origins.ours()
def origins_ours() -> float:
    import jax_dataloader as jdl

    def first_call(step: int) -> float:
        tokens = jdl.TokenDataset(data_folder("origins") / "tokens", LENGTH)
        packed = jdl.PackedDataset(tokens.documents, LENGTH, END, add_eod=False)
        mix = jdl.MixedDataset([tokens, packed], {0: [3, 1], 20_000: [1, 3]})
        loader = jdl.DataLoader(mix, batch_size={0: BATCH // 2, 500: BATCH}, shuffle=True, drop_last=True)
        seconds = median_seconds(lambda: loader.origins_at(step), repeat=1, warmup=0)
        assert all("docs.jsonl, line" in origin for origin in loader.origins_at(step))
        return seconds

    return max(map(first_call, [0, 1000, 10**6, 10**9]))
