"""Measure `wide` against its aims, and fail if one is missed. Only `speed` and `scaling` need an idle machine.

speed     Last on cifar100-clip-b16 in the authors' order, with time and memory beside the release's ranpac
layers    Last on cifar38-clip-b16-layers, beside itself without the layers, and vis
others    Last and calibration error on every set, at several numbers of rows a class, beside the other methods
scaling   The time to learn made-up rows of 1,000 classes, as the rows grow to ImageNet-1K's
ablation  Accuracy on validation rows, without each group of terms
"""

import argparse
import json
import logging
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

import numpy as np
import torch
from commands import flags, measure
from release import common_cache, unpack_release
from sets import SHARED, Set, positive, validation_rows

from rapf.cache.embeddings import Backbone, Embeddings
from rapf.cache.extras import Extra
from rapf.incremental.learner import DataProfile
from rapf.incremental.methods import METHODS, find_method
from rapf.incremental.scenario import Scenario, divide_rows, seeded_order
from rapf.incremental.trainer import Trainer
from rapf.incremental.wide.method import Wide

LAYERED = "cifar38-clip-b16-layers"
SETS = {  # base and increment
    "dtd-clip-b32": (7, 10),
    "cars-clip-b32": (0, 14),
    "imagenet1k-clip-b32": (0, 100),
    LAYERED: (8, 10),
    "cifar50-clip-b16": (0, 5),
    "cifar100-clip-b16": (0, 10),
    "cifar100-dinov2": (0, 10),
}
SHOTS = ["1", "2", "5", "16", "all"]
OTHERS = [name for name in METHODS if name != "wide" and not find_method(name).load().is_reference]
MOST_ERROR = 0.05
ABLATIONS = {
    "wide": (),
    "No regression": ("regression", "layers_regression"),
    "No distance or spread": ("distance", "spread", "layers_distance", "layers_spread"),
    "No prototype or correction": ("prototype", "correction"),
    "No layers": ("layers",),
}


def row(*cells) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def heading(*cells) -> None:
    row(*cells)
    print("|---" + "|--:" * (len(cells) - 1) + "|")


def check(aims: dict[str, bool]) -> bool:
    for aim, is_met in aims.items():
        print(f"{'Met' if is_met else 'MISSED'}: {aim}", flush=True)
    return all(aims.values())


@cache
def read(file: Path) -> tuple[Embeddings, Embeddings]:
    """Return the training and the test rows."""
    arrays = np.load(file)
    names = tuple(map(str, arrays["names"]))
    classes = (
        tuple(map(str, range(len(names)))),
        names,
        arrays["text"],
        Backbone(file.stem, aligned="clip" in file.stem),
    )

    def split(name: str) -> Embeddings:
        rows = arrays[f"{name}_x"], arrays[f"{name}_y"].astype(np.int64)
        if "layers" not in arrays:
            return Embeddings(*rows, *classes)
        layers = arrays[f"{name}_codes"] * arrays["scale"].astype("f4") + arrays["offset"].astype("f4")
        return Embeddings(*rows, *classes, {"layers": Extra.of(layers)}, tuple(map(str, arrays["layers"])))

    return split("train"), split("test")


