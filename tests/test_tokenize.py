"""`jax-dataloader tokenize` as a scheduler runs it: in parts, and again after a kill."""

import gzip
import json
import signal
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jax_dataloader as jdl
from jax_dataloader.cli import main
from jax_dataloader.text.tokenizer import Tokenizer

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
    return ["tokenize", str(corpus), "--output", str(tmp_path / "tokens"), "--tokenizer", "gpt2"]


def texts_in(folder):
    return [Tokenizer("gpt2").decode(ids) for ids in jdl.TokenDataset(folder, 8).documents]


@pytest.mark.parametrize("parts", [["0/2", "1/2"], ["1/2", "2/2"]])
def test_the_parts_do_each_input_once(command, tmp_path, capsys, parts):
    assert [main([*command, "--part", part]) for part in parts] == [0, 0]
    assert capsys.readouterr().out.count(" 0 already finished") == 2
    assert texts_in(tmp_path / "tokens") == [text + "<|endoftext|>" for text in TEXTS]


def test_a_killed_job_is_run_again(command, tmp_path, capsys):
    assert subprocess.run([sys.executable, "-c", KILLED, *command], check=False).returncode == -signal.SIGKILL
    with pytest.raises(FileNotFoundError, match=r"b\.idx has no \.bin"):
        jdl.TokenDataset(tmp_path / "tokens", 8)
    assert main(command) == 0 and "2 of 3 files tokenised, 1 already finished" in capsys.readouterr().out
    assert texts_in(tmp_path / "tokens") == [text + "<|endoftext|>" for text in TEXTS]
    assert main(["inspect", str(tmp_path / "tokens")]) == 0 and "'gpt2'" in capsys.readouterr().out
