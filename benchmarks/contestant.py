"""The process of one contestant: `python -m benchmarks.contestant AREA RACE OUTPUT [CONTESTANT]`."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path

from benchmarks.race import races_in


def main(area: str, name: str, output: str, contestant: str | None = None) -> None:
    """Write the contestant's figures to `output`. With no contestant, prepare the race."""
    race = races_in(area)[name]
    figures: Mapping[str, float] = {}
    if contestant is not None:
        result = race.contestants[contestant].measure()
        figures = result if isinstance(result, Mapping) else {race.figures[0].name: result}
    elif race.prepare is not None:
        race.prepare()
    if unknown := set(figures) - {figure.name for figure in race.figures}:
        raise ValueError(f"The race {name!r} declares no figure {sorted(unknown)}.")
    Path(output).write_text(json.dumps({key: float(value) for key, value in figures.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
