"""A user's loss trains with the shortcuts as it does by autograd alone."""

from contextlib import nullcontext

import pytest
import torch
from helpers import splits
from learners import trained
from torch.nn.functional import cosine_similarity, mse_loss
from torch.testing import assert_close

from rapf import RAPF
from rapf.incremental.rapf.shortcuts import Shortcuts

USUAL = {"alpha": 2, "replay": 20, "epochs": 2, "batch_size": 23, "lr": 0.003, "fusion": "none", "precision": "float32"}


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


def moves(method, monkeypatch, **params):
    """Return the weight's move and the last losses, with the shortcuts and without."""
    found = []
    for within in Shortcuts.within, lambda *_: nullcontext():
        monkeypatch.setattr(Shortcuts, "within", within)
        trainer = trained(method, splits(noise=1.5, width=21)[0], **USUAL | params)
        move = trainer.learner.adapter.weight.detach() - RAPF().make_adapter(21, 21).weight
        found.append((move, torch.tensor(trainer.figures["losses"])))
    return found


@pytest.mark.parametrize("name", LOSSES)
def test_any_loss_trains_as_by_autograd(name, monkeypatch):
    class Own(RAPF):
        def loss(self, batch):
            return LOSSES[name](self, batch)

    quick, plain = moves(Own, monkeypatch)
    assert plain[0].abs().max() > 0.01
    assert_close(quick, plain, atol=2e-4, rtol=2e-4)
