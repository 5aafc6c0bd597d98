"""Classes that are added by their names alone."""

from pathlib import Path

import numpy as np
import pytest
from helpers import image_tree, splits

import rapf
from rapf import Classifier, RapfError
from rapf.classifier.model import read_model

TRAIN, TEST = splits(width=64)
NAMED = {"class 5": TRAIN.text[5]}


def cache(classes, aligned=True, text=None):
    train, test = TRAIN.select(classes), TEST.select(classes)
    arrays = train.features, train.labels, test.features, test.labels
    return rapf.cache_from_arrays(
        *arrays, names=train.names, text=train.text if text is None else text, aligned=aligned
    )


def rows():
    return {c.label: c.rows for c in read_model(Path("m.h5")).header.classes}


@pytest.mark.parametrize("method", ["auto", "gda", "zero-shot"])
def test_a_named_class_is_predicted_and_takes_images_later(method):
    rapf.learn("m.h5", cache(range(5)), method=method)
    (added,) = rapf.learn("m.h5", classes=NAMED).classes
    assert (added.label, added.new, added.rows) == ("class 5", True, 0)
    classifier = Classifier.load("m.h5")
    assert [p.label for p in classifier.predict(TEST.features)] == [TEST.names[c] for c in TEST.labels]
    assert not any(p.rejected for p in classifier.predict(TEST.select([5]).features, reject=0.05))
    assert "class 5" in classifier.undo()
    assert len(classifier.labels) == 5

    (merged,) = rapf.learn("m.h5", cache([5])).classes
    assert not merged.new
    assert rows() == dict.fromkeys(TRAIN.names, 20)


@pytest.mark.parametrize("method", ["auto", "gda", "zero-shot"])
def test_a_named_class_can_be_forgotten_or_merged(method):
    classifier = Classifier(method=method)
    classifier.learn(cache(range(4)))
    before = [p.confidence for p in classifier.predict(TEST.features)]
    classifier.learn(classes=NAMED | {"class 4": TRAIN.text[4]})
    classifier.forget(classes="class 5")
    classifier.rename("class 4", "class 0", merge=True)
    assert np.allclose([p.confidence for p in classifier.predict(TEST.features)], before, atol=1e-3)


def test_learn_makes_a_model_of_names_and_adds_to_it(cli, tiny_clip):
    cli("learn", "m.h5", "--class", "ant", "--class", "bee", "--model", tiny_clip)
    cli("learn", "m.h5", image_tree(Path("photos"), {"bee": 3, "moth": 2}))
    cli("learn", "m.h5", "--class", "wasp", "--dry-run")
    assert "already has these classes: bee" in cli("learn", "m.h5", "--class", "bee", "--class", " red fox").err
    assert rows() == {"ant": 0, "bee": 3, "moth": 2, "red fox": 0}
    assert "red fox" in cli("predict", "m.h5", "photos/bee/0.png", "--top", "4").out
    assert "uncalibrated" in cli("info", "m.h5").out


@pytest.mark.parametrize(
    ("method", "aligned", "given", "message"),
    [
        ("ncm", True, {"classes": NAMED}, "a method that can: .*auto"),
        ("auto", False, {"classes": NAMED}, "share one space"),
        ("auto", True, {"classes": "fox"}, "no encoder"),
        ("auto", True, {"classes": [" "]}, "without a name"),
        ("auto", True, {"classes": {"fox": [1.0, 2.0]}}, "64 numbers"),
        ("auto", True, {"classes": {"fox": TRAIN.text[5], "hen": 2 * TRAIN.text[5]}}, "apart.*fox, hen"),
        ("auto", True, {"classes": {"fox": TRAIN.text[1]}}, "apart.*class 1, fox"),
        ("auto", True, {"classes": NAMED, "source": "photos"}, "task of their own"),
        ("auto", True, {}, "nothing to learn"),
    ],
)
def test_a_name_that_cannot_be_added_changes_nothing(method, aligned, given, message):
    rapf.learn("m.h5", cache(range(5), aligned), method=method)
    before = Path("m.h5").read_bytes()
    with pytest.raises(RapfError, match=message):
        rapf.learn("m.h5", **given)
    assert Path("m.h5").read_bytes() == before


@pytest.mark.parametrize("method", ["rapf", "zero-shot"])
def test_a_new_class_needs_other_text_than_an_old_one_unless_that_was_renamed(method):
    classifier, alike = Classifier(method=method), cache([2, 3], text=TRAIN.text[[1, 3]])
    classifier.learn(cache([0, 1]))
    with pytest.raises(RapfError, match=r"apart.*class 1, class 2"):
        classifier.learn(alike)
    classifier.rename("class 1", "rose")
    assert len(classifier.learn(alike).labels) == 4
