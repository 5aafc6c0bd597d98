"""Plain fine-tuning: the lower bound, which does nothing against forgetting."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from rapf.incremental.backbone.method import NonNegative, WholeBackbone
from rapf.incremental.backbone.model import Model, frozen, grown_head, trainable_copy
from rapf.incremental.backbone.training import Batch, constant
from rapf.incremental.backbone.workload import TRAINING_PASS, TaskSize, Workload
from rapf.incremental.learner import Diagnosis, History, Task


class Finetune(WholeBackbone):
    """Trains the whole backbone and a growing head on each task's images alone, with iCaRL's settings."""

    first_weight_decay: NonNegative = 5e-4  # in the first task
    weight_decay: NonNegative = 2e-4

    def learn(self, task: Task) -> None:
        network = trainable_copy(self.model.networks[0]) if task.number else self.pretrained(task)
        old_head = self.model.head if task.number else None
        self.model = Model([network], grown_head(old_head, task.classes_so_far, network.width, task.random("head")))
        optimiser = self.optimiser(self.model, self.weight_decay if task.number else self.first_weight_decay)
        self.fit(task, (task.images, task.y), self.loss, optimiser, constant)
        frozen(self.model)

    def loss(self, batch: Batch) -> Tensor:
        return cross_entropy(self.model(batch.x), batch.y)

    def workload(self, size: TaskSize) -> Workload:
        return Workload(self.epochs * size.rows, TRAINING_PASS, min(self.batch_size, size.rows), copies=3)

    def diagnose(self, history: History) -> Diagnosis:
        return Diagnosis(remedy="")  # it is meant to forget
