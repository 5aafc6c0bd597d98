"""The commands that run experiments: one setting, a sweep, the paper's ablation, and its tables."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from rapf.api import runs, sweeps
from rapf.api.caches import encode_with_papers_model
from rapf.cache.catalog import cache_folder
from rapf.cli.common import (
    MARKS_HELP,
    METHOD_NAMES,
    CacheDir,
    Device,
    Json,
    Only,
    Reuse,
    Root,
    RunsDir,
    Scheduler,
    Settings,
    Workers,
    parse_settings,
    show,
)
from rapf.errors import RapfError
from rapf.experiment.experiment_file import ENDINGS, contradiction
from rapf.experiment.options import one_setting, parse_list, training_cache
from rapf.experiment.paper import plan_tables
from rapf.experiment.published import TITLES
from rapf.experiment.spec import MOST_RUNS
from rapf.files import user_path, user_paths
from rapf.incremental.scenario import OPTIONS
from rapf.report import experiments as printed
from rapf.report.reproduced import paper_dict, paper_tables

Command = Callable[..., None]

Orders = Annotated[int | None, Option(metavar="N", help="How many seeded class orders to run.  [default: 1]")]
AlsoScore = Annotated[
    list[Path] | None,
    Option(metavar="CACHE", help="After each task, label this cache by its text; repeat for several."),
]
OrderFiles = Annotated[list[Path] | None, Option(metavar="F", help="A class order to run; repeat for several.")]
Seed = Annotated[int, Option(metavar="S", help="Seeds training. It never changes a class order.")]


def _places(
    device: Device = "auto",
    root: Root = None,
    cache_dir: CacheDir = None,
    runs_dir: RunsDir = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Declare the options that say where an experiment's files are, and where it runs."""


def _run_options(
    dataset: Annotated[str | None, Option(metavar="NAME", help="Use this dataset's latest cache.")] = None,
    cache: Annotated[Path | None, Option(metavar="FILE", help="Use this cache.  [default: the one made last]")] = None,
    alpha: Annotated[
        str | None,
        Option(metavar="A", help="The neighbour threshold, or auto.  [default: the preset's, or chosen from the data]"),
    ] = None,
    settings: Settings = None,
    preset: Annotated[
        str | None,
        Option(metavar="P", help="data, paper, none, few-rows, or the authors': cub200, cifar100-b50-inc5 and so on."),
    ] = None,
    also_score: AlsoScore = None,
    order_file: OrderFiles = None,
    seed: Seed = 0,
    **others: Any,
) -> dict[str, Any]:
    """Declare the options that `run` and `ablate` share, and return them as the library's keywords."""
    others |= {"seed": seed, "preset": preset, "also_score": also_score or (), "order_files": order_file or ()}
    return others | {"cache": cache, "dataset": dataset, "params": parse_settings(settings, alpha)}


def _with_options(*sources: Callable[..., object], scenario: bool = True) -> Callable[[Command], Command]:
    """Give a command the options of these functions and of the scenario, which it takes as its other keywords."""

    def add(command: Command) -> Command:
        keyword, options = inspect.Parameter.KEYWORD_ONLY, []
        for function in command, *sources:
            named = [each for each in inspect.signature(function).parameters.values() if each.kind != each.VAR_KEYWORD]
            options += [each.replace(kind=keyword) for each in named]
        for name, (_, metavar, text) in OPTIONS.items() if scenario else ():
            option = Annotated[str | None, Option(metavar=metavar, help=text)]
            options.append(inspect.Parameter(name, keyword, default=None, annotation=option))
        command.__signature__ = inspect.Signature(options)  # type: ignore[attr-defined]
        return command

    return add


