"""`tokenize` as a scheduler runs it: in parts, again after a kill or a change, and from URLs and sources."""

import gzip
import json
import signal
import subprocess
import sys
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jax_dataloader as jdl
from jax_dataloader.cli import main
from jax_dataloader.text.tokenizer import Tokenizer
from tools.shard_server import ShardServer

TEXTS = [f"Line {number}, café" + " and more" * (number % 5) for number in range(30)]
# A job that is killed while it renames the files of its second output.
KILLED = """
import os, pathlib, signal, sys
from jax_dataloader.cli import main
replace = pathlib.Path.replace
def killing(path, target):
    replace(path, target)
    if target.name == "b.idx":
        os.kill(os.getpid(), signal.SIGKILL)
pathlib.Path.replace = killing
main(sys.argv[1:])
"""


@pytest.fixture
def command(tmp_path):
    (corpus := tmp_path / "corpus").mkdir()
    lines = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS[:10])
    (corpus / "a.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    pq.write_table(pa.table({"text": TEXTS[10:20]}), corpus / "b.parquet")
    (corpus / "c.txt").write_text("\r\n".join(TEXTS[20:]), "utf-8-sig", newline="")
    return ["tokenize", *map(str, corpus.iterdir()), "--output", str(tmp_path / "tokens"), "--tokenizer", "gpt2"]


def texts_in(folder):
    return [Tokenizer("gpt2").decode(ids) for ids in jdl.TokenDataset(folder, 8).documents]


@pytest.mark.parametrize("parts", [["0/2", "1/2"], ["1/2", "2/2"]])
def test_the_parts_do_each_input_once(command, tmp_path, capsys, parts):
    assert [main([*command, "--part", part]) for part in parts] == [0, 0]
    assert capsys.readouterr().out.count(" 0 already finished") == 2
    assert texts_in(tmp_path / "tokens") == [text + "<|endoftext|>" for text in TEXTS]


def test_a_killed_job_is_run_again(command, tmp_path, capsys):
    assert subprocess.run([sys.executable, "-c", KILLED, *command], check=False).returncode == -signal.SIGKILL
    for paths in ["tokens", "tokens/*.bin", ""]:
        with pytest.raises(ValueError, match=r"lacks 2 of its 3 files, such as b\.bin"):
            jdl.TokenDataset(tmp_path / paths, 8)
    assert len(texts_in(tmp_path / "tokens/a.bin")) == 10
    assert main(command) == 0 and "2 of 3 files tokenised, 1 already finished" in capsys.readouterr().out
    assert texts_in(tmp_path / "tokens") == [text + "<|endoftext|>" for text in TEXTS]
    assert main(["inspect", str(tmp_path / "tokens")]) == 0 and "'gpt2'" in capsys.readouterr().out


def write_lines(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n\n" for text in texts))
    return path


def ended(texts):
    return [text + "<|endoftext|>" for text in texts]


def test_each_document_is_there_once_after_any_change(tmp_path):
    def run():
        made = jdl.tokenize(tmp_path / "corpus", tmp_path / "tokens", "gpt2").made
        return made, sorted(texts_in(tmp_path / "tokens"))

    english = write_lines(tmp_path / "corpus/en/web.jsonl", TEXTS[:3])
    assert run() == (1, ended(TEXTS[:3]))
    write_lines(tmp_path / "corpus/de/web.jsonl", TEXTS[3:6])
    assert run() == (1, ended(TEXTS[:6]))
    english = english.rename(english.with_name("pages.jsonl"))
    assert run() == (0, ended(TEXTS[:6]))
    write_lines(english, TEXTS[:2])
    assert run() == (1, ended(TEXTS[:2] + TEXTS[3:6]))
    write_lines(english.rename(english.with_name("more.jsonl")), TEXTS[:3])
    with pytest.raises(ValueError, match="may repeat"):
        run()


def test_splits_stay_apart(tmp_path):
    write_lines(tmp_path / "corpus/train/a.jsonl", TEXTS[:3])
    write_lines(tmp_path / "corpus/test/b.jsonl", TEXTS[3:6])
    jdl.tokenize(tmp_path / "corpus", tmp_path / "tokens", "gpt2")
    assert texts_in(tmp_path / "tokens/train-*") == ended(TEXTS[:3])
    with pytest.raises(ValueError, match="several splits"):
        texts_in(tmp_path / "tokens")


@pytest.mark.parametrize("content", ["", "\n\n"])
def test_an_empty_input_is_refused(tmp_path, content):
    (tmp_path / "a.jsonl").write_text(content)
    with pytest.raises(ValueError, match="no document"):
        jdl.tokenize(tmp_path / "a.jsonl", tmp_path / "tokens", "gpt2")


def test_urls_are_read_and_leave_no_copy_and_no_secret(tmp_path):
    for number in range(2):
        write_lines(tmp_path / f"corpus/{number}.jsonl", TEXTS[5 * number :][:5])
    with ShardServer(tmp_path) as server:
        urls = f"{server.url}/corpus/{{0,1}}.jsonl?signature=SECRET"
        assert [jdl.tokenize(urls, tmp_path / "tokens", "gpt2").made for _ in range(2)] == [2, 0]
        remote = jdl.TokenDataset(f"{server.url}/tokens/{{0,1}}.bin", 8)
        assert remote.documents.row_origin(6) == f"{server.url}/corpus/1.jsonl, line 3"
    assert texts_in(tmp_path / "tokens") == ended(TEXTS[:10])
    written = b"".join(path.read_bytes() for path in (tmp_path / "tokens").rglob("*") if path.is_file())
    assert b"SECRET" not in written and b"and more" not in written


@pytest.mark.parametrize("urls", ["{0,1}.jsonl", "0.jsonl"], ids=["emptied", "removed"])
def test_a_remote_input_that_is_no_more_is_refused(tmp_path, urls):
    paths = [write_lines(tmp_path / f"{number}.jsonl", TEXTS[5 * number :][:5]) for number in range(2)]
    with ShardServer(tmp_path) as server:
        jdl.tokenize(f"{server.url}/{{0,1}}.jsonl", tmp_path / "tokens", "gpt2")
        paths[1].write_text("")
        with pytest.raises(ValueError, match=r"1\.bin .* emptied or removed"):
            jdl.tokenize(f"{server.url}/{urls}", tmp_path / "tokens", "gpt2")
        for path in tmp_path.glob("tokens/1.*"):
            path.unlink()
        assert jdl.tokenize(f"{server.url}/{urls}", tmp_path / "tokens", "gpt2").made == 0
    assert texts_in(tmp_path / "tokens") == ended(TEXTS[:5])


ROWS = [{"text": text, "number": number} for number, text in enumerate(TEXTS)]
SOURCES = {
    "dicts": lambda: ROWS,
    "strings": lambda: jdl.as_source(ROWS).map(lambda row: row["text"]),
    "bytes": lambda: [{"page": {"text": text.encode()}} for text in TEXTS],
    "hugging face": lambda: datasets.Dataset.from_list(ROWS),
    "table": lambda: pa.Table.from_pylist(ROWS),
    "generator": lambda: (row for row in ROWS),
}


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_any_source_is_tokenised_in_parts(tmp_path, make):
    assert jdl.tokenize(make(), tmp_path, "gpt2", part=(1, 3)).documents == 10
    assert [jdl.tokenize(make(), tmp_path, "gpt2", part=f"{part}/3").made for part in range(3)] == [1, 0, 1]
    assert sorted(texts_in(tmp_path)) == sorted(ended(TEXTS))


def test_a_source_that_gives_other_texts_is_refused(tmp_path):
    jdl.tokenize(jdl.as_source(ROWS).map(lambda row: row["text"]), tmp_path, "gpt2")
    with pytest.raises(ValueError, match="Choose another output|choose another output"):
        jdl.tokenize(jdl.as_source(ROWS).map(lambda row: row["text"].upper()), tmp_path, "gpt2")


def test_rows_name_the_lines_that_their_tokens_came_from(tmp_path):
    paths = [write_lines(tmp_path / f"{number}.jsonl", TEXTS[15 * number :][:15]) for number in range(2)]
    jdl.tokenize(paths, tmp_path / "tokens", "gpt2")
    lines = [f"{path}, line {line}" for path in paths for line in range(1, 30, 2)]
    rows = jdl.TokenDataset(tmp_path / "tokens", 16)
    owners = [line for line, ids in zip(lines, rows.documents, strict=True) for _ in ids]
    for row in range(len(rows)):
        assert rows.row_origin(row).split("; ") == list(dict.fromkeys(owners[16 * row :][:17]))
    assert jdl.DataLoader(rows, batch_size=2).origins_at(1) == [rows.row_origin(2), rows.row_origin(3)]
    packed, decode = jdl.PackedDataset(rows.documents, 32, rows.eod_token_id), Tokenizer("gpt2").decode
    for number, row in enumerate(packed):
        named = [TEXTS[lines.index(origin)] for origin in packed.row_origin(number).split("; ")]
        assert decode(row.targets[row.targets_segmentation > 0]) == "".join(ended(named))


def test_a_state_saved_with_no_end_token_still_loads():
    path = Path(__file__).parent / "samples/tokenized/v1"
    before, now = (jdl.DataLoader(jdl.TokenDataset(path, 2, eod_token_id=mark)) for mark in [False, None])
    next(before)
    now.set_state(before.get_state())
    assert next(now).targets.tolist() == next(before).targets.tolist()
