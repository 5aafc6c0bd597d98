"""Kill commands, fill the disk and flip bits. Fails if a file is harmed, or a result is wrong, or anything crashes.

Every command runs in a fork of this process, so that its time goes on its work and not on imports. Linux only.
`--minutes 3` is a short soak: it makes every kind of trial, and as many kills and flips as there is time for.
"""

import argparse
import contextlib
import importlib
import json
import math
import multiprocessing
import os
import pkgutil
import random
import resource
import runpy
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
from sets import positive

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers import blobs, image_tree, save_tiny_clip

import rapf

HANG_SECONDS = 120
REFUSED = 3
FORK = multiprocessing.get_context("fork")


def in_fork(
    work: Callable[[], object], stop: tuple[Callable[[], bool], int] | None = None, most_bytes: int | None = None
):
    """Return the exit status of `work`, and what it printed. `stop` is a condition, and the signal to send then."""
    receiver, sender = FORK.Pipe(duplex=False)  # a pipe, since a limit on files would cut a log short

    def child() -> None:
        os.setpgrp()
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
        for stream in 1, 2:
            os.dup2(sender.fileno(), stream)
        sys.stdout = os.fdopen(1, "w", closefd=False)  # the old one may think that it is a file
        if most_bytes is not None:
            resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
        work()

    sys.stdout.flush()
    process = FORK.Process(target=child)
    process.start()
    sender.close()
    due, sent = stop or (after(HANG_SECONDS), signal.SIGKILL)
    while process.is_alive() and not due():
        process.join(0.0005 if stop else 1)
    if process.is_alive():
        os.killpg(process.pid, sent)
        process.join(HANG_SECONDS)
    with open(receiver.fileno(), errors="replace", closefd=False) as printed:
        return process.exitcode, printed.read()


def after(seconds: float) -> Callable[[], bool]:
    end = time.monotonic() + seconds
    return lambda: time.monotonic() > end


def writing() -> bool:
    return any(name.endswith(".tmp") for folder, _, names in os.walk(".") for name in names)


def command(words: str) -> Callable[[], None]:
    def work() -> None:
        sys.argv = ["rapf", *words.split()]
        runpy.run_module("rapf", run_name="__main__")

    return work


def read(reader: Callable[[], object]) -> str:
    """Return what a reader finds, as JSON, or `refused`. A crash, a hang or a traceback ends the soak."""

    def work() -> None:
        try:
            print(json.dumps(reader()), flush=True)
        except rapf.RapfError:
            sys.exit(REFUSED)

    status, printed = in_fork(work)
    require(status in (0, REFUSED), f"reading ended with status {status}: {printed}")
    return "refused" if status else printed.splitlines()[-1]


def require(condition: bool, fault: str) -> None:
    if not condition:
        raise SystemExit(f"FAILED in {Path.cwd()}: {fault}")


def cache_contents() -> object:
    cache = rapf.load_cache("out.h5")
    splits = [
        [split.features.sum(dtype=float), int(split.labels @ np.arange(len(split.labels)))]
        for split in (cache.train, cache.test)
    ]
    return [cache.sha256, cache.train.names, cache.provenance.dataset, splits]


def model_contents() -> object:
    model = rapf.Classifier.load("out.h5")
    return [model.labels, repr(model.predict(blobs(classes=2, width=64)["test_x"], top=2))]


def result_contents() -> object:
    results = {path.name: rapf.load_result(path) for path in Path("runs").glob("*.json")}
    return {name: [run.correct, run.predictions[:50]] for name, run in sorted(results.items())}


@dataclass(frozen=True)
class Case:
    before: str  # makes the earlier files, which must survive
    words: str
    contents: Callable[[], object]


EXTRACT = "extract --model ../clip --out out.h5 --batch-size 8 --decoders 1 --dataset"
SWEEP = "sweep --cache ../small.h5 --preset paper --set epochs=3 --set replay=200"
CASES = {
    "extract": Case(f"{EXTRACT} ../few", f"{EXTRACT} ../many", cache_contents),
    "import": Case("import ../small.npz --out out.h5", "import ../large.npz --out out.h5", cache_contents),
    "sweep": Case(f"{SWEEP} --alpha 0.5", f"{SWEEP} --alpha 0.5,1,2 --orders 6", result_contents),
    "learn": Case("learn out.h5 ../small.h5", "learn out.h5 ../more.h5", model_contents),
}


def import_everything() -> None:
    """Import each of rapf's modules, and so the libraries behind them, before the first fork."""
    for module in pkgutil.walk_packages(rapf.__path__, "rapf."):
        if module.name != "rapf.__main__":
            with contextlib.suppress(ImportError, rapf.RapfError):  # it needs an extra
                importlib.import_module(module.name)


def prepare() -> None:
    save_tiny_clip(Path("clip"))
    image_tree(Path("few"), dict.fromkeys("ab", 3))
    image_tree(Path("many"), dict.fromkeys("abcd", 150))
    np.savez("large.npz", **blobs(classes=50, rows=1000, width=256))
    np.savez("small.npz", **blobs(width=64, noise=3))
    np.savez("more.npz", **blobs(classes=60, rows=60, width=64, seed=1) | {"names": [f"new {c}" for c in range(60)]})
    for name in "small", "more":
        rapf.import_features(f"{name}.npz", out=f"{name}.h5")