@_with_options(_run_options, _places)
def run(
    method: Annotated[str, Option(metavar="M", help=f"{METHOD_NAMES}.")] = "rapf",
    orders: Orders = None,
    out_model: Annotated[
        Path | None, Option(metavar="FILE", help="Keep what was learned, as a model for `predict` and `export`.")
    ] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Learn a cache's classes task by task, and report the accuracy."""
    summary = runs.run(method=method, orders=orders, out_model=out_model, **_run_options(**options))
    show(summary.to_dict() if as_json else printed.run_table(summary))


@_with_options(_run_options, _places)
def ablate(
    method: Annotated[str, Option(metavar="M", help="rapf, or your subclass of it: FILE.py:Class.")] = "rapf",
    orders: Annotated[
        int | None, Option(metavar="N", help="How many seeded class orders to run.  [default: 3]")
    ] = None,
    reuse: Reuse = False,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Run the paper's Table 5 on any cache: RAPF's parts, added one at a time."""
    orders = 3 if orders is None and not options["order_file"] else orders
    options = _run_options(**options)
    where = {name: options.pop(name) for name in ("device", "root", "runs_dir", "workers", "scheduler")}
    cache = training_cache(options.pop("cache"), options.pop("dataset"), options.pop("cache_dir"))
    results = sweeps.ablate(one_setting(cache, method, orders, **options), reuse, **where)
    show(printed.ablation_dict(results) if as_json else printed.ablation_table(results))


@_with_options(_places, scenario=False)
def reproduce(
    table: Annotated[str | None, Argument(help=f"One of: {', '.join(TITLES)}.  [default: all]")] = None,
    dataset: Annotated[str | None, Option(metavar="NAME", help="Run only this one of the paper's datasets.")] = None,
    cache: Annotated[Path | None, Option(metavar="FILE", help="Run on this cache, whatever it holds.")] = None,
    base: Annotated[int | None, Option(metavar="N", help="Run only the scenarios with this base.")] = None,
    increment: Annotated[int | None, Option(metavar="N", help="Run only the scenarios with this increment.")] = None,
    method: Annotated[
        list[str] | None,
        Option(metavar="M,...", help="Run only these methods' rows. Those that train the backbone run only if named."),
    ] = None,
    orders: Orders = None,
    order_file: OrderFiles = None,
    seed: Seed = 0,
    as_json: Json = False,
    **places: Any,
) -> None:
    """Run a table of the paper, and show ours beside the published accuracies."""
    repeats = {"orders": orders, "order_files": user_paths(order_file), "seeds": (seed,)}
    features, folder = training_cache(cache) if cache else None, cache_folder(places.pop("cache_dir"))
    methods = [name for names in method or () for name in parse_list("method", names)]
    tables = plan_tables(table, dataset, base, increment, methods, features, folder, repeats, encode_with_papers_model)
    results = sweeps.reproduce(tables, **places)
    show(paper_dict(tables, results) if as_json else paper_tables(tables, results))


def _sweep_options(
    dataset: Annotated[str | None, Option(metavar="NAME,...", help="Use these datasets' latest caches.")] = None,
    method: Annotated[str | None, Option(metavar="M,...", help=f"Any of {METHOD_NAMES}.  [default: rapf]")] = None,
    orders: Orders = None,
    also_score: AlsoScore = None,
    seed: Annotated[str | None, Option(metavar="S,...", help="Training seeds to average over.  [default: 0]")] = None,
    preset: Annotated[str | None, Option(metavar="P,...", help="Presets for rapf and its subclasses.")] = None,
    validation: Annotated[
        float | None,
        Option(metavar="F", help="The fraction of training rows held out to choose on; 0 for none.  [default: 0.1]"),
    ] = None,
    choose: Annotated[
        str | None, Option(metavar="last|avg", help="The validation metric that ranks settings.  [default: last]")
    ] = None,
    trials: Annotated[int | None, Option(metavar="N", help="Search with N trials, in place of the grid.")] = None,
    prune: Annotated[bool, Option(help="Stop a trial that falls below the median of the finished ones.")] = True,
    large: Annotated[bool, Option("--large", help=f"Allow more than {MOST_RUNS:,} runs.")] = False,
    reuse: Reuse = False,
    out: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Write a report: .html, .md, .csv or .tex. Repeat for several.")
    ] = None,
    only: Only = None,
    figures: Annotated[
        Path | None, Option(metavar="DIR", help="Save each figure in this folder, as PDF and PNG.")
    ] = None,
    marks: Annotated[bool | None, Option("--marks/--no-marks", help=f"{MARKS_HELP}  [default: marks]")] = None,
) -> None:
    """Declare the options that `sweep` hands to the library as they are."""


@_with_options(_sweep_options, _places)
def sweep(
    experiment: Annotated[
        Path | None, Argument(metavar="[EXPERIMENT.yaml]", help="Datasets, scenarios and rows for a paper's tables.")
    ] = None,
    cache: Annotated[
        str | None, Option(metavar="FILE,...", help="Use these caches.  [default: the one made last]")
    ] = None,
    alpha: Annotated[str | None, Option(metavar="VALUES", help="Short for --set alpha=VALUES.")] = None,
    settings: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="NAME=VALUES",
            help="A,B,C or LOW:HIGH:STEP; with --trials also LOW:HIGH and LOW:HIGH:log. "
            "METHOD.NAME sets it for one method alone.",
        ),
    ] = None,
    order_file: Annotated[list[str] | None, Option(metavar="F,...", help="Class orders to average over.")] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Run an experiment file, a grid of settings, or a search over ranges, and choose on validation rows.

    The options of the scenario take lists too, such as --increment 5,10.
    """
    if experiment and experiment.suffix.lower() not in ENDINGS:
        raise RapfError(f"{experiment} is not an experiment file, which ends in .yaml. Name a cache with --cache.")
    if experiment and cache is not None:
        raise contradiction("--cache", experiment)
    options["params"] = parse_settings(settings, alpha)
    options["order_files"] = [path for files in order_file or [] for path in _paths(files)]
    results = sweeps.sweep(experiment if cache is None else _paths(cache), **options)
    show(printed.sweep_dict(results) if as_json else printed.sweep_tables(results))


def _paths(text: str) -> list[Path]:
    """A comma divides paths, unless it is part of the name of a file that exists."""
    return [user_path(path) for path in ([text] if user_path(text).is_file() else text.split(","))]
