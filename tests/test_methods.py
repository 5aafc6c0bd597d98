"""The contract that every method keeps, then what is particular to each."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import splits
from torch.testing import assert_close

from rapf import RapfError, devices
from rapf.incremental.methods import METHODS, create_learner
from rapf.incremental.methods import rapf as rapf_method

every_method = pytest.mark.parametrize("method", METHODS)


def trained(method, train, seed=0, device="cpu", **params):
    learner = create_learner(method, params, seed, torch.device(device))
    for classes in [0, 1], [2, 3], [4, 5]:
        learner.learn(train.select(classes))
    return learner


def accuracy(learner, test):
    return np.mean(learner.predict(test.features).cpu().numpy() == test.labels)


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


CHANGES = {
    "alpha": 0.7, "pairs": "random", "fusion": "plain", "fusion_bias": 0.9, "replay": 50, "replay_classes": 1,
    "shrinkage": "on", "hinge": "euclidean", "hinge_draws": 2, "hinge_rows": 0, "margin": 0.5, "batch_size": 16,
    "epochs": 3, "lr": 0.01, "seed": 1,
}  # fmt: skip


@pytest.mark.parametrize(("name", "value"), [*CHANGES.items(), ("fusion", "none"), ("pairs", "none"), ("replay", 0)])
def test_every_parameter_of_rapf_changes_the_adapter(name, value):
    train, _ = splits()
    usual = {"alpha": 0.9, "replay": 100, "precision": "float32"}
    changed = trained("rapf", train, **usual | {name: value})
    assert (changed.weight - trained("rapf", train, **usual).weight).abs().max() > 1e-6


def test_random_pairs_are_as_many_as_text_pairs():
    train, _ = splits()
    by_text, at_random = (
        [t["pairs"] for t in trained("rapf", train, alpha=0.9, pairs=kind).history] for kind in ("text", "random")
    )
    assert by_text == at_random
    assert 0 < sum(by_text) < 12


def test_replay_is_what_keeps_old_classes():
    train, test = splits(rows=400, noise=1)
    options = {"fusion": "none", "pairs": "none", "lr": 0.01}
    assert (
        accuracy(trained("rapf", train, **options), test)
        > accuracy(trained("rapf", train, replay=0, **options), test) + 0.1
    )


def test_the_adapter_starts_as_a_linear_layer_does():
    weight = trained("rapf", splits(width=64)[0], lr=1e-12, epochs=1).weight
    assert weight.abs().max() == pytest.approx(1 / 8, rel=0.01)
    assert weight.std() == pytest.approx(1 / 8 / 3**0.5, rel=0.05)


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"pairs": "none"}, {}),
        ({"pairs": "none", "replay_classes": 1, "batch_size": 128}, {"starved replay": "only 1 of 4 old classes"}),
        ({"alpha": 2}, {"misfit threshold": "100% of (old, new) pairs"}),
        ({"alpha": 0.01}, {"misfit threshold": "the hinge is never used"}),
    ],
)
def test_warnings(params, expected):
    found = trained("rapf", splits()[0], epochs=1, **params).warnings()
    assert found.keys() == expected.keys()
    assert all(words in found[name] for name, words in expected.items())


def test_bfloat16_is_used_only_on_hardware_that_has_it(monkeypatch):
    for module in devices, rapf_method:
        monkeypatch.setattr(module, "has_bfloat16", lambda device: False)
    assert rapf_method.Rapf().precision == "float32"
    with pytest.raises(RapfError, match="does not compute in 'bfloat16'"):
        rapf_method.Rapf(precision="bfloat16")


def test_divergence_is_an_error_and_not_a_number():
    with pytest.raises(RapfError, match="diverged"):
        trained("rapf", splits()[0], lr=1e30)
