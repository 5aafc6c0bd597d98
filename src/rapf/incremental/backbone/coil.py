"""Coil (Zhou et al., ACM MM 2021): optimal transport carries the head between old classes and new ones."""

import math
from collections.abc import Callable
from itertools import count

import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from rapf.incremental.backbone.exemplars import WithExemplars, centres
from rapf.incremental.backbone.method import NonNegative, Positive, imagenet_r
from rapf.incremental.backbone.model import CosineHead, Model, cosines, frozen, trainable_copy, uniform
from rapf.incremental.backbone.training import Batch, constant, distillation
from rapf.incremental.backbone.workload import TRAINING_PASS, TaskSize, Workload
from rapf.incremental.learner import Task

_STEPS_A_PLAN = 30


def transport_plan(old: Tensor, new: Tensor, regularisation: float) -> Tensor:
    """Return Sinkhorn's [old classes, new classes] plan between unit centres. Each side's masses add up to 1."""
    log_plan = -torch.cdist(old.cpu(), new.cpu(), p=3) / regularisation
    for _ in range(1000):
        log_plan = log_plan.log_softmax(dim=1).log_softmax(dim=0)  # scale the rows, then the columns
        if (log_plan.exp().sum(dim=1) * len(old) / len(new) - 1).abs().max() < 1e-5:
            break
    return log_plan.exp().to(old.device) / len(new)


class Coil(WithExemplars):
    """Starts the new classes' weights from the old ones', and distils through weights that are transported back."""

    epochs: PositiveInt = 10
    batch_size: PositiveInt = 64
    scale: Positive = 1.0  # of the head's cosines, at the start. It is learned
    regularisation: Positive = 0.464  # Sinkhorn's
    transport_weight: NonNegative = 1e-3  # of both transport losses

    presets = imagenet_r(epochs=20, exemplars=20)

    def learn(self, task: Task) -> None:
        if task.number == 0:
            network = self.pretrained(task)
            weight = uniform(task.random("head"), network.width**-0.5, task.classes_so_far, network.width)
            self.model = Model([network], CosineHead(weight, self.scale))
            loss: Callable[[Batch], Tensor] = self.first_loss
        else:
            old, new_rows = self.model, self.transported_forward(task)
            head = CosineHead(torch.cat([old.head.weight, new_rows]), float(old.head.scale))
            self.model = Model([trainable_copy(old.networks[0])], head)
            loss = self.later_loss(task, old, new_rows)
        optimiser = self.optimiser(self.model, self.weight_decay)
        self.fit(task, self.with_exemplars(task), loss, optimiser, constant)
        frozen(self.model)
        self.choose_exemplars(task)

    def plan(self, task: Task) -> Tensor:
        """Old centres come from the exemplars, and new ones from all of the task's images."""
        x, y = self.with_exemplars(task)
        found = centres(x.map(self.model.features), y)
        return transport_plan(found[: task.old_classes], found[task.old_classes :], self.regularisation)

    def transported_forward(self, task: Task) -> Tensor:
        """Return the new classes' first weights, which are on average as long as the old ones."""
        old_rows = self.model.head.weight
        new_rows = self.plan(task).T @ normalize(old_rows)
        scaled: Tensor = new_rows * old_rows.norm(dim=1).mean() / new_rows.norm(dim=1).mean()
        return scaled

    def transported_back(self, task: Task) -> Tensor:
        """Return weights for the old classes, made of the new classes' present ones."""
        return self.plan(task) @ normalize(self.model.head.weight[task.old_classes :].detach())

    def first_loss(self, batch: Batch) -> Tensor:
        return cross_entropy(self.model(batch.x), batch.y)

    def later_loss(self, task: Task, old: Model, new_rows: Tensor) -> Callable[[Batch], Tensor]:
        known, steps, old_rows = task.old_classes, count(), torch.empty(0)
        balance = known / task.classes_so_far  # λ

        def loss(batch: Batch) -> Tensor:
            nonlocal old_rows
            if batch.epoch > 0 and next(steps) % _STEPS_A_PLAN == 0:
                old_rows = self.transported_back(task)
            features, teacher = self.model.features(batch.x), old(batch.x)
            logits = self.model.head(features)
            if batch.epoch == 0:
                transport = distillation(logits[:, known:], cosines(features, new_rows))
            else:
                transport = (batch.epoch / self.epochs) ** 2 * distillation(cosines(features, old_rows), teacher)
            return (
                balance * distillation(logits[:, :known], teacher)
                + (1 - balance) * cross_entropy(logits, batch.y)
                + self.transport_weight * transport
            )

        return loss

    def workload(self, size: TaskSize) -> Workload:
        rows = self.rows_with_exemplars(size)
        images, batch = self.epochs * rows, min(self.batch_size, rows)
        if size.number == 0:
            return Workload(images, TRAINING_PASS, batch, 3, size.rows)
        plans = 1 + math.ceil((self.epochs - 1) * math.ceil(rows / batch) / _STEPS_A_PLAN)
        return Workload(images, TRAINING_PASS + 1, batch, 4, plans * rows + size.rows)
