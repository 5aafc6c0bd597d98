"""Print Avg / Last of each method at its defaults on each set, for order 0.

Fails if a baseline's Last is over 1.5 below its recorded figure, or that of zero-shot over 0.1 from it.
"""

import argparse
import sys
import tempfile

from sets import SETS, Set, chosen_sets, parse

import rapf

METHODS = ["rapf", "auto", "zero-shot", "ncm", "gda", "fecam", "ranpac", "ranpac-star", "proof", "joint"]


def why_not(method: str, cache) -> str | None:
    """Say why a method cannot run on a cache, if it cannot."""
    if method in ("rapf", "zero-shot", "proof") and cache.train.text is None:
        return "needs text"
    if method == "zero-shot" and not cache.train.backbone.aligned:
        return "no shared space"
    return None


def measure(method: str, features: Set, cache) -> tuple[str, bool]:
    """Return a cell of the table, and whether it misses its recorded figure."""
    run = rapf.run(cache, method=method, save=False, **features.scenario).runs[0]
    gap = run.last - features.recorded.last.get(method, run.last)
    missed = abs(gap) > 0.1 if method == "zero-shot" else gap < -1.5
    return f"{run.avg:.1f} / {run.last:.1f} ({run.seconds:.0f} s){f' MISSED by {gap:+.1f}' if missed else ''}", missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    args = parse(parser, SETS)
    sets = chosen_sets(args)
    with tempfile.TemporaryDirectory() as scratch:
        caches = [rapf.load_cache(features.cache(scratch)) for features in sets]
    print(f"| Avg / Last | {' | '.join(features.name for features in sets)} |\n|{'---|' * (len(sets) + 1)}")
    misses = []
    for method in args.methods:
        cells = []
        for features, cache in zip(sets, caches, strict=True):
            if cell := why_not(method, cache):
                if method in features.recorded.last:
                    misses.append(True)
            else:
                cell, missed = measure(method, features, cache)
                misses.append(missed)
            cells.append(cell)
        print(f"| `{method}` | {' | '.join(cells)} |", flush=True)
    sys.exit(any(misses) if misses else "Nothing was measured: none of these methods runs on these sets.")


if __name__ == "__main__":
    main()
