"""`rapf run --out-model`."""

import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import blobs, image_tree
from learners import SMALL
from torch.nn.functional import normalize

import rapf
from rapf import Classifier, RapfError
from rapf.classifier.model import read_model
from rapf.experiment import run as running
from rapf.incremental.methods import METHODS

MODEL = Path("m.h5")
QUICK = SMALL | {"rapf": {"epochs": 1}, "proof": {"epochs": 1}}


class Means(rapf.Learner):
    def __init__(self):
        self.means = {}

    def learn(self, task):
        self.means |= {c: rows.mean(dim=0) for c, rows in zip(task.classes, task.by_class(), strict=True)}

    def scores(self, x):
        return normalize(x) @ normalize(torch.stack(list(self.means.values()))).T


class Unsavable(Means):
    def __init__(self):
        self.lock = threading.Lock()


class OnImages(Means):
    inputs = "images"


class Secretive(Means):
    """What it saves is not what it has learned."""

    def state(self):
        return {"means": {c: -mean for c, mean in self.means.items()}}


def hard_cache(**changes):
    """Its classes overlap, so that a model that differs from the run would show it."""
    arrays = blobs(noise=1.5) | changes
    layers = {f"{part}_layers": arrays[f"{part}_x"].reshape(-1, 2, 8) for part in ("train", "test")}
    return rapf.cache_from_arrays(**arrays, **layers, layers=["cls1", "cls2"], aligned=True)


def kept(cache, method="ncm", **options):
    """Run in this process, and return the result."""
    return rapf.run(cache, method=method, out_model=MODEL, device="cpu", on_task=lambda *_: None, **options).runs[0]


def assert_answers_as_the_run(result, cache, **options):
    found = Classifier.load(MODEL, **options).predict(cache)
    assert [p.label for p in found] == [result.names[c] for c in result.predictions]
    assert np.allclose([p.confidence for p in found], result.by_task().confidences[-1], atol=0.01)


@pytest.mark.parametrize("method", [*METHODS, Means])
def test_the_model_answers_as_the_run_did(method, caplog):
    cache = hard_cache()
    result = kept(cache, method, params=QUICK.get(method), tasks="3+1+2", shots=5, label_noise=0.1, seed=3)
    assert_answers_as_the_run(result, cache, method=method)
    assert "otherwise than the run" not in caplog.text
    model = read_model(MODEL)
    assert np.bincount(model.seen["task"]).tolist() == result.train_rows
    assert np.bincount(model.seen["class"]).tolist() == [c.rows for c in model.header.classes]


def test_classes_that_tie_are_told_as_in_the_run():
    arrays = blobs()
    cache = hard_cache(text=arrays["text"][[0] * 6], names=["crane"] * 6)
    result = kept(cache, "zero-shot")
    classifier = Classifier.load(MODEL)
    assert len(set(classifier.labels)) == 6
    for prediction, answer in zip(classifier.predict(cache, top=3), result.predictions, strict=True):
        assert classifier.labels.index(prediction.label) == result.order.index(answer)
        assert len(set(prediction.labels)) == 3


@pytest.mark.parametrize("method", ["auto", "ncm"])
def test_it_knows_its_rows_and_learns_on(method):
    cache = rapf.cache_from_arrays(**blobs(rows=40))
    kept(cache, method, imbalance=4, label_noise=0.1)
    classifier, learned = Classifier.load(MODEL), len(read_model(MODEL).seen)
    assert classifier.calibrated == (method == "auto")
    assert np.mean([p.rejected for p in classifier.predict(cache, reject=0.05)]) < 0.2
    assert all(p.rejected for p in classifier.predict(-cache.test.features, reject=0.05))

    lesson = rapf.learn(MODEL, cache, dry_run=True)
    assert (lesson.repeats, lesson.conflicts) == (learned, round(0.1 * learned))
    rapf.learn(MODEL, cache, relabel=True)
    assert [c.rows for c in read_model(MODEL).header.classes] == [40] * 6
    assert Classifier.load(MODEL).evaluate(cache).accuracy > 95


