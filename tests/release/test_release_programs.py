"""Programs written against each release's README and docs keep working. Later additions fail none of these."""

import json
import logging
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from release_inputs import (
    JSON_COMMANDS,
    STORED,
    assert_holds,
    command,
    csv_rows,
    each_recorded,
    features,
    flags,
    paint,
    recorded,
    signature,
)
from release_programs import PROGRAMS

import rapf

QUICK = {"epochs": 2, "replay": 40}


def test_the_exported_names_stay():
    names = {"Classifier", "RapfError", "extract_features", "import_features", "learn", "load_cache", "load_result"}
    names |= {"Results", "cache_from_arrays", "concat_caches", "load_results", "run", "sweep"}
    assert names <= set(rapf.__all__)
    assert issubclass(rapf.RAPF, rapf.Learner)
    assert issubclass(rapf.RapfError, Exception)
    assert command("--version").split() == ["rapf", rapf.__version__]


@pytest.mark.parametrize(("release", "name"), each_recorded("signatures"))
def test_a_function_takes_the_same_arguments(release, name):
    now, parameters = signature(name), recorded(release, "signatures")[name]
    by_position = [each for each in parameters if each[1] == "POSITIONAL_OR_KEYWORD"]
    assert [each[:2] for each in now[: len(by_position)]] == [each[:2] for each in by_position]
    defaults = {name: default for name, kind, default in now if not kind.startswith("VAR_")}
    takes_any_keyword = any(kind == "VAR_KEYWORD" for _, kind, _ in now)
    for keyword, kind, default in parameters:
        if kind == "VAR_POSITIONAL":
            assert kind in [each[1] for each in now], keyword
        elif kind == "VAR_KEYWORD" or keyword not in defaults:
            assert takes_any_keyword, keyword
        elif default != "required":
            assert defaults[keyword] == default, keyword
    required = {keyword for keyword, _, default in parameters if default == "required"}
    assert {keyword for keyword, default in defaults.items() if default == "required"} <= required


@pytest.mark.parametrize(("release", "name"), each_recorded("flags"))
def test_a_command_keeps_its_flags(release, name):
    assert {"--help"} <= set(recorded(release, "flags")[name]) <= set(flags(name))


@pytest.mark.parametrize(("release", "name"), each_recorded("commands"))
def test_a_command_prints_the_same_json(release, name):
    printed, old = json.loads(command(*JSON_COMMANDS[release][name])), recorded(release, "commands")[name]
    if (release, name) == ("0.2", "sweep of rapf"):  # the changelog says that Avg's margin of error is wider
        assert printed["best"][0]["margin_of_error"] > old["best"][0].pop("margin_of_error")
    keys_only = (release, name) == ("0.1", "run with noise")  # it makes classes unequal, which gda allows for since 0.2
    assert_holds(printed, old, None if keys_only else 1e-4)


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_gets_the_same_values(program):
    if PROGRAMS[program]:
        pytest.importorskip(PROGRAMS[program])
    assert_holds(json.loads(json.dumps(program())), recorded("0.2", "programs")[program.__name__], 1e-3)


def test_a_search_prints_its_keys():
    pytest.importorskip("optuna")
    found = json.loads(
        command("sweep", "--cache=first.h5", "--method=gda", "--set=a=0.1:9:log", "--trials=2", "--json")
    )
    assert found.keys() >= recorded("0.2", "commands")["sweep"].keys()
    assert [0.1 <= row["params"]["a"] <= 9 for row in found["rows"]] == [True, True]


def test_reproduce_prints_its_keys():
    assert "rapf extract" in json.loads(command("reproduce", "5", "--json"))["missing"]["imagenet100"]
    np.savez("four.npz", **features(range(4)))
    cache = command("import", "four.npz").strip()
    (table,) = json.loads(command("reproduce", "5", f"--cache={cache}", "--orders=1", "--json"))["tables"]
    assert table.keys() >= {"table", "dataset", "cache", "comparable", "differences", "notes", "rows"}
    assert (table["comparable"], len(table["rows"])) == (False, 5)
    for row in table["rows"]:
        assert row.keys() >= {"published", "quoted_only", "ours", "last_difference", "failure"}
        assert row["ours"].keys() >= recorded("0.2", "commands")["run"].keys()


