"""DER, the dynamically expandable representation (Yan et al., CVPR 2021), without its pruning and balancing stages."""

from pydantic import PositiveInt
from torch import Tensor
from torch.nn.functional import cross_entropy

from rapf.incremental.backbone.exemplars import WithExemplars
from rapf.incremental.backbone.method import NonNegative, imagenet_r
from rapf.incremental.backbone.model import LinearHead, Model, frozen, grown_head, trainable_copy
from rapf.incremental.backbone.training import Batch, constant
from rapf.incremental.backbone.workload import TRAINING_PASS, TaskSize, Workload
from rapf.incremental.learner import Task


class Der(WithExemplars):
    """Each task adds a copy of the last backbone and trains that alone. The head reads the features of all of them."""

    epochs: PositiveInt = 10
    batch_size: PositiveInt = 32
    first_weight_decay: NonNegative = 5e-4  # in the first task
    weight_decay: NonNegative = 2e-4

    presets = imagenet_r(batch_size=64, exemplars=20)

    def learn(self, task: Task) -> None:
        old = self.model if task.number else None
        networks = [*old.networks, trainable_copy(old.networks[-1])] if old else [self.pretrained(task)]
        width, random = networks[0].width, task.random("head")
        head = grown_head(old.head if old else None, task.classes_so_far, len(networks) * width, random)
        self.model = Model(networks, head)
        auxiliary = grown_head(None, 1 + len(task.classes), width, random).to(self.device)
        optimiser = self.optimiser(self.model, self.weight_decay if old else self.first_weight_decay, auxiliary)
        data = self.with_exemplars(task)
        self.fit(task, data, lambda batch: self.loss(batch, auxiliary, task.old_classes), optimiser, constant)
        frozen(self.model)
        self.choose_exemplars(task)

    def loss(self, batch: Batch, auxiliary: LinearHead, old_classes: int) -> Tensor:
        features = self.model.features(batch.x)
        loss = cross_entropy(self.model.head(features), batch.y)
        if not old_classes:
            return loss
        # The new backbone must tell the new classes from each other, and from all old ones, which share the label 0.
        newest = features[:, -self.model.networks[-1].width :]
        return loss + cross_entropy(auxiliary(newest), (batch.y - old_classes + 1).clamp(min=0))

    def workload(self, size: TaskSize) -> Workload:
        rows, old = self.rows_with_exemplars(size), size.number
        batch = min(self.batch_size, rows)
        return Workload(self.epochs * rows, TRAINING_PASS + old, batch, 3 + old, (1 + old) * size.rows, scoring=2)
