"""Searching ranges with Optuna, which needs the `search` extra.

Trials are proposed a batch at a time, and a batch runs side by side. The sampler is seeded and the batches' sizes are
fixed, so a search proposes the same trials on any machine, and when it is asked again it finds them stored.
"""

import json
import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from rapf.cache.embeddings import Cache
from rapf.errors import RapfError, missing_extra
from rapf.experiment.execution import Outcome
from rapf.experiment.grid import Grid, Range, Values
from rapf.experiment.ranking import Metric, Row, Stop
from rapf.experiment.request import Job, Pruned, Request
from rapf.experiment.result import Result, Summary
from rapf.experiment.runner import Runner
from rapf.experiment.store import TRIALS, result_path
from rapf.files import fingerprint, publish
from rapf.terminal import log, progress

try:
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
except ImportError as error:
    raise missing_extra("--trials", "search") from error

_LEAST_BATCH = 5  # later batches have a quarter as many trials as went before them
TRIALS_BEFORE_PRUNING = 5
TASKS_BEFORE_PRUNING = 2  # early tasks are easy, and many parameters have no effect on the first


@dataclass(eq=False)
class Trial:
    """A proposed setting, and how far its runs have come."""

    request: Request
    jobs: list[Job] = field(default_factory=list)
    runs: list[Result] = field(default_factory=list)
    stop: Pruned | RapfError | None = None


def run_search(
    runner: Runner, caches: Sequence[Cache], grid: Grid, metric: Metric, trials: int, prune: bool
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
            for trial in _search(runner, cache, request, distributions, metric, trials, prune):
                if isinstance(trial.stop, Pruned):
                    where = f"task {len(trial.stop.curve)} of {trial.jobs[0].tasks} in run {len(trial.runs) + 1}"
                    pruned.append(Stop(trial.request, str(cache.path), f"Pruned after {where}."))
                elif trial.stop:
                    ended.append(Stop(trial.request, str(cache.path), str(trial.stop)))
                else:
                    files = _publish_runs(runner, cache, trial)
                    if not any(isinstance(row, Row) and row.summary.files == files for row in ended):
                        ended.append(Row(trial.request, Summary(tuple(trial.runs), files)))
                advance(1)
    return ended, pruned


def _search(
    runner: Runner,
    cache: Cache,
    request: Request,
    distributions: dict[str, BaseDistribution],
    metric: Metric,
    trials: int,
    prune: bool,
) -> Iterator[Trial]:
    sampler = optuna.samplers.TPESampler(seed=request.seeds[0] % 2**32)
    study, done, finished = optuna.create_study(direction="maximize", sampler=sampler), 0, list[Trial]()
    while done < trials:
        proposals = [study.ask(distributions) for _ in range(min(max(_LEAST_BATCH, done // 4), trials - done))]
        batch = [_planned(runner, cache, request, proposal.params) for proposal in proposals]
        for number in range(max(len(trial.jobs) for trial in batch)):
            floors = median_floors([_curve(trial.runs[number]) for trial in finished] if prune else [])
            _run_next(runner, cache, [trial for trial in batch if not trial.stop], floors)
        for proposal, trial in zip(proposals, batch, strict=True):
            if isinstance(trial.stop, Pruned):  # the sampler ranks pruned trials by how far they came
                proposal.report(trial.stop.curve[-1], len(trial.runs) * trial.jobs[0].tasks + len(trial.stop.curve))
                study.tell(proposal, state=optuna.trial.TrialState.PRUNED)
            elif trial.stop:
                study.tell(proposal, state=optuna.trial.TrialState.FAIL)
            else:
                study.tell(proposal, Summary(tuple(trial.runs)).validation[metric].mean)
                finished.append(trial)
            yield trial
        done += len(batch)


def median_floors(curves: Sequence[Sequence[float]]) -> tuple[float, ...]:
    """Return, for each task but the last, the median validation accuracy that finished trials had after it.

    This is Optuna's MedianPruner on the latest accuracy. On the best so far, as Optuna has it, the first task would
    decide, because accuracy falls as classes arrive.
    """
    if len(curves) < TRIALS_BEFORE_PRUNING:
        return ()
    medians = [statistics.median(accuracies) for accuracies in zip(*curves, strict=True)][:-1]
    return tuple(-math.inf if task < TASKS_BEFORE_PRUNING else median for task, median in enumerate(medians))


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


def _planned(runner: Runner, cache: Cache, request: Request, proposed: dict[str, object]) -> Trial:
    params = {name: float(f"{value:.4g}") if isinstance(value, float) else value for name, value in proposed.items()}
    trial = Trial(replace(request, params=params))
    try:
        trial.jobs = runner.jobs(cache, trial.request)
    except RapfError as error:  # values that are valid apart, and not together
        trial.stop = error
    return trial


def _run_next(runner: Runner, cache: Cache, trials: Sequence[Trial], floors: tuple[float, ...]) -> None:
    """Take each trial through its next run: from what is stored where that decides, and otherwise by training."""
    jobs = [replace(trial.jobs[len(trial.runs)], floors=floors) for trial in trials]
    paths = [_waiting(result_path(runner.folder, cache, job)) for job in jobs]
    wanted = dict(zip(paths, jobs, strict=True))
    outcomes = {path: found for path, job in wanted.items() if (found := _stored(runner, cache, job))}
    if missing := {path: (cache, job) for path, job in wanted.items() if path not in outcomes}:
        outcomes |= runner.train(missing, lambda _: None)
    for trial, path in zip(trials, paths, strict=True):
        if isinstance(outcome := outcomes[path], Result):
            trial.runs.append(outcome)
            continue
        trial.stop = outcome
        if isinstance(outcome, Pruned) and path in missing:
            with publish(path.with_suffix(".pruned")) as temporary:
                temporary.write_text(json.dumps([fingerprint(outcome.curve), outcome.curve]))


def _stored(runner: Runner, cache: Cache, job: Job) -> Outcome | None:
    path = result_path(runner.folder, cache, job)
    if not runner.trusts(job, path):
        return None
    result = runner.stored(cache, job, path) or runner.stored(cache, job, _waiting(path))
    curve = _curve(result) if result else _read_curve(_waiting(path).with_suffix(".pruned"))
    return result if (task := job.pruned_after(curve)) is None else Pruned(curve[: task + 1])


def _curve(run: Result) -> list[float]:
    return run.validation.accuracy if run.validation else []


def _waiting(path: Path) -> Path:
    """Runs wait in a hidden folder until the whole trial has finished, so that no report takes a part for the whole."""
    return path.parent / TRIALS / path.name


def _publish_runs(runner: Runner, cache: Cache, trial: Trial) -> tuple[Path, ...]:
    paths = tuple(result_path(runner.folder, cache, job) for job in trial.jobs)
    for path in paths:
        with suppress(FileNotFoundError):  # it was in place already
            _waiting(path).replace(path)
    return paths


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
