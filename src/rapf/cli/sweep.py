"""The command that tries many settings."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from rapf import api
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
from rapf.cli.experiments import METHOD_NAMES, AlsoScore, Orders
from rapf.cli.report import MARKS_HELP
from rapf.errors import RapfError
from rapf.experiment.experiment_file import ENDINGS, contradiction
from rapf.experiment.sweep import MOST_RUNS
from rapf.files import user_path
from rapf.report.main_table import in_terminal
from rapf.report.sweeps import sweep_tables


@with_protocols
def sweep(
    experiment: Annotated[
        Path | None, Argument(metavar="[EXPERIMENT.yaml]", help="Datasets, scenarios and rows for a paper's tables.")
    ] = None,
    dataset: Annotated[str | None, Option(metavar="NAME,...", help="Use these datasets' latest caches.")] = None,
    cache: Annotated[
        str | None, Option(metavar="FILE,...", help="Use these caches.  [default: the one made last]")
    ] = None,
    method: Annotated[str | None, Option(metavar="M,...", help=f"Any of {METHOD_NAMES}.  [default: rapf]")] = None,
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
    seed: Annotated[str | None, Option(metavar="S,...", help="Training seeds to average over.  [default: 0]")] = None,
    preset: Annotated[str | None, Option(metavar="P,...", help="Presets for rapf and its subclasses.")] = None,
    label_noise: Annotated[str | None, Option(metavar="P,...", help="Shares of training rows to mislabel.")] = None,
    validation: Annotated[
        float | None,
        Option(metavar="F", help="The share of training rows held out to choose on; 0 for none.  [default: 0.1]"),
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
    figures: Annotated[
        Path | None, Option(metavar="DIR", help="Save each figure in this folder, as PDF and PNG.")
    ] = None,
    marks: Annotated[bool | None, Option("--marks/--no-marks", help=f"{MARKS_HELP}  [default: marks]")] = None,
    device: Device = "auto",
    as_json: Json = False,
    cache_dir: CacheDir = None,
    runs_dir: RunsDir = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    **protocol: Any,
) -> None:
    """Run an experiment file, a grid of settings, or a search over ranges, and choose on validation rows."""
    if experiment and experiment.suffix.lower() not in ENDINGS:
        raise RapfError(f"{experiment} is not an experiment file, which ends in .yaml. Name a cache with --cache.")
    if experiment and cache is not None:
        raise contradiction("--cache", experiment)
    results = api.sweep(
        experiment if cache is None else _paths(cache),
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
        reuse=reuse,
        out=out or (),
        figures=figures,
        marks=marks,
        device=device,
        cache_dir=cache_dir,
        runs_dir=runs_dir,
        workers=workers,
        scheduler=scheduler,
        tasks=tasks,
        also_score=also_score or (),
        **protocol,
    )
    done = results._sweep
    assert done is not None
    if as_json:
        printed = done.to_dict()
        for row, entry in zip(printed["rows"], [entry for entry in results._entries if entry.final], strict=False):
            row |= entry.to_dict()
            printed["chosen_by"] = f"validation {done.metric}" if entry.tried else printed["chosen_by"]
        print(json.dumps(printed))
    elif experiment:
        show(in_terminal(results._main_tables()))
        print(f"{done.trained:,} runs trained, {done.reused:,} runs reused, {len(done.failed):,} settings failed.")
    else:
        show(sweep_tables(done, results._marks))


def _paths(text: str) -> list[Path]:
    """A comma divides paths, unless it is part of the name of a file that exists."""
    return [user_path(path) for path in ([text] if user_path(text).is_file() else text.split(","))]
