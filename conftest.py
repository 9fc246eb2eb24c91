"""Runs each notebook under nbs/ as one test, against the exported package instead of the notebook's own copy."""

import importlib
import json
import linecache
import os
import re
import sys
import types

import pytest

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
os.environ.setdefault("MPLBACKEND", "agg")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

NOT_RUN = re.compile(r"^#\s*\|\s*(exporti?\b|exports\b|eval:\s*false)", re.MULTILINE)
EXPORTS_TO = re.compile(r"^#\s*\|\s*default_exp\s+(\S+)", re.MULTILINE)


@pytest.fixture(autouse=True, scope="session")
def private_cache_folder(tmp_path_factory):
    os.environ["JAX_DATALOADER_CACHE"] = str(tmp_path_factory.mktemp("cache"))


def pytest_collect_file(parent, file_path):
    if file_path.suffix == ".ipynb":
        return Notebook.from_parent(parent, path=file_path)


class Notebook(pytest.File):
    def collect(self):
        def test_cells(monkeypatch):
            monkeypatch.chdir(self.path.parent)
            # As `__main__`, so that what a notebook defines reaches worker processes the way a user's code does.
            main = types.ModuleType("__main__")
            monkeypatch.setitem(sys.modules, "__main__", main)
            run_cells(self.path, vars(main))

        yield pytest.Function.from_parent(self, name="cells", callobj=test_cells)


def run_cells(path, namespace):
    importlib.import_module("jax_dataloader.utils").manual_seed(42)
    for number, cell in enumerate(json.loads(path.read_text(encoding="utf-8"))["cells"]):
        source = "".join(cell["source"])
        if cell["cell_type"] != "code" or NOT_RUN.search(source):
            continue
        if target := EXPORTS_TO.search(source):
            module = importlib.import_module(f"jax_dataloader.{target[1]}".removesuffix(".__init__"))
            namespace.update({name: value for name, value in vars(module).items() if not name.startswith("__")})
        label = f"{path.name}, cell {number}"
        linecache.cache[label] = (len(source), None, source.splitlines(keepends=True), label)
        exec(compile(source, label, "exec"), namespace)
