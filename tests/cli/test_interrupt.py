"""Ctrl-C while libraries are being imported."""

import signal
import subprocess
import sys

import pytest

# The library is interrupted as it is found, and reports that as an error of its own, as some extension modules do.
INTERRUPTED_IMPORT = """
import runpy, signal, sys

library = sys.argv.pop(1)
signal.signal(signal.SIGINT, getattr(signal, sys.argv.pop(1)))

class Interrupter:
    def find_spec(self, name, *_):
        if name == library:
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                raise RuntimeError("initialisation failed")

sys.meta_path.insert(0, Interrupter())
runpy.run_module("rapf", run_name="__main__")
"""


def interrupted(library, handler, *command):
    line = [sys.executable, "-c", INTERRUPTED_IMPORT, library, handler, *command]
    return subprocess.run(line, capture_output=True, text=True)


@pytest.mark.parametrize("library", ["importlib.metadata", "typer", "numpy", "h5py", "torch"])
def test_ctrl_c_during_an_import_ends_the_command_quietly(library):
    done = interrupted(library, "default_int_handler", "run", "--method", "ncm")
    assert (done.returncode, done.stdout) == (128 + signal.SIGINT, "")
    assert "Traceback" not in done.stderr


def test_a_job_that_ignores_ctrl_c_goes_on():
    assert interrupted("typer", "SIG_IGN", "--version").stdout.startswith("rapf ")
