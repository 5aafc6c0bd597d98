"""From a setting to its runs. A value comes from the user, or else from a preset, or else from the defaults."""

import inspect
import itertools
import re
from collections.abc import Mapping
from functools import cache as memoised
from functools import partial
from pathlib import Path

import numpy as np

from rapf.cache.embeddings import Cache, Integers, check_same_encoders
from rapf.cache.extras import lacks
from rapf.devices import pick_device
from rapf.errors import RapfError, some, within
from rapf.experiment.result import Source, distinct_names
from rapf.experiment.spec import Experiment, OtherTest, Resolved, RunSpec, Setting
from rapf.extract.text_tables import read_order
from rapf.files import user_path
from rapf.incremental.learner import DataProfile, Learner
from rapf.incremental.methods import Method
from rapf.incremental.parameters import UnknownParameterError
from rapf.incremental.scenario import USUAL_INCREMENT, Order, Scenario, divide_rows, seeded_order
from rapf.incremental.trainer import Trainer
from rapf.parallel import Pool
from rapf.terminal import log


class Planner:
    """Expands settings. What they have in common is worked out, and warned of, once."""

    def __init__(self, experiment: Experiment, cluster: Pool | None) -> None:
        self._experiment, self._cluster = experiment, cluster
        self.caches: dict[Source, Cache] = {}
        self._orders, self._profile = memoised(_orders), memoised(_profile)
        self._other_tests, self._note = memoised(_other_tests), memoised(log.info)

    def expand(self, setting: Setting) -> list[RunSpec]:
        """Return a run for each order and seed, or refuse the setting."""
        try:
            with within(setting if setting.column[0] else None):
                return self._expand(setting)
        except UnknownParameterError as error:
            if len({each.method for each in self._experiment.settings}) == 1:
                raise
            raise RapfError(f"{error} To set it for one method alone, write --set METHOD.NAME=VALUES.") from error

    def _expand(self, setting: Setting) -> list[RunSpec]:
        cache, method = setting.cache, setting.method.as_run_here(self._experiment.on_task is not None)
        if self._cluster and method.is_altered:
            raise RapfError(f"This program has patched {method}, and workers would not. Derive a class in its place.")
        if (source := Source.of(cache)) not in self.caches:
            self.caches[source] = cache
            for caveat in cache.provenance.caveats.values():
                log.warning("%s", caveat)
        scenario = _scenario(setting)
        orders = self._orders(cache, scenario, setting.orders, setting.order_files, setting.validation > 0)

        kind, preset = method.load(), self._preset(setting, scenario)
        if kind.inputs != "features" and not cache.train.has(kind.inputs):
            raise RapfError(f"{method} reads {kind.inputs}, and {cache.path} {lacks(kind.inputs)}")
        if kind.inputs == "images" and setting.also_score:
            raise RapfError(
                f"{method} trains on images and has no map from features to text, which --also-score needs. "
                "Leave out --also-score, or run this method apart."
            )
        params: dict[str, object] = {}
        if preset:
            params = {name: value for name, value in kind.presets[preset].items() if name not in method.own_defaults()}
        elif setting.preset != "none" and _follows_data(kind):
            params = method.defaults(self._profile(cache, scenario), setting.params)
        paper_values = {} if preset else {name: getattr(kind, name) for name in params}
        resolve = partial(_resolve, method, {**params, **setting.params}, self._experiment.device)
        resolved = self._cluster.call(resolve) if self._cluster else resolve()  # workers have their own hardware

        rest = setting.validation, self._other_tests(cache, setting.also_score), setting.keeps_state
        root = None if self._experiment.root is None else user_path(self._experiment.root).absolute()
        return [
            RunSpec(source, method, resolved, preset, paper_values, scenario, order, seed, *rest, root=root)
            for order, seed in itertools.product(orders, setting.seeds)
        ]

    def _preset(self, setting: Setting, scenario: Scenario) -> str | None:
        """Return the full name of the preset that applies, if one does."""
        asked, presets = setting.preset, setting.method.load().presets
        for_scenario = "" if scenario.sizes else f"-b{scenario.base}-inc{scenario.increment}"
        if asked is None:  # a dataset's own settings are for all its rows
            name = f"{setting.cache.provenance.benchmark}{for_scenario}"
            return name if name in presets and not scenario.protocol else None
        if asked in ("none", "data"):
            return None
        if asked in presets:
            return asked
        if not presets:
            raise RapfError(f"{setting.method} has no presets. Leave out --preset.")
        if asked not in USUAL_INCREMENT or "paper" not in presets:
            choices = ", ".join([*(USUAL_INCREMENT if "paper" in presets else ()), *presets])
            raise RapfError(f"There is no preset '{asked}'. Choose from: none, data, {choices}.")
        if asked + for_scenario in presets:
            return asked + for_scenario
        self._note(f"The authors released no settings for {asked} at {scenario}, so the preset paper is used.")
        return "paper"


