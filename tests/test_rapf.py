"""What is particular to the method rapf."""

import pytest
from helpers import splits
from learners import accuracy, trained

from rapf import RapfError, devices
from rapf.incremental.methods import rapf as rapf_method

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
