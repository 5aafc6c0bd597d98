"""Every check and timing that needs a GPU. Fails if a check does, or if an aim for an H100 is missed.

The timings are on a made-up cache of ImageNet-100's shape, with and without CUDA graphs. Each part has a time
limit, and together they come to under ten minutes. `--device cpu --rows 20` tries the script itself.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from synthetic import write_synthetic

HERE = Path(__file__).parent
AIMS = {"an order": 2, "100 settings": 30}  # seconds
COMMANDS = {
    "an order": ["run", "--orders=2"],  # the first warms CUDA up
    "100 settings": ["sweep", "--validation=0", "--set=margin=0.02:0.2:0.02", "--set=fusion_bias=0.45:0.9:0.05"],
}


def python(*words, limit: int, **options) -> subprocess.CompletedProcess:
    try:
        return subprocess.run([sys.executable, *map(str, words)], timeout=limit, cwd=HERE.parent, **options)
    except subprocess.TimeoutExpired:
        print(f"Stopped after {limit} s: {words}")
        return subprocess.CompletedProcess(words, 1)


def train(part: str, cache: Path, device: str, graphs: str) -> tuple[float, float] | None:
    """Return the seconds of learning and scoring, and the mean Last."""
    with tempfile.TemporaryDirectory() as runs:
        words = *COMMANDS[part], f"--cache={cache}", f"--device={device}", f"--runs-dir={runs}", "--json"
        environment = os.environ | {"RAPF_CUDA_GRAPHS": graphs}
        done = python(
            "-m", "rapf", *words, limit=40 if part == "an order" else 100, stdout=subprocess.PIPE, env=environment
        )
    if done.returncode or (printed := json.loads(done.stdout)).get("failed"):
        return None
    results = [row["runs"][-1] for row in printed.get("rows", [printed])]
    return sum(run["seconds"] for run in results), sum(run["last"] for run in results) / len(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rows", type=int, default=1300, help="training rows a class")
    args = parser.parse_args()
    passed = not python("-m", "pytest", "-q", "-k", "cuda", limit=150).returncode
    with tempfile.TemporaryDirectory() as scratch:
        cache = write_synthetic(Path(scratch, "made-up.h5"), 100, args.rows)
        for part, aim in AIMS.items():
            found = {graphs: train(part, cache, args.device, graphs) for graphs in "01"}
            for graphs, figures in found.items():
                outcome = "{:.2f} s, Last {:.2f}".format(*figures) if figures else "FAILED"
                print(f"{part}, RAPF_CUDA_GRAPHS={graphs}: {outcome}. The aim is {aim} s.", flush=True)
            passed &= all(found.values()) and min(found.values())[0] <= aim and abs(found["0"][1] - found["1"][1]) < 1
    images = [] if args.device == "cpu" else ["--images=16384"]
    passed &= not python(HERE / "extraction.py", f"--device={args.device}", *images, limit=150).returncode
    sys.exit(not passed)


if __name__ == "__main__":
    main()
