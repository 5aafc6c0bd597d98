"""The protocol: learn a task, score every class so far, and go on to the next. Only here does a run need torch."""

import platform
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import numpy as np
import torch

from rapf.cache.embeddings import Cache, Embeddings
from rapf.devices import pick_device
from rapf.errors import RapfError, is_out_of_memory, reason
from rapf.experiment.checks import result_warnings
from rapf.experiment.evaluation import ScoredRows, accuracy, zero_shot_accuracy
from rapf.experiment.request import Conditions, Job, Pruned, Setting
from rapf.experiment.result import Result, Retention, Source, Validation
from rapf.incremental.learner import Learner
from rapf.incremental.methods import Method
from rapf.incremental.protocols import options_of, rows_kept
from rapf.incremental.rapf.fast import accelerator
from rapf.incremental.rapf.gaussians import known_gaussians
from rapf.incremental.rows import DividedRows, divide_rows
from rapf.incremental.trainer import Trainer, learn_together


def resolve(method: Method, params: Mapping[str, object], device: str) -> Setting:
    """Check the parameters, and fill in the rest as this machine would."""
    trainer = Trainer(method, params, 0, pick_device(device))
    learner = trainer.learner
    return Setting(
        params=trainer.params,
        version=learner.version,
        device=str(trainer.device) if ":" in device else trainer.device.type,  # a worker numbers its cards anew
        accelerated=accelerator.applies(learner),
        keeps_rows=learner.keeps_rows,
        working_bytes=learner.working_bytes(),
    )


def divided_rows(train: Embeddings, conditions: Conditions) -> DividedRows:
    kept, order = rows_kept(conditions.protocols, train.counts(), conditions.scenario), conditions.scenario.order
    return divide_rows(train.labels, kept, conditions.validation, order, conditions.label_noise, conditions.seed)


def shared_statistics(cache: Cache, jobs: Sequence[Job]) -> AbstractContextManager[None]:
    """Fit the class Gaussians of these runs of RAPF, which train on the same rows, once for all of them."""
    divided, device = divided_rows(cache.train, jobs[0].conditions), pick_device(jobs[0].setting.device)
    labels = np.where(divided.learned, divided.labels, -1)

    def rows_of(number: int) -> torch.Tensor:
        return torch.as_tensor(cache.train.features[labels == number], device=device).float()

    return known_gaussians(rows_of, len(cache.train.ids), {job.setting.params["shrinkage"] for job in jobs}, device)


class TaskSequence:
    """The rows that runs under one set of conditions learn, and are scored on."""

    def __init__(self, cache: Cache, conditions: Conditions, device: torch.device) -> None:
        labels, self._learned, held, self.kept = divided_rows(cache.train, conditions)
        self._train, self.train_rows = replace(cache.train, labels=labels), list[int]()
        self.zero_shot = zero_shot_accuracy(cache.test)
        self._tasks = conditions.scenario.tasks()
        self.test = ScoredRows(cache.test, conditions.scenario, device)
        held_out = cache.train.select(range(len(cache.train.ids)), among=held)
        self.validation = ScoredRows(held_out, conditions.scenario, device) if held.any() else None

    def rows(self, task: int) -> Embeddings:
        rows = self._train.select(self._tasks[task], among=self._learned)
        self.train_rows.append(len(rows.labels))
        return replace(rows, features=rows.features.astype(np.float32, copy=False))  # which a task need not copy


