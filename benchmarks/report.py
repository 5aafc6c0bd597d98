"""Time `rapf report` over 1,000 made-up runs of CIFAR-100's size. Fails if a format takes 10 s or more.

The runs are a sweep of 330 settings and five ablation rows, so that the page has every kind of figure.
Each time is that of a whole process, imports included.
"""

import argparse
import hashlib
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from sets import positive

MOST_SECONDS = 10
CLASSES, TASKS, TEST_ROWS, PAIRS = 100, 10, 10_000, 1000
DISTANCE_BINS = 100


def made_up(params: dict, order_number: int, validated: bool, random: np.random.Generator) -> dict:
    """Return the fields of a result, as version 1 of its format has them."""

    def correct(rows: int) -> list[list[int]]:
        return [random.binomial(rows, 0.9 - 0.02 * task, task + 1).tolist() for task in range(TASKS)]

    order = np.random.RandomState(1993 + order_number).permutation(CLASSES).tolist()
    labels = np.arange(TEST_ROWS) % CLASSES
    pairs = np.sort(random.integers(CLASSES, size=(PAIRS, 2))) if params["pairs"] == "text" else []
    return {
        "method": "rapf",
        "method_version": 1,
        "params": {"alpha": 0.55, "fusion_bias": 0.6, "lr": 1e-3, "fusion": "svd", **params},
        "preset": None,
        "seed": 0,
        "base": 0,
        "increment": CLASSES // TASKS,
        "order": order,
        "cache": {"path": "made-up.h5", "sha256": "0" * 64, "dataset": "made-up", "backbone": {"model": "none"}},
        "device": "cpu",
        "versions": {},
        "seconds": random.uniform(8, 12),
        "test_rows": [TEST_ROWS // TASKS] * TASKS,
        "correct": correct(TEST_ROWS // TASKS),
        "tasks": [{"pairs": PAIRS // TASKS, "loss": random.random()} for _ in range(TASKS)],
        "warnings": {},
        "names": tuple(f"class {number}" for number in range(CLASSES)),
        "labels": labels.tolist(),
        "predictions": np.where(random.random(TEST_ROWS) < 0.7, labels, random.permutation(labels)).tolist(),
        "validation": {"fraction": 0.1, "rows": [500] * TASKS, "correct": correct(500)} if validated else None,
        "trained_weights": 512 * 512,
        "neighbours": [(order[old], order[new], round(random.uniform(0.3, 0.55), 4)) for old, new in pairs],
        "text_distances": np.histogram(random.normal(0.7, 0.1, 4500), DISTANCE_BINS, (0, 2))[0].tolist(),
    }


def runs() -> Iterator[dict]:
    random = np.random.default_rng(0)
    alphas, biases = [*(n / 100 for n in range(30, 80, 5)), "auto"], [n / 10 for n in range(1, 11)]
    for alpha, bias, lr, order in itertools.product(alphas, biases, [1e-4, 1e-3, 1e-2], range(3)):
        yield made_up({"pairs": "text", "alpha": alpha, "fusion_bias": bias, "lr": lr}, order, True, random)
    rows = [("none", "none"), ("random", "none"), ("text", "none"), ("text", "plain"), ("text", "svd")]
    for (pairs, fusion), order in itertools.product(rows, range(2)):
        yield made_up({"pairs": pairs, "fusion": fusion}, order, False, random)


def save(result: dict, path: Path) -> Path:
    content = json.dumps(result, sort_keys=True)
    checksum = hashlib.sha256(content.encode()).hexdigest()
    path.write_text(f'{{"format": "rapf-result", "format_version": 1, "sha256": "{checksum}", "result": {content}}}')
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--endings", nargs="+", default=["html", "tex", "md", "csv"])
    args = parser.parse_args()

    medians = []
    with tempfile.TemporaryDirectory() as scratch:
        files = [save(run, Path(scratch, f"{number}.json")) for number, run in enumerate(runs())]
        print(f"{len(files):,} runs, {sum(file.stat().st_size for file in files) / 1e6:.0f} MB")
        for ending in args.endings:
            out, seconds = Path(scratch, f"report.{ending}"), []
            for _ in range(args.rounds):
                start = time.perf_counter()
                command = [sys.executable, "-m", "rapf", "report", scratch, "--out", out]
                subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
                seconds.append(time.perf_counter() - start)
            medians.append(statistics.median(seconds))
            spread = f"{min(seconds):.1f} to {max(seconds):.1f}"
            print(f".{ending}: {medians[-1]:.1f} s ({spread}), {out.stat().st_size / 1e6:.2f} MB")
    sys.exit(max(medians) >= MOST_SECONDS)


if __name__ == "__main__":
    main()
