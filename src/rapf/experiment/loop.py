"""The protocol: learn a task, score every class so far, and go on to the next."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from rapf.cache.embeddings import Embeddings, Integers
from rapf.errors import RapfError, some
from rapf.incremental.learner import Learner
from rapf.incremental.scenario import Scenario


@dataclass(frozen=True)
class Counts:
    test_rows: list[int]  # [task]
    correct: list[list[int]]  # [t][s]: test rows of task s that were right after task t
    predictions: Integers  # [test row], after the last task, in the splits' own numbering


def check_scorable(test: Embeddings, scenario: Scenario) -> None:
    """Refuse a scenario with a task whose accuracy would be 0 out of 0."""
    counts = test.counts()
    for classes in scenario.tasks():
        if not counts[list(classes)].any():
            raise RapfError(
                f"The task of {some(test.names[c] for c in classes)} has no test rows, so it cannot be scored. "
                "Add test images for one of its classes, or use a larger --increment."
            )


def run_scenario(
    learner: Learner, train: Embeddings, test: Embeddings, scenario: Scenario, advance: Callable[[int], None]
) -> Counts:
    """Take a new learner through the scenario, calling `advance(1)` after each task."""
    tasks, order = scenario.tasks(), np.array(scenario.order)
    # Test rows go to the device once, sorted by arrival, so the classes so far are always the first rows.
    arrival = order.argsort()[test.labels]
    rows = arrival.argsort(kind="stable")
    x, labels = torch.as_tensor(test.features[rows], device=learner.device), arrival[rows]
    task_of_row = np.repeat(np.arange(len(tasks)), [len(classes) for classes in tasks])[labels]
    test_rows = np.bincount(task_of_row, minlength=len(tasks)).tolist()

    correct = []
    for number, classes in enumerate(tasks, start=1):
        learner.learn(train.select(classes))
        seen = sum(test_rows[:number])
        predicted = learner.predict(x[:seen]).cpu().numpy()
        correct.append(np.bincount(task_of_row[:seen][predicted == labels[:seen]], minlength=number).tolist())
        advance(1)
    return Counts(test_rows, correct, order[predicted][rows.argsort()])
