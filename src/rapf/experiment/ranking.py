"""The ranking of settings, in a sweep and in a report alike. Only validation rows choose."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal, Protocol, TypeVar

from rapf.errors import RapfError
from rapf.experiment.request import Request
from rapf.experiment.result import Summary
from rapf.experiment.statistics import margin_of_error, tied_with_best
from rapf.incremental.protocols import options_of

Metric = Literal["last", "avg"]


class HasSummary(Protocol):
    @property
    def summary(self) -> Summary: ...


Item = TypeVar("Item")
Ranked = TypeVar("Ranked", bound=HasSummary)


def ranking_metric(choose: str) -> Metric:
    if choose not in ("last", "avg"):
        raise RapfError(f"There is no metric '{choose}' to choose by. Choose from: last, avg.")
    return "avg" if choose == "avg" else "last"


def gather(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """Return the lists of items with equal keys, in order of first appearance."""
    found = defaultdict(list)
    for item in items:
        found[key(item)].append(item)
    return list(found.values())


def comparable_key(row: HasSummary) -> Hashable:
    """Means can be compared only under the same conditions, and with the same share of runs on each class order."""
    runs = row.summary.runs
    counts = Counter(run.order for run in runs)
    return runs[0].conditions, frozenset((order, Fraction(count, len(runs))) for order, count in counts.items())


def rank(rows: Iterable[Ranked], metric: Metric) -> list[list[Ranked]]:
    """Return each set of settings that can be compared, best first where there are validation rows.

    References come last. The other validation metric breaks a tie, and after it the order given.
    """

    def merit(row: Ranked) -> tuple[float, ...]:
        scores, incremental = row.summary.validation, not row.summary.runs[0].is_reference
        if not scores:
            return (incremental,)
        return incremental, scores[metric].mean, scores["last"].mean + scores["avg"].mean

    return [sorted(alike, key=merit, reverse=True) for alike in gather(rows, comparable_key)]


def tied_with_winner(ranking: Sequence[Ranked], metric: Metric) -> list[Ranked]:
    """Return the other rows of a ranking that its validation rows cannot tell from the first."""
    rivals = [row for row in ranking if row.summary.validation and not row.summary.runs[0].is_reference]
    ties = tied_with_best([row.summary for row in rivals], metric, validation=True)
    return [row for row, tied in zip(rivals[1:], ties[1:], strict=True) if tied]


@dataclass(frozen=True)
class Row:
    """A setting that finished."""

    request: Request
    summary: Summary

    def command(self) -> str:
        """Return the `rapf run` command for this setting. It trains on every training row."""
        request, run = self.request, self.summary.runs[0]
        words = ["rapf", "run", "--cache", run.cache.path, "--method", run.method_source or run.method]
        words += run.scenario_flags
        words += [word for other in request.also_score for word in ("--also-score", str(other.path))]
        words += [word for path in request.order_files for word in ("--order-file", str(path))]
        options = {
            "--orders": request.orders,
            "--seed": run.seed,
            "--preset": request.preset,
            "--device": request.device != "auto" and request.device,
        }
        words += [word for flag, value in options.items() if value for word in (flag, str(value))]
        for name in request.params:
            words += ["--alpha", str(run.params[name])] if name == "alpha" else ["--set", f"{name}={run.params[name]}"]
        return shlex.join(words)


@dataclass(frozen=True)
class Stop:
    """A setting that failed, or was pruned."""

    request: Request
    cache: str
    reason: str

    def to_dict(self) -> dict[str, Any]:
        asked = {name: getattr(self.request, name) for name in ("params", "base", "increment", "tasks", "label_noise")}
        asked |= options_of(self.request.protocols)
        return {"method": str(self.request.method), **asked, "cache": self.cache, "reason": self.reason}


@dataclass(frozen=True)
class Sweep:
    rows: list[Row]  # in the order of the grid, or of the trials
    failed: list[Stop]
    pruned: list[Stop]
    metric: Metric
    trained: int
    reused: int

    def winners(self) -> list[Row]:
        return [rows[0] for rows in rank(self.rows, self.metric) if rows[0].summary.validation]

    def _best(self, ranking: list[Row]) -> dict[str, Any]:
        places = {id(row): place for place, row in enumerate(self.rows)}
        return {
            "row": places[id(ranking[0])],
            "command": ranking[0].command(),
            "tied_with": [places[id(row)] for row in tied_with_winner(ranking, self.metric)],
            "margin_of_error": margin_of_error(ranking[0].summary, self.metric, validation=True),
        }

    def to_dict(self) -> dict[str, Any]:
        """Return what `rapf sweep --json` prints."""
        best = [self._best(rows) for rows in rank(self.rows, self.metric) if rows[0].summary.validation]
        return {
            "rows": [row.summary.to_dict() for row in self.rows],
            "chosen_by": f"validation {self.metric}" if best else None,
            "best": best,
            "failed": [stop.to_dict() for stop in self.failed],
            "pruned": [stop.to_dict() for stop in self.pruned],
            "trained": self.trained,
            "reused": self.reused,
        }
