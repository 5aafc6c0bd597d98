"""Time the working tree beside the release, and compare their accuracies. Fails if a case misses a limit.

A case compares two commands. Every command runs in a process of its own, and each round reverses their order. A ratio
is taken within a round, both of the seconds of learning and scoring and of the whole command, and its median counts.
Where runs go side by side, their seconds overlap, so only the whole command is timed.
It needs this repository's history, from which it unpacks the release.
"""

import argparse
import compileall
import io
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from commands import command, flags, measure
from sets import WITH_PARAMS, Set, chosen_sets, parse, positive
from synthetic import widened

REPOSITORY = Path(__file__).resolve().parents[1]
RELEASE = "9ea6b70"
DISTILLED = f"{REPOSITORY / 'examples/ideas.py'}:Distilled"


@dataclass(frozen=True, eq=False)
class Command:
    """`rapf run`, `sweep` or `ablate`. Its options and parameters replace the set's scenario and settings."""

    source: str  # "tree" or "release"
    name: str = "run"
    options: dict = field(default_factory=dict)
    params: dict = field(default_factory=dict)
    wide: bool = False  # the set's image features are lifted to 2,048 columns


@dataclass(frozen=True)
class Case:
    command: Command
    beside: Command
    most_times: float | None = None  # as long as the other takes
    most_points: float | None = None  # between the two in Avg, or in Last, of any setting
    clocks: tuple[str, ...] = ("learning", "whole")  # those that `most_times` holds for


def beside_release(most_times: float, clock: str, *words, **fields) -> Case:
    return Case(Command("tree", *words, **fields), Command("release", *words, **fields), most_times, 0.5, (clock,))


STOCK = Command("tree")
ONE_CLASS = {"base": 0, "increment": 1}
TWELVE_SETTINGS = {"alpha": "0.4,0.45,0.55,0.65", "fusion_bias": "0.5,0.65,0.8"}
CASES = {
    "stock": Case(STOCK, beside=Command("release"), most_times=1.1, most_points=0.5),
    "distilled": Case(Command("tree", options={"method": DISTILLED}), beside=STOCK, most_times=2),
    "strength-0": Case(
        Command("tree", options={"method": DISTILLED}, params={"strength": 0}), beside=STOCK, most_points=1.0
    ),
    "four-orders": beside_release(0.6, "whole", options={"orders": 4}),
    "ablate": beside_release(0.75, "whole", "ablate"),
    "sweep": beside_release(0.75, "whole", "sweep", options={"orders": 2}, params=TWELVE_SETTINGS),
    "rapf-one-class": beside_release(0.6, "learning", options=ONE_CLASS),
    "auto-one-class": beside_release(0.6, "learning", options=ONE_CLASS | {"method": "auto"}),
    "rapf-wide": beside_release(0.6, "learning", wide=True),
    "auto-wide": beside_release(0.6, "learning", options={"method": "auto"}, wide=True),
    "ranpac": beside_release(1.0, "learning", options={"method": "ranpac"}),
}


@dataclass(frozen=True)
class Outcome:
    learning: float  # seconds of learning and scoring
    whole: float  # seconds of the process
    scores: np.ndarray  # [setting, 2]: Avg and Last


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
    found = measure("-c", "import rapf, torch; print(rapf.__file__)", source=source)[0].strip()
    if not Path(found).is_relative_to(source):
        sys.exit(f"Nothing was measured: Python imports {found} in place of {source}.")


def run(what: Command, features: Set, cache: Path, sources: dict[str, Path], device: str) -> Outcome:
    params = features.params if what.options.get("method", DISTILLED) == DISTILLED else {}
    options = flags(features.scenario | {"device": device} | what.options, params | what.params)
    cache = widened(cache, Path(sources["release"].parent, f"{features.name}-wide.h5")) if what.wide else cache
    with tempfile.TemporaryDirectory() as runs:
        start = time.perf_counter()
        printed = command(what.name, cache, runs, *options, source=sources[what.source])
        whole = time.perf_counter() - start
    rows = printed.get("rows", [printed])
    learning = sum(result["seconds"] for row in rows for result in row["runs"])
    return Outcome(learning, whole, np.array([(row["avg"]["mean"], row["last"]["mean"]) for row in rows]))


def schedule(cases: list[Case], rounds: int) -> list[Command]:
    """List the commands to run. One that two cases share runs once a round, and one that is not timed runs once."""
    timed = dict.fromkeys(each for case in cases if case.most_times for each in (case.beside, case.command))
    others = dict.fromkeys(each for case in cases for each in (case.beside, case.command) if each not in timed)
    commands = []
    for number in range(rounds):
        commands += reversed(timed) if number % 2 else timed
    return [*commands, *others]


def judge(case: Case, ours: list[Outcome], theirs: list[Outcome]) -> tuple[list[str], bool]:
    """Return a case's cells of the table, and whether it keeps to its limits."""
    cells, passed = [], True
    for clock in "learning", "whole":
        if case.most_times is None or (clock == "learning" and clock not in case.clocks):
            cells.append("not timed")
            continue
        seconds = np.array([[getattr(outcome, clock) for outcome in side] for side in (ours, theirs)])
        ratios = seconds[0] / seconds[1]
        ratio, (our_time, their_time) = statistics.median(ratios), np.median(seconds, axis=1)
        cells.append(f"{ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f}): {our_time:.1f} s / {their_time:.1f} s")
        passed &= ratio <= case.most_times or clock not in case.clocks
    apart = np.abs(ours[0].scores - theirs[0].scores).max()
    cells += [f"{ours[0].scores[-1, 1]:.2f} / {theirs[0].scores[-1, 1]:.2f}", f"{apart:.2f}"]
    passed &= case.most_points is None or apart <= case.most_points
    limits = [f"{limit} {unit}" for limit, unit in ((case.most_times, "times"), (case.most_points, "points")) if limit]
    return [*cells, ", ".join(limits) + ("" if passed else ": MISSED")], passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--device", default="cpu")
    args = parse(parser, WITH_PARAMS)
    sets, cases, missed = chosen_sets(args), {name: CASES[name] for name in args.cases}, []
    with tempfile.TemporaryDirectory() as scratch:
        sources = {"tree": REPOSITORY / "src", "release": unpack_release(Path(scratch))}
        for source in sources.values():
            prepare(source)
        print("| Set | Case | Ratio of learning | Ratio of the whole command | Last | Points apart | Limits |")
        for features in sets:
            cache, outcomes = features.cache(scratch, sources["release"]), {}
            for what in schedule(list(cases.values()), args.rounds):
                outcomes.setdefault(what, []).append(run(what, features, cache, sources, args.device))
            for name, case in cases.items():
                cells, passed = judge(case, outcomes[case.command], outcomes[case.beside])
                print(f"| {features.name} | {name} | {' | '.join(cells)} |", flush=True)
                if not passed:
                    missed.append(f"{name} on {features.name}")
    sys.exit(f"A limit was missed by: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
