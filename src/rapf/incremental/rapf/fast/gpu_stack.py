"""The training steps of runs that differ in rows, text, seed and rate, side by side. A GPU takes them as one.

Shorter steps are padded with rows that have no share in the loss. A run with fewer steps rests until the epoch ends.
"""

import os
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from rapf.incremental.rapf.batches import Epoch, HingePool, HingeRows, Schedule, epochs
from rapf.incremental.rapf.definition import RAPF
from rapf.incremental.rapf.fast.objective import Hinge, loss_and_gradient
from rapf.incremental.rapf.fast.stack import CapturedStep
from rapf.incremental.task import Task

_BETAS, _EPSILON = (0.9, 0.999), 1e-8  # the defaults of torch.optim.Adam


class Source(NamedTuple):
    """Learners that see the same real and replayed rows."""

    task: Task
    learners: list[RAPF]


class GpuStack:
    """Adapters with equally many classes and epochs, and a fresh Adam. No step waits for the device."""

    def __init__(self, sources: Sequence[Source], hinge: Hinge) -> None:
        runs = [(learner, task) for task, learners in sources for learner in learners]
        self.weights = torch.stack([next(learner.adapter.parameters()) for learner, _ in runs])  # trained in place
        self._text = torch.stack([learner.text.to(getattr(torch, learner.precision)) for learner, _ in runs])
        self._hinge, self._moments = hinge, (torch.zeros_like(self.weights), torch.zeros_like(self.weights))
        self._lr = torch.tensor([learner.lr for learner, _ in runs], dtype=torch.float64)
        self._steps = torch.tensor([Schedule.of(*run).steps for run in runs])  # an epoch

        device = self.weights.device
        self._epochs = [epochs(learners[0], task, Schedule.of(learners[0], task)) for task, learners in sources]
        self._source_of_run = torch.tensor([n for n, each in enumerate(sources) for _ in each.learners], device=device)
        self._pool, self._drawn, self._hinge_shares = _hinge_draws(sources)

    def train(self, decays: Sequence[float]) -> list[Tensor]:
        """Take an epoch for each factor on the rates, and return the runs' mean losses in each."""
        graphed = self.weights.is_cuda and os.environ.get("RAPF_CUDA_GRAPHS") == "1"
        step = CapturedStep(partial(self._step), self.weights.device) if graphed else self._step
        return [self._train_epoch(step, number, decay) for number, decay in enumerate(decays)]

    def _train_epoch(self, step: Callable[..., list[Tensor]], number: int, decay: float) -> Tensor:
        current = [next(each) for each in self._epochs]
        rows = torch.cat([self._pool, *(part for epoch in current for part in (epoch.real, epoch.drawn))])
        starts = accumulate((len(epoch.labels) for epoch in current), initial=len(self._pool))
        places = self._by_run([epoch.places + start for epoch, start in zip(current, starts, strict=False)])
        labels = self._by_run([epoch.labels[epoch.places] for epoch in current])[..., None]
        shares = self._by_run([_shares(epoch) for epoch in current])[..., None]
        drawn = self._drawn[:, number].transpose(0, 1)
        places, pairs = torch.cat([places, drawn[..., 0]], dim=2), drawn[..., 1:]
        adam = self._adam_factors(number, decay)

        losses = []
        for its_places, *rest in zip(places, labels, shares, pairs, adam, strict=True):
            losses += step(rows[its_places], *rest)
        by_step = torch.cat(losses, dim=1).view(len(self.weights), len(places), -1).sum(dim=2)
        taken = shares[:, :, 0, 0].T > 0
        return (by_step * taken).sum(dim=1) / taken.sum(dim=1)

    def _by_run(self, by_source: Sequence[Tensor]) -> Tensor:
        """Turn each source's [steps, rows] into [steps, runs, rows]."""
        return _stack_padded(by_source)[self._source_of_run].transpose(0, 1)

    def _adam_factors(self, number: int, decay: float) -> Tensor:
        """Return [steps, 4, runs, 1, 1]: the gradient's share in each moment, then epsilon and the rate, unbiased."""
        step = torch.arange(int(self._steps.max()))[:, None]
        taken, count = (step < self._steps).double(), (number * self._steps + step + 1).double()
        first_bias, second_bias = 1 - _BETAS[0] ** count, (1 - _BETAS[1] ** count).sqrt()
        rate = taken * self._lr * decay * second_bias / first_bias
        factors = torch.stack([taken * (1 - _BETAS[0]), taken * (1 - _BETAS[1]), _EPSILON * second_bias, rate], dim=1)
        return factors.float().to(self.weights.device)[..., None, None]

    def _step(self, x: Tensor, labels: Tensor, shares: Tensor, pairs: Tensor, adam: Tensor) -> list[Tensor]:
        x, its_pairs = x.to(self._text.dtype), pairs if pairs.shape[1] else None
        losses, gradient = loss_and_gradient(
            self.weights.to(x.dtype), self._text, x, labels, shares, its_pairs, self._padded_hinge
        )
        # Adam is written out, since torch's kernel has one rate for all runs.
        (mean, square), gradient = self._moments, gradient.float()
        into_mean, into_square, epsilon, rate = adam.unbind()
        mean.lerp_(gradient, into_mean)
        square.lerp_(gradient.square_(), into_square)
        self.weights.addcmul_(mean / square.sqrt().add_(epsilon), rate, value=-1)
        return losses

    def _padded_hinge(self, cosines: Tensor) -> tuple[Tensor, Tensor]:
        parts, slope = self._hinge(cosines)
        return parts * self._hinge_shares, slope * self._hinge_shares


def _shares(epoch: Epoch) -> Tensor:
    """Return each of [steps, rows] rows' share in its step's mean, which is none for the padding."""
    sizes = epoch.places.new_tensor(epoch.sizes)[:, None]
    return (torch.arange(epoch.places.shape[1], device=sizes.device) < sizes) / sizes


def _hinge_draws(sources: Sequence[Source]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the rows of all pools, what is drawn from them, and the shares that leave the padding out of a mean.

    The draws are [runs, epochs, steps, rows, 3]: a place among the rows, and an (old, new) pair.
    The shares are [runs, rows, 1].
    """
    rows, drawn = sources[0].task.x[:0], []
    for task, learners in sources:
        schedule, hinges = Schedule.of(learners[0], task), [HingeRows.of(learner) for learner in learners]
        shape = schedule.epochs, schedule.steps
        of_hinge = {hinge: task.y.new_zeros(*shape, 0, 3) for hinge in hinges}
        if pooled := [hinge for hinge in of_hinge if hinge.pooled]:
            pool = HingePool(learners[0], task, pooled, schedule)
            for hinge in pooled:
                places, pairs = pool.choose([hinge])
                of_hinge[hinge] = torch.cat([places[..., None] + len(rows), pairs], dim=3).view(*shape, -1, 3)
            rows = torch.cat([rows, pool.rows])
        drawn += [of_hinge[hinge] for hinge in hinges]
    counts = [each.shape[2] for each in drawn]
    shares = [rows.new_full((count, 1), max(counts)) / count for count in counts]
    return rows, _stack_padded(drawn), _stack_padded(shares)


def _stack_padded(tensors: Sequence[Tensor]) -> Tensor:
    """Stack tensors, each filled up with zeros to the largest size along every axis."""
    shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
    stacked = tensors[0].new_zeros(len(tensors), *shape)
    for padded, tensor in zip(stacked, tensors, strict=True):
        padded[tuple(map(slice, tensor.shape))] = tensor
    return stacked
