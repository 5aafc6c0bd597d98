"""What `record.py` gave the release, and the tests give today's source. It uses rapf's public interface alone."""

import contextlib
import csv
import inspect
import io
import json
import logging
import re
import runpy
from pathlib import Path
from unittest import mock

import numpy as np

import rapf

STORED = Path(__file__).parent / "stored"
COMMANDS = "extract", "import", "info", "run", "sweep", "ablate", "reproduce", "report", "learn", "predict"

# Each method, with parameters that keep its model small and its arithmetic in float32.
METHODS = {
    "rapf": {"precision": "float32", "epochs": 5, "lr": 0.02, "replay": 60, "alpha": 0.8},
    "auto": {},
    "zero-shot": {},
    "ncm": {},
    "gda": {},
    "fecam": {},
    "ranpac": {"columns": 48},
    "ranpac-star": {"columns": 32},
    "proof": {"exemplars": 3, "epochs": 2},
    "joint": {},
}

PINNED_RAPF = {"precision": "float32", "epochs": 12, "lr": 0.01, "replay": 120, "alpha": 1.2, "margin": 0.6}
VARIANTS = [
    "fusion=plain",
    "fusion=none",
    "fusion_bias=0.2",
    "pairs=random",
    "pairs=none",
    "alpha=auto",
    "sampler=pass",
    "sampler=napa",
    "hinge=euclidean",
    "hinge_rows=0",
    "replay=0",
    "replay_classes=1",
    "shrinkage=on",
]
PINNED = [*METHODS, *(f"rapf {variant}" for variant in VARIANTS), "ncm label_noise=0.2"]

_RAPF = [f"--set={name}={value}" for name, value in METHODS["rapf"].items() if name != "alpha"]
_TASKS = ["--cache=first.h5", "--increment=2", "--device=cpu", "--json"]
_OLD_DEFAULTS = "--preset=few-rows"  # the changelog's step
JSON_COMMANDS = {
    "run": ["run", *_TASKS, *_RAPF, "--alpha=0.8", "--orders=2", "--seed=3", "--preset=none", "--base=2"],
    "run with noise": ["run", *_TASKS, "--method=gda", "--label-noise=0.1"],
    "sweep": ["sweep", *_TASKS, "--method=ncm,fecam", "--set=fecam.a1=10,1000", "--orders=2", "--validation=0.25"],
    "sweep of rapf": ["sweep", *_TASKS, *_RAPF, "--alpha=0.4:0.8:0.4", "--seed=0,1", "--choose=avg", _OLD_DEFAULTS],
    "ablate": ["ablate", *_TASKS, *_RAPF, "--alpha=0.8", "--orders=1", _OLD_DEFAULTS],
}


def features(classes=range(6), rows=16, test_rows=8, width=12):
    """Return the arrays of an .npz file. Classes overlap, have shapes of their own, and come in similar threes."""
    parts = {"train_x": [], "test_x": [], "text": []}
    for number in classes:
        random = np.random.RandomState(number)  # NumPy never changes this generator's stream
        centre = np.random.RandomState(1000 + number // 3).randn(width) + 0.55 * random.randn(width)
        shape = random.randn(width, width) * np.geomspace(2, 0.2, width)[:, None] / width**0.5
        parts["text"].append([centre + 0.25 * random.randn(width)])
        parts["train_x"].append(centre + random.randn(rows, width) @ shape)
        parts["test_x"].append(centre + random.randn(test_rows, width) @ shape)
    arrays = {name: np.concatenate(part).astype("f4") for name, part in parts.items()}
    labels = np.arange(len(classes))
    names = np.array([f"class {number}" for number in classes])
    return arrays | {"train_y": labels.repeat(rows), "test_y": labels.repeat(test_rows), "names": names}


def make_cache(out, **options):
    source = Path(out).with_suffix(".npz")
    np.savez(source, **features(**options))
    return rapf.import_features(source, out=out, aligned=True)


def pinned_cache(folder):
    return rapf.load_cache(make_cache(Path(folder, "pinned.h5"), classes=range(12), rows=30, test_rows=300))


def pinned_figures(cache, setting):
    method, *changes = setting.split()
    params = (PINNED_RAPF if method == "rapf" else METHODS[method]) | dict(pair.split("=") for pair in changes)
    if method == "proof":
        params = {"exemplars": 5, "lr": 0.01}
    result = rapf.run(cache, method=method, increment=3, preset="none", device="cpu", save=False, **params).runs[0]
    losses = [task["loss"] for task in result.tasks] if method == "rapf" else []
    return {"accuracy": result.accuracy, "pairs": result.pairs, "loss": losses}


def command(*words):
    """Run `python -m rapf` in this process, and return what it prints. It must succeed."""
    printed, log = io.StringIO(), logging.getLogger("rapf")
    handlers, level = log.handlers[:], log.level
    with mock.patch("sys.argv", ["rapf", *map(str, words)]), contextlib.redirect_stdout(printed):
        try:
            runpy.run_module("rapf", run_name="__main__")
        except SystemExit as stop:
            assert not stop.code, f"rapf {words} ended with the status {stop.code}"
        finally:
            log.handlers[:] = handlers
            log.setLevel(level)
    return printed.getvalue()


def flags(name):
    """Return the options that a command's help lists."""
    columns = re.findall(r"^  (--.*?)(?:  |$)", command(name, "--help"), re.MULTILINE)
    return sorted(re.findall(r"--[\w-]+", " ".join(columns)))


def signature(name):
    """Return the name, kind and default of each parameter of `rapf.NAME`."""
    function = rapf
    for part in name.split("."):
        function = getattr(function, part)
    return [
        [each.name, each.kind.name, "required" if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def confidences(classifier, cache):
    """Return each test row's label, and its confidence in each class."""
    predictions = classifier.predict(rapf.load_cache(cache).test.features[::4], top=len(classifier.labels))
    return [{"label": p.label, "confidences": dict(zip(p.labels, p.confidences, strict=True))} for p in predictions]


def load_model(path, method):
    """A model does not store its precision, which belongs to the machine."""
    return rapf.Classifier.load(path, device="cpu", params={"precision": "float32"} if method == "rapf" else {})


def csv_rows(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def recorded(name):
    return json.loads((STORED / f"{name}.json").read_text())
