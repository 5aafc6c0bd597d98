"""`check_method` passes sound methods, and names the rule that another breaks."""

import numpy as np
import pytest
import torch
from helpers import REPOSITORY
from image_methods import Means, Tuned

import rapf
from rapf.incremental.methods import METHODS

IDEAS = [f"{REPOSITORY}/examples/ideas.py:{name}" for name in ("Distilled", "Averaged", "Prototypes")]


@pytest.mark.parametrize("method", [*METHODS, *IDEAS], ids=lambda name: name.rpartition(":")[2])
def test_sound_methods_pass(method):
    assert rapf.check_method(method, {"columns": 150} if method == "vis" else None) is None


class Nearest(rapf.Learner):
    def __init__(self):
        self.means = []

    def learn(self, task):
        self.means += [rows.mean(dim=0) for rows in task.by_class()]

    def scores(self, x):
        return -(x[:, None] - torch.stack(self.means)).norm(dim=2)


class Backwards(Nearest):
    def scores(self, x):
        return -super().scores(x)


class Unseeded(Nearest):
    def learn(self, task):
        task.x += np.random.default_rng().normal() / 10
        super().learn(task)


class Shared(Nearest):
    means = []  # noqa: RUF012

    def __init__(self):
        pass


class Transductive(Nearest):
    def scores(self, x):
        return super().scores(x) - x.mean()


class Spread(Nearest):
    def learn(self, task):
        self.means += [rows.mean(dim=0) + 0 / (rows - rows[0]).norm() for rows in task.by_class()]


class Forgetful(Nearest):
    def restore(self, state):
        self.means = [2 * mean for mean in state["means"]]


class Hoarding(Nearest):
    def learn(self, task):
        super().learn(task)
        self.rows = task.x[:3]


class Overwriting(Nearest):
    merges = True

    def learn(self, task):
        if task.classes_so_far == task.old_classes:
            self.means.reverse()
        else:
            super().learn(task)


@pytest.mark.parametrize(
    ("method", "rule"),
    [
        (Backwards, "six easy classes"),
        (Unseeded, "Two learners with one seed differ"),
        (Shared, "share state"),
        (Transductive, "depend on the other test rows"),
        (Spread, "classes of one row"),
        (Forgetful, "Saved and restored"),
        (Hoarding, "keeps training rows in `rows`"),
        (Overwriting, "More rows of known classes"),
    ],
)
def test_each_rule_can_fail(method, rule):
    rapf.check_method(Nearest)
    with pytest.raises(rapf.RapfError, match=rule):
        rapf.check_method(method)


def test_a_wrong_parameter_is_no_broken_rule():
    with pytest.raises(rapf.RapfError, match=r"^The method Nearest has no parameter 'k'"):
        rapf.check_method(Nearest, k=1)


class Reversed(Means):
    def scores(self, x):
        return super().scores(x).flip(1)


class Batchwise(Means):
    def scores(self, x):
        return super().scores(x - x.mean(dim=0))


class Secretive(Tuned):
    keeps_rows = False


@pytest.mark.parametrize(
    ("method", "rule"),
    [(Reversed, "towards the labels"), (Batchwise, "depend on the other test rows"), (Secretive, "training images")],
)
def test_the_rules_hold_for_methods_on_images(method, rule):
    rapf.check_method(method.__base__)
    with pytest.raises(rapf.RapfError, match=rule):
        rapf.check_method(method)
