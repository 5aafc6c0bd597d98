"""Time a sweep against its settings run one by one, and against itself when it is finished. Fails past a limit.

together: 12 settings as a sweep and one by one, on each set.
again:    a finished sweep of 6 settings, asked for again, on the first set.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
import time

from commands import command, flags
from sets import WITH_PARAMS, Set, chosen_sets, parse, positive

import rapf

ALPHAS, BIASES = [0.4, 0.45, 0.55, 0.65], [0.5, 0.65, 0.8]
MOST_TOGETHER, MOST_AGAIN = 0.6, 0.3


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def together(features: Set, scratch: str, rounds: int) -> bool:
    """Both sides train on all rows, in this process, after a first run has warmed it up."""
    cache, scenario = rapf.load_cache(features.cache(scratch)), features.scenario
    rapf.run(cache, save=False, epochs=1, **scenario)

    def as_a_sweep():
        runs = tempfile.mkdtemp(dir=scratch)
        grid = {"alpha": ALPHAS, "fusion_bias": BIASES}
        return rapf.sweep(cache, params=grid, validation=0, runs_dir=runs, **scenario).summaries

    def singly():
        settings = itertools.product(ALPHAS, BIASES)
        return [rapf.run(cache, save=False, alpha=alpha, fusion_bias=bias, **scenario) for alpha, bias in settings]

    seconds = []
    for _ in range(rounds):
        (swept, at_once), (alone, one_by_one) = timed(as_a_sweep), timed(singly)
        seconds.append((at_once, one_by_one))
    ratios = [at_once / one_by_one for at_once, one_by_one in seconds]
    at_once, one_by_one, ratio = map(statistics.median, (*zip(*seconds, strict=True), ratios))
    apart = max(abs(ours.last.mean - its.last.mean) for ours, its in zip(swept, alone, strict=True))
    print(
        f"{features.name}: {len(alone)} settings take {at_once:.1f} s as a sweep and {one_by_one:.1f} s one by one, "
        f"a ratio of {ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f}). Last differs by at most {apart:.2f}."
    )
    return ratio <= MOST_TOGETHER and apart < 1


def again(features: Set, scratch: str) -> bool:
    """Each side is a whole command, start-up included."""
    cache, options = features.cache(scratch), flags(features.scenario, {"fusion_bias": "0.5,0.8"})
    words = "sweep", cache, scratch, "--alpha=0.45,0.55,0.65", *options
    (first, slow), (second, quick) = (timed(lambda: command(*words)) for _ in range(2))
    print(
        f"{features.name}: 6 settings take {slow:.1f} s, and {quick:.2f} s when asked again, "
        f"a ratio of {quick / slow:.3f}."
    )
    return quick / slow < MOST_AGAIN and first["rows"] == second["rows"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=["again", "together"], default=["again", "together"])
    parser.add_argument("--rounds", type=positive, default=3)
    args, passed = parse(parser, WITH_PARAMS), True
    sets = chosen_sets(args)
    with tempfile.TemporaryDirectory() as scratch:
        if "again" in args.parts:
            passed &= again(sets[0], scratch)
        if "together" in args.parts:
            for features in sets:
                passed &= together(features, scratch, args.rounds)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
