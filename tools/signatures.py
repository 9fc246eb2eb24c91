"""The Markdown for one function, class or property: its signature as written, its docstring and its parameters."""

import ast
import dataclasses
import inspect
import io
import re
import sys
import textwrap
import tokenize
from collections.abc import Iterator
from typing import Any, NamedTuple

WIDTH = 88  # of a signature's line


class Parameter(NamedTuple):
    name: str  # with its stars; a bare star opens the keyword-only ones
    type: str = ""
    default: str = ""
    note: str = ""


class Definition:
    """The parsed source of a function or class, with its comments."""

    def __init__(self, thing: Any) -> None:
        self.source = textwrap.dedent(inspect.getsource(thing))
        self.node: Any = ast.parse(self.source).body[0]
        tokens = tokenize.generate_tokens(io.StringIO(self.source).readline)
        self.comments = {token.start[0]: token for token in tokens if token.type == tokenize.COMMENT}

    def text(self, node: ast.expr | None) -> str:
        return " ".join((ast.get_source_segment(self.source, node) or "").split()) if node else ""

    def note(self, first: int, last: int) -> str:
        """The comments beside lines `first` to `last`, and on lines of their own just above."""
        while first - 1 in self.comments and self.comments[first - 1].line.lstrip().startswith("#"):
            first -= 1
        texts = [self.comments[line].string for line in range(first, last + 1) if line in self.comments]
        return " ".join(text.split("# type:")[0].split("# noqa")[0].lstrip("# ") for text in texts).strip()

    def parameter(self, name: str, node: ast.arg | ast.AnnAssign, default: ast.expr | None) -> Parameter:
        note = self.note(node.lineno, (default or node).end_lineno or node.lineno)
        return Parameter(name, self.text(node.annotation).strip("\"'"), self.text(default), note)

    def arguments(self) -> Iterator[Parameter]:
        args = self.node.args
        positional = args.posonlyargs + args.args
        for arg, default in zip(
            positional, [None] * (len(positional) - len(args.defaults)) + args.defaults, strict=True
        ):
            if arg.arg not in ("self", "cls"):
                yield self.parameter(arg.arg, arg, default)
        if args.vararg:
            yield self.parameter(f"*{args.vararg.arg}", args.vararg, None)
        elif args.kwonlyargs:
            yield Parameter("*")
        for arg, default in zip(args.kwonlyargs, args.kw_defaults, strict=True):
            yield self.parameter(arg.arg, arg, default)
        if args.kwarg:
            yield self.parameter(f"**{args.kwarg.arg}", args.kwarg, None)

    def fields(self) -> Iterator[Parameter]:
        for node in self.node.body:
            if isinstance(node, ast.AnnAssign):
                yield self.parameter(self.text(node.target), node, node.value)


def constructor(cls: Any) -> list[Parameter]:
    if inspect.isfunction(cls.__init__) and cls.__init__.__code__.co_filename.endswith(".py"):
        ours = cls.__init__.__module__.startswith("jax_dataloader")
        return list(Definition(cls.__init__).arguments()) if ours else []
    if not (dataclasses.is_dataclass(cls) or hasattr(cls, "_fields")):
        return []
    bases = [base for base in reversed(cls.__mro__) if base.__module__.startswith("jax_dataloader")]
    written = {field.name: field for base in bases for field in Definition(base).fields()}
    parameters: list[Parameter] = []
    maker = cls.__new__ if hasattr(cls, "_fields") else cls.__init__
    for name, real in list(inspect.signature(maker).parameters.items())[1:]:
        if real.kind is real.KEYWORD_ONLY and Parameter("*") not in parameters:
            parameters.append(Parameter("*"))
        parameters.append(written[name]._replace(default="" if real.default is real.empty else repr(real.default)))
    return parameters


def import_path(name: str, thing: Any) -> str:
    """The shortest way to reach `thing` from `import jax_dataloader as jdl`."""
    parts = getattr(thing, "__module__", "").split(".")
    for module in (".".join(parts[:end]) for end in range(1, len(parts) + 1)):
        if getattr(sys.modules.get(module), name, None) is thing:
            return f"{module.replace('jax_dataloader', 'jdl', 1)}.{name}"
    return name


def call(name: str, parameters: list[Parameter], typed: bool) -> str:
    def spell(each: Parameter) -> str:
        if typed and each.type:
            return f"{each.name}: {each.type}" + (f" = {each.default}" if each.default else "")
        return each.name + (f"={each.default}" if each.default else "")

    parts = [spell(each) for each in parameters]
    if len(line := f"{name}({', '.join(parts)})") <= WIDTH:
        return line
    lines = ["   "]
    for part in parts:
        if lines[-1].strip() and len(lines[-1]) + len(part) > WIDTH:
            lines.append("   ")
        lines[-1] += f" {part},"
    return "\n".join([f"{name}(", *lines, ")"])


def table(parameters: list[Parameter]) -> str:
    def as_code(note: str) -> str:
        return re.sub(r'`[^`]*`|("[^"`]*")', lambda found: f"`{found[1]}`" if found[1] else found[0], note)

    # A list table, because types hold the `|` that would end a cell of a pipe table.
    rows = [("Parameter", "Type", "Meaning")] + [
        (f"`{each.name}`", f"`{each.type}`" if each.type else "", each.note) for each in parameters if each.name != "*"
    ]
    items = "\n".join(f"- - {name}\n  - {kind}\n  - {as_code(note)}" for name, kind, note in rows)
    return f':::: parameters\n::: {{.list-table tbl-colwidths="[24,26,50]"}}\n{items}\n:::\n::::'


def describe(name: str, thing: Any) -> str:
    """The entry for `thing`, headed `name`."""
    parameters: list[Parameter] = []
    returns = ""
    function = thing.fget if isinstance(thing, property) else getattr(thing, "func", thing)
    if inspect.isclass(thing):
        parameters = constructor(thing)
    else:
        definition = Definition(function)
        parameters, returns = list(definition.arguments()), definition.text(definition.node.returns).strip("\"'")
    noted = any(each.note for each in parameters)
    if not callable(thing):
        signature = f"{name}: {returns}"
    elif inspect.isclass(thing):
        bases = ", ".join(base.__name__ for base in thing.__bases__ if base not in (object, tuple))
        signature = call(import_path(name, thing), parameters, not noted) + (f"  # extends {bases}" if bases else "")
    else:
        signature = call(import_path(name, thing), parameters, not noted) + f" -> {returns}"
    heading = name.replace("_", r"\_")
    blocks = [f"### {heading} {{.symbol}}", f"```python\n{signature}\n```", inspect.getdoc(function) or ""]
    return "\n\n".join([*blocks, table(parameters) if noted else ""]).strip()
