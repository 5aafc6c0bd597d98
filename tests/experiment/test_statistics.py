"""The paired test, ties, and shared orders."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from report_inputs import result
from scipy.stats import ttest_rel

from rapf.experiment.result import Summary, Validation
from rapf.experiment.selection import margin_of_error, on_shared_orders, paired_difference, tied_with_best


def summary(*lasts, **changes):
    return Summary(tuple(result(last, order=(place,), **changes) for place, last in enumerate(lasts)))


def test_the_difference_agrees_with_scipy_on_the_shared_runs():
    a, b = summary(50, 61, 57, 40, 99), summary(48, 55, 58, 31)
    found = paired_difference(a, Summary(b.runs[::-1]))
    expected = ttest_rel([50, 61, 57, 40], [48, 55, 58, 31])
    assert (found.pairs, found.spread.mean, found.p) == (4, 4, pytest.approx(expected.pvalue))
    assert found.interval == pytest.approx(tuple(expected.confidence_interval()))


@pytest.mark.parametrize(("orders", "seeds"), [(3, 1), (1, 4), (3, 4)])
def test_equal_methods_are_called_different_one_time_in_twenty(orders, seeds):
    """Each order suits each method by its own amount, which that order's seeds share."""
    random, found = np.random.default_rng(0), []
    for _ in range(1500):
        suits = random.normal(size=(2, orders, 1)) * (orders > 1)
        lasts = 60 + 3 * random.normal(size=(1, orders, 1)) + suits + 0.5 * random.normal(size=(2, orders, seeds))
        runs = [tuple(SimpleNamespace(order=o, seed=s, last=x) for (o, s), x in np.ndenumerate(m)) for m in lasts]
        found.append(paired_difference(*map(Summary, runs)))
    assert 0.035 < np.mean([each.significant for each in found]) < 0.065
    if orders > 1 and seeds > 1:
        assert np.mean([each.p < 0.05 for each in found]) > 0.2  # why the orders' means decide


def test_few_validation_rows_cannot_tell_a_small_steady_gap():
    def held_out(*right):
        checks = [Validation(0.1, [47, 47], [[47], [40, each - 40]]) for each in right]
        return Summary(tuple(result(order=(place,), validation=check) for place, check in enumerate(checks)))

    best = held_out(77, 78, 77, 78)
    assert margin_of_error(best, validation=True) == pytest.approx(7.7, abs=0.05)
    rows = [held_out(73, 74, 73, 73), best, held_out(60, 62, 61, 60)]
    assert tied_with_best(rows, validation=True) == [True, True, False]


def simulated_runs(rows, accuracies, redrawn=0.0, count=3000):
    """Return runs on fresh test rows. A row is right while it is easy enough, and some are drawn anew in each task."""
    random, task_of_row = np.random.default_rng(0), np.repeat(range(len(rows)), rows)
    hardness, correct = random.random((count, sum(rows))), []
    for task, accuracy in enumerate(accuracies):
        hardness = np.where(random.random(hardness.shape) < redrawn, random.random(hardness.shape), hardness)
        correct.append(((hardness < accuracy) @ (task_of_row[:, None] == range(task + 1)).astype(float)).tolist())
    template = result(test_rows=rows)
    return Summary(tuple(replace(template, correct=list(run)) for run in zip(*correct, strict=True)))


@pytest.mark.parametrize("metric", ["avg", "last"])
@pytest.mark.parametrize("rows", [[30] * 10, [150] + [30] * 5, [10, 200, 40], [300]])
def test_the_margin_of_error_is_that_of_a_simulation(rows, metric):
    runs = simulated_runs(rows, [0.7] * len(rows))
    assert margin_of_error(runs, metric) == pytest.approx(1.96 * getattr(runs, metric).std, rel=0.04)


def test_avgs_margin_covers_runs_that_forget_and_change_their_answers():
    runs = simulated_runs([30] * 10, np.linspace(0.85, 0.7, 10), redrawn=0.03)
    assert 1 <= margin_of_error(runs, "avg") / (1.96 * runs.avg.std) < 1.2


def test_avgs_margin_takes_the_validation_rows_of_every_order():
    """A row's weight is 1/20 + 1/200 or 1/200 in the first order, and 1/180 + 1/200 or 1/200 in the second."""
    checks = Validation(0.1, [10, 90], [[5], [5, 45]]), Validation(0.1, [90, 10], [[45], [45, 5]])
    runs = Summary(tuple(result(validation=check) for check in checks))
    squares = 10 * 0.055**2 + 90 * 0.005**2 + 90 * (1 / 180 + 0.005) ** 2 + 10 * 0.005**2
    assert margin_of_error(runs, "avg", validation=True) == pytest.approx(196 * (0.25 * squares / 2) ** 0.5)


def test_ties_on_test_rows():
    assert tied_with_best([summary(60, 70, 80), summary(59, 69, 78.9), summary(40, 75, 70)]) == [True, False, True]
    assert tied_with_best([summary(60), summary(55), summary(50)]) == [True, True, False]  # the margin is 6.8


def test_shared_orders():
    assert [each.last.mean for each in on_shared_orders([summary(10, 20, 90), summary(30, 40)])] == [15, 35]
    assert on_shared_orders([summary(10), Summary((result(order=(7,)),))]) == []