def taught(method, train: Embeddings, scenario: Scenario, number: int) -> tuple[Trainer, tuple[int, ...]]:
    """Learn the tasks that `rapf run` would, without scoring after each. Return the learner and the class order."""

    def kept_in(order: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        counts = train.counts().clip(max=scenario.shots)  # the first task too has few rows
        return counts, divide_rows(train.labels, counts, 0, order, 0, 0).learned

    classes, found = len(train.ids), find_method(method)
    counts, kept = kept_in(first := seeded_order(classes, 0))
    rows = min(float(np.median(counts[list(task)])) for task in scenario.tasks(first))
    params = found.defaults(DataProfile.of(train.select(range(classes), among=kept), rows), {})
    trainer, order = Trainer(found, params, 0, torch.device("cpu")), seeded_order(classes, number)
    for task in scenario.tasks(order):
        trainer.learn(train.select(task, among=kept_in(order)[1]))
    return trainer, order


def scored(trainer: Trainer, order: tuple[int, ...], test: Embeddings) -> tuple[float, float]:
    """Return the accuracy, and the expected calibration error over 15 bins."""
    answers, confidences = (each.numpy() for each in trainer.answer(test.features, test.layers))
    is_right = np.array(order)[answers] == test.labels
    gaps = np.bincount((15 * confidences).astype(int).clip(max=14), confidences - is_right)
    return 100 * float(is_right.mean()), float(np.abs(gaps).sum() / len(is_right))


def scenario_of(name: str, shots: str) -> Scenario:
    return Scenario(*SETS[name], shots=None if shots == "all" else int(shots))


def can_run(method: str, name: str) -> bool:
    return {"vis": name == LAYERED, "zero-shot": "clip" in name}.get(method, True)


def figures(args, name: str, shots: str, method: str, order: int, layers: bool = True) -> list[float] | None:
    """Return Last and the calibration error, or None for a method that cannot run there or is not asked for."""
    train, test = (rows if layers else rows.without("layers") for rows in read(args.shared / f"data/{name}.npz"))
    if not can_run(method, name):
        return None
    shots = "all" if shots != "all" and int(shots) >= train.counts().max() else shots
    kept = args.keep / f"{name}{'' if layers else '-bare'}_{shots}_{method}_{order}.json"
    if not kept.exists() and method in args.methods:
        kept.write_text(json.dumps(scored(*taught(method, train, scenario_of(name, shots), order), test)))
    return json.loads(kept.read_text()) if kept.exists() else None


def speed(args) -> bool:
    order = args.shared / "official/cifar100_order.yaml"
    options = flags({"base": 0, "increment": 10, "order_file": order, "device": "cpu"})
    heading("Method", "Avg", "Last", "Seconds", "GB")
    with tempfile.TemporaryDirectory() as folder:
        release = unpack_release(scratch := Path(folder))
        features = common_cache(Set("cifar100", args.shared / "data/cifar100-clip-b16.npz"), scratch, release)

        def run(method: str, source: Path | None) -> list[float]:
            words = "-m", "rapf", "run", "--cache", features, "--runs-dir", tempfile.mkdtemp(dir=scratch), "--json"
            start = time.perf_counter()
            printed, memory = measure(*words, *options, "--method", method, source=source)
            return [*(json.loads(printed)[k]["mean"] for k in ("avg", "last")), time.perf_counter() - start, memory]

        found = np.array([[run("wide", None), run("ranpac", release)] for _ in range(args.rounds)])
    medians, ratios = np.median(found, axis=0), found[:, 0, 2] / found[:, 1, 2]
    for name, (avg, last, seconds, memory) in zip(["wide", "The release's ranpac"], medians, strict=True):
        row(name, f"{avg:.2f}", f"{last:.2f}", f"{seconds:.0f}", f"{memory:.2f}")
    print(f"Each round's ratio of times: {', '.join(f'{ratio:.2f}' for ratio in ratios)}")
    (_, last, _, memory), ratio = medians[0], np.median(ratios)
    aims = {"Last 82.0": last >= 82, f"half the time ({ratio:.2f})": ratio <= 0.5, "3 GB": memory <= 3}
    return check(aims)


def layers(args) -> bool:
    heading("Order 0", "Last")
    runs = {"wide": ("wide", True), "wide without layers": ("wide", False), "vis": ("vis", True)}
    found = {name: figures(args, LAYERED, "all", method, 0, has) for name, (method, has) in runs.items()}
    if None in found.values():
        sys.exit("The part `layers` needs wide and vis among --methods.")
    for name, (last, _) in found.items():
        row(name, f"{last:.2f}")
    whole, bare, vis = (last for last, _ in found.values())
    aims = {"Last 89.8": whole >= 89.8, "1.0 from the layers": whole >= bare + 1, "no less than vis": whole >= vis}
    return check(aims)


def others(args) -> bool:
    """A method counts on the orders that both it and wide have had."""
    heading("Set", "Rows", "Orders", "wide", "Its error", "Best other (orders)", "wide's lead", "Not run")
    leads, errors = [], []
    for name in args.sets:
        for shots in args.shots:
            found = {m: [figures(args, name, shots, m, k) for k in range(args.orders)] for m in ("wide", *OTHERS)}
            ours, gaps = found.pop("wide"), {}
            for method, theirs in found.items():
                if pairs := [(a[0], b[0]) for a, b in zip(ours, theirs, strict=True) if a and b]:
                    gaps[method] = np.mean([a - b for a, b in pairs]), np.mean([b for _, b in pairs]), len(pairs)
            if not (ours := [each for each in ours if each]):
                continue
            last, error = np.mean(ours, axis=0)
            errors.append(error <= MOST_ERROR)
            own, against = (f"{last:.1f}", f"{error:.3f}" + ("" if errors[-1] else " MISSED")), ("", "")
            if gaps:
                lead, theirs, orders = gaps[best := min(gaps, key=gaps.get)]
                leads.append(lead >= (-0.2 if shots == "all" else -0.5))
                against = f"{best} {theirs:.1f} ({orders})", f"{lead:+.1f}" + ("" if leads[-1] else " MISSED")
            absent = ", ".join(method for method in OTHERS if method not in gaps and can_run(method, name))
            row(name, shots, len(ours), *own, *against, absent)
    aims = {"at most 0.2 behind, or 0.5 with few rows": leads, f"a calibration error of {MOST_ERROR}": errors}
    return check({f"{aim}, in {sum(met)} of {len(met)}": bool(met) and all(met) for aim, met in aims.items()})


def scaling(args) -> bool:
    heading("Rows", "Seconds", "Seconds for each 1,000 more")
    random, rates, before = np.random.default_rng(0), [], (0, 0.0)
    centres = random.standard_normal((10, args.classes // 10, 512), np.float32)
    for count in args.rows:
        trainer, seconds = Trainer(find_method("wide"), {}, 0, torch.device("cpu")), 0.0
        for number, means in enumerate(centres):
            labels, ids = np.arange(len(means)).repeat(count), tuple(f"{number}-{c}" for c in range(len(means)))
            features = means[labels] + 4 * random.standard_normal((len(labels), 512), np.float32)
            start = time.perf_counter()
            trainer.learn(Embeddings(features, labels, ids, ids, means, Backbone("made up", aligned=True)))
            seconds += time.perf_counter() - start
        rows = count * len(trainer.ids)
        rates.append((seconds - before[1]) / (rows - before[0]))
        before = rows, seconds
        row(f"{rows:,}", f"{seconds:.0f}", f"{1000 * rates[-1]:.2f}")
    return check({"the time for a further row does not grow": rates[2] <= 1.1 * rates[1]})


class Ablated(Wide):
    """Fits every ablation's blend to the same terms."""

    def __init__(self):
        super().__init__()
        self.ablation, self.evidences = "wide", dict.fromkeys(ABLATIONS, self._evidences())

    def _evidences(self):
        return {name: array for name, array in vars(self).items() if name.endswith("evidence")}

    def choose(self, ablation):
        vars(self).update(self.evidences[ablation], ablation=ablation)
        vars(self).pop("_weights", None)

    def _present(self):
        return [name for name in super()._present() if not name.startswith(ABLATIONS[self.ablation])]

    def _tune(self, *held_out):
        for ablation in ABLATIONS:
            self.choose(ablation)
            super()._tune(*held_out)
            self.evidences[ablation] = self._evidences()


def ablation(args) -> bool:
    heading("Set", "Rows", *ABLATIONS)
    for name in args.sets:
        rows = read(args.shared / f"data/{name}.npz")[0]
        held = validation_rows(rows.labels, min(0.25, 4000 / len(rows.labels)))
        for shots in args.shots:
            trainer, order = taught(Ablated, rows.take(np.flatnonzero(~held)), scenario_of(name, shots), 0)
            accuracies = []
            for each in ABLATIONS:
                trainer.learner.choose(each)
                accuracies.append(f"{scored(trainer, order, rows.take(np.flatnonzero(held)))[0]:.1f}")
            row(name, shots, *accuracies)
    return True


def main() -> None:
    parts = {part.__name__: part for part in (speed, layers, others, scaling, ablation)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS), metavar="SET")
    parser.add_argument("--shots", nargs="+", choices=SHOTS, default=SHOTS)
    parser.add_argument("--methods", nargs="*", choices=["wide", *OTHERS], default=["wide", *OTHERS])
    parser.add_argument("--orders", type=positive, default=3)
    parser.add_argument("--rounds", type=positive, default=3, help="for `speed`")
    parser.add_argument("--keep", type=Path, help="a folder that keeps each accuracy, and lends those that it has")
    parser.add_argument("--classes", type=positive, default=1000, help="for `scaling`, in ten tasks")
    parser.add_argument("--rows", type=positive, nargs=3, default=[128, 400, 1280], help="a class, for `scaling`")
    parser.add_argument("--shared", type=Path, default=SHARED, help="the folder that holds data/ and official/")
    args = parser.parse_args()
    logging.getLogger("rapf").setLevel(logging.ERROR)
    if set(args.parts) != {"scaling"} and not (args.shared / "data").is_dir():
        sys.exit(f"Nothing was measured, for want of {args.shared / 'data'}. Name its folder with --shared.")
    with tempfile.TemporaryDirectory() as scratch:
        args.keep = args.keep or Path(scratch)
        args.keep.mkdir(parents=True, exist_ok=True)
        passed = [parts[name](args) for name in args.parts]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
