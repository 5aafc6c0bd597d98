"""iCaRL (Rebuffi et al., CVPR 2017), with the softmax distillation of later toolboxes in place of its sigmoids."""

from typing import Literal

from torch import Tensor
from torch.nn.functional import cross_entropy

from rapf.incremental.backbone.exemplars import WithExemplars
from rapf.incremental.backbone.method import NonNegative, imagenet_r
from rapf.incremental.backbone.model import Model, frozen, grown_head, trainable_copy
from rapf.incremental.backbone.training import Batch, constant, distillation
from rapf.incremental.backbone.workload import TRAINING_PASS, TaskSize, Workload
from rapf.incremental.learner import Task


class Icarl(WithExemplars):
    """Trains everything on new images and exemplars, distils the last model, and predicts by exemplars' means."""

    predict: Literal["head", "means"] = "means"
    first_weight_decay: NonNegative = 5e-4  # in the first task
    weight_decay: NonNegative = 2e-4

    presets = imagenet_r(batch_size=32, exemplars=20)

    def learn(self, task: Task) -> None:
        old = self.model if task.number else None
        network = trainable_copy(old.networks[0]) if old else self.pretrained(task)
        head = grown_head(old.head if old else None, task.classes_so_far, network.width, task.random("head"))
        self.model = Model([network], head)
        optimiser = self.optimiser(self.model, self.weight_decay if old else self.first_weight_decay)
        self.fit(task, self.with_exemplars(task), lambda batch: self.loss(batch, old), optimiser, constant)
        frozen(self.model)
        self.choose_exemplars(task)

    def loss(self, batch: Batch, old: Model | None) -> Tensor:
        logits = self.model(batch.x)
        if old is None:
            return cross_entropy(logits, batch.y)
        teacher = old(batch.x)
        return cross_entropy(logits, batch.y) + distillation(logits[:, : teacher.shape[1]], teacher)

    def workload(self, size: TaskSize) -> Workload:
        rows, teachers = self.rows_with_exemplars(size), min(size.number, 1)
        return Workload(self.epochs * rows, TRAINING_PASS + teachers, min(self.batch_size, rows), 3 + teachers, rows)
