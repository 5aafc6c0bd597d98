"""Ranking settings, which only validation rows do, and whether two can be told apart."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate, pairwise
from statistics import fmean, harmonic_mean
from typing import Protocol, TypeVar

from rapf.errors import RapfError
from rapf.experiment.result import Result, Spread, Summary

LEVEL = 0.05
_NORMAL_QUANTILE = 1.96  # of a 95% interval
_ROUNDING = 1e-9  # points of accuracy


@dataclass(frozen=True)
class Difference:
    """A less B, in points. One pair has no interval and no p."""

    spread: Spread
    pairs: int
    interval: tuple[float, float] | None = None  # 95%
    p: float | None = None  # two-sided
    by_order: "Difference | None" = None  # of each order's mean, where several orders have several seeds

    @classmethod
    def of(cls, differences: Sequence[float]) -> "Difference":
        """The t-test of `scipy.stats.ttest_rel`, but p is 1 where every difference is 0."""
        spread, pairs = Spread.of(differences), len(differences)
        if pairs == 1:
            return cls(spread, pairs)
        if spread.std < _ROUNDING:
            return cls(spread, pairs, (spread.mean, spread.mean), float(abs(spread.mean) < _ROUNDING))
        from scipy.special import stdtr, stdtrit  # Student's t. scipy.stats is far slower to import

        error = spread.std / math.sqrt(pairs)
        half = float(stdtrit(pairs - 1, 1 - LEVEL / 2)) * error
        p = 2 * float(stdtr(pairs - 1, -abs(spread.mean) / error))
        return cls(spread, pairs, (spread.mean - half, spread.mean + half), p)

    @property
    def varies(self) -> bool:
        """Whether the pairs differ among themselves. If not, they are one measurement, and test nothing."""
        return (self.by_order or self).spread.std >= _ROUNDING

    @property
    def significant(self) -> bool:
        """Seeds on one order are not independent, so the orders' means decide where there are such."""
        p = (self.by_order or self).p
        return self.varies and p is not None and p < LEVEL


def _score(run: Result, metric: str, validation: bool) -> float:
    return float(getattr(run.validation if validation else run, metric))


def paired_difference(a: Summary, b: Summary, metric: str = "last", validation: bool = False) -> Difference | None:
    """Return A less B over the runs of the same order and seed, or None if they share none."""
    theirs = {(run.order, run.seed): run for run in b.runs}
    by_order = defaultdict(list)
    for run in a.runs:
        if other := theirs.get((run.order, run.seed)):
            by_order[run.order].append(_score(run, metric, validation) - _score(other, metric, validation))
    if not by_order:
        return None
    difference = Difference.of([each for seeds in by_order.values() for each in seeds])
    if 1 < len(by_order) < difference.pairs:
        return replace(difference, by_order=Difference.of([fmean(seeds) for seeds in by_order.values()]))
    return difference


def _effective_rows(rows: Sequence[int], classes: Sequence[int], metric: str) -> float:
    """Return how many rows of equal weight would measure as finely as these tasks' rows measure this metric.

    A row of task s enters every A_t from s on, so its weight in Avg is the sum of 1 / (T N_t) over those t, where N_t
    counts the rows so far. It is taken to stay right or wrong throughout, so the margin is wide for rows that change.
    In the weighted Avg, the fraction of the classes that task t brought takes the place of 1 / T.
    """
    if metric == "last":
        return sum(rows)
    brought = [after - before if metric == "weighted_avg" else 1 for before, after in pairwise([0, *classes])]
    terms = [count / (sum(brought) * so_far) for count, so_far in zip(brought, accumulate(rows), strict=True)]
    weights = accumulate(reversed(terms))
    return 1 / sum(count * weight**2 for count, weight in zip(reversed(rows), weights, strict=True))


