"""Run `rapf ablate` on cifar100 at B0 Inc10 over 3 orders. Fails if the last row gains under 2 points of Last."""

import argparse
import sys
import tempfile

from settings import ROWS, command, parse, shared_cache

LEAST_GAIN = 2


def main() -> None:
    args = parse(argparse.ArgumentParser(description=__doc__))
    with tempfile.TemporaryDirectory() as scratch:
        cache = shared_cache(args, "cifar100", scratch)
        rows = command("ablate", cache, args.runs_dir or scratch, ROWS["cifar100"].scenario)["rows"]
    for row in rows:
        figures = [row["avg"], row["last"], *row["last_difference"].values()]
        print("|", row["name"], *(f"| {spread['mean']:.2f} ± {spread['std']:.2f}" for spread in figures), "|")
    sys.exit(rows[-1]["last_difference"]["from_baseline"]["mean"] < LEAST_GAIN)


if __name__ == "__main__":
    main()
