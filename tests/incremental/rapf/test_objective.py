"""The definition against the equations in reference.py, and the accelerator against both."""

import logging
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import reference
import torch
from helpers import splits
from learners import new_learner, trained
from torch.nn.functional import cosine_similarity, cross_entropy, normalize
from torch.testing import assert_close

from rapf import RAPF
from rapf.incremental.rapf import accelerator, definition
from rapf.incremental.rapf.steps import TorchSteps

PAIRS = torch.tensor([[0, 4], [0, 5], [2, 4]]).repeat(5, 1)


def one_run(weight, text, x, labels, pairs, hinge):
    """Return the loss and the gradient of the accelerator's step by torch."""
    learner = RAPF(margin=0.05, hinge=hinge)
    learner.precision = str(x.dtype).removeprefix("torch.")
    learner.adapter, learner.text = learner.make_adapter(16, 24), text
    learner.adapter.weight.data, learner.neighbours = weight, PAIRS[:3]
    pairs = PAIRS[:0] if pairs is None else pairs
    fractions = [1 / len(labels)] * len(labels) + [(3 if hinge == "euclidean" else 1) / len(PAIRS)] * len(pairs)
    with torch.no_grad():
        step = TorchSteps([learner])._gradient
        losses, gradient = step(x[None], labels[None], pairs[None], torch.tensor([fractions]))
    return losses.sum(), gradient[0].T


def step_inputs():
    torch.manual_seed(0)
    return torch.randn(24, 16) / 4, normalize(torch.randn(6, 24) + 2), 3 * torch.randn(35, 16), torch.randint(6, (20,))


@pytest.mark.parametrize(("hinge", "euclidean_pairs"), [("cosine", None), ("euclidean", 3)])
def test_loss_and_gradient_agree_with_autograd(hinge, euclidean_pairs):
    weight, text, x, labels = step_inputs()
    exact = weight.double().requires_grad_()
    slow = partial(reference.loss, exact, text.double(), x[:20].double(), labels)
    plain, both = slow(), slow(x[20:].double(), PAIRS, 0.05, euclidean_pairs)
    plain_gradient, both_gradient = (torch.autograd.grad(loss, exact)[0].float() for loss in (plain, both))

    fast_plain = one_run(weight, text, x[:20], labels, None, hinge)
    fast_both = one_run(weight, text, x, labels, PAIRS, hinge)
    assert_close(fast_plain, (plain.float(), plain_gradient), atol=1e-5, rtol=1e-4)
    assert_close(fast_both, (both.float(), both_gradient), atol=1e-5, rtol=1e-4)
    # The hinge is small beside the cross-entropy, so check its own part too.
    assert (both_gradient - plain_gradient).abs().max() > 1e-3
    assert_close(fast_both[1] - fast_plain[1], both_gradient - plain_gradient, atol=5e-6, rtol=1e-3)


def test_bfloat16_gradient_points_the_same_way():
    weight, text, x, labels = step_inputs()
    rest = labels, PAIRS, "cosine"
    _, wide = one_run(weight, text, x, *rest)
    _, narrow = one_run(weight.bfloat16(), text.bfloat16(), x.bfloat16(), *rest)
    assert cosine_similarity(wide.flatten(), narrow.float().flatten(), dim=0) > 0.999


@pytest.mark.parametrize("options", [{}, {"hinge_rows": 0}, {"hinge": "euclidean"}], ids=str)
def test_every_update_of_the_definition_follows_the_equations(options):
    class Recording(RAPF):
        def learn(self, task):
            self.steps = []
            super().learn(task)

        def loss(self, batch):
            loss = super().loss(batch)
            self.steps.append((self.adapter.weight.detach().clone(), batch, loss.item()))
            return loss

    train, _ = splits(noise=1.5)
    trainer = new_learner(Recording, precision="float32", alpha=2, batch_size=25, replay=30, **options)
    text, weight = normalize(torch.tensor(train.text)), None
    for classes in [0, 1, 2], [3, 4, 5]:
        trainer.learn(train.select(classes))
        steps = trainer.learner.steps
        assert len(steps) == 15 * 3
        weight = (steps[0][0] if weight is None else weight).detach().clone().requires_grad_()
        before = weight.detach().clone()
        adam, schedule = reference.optimiser(weight)
        for number, (its_weight, batch, its_loss) in enumerate(steps, start=1):
            assert_close(its_weight, weight.detach(), atol=2e-5, rtol=0)
            hinge = (batch.hinge_x, batch.hinge_pairs) if classes[0] else ()
            known = text[: classes[-1] + 1]
            loss = reference.loss(weight, known, batch.x, batch.y, *hinge, euclidean_pairs=9 * ("hinge" in options))
            assert its_loss == pytest.approx(loss.item(), rel=1e-3, abs=1e-4)
            adam.zero_grad()
            loss.backward()
            adam.step()
            if number % 3 == 0:
                schedule.step()
        if classes[0]:
            weight = reference.fuse(before, weight.detach(), 0.6)
        assert (weight - before).abs().max() > 5e-3
        assert_close(trainer.learner.adapter.weight.detach(), weight.detach(), atol=5e-5, rtol=0)


