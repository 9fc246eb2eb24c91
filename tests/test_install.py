"""Each way of installing gives a working package outside the checkout, and each extra brings all that its jobs need.

These tests need the package index, and fetch the libraries from it once.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import venv
from configparser import ConfigParser
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
import soundfile
import xarray
from PIL import Image

from jax_dataloader.images.painting import decoder_name
from tools.lerobot_writer import write_video
from tools.shard_server import ShardServer

ROOT = Path(__file__).resolve().parent.parent
NOT_SOURCES = [".*", "__pycache__", "*.egg-info", "_docs", "_proc", "build", "dist", "*venv*", "*.so"]
LIST_REQUIREMENTS = "import importlib.metadata; print(importlib.metadata.requires('jax-dataloader'))"


def write_files(folder):
    folder.mkdir()
    shutil.copy(ROOT / "tests" / "install_program.py", folder)
    for name in ["a.tfrecord", "a.arecord"]:
        shutil.copy(ROOT / "tests" / "samples" / "shards" / "data" / name, folder)
    (folder / "table.csv").write_text("a,b,kind\n1,2.5,cat\n3,4.5,dog\n")
    table = pyarrow.csv.read_csv(folder / "table.csv")
    pyarrow.parquet.write_table(table, folder / "table.parquet")
    (folder / "table.jsonl").write_text("\n".join(map(json.dumps, table.to_pylist())))
    np.save(folder / "tokens.npy", np.arange(9, dtype=np.uint16))
    with tarfile.open(folder / "shard.tar", "w") as shard:
        for number, (name, colour) in enumerate([("blue/0.png", (0, 0, 255)), ("red/0.jpg", (255, 0, 0))]):
            for kind in ["photos", "clips"]:
                (folder / kind / name).parent.mkdir(parents=True)
            Image.new("RGB", (40, 30), colour).save(folder / "photos" / name)
            soundfile.write((folder / "clips" / name).with_suffix(".flac"), np.zeros(800), 8000)
            (folder / "label").write_text(str(number))
            shard.add(folder / "label", f"{number}.cls")

    shutil.copytree(ROOT / "tests" / "samples" / "tfds" / "shapes", folder / "shapes")
    (folder / "videos").mkdir()
    for name in ["0.mp4", "1.mp4"]:
        write_video(folder / "videos" / name, np.zeros((4, 16, 16, 3), np.uint8))
    weather = xarray.Dataset({"heat": ("time", [280.0, 281.0])})
    weather.to_zarr(folder / "weather.zarr")
    weather.to_netcdf(folder / "weather.nc")

    (folder / "tokenizer").mkdir()
    model = {"type": "WordLevel", "vocab": {"end": 0, "cat": 1, "dog": 2}, "unk_token": "end"}
    spec = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    config = {"eos_token": "end", "chat_template": "{% for each in messages %}{{ each.content }} end {% endfor %}"}
    (folder / "tokenizer" / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "tokenizer" / "tokenizer_config.json").write_text(json.dumps(config))
    messages = [{"role": "user", "content": "cat"}, {"role": "assistant", "content": "dog"}]
    (folder / "chats.jsonl").write_text(json.dumps({"messages": messages}))


def run(*command, cwd, **variables):
    # Without PYTHONPATH the checkout is out of sight, and with bytecode only the first import of JAX is slow.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def repository(tmp_path):
    """The working tree's sources, committed or not, as a new git repository."""
    folder = tmp_path / "repository"
    shutil.copytree(ROOT, folder, symlinks=True, ignore=shutil.ignore_patterns(*NOT_SOURCES))
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    run("git", *identity, "commit", "--message", "Sources", cwd=folder)
    return folder


def test_wheel_sdist_and_git_url(repository, tmp_path):
    # One test, so that one worker fills one environment: the first install starts from nothing and brings the
    # requirements, and the later ones must ask for exactly the same.
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", cwd=repository)
    [wheel], [sdist] = tmp_path.glob("dist/*.whl"), tmp_path.glob("dist/*.tar.gz")
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env" / "bin" / "python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    settings = ConfigParser()
    settings.read(ROOT / "settings.ini")

    has_kernel = decoder_name().startswith("the kernel")
    write_files(folder := tmp_path / "files")

    def installed():
        return {path.name.partition("-")[0] for path in tmp_path.glob("env/lib/*/site-packages/*.dist-info")}

    def check(source, extra="", **variables):
        run(*pip, "install", "--no-compile", f"{source}[{extra}]" if extra else source, cwd=tmp_path, **variables)
        with ShardServer(folder) as server:
            printed = run(python, "install_program.py", extra, server.url, cwd=folder)
        assert printed.split()[-1] == settings["DEFAULT"]["version"]
        assert ("the kernel" in printed) == (has_kernel and not variables), printed

    requirements = set()
    # The sdist is installed where no compiler works, and so runs without the image kernel.
    for source, variables in [(sdist, {"CC": "false"}), (f"git+{repository.as_uri()}", {}), (wheel, {})]:
        run(*pip, "uninstall", "--yes", "jax-dataloader", cwd=tmp_path)
        assert not list(tmp_path.glob("env/lib/*/site-packages/jax_dataloader/**/*.py"))
        check(source, **variables)
        assert "usage" in run(python.with_name("jax-dataloader"), "--help", cwd=tmp_path).lower()
        requirements.add(run(python, "-c", LIST_REQUIREMENTS, cwd=tmp_path))
    assert len(requirements) == 1

    required = installed()
    for extra in ["audio", "cloud", "records", "plot", "hf", "video", "xarray"]:
        check(wheel, extra)
        run(*pip, "uninstall", "--yes", *installed() - required, cwd=tmp_path)
