"""Run `rapf ablate --preset paper` over 3 orders. Fails if the last row gains under 2 points of Last on cifar100."""

import argparse
import sys
import tempfile

from commands import command, flags
from sets import chosen_sets, parse


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs-dir", help="keep the results here, so that a stopped benchmark resumes")
    args, passed = parse(parser, ["cifar100"]), True
    for features in chosen_sets(args):
        with tempfile.TemporaryDirectory() as scratch:
            options = flags(features.scenario | {"preset": "paper"})
            printed = command("ablate", features.cache(scratch), args.runs_dir or scratch, *options)
        print(f"| {features.name} | Avg | Last | From the baseline | From the row above |")
        for row in printed["rows"]:
            metrics = [row["avg"], row["last"], *row["last_difference"].values()]
            print("|", row["name"], *(f"| {spread['mean']:.2f} ± {spread['std']:.2f}" for spread in metrics), "|")
        if (least := features.recorded.ablation_gain) is not None:
            passed &= printed["rows"][-1]["last_difference"]["from_baseline"]["mean"] >= least
    sys.exit(not passed)


if __name__ == "__main__":
    main()
