"""From a request to jobs: defaults, then the preset, then what the user set."""

import itertools
import os
import platform
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache as memoised
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from rapf.cache.compatibility import check_same_encoders
from rapf.cache.embeddings import Cache, Integers
from rapf.errors import RapfError, some
from rapf.experiment.request import Conditions, Job, OtherTest, Request, Setting
from rapf.experiment.retention import distinct_names
from rapf.files import file_hash, fingerprint, publish
from rapf.incremental.methods import Method
from rapf.incremental.rapf.presets import PRESETS, USUAL_INCREMENT, Preset, find_preset, usual_preset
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

_RECORD = TypeAdapter(tuple[str, dict[str, Setting]])  # a checksum, and the settings by what was asked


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
        self._other_tests = memoised(self._make_other_tests)
        for caveat in cache.provenance.caveats.values():
            log.warning("%s", caveat)

    def jobs(self, request: Request) -> list[Job]:
        """Return a job for each order and seed, or refuse the request."""
        scenarios = self._scenarios(self._shape(request), request.orders, request.order_files, request.validation > 0)
        preset, method = self._preset(request, scenarios[0]), request.method
        own_defaults, from_preset = method.own_defaults(), preset.parameters if preset else {}
        params = {name: value for name, value in from_preset.items() if name not in own_defaults}
        setting = self._resolve(method, {**params, **request.params}, request.device)
        also_score = self._other_tests(request.also_score)
        jobs = []
        for scenario, seed in itertools.product(scenarios, request.seeds):
            conditions = Conditions(scenario, seed, request.label_noise, request.validation, request.protocols)
            jobs.append(Job(method, setting, conditions, preset.name if preset else None, also_score=also_score))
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
            name = request.preset or usual_preset(self.cache)
            if scenario.sizes and name in USUAL_INCREMENT:  # the authors have no settings for such tasks
                return None
            return self._find_preset(name, scenario.base, scenario.increment)
        if request.preset not in (None, "none"):
            raise RapfError(
                f"Presets hold settings for rapf and its subclasses, not {request.method}. Leave out --preset."
            )
        return None


class ResolvedSettings:
    """Remembers what `resolve` answered on this machine. The defaults need torch, and a finished sweep should not."""

    def __init__(self, folder: Path, resolve: Resolve) -> None:
        devices = file_hash(Path(__file__).parents[1] / "devices.py")
        self._machine = [devices, version("torch"), platform.node(), os.environ.get("CUDA_VISIBLE_DEVICES")]
        self._path, self._resolve = folder / ".settings", resolve
        self._known: dict[str, Setting] = {}
        with suppress(OSError, ValueError):  # absent or damaged: everything is resolved anew
            checksum, known = _RECORD.validate_json(self._path.read_bytes())
            self._known = known if checksum == self._checksum(known) else {}
        self._saved = len(self._known)

    def resolve(self, method: Method, params: Mapping[str, object], device: str) -> Setting:
        asked = fingerprint([method.name, method.code, {name: repr(value) for name, value in params.items()}, device])
        if asked not in self._known:
            self._known[asked] = self._resolve(method, params, device)
        return self._known[asked]

    def save(self) -> None:
        if len(self._known) > self._saved:
            with suppress(RapfError), publish(self._path) as temporary:  # finished runs can be read from any folder
                temporary.write_bytes(_RECORD.dump_json((self._checksum(self._known), self._known)))
            self._saved = len(self._known)

    def _checksum(self, known: dict[str, Setting]) -> str:
        return fingerprint([self._machine, {asked: vars(setting) for asked, setting in known.items()}])
