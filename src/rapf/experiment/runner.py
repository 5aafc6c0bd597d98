"""Training: from jobs to results. This is where an experiment first needs torch."""

import platform
import time
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version

from rapf.cache.embeddings import Cache
from rapf.devices import pick_device
from rapf.experiment.loop import Exam, divide, teach
from rapf.experiment.request import Job, Setting
from rapf.experiment.result import DISTANCE_BINS, Result, Source, Validation
from rapf.incremental.methods import create_learner

Watch = Callable[[Validation | None], None]  # called after each task of each job. It may raise, to stop them all


def settle(method: str, params: Mapping[str, object], device: str) -> Setting:
    """Check the parameters, and fill in the rest as this machine would."""
    learner = create_learner(method, params, 0, pick_device(device))
    return Setting(method, learner.version, learner.parameters(), str(learner.device), learner.trains_together)


def run_together(cache: Cache, jobs: Sequence[Job], watch: Watch) -> list[Result]:
    """Run jobs that have one method, course and device."""
    course, device = jobs[0].course, pick_device(jobs[0].setting.device)
    learners = [create_learner(job.setting.method, job.setting.params, course.seed, device) for job in jobs]

    start = time.perf_counter()
    tasks, held_out = divide(cache.train, course)
    test, *validation = (Exam(split, course.scenario, device) for split in (cache.test, held_out) if len(split.labels))
    correct: list[list[list[int]]] = [[] for _ in jobs]
    checks = [Validation(course.validation, validation[0].rows, []) if validation else None for _ in jobs]
    for answers in teach(learners, tasks, [test, *validation]):
        for (on_test, *on_validation), right, check in zip(answers, correct, checks, strict=True):
            right.append(test.correct(on_test))
            if check:
                check.correct.append(validation[0].correct(on_validation[0]))
            watch(check)
    work = {learner: sum(task.get("trained_rows", 1) for task in learner.history) for learner in learners}
    seconds = (time.perf_counter() - start) / sum(work.values())

    order = course.scenario.order
    versions = {"python": platform.python_version(), **{name: version(name) for name in ("rapf", "torch", "numpy")}}
    return [
        Result(
            method=job.setting.method,
            method_version=learner.version,
            params=learner.parameters(),
            preset=job.preset,
            seed=course.seed,
            base=course.scenario.base,
            increment=course.scenario.increment,
            order=order,
            cache=Source.of(cache),
            device=device.type,
            versions=versions,
            seconds=seconds * work[learner],
            test_rows=test.rows,
            correct=right,
            tasks=learner.history,
            warnings=learner.warnings(),
            names=cache.test.names,
            labels=cache.test.labels.tolist(),
            predictions=test.predictions(on_test),
            label_noise=course.label_noise,
            validation=check,
            trained_weights=learner.trained_weights(),
            keeps_rows=learner.keeps_rows,
            caveat=learner.caveat(),
            neighbours=[(order[old], order[new], distance) for old, new, distance in learner.neighbours()],
            text_distances=learner.text_distances(DISTANCE_BINS),
            runs_together=len(jobs),
        )
        for job, learner, right, check, (on_test, *_) in zip(jobs, learners, correct, checks, answers, strict=True)
    ]
