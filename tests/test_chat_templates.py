"""Every chat template that trl ships: transformers' ids, and the masks of the template's training twin."""

import datetime
import functools
import importlib.metadata
import itertools
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from jax_dataloader.text.conversations import read_conversation
from jax_dataloader.text.template import ChatTemplate
from jax_dataloader.text.tokenizer import Tokenizer

FOLDER = Path(importlib.metadata.distribution("trl").locate_file("trl/chat_templates"))
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
MARKS = {"bos_token": "<|bos|>", "eos_token": "<|eos|>"}


def user(text):
    return {"role": "user", "content": f"OTHER {text}"}


def answer(text, **more):
    return {"role": "assistant", "content": f"ANSWER {text}", **more}


def reasoning(text):
    return dict.fromkeys(["reasoning_content", "reasoning", "thinking"], text)


def calls(*cities):
    made = [
        {"type": "function", "id": f"weather0{number}", "function": {"name": "weather", "arguments": {"city": city}}}
        for number, city in enumerate(cities)
    ]
    results = [{"role": "tool", "name": "weather", "tool_call_id": call["id"], "content": "OTHER 7"} for call in made]
    return [{"role": "assistant", "tool_calls": made}, *results]


CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "OTHER"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "OTHER tool", "parameters": CITY}}]
CHATS = {
    "plain": [user("Hi"), answer("Hello")],
    "turns": [user("Hi"), answer("one\n\ntwo"), user("ANSWER one"), answer("Déjà 🙂"), user("Hi"), answer("3")],
    "system": [{"role": "system", "content": "OTHER Be brief"}, user("Hi"), answer("1"), user("So?"), answer("2")],
    "reasoning": [user("Hi"), answer("1", **reasoning("Hm")), user("So?"), answer("2", **reasoning("ANSWER 2"))],
    "blanks": [user("Hi \n"), answer("1 \n"), {"role": "user", "content": ""}, answer("2"), user("Bye")],
    "call": [user("Cold?"), *calls("Oslo"), answer("Yes"), user("Thanks"), answer("Bye")],
    "call with words": [user("Cold?"), calls("Oslo")[0] | answer("I look"), calls("Oslo")[1], answer("Yes")],
    "last call": [user("Cold?"), calls("Oslo")[0]],
    "two calls": [user("Cold?"), *calls("Oslo", "Lima"), answer("Yes")],
}


def said_by(messages, roles):
    """The first line of what `roles` say, and the arguments of their calls."""
    own = [message for message in messages if message["role"] in roles]
    cities = [call["function"]["arguments"]["city"] for message in own for call in message.get("tool_calls", [])]
    return [message["content"].split("\n")[0].strip() for message in own if "tool_calls" not in message] + cities


def reference(source, messages, tools, variables):
    """What transformers renders, and the text of its `generation` blocks. None if it cannot render the chat."""
    from transformers.utils.chat_template_utils import render_jinja_template

    def as_parts(message):
        return message | {"content": [{"type": "text", "text": message.get("content", "")}]}

    def with_call(message, filling, dump):
        made = [
            c | {"function": c["function"] | {"arguments": dump(c["function"]["arguments"])}}
            for c in message.get("tool_calls", [])
        ]
        return filling | message | {"tool_calls": made} if made else message

    for form, filling, dump in itertools.product(
        [dict, as_parts], [{}, {"content": ""}, {"content": None}], [dict, json.dumps]
    ):
        fitted = [with_call(form(message), filling, dump) for message in messages]
        try:
            [text], [blocks] = render_jinja_template(
                [fitted], tools, chat_template=source, return_assistant_tokens_mask=True, **variables
            )
        except Exception:  # The template refuses this form
            continue
        if all(words in text for words in said_by(messages, ["user", "assistant", "tool"])):
            return text, [text[start:stop] for start, stop in blocks]
    return None


def untagged(source):
    return re.sub(r"(\{%-?\s*)(end)?generation", lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source)


def squeezed(parts):
    """Twins also learn the line break after a stop token, which no model generates."""
    return re.sub(r"\s", "", "".join(parts))


@pytest.fixture(autouse=True)
def same_day(monkeypatch):
    """transformers reads the real clock."""
    clock = SimpleNamespace(now=lambda: datetime.datetime(2024, 7, 26))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer("gpt2")


def render(template, messages, tools):
    row = {"messages": messages, "tools": tools}
    text, spans = template.render(read_conversation(row, "messages"))
    return text, [text[start:stop] for start, stop in spans]


@pytest.mark.parametrize("name", ["deepseekv3_v5", "gemma4_v5", "gptoss", "llama3_1_v2", "mistral_medium_3_5", "qwen3"])
def test_an_answer_that_opens_a_chat_or_follows_another(name, tokenizer):
    template = ChatTemplate(tokenizer, (FOLDER / f"{name}.jinja").read_text("utf-8"), MARKS)
    system, result = CHATS["system"][0], {"role": "user", "content": "<tool_response>OTHER</tool_response>"}
    messages = [system, answer("1"), user("Hi"), answer("2"), answer("3"), result, answer("4")]
    _, learnt = render(template, messages, None)
    assert all(f"ANSWER {number}" in text for number, text in enumerate(learnt, 1))
    assert len(learnt) == 4 and "OTHER" not in "".join(learnt)


@pytest.mark.parametrize("name", NAMES)
def test_texts_and_masks(name, tokenizer):
    source, twin_path = (FOLDER / f"{name}.jinja").read_text("utf-8"), FOLDER / f"{name}_training.jinja"
    twin = twin_path.read_text("utf-8") if twin_path.exists() else None

    @functools.cache
    def compiled(source, thinks):
        return ChatTemplate(tokenizer, source, MARKS | {"enable_thinking": thinks})

    for kind, messages in CHATS.items():
        tools, variables = TOOLS if "call" in kind else None, MARKS | {"enable_thinking": kind == "reasoning"}
        template = compiled(source, kind == "reasoning")
        if (expected := reference(source, messages, tools, variables)) is None:
            assert kind not in ("plain", "turns", "reasoning")
            with pytest.raises(ValueError, match="cannot render"):
                render(template, messages, tools)
            continue
        text, learnt = render(template, messages, tools)
        assert text.startswith(expected[0]), kind
        assert text[len(expected[0]) :] in (("", "<|user|>", "<|observation|>") if "glm" in name else ("",)), kind
        assert "OTHER" not in "".join(learnt), kind
        assert all(words in "".join(learnt) for words in said_by(messages, ["assistant"])), kind

        if (name, kind) == ("diffusion_gemma", "call with words"):  # It moves the words to after the result
            continue
        if oracle := twin and reference(twin, messages, tools, variables):
            if oracle[0] != text:  # The twin writes another text, so its tags are taken out and found again
                text, learnt = render(compiled(untagged(twin), kind == "reasoning"), messages, tools)
            # These twins leave out the "</think>" that closes a past turn's reasoning. GLM's twins learn it.
            ignored = "</think>" if name.startswith("deepseekv4") else ""
            assert text == oracle[0], kind
            assert squeezed(learnt).replace(ignored, "") == squeezed(oracle[1]).replace(ignored, ""), kind
