"""Every check and timing that needs a GPU. Fails if a check does, or if an aim for an H100 is missed.

The timings are on a made-up cache of ImageNet-100's shape. Each is the wall time of one call on one GPU, in a process
of its own that has loaded the cache and warmed up. Each part has a time limit, and together they come to under eight
minutes. `--device cpu --rows 4 --width 8 --epochs 1` tries the timing code itself.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from synthetic import write_synthetic

import rapf

HERE = Path(__file__).parent


class Part(NamedTuple):
    grid: dict
    runs: int
    aim: int  # seconds
    limit: int  # seconds, for the whole process


PARTS = {
    "3 orders": Part({"orders": 3}, runs=3, aim=3, limit=50),
    "100 settings": Part({"orders": 1, "margin": "0.02:0.2:0.02", "fusion_bias": "0.45:0.9:0.05"}, 100, 30, 110),
}


def time_part(part: Part, args: argparse.Namespace) -> dict:
    """Return the seconds that the runs take in this process, and their mean Last."""
    cache = rapf.load_cache(args.cache)
    options = {"increment": 10, "preset": "paper", "validation": 0, "device": args.device, "workers": 1}
    with tempfile.TemporaryDirectory() as folder:
        rapf.sweep(cache, runs_dir=Path(folder, "warm-up"), orders=1, epochs=1, **options)
        start = time.perf_counter()
        results = rapf.sweep(cache, runs_dir=Path(folder, "timed"), epochs=args.epochs, **options, **part.grid)
        seconds = time.perf_counter() - start
    if results.failed or results.trained != part.runs:
        raise SystemExit(f"{results.trained} runs were trained, not {part.runs}. Failed: {results.failed}")
    return {"seconds": seconds, "last": mean(summary.last.mean for summary in results.summaries)}


def python(*words, limit: int, **options) -> subprocess.CompletedProcess:
    try:
        return subprocess.run([sys.executable, *map(str, words)], timeout=limit, cwd=HERE.parent, **options)
    except subprocess.TimeoutExpired:
        print(f"Stopped after {limit} s: {words}")
        return subprocess.CompletedProcess(words, 1)


def meets_aim(name: str, cache: Path) -> bool:
    part, words = PARTS[name], [Path(__file__).resolve(), *sys.argv[1:], f"--part={name}", f"--cache={cache}"]
    done = python(*words, limit=part.limit, stdout=subprocess.PIPE)
    if done.returncode:
        print(f"{name}: FAILED", flush=True)
        return False
    found = json.loads(done.stdout)
    print(f"{name}: {found['seconds']:.2f} s, Last {found['last']:.2f}. The aim is {part.aim} s.", flush=True)
    return found["seconds"] <= part.aim


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rows", type=int, default=1300, help="training rows a class")
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--part", choices=PARTS, help="only time this part, on --cache, and print JSON")
    parser.add_argument("--cache", type=Path)
    args = parser.parse_args()
    if args.part:
        print(json.dumps(time_part(PARTS[args.part], args)))
        return

    on_gpu, passed = args.device != "cpu", []
    if on_gpu:
        passed.append(not python("-m", "pytest", "-q", "-k", "cuda", limit=130).returncode)
    with tempfile.TemporaryDirectory() as scratch:
        cache = write_synthetic(Path(scratch, "made-up.h5"), 100, args.rows, width=args.width)
        passed += [meets_aim(name, cache) for name in PARTS]
    if on_gpu:
        words = HERE / "extraction.py", f"--device={args.device}", "--images=16384", "--only", "memory", "speed"
        passed.append(not python(*words, limit=150).returncode)
    if not on_gpu or any(vars(args)[size] != parser.get_default(size) for size in ("rows", "width", "epochs")):
        print("The aims are for a GPU and the default sizes, so these times say nothing of them.")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
