"""A user's loss, taken between the halves of the accelerator's step, trains as it does by autograd alone."""

from dataclasses import replace

import pytest
import torch
from helpers import splits
from learners import trained
from torch import nn
from torch.nn.functional import cosine_similarity, mse_loss
from torch.nn.utils import spectral_norm
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing import assert_close

from rapf import RAPF, devices
from rapf.incremental.rapf import definition, stack
from rapf.incremental.rapf.halves import HalvedAdam

# The last batch of an epoch is short, and no width fills a tile.
USUAL = {"alpha": 2, "replay": 20, "epochs": 2, "batch_size": 23, "lr": 0.003, "fusion": "none"}


def drift(self, batch):
    before = batch.x if self.previous is None else self.previous(batch.x)
    return 20 * (1 - cosine_similarity(self.adapter(batch.x), before)).mean()


def backward_within(self, batch):
    drift(self, batch).backward()
    return RAPF.loss(self, batch)


def shrinking_after(self, batch):
    loss = RAPF.loss(self, batch)
    self.adapter.weight.data.mul_(0.99)
    return loss


def shrinking_before(self, batch):
    self.adapter.weight.data.mul_(0.99)
    return RAPF.loss(self, batch)


def transposed(self, batch):
    self.adapter.weight.data = self.adapter.weight.data.T.contiguous().T
    return RAPF.loss(self, batch)


def masking(self, batch):
    if not self.adapter.weight._backward_hooks:
        self.adapter.weight.register_hook(torch.tril)
    return RAPF.loss(self, batch)


def clipping(self, batch):
    def clip(weight):
        weight.grad.clamp_(min=0)

    if not self.adapter.weight._post_accumulate_grad_hooks:
        self.adapter.weight.register_post_accumulate_grad_hook(clip)
    return RAPF.loss(self, batch)


def resting(self, batch):
    return RAPF.loss(self, batch) if batch.y[0] % 2 else torch.zeros((), requires_grad=True)


def freezing(self, batch):
    self.adapter.weight.requires_grad_(True)
    loss = RAPF.loss(self, batch)
    self.adapter.weight.requires_grad_(bool(batch.y[0] % 2))
    return loss


LOSSES = {
    "a term in z": lambda self, batch: RAPF.loss(self, batch) + drift(self, batch),
    "a term in the hinge's z": lambda self, batch: RAPF.loss(self, batch) + self.adapter(batch.hinge_x).sin().sum(),
    "a term in the weight": lambda self, batch: RAPF.loss(self, batch) + self.adapter.weight.square().sum(),
    "a term in other rows": lambda self, batch: RAPF.loss(self, batch) + self.adapter(batch.x + 1).square().mean(),
    "eq. 6 scaled": lambda self, batch: 0.1 * RAPF.loss(self, batch) + drift(self, batch),
    "eq. 6 twice": lambda self, batch: RAPF.loss(self, batch).sqrt() + RAPF.loss(self, batch) + drift(self, batch),
    "no eq. 6": lambda self, batch: mse_loss(self.adapter(batch.x), self.text[batch.y]),
    "the weight alone": lambda self, batch: self.adapter.weight.sin().sum(),
} | {
    each.__name__: each
    for each in (backward_within, shrinking_after, shrinking_before, transposed, masking, clipping, resting, freezing)
}


@pytest.fixture(params=["whole", "kernel", "torch"])
def any_steps(request, monkeypatch):
    monkeypatch.setattr(stack, "_MOST_CACHED", 0 if request.param == "kernel" else 10**9)
    monkeypatch.setenv("RAPF_KERNEL", "0" if request.param == "torch" else "1")


def moves(method, monkeypatch, **params):
    """Return the weight's move and the last losses, with and without the accelerator, and its number of half steps."""
    found, started, start = [], [], HalvedAdam.start
    monkeypatch.setattr(HalvedAdam, "start", lambda *given: started.append(definition.ACCELERATED) or start(*given))
    for accelerated in True, False:
        monkeypatch.setattr(definition, "ACCELERATED", accelerated)
        trainer = trained(method, splits(noise=1.5, width=21)[0], **USUAL | {"precision": "float32"} | params)
        move = trainer.learner.adapter.weight.detach() - RAPF().make_adapter(21, 21).weight
        found.append((move, torch.tensor(trainer.figures["losses"])))
    assert all(started)
    return *found, len(started)


