"""The rows of each training step: real, replayed, and drawn for the hinge.

The definition and the accelerator both take their rows from here, so they train on the same ones.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rapf.cache.embeddings import Integers
from rapf.errors import RapfError
from rapf.incremental.task import Task

if TYPE_CHECKING:
    from rapf.incremental.rapf.definition import RAPF

HingeBatches = Iterator[tuple[Tensor, Tensor]]  # a step's [runs, rows, width] draws and their [runs, rows, 2] pairs

_MOST_BALANCED_DRAWS = 2000  # an epoch: the paper's, which balancing only ever lowers
_DRAWS_AT_ONCE = 65_536
_MOST_POOL_ROWS = 65_536


@dataclass(eq=False)
class Batch:
    """One step's rows."""

    x: Tensor  # [rows, image width]: real rows of the task, then replayed ones of old classes
    y: Tensor  # [rows]: their classes
    replayed: Tensor  # [rows]: which are replayed
    hinge_x: Tensor  # [hinge rows, image width]: draws of the old classes of neighbour pairs
    hinge_pairs: Tensor  # [hinge rows, 2]: each draw's (old, new) classes


def batches(learner: "RAPF", task: Task) -> Iterator[Iterator[Batch]]:
    """Yield each epoch's batches."""
    schedule, hinge = Schedule.of(learner, task), HingeRows.of(learner)
    drawn: HingeBatches = repeat((task.x[None, :0], learner.neighbours[None]))
    if hinge.pooled:
        drawn = HingePool(learner, task, [hinge], schedule).batches([hinge])
    elif hinge.rows:
        drawn = fresh_hinge_batches(learner, task, hinge)

    def steps(epoch: Epoch) -> Iterator[Batch]:
        for step, size in enumerate(epoch.sizes):
            places, (hinge_x, hinge_pairs) = epoch.places[step, :size], next(drawn)
            x, y = epoch.gather(step, task.x.new_empty(size, task.x.shape[1])), epoch.labels[places]
            yield Batch(x, y, places >= len(task.x), hinge_x[0], hinge_pairs[0])

    return map(steps, epochs(learner, task, schedule))


