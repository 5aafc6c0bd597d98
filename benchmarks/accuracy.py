"""Compare Avg and Last, as means of 3 seeds on order 0, with other loops. Fails if one is over 1.0 apart.

A set is compared with the figures of the authors' loop, where it has them. The bundled sample is compared with the
slow autograd loop of tests/reference.py, and with --reference so is every other set that lacks such figures.
"""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from sets import CIFAR_PARAMS, WITH_PARAMS, Set, chosen_sets, parse, tasks_of

import rapf

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import reference

SEEDS = range(3)
TOLERANCE = 1.0
SAMPLE_PARAMS = CIFAR_PARAMS | {"alpha": 0.72, "batch_size": 32, "replay": 640, "shrinkage": "on"}


def mean_scores(cache, features: Set, **options) -> np.ndarray:
    runs = [rapf.run(cache, seed=seed, save=False, **features.scenario, **options).runs[0] for seed in SEEDS]
    return np.mean([(run.avg, run.last) for run in runs], axis=0)


def reference_scores(cache, features: Set) -> tuple[float, float]:
    tasks = tasks_of(rapf.run(cache, method="ncm", save=False, **features.scenario).runs[0])
    accuracy = np.array([reference.run(cache, tasks, seed, **features.params) for seed in SEEDS])
    return accuracy.mean(), accuracy[:, -1].mean()


def compare(features: Set, scratch: str, use_reference: bool) -> bool:
    cache, other = rapf.load_cache(features.cache(scratch)), features.recorded.authors
    if other is None and use_reference:
        other = reference_scores(cache, features)
    same = mean_scores(cache, features, preset="paper", **features.params)
    unasked, bare = (mean_scores(cache, features, preset=preset, **features.alpha) for preset in (None, "paper"))
    cells = ("not run" if pair is None else "{:.2f} / {:.2f}".format(*pair) for pair in (other, same, unasked, bare))
    print(f"| {features.name} | {' | '.join(cells)} |", flush=True)
    return other is None or (np.abs(same - other).max() <= TOLERANCE and unasked[1] >= other[1] - TOLERANCE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reference", action="store_true", help="run the slow loop on sets without the authors'")
    args = parse(parser, WITH_PARAMS)
    sets = chosen_sets(args)
    print("| Avg / Last | Other loop | rapf, same settings | rapf, alpha alone | and `--preset paper` |")
    with tempfile.TemporaryDirectory() as scratch:
        bundled = rapf.load_cache(cache_dir=scratch).path  # the folder has no cache yet
        sample = Set("sample", bundled, scenario={"base": 0, "increment": 2}, params=SAMPLE_PARAMS)
        passed = compare(sample, scratch, use_reference=True)
        for features in sets:
            passed &= compare(replace(features, params=features.params or CIFAR_PARAMS), scratch, args.reference)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
