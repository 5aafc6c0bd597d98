"""L2P++, DualPrompt and CODA-Prompt, against computations by hand."""

import math
from dataclasses import replace

import pytest
import torch
from toy_runs import PROMPTED, Toy, entropy_by_hand, unit

from rapf import RapfError
from rapf.incremental.backbone.prompts import quarter_wave
from rapf.incremental.backbone.training import Batch
from rapf.incremental.backbone.workload import TaskSize


def test_l2p_takes_each_images_nearest_keys_and_pulls_only_those():
    toy = Toy("l2p++", pool=3, chosen=2, length=1).learn()
    prompts, axes = toy.learner.prompts.requires_grad_(), torch.eye(32)
    prompts["pool_keys"].data = 5 * axes[:3]
    queries = torch.stack([4 * axes[0] + 3 * axes[1], 3 * axes[0] + 4 * axes[2]])
    prefixes, loss = toy.learner.training_prefixes(queries, None)
    pool = prompts["pool"][:, :, 0]
    assert prefixes.keys() == {0}
    for image, (a, b) in enumerate([(0, 1), (2, 0)]):
        assert torch.equal(prefixes[0][image], torch.stack([pool[a, 0], pool[b, 0], pool[a, 1], pool[b, 1]]))
    assert torch.equal(toy.learner.prefixes(queries)[0], prefixes[0])
    assert loss.item() == pytest.approx(2 * (0.2 + 0.4))
    loss.backward()
    assert torch.allclose(prompts["pool_keys"].grad[1], -0.8 / 5 * axes[0])  # towards the first image alone


def test_dualprompt_trains_the_tasks_expert_and_each_block_chooses_its_own_in_testing():
    toy = Toy("dualprompt", pool=2).learn()
    before = {name: part.clone() for name, part in toy.learner.prompts.items()}
    task, prompts = toy.next_task(), toy.learn().learner.prompts
    assert prompts["experts"].shape == (3, 3, 20, 32)  # the pool has grown to an expert for each task
    for name in "experts", "expert_keys":
        assert [torch.equal(prompts[name][:, e], before[name][:, e]) for e in range(3)] == [True, False, True]
    assert not torch.equal(prompts["general"], before["general"])

    axes = torch.eye(32)
    prompts["expert_keys"].data = torch.stack([axes[[0, 1, 2]], axes[[1, 0, 2]], axes[[2, 1, 0]]])
    queries = 2 * axes[:2]
    prefixes, (forced, loss) = toy.learner.prefixes(queries), toy.learner.training_prefixes(queries, task)
    assert loss.item() == pytest.approx(3)  # of the six pairs of an image and a block's key, half are orthogonal
    for block in 0, 1:
        assert prefixes[block].shape == (2, 6, 32)
        assert (prefixes[block] == prompts["general"][block]).all()
    for block, picks in enumerate([[0, 1], [1, 0], [2, 1]]):
        assert torch.equal(prefixes[2 + block], prompts["experts"][block, picks])
        assert torch.equal(forced[2 + block], prompts["experts"][block, [1, 1]])


def test_coda_weights_its_components_by_cosines_without_a_softmax():
    toy = Toy("coda").learn(2)
    prompts, queries = toy.learner.prompts, torch.randn(2, 32)
    prefixes = toy.learner.prefixes(queries)
    assert list(prefixes) == [0, 1, 2, 3, 4]
    for block, image in (0, 0), (4, 1):
        components = zip(prompts["prompt"][block], prompts["key"][block], prompts["attention"][block], strict=True)
        terms = [(unit(queries[image] * a) @ unit(k)) * p.view(8, 32) for p, k, a in components]
        assert len(terms) == 4
        assert torch.allclose(prefixes[block][image], sum(terms), atol=1e-6)


def test_codas_new_components_start_orthonormal_and_its_old_ones_stay_frozen(monkeypatch):
    toy = Toy("coda", orthogonality=0.1).learn()
    old = {name: part.clone() for name, part in toy.learner.prompts.items()}
    (stage,) = toy.stages_of_next_task(monkeypatch)
    for name, part in toy.learner.prompts.items():
        start = stage.before.prompts[name]
        assert torch.allclose(start[:, 2:] @ start.mT, torch.eye(4)[2:].expand(5, -1, -1), atol=1e-5)
        assert torch.equal(part[:, :2], old[name])
        assert not torch.equal(part[:, 2:], start[:, 2:])
    grams = [rows @ rows.T for part in toy.learner.prompts.values() for rows in part]
    penalty = toy.learner.training_prefixes(torch.randn(1, 32), toy.next_task())[1]
    assert penalty.item() == pytest.approx(0.1 * sum(((gram - torch.eye(4)) ** 2).sum() / 16 for gram in grams))


@pytest.mark.parametrize("method", PROMPTED)
def test_the_loss_is_masked_and_leaves_the_old_classes_rows_as_they_were(method):
    toy = Toy(method).learn()
    task, old = toy.next_task(), toy.learner.model.head
    toy.learn()
    assert torch.equal(toy.learner.model.head.weight[:2], old.weight)
    assert torch.equal(toy.learner.model.head.bias[:2], old.bias)
    x = task.x.map(lambda pixels: pixels)
    prefixes, own = toy.learner.training_prefixes(toy.pretrained(x), task)
    logits = toy.learner.model.head(toy.pretrained(x, prefixes))
    expected = entropy_by_hand(logits[:, 2:], task.y - 2) + own
    assert toy.learner.loss(Batch(x, task.y, 0), task).item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("method", PROMPTED)
def test_the_text_head_is_100_times_the_cosine_to_fixed_text(method):
    toy = Toy(method, head="text").learn(2)
    expected = 100 * unit(toy.learner.features(toy.pixels)) @ unit(torch.tensor(toy.train.text[:4])).T
    assert torch.allclose(toy.trainer.scores(toy.images), expected, atol=1e-3)
    assert toy.learner.trained_weights() == sum(part.numel() for part in toy.learner.prompts.values())


def test_what_a_prompt_method_cannot_do_is_refused_before_it_trains():
    toy = Toy("l2p++", head="text")
    with pytest.raises(RapfError, match="text head needs text features"):
        toy.learner.learn(replace(toy.next_task(), aligned=False))
    for method, params, message in [
        ("dualprompt", {"expert_blocks": 5}, "needs 7 blocks"),
        ("coda", {"components": 100}, "room for 32"),
        ("coda", {"components": 2}, "3 tasks cannot share 2"),
        ("l2p++", {"pool": 4}, "no 5 prompts"),
    ]:
        with pytest.raises(RapfError, match=message):
            (toy := Toy(method, **params)).learner.check_backbone(toy.pretrained)
            toy.learn()


def test_the_schedule_is_a_quarter_wave_that_lags_an_epoch():
    expected = [1, 1, math.cos(0.99 * math.pi / 6), math.cos(0.99 * math.pi / 3)]
    assert [quarter_wave(epoch, 4) for epoch in range(4)] == pytest.approx(expected)
    assert quarter_wave(0, 1) == 1


def test_a_task_of_one_class_teaches_nothing_and_the_run_says_so():
    toy = Toy("coda").learn()
    assert not toy.trainer.diagnosis().warnings
    toy.trainer.learn(toy.train.select([2]))
    assert not toy.learner.model.head.weight[2].any()
    assert "two classes or more" in toy.trainer.diagnosis().warnings["single class"]


def test_coda_refuses_too_many_tasks_when_it_is_asked_for_its_work():
    with pytest.raises(RapfError, match="7 tasks cannot share 6"):
        Toy("coda").learner.workload(TaskSize(0, 8, 0, 2, 0, tasks=7))
