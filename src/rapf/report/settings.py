"""Runs gathered into settings, and settings into groups within which figures can be compared."""

import math
import shlex
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from rapf.experiment.result import Result, Spread, Summary
from rapf.experiment.selection import gather, on_shared_orders, rank
from rapf.incremental.methods import ALTERED
from rapf.report.layout import assignments

OrderAndSeed = tuple[tuple[int, ...], int]


def value_order(value: object) -> tuple[int, float, str]:
    """Sort a parameter's values: finite numbers by size, then anything else as a word."""
    return (0, value, "") if isinstance(value, int | float) and math.isfinite(value) else (1, 0, str(value))


@dataclass(frozen=True, eq=False)
class SettingRuns:
    """The runs of one version of one method, with one value for each parameter. They differ in order and seed alone."""

    summary: Summary
    method: str  # with its version, where the report has several
    varied: tuple[str, ...]  # the parameters in which it differs from its group's other settings of the method
    name: str = ""  # an experiment file's, for the row

    @cached_property
    def runs(self) -> dict[OrderAndSeed, Result]:
        return {(run.order, run.seed): run for run in self.summary.runs}

    @property
    def first(self) -> Result:
        return self.summary.runs[0]

    @cached_property
    def params(self) -> dict[str, Any]:
        """Each value as a number or a word. A user's method may have lists too, which no axis can hold."""
        return {name: str(value) if value_order(value)[0] else value for name, value in self.first.params.items()}

    @cached_property
    def label(self) -> str:
        return self.name if self.name and not self.first.validation else " ".join([self.series, *self.own_values])

    @property
    def own_values(self) -> list[str]:
        return assignments({name: self.params[name] for name in self.varied})

    @property
    def series(self) -> str:
        """What has one colour in every figure."""
        return self.name or self.method

    def apart_from(self, *names: str) -> Hashable:
        """Return a key that is equal for settings that are equal but for these parameters."""
        return self.method, frozenset((name, str(value)) for name, value in self.params.items() if name not in names)

    @cached_property
    def scores(self) -> dict[str, Spread]:
        """Each metric over the runs, by the name of its column."""
        summary = self.summary
        held_out = {f"Validation {name.title()}": spread for name, spread in summary.validation.items()}
        scores = held_out | {"Test Avg": summary.avg, "Test Last": summary.last}
        if all(run.matrix for run in summary.runs):  # a log may lack it
            scores["Test Forgetting"] = summary.forgetting
        return scores

    @property
    def state_bytes(self) -> int | None:
        """The most that any run kept, or None if none recorded it."""
        return max((run.state_bytes for run in self.summary.runs if run.state_bytes is not None), default=None)

    @property
    def orders(self) -> set[tuple[int, ...]]:
        return {order for order, _ in self.runs}


@dataclass(frozen=True, eq=False)
class SettingGroup:
    """The settings of one cache, scenario, label noise and validation fraction."""

    settings: list[SettingRuns]
    repeats: int  # results that were left out because the same run was saved again later
    metric: str  # ranks the settings, on validation rows
    name: str = ""  # an experiment file's, for the dataset and scenario
    logged: list[SettingRuns] = field(default_factory=list)  # of other toolboxes: shown, and never ranked
    log_notes: list[str] = field(default_factory=list)

    @property
    def first(self) -> Result:
        return (self.settings or self.logged)[0].first

    @property
    def validation(self) -> float | None:
        """The share of training rows that was held out, if any."""
        return self.first.validation.fraction if self.first.validation else None

    @property
    def title(self) -> str:
        first = self.first
        held_out = f", validation {self.validation:g}" if self.validation else ""
        return (self.name or f"{first.cache.dataset}, {first.scenario}") + held_out

    @cached_property
    def rankings(self) -> list[list[SettingRuns]]:
        """The settings over each set of class orders: first the largest set or, of two such, that of more orders."""
        return sorted(rank(self.settings, self.metric), key=lambda rows: (-len(rows), -rows[0].summary.orders))

    @property
    def comparable(self) -> list[SettingRuns]:
        return self.rankings[0] if self.settings else []

    @property
    def orders(self) -> set[tuple[int, ...]]:
        """The class orders of the largest set of settings, or else of the first log."""
        return (self.comparable or self.logged)[0].orders

    @cached_property
    def ranked(self) -> list[SettingRuns]:
        return [setting for setting in self.comparable if not setting.first.is_reference]

    @cached_property
    def rows(self) -> list[SettingRuns]:
        """Every setting, in a table's order."""
        return [setting for ranking in self.rankings for setting in ranking]

    def on_shared_orders(self) -> "SettingGroup | None":
        """Return the settings on only the class orders that they share, where some have others too.

        A setting that shares no order with the largest set of settings is left out.
        """
        settings = [setting for setting in self.settings + self.logged if setting.orders & self.orders]
        summaries = on_shared_orders([setting.summary for setting in settings])
        if not summaries or all(setting.orders == settings[0].orders for setting in settings):
            return None
        shared = [replace(setting, summary=summary) for setting, summary in zip(settings, summaries, strict=True)]
        ours = sum(setting not in self.logged for setting in settings)
        return replace(self, settings=shared[:ours], logged=shared[ours:])

    def sweep_command(self, *options: str) -> str:
        """Return a command that adds runs to this group. Only a sweep can hold out the same validation rows."""
        first = self.first
        words: list[object] = ["--cache", first.cache.path, *first.scenario.flags()]
        words += ["--validation", self.validation or 0, "--orders", self.comparable[0].summary.orders]
        return shlex.join(["rapf", "sweep", *map(str, words), *options])


