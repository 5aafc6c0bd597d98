"""The command that tries many settings."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from rapf import api
from rapf.cli.common import CacheDir, Device, Json, RunsDir, Scheduler, Workers, parse_settings, show, with_protocols
from rapf.cli.experiments import METHOD_NAMES, AlsoScore, Orders
from rapf.experiment.sweep import MOST_RUNS
from rapf.files import user_path
from rapf.report.sweeps import sweep_tables


@with_protocols
def sweep(
    dataset: Annotated[str | None, Option(metavar="NAME,...", help="Use these datasets' latest caches.")] = None,
    cache: Annotated[
        str | None, Option(metavar="FILE,...", help="Use these caches.  [default: the one made last]")
    ] = None,
    method: Annotated[str, Option(metavar="M,...", help=f"Any of {METHOD_NAMES}.")] = "rapf",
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
    orders: Orders = None,
    base: Annotated[str | None, Option(metavar="N,...", help="Classes in the first task.")] = None,
    increment: Annotated[str | None, Option(metavar="N,...", help="Classes in each task.")] = None,
    tasks: Annotated[str | None, Option(metavar="N+N+...,...", help="Each task's classes, or by-dataset.")] = None,
    also_score: AlsoScore = None,
    order_file: Annotated[list[str] | None, Option(metavar="F,...", help="Class orders to average over.")] = None,
    seed: Annotated[str, Option(metavar="S,...", help="Training seeds to average over.")] = "0",
    preset: Annotated[str | None, Option(metavar="P,...", help="Presets for rapf and its subclasses.")] = None,
    label_noise: Annotated[str, Option(metavar="P,...", help="Shares of training rows to mislabel.")] = "0",
    validation: Annotated[
        float, Option(metavar="F", help="The share of training rows held out to choose on. With 0, nothing is chosen.")
    ] = 0.1,
    choose: Annotated[str, Option(metavar="last|avg", help="The validation metric that ranks settings.")] = "last",
    trials: Annotated[int | None, Option(metavar="N", help="Search with N trials, in place of the grid.")] = None,
    prune: Annotated[bool, Option(help="Stop a trial that falls below the median of the finished ones.")] = True,
    large: Annotated[bool, Option("--large", help=f"Allow more than {MOST_RUNS:,} runs.")] = False,
    device: Device = "auto",
    as_json: Json = False,
    cache_dir: CacheDir = None,
    runs_dir: RunsDir = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    **protocol: Any,
) -> None:
    """Run a grid of settings, or search ranges, and choose on validation rows."""
    done = api.sweep(
        None if cache is None else _paths(cache),
        dataset=dataset,
        method=method,
        params=parse_settings(settings, alpha),
        orders=orders,
        order_files=[path for files in order_file or [] for path in _paths(files)],
        base=base,
        increment=increment,
        seed=seed,
        preset=preset,
        label_noise=label_noise,
        validation=validation,
        choose=choose,
        trials=trials,
        prune=prune,
        large=large,
        device=device,
        cache_dir=cache_dir,
        runs_dir=runs_dir,
        workers=workers,
        scheduler=scheduler,
        tasks=tasks,
        also_score=also_score or (),
        **protocol,
    )._sweep
    assert done is not None
    if as_json:
        print(json.dumps(done.to_dict()))
    else:
        show(sweep_tables(done))


def _paths(text: str) -> list[Path]:
    """A comma divides paths, unless it is part of the name of a file that exists."""
    return [user_path(path) for path in ([text] if user_path(text).is_file() else text.split(","))]
