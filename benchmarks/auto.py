"""Measure the method auto. Fails if a target is missed.

shared: Last and the expected calibration error on the four shared sets, over 3 orders.
others: the same on the bundled sample, scikit-learn's digits and any --cache, beside the other incremental methods.
speed:  its time on cifar100 as a share of rapf's.
large:  adding 10 classes to 990, and the size of the state.
"""

import argparse
import logging
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from settings import ROWS, SHARED, require

import rapf
from rapf.cache.catalog import SAMPLE
from rapf.cache.embeddings import Backbone, Embeddings
from rapf.incremental.auto.method import Auto
from rapf.incremental.scenario import Scenario, seeded_order, task_sizes

# The file, the base and increment, and the best Last of an incremental method whose settings were tuned on test rows.
SETS = {
    "cars": ("cars-clip-b32.npz", (0, 14), 79.1),
    "dtd": ("dtd-clip-b32.npz", (7, 10), 70.3),
    "imagenet1k": ("imagenet1k-clip-b32.npz", (0, 100), 65.5),
    "cifar100": ("cifar100-dinov2.npz", (0, 10), 72.6),
}
RIVALS = ["rapf", "ncm", "gda", "fecam", "ranpac"]
ORDERS, BINS = 3, 15
LEAST_MEAN, MOST_BEHIND, MOST_ERROR, MOST_SECONDS, MOST_MB = 71.0, 1.5, 0.05, 10, 300


def calibration_error(confidence: np.ndarray, right: np.ndarray) -> float:
    """Return the mean gap between confidence and accuracy, over equal bins of confidence weighted by their rows."""
    bins = np.minimum(confidence * BINS, BINS - 1).astype(int)
    return np.abs(np.bincount(bins, confidence - right)).sum() / len(right)


def measure(cache, sizes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each order's Last, calibration error and mean confidence."""
    found = []
    for number in range(ORDERS):
        learner, order = Auto(), seeded_order(len(cache.train.ids), number)
        for classes in Scenario(*sizes, order).tasks():
            learner.learn(cache.train.select(classes))
        chances = (learner.logit_scale * learner.scores(cache.test.features)).softmax(dim=1).numpy()
        right, confidence = np.array(order)[chances.argmax(axis=1)] == cache.test.labels, chances.max(axis=1)
        found.append((100 * right.mean(), calibration_error(confidence, right), 100 * confidence.mean()))
    return tuple(np.array(found).T)


def shared_cache(args, name: str):
    return args.load(require(args.shared / "data" / SETS[name][0]))


def shared(args) -> bool:
    print("| Set | Last | Range of orders | Best tuned | Calibration error | Mean confidence |")
    lasts, passed = [], True
    for name, (_, sizes, best) in SETS.items():
        last, error, confidence = measure(shared_cache(args, name), sizes)
        cells = f"{last.mean():.2f} | {last.min():.2f} to {last.max():.2f} | {best} | {error.mean():.3f}"
        print(f"| {name} | {cells} | {confidence.mean():.1f} |", flush=True)
        lasts.append(last.mean())
        passed &= last.mean() >= best - MOST_BEHIND and error.mean() < MOST_ERROR
    print(f"Mean Last: {np.mean(lasts):.2f}")
    return passed and np.mean(lasts) >= LEAST_MEAN


def digits(args):
    """Return the 8 by 8 pixels of scikit-learn's digits, with every third image as a test row, and no text."""
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    test, file = np.arange(len(y)) % 3 == 0, args.scratch / "digits.npz"
    np.savez(file, train_x=x[~test], train_y=y[~test], test_x=x[test], test_y=y[test], names=list("0123456789"))
    return args.load(file)


def others(args) -> bool:
    print(f"| Last | auto | {' | '.join(RIVALS)} | auto's calibration error |")
    caches = {"sample": rapf.load_cache(SAMPLE), "digits": digits(args)}
    passed = True
    for name, cache in (caches | {path.stem: rapf.load_cache(path) for path in args.cache}).items():
        last, error, _ = measure(cache, task_sizes(len(cache.train.ids), None, None))
        rivals = {
            method: rapf.run(cache, method=method, orders=ORDERS, device="cpu", save=False).last.mean
            for method in RIVALS
            if method != "rapf" or cache.train.text is not None
        }
        cells = " | ".join(f"{rivals[method]:.2f}" if method in rivals else "needs text" for method in RIVALS)
        print(f"| {name} | {last.mean():.2f} | {cells} | {error.mean():.3f} |", flush=True)
        passed &= last.mean() >= max(rivals.values()) - MOST_BEHIND
    return passed


def speed(args) -> bool:
    row = ROWS["cifar100"]
    run = partial(rapf.run, shared_cache(args, "cifar100"), device="cpu", save=False, **row.scenario)
    rounds = [(run(method="auto").runs[0].seconds, run(**row.params).runs[0].seconds) for _ in range(args.rounds)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    ratios = [auto / paper for auto, paper in rounds]
    print(
        f"cifar100: auto {ours:.2f} s, rapf {theirs:.2f} s, a ratio of {statistics.median(ratios):.2f} "
        f"({min(ratios):.2f} to {max(ratios):.2f}) in {args.rounds} rounds"
    )
    return statistics.median(ratios) <= 1


def large(args) -> bool:
    """Use random rows of width 512. With 80 a class, every class has all its directions and every fold is run."""
    random, learner = np.random.default_rng(0), Auto()
    for start, stop in (0, 990), (990, 1000):
        ids, centres = tuple(map(str, range(start, stop))), random.standard_normal((stop - start, 512), "f4")
        labels = np.arange(len(ids)).repeat(80)
        rows = centres[labels] + 5 * random.standard_normal((len(labels), 512), "f4")
        began = time.perf_counter()
        learner.learn(Embeddings(rows, labels, ids, ids, centres, Backbone("random", aligned=True)))
        seconds = time.perf_counter() - began
        print(f"Adding {stop - start} classes to {start}: {seconds:.2f} s")
    size = sum(tensor.nbytes for tensor in learner.state().values()) / 1e6
    print(f"The state of 1,000 classes: {size:.1f} MB")
    return seconds < MOST_SECONDS and size < MOST_MB


PARTS = {part.__name__: part for part in (shared, others, speed, large)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shared", type=Path, default=SHARED)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=[*PARTS])
    parser.add_argument("--cache", type=Path, action="append", default=[], help="another set for `others`")
    parser.add_argument("--rounds", type=int, default=5, help="rounds for `speed`")
    args = parser.parse_args()
    logging.getLogger("rapf").setLevel(logging.ERROR)
    print(f"{torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as scratch:
        args.scratch = Path(scratch)
        args.load = lambda file: rapf.load_cache(rapf.import_features(file, cache_dir=scratch))
        missed = [part for part in args.parts if not PARTS[part](args)]
    sys.exit(f"A target was missed in: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
