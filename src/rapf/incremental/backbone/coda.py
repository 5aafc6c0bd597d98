"""CODA-Prompt (Smith et al., CVPR 2023): an image's prompt is a weighted sum of components, a few from each task."""

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.functional import normalize

from rapf.errors import RapfError
from rapf.incremental.backbone.method import NonNegative, check_blocks, imagenet_r
from rapf.incremental.backbone.network import Network
from rapf.incremental.backbone.prompts import Prefixes, Prompted
from rapf.incremental.backbone.workload import TaskSize, Workload
from rapf.incremental.learner import Task

_PARTS = "prompt", "key", "attention"  # of a component. A prompt is kept flat


def orthonormal_to(old: Tensor, count: int, random: np.random.Generator) -> Tensor:
    """Gram-Schmidt on normal draws: return [blocks, count, width] unit rows, orthogonal to each other and to `old`."""
    draws = torch.from_numpy(random.standard_normal((len(old), count, old.shape[2])))
    q, r = torch.linalg.qr(torch.cat([old.cpu().double(), draws], dim=1).mT)
    rows: Tensor = (q * r.diagonal(dim1=1, dim2=2).sign()[:, None]).mT
    return rows[:, -count:].to(old)


def orthogonality_loss(rows: Tensor) -> Tensor:
    """Return the sum over blocks of mean((X Xᵀ - I)²)."""
    return (rows @ rows.mT - torch.eye(rows.shape[1], device=rows.device)).square().mean(dim=(1, 2)).sum()


class Coda(Prompted):
    """Each task adds an equal part of the components and trains it. The earlier ones are used, but frozen."""

    blocks: PositiveInt = 5
    components: PositiveInt = 100  # in each block, by the last task
    length: PositiveInt = 4  # a component has so many keys, and so many values
    orthogonality: NonNegative = 0.0  # the weight of that penalty

    presets = imagenet_r(epochs=50)
    drops_last_batch = True

    def prepare_prompts(self, task: Task, network: Network) -> None:
        if task.number == 0:
            widths = 2 * self.length * network.blocks[0].width, network.width, network.width
            empty = [torch.empty(self.blocks, 0, width, device=self.device) for width in widths]
            self.prompts = nn.ParameterDict(zip(_PARTS, empty, strict=True))
        random, count = task.random("prompts"), self.components_a_task(task.tasks)
        for part in _PARTS:
            old = self.prompts[part].detach()
            self.prompts[part] = torch.cat([old, orthonormal_to(old, count, random)], dim=1)

    def components_a_task(self, tasks: int) -> int:
        if tasks > self.components:
            raise RapfError(f"{tasks} tasks cannot share {self.components} components. Raise --set components.")
        return self.components // tasks

    def weighted(self, queries: Tensor, prompts: Tensor, keys: Tensor, attention: Tensor) -> Prefixes:
        """Each part is [blocks, components, its width]. A component's weight is a cosine, with no softmax."""
        attended = normalize(queries[:, None, None] * attention, dim=3)
        weights = torch.einsum("ibcw,bcw->bic", attended, normalize(keys, dim=2))
        return dict(enumerate((weights @ prompts).unflatten(2, (2 * self.length, -1))))

    def prefixes(self, queries: Tensor) -> Prefixes:
        return self.weighted(queries, *(self.prompts[part] for part in _PARTS))

    def training_prefixes(self, queries: Tensor, task: Task) -> tuple[Prefixes, Tensor]:
        old = task.number * self.components_a_task(task.tasks)
        parts = [torch.cat([self.prompts[p][:, :old].detach(), self.prompts[p][:, old:]], dim=1) for p in _PARTS]
        penalty = torch.stack([orthogonality_loss(part) for part in parts]).sum()
        return self.weighted(queries, *parts), self.orthogonality * penalty

    def workload(self, size: TaskSize) -> Workload:
        self.components_a_task(size.tasks or 1)  # too many tasks are refused before any training
        return super().workload(size)

    def check_backbone(self, network: Network) -> None:
        check_blocks(network, self.blocks, "--set blocks")
        if self.components > (most := min(network.width, 2 * self.length * network.blocks[0].width)):
            raise RapfError(f"{network.name} has room for {most} orthogonal components. Lower --set components.")
