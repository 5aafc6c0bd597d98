"""Running a table of the paper on whatever caches are at hand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rapf.cache.catalog import headers
from rapf.cache.embeddings import Cache, Floats, splits_hash
from rapf.cache.hdf5 import read_cache
from rapf.errors import RapfError
from rapf.experiment.paper.tables import CLASSES, Entry, Line, Part, differences, entries, is_papers_model
from rapf.experiment.request import Request
from rapf.experiment.result import Summary
from rapf.experiment.runner import Runner, warn
from rapf.incremental.methods import find_method

_STAR_WEIGHTS = 512 * 512  # RanPAC* has as many trained weights as the paper's adapter

EncodeNames = Callable[[Cache, str], Floats]  # a cache's class names in a template, through the paper's model


@dataclass(frozen=True)
class Cells:
    """Which cells of a table to run. What is left out matches all."""

    dataset: str | None = None
    base: int | None = None
    increment: int | None = None
    methods: Sequence[str] = ()

    def __contains__(self, entry: Entry) -> bool:
        return (
            self.dataset in (None, entry.dataset)
            and self.base in (None, entry.base, entry.base or entry.increment)
            and self.increment in (None, entry.increment)
            and (not self.methods or (entry.recipe is not None and entry.recipe[0] in self.methods))
        )


def reproduce(
    runner: Runner,
    tables: Sequence[str],
    cells: Cells,
    common: Request,
    folder: Path,
    cache: Cache | None,
    encode: EncodeNames,
) -> list[Part]:
    """Run these cells of the tables on `cache`, or else on the folder's caches of their datasets."""
    _check_cells(tables, cells)
    wanted = []
    for table in tables:
        rows = [entry for entry in entries(table) if entry in cells]
        datasets = list(dict.fromkeys(entry.dataset for entry in rows))
        if cache is not None:
            datasets = [name for name in datasets if name == cache.provenance.benchmark] or datasets[:1]
        wanted += [Part(table, name, [Line(entry) for entry in rows if entry.dataset == name]) for name in datasets]

    caches = {name: cache or _fittest(folder, name) for name in dict.fromkeys(part.dataset for part in wanted)}
    if common.order_files and len({its for its in caches.values() if its}) > 1:
        raise RapfError("An order file is for one dataset, and several are to be run. Name one with --dataset.")
    return [_run_part(runner, part, its, common, encode) if (its := caches[part.dataset]) else part for part in wanted]


def _check_cells(tables: Sequence[str], cells: Cells) -> None:
    if cells.dataset is not None and cells.dataset not in CLASSES:
        raise RapfError(
            f"The paper has no dataset '{cells.dataset}'. Choose from: {', '.join(CLASSES)}; or give --cache."
        )
    rows = [entry for table in tables for entry in entries(table) if entry in Cells(cells.dataset)]
    if not rows:
        raise RapfError(f"That table has no figures for {cells.dataset}. Leave out --dataset, or name another table.")
    scenarios = ", ".join(dict.fromkeys(f"B{entry.base} Inc{entry.increment}" for entry in rows))
    if not (rows := [entry for entry in rows if entry in replace(cells, methods=())]):
        raise RapfError(
            f"The paper has no such scenario there. Give the --base and --increment of one of: {scenarios}."
        )
    methods = dict.fromkeys(entry.recipe[0] for entry in rows if entry.recipe)
    if absent := [method for method in cells.methods if method not in methods]:
        raise RapfError(f"No row of the paper there runs '{absent[0]}'. Give --method one of: {', '.join(methods)}.")


def _fittest(folder: Path, dataset: str) -> Cache | None:
    """Return the dataset's cache that differs least from the paper's, and of those the latest."""
    faults = {
        path: len(differences(dataset, header.names, header.backbone, header.provenance))
        for path, header in headers(folder)
        if dataset in (header.provenance.benchmark, header.provenance.dataset)
    }
    return read_cache(min(faults, key=faults.__getitem__)) if faults else None


def _run_part(runner: Runner, part: Part, cache: Cache, common: Request, encode: EncodeNames) -> Part:
    dataset, rows = part.dataset, [line.entry for line in part.lines]
    found = differences(dataset, cache.train.names, cache.train.backbone, cache.provenance)
    if len(cache.train.ids) != CLASSES[dataset]:
        found.append(f"It has {len(cache.train.ids):,} classes, not {CLASSES[dataset]:,}, so it has its own scenario.")

    notes = []
    prompted: dict[str | None, Cache | RapfError] = {}
    for name, template in dict.fromkeys((entry.name, entry.template) for entry in rows if entry.template):
        is_known = is_papers_model(cache.train.backbone)
        prompted[template] = _with_template(cache, template, encode) if is_known else cache
        ours = "That prompt is used here too." if is_known else "Ours has the cache's own text features."
        notes.append(f"The paper's {name} row matches the prompt '{template}', not RAPF's. {ours}")
    if dataset in ("cifar100", "imagenet-r", "cub200") and not common.order_files:
        notes.append("The class order is a seeded one. The authors' is a file: give it with --order-file.")

    plans = {}
    outcomes: dict[Entry, Summary | RapfError] = {}
    for entry in rows:
        if isinstance(its := prompted.get(entry.template, cache), RapfError):
            outcomes[entry] = its
        elif request := _request(entry, its, common):
            plans[entry] = its, runner.jobs(its, request)
    outcomes.update(zip(plans, runner.summaries(list(plans.values())), strict=True))
    warn([outcome for outcome in outcomes.values() if isinstance(outcome, Summary)])

    def line(entry: Entry) -> Line:
        outcome = outcomes.get(entry)
        return Line(entry, outcome) if isinstance(outcome, Summary | None) else Line(entry, failure=str(outcome))

    return Part(part.table, dataset, [line(entry) for entry in rows], cache.path, found, notes)


def _with_template(cache: Cache, template: str, encode: EncodeNames) -> Cache | RapfError:
    """Return the cache with the text features of another prompt, or why they could not be made."""
    try:
        text = encode(cache, template)
    except RapfError as error:
        return error
    train, test = replace(cache.train, text=text), replace(cache.test, text=text)
    provenance = replace(cache.provenance, templates=(template,))
    return Cache(cache.path, splits_hash(train, test), train, test, provenance, in_memory=True)


def _request(entry: Entry, cache: Cache, common: Request) -> Request | None:
    """RAPF always gets a preset, since its defaults follow the data and the paper's do not."""
    if entry.recipe is None:
        return None
    (name, params), classes = entry.recipe, len(cache.train.ids)
    if name == "ranpac-star":
        params = {"columns": str(_STAR_WEIGHTS // classes)}
    method = find_method(name)
    request = replace(common, method=method, params=params, label_noise=entry.label_noise)
    if classes != CLASSES[entry.dataset]:
        return request
    preset = entry.dataset if method.is_rapf else None
    return replace(request, base=entry.base, increment=entry.increment, preset=preset)
