"""The package's imports: they point downwards, form no cycle, and cost nothing until they are needed."""

import ast
import graphlib
import importlib.util
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = "jax_dataloader"

# Lowest first. A module may import from its own layer and from those before it.
LAYERS = [
    {"ordering", "memory", "progress", "exceptions"}
    | {"checks", "conversion", "fields", "printing", "private_apis", "read_ahead", "trees", "utils"},
    {"source", "storage"},
    {"views", "adapters", "transforms"},
    {"tables", "images", "video", "audio", "text", "shards", "folders"},
    {"engine"},
    {"loaders", "pipeline", "lm"},
    {"cli", "tests", "core", "data", "transform", "sharding", "datasets", "__main__"},
    {""},  # The package itself
]
LAYER_OF = {name: number for number, names in enumerate(LAYERS) for name in names}

FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted((ROOT / PACKAGE).rglob("*.py"))
    if path.name != "_modidx.py"
}


def top_name(module):
    return module.removeprefix(PACKAGE).lstrip(".").partition(".")[0]


def imports_of(module):
    """Our modules that `module` imports anywhere, inside functions too."""
    package = module if FILES[module].name == "__init__.py" else module.rpartition(".")[0]
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            found.update(name if (name := f"{origin}.{alias.name}") in FILES else origin for alias in node.names)
    return found & FILES.keys() - {module}


@pytest.fixture(scope="module")
def graph():
    return {module: imports_of(module) for module in FILES}


def test_every_module_has_a_layer():
    assert {top_name(module) for module in FILES} - LAYER_OF.keys() == set()


def test_no_module_imports_from_a_higher_layer(graph):
    assert f"{PACKAGE}.exceptions" in graph[f"{PACKAGE}.checks"]
    upwards = [
        f"{module} imports {other}"
        for module, others in graph.items()
        for other in sorted(others)
        if LAYER_OF[top_name(other)] > LAYER_OF[top_name(module)]
    ]
    assert upwards == []


def test_no_two_packages_import_each_other(graph):
    packages = {top_name(module): set() for module in graph}
    for module, others in graph.items():
        packages[top_name(module)] |= {top_name(other) for other in others} - {top_name(module)}
    assert set(graphlib.TopologicalSorter(packages).static_order()) == packages.keys()


def test_modules_form_no_cycle(graph):
    assert set(graphlib.TopologicalSorter(graph).static_order()) == FILES.keys()


def test_the_engine_names_no_adapter(graph):
    """It knows data by the protocol alone. A sampler is wrapped in the stream that any iterable gets."""
    kinds = {"adapters", "tables", "images", "video", "audio", "text", "shards", "folders"}
    engine = [module for module in graph if top_name(module) == "engine"]
    assert engine and {other for module in engine for other in graph[module] if top_name(other) in kinds} == set()
    asks = re.compile(r"\bUserDataset\b|isinstance\([^()]*\w+Dataset\b")
    assert [module for module in engine if asks.search(FILES[module].read_text(encoding="utf-8"))] == []


def test_only_private_apis_reaches_into_other_libraries():
    # A quoted "jaxlib" only names the library.
    unstable = re.compile(
        r"\bjax\.(_src|experimental|extend|interpreters|lib\b|core\.(?!Tracer))|(?<!\")jaxlib|torch[\w.]*\._"
    )
    found = {module for module, path in FILES.items() if unstable.search(path.read_text(encoding="utf-8"))}
    assert {top_name(module) for module in found} == {"private_apis"}, found


def test_no_code_reads_the_call_stack():
    reads = re.compile(r"currentframe|_getframe|inspect\.stack|extract_stack|walk_stack|\.f_back")
    assert [module for module, path in FILES.items() if reads.search(path.read_text(encoding="utf-8"))] == []


IMPORT_EVERYTHING = """
import importlib, json, os, sys, threading, warnings
import jax, numpy
from jax._src import xla_bridge

def settings():
    return repr([jax.config.values, dict(os.environ), warnings.filters, numpy.geterr(), numpy.get_printoptions()])

libraries, before = set(sys.modules), settings()
for module in sys.argv[1:]:
    importlib.import_module(module)
print(json.dumps({
    "libraries": sorted({name.partition(".")[0] for name in set(sys.modules) - libraries} - sys.stdlib_module_names),
    "backend started": xla_bridge.backends_are_initialized(),
    "settings changed": settings() != before,
    "threads": threading.active_count(),
}))
"""


def test_importing_starts_nothing_and_loads_no_other_library():
    modules = [module for module in FILES if top_name(module) != "__main__"]
    run = subprocess.run([sys.executable, "-c", IMPORT_EVERYTHING, *modules], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    report = json.loads(run.stdout)
    assert set(report.pop("libraries")) - {"jax", "jaxlib", "numpy", "__mp_main__"} == {PACKAGE}
    assert report == {"backend started": False, "settings changed": False, "threads": 1}
