"""Train and score a method on the six classes of `helpers.splits`."""

import numpy as np
import torch

from rapf.incremental.methods import find_method
from rapf.incremental.trainer import Trainer

# Enough for the tests' 16-wide features. With these, ranpac starts in its dual form and ends in its primal one.
SMALL = {"ranpac": {"columns": 150}, "ranpac-star": {"columns": 300}}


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
