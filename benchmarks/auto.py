"""Measure the method auto. Fails if a target is missed.

shared: Last and the expected calibration error on each set, over 3 orders.
others: the same on the bundled sample, scikit-learn's digits and any --cache, beside the other incremental methods.
speed:  its time as a fraction of rapf's, on cifar100 or, if that is not among the sets, on each of them.
large:  adding 10 classes to 990, and the size of the model file.
"""

import argparse
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from sets import SETS, chosen_sets, parse, positive, tasks_of

import rapf

RIVALS = ["rapf", "ncm", "gda", "fecam", "ranpac"]
ORDERS, BINS = 3, 15
LEAST_MEAN, MOST_BEHIND, MOST_ERROR, MOST_SECONDS, MOST_MB = 71.0, 1.5, 0.05, 10, 300


def calibration_error(confidence: np.ndarray, right: np.ndarray) -> float:
    """Return the mean gap between confidence and accuracy, over equal bins of confidence weighted by their rows."""
    bins = np.minimum(confidence * BINS, BINS - 1).astype(int)
    return np.abs(np.bincount(bins, confidence - right)).sum() / len(right)


def measure(cache, scenario: dict) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each order's Last, calibration error and mean confidence."""
    train, test, found = cache.train, cache.test, []
    text = None if train.text is None else dict(enumerate(train.text))
    for run in rapf.run(cache, method="ncm", orders=ORDERS, save=False, **scenario).runs:  # for its tasks alone
        estimator = rapf.Estimator("auto", text=text, aligned=train.backbone.aligned)
        for classes in tasks_of(run):
            rows = np.isin(train.labels, classes)
            estimator.partial_fit(train.features[rows], train.labels[rows])
        chances = estimator.predict_proba(test.features)
        right, confidence = estimator.classes_[chances.argmax(axis=1)] == test.labels, chances.max(axis=1)
        found.append((100 * right.mean(), calibration_error(confidence, right), 100 * confidence.mean()))
    return tuple(np.array(found).T)


def shared(args) -> bool:
    sets = chosen_sets(args)
    print("| Set | Last | Range of orders | Best tuned | Calibration error | Mean confidence |")
    compared, passed = [], True
    for features in sets:
        last, error, confidence = measure(rapf.load_cache(features.cache(args.scratch)), features.scenario)
        best = features.recorded.best_tuned
        cells = f"{last.mean():.2f} | {last.min():.2f} to {last.max():.2f} | {best or 'not run'} | {error.mean():.3f}"
        print(f"| {features.name} | {cells} | {confidence.mean():.1f} |", flush=True)
        passed &= error.mean() < MOST_ERROR
        if best:
            compared.append((last.mean(), best))
            passed &= last.mean() >= best - MOST_BEHIND
    if len(compared) == sum(each.recorded.best_tuned is not None for each in SETS.values()):
        ours, tuned = np.mean(compared, axis=0)
        print(f"Mean Last on the {len(compared)} sets that have a tuned figure: {ours:.2f}, against {tuned:.2f}")
        passed &= ours >= LEAST_MEAN
    return passed


def load(args, name: str, **arrays):
    np.savez(args.scratch / f"{name}.npz", **arrays)
    return rapf.load_cache(rapf.import_features(args.scratch / f"{name}.npz", cache_dir=args.scratch))


def digits(args):
    """Return the 8 by 8 pixels of scikit-learn's digits, with every third image as a test row, and no text."""
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    test = np.arange(len(y)) % 3 == 0
    return load(args, "digits", train_x=x[~test], train_y=y[~test], test_x=x[test], test_y=y[test])


def others(args) -> bool:
    print(f"| Last | auto | {' | '.join(RIVALS)} | auto's calibration error |")
    caches = {"sample": rapf.load_cache(cache_dir=args.scratch / "no caches"), "digits": digits(args)}
    caches |= {features.name: rapf.load_cache(features.cache(args.scratch)) for features in args.cache}
    passed = True
    for name, cache in caches.items():
        last, error, _ = measure(cache, {})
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
    sets, passed = chosen_sets(args), True
    for features in [each for each in sets if each.name == "cifar100"] or sets:
        cache = rapf.load_cache(features.cache(args.scratch))
        run = partial(rapf.run, cache, device="cpu", save=False, **features.scenario)
        rounds = [
            (run(method="auto").runs[0].seconds, run(preset="paper", **features.params).runs[0].seconds)
            for _ in range(args.rounds)
        ]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        ratios = [auto / paper for auto, paper in rounds]
        print(
            f"{features.name}: auto {ours:.2f} s, rapf {theirs:.2f} s, a ratio of {statistics.median(ratios):.2f} "
            f"({min(ratios):.2f} to {max(ratios):.2f}) in {args.rounds} rounds"
        )
        passed &= statistics.median(ratios) <= 1
    return passed


def large(args) -> bool:
    """Use random rows of width 512. With 80 a class, every class has all its directions and every fold is run."""
    random, classifier = np.random.default_rng(0), rapf.Classifier(device="cpu")
    for start, stop in (0, 990), (990, 1000):
        classes, centres = np.arange(stop - start), random.standard_normal((stop - start, 512), "f4")
        labels, names = classes.repeat(80), [f"class {number}" for number in range(start, stop)]
        rows = centres[labels] + 5 * random.standard_normal((len(labels), 512), "f4")
        splits = {"train_x": rows, "train_y": labels, "test_x": centres, "test_y": classes}
        cache = load(args, f"from-{start}", text=centres, names=names, **splits)
        began = time.perf_counter()
        classifier.learn(cache)
        seconds = time.perf_counter() - began
        print(f"Adding {stop - start} classes to {start}: {seconds:.2f} s")
    classifier.save(args.scratch / "model.h5")
    size = (args.scratch / "model.h5").stat().st_size / 1e6
    print(f"The model file of 1,000 classes: {size:.1f} MB")
    return seconds < MOST_SECONDS and size < MOST_MB


PARTS = {part.__name__: part for part in (shared, others, speed, large)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=[*PARTS])
    parser.add_argument("--rounds", type=positive, default=5, help="rounds for `speed`")
    args = parse(parser, SETS)
    print(f"{torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as scratch:
        args.scratch = Path(scratch)
        missed = [part for part in args.parts if not PARTS[part](args)]
    sys.exit(f"A target was missed in: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
