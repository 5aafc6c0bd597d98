"""From a request to saved results: defaults, then the preset, then what the user set."""

import platform
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from rapf.cache.embeddings import Cache
from rapf.devices import pick_device
from rapf.errors import RapfError
from rapf.experiment.loop import check_scorable, run_scenario
from rapf.experiment.presets import PRESETS, USUAL_INCREMENT, Preset, find_preset, usual_preset
from rapf.experiment.request import Request
from rapf.experiment.result import Result, Source, Summary
from rapf.experiment.store import save_result
from rapf.incremental.methods import create_learner
from rapf.incremental.scenario import Scenario, read_order, seeded_order, task_sizes
from rapf.terminal import log, progress


def run_request(cache: Cache, request: Request, folder: Path | None) -> Summary:
    """Run every order, saving each in `folder` as it finishes."""
    if request.seed < 0:
        raise RapfError(f"The seed cannot be {request.seed}. Give a whole number from 0 up.")
    scenarios = _scenarios(cache, request)
    preset = _preset(cache, request, scenarios[0])
    for caveat in cache.provenance.caveats.values():
        log.warning("%s", caveat)

    runs, files = [], []
    with progress("Learning", len(scenarios) * len(scenarios[0].tasks()), "tasks") as advance:
        for scenario in scenarios:
            runs.append(result := _run_order(cache, request, preset, scenario, advance))
            if folder is not None:
                files.append(save_result(result, folder))
    for name in dict.fromkeys(name for run in runs for name in run.warnings):
        messages = [run.warnings[name] for run in runs if name in run.warnings]
        log.warning("%s%s", messages[0], f" (In {len(messages)} of {len(runs)} orders.)" if len(runs) > 1 else "")
    return Summary(tuple(runs), tuple(files))


def _scenarios(cache: Cache, request: Request) -> list[Scenario]:
    classes = len(cache.train.ids)
    if request.orders is not None and request.orders < 1:
        raise RapfError(f"There cannot be {request.orders} orders. Give --orders 1 or more.")
    if request.order_files and request.orders not in (None, len(request.order_files)):
        raise RapfError(
            f"--orders {request.orders} disagrees with the {len(request.order_files)} given by --order-file. "
            "Leave out --orders: each file is one order."
        )
    orders = [read_order(path, classes) for path in request.order_files]
    orders = orders or [seeded_order(classes, number) for number in range(request.orders or 1)]

    base, increment = request.base, request.increment
    if (named := PRESETS.get(request.preset or "")) and named.sizes and base is None and increment is None:
        base, increment = named.sizes
    usual = USUAL_INCREMENT.get(request.preset or "") or USUAL_INCREMENT.get(cache.provenance.benchmark or "")
    scenarios = [Scenario(*task_sizes(classes, base, increment, usual), order) for order in orders]
    for scenario in scenarios:
        check_scorable(cache.test, scenario)
    return scenarios


def _preset(cache: Cache, request: Request, scenario: Scenario) -> Preset | None:
    if request.method == "rapf":
        return find_preset(request.preset or usual_preset(cache), scenario.base, scenario.increment)
    if request.preset not in (None, "none"):
        raise RapfError(f"Presets hold settings for the method rapf, not {request.method}. Leave out --preset.")
    return None


def _run_order(
    cache: Cache, request: Request, preset: Preset | None, scenario: Scenario, advance: Callable[[int], None]
) -> Result:
    params = {**(preset.parameters if preset else {}), **request.params}
    learner = create_learner(request.method, params, request.seed, pick_device(request.device))
    start = time.perf_counter()
    counts = run_scenario(learner, cache.train, cache.test, scenario, advance)
    seconds = time.perf_counter() - start
    return Result(
        method=request.method,
        method_version=learner.version,
        params=learner.parameters(),
        preset=preset.name if preset else None,
        seed=request.seed,
        base=scenario.base,
        increment=scenario.increment,
        order=scenario.order,
        cache=Source(str(cache.path), cache.sha256, cache.provenance.dataset, cache.train.backbone),
        device=learner.device.type,
        versions={"python": platform.python_version(), **{name: version(name) for name in ("rapf", "torch", "numpy")}},
        seconds=seconds,
        test_rows=counts.test_rows,
        correct=counts.correct,
        tasks=learner.history,
        warnings=learner.warnings(),
        names=cache.test.names,
        labels=cache.test.labels.tolist(),
        predictions=counts.predictions.tolist(),
    )
