"""Takes adapters through their epochs side by side.

Shorter steps are padded with rows whose fraction of the loss is 0. A run with fewer steps rests until the epoch ends.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from rapf.incremental.rapf.batches import Epoch, TaskRows
from rapf.incremental.rapf.definition import RAPF, rate_factor
from rapf.incremental.rapf.kernel import Kernel
from rapf.incremental.rapf.steps import KernelSteps, Step, TorchSteps, has_euclidean_hinge
from rapf.incremental.rapf.whole_step import WholeSteps, whole_step_library

# Of the numbers in a step's widest array. Past a core's cache, torch's products are quicker than whole_step.c's.
_MOST_CACHED = 400_000


class Stack:
    """Adapters of one shape, precision and form of hinge. A run whose hinge has fresh draws must be alone."""

    def __init__(self, runs: Mapping[RAPF, TaskRows], compiled: bool) -> None:
        self._learners, self._rows = list(runs), list(runs.values())
        hinges, schedule = [learner._hinge_rows() for learner in runs], self._rows[0].schedule
        rows_a_step = schedule.batch_size + schedule.draws // schedule.steps + hinges[0].rows
        self.steps = quickest_steps(self._learners, rows_a_step) if compiled else TorchSteps(self._learners)
        self.losses: list[Tensor] = []  # each epoch's [runs] means

        chosen = [rows.hinge_places(hinge) for rows, hinge in zip(self._rows, hinges, strict=True)]
        self._hinge_places, self._pairs = zip(*chosen, strict=True)
        self._fresh = self._rows[0].fresh_hinge_draws(hinges[0]) if hinges[0].fresh else None
        # Eq. 5 is a mean over the rows, or in distances a sum over the pairs.
        is_sum = any(map(has_euclidean_hinge, runs))
        self._hinge_fractions = [
            self.steps.weights.new_full((rows.schedule.steps, hinge.rows), len(hinge.pairs) if is_sum else 1)
            / hinge.rows
            for rows, hinge in zip(self._rows, hinges, strict=True)
        ]

    def train(self, epoch_of: Mapping[TaskRows, Epoch]) -> None:
        """Take the next epoch's steps."""
        number, epochs, tables = len(self.losses), [epoch_of[rows] for rows in self._rows], dict.fromkeys(self._rows)
        table = torch.cat([rows.table for rows in tables]) if len(tables) > 1 else self._rows[0].table
        start_of = dict(zip(tables, accumulate((len(rows.table) for rows in tables), initial=0), strict=False))
        starts = epochs[0].places.new_tensor([start_of[rows] for rows in self._rows])[:, None]

        # Each of these is [steps, runs, rows]: first the labelled rows, then the hinge's.
        labels, pairs = _by_step([epoch.labels for epoch in epochs]), _by_step([each[number] for each in self._pairs])
        places = [_by_step([epoch.places for epoch in epochs]), _by_step([each[number] for each in self._hinge_places])]
        fractions = torch.cat([_by_step(list(map(_fractions, epochs))), _by_step(self._hinge_fractions)], dim=2)

        rates, losses = [learner.lr * rate_factor(number) for learner in self._learners], torch.empty_like(fractions)
        for count, step in enumerate(map(Step, torch.cat(places, dim=2) + starts, labels, pairs, fractions, losses)):
            rate_of_run = {run: rate for run, rate in enumerate(rates) if count < len(epochs[run].sizes)}
            if self._fresh:
                x = torch.cat([table[step.places[0]], next(self._fresh)])
                self.steps.take(x, step._replace(places=torch.arange(len(x), device=x.device)[None]), rate_of_run)
            else:
                self.steps.take(table, step, rate_of_run)
        self.losses.append(losses.sum(dim=(0, 2)) / losses.new_tensor([len(epoch.sizes) for epoch in epochs]))


def _fractions(epoch: Epoch) -> Tensor:
    """Return each of [steps, rows] rows' fraction of its step's mean, which is 0 for the padding."""
    sizes = epoch.places.new_tensor(epoch.sizes)[:, None]
    return (torch.arange(epoch.places.shape[1], device=sizes.device) < sizes).float() / sizes


def _by_step(by_run: Sequence[Tensor]) -> Tensor:
    """Turn each run's [steps, rows, ...] into one contiguous [steps, runs, rows, ...], padded with zeros."""
    steps, *rest = (max(sizes) for sizes in zip(*(tensor.shape for tensor in by_run), strict=True))
    stacked = by_run[0].new_zeros(steps, len(by_run), *rest)
    for run, tensor in enumerate(by_run):
        stacked[: len(tensor), run, : tensor.shape[1]] = tensor
    return stacked


def quickest_steps(learners: Sequence[RAPF], rows: int) -> TorchSteps | WholeSteps:
    """Return compiled steps, if this machine can have them and they know the learner's loss."""
    learner, *others = learners
    if others or learner.device.type != "cpu" or has_euclidean_hinge(learner):
        return TorchSteps(learners)
    is_small = rows * max(*next(learner.adapter.parameters()).shape, len(learner.text)) <= _MOST_CACHED
    if learner.precision == "float32" and is_small and (library := whole_step_library()):
        return WholeSteps(learner, library)
    kernel = Kernel.of(learner.precision)
    return KernelSteps(learner, kernel) if kernel else TorchSteps(learners)
