"""ADAM with adapters, also called APER (Zhou et al., IJCV 2024): adapt on the first task, then keep class means."""

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from rapf.incremental.backbone.images import Images
from rapf.incremental.backbone.method import (
    MEANS_SCALE,
    NonNegative,
    OnImages,
    Positive,
    check_blocks,
    count_weights,
    imagenet_r,
)
from rapf.incremental.backbone.model import CosineHead, LinearHead, Model, class_means, frozen, uniform
from rapf.incremental.backbone.network import Network
from rapf.incremental.backbone.training import cosine, sgd, trainable
from rapf.incremental.backbone.workload import FROZEN_PASS, TaskSize, Workload
from rapf.incremental.learner import Task
from rapf.incremental.state import array_bytes

_DROPOUT = 0.1


class Adapter(nn.Module):
    """A bottleneck beside a block's MLP. At first it adds nothing."""

    def __init__(self, width: int, bottleneck: int, random: np.random.Generator) -> None:
        super().__init__()
        self.down = LinearHead(uniform(random, width**-0.5, bottleneck, width))
        self.up = LinearHead(torch.zeros(width, bottleneck))
        self.dropout: torch.Generator | None = None  # set while it is trained

    def forward(self, h: Tensor) -> Tensor:
        hidden = self.down(h).relu()
        if self.dropout is not None:
            hidden = hidden * torch.empty_like(hidden).bernoulli_(1 - _DROPOUT, generator=self.dropout) / (1 - _DROPOUT)
        output: Tensor = 0.1 * self.up(hidden)
        return output


class AdamAdapter(OnImages):
    """Scores an image by its cosine to each class's mean of [pretrained features, adapted features]."""

    batch_size: PositiveInt = 48
    lr: Positive = 0.01
    weight_decay: NonNegative = 5e-4
    bottleneck: PositiveInt = 64
    scale: Positive = 1.0  # of the temporary head's cosines, at the start. It is learned

    presets = imagenet_r(lr=0.05, weight_decay=5e-3, batch_size=16, epochs=10)

    def learn(self, task: Task) -> None:
        if task.number == 0:
            network = frozen(self.pretrained(task))
            no_classes = CosineHead(torch.empty(0, 2 * network.width), MEANS_SCALE)
            self.model = Model([network, self.adapted(network, task)], no_classes)
        means = torch.cat([self.model.head.weight.detach(), class_means(self.features_of(task.images), task.y)])
        self.model.head = frozen(CosineHead(means, MEANS_SCALE))

    def adapted(self, pretrained: Network, task: Task) -> Network:
        network, random = pretrained.sharing_weights(), task.random("adapters")
        adapters = [Adapter(block.width, self.bottleneck, random).to(self.device) for block in network.blocks]
        dropout = torch.Generator(self.device).manual_seed(int(random.integers(2**63)))
        for block, adapter in zip(network.blocks, adapters, strict=True):
            block.adapter, adapter.dropout = adapter, dropout
        head = CosineHead(uniform(random, network.width**-0.5, len(task.classes), network.width), self.scale)
        model = Model([network], head)
        optimiser = sgd(trainable(model), self.lr, self.weight_decay)
        self.fit(task, (task.images, task.y), lambda batch: cross_entropy(model(batch.x), batch.y), optimiser, cosine)
        for adapter in adapters:
            adapter.dropout = None
        return frozen(network)

    def features_of(self, x: Images) -> Tensor:
        return torch.cat([x.features, x.features_by(self.model.networks[1])], dim=1)

    def check_backbone(self, network: Network) -> None:
        check_blocks(network, 1)

    def workload(self, size: TaskSize) -> Workload:
        images = 0 if size.number else self.epochs * size.rows
        batch, new_part = min(self.batch_size, images), 1 - size.old_classes / size.classes
        return Workload(images, FROZEN_PASS, batch, 1, size.rows, scoring=new_part)

    def trained_weights(self) -> int:
        return count_weights(*(block.adapter for block in self.model.networks[1].blocks))

    def state_bytes(self) -> int:
        return super().state_bytes() - array_bytes(self.model.networks[0])  # the pretrained weights are not its own
