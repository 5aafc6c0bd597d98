"""Print Avg / Last of each method at its defaults on the four shared sets, for order 0.

Fails if a baseline's Last is over 1.5 below its recorded figure, or that of zero-shot over 0.1 from it.
"""

import argparse
import logging
import sys
import tempfile
from pathlib import Path

from settings import ROWS, SHARED, require

import rapf
from rapf.incremental.methods import METHODS

SETS = {name: (row.file, row.scenario, {"alpha": row.params["alpha"]}) for name, row in ROWS.items()}
SETS["imagenet1k"] = "imagenet1k-clip-b32.npz", {"base": 0, "increment": 100}, {}

# Last of separate fits on the same features. Those of gda, ranpac and joint were the best of a few by test accuracy.
RECORDED = {
    "zero-shot": {"cars": 59.0, "dtd": 44.8, "imagenet1k": 61.1},
    "ncm": {"cars": 63.7, "dtd": 63.3, "imagenet1k": 46.8, "cifar100": 60.8},
    "gda": {"cars": 79.1, "dtd": 70.3, "imagenet1k": 65.5, "cifar100": 67.6},
    "ranpac": {"cars": 76.9, "dtd": 69.6, "imagenet1k": 51.6, "cifar100": 72.6},
    "joint": {"cars": 78.9, "dtd": 68.5, "cifar100": 73.6},
}


def measure(method: str, name: str, cache) -> tuple[str, bool]:
    """Return a cell of the table, and whether it misses its recorded figure."""
    if method == "zero-shot" and not cache.train.backbone.aligned:
        return "no shared space", False
    _, scenario, of_rapf = SETS[name]
    run = rapf.run(cache, method=method, save=False, **scenario, **(of_rapf if method == "rapf" else {})).runs[0]
    gap = run.last - RECORDED.get(method, {}).get(name, run.last)
    missed = abs(gap) > 0.1 if method == "zero-shot" else gap < -1.5
    return f"{run.avg:.1f} / {run.last:.1f} ({run.seconds:.0f} s){f' MISSED by {gap:+.1f}' if missed else ''}", missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--shared", type=Path, default=SHARED)
    args = parser.parse_args()
    logging.getLogger("rapf").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        files = {name: require(args.shared / "data" / SETS[name][0]) for name in args.sets}
        caches = {name: rapf.load_cache(rapf.import_features(file, cache_dir=scratch)) for name, file in files.items()}
    print(f"| Avg / Last | {' | '.join(caches)} |\n|{'---|' * (len(caches) + 1)}")
    failed = False
    for method in args.methods:
        cells, misses = zip(*(measure(method, name, cache) for name, cache in caches.items()), strict=True)
        print(f"| `{method}` | {' | '.join(cells)} |", flush=True)
        failed |= any(misses)
    sys.exit(failed)


if __name__ == "__main__":
    main()
