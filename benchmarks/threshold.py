"""Compare `--alpha auto` with fixed thresholds, by Last over 3 orders. Fails if it is over 0.5 below the best.

With --validation, the figures are on held-out training rows, which is how the rule was chosen.
"""

import argparse
import sys
import tempfile

from commands import command, flags
from sets import WITH_PARAMS, chosen_sets, parse

TOLERANCE = 0.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--validation", type=float, default=0)
    parser.add_argument("--runs-dir", help="keep the results here, so that a stopped benchmark resumes")
    args, passed = parse(parser, WITH_PARAMS), True
    for features in chosen_sets(args):
        alphas = ",".join(map(str, [*features.alphas, "auto"]))
        options = flags({"alpha": alphas, "orders": 3, "validation": args.validation, **features.scenario})
        with tempfile.TemporaryDirectory() as scratch:
            rows = command("sweep", features.cache(scratch), args.runs_dir or scratch, *options)["rows"]
        lasts = {row["params"]["alpha"]: (row["validation"] or row)["last"]["mean"] for row in rows}
        gap = lasts["auto"] - max(last for alpha, last in lasts.items() if alpha != "auto")
        print(features.name, *(f"{alpha}: {last:.2f}" for alpha, last in lasts.items()), f"gap {gap:+.2f}", sep=" | ")
        passed &= gap >= -TOLERANCE
    sys.exit(not passed)


if __name__ == "__main__":
    main()
