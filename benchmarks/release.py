"""Time the working tree beside release 0.2. Fails if a case takes over 1.05 times as long, or is over 0.3 points off.

Every case is a whole command in a process of its own, with the same parameters on both sides. The two sides take turns,
and each round reverses their order. A ratio is taken within a round, and its median counts.
It needs this repository's history, from which it unpacks the release.
"""

import argparse
import compileall
import csv
import io
import itertools
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import report
from commands import command, flags, measure
from sets import Set, chosen_sets, parse, positive

import rapf

REPOSITORY = Path(__file__).resolve().parents[1]
RELEASE = "e032e0a"
MOST_TIMES, MOST_POINTS = 1.05, 0.3

TRAINING = {
    "run": ["run"],
    "four-orders": ["run", "--orders=4"],
    "sweep": ["sweep", "--set=margin=0.05,0.1", "--set=fusion_bias=0.5,0.65,0.8"],
}
REPORTS = {"report-html": "html", "report-csv": "csv"}

Scores = list[tuple[dict, float, float]]  # each setting's parameters, Avg and Last
Case = Callable[[Path, Path], Scores]  # is given a source, and an empty folder to write in


def unpack_release(folder: Path) -> Path:
    archive = subprocess.run(["git", "archive", RELEASE, "src"], cwd=REPOSITORY, stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(f"Nothing was measured: git does not have the release, {RELEASE}. Use a clone with its whole history.")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder / "src"


def prepare(source: Path) -> None:
    """Compile the source, so that no round pays for that, and make sure that it is what a process imports."""
    compileall.compile_dir(source, quiet=1)
    found = measure("-c", "import rapf; print(rapf.__file__)", source=source)[0].strip()
    if not Path(found).is_relative_to(source):
        sys.exit(f"Nothing was measured: Python imports {found} in place of {source}.")


def common_cache(features: Set, scratch: Path, release: Path) -> Path:
    """Return a cache in the release's format, of the rows that the tree keeps: it leaves out copies of test rows."""
    kept, file = rapf.load_cache(features.cache(scratch)), scratch / f"{features.name}.npz"
    train, test = kept.train, kept.test
    rows = {"train_x": train.features, "train_y": train.labels, "test_x": test.features, "test_y": test.labels}
    np.savez(file, text=train.text, **rows)
    return Path(measure("-m", "rapf", "import", file, "--out", scratch / "common.h5", source=release)[0].strip())


def train(cache: Path, words: list[str], source: Path, folder: Path) -> Scores:
    printed = command(words[0], cache, folder, *words[1:], source=source)
    return [(row["params"], row["avg"]["mean"], row["last"]["mean"]) for row in printed.get("rows", [printed])]


def write_report(runs: Path, ending: str, source: Path, folder: Path) -> Scores:
    out = folder / f"report.{ending}"
    measure("-m", "rapf", "report", runs, "--out", out, source=source)
    if ending != "csv":
        return []
    rows = csv.DictReader(out.read_text(encoding="utf-8-sig").splitlines())
    return [({"setting": row["setting"]}, float(row["test_avg_mean"]), float(row["test_last_mean"])) for row in rows]


def points_apart(ours: Scores, theirs: Scores) -> float:
    """Return the largest difference in Avg or Last. Both sides must have had the same settings."""
    gaps = []
    for (params, *scores), (their_params, *their_scores) in zip(ours, theirs, strict=True):
        if not their_params.items() <= params.items():
            sys.exit(f"Nothing can be compared: the tree had {params}, and the release {their_params}.")
        gaps.append(np.abs(np.subtract(scores, their_scores)).max())
    return max(gaps, default=0.0)


def compare(name: str, case: Case, sources: list[Path], rounds: int) -> bool:
    """Print a row of the table, and return whether it keeps to the limits."""
    seconds, scores = np.zeros((rounds, 2)), [[], []]  # the tree's, and the release's
    for number in range(rounds):
        for side in (0, 1) if number % 2 else (1, 0):
            with tempfile.TemporaryDirectory() as folder:
                start = time.perf_counter()
                scores[side] = case(sources[side], Path(folder))
                seconds[number, side] = time.perf_counter() - start
    ratios, apart = seconds[:, 0] / seconds[:, 1], points_apart(*scores)
    passed = bool(np.median(ratios) <= MOST_TIMES and apart <= MOST_POINTS)
    cells = [
        name if passed else f"{name}: MISSED",
        *(f"{median:.1f}" for median in np.median(seconds, axis=0)),
        f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})",
        f"{apart:.2f}" if scores[0] else "",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=[*TRAINING, *REPORTS], default=[*TRAINING, *REPORTS])
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--stored-runs", type=positive, default=1000, help="made-up ones to report, up to 1,000")
    parser.add_argument("--device", default="cpu")
    args, passed = parse(parser, ["cars"]), []
    training, reports = ([name for name in args.cases if name in kind] for kind in (TRAINING, REPORTS))
    sets = chosen_sets(args) if training else []
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        sources = [REPOSITORY / "src", unpack_release(scratch)]
        for source in sources:
            prepare(source)
        print("| Case | Seconds | The release's | Ratio (range) | Points apart |\n|---|--:|--:|--:|--:|")
        for features in sets:
            cache = common_cache(features, scratch, sources[1])
            options = flags(features.scenario | features.alpha | {"preset": "few-rows", "device": args.device})
            for source in sources:  # a source's first run compiles its kernel
                train(cache, ["run", *options, "--set=epochs=1"], source, Path(tempfile.mkdtemp(dir=scratch)))
            for name in training:
                case = partial(train, cache, TRAINING[name] + options)
                passed.append(compare(f"{name} on {features.name}", case, sources, args.rounds))
        if reports:
            (runs := scratch / "runs").mkdir()
            for number, run in enumerate(itertools.islice(report.runs(), args.stored_runs)):
                report.save(run, runs / f"{number}.json")
            passed += [
                compare(name, partial(write_report, runs, REPORTS[name]), sources, args.rounds) for name in reports
            ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
