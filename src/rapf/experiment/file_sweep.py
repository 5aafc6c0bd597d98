"""Running an experiment file. Every figure in its tables is from runs on all training rows."""

import itertools
from dataclasses import replace
from pathlib import Path

from rapf.cache.catalog import find_cache
from rapf.cache.copies import without_copies
from rapf.cache.embeddings import Cache
from rapf.cache.hdf5 import read_cache
from rapf.errors import RapfError
from rapf.experiment.entry import Column, Entry
from rapf.experiment.experiment_file import ExperimentFile, FileDataset, FileRow, check_names, within
from rapf.experiment.ranking import Row, Stop, Sweep, rank, ranking_metric
from rapf.experiment.request import Request, scenario_fields
from rapf.experiment.result import Summary
from rapf.experiment.runner import Runner, warn
from rapf.experiment.sweep import check_size
from rapf.files import user_path
from rapf.incremental.methods import Method, find_method
from rapf.terminal import log


def plan_entries(file: ExperimentFile, folder: Path, caches: Path, device: str, large: bool) -> list[Entry]:
    """Return every entry of the file's tables. Its paths start from `folder`."""
    common = Request(orders=file.orders, seeds=tuple(file.seeds), device=device)
    columns: dict[Column, tuple[Cache, Request]] = {}
    for name, dataset in file.datasets.items():
        with within(name):
            cache = without_copies(_cache(name, dataset, folder, caches))
            files = tuple(folder / user_path(path) for path in dataset.order_files)
            others = tuple(read_cache(folder / user_path(path)) for path in dataset.also_score)
            request = replace(common, orders=None if files else file.orders, order_files=files, also_score=others)
            for scenario, options in dataset.scenarios.items():
                with within(scenario):
                    columns[name, scenario] = cache, replace(request, **scenario_fields(options))

    tables = [(False, file.rows, list(columns))]
    if ablation := file.ablation:
        datasets = ablation.datasets or list(file.datasets)
        with within("ablation"):
            check_names(datasets, file.datasets, "dataset")
            scenarios = dict.fromkeys(scenario for dataset, scenario in columns if dataset in datasets)
            check_names(ablation.scenarios, scenarios, "scenario")
        shown = [each for each in columns if each[0] in datasets and each[1] in (ablation.scenarios or scenarios)]
        tables.append((True, ablation.rows, shown))

    entries, methods, runs = [], dict[str, Method](), 0
    for in_ablation, rows, shown in tables:
        for name, row in rows.items():
            with within(name):
                if row.method not in methods:
                    methods[row.method] = _method(row.method, folder)
                varied = [parameter for parameter, values in row.set.items() if len(values) > 1]
                for column in shown:
                    cache, request = columns[column]
                    requests = _requests(replace(request, method=methods[row.method]), row, file.validation)
                    entries.append(Entry(in_ablation, name, column, cache, requests, varied))
                    runs += len(requests) * request.runs
    check_size(runs, large)
    return entries


def _cache(name: str, dataset: FileDataset, folder: Path, caches: Path) -> Cache:
    if dataset.cache and dataset.dataset:
        raise RapfError("Both a cache and a dataset are named. Keep one.")
    if dataset.cache:
        return read_cache(folder / user_path(dataset.cache))
    wanted = dataset.dataset or name
    return read_cache(find_cache(caches, str(folder / user_path(wanted)) if "/" in wanted else wanted))


def _method(name: str, folder: Path) -> Method:
    place, _, kind = name.rpartition(":")
    return find_method(f"{folder / user_path(place)}:{kind}" if place.endswith(".py") else name)


def _requests(request: Request, row: FileRow, validation: float) -> list[Request]:
    settings = [dict(zip(row.set, values, strict=True)) for values in itertools.product(*row.set.values())]
    if len(settings) > 1 and not validation:
        raise RapfError("Only validation rows may choose among values. Give validation above 0, or one value each.")
    held_out = validation if len(settings) > 1 else 0.0
    return [replace(request, preset=row.preset, params=params, validation=held_out) for params in settings]


def run_entries(runner: Runner, entries: list[Entry], choose: str) -> Sweep:
    """Run every request in one batch. Settings that validation rows chose then run again, on all training rows."""
    metric, failed = ranking_metric(choose), list[Stop]()
    asked, chosen = [(entry, request) for entry in entries for request in entry.requests], []
    for entry, row in _run(runner, asked, failed):
        if entry.varied:
            entry.tried.append(row)
        else:
            entry.final = row
    for entry in entries:
        if entry.tried:
            chosen.append((entry, replace(rank(entry.tried, metric)[0][0].request, validation=0.0)))
    for entry, row in _run(runner, chosen, failed):
        entry.final = row

    finals = [entry.final for entry in entries if entry.final]
    if not finals:
        raise RapfError(f"No setting finished. {failed[0].reason}")
    warn([row.summary for row in finals])
    return Sweep(finals, failed, [], metric, runner.trained, runner.reused)


def _run(runner: Runner, asked: list[tuple[Entry, Request]], failed: list[Stop]) -> list[tuple[Entry, Row]]:
    """Check all the requests, and then return those that finish. The others are added to `failed`."""
    plans, finished = [], []
    for entry, request in asked:
        with within(entry):
            plans.append((entry.cache, runner.jobs(entry.cache, request)))
    for (entry, request), summary in zip(asked, runner.summaries(plans), strict=True):
        if isinstance(summary, Summary):
            finished.append((entry, Row(request, summary)))
        else:
            log.warning("A setting of %s failed, and is left out. %s", entry, summary)
            failed.append(Stop(request, str(entry.cache.path), str(summary)))
    return finished
