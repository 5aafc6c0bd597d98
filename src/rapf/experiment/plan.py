"""From a request to jobs: defaults, then the preset, then what the user set."""

import os
import platform
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache as memoised
from importlib.metadata import version
from pathlib import Path

from pydantic import TypeAdapter

from rapf.cache.embeddings import Cache, Integers
from rapf.errors import RapfError, some
from rapf.experiment.request import Conditions, Job, Request, Setting
from rapf.files import file_hash, fingerprint, publish
from rapf.incremental.methods import Method
from rapf.incremental.rapf.presets import PRESETS, USUAL_INCREMENT, Preset, find_preset, usual_preset
from rapf.incremental.scenario import Scenario, read_order, seeded_order, task_sizes
from rapf.terminal import log

Resolve = Callable[[Method, Mapping[str, object], str], Setting]  # from a method, some parameters and a device

_RECORD = TypeAdapter(tuple[str, dict[str, Setting]])  # a checksum, and the settings by what was asked


class Planner:
    """Plans requests on one cache. What they have in common is worked out, and warned of, once."""

    def __init__(self, cache: Cache, resolve: Resolve) -> None:
        self.cache, self._resolve = cache, resolve
        self._scenarios, self._find_preset = memoised(self._make_scenarios), memoised(find_preset)
        for caveat in cache.provenance.caveats.values():
            log.warning("%s", caveat)

    def jobs(self, request: Request) -> list[Job]:
        """Return a job for each order and seed, or refuse the request."""
        sizes = self.sizes(request)
        scenarios = self._scenarios(*sizes, request.orders, request.order_files, request.validation > 0)
        preset = self._preset(request, *sizes)
        method, name = request.method, preset.name if preset else None
        from_preset = (
            {key: v for key, v in preset.parameters.items() if key not in method.own_defaults()} if preset else {}
        )
        setting = self._resolve(method, {**from_preset, **request.params}, request.device)
        return [
            Job(method, setting, Conditions(scenario, seed, request.label_noise, request.validation), name)
            for scenario in scenarios
            for seed in request.seeds
        ]

    def sizes(self, request: Request) -> tuple[int, int]:
        """Return the request's base and increment."""
        base, increment = request.base, request.increment
        if (named := PRESETS.get(request.preset or "")) and named.sizes and base is None and increment is None:
            base, increment = named.sizes
        usual = USUAL_INCREMENT.get(request.preset or "") or USUAL_INCREMENT.get(self.cache.provenance.benchmark or "")
        return task_sizes(len(self.cache.train.ids), base, increment, usual)

    def _make_scenarios(
        self, base: int, increment: int, count: int | None, files: tuple[Path, ...], validated: bool
    ) -> list[Scenario]:
        train, test = self.cache.train, self.cache.test
        orders = [read_order(path, len(train.ids)) for path in files]
        orders = orders or [seeded_order(len(train.ids), number) for number in range(count or 1)]
        scenarios = [Scenario(base, increment, order) for order in orders]
        self._check_rows(scenarios, test.counts(), "no test rows, so it cannot be scored. Add test images")
        if validated:
            fault = "no training row to spare for validation. Give --validation 0, add training images"
            self._check_rows(scenarios, train.counts() - 1, fault)
        return scenarios

    def _check_rows(self, scenarios: list[Scenario], counts: Integers, fault: str) -> None:
        """Refuse a task whose accuracy would be 0 out of 0."""
        for classes in (task for scenario in scenarios for task in scenario.tasks()):
            if not counts[list(classes)].any():
                names = some(self.cache.train.names[c] for c in classes)
                raise RapfError(f"The task of {names} has {fault} for one of its classes, or use a larger --increment.")

    def _preset(self, request: Request, base: int, increment: int) -> Preset | None:
        if request.method.is_rapf:
            return self._find_preset(request.preset or usual_preset(self.cache), base, increment)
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
