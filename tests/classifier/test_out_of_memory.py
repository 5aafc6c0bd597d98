"""Running out of memory is a clear error, and leaves a classifier as it was."""

import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import splits

import rapf
from rapf import RapfError
from rapf.incremental.auto.method import Auto
from rapf.incremental.baselines.ncm import NearestClassMean
from rapf.incremental.trainer import Trainer

TRAIN, TEST = splits()
FAULTS = [
    MemoryError(),
    torch.OutOfMemoryError("CUDA out of memory"),
    RuntimeError("DefaultCPUAllocator: can't allocate memory"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    RuntimeError("MPS backend out of memory"),
]


def cache(classes):
    train, test = TRAIN.select(classes), TEST.select(classes)
    arrays = train.features, train.labels, test.features, test.labels
    return rapf.cache_from_arrays(*arrays, names=train.names, text=train.text, aligned=True)


def fail_after(monkeypatch, kind, step, fault):
    """Let the step make its changes, and then raise."""
    original = getattr(kind, step)

    def failing(*arguments):
        original(*arguments)
        raise fault

    monkeypatch.setattr(kind, step, failing)


@pytest.mark.parametrize("fault", FAULTS, ids=repr)
def test_learn_leaves_the_file_as_it_was(monkeypatch, fault):
    rapf.learn("m.h5", cache([0, 1]))
    before = Path("m.h5").read_bytes()
    fail_after(monkeypatch, Auto, "learn", fault)
    with pytest.raises(RapfError, match="ran out of memory"):
        rapf.learn("m.h5", cache([2, 3]))
    assert Path("m.h5").read_bytes() == before


@pytest.mark.parametrize(
    ("kind", "step", "action"),
    [
        (Auto, "learn", lambda c: c.learn(classes={"named": TRAIN.text[5]})),
        (Auto, "forget_classes", lambda c: c.forget(classes="class 0")),
        (Auto, "merge_classes", lambda c: c.rename("class 0", "class 1", merge=True)),
        (Trainer, "predict", lambda c: c.evaluate(cache([0, 1]))),
        (Auto, "scores", lambda c: c.predict(TEST.features)),
    ],
)
def test_every_step_says_so_and_changes_nothing(monkeypatch, kind, step, action):
    classifier = rapf.Classifier()
    classifier.learn(cache([0, 1, 2]))
    before = classifier.predict(TEST.features)
    with monkeypatch.context() as patch:
        fail_after(patch, kind, step, FAULTS[3])
        with pytest.raises(RapfError, match="ran out of memory"):
            action(classifier)
    assert (len(classifier.labels), classifier.predict(TEST.features)) == (3, before)


def test_another_fault_keeps_its_traceback(monkeypatch):
    fail_after(monkeypatch, Auto, "learn", RuntimeError("shapes differ"))
    with pytest.raises(RuntimeError, match="shapes differ"):
        rapf.learn("m.h5", cache([0, 1]))


@pytest.mark.parametrize("fit", ["fit", "partial_fit"])
def test_an_estimator_is_left_as_it_was(monkeypatch, fit):
    first = TRAIN.labels < 3
    estimator = rapf.Estimator().fit(TRAIN.features[first], TRAIN.labels[first])
    before = estimator.predict_proba(TEST.features)
    fail_after(monkeypatch, Auto, "learn", FAULTS[1])
    with pytest.raises(RapfError, match="ran out of memory"):
        getattr(estimator, fit)(TRAIN.features, TRAIN.labels)
    assert np.array_equal(estimator.predict_proba(TEST.features), before)
    fail_after(monkeypatch, Auto, "scores", FAULTS[1])
    with pytest.raises(RapfError, match="ran out of memory"):
        estimator.predict(TEST.features)


class Locking(NearestClassMean):
    def learn(self, task):
        self.lock = threading.Lock()
        super().learn(task)


def test_an_estimator_takes_a_method_that_cannot_be_copied():
    estimator = rapf.Estimator(Locking)
    for rows in TRAIN.labels < 3, TRAIN.labels >= 3:
        estimator.partial_fit(TRAIN.features[rows], TRAIN.labels[rows])
    assert estimator.score(TEST.features, TEST.labels) > 0.9
