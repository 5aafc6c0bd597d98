"""iCaRL, DER, FOSTER and Coil, against computations by hand."""

import math

import pytest
import torch
from toy_runs import Toy, are_equal, distillation_by_hand, entropy_by_hand, unit, weights_of

from rapf import RapfError
from rapf.incremental.backbone.coil import transport_plan
from rapf.incremental.backbone.exemplars import herd
from rapf.incremental.backbone.workload import TaskSize
from rapf.incremental.methods import find_method


def on_circle(*degrees):
    return torch.tensor([[math.cos(math.radians(d)), math.sin(math.radians(d))] for d in degrees])


def centres_by_hand(features, y):
    return torch.stack([unit(unit(features[y == c]).mean(dim=0)) for c in range(y.max() + 1)])


def test_herding_keeps_the_mean_of_its_picks_near_the_mean():
    # The mean points to 4°, so 10° is first. Then -30° balances it better than the nearer 25°.
    rows = on_circle(25, -30, 10, 70, -60) * torch.tensor([[1], [2], [30], [4], [5]])
    assert herd(rows, 2) == [2, 1]
    assert sorted(herd(rows, 9)) == [0, 1, 2, 3, 4]


def test_a_memory_is_shared_among_the_classes_by_cutting_their_lists_short():
    toy = Toy("icarl", exemplars=None, memory=7)
    task = toy.next_task()
    first = toy.learn().learner.kept[1].features
    own = task.x[task.y == 1]
    assert torch.equal(first, own[herd(own.map(toy.learner.model.features), 3)].features)
    assert [len(images) for images in toy.learn().learner.kept.values()] == [1, 1, 1, 1]
    assert torch.equal(toy.learner.kept[1].features, first[:1])
    with pytest.raises(RapfError, match="no exemplar for each of 8 classes"):
        toy.learner.workload(TaskSize(3, 8, 24, 8, 6))


def test_icarl_distils_the_last_model_and_predicts_by_its_exemplars_means(monkeypatch):
    toy = Toy("icarl").learn()
    old = toy.learner.model
    (stage,) = toy.stages_of_next_task(monkeypatch)
    logits = stage.before.model(stage.x)
    expected = entropy_by_hand(logits, stage.y) + distillation_by_hand(logits[:, :2], old(stage.x))
    assert stage.y.bincount().tolist() == [2, 2, 4, 4]
    assert stage.loss == pytest.approx(expected.item())
    assert stage.groups == [(0.01, 2e-4)] * 2

    (x, y), features = toy.learner.kept_images(), toy.learner.model.features
    distances = torch.cdist(unit(features(toy.pixels)), centres_by_hand(x.map(features), y))
    assert torch.allclose(toy.trainer.scores(toy.images), 50 * (1 - distances**2 / 2), atol=1e-3)


def test_der_adds_a_copy_of_its_last_backbone_and_freezes_the_others(monkeypatch):
    toy = Toy("der").learn(2)
    old, old_weights = toy.learner.model, weights_of(toy.learner.model.networks)
    (stage,) = toy.stages_of_next_task(monkeypatch)
    start, (weight, bias) = stage.before.model, stage.weights[-2:]
    assert are_equal(weights_of(start.networks[2]), weights_of(old.networks[1]))
    assert torch.equal(start.head.weight[:4, :64], old.head.weight)
    assert are_equal(weights_of(toy.learner.model.networks[:2]), old_weights)
    assert not are_equal(weights_of(toy.learner.model.networks[2]), weights_of(old.networks[1]))

    features = [network(stage.x) for network in start.networks]
    labels = torch.tensor([{4: 1, 5: 2}.get(c, 0) for c in stage.y.tolist()])
    main = entropy_by_hand(start.head(torch.cat(features, dim=1)), stage.y)
    assert weight.shape == (3, 32)
    assert stage.loss == pytest.approx((main + entropy_by_hand(features[2] @ weight.T + bias, labels)).item())


