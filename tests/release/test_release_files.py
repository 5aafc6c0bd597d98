"""The caches, results and models that the release stored open whole, and give the answers that it gave."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from release_inputs import (
    JSON_COMMANDS,
    METHODS,
    STORED,
    command,
    confidences,
    csv_rows,
    features,
    load_model,
    recorded,
)

import rapf

MODELS, RESULTS = recorded("models"), recorded("results")


def assert_same_answers(answers, expected, tolerance):
    for answer, old in zip(answers, expected, strict=True):
        assert answer["confidences"] == pytest.approx(old["confidences"], abs=tolerance)
        assert answer["label"] == old["label"]


def assert_has_fields(value, stored):
    """Every stored field is an attribute with that value. There may be more."""
    if dataclasses.is_dataclass(value) or (isinstance(stored, dict) and not isinstance(value, dict)):
        for name, field in stored.items():
            assert_has_fields(getattr(value, name), field)
    else:
        assert json.loads(json.dumps(value)) == stored


def test_a_cache_opens_whole():
    cache, arrays = rapf.load_cache("first.h5"), features()
    for name, split in ("train", cache.train), ("test", cache.test):
        np.testing.assert_allclose(split.features, arrays[f"{name}_x"], atol=1e-6)
        np.testing.assert_allclose(split.text, arrays["text"], atol=1e-6)
        assert split.labels.tolist() == arrays[f"{name}_y"].tolist()
        assert (split.ids, split.names) == (tuple("012345"), tuple(arrays["names"]))
        assert split.backbone.aligned
    assert (cache.path, cache.provenance.dataset, cache.provenance.source) == (Path("first.h5"), "first", "first.npz")
    assert cache.sha256 == recorded("commands")["run"]["cache"]["sha256"]
    assert cache.sha256[:8] in command("info", "first.h5")


def test_the_same_arrays_keep_their_hash():
    old = rapf.load_cache("first.h5")
    splits = {"train_x": old.train.features, "test_x": old.test.features, "text": old.train.text}
    np.savez("again.npz", **features() | splits)
    assert rapf.load_cache(rapf.import_features("again.npz", aligned=True)).sha256 == old.sha256


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_opens_whole(name):
    result = rapf.load_result(STORED / "runs" / name)
    assert_has_fields(result, json.loads((STORED / "runs" / name).read_text())["result"])
    for metric, value in RESULTS[name].items():
        assert getattr(result, metric) == pytest.approx(value, abs=1e-5)


def test_a_report_of_stored_results_has_the_same_cells():
    command("report", STORED / "runs", "--out=report.csv")
    rows, expected = csv_rows("report.csv"), csv_rows(STORED / "report.csv")
    assert len(rows) == len(expected)
    for old in expected:
        assert old in [{column: row.get(column) for column in old} for row in rows]


@pytest.mark.parametrize("ending", ["md", "tex", None])
def test_each_table_of_stored_results_shows_their_figures(ending):
    shown = command("report", STORED / "runs", *([f"--out=report.{ending}"] if ending else []))
    text = Path(f"report.{ending}").read_text(encoding="utf-8") if ending else shown
    for row in csv_rows(STORED / "report.csv"):
        last = float(row["test_last_mean"])
        assert f"{last:.1f}" in text or f"{last:.2f}" in text


def test_stored_results_draw_their_page():
    files = [file for file in (STORED / "runs").glob("*.json") if not rapf.load_result(file).validation]
    chosen = [file for file in files if file.name.startswith(("auto", "joint"))]
    command("report", *chosen, "--out=report.html", "--figures=figures", "--compare", "auto", "joint")
    assert "joint" in Path("report.html").read_text(encoding="utf-8")
    drawn = {file.name.rpartition("-")[2] for file in Path("figures").iterdir()}
    assert drawn >= {"accuracy.pdf", "accuracy.png", "confusion.pdf"}


def test_a_sweep_goes_on_in_a_stored_folder_and_loses_nothing():
    shutil.copytree(STORED / "runs", "runs")
    printed, expected = json.loads(command(*JSON_COMMANDS["sweep"])), recorded("commands")["sweep"]
    assert printed["trained"] + printed["reused"] == expected["trained"]
    for row, old in zip(printed["rows"], expected["rows"], strict=True):
        assert row["last"] == pytest.approx(old["last"], abs=1e-5)
    for name, metrics in RESULTS.items():
        assert rapf.load_result(Path("runs", name)).last == pytest.approx(metrics["last"], abs=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_a_model_gives_the_same_answers(method):
    path = STORED / "models" / f"{method}.h5"
    classifier = load_model(path, method)
    assert classifier.labels == tuple(features()["names"])
    assert classifier.calibrated == MODELS[method]["calibrated"]
    assert_same_answers(confidences(classifier, "first.h5"), MODELS[method]["before"], 1e-4)
    assert method in command("info", path)


def test_a_proof_model_goes_on_learning():
    shutil.copy(STORED / "models/proof.h5", "model.h5")
    rapf.learn("model.h5", "later.h5", device="cpu")
    names = (name for file in ("first.h5", "later.h5") for name in rapf.load_cache(file).train.names)
    classifier = load_model("model.h5", "proof")
    assert classifier.labels == tuple(names)
    assert len(confidences(classifier, "first.h5")) == len(MODELS["proof"]["before"])


@pytest.mark.parametrize("method", [method for method in METHODS if method != "proof"])  # its training was wrong
def test_a_model_goes_on_learning_as_it_did(method):
    shutil.copy(STORED / "models" / f"{method}.h5", "model.h5")
    params = {"precision": "float32"} if method == "rapf" else {}
    estimate = rapf.learn("model.h5", "later.h5", device="cpu", params=params).estimate
    assert (estimate.correct, estimate.rows) == tuple(MODELS[method]["estimate"][key] for key in ("correct", "rows"))
    assert_same_answers(confidences(load_model("model.h5", method), "first.h5")[::2], MODELS[method]["after"], 5e-3)


def test_a_model_remembers_the_rows_that_it_learned():
    lesson = rapf.Classifier.load(STORED / "models/auto.h5").learn("first.h5")
    assert (lesson.repeats, lesson.classes) == (len(features()["train_y"]), ())