def test_a_loop_over_settings_reads_summaries_and_results():
    np.savez("features.npz", **features())
    cache = rapf.load_cache(rapf.import_features("features.npz"))
    for bias in 0.5, 0.7:
        summary = rapf.run(cache, increment=2, orders=2, fusion_bias=bias, preset="few-rows", **QUICK)
        for metric in "avg", "last", "forgetting":
            values, spread = [getattr(run, metric) for run in summary.runs], getattr(summary, metric)
            assert (spread.mean, spread.std) == pytest.approx((np.mean(values), np.std(values, ddof=1)))
        assert summary.to_dict().keys() >= recorded("0.2", "commands")["run"].keys()
        for number, (run, file) in enumerate(zip(summary.runs, summary.files, strict=True)):
            assert (file.parent.name, rapf.load_result(file).accuracy) == ("runs", run.accuracy)
            assert list(run.order) == np.random.RandomState(1993 + number).permutation(6).tolist()
            assert (run.params["fusion_bias"], run.preset, run.cache.sha256) == (bias, "few-rows", cache.sha256)
            assert run.last == pytest.approx(100 * np.mean(np.equal(run.predictions, run.labels)))


@pytest.mark.parametrize("release", STORED)
def test_a_new_result_has_every_field_that_the_release_saved(release):
    old = json.loads(next((STORED[release] / "runs").glob("rapf-*.json")).read_text())
    summary = rapf.run("first.h5", increment=2, **QUICK)
    saved = json.loads(summary.files[0].read_text())
    assert saved.keys() >= old.keys()
    assert saved["result"].keys() >= old["result"].keys()
    assert [name for name in old["result"] if not hasattr(summary.runs[0], name)] == []
    assert summary.runs[0].tasks[-1].keys() >= old["result"]["tasks"][-1].keys()


def test_run_takes_each_of_its_keywords():
    Path("order.yaml").write_text("class_order: [5, 4, 3, 2, 1, 0]")
    options = {"base": 4, "increment": 1, "seed": 2, "label_noise": 0.1}
    summary = rapf.run(Path("first.h5"), method="ncm", order_files="order.yaml", runs_dir="r", device="cpu", **options)
    assert {name: getattr(summary.runs[0], name) for name in options} == options
    assert (tuple(summary.runs[0].order), summary.files[0].parent.name) == ((5, 4, 3, 2, 1, 0), "r")
    assert not rapf.run("first.h5", method="ncm", save=False).files
    assert not Path("runs").exists()


def test_with_no_cache_the_bundled_sample_runs():
    assert rapf.load_cache().train.features.shape == (2500, 384)
    assert len(rapf.run(method="ncm", save=False).runs[0].labels) == 1000


def test_import_takes_each_of_its_keywords(monkeypatch):
    arrays = features()
    np.savez("all.npz", rows=arrays["train_x"], y=arrays["train_y"])
    path = rapf.import_features("all.npz", cache_dir="mine", aligned=False, keys={"x": "rows"}, test_fraction=0.25)
    cache = rapf.load_cache(dataset="all", cache_dir="mine")
    assert (cache.path, len(cache.test.labels), cache.train.text) == (path, 24, None)
    monkeypatch.setenv("RAPF_CACHE_DIR", "mine")
    monkeypatch.setenv("RAPF_RUNS_DIR", "results")
    assert Path(json.loads(command("run", "--method=ncm", "--json"))["files"][0]).parent.name == "results"


def test_bad_input_raises_rapf_error_and_warnings_reach_the_logger(caplog):
    for options in {"method": "unknown"}, {"alhpa": 0.5}, {"fusion": "unknown"}, {"base": 0, "increment": 4}:
        with pytest.raises(rapf.RapfError):
            rapf.run("first.h5", **options)
    with pytest.raises(rapf.RapfError):
        rapf.load_cache("absent.h5")
    with caplog.at_level(logging.WARNING, "rapf"):
        assert rapf.run("first.h5", alpha=0.01, save=False, **QUICK).runs[0].warnings
    assert any(record.name.partition(".")[0] == "rapf" for record in caplog.records)


