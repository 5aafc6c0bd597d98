"""How results are arranged for a report: a `Row` for each setting, in a `Group` of those that can be compared."""

import math
import shlex
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from rapf.experiment.result import Result, Spread, Summary
from rapf.experiment.selection import gather, rank
from rapf.experiment.store import read_result
from rapf.incremental.methods import ALTERED
from rapf.report.table import assignments


def value_order(value: object) -> tuple[int, float, str]:
    """Sort a parameter's values: finite numbers by size, then anything else as a word."""
    return (0, value, "") if isinstance(value, int | float) and math.isfinite(value) else (1, 0, str(value))


@dataclass(frozen=True, eq=False)
class Row:
    """A setting's summary, with what tables and figures call it."""

    summary: Summary
    method: str = ""  # with its version, where the report has several
    varied: tuple[str, ...] = ()  # the parameters in which it differs from its group's other rows of the method
    name: str = ""  # given by an experiment file or a log
    other_names: tuple[str, ...] = ()  # that experiment files give it
    source: str | None = None  # its runs in another toolbox's logs, if it is from those: shown, and never ranked

    @property
    def is_logged(self) -> bool:
        return self.source is not None

    @property
    def first(self) -> Result:
        return self.summary.runs[0]

    @cached_property
    def runs(self) -> dict[tuple[tuple[int, ...], int], Result]:
        return {(run.order, run.seed): run for run in self.summary.runs}

    @property
    def orders(self) -> set[tuple[int, ...]]:
        return {order for order, _ in self.runs}

    @cached_property
    def params(self) -> dict[str, Any]:
        """Each value as a number or a word. A user's method may have lists too, which no axis can hold."""
        return {name: str(value) if value_order(value)[0] else value for name, value in self.first.params.items()}

    @property
    def own_values(self) -> list[str]:
        return assignments({name: self.params[name] for name in self.varied})

    @property
    def series(self) -> str:
        """The name that has one colour in every figure."""
        return self.name or self.method

    @cached_property
    def label(self) -> str:
        return self.name if self.name and not self.first.validation else " ".join([self.series, *self.own_values])

    def apart_from(self, *names: str) -> Hashable:
        """Return a key that is equal for rows that differ only in these parameters."""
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

    def score(self, metric: str) -> Spread | None:
        return self.summary.weighted_avg if metric == "Test Weighted Avg" else self.scores.get(metric)

    def whole(self, run: Result) -> Result:
        """Return one of its runs with the test rows and all neighbours, from its file if it was read without them."""
        return run if run.labels else read_result(self.summary.files[self.summary.runs.index(run)])

    def without_path(self) -> "Row":
        """Name a user's method by its code, if it is named by its file."""
        run = self.first
        if not run.method_source or not self.method.startswith(run.method_source):
            return self
        version = self.method.removeprefix(run.method_source)
        return replace(self, method=f"{run.method} ({(run.method_code or '')[-6:]}){version}")


@dataclass(frozen=True, eq=False)
class Group:
    """The settings of one cache, scenario and validation fraction. Each group has its own tables and figures."""

    settings: list[Row]  # in the order in which they were found
    metric: str = "last"  # ranks them, on validation rows
    repeats: int = 0  # results that were left out because the same run was saved again later
    names: Sequence[str] = ()  # that experiment files give the dataset and scenario
    quoted: Sequence[str] = ()  # the names of their rows that are quoted here, and not run
    logged: list[Row] = field(default_factory=list)
    log_notes: Sequence[str] = ()
    asked: Sequence[Row] = ()  # the two that --compare names

    @property
    def first(self) -> Result:
        return (self.settings or self.logged)[0].first

    @property
    def validation(self) -> float | None:
        """The fraction of training rows that was held out, if any."""
        return self.first.validation.fraction if self.first.validation else None

    @property
    def titles(self) -> list[str]:
        held_out = f", validation {self.validation:g}" if self.validation else ""
        return [name + held_out for name in (*self.names, f"{self.first.cache.dataset}, {self.first.scenario}")]

    @property
    def title(self) -> str:
        return self.titles[0]

    @cached_property
    def rankings(self) -> list[list[Row]]:
        """The settings over each set of class orders. The set with most settings, and then most orders, is first."""
        return sorted(rank(self.settings, self.metric), key=lambda rows: (-len(rows), -rows[0].summary.orders))

    @cached_property
    def rows(self) -> list[Row]:
        """Every setting, in a table's order."""
        return [row for ranking in self.rankings for row in ranking]

    @property
    def comparable(self) -> list[Row]:
        return self.rankings[0] if self.settings else []

    @cached_property
    def ranked(self) -> list[Row]:
        return [row for row in self.comparable if not row.first.is_reference]

    @property
    def orders(self) -> set[tuple[int, ...]]:
        """The class orders of the comparable settings, or else of the first log."""
        return (self.comparable or self.logged)[0].orders

    @property
    def is_in_files(self) -> bool:
        """Whether experiment files have all its rows."""
        return all(row.name for row in self.settings) and all(row.name in self.quoted for row in self.logged)

    def has_usual_orders(self, row: Row) -> bool:
        return row.orders == self.orders if row.is_logged else row in self.comparable

    def without_paths(self) -> "Group":
        rows = {row: row.without_path() for row in self.settings}
        return replace(self, settings=list(rows.values()), asked=[rows[row] for row in self.asked])

    def sweep_command(self, *options: str) -> str:
        """Return a command that adds runs to this group. Only a sweep can hold out the same validation rows."""
        words: list[object] = ["--cache", self.first.cache.path, *self.first.scenario.flags()]
        words += ["--validation", self.validation or 0, "--orders", len(self.orders)]
        return shlex.join(["rapf", "sweep", *map(str, words), *options])


def method_names(results: Sequence[Result]) -> dict[Hashable, str]:
    """Return a distinct name for each `version` among results that are given oldest first."""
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

    def setting(path: Path) -> tuple[object, ...]:
        run = saved[path]
        return run.conditions, names[run.version], *((n, value_order(v)) for n, v in sorted(run.params.items()))

    summaries = []
    for paths in sorted(gather(saved, setting), key=lambda paths: setting(paths[0])):
        latest = {(saved[path].order, saved[path].seed): path for path in paths}
        files = tuple(path for _, path in sorted(latest.items()))
        summaries.append(Summary(tuple(saved[path] for path in files), files))
    return summaries


def make_groups(rows: Sequence[Row], results: Sequence[Result], metric: str) -> list[Group]:
    """Group rows, and label each. `results` are all that were found, oldest first, with any repeats."""
    names, found = method_names(results), Counter(run.conditions for run in results)
    groups = []
    for alike in gather(rows, lambda row: row.first.conditions):
        versions = gather((row.first for row in alike), lambda run: run.version)
        varied = {runs[0].version: varied_parameters(runs) for runs in versions}
        labelled = []
        for row in alike:
            own = tuple(name for name in row.first.params if name in varied[row.first.version])
            labelled.append(replace(row, method=names[row.first.version], varied=own))
        repeats = found[alike[0].first.conditions] - sum(len(row.summary.runs) for row in alike)
        groups.append(Group(labelled, metric, repeats))
    return sorted(groups, key=lambda group: group.first.cache.dataset)


def varied_parameters(runs: Sequence[Result]) -> set[str]:
    names = {name for run in runs for name in run.params}
    return {name for name in names if len({value_order(run.params.get(name)) for run in runs}) > 1}
