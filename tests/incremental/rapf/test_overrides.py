"""Every step of RAPF can be overridden, and no override is ignored."""

from dataclasses import replace

import pytest
import torch
from helpers import splits
from learners import accuracy, new_learner, trained
from torch import nn
from torch.nn.functional import linear
from torch.testing import assert_close

from rapf import RAPF, RapfError
from rapf.incremental.rapf.kernel import Kernel
from rapf.incremental.trainer import learn_together

USUAL = {"alpha": 1.1, "replay": 50, "epochs": 3, "precision": "float32"}
CLOSE = {"atol": 1e-3, "rtol": 1e-3}


def train(method, **params):
    return trained(method, splits(noise=1.5)[0], **USUAL | params)


def weight(trainer):
    return trainer.learner.adapter.weight.detach()


def test_make_adapter():
    class Deep(RAPF):
        def make_adapter(self, image_width, text_width):
            return nn.Sequential(nn.Linear(image_width, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, text_width))

    rows, test = splits(rows=100)
    trainer = trained(Deep, rows, **USUAL | {"replay": 300, "lr": 0.01})
    assert trainer.learner.trained_weights() == 2 * 16 * 32 + 3 * 32 + 16
    assert not trainer.learner.adapter.training
    assert accuracy(trainer, test) > 0.9


def test_make_optimizer():
    class Still(RAPF):
        def make_optimizer(self, parameters):
            return torch.optim.SGD(parameters, lr=0)

    start = RAPF().make_adapter(16, 16).weight.detach()
    assert_close(weight(train(Still)), start)
    assert (weight(train("rapf")) - start).abs().max() > 1e-3


@pytest.mark.parametrize("found", [torch.tensor([[1, 0]]), [(1, 0)], "mask"], ids=["tensor", "list", "mask"])
def test_find_pairs(found):
    class OnePair(RAPF):
        def find_pairs(self, old_text, new_text):
            mask = torch.zeros(len(old_text), len(new_text), dtype=torch.bool)
            mask[1, 0] = True
            return mask if isinstance(found, str) else found

    trainer = train(OnePair)
    assert trainer.learner.learns_together
    assert sorted(pair[:2] for pair in trainer.diagnosis().neighbours) == [(1, 2), (1, 4)]
    assert not torch.allclose(weight(trainer), weight(train("rapf")))


@pytest.mark.parametrize("found", [[(0, 2)], [(-1, 0)], [0, 1], [(0.5, 1.0)]], ids=str)
def test_what_is_not_a_pair_is_refused(found):
    class Wrong(RAPF):
        def find_pairs(self, old_text, new_text):
            return found

    with pytest.raises(RapfError, match="a row of new_text"):
        train(Wrong)


def test_draw_serves_replay_and_the_hinge():
    class Means(RAPF):
        def draw(self, classes):
            return torch.stack([self.gaussians[c].mean for c in classes])

        def loss(self, batch):
            if self.previous is not None:
                assert torch.equal(batch.x[batch.replayed], self.draw(batch.y[batch.replayed]))
                assert torch.equal(batch.hinge_x, self.draw(batch.hinge_pairs[:, 0]))
                self.checked = True
            return super().loss(batch)

    class OnlyMeans(RAPF):
        draw = Means.draw

    trainer = train(Means, alpha=2)
    assert trainer.learner.checked
    assert torch.equal(weight(train(OnlyMeans, alpha=2)), weight(trainer))


def test_loss():
    class Flipped(RAPF):
        def loss(self, batch):
            return -super().loss(batch)

    rows, test = splits(rows=100)
    assert accuracy(trained(Flipped, rows, lr=0.01), test) < 0.2 < 0.9 < accuracy(trained("rapf", rows, lr=0.01), test)


def test_hinge_loss():
    class NoHinge(RAPF):
        def hinge_loss(self, batch):
            return 0

    assert_close(weight(train(NoHinge)), weight(train("rapf", pairs="none")), atol=1e-5, rtol=0)
    assert not torch.allclose(weight(train(NoHinge)), weight(train("rapf")), atol=1e-5)


def test_fuse_with_a_parameter_that_each_run_keeps_to_itself():
    class Averaged(RAPF):
        keep: float = 0.5

        def fuse(self, old, new):
            return old.lerp_(new, self.keep)

    rows = splits(noise=1.5)[0]
    never, always = (new_learner(Averaged, keep=keep, **USUAL) for keep in (0, 1))
    learn_together(dict.fromkeys([never, always], rows.select([0, 1])))
    first = weight(never).clone()
    for classes in [2, 3], [4, 5]:
        learn_together(dict.fromkeys([never, always], rows.select(classes)))
    assert never.learner.learns_together
    assert torch.equal(weight(never), first)
    assert_close(weight(always), weight(train("rapf", fusion="none")))