@dataclass(frozen=True)
class Schedule:
    """How many real and replayed rows a task's steps have."""

    batch_size: int
    steps: int  # an epoch
    epochs: int
    draws: int  # an epoch
    turns: int  # that the old classes share in an epoch. With no limit a step, every draw is a turn

    @classmethod
    def of(cls, learner: "RAPF", task: Task) -> "Schedule":
        rows = len(task.x)
        batch_size = min(max(rows // 50, 32), 128) if learner.batch_size == "auto" else min(learner.batch_size, rows)
        steps, draws = math.ceil(rows / batch_size), learner.replay if task.old_classes else 0
        if draws == "balanced":  # each old class gets as many draws as a new one has rows
            draws = min(round(task.old_classes * rows / len(task.classes)), _MOST_BALANCED_DRAWS)
        turns = draws if learner.replay_classes == "all" else min(draws, steps * learner.replay_classes)
        return cls(batch_size, steps, learner.epochs, draws, turns)


class Epoch(NamedTuple):
    real: Tensor  # [real rows, width]
    drawn: Tensor  # [draws, width], in the order of the steps
    labels: Tensor  # [real rows + draws]
    places: Tensor  # [steps, most rows of a step]: each step's places among the real rows and then the draws, padded
    spans: list[tuple[int, int, int]]  # [steps]: how many of those are real, and where its draws start and end

    @property
    def sizes(self) -> list[int]:
        return [real + end - start for real, start, end in self.spans]

    def gather(self, step: int, out: Tensor) -> Tensor:
        """Fill `out` with a step's rows, and any further room with padding."""
        real, start, end = self.spans[step]
        torch.index_select(self.real, 0, self.places[step, :real], out=out[:real])
        out[real : real + end - start] = self.drawn[start:end]
        if len(out) > real + end - start:
            out[real + end - start :] = self.real[0]
        return out


def epochs(learner: "RAPF", task: Task, schedule: Schedule) -> Iterator[Epoch]:
    """Yield the epochs: shuffled real rows, the short last batch kept, and fresh draws spread evenly among them."""
    real, draws, shuffle = len(task.x), schedule.draws, task.random("shuffle")
    step_of_real = np.arange(real) // schedule.batch_size
    step_of_draw = np.arange(draws) * schedule.steps // (draws or 1)
    step_of_row = np.concatenate([step_of_real, step_of_draw])
    sizes = np.bincount(step_of_row)
    layout = np.zeros((schedule.steps, sizes.max()), np.int64)  # places among the shuffled rows and then the draws
    layout[np.arange(sizes.max()) < sizes[:, None]] = step_of_row.argsort(kind="stable")
    starts = step_of_draw.searchsorted(np.arange(schedule.steps + 1)).tolist()
    spans = list(zip(np.bincount(step_of_real).tolist(), starts, starts[1:], strict=False))

    replayed = _replays(learner, task, schedule) if draws else repeat((task.x[:0], task.y[:0]))
    for _ in range(schedule.epochs):
        drawn, classes = next(replayed)
        places = np.concatenate([shuffle.permutation(real), np.arange(real, real + draws)])[layout]
        yield Epoch(task.x, drawn, torch.cat([task.y, classes]), torch.as_tensor(places, device=task.x.device), spans)


def _replays(learner: "RAPF", task: Task, schedule: Schedule) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each epoch's (rows, labels) of old classes, which take equal turns round a list that is shuffled anew."""
    random, at_once = task.random("replay"), max(1, _DRAWS_AT_ONCE // schedule.draws)
    turn_of_draw = np.arange(schedule.draws) * schedule.turns // schedule.draws % task.old_classes
    for start in range(0, schedule.epochs, at_once):
        lists = [random.permutation(task.old_classes) for _ in range(min(at_once, schedule.epochs - start))]
        labels = torch.as_tensor(np.concatenate([classes[turn_of_draw] for classes in lists]), device=task.x.device)
        rows = _draw(learner, task, labels, random)
        yield from zip(rows.split(schedule.draws), labels.split(schedule.draws), strict=True)


def _draw(learner: "RAPF", task: Task, classes: Tensor, random: np.random.Generator) -> Tensor:
    """Call `draw` with the random numbers of one purpose, so that draws for any other leave these as they are."""
    before, learner._noise = learner._noise, random
    rows = learner.draw(classes.clone()).detach().to(task.x)
    learner._noise = before
    if rows.shape != (len(classes), task.x.shape[1]):
        raise RapfError(
            f"draw returned the shape {tuple(rows.shape)} for {len(classes)} classes. "
            f"Return a row of {task.x.shape[1]} numbers for each."
        )
    return rows


@dataclass(frozen=True)
class HingeRows:
    """Which rows a task's steps draw for the hinge."""

    pairs: tuple[tuple[int, int], ...]
    rows: int  # a step
    pooled: bool  # they come from a pool. Otherwise every pair has fresh ones at every step, as in the paper

    @classmethod
    def of(cls, learner: "RAPF") -> "HingeRows":
        pairs = tuple((old, new) for old, new in learner.neighbours.tolist())
        wanted = len(pairs) * learner.hinge_draws
        return cls(pairs, min(learner.hinge_rows or wanted, wanted), bool(pairs and learner.hinge_rows))


def fresh_hinge_batches(learner: "RAPF", task: Task, hinge: HingeRows) -> HingeBatches:
    by_old_class = torch.tensor(sorted(hinge.pairs, key=lambda pair: pair[0]), device=task.x.device)
    pairs, random = by_old_class.repeat_interleave(hinge.rows // len(hinge.pairs), dim=0), task.random("hinge")
    while True:
        yield _draw(learner, task, pairs[:, 0], random)[None], pairs[None]


class HingePool:
    """Draws for the hinge that are made once a task, for the old classes that some run has a pair of."""

    def __init__(self, learner: "RAPF", task: Task, hinges: Sequence[HingeRows], schedule: Schedule) -> None:
        self._task, self._steps = task, schedule.steps * schedule.epochs
        self._each = max(min(self._steps // 4, 256, _MOST_POOL_ROWS // task.old_classes), 32)
        self._classes: Integers = np.unique([old for hinge in hinges for old, _ in hinge.pairs])
        classes = torch.as_tensor(self._classes.repeat(self._each), device=task.x.device)
        self.rows = _draw(learner, task, classes, task.random("pool"))

    def batches(self, hinges: Sequence[HingeRows]) -> HingeBatches:
        """Return the rows of runs that take equally many a step."""
        places, pairs = self.choose(hinges)
        drawn = (self.rows.index_select(0, step).view(len(hinges), hinges[0].rows, -1) for step in places.flatten(1))
        return zip(drawn, pairs, strict=True)

    def choose(self, hinges: Sequence[HingeRows]) -> tuple[Tensor, Tensor]:
        """Return [steps, runs, rows] places in the pool, and their pairs, which each run chooses among its own.

        Every pair is equally likely and every row is a draw of its old class, so the expected loss is the paper's.
        """
        random, shape, device = self._task.random("hinge"), (self._steps, hinges[0].rows), self.rows.device
        which_pair, which_row = random.random(shape), random.integers(self._each, size=shape)
        chosen = np.stack([np.array(own.pairs)[(which_pair * len(own.pairs)).astype(np.int64)] for own in hinges], 1)
        places = self._classes.searchsorted(chosen[..., 0]) * self._each + which_row[:, None]
        return torch.as_tensor(places, device=device), torch.as_tensor(chosen, device=device)
