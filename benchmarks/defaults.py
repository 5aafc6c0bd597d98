"""RAPF with no option, from 1 row a class to all of them, on every shared set whose text is aligned.

It fails if Last is below zero-shot's, if a task goes unlearned, or if with all rows it is more than 0.3 below the
paper's values (with fusion_bias=0.8 under 50 rows a class). With --validation it scores held-out training rows in
place of the test rows, which is how a change of the rule is to be chosen.
"""

import argparse
import logging
import sys

import numpy as np
from sets import SHARED

import rapf

FILES = "dtd-clip-b32", "cars-clip-b32", "imagenet1k-clip-b32"
FILES += "cifar38-clip-b16-layers", "cifar50-clip-b16", "cifar100-clip-b16"
SHOTS = 1, 2, 5, 16, None
TOLERANCE = 0.3


def load(name: str, validation: bool, shots: int | None):
    """Return a cache with at most `shots` training rows a class, chosen at random."""
    with np.load(SHARED / f"data/{name}.npz") as file:
        x, y, test_x, test_y, text = (file[key] for key in ("train_x", "train_y", "test_x", "test_y", "text"))
    random = np.random.default_rng(0)
    by_class = [random.permutation(np.flatnonzero(y == label)) for label in range(len(text))]
    if validation:
        held = np.concatenate([rows[: len(rows) // 4] for rows in by_class])
        test_x, test_y, by_class = x[held], y[held], [rows[len(rows) // 4 :] for rows in by_class]
    kept = np.concatenate([rows[:shots] for rows in by_class])
    return rapf.cache_from_arrays(x[kept], y[kept], test_x, test_y, text=text, aligned=True, dataset=name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=FILES, default=FILES)
    parser.add_argument("--orders", type=int, default=3)
    parser.add_argument("--validation", action="store_true")
    args, passed = parser.parse_args(), True
    logging.getLogger("rapf").setLevel(logging.ERROR)
    print("| Last | Zero-shot | 1 row a class | 2 | 5 | 16 | All rows | All rows, the paper's values |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for name in args.only:
        caches, options = (
            [load(name, args.validation, shots) for shots in SHOTS],
            {"orders": args.orders, "save": False},
        )
        distinct = {cache.sha256: cache for cache in caches}  # a set may have fewer rows than are asked for
        summaries = {sha256: rapf.run(cache, **options) for sha256, cache in distinct.items()}
        runs, cache = [summaries[cache.sha256] for cache in caches], caches[-1]
        preset = "few-rows" if cache.train.counts().mean() < 50 else "paper"
        paper = rapf.run(cache, preset=preset, **options) if runs[-1].runs[0].paper_values else runs[-1]
        zero_shot, lasts = paper.runs[0].zero_shot, [summary.last.mean for summary in (*runs, paper)]
        print(f"| {name} |", " | ".join(f"{last:.1f}" for last in (zero_shot, *lasts)), "|", flush=True)
        faults = [warning for summary in runs for run in summary.runs for warning in run.warnings.values()]
        for fault in faults:
            print(fault, file=sys.stderr)
        passed &= not faults and min(lasts[:-1]) >= zero_shot and lasts[-2] >= lasts[-1] - TOLERANCE
    sys.exit(not passed)


if __name__ == "__main__":
    main()