def test_learn_and_scores():
    class Backwards(RAPF):
        def learn(self, task):
            task.x = -task.x
            super().learn(task)

        def scores(self, x):
            return super().scores(-x)

    rows, test = splits(rows=100)
    trainer = trained(Backwards, rows, lr=0.01)
    assert accuracy(trainer, test) > 0.9
    assert (RAPF.scores(trainer.learner, torch.tensor(test.features)).argmax(dim=1).numpy() == test.labels).mean() < 0.2


@pytest.mark.parametrize("step", ["learn", "make_adapter", "make_optimizer", "draw", "loss", "hinge_loss"])
@pytest.mark.parametrize("owner", ["class", "instance"])
def test_a_step_that_a_program_replaces_is_called(monkeypatch, step, owner):
    trainer, calls, stock = new_learner("rapf", **USUAL), [], getattr(RAPF, step)

    def replacement(self, *arguments):
        calls.append(step)
        return stock(self, *arguments)

    if owner == "class":
        monkeypatch.setattr(RAPF, step, replacement)
    else:
        setattr(trainer.learner, step, replacement.__get__(trainer.learner))
    for classes in [0, 1, 2], [3, 4, 5]:
        trainer.learn(splits(noise=1.5)[0].select(classes))
    assert calls


def test_a_hook_that_is_added_between_tasks_is_called():
    trainer, rows = new_learner("rapf", **USUAL, fusion="none"), splits()[0]
    trainer.learn(rows.select([0, 1]))
    before = weight(trainer).clone()
    trainer.learner.adapter.weight.register_hook(torch.zeros_like)
    trainer.learn(rows.select([2, 3]))
    assert torch.equal(weight(trainer), before)


@pytest.mark.parametrize(("params", "step"), [({"fusion": "none"}, "fuse"), ({"sampler": "pass"}, "find_pairs")])
def test_a_parameter_that_switches_an_override_off_is_named(params, step):
    class Both(RAPF):
        def fuse(self, old, new):
            return new

        def find_pairs(self, old_text, new_text):
            return []

    assert f"Both.{step} is not called" in " ".join(train(Both, **params).diagnosis().warnings.values())
    assert not train(Both).diagnosis().warnings


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"alpha": 0}, "hinge_loss is not called"),
        ({"pairs": "none", "replay": 0}, "draw is not called"),
        ({"pairs": "random"}, "keeps only the number"),
    ],
)
def test_a_step_that_has_nothing_to_do_is_named(params, words):
    class Others(RAPF):
        def hinge_loss(self, batch):
            return super().hinge_loss(batch)

        def draw(self, classes):
            return super().draw(classes)

        def find_pairs(self, old_text, new_text):
            return super().find_pairs(old_text, new_text)

    assert words in " ".join(train(Others, **params).diagnosis().warnings.values())
    assert not train(Others).diagnosis().warnings


def test_runs_that_train_together_keep_their_changes_of_the_gaussians_to_themselves():
    class Shifted(RAPF):
        shift: float = 0

        def find_pairs(self, old_text, new_text):
            self.gaussians[0].mean += self.shift
            return super().find_pairs(old_text, new_text)

    still, moved = (new_learner(Shifted, shift=shift, **USUAL) for shift in (0, 5))
    for classes in [0, 1], [2, 3], [4, 5]:
        learn_together(dict.fromkeys([still, moved], splits(noise=1.5)[0].select(classes)))
    assert torch.equal(weight(still), weight(train("rapf")))
    assert torch.equal(weight(moved), weight(train(Shifted, shift=5)))


def test_previous_is_a_frozen_copy_from_the_start_of_the_task():
    trainer, rows = new_learner("rapf", **USUAL), splits()[0]
    trainer.learn(rows.select([0, 1]))
    assert trainer.learner.previous is None
    before = weight(trainer).clone()
    trainer.learn(rows.select([2, 3]))
    assert torch.equal(trainer.learner.previous.weight, before)
    assert not trainer.learner.previous.weight.requires_grad


def test_calls_that_share_a_product_behave_as_separate_ones():
    class Meddling(RAPF):
        def loss(self, batch):
            w = self.adapter.weight
            self.adapter(batch.x).zero_()
            (gradient,) = torch.autograd.grad(self.adapter(batch.x).square().sum(), w)
            assert_close(gradient, 2 * linear(batch.x, w).T @ batch.x)
            loss = super().loss(batch)
            w.data.mul_(2)
            assert_close(self.adapter(batch.x), linear(batch.x, w))
            w.data.div_(2)
            batch.x.neg_()
            assert_close(self.adapter(batch.x), linear(batch.x, w))
            return loss

    assert_close(weight(train(Meddling)), weight(train("rapf")), atol=1e-5, rtol=0)


def plainly(learner, batch):
    """Eq. 6 as definition.py has it, with no shortcut."""
    return RAPF.loss.__wrapped__(learner, replace(batch, x=batch.x.clone(), hinge_x=batch.hinge_x.clone()))


