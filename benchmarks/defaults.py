"""The evidence for rapf's own defaults, `hinge_rows` and the few-rows preset, on validation rows only.

Each seed holds out another quarter of every class's training rows. Test rows are never used.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from sets import WITH_PARAMS, chosen_sets, parse

import rapf

FOLDS = 4
CHOICES = [{}, {"hinge_rows": 256}, {"fusion_bias": 0.8}]


def held_out(train, fold: int, scratch: str):
    """Return a cache whose test rows are one fold of these training rows."""
    x, y, file = train.features, train.labels, Path(scratch, "fold.npz")
    held = y.argsort(kind="stable").argsort() % FOLDS == fold
    np.savez(file, train_x=x[~held], train_y=y[~held], test_x=x[held], test_y=y[held], text=train.text)
    return rapf.load_cache(rapf.import_features(file, cache_dir=scratch, aligned=train.backbone.aligned))


def main() -> None:
    sets = chosen_sets(parse(argparse.ArgumentParser(description=__doc__), WITH_PARAMS))
    print("| Validation Last |", " | ".join(str(choice or "defaults") for choice in CHOICES), "|")
    for features in sets:
        options, lasts = {"preset": "none", "save": False, **features.alpha, **features.scenario}, []
        with tempfile.TemporaryDirectory() as scratch:
            train = rapf.load_cache(features.cache(scratch)).train
            for fold in range(FOLDS):
                cache = held_out(train, fold, scratch)
                lasts.append([rapf.run(cache, seed=fold, **options, **choice).last.mean for choice in CHOICES])
        print(f"| {features.name} |", " | ".join(f"{last:.2f}" for last in np.mean(lasts, axis=0)), "|", flush=True)


if __name__ == "__main__":
    main()