def start_from(template: Path) -> None:
    os.chdir(template.parent)
    shutil.rmtree("work", ignore_errors=True)
    os.chdir(shutil.copytree(template, "work"))


def succeed(words: str) -> None:
    status, printed = in_fork(command(words))
    require(status == 0, f"`rapf {words}` ended with status {status}: {printed}")


def soak(name: str, case: Case, template: Path, args: argparse.Namespace, chance: random.Random) -> list[str]:
    """Return the tracebacks that signals caused. They fail the soak at its end, where harm to a file does at once."""
    out_of_time, tracebacks = after(args.seconds_each), []
    template.mkdir()
    os.chdir(template)
    succeed(case.before)
    old = read(case.contents)
    start_from(template)
    start = time.monotonic()
    succeed(case.words)
    seconds, new = time.monotonic() - start, read(case.contents)
    largest = max(path.stat().st_size for path in Path().rglob("[!.]*") if path.is_file())
    require("refused" not in (old, new) and old != new, "the command changes nothing that could be lost")

    def check_and_resume() -> str:
        found = read(case.contents)
        state = {old: "old", new: "new"}.get(found, "part")
        between = name == "sweep" and found != "refused" and all(
            json.loads(new)[key] == value for key, value in json.loads(found).items()
        ) and json.loads(old).keys() <= json.loads(found).keys()  # fmt: skip
        require(state != "part" or between, "the files are neither the old ones nor the new")
        succeed(case.words)
        require(read(case.contents) == new, "the resumed result is not the unbroken one")
        return state

    for fraction in 0.02, 0.1, 0.5, 0.95:
        start_from(template)
        status, printed = in_fork(command(case.words), most_bytes=int(fraction * largest))
        require(status == 1 and "Error: " in printed and "Traceback" not in printed, f"status {status}: {printed}")
        check_and_resume()
    print(f"{name}: a full disk at 4 points gave one message each, and lost nothing", flush=True)

    for sent, wanted in (signal.SIGINT, args.interrupts), (signal.SIGKILL, args.kills):
        left: Counter[str] = Counter()
        while left.total() < (min(wanted, 2) if out_of_time() else wanted):  # one at any moment, and one in a write
            start_from(template)
            due = writing if left.total() % 2 else after(chance.uniform(0.1, 1) * seconds)
            status, printed = in_fork(command(case.words), stop=(due, sent))
            if status:  # else it had finished
                if "Traceback" in printed:
                    tracebacks.append(f"`rapf {name}` answered {sent.name} with a traceback:\n{printed}")
                left[check_and_resume()] += 1
        print(f"{name}: {left.total()} times {sent.name} left {dict(left)}; all resumed rightly", flush=True)
    return tracebacks


def flip_bits(name: str, template: Path, args: argparse.Namespace, chance: random.Random) -> None:
    """Half of the flips are in the first and last 4 kB, where most of HDF5's own structures are."""
    start_from(template)
    path, contents = Path("out.h5"), CASES[name].contents
    whole, right, outcomes = path.read_bytes(), read(contents), Counter()
    out_of_time = after(args.seconds_each / 4)
    for number in range(args.flips):
        place = chance.randrange(len(whole)) if number % 2 else chance.randrange(-4096, 4096) % len(whole)
        flipped = bytearray(whole)
        flipped[place] ^= 1 << chance.randrange(8)
        path.write_bytes(flipped)
        found = read(contents)
        require(found in (right, "refused"), f"a flip in byte {place} gave a wrong result")
        outcomes["refused" if found == "refused" else "unchanged"] += 1
        if out_of_time():
            break
    print(f"{outcomes.total()} flips in what `{name}` wrote: {dict(outcomes)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", nargs="*", default=list(CASES))
    parser.add_argument("--kills", type=positive, default=20, help="for each command")
    parser.add_argument("--interrupts", type=positive, default=3, help="for each command")
    parser.add_argument("--flips", type=positive, default=250, help="in a cache, and in a model")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=math.inf, help="make fewer trials, to end in about this time")
    args = parser.parse_args()
    args.seconds_each = 60 * args.minutes / (len(args.commands) + 1)  # one part is left for the start and the flips
    chance, scratch = random.Random(args.seed), Path(tempfile.mkdtemp())  # kept after a failure
    os.chdir(scratch)
    import_everything()
    status, printed = in_fork(prepare)
    require(status == 0, printed)
    mock.patch("rapf.extract.pipeline._SECONDS_A_SHARD", 0.05).start()  # so that kills fall between shards
    tracebacks = []
    for name in args.commands:
        tracebacks += soak(name, CASES[name], scratch / name, args, chance)
        if name in ("import", "learn"):
            flip_bits(name, scratch / name, args, chance)
    shutil.rmtree(scratch)
    sys.exit("\n".join(["FAILED, though no file was harmed.", *tracebacks]) if tracebacks else 0)


if __name__ == "__main__":
    main()
