"""auto and gda with classes of unequal size, or of no rows."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import splits
from learners import accuracy, new_learner, trained
from torch.testing import assert_close

from rapf.incremental.scenario import ranks_in_class

pytestmark = pytest.mark.parametrize("method", ["auto", "gda"])

CLASSES, LARGE = 40, 30


def with_small_classes(method, rows, text="none"):
    """Learn large classes and then small ones. Return the trainer and the test rows."""
    train, test = splits(classes=CLASSES, rows=60, width=128, noise=2.5)
    rough = train.text - 1 + np.random.default_rng(1).normal(size=train.text.shape)
    train = replace(train, text={"none": None, "rough": rough, "wrong": np.roll(rough, 1, axis=0)}[text])
    kept = (train.labels < LARGE) | (ranks_in_class(train.labels, None) < rows)
    trainer = new_learner(method)
    for classes in range(LARGE), range(LARGE, CLASSES):
        trainer.learn(train.select(classes, kept))
    return trainer, test


def recalls(trainer, test):
    """Return the recall of the large classes and of the small ones."""
    right = trainer.predict(test.features).numpy() == test.labels
    return right[test.labels < LARGE].mean(), right[test.labels >= LARGE].mean()


@pytest.mark.parametrize("text", ["none", "wrong"])
def test_classes_of_one_row_are_found_among_large_ones(method, text):
    trainer, test = with_small_classes(method, 1, text)
    large, small = recalls(trainer, test)
    assert large > 0.6
    assert small > 0.25


def test_text_helps_small_classes(method):
    with_text, without = (recalls(*with_small_classes(method, 1, text)) for text in ("rough", "none"))
    assert with_text[1] > without[1] + 0.1
    assert with_text[0] > without[0]


def test_a_class_with_no_rows_is_found_by_its_text(method):
    large, named = recalls(*with_small_classes(method, 0, "rough"))
    assert large > 0.8
    assert named > 0.4


def test_a_name_takes_no_row_from_classes_that_lie_far_apart(method):
    train, test = splits(width=128, noise=0.05)
    assert accuracy(trained(method, train.select(range(6), train.labels < 5)), test) == 1


def test_names_alone_give_the_zero_shot_confidences_and_can_get_rows_later(method):
    train, test = splits(noise=2)
    named = trained(method, train.select(range(6), among=False))
    zero_shot = 100 * trained("zero-shot", train).scores(test.features)
    assert_close(named.scores(test.features).softmax(dim=1), zero_shot.softmax(dim=1), atol=1e-4, rtol=0)
    named.learn(train.select([2]))
    assert named.scores(test.features).isfinite().all()
    named.learn(train.select([0, 1, 3, 4, 5]))
    assert_close(named.learner.means, trained(method, train).learner.means)


def test_one_row_a_class_is_no_worse_than_the_text_alone(method):
    train, test = splits(classes=60, rows=1, width=64, noise=2.5)
    train.text[:] = 0.1 * (train.text - 1) + np.linalg.svd(np.ones((1, 64)))[2][1]  # as close together as CLIP's
    learners = [new_learner(name) for name in (method, "zero-shot")]
    for trainer in learners:
        trainer.learn(train)
    assert accuracy(learners[0], test) >= accuracy(learners[1], test) - 0.01
