"""Programs written from the docs of 0.2. `record.py` stored what each returned there, and the tests compare.

They run in a folder that holds the release's caches and the files of `METHOD_FILES`.
"""

import json
import shutil
from operator import attrgetter
from pathlib import Path

import numpy as np
from release_inputs import METHODS, OWN_METHODS, STORED, command, csv_rows, features, load_model, model_name, paint

import rapf

RUNS, MODELS = STORED["0.2"] / "runs", STORED["0.2"] / "models"
NAMED = "class 12"  # added by its name, where a method can do that
QUICK = {"epochs": 3, "lr": 0.02, "replay": 40, "precision": "float32"}


def read(thing, names):
    return {name: attrgetter(name)(thing) for name in names.split()}


def printed(*words):
    return json.loads(command(*words, "--json"))


def json_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def numbers(cell):
    try:
        return float(cell)
    except ValueError:
        return cell


def table(path):
    return [{column: numbers(cell) for column, cell in row.items()} for row in csv_rows(path)]


def part_of_first(kept, names=None):
    """Return a cache with some of the training rows of first.h5, which are sixteen a class."""
    first = rapf.load_cache("first.h5")
    train, test = first.train, first.test
    arrays = train.features[kept], train.labels[kept], test.features, test.labels
    return rapf.cache_from_arrays(*arrays, text=train.text, names=names or train.names, aligned=True)


def lesson_facts(lesson):
    estimate = lesson.estimate and read(lesson.estimate, "accuracy interval correct rows")
    harms = lesson.harms and [read(harm, "label lost_to") for harm in lesson.harms]
    classes = [read(each, "label new rows tested correct") for each in lesson.classes]
    counts = read(lesson, "repeats unreadable conflicts relabelled")
    return counts | {"classes": classes, "estimate": estimate, "harms": harms}


# Stored models.


def answers(classifier):
    """Return what it says of a row of each of some classes, known or not."""
    rows = features([0, 1, 4, 6, 9, 11, 12], test_rows=1)["test_x"]
    predictions = classifier.predict(rows, top=2)
    return read(classifier, "labels calibrated") | {
        "best": [prediction.label for prediction in predictions],
        "confidences": [prediction.confidences for prediction in predictions],
        # The changelog says that it changed for a class that has only a name.
        "familiarity": [prediction.familiarity for prediction in predictions if prediction.label != NAMED],
    }


def more_rows(classifier):
    arrays = features([0, 9, 12], rows=30)
    fresh = np.arange(90) % 30 >= 24
    parts = arrays["train_x"][fresh], arrays["train_y"][fresh], arrays["test_x"], arrays["test_y"]
    classifier.learn(rapf.cache_from_arrays(*parts, text=arrays["text"], names=arrays["names"], aligned=True))


SWAPPED = [f"class {number}" for number in (1, 0, 2, 3, 4, 5)]
CHANGES = {
    "nothing": lambda classifier: None,
    "undo": lambda classifier: classifier.undo(),
    "forget the last task": lambda classifier: classifier.forget("unequal.h5"),
    "forget rows": lambda classifier: classifier.forget(part_of_first(slice(0, None, 4))),
    "forget a class": lambda classifier: classifier.forget(classes=["class 1"]),
    "merge": lambda classifier: classifier.rename("class 1", "class 0", merge=True),
    "relabel": lambda classifier: classifier.learn(part_of_first(slice(0, None, 8), SWAPPED), relabel=True),
    "more rows": more_rows,
    "new classes": lambda classifier: classifier.learn("later.h5"),
}


def answers_after(change, method):
    """Change a stored model, save it, and open it again."""
    shutil.copy(MODELS / model_name(method), "model.h5")
    classifier = load_model("model.h5", method)
    try:
        CHANGES[change](classifier)
    except rapf.RapfError:
        return "refused"
    classifier.save("model.h5")
    return answers(load_model("model.h5", method))


def model_of_images(clip):
    paint("photos", "red", "blue", "green", "yellow")
    classifier = rapf.Classifier.load(MODELS / "images.h5", model=clip, decoders=0, device="cpu", precision="float32")
    images = [f"photos/{colour}/3.png" for colour in ("red", "green", "yellow")]
    before = [read(prediction, "source labels confidences") for prediction in classifier.predict(images, top=3)]
    lesson = lesson_facts(classifier.learn("photos"))
    after = [read(prediction, "labels confidences") for prediction in classifier.predict(images, top=3)]
    return {"before": before, "lesson": lesson, "after": after}


# Programs that take no argument.


