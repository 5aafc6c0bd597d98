"""The command that tries many settings."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from rapf import api
from rapf.cli.common import CacheDir, Device, Json, RunsDir, Scheduler, Workers, parse_settings, show
from rapf.cli.experiments import METHOD_NAMES, Orders
from rapf.errors import RapfError
from rapf.experiment.grid import Grid, parse_list, parse_values
from rapf.experiment.remote import open_lab
from rapf.experiment.request import Request
from rapf.experiment.store import runs_folder
from rapf.experiment.sweep import MOST_RUNS, run_sweep
from rapf.files import user_path
from rapf.report.sweeps import sweep_tables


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
    order_file: Annotated[list[str] | None, Option(metavar="F,...", help="Class orders to average over.")] = None,
    seed: Annotated[str, Option(metavar="S,...", help="Training seeds to average over.")] = "0",
    preset: Annotated[str | None, Option(metavar="P,...", help="Presets for the method rapf.")] = None,
    label_noise: Annotated[str, Option(metavar="P,...", help="Shares of training rows to mislabel.")] = "0",
    validation: Annotated[
        float, Option(metavar="F", help="The share of training rows held out to choose on. With 0, nothing is chosen.")
    ] = 0.1,
    choose: Annotated[str, Option(metavar="last|avg", help="The validation metric that ranks settings.")] = "last",
    trials: Annotated[int | None, Option(metavar="N", help="Search with N trials, in place of the grid.")] = None,
    large: Annotated[bool, Option("--large", help=f"Allow more than {MOST_RUNS:,} runs.")] = False,
    device: Device = "auto",
    as_json: Json = False,
    cache_dir: CacheDir = None,
    runs_dir: RunsDir = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Run a grid of settings, or search ranges, and choose on validation rows."""
    if choose not in ("last", "avg"):
        raise RapfError(f"There is no metric '{choose}' to choose by. Choose from: last, avg.")
    if trials is not None and (workers is not None or scheduler is not None):
        raise RapfError("A search runs in one process. Leave out --workers and --scheduler, or leave out --trials.")
    common = Request(
        orders=orders,
        order_files=tuple(path for files in order_file or [] for path in _paths(files)),
        seeds=tuple(parse_list("--seed", seed, int)),
        device=device,
        validation=validation,
    )
    grid = Grid(
        common=common,
        bases=[None] if base is None else parse_list("--base", base, int),
        increments=[None] if increment is None else parse_list("--increment", increment, int),
        label_noises=parse_list("--label-noise", label_noise, float),
        methods=parse_list("--method", method, str),
        presets=[None] if preset is None else parse_list("--preset", preset, str),
        params={name: parse_values(name, text) for name, text in parse_settings(settings, alpha).items()},
    )
    caches = [
        api.load_cache(path, dataset=name, cache_dir=cache_dir)
        for path in ([None] if cache is None else _paths(cache))
        for name in ([None] if dataset is None else parse_list("--dataset", dataset, str))
    ]
    with open_lab(runs_folder(runs_dir), workers, scheduler, device) as lab:
        done = run_sweep(lab, caches, grid, "avg" if choose == "avg" else "last", trials, large)
    if as_json:
        print(json.dumps(done.to_dict()))
    else:
        show(sweep_tables(done))


def _paths(text: str) -> list[Path]:
    """A comma divides paths, unless it is part of the name of a file that exists."""
    return [user_path(path) for path in ([text] if user_path(text).is_file() else text.split(","))]
