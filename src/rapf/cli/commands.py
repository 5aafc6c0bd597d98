"""Every command, and how a user's error ends one."""

import io
import logging
import os
import sys
from typing import Annotated

import typer
from typer import Option

from rapf import __version__
from rapf.cli import caches, classifier, errors, experiments, report
from rapf.errors import RapfError, is_methods_fault, reason
from rapf.terminal import StderrHandler, log

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

app.command()(caches.extract)
app.command()(caches.prompts)
app.command("import")(caches.import_)
app.command()(caches.concat)
app.command()(caches.info)
app.command()(experiments.run)
app.command()(experiments.sweep)
app.command()(experiments.ablate)
app.command()(experiments.reproduce)
app.command()(report.report)
app.command()(report.compare)
app.command()(errors.errors)
app.command()(classifier.learn)
app.command()(classifier.predict)
app.command()(classifier.export)
app.command()(classifier.evaluate)
app.command()(classifier.forget)
app.command()(classifier.rename)
app.command()(classifier.undo)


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


def run_command() -> None:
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
        if is_methods_fault(error):
            raise
        log.error("%s. Check that path, its permissions and the free space, then run the command again.", reason(error))
        sys.exit(1)
