"""Time a sweep of 12 settings against the same run one by one. Fails if it takes over 0.6 times as long."""

import argparse
import itertools
import statistics
import sys
import tempfile
import time

from sets import WITH_PARAMS, Set, chosen_sets, parse, positive

import rapf

ALPHAS, BIASES = [0.4, 0.45, 0.55, 0.65], [0.5, 0.65, 0.8]
MOST_TIMES = 0.6


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def together(features: Set, scratch: str, rounds: int) -> bool:
    """Both sides train on all rows, in this process, after a first run has warmed it up."""
    cache, options = rapf.load_cache(features.cache(scratch)), features.scenario | {"preset": "paper"}
    rapf.run(cache, save=False, epochs=1, **options)

    def as_a_sweep():
        runs = tempfile.mkdtemp(dir=scratch)
        grid = {"alpha": ALPHAS, "fusion_bias": BIASES}
        return rapf.sweep(cache, params=grid, validation=0, runs_dir=runs, **options).summaries

    def singly():
        settings = itertools.product(ALPHAS, BIASES)
        return [rapf.run(cache, save=False, alpha=alpha, fusion_bias=bias, **options) for alpha, bias in settings]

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
    return ratio <= MOST_TIMES and apart < 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive, default=3)
    args, passed = parse(parser, WITH_PARAMS), True
    with tempfile.TemporaryDirectory() as scratch:
        for features in chosen_sets(args):
            passed &= together(features, scratch, args.rounds)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
