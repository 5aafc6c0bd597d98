"""Searching ranges with Optuna, which needs the `search` extra.

The sampler is seeded, so a search that is asked again proposes the same trials and finds them stored.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rapf.cache.embeddings import Cache
from rapf.errors import RapfError, missing_extra
from rapf.experiment.executor import as_failure
from rapf.experiment.grid import Grid, Range, Values
from rapf.experiment.lab import Lab
from rapf.experiment.ranking import Metric, Row, Stop
from rapf.experiment.request import Job, Request
from rapf.experiment.result import Result, Summary, Validation
from rapf.experiment.store import check_writable, result_path
from rapf.files import fingerprint, publish
from rapf.terminal import log, progress

try:
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
except ImportError as error:
    raise missing_extra("--trials", "search") from error

_TRIALS_BEFORE_PRUNING = 5
_TASKS_BEFORE_PRUNING = 2  # early tasks are easy, and many parameters have no effect on the first


def run_search(
    lab: Lab, caches: Sequence[Cache], grid: Grid, metric: Metric, trials: int
) -> tuple[list[Row | Stop], list[Stop]]:
    """Return the trials that finished or failed, and those that were pruned. Each of the grid's spaces is a study."""
    if trials < 1 or not grid.common.validation:
        raise RapfError("A search needs trials, and rows to judge them on. Give --trials and --validation above 0.")
    try:
        studies = [
            (cache, request, _distributions(lab, cache, request, space))
            for cache in caches
            for request, space in grid.spaces()
        ]
    except RapfError as error:
        raise grid.explain(error) from error
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    ended: list[Row | Stop] = []
    pruned: list[Stop] = []
    with progress("Searching", trials * len(studies), "trials") as advance:
        for cache, request, distributions in studies:
            study = optuna.create_study(
                direction="maximize",
                sampler=optuna.samplers.TPESampler(seed=request.seeds[0] % 2**32),
                pruner=optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING),
            )
            for _ in range(trials):
                trial = study.ask(distributions)
                params = {name: float(f"{v:.4g}") if isinstance(v, float) else v for name, v in trial.params.items()}
                asked = replace(request, params=params)
                try:
                    summary = _run_trial(lab, cache, asked, trial)
                except optuna.TrialPruned as stop:
                    study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                    pruned.append(Stop(asked, str(cache.path), str(stop)))
                except TrialError as failure:
                    study.tell(trial, state=optuna.trial.TrialState.FAIL)
                    ended.append(Stop(asked, str(cache.path), str(failure)))
                else:
                    study.tell(trial, summary.validation[metric].mean)
                    if not any(isinstance(row, Row) and row.summary.files == summary.files for row in ended):
                        ended.append(Row(asked, summary))
                advance(1)
    return ended, pruned


class TrialError(RapfError):
    """Training failed. Unlike a full disk, this does not end the search."""


def _distributions(lab: Lab, cache: Cache, request: Request, space: dict[str, Values]) -> dict[str, BaseDistribution]:
    """Check every listed value and both ends of every range, and learn from the method which are whole numbers."""

    lowest = {name: values.low if isinstance(values, Range) else values[0] for name, values in space.items()}

    def settled(**params: str) -> dict[str, object]:
        return lab.planner(cache).jobs(replace(request, params=lowest | params))[0].setting.params

    settled()
    found: dict[str, BaseDistribution] = {}
    for name, values in space.items():
        if isinstance(values, Range):
            low, high = (settled(**{name: end})[name] for end in (values.low, values.high))
            if isinstance(low, int) and isinstance(high, int):
                found[name] = IntDistribution(low, high, log=values.log)
            else:
                found[name] = FloatDistribution(float(values.low), float(values.high), log=values.log)
        else:
            for value in values:
                settled(**{name: value})
            found[name] = CategoricalDistribution(values)
    return found


def _run_trial(lab: Lab, cache: Cache, request: Request, trial: optuna.Trial) -> Summary:
    """Runs wait in a hidden folder until the whole trial has finished, so that no report takes a part for the whole."""
    try:
        jobs = lab.planner(cache).jobs(request)
    except RapfError as error:  # values that are valid apart, and not together
        raise TrialError(error) from error
    lab.record.save()
    runs = [_run_job(lab, cache, job, trial, number) for number, job in enumerate(jobs)]
    paths = tuple(result_path(lab.folder, cache, job) for job in jobs)
    for path in paths:
        with suppress(FileNotFoundError):  # it was in place already
            _waiting(path).replace(path)
    return Summary(tuple(runs), paths)


def _waiting(path: Path) -> Path:
    return path.parent / ".trials" / path.name


def _run_job(lab: Lab, cache: Cache, job: Job, trial: optuna.Trial, number: int) -> Result:
    """Show the pruner the job's validation accuracy, task by task: from what is stored, and then by training."""
    tasks = len(job.course.scenario.tasks())
    path = result_path(lab.folder, cache, job)
    curve_path = _waiting(path).with_suffix(".pruned")
    shown = 0

    def show(curve: list[float]) -> None:
        nonlocal shown
        for task in range(shown, min(len(curve), tasks - 1)):
            shown, step = task + 1, number * tasks + task
            # Optuna judges a trial by its best value so far, and accuracy falls. The offset makes the latest the best.
            trial.report(1000 * step + curve[task], step)
            if task >= _TASKS_BEFORE_PRUNING and trial.should_prune():
                raise optuna.TrialPruned(f"Pruned after task {task + 1} of {tasks} in run {number + 1}.")

    curve: list[float] = []

    def watch(validation: Validation | None) -> None:
        curve[:] = validation.accuracy if validation else []
        show(curve)

    if result := lab.stored(cache, job, path) or lab.stored(cache, job, _waiting(path)):
        watch(result.validation)
        return result
    show(_read_curve(curve_path))
    check_writable(lab.folder)

    from rapf.experiment.runner import run_together

    try:
        (result,) = run_together(cache, [job], watch)
    except optuna.TrialPruned:
        with publish(curve_path) as temporary:
            temporary.write_text(json.dumps([fingerprint(curve), curve]))
        raise
    except Exception as error:
        raise TrialError(as_failure(error)) from error
    lab.store(result, _waiting(path))
    return result


def _read_curve(path: Path) -> list[float]:
    """Return the validation accuracies that a job reached before it was pruned, if it ever was."""
    if not path.exists():
        return []
    with suppress(OSError, ValueError, TypeError):
        checksum, curve = json.loads(path.read_bytes())
        if checksum == fingerprint(curve):
            return list(curve)
    log.warning("The record %s is damaged, so it is computed again.", path)
    return []
