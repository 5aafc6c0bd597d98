"""Time `Distilled`, which adds a term to RAPF's loss, against stock RAPF, and a sweep of its settings against its runs.

Each setting is run alone, in turn with a stock run, and then all in one sweep. Fails if a limit is passed.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from sets import Set, chosen_sets, parse
from sweep import timed

import rapf

DISTILLED = f"{Path(__file__).resolve().parents[1]}/examples/ideas.py:Distilled"
STRENGTHS = [0.1, 0.3, 1, 3, 10, 30]
MOST_TIMES_STOCK = 2.0
MOST_TIMES_ITS_RUNS = 0.6


def measured(features: Set, scratch: str) -> bool:
    cache, options = rapf.load_cache(features.cache(scratch)), features.scenario | {"preset": "paper", "device": "cpu"}

    def run(**given):
        return rapf.run(cache, save=False, **options | features.params | given).runs[0]

    run(method=DISTILLED, epochs=1)  # warms up
    pairs = [(run(), *timed(lambda each=each: run(method=DISTILLED, strength=each))) for each in STRENGTHS]
    grid = {name: [value] for name, value in features.params.items()} | {"strength": STRENGTHS}
    swept, at_once = timed(
        lambda: rapf.sweep(cache, method=DISTILLED, params=grid, validation=0, runs_dir=scratch, **options)
    )

    ratios, one_by_one = [own.seconds / stock.seconds for stock, own, _ in pairs], sum(whole for *_, whole in pairs)
    lasts = {summary.runs[0].params["strength"]: summary.last.mean for summary in swept.summaries}
    apart = max(abs(lasts[own.params["strength"]] - own.last) for _, own, _ in pairs)
    stock = statistics.median(stock.seconds for stock, *_ in pairs)
    print(
        f"{features.name}, in {pairs[0][0].params['precision']}: Distilled takes {statistics.median(ratios):.2f} times "
        f"stock RAPF's {stock:.1f} s ({min(ratios):.2f} to {max(ratios):.2f})\n"
        f"{len(STRENGTHS)} settings take {at_once:.0f} s as a sweep and {one_by_one:.0f} s one by one, a ratio of "
        f"{at_once / one_by_one:.2f}. Last differs by at most {apart:.2f}."
    )
    return (
        statistics.median(ratios) <= MOST_TIMES_STOCK and at_once / one_by_one <= MOST_TIMES_ITS_RUNS and apart <= 0.3
    )


def main() -> None:
    args = parse(argparse.ArgumentParser(description=__doc__), ["cifar100"])
    with tempfile.TemporaryDirectory() as scratch:
        passed = [measured(features, scratch) for features in chosen_sets(args)]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