class ByAutograd(RAPF):
    def loss(self, batch):
        return super().loss(batch)


VARIANTS = [
    {}, {"hinge_rows": 0}, {"hinge": "euclidean"}, {"hinge": "euclidean", "hinge_rows": 0}, {"pairs": "random"},
    {"pairs": "none"}, {"fusion": "plain"}, {"fusion": "none"}, {"sampler": "pass"}, {"sampler": "napa"},
    {"start": "identity"}, {"replay": "balanced"}, {"sampler": "exemplars", "exemplars": 3},
    {"replay": 0}, {"replay_classes": 1}, {"shrinkage": "off"}, {"alpha": "auto"}, {"margin": 0.4, "lr": 0.003},
]  # fmt: skip


@pytest.mark.parametrize("kernel", ["0", "1"], ids=["by torch", "compiled, if it can be"])
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_the_accelerator_equals_the_definition(variant, kernel, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "rapf")
    accelerator._equals_definition.cache_clear()
    monkeypatch.setenv("RAPF_KERNEL", kernel)
    train, params = (
        splits(noise=1.5)[0],
        {"alpha": 1.1, "replay": 50, "batch_size": 17, "precision": "float32"} | variant,
    )
    fast, slow = trained("rapf", train, **params), trained(ByAutograd, train, **params)
    assert fast.learner.learns_together and "by autograd" not in caplog.text
    assert not slow.learner.learns_together
    assert_close(fast.learner.adapter.weight, slow.learner.adapter.weight, atol=1e-4, rtol=0)
    assert fast.history == [pytest.approx(figures, rel=1e-3) for figures in slow.history]
    assert fast.figures["losses"] == pytest.approx(slow.figures["losses"], rel=1e-3)


EDITS = {
    "the hinge": ("relu", lambda excess: 1.05 * excess.relu()),
    "the cross-entropy": ("cross_entropy", partial(cross_entropy, label_smoothing=0.001)),
    "the optimiser": ("Adam", partial(definition.Adam, betas=(0.8, 0.999))),
    "the rates": ("rate_factor", lambda epoch: 1.0 if epoch < 4 else 0.1),
    "the switch": ("ACCELERATED", False),
}


@pytest.mark.parametrize(("name", "value"), EDITS.values(), ids=EDITS)
def test_the_accelerator_steps_aside_for_a_changed_definition(monkeypatch, name, value):
    train, params = splits(noise=1.5)[0], {"alpha": 1.1, "replay": 50, "precision": "float32"}
    with monkeypatch.context() as patch:
        patch.setattr(definition, name, value)
        changed, expected = (trained(method, train, **params).learner for method in ("rapf", ByAutograd))
    assert torch.equal(changed.adapter.weight, expected.adapter.weight)
    assert not torch.equal(trained("rapf", train, **params).learner.adapter.weight, expected.adapter.weight)


def test_the_accelerator_steps_aside_for_a_parameter_that_it_does_not_know():
    shutil.copytree(Path(definition.__file__).parents[2], "rapf")
    edited = Path("rapf/incremental/rapf/definition.py")
    edited.write_text(edited.read_text().replace("    uses_text =", "    strength: float = 1e-6\n    uses_text ="))
    program = "import rapf; print(rapf.RAPF(strength=0).learns_together)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"


@pytest.mark.parametrize("change", [{}, {"lr": 0.5, "betas": (0.5, 0.9), "eps": 0.1}, {"weight_decay": 0.3}], ids=str)
def test_the_stock_optimizer_steps_as_torchs_adam_does(change):
    ours, theirs = (torch.nn.Parameter(torch.arange(6.0)) for _ in range(2))
    optimizers = RAPF().make_optimizer([ours]), torch.optim.Adam([theirs], fused=True)
    for weight, optimizer in zip((ours, theirs), optimizers, strict=True):
        optimizer.param_groups[0].update(change)
        for _ in range(3):
            weight.sin().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert torch.equal(ours, theirs)
