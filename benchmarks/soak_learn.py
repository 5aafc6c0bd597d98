"""Kill `rapf learn` at random moments, and flip bits in a model. Fails unless the old or the new model is left whole.

Half the kills fall anywhere in the command, and half just after it starts to write. Needs a system with fork.
"""

import argparse
import multiprocessing
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

import rapf
import rapf.classifier.engine  # imported before forking, so that kills fall in the work and not in the imports
from rapf.classifier.model import read_model

WIDTH = 512


def make_cache(folder: Path, seed: int, classes: int, width: int) -> Path:
    draw, labels = np.random.default_rng(seed), np.repeat(np.arange(classes), 10)
    centres = draw.normal(size=(classes, width))
    train, test = (centres[labels] + draw.normal(size=(len(labels), width)) for _ in range(2))
    names = [f"class {seed}-{c}" for c in range(classes)]
    np.savez(folder / "x.npz", train_x=train, train_y=labels, test_x=test, test_y=labels, names=names, text=centres)
    return rapf.import_features(folder / "x.npz", cache_dir=folder)


def start(model: Path, cache: Path) -> multiprocessing.Process:
    process = multiprocessing.get_context("fork").Process(target=rapf.learn, args=(model, cache))
    process.start()
    return process


def contents(model: Path) -> object:
    """Verify the model, and return all that it has learned."""
    header = read_model(model).header
    return header.classes, header.arrays


def kills(folder: Path, count: int) -> bool:
    model, first, second = folder / "m.h5", make_cache(folder, 0, 30, WIDTH), make_cache(folder, 1, 10, WIDTH)
    start(model, first).join()
    old_bytes, old, began = model.read_bytes(), contents(model), time.monotonic()
    start(model, second).join()
    seconds, new, outcomes = time.monotonic() - began, contents(model), Counter()
    while outcomes.total() < count:
        model.write_bytes(old_bytes)
        process, aimed = start(model, second), outcomes.total() % 2
        while aimed and process.is_alive() and not any(folder.glob(".*.tmp")):
            time.sleep(0.0005)
        time.sleep(random.uniform(0, 0.03 if aimed else seconds))
        process.kill()
        process.join()
        partial = list(folder.glob(".*.tmp"))
        if process.exitcode == 0:  # it finished first
            continue
        found = contents(model)
        outcome = "new" if found == new else "BROKEN" if found != old else "old, cut in writing" if partial else "old"
        for path in partial:
            path.unlink()
        start(model, second).join()
        outcomes[outcome if contents(model) == new else "BROKEN"] += 1
    print(f"{count} kills, each followed by the same command: {dict(outcomes)}")
    return old != new and not outcomes["BROKEN"]


def flips(folder: Path, count: int) -> bool:
    """The model is narrow, so that many flips fall in HDF5's own structures."""
    model, rows, outcomes = folder / "narrow.h5", np.eye(8), Counter()
    rapf.learn(model, make_cache(folder, 2, 4, 8))
    whole, expected = model.read_bytes(), rapf.Classifier.load(model).predict(rows)
    for bit in random.sample(range(8 * len(whole)), count):
        flipped = bytearray(whole)
        flipped[bit // 8] ^= 1 << bit % 8
        model.write_bytes(flipped)
        try:
            outcomes["harmless" if rapf.Classifier.load(model).predict(rows) == expected else "WRONG"] += 1
        except rapf.RapfError:
            outcomes["refused"] += 1
    print(f"{count} flipped bits: {dict(outcomes)}")
    return not outcomes["WRONG"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--flips", type=int, default=500)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        passed = [kills(Path(scratch), args.kills), flips(Path(scratch), args.flips)]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
