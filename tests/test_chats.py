"""ChatDataset against transformers: the same ids, and masks that decode to the answers, in each style of template."""

import itertools
import json

import pytest

import jax_dataloader as jdl
from tools.shard_server import ShardServer

SMOL, END, SAID = "HuggingFaceTB/SmolLM2-135M-Instruct", "<|im_end|>", "{{ m.content }}"
TEXTS = ["Say Yes", "Yes", "Yes<|im_end|>", "Déjà vu 🙂", "assistant", "user"]
TALK = [{"role": ["user", "assistant"][turn % 2], "content": text} for turn, text in enumerate(TEXTS)]


def style(user, assistant, start="", end="", prompt=None):
    turn = "{% if m.role == 'user' %}" + user + "{% else %}" + assistant + "{% endif %}"
    prompt = "{% if add_generation_prompt %}" + prompt + "{% endif %}" if prompt else ""
    return start + "{% for m in messages %}" + turn + "{% endfor %}" + end + prompt


QUESTION, ASK = f"Q:{SAID}\nA:\n", f"<|im_start|>user\n{SAID}{END}\n"
# Each has a template, and what is to be learnt of an answer.
STYLES = {
    "the tokenizer's own": (None, "{}" + END),
    "brackets": (style(f"[Q] {SAID} [A]", f" {SAID} {END}", start="{{ bos_token }}"), "{} " + END),
    "headers, trimmed": (
        style(f"me\n\n{SAID}{END}", "bot\n\n{{ m.content | trim }}" + END, end="<|endoftext|>"),
        "{}" + END,
    ),
    "no special token": (style(f"USER: {SAID}\n###\n", f"BOT: {SAID}\n###\n", prompt="BOT:"), "{}\n###"),
    "a note on the last question": (
        style("[Q]{% if loop.revindex <= 2 %}Be brief. {% endif %}" + SAID + "[A]", SAID + END),
        "{}" + END,
    ),
    "a channel after the prompt": (
        style(ASK, f"<|im_start|>bot\nfinal: {SAID}{END}\n", prompt="<|im_start|>bot\n"),
        "final: {}" + END,
    ),
    "tags": (style(QUESTION, "{% generation %}{{ m.content + eos_token }}{% endgeneration %} "), "{}" + END),
    "tags without the end": (
        style(QUESTION, "\n  {%- generation -%}\n " + SAID + "{% endgeneration %}" + END),
        "{}" + END,
    ),
}


@pytest.fixture(scope="module", params=[SMOL, "t5-small"])
def reference(request):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(request.param)
    tokenizer.add_special_tokens({"bos_token": "<|im_start|>", "eos_token": END})
    tokenizer.chat_template = tokenizer.chat_template or style(ASK, f"<|im_start|>bot\n{SAID}{END}\n")
    return tokenizer


@pytest.mark.parametrize("name", STYLES)
def test_ids_and_masks(reference, name):
    source, layout = STYLES[name]
    by_name = reference.name_or_path == SMOL
    row = jdl.ChatDataset([TALK], SMOL if by_name else reference, 200, chat_template=source)[0]
    row = row[row.inputs_segmentation > 0]
    ids = reference.apply_chat_template(TALK, chat_template=source, return_dict=False)
    assert row.inputs.tolist() == ids[:-1] and row.targets.tolist() == ids[1:]

    runs = itertools.groupby(zip(row.targets.tolist(), row.targets_segmentation, strict=True), lambda pair: pair[1])
    learnt = [[token for token, _ in run] for segment, run in runs if segment]
    answers = [reference.encode(layout.format(text), add_special_tokens=False) for text in TEXTS[1::2]]
    found, expected = (["".join(reference.decode(ids).split()) for ids in side] for side in [learnt, answers])
    assert found == expected


def test_show_batch_marks_what_is_learnt(capsys):
    parts = [jdl.ChatDataset([{"prompt": "2 + 2?", "completion": answer}], SMOL, 64) for answer in ["4", "Four"]]
    jdl.DataLoader(jdl.MixedDataset(parts), batch_size=2).show_batch()
    shown = capsys.readouterr().out
    assert "2 + 2?" in shown and f"⟦4{END}⟧" in shown and f"⟦Four{END}⟧" in shown


def test_show_batch_decodes_pairs_and_prompts(capsys):
    rows = [{"prompt": "2 + 2?", "chosen": "4", "rejected": "Five"}]
    jdl.DataLoader(jdl.PreferenceDataset(rows, SMOL, 64), batch_size=1).show_batch()
    jdl.DataLoader(jdl.PromptDataset(rows, "gpt2", 64), batch_size=1).show_batch()
    shown = capsys.readouterr().out
    assert f"⟦4{END}⟧" in shown and "Row 0, rejected" in shown and "<|endoftext|>2 + 2?" in shown and "!!" not in shown


def test_pairs_and_prompts_take_the_template_options():
    source = style("Q {{ mood }} " + SAID + END, f"A:{SAID}{END}", prompt="A:")
    options = {"chat_template": source, "template_variables": {"mood": "glad"}}
    rows = [{"prompt": "Hi", "chosen": "yes", "rejected": "no"}]
    pairs, prompts = (kind(rows, SMOL, 16, **options) for kind in [jdl.PreferenceDataset, jdl.PromptDataset])
    decode, rejected, prompt = pairs.traits().hints["decode"], pairs[0]["rejected"], prompts[0]
    assert decode(rejected.targets[rejected.inputs_segmentation > 0]).endswith(f"glad Hi{END}A:no{END}")
    assert decode(prompt["tokens"][prompt["mask"]]) == f"Q glad Hi{END}A:"


@pytest.mark.parametrize("kind", [jdl.PreferenceDataset, jdl.PromptDataset])
def test_pairs_and_prompts_are_sources_that_read_urls(tmp_path, kind):
    rows = [{"prompt": f"{number} + 1?", "chosen": str(number + 1), "rejected": "0"} for number in range(5)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with ShardServer(tmp_path) as server:
        source = kind(f"{server.url}/rows.jsonl", SMOL, 64, cache_dir=tmp_path / "cache")
        jdl.test_source(source, in_process=False)
        assert jdl.DataLoader(source).origins_at(7) == [f"{server.url}/rows.jsonl, line 3"]
