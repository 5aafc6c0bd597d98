"""The command line: parse, make one library call, print. commands.py lists the commands."""

import atexit
import gc
import sys

_INTERRUPTED = 130  # the exit status, which typer gives too


def main() -> None:
    """Run the command. Its libraries are imported only here, so that Ctrl-C is quiet from the start."""
    # Importing torch makes very many objects. Searching them for garbage, then and at exit, takes about a second.
    gc.set_threshold(10_000)
    try:
        from rapf.cli.commands import run_command

        atexit.register(_skip_last_collection)
        run_command()
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)


def _skip_last_collection() -> None:
    from rapf.incremental.methods import has_users_code

    if not has_users_code():  # which may have left a file open, to be flushed when it is collected
        gc.freeze()
