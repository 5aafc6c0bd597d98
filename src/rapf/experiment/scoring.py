"""Scoring a learner after each task: on its own classes, and on other datasets by their text alone."""

from typing import Any

import numpy as np
import torch
from torch.nn.functional import normalize

from rapf.cache.embeddings import Embeddings, Integers
from rapf.experiment.result import Result
from rapf.incremental.scenario import Order
from rapf.incremental.trainer import Trainer

_LEAST_EXPECTED = 5  # right answers. With fewer, none may be right by bad luck


class ScoredRows:
    """Rows to be scored. They go to the device once, sorted by arrival, so the classes so far are the first rows."""

    def __init__(self, split: Embeddings, tasks: list[Order], device: torch.device) -> None:
        self._order, sizes = np.concatenate(tasks), [len(classes) for classes in tasks]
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


def result_warnings(result: Result, remedy: str) -> dict[str, str]:
    """Return the ways in which a run of any method has given a poor number with no error, each under a short name."""
    found = {}
    if unlearned := [task for task in range(len(result.correct)) if _is_unlearned(result, task)]:
        task = unlearned[-1]
        others = f", and {len(unlearned) - 1} more" if len(unlearned) > 1 else ""
        found["unlearned task"] = (
            f"{result.method} did not learn task {task + 1}{others}: just after it, {result.correct[task][task]} "
            f"of its {result.test_rows[task]} test rows were right. {remedy}"
        )
    if result.zero_shot is not None and result.last < result.zero_shot - 1e-9:
        found["below zero-shot"] = (
            f"{result.method} ends at {result.last:.1f}, below the {result.zero_shot:.1f} of zero-shot, which learns "
            f"nothing. {remedy}"
        )
    return found


def _is_unlearned(result: Result, task: int) -> bool:
    """Say whether a task had under a quarter of the older classes' accuracy or, for the first, no more than chance."""
    right, rows = result.correct[task], result.test_rows
    if task == 0:
        by_chance = rows[0] / result.classes[0]
        return result.classes[0] > 1 and by_chance >= _LEAST_EXPECTED and right[0] <= by_chance
    expected = rows[task] * sum(right[:task]) / sum(rows[:task])
    return expected >= _LEAST_EXPECTED and right[task] < expected / 4