def margin_of_error(summary: Summary, metric: str = "last", validation: bool = False) -> float:
    """Return half the 95% interval of one run's "last" or "avg", in points, from the rows that it scored."""
    scored = [run.validation.rows if validation and run.validation else run.test_rows for run in summary.runs]
    classes = summary.runs[0].classes
    rows = harmonic_mean([_effective_rows(each, classes, metric) for each in scored])  # they vary with the class order
    p = fmean(_score(run, metric, validation) for run in summary.runs) / 100
    p = min(max(p, 1 / (rows + 1)), rows / (rows + 1))  # a perfect score on few rows is not certain
    return 100 * _NORMAL_QUANTILE * math.sqrt(p * (1 - p) / rows)


def tied_with_best(summaries: Sequence[Summary], metric: str = "last", validation: bool = False) -> list[bool]:
    """Say of each summary whether it is the best in "last" or "avg", or its orders or rows are too few to tell.

    The paired test decides. Where there is none, the gap must exceed the best's margin of error. On validation rows,
    which are few, it must do both.
    """
    means = [fmean(_score(run, metric, validation) for run in summary.runs) for summary in summaries]
    if not means:
        return []
    best_mean = max(means)
    best = summaries[means.index(best_mean)]
    margin = margin_of_error(best, metric, validation)
    ties = []
    for summary, mean in zip(summaries, means, strict=True):
        within_margin = best_mean - mean <= margin
        difference = paired_difference(best, summary, metric, validation)
        if difference and difference.varies:
            ties.append(not difference.significant or (validation and within_margin))
        else:
            ties.append(within_margin)
    return ties


def on_shared_orders(summaries: Sequence[Summary]) -> list[Summary]:
    """Return each summary with only its runs on the class orders that all have, or nothing if they share none."""
    orders = [{run.order for run in summary.runs} for summary in summaries]
    if not orders or not (shared := set.intersection(*orders)):
        return []
    restricted = []
    for summary in summaries:
        kept = [place for place, run in enumerate(summary.runs) if run.order in shared]
        files = tuple(summary.files[place] for place in kept if summary.files)
        restricted.append(Summary(tuple(summary.runs[place] for place in kept), files))
    return restricted


class HasSummary(Protocol):
    @property
    def summary(self) -> Summary: ...


Item = TypeVar("Item")
Ranked = TypeVar("Ranked", bound=HasSummary)


def check_metric(choose: str) -> None:
    if choose not in ("last", "avg"):
        raise RapfError(f"There is no metric '{choose}' to choose by. Choose from: last, avg.")


def gather(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """Return the lists of items with equal keys, in order of first appearance."""
    found = defaultdict(list)
    for item in items:
        found[key(item)].append(item)
    return list(found.values())


def comparable_key(row: HasSummary) -> Hashable:
    """Means can be compared only under the same conditions, and with the same fraction of runs on each class order."""
    runs = row.summary.runs
    counts = Counter(run.order for run in runs)
    return runs[0].conditions, frozenset((order, Fraction(count, len(runs))) for order, count in counts.items())


def rank(rows: Iterable[Ranked], metric: str) -> list[list[Ranked]]:
    """Return each set of settings that can be compared, best first where there are validation rows.

    References come last. The other validation metric breaks a tie, and after it the order given.
    """

    def merit(row: Ranked) -> tuple[float, ...]:
        scores, incremental = row.summary.validation, not row.summary.runs[0].is_reference
        if not scores:
            return (incremental,)
        return incremental, scores[metric].mean, scores["last"].mean + scores["avg"].mean

    return [sorted(alike, key=merit, reverse=True) for alike in gather(rows, comparable_key)]


def tied_with_winner(ranking: Sequence[Ranked], metric: str) -> list[Ranked]:
    """Return the other rows of a ranking that its validation rows cannot tell from the first."""
    rivals = [row for row in ranking if row.summary.validation and not row.summary.runs[0].is_reference]
    ties = tied_with_best([row.summary for row in rivals], metric, validation=True)
    return [row for row, tied in zip(rivals[1:], ties[1:], strict=True) if tied]