def method_names(results: Sequence[Result]) -> dict[Hashable, str]:
    """Return a name of its own for each `version` among results that are given oldest first."""
    latest = [runs[0] for runs in gather(reversed(results), lambda run: run.version)]
    names: dict[Hashable, str] = {}
    for versions in gather(latest, lambda run: run.method):
        for run in versions:
            from_several_files = any(other.method_source != run.method_source for other in versions)
            names[run.version] = run.method_source if from_several_files and run.method_source else run.method
            if (run.method_code or "").startswith(ALTERED):
                names[run.version] += " (with your code)"
            if any(other.method_version != run.method_version for other in versions):
                names[run.version] += f" method_version={run.method_version}"
    for newest, *older in gather(latest, lambda run: names[run.version]):
        if older:
            names[newest.version] += " (newest code)"
        for number, run in enumerate(reversed(older), start=1):
            names[run.version] += f" (older code {number})"
    return names


def summarise(saved: dict[Path, Result]) -> list[Summary]:
    """Gather runs, given oldest first, by setting. Of two with the same setting, order and seed, the later counts."""
    names = method_names(list(saved.values()))

    def setting(run: Result) -> tuple[object, ...]:
        params = [(name, value_order(value)) for name, value in sorted(run.params.items())]
        return run.conditions, names[run.version], params

    summaries = []
    for _, paths in groupby(sorted(saved, key=lambda path: setting(saved[path])), lambda path: setting(saved[path])):
        latest = {(saved[path].order, saved[path].seed): path for path in paths}
        files = tuple(path for _, path in sorted(latest.items()))
        summaries.append(Summary(tuple(saved[path] for path in files), files))
    return summaries


def group_settings(summaries: Sequence[Summary], results: Sequence[Result], metric: str) -> list[SettingGroup]:
    """Group settings, and label each. `results` are all that were found, oldest first, with any repeats."""
    names, found = method_names(results), Counter(run.conditions for run in results)
    groups = []
    for alike in gather(summaries, lambda summary: summary.runs[0].conditions):
        firsts = [summary.runs[0] for summary in alike]
        varied = {runs[0].version: varied_parameters(runs) for runs in gather(firsts, lambda run: run.version)}
        settings = [
            SettingRuns(summary, names[run.version], tuple(name for name in run.params if name in varied[run.version]))
            for summary, run in zip(alike, firsts, strict=True)
        ]
        repeats = found[firsts[0].conditions] - sum(len(summary.runs) for summary in alike)
        groups.append(SettingGroup(settings, repeats, metric))
    return sorted(groups, key=lambda group: group.first.cache.dataset)


def varied_parameters(runs: list[Result]) -> set[str]:
    names = {name for run in runs for name in run.params}
    return {name for name in names if len({value_order(run.params.get(name)) for run in runs}) > 1}
