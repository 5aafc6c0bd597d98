"""The rows that a run learns, and those that it is scored on."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import normalize

from rapf.cache.embeddings import Cache, Embeddings, Floats, Integers
from rapf.experiment.predictions import NOT_SCORED, TaskPredictions
from rapf.experiment.spec import RunSpec
from rapf.incremental.scenario import DividedRows, Order, divide_rows
from rapf.incremental.trainer import Trainer

_ROWS_AT_ONCE = 8192


def divided_rows(train: Embeddings, spec: RunSpec) -> DividedRows:
    kept = spec.scenario.rows_kept(train.counts(), spec.order)
    return divide_rows(train.labels, kept, spec.validation, spec.order, spec.scenario.label_noise, spec.seed)


class ScoredRows:
    """Rows to be scored. They go to the device once, sorted by arrival, so the classes so far are the first rows."""

    def __init__(self, split: Embeddings, tasks: list[Order], device: torch.device) -> None:
        self._order, sizes = np.concatenate(tasks), [len(classes) for classes in tasks]
        arrival = self._order.argsort()[split.labels]
        self._sort = arrival.argsort(kind="stable")
        self._split = split
        self._x, self._labels = torch.as_tensor(split.features[self._sort], device=device), arrival[self._sort]
        self._task_of_row = np.repeat(np.arange(len(sizes)), sizes)[self._labels]
        self.rows: list[int] = np.bincount(self._task_of_row, minlength=len(sizes)).tolist()  # [task]
        self.correct: dict[Trainer, list[list[int]]] = {}  # [t][s]: rows of task s that were right after task t
        self.accuracies: dict[Trainer, list[float]] = {}  # after each task
        self.answers: dict[Trainer, list[tuple[Any, Any]]] = {}  # after each task: classes, and confidences

    @cached_property
    def _layers(self) -> Floats | None:
        return self._split.extras["layers"].take(self._sort).read() if self._split.has("layers") else None

    def score(self, trainer: Trainer) -> float:
        """Score the rows of the tasks that the learner has had, and return its accuracy."""
        rows = sum(self.rows[: len(trainer.history)])
        x = trainer.images_of(self._split.take(self._sort)) if trainer.learner.inputs == "images" else self._x
        layers = self._layers if trainer.reads_layers else None
        answers, confidences = trainer.answer(x[:rows], None if layers is None else layers[:rows])
        self.record(trainer, answers.int().cpu().numpy(), confidences.cpu().numpy())
        return self.accuracies[trainer][-1]

    def record(self, trainer: Trainer, answers: NDArray[np.int32], confidences: Floats) -> None:
        """Note a learner's answers after one more task."""
        self.answers.setdefault(trainer, []).append((answers, confidences))
        tasks, rows = len(self.answers[trainer]), len(answers)
        right = np.bincount(self._task_of_row[:rows][answers == self._labels[:rows]], minlength=tasks).tolist()
        self.correct.setdefault(trainer, []).append(right)
        self.accuracies.setdefault(trainer, []).append(float(100 * sum(right) / rows))

    def predictions(self, trainer: Trainer) -> TaskPredictions:
        """Return the answers after every task, in the split's own order and numbering."""
        shape = len(self.answers[trainer]), len(self._sort)
        found = TaskPredictions(np.full(shape, NOT_SCORED, np.int32), np.zeros(shape))
        for task, (answers, confidences) in enumerate(self.answers[trainer]):
            rows = self._sort[: len(answers)]
            found.classes[task, rows], found.confidences[task, rows] = self._order[answers], confidences
        return found


class TaskSequence:
    """The rows that runs with one `task_key` learn, and are scored on."""

    def __init__(self, cache: Cache, spec: RunSpec, device: torch.device) -> None:
        labels, self._learned, held, self.kept = divided_rows(cache.train, spec)
        self._train = replace(cache.train, labels=labels)
        counts = np.bincount(labels[self._learned], minlength=len(cache.train.ids))
        self.train_rows = [int(counts[list(classes)].sum()) for classes in spec.tasks]
        self.zero_shot = zero_shot_accuracy(cache.test)
        self._tasks = spec.tasks
        self.test = ScoredRows(cache.test, self._tasks, device)
        held_out = cache.train.select(range(len(cache.train.ids)), among=held)
        self.validation = ScoredRows(held_out, self._tasks, device) if held.any() else None
        self.scored = [self.test, self.validation] if self.validation else [self.test]

    def rows(self, task: int) -> Embeddings:
        rows = self._train.select(self._tasks[task], among=self._learned)
        return replace(rows, features=rows.features.astype(np.float32, copy=False))  # which a task need not copy


def accuracy_of(answers: NDArray[np.integer[Any]], labels: Integers) -> float:
    return float(100 * np.mean(answers == labels))


def zero_shot_accuracy(rows: Embeddings) -> float | None:
    """Return the accuracy of the frozen features, if their text shares their space."""
    if rows.text is None or not rows.backbone.aligned:
        return None
    text, answers = normalize(torch.tensor(rows.text, dtype=torch.float32)), []
    for start in range(0, len(rows.labels), _ROWS_AT_ONCE):
        x = torch.tensor(rows.features[start : start + _ROWS_AT_ONCE], dtype=torch.float32)
        answers.append((normalize(x) @ text.T).argmax(dim=1))
    return accuracy_of(torch.cat(answers).numpy(), rows.labels)
