"""Run the races. With no arguments: all but the slow ones, then save results.json and write the benchmarks page."""

import argparse
import json
import signal
import sys

from benchmarks.page import RESULTS, as_text, write_page
from benchmarks.race import Race, areas, races_in
from benchmarks.runner import Result, describe_machine, run_race


def save(result: Result, races: list[Race]) -> None:
    """Put one race's result in results.json and on the page, so that a run which is stopped keeps what it measured."""
    saved = json.loads(RESULTS.read_text())["races"] if RESULTS.exists() else []
    latest = {each["name"]: each for each in [*saved, result]}
    listed = [latest[race.name] | {"slow": race.slow, "job": race.job} for race in races if race.name in latest]
    results = {"machine": describe_machine(), "races": listed}
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    write_page(results)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help="areas or races to run; their results are only printed")
    parser.add_argument("--only", action="append", default=[], metavar="CONTESTANT", help="may be repeated")
    parser.add_argument("--save", action="store_true", help="also replace the named races in the results and page")
    parser.add_argument("--list", action="store_true", help="list areas, races and contestants")
    parser.add_argument("--page", action="store_true", help="only write the page again from results.json")
    args = parser.parse_args()

    if args.page:
        write_page(json.loads(RESULTS.read_text()))
        return 0
    races = [(area, race) for area in areas() for race in races_in(area).values()]
    races.sort(key=lambda entry: entry[1].slow)
    if args.list:
        for area, race in races:
            print(f"{area} / {race.name}: {'; '.join(race.contestants)}")
        return 0
    if unknown := set(args.names) - {name for area, race in races for name in (area, race.name)}:
        parser.error(f"no area or race is called {', '.join(sorted(unknown))}; see --list")
    chosen = [
        (area, race) for area, race in races if race.name in args.names or (area in args.names and not race.slow)
    ] or [(area, race) for area, race in races if not race.slow]
    if unknown := set(args.only) - {name for _, race in chosen for name in race.contestants}:
        parser.error(f"no contestant is called {', '.join(sorted(unknown))}; see --list")
    if args.only and args.save:
        parser.error("--save needs every contestant of a race; leave out --only")

    fresh = {}
    for area, race in chosen:
        if not args.only or set(args.only) & set(race.contestants):
            fresh[race.name] = run_race(area, race, args.only)
            print(as_text(fresh[race.name]), flush=True)
            if args.save or not (args.names or args.only):
                save(fresh[race.name], [race for _, race in races])
    return any(each["error"] and each["role"] == "ours" for race in fresh.values() for each in race["contestants"])


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the contestant that is running is ended too
    sys.exit(main())
