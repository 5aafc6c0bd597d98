"""The commands that run one setting, the paper's ablation, and its tables."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from rapf import api
from rapf.cache.catalog import cache_folder
from rapf.cache.copies import without_copies
from rapf.cache.embeddings import Cache, Floats
from rapf.cli.common import (
    CacheDir,
    Device,
    Json,
    Reuse,
    RunsDir,
    Scheduler,
    Workers,
    parse_settings,
    show,
    with_protocols,
)
from rapf.errors import RapfError
from rapf.experiment.grid import own_params
from rapf.experiment.paper.ablation import Ablation, step_requests
from rapf.experiment.paper.reproduce import Cells
from rapf.experiment.paper.reproduce import reproduce as reproduce_tables
from rapf.experiment.paper.tables import TITLES, table_key
from rapf.experiment.request import Request, paths, scenario_fields
from rapf.experiment.runner import open_runner
from rapf.experiment.store import runs_folder
from rapf.extract.options import EncoderOptions
from rapf.incremental.methods import METHODS, find_method
from rapf.report.paper import paper_dict, paper_tables
from rapf.report.results import summary_tables
from rapf.report.sweeps import ablation_tables

Dataset = Annotated[str | None, Option(metavar="NAME", help="Use this dataset's latest cache.")]
CacheFile = Annotated[Path | None, Option(metavar="FILE", help="Use this cache.  [default: the one made last]")]
Alpha = Annotated[
    str | None,
    Option(metavar="A", help="The neighbour threshold, or auto.  [default: the preset's, or chosen from the data]"),
]
Orders = Annotated[int | None, Option(metavar="N", help="How many seeded class orders to run.  [default: 1]")]
Base = Annotated[int | None, Option(metavar="N", help="Classes in the first task; 0 for as many as in the rest.")]
Increment = Annotated[int | None, Option(metavar="N", help="Classes in each task.  [default: for about ten tasks]")]
Tasks = Annotated[
    str | None, Option(metavar="N+N+...", help="Each task's classes, or by-dataset for a cache from `rapf concat`.")
]
AlsoScore = Annotated[
    list[Path] | None,
    Option(metavar="CACHE", help="After each task, label this cache by its text; repeat for several."),
]
OrderFiles = Annotated[list[Path] | None, Option(metavar="F", help="A class order to run; repeat for several.")]
Seed = Annotated[int, Option(metavar="S", help="Seeds training. It never changes a class order.")]
Preset = Annotated[
    str | None, Option(metavar="P", help="none, paper, few-rows, or the authors': cub200, cifar100-b50-inc5 and so on.")
]
Settings = Annotated[
    list[str] | None, Option("--set", metavar="NAME=VALUE", help="Set a parameter of the method; repeat for several.")
]
LabelNoise = Annotated[float, Option(metavar="P", help="Give this share of training rows a wrong label.")]

METHOD_NAMES = f"{', '.join(METHODS)}, or your own: FILE.py:Class or module:Class"


@with_protocols
def run(
    dataset: Dataset = None,
    cache: CacheFile = None,
    method: Annotated[str, Option(metavar="M", help=f"{METHOD_NAMES}.")] = "rapf",
    alpha: Alpha = None,
    orders: Orders = None,
    base: Base = None,
    increment: Increment = None,
    tasks: Tasks = None,
    also_score: AlsoScore = None,
    order_file: OrderFiles = None,
    seed: Seed = 0,
    preset: Preset = None,
    settings: Settings = None,
    label_noise: LabelNoise = 0.0,
    device: Device = "auto",
    as_json: Json = False,
    cache_dir: CacheDir = None,
    runs_dir: RunsDir = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    **protocol: Any,
) -> None:
    """Learn a cache's classes task by task, and report the accuracy."""
    summary = api.run(
        api.load_cache(cache, dataset=dataset, cache_dir=cache_dir),
        method=method,
        params=parse_settings(settings, alpha),
        orders=orders,
        order_files=order_file or (),
        base=base,
        increment=increment,
        seed=seed,
        preset=preset,
        device=device,
        label_noise=label_noise,
        runs_dir=runs_dir,
        workers=workers,
        scheduler=scheduler,
        tasks=tasks,
        also_score=also_score or (),
        **protocol,
    )
    if as_json:
        print(json.dumps(summary.to_dict()))
    else:
        show(summary_tables(summary))