class Run:
    """A job in progress."""

    def __init__(self, job: Job, sequence: TaskSequence, device: torch.device) -> None:
        self.job, self.sequence = job, sequence
        self.trainer = Trainer(job.method, job.setting.params, job.conditions.seed, device)
        self.curve: list[float] = []  # validation accuracies
        self.also_scored: dict[str, list[float]] = {other.name: [] for other in job.also_score}

    @property
    def is_pruned(self) -> bool:
        return self.job.pruned_after(self.curve) is not None

    @property
    def work(self) -> float:
        return sum(task.get("trained_rows", 1) for task in self.trainer.history)

    def score(self) -> dict[str, Any]:
        """Score the learner after a task, and return the task's figures."""
        trainer, conditions, validation = self.trainer, self.job.conditions, self.sequence.validation
        on_test = self.sequence.test.score(trainer)
        for other in self.job.also_score:
            self.also_scored[other.name].append(accuracy(trainer.label_by_text(other.rows), other.rows.labels))
        if validation:
            self.curve.append(validation.score(trainer))
        return {
            "losses": [],
            **trainer.figures,
            "task": len(trainer.history) - 1,
            "classes": len(trainer.ids),
            "order": conditions.scenario.order,
            "seed": conditions.seed,
            "accuracy": on_test,
            "also_scored": {name: accuracies[-1] for name, accuracies in self.also_scored.items()},
            "validation": self.curve[-1] if validation else None,
        }

    def result(self, cache: Cache, seconds: float, runs_together: int) -> Result:
        job, trainer, test, validation = self.job, self.trainer, self.sequence.test, self.sequence.validation
        conditions, learner, diagnosis = job.conditions, trainer.learner, trainer.diagnosis()
        order = conditions.scenario.order
        held = Validation(conditions.validation, validation.rows, validation.correct[trainer]) if validation else None
        predictions, groups = test.predictions(trainer), {}
        for protocol in conditions.protocols:
            for name, classes in protocol.class_groups(self.sequence.kept).items():
                if (rows := np.isin(cache.test.labels, classes)).any():
                    groups[name] = accuracy(np.array(predictions)[rows], cache.test.labels[rows])
        retention = {
            other.name: Retention(other.sha256, zero_shot_accuracy(other.rows), self.also_scored[other.name])
            for other in job.also_score
        }
        result = Result(
            method=job.method.name,
            method_version=learner.version,
            method_code=job.method.code,
            method_source=job.method.source,
            params=trainer.params,
            preset=job.preset,
            paper_values=job.paper_values,
            seed=conditions.seed,
            base=conditions.scenario.base,
            increment=conditions.scenario.increment,
            order=order,
            cache=Source.of(cache),
            device=trainer.device.type,
            versions={"python": platform.python_version(), **{key: version(key) for key in ("rapf", "torch", "numpy")}},
            seconds=seconds,
            test_rows=test.rows,
            correct=test.correct[trainer],
            tasks=trainer.history,
            warnings=diagnosis.warnings,
            names=cache.test.names,
            labels=cache.test.labels.tolist(),
            predictions=predictions,
            label_noise=conditions.label_noise,
            validation=held,
            trained_weights=learner.trained_weights(),
            keeps_rows=learner.keeps_rows,
            caveat=learner.caveat(),
            neighbours=[(order[old], order[new], distance) for old, new, distance in diagnosis.neighbours],
            text_distances=diagnosis.text_distances,
            runs_together=runs_together,
            task_sizes=conditions.scenario.sizes,
            protocol=options_of(conditions.protocols),
            train_rows=self.sequence.train_rows,
            state_bytes=learner.state_bytes(),
            group_accuracy=groups,
            zero_shot=self.sequence.zero_shot,
            retention=retention,
        )
        warnings = result.warnings | result_warnings(result, job.method.is_rapf)
        if retention and job.method.source and type(learner).text_scores is Learner.text_scores:
            warnings["no text scores"] = (
                f"{job.method} has no text_scores, so --also-score shows zero-shot accuracy, whatever it has learned. "
                "If it maps features or text, define text_scores(x, text)."
            )
        return replace(result, warnings=warnings)


def run_together(
    cache: Cache, jobs: Sequence[Job], on_task: Callable[[Any, dict[str, Any]], object]
) -> list[Result | Pruned]:
    """Take jobs of equally many tasks through them in step, on one device."""
    device, start = pick_device(jobs[0].setting.device), time.perf_counter()
    sequences = {each: TaskSequence(cache, each, device) for each in dict.fromkeys(job.conditions for job in jobs)}
    runs = [Run(job, sequences[job.conditions], device) for job in jobs]
    for task in range(jobs[0].tasks):
        going = [run for run in runs if not run.is_pruned]
        rows = {sequence: sequence.rows(task) for sequence in dict.fromkeys(run.sequence for run in going)}
        learn_together({run.trainer: rows[run.sequence] for run in going})
        del rows
        for run in going:
            figures, paused = run.score(), time.perf_counter()
            on_task(run.trainer.learner, figures)
            start += time.perf_counter() - paused
    seconds = (time.perf_counter() - start) / sum(run.work for run in runs)
    return [Pruned(run.curve) if run.is_pruned else run.result(cache, seconds * run.work, len(runs)) for run in runs]


def as_failure(error: Exception, method: Method) -> RapfError | None:
    """Return why a setting failed, with no traceback to hold its tensors. None means that the fault is in code."""
    if isinstance(error, RapfError):
        return RapfError(str(error))
    if is_out_of_memory(error):
        return RapfError(f"Training ran out of memory ({reason(error)}). Use smaller parameters, or a larger machine.")
    if isinstance(error, torch.linalg.LinAlgError) and method.source is None:  # type: ignore[attr-defined]
        return RapfError(f"A matrix could not be factorised ({reason(error)}). Try less extreme parameters.")
    return None
