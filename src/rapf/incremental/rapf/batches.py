"""The rows of each training step: real, replayed, and drawn for the hinge.

The definition and the accelerator both take their rows from here, so they train on the same ones.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rapf.cache.extras import lacks
from rapf.errors import RapfError
from rapf.incremental.learner import Task

Draw = Callable[[Tensor, np.random.Generator], Tensor]  # makes up a row for each entry of a tensor of old classes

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
    places: Tensor | None = None  # [rows]: in `TaskRows.table`


class Schedule(NamedTuple):
    """How many real and replayed rows a task's steps have."""

    epochs: int
    batch_size: int
    steps: int  # an epoch
    draws: int  # replayed rows an epoch
    groups: int  # an epoch's draws come in this many groups, each of one old class
    views: int = 0  # of each real row, that an epoch may take in its place

    @classmethod
    def of(
        cls,
        task: Task,
        epochs: int,
        batch_size: int | Literal["auto"],
        replay: int | Literal["balanced"],
        replay_classes: int | Literal["all"],
        views: int | Literal["all"] = 0,
    ) -> "Schedule":
        rows = len(task.x)
        batch_size = min(max(rows // 50, 32), 128) if batch_size == "auto" else min(batch_size, rows)
        steps, draws = math.ceil(rows / batch_size), replay if task.old_classes else 0
        if draws == "balanced":  # each old class gets as many draws as a new one has rows
            draws = min(round(task.old_classes * rows / len(task.classes)), _MOST_BALANCED_DRAWS)
        groups = draws if replay_classes == "all" else min(draws, steps * replay_classes)
        return cls(epochs, batch_size, steps, draws, groups, _views_to_use(task, views))


def _views_to_use(task: Task, wanted: int | Literal["all"]) -> int:
    if not wanted:
        return 0
    if task.views is None:
        raise RapfError(f"views={wanted} is set, and the cache {lacks('views')}")
    if wanted != "all" and wanted > task.views.shape[1]:
        raise RapfError(f"views={wanted} is more than the cache's {task.views.shape[1]}. Lower it, or give views=all.")
    return task.views.shape[1] if wanted == "all" else wanted


class HingeRows(NamedTuple):
    """Which rows a task's steps draw for the hinge."""

    pairs: tuple[tuple[int, int], ...]
    rows: int  # a step
    fresh: bool  # every pair has new draws at every step, as in the paper. Otherwise they come from a pool

    @classmethod
    def of(cls, neighbours: Tensor, draws_a_pair: int, most_rows: int) -> "HingeRows":
        pairs = tuple((old, new) for old, new in neighbours.tolist())
        wanted = len(pairs) * draws_a_pair
        return cls(pairs, min(most_rows or wanted, wanted), bool(pairs) and not most_rows)


class Epoch(NamedTuple):
    places: Tensor  # [steps, most rows of a step]: each step's rows in `TaskRows.table`, and then padding
    labels: Tensor  # their classes
    sizes: list[int]  # [steps]: how many are not padding


class TaskRows:
    """One table of the rows that a task trains on: the real ones, this epoch's replayed ones, and the hinge's pool.

    The pool is drawn once, for the old classes of all the `hinges`, so that several runs can share the table.
    """

    def __init__(
        self, task: Task, schedule: Schedule, hinges: Sequence[HingeRows], draw: Draw, dtype: torch.dtype
    ) -> None:
        self.task, self.schedule, self._unchecked_draw = task, schedule, draw
        self.epoch = 0  # the one whose rows are in the table
        self._pool_start = len(task.x) + schedule.draws
        pooled = [old for hinge in hinges if not hinge.fresh for old, _ in hinge.pairs]
        self._pool_classes = np.unique(np.array(pooled, np.int64))
        all_steps = schedule.steps * schedule.epochs
        self._pool_rows = max(min(all_steps // 4, 256, _MOST_POOL_ROWS // max(task.old_classes, 1)), 32)  # a class
        pool = self._on_device(self._pool_classes.repeat(self._pool_rows))
        if not (schedule.draws or schedule.views or len(pool)):
            self.table = task.x.to(dtype)
            return
        self.table = task.x.new_empty(self._pool_start + len(pool), task.x.shape[1], dtype=dtype)
        self.table[: len(task.x)] = task.x
        if len(pool):
            self.table[self._pool_start :] = self._draw(pool, task.random("pool"))

    def batches(self, hinge: HingeRows) -> Iterator[Iterator[Batch]]:
        """Yield each epoch's batches."""
        (pool_places, pairs), fresh = self.hinge_places(hinge), self.fresh_hinge_draws(hinge)

        def steps(number: int, epoch: Epoch) -> Iterator[Batch]:
            for step, size in enumerate(epoch.sizes):
                places, labels = epoch.places[step, :size], epoch.labels[step, :size].clone()
                hinge_x = next(fresh) if hinge.fresh else self.table.index_select(0, pool_places[number, step])
                x, replayed = self.table.index_select(0, places), places >= len(self.task.x)
                yield Batch(x, labels, replayed, hinge_x, pairs[number, step], places)

        return (steps(number, epoch) for number, epoch in enumerate(self.epochs()))

    def epochs(self) -> Iterator[Epoch]:
        """Yield the epochs: shuffled real rows, the short last batch kept, and fresh draws spread evenly among them."""
        task, schedule, real, draws = self.task, self.schedule, len(self.task.x), self.schedule.draws
        step_of_real = np.arange(real) // schedule.batch_size
        step_of_row = np.concatenate([step_of_real, np.arange(draws) * schedule.steps // (draws or 1)])
        sizes = np.bincount(step_of_row)
        layout = np.zeros((schedule.steps, sizes.max()), np.int64)  # places among the shuffled rows and then the draws
        layout[np.arange(sizes.max()) < sizes[:, None]] = step_of_row.argsort(kind="stable")

        shuffle, replays, labels = task.random("shuffle"), self._replays(), task.y
        augmented = self._augmented()
        for epoch in range(schedule.epochs):
            self.epoch = epoch
            if schedule.views:
                self.table[:real] = next(augmented)
            if draws:
                self.table[real : real + draws], classes = next(replays)
                labels = torch.cat([task.y, classes])
            places = self._on_device(np.concatenate([shuffle.permutation(real), real + np.arange(draws)])[layout])
            yield Epoch(places, labels[places], sizes.tolist())

    def _augmented(self) -> Iterator[Tensor]:
        """Yield each epoch's real rows: for each image, its plain feature or one of its views, all equally likely."""
        x, views, random = self.task.x, self.task.views, self.task.random("views")
        assert views is not None
        rows = torch.arange(len(x), device=x.device)
        while True:
            chosen = self._on_device(random.integers(self.schedule.views + 1, size=len(x)))
            yield torch.where(chosen[:, None] == 0, x, views[rows, (chosen - 1).clamp(min=0)])

    def _replays(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each epoch's replayed rows and labels. Its groups cycle through the old classes, in a new order."""
        schedule, old_classes, random = self.schedule, self.task.old_classes, self.task.random("replay")
        place_in_order = np.arange(schedule.draws) * schedule.groups // schedule.draws % old_classes
        at_once = max(1, _DRAWS_AT_ONCE // schedule.draws)  # epochs
        for start in range(0, schedule.epochs, at_once):
            orders = [random.permutation(old_classes) for _ in range(min(at_once, schedule.epochs - start))]
            labels = self._on_device(np.concatenate([order[place_in_order] for order in orders]))
            yield from zip(self._draw(labels, random).split(schedule.draws), labels.split(schedule.draws), strict=True)

    def hinge_places(self, hinge: HingeRows) -> tuple[Tensor, Tensor]:
        """Return the hinge's [epochs, steps, rows] places in the table, and their pairs. Fresh draws have no places.

        Every pair is equally likely and every row is a draw of its old class, so the expected loss is the paper's.
        """
        shape, random = (self.schedule.epochs, self.schedule.steps, hinge.rows), self.task.random("hinge")
        if hinge.fresh or not hinge.rows:
            return self.task.y.new_empty(*shape[:2], 0), self._every_pair(hinge).expand(*shape, 2)
        pairs = np.array(hinge.pairs)[(random.random(shape) * len(hinge.pairs)).astype(np.int64)]
        class_starts = self._pool_start + self._pool_classes.searchsorted(pairs[..., 0]) * self._pool_rows
        return self._on_device(class_starts + random.integers(self._pool_rows, size=shape)), self._on_device(pairs)

    def fresh_hinge_draws(self, hinge: HingeRows) -> Iterator[Tensor]:
        classes, random = self._every_pair(hinge)[:, 0], self.task.random("hinge")
        while True:
            yield self._draw(classes, random).to(self.table.dtype)

    def _every_pair(self, hinge: HingeRows) -> Tensor:
        by_old_class = np.array(sorted(hinge.pairs, key=lambda pair: pair[0]), np.int64).reshape(-1, 2)
        return self._on_device(by_old_class.repeat(hinge.rows // max(len(hinge.pairs), 1), axis=0))

    def _draw(self, classes: Tensor, random: np.random.Generator) -> Tensor:
        rows, width = self._unchecked_draw(classes.clone(), random).detach().to(self.task.x), self.task.x.shape[1]
        if rows.shape != (len(classes), width):
            raise RapfError(
                f"draw returned the shape {tuple(rows.shape)} for {len(classes)} classes. "
                f"Return a row of {width} numbers for each."
            )
        return rows

    def _on_device(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.task.x.device)
