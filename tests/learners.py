"""Train and score a method on the six classes of `helpers.splits`."""

import numpy as np
import torch

import rapf
from rapf.incremental.methods import METHODS, find_method
from rapf.incremental.trainer import Trainer

# Enough for the tests' 16-wide features. With these, ranpac starts in its dual form and ends in its primal one.
SMALL = {"ranpac": {"columns": 150}, "ranpac-star": {"columns": 300}, "vis": {"columns": 150}}
ON_FEATURES = [name for name in METHODS if name != "vis"]  # those that can do without layers


class Spy(rapf.Learner):
    """Records what it is given."""

    def __init__(self):
        self.tasks, self.scored = [], []

    def learn(self, task):
        self.tasks.append(task)

    def scores(self, x):
        self.scored.append(x.cpu().numpy())
        return torch.zeros(len(x), self.tasks[-1].classes_so_far)


def spy_on(call, cache, **options):
    """Return the Spy of the one run that `rapf.run` or `rapf.sweep` makes, and what the call returned."""
    spies = set()
    returned = call(cache, method=Spy, device="cpu", on_task=lambda learner, _: spies.add(learner), **options)
    (spy,) = spies
    return spy, returned


def new_learner(method, seed=0, device="cpu", **params):
    """Return a Trainer of a method's name or class. Its `learner` is the method's own object."""
    return Trainer(find_method(method), SMALL.get(method, {}) | params, seed, torch.device(device))


def trained(method, train, seed=0, device="cpu", **params):
    trainer = new_learner(method, seed, device, **params)
    for classes in [0, 1], [2, 3], [4, 5]:
        trainer.learn(train.select(classes))
    return trainer


def accuracy(trainer, test):
    return np.mean(trainer.predict(test.features).cpu().numpy() == test.labels)
