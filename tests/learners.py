"""Train and score a method on the six classes of `helpers.splits`."""

import numpy as np
import torch

from rapf.incremental.methods import create_learner


def trained(method, train, seed=0, device="cpu", **params):
    learner = create_learner(method, params, seed, torch.device(device))
    for classes in [0, 1], [2, 3], [4, 5]:
        learner.learn(train.select(classes))
    return learner


def accuracy(learner, test):
    return np.mean(learner.predict(test.features).cpu().numpy() == test.labels)
