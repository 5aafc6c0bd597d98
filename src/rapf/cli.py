"""The command line: parse, make one library call, print."""

import io
import json
import logging
import os
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from typer import Argument, Option

from rapf import __version__, api
from rapf.cache.catalog import cache_folder, find_cache, list_caches
from rapf.errors import RapfError, reason
from rapf.experiment.request import Request
from rapf.experiment.store import runs_folder
from rapf.extract.request import DEFAULT_MODEL, DEFAULT_TEMPLATE
from rapf.files import user_path
from rapf.report.caches import cache_table, catalog_table
from rapf.report.results import summary_tables
from rapf.terminal import StderrHandler, log

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

CacheDir = Annotated[
    Path | None, Option(metavar="DIR", help="The folder of caches.  [default: $RAPF_CACHE_DIR, or cache]")
]
Device = Annotated[str, Option(metavar="D", help="auto, cpu, cuda, cuda:N or mps.")]
Out = Annotated[
    Path | None, Option(metavar="FILE", help="Where to write the cache.  [default: in the folder of caches]")
]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"rapf {__version__}")
        raise typer.Exit


@app.callback()
def overview(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Class-incremental learning on frozen CLIP. Extract features once, then run experiments in seconds."""


@app.command()
def extract(
    dataset: Annotated[
        str,
        Option(
            metavar="NAME|FOLDER",
            help="cifar100, imagenet100, imagenet1k, imagenet-r, cub200, or a folder of class folders.",
        ),
    ],
    root: Annotated[Path, Option(metavar="DIR", help="Where a named dataset lies, or is downloaded to.")] = Path(
        "data"
    ),
    model: Annotated[
        str, Option(metavar="M", help="An open_clip ARCHITECTURE[:TAG], timm/NAME, a Hugging Face model, or a folder.")
    ] = DEFAULT_MODEL,
    weights: Annotated[Path | None, Option(metavar="PATH", help="The model's weights, in place of a download.")] = None,
    text_model: Annotated[
        str | None, Option(metavar="M", help="Encodes class names when --model has no text tower.")
    ] = None,
    template: Annotated[
        list[str] | None,
        Option(metavar="T", help=f"A prompt; repeat to average several.  [default: {DEFAULT_TEMPLATE}]"),
    ] = None,
    out: Out = None,
    cache_dir: CacheDir = None,
    split_file: Annotated[Path | None, Option(metavar="FILE", help="Lists the training and the test images.")] = None,
    class_file: Annotated[Path | None, Option(metavar="FILE", help="Gives each class its name for the prompt.")] = None,
    test_fraction: Annotated[
        float, Option(metavar="F", help="The share of each class to test on, if there is no split.")
    ] = 0.2,
    split_seed: Annotated[int, Option(metavar="S", help="Seeds that split.")] = 0,
    skip_unreadable: Annotated[
        bool, Option("--skip-unreadable", help="Go on without a named dataset's unreadable images.")
    ] = False,
    device: Device = "auto",
    precision: Annotated[str, Option(metavar="P", help="auto, float32, bfloat16 or float16.")] = "auto",
    batch_size: Annotated[
        int | None, Option(metavar="N", help="Images encoded at once.  [default: 16 on a CPU, else 128]")
    ] = None,
    workers: Annotated[
        int | None, Option(metavar="N", help="Processes that decode images.  [default: by the cores]")
    ] = None,
) -> None:
    """Encode a dataset's images and class names into a cache."""
    path = api.extract_features(
        dataset,
        root=root,
        model=model,
        weights=weights,
        text_model=text_model,
        templates=template or (),
        out=out,
        cache_dir=cache_dir,
        split_file=split_file,
        class_file=class_file,
        test_fraction=test_fraction,
        split_seed=split_seed,
        skip_unreadable=skip_unreadable,
        device=device,
        precision=precision,
        batch_size=batch_size,
        workers=workers,
    )
    _announce(path)


@app.command("import")
def import_(
    file: Annotated[Path, Argument(help="An .npz file with train_x, train_y, test_x, test_y, text and names.")],
    out: Out = None,
    cache_dir: CacheDir = None,
    aligned: Annotated[
        bool | None, Option(help="Whether image and text features share a space.  [default: measured]")
    ] = None,
) -> None:
    """Make a cache from embeddings computed elsewhere."""
    _announce(api.import_features(file, out=out, cache_dir=cache_dir, aligned=aligned))


@app.command()
def info(
    cache: Annotated[str | None, Argument(help="A cache file, or the name of a dataset that has one.")] = None,
    cache_dir: CacheDir = None,
) -> None:
    """List the caches, or describe and verify one."""
    folder = cache_folder(cache_dir)
    if cache is not None:
        path = user_path(cache)
        is_name = not path.is_file() and path.name == cache and path.suffix not in (".h5", ".hdf5")
        _show(cache_table(api.load_cache(find_cache(folder, cache) if is_name else path)))
    elif paths := list_caches(folder):
        _show(catalog_table(paths))
    else:
        log.info("There are no caches in %s, so `rapf run` uses the bundled sample. `rapf extract` makes one.", folder)


@app.command()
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
        params=_parameters([*([] if alpha is None else [f"alpha={alpha}"]), *(settings or [])]),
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
        _show(summary_tables(summary))


def _parameters(settings: list[str]) -> dict[str, str]:
    parameters: dict[str, str] = {}
    for setting in settings:
        name, equals, value = (part.strip() for part in setting.partition("="))
        if not equals:
            raise RapfError(f"--set {setting} gives no value. Write --set NAME=VALUE, such as --set fusion_bias=0.8.")
        if parameters.setdefault(name.replace("-", "_"), value) != value:
            raise RapfError(f"{name} is given two values. Keep one.")
    return parameters


def _announce(path: Path) -> None:
    print(path)
    log.info("Next: rapf run --cache %s", shlex.quote(str(path)))


def _show(content: object) -> None:
    """A file or a pipe has no width, so a path or a hash is not folded there."""
    console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 1000)
    with console.capture() as captured:
        console.print(content)
    print(*(line.rstrip() for line in captured.get().splitlines()), sep="\n")


def main() -> None:
    """Run the command, and turn a user's error into one message."""
    logging.getLogger().addHandler(logging.NullHandler())  # other libraries' failures reach us as exceptions
    log.handlers[:] = [StderrHandler()]
    log.setLevel(logging.INFO)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a class name may lie outside the locale's characters
    try:
        app(prog_name="rapf")
    except RapfError as error:
        log.error("%s", error)
        sys.exit(1)
    except OSError as error:
        log.error("%s. Check that path, its permissions and the free space, then run the command again.", reason(error))
        sys.exit(1)
