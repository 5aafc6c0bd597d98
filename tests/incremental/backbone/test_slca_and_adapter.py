"""SLCA and ADAM's adapters, against computations by hand."""

import numpy as np
import pytest
import torch
from toy_runs import Toy, are_equal, entropy_by_hand, unit, weights_of

from rapf.incremental.backbone.adam_adapter import Adapter
from rapf.incremental.backbone.model import LinearHead
from rapf.incremental.backbone.slca import normalised_logits


def test_slca_trains_slowly_with_a_head_of_the_tasks_own(monkeypatch):
    toy = Toy("slca", lr=1e-4).learn()
    task, old = toy.next_task(), weights_of(toy.learner.heads[0])
    (stage,) = toy.stages_of_next_task(monkeypatch)
    assert stage.groups == [(1e-4, 5e-4), (1e-2, 5e-4)]
    assert stage.loss == pytest.approx(entropy_by_hand(stage.before.model(stage.x), task.y - 2).item())
    assert [toy.learner.schedule(epoch, 20) for epoch in (17, 18)] == [1, 0.1]

    features, factor = task.x[task.y == 3].map(toy.learner.model.features), toy.learner.factors[3]
    assert torch.allclose(toy.learner.means[3], features.mean(dim=0), atol=1e-5)
    assert torch.allclose(factor @ factor.T, features.T.cov() + 1e-4 * torch.eye(32), atol=1e-6)
    assert are_equal(weights_of(toy.learner.heads[0]), old)  # alignment changes only a copy
    assert not torch.equal(toy.learner.model.head.weight[:2], old["weight"])


def test_slca_draws_from_each_gaussian_with_older_means_shrunk():
    learner = Toy("slca").learn(2).learner
    learner.means = [torch.tensor([100.0 * c, 100]) for c in range(4)]
    learner.factors = [torch.tensor([[1.0, 0], [2, 0.1]])] * 4
    batches = list(learner.draws(np.random.default_rng(0)))
    x, y = map(torch.cat, zip(*batches, strict=True))
    assert [(len(labels), len(labels.unique())) for _, labels in batches] == [(256, 4)] * 4
    for c, shrink in enumerate([0.95, 0.95, 1, 1]):
        assert torch.allclose(x[y == c].mean(dim=0), shrink * learner.means[c], atol=0.4)
        assert torch.allclose(x[y == c].T.cov(), torch.tensor([[1.0, 2], [2, 4]]), rtol=0.3)


def test_slcas_alignment_normalises_logits_by_task_and_mends_the_head():
    logits = torch.tensor([[3.0, 4, 1, 2, 2]])  # the blocks' lengths are 5 and 3
    assert torch.allclose(normalised_logits(logits, [2, 3]), logits / 0.4)
    learner = Toy("slca").learn(2).learner
    learner.means, learner.factors = list(5 * torch.eye(4)), [0.1 * torch.eye(4)] * 4
    head = LinearHead(torch.eye(4) + torch.tensor([[0], [0], [2], [2]]))  # the last task's classes always win
    assert head(5 * torch.eye(4)).argmax(dim=1).min() == 2
    learner.alignment_epochs = 30
    learner.align(head, np.random.default_rng(0))
    assert head(5 * torch.eye(4)).argmax(dim=1).tolist() == [0, 1, 2, 3]


def test_an_adapter_reads_the_stream_before_the_norm_and_starts_at_nothing():
    block, x = Toy("adam-adapter").pretrained.blocks[0], torch.randn(2, 5, 32)
    plain, block.adapter = block(x), Adapter(32, 4, np.random.default_rng(0))
    assert torch.equal(block(x), plain)
    down, up = block.adapter.down.weight, block.adapter.up.weight.data.normal_()
    h = x + block.attend(block.norm1(x), None)
    assert torch.allclose(block(x), h + block.mlp(block.norm2(h)) + 0.1 * (h @ down.T).relu() @ up.T, atol=1e-5)


def test_adam_adapts_only_in_the_first_task_and_then_keeps_means_of_both_features():
    toy = Toy("adam-adapter", lr=1, bottleneck=4).learn()
    adapted = toy.learner.model.networks[1]
    first = weights_of(adapted)
    toy.learn(2)
    assert are_equal(weights_of(toy.learner.model.networks[1]), first)
    assert are_equal({k: v for k, v in first.items() if ".adapter." not in k}, weights_of(toy.pretrained))
    assert not torch.allclose(adapted(toy.pixels), toy.pretrained(toy.pixels), atol=2e-3)

    def both(pixels):
        return torch.cat([toy.pretrained(pixels), adapted(pixels)], dim=1)

    features = toy.inputs.images(toy.train).map(both)
    means = torch.stack([features[toy.train.labels == c].mean(dim=0) for c in range(6)])
    assert torch.allclose(toy.trainer.scores(toy.images), 50 * unit(both(toy.pixels)) @ unit(means).T, atol=1e-4)
    assert toy.learner.trained_weights() == 6 * (2 * 32 * 4 + 4 + 32)
    assert toy.learner.state_bytes() == 4 * (toy.learner.trained_weights() + means.numel() + 1)
