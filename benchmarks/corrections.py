"""Teach a classifier a mistake, repair it, and compare it with one that never saw the mistake.

Fails if a repaired model is over 1 point less accurate. Another lesson always follows the mistake, since the last
lesson is taken back exactly. It also counts how often a lesson that harms an old class is warned of.
"""

import argparse
import sys
import tempfile
from copy import copy
from dataclasses import replace

import numpy as np
from sets import WITH_PARAMS, chosen_sets, parse

import rapf
from rapf.incremental.rows import held_out_rows, noisy_labels, ranks_in_class

CLASSES, ROWS_A_CLASS, TOLERANCE = 60, 90, 1.0
HARMED, UNHARMED = 40, 10  # points of recall lost


class Lessons:
    """Two thirds of the classes come first, with 60% of their rows. Their other rows may follow, then the others."""

    def __init__(self, cache, method: str, validation: bool) -> None:
        random = np.random.default_rng(0)
        classes = random.permutation(len(cache.train.ids))[:CLASSES].tolist()
        train, test = cache.train.select(classes), cache.test.select(classes)
        if validation:
            held, every = held_out_rows(train.labels, 0.3, (0,)), range(len(classes))
            train, test = train.select(every, ~held), train.select(every, held)
        self.cache, self.method, self.old = replace(cache, train=train, test=test), method, 2 * len(classes) // 3
        turn = ranks_in_class(train.labels, random) / train.counts().clip(max=ROWS_A_CLASS)[train.labels]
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
        classifier = copy(start) if start else rapf.Classifier(method=self.method)
        for source in sources:
            classifier.learn(source)
        return classifier

    def accuracy(self, classifier) -> float:
        return classifier.evaluate(self.cache).accuracy

    def as_extra_class(self, rows):
        """Return the marked rows as one class that the set lacks. It has the first class's text."""
        source, name = self.source(rows, np.zeros(rows.sum(), np.int64)), {"ids": ("extra",), "names": ("extra",)}
        return replace(source, train=replace(source.train, **name), test=replace(source.test, **name))


def repairs(lessons: Lessons):
    """Yield a mistake, its repair, and the classifiers with the mistake, repaired, and that never saw it."""
    source, taught, labels = lessons.source, lessons.taught, lessons.cache.train.labels
    first, more, last = source(lessons.first), source(lessons.more), source(lessons.last)
    start = taught(first)
    without, with_more = taught(last, start=start), taught(more, last, start=start)
    shifted = source(lessons.more, (labels[lessons.more] + 1) % lessons.old)
    noisy = source(lessons.more, noisy_labels(labels[lessons.more], 0.3, seed=0))
    for mistake, wrong, mistaken in (
        ("A lesson's labels all wrong", shifted, taught(shifted, last, start=start)),
        ("30% of a lesson's labels wrong", noisy, taught(noisy, last, start=start)),
        ("The first lesson's labels all wrong", shifted, taught(shifted, first, last)),
    ):
        forgetting, relabelling = copy(mistaken), copy(mistaken)
        forgetting.forget(wrong)
        yield mistake, "forget", mistaken, forgetting, without
        relabelling.learn(more, relabel=True)
        yield mistake, "--relabel", mistaken, relabelling, with_more

    mistaken = taught(lessons.as_extra_class(lessons.more), last, start=start)
    (repaired := copy(mistaken)).forget(classes="extra")
    yield "A class of other classes' images", "forget --class", mistaken, repaired, without
    twin = lessons.more & (labels == 0)
    mistaken = taught(lessons.as_extra_class(twin), last, start=start)
    (repaired := copy(mistaken)).rename("extra", start.labels[0], merge=True)
    yield (
        "A class taught under two names",
        "rename --merge",
        mistaken,
        repaired,
        taught(source(twin), last, start=start),
    )


def warnings_of(lessons: Lessons):
    """Yield, for each old class in each of four lessons, points of recall that it lost, and whether it was named."""
    labels = lessons.cache.train.labels
    start = lessons.taught(lessons.source(lessons.more))
    before = start.evaluate(lessons.cache).classes
    pairs = lessons.first & (labels < 10)
    twin, swapped = lessons.as_extra_class(lessons.first & (labels == 0)), lessons.source(pairs, labels[pairs] ^ 1)
    for source in twin, swapped, lessons.source(lessons.last), lessons.source(lessons.first):
        classifier = copy(start)
        named = {harm.label for harm in classifier.learn(source).harms or ()}
        for old, new in zip(before, classifier.evaluate(lessons.cache).classes, strict=False):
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
            lessons = Lessons(rapf.load_cache(features.cache(scratch)), args.method, args.validation)
            for mistake, repair, *classifiers in repairs(lessons):
                mistaken, repaired, clean = map(lessons.accuracy, classifiers)
                worst = max(worst, clean - repaired)
                figures = f"{mistaken:.1f} | {repaired:.1f} | {clean:.1f}"
                print(f"| {features.name} | {mistake} | {repair} | {figures} |", flush=True)
            warned += warnings_of(lessons)
    lost, named = np.array(warned).T
    for kind, chosen in (f"{HARMED} points or more", lost >= HARMED), (f"under {UNHARMED}", lost < UNHARMED):
        print(f"Warned of {named[chosen].sum():.0f} of the {chosen.sum()} classes whose recall fell by {kind}.")
    sys.exit(f"A repaired model is {worst:.1f} points less accurate." if worst > TOLERANCE else 0)


if __name__ == "__main__":
    main()
