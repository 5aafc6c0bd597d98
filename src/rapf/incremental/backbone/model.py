"""Backbones under a head that grows with the classes."""

import math
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear, normalize

from rapf.incremental.backbone.images import Images
from rapf.incremental.backbone.network import Network

Part = TypeVar("Part", bound=nn.Module)


def frozen(module: Part) -> Part:
    return module.requires_grad_(False)


def trainable_copy(module: Part) -> Part:
    return deepcopy(module).requires_grad_()


def uniform(random: np.random.Generator, bound: float, *shape: int) -> Tensor:
    """Draw from U(-bound, bound). Draws are made on the CPU, so that they are the same for every device."""
    return torch.tensor(random.uniform(-bound, bound, shape), dtype=torch.float32)


def cosines(a: Tensor, b: Tensor) -> Tensor:
    """Return [len(a), len(b)]."""
    return normalize(a) @ normalize(b).T


def class_means(features: Tensor, y: Tensor) -> Tensor:
    """Return the mean of each class that is in `y`, in the order of their numbers."""
    return torch.stack([features[y == c].mean(dim=0) for c in y.unique()])


class LinearHead(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)  # [classes, width]
        self.bias = nn.Parameter(weight.new_zeros(len(weight)) if bias is None else bias)

    def forward(self, features: Tensor) -> Tensor:
        return linear(features, self.weight, self.bias)


@torch.no_grad()
def grown_head(old: LinearHead | None, classes: int, width: int, random: np.random.Generator | None) -> LinearHead:
    """Return a head with the old one in its top left corner. Other weights are drawn, or are 0 without `random`."""
    head = LinearHead(uniform(random, math.sqrt(3 / width), classes, width) if random else torch.zeros(classes, width))
    if old is not None:
        rows, columns = old.weight.shape
        head.weight[:rows, :columns], head.bias[:rows] = old.weight.cpu(), old.bias.cpu()
    return head


class CosineHead(nn.Module):
    def __init__(self, weight: Tensor, scale: float) -> None:
        super().__init__()
        self.weight, self.scale = nn.Parameter(weight), nn.Parameter(weight.new_tensor(scale))

    def forward(self, features: Tensor) -> Tensor:
        return self.scale * cosines(features, self.weight)


class Model(nn.Module):
    """A head on the joined features of one backbone or several."""

    def __init__(self, networks: Sequence[Network], head: nn.Module) -> None:
        super().__init__()
        self.networks: Any = nn.ModuleList(networks)
        self.head: Any = head.to(next(networks[0].parameters()).device)

    def features(self, pixels: Tensor) -> Tensor:
        return torch.cat([network(pixels) for network in self.networks], dim=1)

    def features_of(self, x: Images) -> Tensor:
        """Return the features of unaugmented images, which a frozen backbone computes only once."""
        return torch.cat([x.features_by(network) for network in self.networks], dim=1)

    def forward(self, pixels: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(pixels))
        return logits
