"""What `wide` adds to the contract of a method: each input counts as far as held-out rows speak for it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from learners import new_learner, trained
from simulated_device import DEVICE, simulated_device
from torch.nn.functional import one_hot
from torch.testing import assert_close

import rapf
from rapf.cache.embeddings import Backbone, Embeddings
from rapf.cache.extras import Extra
from rapf.incremental.ridge import Sums
from rapf.incremental.wide import regression
from rapf.incremental.wide.blend import Blend, Prior
from rapf.incremental.wide.regression import Regression, Scaling

WIDTH = 16
CENTRES, INNER = np.random.default_rng(0).normal(size=(2, 6, WIDTH))
TASKS = [0, 1], [2, 3], [4, 5]


def rows(count, seed=0, layers=None, views=None, text=None):
    """Six classes that overlap. `layers` and `views` say how much of the class those hold: 0 is pure noise."""
    random = np.random.default_rng(seed)
    labels = random.permutation(np.arange(6).repeat(count))

    def near(centres, *shape):
        return (centres + 2 * random.normal(size=(len(labels), *shape, WIDTH))).astype("f4")

    features, extras, ids = near(CENTRES[labels] + 1), {}, tuple("abcdef")
    if layers is not None:
        extras["layers"] = Extra.of(near(layers * INNER[labels, None], 2))
    if views is not None:
        extras["views"] = Extra.of(near(views * CENTRES[labels, None] + 1, 8))
    names = ("cls1", "mean1") if layers is not None else ()
    return Embeddings(features, labels, ids, ids, text, Backbone("test", aligned=text is not None), extras, names)


def accuracy(train, test, method="wide"):
    return np.mean(trained(method, train).predict(test.features, test.layers).numpy() == test.labels)


@pytest.mark.parametrize(("signal", "least_gain"), [(1, 0.1), (0, -0.015)], ids=["telling", "noise"])
def test_layers_help_if_they_can_and_do_no_harm_otherwise(signal, least_gain):
    train, test = rows(60, layers=signal), rows(300, seed=1, layers=signal)
    assert accuracy(train, test) - accuracy(train.without("layers"), test) > least_gain


@pytest.mark.parametrize(("signal", "least_gain"), [(1, 0.02), (0, -0.015)], ids=["telling", "noise"])
def test_views_help_if_they_can_and_do_no_harm_otherwise(signal, least_gain):
    train, test = rows(10, views=signal), rows(300, seed=1)
    assert accuracy(train, test) - accuracy(train.without("views"), test) > least_gain


@pytest.mark.parametrize("count", [1, 5])
def test_right_names_help_and_wrong_ones_are_not_believed(count):
    test, text = rows(300, seed=1), (0.3 * CENTRES + 1).astype("f4")
    plain, right, wrong = (accuracy(rows(count, text=each), test) for each in (None, text, np.roll(text, 1, axis=0)))
    assert right > plain + 0.03
    assert wrong > plain - 0.03


def test_it_learns_classes_that_no_plane_tells_apart():
    def corners(seed):
        """Each class is two opposite clouds, so all have the same mean."""
        base, random = rows(200, seed), np.random.default_rng(seed)
        signs = random.choice([-1, 1], size=(len(base.labels), 1))
        return replace(base, features=(signs * CENTRES[base.labels] + 0.5 * random.normal(size=(1200, WIDTH)) + 1))

    assert accuracy(corners(0), corners(1), "gda") < 0.5 < 0.95 < accuracy(corners(0), corners(1))


@pytest.mark.parametrize("count", [20, 100])
def test_confidences_are_calibrated(count):
    test = rows(300, seed=1)
    classes, confidences = trained("wide", rows(count)).answer(test.features)
    assert 0.6 < confidences.mean() < 0.9
    assert float(confidences.mean()) == pytest.approx(np.mean(classes.numpy() == test.labels), abs=0.04)


def test_confidences_heed_earlier_classes_when_rows_are_few():
    """Held-out rows are seldom wrong between a task's two classes, which says little about their chance among 30."""
    gaps, ids = [], tuple(map(str, range(30)))
    for seed in range(6):
        random = np.random.default_rng(seed)
        centres, trainer = random.normal(size=(30, WIDTH)), new_learner("wide")
        train, test = (
            Embeddings((centres[y] + random.normal(size=(len(y), WIDTH))).astype("f4"), y, ids, ids, None, Backbone(""))
            for y in (np.arange(30).repeat(4), np.arange(30).repeat(60))
        )
        for first in range(0, 30, 2):
            trainer.learn(train.select([first, first + 1]))
        classes, confidences = trainer.answer(test.features)
        gaps.append(float(confidences.mean()) - np.mean(classes.numpy() == test.labels))
    assert np.abs(gaps).mean() < 0.1  # 0.15 from the tasks' own classes alone