@pytest.mark.usefixtures("any_steps")
@pytest.mark.parametrize("name", LOSSES)
def test_any_loss_trains_as_by_autograd(name, monkeypatch):
    class Own(RAPF):
        def loss(self, batch):
            return LOSSES[name](self, batch)

    halved, plain, half_steps = moves(Own, monkeypatch)
    assert half_steps and plain[0].abs().max() > 0.01
    assert_close(halved, plain, atol=2e-4, rtol=2e-4)


class Distilled(RAPF):
    def loss(self, batch):
        return super().loss(batch) + drift(self, batch)


@pytest.mark.usefixtures("any_steps")
@pytest.mark.parametrize(
    "params", [{"hinge": "euclidean"}, {"hinge_rows": 0}, {"pairs": "none"}, {"replay": 0}, {"epochs": 11}], ids=str
)
def test_any_setting_trains_as_by_autograd(params, monkeypatch):
    halved, plain, half_steps = moves(Distilled, monkeypatch, **params)
    assert half_steps
    assert_close(halved, plain, atol=2e-4, rtol=2e-4)


@pytest.mark.usefixtures("any_steps")
def test_bfloat16_trains_as_by_autograd(monkeypatch):
    monkeypatch.setattr(devices, "has_bfloat16", lambda device: True)  # emulated, where the CPU lacks it
    (halved, _), (plain, _), half_steps = moves(Distilled, monkeypatch, precision="bfloat16")
    assert half_steps and (halved - plain).norm() < 0.05 * plain.norm()


def test_a_loss_may_change_the_hinges_form(monkeypatch):
    class Both(RAPF):
        def loss(self, batch):
            self.hinge = "cosine"
            cosine = super().loss(batch)
            self.hinge = "euclidean"
            return cosine + 0.01 * super().loss(batch)

    assert_close(*moves(Both, monkeypatch, hinge="euclidean")[:2], atol=2e-4, rtol=2e-4)


def test_a_hook_of_all_optimizers_has_the_gradient(monkeypatch):
    seen = []
    with register_optimizer_step_pre_hook(lambda it, *_: seen.append(it.param_groups[0]["params"][0].grad)):
        assert moves(Distilled, monkeypatch)[2]
    assert seen and None not in seen


@pytest.mark.usefixtures("any_steps")
def test_no_step_keeps_the_graph_of_those_before(monkeypatch):
    step, kept = HalvedAdam.step, []
    monkeypatch.setattr(HalvedAdam, "step", lambda self: step(self) or kept.append(self._steps.weights.requires_grad))
    moves(Distilled, monkeypatch)
    assert kept and not any(kept)


def test_a_loss_may_use_the_last_steps_product_again():
    class Lagging(RAPF):
        def loss(self, batch):
            last, self.z = getattr(self, "z", None), self.adapter(batch.x)
            return super().loss(batch) + (0 if last is None else last.sin().sum())

    class Unshared(RAPF):
        def loss(self, batch):
            w = self.adapter.weight
            last, self.kept = getattr(self, "kept", None), (batch.x, (batch.x @ w.T).detach())
            return super().loss(batch) + (0 if last is None else (last[1].cos() * (last[0] @ w.T)).sum())

    weights = [
        trained(method, splits()[0], **USUAL | {"precision": "float32"}).learner.adapter.weight
        for method in (Lagging, Unshared)
    ]
    assert_close(*weights, atol=2e-4, rtol=0)


def test_another_optimizer_parameter_or_kind_of_label_takes_no_half_steps(monkeypatch):
    class Descending(Distilled):
        def make_optimizer(self, parameters):
            return torch.optim.SGD(parameters, lr=0.01)

    class Tempered(Distilled):
        def make_adapter(self, image_width, text_width):
            adapter = super().make_adapter(image_width, text_width)
            adapter.temperature = nn.Parameter(torch.ones(()))
            return adapter

        def loss(self, batch):
            return self.adapter.temperature * super().loss(batch)

    class Spectral(Distilled):
        def make_adapter(self, image_width, text_width):
            return spectral_norm(super().make_adapter(image_width, text_width))

        def learn(self, task):
            super().learn(task)
            self.adapter.weight = self.adapter.weight.detach()  # so that it can be copied

    class Narrow(Distilled):
        def learn(self, task):
            super().learn(replace(task, y=task.y.int()))

        def loss(self, batch):
            return super().loss(replace(batch, y=batch.y.long()))

    for method in Descending, Tempered, Spectral, Narrow:
        assert moves(method, monkeypatch)[2] == 0
