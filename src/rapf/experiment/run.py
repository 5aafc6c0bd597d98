"""Running an experiment: the one place that reuses stored runs, and has the others trained and stored."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from rapf.errors import RapfError, within
from rapf.experiment.dispatch import Dispatcher
from rapf.experiment.plan import Planner
from rapf.experiment.result import Result, Summary, distinct_names
from rapf.experiment.selection import rank
from rapf.experiment.spec import Experiment, Outcome, RunSpec, Setting
from rapf.experiment.store import Ending, Store
from rapf.experiment.training import OnTask
from rapf.incremental.parameters import UnknownParameterError
from rapf.terminal import log, progress


def run_experiment(
    experiment: Experiment, folder: Path, workers: int | None, scheduler: str | None, on_task: OnTask | None = None
) -> tuple[list[Outcome], int, int]:
    """Check every setting, and then run them. Return their outcomes, and how many runs were trained and reused."""
    if on_task and (scheduler is not None or (workers or 1) > 1):
        raise RapfError("on_task is called in this process, where no worker trains. Leave out one of the two.")
    with Dispatcher(experiment.device, workers, scheduler, on_task) as dispatcher:
        runner = Runner(experiment, Store(folder, experiment.reuse), dispatcher)
        if experiment.trials:
            from rapf.experiment.search import search  # needs Optuna

            outcomes = search(experiment, runner.expand, runner.run_all, runner.store)
        else:
            outcomes = runner.refit() if experiment.refit else runner.run(experiment.settings)
    _warn(outcomes)
    return outcomes, runner.store.trained, runner.store.reused


class Runner:
    def __init__(self, experiment: Experiment, store: Store, dispatcher: Dispatcher) -> None:
        self.experiment, self.store, self._dispatcher = experiment, store, dispatcher
        self._planner = Planner(dispatcher.resolve, has_callback=dispatcher.on_task is not None)

    def expand(self, setting: Setting) -> list[RunSpec]:
        try:
            with within(setting if setting.column[0] else None):
                return self._planner.expand(setting)
        except UnknownParameterError as error:
            if len({each.method for each in self.experiment.settings}) == 1:
                raise
            raise RapfError(f"{error} To set it for one method alone, write --set METHOD.NAME=VALUES.") from error

    def run(self, settings: Sequence[Setting]) -> list[Outcome]:
        """Run every setting of these grids. Two that come to the same runs, as 0.5 and 0.50 do, are one."""
        plans: dict[object, tuple[Setting, list[RunSpec]]] = {}
        for setting in (each for grid in settings for each in grid.grid()):
            specs = self.expand(setting)
            plans.setdefault((setting.place, specs[0].name), (setting, specs))
        endings = iter(self.run_all([spec for _, specs in plans.values() for spec in specs]))
        outcomes = []
        for setting, specs in plans.values():
            ended = [next(endings) for _ in specs]
            if failures := [each for each in ended if isinstance(each, RapfError)]:
                outcomes.append(Outcome.stopped(setting, failures[0]))
            else:
                files = tuple(map(self.store.path, specs)) if self.experiment.save else ()
                outcomes.append(
                    Outcome(setting, Summary(tuple(run for run in ended if isinstance(run, Result)), files))
                )
        return outcomes

    def refit(self) -> list[Outcome]:
        """Where a setting has validation rows, they choose among its values. The best are then trained on all rows."""
        tried, best, outcomes = self.run(self.experiment.settings), {}, []
        for setting in self.experiment.settings:
            rivals = [each for each in tried if each.setting.place == setting.place and not each.reason]
            if setting.validation and rivals:
                best[setting.place] = replace(rank(rivals, self.experiment.choose)[0][0].setting, validation=0.0)
        refitted = self.run(list(best.values()))
        for setting in self.experiment.settings:
            own = [each for each in tried if each.setting.place == setting.place]
            outcomes += [each for each in own if each.reason or not setting.validation]
            for final in (each for each in refitted if each.setting.place == setting.place):
                params = final.summary.runs[0].params if final.summary.runs else {}
                chosen = {name: value for name, value in params.items() if len(setting.varied.get(name, ())) > 1}
                outcomes.append(replace(final, tried=[each.summary for each in own if not each.reason], chosen=chosen))
        return outcomes

    def run_all(self, specs: Sequence[RunSpec]) -> list[Ending]:
        """Return how each run ended: as it is stored where that is trusted, and else as it is trained now."""
        names, distinct = [spec.name for spec in specs], dict[str, RunSpec]()
        for name, spec in zip(names, specs, strict=True):
            distinct[name] = _scoring_for_both(distinct[name], spec) if name in distinct else spec
        endings: dict[str, Ending] = {
            name: found for name, spec in distinct.items() if (found := self.store.find(spec))
        }
        if missing := [spec for name, spec in distinct.items() if name not in endings]:
            if self.experiment.reuse != "nothing" and not self.experiment.trials:
                log.info("%s runs are stored already, and %s are to do.", f"{len(endings):,}", f"{len(missing):,}")
                self.store.say_what_is_not_trusted(missing)
            endings |= self._train(missing)
        return [endings[name] for name in names]

    def _train(self, specs: Sequence[RunSpec]) -> dict[str, Ending]:
        """A result is stored as soon as it is there."""
        experiment, endings = self.experiment, dict[str, Ending]()
        if experiment.save:
            self.store.check_writable()
        tasks = sum(len(spec.tasks) for spec in specs)
        try:
            with nullcontext(lambda _: None) if experiment.trials else progress("Learning", tasks, "tasks") as advance:
                for spec, ending in self._dispatcher.train(specs, self._planner.caches, advance):
                    if isinstance(ending, RapfError) and experiment.needs_all:
                        raise ending
                    if not isinstance(ending, RapfError) and experiment.save:
                        self.store.save(spec, ending)
                    endings[spec.name] = ending
        except KeyboardInterrupt:
            self.store.say_how_to_resume()
            raise
        return endings


def _scoring_for_both(spec: RunSpec, other: RunSpec) -> RunSpec:
    """Return one run in place of two that differ only in the caches that they also score."""
    tests = {test.sha256: test for test in spec.also_score + other.also_score}
    names = distinct_names((test.name, test.sha256) for test in tests.values())
    return replace(spec, also_score=tuple(test._replace(name=names[sha256]) for sha256, test in tests.items()))


def _warn(outcomes: Sequence[Outcome]) -> None:
    """Give each kind of warning once, with how many runs had it."""
    runs = [run for outcome in outcomes for run in outcome.summary.runs]
    for name in dict.fromkeys(name for run in runs for name in run.warnings):
        messages = [run.warnings[name] for run in runs if name in run.warnings]
        log.warning("%s%s", messages[0], f" (In {len(messages)} of {len(runs)} runs.)" if len(runs) > 1 else "")
