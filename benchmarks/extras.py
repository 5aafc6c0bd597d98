"""What views, layers and stored predictions cost those who do not use them. Fails if a ratio passes its limit.

`run`: a plain run on a cache with 4 made-up views and 4 made-up layers, against one on the same cache without them.
`results`: the files of a real run, and a report of 1,000 copies of them, against those of release 0.2.
Every time is a whole command's. The two sides take turns, and the median of the rounds' ratios counts.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import release
from commands import command, measure
from sets import SHARED, positive

from rapf.files import fingerprint

MOST_FOR_A_RUN, MOST_FOR_A_REPORT, MOST_FOR_FILES = 1.1, 1.0, 3.0
VIEWS, LAYERS, INNER_WIDTH, RUNS = 4, 4, 768, 1000


def taking_turns(sides: list[Callable[[], tuple[str, float]]], rounds: int) -> np.ndarray:
    """Return [rounds, sides, 2]: seconds, and peak memory in GB."""
    found = np.zeros((rounds, len(sides), 2))
    for number in range(rounds):
        for side in (0, 1) if number % 2 else (1, 0):
            start = time.perf_counter()
            _, memory = sides[side]()
            found[number, side] = time.perf_counter() - start, memory
    return found


def row(name: str, pairs: np.ndarray, most: float) -> bool:
    """Print a row from [rounds, 2] figures, and return whether it keeps to the limit."""
    ratios = pairs[:, 0] / pairs[:, 1]
    passed = bool(np.median(ratios) <= most)
    cells = [f"{median:.2f}" for median in np.median(pairs, axis=0)]
    cells.append(f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})")
    print(f"| {name}{'' if passed else ': MISSED'} | {' | '.join(cells)} |", flush=True)
    return passed


def plain_run(features: Path, scratch: Path, rounds: int) -> list[bool]:
    make = f"""
import numpy as np
arrays, random = dict(np.load({str(features)!r})), np.random.default_rng(0)
arrays["train_views"] = arrays["train_x"][:, None].repeat({VIEWS}, axis=1)
for split in "train", "test":
    shape = len(arrays[split + "_y"]), {LAYERS}, {INNER_WIDTH}
    arrays[split + "_layers"] = random.standard_normal(shape, np.float32).astype(np.float16)
np.savez({str(scratch / "full.npz")!r}, **arrays)
"""
    measure("-c", make)  # in a process of its own, since a command's peak memory starts at its parent's
    caches = [scratch / "full.h5", scratch / "plain.h5"]
    for file, cache in zip([scratch / "full.npz", features], caches, strict=True):
        measure("-m", "rapf", "import", file, "--out", cache)
    passed = []
    for method in "ncm", "rapf":
        words = "-m", "rapf", "run", "--method", method, "--increment", 10, "--runs-dir", scratch / "runs", "--cache"
        measure(*words, caches[1], "--shots", 2)  # compiles the kernel
        found = taking_turns([partial(measure, *words, cache) for cache in caches], rounds)
        passed.append(row(f"`{method}` with extras, and without: seconds", found[..., 0], MOST_FOR_A_RUN))
        passed.append(row(f"`{method}` with extras, and without: GB", found[..., 1], MOST_FOR_A_RUN))
    return passed


def copied(folder: Path, out: Path) -> Path:
    """Fill a folder with copies of one run's files, as if they were a sweep of its `margin` and `lr`."""
    out.mkdir()
    (result,) = folder.glob("*.json")
    envelope = json.loads(result.read_text())
    for number in range(RUNS):
        envelope["result"]["params"] |= {"margin": number // 10 / 100, "lr": (1 + number % 10) / 1000}
        envelope["sha256"] = fingerprint(envelope["result"])
        (out / f"{number}.json").write_text(json.dumps(envelope))
        for beside in folder.glob("*.predictions"):
            os.link(beside, out / f"{number}.predictions")
    return out


def results(features: Path, scratch: Path, rounds: int) -> list[bool]:
    sources, passed = [release.REPOSITORY / "src", release.unpack_release(scratch)], []
    cache = scratch / "common.h5"
    measure("-m", "rapf", "import", features, "--out", cache, source=sources[1])
    for source in sources:
        release.prepare(source)
    for increment in 5, 10:
        folders = [scratch / f"inc{increment}-{side}" for side in (0, 1)]
        for source, folder in zip(sources, folders, strict=True):
            command("run", cache, folder, f"--increment={increment}", "--base=0", "--alpha=0.55", source=source)
        sizes = np.array([[sum(file.stat().st_size for file in folder.glob("[!.]*")) / 1e3 for folder in folders]])
        passed.append(row(f"A run's files in B0 Inc{increment}, and the release's: kB", sizes, MOST_FOR_FILES))
    many = [copied(folder, folder.with_suffix(".many")) for folder in folders]
    for ending in "html", "csv":
        words = "-m", "rapf", "report", "--out", scratch / f"report.{ending}"
        sides = [partial(measure, *words, runs, source=source) for runs, source in zip(many, sources, strict=True)]
        seconds = taking_turns(sides, rounds)[..., 0]
        passed.append(
            row(f"A .{ending} report of {RUNS:,} runs, and the release's: seconds", seconds, MOST_FOR_A_REPORT)
        )
    return passed


PARTS = {"run": plain_run, "results": results}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--features", type=Path, default=SHARED / "data/cifar100-clip-b16.npz", help="an .npz file")
    args, passed = parser.parse_args(), []
    if not args.features.is_file():
        sys.exit(f"Nothing was measured, for want of {args.features}. Give features of 100 classes with --features.")
    print("| Case | First | Second | Ratio (range) |\n|---|--:|--:|--:|")
    for part in args.parts:
        with tempfile.TemporaryDirectory() as scratch:
            passed += PARTS[part](args.features.absolute(), Path(scratch), args.rounds)
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
