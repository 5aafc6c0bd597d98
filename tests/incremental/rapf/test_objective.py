"""The fast loop against the slow one in reference.py."""

from functools import partial

import pytest
import reference
import torch
from helpers import splits
from torch.nn.functional import cosine_similarity, normalize
from torch.testing import assert_close

from rapf.incremental.rapf import definition as method
from rapf.incremental.rapf.fast import stack
from rapf.incremental.rapf.fast.objective import cosine_hinge, euclidean_hinge, loss_and_gradient

PAIRS = torch.tensor([[0, 4], [0, 5], [2, 4]]).repeat(5, 1)


def one_run(weight, text, x, labels, pairs, hinge):
    shares = torch.full((len(labels), 1), 1 / len(labels))
    pairs = None if pairs is None else pairs[None]
    parts, gradient = loss_and_gradient(weight[None], text, x[None], labels[:, None], shares, pairs, hinge)
    return torch.cat(parts, dim=1).sum(), gradient[0]


def step_inputs():
    torch.manual_seed(0)
    return torch.randn(24, 16) / 4, normalize(torch.randn(6, 24) + 2), 3 * torch.randn(35, 16), torch.randint(6, (20,))


@pytest.mark.parametrize(
    ("hinge", "euclidean_pairs"),
    [(partial(cosine_hinge, margin=0.05), None), (partial(euclidean_hinge, margin=0.05, pairs=3), 3)],
)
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
    # The hinge is small beside the cross-entropy, so check its own share too.
    assert (both_gradient - plain_gradient).abs().max() > 1e-3
    assert_close(fast_both[1] - fast_plain[1], both_gradient - plain_gradient, atol=5e-6, rtol=1e-3)


def test_bfloat16_gradient_points_the_same_way():
    weight, text, x, labels = step_inputs()
    rest = labels, PAIRS, partial(cosine_hinge, margin=0.1)
    _, wide = one_run(weight, text, x, *rest)
    _, narrow = one_run(weight.bfloat16(), text.bfloat16(), x.bfloat16(), *rest)
    assert cosine_similarity(wide.flatten(), narrow.float().flatten(), dim=0) > 0.999


@pytest.mark.parametrize("options", [{}, {"hinge_rows": 0}, {"hinge": "euclidean"}], ids=str)
def test_every_update_of_two_tasks_agrees_with_autograd(monkeypatch, options):
    steps = []

    def recording(weight, text, x, labels, shares, pairs, hinge):
        parts, gradient = loss_and_gradient(weight, text, x, labels, shares, pairs, hinge)
        used, loss = shares[:, 0] > 0, torch.cat(parts, dim=1).sum().item()
        hinged = x[0, len(labels) :], None if pairs is None else pairs[0]
        steps.append([weight[0].clone(), x[0, : len(labels)][used], labels[used, 0], *hinged, loss])
        return parts, gradient

    monkeypatch.setattr(stack, "loss_and_gradient", recording)
    train, _ = splits(noise=1.5)
    learner = method.Rapf(precision="float32", alpha=2, batch_size=25, replay=30, **options)
    text, weight = normalize(torch.tensor(train.text)), None
    for classes in [0, 1, 2], [3, 4, 5]:
        steps.clear()
        learner.learn(train.select(classes))
        assert len(steps) == 15 * 3
        weight = (steps[0][0] if weight is None else weight).detach().clone().requires_grad_()
        before = weight.detach().clone()
        adam, schedule = reference.optimiser(weight)
        for number, (fast_weight, *batch, fast_loss) in enumerate(steps, start=1):
            assert_close(fast_weight, weight.detach(), atol=2e-5, rtol=0)
            batch = [None if part is None else part.clone() for part in batch]
            loss = reference.loss(weight, text[: classes[-1] + 1], *batch, euclidean_pairs=9 * ("hinge" in options))
            assert fast_loss == pytest.approx(loss.item(), rel=1e-3, abs=1e-4)
            adam.zero_grad()
            loss.backward()
            adam.step()
            if number % 3 == 0:
                schedule.step()
        if classes[0]:
            assert all(step[4] is not None for step in steps)
            weight = reference.fuse(before, weight.detach(), 0.6)
        assert (weight - before).abs().max() > 5e-3
        assert_close(learner.weight, weight.detach(), atol=5e-5, rtol=0)
