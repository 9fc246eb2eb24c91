"""An nbdev processor, named in pyproject.toml, that fits saved outputs to the page."""

import textwrap
from typing import Any

from nbdev.process import Processor

WIDTH = 110


def as_shown(line: str) -> str:
    """What a terminal is left showing of `line`, folded if it is prose and not a row of a table."""
    line = line.rstrip("\r").rpartition("\r")[2]
    return line if "  " in line else textwrap.fill(line, WIDTH)


class TidyOutputs(Processor):  # type: ignore[misc]
    def cell(self, cell: Any) -> None:
        for output in cell.get("outputs", ()):
            if "text" in output:
                output["text"] = "\n".join(map(as_shown, "".join(output["text"]).split("\n"))).splitlines(keepends=True)
            # Given as HTML, a table makes Quarto load scripts from another host.
            if html := output.get("data", {}).pop("text/html", None):
                output["data"]["text/markdown"] = ["```{=html}\n", *html, "\n```"]
