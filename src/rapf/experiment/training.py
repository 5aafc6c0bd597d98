"""The protocol: learn a task, score every class so far, and go on to the next."""

import platform
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from hashlib import sha256
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from rapf.cache.embeddings import Cache
from rapf.devices import limited_threads, pick_device
from rapf.errors import RapfError, is_out_of_memory, reason
from rapf.experiment.long_runs import Meter, keep, resume
from rapf.experiment.result import Result, Retention, Source, Validation
from rapf.experiment.rows import TaskSequence, accuracy_of, divided_rows, zero_shot_accuracy
from rapf.experiment.spec import Ending, OnTask, Pruned, RunSpec
from rapf.incremental.learner import Learner
from rapf.incremental.methods import Method
from rapf.incremental.trainer import Trainer, learn_together
from rapf.terminal import log

if TYPE_CHECKING:
    from rapf.incremental.backbone.inputs import ImageInputs

_LEAST_EXPECTED = 5  # right answers. With fewer, none may be right by bad luck


def train_group(
    specs: Sequence[RunSpec],
    threads: int,
    caches: Mapping[Source, Cache],
    count: Callable[[int], None] | None = None,
    on_task: OnTask | None = None,
    precomputed: object = None,
) -> list[Ending]:
    """Train runs together. If that fails, halve the group until the failure is one run's own, or memory suffices."""
    try:
        with limited_threads(threads):
            return list(_train_in_step(specs, caches[specs[0].source], count or (lambda _: None), on_task, precomputed))
    except Exception as error:
        if (failure := _as_failure(error, specs[0].method)) is None:
            raise
    finally:
        if specs[0].resolved.on_images:  # the next run on this GPU may be another process's
            torch.cuda.empty_cache()
    if len(specs) == 1:
        return [failure]
    log.info("%d runs failed together, so they are tried in halves. %s", len(specs), failure)
    half = len(specs) // 2
    return [*train_group(specs[:half], threads, caches), *train_group(specs[half:], threads, caches)]


def _train_in_step(
    specs: Sequence[RunSpec], cache: Cache, count: Callable[[int], None], on_task: OnTask | None, precomputed: object
) -> list[Result | Pruned]:
    """Take runs of equally many tasks through them, on one device. `count` is told how many of their steps are done."""
    device, start = pick_device(specs[0].resolved.device), time.perf_counter()
    distinct = {spec.task_key: spec for spec in specs}
    sequences = {key: TaskSequence(cache, spec, device) for key, spec in distinct.items()}
    first, meter, images = specs[0], Meter(specs[0], count), None
    if first.resolved.on_images:  # such a run trains alone
        from rapf.incremental.backbone.inputs import ImageInputs  # which loads the libraries of images and models

        images = ImageInputs.of(cache, first.root, device, meter)
    runs = [Run(spec, sequences[spec.task_key], device, images) for spec in specs]
    if images:  # its time leaves out the loading, and counts the tasks before an interruption
        earlier = resume(first.checkpoint, runs[0].trainer, runs[0].sequence.scored) if first.checkpoint else 0
        start = time.perf_counter() - earlier
    for task in range(len(runs[0].trainer.history), len(first.tasks)):
        meter.begin(task)
        going = [run for run in runs if not run.is_pruned]
        rows = {sequence: sequence.rows(task) for sequence in dict.fromkeys(run.sequence for run in going)}
        learn_together({run.trainer: rows[run.sequence] for run in going}, precomputed=precomputed)
        del rows
        for run in going:
            metrics, paused = run.score(), time.perf_counter()
            if on_task:
                on_task(run.trainer.learner, metrics)
            if run.spec.checkpoint and not run.is_pruned and task + 1 < len(first.tasks):
                keep(run.spec.checkpoint, run.trainer, run.sequence.scored, paused - start)
            start += time.perf_counter() - paused
        count(first.steps_after(task + 1) * len(runs))
    seconds = (time.perf_counter() - start) / sum(run.work for run in runs)
    return [run.pruned() if run.is_pruned else run.result(cache, seconds * run.work, len(runs)) for run in runs]


def precompute(specs: Sequence[RunSpec], cache: Cache) -> object:
    """Let a method do once what these runs, which train on the same rows, have in common."""
    divided, device = divided_rows(cache.train, specs[0]), pick_device(specs[0].resolved.device)
    labels = np.where(divided.learned, divided.labels, -1)

    def rows_of(number: int) -> torch.Tensor:
        return torch.as_tensor(cache.train.features[labels == number], device=device).float()

    settings = [spec.resolved.params for spec in specs]
    return specs[0].method.load().precompute(rows_of, len(cache.train.ids), settings, device)


