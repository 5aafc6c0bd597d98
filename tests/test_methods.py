"""The contract that every method keeps, then what is particular to each."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import splits
from learners import accuracy, trained
from torch.testing import assert_close

from rapf import RapfError
from rapf.incremental.methods import METHODS, create_learner

every_method = pytest.mark.parametrize("method", METHODS)


@every_method
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_learns_separable_classes(method, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    train, test = splits(rows=400)
    learner = trained(method, train, device=device)
    assert learner.scores(test.features).shape == (60, 6)
    assert accuracy(learner, test) > 0.9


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
    learner = create_learner(method, {}, 0, torch.device("cpu"))
    for classes in [0, 1], [2, 3], [4, 5]:
        task = train.select(classes)
        learner.learn(task)
        assert np.array_equal(task.features, train.select(classes).features)
        task.features[:] = task.text[:] = np.nan
    assert torch.equal(learner.scores(test.features), trained(method, train).scores(test.features))


@every_method
def test_a_row_is_scored_alone(method):
    train, test = splits()
    learner = trained(method, train)
    assert_close(learner.scores(test.features[:1]), learner.scores(test.features)[:1], atol=1e-4, rtol=0)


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


def test_ncm_is_the_cosine_to_each_mean_of_raw_features():
    train, test = splits()
    means = np.stack([train.features[train.labels == c].mean(axis=0) for c in range(6)])
    lengths = np.outer(np.linalg.norm(test.features, axis=1), np.linalg.norm(means, axis=1))
    assert np.allclose(trained("ncm", train).scores(test.features), test.features @ means.T / lengths, atol=1e-6)


def test_zero_shot_needs_a_shared_space():
    train, _ = splits()
    with pytest.raises(RapfError, match="share a space"):
        trained("zero-shot", replace(train, backbone=replace(train.backbone, aligned=False)))
