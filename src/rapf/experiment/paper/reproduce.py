"""Running a table of the paper on whatever caches are at hand."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rapf.cache.catalog import headers
from rapf.cache.embeddings import Cache
from rapf.cache.hdf5 import read_cache
from rapf.errors import RapfError
from rapf.experiment.paper.tables import CLASSES, Entry, Line, Part, differences, entries
from rapf.experiment.request import Request
from rapf.experiment.result import Summary
from rapf.experiment.runner import Runner, warn
from rapf.incremental.methods import find_method

_STAR_WEIGHTS = 512 * 512  # RanPAC* has as many trained weights as the paper's adapter


def reproduce(
    runner: Runner, tables: Sequence[str], common: Request, folder: Path, cache: Cache | None, only: str | None
) -> list[Part]:
    """Run the tables on `cache`, or else on the folder's caches of their datasets, or of `only` one of them."""
    if only is not None and only not in CLASSES:
        raise RapfError(f"The paper has no dataset '{only}'. Choose from: {', '.join(CLASSES)}; or give --cache.")
    wanted = []
    for table in tables:
        datasets = [name for name in dict.fromkeys(entry.dataset for entry in entries(table)) if only in (None, name)]
        if cache is not None:
            datasets = [name for name in datasets if name == cache.provenance.benchmark] or datasets[:1]
        wanted += [(table, dataset) for dataset in datasets]
    if not wanted:
        raise RapfError(f"That table has no figures for {only}. Leave out --dataset, or name another table.")

    caches = {dataset: cache or _fittest(folder, dataset) for dataset in dict.fromkeys(name for _, name in wanted)}
    if common.order_files and len({its for its in caches.values() if its}) > 1:
        raise RapfError("An order file is for one dataset, and several are to be run. Name one with --dataset.")
    return [_run_part(runner, table, dataset, caches[dataset], common) for table, dataset in wanted]


def _fittest(folder: Path, dataset: str) -> Cache | None:
    """Return the dataset's cache that differs least from the paper's, and of those the latest."""
    faults = {
        path: len(differences(dataset, header.backbone, header.provenance))
        for path, header in headers(folder)
        if dataset in (header.provenance.benchmark, header.provenance.dataset)
    }
    return read_cache(min(faults, key=faults.__getitem__)) if faults else None


def _run_part(runner: Runner, table: str, dataset: str, cache: Cache | None, common: Request) -> Part:
    rows = [entry for entry in entries(table) if entry.dataset == dataset]
    if cache is None:
        return Part(table, dataset, [Line(entry) for entry in rows])
    found = differences(dataset, cache.train.backbone, cache.provenance)
    requests = {entry: request for entry in rows if (request := _request(entry, cache, common))}
    if len(cache.train.ids) != CLASSES[dataset]:
        found.append(f"It has {len(cache.train.ids):,} classes, not {CLASSES[dataset]:,}, so it has its own scenario.")
    plans = [(cache, runner.jobs(cache, request)) for request in requests.values()]
    outcomes = dict(zip(requests, runner.summaries(plans), strict=True))
    warn([outcome for outcome in outcomes.values() if isinstance(outcome, Summary)])

    def line(entry: Entry) -> Line:
        outcome = outcomes.get(entry)
        return Line(entry, outcome) if isinstance(outcome, Summary | None) else Line(entry, failure=str(outcome))

    notes = []
    if dataset in ("cifar100", "imagenet-r", "cub200") and not common.order_files:
        notes.append("The class order is a seeded one. The authors' is a file: give it with --order-file.")
    return Part(table, dataset, [line(entry) for entry in rows], cache.path, found, notes)


def _request(entry: Entry, cache: Cache, common: Request) -> Request | None:
    if entry.recipe is None:
        return None
    (method, params), classes = entry.recipe, len(cache.train.ids)
    if method == "ranpac-star":
        params = {"columns": str(_STAR_WEIGHTS // classes)}
    request = replace(common, method=find_method(method), params=params, label_noise=entry.label_noise)
    return (
        replace(request, base=entry.base, increment=entry.increment) if classes == CLASSES[entry.dataset] else request
    )
