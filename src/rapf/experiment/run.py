"""Running an experiment: plan its runs, reuse those that are stored, and have the others trained and stored."""

from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import replace

from rapf.errors import RapfError
from rapf.experiment.checkpoints import Checkpoint
from rapf.experiment.dispatch import Dispatcher, remote_workers
from rapf.experiment.plan import Planner
from rapf.experiment.result import Result, Summary, distinct_names
from rapf.experiment.selection import gather, rank
from rapf.experiment.spec import Ending, Experiment, Outcome, RunSpec, Setting
from rapf.experiment.store import Store, runs_folder
from rapf.parallel import Pool
from rapf.terminal import log, progress


def run_experiment(experiment: Experiment) -> tuple[list[Outcome], int, int]:
    """Check every setting, and then run them. Return their outcomes, and how many runs were trained and reused."""
    store = Store(runs_folder(experiment.runs_dir), experiment.reuse)
    with remote_workers(experiment) as cluster, closing(Dispatcher(experiment, cluster)) as dispatcher:
        runner = Runner(experiment, cluster, dispatcher, store)
        if experiment.trials:
            from rapf.experiment.search import search  # needs Optuna

            runner.check_searches()
            outcomes = search(experiment, runner.planner.expand, runner.run_specs, store)
        else:
            outcomes = runner.run_settings(experiment.settings)
            if experiment.refit:
                outcomes = runner.refit(outcomes)
    runner.remove_checkpoints()
    _warn(outcomes)
    return outcomes, store.trained, store.reused


class Runner:
    """Takes settings to their runs, and runs to their results."""

    def __init__(self, experiment: Experiment, cluster: Pool | None, dispatcher: Dispatcher, store: Store) -> None:
        self.experiment, self.cluster, self.dispatcher, self.store = experiment, cluster, dispatcher, store
        self.planner = Planner(experiment, cluster)
        self._ended: list[Checkpoint] = []  # of the runs that are stored

    def check_searches(self) -> None:
        """Check each method on images at its first values now, since the settings are searched in turn."""
        on_images = [setting for setting in self.experiment.settings if setting.method.load().inputs == "images"]
        firsts = [each.with_values({name: values[0] for name, values in each.varied.items()}) for each in on_images]
        if specs := [self.planner.expand(setting)[0] for setting in firsts]:
            from rapf.experiment.preflight import checked

            checked(specs, self.planner.caches, self.experiment, self.cluster)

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
            if spec.resolved.on_images and self.experiment.save and not self.experiment.on_task:
                spec = replace(spec, checkpoint=Checkpoint(self.store.folder, name))
            distinct[name] = _scoring_for_both(distinct[name], spec) if name in distinct else spec
        checkpoints = {name: spec.checkpoint for name, spec in distinct.items() if spec.checkpoint}
        stored = {name: found for name, spec in distinct.items() if (found := self.store.find(spec))}
        missing = [spec for name, spec in distinct.items() if name not in stored]
        if missing and self.experiment.reuse != "nothing" and not self.experiment.trials:
            log.info("%s runs are stored already, and %s are to do.", f"{len(stored):,}", f"{len(missing):,}")
        endings = stored | self._train(missing)
        # A run that came out differently has shown its setting's stored runs to be stale.
        endings |= self._train([distinct[name] for name in stored if name in self.store.retired])
        self._ended += [its for name, its in checkpoints.items() if not isinstance(endings[name], RapfError)]
        return [endings[name] for name in names]

    def _train(self, specs: Sequence[RunSpec]) -> dict[str, Ending]:
        """Train runs: first those on features, which are quick, once those on images have been checked."""
        if specs and self.experiment.save:
            self.store.check_writable()
        if on_images := [spec for spec in specs if spec.resolved.on_images]:
            from rapf.experiment.preflight import prepared  # which loads the libraries of images and models

            on_images = prepared(on_images, self.planner.caches, self.experiment, self.cluster)
        on_features = [spec for spec in specs if not spec.resolved.on_images]
        try:
            return self._train_alike(on_features, "tasks") | self._train_alike(on_images, "passes")
        except KeyboardInterrupt:
            self.store.say_how_to_resume()
            if any(spec.checkpoint for spec in on_images):
                log.info("The same command resumes each run on images after its last finished task.")
            raise

    def _train_alike(self, specs: Sequence[RunSpec], unit: str) -> dict[str, Ending]:
        """Train runs whose progress has one unit, and store each as soon as it ends."""
        if not specs:
            return {}
        experiment, endings, steps = self.experiment, dict[str, Ending](), sum(spec.steps for spec in specs)
        with nullcontext(lambda _: None) if experiment.trials else progress("Learning", steps, unit) as advance:
            for spec, ending in self.dispatcher.train(specs, self.planner.caches, advance):
                if isinstance(ending, RapfError) and experiment.needs_all:
                    raise ending
                if not isinstance(ending, RapfError) and experiment.save:
                    self.store.save(spec, ending)
                    if spec.checkpoint:
                        spec.checkpoint.finish()
                endings[spec.name] = ending
        return endings

    def remove_checkpoints(self) -> None:
        """The command has come to its end. Only a run that failed keeps its checkpoint."""
        for checkpoint in self._ended:
            checkpoint.remove()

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
