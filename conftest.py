"""Runs each notebook under nbs/ as one test, against the exported package instead of the notebook's own copy."""

import contextlib
import importlib
import json
import linecache
import os
import re
import sys
import types

import pytest
from beartype import BeartypeConf
from beartype.claw import beartype_package
from beartype.claw._ast.clawastmain import BeartypeNodeTransformer

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
os.environ.setdefault("MPLBACKEND", "agg")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

NOT_RUN = re.compile(r"^#\s*\|\s*(exporti?\b|exports\b|eval:\s*false)", re.MULTILINE)
EXPORTS_TO = re.compile(r"^#\s*\|\s*default_exp\s+(\S+)", re.MULTILINE)
HIDDEN = re.compile(r"^#\s*\|\s*hide\b", re.MULTILINE)


class WrongType(UserWarning):
    """A value that its annotation does not allow. Only a warning, so that the package's own checks still speak."""

    seen = []

    def __init__(self, message):
        super().__init__(message)
        self.seen.append(message)


def without_closures(transformer, function, _visit=BeartypeNodeTransformer.visit_FunctionDef):
    """Leave a function's inner functions to mypy. beartype would compile a check for them on every call."""
    body, function.body = function.body, []
    _visit(transformer, function)
    function.body = body
    return function


BeartypeNodeTransformer.visit_FunctionDef = without_closures
beartype_package(
    "jax_dataloader",
    conf=BeartypeConf(violation_type=WrongType, is_pep484_tower=True, claw_is_pep526=False, is_color=False),
)


@contextlib.contextmanager
def raises(*args, _raises=pytest.raises, **kwargs):
    """`pytest.raises`, within which a test may pass a wrong type on purpose."""
    before = len(WrongType.seen)
    with _raises(*args, **kwargs) as caught:
        yield caught
    del WrongType.seen[before:]


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "ignore:.*violates type hint")


@pytest.fixture(autouse=True)
def annotations_hold(monkeypatch):
    monkeypatch.setattr(pytest, "raises", raises)
    WrongType.seen.clear()
    yield
    assert not WrongType.seen, "\n".join(dict.fromkeys(message[:400] for message in WrongType.seen))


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
    failures = []
    for number, cell in enumerate(json.loads(path.read_text(encoding="utf-8"))["cells"]):
        source = "".join(cell["source"])
        if cell["cell_type"] != "code" or NOT_RUN.search(source):
            continue
        if target := EXPORTS_TO.search(source):
            module = importlib.import_module(f"jax_dataloader.{target[1]}".removesuffix(".__init__"))
            namespace.update({name: value for name, value in vars(module).items() if not name.startswith("__")})
        label = f"{path.name}, cell {number}"
        linecache.cache[label] = (len(source), None, source.splitlines(keepends=True), label)
        try:
            exec(compile(source, label, "exec"), namespace)
        except (Exception, pytest.fail.Exception) as error:
            failures.append(error)
            if not HIDDEN.search(source):  # Later cells build on the examples, but not on the hidden cases
                break
    if failures:
        raise failures[0] if len(failures) == 1 else BaseExceptionGroup(f"{len(failures)} cells failed", failures)
