"""What is particular to the method rapf."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import splits
from learners import accuracy, new_learner, trained
from simulated_device import DEVICE, simulated_device

from rapf import RapfError, devices
from rapf.incremental.rapf import definition as rapf_method
from rapf.incremental.trainer import learn_together

CHANGES = {
    "alpha": 0.7, "pairs": "random", "fusion": "plain", "fusion_bias": 0.9, "replay": 50, "replay_classes": 1,
    "shrinkage": "on", "hinge": "euclidean", "hinge_draws": 2, "hinge_rows": 0, "margin": 0.5, "batch_size": 16,
    "sampler": "pass", "epochs": 3, "lr": 0.01, "seed": 1,
}  # fmt: skip


@pytest.mark.parametrize(("name", "value"), [*CHANGES.items(), ("fusion", "none"), ("pairs", "none"), ("replay", 0)])
def test_every_parameter_of_rapf_changes_the_adapter(name, value):
    train, _ = splits()
    usual = {"alpha": 0.9, "replay": 100, "precision": "float32"}
    changed = trained("rapf", train, **usual | {name: value})
    assert (changed.learner.adapter.weight - trained("rapf", train, **usual).learner.adapter.weight).abs().max() > 1e-6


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


def test_an_adapter_that_starts_as_the_identity_starts_as_zero_shot():
    train, test = splits(noise=2)
    untrained = trained("rapf", train, start="identity", lr=1e-12, epochs=1)
    torch.testing.assert_close(
        untrained.scores(test.features), 100 * trained("zero-shot", train).scores(test.features), atol=1e-4, rtol=0
    )
    with pytest.raises(RapfError, match="share a space"):
        trained("rapf", replace(train, backbone=replace(train.backbone, aligned=False)), start="identity")


@pytest.mark.parametrize(("rows", "draws"), [(5, [0, 2 * 5, 4 * 5]), (600, [0, 2 * 600, 2000])])
def test_balanced_replay_gives_an_old_class_as_many_draws_as_a_new_one_has_rows(rows, draws):
    history = trained("rapf", splits(rows=rows)[0], replay="balanced", epochs=1, pairs="none").history
    assert [task["trained_rows"] - 2 * rows for task in history] == draws


def test_exemplars_are_real_rows_of_their_class_and_are_declared():
    train = splits()[0]
    learner = trained("rapf", train, sampler="exemplars", exemplars=3, epochs=1).learner
    classes = torch.arange(6).repeat(100)
    apart, nearest = torch.cdist(learner.draw(classes).double(), torch.tensor(train.features).double()).min(dim=1)
    assert apart.max() < 1e-5
    assert train.labels[nearest].tolist() == classes.tolist()
    assert len(nearest.unique()) == 6 * 3
    assert learner.keeps_rows
    assert "Keeps up to 3" in learner.caveat()


def test_the_adapter_starts_as_a_linear_layer_does():
    weight = trained("rapf", splits(width=64)[0], lr=1e-12, epochs=1).learner.adapter.weight.detach()
    assert weight.abs().max() == pytest.approx(1 / 8, rel=0.01)
    assert weight.std() == pytest.approx(1 / 8 / 3**0.5, rel=0.05)


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"pairs": "none"}, {}),
        ({"pairs": "none", "replay_classes": 1, "batch_size": 128}, {"starved replay": "only 1 of 4 old classes"}),
        ({"alpha": "auto"}, {}),
        ({"sampler": "pass", "alpha": 2}, {}),
        ({"alpha": 2}, {"misfit threshold": "100% of (old, new) pairs"}),
        ({"alpha": 0.01}, {"misfit threshold": "the hinge is never used"}),
    ],
)
def test_warnings(params, expected):
    found = trained("rapf", splits()[0], epochs=1, **params).diagnosis().warnings
    assert found.keys() == expected.keys()
    assert all(words in found[name] for name, words in expected.items())


def test_bfloat16_is_used_only_on_hardware_that_has_it(monkeypatch):
    for module in devices, rapf_method:
        monkeypatch.setattr(module, "has_bfloat16", lambda device: False)
    assert rapf_method.RAPF().precision == "float32"
    with pytest.raises(RapfError, match="does not compute in 'bfloat16'"):
        rapf_method.RAPF(precision="bfloat16")


def test_divergence_is_an_error_and_not_a_number():
    with pytest.raises(RapfError, match="diverged"):
        trained("rapf", splits()[0], lr=1e30)


def text_distances(train):
    unit = train.text / np.linalg.norm(train.text, axis=1, keepdims=True)
    return np.linalg.norm(unit[:, None] - unit, axis=2)


def test_the_auto_threshold_follows_the_text_seen_so_far():
    train, _ = splits()
    expected = [np.quantile(text_distances(train)[np.triu_indices(seen, 1)], 0.05) for seen in (2, 4, 6)]
    assert [task["alpha"] for task in trained("rapf", train, alpha="auto").history] == pytest.approx(expected, abs=1e-5)


def test_neighbours_and_distances_are_those_between_tasks():
    train, _ = splits()
    apart, trainer = text_distances(train), trained("rapf", train, alpha=0.9, epochs=1)
    between = sorted((apart[old, new], old, new) for new in range(6) for old in range(new // 2 * 2))
    assert trainer.diagnosis().neighbours == [
        (old, new, pytest.approx(d, abs=1e-4)) for d, old, new in between if d < 0.9
    ]
    assert trainer.diagnosis().text_distances == np.histogram([d for d, _, _ in between], 100, (0, 2))[0].tolist()


def test_settings_share_the_tasks_that_their_differences_cannot_affect():
    with simulated_device() as simulation:
        settings = [{"alpha": alpha, "fusion_bias": bias, "epochs": 1} for alpha in (0, 2) for bias in (0.5, 0.8)]
        trainers = [new_learner("rapf", device=DEVICE, **params) for params in settings]
        for classes, adapters in ([0, 1], 1), ([2, 3], 2), ([4, 5], 4):
            learn_together(dict.fromkeys(trainers, splits()[0].select(classes)))
            assert simulation.stacked_runs == adapters
    assert len({tuple(trainer.learner.gaussians) for trainer in trainers}) == 1


def test_the_number_of_threads_changes_no_weight():
    train, threads, weights = splits(rows=300, width=256)[0], torch.get_num_threads(), []
    for count in 1, 2:
        torch.set_num_threads(count)
        weights.append(
            trained("rapf", train, epochs=1, replay=100, alpha=1, precision="float32").learner.adapter.weight
        )
    torch.set_num_threads(threads)
    assert torch.equal(*weights)


def test_runs_trained_together_end_alike_on_any_number_of_threads():
    train, threads, weights = splits(width=256)[0], torch.get_num_threads(), []
    for count in 1, 2:
        torch.set_num_threads(count)
        trainers = [new_learner("rapf", lr=lr, epochs=1, replay=100, precision="float32") for lr in (1e-3, 2e-3, 3e-3)]
        for classes in [0, 1, 2], [3, 4, 5]:
            learn_together(dict.fromkeys(trainers, train.select(classes)))
        weights.append(torch.stack([trainer.learner.adapter.weight for trainer in trainers]))
        assert torch.get_num_threads() == count
    torch.set_num_threads(threads)
    assert torch.equal(*weights)


def test_bfloat16_training_learns_as_float32_does(monkeypatch):
    monkeypatch.setattr(devices, "has_bfloat16", lambda device: True)  # emulated, where the CPU lacks it
    train, test = splits(rows=200, noise=1)
    narrow, wide = (trained("rapf", train, alpha=0.9, replay=200, precision=name) for name in ("bfloat16", "float32"))
    assert not torch.equal(narrow.learner.adapter.weight, wide.learner.adapter.weight)
    assert (narrow.predict(test.features) == wide.predict(test.features)).float().mean() > 0.95
