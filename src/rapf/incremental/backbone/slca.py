"""SLCA (Zhang et al., ICCV 2023): a slow learner, with its classifier aligned on Gaussians afterwards."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor
from torch.nn.functional import cross_entropy

from rapf.incremental.backbone.method import Fraction, Positive, WholeBackbone, imagenet_r
from rapf.incremental.backbone.model import LinearHead, Model, frozen, trainable_copy
from rapf.incremental.backbone.training import Batch, cosine, descend, sgd, trainable
from rapf.incremental.backbone.workload import TRAINING_PASS, TaskSize, Workload
from rapf.incremental.learner import Task

_DRAWS = 256  # of each class in an epoch of alignment, and in one of its batches


def covariance_factor(features: Tensor) -> Tensor:
    """Return the Cholesky factor of the rows' covariance plus 1e-4 I."""
    centred = (rows := features.cpu().double()) - rows.mean(dim=0)
    covariance = centred.T @ centred / max(len(rows) - 1, 1) + 1e-4 * torch.eye(rows.shape[1])
    factor: Tensor = torch.linalg.cholesky(covariance)
    return factor.contiguous().to(features)


def normalised_logits(logits: Tensor, task_sizes: Sequence[int]) -> Tensor:
    """Divide each row by a tenth of the mean length of the tasks' blocks, against overconfidence."""
    lengths = torch.stack([block.norm(dim=1) for block in logits.split(list(task_sizes), dim=1)])
    return logits / (0.1 * (lengths.mean(dim=0)[:, None] + 1e-7))


class Slca(WholeBackbone):
    """Each task trains a head of its own. The `model` has an aligned copy of all of them, on which nothing builds."""

    batch_size: PositiveInt = 64
    lr: Positive = 1e-4  # the backbone's
    head_lr: Positive = 1e-2  # also in alignment
    milestone: Fraction = 0.9  # after this fraction of the epochs, the rates fall to a tenth
    alignment_epochs: NonNegativeInt = 3

    presets = imagenet_r(epochs=50, milestone=0.8)

    def __init__(self) -> None:
        super().__init__()
        self.heads: list[LinearHead] = []  # a task's, as it was trained
        self.means: list[Tensor] = []  # a class's, from the backbone of its own task
        self.factors: list[Tensor] = []  # of its covariance

    def learn(self, task: Task) -> None:
        network = trainable_copy(self.model.networks[0]) if task.number else self.pretrained(task)
        start = task.random("head").normal(0, 0.02, (len(task.classes), network.width))
        self.model = Model([network], LinearHead(torch.tensor(start, dtype=torch.float32)))
        optimiser = self.optimiser(self.model, self.weight_decay)
        self.fit(task, (task.images, task.y - task.old_classes), self.loss, optimiser, self.schedule)
        self.heads.append(frozen(self.model).head)

        features = self.features_of(task.images)
        for c in sorted(task.classes):
            self.means.append(features[task.y == c].mean(dim=0))
            self.factors.append(covariance_factor(features[task.y == c]))

        joined = LinearHead(torch.cat([h.weight for h in self.heads]), torch.cat([h.bias for h in self.heads]))
        if task.number and self.alignment_epochs:
            task.figures["alignment_loss"] = self.align(joined, task.random("alignment"))
        self.model.head = frozen(joined)

    def loss(self, batch: Batch) -> Tensor:
        return cross_entropy(self.model(batch.x), batch.y)

    def schedule(self, epoch: int, epochs: int) -> float:
        return 0.1 if epoch >= self.milestone * epochs else 1.0

    def align(self, head: LinearHead, random: np.random.Generator) -> float:
        sizes = [len(each.weight) for each in self.heads]

        def loss(batch: Batch) -> Tensor:
            return cross_entropy(normalised_logits(head(batch.x), sizes), batch.y)

        optimiser = sgd(trainable(head), self.head_lr, self.weight_decay)
        return descend(loss, lambda: self.draws(random), optimiser, cosine, self.alignment_epochs)

    def draws(self, random: np.random.Generator) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield an epoch's batches of features. The older a class is, the more its mean is shrunk."""
        task_of = [number for number, head in enumerate(self.heads) for _ in head.weight]
        drawn = []
        for number, mean, factor in zip(task_of, self.means, self.factors, strict=True):
            noise = torch.from_numpy(random.standard_normal((_DRAWS, len(mean)), np.float32)).to(self.device)
            drawn.append((0.9 + 0.1 * (number + 1) / len(self.heads)) * mean + noise @ factor.T)
        x = torch.cat(drawn)
        for rows in torch.as_tensor(random.permutation(len(x)), device=self.device).split(_DRAWS):
            yield x[rows], rows // _DRAWS

    def workload(self, size: TaskSize) -> Workload:
        return Workload(self.epochs * size.rows, TRAINING_PASS, min(self.batch_size, size.rows), 3, size.rows)
