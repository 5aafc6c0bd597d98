"""Running an experiment: plan its runs, reuse those that are stored, and have the others trained and stored."""

from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import replace

from rapf.errors import RapfError
from rapf.experiment.dispatch import Dispatcher, remote_workers
from rapf.experiment.plan import Planner
from rapf.experiment.result import Result, Summary, distinct_names
from rapf.experiment.selection import gather, rank
from rapf.experiment.spec import Ending, Experiment, Outcome, RunSpec, Setting
from rapf.experiment.store import Store, runs_folder
from rapf.terminal import log, progress


def run_experiment(experiment: Experiment) -> tuple[list[Outcome], int, int]:
    """Check every setting, and then run them. Return their outcomes, and how many runs were trained and reused."""
    store = Store(runs_folder(experiment.runs_dir), experiment.reuse)
    with remote_workers(experiment) as cluster, closing(Dispatcher(experiment, cluster)) as dispatcher:
        runner = Runner(experiment, Planner(experiment, cluster), dispatcher, store)
        if experiment.trials:
            from rapf.experiment.search import search  # needs Optuna

            outcomes = search(experiment, runner.planner.expand, runner.run_specs, store)
        else:
            outcomes = runner.run_settings(experiment.settings)
            if experiment.refit:
                outcomes = runner.refit(outcomes)
    _warn(outcomes)
    return outcomes, store.trained, store.reused


class Runner:
    """Takes settings to their runs, and runs to their results."""

    def __init__(self, experiment: Experiment, planner: Planner, dispatcher: Dispatcher, store: Store) -> None:
        self.experiment, self.planner, self.dispatcher, self.store = experiment, planner, dispatcher, store

    def run_settings(self, grids: Sequence[Setting]) -> list[Outcome]:
        """Run every setting of these grids. Two that come to the same runs, as 0.5 and 0.50 do, are one."""
        plans: dict[object, tuple[Setting, list[RunSpec]]] = {}
        for setting in (each for grid in grids for each in grid.grid()):
            specs = self.planner.expand(setting)
            plans.setdefault((setting.place, specs[0].name), (setting, specs))
        endings = iter(self.run_specs([spec for _, specs in plans.values() for spec in specs]))
        outcomes = []
        for setting, specs in plans.values():
            ended = [next(endings) for _ in specs]
            if failures := [each for each in ended if isinstance(each, RapfError)]:
                outcomes.append(Outcome.stopped(setting, failures[0]))
            else:
                runs = tuple(each for each in ended if isinstance(each, Result))
                files = tuple(map(self.store.path, specs)) if self.experiment.save else ()
                outcomes.append(Outcome(setting, Summary(runs, files)))
        return outcomes

    def run_specs(self, specs: Sequence[RunSpec]) -> list[Ending]:
        """Return how each run ended: as it is stored where that is trusted, and else as it is trained now."""
        names, distinct = [spec.name for spec in specs], dict[str, RunSpec]()
        for name, spec in zip(names, specs, strict=True):
            distinct[name] = _scoring_for_both(distinct[name], spec) if name in distinct else spec
        stored = {name: found for name, spec in distinct.items() if (found := self.store.find(spec))}
        missing = [spec for name, spec in distinct.items() if name not in stored]
        if missing and self.experiment.reuse != "nothing" and not self.experiment.trials:
            log.info("%s runs are stored already, and %s are to do.", f"{len(stored):,}", f"{len(missing):,}")
        endings = stored | self._train(missing)
        # A run that came out differently has shown its setting's stored runs to be stale.
        endings |= self._train([distinct[name] for name in stored if name in self.store.retired])
        return [endings[name] for name in names]

    def _train(self, specs: Sequence[RunSpec]) -> dict[str, Ending]:
        """Train runs, and store each as soon as it ends."""
        if not specs:
            return {}
        experiment, endings = self.experiment, dict[str, Ending]()
        if experiment.save:
            self.store.check_writable()
        tasks = sum(len(spec.tasks) for spec in specs)
        try:
            with nullcontext(lambda _: None) if experiment.trials else progress("Learning", tasks, "tasks") as advance:
                for spec, ending in self.dispatcher.train(specs, self.planner.caches, advance):
                    if isinstance(ending, RapfError) and experiment.needs_all:
                        raise ending
                    if not isinstance(ending, RapfError) and experiment.save:
                        self.store.save(spec, ending)
                    endings[spec.name] = ending
        except KeyboardInterrupt:
            self.store.say_how_to_resume()
            raise
        return endings

    def refit(self, outcomes: Sequence[Outcome]) -> list[Outcome]:
        """Replace the settings of each grid that had validation rows by its best one, trained again on all rows."""
        grids = {grid.place: grid for grid in self.experiment.settings}
        final = [each for each in outcomes if each.reason or not each.setting.validation]
        validated = [each for each in outcomes if each.setting.validation and not each.reason]
        contests = gather(validated, lambda each: each.setting.place)
        winners = [replace(rank(rivals, self.experiment.choose)[0][0].setting, validation=0.0) for rivals in contests]
        for rivals, winner in zip(contests, self.run_settings(winners), strict=True):
            varied = grids[winner.setting.place].varied
            params = {} if winner.reason else winner.summary.runs[0].params
            chosen = {name: value for name, value in params.items() if len(varied.get(name, ())) > 1}
            final.append(replace(winner, tried=[each.summary for each in rivals], chosen=chosen))
        return sorted(final, key=lambda each: list(grids).index(each.setting.place))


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
