"""Every public name and signature of a release still works. Never regenerate a sample: add one for each release."""

import importlib
import inspect
import json
from pathlib import Path

import pytest

RELEASED = json.loads((Path(__file__).parent / "samples" / "api-0.1.0.json").read_text())
BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def find(name):
    module, _, attributes = name.partition(":")
    found = importlib.import_module(module)
    for attribute in attributes.split("."):
        found = getattr(found, attribute)
    return found


def parameters_of(function):
    """Each parameter as [name, kind, default], with None for no default."""
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def breaks(released, present):
    """The ways in which a call that fits `released` could fail, or mean something else, with `present`."""
    by_name = {name: (kind, default) for name, kind, default in present}
    kinds = {kind for kind, _ in by_name.values()}
    if [each[0] for each in released if each[1] in BY_POSITION] != [n for n, kind, _ in present if kind in BY_POSITION]:
        yield "the positional parameters differ"
    for name, kind, default in released:
        if kind.startswith("VAR"):
            if kind not in kinds:
                yield f"{name} is gone"
        elif name not in by_name:
            yield f"{name} is gone"
        elif default not in (None, by_name[name][1]):
            yield f"the default of {name} is {by_name[name][1]}, not {default}"
    for name in by_name.keys() - {each[0] for each in released}:
        if by_name[name][1] is None and not by_name[name][0].startswith("VAR"):
            yield f"{name} is new and has no default"


@pytest.mark.parametrize("module", RELEASED["names"])
def test_every_name_is_there(module):
    found = importlib.import_module(module)
    assert [name for name in RELEASED["names"][module] if not hasattr(found, name)] == []


def test_every_member_takes_the_same_arguments():
    faults = {}
    for name, released in RELEASED["members"].items():
        member = find(name)
        if released is not None and (found := list(breaks(released, parameters_of(member)))):
            faults[name] = found
    assert faults == {}


def test_a_changed_signature_is_noticed():
    released = parameters_of(lambda a, b=1: None)
    assert not list(breaks(released, parameters_of(lambda a, b=1, *, c=2: None)))
    for changed in [lambda a, b=2: None, lambda b, a=1: None, lambda a, b=1, c=2: None, lambda a, b=1, *, c: None]:
        assert list(breaks(released, parameters_of(changed)))
