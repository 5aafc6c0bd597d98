"""Train and score a method on the six classes of `helpers.splits`."""

import numpy as np
import torch

from rapf.incremental.methods import create_learner

# Enough for the tests' 16-wide features. With these, ranpac starts in its dual form and ends in its primal one.
SMALL = {"ranpac": {"columns": 150}, "ranpac-star": {"columns": 300}}


def new_learner(method, seed=0, device="cpu", **params):
    return create_learner(method, SMALL.get(method, {}) | params, seed, torch.device(device))


def trained(method, train, seed=0, device="cpu", **params):
    learner = new_learner(method, seed, device, **params)
    for classes in [0, 1], [2, 3], [4, 5]:
        learner.learn(train.select(classes))
    return learner


def accuracy(learner, test):
    return np.mean(learner.predict(test.features).cpu().numpy() == test.labels)
