"""The evidence for rapf's own defaults, `hinge_rows` and the few-rows preset, on validation rows only.

Each seed holds out another quarter of every class's training rows. Test rows are never used.
"""

import argparse
import logging
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from settings import ROWS, SHARED, require

import rapf

FOLDS = 4
CHOICES = [{}, {"hinge_rows": 256}, {"fusion_bias": 0.8}]


def held_out(cache, fold: int):
    rows = cache.train
    held = rows.labels.argsort(kind="stable").argsort() % FOLDS == fold
    train, validation = (
        replace(rows, features=rows.features[side], labels=rows.labels[side]) for side in (~held, held)
    )
    return replace(cache, train=train, test=validation)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shared", type=Path, default=SHARED)
    args = parser.parse_args()
    logging.getLogger("rapf").setLevel(logging.ERROR)
    print("| Validation Last |", " | ".join(str(choice or "defaults") for choice in CHOICES), "|")
    with tempfile.TemporaryDirectory() as scratch:
        for name, row in ROWS.items():
            cache = rapf.load_cache(rapf.import_features(require(args.shared / "data" / row.file), cache_dir=scratch))
            options = {"alpha": row.params["alpha"], "preset": "none", "save": False, **row.scenario}
            lasts = [
                [rapf.run(held_out(cache, fold), seed=fold, **options, **choice).last.mean for choice in CHOICES]
                for fold in range(FOLDS)
            ]
            print(f"| {name} |", " | ".join(f"{last:.2f}" for last in np.mean(lasts, axis=0)), "|", flush=True)


if __name__ == "__main__":
    main()
