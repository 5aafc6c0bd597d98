"""Store files that a release made, and what it answered. Run it with that release's source alone:

    mkdir release && git archive e032e0a src | tar -x -C release
    PYTHONPATH=release/src python tests/release/record.py

That commit is 0.2, and 9ea6b70 is 0.1. Never record with later source to make a test pass, and never record a release
again. Its files stand for those that users have.
"""

import contextlib
import dataclasses
import hashlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
import release_inputs as inputs
import release_programs as programs
from release_inputs import command

import rapf

RELEASE = "0.2" if hasattr(rapf, "RAPF") else "0.1"
STORED = inputs.STORED[RELEASE]
COMMANDS = ["extract", "import", "info", "run", "sweep", "ablate", "reproduce", "report", "learn", "predict"]
FUNCTIONS = [
    *("extract_features", "import_features", "load_cache", "run", "load_result", "learn"),
    *("Classifier", "Classifier.load", "Classifier.learn", "Classifier.predict", "Classifier.save"),
    *("Estimator", "Estimator.fit", "Estimator.partial_fit", "Estimator.predict", "Estimator.predict_proba"),
]
if RELEASE == "0.2":
    COMMANDS += ["concat", "compare", "evaluate", "undo", "forget", "rename", "export"]
    FUNCTIONS += [
        *("cache_from_arrays", "concat_caches", "sweep", "load_results", "check_method"),
        *("Results.to_frame", "Results.save_report", "Estimator.predict_log_proba", "Estimator.decision_function"),
        *(f"Classifier.{name}" for name in ("evaluate", "forget", "rename", "undo", "discard_undo", "export")),
    ]


def write(name, entries):
    """Write a line for each entry, with floats to six places."""
    rounded = json.loads(json.dumps(entries), parse_float=lambda text: round(float(text), 6))
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in rounded.items())
    (STORED / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")


def store(name, folder, place=""):
    """Copy a cache or a model. Its header's absolute paths get `place` for the working folder."""
    with h5py.File(name) as source, h5py.File(folder / name, "w") as copy:
        header = bytes(source["header"][()]).replace(f"{Path.cwd()}/".encode(), place.encode())
        copy.attrs.update(source.attrs)
        copy.attrs.modify("header_sha256", hashlib.sha256(header).hexdigest())
        copy["header"] = np.bytes_(header)
        for key in source.keys() - {"header"}:
            source.copy(key, copy)


@contextlib.contextmanager
def new_folder():
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for file in [*STORED.glob("*.h5"), *inputs.METHOD_FILES]:
            shutil.copy(file, scratch)
        yield


@new_folder()
def store_caches():
    inputs.make_cache("first.h5")
    inputs.make_cache("later.h5", classes=range(6, 9))
    if RELEASE == "0.2":
        inputs.make_cache("unequal.h5", classes=range(9, 12), kept=np.r_[:16, 16:21, 32:34])
        rapf.concat_caches(["first.h5", "later.h5"], "both.h5")
    for file in Path().glob("*.h5"):
        store(file.name, STORED)


def store_runs():
    """Each command starts from an empty folder of results, as in its test."""
    outputs = {}
    for name, words in inputs.JSON_COMMANDS[RELEASE].items():
        with new_folder():
            outputs[name] = json.loads(command(*words))
            shutil.copytree("runs", STORED / "runs", dirs_exist_ok=True)
    write("commands", outputs)
    with new_folder():
        for method in "auto", "zero-shot", "joint":
            rapf.run("first.h5", method=method, increment=2, device="cpu", runs_dir=STORED / "runs")
    results = {file.name: rapf.load_result(file) for file in sorted(STORED.glob("runs/[!.]*.json"))}
    metrics = "accuracy", "avg", "last", "forgetting", "pairs"
    write("results", {name: {m: getattr(result, m) for m in metrics} for name, result in results.items()})
    command("report", STORED / "runs", f"--out={STORED / 'report.csv'}")


@new_folder()
def store_models():
    """In 0.1 a model has one task. In 0.2 it goes on to a class by name, if it can, and to classes of unequal size."""
    answers = {}
    for method, params in (inputs.METHODS | (inputs.OWN_METHODS if RELEASE == "0.2" else {})).items():
        name, options = inputs.model_name(method), {"method": method, "params": params, "seed": 1, "device": "cpu"}
        rapf.learn(name, "first.h5", **options)
        if RELEASE == "0.2":
            if method in ("auto", "gda", "zero-shot"):
                rapf.learn(name, classes={programs.NAMED: inputs.features([12])["text"][0]}, **options)
            rapf.learn(name, "unequal.h5", **options)
        store(name, STORED / "models")
        classifier = inputs.load_model(name, method)
        answers[method] = {"calibrated": classifier.calibrated, "before": inputs.confidences(classifier, "first.h5")}
        answers[method]["estimate"] = dataclasses.asdict(classifier.learn("later.h5").estimate)
        answers[method]["after"] = inputs.confidences(classifier, "first.h5")[::2]
    write("models", answers)


@new_folder()
def store_model_of_images():
    clip = inputs.save_clip(Path("clip").resolve())
    options = {"model": clip, "templates": ["a {} square"], "decoders": 0, "device": "cpu", "precision": "float32"}
    for folder, colours in ("january", ["red", "blue"]), ("february", ["green"]):
        inputs.paint(folder, *colours)
        rapf.learn("images.h5", folder, **options)
    store("images.h5", STORED / "models", place="/moved/")
    return programs.model_of_images(clip)


def store_programs():
    returned = {"model_of_images": store_model_of_images()}
    for program in programs.PROGRAMS:
        with new_folder():
            returned[program.__name__] = program()
    write("programs", returned)
    with new_folder():
        cases = [(change, method) for method in inputs.METHODS | inputs.OWN_METHODS for change in programs.CHANGES]
        write("changes", {f"{method}, {change}": programs.answers_after(change, method) for change, method in cases})


def main():
    if STORED.exists():
        sys.exit(f"{STORED} is recorded already.")
    if "weighted_avg" in rapf.run(method="ncm", save=False).to_dict():
        sys.exit("This is later source than a release. Put the release's on PYTHONPATH.")
    (STORED / "models").mkdir(parents=True)
    store_caches()
    with new_folder():
        cache = inputs.pinned_cache(".")
        write("pinned", {setting: inputs.pinned_figures(cache, setting) for setting in inputs.PINNED[RELEASE]})
    store_runs()
    store_models()
    write("flags", {name: inputs.flags(name) for name in COMMANDS})
    write("signatures", {name: inputs.signature(name) for name in FUNCTIONS})
    if RELEASE == "0.2":
        store_programs()


if __name__ == "__main__":
    main()
