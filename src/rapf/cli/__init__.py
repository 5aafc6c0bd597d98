"""The command line: parse, make one library call, print. commands.py lists the commands."""

import atexit
import gc
import os
import signal
import sys
from contextlib import suppress
from types import FrameType

_INTERRUPTED = 130  # the exit status, which typer gives too


def main() -> None:
    """Run the command. Its libraries are imported only here, so that Ctrl-C is quiet from the start."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a job in the background goes on ignoring it
        with suppress(ValueError):  # this is not the main thread
            signal.signal(signal.SIGINT, _interrupt)
    # Importing torch makes very many objects. Searching them for garbage, then and at exit, takes most of a second.
    gc.set_threshold(10_000)
    atexit.register(gc.freeze)  # unless methods.py loads a user's code, which may leave files open
    try:
        from rapf.cli.commands import run_command

        run_command()
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)


def _interrupt(_signal: int, frame: FrameType | None) -> None:
    """End at once within an import, which may swallow a KeyboardInterrupt, make another error of it, or abort."""
    while frame:
        if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
            os._exit(_INTERRUPTED)
        frame = frame.f_back
    raise KeyboardInterrupt
