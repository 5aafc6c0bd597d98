"""Teach a classifier a mistake, repair it, and compare it with one that never saw the mistake.

Fails if a repaired model is over 1 point less accurate. Another task always follows the mistake, since the last
task is taken back exactly. It also counts how often a task that harms an old class is warned of.
"""

import argparse
import sys
import tempfile
from copy import deepcopy
from dataclasses import replace

import numpy as np
from sets import WITH_PARAMS, chosen_sets, parse, shuffled_ranks, validation_rows

import rapf

CLASSES, ROWS_A_CLASS, TOLERANCE = 60, 90, 1.0
HARMED, UNHARMED = 40, 10  # points of recall lost


class Tasks:
    """Two thirds of the classes come first, with 60% of their rows. Their other rows may follow, then the others."""

    def __init__(self, cache, method: str, validation: bool) -> None:
        random = np.random.default_rng(0)
        classes = random.permutation(len(cache.train.ids))[:CLASSES].tolist()
        train, test = cache.train.select(classes), cache.test.select(classes)
        if validation:
            held, every = validation_rows(train.labels, 0.3), range(len(classes))
            train, test = train.select(every, ~held), train.select(every, held)
        self.cache, self.method, self.old = replace(cache, train=train, test=test), method, 2 * len(classes) // 3
        turn = shuffled_ranks(train.labels, random) / train.counts().clip(max=ROWS_A_CLASS)[train.labels]
        self.first = (train.labels < self.old) & (turn < 0.6)
        self.more = (train.labels < self.old) & (turn >= 0.6) & (turn < 1)
        self.last = (train.labels >= self.old) & (turn < 0.6)

    def source(self, rows, labels=None):
        """Return a cache of the marked rows, with their own labels or with these."""
        train = self.cache.train
        chosen = replace(train, features=train.features[rows], labels=train.labels[rows] if labels is None else labels)
        present = np.unique(chosen.labels).tolist()
        return replace(self.cache, train=chosen.select(present), test=self.cache.test.select(present))

    def taught(self, *sources, start=None):
        classifier = deepcopy(start) if start else rapf.Classifier(method=self.method)
        for source in sources:
            classifier.learn(source)
        return classifier

    def accuracy(self, classifier) -> float:
        return classifier.evaluate(self.cache).accuracy

    def as_extra_class(self, rows):
        """Return the marked rows as one class that the set lacks. It has the first class's text."""
        source, name = self.source(rows, np.zeros(rows.sum(), np.int64)), {"ids": ("extra",), "names": ("extra",)}
        return replace(source, train=replace(source.train, **name), test=replace(source.test, **name))


def mislabelled(labels: np.ndarray, fraction: float) -> np.ndarray:
    """Move this fraction of the rows to other classes. Every class keeps a row."""
    random, shifts = np.random.default_rng([0, *b"noise"]), np.zeros_like(labels)
    rows = random.choice(np.flatnonzero(shuffled_ranks(labels, random)), round(fraction * len(labels)), replace=False)
    shifts[rows] = 1 + random.integers(labels.max(), size=len(rows))
    return (labels + shifts) % (labels.max() + 1)


def repairs(tasks: Tasks):
    """Yield a mistake, its repair, and the classifiers with the mistake, repaired, and that never saw it."""
    source, taught, labels = tasks.source, tasks.taught, tasks.cache.train.labels
    first, more, last = source(tasks.first), source(tasks.more), source(tasks.last)
    start = taught(first)
    without, with_more = taught(last, start=start), taught(more, last, start=start)
    shifted = source(tasks.more, (labels[tasks.more] + 1) % tasks.old)
    noisy = source(tasks.more, mislabelled(labels[tasks.more], 0.3))
    for mistake, wrong, mistaken in (
        ("A task's labels all wrong", shifted, taught(shifted, last, start=start)),
        ("30% of a task's labels wrong", noisy, taught(noisy, last, start=start)),
        ("The first task's labels all wrong", shifted, taught(shifted, first, last)),
    ):
        forgetting, relabelling = deepcopy(mistaken), deepcopy(mistaken)
        forgetting.forget(wrong)
        yield mistake, "forget", mistaken, forgetting, without
        relabelling.learn(more, relabel=True)
        yield mistake, "--relabel", mistaken, relabelling, with_more

    mistaken = taught(tasks.as_extra_class(tasks.more), last, start=start)
    (repaired := deepcopy(mistaken)).forget(classes="extra")
    yield "A class of other classes' images", "forget --class", mistaken, repaired, without
    twin = tasks.more & (labels == 0)
    mistaken = taught(tasks.as_extra_class(twin), last, start=start)
    (repaired := deepcopy(mistaken)).rename("extra", start.labels[0], merge=True)
    yield (
        "A class taught under two names",
        "rename --merge",
        mistaken,
        repaired,
        taught(source(twin), last, start=start),
    )


def warnings_of(tasks: Tasks):
    """Yield, for each old class in each of four tasks, points of recall that it lost, and whether it was named."""
    labels = tasks.cache.train.labels
    start = tasks.taught(tasks.source(tasks.more))
    before = start.evaluate(tasks.cache).classes
    pairs = tasks.first & (labels < 10)
    twin, swapped = tasks.as_extra_class(tasks.first & (labels == 0)), tasks.source(pairs, labels[pairs] ^ 1)
    for source in twin, swapped, tasks.source(tasks.last), tasks.source(tasks.first):
        classifier = deepcopy(start)
        named = {harm.label for harm in classifier.learn(source).harms or ()}
        for old, new in zip(before, classifier.evaluate(tasks.cache).classes, strict=False):
            yield 100 * (old.correct - new.correct) / old.rows, old.label in named


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", default="auto")
    parser.add_argument("--validation", action="store_true", help="score held-out training rows, not test rows")
    args, worst, warned = parse(parser, WITH_PARAMS), 0.0, []
    sets = chosen_sets(args)
    print("| Set | Mistake | Repair | With it | Repaired | Never saw it |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for features in sets:
            tasks = Tasks(rapf.load_cache(features.cache(scratch)), args.method, args.validation)
            for mistake, repair, *classifiers in repairs(tasks):
                mistaken, repaired, clean = map(tasks.accuracy, classifiers)
                worst = max(worst, clean - repaired)
                cells = f"{mistaken:.1f} | {repaired:.1f} | {clean:.1f}"
                print(f"| {features.name} | {mistake} | {repair} | {cells} |", flush=True)
            warned += warnings_of(tasks)
    lost, named = np.array(warned).T
    for kind, chosen in (f"{HARMED} points or more", lost >= HARMED), (f"under {UNHARMED}", lost < UNHARMED):
        print(f"Warned of {named[chosen].sum():.0f} of the {chosen.sum()} classes whose recall fell by {kind}.")
    sys.exit(f"A repaired model is {worst:.1f} points less accurate." if worst > TOLERANCE else 0)


if __name__ == "__main__":
    main()
