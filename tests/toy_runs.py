"""The built-in methods on images, taken through three tasks of two colours each with a tiny ViT."""

from copy import deepcopy
from types import SimpleNamespace

import torch

from rapf.incremental.backbone.method import OnImages
from rapf.incremental.backbone.toy import toy_images
from rapf.incremental.backbone.training import Batch
from rapf.incremental.methods import find_method
from rapf.incremental.trainer import Trainer

TASKS = [0, 1], [2, 3], [4, 5]
PROMPTED = "l2p++", "dualprompt", "coda"
WITH_EXEMPLARS = "icarl", "der", "foster", "coil"


def quick(method):
    own = {"components": 6} if method == "coda" else {"exemplars": 2} if method in WITH_EXEMPLARS else {}
    return {"epochs": 2, "batch_size": 8, "lr": 0.01, "precision": "float32"} | own


class Toy:
    def __init__(self, method, **params):
        self.inputs, self.train, self.test = toy_images()
        found, device = find_method(method), torch.device("cpu")
        self.trainer = Trainer(found, quick(method) | params, 0, device, len(TASKS), self.inputs)
        self.learner, self.pretrained = self.trainer.learner, self.inputs.pretrained
        self.images = self.inputs.images(self.test)
        self.pixels = self.images.map(lambda pixels: pixels)

    def learn(self, tasks=1):
        for _ in range(tasks):
            self.trainer.learn(self.train.select(TASKS[len(self.trainer.history)]))
        return self

    def next_task(self):
        return self.trainer.task_of(self.train.select(TASKS[len(self.trainer.history)]))

    def stages_of_next_task(self, monkeypatch, epoch=0):
        """Learn it. Return how each stage began: its learner, optimiser and loss on all its images as one batch."""
        stages, fit = [], OnImages.fit

        def watched(learner, task, data, loss, optimiser, schedule, *rest):
            x, y = data[0].map(lambda pixels: pixels), data[1]
            before = SimpleNamespace(**{name: deepcopy(getattr(learner, name, None)) for name in _MODULES})
            weights = [weight.detach().clone() for group in optimiser.param_groups for weight in group["params"]]
            groups = [(group["lr"], group["weight_decay"]) for group in optimiser.param_groups]
            value = loss(Batch(x, y, epoch)).item()
            stages.append(SimpleNamespace(x=x, y=y, before=before, weights=weights, groups=groups, loss=value))
            fit(learner, task, data, loss, optimiser, schedule, *rest)

        with monkeypatch.context() as patch:
            patch.setattr(OnImages, "fit", watched)
            self.learn()
        return stages


_MODULES = "model", "student", "prompts"


def weights_of(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def are_equal(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def entropy_by_hand(logits, y):
    return -(logits.exp()[range(len(y)), y] / logits.exp().sum(dim=1)).log().mean()


def distillation_by_hand(student, teacher, weights=1):
    p, q = (teacher / 2).exp() * weights, (student / 2).exp()
    return -(p / p.sum(dim=1, keepdim=True) * (q / q.sum(dim=1, keepdim=True)).log()).sum() / len(student)


def unit(rows):
    return rows / rows.norm(dim=-1, keepdim=True)