def test_images_go_from_extraction_to_a_run(clip):
    paint("photos", "red", "green", "blue", "yellow")
    options = {"templates": "a {} square", "test_fraction": 0.3, "split_seed": 1, "batch_size": 8, "decoders": 0}
    path = rapf.extract_features("photos", model=clip, out="photos.h5", device="cpu", precision="float32", **options)
    cache = rapf.load_cache(path)
    assert (cache.train.names, cache.test.features.shape) == (("blue", "green", "red", "yellow"), (12, 16))
    assert tuple(cache.provenance.templates) == ("a {} square",)
    assert rapf.run(path, method="ncm").last.mean == 100


def test_a_classifier_learns_folders_and_labels_images(clip):
    paint("january", "red", "blue")
    paint("february", "green")
    classifier = rapf.Classifier(model=clip, templates=["a {} square"], decoders=0)
    lesson = classifier.learn("january")
    assert [(c.label, c.new, c.rows, c.tested, c.correct, c.confused_with) for c in lesson.classes] == [
        (label, True, 10, 2, 2, {}) for label in ("blue", "red")
    ]
    estimate = lesson.estimate
    assert (estimate.accuracy, estimate.correct, estimate.rows, estimate.interval[1]) == pytest.approx((100, 4, 4, 100))
    assert (isinstance(estimate.how, str), lesson.repeats, tuple(lesson.unreadable)) == (True, 0, ())
    classifier.save("colours.h5")
    rapf.learn("colours.h5", "february", decoders=0)
    with pytest.raises(rapf.RapfError):
        classifier.save("colours.h5")

    Path("broken.png").write_text("not an image")
    loaded = rapf.Classifier.load("colours.h5", decoders=0)
    green, red, broken = loaded.predict(["february/green/0.png", Image.open("january/red/0.png"), "broken.png"], top=2)
    assert (loaded.labels, loaded.calibrated) == (("blue", "red", "green"), True)
    assert (green.source, green.label, green.error, len(green.labels)) == ("february/green/0.png", "green", None, 2)
    assert (red.source, red.label, red.confidence) == ("1", "red", max(red.confidences))
    assert (broken.label, broken.confidence, bool(broken.error)) == (None, None, True)
    classifier.save("colours.h5", overwrite=True)
    assert rapf.Classifier.load("colours.h5").labels == ("blue", "red")


def test_predict_writes_the_same_columns_and_keys():
    command("learn", "model.h5", "first.h5", "--method=fecam", "--set=a1=20", "--seed=1")
    for ending in "csv", "jsonl":
        command("predict", "model.h5", "first.h5", "--top=2", f"--out=labels.{ending}")
    rows, lines = csv_rows("labels.csv"), [*map(json.loads, Path("labels.jsonl").read_text().splitlines())]
    assert rows[0].keys() >= {"source", "rank", "label", "confidence", "calibrated", "error"}
    assert lines[0].keys() >= {"source", "label", "confidence", "labels", "confidences", "calibrated", "error"}
    assert [row["label"] for row in rows] == [label for line in lines for label in line["labels"]]
    assert [row["rank"] for row in rows] == ["1", "2"] * 48
    expected = rapf.Classifier.load("model.h5").predict(rapf.load_cache("first.h5"))
    assert [line["label"] for line in lines] == [prediction.label for prediction in expected]


def test_the_estimator_learns_in_parts():
    pytest.importorskip("sklearn")
    arrays = features()
    x, y = arrays["train_x"], arrays["names"][arrays["train_y"]]
    text = dict(zip(arrays["names"], arrays["text"], strict=True))
    estimator = rapf.Estimator("gda", params={"a": 1}, text=text, aligned=True, seed=1, device="cpu")
    estimator.partial_fit(x[48:], y[48:]).partial_fit(x[:48], y[:48])
    chances = estimator.predict_proba(x)
    assert estimator.classes_.tolist() == arrays["names"].tolist()
    assert chances.sum(axis=1) == pytest.approx(1, abs=1e-4)
    assert estimator.predict(x).tolist() == estimator.classes_[chances.argmax(axis=1)].tolist()
    assert rapf.Estimator().fit(x, y).score(x, y) > 0.7
