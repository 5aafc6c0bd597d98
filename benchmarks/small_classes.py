"""Measure classes of few rows, and the rejection of unknown ones. Fails if a target is missed.

small:   25 large classes and then 5 of few rows, without text: the mean recall of all, and of the 5.
text:    the same with aligned text, and with the 5 added by name alone.
equal:   auto's Last and calibration error with all rows, beside its Last in 0.1.
shots:   1, 2 or 5 rows for every class, beside zero-shot: the accuracy after the first task and after the last.
tail:    long-tailed sets, beside zero-shot: Last, and the accuracy on the third of the classes with the fewest rows.
unknown: 30 known classes against the others: the AUROC of familiarity, and what --reject 0.05 turns away.
named:   what it turns away with 25 classes, and after 5 more are added by name or with images.
"""

import argparse
import sys
import tempfile
import warnings
from dataclasses import replace
from itertools import product

import numpy as np
from auto import MOST_ERROR, ORDERS, measure
from sets import SETS, chosen_sets, parse, positive, shuffled_ranks, tasks_of, validation_rows
from sklearn.metrics import roc_auc_score

import rapf

METHODS = ["auto", "gda"]
LARGE, CLASSES = 25, 30
LEAST_RECALLS = {("cifar100", 1): (73.5, 42), ("cifar100", 3): (77, 57), ("cars", 1): (89, 70), ("cars", 3): (92, 83)}
FIRST_LAST = {"cars": 80.43, "dtd": 70.30, "imagenet1k": 65.71, "cifar100": 71.94}
MOST_FALL, MOST_BELOW_ZERO_SHOT = 0.2, 1
LEAST_AUROC, AUROC_SETS = 0.81, {"cifar100", "cars"}
REJECT, REJECTED_KNOWN = 0.05, (2, 10)


class Draw:
    """Thirty random classes of a cache, with up to 200 training rows each, or 20 where classes are smaller."""

    def __init__(self, cache, seed: int, with_text: bool = False):
        random = np.random.default_rng(seed)
        self.classes = random.permutation(len(cache.train.ids))[:CLASSES]
        self.ranks = shuffled_ranks(cache.train.labels, random)
        self.most_rows = 200 if cache.train.counts().min() >= 200 else 20
        self.train, self.test = cache.train if with_text else replace(cache.train, text=None), cache.test

    def teach(self, classifier, classes, rows: int) -> None:
        part, names = self.train.select(classes, self.ranks < rows), [f"class {c}" for c in classes]
        if not rows:
            classifier.learn(classes=dict(zip(names, part.text, strict=True)))
            return
        test, text = self.test.select(classes), {} if part.text is None else {"text": part.text, "aligned": True}
        arrays = part.features, part.labels, test.features, test.labels
        classifier.learn(rapf.cache_from_arrays(*arrays, names=names, **text))

    def classifier(self, method: str, small_rows: int):
        classifier = rapf.Classifier(method=method, device="cpu")
        self.teach(classifier, self.classes[:LARGE], self.most_rows)
        self.teach(classifier, self.classes[LARGE:], small_rows)
        return classifier

    def recalls(self, method: str, small_rows: int) -> tuple[float, float]:
        """Return the mean recall of all the classes, and of the small ones."""
        test = self.test.select(self.classes)
        answers = np.array([p.label for p in self.classifier(method, small_rows).predict(test.features)])
        each = [100 * np.mean(answers[test.labels == n] == f"class {c}") for n, c in enumerate(self.classes)]
        return np.mean(each), np.mean(each[LARGE:])

    def rejections(self, method: str) -> list[list[float]]:
        """Return the % rejected of old, added and unknown classes: before the 5 are added, by name, and with rows."""
        old, added, labels = self.classes[:LARGE], self.classes[LARGE:], self.test.labels
        groups = np.isin(labels, old), np.isin(labels, added), ~np.isin(labels, self.classes)
        classifier = rapf.Classifier(method=method, device="cpu")

        def percentages() -> list[float]:
            rejected = np.array([p.rejected for p in classifier.predict(self.test.features, reject=REJECT)])
            return [100 * rejected[group].mean() for group in groups]

        self.teach(classifier, old, self.most_rows)
        found = [percentages()]
        for rows in 0, self.most_rows:
            self.teach(classifier, added, rows)
            found.append(percentages())
            classifier.undo()
        return found


def row(*cells) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def pair(numbers) -> str:
    return " / ".join(f"{number:.1f}" for number in numbers)


def drawable(args, with_text: bool = False) -> dict:
    """Return the caches that have classes to spare, and rows enough for large ones."""
    return {
        name: cache
        for name, (_, cache) in args.caches.items()
        if len(cache.train.ids) > CLASSES and np.median(cache.train.counts()) >= 20
        if cache.train.backbone.aligned or not with_text
    }


def small(args) -> bool:
    row("Set", "Rows", *METHODS, "Target for auto")
    passed = True
    for name, cache in drawable(args).items():
        for rows in 1, 3:
            found = {m: np.mean([Draw(cache, seed).recalls(m, rows) for seed in args.seeds], axis=0) for m in METHODS}
            target = LEAST_RECALLS.get((name, rows), ())
            row(name, rows, *map(pair, found.values()), pair(target))
            passed &= not target or bool((found["auto"] >= target).all())
    return passed


def text(args) -> bool:
    row("Set", "Rows", *METHODS, "zero-shot")
    for name, cache in drawable(args, with_text=True).items():
        draws = [Draw(cache, seed, with_text=True) for seed in args.seeds]
        for rows in 0, 1, 3:
            found = (np.mean([draw.recalls(m, rows) for draw in draws], axis=0) for m in (*METHODS, "zero-shot"))
            row(name, rows, *map(pair, found))
    return True


