"""Options and output that several commands share."""

import json
import sys
from pathlib import Path
from typing import Annotated

from rich.console import Console
from typer import Option

from rapf.errors import RapfError
from rapf.incremental.methods import BUILT_IN, METHODS
from rapf.report.table import in_terminal

CacheDir = Annotated[
    Path | None, Option(metavar="DIR", help="The folder of caches.  [default: $RAPF_CACHE_DIR, or cache]")
]
Device = Annotated[str, Option(metavar="D", help="auto, cpu, cuda, cuda:N or mps.")]
RunsDir = Annotated[
    Path | None, Option(metavar="DIR", help="The folder of results.  [default: $RAPF_RUNS_DIR, or runs]")
]
Root = Annotated[
    Path | None, Option(metavar="DIR", help="Where the images are now.  [default: where they were extracted from]")
]
Workers = Annotated[
    int | None,
    Option(
        metavar="N",
        help="Share the work among N processes on this machine.  [default: for runs on a CPU, as many as fit]",
    ),
]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster, such as tcp://HOST:8786.")]
Weights = Annotated[Path | None, Option(metavar="PATH", help="The model's weights, in place of a download.")]
TextModel = Annotated[str | None, Option(metavar="M", help="Encodes class names when --model has no text tower.")]
ClassFile = Annotated[Path | None, Option(metavar="FILE", help="Gives each class its name for the prompt.")]
Precision = Annotated[str, Option(metavar="P", help="auto, float32, bfloat16, float16 or int8.")]
BatchSize = Annotated[int | None, Option(metavar="N", help="Images encoded at once.  [default: 16 on a CPU, else 128]")]
Decoders = Annotated[int | None, Option(metavar="N", help="Threads that decode images.  [default: by the cores]")]
Reuse = Annotated[
    bool, Option("--reuse", help="Trust the stored runs of a method of your own, and train only the rest.")
]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="Set a parameter of the method; repeat for several."),
]
Only = Annotated[
    str | None, Option(metavar="main|ablation|cost", help="Show this one table alone.  [default: every table]")
]
MARKS_HELP = "Put * on each gap to the best that the orders are too few to tell."
METHOD_NAMES, CLASSIFIER_METHOD_NAMES = (
    f"{', '.join(names)}, or your own: FILE.py:Class or module:Class" for names in (BUILT_IN, METHODS)
)
Json = Annotated[bool, Option("--json", help="Print one JSON object in place of the table.")]


def show(content: object) -> None:
    """Print a table, a line or a list of them, or else a dictionary as JSON."""
    if isinstance(content, dict):
        print(json.dumps(content))
        return
    console = Console(width=None if sys.stdout.isatty() else 1000)  # in a file or a pipe, no path or hash is folded
    print(in_terminal(content if isinstance(content, list) else [content], console))


def parse_settings(settings: list[str] | None, alpha: str | None = None) -> dict[str, str]:
    """Return the values of --alpha and of each --set, by name."""
    parameters: dict[str, str] = {}
    for setting in [*([] if alpha is None else [f"alpha={alpha}"]), *(settings or [])]:
        name, equals, value = (part.strip() for part in setting.partition("="))
        if not equals:
            raise RapfError(f"--set {setting} gives no value. Write --set NAME=VALUE, such as --set fusion_bias=0.8.")
        method, dot, name = name.rpartition(".")
        if parameters.setdefault(method + dot + name.replace("-", "_"), value) != value:
            raise RapfError(f"{name} is given two values. Keep one.")
    return parameters
