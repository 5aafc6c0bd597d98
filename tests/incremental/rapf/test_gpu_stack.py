"""Runs of other orders, seeds and settings in one stack, as a GPU trains them."""

import numpy as np
import pytest
import torch
from helpers import splits
from learners import new_learner

from rapf.incremental.rapf.fast import accelerator
from rapf.incremental.trainer import learn_together

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

USUAL = {"alpha": 0.9, "replay": 50, "epochs": 5, "batch_size": 16, "precision": "float32"}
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


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("usual", [{}, {"hinge": "euclidean", "batch_size": "auto"}])
def test_orders_seeds_and_rates_share_one_stack_and_end_as_each_would_alone(monkeypatch, device, usual):
    monkeypatch.setattr(accelerator, "stacks_runs", lambda device: False)
    alone = [trained_together([run], device, **usual)[0] for run in RUNS]
    assert len({trainer.history[1]["pairs"] for trainer in alone}) > 2

    stacks, stack = [], accelerator.GpuStack
    monkeypatch.setattr(accelerator, "stacks_runs", lambda device: True)
    monkeypatch.setattr(accelerator, "GpuStack", lambda *given: stacks.append(stack(*given)) or stacks[-1])
    for trainer, expected in zip(trained_together(RUNS, device, **usual), alone, strict=True):
        torch.testing.assert_close(trainer.learner.adapter.weight, expected.learner.adapter.weight, atol=1e-5, rtol=0)
        assert trainer.history == [pytest.approx(task, rel=1e-3) for task in expected.history]
    assert len(stacks) == 3
    assert len(stacks[-1].weights) == len(RUNS) - 1  # two runs are twins


@needs_gpu
def test_cuda_graphs_change_no_result_of_unequal_orders(monkeypatch):
    monkeypatch.setenv("RAPF_CUDA_GRAPHS", "0")
    plain = trained_together(RUNS, "cuda")
    monkeypatch.setenv("RAPF_CUDA_GRAPHS", "1")
    for graphed, trainer in zip(trained_together(RUNS, "cuda"), plain, strict=True):
        torch.testing.assert_close(graphed.learner.adapter.weight, trainer.learner.adapter.weight, atol=1e-4, rtol=0)