def _resolve(method: Method, params: Mapping[str, object], device: str) -> Resolved:
    """Check the parameters, and fill in the rest as this machine would."""
    trainer = Trainer(method, params, 0, pick_device(device))
    learner, name = trainer.learner, device if ":" in device else trainer.device.type  # a worker numbers its cards anew
    traits = learner.learns_together, learner.keeps_rows, learner.working_bytes(), learner.extras_used()
    return Resolved(trainer.params, learner.version, name, *traits, on_images=learner.inputs == "images")


def _scenario(setting: Setting) -> Scenario:
    """A preset's name can supply the scenario, or the dataset whose usual increment applies."""
    options, provenance = dict(setting.scenario), setting.cache.provenance
    named = re.fullmatch(r".*-b(\d+)-inc(\d+)", setting.preset or "")
    is_given = options.keys() & {"base", "increment", "tasks"}
    if named and not is_given and setting.preset in setting.method.load().presets:
        options |= {"base": int(named[1]), "increment": int(named[2])}
    usual = USUAL_INCREMENT.get(setting.preset or "") or USUAL_INCREMENT.get(provenance.benchmark or "")
    return Scenario.of(options, len(setting.cache.train.ids), [size for _, size in provenance.parts], usual)


def _orders(
    cache: Cache, scenario: Scenario, count: int | None, files: tuple[Path, ...], validated: bool
) -> list[Order]:
    classes = len(cache.train.ids)
    orders = [read_order(path, classes) for path in files] or [seeded_order(classes, n) for n in range(count or 1)]
    orders = [scenario.arranged(order) for order in orders]
    if files and len(set(orders)) < len(orders):
        repeats = [path for number, path in enumerate(files) if orders[number] in orders[:number]]
        log.warning("These order files repeat an earlier one's order, which is run once: %s.", some(repeats))
        orders = list(dict.fromkeys(orders))

    def check_rows(counts: Integers, fault: str) -> None:
        """Refuse a task whose accuracy would be 0 out of 0."""
        for task in (task for order in orders for task in scenario.tasks(order)):
            if not counts[list(task)].any():
                names = some(cache.train.names[c] for c in task)
                raise RapfError(f"The task of {names} has {fault} for one of its classes, or use a larger --increment.")

    check_rows(cache.test.counts(), "no test rows, so it cannot be scored. Add test images")
    if validated:
        fault = "no training row to spare for validation. Give --validation 0, add training images"
        check_rows(cache.train.counts() - 1, fault)
    return orders


def _follows_data(kind: type[Learner]) -> bool:
    """Say whether a method has a `defaults_for`. Only then is the data worth profiling."""
    return inspect.getattr_static(kind, "defaults_for") is not vars(Learner)["defaults_for"]


def _profile(cache: Cache, scenario: Scenario) -> DataProfile:
    """Describe the rows that order 0 trains on, so that all orders share their defaults."""
    train, counts = cache.train, cache.train.counts()
    order = scenario.arranged(seeded_order(len(counts), 0))
    kept = scenario.rows_kept(counts, order)
    if scenario.protocol:
        train = train.select(range(len(counts)), among=divide_rows(train.labels, kept, 0, order, 0, 0).learned)
    in_poorest_task = min(float(np.median(kept[list(classes)])) for classes in scenario.tasks(order))
    return DataProfile.of(train, in_poorest_task)


def _other_tests(cache: Cache, others: tuple[Cache, ...]) -> tuple[OtherTest, ...]:
    for other in others:
        if other.test.text is None:
            raise RapfError(f"{other.path} has no text features to label its rows by. Leave it out of --also-score.")
        check_same_encoders(cache, other)
    names = distinct_names((other.provenance.dataset, other.sha256) for other in others)
    rows = {other.sha256: other.test.without(*other.test.extras) for other in others}
    return tuple(OtherTest(name, sha256, rows[sha256]) for sha256, name in names.items())
