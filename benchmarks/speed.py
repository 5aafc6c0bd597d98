"""Time the cifar100 row against the arithmetic floor, and take its peak memory. Fails if a limit is passed.

Each round measures the floor and then `rapf run` in each precision, each in a process of its own.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from settings import ROWS, SHARED, require

import rapf

MOST_TIMES_THE_FLOOR = 4  # in bfloat16
MOST_GB = 2


def measure(*words) -> tuple[str, float]:
    """Return what a Python command prints, and its peak memory in GB."""
    with subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.PIPE, text=True) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"Failed: {words}")
    return printed, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shared", type=Path, default=SHARED)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--precisions", nargs="+", default=["bfloat16", "float32"])
    args = parser.parse_args()
    row, yardstick = ROWS["cifar100"], require(args.shared / "yardstick.py")

    floors, timings = [], {precision: [] for precision in args.precisions}
    with tempfile.TemporaryDirectory() as scratch:
        cache = rapf.import_features(require(args.shared / "data" / row.file), cache_dir=scratch)
        command = ["-m", "rapf", "run", "--cache", cache, "--runs-dir", scratch, "--device", "cpu", "--json"]
        command += [f"--{name}={value}" for name, value in row.scenario.items()]
        command += [f"--set={name}={value}" for name, value in row.params.items()]
        for _ in range(args.rounds):
            floors.append(float(measure(yardstick)[0]))
            for precision, found in timings.items():
                printed, peak = measure(*command, f"--set=precision={precision}")
                found.append((json.loads(printed)["runs"][0]["seconds"], peak))

    print(f"floor: {statistics.median(floors):.2f} s, the median of {args.rounds} rounds")
    passed = True
    for precision, found in timings.items():
        seconds, peaks = zip(*found, strict=True)
        ratios = [time / floor for time, floor in zip(seconds, floors, strict=True)]
        ratio = statistics.median(ratios)
        print(
            f"{precision}: {statistics.median(seconds):.2f} s, {ratio:.2f} times the floor "
            f"({min(ratios):.2f} to {max(ratios):.2f}), peak memory {max(peaks):.2f} GB"
        )
        passed &= max(peaks) < MOST_GB and (precision != "bfloat16" or ratio <= MOST_TIMES_THE_FLOOR)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
