"""Runs of other orders, seeds and settings in one stack, as a GPU trains them."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from helpers import splits
from learners import new_learner
from simulated_device import DEVICE, simulated_device

from rapf.incremental.trainer import learn_together

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

USUAL = {"alpha": 0.9, "replay": 50, "epochs": 2, "batch_size": 16, "precision": "float32"}
ORDERS = [[0, 1], [2, 3], [4, 5]], [[5, 3], [0, 4], [1, 2]], [[2, 4], [5, 1], [3, 0]]
RUNS = [  # (order, settings)
    (0, {}), (1, {}), (2, {}), (1, {"seed": 1}), (0, {"lr": 0.004}), (2, {"alpha": 0}), (1, {"sampler": "napa"}),
    (2, {"alpha": 1.1, "margin": 0.5}), (0, {"alpha": 1.1, "hinge_draws": 1, "margin": 0.4}), (0, {}),
]  # fmt: skip


def trained_together(runs, device, **usual):
    """The classes have 3 to 60 rows, so the orders differ in their numbers of steps."""
    train = splits(rows=60, noise=1.5)[0]
    kept = np.concatenate([np.flatnonzero(train.labels == c)[:rows] for c, rows in enumerate([60, 41, 3, 25, 9, 50])])
    among = np.isin(np.arange(len(train.labels)), kept)
    trainers = {new_learner("rapf", device=device, **USUAL | usual | params): order for order, params in runs}
    for task in range(3):
        rows = [train.select(order[task], among=among) for order in ORDERS]
        learn_together({trainer: rows[order] for trainer, order in trainers.items()})
    return list(trainers)


VARIANTS = [
    {}, {"alpha": 1.1}, {"alpha": 1.1, "margin": 0.3}, {"alpha": 0}, {"fusion_bias": 0.9}, {"lr": 0.01},
    {"pairs": "random"}, {"hinge": "euclidean"}, {"alpha": 1.1, "hinge": "euclidean"}, {"hinge_rows": 0},
    {"alpha": 1.1, "hinge_rows": 0}, {"replay": 7}, {"sampler": "napa"},
    {"sampler": "exemplars"}, {"sampler": "exemplars", "alpha": 1.1}, {"sampler": "exemplars", "exemplars": 2},
    {"start": "identity"}, {"replay": "balanced"}, {"shrinkage": "on"}, {"epochs": 2}, {},
]  # fmt: skip


@pytest.mark.parametrize("device", ["cpu", DEVICE, pytest.param("cuda", marks=needs_gpu)], ids=str)
@pytest.mark.parametrize(
    ("runs", "usual"),
    [
        (RUNS, {}),
        (RUNS, {"hinge": "euclidean", "batch_size": "auto"}),
        ([(0, params) for params in VARIANTS], {"batch_size": "auto", "epochs": 1}),
    ],
    ids=["orders", "euclidean", "variants"],
)
def test_runs_trained_together_end_as_each_would_alone(device, runs, usual):
    with simulated_device() if device == DEVICE else nullcontext():
        alone = [trained_together([run], device, **usual)[0] for run in runs]
        assert len({task["pairs"] for trainer in alone for task in trainer.history}) > 2
        for trainer, expected in zip(trained_together(runs, device, **usual), alone, strict=True):
            weights = (each.learner.adapter.weight.cpu() for each in (trainer, expected))
            torch.testing.assert_close(*weights, atol=1e-5, rtol=0)
            assert trainer.history == [pytest.approx(task, rel=1e-3) for task in expected.history]


def test_orders_seeds_and_rates_take_each_step_together():
    with simulated_device() as simulation:
        trainers = trained_together(RUNS, DEVICE, epochs=1, batch_size=1000)
    assert simulation.operations["_log_softmax"] == len(trainers[0].history) == 3
