"""Caches of a user's own arrays, and caches that were changed after they were read."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import blobs

import rapf

FORMS = {
    "numpy": lambda array: array,
    "lists": lambda array: array.tolist(),
    "columns first": np.asfortranarray,
    "tensors": lambda array: (
        tuple(array) if array.dtype.kind == "U" else torch.tensor(array, requires_grad=array.dtype.kind == "f")
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_arrays_make_the_cache_that_importing_them_makes(make_cache, form):
    imported = rapf.load_cache(make_cache())
    cache = rapf.cache_from_arrays(**{role: FORMS[form](array) for role, array in blobs().items()}, dataset="mine")
    assert cache.sha256 == imported.sha256
    assert (cache.in_memory, imported.in_memory, cache.provenance.dataset) == (True, False, "mine")
    assert cache.identified() is cache
    assert imported.identified() is imported


def test_labels_may_be_names_and_the_arrays_are_copied():
    a = blobs()
    cache = rapf.cache_from_arrays(a["train_x"], list(a["names"][a["train_y"]]), a["test_x"], a["names"][a["test_y"]])
    assert cache.train.names == tuple(a["names"])
    assert np.array_equal(cache.test.labels, a["test_y"])
    a["train_x"] *= 2
    assert cache.identified() is cache


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train_x": np.full((120, 16), np.nan)}, "NaN"),
        ({"train_x": None}, "train_x: it is not an array"),
        ({"train_x": [[1.0, 2.0], [3.0]]}, "Could not read train_x.*Give a NumPy array"),
        ({"train_y": []}, "train_y: it is empty"),
        ({"test_y": [0, 1, 2]}, "60 rows, but there are 3 labels"),
        ({"text": np.eye(16)[[0, 1, 2, 3, 4, 4]] * np.arange(1, 7)[:, None]}, "cannot tell .*: class 4, class 5"),
        ({"text": np.ones((6, 8)), "aligned": True}, "cannot share a space"),
    ],
)
def test_bad_arrays_are_refused(change, message):
    with pytest.raises(rapf.RapfError, match=message):
        rapf.cache_from_arrays(**blobs() | change)


@pytest.mark.parametrize("split", ["train", "test"])
@pytest.mark.parametrize("part", ["features", "labels", "text", "ids", "names", "backbone"])
def test_any_change_gives_another_hash(make_cache, split, part):
    cache = rapf.load_cache(make_cache())
    rows = getattr(cache, split)
    value = replace(rows.backbone, aligned=False) if part == "backbone" else getattr(rows, part)[::-1]
    changed = replace(cache, **{split: replace(rows, **{part: value})}).identified()
    assert changed.sha256 != cache.sha256
    assert (changed.in_memory, changed.provenance.dataset) == (True, "blobs (changed in memory)")
    assert changed.identified() is changed


def test_an_edit_in_place_is_noticed_and_checked(make_cache):
    cache = rapf.load_cache(make_cache())
    cache.train.features[3, 3] += 1
    once = cache.identified()
    cache.train.features[3, 3] += 1
    twice = once.identified()
    assert len({cache.sha256, once.sha256, twice.sha256}) == 3
    assert twice.provenance.dataset == "blobs (changed in memory)"
    cache.train.features[3, 3] = np.nan
    with pytest.raises(rapf.RapfError, match="NaN"):
        cache.identified()


def test_nameless_classes_of_two_parts_of_a_cache_are_not_merged(make_cache):
    cache, classifier = rapf.load_cache(make_cache(names=None)), rapf.Classifier(method="ncm")
    for classes in [0, 1, 2], [3, 4, 5]:
        classifier.learn(replace(cache, train=cache.train.select(classes), test=cache.test.select(classes)))
    assert classifier.labels == tuple("012345")
