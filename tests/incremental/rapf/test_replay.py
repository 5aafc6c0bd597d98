"""Gaussians, the rows of each step, and neighbour pairs."""

from collections import Counter
from itertools import chain

import numpy as np
import pytest
import reference
import torch
from torch.testing import assert_close

from rapf import RAPF
from rapf.incremental.learner import Task
from rapf.incremental.rapf.batches import TaskRows
from rapf.incremental.rapf.definition import random_pairs
from rapf.incremental.rapf.gaussians import fit_gaussian, fit_gaussians


def random():
    return np.random.default_rng(0)


def points(classes, **params):
    """A learner whose Gaussians are so narrow that a draw shows its class: class c lies at c + 1."""
    return sampler(*(torch.full((2, 3), c + 1.0) for c in range(classes)), **params)


def sampler(*class_rows, kind="gaussian", shrinkage="off", **params):
    learner = RAPF(sampler=kind, shrinkage=shrinkage, **params)
    if class_rows:
        learner.gaussians, _ = fit_gaussians(class_rows, [], kind, shrinkage)
    return learner


def draw(learner, *counts):
    return learner._draw_from(torch.arange(len(counts)).repeat_interleave(torch.tensor(counts)), random())


def classes_of(x):
    return (x[:, 0].round().long() - 1).tolist()


@pytest.mark.parametrize("rows", [2, 4, 50])
@pytest.mark.parametrize("shrink", [False, True])
@pytest.mark.parametrize("correlation", [1, -0.15])
def test_draws_have_the_mean_and_covariance_of_the_equations(rows, shrink, correlation):
    torch.manual_seed(0)
    x = torch.randn(rows, 6) @ (torch.eye(6) + correlation) + 3
    gaussian = fit_gaussian(x, shrink)
    draws = gaussian.draw(torch.randn(400_000, gaussian.noise_width))
    expected = reference.covariance(x, shrink)
    assert_close(draws.mean(dim=0), x.mean(dim=0), atol=0.01 * expected.max().sqrt(), rtol=0)
    assert_close(gaussian.covariance, expected, atol=1e-4 * expected.max(), rtol=0)
    assert_close(torch.cov(draws.T), expected, atol=0.01 * expected.max(), rtol=0)


def test_the_ridge_is_the_authors_at_length_ten_and_scales_with_the_features():
    rows = torch.full((3, 4), 5.0)
    assert fit_gaussian(rows, False).across == pytest.approx(1e-4)
    assert fit_gaussian(rows / 10, False).across == pytest.approx(1e-6)


def test_a_class_of_one_row_borrows_the_other_classes_variance():
    old = sampler(torch.tensor([[1.0, 1]]), torch.tensor([[0.0, 0], [2, 4]]))  # variances 2 and 8
    assert_close(torch.cov(draw(old, 100_000, 0).T), 5 * torch.eye(2), atol=0.1, rtol=0)


def test_shrinkage_is_decided_class_by_class():
    old = sampler(torch.eye(8)[:5], torch.eye(8)[:6], shrinkage="auto")
    assert [gaussian.across > 1e-3 for gaussian in old.gaussians] == [True, False]


def test_classes_draws_are_uncorrelated_and_do_not_depend_on_each_others_counts():
    torch.manual_seed(0)
    old = sampler(*[torch.randn(50, 4)] * 2)
    both = draw(old, 50_000, 50_000)
    assert torch.corrcoef(torch.cat(both.chunk(2), dim=1).T)[:4, 4:].abs().max() < 0.02
    assert torch.equal(draw(old, 0, 50_000), both[50_000:])


def test_pass_adds_round_noise_of_the_first_tasks_mean_variance():
    old = sampler(kind="pass")
    first, variances = fit_gaussians([torch.tensor([[0.0, 0], [2, 4]])], [], "pass", "off")
    old.gaussians = first + fit_gaussians([torch.tensor([[0.0, 10], [60, 10]])], variances, "pass", "off")[0]
    draws = draw(old, 0, 100_000)
    assert_close(draws.mean(dim=0), torch.tensor([30.0, 10]), atol=0.05, rtol=0)
    assert_close(torch.cov(draws.T), 5 * torch.eye(2), atol=0.1, rtol=0)


def test_napa_goes_up_to_half_way_towards_one_of_the_five_nearest_means():
    means = torch.cat([torch.zeros(1, 7), torch.diag(torch.arange(1.0, 8))])
    draws = draw(sampler(*means[:, None], kind="napa"), 10_000, *[0] * 7) / torch.arange(1, 8)
    assert ((draws > 0).sum(dim=1) == 1).all()
    assert draws.amax(dim=0).tolist() == pytest.approx([0.5] * 5 + [0, 0], abs=0.01)
    assert draws.sum(dim=1).mean() == pytest.approx(0.25, abs=0.01)


