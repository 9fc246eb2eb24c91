"""Each way of installing gives a working package, with no extras, in an environment outside the checkout.

These tests need the package index, and fetch the required libraries from it once.
"""

import os
import shutil
import subprocess
import sys
import venv
from configparser import ConfigParser
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
NOT_SOURCES = [".*", "__pycache__", "*.egg-info", "_docs", "_proc", "build", "dist", "*venv*"]
LIST_REQUIREMENTS = "import importlib.metadata; print(importlib.metadata.requires('jax-dataloader'))"

FIRST_USE = """
import importlib.metadata, importlib.resources, importlib.util, sys
from pathlib import Path

import numpy as np
from PIL import Image

import jax_dataloader as jdl

assert Path(jdl.__file__).is_relative_to(sys.prefix), jdl.__file__
for optional in ["torch", "tensorflow", "grain", "datasets", "tokenizers", "matplotlib", "nbdev", "pytest"]:
    assert importlib.util.find_spec(optional) is None, optional
assert importlib.resources.files(jdl).joinpath("py.typed").is_file()
files = importlib.metadata.files("jax-dataloader")
assert {file.parts[0] for file in files if file.suffix == ".py"} == {"jax_dataloader"}

batches = jdl.DataLoader(np.arange(10), batch_size=4, shuffle=True)
assert sorted(np.concatenate(list(batches))) == list(range(10))

Path("table.csv").write_text("a,b,kind\\n1,2.5,cat\\n3,4.5,dog\\n")
[(features, labels)] = jdl.CSVLoader("table.csv", "kind", shuffle=False)
assert features.tolist() == [[1, 2.5], [3, 4.5]] and labels.tolist() == [0, 1]

for name, colour in [("blue/0.png", (0, 0, 255)), ("red/0.jpg", (255, 0, 0))]:
    Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (40, 30), colour).save(Path("photos", name))
[(images, labels)] = jdl.ImageLoader("photos", image_size=(8, 8), shuffle=False)
assert images.shape == (2, 8, 8, 3) and labels.tolist() == [0, 1]
assert np.allclose(images.mean(axis=(1, 2)), [[0, 0, 1], [1, 0, 0]], atol=0.02)
print(importlib.metadata.version("jax-dataloader"))
"""


def run(*command, cwd):
    # Without PYTHONPATH the checkout is out of sight, and with bytecode only the first import of JAX is slow.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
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

    requirements = set()
    for source in [wheel, sdist, f"git+{repository.as_uri()}"]:
        run(*pip, "install", "--no-compile", source, cwd=tmp_path)
        assert run(python, "-c", FIRST_USE, cwd=tmp_path).strip() == settings["DEFAULT"]["version"]
        assert "usage" in run(python.with_name("jax-dataloader"), "--help", cwd=tmp_path).lower()
        requirements.add(run(python, "-c", LIST_REQUIREMENTS, cwd=tmp_path))
        run(*pip, "uninstall", "--yes", "jax-dataloader", cwd=tmp_path)
        assert not list(tmp_path.glob("env/lib/*/site-packages/jax_dataloader/**/*.py"))
    assert len(requirements) == 1
