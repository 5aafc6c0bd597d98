"""Ways to make up rows of old classes: RAPF's Gaussians, and the two that the paper's Table 8 compares."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from rapf.cache.embeddings import Integers
from rapf.devices import one_thread
from rapf.incremental.rapf.gaussians import Gaussian, fit_gaussian, mean_variance

_NAPA_NEIGHBOURS = 5
_SPARE_NOISE = 2**18


@dataclass(frozen=True, eq=False)
class Sampler:
    """What is known of the classes so far. It never changes, so runs can share one."""

    kind: Literal["gaussian", "pass", "napa"]
    shrinkage: Literal["on", "off", "auto"]
    classes: tuple[Gaussian, ...] = ()
    variances: tuple[float, ...] = ()  # the mean variance of each class that had more than one row

    @one_thread()
    def extended(self, class_rows: Sequence[Tensor]) -> "Sampler":
        """Return a sampler that knows these classes too."""
        variances = self.variances
        if self.kind == "gaussian" or not variances:  # PASS keeps the first task's radius
            variances += tuple(mean_variance(rows) for rows in class_rows if len(rows) > 1)
        typical = float(np.mean(variances or [0.0]))
        if self.kind == "gaussian":
            few = {"on": math.inf, "off": 0, "auto": 0.75 * class_rows[0].shape[1]}[self.shrinkage]
            new = [fit_gaussian(rows, len(rows) < few, typical) for rows in class_rows]
        else:
            new = [Gaussian(rows.mean(dim=0), rows[:0].clone(), typical, typical) for rows in class_rows]
        return replace(self, classes=(*self.classes, *new), variances=variances)

    def draw(self, counts: Integers, most: int, random: np.random.Generator, dtype: torch.dtype) -> Tensor:
        """Return counts[c] draws of each class c, class after class.

        No count is above `most`. Given that, a class's draws do not depend on the other classes' counts.
        """
        if self.kind == "napa":
            return self._between_neighbours(counts, random).to(dtype)
        # Normal numbers are slow to make. So each class reads one supply from a place of its own, which puts
        # a number into other rows and columns than it has for other classes. Every draw is exactly Gaussian.
        like, needed = self.classes[0].mean, most * max(gaussian.noise_width for gaussian in self.classes)
        generator = torch.Generator(like.device).manual_seed(int(random.integers(2**63)))
        supply = torch.randn(needed + _SPARE_NOISE, generator=generator, device=like.device)
        starts = random.integers(_SPARE_NOISE, size=len(self.classes)).tolist()
        draws = like.new_empty(int(counts.sum()), len(like), dtype=dtype)
        for gaussian, start, own in zip(self.classes, starts, draws.split(counts.tolist()), strict=True):
            if len(own):
                shape = len(own), gaussian.noise_width
                own.copy_(gaussian.draw(supply[start : start + math.prod(shape)].view(shape)))
        return draws

    def _between_neighbours(self, counts: Integers, random: np.random.Generator) -> Tensor:
        """Return g m_c + (1 - g) m_n, for g uniform in [0.5, 1] and m_n one of the means nearest to m_c."""
        means = torch.stack([gaussian.mean for gaussian in self.classes])
        apart = torch.cdist(means, means).fill_diagonal_(math.inf)
        nearest = apart.topk(max(min(_NAPA_NEIGHBOURS, len(means) - 1), 1), largest=False).indices.cpu().numpy()
        labels = np.arange(len(counts)).repeat(counts)
        others = nearest[labels, random.integers(nearest.shape[1], size=len(labels))]
        own_share = torch.as_tensor(random.uniform(0.5, 1, (len(labels), 1)), dtype=means.dtype, device=means.device)
        return torch.lerp(means[torch.as_tensor(others)], means[torch.as_tensor(labels)], own_share)

    def state(self) -> dict[str, Tensor]:
        nothing = [torch.empty(0)]
        return {
            "means": torch.cat([gaussian.mean[None] for gaussian in self.classes] or nothing),
            "factors": torch.cat([gaussian.factor for gaussian in self.classes] or nothing),
            "ranks": torch.tensor([len(gaussian.factor) for gaussian in self.classes], dtype=torch.long),
            "spreads": torch.tensor([(each.across, each.along) for each in self.classes], dtype=torch.float64),
            "variances": torch.tensor(self.variances, dtype=torch.float64),
        }

    def restored(self, state: Mapping[str, Tensor], device: torch.device) -> "Sampler":
        factors = torch.split(state["factors"].to(device), state["ranks"].tolist())
        parts = zip(state["means"].to(device), factors, state["spreads"].tolist(), strict=True)
        classes = tuple(Gaussian(mean, factor, *spreads) for mean, factor, spreads in parts)
        return replace(self, classes=classes, variances=tuple(state["variances"].tolist()))