class Run:
    """A run in progress."""

    def __init__(
        self, spec: RunSpec, sequence: TaskSequence, device: torch.device, images: "ImageInputs | None"
    ) -> None:
        self.spec, self.sequence = spec, sequence
        self.trainer = Trainer(spec.method, spec.resolved.params, spec.seed, device, len(spec.tasks), images)
        self.also_scored: dict[str, list[float]] = {other.name: [] for other in spec.also_score}

    @property
    def curve(self) -> list[float]:
        """Its validation accuracies so far."""
        return self.sequence.validation.accuracies.get(self.trainer, []) if self.sequence.validation else []

    @property
    def is_pruned(self) -> bool:
        return self.spec.pruned_after(self.curve) is not None

    def pruned(self) -> Pruned:
        return Pruned(self.curve[: (self.spec.pruned_after(self.curve) or 0) + 1])  # it may have resumed beyond there

    @property
    def work(self) -> float:
        return sum(task.get("trained_rows", 1) for task in self.trainer.history)

    def score(self) -> dict[str, Any]:
        """Score the learner after a task, and return the task's metrics."""
        trainer, spec, validation = self.trainer, self.spec, self.sequence.validation
        if spec.keeps_state and spec.method.source and len(trainer.history) == 1:
            trainer.save()  # a state that cannot be saved fails now, and not after the last task
        on_test = self.sequence.test.score(trainer)
        for other in self.spec.also_score:
            self.also_scored[other.name].append(accuracy_of(trainer.label_by_text(other.rows), other.rows.labels))
        if validation:
            validation.score(trainer)
        return {
            "losses": [],
            **trainer.figures,
            "task": len(trainer.history) - 1,
            "classes": len(trainer.ids),
            "order": spec.order,
            "seed": spec.seed,
            "accuracy": on_test,
            "also_scored": {name: accuracies[-1] for name, accuracies in self.also_scored.items()},
            "validation": self.curve[-1] if validation else None,
        }

    def result(self, cache: Cache, seconds: float, runs_together: int) -> Result:
        spec, trainer, test, validation = self.spec, self.trainer, self.sequence.test, self.sequence.validation
        learner, diagnosis, scenario, order = trainer.learner, trainer.diagnosis(), spec.scenario, spec.order
        held = Validation(spec.validation, validation.rows, validation.correct[trainer]) if validation else None
        by_task = test.predictions(trainer)
        predictions, packed, groups = by_task.classes[-1], by_task.packed(), {}
        for name, classes in scenario.class_groups(self.sequence.kept).items():
            if (rows := np.isin(cache.test.labels, classes)).any():
                groups[name] = accuracy_of(predictions[rows], cache.test.labels[rows])
        retention = {
            other.name: Retention(other.sha256, zero_shot_accuracy(other.rows), self.also_scored[other.name])
            for other in spec.also_score
        }
        result = Result(
            method=spec.method.name,
            method_version=learner.version,
            method_code=spec.method.code,
            method_source=spec.method.source,
            params=trainer.params,
            preset=spec.preset,
            paper_values=spec.paper_values,
            seed=spec.seed,
            base=scenario.base,
            increment=scenario.increment,
            order=order,
            cache=spec.source,
            device=trainer.device.type,
            versions={"python": platform.python_version(), **{key: version(key) for key in ("rapf", "torch", "numpy")}},
            seconds=seconds,
            test_rows=test.rows,
            correct=test.correct[trainer],
            tasks=trainer.history,
            warnings=diagnosis.warnings,
            names=cache.test.names,
            labels=cache.test.labels.tolist(),
            predictions=predictions.tolist(),
            label_noise=scenario.label_noise,
            validation=held,
            trained_weights=learner.trained_weights(),
            keeps_rows=learner.keeps_rows,
            is_reference=learner.is_reference,
            caveat=learner.caveat(),
            neighbours=[(order[old], order[new], distance) for old, new, distance in diagnosis.neighbours],
            text_distances=diagnosis.text_distances,
            runs_together=runs_together,
            task_sizes=scenario.sizes,
            protocol=scenario.protocol,
            train_rows=self.sequence.train_rows,
            state_bytes=learner.state_bytes(),
            group_accuracy=groups,
            zero_shot=self.sequence.zero_shot,
            retention=retention,
            predictions_sha256=sha256(packed).hexdigest(),
            predictions_file=packed,
            state=trainer.save() if spec.keeps_state else None,
        )
        remedy = "Check the test labels first." if "test labels" in cache.provenance.caveats else diagnosis.remedy
        warnings = result.warnings | (_result_warnings(result, remedy) if diagnosis.remedy else {})
        if retention and spec.method.source and type(learner).text_scores is Learner.text_scores:
            warnings["no text scores"] = (
                f"{spec.method} has no text_scores, so --also-score shows zero-shot accuracy, whatever it has learned. "
                "If it maps features or text, define text_scores(x, text)."
            )
        return replace(result, warnings=warnings)


def _result_warnings(result: Result, remedy: str) -> dict[str, str]:
    """Return warnings, each under a short name, for a run that ended with no error but learned poorly."""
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


def _as_failure(error: Exception, method: Method) -> RapfError | None:
    """Return why a setting failed, with no traceback to hold its tensors. None means that the fault is in code."""
    if isinstance(error, RapfError):
        return RapfError(str(error))
    if is_out_of_memory(error):
        return RapfError(f"Training ran out of memory ({reason(error)}). Use smaller parameters, or a larger machine.")
    if isinstance(error, torch.linalg.LinAlgError) and method.source is None:  # type: ignore[attr-defined]
        return RapfError(f"A matrix could not be factorised ({reason(error)}). Try less extreme parameters.")
    return None