def test_every_copy_of_a_repeated_row_is_forgotten():
    arrays = blobs()
    twice = {name: np.concatenate([arrays[name], arrays[name][:30]]) for name in ("train_x", "train_y")}
    kept(rapf.cache_from_arrays(**arrays | twice))
    classifier = Classifier.load(MODEL)
    first = rapf.cache_from_arrays(**arrays | {name: arrays[name][:30] for name in twice})
    assert sum(classifier.forget(first).rows.values()) == 60


def test_nameless_classes_match_the_cache_that_still_has_its_copies():
    cache = rapf.cache_from_arrays(**blobs() | {"names": None})
    features = cache.train.features.copy()
    features[0] = cache.test.features[0]
    cache = replace(cache, train=replace(cache.train, features=features))
    result = kept(cache)
    assert sum(result.train_rows) == len(features) - 1
    assert Classifier.load(MODEL).evaluate(cache).accuracy == pytest.approx(result.last)


def test_from_the_command_line_on_images(cli, photos, tiny_clip):
    cache = rapf.extract_features(photos, model=tiny_clip, precision="float32", decoders=0)
    assert str(MODEL) in cli("run", "--cache", cache, "--method", "auto", "--increment", 1, "--out-model", MODEL).err
    assert "a run on photos, B0 Inc1" in cli("info", MODEL).out
    classifier = Classifier.load(MODEL, model=tiny_clip, precision="float32")
    result = rapf.load_result(next(Path("runs").glob("*.json")))
    assert [p.label for p in classifier.predict(photos / "test")] == [result.names[c] for c in result.predictions]
    assert classifier.learn(image_tree(Path("more"), {"moth": 2}, seed=5)).labels[-1] == "moth"


def test_only_an_unchanged_model_of_the_same_cache_is_replaced():
    cache = hard_cache()
    kept(cache)
    assert_answers_as_the_run(kept(cache, "gda"), cache)
    with pytest.raises(RapfError, match="learned other things"):
        kept(rapf.cache_from_arrays(**blobs(seed=1)))
    with Classifier.editing(MODEL) as classifier:
        classifier.rename("class 0", "zero")
    before = MODEL.read_bytes()
    with pytest.raises(RapfError, match="learned other things"):
        kept(cache)
    assert MODEL.read_bytes() == before


def test_a_model_that_is_made_during_the_run_is_not_lost():
    def meanwhile(*_):
        rapf.learn(MODEL, rapf.cache_from_arrays(**blobs(seed=1)), method="gda")

    with pytest.raises(RapfError, match="model was not kept"):
        rapf.run(hard_cache(), method="ncm", out_model=MODEL, on_task=meanwhile)
    assert read_model(MODEL).header.method == "gda"
    assert list(Path("runs").glob("*.json"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"orders": 3}, "3 orders"),
        ({"order_files": ["a.txt", "b.txt"]}, "2 orders"),
        ({"out_model": "cache/blobs.h5"}, "not a model"),
        ({"out_model": "cache"}, "not a model"),
        ({"out_model": "runs"}, "results go to"),
        ({"out_model": "blobs.npz/m.h5"}, "cannot be written"),
        ({"method": Unsavable}, "self.lock"),
        ({"method": OnImages}, "trains on images"),
    ],
)
def test_what_would_fail_is_refused_before_training(make_cache, monkeypatch, options, message):
    Path("cache").mkdir()
    cache = make_cache().rename("cache/blobs.h5")
    monkeypatch.setattr(running, "run_experiment", lambda _: pytest.fail("it trained"))
    with pytest.raises(RapfError, match=message):
        rapf.run(cache, **{"method": "ncm", "out_model": MODEL} | options)


def test_a_model_with_other_answers_is_warned_of(caplog):
    kept(hard_cache(), Secretive)
    assert "otherwise than the run" in caplog.text
