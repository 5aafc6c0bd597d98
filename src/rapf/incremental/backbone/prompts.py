"""What the three prompt methods share: a frozen ViT, and prefixes for its attention that each image's query picks.

They follow the CODA-Prompt repository, from which RAPF's paper has their figures.
"""

import math
from abc import abstractmethod
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from rapf.errors import RapfError
from rapf.incremental.backbone.images import Images
from rapf.incremental.backbone.method import Fraction, OnImages, count_weights
from rapf.incremental.backbone.model import CosineHead, Model, frozen, grown_head
from rapf.incremental.backbone.network import Network
from rapf.incremental.backbone.training import Batch, masked_cross_entropy, trainable
from rapf.incremental.backbone.workload import FROZEN_PASS, TaskSize, Workload
from rapf.incremental.learner import CLIP_SCALE, Diagnosis, History, Task
from rapf.incremental.state import array_bytes

Prefixes = dict[int, Tensor]  # by block: [images, 2 n, inner width], n keys and then n values


def from_0_to_1(random: np.random.Generator, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.from_numpy(random.random(shape, np.float32)))


def quarter_wave(epoch: int, epochs: int) -> float:
    """The repository's schedule, which lags one epoch behind."""
    return math.cos(99 * math.pi * (epoch - 1) / (200 * (epochs - 1))) if epoch else 1.0


class Prompted(OnImages):
    """An image's query is its pretrained feature. The head reads its feature from a second pass, with the prefixes."""

    least_area: Fraction = 0.08
    head: Literal["linear", "text"] = "linear"  # text: fixed, from the classes' text features, as in Table 7

    prompts: nn.ParameterDict

    @abstractmethod
    def prepare_prompts(self, task: Task, network: Network) -> None:
        """Set `prompts` up for this task."""

    @abstractmethod
    def prefixes(self, queries: Tensor) -> Prefixes:
        """Return the prefixes for test images. An image's own query alone decides its prefixes."""

    @abstractmethod
    def training_prefixes(self, queries: Tensor, task: Task) -> tuple[Prefixes, Tensor]:
        """Return the prefixes for training images, and the prompts' own loss."""

    def learn(self, task: Task) -> None:
        network = self.model.networks[0] if task.number else frozen(self.pretrained(task))
        self.model = Model([network], self.next_head(task, network))
        self.prepare_prompts(task, network)
        self.prompts.to(self.device).requires_grad_()
        # A fresh Adam without decay moves no weight whose gradient is always 0, such as the old classes' in the head.
        optimiser = torch.optim.Adam(trainable(self.prompts, self.model), self.lr)
        self.fit(task, (task.images, task.y), lambda batch: self.loss(batch, task), optimiser, quarter_wave)
        frozen(self.prompts)
        frozen(self.model)
        if len(task.classes) == 1:
            task.figures["single_class"] = 1

    def next_head(self, task: Task, network: Network) -> nn.Module:
        old = self.model.head if task.number else None
        if self.head == "linear":
            # New rows start at 0. On a small task, Adam takes too few steps to undo a random start.
            return grown_head(old, task.classes_so_far, network.width, None)
        if not task.aligned:
            raise RapfError(
                "The text head needs text features in the images' space, and the cache has none. "
                "Extract it with a CLIP model, or leave out --set head=text."
            )
        return frozen(CosineHead(torch.cat([old.weight, task.new_text()]) if old else task.new_text(), CLIP_SCALE))

    def loss(self, batch: Batch, task: Task) -> Tensor:
        network = self.model.networks[0]
        prefixes, own_loss = self.training_prefixes(network(batch.x), task)
        return masked_cross_entropy(self.model.head(network(batch.x, prefixes)), batch.y, task.old_classes) + own_loss

    def features(self, pixels: Tensor, queries: Tensor | None = None) -> Tensor:
        network = self.model.networks[0]
        features: Tensor = network(pixels, self.prefixes(network(pixels) if queries is None else queries))
        return features

    def features_of(self, x: Images) -> Tensor:
        return x.map(self.features, x.features)

    def workload(self, size: TaskSize) -> Workload:
        batch = min(self.batch_size, size.rows)
        rows = size.rows // batch * batch if self.drops_last_batch else size.rows
        return Workload(self.epochs * rows, 1 + FROZEN_PASS, batch, copies=1)

    def diagnose(self, history: History) -> Diagnosis:
        if not any("single_class" in task for task in history):
            return super().diagnose(history)
        remedy = "Give each task two classes or more."
        warning = "A prompt method learns nothing of a task's only class, since its loss compares the task's classes."
        return Diagnosis({"single class": f"{warning} {remedy}"}, remedy=remedy)

    def trained_weights(self) -> int:
        return count_weights(self.prompts) + (count_weights(self.model.head) if self.head == "linear" else 0)

    def state_bytes(self) -> int:
        return super().state_bytes() - array_bytes(self.model.networks[0])  # the pretrained weights are not its own
