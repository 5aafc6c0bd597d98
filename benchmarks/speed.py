"""Time the cifar100 row against the arithmetic floor, and take its peak memory. Fails if a limit is passed.

Each round measures the floor and then `rapf run` in each precision that the CPU has, each in a process of its own.
"""

import argparse
import json
import statistics
import sys
import tempfile

import torch
from settings import ROWS, measure, parse, require, shared_cache

from rapf.devices import has_bfloat16

MOST_TIMES_THE_FLOOR = {"bfloat16": 1.5, "float32": 2.5}
MOST_GB = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    args = parse(parser)
    precisions = ["bfloat16", "float32"] if has_bfloat16(torch.device("cpu")) else ["float32"]
    row, yardstick = ROWS["cifar100"], require(args.shared / "yardstick.py")

    floors, timings = [], {precision: [] for precision in precisions}
    with tempfile.TemporaryDirectory() as scratch:
        cache = shared_cache(args, "cifar100", scratch)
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
        passed &= max(peaks) < MOST_GB and ratio <= MOST_TIMES_THE_FLOOR[precision]
    sys.exit(not passed)


if __name__ == "__main__":
    main()
