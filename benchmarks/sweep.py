"""Time a sweep against its settings run one by one, and against itself when it is finished. Fails past a limit."""

import argparse
import itertools
import statistics
import sys
import tempfile
import time
from pathlib import Path

from settings import ROWS, command, parse, shared_cache

import rapf
from rapf.experiment.executor import Executor
from rapf.experiment.grid import Grid
from rapf.experiment.lab import Lab
from rapf.experiment.request import Request
from rapf.experiment.sweep import run_sweep

ALPHAS, BIASES = ["0.4", "0.45", "0.55", "0.65"], ["0.5", "0.65", "0.8"]
MOST_TOGETHER, MOST_AGAIN = 0.6, 0.3


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def together(name: str, path: Path, runs: Path, rounds: int) -> bool:
    """Both sides train on all rows, in this process, after a first run has warmed it up."""
    cache, scenario = rapf.load_cache(path), ROWS[name].scenario
    rapf.run(cache, save=False, epochs=1, **scenario)
    sizes = {"bases": [scenario["base"]], "increments": [scenario["increment"]]}
    grid = Grid(common=Request(), params={"alpha": ALPHAS, "fusion_bias": BIASES}, **sizes)
    settings, seconds = list(itertools.product(ALPHAS, BIASES)), []
    for _ in range(rounds):
        sweep, at_once = timed(
            lambda: run_sweep(Lab(Path(tempfile.mkdtemp(dir=runs)), Executor()), [cache], grid, "last")
        )
        alone, one_by_one = timed(
            lambda: [rapf.run(cache, save=False, alpha=a, fusion_bias=b, **scenario) for a, b in settings]
        )
        seconds.append((at_once, one_by_one))
    ratios = [at_once / one_by_one for at_once, one_by_one in seconds]
    at_once, one_by_one, ratio = map(statistics.median, (*zip(*seconds, strict=True), ratios))
    apart = max(abs(row.summary.last.mean - its.last.mean) for row, its in zip(sweep.rows, alone, strict=True))
    print(
        f"{name}: {len(alone)} settings take {at_once:.1f} s as a sweep and {one_by_one:.1f} s one by one, "
        f"a ratio of {ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f}). Last differs by at most {apart:.2f}."
    )
    return ratio <= MOST_TOGETHER and apart < 1


def again(path: Path, runs: Path) -> bool:
    """Each side is a whole command, start-up included."""
    words = "sweep", path, runs, ROWS["cars"].scenario, "--alpha=0.45,0.55,0.65", "--set=fusion_bias=0.5,0.8"
    (first, slow), (second, quick) = (timed(lambda: command(*words)) for _ in range(2))
    print(f"cars: 6 settings take {slow:.1f} s, and {quick:.2f} s when asked again, a ratio of {quick / slow:.3f}.")
    return quick / slow < MOST_AGAIN and first["rows"] == second["rows"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["again", *ROWS], help="`again`, or the name of a set")
    parser.add_argument("--rounds", type=int, default=3)
    args, passed = parse(parser), True
    for part in args.parts:
        with tempfile.TemporaryDirectory() as scratch:
            cache = shared_cache(args, "cars" if part == "again" else part, scratch)
            runs = Path(scratch)
            passed &= again(cache, runs) if part == "again" else together(part, cache, runs, args.rounds)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