def batches_of(learner, real):
    """Return the batches of a task in which real row n has the label 1000 + n."""
    y = 1000 + torch.arange(real)
    old = len(learner.gaussians)
    task = Task((y + 1.0)[:, None].expand(-1, 3), y, y.tolist(), [], None, int(old > 0), old, False, 0)
    rows = TaskRows(task, learner._schedule(task), [learner._hinge_rows()], learner._draw_from, torch.float32)
    return [batch for epoch in rows.batches(learner._hinge_rows()) for batch in epoch]


def steps_of(real, batch_size, epochs, old=0, draws=0, classes_a_step="all"):
    """Return each step's labels."""
    found = batches_of(
        points(old, batch_size=batch_size, epochs=epochs, replay=draws, replay_classes=classes_a_step), real
    )
    for batch in found:
        assert classes_of(batch.x) == batch.y.tolist()
        assert torch.equal(batch.replayed, batch.y < 1000)
    return [batch.y.tolist() for batch in found]


def test_real_batches_are_shuffled_anew_and_keep_the_short_one():
    steps = steps_of(10, 4, 2)
    assert list(map(len, steps)) == [4, 4, 2] * 2
    first, second = (list(chain(*epoch)) for epoch in (steps[:3], steps[3:]))
    assert first != second
    assert sorted(first) == sorted(second) == list(range(1000, 1010))


def test_the_authors_replay_takes_two_classes_a_step_in_turn():
    steps = [labels[1:] for labels in steps_of(50, 1, 2, old=90, draws=2000, classes_a_step=2)]
    assert len(steps) == 100
    assert all(list(Counter(labels).values()) == [20, 20] for labels in steps)
    first, second = ([c for labels in epoch for c in labels[::20]] for epoch in (steps[:50], steps[50:]))
    assert sorted(first[:90]) == list(range(90))
    assert first[90:] == first[:10]
    assert first != second


@pytest.mark.parametrize(("draws", "steps"), [(2000, 7), (5, 12), (40_000, 3)])
def test_mixed_replay_is_even_over_classes_and_steps(draws, steps):
    made = [labels[1:] for labels in steps_of(steps, 1, 3, old=30, draws=draws)]
    assert len(made) == 3 * steps
    sizes = list(map(len, made[-steps:]))
    assert sum(sizes) == draws
    assert np.ptp(sizes) <= 1
    assert np.ptp(np.bincount(list(chain(*made[-steps:])), minlength=30)) <= 1


def hinge_batches(**params):
    learner = points(4, batch_size=1, replay=0, **params)
    learner.neighbours = torch.tensor([[1, 5], [3, 5], [1, 6]])
    return batches_of(learner, 2)


def test_pooled_hinge_rows_come_from_the_old_class_and_weigh_the_pairs_equally():
    steps = hinge_batches(epochs=550, hinge_rows=50)
    x, pairs = torch.cat([batch.hinge_x for batch in steps]), torch.cat([batch.hinge_pairs for batch in steps])
    assert len(x) == 1100 * 50
    assert classes_of(x) == pairs[:, 0].tolist()
    fractions = {pair: count / len(x) for pair, count in Counter(map(tuple, pairs.tolist())).items()}
    assert fractions == pytest.approx(dict.fromkeys([(1, 5), (3, 5), (1, 6)], 1 / 3), abs=0.01)


def test_fresh_hinge_rows_cover_every_pair_at_every_step():
    first, later = hinge_batches(epochs=1, hinge_rows=0)
    assert Counter(map(tuple, first.hinge_pairs.tolist())) == {(1, 5): 20, (1, 6): 20, (3, 5): 20}
    assert classes_of(first.hinge_x) == first.hinge_pairs[:, 0].tolist()
    assert not torch.equal(first.hinge_x, later.hinge_x)


def test_a_covariance_that_is_assigned_is_drawn_from():
    old, covariance = points(1), torch.tensor([[4.0, 1, 0], [1, 2, 0], [0, 0, 0]])
    old.gaussians[0].covariance = covariance
    assert_close(torch.cov(draw(old, 100_000).T), covariance, atol=0.1, rtol=0)


def test_neighbours_are_the_pairs_within_alpha():
    old, new = torch.tensor([[1.0, 0], [0, 1]]), torch.tensor([[0.8, 0.6], [0, 1]])  # 0.63, 1.41; 0.89, 0
    assert RAPF(alpha=0.65).find_pairs(old, new).tolist() == [[0, 0], [1, 1]]
    assert RAPF(alpha=0.6).find_pairs(old, new).tolist() == [[1, 1]]
    assert RAPF(alpha=0).find_pairs(old, new).tolist() == []


def test_random_pairs_do_not_repeat():
    assert sorted(random_pairs(2, 3, 6, random()).tolist()) == [[old, new] for old in range(2) for new in range(3)]
