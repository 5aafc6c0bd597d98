"""Run the methods that train the backbone on 20 classes of cifar100-sample in four tasks, with a pretrained ViT-Tiny.

`table` prints each one's accuracy and time beside ncm's, and fails unless each of the nine ends above finetune and
above 40. It keeps every run as it ends, so the same command goes on where it stopped.
`step` fails if a step of finetune, with its decoding and its update, takes over 1.1 times a bare pass of the model.
"""

import argparse
import os
import statistics
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from commands import command, flags, measure
from sets import SHARED

MODEL = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
CLASSES, INCREMENT, LEAST_LAST, MOST_RATIO = 20, 5, 40, 1.1

# The published schedules take hours on a CPU. Fewer epochs of smaller batches make about as many steps, but ViT-Tiny
# then loses its features at a rate of 0.001. A memory of 2,000 would keep all 600 images.
# These were chosen at 112 pixels, on 6 of each class's 30 training images.
SHORT = {"epochs": 3, "batch_size": 8}
WHOLE = {"epochs": 2, "batch_size": 8, "lr": 5e-5, "head_lr": 1e-3}
SETTINGS = {  # the slowest first
    "foster": WHOLE,
    "der": WHOLE | {"exemplars": 20},
    "coil": WHOLE | {"exemplars": 20, "scale": 16},
    "icarl": WHOLE | {"exemplars": 20},
    "l2p++": SHORT,
    "dualprompt": SHORT,
    "coda": SHORT,
    "slca": SHORT,
    "finetune": WHOLE,
    "adam-adapter": SHORT,
    "ncm": {},
}


def sample_cache(folder: Path, archive: Path) -> Path:
    """Extract the first classes by name, unless that has been done."""
    if not (cache := folder / "sample.h5").exists():
        if not archive.exists():
            sys.exit(f"There is no {archive}. Give the folder that holds data/{archive.name} with --shared.")
        with tarfile.open(archive) as tar:
            images = [member for member in tar if member.name.endswith(".png")]
            names = sorted({Path(member.name).parent.name for member in images})[:CLASSES]
            tar.extractall(folder, [each for each in images if Path(each.name).parent.name in names], filter="data")
        measure("-m", "rapf", "extract", "--dataset", folder / "cifar100-sample", "--model", MODEL, "--out", cache)
    return cache


def table(cache: Path, args: argparse.Namespace) -> bool:
    """Print a row as each run ends, and return whether one has missed."""
    os.environ["OMP_NUM_THREADS"] = str(max(1, os.cpu_count() // args.at_once))
    print("| Method | Changed settings | Avg | Last | Trained weights | State, MB | Seconds |\n" + "|---" * 7 + "|")

    def last_of(method: str) -> float:
        params = {} if args.published else SETTINGS[method]
        options = flags({"method": method, "increment": INCREMENT, "device": args.device}, params)
        found = command("run", cache, args.folder / "runs", *options)
        cells = [
            f"`{method}`",
            ", ".join(f"{name}={value}" for name, value in params.items()),
            *(f"{found[metric]['mean']:.1f}" for metric in ("avg", "last")),
            f"{found['trained_weights']:,}",
            f"{found['runs'][0]['state_bytes'] / 1e6:.2f}",
            f"{found['runs'][0]['seconds']:.0f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
        return found["last"]["mean"]

    with ThreadPoolExecutor(args.at_once) as pool:
        lasts = dict(zip(args.methods, pool.map(last_of, args.methods), strict=True))
    ncm, bar = lasts.pop("ncm", 0), max(lasts.pop("finetune", 0), LEAST_LAST)
    if below := [method for method, last in lasts.items() if last < ncm]:
        print(f"\nBelow ncm: {', '.join(below)}")
    if missed := [method for method, last in lasts.items() if last <= bar]:
        print(f"\nMISSED, with a Last of at most {bar:.1f}: {', '.join(missed)}")
    return bool(missed)


def step(path: Path, args: argparse.Namespace) -> bool:
    """Time finetune on two batches, and timm's own model on as many ready pixels, in turns."""
    import timm
    import torch

    import rapf
    from rapf.devices import pick_device
    from rapf.incremental.backbone.inputs import ImageInputs
    from rapf.incremental.methods import find_method
    from rapf.incremental.trainer import Trainer

    cache, device, size = rapf.load_cache(path), pick_device(args.device), args.batch_size
    inputs, rows = ImageInputs.of(cache, None, device), cache.train.take(torch.arange(2 * size).numpy())
    model = timm.create_model(MODEL.removeprefix("timm/"), pretrained=True, num_classes=CLASSES).to(device)
    pixels, labels = torch.randn(size, 3, 224, 224, device=device), torch.arange(size, device=device) % CLASSES
    ours, bare = [], []
    for _ in range(1 + args.rounds):  # the first warms up
        trainer = Trainer(find_method("finetune"), {"epochs": 1, "batch_size": size}, 0, device, 1, inputs)
        dtype, start = getattr(torch, trainer.learner.precision), args.clock()
        trainer.learn(rows)
        ours.append((middle := args.clock()) - start)
        for _ in range(2):
            model.zero_grad()
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                loss = torch.nn.functional.cross_entropy(model(pixels), labels)
            loss.backward()
        model.head.bias.grad.cpu()  # waits for a GPU
        bare.append(args.clock() - middle)
    ratios = [mine / theirs for mine, theirs in zip(ours[1:], bare[1:], strict=True)]
    ratio = statistics.median(ratios)
    print(
        f"A step of {size} images in {trainer.learner.precision}: finetune {statistics.median(ours[1:]) / 2:.2f} s, "
        f"a bare pass {statistics.median(bare[1:]) / 2:.2f} s. "
        f"Ratio {ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f}){' MISSED' if ratio > MOST_RATIO else ''}"
    )
    return ratio > MOST_RATIO


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["table", "step"])
    parser.add_argument("--methods", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--published", action="store_true", help="run the table with every default")
    parser.add_argument("--at-once", type=int, default=2, help="runs, which share the cores")
    parser.add_argument("--batch-size", type=int, default=32, help="of the timed steps")
    parser.add_argument("--rounds", type=int, default=5, help="of the timed steps")
    cpu_time = {"action": "store_const", "const": time.process_time, "default": time.perf_counter, "dest": "clock"}
    parser.add_argument("--cpu-time", **cpu_time, help="time steps by the process's CPU time, on a busy machine")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--folder", type=Path, default=Path("runs/backbone"), help="for the images, cache and runs")
    parser.add_argument("--shared", type=Path, default=SHARED)
    args = parser.parse_args()
    cache = sample_cache(args.folder.absolute(), args.shared / "data/cifar100-sample.tar.gz")
    sys.exit({"table": table, "step": step}[args.part](cache, args))


if __name__ == "__main__":
    main()
