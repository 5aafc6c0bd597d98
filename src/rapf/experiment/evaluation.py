"""Scoring a learner after each task: on its own classes, and on other datasets by their text alone."""

from typing import Any

import numpy as np
import torch
from torch.nn.functional import normalize

from rapf.cache.embeddings import Embeddings, Integers
from rapf.incremental.scenario import Scenario
from rapf.incremental.trainer import Trainer


class ScoredRows:
    """Rows to be scored. They go to the device once, sorted by arrival, so the classes so far are the first rows."""

    def __init__(self, split: Embeddings, scenario: Scenario, device: torch.device) -> None:
        self._order, sizes = np.array(scenario.order), [len(classes) for classes in scenario.tasks()]
        arrival = self._order.argsort()[split.labels]
        self._sort = arrival.argsort(kind="stable")
        self._x, self._labels = torch.as_tensor(split.features[self._sort], device=device), arrival[self._sort]
        self._task_of_row = np.repeat(np.arange(len(sizes)), sizes)[self._labels]
        self.rows: list[int] = np.bincount(self._task_of_row, minlength=len(sizes)).tolist()  # [task]
        self.correct: dict[Trainer, list[list[int]]] = {}  # [t][s]: rows of task s that were right after task t
        self._answers: dict[Trainer, Any] = {}

    def score(self, trainer: Trainer) -> float:
        """Score the rows of the tasks that the learner has had, and return its accuracy."""
        tasks = len(trainer.history)
        rows = sum(self.rows[:tasks])
        answers = self._answers[trainer] = trainer.predict(self._x[:rows]).cpu().numpy()
        right = np.bincount(self._task_of_row[:rows][answers == self._labels[:rows]], minlength=tasks).tolist()
        self.correct.setdefault(trainer, []).append(right)
        return float(100 * sum(right) / rows)

    def predictions(self, trainer: Trainer) -> list[int]:
        """Return the answers after the last task, in the split's own order and numbering."""
        classes: list[int] = self._order[self._answers[trainer]][self._sort.argsort()].tolist()
        return classes


def zero_shot_accuracy(rows: Embeddings) -> float | None:
    """Return the accuracy of the frozen features, if their text shares their space."""
    if rows.text is None or not rows.backbone.aligned:
        return None
    text = normalize(torch.tensor(rows.text, dtype=torch.float32))
    blocks = (
        torch.tensor(rows.features[start : start + 8192], dtype=torch.float32)
        for start in range(0, len(rows.labels), 8192)
    )
    return accuracy(torch.cat([(normalize(x) @ text.T).argmax(dim=1) for x in blocks]).numpy(), rows.labels)


def accuracy(answers: Integers, labels: Integers) -> float:
    return float(100 * np.mean(answers == labels))
