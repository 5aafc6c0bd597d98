"""Run a made-up cache of ImageNet-1K's shape, and one with a tenth of its classes. Fails past a limit.

Both have ten tasks and 1,280 rows a class, so they are B0 Inc100 and B0 Inc10.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from settings import measure, parse, require
from synthetic import WIDTH, write_synthetic

ROWS, TASKS, BATCH = 1280, 10, 128
MOST_GB = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--dtype", default="float16", choices=["float16", "float32"])
    args, found = parse(parser), []
    for classes in 100, 1000:
        with tempfile.TemporaryDirectory() as scratch:
            cache = write_synthetic(Path(scratch, "made-up.h5"), classes, ROWS, args.dtype)
            shape = f"--steps={classes * ROWS // TASKS // BATCH}", f"--batch={BATCH}", f"--image-width={WIDTH}"
            floor = float(measure(require(args.shared / "yardstick.py"), f"--epochs={args.epochs}", *shape)[0])
            options = f"--increment={classes // TASKS}", f"--set=epochs={args.epochs}", "--device=cpu", "--json"
            printed, peak = measure("-m", "rapf", "run", "--cache", cache, "--runs-dir", scratch, *options)
        seconds = json.loads(printed)["runs"][0]["seconds"]
        found.append((seconds / floor, peak))
        print(
            f"{classes * ROWS:,} rows: {seconds:.1f} s, {1e6 * seconds / classes / ROWS:.0f} µs a row, "
            f"{seconds / floor:.2f} times the floor of {floor:.1f} s, peak memory {peak:.2f} GB",
            flush=True,
        )
    (small, _), (large, peak) = found
    sys.exit(peak >= MOST_GB or large > small)


if __name__ == "__main__":
    main()
