"""Ctrl-C while libraries are being imported."""

import signal
import subprocess
import sys

import pytest

INTERRUPTED_IMPORT = """
import runpy, signal, sys

library = sys.argv.pop(1)
signal.signal(signal.SIGINT, signal.default_int_handler)

class Interrupter:
    def find_spec(self, name, *_):
        if name == library:
            signal.raise_signal(signal.SIGINT)

sys.meta_path.insert(0, Interrupter())
runpy.run_module("rapf", run_name="__main__")
"""


def interrupted(library, *command):
    line = [sys.executable, "-c", INTERRUPTED_IMPORT, library, *command]
    return subprocess.run(line, capture_output=True, text=True)


@pytest.mark.parametrize("library", ["importlib.metadata", "torch"])
def test_ctrl_c_during_an_import_ends_the_command_quietly(library):
    done = interrupted(library, "run", "--method", "ncm")
    assert (done.returncode, done.stdout) == (128 + signal.SIGINT, "")
    assert "Traceback" not in done.stderr
