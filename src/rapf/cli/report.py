"""The commands that lay out saved results."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rapf.cli.common import MARKS_HELP, Json, Only, RunsDir, show
from rapf.experiment.store import runs_folder
from rapf.files import user_path, user_paths
from rapf.report.compare import paired_test
from rapf.report.results import check_destinations, read_results


def report(
    runs: Annotated[
        list[Path] | None,
        Argument(
            metavar="[RUNS]...", help="Result files, folders of them, or experiment files.  [default: --runs-dir]"
        ),
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="A file ending in .html, .md, .csv or .tex.  [default: print the tables]"),
    ] = None,
    only: Only = None,
    figures: Annotated[
        Path | None, Option(metavar="DIR", help="Also save each figure in this folder, as PDF and PNG.")
    ] = None,
    compare: Annotated[
        tuple[str, str] | None,
        Option(metavar="A B", help="The two settings whose errors are compared, such as: ncm 'rapf alpha=0.55'."),
    ] = None,
    choose: Annotated[str, Option(metavar="last|avg", help="The validation metric that ranks settings.")] = "last",
    logs: Annotated[
        list[Path] | None, Option("--log", metavar="FILE", help="A log of LAMDA-PILOT or PyCIL to add. Repeatable.")
    ] = None,
    marks: Annotated[bool, Option(help=MARKS_HELP)] = True,
    runs_dir: RunsDir = None,
) -> None:
    """Make tables and figures from saved results."""
    out, figures = out and user_path(out), figures and user_path(figures)
    check_destinations(out, figures)
    folder = runs_folder(runs_dir)
    only_logs = logs and not any(folder.glob("[!.]*.json"))
    places = runs or ([] if only_logs else [folder])
    results = read_results(places, choose, marks, user_paths(logs), may_fork=True, runs_dir=folder)
    results = results.comparing(compare).showing(only)
    show(results.save_report(out) if out else results.tables())
    if figures:
        results.save_figures(figures)


def compare(
    a: Annotated[
        str, Argument(metavar="A", help="A setting as the report names it: a row's name, or 'rapf alpha=0.55'.")
    ],
    b: Annotated[str, Argument(metavar="B", help="The setting that is subtracted.")],
    table: Annotated[
        str | None,
        Option(metavar="WORDS", help="Where several tables have both: words of one's title, such as 'dtd 5-shot'."),
    ] = None,
    runs_dir: RunsDir = None,
    as_json: Json = False,
) -> None:
    """Test whether two settings differ, over the class orders and seeds that they share."""
    results = read_results([runs_folder(runs_dir)], may_fork=True)
    tested, record = paired_test(results.groups, a, b, table)
    show(record if as_json else tested)
