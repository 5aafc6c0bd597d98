"""Time RAPF against the arithmetic floor, and take its peak memory. Fails if a limit is passed.

Each round runs `rapf run` in each precision that the CPU has, and then floor.py, each in a process of its own. Several
orders go side by side, so theirs is the time of the whole command, start-up included, divided among them.
Float32's limits are of the floor by rapf's own product routine, so that they mean the same on every CPU.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from commands import flags, measure
from sets import Set, chosen_sets, parse, positive

FLOOR = Path(__file__).with_name("floor.py")
MOST_TIMES_THE_FLOOR = {"bfloat16": 1.2, "float32": 2.0}
MOST_TIMES_THE_FLOOR_ALONE = {"bfloat16": 1.5, "float32": 2.5}
MOST_GB = 2


def time_set(features: Set, scratch: str, orders: int, rounds: int) -> bool:
    words = ["-m", "rapf", "run", "--cache", features.cache(scratch), "--runs-dir", scratch, "--device=cpu", "--json"]
    words += flags(features.scenario | {"orders": orders, "preset": "paper"}, features.params)
    floors, by_matmul, timings = [], [], defaultdict(list)
    for _ in range(rounds):
        for asked in "auto", "float32":
            start = time.perf_counter()
            printed, peak = measure(*words, f"--set=precision={asked}")
            summary, whole = json.loads(printed), time.perf_counter() - start
            precision = summary["params"]["precision"]
            timings[precision].append((whole / orders if orders > 1 else summary["runs"][0]["seconds"], peak))
            if precision == "float32":
                break
        floors.append(float(measure(FLOOR, summary["files"][0], "--as-rapf")[0]))
        by_matmul.append(float(measure(FLOOR, summary["files"][0])[0]))

    print(
        f"{features.name}: the floor is {statistics.median(floors):.2f} s by rapf's products and "
        f"{statistics.median(by_matmul):.2f} s by torch.matmul, as medians of {rounds} rounds"
    )
    passed = True
    for precision, found in timings.items():
        seconds, peaks = zip(*found, strict=True)
        ratios, of_matmul = np.divide(seconds, floors), np.divide(seconds, by_matmul)
        limit = (MOST_TIMES_THE_FLOOR if orders > 1 else MOST_TIMES_THE_FLOOR_ALONE)[precision]
        print(
            f"{precision}: {statistics.median(seconds):.2f} s an order, {np.median(ratios):.2f} times the first floor "
            f"({ratios.min():.2f} to {ratios.max():.2f}) and {np.median(of_matmul):.2f} times the second; "
            f"the limit is {limit}; largest process {max(peaks):.2f} GB"
        )
        passed &= max(peaks) < MOST_GB and np.median(ratios if precision == "float32" else of_matmul) <= limit
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--orders", type=positive, default=4)
    parser.add_argument("--rounds", type=positive, default=5)
    args, passed = parse(parser, ["cifar100"]), True
    with tempfile.TemporaryDirectory() as scratch:
        for features in chosen_sets(args):
            passed &= time_set(features, scratch, args.orders, args.rounds)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
