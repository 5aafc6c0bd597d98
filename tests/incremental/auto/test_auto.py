"""The method auto: its equations against slow forms, its tuning, and the tasks that users bring."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import splits
from learners import accuracy, new_learner
from torch.nn.functional import normalize
from torch.testing import assert_close

from rapf.incremental import shapes
from rapf.incremental.auto.method import update_weights
from rapf.incremental.scenario import ranks_in_class
from rapf.incremental.statistics import add_rows, held_out_folds

PAIRS = [0, 1], [2, 3], [4, 5]


def trained(train, tasks=PAIRS):
    trainer = new_learner("auto")
    for classes in tasks:
        trainer.learn(train.select(classes))
    return trainer


def part(split, rows):
    return replace(split, features=split.features[rows], labels=split.labels[rows])


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_scores_are_those_of_the_equations():
    train, test = splits(rows=22, noise=1)
    trainer = trained(train)
    trainer.learner.weights = torch.tensor([3.0, 5.0, 7.0, 11.0])
    u, rows, text = (normalize(torch.tensor(x).double()) for x in (test.features, train.features, train.text))
    means = torch.stack([rows[train.labels == c].mean(dim=0) for c in range(6)])
    deviations, freedom, width = rows - means[train.labels], 6 * 21, 16
    scatter = deviations.T @ deviations
    variance = (scatter.trace() + 0.01) / (width * (freedom + 1))
    shared = (scatter + (width + freedom / 10) * variance * torch.eye(width)) / (freedom + width)

    def product(a, b, covariance=shared):
        return (a @ covariance.inverse() * b).sum(dim=-1)

    z, expected = u - means.mean(dim=0), []
    for c, m in enumerate(means - means.mean(dim=0)):
        _, lengths, axes = torch.linalg.svd(deviations[train.labels == c], full_matrices=False)
        own = shared + axes[:5].T * lengths[:5] ** 2 @ axes[:5] / (4 * 22)
        angle = (4 * product(z, m) / (product(z, z) * product(m, m)).sqrt()).asinh() / 4
        distance = (product(z, z) - product(z - m, z - m)) / (1 + product(z, z))
        spread = (product(z - m, z - m) - product(z - m, z - m, own)) / (1 + product(z, z))
        expected.append(3 * angle + 5 * distance + 7 * spread + 11 * u @ text[c])
    assert_close(trainer.scores(test.features), torch.stack(expected, dim=1).float(), atol=1e-3, rtol=0)


def test_the_directions_of_many_rows_hold_nearly_as_much_as_the_best():
    rows = noise(300, 100) / torch.arange(1, 101).sqrt()
    found = shapes.main_directions(rows, 16, noise(100, 32))
    assert found.shape == (16, 100)
    assert 0.99 < found.square().sum() / torch.linalg.svdvals(rows)[:16].square().sum() <= 1.0001


@pytest.mark.parametrize(("rows", "directions"), [(1, 0), (3, 0), (4, 1), (11, 2), (200, 16)])
def test_a_class_keeps_a_direction_for_every_four_rows(rows, directions):
    assert trained(splits(rows=rows, width=24)[0]).learner.directions.shape == (6 * directions, 24)


def test_a_large_class_does_not_pad_the_others():
    train, _ = splits(rows=100, width=24)
    kept = (train.labels == 2) | (ranks_in_class(train.labels, None) < 5)
    assert trained(part(train, kept)).learner.directions.shape == (16 + 5, 24)


def test_classes_with_one_mean_are_told_apart_by_their_directions():
    train, test = splits(classes=2, rows=200, noise=0)
    random = np.random.default_rng(0)
    for split in train, test:
        split.features[:] = 5 + 0.05 * random.normal(size=split.features.shape)
        split.features[np.arange(len(split.labels)), split.labels] += random.choice([-1, 1], len(split.labels))
    assert accuracy(trained(replace(train, text=None), [[0, 1]]), test) == 1


def test_folds_take_an_eighth_of_each_class_and_never_an_only_row():
    labels = np.random.default_rng(0).permutation(np.repeat(range(5), [1, 1, 2, 16, 400]))
    folds = held_out_folds(labels, np.array([1, 9, 2, 16, 400]), np.random.default_rng(0))
    taken = np.array([np.bincount(labels[rows], minlength=5) for rows in folds])
    assert taken.sum(axis=0).tolist() == [0, 1, 2, 16, 100]
    assert taken.max(axis=0).tolist() == [0, 1, 1, 2, 50]
    assert len(np.unique(np.concatenate(folds))) == 119


def test_a_large_task_holds_out_4000_rows_evenly():
    labels = np.arange(200).repeat(50)
    rows = np.concatenate(held_out_folds(labels, np.full(200, 50), np.random.default_rng(0)))
    assert np.bincount(labels[rows]).tolist() == [20] * 200


def test_weights_fitted_a_task_at_a_time_are_the_true_ones_and_never_negative():
    terms, true = noise(6000, 5, 3), torch.tensor([2.0, 0.5, 0.0])
    labels = (terms @ true).softmax(dim=1).multinomial(1, generator=torch.Generator().manual_seed(1))[:, 0]
    first = belief = torch.ones(3), torch.eye(3) / 900
    for rows in torch.arange(6000).split([3000, 2980, 20]):  # the last is too small to go by
        belief = update_weights(*belief, terms[rows], labels[rows])
    assert_close(belief[0], true, atol=0.1, rtol=0)
    assert_close(belief[0], update_weights(*first, terms, labels)[0], atol=0.02, rtol=0)
    assert update_weights(*first, -terms, labels)[0][:2].tolist() == [0, 0]


def test_text_gains_weight_only_where_it_helps():
    train, test = splits(rows=40, width=64, noise=2.5)
    misnamed = trained(replace(train, text=train.text[[1, 0, 3, 2, 5, 4]]))
    assert misnamed.history[-1]["text_weight"] < 1 < 10 < trained(train).history[-1]["text_weight"]
    assert accuracy(misnamed, test) > 0.8


def test_text_is_ignored_unless_it_is_aligned_and_every_class_has_it():
    train, test = splits()
    bare = replace(train, text=None)
    unaligned = replace(train, text=train.text[:, :5], backbone=replace(train.backbone, aligned=False))
    assert torch.equal(trained(unaligned).scores(test.features), trained(bare).scores(test.features))
    mixed = trained(train, PAIRS[:2])
    mixed.learn(bare.select(PAIRS[2]))
    scores = mixed.scores(test.features)
    mixed.learner.text = torch.zeros(6, 16)
    assert torch.equal(mixed.scores(test.features), scores)


def test_confidence_and_held_out_accuracy_match_the_accuracy_on_new_rows():
    rows, _ = splits(classes=20, rows=190, width=32, noise=2)
    turns = rows.labels.argsort(kind="stable").argsort() % 190
    train, test = replace(part(rows, turns < 40), text=None), part(rows, turns >= 40)
    trainer = trained(train, [range(10), range(10, 20)])
    confidence = trainer.scores(test.features).softmax(dim=1).amax(dim=1)
    assert 0.5 < accuracy(trainer, test) < 0.85
    assert confidence.mean() == pytest.approx(accuracy(trainer, test), abs=0.04)
    assert trainer.history[-1]["held_out_rows"] == 400
    assert trainer.history[-1]["held_out_accuracy"] / 100 == pytest.approx(accuracy(trainer, test), abs=0.06)


@pytest.mark.parametrize("rows", [1, 2, 20])
@pytest.mark.parametrize("with_text", [True, False])
def test_one_class_a_task(rows, with_text):
    train, test = splits(rows=rows, noise=0.3)
    trainer = trained(train if with_text else replace(train, text=None), [[c] for c in range(6)])
    assert accuracy(trainer, test) > 0.95
    assert trainer.history[-1]["held_out_rows"] == (rows if rows > 1 else 0)


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_any_scale_of_features(scale):
    train, test = splits(noise=1)
    scaled = trained(replace(train, features=train.features * scale)).scores(test.features * scale)
    assert_close(scaled.softmax(dim=1), trained(train).scores(test.features).softmax(dim=1), atol=1e-2, rtol=0)


@pytest.mark.parametrize("width", [1, 16])
def test_rows_that_are_all_alike_give_even_chances(width):
    train, test = splits(width=width)
    trainer = trained(replace(train, features=np.ones_like(train.features), text=None))
    assert_close(trainer.scores(np.ones_like(test.features)).softmax(dim=1), torch.full((60, 6), 1 / 6))


def test_more_rows_of_known_classes_give_the_statistics_of_all_rows():
    train, _ = splits(rows=100)
    whole, trainer = trained(train), trained(part(train, slice(450)), PAIRS[:2])
    trainer.learn(part(train, slice(450)).select([4, 5]))
    trainer.learn(part(train, slice(450, 599)).select([5, 3, 4, 0, 2, 1]))
    trainer.learn(part(train, slice(599, None)).select(train.labels[599:]))  # one row
    assert trainer.ids == whole.ids
    parts, whole = trainer.learner, whole.learner
    for name in "counts", "means", "scatter", "text":
        assert_close(getattr(parts, name), getattr(whole, name))
    parts, whole = parts.shapes(), whole.shapes()
    assert_close(parts.directions.mT @ parts.directions, whole.directions.mT @ whole.directions, atol=1e-4, rtol=0)


def test_restoring_replaces_what_was_scored_before():
    train, test = splits()
    first, second = trained(train), trained(splits(seed=1)[0])
    second.scores(test.features)
    second.restore(first.save(), first.ids, first.history)
    assert torch.equal(second.scores(test.features), first.scores(test.features))


def test_rows_are_scored_alike_in_blocks():
    train, test = splits()
    trainer = trained(train)
    at_once = trainer.scores(test.features)
    assert_close(trainer.scores(np.tile(test.features, (20, 1))), at_once.repeat(20, 1))


def test_taking_rows_out_of_the_whitening_equals_whitening_the_rest_with_the_same_ridge():
    u, labels, places = normalize(noise(60, 16) + 1), torch.arange(60) % 3, torch.tensor([0, 2])
    nothing = shapes.Shapes(torch.zeros(3), torch.zeros(3, 16), torch.zeros(3, 4, 16))
    held, ranks, start = (torch.arange(60) < 6) & (labels != 1), torch.full((3,), 4), noise(16, 32)
    whole, deviations = nothing.with_rows(u, labels, ranks, start)
    rest, fewer = nothing.with_rows(u[~held], labels[~held], ranks, start)
    lost = add_rows(rest.counts, rest.means, u[held], labels[held])[2]
    scatter = deviations.T @ deviations
    found = shapes.Whitened.of(whole, scatter).without(lost, places, whole.at(places), rest.at(places))

    ridge = shapes.shared_covariance(whole.counts, scatter) * (57 + 16) - scatter
    whiten = shapes.Whitening(torch.linalg.cholesky((fewer.T @ fewer + ridge) / (53 + 16)))
    centre = rest.means.mean(dim=0)
    expected = shapes.Whitened(whiten, centre, rest.counts, whiten(rest.means - centre), whiten(rest.directions))
    assert_close(found.terms(u), expected.terms(u))
