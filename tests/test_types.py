"""A user's mypy accepts the loaders' options, and catches wrong ones."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# Only the loaders and NumPy's stubs are analysed, which takes a fraction of the time.
SETTINGS = """
[mypy]
follow_imports = skip
ignore_missing_imports = True
[mypy-jax_dataloader,jax_dataloader.loaders.*]
follow_imports = silent
"""

PROGRAM = """\
import jax_dataloader as jdl

shared: jdl.loaders.LoaderOptions = {"batch_size": 4, "on_error": "skip"}
jdl.DataLoader([1], **shared)
jdl.DataLoader([1], "pytorch", None, None, pin_memory=True)
jdl.DataLoaderJAX([1], shuffle="blocks", num_workers="auto", weights="balanced").repeat(5)
jdl.CSVLoader("a.csv", "label", shuffle="full", drop_last=True).show_batch(count=2)
jdl.DataLoader([1], pad_lats=True)  # wrong
jdl.DataLoader([1], on_error="ignore")  # wrong
jdl.DataLoader([1], shuffle="yes")  # wrong
jdl.DataLoader([1], num_workers="many")  # wrong
jdl.DataLoaderJAX([1], timeout="3s")  # wrong
jdl.DataLoaderConfig(target_colum="label")  # wrong
jdl.CSVLoader("a.csv", "label", worker_type="fork")  # wrong
jdl.ImageLoader("photos", progress="on")  # wrong
jdl.DataLoader([1]).repeat("5")  # wrong
jdl.DataLoader([1]).show_batch(rows=2)  # wrong
"""


def test_mypy_reports_each_wrong_option_and_nothing_else(tmp_path):
    (tmp_path / "mypy.ini").write_text(SETTINGS)
    (tmp_path / "user.py").write_text(PROGRAM)
    options = ["--config-file", tmp_path / "mypy.ini", "--cache-dir", tmp_path / "cache"]
    command = [sys.executable, "-m", "mypy", *options, tmp_path / "user.py"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    found = {int(line.split(":")[1]) for line in run.stdout.splitlines() if ": error:" in line}
    wrong = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert found == wrong, run.stdout + run.stderr
