"""FOSTER (Wang et al., ECCV 2022): boost with a second backbone, then compress the two into one."""

from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import Tensor
from torch.nn.functional import cross_entropy

from rapf.incremental.backbone.exemplars import WithExemplars
from rapf.incremental.backbone.images import Images
from rapf.incremental.backbone.model import LinearHead, Model, frozen, grown_head, trainable_copy
from rapf.incremental.backbone.training import Batch, cosine, distillation
from rapf.incremental.backbone.workload import TRAINING_PASS, TaskSize, Workload
from rapf.incremental.learner import Task

Beta = Annotated[float, Field(ge=0, lt=1)]


def class_weights(y: Tensor, beta: float) -> Tensor:
    """Return the inverse of each class's effective number of images (Cui et al., 2019), scaled to a mean of 1."""
    weights = (1 - beta) / (1 - torch.pow(beta, y.bincount()))
    return weights / weights.mean()


class Foster(WithExemplars):
    """The boosted `model` predicts and herds, as published. The next task starts from its `student`."""

    batch_size: PositiveInt = 32
    exemplars: PositiveInt | None = 20  # None shares `memory` among the classes
    boosting_beta: Beta = 0.96
    compression_beta: Beta = 0.97

    student: Model

    def learn(self, task: Task) -> None:
        data = self.with_exemplars(task)
        if task.number == 0:
            self.start(task, data)
        else:
            self.boost(task, data)
            if task.number + 1 < task.tasks:  # nothing would read the last task's student
                self.compress(task, data)
        self.choose_exemplars(task)

    def start(self, task: Task, data: tuple[Images, Tensor]) -> None:
        network = self.pretrained(task)
        model = Model([network], grown_head(None, task.classes_so_far, network.width, task.random("head")))
        optimiser = self.optimiser(model, self.weight_decay)
        self.fit(task, data, lambda batch: cross_entropy(model(batch.x), batch.y), optimiser, cosine)
        self.model = self.student = frozen(model)

    def boost(self, task: Task, data: tuple[Images, Tensor]) -> None:
        old, random = self.student.networks[0], task.random("head")
        head = grown_head(self.student.head, task.classes_so_far, 2 * old.width, random)
        self.model = Model([old, trainable_copy(old)], head)
        auxiliary = grown_head(None, task.classes_so_far, old.width, random).to(self.device)
        weights = class_weights(data[1], self.boosting_beta)
        optimiser = self.optimiser(self.model, self.weight_decay, auxiliary)
        self.fit(task, data, lambda batch: self.boosting_loss(batch, auxiliary, weights), optimiser, cosine)
        frozen(self.model)

    def boosting_loss(self, batch: Batch, auxiliary: LinearHead, weights: Tensor) -> Tensor:
        features = self.model.features(batch.x)
        (old_features, new_features), logits = features.chunk(2, dim=1), self.model.head(features)
        teacher = self.student.head(old_features.detach())
        return (
            cross_entropy(logits / weights, batch.y)  # a rare class must win with logits that are scaled down
            + cross_entropy(auxiliary(new_features), batch.y)
            + distillation(logits[:, : teacher.shape[1]], teacher)
        )

    def compress(self, task: Task, data: tuple[Images, Tensor]) -> None:
        network = trainable_copy(self.student.networks[0])
        head = grown_head(self.student.head, task.classes_so_far, network.width, task.random("student's head"))
        self.student, weights = Model([network], head), class_weights(data[1], self.compression_beta)

        def loss(batch: Batch) -> Tensor:
            return distillation(self.student(batch.x), self.model(batch.x), weights)

        self.fit(task, data, loss, self.optimiser(self.student, weight_decay=0), cosine, "compression_loss")
        frozen(self.student)

    def workload(self, size: TaskSize) -> Workload:
        rows = self.rows_with_exemplars(size)
        images, batch = self.epochs * rows, min(self.batch_size, rows)
        if size.number == 0:
            return Workload(images, TRAINING_PASS, batch, 3, size.rows)
        if size.number + 1 == size.tasks:
            return Workload(images, TRAINING_PASS + 1, batch, 4, 2 * size.rows, scoring=2)
        return Workload(2 * images, TRAINING_PASS + 1.5, batch, 5, 2 * size.rows, scoring=2)
