"""The command that lays out saved results."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rapf.cli.common import Json, RunsDir, show
from rapf.experiment.store import runs_folder
from rapf.files import user_path
from rapf.report.compare import compare_settings, compared_tables
from rapf.report.interface import gather_report
from rapf.report.main_table import in_terminal
from rapf.report.output import check_destinations, write_figures, write_report
from rapf.report.saved import read_saved
from rapf.report.settings import group_settings, summarise
from rapf.report.text_formats import terminal_tables
from rapf.terminal import plain

MARKS_HELP = "Put * on each gap to the best that the orders are too few to tell."


def report(
    runs: Annotated[
        list[Path] | None,
        Argument(metavar="[RUNS]...", help="Result files, or folders of them.  [default: --runs-dir]"),
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="A file ending in .html, .md, .csv or .tex.  [default: print the tables]"),
    ] = None,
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
    gathered = gather_report(places, compare, choose, [user_path(path) for path in logs or []], marks)
    if out:
        write_report(gathered, out)
        show(plain(out))
    else:
        if gathered.tables:
            show(in_terminal(gathered.tables))
        show(terminal_tables([chapter.group for chapter in gathered.chapters], gathered.notes, marks))
    if figures:
        write_figures(gathered, figures)


def compare(
    a: Annotated[str, Argument(metavar="A", help="A setting as the report names it, such as 'rapf alpha=0.55'.")],
    b: Annotated[str, Argument(metavar="B", help="The setting that is subtracted.")],
    table: Annotated[
        str | None,
        Option(metavar="WORDS", help="Where several tables have both: words of one's title, such as 'dtd 5-shot'."),
    ] = None,
    runs_dir: RunsDir = None,
    as_json: Json = False,
) -> None:
    """Test whether two settings differ, over the class orders and seeds that they share."""
    saved, _ = read_saved([runs_folder(runs_dir)], whole=False)
    compared = compare_settings(group_settings(summarise(saved), list(saved.values()), "last"), a, b, table)
    if as_json:
        print(json.dumps(compared.to_dict()))
    else:
        show(compared_tables(compared))
