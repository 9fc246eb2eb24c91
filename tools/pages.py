"""nbdev processors for the site, named in pyproject.toml.

They stand in for nbdev's own, whose links need a public address and whose signatures spell out every type alias.
"""

import ast
import functools
import importlib
import itertools
import json
import operator
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from fastcore.nbio import read_nb
from nbdev.process import Processor

from tools.sidebar import NOTEBOOKS, rendered, sections, sidebar
from tools.signatures import describe

# A fenced block, heading or link, which stay as they are, or else a name in backticks.
MENTION = re.compile(r"```.*?```|^#[^\n]*|\[[^\]\n]*\]\(|`(jdl\.(?:[a-z_]+\.)*)?([\w.]+)(?:\(\))?`", re.S | re.M)


def shown(source: str) -> list[ast.Call]:
    statements = [node.value for node in ast.parse(source).body if isinstance(node, ast.Expr)]
    return [node for node in statements if isinstance(node, ast.Call) and ast.unparse(node.func) == "show_doc"]


def code_cells(path: Path) -> list[str]:
    return [cell.source for cell in read_nb(path).cells if cell.cell_type == "code"]


@functools.cache
def documented() -> dict[str, Path]:
    """The notebook of each name that is on just one page of the sidebar, and cannot be taken for a plain word."""
    pages = defaultdict(set)
    for path in [NOTEBOOKS / page for page in sections() if page.parts[0] == "api"]:
        for source in code_cells(path):
            if re.search(r"^#\| *hide", source, re.M):
                continue
            names = [ast.unparse(call.args[0]) for call in shown(source)]
            if re.match(r"#\| *exports?\b", source):
                names += [
                    node.name for node in ast.parse(source).body if isinstance(node, ast.FunctionDef | ast.ClassDef)
                ]
            for name in names:
                if not name.startswith("_") and not (name.isalpha() and name.islower()):
                    pages[name].add(path)
    return {name: paths.pop() for name, paths in pages.items() if len(paths) == 1}


class ShowDocs(Processor):  # type: ignore[misc]
    """Replace each `show_doc` cell by its entries, taken from the exported package. No cell is run."""

    def begin(self) -> None:
        # nbdev adds the `show_doc` cells of one exported cell last name first.
        runs = itertools.groupby(self.nb.cells, lambda cell: cell.get("has_sd", False))
        self.nb.cells = [cell for added, run in runs for cell in list(run)[:: -1 if added else 1]]

    def cell(self, cell: Any) -> None:
        if cell.cell_type != "code" or not (calls := shown(cell.source)):
            return
        namespace = self.namespace
        entries = []
        for call in calls:
            first, _, rest = (name := ast.unparse(call.args[0])).partition(".")
            entries.append(describe(name, operator.attrgetter(rest)(namespace[first]) if rest else namespace[first]))
        cell.cell_type, cell.source = "markdown", "\n\n".join(entries)
        for key in "outputs", "execution_count":
            cell.pop(key, None)

    @functools.cached_property
    def namespace(self) -> dict[str, Any]:
        """What the notebook exports, and what it imports from the package."""
        names: dict[str, Any] = {}
        for source in code_cells(Path(self.nb.path_)):
            if target := re.search(r"^#\| *default_exp +(\S+)", source, re.M):
                names |= vars(importlib.import_module(f"jax_dataloader.{target[1]}".removesuffix(".__init__")))
            for node in ast.parse(source).body:
                if isinstance(node, ast.Import | ast.ImportFrom) and "jax_dataloader" in ast.unparse(node):
                    exec(ast.unparse(node), names)
        return names


class LinkNames(Processor):  # type: ignore[misc]
    """Link a name in backticks to its entry on another page."""

    def cell(self, cell: Any) -> None:
        if cell.cell_type == "markdown":
            cell.source = MENTION.sub(self.link, cell.source)

    def link(self, mention: re.Match[str]) -> str:
        here, there = Path(self.nb.path_).resolve(), documented().get(mention[2])
        # Guides also name other libraries' classes, and the home page is the README too.
        certain = here.parent != NOTEBOOKS and (mention[1] or here.parent.name != "guides")
        if there is None or there == here or not certain:
            return mention[0]
        return f"[{mention[0]}]({Path(os.path.relpath(there, here.parent)).as_posix()}#{mention[2].lower()})"


class WriteSidebar(Processor):  # type: ignore[misc]
    """Keep a page that is not in the sidebar out of the search. Beside the home page, write sidebar.yml."""

    def begin(self) -> None:
        page = Path(self.nb.path_).resolve().relative_to(NOTEBOOKS)
        if page not in sections():
            self.nb.cells[0].source = self.nb.cells[0].source.replace("---\n", "---\nsearch: false\n", 1)
        elif page == Path("index.ipynb"):
            settings = {
                "project": {"render": [each.as_posix() for each in rendered()]},
                "website": {"sidebar": {"contents": sidebar()}},
            }
            (NOTEBOOKS.parent / "_proc" / "sidebar.yml").write_text(json.dumps(settings))  # JSON is YAML
