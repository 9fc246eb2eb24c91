"""The names, import paths and signatures that a release's user docs show still work.

The sample has a line for each import path, `jdl.core: DataLoader ...`, and then one for each function, class and
member, `jdl.Cache.get(key)`. A line changes only together with an upgrade step in CHANGELOG.md.
"""

import inspect
import pkgutil
from pathlib import Path
from typing import Unpack

import pytest

import jax_dataloader as jdl
from jax_dataloader.shards.base import ShardedSource, ShardOptions
from jax_dataloader.storage.access import Storage
from jax_dataloader.storage.objects import StorageOptions

SAMPLE = Path(__file__).parent / "samples" / "documented-0.1.0.txt"
IMPORT_PATHS, MEMBERS = (part.splitlines() for part in SAMPLE.read_text().split("\n\n"))
OPTIONS = [
    "batch_sampler",
    "batch_size",
    "buckets",
    "collate_fn",
    "dataset_id",
    "drop_last",
    "max_errors",
    "memory_limit",
    "num_workers",
    "on_error",
    "pad_last",
    "prefetch_factor",
    "progress",
    "sampler",
    "seed",
    "sharding",
    "shuffle",
    "shuffle_buffer",
    "shuffle_lanes",
    "timeout",
    "transform",
    "weights",
    "worker_init_fn",
    "worker_type",
]


def find(name):
    return pkgutil.resolve_name(name.replace("jdl", "jax_dataloader", 1))


def breaks(documented, present):
    """How a call that fits the parameters `documented`, as text, could fail or change its meaning with `present`."""
    before = inspect.signature(eval(f"lambda {documented}: None")).parameters
    now = {name: each for name, each in inspect.signature(present).parameters.items() if name != "self"}
    for keywords, taker in [(ShardOptions, ShardedSource), (StorageOptions, Storage)]:
        if "options" in now and now["options"].annotation == Unpack[keywords]:  # They go on to `taker`
            shared = inspect.signature(taker).parameters
            now |= {name: shared[name] for name in keywords.__annotations__}
    for position, (name, old) in enumerate(before.items()):
        if (new := now.get(name)) is None:
            yield f"{name} is gone"
        elif old.kind != old.KEYWORD_ONLY and (new.kind != old.kind or list(now).index(name) != position):
            yield f"{name} has moved"
        elif old.default is not old.empty and new.default != old.default:
            yield f"the default of {name} is {new.default!r}, not {old.default!r}"
    for name, new in now.items():
        if name not in before and new.default is new.empty and new.kind not in (new.VAR_POSITIONAL, new.VAR_KEYWORD):
            yield f"{name} is new and has no default"


@pytest.mark.parametrize("line", IMPORT_PATHS, ids=lambda line: line.partition(":")[0])
def test_each_import_path_has_its_names(line):
    path, names = line.split(": ")
    assert [name for name in names.split() if not hasattr(find(path), name)] == []


def test_each_documented_call_means_the_same():
    faults = []
    for line in MEMBERS:
        name, called, parameters = line.removesuffix(")").partition("(")
        owner, _, attribute = name.rpartition(".")
        if not hasattr(find(owner), attribute):
            faults.append(f"{name} is gone")
        elif called:
            member = find(name)
            function = member.__init__ if inspect.isclass(member) and not issubclass(member, tuple) else member
            faults += [f"{name}: {fault}" for fault in breaks(parameters, function)]
    # With no epoch, these two count steps across epochs. CHANGELOG.md has the upgrade step.
    changed = [f"jdl.BaseDataLoader.{name}: the default of epoch is None, not 0" for name in ["batch_at", "indices_at"]]
    assert faults == changed


def test_each_option_of_a_loader_is_a_keyword_and_an_attribute():
    plain = jdl.DataLoader(range(3))
    for name in OPTIONS:
        assert len(list(jdl.DataLoader(range(3), **{name: getattr(plain, name)}))) == 3, name


def test_a_changed_signature_is_noticed():
    assert not list(breaks("a, b=1", lambda a, b=1, *, c=2: None))
    for changed in [lambda a, b=2: None, lambda b, a=1: None, lambda a, *, b=1: None, lambda a, b=1, *, c: None]:
        assert list(breaks("a, b=1", changed))
