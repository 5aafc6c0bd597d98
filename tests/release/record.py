"""Write stored/: files that the release made, and what it answered. Run it with the release's source alone:

    mkdir release && git archive 9ea6b70 src | tar -x -C release
    PYTHONPATH=release/src python tests/release/record.py

Never record with later source to make a test pass. These files stand for those that users have.
"""

import contextlib
import dataclasses
import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import release_inputs as inputs
from release_inputs import STORED, command

import rapf

FUNCTIONS = [
    *("extract_features", "import_features", "load_cache", "run", "load_result", "learn"),
    *("Classifier", "Classifier.load", "Classifier.learn", "Classifier.predict", "Classifier.save"),
    *("Estimator", "Estimator.fit", "Estimator.partial_fit", "Estimator.predict", "Estimator.predict_proba"),
]


def write(name, entries):
    """Write a line for each entry, with floats to six places."""
    rounded = json.loads(json.dumps(entries), parse_float=lambda text: round(float(text), 6))
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in rounded.items())
    (STORED / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")


def store_caches():
    """A cache records its source's absolute path, which is replaced here by the file's name."""
    from rapf.cache.embeddings import Provenance

    def unplaced(*facts, source, **more):
        return Provenance(*facts, source=Path(source).name, **more)

    with mock.patch("rapf.extract.imports.Provenance", unplaced):
        inputs.make_cache("first.h5")
        inputs.make_cache("later.h5", classes=range(6, 9))
    for name in "first.h5", "later.h5":
        shutil.copy(name, STORED)


def store_runs():
    write("commands", {name: json.loads(command(*words)) for name, words in inputs.JSON_COMMANDS.items()})
    for method in "auto", "zero-shot", "joint":
        rapf.run("first.h5", method=method, increment=2, device="cpu")
    shutil.copytree("runs", STORED / "runs")
    results = {file.name: rapf.load_result(file) for file in sorted(Path("runs").glob("[!.]*.json"))}
    metrics = "accuracy", "avg", "last", "forgetting", "pairs"
    write("results", {name: {m: getattr(result, m) for m in metrics} for name, result in results.items()})
    command("report", "--out=report.csv")
    shutil.copy("report.csv", STORED)


def store_models():
    answers = {}
    for method, params in inputs.METHODS.items():
        path = STORED / "models" / f"{method}.h5"
        rapf.learn(path.name, "first.h5", method=method, params=params, seed=1, device="cpu")
        shutil.copy(path.name, path)
        classifier = inputs.load_model(path, method)
        answers[method] = {"calibrated": classifier.calibrated, "before": inputs.confidences(classifier, "first.h5")}
        answers[method]["estimate"] = dataclasses.asdict(classifier.learn("later.h5").estimate)
        answers[method]["after"] = inputs.confidences(classifier, "first.h5")[::2]
    write("models", answers)


def main():
    if hasattr(rapf, "RAPF"):
        sys.exit("This is later source than the release. Put the release's on PYTHONPATH.")
    shutil.rmtree(STORED, ignore_errors=True)
    (STORED / "models").mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        store_caches()
        store_runs()
        store_models()
        write("flags", {name: inputs.flags(name) for name in inputs.COMMANDS})
        write("signatures", {name: inputs.signature(name) for name in FUNCTIONS})
        cache = inputs.pinned_cache(scratch)
        write("pinned", {setting: inputs.pinned_figures(cache, setting) for setting in inputs.PINNED})


if __name__ == "__main__":
    main()