def test_foster_boosts_with_divided_logits_and_compresses_with_weighted_probabilities(monkeypatch):
    toy = Toy("foster", head_lr=0.03).learn()
    old, old_weights = toy.learner.student, weights_of(toy.learner.student)
    boosting, compression = toy.stages_of_next_task(monkeypatch)
    x, y, boosted = boosting.x, boosting.y, toy.learner.model

    def class_weights(beta):
        weights = torch.tensor([(1 - beta) / (1 - beta**n) for n in (2, 2, 4, 4)])
        return 4 * weights / weights.sum()

    logits, (weight, bias) = boosting.before.model(x), boosting.weights[-2:]
    expected = (
        entropy_by_hand(logits / class_weights(0.96), y)
        + entropy_by_hand(boosting.before.model.networks[1](x) @ weight.T + bias, y)
        + distillation_by_hand(logits[:, :2], old(x))
    )
    assert boosting.loss == pytest.approx(expected.item(), rel=1e-5)

    student = compression.before.student
    assert are_equal(weights_of(student.networks[0]), weights_of(old.networks[0]))
    assert torch.equal(student.head.weight[:2], old.head.weight)
    assert compression.loss == pytest.approx(distillation_by_hand(student(x), boosted(x), class_weights(0.97)).item())
    assert (boosting.groups, compression.groups) == ([(0.01, 5e-4), (0.03, 5e-4)], [(0.01, 0), (0.03, 0)])
    assert are_equal(weights_of(old), old_weights)
    assert are_equal(weights_of(boosted), weights_of(compression.before.model))
    assert torch.allclose(toy.trainer.scores(toy.images), boosted(toy.pixels), atol=1e-5)
    trained_student = toy.learner.student.networks[0]
    assert toy.learn().learner.model.networks[0] is trained_student


def test_the_transport_plan_is_sinkhorns_for_the_3_norm():
    # By symmetry the plan is the kernel, scaled. The cost across is the 3-norm of (1, -1).
    across = math.exp(-(2 ** (1 / 3)) / 0.464)
    expected = torch.tensor([[1, across], [across, 1]]) / (2 + 2 * across)
    assert torch.allclose(transport_plan(on_circle(0, 90), on_circle(0, 90), 0.464), expected, atol=1e-6)

    plan = transport_plan(on_circle(0, 20, 30, 170), on_circle(10, 140), 0.464)
    assert plan.sum(dim=1).tolist() == pytest.approx([1 / 4] * 4, abs=1e-4)
    assert plan.sum(dim=0).tolist() == pytest.approx([1 / 2] * 2, abs=1e-4)
    assert plan[3, 1] > 0.24


@pytest.mark.parametrize("epoch", [0, 1])
def test_coil_transports_the_head_forward_and_back(epoch, monkeypatch):
    toy = Toy("coil", transport_weight=0.5).learn(2)
    old = toy.learner.model
    (stage,) = toy.stages_of_next_task(monkeypatch, epoch)
    features, start = old.features(stage.x), stage.before.model
    centres = centres_by_hand(features, stage.y)
    plan = transport_plan(centres[:4], centres[4:], 0.464)
    new_rows = plan.T @ unit(old.head.weight)
    new_rows *= old.head.weight.norm(dim=1).mean() / new_rows.norm(dim=1).mean()
    assert torch.allclose(start.head.weight, torch.cat([old.head.weight, new_rows]), atol=1e-5)

    logits, teacher = old.head.scale * unit(features) @ unit(start.head.weight).T, old(stage.x)
    if epoch == 0:
        transport = distillation_by_hand(logits[:, 4:], unit(features) @ unit(new_rows).T)
    else:
        transport = distillation_by_hand(unit(features) @ unit(plan @ unit(new_rows)).T, teacher) / 2**2
    base = 4 / 6 * distillation_by_hand(logits[:, :4], teacher) + 2 / 6 * entropy_by_hand(logits, stage.y)
    assert stage.loss == pytest.approx((base + 0.5 * transport).item(), rel=1e-5)


def test_a_memory_is_never_ignored_for_exemplars_that_were_not_asked_for():
    foster = find_method("foster").load()
    with pytest.raises(RapfError, match=r"no effect while exemplars is 20\. Add --set exemplars=None"):
        foster(memory=200)
    assert foster(memory=200, exemplars="None").exemplars_a_class(50) == 4