@with_protocols
def ablate(
    dataset: Dataset = None,
    cache: CacheFile = None,
    method: Annotated[str, Option(metavar="M", help="rapf, or your subclass of it: FILE.py:Class.")] = "rapf",
    alpha: Alpha = None,
    orders: Annotated[
        int | None, Option(metavar="N", help="How many seeded class orders to run.  [default: 3]")
    ] = None,
    base: Base = None,
    increment: Increment = None,
    tasks: Tasks = None,
    also_score: AlsoScore = None,
    order_file: OrderFiles = None,
    seed: Seed = 0,
    preset: Preset = None,
    settings: Settings = None,
    label_noise: LabelNoise = 0.0,
    device: Device = "auto",
    as_json: Json = False,
    cache_dir: CacheDir = None,
    runs_dir: RunsDir = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    reuse: Reuse = False,
    **protocol: Any,
) -> None:
    """Run the paper's Table 5 on any cache: RAPF's parts, added one at a time."""
    found = find_method(method)
    request = Request(
        method=found,
        params=own_params(found, parse_settings(settings, alpha), [found]),
        orders=3 if orders is None and not order_file else orders,
        order_files=paths(order_file),
        also_score=api.read_caches(also_score or ()),
        seeds=(seed,),
        preset=preset,
        device=device,
        **scenario_fields(
            {"base": base, "increment": increment, "tasks": tasks, "label_noise": label_noise, **protocol}
        ),
    )
    features = without_copies(api.load_cache(cache, dataset=dataset, cache_dir=cache_dir))
    with open_runner(runs_folder(runs_dir), workers, scheduler, device, reuse=reuse) as runner:
        ablation = Ablation(runner.complete(features, step_requests(request)))
    if as_json:
        print(json.dumps(ablation.to_dict()))
    else:
        show(ablation_tables(ablation))


def reproduce(
    table: Annotated[str | None, Argument(help=f"One of: {', '.join(TITLES)}.  [default: all]")] = None,
    dataset: Annotated[str | None, Option(metavar="NAME", help="Run only this one of the paper's datasets.")] = None,
    cache: Annotated[Path | None, Option(metavar="FILE", help="Run on this cache, whatever it holds.")] = None,
    base: Annotated[int | None, Option(metavar="N", help="Run only the scenarios with this base.")] = None,
    increment: Annotated[int | None, Option(metavar="N", help="Run only the scenarios with this increment.")] = None,
    method: Annotated[
        list[str] | None, Option(metavar="M", help="Run only this method's rows, such as rapf; repeat for several.")
    ] = None,
    orders: Orders = None,
    order_file: OrderFiles = None,
    seed: Seed = 0,
    device: Device = "auto",
    as_json: Json = False,
    cache_dir: CacheDir = None,
    runs_dir: RunsDir = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Run a table of the paper, and show ours beside the published figures."""
    tables = list(TITLES) if table is None else [table_key(table)]
    common = Request(orders=orders, order_files=paths(order_file), seeds=(seed,), device=device)
    cells = Cells(dataset, base, increment, method or ())
    features = without_copies(api.load_cache(cache)) if cache else None
    with open_runner(runs_folder(runs_dir), workers, scheduler, device) as runner:
        parts = reproduce_tables(runner, tables, cells, common, cache_folder(cache_dir), features, _encode_names)
    if as_json:
        print(json.dumps(paper_dict(parts)))
    else:
        show(paper_tables(parts))


def _encode_names(cache: Cache, template: str) -> Floats:
    """The paper's model is the default. On the CPU it gives the same features each time, so stored runs are found."""
    from rapf.extract.encode import Encoders

    encoders = Encoders(EncoderOptions(templates=(template,), device="cpu"))
    if encoders.image.weights_sha256 != cache.train.backbone.weights_sha256:
        raise RapfError(f"{encoders.image.name} has other weights here than {cache.path} had. Extract it again.")
    return encoders.encode_names(cache.train.names)
