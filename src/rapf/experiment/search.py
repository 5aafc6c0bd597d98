"""Searching ranges with Optuna, which needs the `search` extra.

Trials are proposed a batch at a time, and a batch runs side by side. The sampler is seeded and the batches' sizes are
fixed, so a search proposes the same trials on any machine, and when it is asked again it finds them stored.
"""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from rapf.errors import RapfError, missing_extra
from rapf.experiment.result import Result, Summary
from rapf.experiment.spec import Ending, Experiment, Outcome, Pruned, Range, RunSpec, Setting
from rapf.experiment.store import Store
from rapf.terminal import progress

try:
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
except ImportError as error:
    raise missing_extra("--trials", "search") from error

_LEAST_BATCH = 5  # later batches have a quarter as many trials as went before them
TRIALS_BEFORE_PRUNING = 5
TASKS_BEFORE_PRUNING = 2  # early tasks are easy, and many parameters have no effect on the first


Expand = Callable[[Setting], list[RunSpec]]
RunSpecs = Callable[[Sequence[RunSpec]], list[Ending]]


@dataclass(eq=False)
class Trial:
    """A proposed setting, and how far its runs have come."""

    setting: Setting
    specs: list[RunSpec] = field(default_factory=list)
    runs: list[Result] = field(default_factory=list)
    stop: Pruned | RapfError | None = None


def search(experiment: Experiment, expand: Expand, run_specs: RunSpecs, store: Store) -> list[Outcome]:
    """Search each setting's varied values, and return what came of the trials."""
    searches = {setting: _distributions(setting, expand) for setting in experiment.settings}
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    outcomes: list[Outcome] = []
    with progress("Searching", (experiment.trials or 0) * len(searches), "trials") as advance:
        for setting, distributions in searches.items():
            for trial in _trials(experiment, setting, distributions, expand, run_specs):
                if isinstance(trial.stop, Pruned):
                    where = f"task {len(trial.stop.curve)} of {len(trial.specs[0].tasks)} in run {len(trial.runs) + 1}"
                    outcomes.append(Outcome.stopped(trial.setting, f"Pruned after {where}.", pruned=True))
                elif trial.stop:
                    outcomes.append(Outcome.stopped(trial.setting, trial.stop))
                elif (files := store.finish_trial(trial.specs)) not in (each.summary.files for each in outcomes):
                    outcomes.append(Outcome(trial.setting, Summary(tuple(trial.runs), files)))
                advance(1)
    return outcomes


def _trials(
    experiment: Experiment,
    setting: Setting,
    distributions: dict[str, BaseDistribution],
    expand: Expand,
    run_specs: RunSpecs,
) -> Iterator[Trial]:
    """Yield one setting's trials as they end. A batch goes through its orders and seeds one at a time."""
    sampler = optuna.samplers.TPESampler(seed=setting.seeds[0] % 2**32)
    study, done, finished = optuna.create_study(direction="maximize", sampler=sampler), 0, list[Trial]()
    while (left := (experiment.trials or 0) - done) > 0:
        proposals = [study.ask(distributions) for _ in range(min(max(_LEAST_BATCH, done // 4), left))]
        batch = [_planned(setting, proposal.params, expand) for proposal in proposals]
        for number in range(max(len(trial.specs) for trial in batch)):
            earlier = [trial.runs[number].validation for trial in finished if experiment.prune]
            thresholds = median_thresholds([scores.accuracy for scores in earlier if scores])
            going = [trial for trial in batch if not trial.stop]
            endings = run_specs([replace(trial.specs[number], thresholds=thresholds) for trial in going])
            for trial, ending in zip(going, endings, strict=True):
                if isinstance(ending, Result):
                    trial.runs.append(ending)
                else:
                    trial.stop = ending
        for proposal, trial in zip(proposals, batch, strict=True):
            if isinstance(trial.stop, Pruned):  # the sampler ranks pruned trials by how far they came
                tasks_done = len(trial.runs) * len(trial.specs[0].tasks) + len(trial.stop.curve)
                proposal.report(trial.stop.curve[-1], tasks_done)
                study.tell(proposal, state=optuna.trial.TrialState.PRUNED)
            elif trial.stop:
                study.tell(proposal, state=optuna.trial.TrialState.FAIL)
            else:
                study.tell(proposal, Summary(tuple(trial.runs)).validation[experiment.choose].mean)
                finished.append(trial)
            yield trial
        done += len(batch)


def median_thresholds(curves: Sequence[Sequence[float]]) -> tuple[float, ...]:
    """Return, for each task but the last, the median validation accuracy that finished trials had after it.

    This is Optuna's MedianPruner on the latest accuracy. On the best so far, as Optuna has it, the first task would
    decide, because accuracy falls as classes arrive.
    """
    if len(curves) < TRIALS_BEFORE_PRUNING:
        return ()
    medians = [statistics.median(accuracies) for accuracies in zip(*curves, strict=True)][:-1]
    return tuple(-math.inf if task < TASKS_BEFORE_PRUNING else median for task, median in enumerate(medians))


def _distributions(setting: Setting, expand: Expand) -> dict[str, BaseDistribution]:
    """Check every listed value and both ends of every range, and learn from the method which are whole numbers."""
    lowest = {name: values.low if isinstance(values, Range) else values[0] for name, values in setting.varied.items()}

    def resolved(**params: object) -> dict[str, object]:
        return expand(setting.with_values(lowest | params))[0].resolved.params

    resolved()
    found: dict[str, BaseDistribution] = {}
    for name, values in setting.varied.items():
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


def _planned(setting: Setting, proposed: dict[str, object], expand: Expand) -> Trial:
    params = {name: float(f"{value:.4g}") if isinstance(value, float) else value for name, value in proposed.items()}
    trial = Trial(setting.with_values(params))
    try:
        trial.specs = expand(trial.setting)
    except RapfError as error:  # values that are valid apart, and not together
        trial.stop = error
    return trial
