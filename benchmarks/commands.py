"""Run rapf in a process of its own, and read what it prints."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path


def measure(*words, source: Path | None = None) -> tuple[str, float]:
    """Return what a Python command prints, and its peak memory in GB. `source` is a folder to import rapf from."""
    line = [sys.executable, *map(str, words)]
    environment = os.environ | ({"PYTHONPATH": str(source)} if source else {})
    with tempfile.TemporaryFile("w+") as notes:
        with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=notes, text=True, env=environment) as process:
            printed = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            notes.seek(0)
            raise SystemExit(f"Failed: {' '.join(line)}\n{notes.read()}")
    return printed, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def flags(options: dict, params: dict | None = None) -> list[str]:
    """Spell keywords as the command line's options, and a method's parameters as --set."""
    words = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    return words + [f"--set={name}={value}" for name, value in (params or {}).items()]


def command(name: str, cache: Path, runs: Path | str, *options: str, source: Path | None = None) -> dict:
    """Return the JSON of `rapf run`, `sweep` or `ablate`. A setting that fails ends the benchmark."""
    words = "-m", "rapf", name, "--cache", cache, "--runs-dir", runs, "--json", *options
    printed = json.loads(measure(*words, source=source)[0])
    if printed.get("failed"):
        raise SystemExit(f"Some settings of `rapf {name}` failed: {printed['failed']}")
    return printed
