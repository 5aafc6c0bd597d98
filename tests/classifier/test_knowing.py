"""What a user can find out about a model: its score, its rows, and what a lesson would do to it."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import REPOSITORY, blobs

import rapf
from rapf import Classifier, RapfError
from rapf.incremental.statistics import ClassStatistics

MODEL = Path("m.h5")


def cache(arrays, classes, rows=slice(None), names=None):
    splits = {}
    for split, chosen in ("train", rows), ("test", slice(None)):
        x = [arrays[f"{split}_x"][arrays[f"{split}_y"] == c][chosen] for c in classes]
        splits |= {f"{split}_x": np.concatenate(x), f"{split}_y": np.repeat(range(len(x)), len(x[0]))}
    return splits | {"names": names or arrays["names"][classes], "text": arrays["text"][classes]}


def test_evaluate_counts_what_predict_answers(make_cache, cli):
    arrays = blobs(noise=2)
    rapf.learn(MODEL, make_cache(arrays=cache(arrays, [3, 0, 1, 2])))
    kept = (arrays["test_y"] != 0) | (np.arange(60) < 30)
    x, y = arrays["test_x"][kept], arrays["test_y"][kept]
    source = make_cache("all", arrays, test_x=x, test_y=y)
    given = np.array([p.label for p in Classifier.load(MODEL).predict(x)])
    right = given == arrays["names"][y]

    done = cli("evaluate", MODEL, source, "--json")
    score = json.loads(done.out)
    assert [(c["label"], c["rows"], c["correct"]) for c in score["classes"]] == [
        (f"class {c}", (y == c).sum(), right[y == c].sum()) for c in (3, 0, 1, 2)
    ]
    assert score["classes"][0]["mistaken_for"] == Counter(given[(y == 3) & ~right])
    assert score["accuracy"] == pytest.approx(100 * right[y < 4].mean())
    assert score["balanced_accuracy"] == pytest.approx(100 * np.mean([right[y == c].mean() for c in range(4)]))
    assert score["accuracy"] != score["balanced_accuracy"]
    assert score["unknown_classes"] == {"class 4": 10, "class 5": 10}
    assert "left out: class 4, class 5" in done.err
    assert f"{score['accuracy']:.1f}%" in cli("evaluate", MODEL, source).out
    with pytest.raises(RapfError, match="knows none of these classes"):
        Classifier.load(MODEL).evaluate(make_cache("others", cache(arrays, [4, 5])))


def test_evaluate_takes_a_test_folder_and_says_when_images_were_learned(photos, tiny_clip, caplog):
    classifier = Classifier(model=str(tiny_clip), method="rapf", params={"epochs": 1})
    classifier.learn(photos)
    score = classifier.evaluate(photos)
    assert ([c.rows for c in score.classes], score.learned_rows) == ([2, 2, 1], 0)
    assert classifier.evaluate(photos / "train").learned_rows == 11
    assert "has learned 11 of these" in caplog.text
    assert classifier.evaluate([photos / "test/bee/0.png"], ["bee"]).classes[0].label == "bee"


def test_info_lists_the_rows_of_every_class_and_the_last_change(make_cache, cli):
    arrays = blobs(classes=60, rows=4)
    rapf.learn(MODEL, make_cache(arrays=cache(arrays, list(range(60)), slice(3))), method="ncm")
    rapf.learn(MODEL, make_cache("more", cache(arrays, [0, 59])))
    lines = [" ".join(line.split()) for line in cli("info", MODEL).out.splitlines()]
    assert {"class 0 4", "class 58 3", "class 59 4", "Can undo learning 2 images of class 0, class 59"} <= set(lines)


def test_a_dry_run_reports_the_lesson_and_writes_nothing(make_cache, cli):
    first, later = make_cache(arrays=cache(blobs(), [0, 1])), make_cache("later", cache(blobs(), [2, 3]))
    files = set(Path().iterdir())
    assert "nothing was saved" in cli("learn", MODEL, first, "--dry-run").out
    assert set(Path().iterdir()) == files
    rapf.learn(MODEL, first)
    before, classifier = MODEL.read_bytes(), Classifier.load(MODEL)
    tried = rapf.learn(MODEL, later, dry_run=True)
    assert classifier.learn(later, dry_run=True) == tried
    assert (MODEL.read_bytes(), len(classifier.labels)) == (before, 2)
    assert rapf.learn(MODEL, later) == tried


@pytest.mark.parametrize("method", ["auto", "gda", "ncm", "fecam", "joint", "ranpac-star"])
def test_a_lesson_that_harms_an_old_class_is_warned_of(make_cache, cli, method):
    arrays = blobs(rows=110, width=64)
    first = make_cache(arrays=cache(arrays, [0, 1, 2, 3], slice(10)))
    rapf.learn(MODEL, first, method=method)
    assert rapf.learn(MODEL, make_cache("harmless", cache(arrays, [4, 5], slice(10)))).harms == ()
    done = cli("learn", MODEL, make_cache("twin", cache(arrays, [1, 5], slice(10, None), ["twin", "other"])))
    assert Classifier.load(MODEL).evaluate(first).classes[1].correct <= 8
    assert "harms old classes" in done.err
    assert "class 1 from" in done.err and "mostly to twin" in done.err and "class 0" not in done.err


def test_rapf_without_replay_is_warned_of_what_it_forgets(make_cache):
    arrays = blobs(rows=40)
    first, later = make_cache(arrays=cache(arrays, [0, 1, 2])), make_cache("later", cache(arrays, [3, 4, 5]))
    params = {"replay": 0, "pairs": "none", "fusion": "none", "lr": 0.03, "start": "random"}
    classifier = Classifier(method="rapf", params=params)
    classifier.learn(first)
    before = classifier.evaluate(first).classes
    harmed = {harm.label for harm in classifier.learn(later).harms}
    lost = {
        old.label: old.correct - new.correct
        for old, new in zip(before, classifier.evaluate(first).classes, strict=True)
    }
    assert set() < {label for label in lost if lost[label] >= 5} <= harmed <= {label for label in lost if lost[label]}


def test_a_model_that_cannot_be_checked_for_harm_says_so(cli):
    stored = REPOSITORY / "tests/release/stored"
    assert "not checked for harm" in cli("learn", stored / "models/ranpac.h5", stored / "later.h5", "--dry-run").out


class Centroids(rapf.Learner):
    def __init__(self):
        self.means, self.scatter = torch.empty(0), 0

    def learn(self, task):
        classes = task.by_class(torch.nn.functional.normalize(task.x))
        self.means = torch.cat([self.means, torch.stack([rows.mean(dim=0) for rows in classes])])
        self.scatter += sum((len(rows) - 1) * rows.T.cov() for rows in classes)

    def scores(self, x):
        return -torch.cdist(torch.nn.functional.normalize(x), self.means)

    def class_statistics(self, counts):
        return ClassStatistics(self.means, is_unit=True, scatter=self.scatter)


def test_a_users_class_statistics_give_the_familiarity_that_a_built_in_methods_do(make_cache):
    cache, familiarities = rapf.load_cache(make_cache()), {}
    for method in Centroids, "gda", "ncm":
        classifier = rapf.Classifier(method=method)
        classifier.learn(cache)
        familiarities[method] = [p.familiarity for p in classifier.predict(cache)]
    assert familiarities[Centroids] == pytest.approx(familiarities["gda"], abs=0.01)
    assert familiarities[Centroids] != pytest.approx(familiarities["ncm"], abs=0.01)