def test_a_small_class_keeps_its_rows():
    train, test = rows([100, 100, 100, 100, 5, 5]), rows(300, seed=1)
    small = test.labels >= 4
    assert np.mean(trained("wide", train).predict(test.features[small]).numpy() == test.labels[small]) > 0.4


@pytest.mark.parametrize("with_views", [0, 1], ids=["views stop", "views begin"])
def test_views_may_come_in_some_tasks_only(with_views):
    train, test, trainer = rows(20, views=1), rows(100, seed=1), new_learner("wide")
    for number, classes in enumerate(TASKS):
        trainer.learn((train if number == with_views else train.without("views")).select(classes))
    assert_close(trainer.learner.views_gaussians.counts, torch.full((6,), 20.0), atol=1e-3, rtol=0)
    assert np.mean(trainer.predict(test.features).numpy() == test.labels) > 0.65


def test_the_first_task_decides_on_layers():
    train = rows(5, layers=1)
    trainer = new_learner("wide")
    trainer.learn(train.without("layers").select([0, 1]))
    trainer.learn(train.select([2, 3]))
    assert torch.equal(trainer.scores(train.features, train.layers), trainer.scores(train.features))
    for layers in None, train.layers[:, :1]:
        with pytest.raises(rapf.RapfError, match="learned from 2 layers of width 16"):
            trained("wide", train).scores(train.features, layers)


@pytest.mark.parametrize("method", ["wide", "vis"])
def test_with_every_input_another_device_gives_the_cpus_scores(method, monkeypatch):
    monkeypatch.setattr(regression, "_SKETCH", 12)
    monkeypatch.setattr(regression, "COLUMNS", 24)  # so that the layers are sketched, and wrap around
    monkeypatch.setattr(regression, "_FEWEST_RANDOM", 30)
    train = rows([20, 20, 20, 9, 3, 1], layers=1, views=1, text=CENTRES.astype("f4"))
    with simulated_device(["cholesky", "qr", "eigh", "svd", "solve", "inv", "lu"], [torch.float64]):
        found = trained(method, train, device=DEVICE).scores(train.features, train.layers).cpu()
    assert_close(found, trained(method, train).scores(train.features, train.layers), atol=1e-2, rtol=1e-3)


@pytest.mark.parametrize("count", [10, 80], ids=["dual", "primal"])
def test_a_held_out_fold_gets_the_term_of_a_regression_that_never_saw_it(count):
    train = rows(count)
    x, y = torch.tensor(train.features)[:, None], torch.tensor(train.labels)
    scaling, empty = Scaling.of(x, np.random.default_rng(0)), Regression(*[torch.empty(0)] * 5)
    whole, terms = empty.after(scaling, 0, x, y, y.bincount().float(), [torch.arange(7), torch.arange(7, 9)])
    rest, _ = empty.after(scaling, 0, x[7:], y[7:], y[7:].bincount().float(), [])
    assert whole.is_dual == (count == 10)
    assert_close(terms[:7], rest.term(scaling.expand(x[:7], 0)), atol=2e-3, rtol=0)


def test_the_sums_change_form_without_changing_the_solution():
    h, y = torch.randn(50, 40, generator=torch.Generator().manual_seed(0)), one_hot(torch.arange(50) % 3).float()
    sums, forms = Sums(*[torch.empty(0)] * 3), []
    for end in range(10, 51, 10):
        sums, solve = sums.with_rows(lambda x: x, h[end - 10 : end], y[end - 10 : end], torch.arange(2))
        expected = torch.linalg.solve(h[:end].T @ h[:end] + 3 * torch.eye(40), h[:end].T @ y[:end])
        assert_close(solve(3).weights, expected, atol=1e-5, rtol=0)
        forms.append(sums.is_dual)
    assert forms == [True, True, False, False, False]


def test_evidence_finds_the_weights_that_made_the_labels():
    random = torch.Generator().manual_seed(0)
    terms = dict(zip("ab", torch.randn(2, 3000, 4, generator=random), strict=True))
    labels = torch.multinomial((2 * terms["a"]).softmax(dim=1), 1, generator=random)[:, 0]
    blend = Blend(dict.fromkeys("abc", Prior([3] * 4, without_text=[1] * 4)), ["a", "b"], rows=10, trust=0)
    evidence, every = torch.zeros(3, 4), torch.ones(1000, 4, dtype=torch.bool)
    assert blend.weights(evidence) == {"a": 1, "b": 1}
    for part in torch.arange(3000).split(1000):
        evidence = blend.with_rows(evidence, {name: term[part] for name, term in terms.items()}, labels[part], every)
    assert blend.weights(evidence) == pytest.approx({"a": 2, "b": 0}, abs=0.1)
