"""The site's sidebar, in learning order."""

from pathlib import Path
from typing import Any

# A page goes where the first pattern that matches it stands, so the globs catch pages that are not named.
OUTLINE: list[Any] = [
    "index",
    {"Tutorials": ["tutorials/*"]},
    {"Guides": ["guides/*"]},
    "benchmarks",
    {"API": ["api/memory"]},
    {"Internals": ["api/*", "**/*"]},
]


def sidebar(notebooks: Path) -> list[Any]:
    """Quarto's `contents` for the pages under `notebooks`."""
    placed: set[Path] = set()

    def expand(entry: Any) -> list[Any]:
        if isinstance(entry, dict):
            [(title, entries)] = entry.items()
            contents = [item for each in entries for item in expand(each)]
            return [{"section": title, "contents": contents}] if contents else []
        found = [
            path.relative_to(notebooks) for path in notebooks.glob(f"{entry}.*") if path.suffix in (".ipynb", ".qmd")
        ]
        pages = [page for page in found if page not in placed and not any(part[0] in "._" for part in page.parts)]
        placed.update(pages)
        return [page.as_posix() for page in sorted(pages, key=lambda page: (page.stem != "index", page))]

    return [item for entry in OUTLINE for item in expand(entry)]
