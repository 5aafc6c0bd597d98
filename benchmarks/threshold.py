"""Compare `--alpha auto` with fixed thresholds, by Last over 3 orders. Fails if it is over 0.5 below the best.

With --validation, the figures are on held-out training rows, which is how the rule was chosen.
"""

import argparse
import sys
import tempfile

from settings import ROWS, command, parse, shared_cache

FIXED = {"cars": "0.35,0.45,0.55,0.65,0.75", "dtd": "0.35,0.4,0.45,0.55,0.65", "cifar100": "0.45,0.5,0.55,0.65,0.75"}
TOLERANCE = 0.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=list(ROWS))
    parser.add_argument("--validation", type=float, default=0)
    args, passed = parse(parser), True
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.sets:
            options = [f"--alpha={FIXED[name]},auto", "--orders=3", f"--validation={args.validation}"]
            cache = shared_cache(args, name, scratch)
            rows = command("sweep", cache, args.runs_dir or scratch, ROWS[name].scenario, *options)["rows"]
            lasts = {row["params"]["alpha"]: (row["validation"] or row)["last"]["mean"] for row in rows}
            gap = lasts["auto"] - max(last for alpha, last in lasts.items() if alpha != "auto")
            print(name, *(f"{alpha}: {last:.2f}" for alpha, last in lasts.items()), f"gap {gap:+.2f}", sep=" | ")
            passed &= gap >= -TOLERANCE
    sys.exit(not passed)


if __name__ == "__main__":
    main()
