"""What `record.py` gave each release, and the tests give today's source. It uses rapf's public interface alone."""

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
from PIL import Image

import rapf

HERE = Path(__file__).parent
STORED = {"0.1": HERE / "stored", "0.2": HERE / "stored-0.2"}
EXAMPLES = HERE.parents[1] / "examples"
METHOD_FILES = [HERE / "own_methods.py"] + [
    EXAMPLES / f"{name}.py" for name in ("ideas", "least_squares", "low_rank_fusion", "mlp_adapter", "weighted_loss")
]
# Times, paths, prose, and what follows from how the code is written.
FREE_VALUES = {"seconds", "versions", "files", "warnings", "caveat", "command", "method_code", "state_bytes"}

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

OWN_METHODS = {
    "ideas.py:Distilled": METHODS["rapf"],
    "ideas.py:Averaged": METHODS["rapf"],
    "ideas.py:Prototypes": {},
    "least_squares.py:LeastSquares": {},
    "low_rank_fusion.py:LowRank": METHODS["rapf"] | {"rank": 3},
    "mlp_adapter.py:MLP": METHODS["rapf"] | {"hidden": 8},
    "weighted_loss.py:Weighted": METHODS["rapf"],
    "own_methods.py:Network": {},
    "own_methods.py:Tallies": {"temperature": 0.05},
    "own_methods.py:Steps": METHODS["rapf"],
    "own_methods.py:Sharp": METHODS["rapf"] | {"sampler": "exemplars", "exemplars": 3, "start": "identity"},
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
PINNED = {"0.1": [*METHODS, *(f"rapf {variant}" for variant in VARIANTS), "ncm label_noise=0.2"]}
PINNED["0.2"] = [
    *PINNED["0.1"],
    *("rapf start=identity", "rapf replay=balanced", "rapf sampler=exemplars", "rapf shots=1", "rapf imbalance=10"),
    *("auto imbalance=10", "gda imbalance=10", "auto shots=1", "fecam shots=1"),
]

_RAPF = [f"--set={name}={value}" for name, value in METHODS["rapf"].items() if name != "alpha"]
_TASKS = ["--cache=first.h5", "--increment=2", "--device=cpu", "--json"]
_OLD_DEFAULTS = "--preset=few-rows"  # the changelog's step
_FIRST_COMMANDS = {
    "run": ["run", *_TASKS, *_RAPF, "--alpha=0.8", "--orders=2", "--seed=3", "--preset=none", "--base=2"],
    "run with noise": ["run", *_TASKS, "--method=gda", "--label-noise=0.1"],
    "sweep": ["sweep", *_TASKS, "--method=ncm,fecam", "--set=fecam.a1=10,1000", "--orders=2", "--validation=0.25"],
    "sweep of rapf": ["sweep", *_TASKS, *_RAPF, "--alpha=0.4:0.8:0.4", "--seed=0,1", "--choose=avg", _OLD_DEFAULTS],
    "ablate": ["ablate", *_TASKS, *_RAPF, "--alpha=0.8", "--orders=1", _OLD_DEFAULTS],
}
_ALONE = ["run", "--device=cpu", "--json"]
JSON_COMMANDS = {
    "0.1": _FIRST_COMMANDS,
    "0.2": _FIRST_COMMANDS
    | {
        "run on shots": ["run", *_TASKS, *_RAPF, "--base=4", "--shots=3", "--also-score=later.h5", "--preset=none"],
        "run on a tail": ["run", *_TASKS, "--method=auto", "--imbalance=4", "--tail=last", "--orders=2"],
        "run of any sizes": [*_ALONE, "--cache=first.h5", "--method=joint", "--tasks=3+1+2"],
        "run by dataset": [*_ALONE, "--cache=both.h5", "--method=gda", "--tasks=by-dataset", "--shots=4"],
        "run of one's own": ["run", *_TASKS, "--method=least_squares.py:LeastSquares", "--set=ridge=1"],
        "sweep of protocols": ["sweep", *_TASKS, "--method=ncm,gda", "--shots=none,5", "--validation=0"],
    },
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


def make_cache(out, kept=slice(None), **options):
    """Import those features, with only the `kept` training rows."""
    source, arrays = Path(out).with_suffix(".npz"), features(**options)
    np.savez(source, **arrays | {name: arrays[name][kept] for name in ("train_x", "train_y")})
    return rapf.import_features(source, out=out, aligned=True)


def save_clip(folder):
    """Save a one-layer CLIP, whose random weights are the same on every machine."""
    import open_clip
    from safetensors.numpy import save_file

    config = {
        "embed_dim": 16,
        "vision_cfg": {"image_size": 16, "layers": 1, "width": 64, "patch_size": 8},
        "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 1},
    }
    random, tensors = np.random.RandomState(0), sorted(open_clip.CLIP(**config).state_dict().items())
    weights = {name: np.array(random.normal(0, 0.1, tensor.shape), "f4") for name, tensor in tensors}
    weights |= {name: weights[name] + 1 for name in weights if re.search(r"ln_\w+\.weight", name)}
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return folder


def paint(folder, *colours):
    """Make a class folder of ten shades of each colour."""
    for colour in colours:
        Path(folder, colour).mkdir(parents=True)
        for number in range(10):
            image = Image.new("RGB", (16, 16), colour)
            image.paste("grey", (0, 0, number + 1, 1))
            image.save(Path(folder, colour, f"{number}.png"))


def pinned_cache(folder):
    return rapf.load_cache(make_cache(Path(folder, "pinned.h5"), classes=range(12), rows=30, test_rows=300))


def pinned_figures(cache, setting):
    method, *changes = setting.split()
    params = (PINNED_RAPF if method == "rapf" else METHODS[method]) | dict(pair.split("=") for pair in changes)
    if method == "proof":
        params = {"exemplars": 5, "lr": 0.01}
    params |= {name: int(params[name]) for name in ("shots", "imbalance") if name in params}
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


def model_name(method):
    return f"{method.rpartition(':')[2]}.h5"


def load_model(path, method):
    """A model stores neither its precision, which belongs to the machine, nor the code of a user's method."""
    params = {"precision": "float32"} if "precision" in (METHODS | OWN_METHODS)[method] else {}
    return rapf.Classifier.load(
        path, device="cpu", params=params, **{"method": method} if method in OWN_METHODS else {}
    )


def csv_rows(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def recorded(release, name):
    return json.loads((STORED[release] / f"{name}.json").read_text())


def each_recorded(name):
    """Return (release, key) for every entry of each release's record of this name."""
    return [(release, key) for release in STORED for key in recorded(release, name)]


def assert_holds(value, old, tolerance=1e-4, where="the output"):
    """Each key that the release gave is there, with its value. There may be more keys.

    With no tolerance, the numbers may differ.
    """
    if isinstance(old, dict):
        for key in old:
            assert key in value, f"{where} lacks {key}"
            if key in FREE_VALUES:
                assert type(value[key]) is type(old[key]), f"{where}: {key}"
            else:
                assert_holds(value[key], old[key], tolerance, f"{where}: {key}")
    elif isinstance(old, list):
        assert isinstance(value, list | tuple), f"{where} is {value}"
        assert len(value) == len(old), where
        for number, (item, old_item) in enumerate(zip(value, old, strict=True)):
            assert_holds(item, old_item, tolerance, f"{where}[{number}]")
    elif isinstance(old, float):
        assert isinstance(value, int | float), f"{where} is {value}, and was {old}"
        assert tolerance is None or abs(value - old) <= tolerance, f"{where} is {value}, and was {old}"
    else:
        assert value == old, f"{where} is {value}, and was {old}"
