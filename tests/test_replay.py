"""Gaussians, the rows of each step, and neighbour pairs."""

from collections import Counter

import numpy as np
import pytest
import reference
import torch
from torch.testing import assert_close

from rapf.incremental import batches
from rapf.incremental.gaussians import Gaussians, fit_gaussian
from rapf.incremental.neighbours import neighbour_pairs, random_pairs


def random():
    return np.random.default_rng(0)


def points(classes):
    """Gaussians so narrow that a draw shows its class: class c lies at c + 1."""
    old = Gaussians()
    old.add([torch.full((2, 3), c + 1.0) for c in range(classes)], shrink_under=0)
    return old


def classes_of(x):
    return (x[:, 0].round().long() - 1).tolist()


@pytest.mark.parametrize("rows", [2, 4, 50])
@pytest.mark.parametrize("shrink", [False, True])
@pytest.mark.parametrize("correlation", [1, -0.15])
def test_draws_have_the_mean_and_covariance_of_the_equations(rows, shrink, correlation):
    torch.manual_seed(0)
    x = torch.randn(rows, 6) @ (torch.eye(6) + correlation) + 3
    draws = fit_gaussian(x, shrink).draw(400_000, torch.Generator().manual_seed(0))
    expected = reference.covariance(x, shrink)
    assert_close(draws.mean(dim=0), x.mean(dim=0), atol=0.01 * expected.max().sqrt(), rtol=0)
    assert_close(torch.cov(draws.T), expected, atol=0.01 * expected.max(), rtol=0)


def test_the_ridge_is_the_authors_at_length_ten_and_scales_with_the_features():
    rows = torch.full((3, 4), 5.0)
    assert fit_gaussian(rows, False).across == pytest.approx(1e-4)
    assert fit_gaussian(rows / 10, False).across == pytest.approx(1e-6)


def test_a_class_of_one_row_borrows_the_other_classes_variance():
    old = Gaussians()
    old.add([torch.tensor([[1.0, 1]]), torch.tensor([[0.0, 0], [2, 4]])], shrink_under=0)  # variances 2 and 8
    draws = old.draw(np.zeros(100_000, int), random(), torch.float32)
    assert_close(torch.cov(draws.T), 5 * torch.eye(2), atol=0.1, rtol=0)


def test_shrinkage_is_decided_class_by_class():
    old = Gaussians()
    old.add([torch.eye(8)[:5], torch.eye(8)[:6]], shrink_under=6)
    assert [gaussian.across > 1e-3 for gaussian in old.classes] == [True, False]


def test_real_batches_are_shuffled_anew_and_keep_the_short_one():
    steps = list(batches.real_batches(torch.arange(10.0)[:, None], torch.arange(10), 4, 2, random()))
    assert [len(x) for x, _ in steps] == [4, 4, 2] * 2
    assert all(x[:, 0].tolist() == y.tolist() for x, y in steps)
    first, second = (torch.cat([y for _, y in epoch]).tolist() for epoch in (steps[:3], steps[3:]))
    assert first != second
    assert sorted(first) == sorted(second) == list(range(10))


def test_the_authors_replay_takes_two_classes_a_step_in_turn():
    turns = batches.replay_turns(2000, 50, 2)
    steps = list(batches.replay_batches(points(90), 2000, turns, 50, 2, random(), torch.float32))
    assert len(steps) == 100
    assert all(list(Counter(y.tolist()).values()) == [20, 20] and classes_of(x) == y.tolist() for x, y in steps)
    first, second = ([c for _, y in epoch for c in y[::20].tolist()] for epoch in (steps[:50], steps[50:]))
    assert sorted(first[:90]) == list(range(90))
    assert first[90:] == first[:10]
    assert first != second


@pytest.mark.parametrize(("draws", "steps"), [(2000, 7), (5, 12), (40_000, 3)])
def test_mixed_replay_is_even_over_classes_and_steps(draws, steps):
    made = list(batches.replay_batches(points(30), draws, draws, steps, 3, random(), torch.float32))
    assert len(made) == 3 * steps
    sizes = [len(y) for _, y in made[-steps:]]
    assert sum(sizes) == draws
    assert np.ptp(sizes) <= 1
    assert np.ptp(torch.cat([y for _, y in made[-steps:]]).bincount(minlength=30).numpy()) <= 1


PAIRS = torch.tensor([[1, 5], [1, 6], [3, 5]])


def test_pooled_hinge_rows_come_from_the_old_class_and_weigh_pairs_equally():
    steps = list(batches.pooled_hinge_batches(points(4), PAIRS, 64, 1100, random(), torch.float32))
    assert len(steps) == 1100
    x, pairs = (torch.cat(parts) for parts in zip(*steps, strict=True))
    assert classes_of(x) == pairs[:, 0].tolist()
    shares = {pair: count / len(x) for pair, count in Counter(map(tuple, pairs.tolist())).items()}
    assert shares == pytest.approx({(1, 5): 1 / 3, (1, 6): 1 / 3, (3, 5): 1 / 3}, abs=0.01)


def test_fresh_hinge_rows_cover_every_pair_at_every_step():
    (x, pairs), (later, _) = batches.fresh_hinge_batches(points(4), PAIRS, 20, 2, random(), torch.float32)
    assert Counter(map(tuple, pairs.tolist())) == {(1, 5): 20, (1, 6): 20, (3, 5): 20}
    assert classes_of(x) == pairs[:, 0].tolist()
    assert not torch.equal(x, later)


def test_neighbours_are_the_pairs_within_alpha():
    old, new = torch.tensor([[1.0, 0], [0, 1]]), torch.tensor([[0.8, 0.6], [0, 1]])  # 0.63, 1.41; 0.89, 0
    assert neighbour_pairs(old, new, 0.65).tolist() == [[0, 0], [1, 1]]
    assert neighbour_pairs(old, new, 0.6).tolist() == [[1, 1]]
    assert neighbour_pairs(old, new, 0).tolist() == []


def test_random_pairs_do_not_repeat():
    assert sorted(random_pairs(2, 3, 6, random()).tolist()) == [[old, new] for old in range(2) for new in range(3)]
