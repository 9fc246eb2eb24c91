"""Turns results into text for the terminal and into the site's benchmarks page."""

import html
import re
from collections.abc import Sequence

from benchmarks.race import OURS, format_number
from benchmarks.runner import ROOT, Result

RESULTS = ROOT / "benchmarks" / "results.json"
PAGE = ROOT / "nbs" / "benchmarks.qmd"

Table = list[list[str]]


def score_table(race: Result) -> Table:
    rows = [["Contestant", *(f"{figure['name']} ({figure['unit']})" for figure in race["figures"])]]
    for each in race["contestants"]:
        values = [each["scores"].get(figure["name"]) for figure in race["figures"]]
        cells = ["failed" if each["error"] else "" if value is None else format_number(value) for value in values]
        rows.append([each["name"] + (" (limit)" if each["role"] == "limit" else ""), *cells])
    return rows


def target_table(race: Result) -> Table:
    rows = [[each["target"], each["measured"], "met" if each["met"] else "MISSED"] for each in race["targets"]]
    return [["Target", "Measured", "Result"], *rows] if rows else []


def failures(race: Result) -> list[str]:
    return [f"{each['name']} failed with {each['error']}" for each in race["contestants"] if each["error"]]


def as_text(race: Result) -> str:
    lines = [f"{race['name']}: {race['title']} ({race['seconds']} s)"]
    for table in score_table(race), target_table(race):
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    return "\n".join([*lines, *failures(race), ""])


def escape(text: str) -> str:
    return re.sub(r"([\\|*_<\[$@])", r"\\\1", text)


def as_markdown(table: Sequence[Sequence[str]], align: str = "--:") -> str:
    if not table:
        return ""
    rule = [":" + "-" * (8 if len(table[0]) > 2 else 2), *[align] * (len(table[0]) - 1)]
    rows = [table[0], rule, *table[1:]]
    return "\n".join(f"| {' | '.join(map(escape, row))} |" for row in rows).replace("| MISSED |", "| **missed** |")


def chart(race: Result) -> str:
    """Bars of the first figure, best first, on a linear scale. nbs/styles.scss draws them."""
    figure = race["figures"][0]
    bars = [(each["scores"][figure["name"]], each) for each in race["contestants"] if figure["name"] in each["scores"]]
    if not bars:
        return ""
    if race.get("bound") is not None:
        bars.append((race["bound"], {"name": "target", "role": "target"}))
    bars.sort(key=lambda bar: bar[0], reverse=figure["better"] == "higher")
    longest = max(value for value, _ in bars) or 1
    rows = [
        f'<span>{html.escape(each["name"])}</span><span><i class="{each["role"]}" '
        f'style="width:{80 * max(value, 0) / longest:.1f}%"></i>{format_number(value)}</span>'
        for value, each in bars
    ]
    caption = html.escape(f"{figure['name']} ({figure['unit']}); {figure['better']} is better")
    opening = f'<figure class="race"><figcaption>{caption}</figcaption><div>'
    return "\n".join(["```{=html}", opening, *rows, "</div></figure>", "```"])


def summary_row(race: Result) -> str:
    """Our first contestant, the best peer and the limit, by the race's first figure."""
    figure = race["figures"][0]
    sign = 1 if figure["better"] == "higher" else -1
    scores: dict[str, list[tuple[float, str]]] = {"ours": [], "peer": [], "limit": []}
    for each in sorted(race["contestants"], key=lambda each: each["name"] != OURS):
        if figure["name"] in each["scores"]:
            scores[each["role"]].append((each["scores"][figure["name"]], each["name"]))
    ours, limit = (found[0] if found else None for found in [scores["ours"], scores["limit"]])
    peer = max(scores["peer"], key=lambda score: sign * score[0], default=None)
    lead = (ours[0] / peer[0]) ** sign if ours and peer else None
    cells = [
        f"[{escape(race['job'])}](#{race['name']})",
        f"{format_number(ours[0])} {figure['unit']}" if ours else "failed",
        f"{format_number(peer[0])} ({escape(peer[1])})" if peer else "",
        "" if lead is None else f"{format_number(lead)}x" if lead >= 1 else f"**{format_number(lead)}x**",
        format_number(limit[0]) if limit else "",
    ]
    return f"| {' | '.join(cells)} |"


def summary(races: Sequence[Result]) -> str:
    head = ["| Job | This package | The best peer | Our lead | The limit |", "|:-------|----:|-----:|--:|--:|"]
    return "\n".join([*head, *(summary_row(race) for race in races if race.get("job"))])


def section(race: Result) -> list[str]:
    once = f" (one for {'; '.join(race['once'])})" if race.get("once") else ""
    rounds = f"Medians of {race['rounds']} processes each{once}. " if race["rounds"] > 1 else ""
    apart = ", apart from the full run and perhaps on another machine" if race.get("slow") else ""
    return [
        f"## {race['title']} {{#{race['name']}}}",
        race["method"],
        chart(race),
        as_markdown(score_table(race)),
        *map(escape, failures(race)),
        as_markdown(target_table(race)),
        f"{rounds}Measured on {race['date']}{apart}. To repeat it: `make bench RACES={race['name']}`.",
    ]


def write_page(results: Result) -> None:
    machine, races = results["machine"], results["races"]
    verdicts = [(race, each) for race in races for each in race["targets"]]
    missed = [
        f"- [{race['title']}](#{race['name']}). {escape(each['target'])}. Measured: {each['measured']}."
        for race, each in verdicts
        if not each["met"]
    ]
    blocks = [
        '---\ntitle: "Benchmarks"\ndescription: "Every race against other loaders, won or lost"\n---',
        "<!-- Written by `make bench` from benchmarks/results.json. Edit the races, not this page. -->",
        summary(races),
        "A lead under 1x is a loss. The limit is the bare work that any loader has to do, in the row's unit.",
        f"{len(verdicts) - len(missed)} of {len(verdicts)} targets are met." + (" These are not:" if missed else ""),
        "\n".join(missed),
        "## Method",
        f"`make bench` measured these figures on {machine['cores']} cores ({machine['cpu']}) with "
        f"{machine['memory_gib']} GiB of memory, under {machine['system']}. JAX ran on the CPU, so they say nothing "
        "about transfers to an accelerator. Each race gives the day on which it last ran. "
        "Each contestant has a fresh process. In the charts this package is blue, "
        "its peers are grey, and a hollow bar is the limit. A dashed bar is a fixed target. On a shared machine "
        "a ratio can move by a third or more from one run to the next, so a target that is met or missed by less may "
        "go the other way.",
        *(block for race in races for block in section(race)),
        "## Versions",
        as_markdown([("Library", "Version"), *machine["versions"].items()], align=":--"),
    ]
    PAGE.write_text("\n\n".join(block for block in blocks if block) + "\n", encoding="utf-8")
