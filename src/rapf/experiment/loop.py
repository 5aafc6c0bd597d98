"""The protocol: learn a task, score every class so far, and go on to the next."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from rapf.cache.embeddings import Embeddings, Integers
from rapf.experiment.request import Course
from rapf.incremental.learner import Learner
from rapf.incremental.rows import held_out_rows, noisy_labels
from rapf.incremental.scenario import Scenario


class Exam:
    """Rows to be scored. They go to the device once, sorted by arrival, so the classes so far are the first rows."""

    def __init__(self, split: Embeddings, scenario: Scenario, device: torch.device) -> None:
        self._order, sizes = np.array(scenario.order), [len(classes) for classes in scenario.tasks()]
        arrival = self._order.argsort()[split.labels]
        self._sort = arrival.argsort(kind="stable")
        self._x, self._labels = torch.as_tensor(split.features[self._sort], device=device), arrival[self._sort]
        self._task_of_row = np.repeat(np.arange(len(sizes)), sizes)[self._labels]
        self.rows: list[int] = np.bincount(self._task_of_row, minlength=len(sizes)).tolist()  # [task]

    def answers(self, learner: Learner) -> Integers:
        """Return the learner's answers for the rows of the tasks that it has had."""
        return learner.predict(self._x[: sum(self.rows[: len(learner.history)])]).cpu().numpy()

    def correct(self, answers: Integers) -> list[int]:
        """Count the right answers in each task."""
        tasks = self._task_of_row[: len(answers)]
        counts: list[int] = np.bincount(
            tasks[answers == self._labels[: len(answers)]], minlength=tasks[-1] + 1
        ).tolist()
        return counts

    def predictions(self, answers: Integers) -> list[int]:
        """Return answers for all rows in the split's own order and numbering."""
        classes: list[int] = self._order[answers][self._sort.argsort()].tolist()
        return classes


def divide(train: Embeddings, course: Course) -> tuple[Iterator[Embeddings], Embeddings]:
    """Return the course's tasks, made one at a time, and its validation rows, whose labels are never made noisy."""
    held = held_out_rows(train.labels, course.validation, course.scenario.order)
    labels = train.labels.copy()
    labels[~held] = noisy_labels(labels[~held], course.label_noise, course.seed)
    tasks = (replace(train, labels=labels).select(classes, among=~held) for classes in course.scenario.tasks())
    return tasks, train.select(range(len(train.ids)), among=held)


def teach(
    learners: Sequence[Learner], tasks: Iterator[Embeddings], exams: Sequence[Exam]
) -> Iterator[list[list[Integers]]]:
    """Take new learners of one method through the tasks. After each, yield the [learner][exam] answers."""
    for task in tasks:
        type(learners[0]).learn_together(learners, task)
        yield [[exam.answers(learner) for exam in exams] for learner in learners]
