"""The protocol: learn a task, score every class so far, and go on to the next. Only here does a run need torch."""

import platform
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import numpy as np
import torch

from rapf.cache.embeddings import Cache, Embeddings
from rapf.devices import pick_device
from rapf.errors import RapfError, reason
from rapf.experiment.request import Conditions, Job, Setting
from rapf.experiment.result import Result, Source, Validation
from rapf.incremental.methods import Method
from rapf.incremental.rapf.fast import accelerator
from rapf.incremental.rows import held_out_rows, noisy_labels
from rapf.incremental.scenario import Scenario
from rapf.incremental.trainer import Trainer, learn_together


def resolve(method: Method, params: Mapping[str, object], device: str) -> Setting:
    """Check the parameters, and fill in the rest as this machine would."""
    trainer = Trainer(method, params, 0, pick_device(device))
    return Setting(trainer.params, trainer.learner.version, str(trainer.device), accelerator.applies(trainer.learner))


class Evaluation:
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


def divide(train: Embeddings, conditions: Conditions) -> tuple[Iterator[Embeddings], Embeddings]:
    """Return the tasks' rows, made one task at a time, and the validation rows, whose labels are never made noisy."""
    held = held_out_rows(train.labels, conditions.validation, conditions.scenario.order)
    labels = train.labels.copy()
    labels[~held] = noisy_labels(labels[~held], conditions.label_noise, conditions.seed)
    tasks = (replace(train, labels=labels).select(classes, among=~held) for classes in conditions.scenario.tasks())
    return tasks, train.select(range(len(train.ids)), among=held)


def run_together(cache: Cache, jobs: Sequence[Job], on_task: Callable[[Any, dict[str, Any]], object]) -> list[Result]:
    """Run jobs under the same conditions on one device. `on_task` may raise, to stop them all."""
    conditions, device = jobs[0].conditions, pick_device(jobs[0].setting.device)
    scenario = conditions.scenario
    trainers = [Trainer(job.method, job.setting.params, conditions.seed, device) for job in jobs]

    start = time.perf_counter()
    tasks, held_out = divide(cache.train, conditions)
    test = Evaluation(cache.test, scenario, device)
    validation = Evaluation(held_out, scenario, device) if len(held_out.labels) else None
    for number, rows in enumerate(tasks):
        learn_together(trainers, rows)
        for trainer in trainers:
            figures = {"task": number, "classes": len(trainer.ids), "order": scenario.order, "seed": conditions.seed}
            figures |= {"accuracy": test.score(trainer), "validation": validation and validation.score(trainer)}
            paused = time.perf_counter()
            on_task(trainer.learner, {"losses": []} | trainer.figures | figures)
            start += time.perf_counter() - paused
    work = {trainer: sum(task.get("trained_rows", 1) for task in trainer.history) for trainer in trainers}
    seconds = (time.perf_counter() - start) / sum(work.values())

    def result(job: Job, trainer: Trainer) -> Result:
        learner, diagnosis, order = trainer.learner, trainer.diagnosis(), scenario.order
        held = Validation(conditions.validation, validation.rows, validation.correct[trainer]) if validation else None
        return Result(
            method=job.method.name,
            method_version=learner.version,
            method_code=job.method.code,
            method_source=job.method.source,
            params=trainer.params,
            preset=job.preset,
            seed=conditions.seed,
            base=scenario.base,
            increment=scenario.increment,
            order=order,
            cache=Source.of(cache),
            device=device.type,
            versions={"python": platform.python_version(), **{key: version(key) for key in ("rapf", "torch", "numpy")}},
            seconds=seconds * work[trainer],
            test_rows=test.rows,
            correct=test.correct[trainer],
            tasks=trainer.history,
            warnings=diagnosis.warnings,
            names=cache.test.names,
            labels=cache.test.labels.tolist(),
            predictions=test.predictions(trainer),
            label_noise=conditions.label_noise,
            validation=held,
            trained_weights=learner.trained_weights(),
            keeps_rows=learner.keeps_rows,
            caveat=learner.caveat(),
            neighbours=[(order[old], order[new], distance) for old, new, distance in diagnosis.neighbours],
            text_distances=diagnosis.text_distances,
            runs_together=len(jobs),
        )

    return [result(job, trainer) for job, trainer in zip(jobs, trainers, strict=True)]


def as_failure(error: Exception, method: Method) -> RapfError | None:
    """Return why a setting failed, with no traceback to hold its tensors. None means that the fault is in code."""
    if isinstance(error, RapfError):
        return RapfError(str(error))
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
        return RapfError(f"Training ran out of memory ({reason(error)}). Use smaller parameters, or a larger machine.")
    if isinstance(error, torch.linalg.LinAlgError) and method.source is None:  # type: ignore[attr-defined]
        return RapfError(f"A matrix could not be factorised ({reason(error)}). Try less extreme parameters.")
    return None
