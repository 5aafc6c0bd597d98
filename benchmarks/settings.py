"""What the benchmarks share: the real sets, what the authors' loop scored on them, and ways to run rapf."""

import argparse
import json
import logging
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import rapf

SHARED = Path(__file__).parents[2] / "shared"


@dataclass(frozen=True)
class Row:
    file: str
    scenario: dict
    params: dict
    avg: float
    last: float


def _params(*values):
    names = "alpha", "batch_size", "replay", "replay_classes", "hinge_draws", "fusion_bias", "shrinkage"
    return dict(zip(names, values, strict=True))


ROWS = {
    "cars": Row(
        "cars-clip-b32.npz", {"base": 0, "increment": 14}, _params(0.55, 32, 1000, 10, 20, 0.8, "on"), 82.95, 71.97
    ),
    "dtd": Row(
        "dtd-clip-b32.npz", {"base": 7, "increment": 10}, _params(0.45, 32, 800, 10, 20, 0.8, "on"), 74.75, 67.40
    ),
    "cifar100": Row(
        "cifar100-dinov2.npz", {"base": 0, "increment": 10}, _params(0.55, 100, 2000, 2, 40, 0.6, "off"), 77.83, 69.93
    ),
}


def require(path: Path) -> Path:
    if not path.exists():
        print(f"Skipped: this benchmark needs {path}. Name its folder with --shared.")
        raise SystemExit
    return path


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Add the options that benchmarks share, and keep rapf's notes off the screen."""
    parser.add_argument("--shared", type=Path, default=SHARED)
    parser.add_argument("--runs-dir", help="keep untimed results here, so that a stopped benchmark resumes")
    logging.getLogger("rapf").setLevel(logging.ERROR)
    return parser.parse_args()


def shared_cache(args: argparse.Namespace, name: str, folder: str) -> Path:
    return rapf.import_features(require(args.shared / "data" / ROWS[name].file), cache_dir=folder)


def measure(*words) -> tuple[str, float]:
    """Return what a Python command prints, and its peak memory in GB."""
    with subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.PIPE, text=True) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"Failed: {words}")
    return printed, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def command(name: str, cache: Path, runs: Path | str, scenario: dict, *options: str) -> dict:
    """Run a command of rapf in a process of its own, and return its JSON."""
    sizes = (f"--{size}={value}" for size, value in scenario.items())
    return json.loads(measure("-m", "rapf", name, "--cache", cache, "--runs-dir", runs, "--json", *sizes, *options)[0])
