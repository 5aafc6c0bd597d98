"""The commands that run experiments."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from rapf import api
from rapf.cli.common import CacheDir, Device, parse_settings, show
from rapf.experiment.request import Request
from rapf.experiment.store import runs_folder
from rapf.files import user_path
from rapf.report.results import summary_tables


def run(
    dataset: Annotated[str | None, Option(metavar="NAME", help="Use this dataset's latest cache.")] = None,
    cache: Annotated[Path | None, Option(metavar="FILE", help="Use this cache.  [default: the one made last]")] = None,
    method: Annotated[str, Option(metavar="M", help="rapf, zero-shot or ncm.")] = "rapf",
    alpha: Annotated[
        float | None, Option(metavar="A", help="The neighbour threshold.  [default: the preset's, or 0.65]")
    ] = None,
    orders: Annotated[
        int | None, Option(metavar="N", help="How many seeded class orders to run.  [default: 1]")
    ] = None,
    base: Annotated[
        int | None, Option(metavar="N", help="Classes in the first task; 0 for as many as in the rest.")
    ] = None,
    increment: Annotated[
        int | None, Option(metavar="N", help="Classes in each task.  [default: for about ten tasks]")
    ] = None,
    order_file: Annotated[
        list[Path] | None, Option(metavar="F", help="A class order to run; repeat for several.")
    ] = None,
    seed: Annotated[int, Option(metavar="S", help="Seeds training. It never changes a class order.")] = 0,
    preset: Annotated[
        str | None, Option(metavar="P", help="none, few-rows, or the authors': cub200, cifar100-b50-inc5 and so on.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=VALUE", help="Set a parameter of the method; repeat for several."),
    ] = None,
    device: Device = "auto",
    as_json: Annotated[bool, Option("--json", help="Print one JSON object in place of the table.")] = False,
    cache_dir: CacheDir = None,
    runs_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Where results are saved.  [default: $RAPF_RUNS_DIR, or runs]")
    ] = None,
) -> None:
    """Learn a cache's classes task by task, and report the accuracy."""
    request = Request(
        method=method,
        params=parse_settings([*([] if alpha is None else [f"alpha={alpha}"]), *(settings or [])]),
        orders=orders,
        order_files=tuple(map(user_path, order_file or [])),
        base=base,
        increment=increment,
        seed=seed,
        preset=preset,
        device=device,
    )
    features = api.load_cache(cache, dataset=dataset, cache_dir=cache_dir)

    from rapf.experiment.runner import run_request  # imports torch

    summary = run_request(features, request, runs_folder(runs_dir))
    if as_json:
        print(json.dumps(summary.to_dict()))
    else:
        show(summary_tables(summary))
