"""Searching ranges with Optuna, which needs the `search` extra.

The sampler is seeded, so a search that is asked again proposes the same trials and finds them stored.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rapf.cache.embeddings import Cache
from rapf.errors import RapfError, missing_extra
from rapf.experiment.grid import Grid, Range, Values
from rapf.experiment.ranking import Metric, Row, Stop
from rapf.experiment.request import Job, Request
from rapf.experiment.result import Result, Summary
from rapf.experiment.runner import Runner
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
    runner: Runner, caches: Sequence[Cache], grid: Grid, metric: Metric, trials: int
) -> tuple[list[Row | Stop], list[Stop]]:
    """Return the trials that finished or failed, and those that were pruned. Each of the grid's parts is one search."""
    if trials < 1 or not grid.common.validation:
        raise RapfError("A search needs trials, and rows to judge them on. Give --trials and --validation above 0.")
    try:
        searches = [
            (cache, request, _distributions(runner, cache, request, values_of))
            for cache in caches
            for request, values_of in grid.parts()
        ]
    except RapfError as error:
        raise grid.explain(error) from error
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    ended: list[Row | Stop] = []
    pruned: list[Stop] = []
    with progress("Searching", trials * len(searches), "trials") as advance:
        for cache, request, distributions in searches:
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
                    summary = _run_trial(runner, cache, asked, trial)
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


def _distributions(
    runner: Runner, cache: Cache, request: Request, values_of: dict[str, Values]
) -> dict[str, BaseDistribution]:
    """Check every listed value and both ends of every range, and learn from the method which are whole numbers."""

    lowest = {name: values.low if isinstance(values, Range) else values[0] for name, values in values_of.items()}

    def resolved(**params: object) -> dict[str, object]:
        return runner.jobs(cache, replace(request, params=lowest | params))[0].setting.params

    resolved()
    found: dict[str, BaseDistribution] = {}
    for name, values in values_of.items():
        if isinstance(values, Range):
            low, high = (resolved(**{name: end})[name] for end in (values.low, values.high))
            if isinstance(low, int) and isinstance(high, int):
                found[name] = IntDistribution(low, high, log=values.log)
            else:
                found[name] = FloatDistribution(float(values.low), float(values.high), log=values.log)
        else:
            for value in values:
                resolved(**{name: value})
            found[name] = CategoricalDistribution([str(value) for value in values])
    return found


def _run_trial(runner: Runner, cache: Cache, request: Request, trial: optuna.Trial) -> Summary:
    """Runs wait in a hidden folder until the whole trial has finished, so that no report takes a part for the whole."""
    try:
        jobs = runner.jobs(cache, request)
    except RapfError as error:  # values that are valid apart, and not together
        raise TrialError(error) from error
    runner.settings.save()
    runs = [_run_job(runner, cache, job, trial, number) for number, job in enumerate(jobs)]
    paths = tuple(result_path(runner.folder, cache, job) for job in jobs)
    for path in paths:
        with suppress(FileNotFoundError):  # it was in place already
            _waiting(path).replace(path)
    return Summary(tuple(runs), paths)


def _waiting(path: Path) -> Path:
    return path.parent / ".trials" / path.name


def _run_job(runner: Runner, cache: Cache, job: Job, trial: optuna.Trial, number: int) -> Result:
    """Show the pruner the job's validation accuracy, task by task: from what is stored, and then by training."""
    tasks = job.tasks
    path = result_path(runner.folder, cache, job)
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

    def watch(learner: object, figures: dict[str, Any]) -> None:
        if runner.executor.on_task:
            runner.executor.on_task(learner, figures)
        curve.append(figures["validation"])
        show(curve)

    if result := runner.stored(cache, job, path) or runner.stored(cache, job, _waiting(path)):
        show(result.validation.accuracy if result.validation else [])
        return result
    show(_read_curve(curve_path))
    check_writable(runner.folder)

    from rapf.experiment.training import as_failure, run_together

    try:
        (result,) = run_together(cache, [job], watch)
    except optuna.TrialPruned:
        with publish(curve_path) as temporary:
            temporary.write_text(json.dumps([fingerprint(curve), curve]))
        raise
    except Exception as error:
        if (failure := as_failure(error, job.method)) is None:
            raise
        raise TrialError(failure) from error
    runner.store(result, _waiting(path))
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
