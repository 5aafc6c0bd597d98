"""Runs gathered into settings, and settings into groups within which figures can be compared."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, TypeVar

from rapf.experiment.result import Result, Spread, Summary
from rapf.report.saved import Saved

Item = TypeVar("Item")
Trial = tuple[tuple[int, ...], int]  # a class order and a seed


def gather(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """Return the lists of items with equal keys, in order of first appearance."""
    found = defaultdict(list)
    for item in items:
        found[key(item)].append(item)
    return list(found.values())


def value_order(value: object) -> tuple[int, float, str]:
    """Sort a parameter's values: numbers by size, then words."""
    return (0, value, "") if isinstance(value, int | float) else (1, 0, str(value))


def counted(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'s' * (number != 1)}"


@dataclass(frozen=True, eq=False)
class Setting:
    """One version of one method with one value for each parameter. Its runs differ in order and seed alone."""

    runs: dict[Trial, Saved]
    varied: tuple[str, ...]  # the parameters in which it differs from its group's other settings of the method

    @cached_property
    def results(self) -> tuple[Result, ...]:
        return tuple(run.result for run in self.runs.values())

    @property
    def first(self) -> Result:
        return self.results[0]

    @property
    def method(self) -> str:
        return self.first.method

    @property
    def is_reference(self) -> bool:
        return self.first.is_reference

    @cached_property
    def params(self) -> dict[str, Any]:
        return _params(self.first)

    @cached_property
    def label(self) -> str:
        return " ".join([self.method, *(f"{name}={self.params[name]}" for name in self.varied)])

    def apart_from(self, *names: str) -> Hashable:
        """Return a key that is equal for settings that are equal but for these parameters."""
        return self.method, frozenset((name, str(value)) for name, value in self.params.items() if name not in names)

    @cached_property
    def scores(self) -> dict[str, Spread]:
        """Each metric over the runs, by the name of its column."""
        summary = Summary(self.results)
        held_out = {f"Validation {name.title()}": spread for name, spread in summary.validation.items()}
        return held_out | {"Test Avg": summary.avg, "Test Last": summary.last, "Test Forgetting": summary.forgetting}

    @cached_property
    def order_shares(self) -> frozenset[tuple[tuple[int, ...], Fraction]]:
        """Each class order, with its share of the runs. Means are comparable only where these are equal."""
        counts = Counter(order for order, _ in self.runs)
        return frozenset((order, Fraction(count, len(self.runs))) for order, count in counts.items())

    @property
    def orders(self) -> int:
        return len(self.order_shares)

    @property
    def seeds(self) -> int:
        return len({seed for _, seed in self.runs})

    @property
    def seconds(self) -> float:
        return sum(result.seconds for result in self.results) / len(self.results)

    @property
    def trained_weights(self) -> int | None:
        """The most that any run trained, or None if none recorded it."""
        return max((run.trained_weights for run in self.results if run.trained_weights is not None), default=None)


@dataclass(frozen=True, eq=False)
class Group:
    """The settings of one cache, scenario, label noise and validation fraction."""

    settings: list[Setting]  # by method, then by parameters
    repeats: int  # results that were left out because the same run was saved again later
    choose: str  # "Last" or "Avg": the metric that ranks, on validation rows

    @property
    def first(self) -> Result:
        return self.settings[0].first

    @property
    def validation(self) -> float | None:
        """The share of training rows that was held out, if any."""
        return self.first.validation.fraction if self.first.validation else None

    @property
    def title(self) -> str:
        first = self.first
        noise = f", label noise {first.label_noise:g}" if first.label_noise else ""
        held_out = f", validation {self.validation:g}" if self.validation else ""
        return f"{first.cache.dataset}, B{first.base} Inc{first.increment}{noise}{held_out}"

    @cached_property
    def contests(self) -> list[list[Setting]]:
        """The settings over each set of class orders: the largest set first or, of two as large, that of more orders.

        Each is best first by validation or, with none, in no order of merit. References come last.
        """
        settings = sorted(self.settings, key=self._merit, reverse=True) if self.validation else self.settings
        alike = gather(sorted(settings, key=lambda setting: setting.is_reference), lambda setting: setting.order_shares)
        places = {setting: place for place, setting in enumerate(self.settings)}
        return sorted(alike, key=lambda rows: (-len(rows), -rows[0].orders, min(map(places.__getitem__, rows))))

    def _merit(self, setting: Setting) -> tuple[float, float]:
        """As in a sweep, the other validation metric breaks a tie."""
        chosen, last, avg = (setting.scores[f"Validation {metric}"].mean for metric in (self.choose, "Last", "Avg"))
        return chosen, last + avg

    @property
    def comparable(self) -> list[Setting]:
        return self.contests[0]

    @cached_property
    def ranked(self) -> list[Setting]:
        return [setting for setting in self.comparable if not setting.is_reference]

    @cached_property
    def rows(self) -> list[Setting]:
        """Every setting, in a table's order."""
        return [setting for contest in self.contests for setting in contest]

    def sweep_command(self, *options: str) -> str:
        """Return a command that adds runs to this group. Only a sweep can hold out the same validation rows."""
        first = self.first
        words = ["--cache", first.cache.path, "--base", first.base, "--increment", first.increment]
        words += ["--label-noise", first.label_noise] if first.label_noise else []
        words += ["--validation", self.validation or 0, "--orders", self.comparable[0].orders]
        return shlex.join(["rapf", "sweep", *map(str, words), *options])


def group_runs(saved: Sequence[Saved], choose: str) -> list[Group]:
    """Gather runs, given oldest first. Of two with the same setting, order and seed, the later counts."""
    groups = []
    for runs in gather(sorted(saved, key=lambda run: _conditions(run.result)), lambda run: _conditions(run.result)):
        by_method = gather(sorted(runs, key=lambda run: run.result.method), lambda run: run.result.method)
        settings = [setting for method_runs in by_method for setting in _settings(method_runs)]
        groups.append(Group(settings, len(runs) - sum(len(setting.runs) for setting in settings), choose))
    return sorted(groups, key=lambda group: group.first.cache.dataset)


def _conditions(result: Result) -> tuple[str, int, int, float, float]:
    held_out = result.validation.fraction if result.validation else 0
    return result.cache.sha256, result.base, result.increment, result.label_noise, held_out


def _params(result: Result) -> dict[str, Any]:
    return {**result.params, "method_version": result.method_version}


def _settings(saved: list[Saved]) -> list[Setting]:
    """Gather the runs of one method."""
    alike = gather(saved, lambda run: frozenset((name, value_order(v)) for name, v in _params(run.result).items()))
    every = [_params(runs[0].result) for runs in alike]
    names = dict.fromkeys(name for params in every for name in params)
    varied = [name for name in names if len({value_order(params.get(name)) for params in every}) > 1]
    settings = []
    for runs, params in zip(alike, every, strict=True):
        latest = {(run.result.order, run.result.seed): run for run in runs}
        settings.append(Setting(dict(sorted(latest.items())), tuple(name for name in varied if name in params)))
    return sorted(settings, key=lambda setting: [value_order(setting.params.get(name)) for name in varied])
