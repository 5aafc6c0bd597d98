"""The caches, results and models that each release stored open whole, and give the answers that it gave."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from release_inputs import (
    JSON_COMMANDS,
    STORED,
    assert_holds,
    command,
    confidences,
    csv_rows,
    each_recorded,
    features,
    load_model,
    model_name,
    recorded,
)
from release_programs import answers_after, model_of_images

import rapf

each_release = pytest.mark.parametrize("release", STORED)
MODELS = {release: recorded(release, "models") for release in STORED}
RESULTS = {release: recorded(release, "results") for release in STORED}
CHANGES = recorded("0.2", "changes")


def assert_same_answers(answers, expected, tolerance):
    for answer, old in zip(answers, expected, strict=True):
        assert answer["confidences"] == pytest.approx(old["confidences"], abs=tolerance)
        assert answer["label"] == old["label"]


def assert_has_fields(value, stored):
    """Every stored field is an attribute or a key with that value. There may be more."""
    if isinstance(stored, dict):
        for name, field in stored.items():
            assert_has_fields(value[name] if isinstance(value, dict) else getattr(value, name), field)
    else:
        assert json.loads(json.dumps(value)) == stored


@each_release
def test_a_cache_opens_whole(release):
    cache, arrays = rapf.load_cache("first.h5"), features()
    for name, split in ("train", cache.train), ("test", cache.test):
        np.testing.assert_allclose(split.features, arrays[f"{name}_x"], atol=1e-6)
        np.testing.assert_allclose(split.text, arrays["text"], atol=1e-6)
        assert split.labels.tolist() == arrays[f"{name}_y"].tolist()
        assert (split.ids, split.names) == (tuple("012345"), tuple(arrays["names"]))
        assert split.backbone.aligned
    assert (cache.path, cache.provenance.dataset, cache.provenance.source) == (Path("first.h5"), "first", "first.npz")
    assert cache.sha256 == recorded(release, "commands")["run"]["cache"]["sha256"]
    assert cache.sha256[:8] in command("info", "first.h5")


@each_release
def test_the_same_arrays_keep_their_hash(release):
    old = rapf.load_cache("first.h5")
    splits = {"train_x": old.train.features, "test_x": old.test.features, "text": old.train.text}
    np.savez("again.npz", **features() | splits)
    assert rapf.load_cache(rapf.import_features("again.npz", aligned=True)).sha256 == old.sha256


@pytest.mark.parametrize(("release", "name"), each_recorded("results"))
def test_a_result_opens_whole(release, name):
    result = rapf.load_result(STORED[release] / "runs" / name)
    assert_has_fields(result, json.loads((STORED[release] / "runs" / name).read_text())["result"])
    for metric, value in RESULTS[release][name].items():
        assert getattr(result, metric) == pytest.approx(value, abs=1e-5)


@each_release
def test_a_report_of_stored_results_has_the_same_cells(release):
    command("report", STORED[release] / "runs", "--out=report.csv")
    rows, expected = csv_rows("report.csv"), csv_rows(STORED[release] / "report.csv")
    assert len(rows) == len(expected)
    for old in expected:
        assert old in [{column: row.get(column) for column in old} for row in rows]


@pytest.mark.parametrize("ending", ["md", "tex", None])
@each_release
def test_each_table_of_stored_results_shows_their_metrics(release, ending):
    shown = command("report", STORED[release] / "runs", *([f"--out=report.{ending}"] if ending else []))
    text = Path(f"report.{ending}").read_text(encoding="utf-8") if ending else shown
    for row in csv_rows(STORED[release] / "report.csv"):
        last = float(row["test_last_mean"])
        assert f"{last:.1f}" in text or f"{last:.2f}" in text


@each_release
def test_stored_results_draw_their_page(release):
    results = {file: rapf.load_result(file) for file in STORED[release].glob("runs/[aj]*.json")}  # auto and joint
    chosen = [file for file, result in results.items() if not (result.protocol or result.task_sizes)]
    command("report", *chosen, "--out=report.html", "--figures=figures", "--compare", "auto", "joint")
    assert "joint" in Path("report.html").read_text(encoding="utf-8")
    drawn = {file.name.rpartition("-")[2] for file in Path("figures").iterdir()}
    assert drawn >= {"accuracy.pdf", "accuracy.png", "confusion.pdf"}


@each_release
def test_a_sweep_goes_on_in_a_stored_folder_and_loses_nothing(release):
    shutil.copytree(STORED[release] / "runs", "runs")
    printed, expected = json.loads(command(*JSON_COMMANDS[release]["sweep"])), recorded(release, "commands")["sweep"]
    assert printed["trained"] + printed["reused"] == expected["trained"]
    for row, old in zip(printed["rows"], expected["rows"], strict=True):
        assert row["last"] == pytest.approx(old["last"], abs=1e-5)
    for name, metrics in RESULTS[release].items():
        assert rapf.load_result(Path("runs", name)).last == pytest.approx(metrics["last"], abs=1e-5)


@pytest.mark.parametrize(("release", "method"), each_recorded("models"))
def test_a_model_gives_the_same_answers(release, method):
    path, expected = STORED[release] / "models" / model_name(method), MODELS[release][method]
    classifier = load_model(path, method)
    assert classifier.labels[:6] == tuple(features()["names"])
    assert classifier.calibrated == expected["calibrated"]
    assert_same_answers(confidences(classifier, "first.h5"), expected["before"], 1e-4)
    assert path.stem in command("info", path)


@pytest.mark.parametrize(("release", "method"), each_recorded("models"))
def test_a_model_goes_on_learning_as_it_did(release, method):
    shutil.copy(STORED[release] / "models" / model_name(method), "model.h5")
    classifier, expected = load_model("model.h5", method), MODELS[release][method]
    estimate = classifier.learn("later.h5").estimate
    classifier.save("model.h5")
    answers = confidences(load_model("model.h5", method), "first.h5")[::2]
    assert [answer["confidences"].keys() for answer in answers] == [
        old["confidences"].keys() for old in expected["after"]
    ]
    if method != "proof":  # the changelog says that its training changed
        assert (estimate.correct, estimate.rows) == (expected["estimate"]["correct"], expected["estimate"]["rows"])
        assert_same_answers(answers, expected["after"], 5e-3)


@pytest.mark.parametrize("case", [case for case, old in CHANGES.items() if old != "refused"])
def test_a_model_takes_a_change_as_it_did(case):
    method, change = case.split(", ")
    answers, expected = answers_after(change, method), CHANGES[case]
    assert answers != "refused"
    if case == "proof, new classes":  # the changelog says that its training changed
        expected = {"labels": expected["labels"]}
    trains = change == "new classes" or method == "joint"  # which magnifies each processor's own rounding
    assert_holds(answers, expected, 5e-3 if trains else 1e-3)


def test_a_model_of_images_finds_its_moved_encoder_and_knows_its_images(clip):
    assert_holds(model_of_images(clip), recorded("0.2", "programs")["model_of_images"], 5e-3)


@each_release
def test_a_model_remembers_the_rows_that_it_learned(release):
    lesson = rapf.Classifier.load(STORED[release] / "models/auto.h5").learn("first.h5")
    assert (lesson.repeats, lesson.classes) == (len(features()["train_y"]), ())