def equal(args) -> bool:
    row("Set", "Last", "In 0.1", "Calibration error")
    passed = True
    for name, (features, cache) in args.caches.items():
        last, error, _ = map(np.mean, measure(cache, features.scenario))
        before = FIRST_LAST.get(name) if features.recorded.last else None
        row(name, f"{last:.2f}", before or "not recorded", f"{error:.3f}")
        passed &= error < MOST_ERROR and last >= (before or 0) - MOST_FALL
    return passed


def aligned(args) -> dict:
    return {name: both for name, both in args.caches.items() if both[1].train.backbone.aligned}


def few_shot_accuracies(cache, method: str, tasks: list[list[int]], kept) -> list[float]:
    """Learn the `kept` training rows, and return the accuracy after the first task and after the last."""
    train, test, found = cache.train, cache.test, []
    estimator = rapf.Estimator(method, text=dict(enumerate(train.text)), aligned=True)
    for number, classes in enumerate(tasks):
        rows = kept & np.isin(train.labels, classes)
        estimator.partial_fit(train.features[rows], train.labels[rows])
        if number in (0, len(tasks) - 1):
            scored = np.isin(test.labels, estimator.classes_)
            found.append(100 * estimator.score(test.features[scored], test.labels[scored]))
    return [found[0], found[-1]]


def shots(args) -> bool:
    row("Set", "Rows", *METHODS, "zero-shot", "auto less zero-shot, in the worst order")
    passed = True
    for name, (features, cache) in aligned(args).items():
        runs = rapf.run(cache, method="zero-shot", orders=ORDERS, save=False, **features.scenario).runs
        draws = [(tasks_of(run), shuffled_ranks(cache.train.labels, np.random.default_rng(run.order))) for run in runs]
        for rows in 1, 2, 5:
            found = {
                method: np.array([few_shot_accuracies(cache, method, tasks, ranks < rows) for tasks, ranks in draws])
                for method in (*METHODS, "zero-shot")
            }
            worst = (found["auto"] - found["zero-shot"]).min(axis=0)
            row(name, rows, *(pair(each.mean(axis=0)) for each in found.values()), pair(worst))
            passed &= bool(worst.min() >= -MOST_BELOW_ZERO_SHOT)
    return passed


def tail(args) -> bool:
    row("Set", *METHODS, "zero-shot")
    for name, (features, cache) in aligned(args).items():
        options, cells = features.scenario | {"imbalance": 100, "orders": ORDERS, "device": "cpu", "save": False}, []
        for method in *METHODS, "zero-shot":
            runs = rapf.run(cache, method=method, **options).runs
            cells.append(pair(np.mean([(run.last, run.group_accuracy["tail"]) for run in runs], axis=0)))
        row(name, *cells)
    return True


def unknown(args) -> bool:
    row("Set", "Method", "AUROC", "Known rejected, % (range of draws)", "Unknown rejected, %")
    aurocs, passed = {}, True
    for (name, cache), method in product(drawable(args).items(), ["auto", "ncm"]):
        found = []
        for draw in (Draw(cache, seed) for seed in args.seeds):
            predictions = draw.classifier(method, draw.most_rows).predict(cache.test.features, reject=REJECT)
            is_known = np.isin(cache.test.labels, draw.classes)
            rejected = np.array([100 * (p.label is None) for p in predictions])
            auroc = roc_auc_score(is_known, [p.familiarity for p in predictions])
            found.append((auroc, rejected[is_known].mean(), rejected[~is_known].mean()))
        auroc, known, others = np.array(found).T
        spread = f"{known.mean():.1f} ({known.min():.1f} to {known.max():.1f})"
        row(name, method, f"{auroc.mean():.3f}", spread, f"{others.mean():.1f}")
        passed &= REJECTED_KNOWN[0] <= known.mean() <= REJECTED_KNOWN[1]
        if method == "auto" and name in AUROC_SETS:
            aurocs[name] = auroc.mean()
    return passed and (aurocs.keys() != AUROC_SETS or np.mean([*aurocs.values()]) >= LEAST_AUROC)


def named(args) -> bool:
    row("Set", "Method", "Before: % of old / added / unknown", "By name", "With images")
    passed = True
    for (name, cache), method in product(drawable(args, with_text=True).items(), ["auto", "zero-shot"]):
        found = [Draw(cache, seed, with_text=True).rejections(method) for seed in args.seeds]
        before, by_name, with_images = np.mean(found, axis=0)
        row(name, method, *map(pair, (before, by_name, with_images)))
        passed &= bool(by_name[2] >= with_images[2])
    return passed


def on_validation_rows(cache):
    """Return a cache in which a fifth of each class's training rows takes the place of the test rows."""
    train = cache.train
    held, classes = validation_rows(train.labels, 0.2), range(len(train.ids))
    return replace(cache, train=train.select(classes, ~held), test=train.select(classes, held))


PARTS = {part.__name__: part for part in (small, text, equal, shots, tail, unknown, named)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=[*PARTS])
    parser.add_argument("--draws", type=positive, default=5, help="of classes and rows, for the parts that draw them")
    parser.add_argument("--validation", action="store_true", help="score held-out training rows, to tune a rule on")
    args = parse(parser, SETS)
    args.seeds = range(args.draws)
    warnings.filterwarnings("ignore", "The number of unique classes")  # scikit-learn doubts one row a class
    with tempfile.TemporaryDirectory() as scratch:
        args.caches = {each.name: (each, rapf.load_cache(each.cache(scratch))) for each in chosen_sets(args)}
    if args.validation:
        args.caches = {name: (each, on_validation_rows(cache)) for name, (each, cache) in args.caches.items()}
    missed = [part for part in args.parts if not PARTS[part](args)]
    sys.exit(f"A target was missed in: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
