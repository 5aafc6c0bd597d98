"""From a request to jobs: defaults, then the preset, then what the user set."""

import itertools
from collections.abc import Callable, Mapping
from functools import cache as memoised
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rapf.cache.compatibility import check_same_encoders
from rapf.cache.embeddings import Cache, Integers
from rapf.errors import RapfError, some
from rapf.experiment.request import Conditions, Job, OtherTest, Request, Setting
from rapf.experiment.retention import distinct_names
from rapf.incremental.methods import Method
from rapf.incremental.protocols import Protocol, rows_kept
from rapf.incremental.rapf.defaults import PAPER, DataProfile, defaults_for
from rapf.incremental.rapf.presets import PRESETS, USUAL_INCREMENT, Preset, authors_preset, find_preset
from rapf.incremental.rows import divide_rows
from rapf.incremental.scenario import (
    BY_DATASET,
    Scenario,
    grouped_by_dataset,
    read_order,
    read_sizes,
    seeded_order,
    task_sizes,
)
from rapf.terminal import log

Resolve = Callable[[Method, Mapping[str, object], str], Setting]  # from a method, some parameters and a device


class _Shape(NamedTuple):
    """A scenario without its class order."""

    base: int
    increment: int
    sizes: tuple[int, ...]
    datasets: tuple[int, ...]  # the classes of each, if each dataset is a task


class Planner:
    """Plans requests on one cache. What they have in common is worked out, and warned of, once."""

    def __init__(self, cache: Cache, resolve: Resolve) -> None:
        self.cache, self._resolve = cache, resolve
        self._scenarios, self._find_preset = memoised(self._make_scenarios), memoised(find_preset)
        self._other_tests, self._profile = memoised(self._make_other_tests), memoised(self._make_profile)
        for caveat in cache.provenance.caveats.values():
            log.warning("%s", caveat)

    def jobs(self, request: Request) -> list[Job]:
        """Return a job for each order and seed, or refuse the request."""
        shape = self._shape(request)
        scenarios = self._scenarios(shape, request.orders, request.order_files, request.validation > 0)
        preset, method = self._preset(request, scenarios[0]), request.method
        own_defaults, from_preset = method.own_defaults(), preset.parameters if preset else {}
        params = {name: value for name, value in from_preset.items() if name not in own_defaults}
        if method.is_rapf and preset is None:
            params = defaults_for(self._profile(shape, request.protocols), {**own_defaults, **request.params})
        paper_values = {} if preset else {name: PAPER[name] for name in params}
        setting = self._resolve(method, {**params, **request.params}, request.device)
        also_score = self._other_tests(request.also_score)
        jobs = []
        for scenario, seed in itertools.product(scenarios, request.seeds):
            conditions = Conditions(scenario, seed, request.label_noise, request.validation, request.protocols)
            jobs.append(
                Job(method, setting, conditions, preset.name if preset else None, paper_values, also_score=also_score)
            )
        return jobs

    def _shape(self, request: Request) -> _Shape:
        classes, base, increment, sizes = len(self.cache.train.ids), request.base, request.increment, list[int]()
        datasets = tuple(size for _, size in self.cache.provenance.parts)
        if request.tasks is not None:
            sizes = read_sizes(request.tasks, classes, datasets)
            base, increment = sizes[0], sizes[min(1, len(sizes) - 1)]
        elif (named := PRESETS.get(request.preset or "")) and named.sizes and base is None and increment is None:
            base, increment = named.sizes
        usual = USUAL_INCREMENT.get(request.preset or "") or USUAL_INCREMENT.get(self.cache.provenance.benchmark or "")
        base, increment = task_sizes(classes, base, increment, usual)
        if base == increment and not any(protocol.sets_base_apart for protocol in request.protocols):
            base = 0
        if request.tasks == BY_DATASET:  # no dataset is a base for the others
            return _Shape(0, increment, tuple(sizes), datasets)
        return _Shape(base, increment, tuple(sizes) if len(set(sizes[1:])) > 1 else (), ())

    def _make_scenarios(
        self, shape: _Shape, count: int | None, files: tuple[Path, ...], validated: bool
    ) -> list[Scenario]:
        train, test = self.cache.train, self.cache.test
        orders = [read_order(path, len(train.ids)) for path in files]
        orders = orders or [seeded_order(len(train.ids), number) for number in range(count or 1)]
        if shape.datasets:
            orders = [grouped_by_dataset(order, shape.datasets) for order in orders]
        if files and len(set(orders)) < len(orders):
            repeats = [path for number, path in enumerate(files) if orders[number] in orders[:number]]
            log.warning("These order files repeat an earlier one's order, which is run once: %s.", some(repeats))
            orders = list(dict.fromkeys(orders))
        scenarios = [Scenario(shape.base, shape.increment, order, shape.sizes) for order in orders]
        self._check_rows(scenarios, test.counts(), "no test rows, so it cannot be scored. Add test images")
        if validated:
            fault = "no training row to spare for validation. Give --validation 0, add training images"
            self._check_rows(scenarios, train.counts() - 1, fault)
        return scenarios

    def _make_profile(self, shape: _Shape, protocols: tuple[Protocol, ...]) -> DataProfile:
        """Describe the rows that order 0 trains on, so that all orders share their defaults."""
        train, counts = self.cache.train, self.cache.train.counts()
        order = seeded_order(len(counts), 0)
        order = grouped_by_dataset(order, shape.datasets) if shape.datasets else order
        scenario = Scenario(shape.base, shape.increment, order, shape.sizes)
        kept = rows_kept(protocols, counts, scenario)
        if protocols:
            train = train.select(range(len(counts)), among=divide_rows(train.labels, kept, 0, order, 0, 0).learned)
        in_poorest_task = min(float(np.median(kept[list(classes)])) for classes in scenario.tasks())
        return DataProfile.of(train, in_poorest_task)

    def _make_other_tests(self, caches: tuple[Cache, ...]) -> tuple[OtherTest, ...]:
        names = distinct_names((cache.provenance.dataset, cache.sha256) for cache in caches)
        for cache in caches:
            if cache.test.text is None:
                raise RapfError(
                    f"{cache.path} has no text features to label its rows by. Leave it out of --also-score."
                )
            check_same_encoders(self.cache, cache)
        rows = {cache.sha256: cache.test for cache in caches}
        return tuple(OtherTest(name, sha256, rows[sha256]) for sha256, name in names.items())

    def _check_rows(self, scenarios: list[Scenario], counts: Integers, fault: str) -> None:
        """Refuse a task whose accuracy would be 0 out of 0."""
        for classes in (task for scenario in scenarios for task in scenario.tasks()):
            if not counts[list(classes)].any():
                names = some(self.cache.train.names[c] for c in classes)
                raise RapfError(f"The task of {names} has {fault} for one of its classes, or use a larger --increment.")

    def _preset(self, request: Request, scenario: Scenario) -> Preset | None:
        if request.method.is_rapf:
            base, increment = (0, 0) if scenario.sizes else (scenario.base, scenario.increment)
            if request.preset:
                return self._find_preset(request.preset, base, increment)
            # The authors' settings are for all of a dataset's rows.
            return None if request.protocols else authors_preset(self.cache.provenance.benchmark, base, increment)
        if request.preset not in (None, "none"):
            raise RapfError(
                f"Presets hold settings for rapf and its subclasses, not {request.method}. Leave out --preset."
            )
        return None