def sweep_in_python():
    results = rapf.sweep("first.h5", method=["ncm", "gda"], params={"gda.a": [0.1, 10]}, increment=2, orders=2)
    again = rapf.sweep("first.h5", method="gda", a="0.1:10:9.9", increment=2, orders=2)
    assert results.save_report("paper.md", compare=["ncm", "gda a=10"]).read_text(encoding="utf-8")
    assert "<table" in results._repr_html_()
    assert "<table" in results.best._repr_html_()
    return {
        "counts": [read(each, "trained reused failed pruned") for each in (results, again)],
        "summaries": [read(each, "avg.mean last.mean last.std forgetting.mean") for each in results.summaries],
        "best": results.best.to_dict(),
        "winners": [summary.runs[0].params for summary in results.winners],
        "loaded": rapf.load_results("runs", choose="avg").best.runs[0].params,
    }


def frames_of_stored_results():
    results, found = rapf.load_results(RUNS), {}
    for per in "setting", "run", "task":
        frame = results.to_frame(per)
        sums = {name: float(column.sum()) for name, column in frame.select_dtypes("number").items()}
        found[per] = {"rows": len(frame), "columns": dict.fromkeys(frame.columns, True), "sums": sums}
    return found


def compare_stored_results():
    files = [file for method in ("ncm", "fecam") for file in RUNS.glob(f"{method}-*.json")]
    Path("runs").mkdir()
    for file in files:
        shutil.copy(file, "runs")
    return printed("compare", "fecam a1=1000", "ncm")


def experiment_file():
    Path("order.yaml").write_text("class_order: [2, 0, 1]")
    Path("paper.yaml").write_text("""
orders: 2
seeds: [1]
validation: 0.25
choose: avg
caption: Our results
label: tab:ours
datasets:
  First:
    cache: first.h5
    also_score: [later.h5]
    scenarios:
      Plain: {base: 0, increment: 3}
      Hard: {tasks: 4+2, shots: 5, label_noise: 0.1}
  Later:
    cache: later.h5
    order_files: [order.yaml]
    scenarios:
      Tail: {base: 2, increment: 1, imbalance: 3, tail: last}
rows:
  Means: ncm
  Tuned: {method: gda, set: {a: [0.01, 10]}}
ablation:
  datasets: First
  scenarios: [Plain]
  caption: Parts
  label: tab:parts
  rows:
    No fusion: &quick {method: rapf, preset: none, set: {epochs: 2, replay: 40, precision: float32, fusion: none}}
    Fusion: {<<: *quick, set: {epochs: 2, replay: 40, precision: float32}}
out: [results.tex, results.csv, results.md]
""")
    output = printed("sweep", "paper.yaml", "--device=cpu")
    latex = Path("results.tex").read_text(encoding="utf-8")
    assert all(words in latex for words in ("Our results", r"\label{tab:ours}", r"\label{tab:parts}", "No fusion"))
    columns = dict.fromkeys(csv_rows("results.csv")[0], True)
    again = read(rapf.sweep("paper.yaml", device="cpu"), "trained reused")
    return {"json": output, "columns": columns, "again": again}


def watch_a_run():
    seen = []

    def on_task(learner, figures):
        seen.append(dict(figures) | {"weight": list(learner.adapter.weight.shape)})

    rapf.run("first.h5", increment=3, alpha="auto", preset="none", device="cpu", on_task=on_task, **QUICK)
    return seen


def own_method_in_python():
    rapf.check_method("least_squares.py:LeastSquares", ridge=0.5)
    options = {"increment": 3, "preset": "none", "device": "cpu", "also_score": ["later.h5"]}
    runs = [
        rapf.run("first.h5", method=method, **options, **OWN_METHODS[method]).runs[0]
        for method in ("own_methods.py:Network", "own_methods.py:Tallies", "own_methods.py:Steps")
    ]
    return [read(run, "method method_source accuracy params tasks") for run in runs]


def caches_in_python():
    arrays = features()
    parts = [arrays[name] for name in ("train_x", "train_y", "test_x", "test_y")]
    cache = rapf.cache_from_arrays(*parts, text=arrays["text"], names=arrays["names"], aligned=True, dataset="mine")
    joined = rapf.load_cache(rapf.concat_caches(["first.h5", "later.h5"], "joined.h5"))
    facts = "sha256 provenance.dataset train.ids train.names test.backbone.aligned"
    return {
        "made": read(cache, facts),
        "run": rapf.run(cache, method="ncm", save=False).to_dict(),
        "joined": read(joined, facts),
        "stored": read(rapf.load_cache("both.h5"), facts),
        "command": command("concat", "first.h5", "later.h5", "--out=again.h5"),
    }