CHANGES = {
    "nothing": lambda self, batch: None,
    "labels": lambda self, batch: batch.y.fill_(0),
    "an ignored label": lambda self, batch: batch.y[:1].fill_(-100),
    "soft labels": lambda self, batch: setattr(batch, "y", torch.rand(len(batch.y), len(self.text)).softmax(dim=1)),
    "rows": lambda self, batch: batch.x.data.add_(1),
    "the rows' order": lambda self, batch: batch.x.data.copy_(batch.x.flip(0)),
    "its forward": lambda self, batch: setattr(self.adapter, "forward", lambda x, it=self.adapter: x @ it.weight),
    "fewer rows": lambda self, batch: vars(batch).update(x=batch.x[:3], y=batch.y[:3]),
    "pairs": lambda self, batch: setattr(batch, "hinge_pairs", batch.hinge_pairs.flip(1)),
    "the weight": lambda self, batch: self.adapter.weight.data[0].mul_(0.9),
    "the margin": lambda self, batch: setattr(self, "margin", 0.7),
    "a hook": lambda self, batch: self.adapter.register_forward_hook(lambda _, __, z: z + 0.01),
    "text that learns": lambda self, batch: setattr(self, "text", self.text.detach().requires_grad_()),
}


@pytest.mark.parametrize("hinge", ["cosine", "euclidean"])
@pytest.mark.parametrize("change", CHANGES)
def test_the_stock_loss_is_the_definitions_whatever_a_loss_does_first(change, hinge):
    class Checking(RAPF):
        def loss(self, batch):
            CHANGES[change](self, batch)
            losses = super().loss(batch), plainly(self, batch)
            learned = [self.adapter.weight, *[self.text] * self.text.requires_grad]
            assert_close(*losses, atol=1e-4, rtol=1e-4)
            assert_close(*(torch.autograd.grad(3 * each, learned, retain_graph=True) for each in losses), **CLOSE)
            self.steps_with_hinge = getattr(self, "steps_with_hinge", 0) + bool(len(batch.hinge_x))
            return losses[0]

    assert train(Checking, alpha=2, epochs=1, hinge=hinge).learner.steps_with_hinge


def test_the_stock_loss_comes_from_the_kernel_and_has_a_second_derivative():
    class Penalised(RAPF):
        def loss(self, batch):
            w, losses = self.adapter.weight, (super().loss(batch), plainly(self, batch))
            self.node = type(losses[0].grad_fn).__name__
            sizes = [torch.autograd.grad(each, w, create_graph=True)[0].norm() for each in losses]
            ours, expected = (torch.autograd.grad(size, w, retain_graph=True)[0] for size in sizes)
            assert (ours - expected).norm() < 1e-3 * expected.norm()
            return losses[0]

    assert (train(Penalised, alpha=2, epochs=1).learner.node == "_LossBackward") == bool(Kernel.of("float32"))


@pytest.mark.parametrize("moves", [False, True], ids=["frozen", "moving"])
def test_the_previous_adapter_gives_what_its_weight_does(moves):
    class Distilling(RAPF):
        def loss(self, batch):
            if self.previous is not None:
                if moves:
                    self.previous.weight.data.lerp_(self.adapter.weight.data, 0.5)
                with torch.set_grad_enabled(len(batch.x) % 2 == 0):
                    self.previous(batch.x).zero_()
                    assert_close(self.previous(batch.x), linear(batch.x, self.previous.weight))
                self.checked = True
            return super().loss(batch)

    assert train(Distilling, batch_size=7, lr=0.01).learner.checked


def test_the_previous_adapter_works_in_inference_mode_and_within_torch_func():
    class Logging(RAPF):
        def loss(self, batch):
            if self.previous is not None:
                if not hasattr(self, "logged"):
                    with torch.inference_mode():
                        self.logged = float(self.previous(batch.x).norm())
                found = torch.func.grad(lambda z: (z * self.previous(batch.x)).sum())(torch.ones(()))
                assert_close(found, linear(batch.x, self.previous.weight).sum(), **CLOSE)
            return super().loss(batch)

    assert train(Logging).learner.logged


def test_the_stock_loss_gives_its_gradient_again():
    class Twice(RAPF):
        def loss(self, batch):
            loss = super().loss(batch) + self.adapter(batch.x).square().mean()
            assert_close(*(torch.autograd.grad(loss, self.adapter.weight, retain_graph=True) for _ in range(2)))
            return loss

    assert train(Twice, epochs=1).history


def test_the_stock_loss_works_within_torch_func():
    class Transformed(RAPF):
        def loss(self, batch):
            stock = super().loss
            assert_close(torch.func.grad(lambda scale: scale * stock(batch))(torch.tensor(2.0)), stock(batch))
            return stock(batch)

    assert train(Transformed, epochs=1).history
