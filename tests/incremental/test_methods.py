"""The contract of `rapf.check_method`, and the stricter one that the built-in methods keep."""

import json
from copy import deepcopy
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from helpers import splits
from learners import ON_FEATURES, SMALL, accuracy, new_learner, trained
from torch.testing import assert_close

import rapf
from rapf import RapfError
from rapf.incremental.methods import find_method
from rapf.incremental.state import Saved

every_method = pytest.mark.parametrize("method", ON_FEATURES)
baselines = pytest.mark.parametrize("method", [name for name in ON_FEATURES if name != "rapf"])


@every_method
def test_the_public_contract_is_kept(method):
    rapf.check_method(method, SMALL.get(method))


@every_method
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_learns_separable_classes(method, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    train, test = splits(rows=400)
    trainer = trained(method, train, device=device)
    assert trainer.scores(test.features).shape == (60, 6)
    assert accuracy(trainer, test) > 0.9


@every_method
def test_the_same_seed_gives_the_same_scores_and_global_state_is_neither_used_nor_changed(method):
    train, test = splits()
    results = []
    for global_seed in 1, 2:
        torch.manual_seed(global_seed)
        np.random.seed(global_seed)
        results.append(trained(method, train).scores(test.features))
        assert torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(global_seed).get_state())
    assert torch.equal(*results)


@every_method
def test_a_task_is_neither_changed_nor_kept(method):
    train, test = splits()
    trainer = new_learner(method)
    for classes in [0, 1], [2, 3], [4, 5]:
        rows = train.select(classes)
        task, untouched = trainer.task_of(rows), trainer.task_of(rows)
        with patch.object(trainer, "task_of", return_value=task):
            trainer.learn(rows)
        assert torch.equal(task.x, untouched.x)
        task.x[:] = task.text[:] = rows.features[:] = rows.text[:] = np.nan
    assert torch.equal(trainer.scores(test.features), trained(method, train).scores(test.features))


@every_method
def test_a_row_is_scored_alone(method):
    train, test = splits()
    trainer = trained(method, train)
    assert_close(trainer.scores(test.features[:1]), trainer.scores(test.features)[:1], atol=1e-4, rtol=0)


@every_method
def test_the_length_of_features_makes_no_difference(method):
    train, test = splits()
    scaled = trained(method, replace(train, features=train.features / 64, text=train.text * 8))
    assert_close(scaled.scores(test.features / 64), trained(method, train).scores(test.features), atol=1e-3, rtol=0)


@every_method
def test_classes_of_one_row_and_rows_of_zeros_give_finite_scores(method):
    train, test = splits(rows=1)
    train.features[0] = 0
    assert trained(method, train).scores(np.vstack([test.features, train.features])).isfinite().all()


@every_method
def test_a_first_task_may_have_one_class(method):
    train, test = splits()
    trainer = new_learner(method)
    trainer.learn(train.select([0]))
    assert trainer.scores(test.features).isfinite().all()
    trainer.learn(train.select([1]))
    assert trainer.scores(test.features).isfinite().all()


@every_method
def test_a_learner_restored_after_every_task_equals_an_unbroken_one(method):
    train, test = splits()
    trainer = new_learner(method)
    for classes in [0, 1], [2, 3], [4, 5]:
        trainer.learn(train.select(classes))
        arrays, layout = trainer.save()
        layout, ids, history = json.loads(json.dumps([layout, trainer.ids, trainer.history]))
        trainer = new_learner(method)
        trainer.restore(Saved(arrays, layout), ids, history)
    unbroken = trained(method, train)
    assert torch.equal(trainer.scores(test.features), unbroken.scores(test.features))
    assert trainer.history == unbroken.history


@baselines
def test_learning_leaves_an_earlier_state_as_it_was(method):
    train, _ = splits()
    trainer = new_learner(method)
    trainer.learn(train.select([0, 1]))
    state = trainer.state()
    copies = deepcopy(state)
    trainer.learn(train.select([2, 3]))
    assert_close(state, copies, atol=0, rtol=0)


@every_method
def test_a_known_class_is_merged_or_refused(method):
    train, test = splits(rows=400)
    trainer = trained(method, train) if find_method(method).load().merges else trained(method, splits()[0])
    if trainer.learner.merges:
        trainer.learn(train.select([4, 1]))
        assert trainer.ids == list(train.ids)
        assert accuracy(trainer, test) > 0.9
    else:
        with pytest.raises(RapfError, match="cannot add rows"):
            trainer.learn(train.select([4, 1]))


FIXED = {"gda": {"a": 1}, "ranpac": {"ridge": 10}, "ranpac-star": {"ridge": 10}, "joint": {"c": 1}}


@pytest.mark.parametrize("method", ["zero-shot", "ncm", "fecam", *FIXED])
def test_two_parts_equal_the_whole(method):
    train, test = splits()
    first = (np.arange(len(train.labels)) < 50) & (train.labels < 4)
    parts, whole = (new_learner(method, **FIXED.get(method, {})) for _ in range(2))
    for rows, classes in (first, [0, 1, 2, 3]), (~first, [3, 4, 0, 2, 5, 1]):
        parts.learn(replace(train, features=train.features[rows], labels=train.labels[rows]).select(classes))
    whole.learn(train)
    assert parts.ids == whole.ids
    found, expected = (each.scores(test.features) / getattr(each.learner, "scale", 1) for each in (parts, whole))
    assert_close(found, expected, atol=1e-2 if method == "joint" else 1e-4, rtol=1e-4)


@pytest.mark.parametrize("method", ["ncm", "gda", "fecam", "ranpac", "ranpac-star", "joint", "wide"])
def test_text_is_not_needed(method):
    train, test = splits()
    assert accuracy(trained(method, replace(train, text=None)), test) > 0.9


@pytest.mark.parametrize("method", ["zero-shot", "proof"])
def test_a_cache_without_text_is_refused(method):
    with pytest.raises(RapfError, match="needs text features"):
        trained(method, replace(splits()[0], text=None))


@every_method
def test_a_method_that_keeps_rows_says_so(method):
    train, _ = splits(rows=30)
    trainer = trained(method, train)
    unit = torch.nn.functional.normalize(torch.as_tensor(train.features))
    stored = [torch.tensor(array) for array in trainer.save().arrays.values() if array.shape[1:] == (16,)]
    kept = any((torch.nn.functional.normalize(rows.float()) @ unit.T).max() > 0.99999 for rows in stored)
    assert kept == trainer.learner.keeps_rows
    assert not kept or "Keeps" in trainer.learner.caveat()
