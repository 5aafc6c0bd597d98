"""Compare Avg and Last, as means of 3 seeds on order 0, with other loops. Fails if one is over 1.0 apart.

The shared sets are compared with the figures of the authors' loop. The bundled sample, for which there are
none, is compared with the slow autograd loop of tests/reference.py.
"""

import argparse
import logging
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from settings import ROWS, SHARED, Row, require

import rapf
from rapf.cache.catalog import SAMPLE
from rapf.incremental.scenario import Scenario, seeded_order

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import reference

SEEDS = range(3)
TOLERANCE = 1.0


def mean_scores(cache, row: Row, **options) -> np.ndarray:
    runs = [rapf.run(cache, seed=seed, save=False, **row.scenario, **options).runs[0] for seed in SEEDS]
    return np.mean([(run.avg, run.last) for run in runs], axis=0)


def compare(name: str, cache, row: Row) -> bool:
    same = mean_scores(cache, row, **row.params)
    unasked, bare = (mean_scores(cache, row, alpha=row.params["alpha"], preset=preset) for preset in (None, "none"))
    cells = (f"{avg:.2f} / {last:.2f}" for avg, last in ((row.avg, row.last), same, unasked, bare))
    print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return np.abs(same - (row.avg, row.last)).max() <= TOLERANCE and unasked[1] >= row.last - TOLERANCE


def sample_row(cache) -> Row:
    row = replace(ROWS["cifar100"], scenario={"base": 0, "increment": 2})
    params = row.params | {"alpha": 0.72, "batch_size": 32, "replay": 640, "shrinkage": "on"}
    tasks = Scenario(**row.scenario, order=seeded_order(10, 0)).tasks()
    accuracy = np.array([reference.run(cache, tasks, seed, **params) for seed in SEEDS])
    return replace(row, params=params, avg=accuracy.mean(), last=accuracy[:, -1].mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shared", type=Path, default=SHARED)
    args = parser.parse_args()
    logging.getLogger("rapf").setLevel(logging.ERROR)
    print("| Avg / Last | Other loop | rapf, same settings | rapf, alpha alone | and `--preset none` |")
    sample = rapf.load_cache(SAMPLE)
    passed = compare("sample", sample, sample_row(sample))
    with tempfile.TemporaryDirectory() as scratch:
        for name, row in ROWS.items():
            cache = rapf.import_features(require(args.shared / "data" / row.file), cache_dir=scratch)
            passed &= compare(name, rapf.load_cache(cache), row)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
