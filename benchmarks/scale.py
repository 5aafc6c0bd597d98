"""Run a made-up cache of ImageNet-1K's shape, and two of a tenth of its size. Fails past a limit.

One tenth has fewer classes, and the other fewer rows a class. All have ten tasks.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from commands import measure
from sets import positive
from synthetic import write_synthetic

SHAPES = (100, 1280), (1000, 128), (1000, 1280)  # classes, and rows a class
FLOOR = Path(__file__).with_name("floor.py")
TASKS = 10
MOST_GB = {"float16": 3.0, "float32": 3.5}  # by the cache's type


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=positive, default=15)
    parser.add_argument("--dtype", default="float16", choices=MOST_GB)
    parser.add_argument("--largest", action="store_true", help="leave out the two of a tenth of the size")
    args, found = parser.parse_args(), []
    for classes, rows in SHAPES[-1:] if args.largest else SHAPES:
        with tempfile.TemporaryDirectory() as scratch:
            cache = write_synthetic(Path(scratch, "made-up.h5"), classes, rows, args.dtype)
            options = f"--increment={classes // TASKS}", f"--set=epochs={args.epochs}", "--preset=paper"
            options += "--device=cpu", "--json"
            printed, peak = measure("-m", "rapf", "run", "--cache", cache, "--runs-dir", scratch, *options)
            summary = json.loads(printed)
            floor = float(measure(FLOOR, summary["files"][0])[0])
        seconds = summary["runs"][0]["seconds"]
        found.append((seconds / floor, peak))
        print(
            f"{classes:,} classes of {rows:,} rows: {seconds:.1f} s, {1e6 * seconds / classes / rows:.0f} µs a row, "
            f"{seconds / floor:.2f} times the floor of {floor:.1f} s, peak memory {peak:.2f} GB",
            flush=True,
        )
    *tenths, (large, peak) = found
    sys.exit(peak > MOST_GB[args.dtype] or any(large > small for small, _ in tenths))


if __name__ == "__main__":
    main()
