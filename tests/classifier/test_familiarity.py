"""Familiarity, rejection, and when confidences count as calibrated."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from helpers import REPOSITORY, splits
from sklearn.metrics import roc_auc_score

import rapf
from rapf import Classifier, RapfError
from rapf.incremental.scenario import ranks_in_class

ROWS, _ = splits(classes=12, rows=240, width=48, noise=1)
RANKS = ranks_in_class(ROWS.labels, None)
NEW = ROWS.select(range(12), RANKS >= 40)
RELEASE = REPOSITORY / "tests/release/stored"


def lesson(classes, rows=40, start=0):
    part = ROWS.select(classes, np.isin(RANKS, range(start, rows)))
    arrays = part.features, part.labels, -part.features[:1], part.labels[:1]
    return rapf.cache_from_arrays(*arrays, names=part.names, text=part.text, aligned=True)


def taught(*lessons, method="auto"):
    classifier = Classifier(method=method, params={"epochs": 2} if method == "rapf" else None, device="cpu")
    for each in lessons:
        classifier.learn(each)
    return classifier


def familiarities(classifier):
    return np.array([p.familiarity for p in classifier.predict(NEW.features)])


@pytest.mark.parametrize("method", ["auto", "gda", "ncm", "zero-shot", "rapf"])
@pytest.mark.parametrize("tasks", [[range(8)], [[0], [1, 2], [3], range(4, 8)]])
def test_the_share_of_known_rows_is_rejected_and_most_unknown_ones(method, tasks):
    taught(*map(lesson, tasks), method=method).save("m.h5")
    predictions, is_known = Classifier.load("m.h5").predict(NEW.features, reject=0.1), NEW.labels < 8
    rejected, shares = np.array([p.label is None for p in predictions]), np.array([p.familiarity for p in predictions])
    assert 0 <= shares.min() < shares.max() <= 1
    assert rejected.tolist() == (shares < 0.1).tolist() == [p.rejected for p in predictions]
    assert rejected[is_known].mean() == pytest.approx(0.1, abs=0.05)
    assert rejected[~is_known].mean() > 0.9
    assert roc_auc_score(is_known, shares) > 0.97


@pytest.mark.parametrize("method", ["auto", "ncm"])
def test_familiarity_follows_corrections(method):
    classifier = taught(lesson(range(4), rows=30), lesson(range(4, 8)), method=method)
    before = familiarities(classifier)
    classifier.learn(more := lesson(range(4), start=30))
    classifier.rename("class 0", "first")
    classifier.forget(more)
    assert np.allclose(familiarities(classifier), before, atol=0.01)

    classifier.forget(classes="class 1")
    without = familiarities(classifier)
    assert without[NEW.labels == 1].mean() < 0.05 < 0.3 < without[NEW.labels == 2].mean()
    classifier.rename("class 2", "class 7", merge=True)
    merged = familiarities(classifier)
    assert min(merged[NEW.labels == c].mean() for c in (2, 3, 7)) > 4 * merged[NEW.labels > 7].mean()
    classifier.undo()
    assert np.array_equal(familiarities(classifier), without)


@pytest.mark.parametrize("method", ["auto", "ncm"])
@pytest.mark.parametrize(("classes", "rows"), [(1, 1), (1, 2), (3, 1), (3, 2)])
def test_few_rows_give_a_familiarity_and_a_warning(method, classes, rows, caplog):
    classifier = taught(lesson(range(classes), rows), method=method)
    predictions = classifier.predict(np.vstack([NEW.features[:50], np.zeros(48)]), reject=0.05)
    assert all(0 <= p.familiarity <= 1 for p in predictions)
    assert "needs 19" in caplog.text


def test_predict_writes_familiarity_and_no_label_for_the_rejected(cli):
    taught(lesson(range(8))).save("m.h5")
    np.save("rows.npy", [ROWS.text[0], ROWS.text[11]])
    known, unknown = cli("predict", "m.h5", "rows.npy", "--reject", "0.05").out.splitlines()
    assert ("class 0" in known, "familiarity" in known, "rejected" in known) == (True, True, False)
    assert "(rejected)" in unknown
    for out in "p.jsonl", "p.csv":
        cli("predict", "m.h5", "rows.npy", "--reject", "0.05", "--top", "2", "--out", out)
    lines = [json.loads(line) for line in Path("p.jsonl").read_text().splitlines()]
    assert [(p["label"], p["familiarity"] > 0.05) for p in lines] == [("class 0", True), (None, False)]
    rows = list(csv.DictReader(Path("p.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert [(row["rank"], bool(row["label"])) for row in rows] == [("1", True), ("2", True), ("", False)]
    assert float(rows[2]["familiarity"]) == pytest.approx(lines[1]["familiarity"], abs=1e-6)


@pytest.mark.parametrize("share", [-0.1, 1, 5, float("nan")])
def test_a_share_outside_0_to_1_is_refused(share):
    with pytest.raises(RapfError, match="from 0 to below 1"):
        taught(lesson([0, 1])).predict(NEW.features, reject=share)


def test_a_model_of_the_release_has_familiarity_and_rejects_if_it_kept_statistics(caplog):
    rows = rapf.load_cache(RELEASE / "first.h5").test.features
    auto, ranpac = (Classifier.load(RELEASE / f"models/{method}.h5") for method in ("auto", "ranpac"))
    assert np.mean([p.rejected for p in auto.predict(rows, reject=0.05)]) < 0.2
    assert "scores of 0 held-out images" in caplog.text
    assert all(p.familiarity == p.confidence for p in ranpac.predict(rows))
    with pytest.raises(RapfError, match="Make it anew"):
        ranpac.predict(rows, reject=0.05)


def test_calibrated_takes_enough_held_out_rows_and_some_of_every_class():
    assert not taught(lesson(range(12), rows=1)).calibrated
    assert not taught(lesson([0, 1], rows=3)).calibrated
    assert not taught(lesson([0])).calibrated
    assert not taught(lesson([0]), lesson([1], rows=2)).calibrated
    classifier = taught(lesson([0, 1]))
    assert classifier.calibrated
    classifier.learn(lesson([2], rows=1))
    assert not classifier.calibrated
    classifier.learn(lesson([2], rows=5))
    assert classifier.calibrated


@pytest.mark.parametrize("method", ["auto", "gda", "zero-shot"])
def test_unknown_rows_are_rejected_whether_classes_are_named_or_taught(method):
    named, with_rows = taught(lesson(range(5)), method=method), taught(lesson(range(5)), lesson([5, 6]), method=method)
    named.learn(classes={ROWS.names[c]: ROWS.text[c] for c in (5, 6)})
    by_name, by_rows = (familiarities(classifier) < 0.05 for classifier in (named, with_rows))
    assert min(by_name[NEW.labels > 6].mean(), by_rows[NEW.labels > 6].mean()) > 0.98
    assert by_name[np.isin(NEW.labels, [5, 6])].mean() < 0.2
    assert by_name[NEW.labels < 5].mean() < 0.1
