"""The description of a race: its figures, contestants and targets."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar

OURS = "jax_dataloader"

Role = Literal["ours", "peer", "limit"]
Measure = Callable[[], float | Mapping[str, float]]
M = TypeVar("M", bound=Measure)
Scores = Mapping[str, Mapping[str, float]]  # contestant -> figure -> value


@dataclass(frozen=True)
class Figure:
    """One column of a race's table."""

    name: str
    unit: str
    better: Literal["lower", "higher"] = "lower"


@dataclass(frozen=True)
class Verdict:
    target: str
    measured: str
    met: bool


@dataclass(frozen=True)
class Ratio:
    """The contestant `of` must do `at_least` times as well as the best of `over`."""

    at_least: float
    over: str | Sequence[str]
    of: str = OURS
    figure: str | None = None

    def judge(self, figure: Figure, scores: Scores) -> Verdict:
        rivals = [self.over] if isinstance(self.over, str) else list(self.over)
        against = rivals[0] if len(rivals) == 1 else f"the best of {', '.join(rivals)}"
        target = f"{self.of}, {figure.name}: at least {self.at_least:g}x as good as {against}"
        if any(figure.name not in scores.get(name, {}) for name in [self.of, *rivals]):
            return Verdict(target, "not measured", False)
        own, others = scores[self.of][figure.name], [scores[name][figure.name] for name in rivals]
        ratio = min(others) / own if figure.better == "lower" else own / max(others)
        return Verdict(target, f"{format_beside(ratio, self.at_least)}x", ratio >= self.at_least)


@dataclass(frozen=True)
class Bound:
    """A figure of the contestant `of` must be `value` or better."""

    value: float
    figure: str | None = None
    of: str = OURS

    def judge(self, figure: Figure, scores: Scores) -> Verdict:
        side = "at most" if figure.better == "lower" else "at least"
        target = f"{self.of}, {figure.name}: {side} {self.value:,g} {figure.unit}"
        own = scores.get(self.of, {}).get(figure.name)
        if own is None:
            return Verdict(target, "not measured", False)
        met = own <= self.value if figure.better == "lower" else own >= self.value
        return Verdict(target, f"{format_beside(own, self.value)} {figure.unit}", met)


@dataclass(frozen=True)
class Contestant:
    name: str
    role: Role
    measure: Measure
    namesake: bool = False
    once: bool = False


@dataclass
class Race:
    """One job, done by each contestant in a process of its own."""

    name: str  # for the command line
    title: str
    method: str  # Markdown: the data, what is timed, and what the limit is
    figures: Sequence[Figure]  # the first is charted, and is the one that targets mean by default
    targets: Sequence[Ratio | Bound] = ()
    prepare: Callable[[], object] | None = None  # makes input files; runs first, in its own process
    rounds: int = 1  # processes per contestant, taken in turns; the median of each figure counts
    timeout: float = 300  # seconds for one process
    slow: bool = False  # left out of a full run, which keeps its last saved result
    job: str = ""  # a user's words for it, which give it a row in the page's summary
    contestants: dict[str, Contestant] = field(default_factory=dict, init=False)

    def ours(self, name: str = OURS) -> Callable[[M], M]:
        """Enter this package."""
        return self._enter(name, "ours")

    def peer(self, name: str, *, namesake: bool = False, once: bool = False) -> Callable[[M], M]:
        """Enter another library. With `namesake`, `import jax_dataloader` gives PyPI's jax-dataloader.

        With `once`, it sits out all rounds but the first: for a slow peer that is in no target.
        """
        return self._enter(name, "peer", namesake, once)

    def limit(self, name: str) -> Callable[[M], M]:
        """Enter the bare work that any loader has to do."""
        return self._enter(name, "limit")

    def judge(self, scores: Scores) -> list[Verdict]:
        figures = {figure.name: figure for figure in self.figures}
        return [target.judge(figures[target.figure or self.figures[0].name], scores) for target in self.targets]

    def charted_bound(self) -> float | None:
        """The bound on the first figure, if it has one."""
        bounds = [each for each in self.targets if isinstance(each, Bound)]
        return next((each.value for each in bounds if each.figure in (None, self.figures[0].name)), None)

    def _enter(self, name: str, role: Role, namesake: bool = False, once: bool = False) -> Callable[[M], M]:
        def enter(measure: M) -> M:
            if name in self.contestants:
                raise ValueError(f"The race {self.name!r} already has a contestant {name!r}.")
            self.contestants[name] = Contestant(name, role, measure, namesake, once)
            return measure

        return enter


def areas() -> list[str]:
    """The modules of benchmarks/races, apart from helpers, whose names start with an underscore."""
    modules = pkgutil.iter_modules(importlib.import_module("benchmarks.races").__path__)
    return sorted(module.name for module in modules if not module.name.startswith("_"))


def races_in(area: str) -> dict[str, Race]:
    module = importlib.import_module(f"benchmarks.races.{area}")
    return {value.name: value for value in vars(module).values() if isinstance(value, Race)}


def format_number(value: float) -> str:
    """Three significant digits or so, with no exponent, and one more digit just under 100 (for shares)."""
    if abs(value) >= 100 or value == int(value):
        return f"{value:,.0f}"
    if 99 <= value < 100:
        return f"{value:.2f}"
    return f"{value:.3g}" if abs(value) >= 0.001 else f"{value:.6f}"


def format_beside(value: float, target: float) -> str:
    """`value`, with more digits if it would otherwise look equal to `target`."""
    return f"{value:,.5g}" if format_number(value) == format_number(target) else format_number(value)