def corrections_in_python():
    classifier = rapf.Classifier(method="gda", device="cpu")
    found = {"first": lesson_facts(classifier.learn("first.h5"))}
    found["dry run"] = lesson_facts(classifier.learn("later.h5", dry_run=True))
    found["conflicts"] = lesson_facts(classifier.learn(part_of_first(slice(0, None, 8), SWAPPED)))
    twins = features([0, 1], rows=60)
    parts = twins["train_x"][20:100], twins["train_y"][20:100], twins["test_x"], twins["test_y"]
    harmful = rapf.cache_from_arrays(*parts, text=twins["text"] + 0.01, names=["twin 0", "twin 1"], aligned=True)
    lesson = classifier.learn(harmful, dry_run=True)
    found["harms"] = [read(harm, "label lost_to") | {"falls": harm.before > harm.after} for harm in lesson.harms]
    found["confused with"] = [sorted(each.confused_with) for each in lesson.classes]
    score = classifier.evaluate("both.h5")
    found["evaluate"] = score.to_dict()
    found["attributes"] = read(score, "accuracy balanced_accuracy unknown_classes learned_rows unreadable")
    found["classes"] = [read(each, "label rows correct mistaken_for") for each in score.classes]
    forgotten = classifier.forget(part_of_first(slice(0, None, 4)), classes=["class 2"])
    found["forget"] = read(forgotten, "rows removed not_learned unreadable")
    classifier.rename("class 0", "zero")
    classifier.discard_undo()
    predictions = classifier.predict(rapf.load_cache("later.h5").test.features[::4], top=2, reject=0.3)
    fields = "source label confidence labels confidences error familiarity rejected"
    return found | {"labels": classifier.labels, "predict": [read(each, fields) for each in predictions]}


def corrections_on_the_command_line():
    command("learn", "m.h5", "first.h5", "--device=cpu")
    command("learn", "m.h5", "later.h5", "--dry-run")
    command("rename", "m.h5", "class 0", "zero")
    command("rename", "m.h5", "class 1", "zero", "--merge")
    command("forget", "m.h5", "--class", "class 5")
    command("undo", "m.h5")
    command("learn", "m.h5", "later.h5", "--relabel")
    command("undo", "m.h5", "--discard")
    assert "zero" in command("info", "m.h5")
    np.save("rows.npy", features([2, 6, 20, 30], test_rows=1)["test_x"])
    for ending in "csv", "jsonl":
        command("predict", "m.h5", "rows.npy", "--top=2", "--reject=0.2", f"--out=labels.{ending}")
    return {
        "evaluate": printed("evaluate", "m.h5", "both.h5"),
        "csv": table("labels.csv"),
        "jsonl": json_lines("labels.jsonl"),
    }


def export_a_stored_model():
    import onnxruntime

    command("export", MODELS / "gda.h5", "--out=gda.onnx")
    session = onnxruntime.InferenceSession("gda.onnx")
    rows = features([0, 4], test_rows=1)["test_x"]
    confidences, familiarity = session.run(["confidences", "familiarity"], {"features": rows})
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    return metadata | {"confidences": confidences.tolist(), "familiarity": familiarity.tolist()}


def estimator_with_weights():
    arrays, found = features(range(3)), {}
    x, y, rows = arrays["train_x"], arrays["train_y"], arrays["test_x"][::8]
    for method in "auto", "ncm", "fecam":
        estimator = rapf.Estimator(method, params=METHODS[method], device="cpu")
        estimator.partial_fit(x[:32], y[:32], classes=[0, 1, 2], sample_weight=1 + np.arange(32) % 2)
        found[method] = {"announced": estimator.predict_proba(rows).tolist()}
        estimator.partial_fit(x[32:], y[32:])
        found[method] |= {
            "chances": np.exp(estimator.predict_log_proba(rows)).tolist(),
            "decided": estimator.decision_function(rows).argmax(axis=1).tolist(),
        }
    return found


# Each with the package of the extra that it needs.
PROGRAMS = {
    sweep_in_python: None,
    frames_of_stored_results: "pandas",
    compare_stored_results: None,
    experiment_file: None,
    watch_a_run: None,
    caches_in_python: None,
    corrections_in_python: None,
    corrections_on_the_command_line: None,
    export_a_stored_model: "onnxruntime",
    estimator_with_weights: "sklearn",
    own_method_in_python: None,
}
