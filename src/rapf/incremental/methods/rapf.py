"""RAPF (Huang, Cao, Lu and Liu, ECCV 2024): a linear adapter, Gaussian replay, a hinge, and fusion."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor
from torch.nn.functional import normalize

from rapf.cache.embeddings import Embeddings
from rapf.devices import check_precision, has_bfloat16
from rapf.errors import RapfError
from rapf.incremental import batches
from rapf.incremental.adam import Adam
from rapf.incremental.fusion import plain_fusion, svd_fusion
from rapf.incremental.gaussians import Gaussians
from rapf.incremental.learner import Learner
from rapf.incremental.neighbours import neighbour_pairs, random_pairs, threshold_warning
from rapf.incremental.objective import SCALE, cosine_hinge, euclidean_hinge, loss_and_gradient

NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]

_LR_DROPS = (4, 10)  # the rate falls tenfold after these many epochs


@dataclass(kw_only=True, eq=False)
class Rapf(Learner):
    """docs/method.md explains each field."""

    alpha: NonNegative = 0.65
    pairs: Literal["text", "random", "none"] = "text"
    fusion: Literal["svd", "plain", "none"] = "svd"
    fusion_bias: Annotated[float, Field(ge=0, le=1)] = 0.6
    replay: NonNegativeInt = 2000
    replay_classes: PositiveInt | Literal["all"] = "all"
    sampler: Literal["gaussian"] = "gaussian"
    shrinkage: Literal["on", "off", "auto"] = "auto"
    hinge: Literal["cosine", "euclidean"] = "cosine"
    hinge_draws: PositiveInt = 20
    hinge_rows: NonNegativeInt = 64
    margin: NonNegative = 0.1
    batch_size: PositiveInt | Literal["auto"] = "auto"
    epochs: PositiveInt = 15
    lr: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1e-3
    precision: Literal["auto", "float32", "bfloat16"] = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.precision == "auto":
            self.precision = "bfloat16" if has_bfloat16(self.device) else "float32"
        self._dtype = check_precision(self.precision, self.device)
        self.weight = torch.empty(0, device=self.device)  # W: [text width, image width]
        self.text = torch.empty(0, device=self.device)  # [classes so far, text width], unit rows
        self.gaussians = Gaussians()

    def _scores(self, x: Tensor) -> Tensor:
        """Eq. 1."""
        return SCALE * normalize(x @ self.weight.T) @ self.text.T

    def _learn(self, task: Embeddings) -> dict[str, float]:
        x, new_text = self._tensor(task.features), self._unit_text(task)
        labels = torch.as_tensor(task.labels + len(self.ids), device=self.device)
        width = x.shape[1]
        if not self.ids:  # as torch.nn.Linear starts
            self.weight = self._tensor(self._random("start").uniform(-1, 1, (new_text.shape[1], width)) / width**0.5)
        pairs = self._find_pairs(new_text)
        self.text = torch.cat([self.text, new_text])

        old_weight = self.weight.clone()
        figures = self._train(x.to(self._dtype), labels, pairs)
        if self.ids and self.fusion != "none":
            fuse = svd_fusion if self.fusion == "svd" else plain_fusion
            self.weight = fuse(old_weight, self.weight, self.fusion_bias)

        shrink_under = {"on": math.inf, "off": 0, "auto": 0.75 * width}[self.shrinkage]
        self.gaussians.add(self._class_rows(task, x), shrink_under)
        old = len(self.ids)
        return {"old_classes": old, "pairs": len(pairs), "possible_pairs": old * len(task.ids), **figures}

    def _find_pairs(self, new_text: Tensor) -> Tensor:
        """Return the hinge's [P, 2] (old, new) classes."""
        if not self.ids or self.pairs == "none":
            return torch.empty(0, 2, dtype=torch.long, device=self.device)
        pairs = neighbour_pairs(self.text, new_text, self.alpha)
        if self.pairs == "random":
            pairs = random_pairs(len(self.ids), len(new_text), len(pairs), self._random("pairs")).to(self.device)
        pairs[:, 1] += len(self.ids)
        return pairs

    def _train(self, x: Tensor, labels: Tensor, pairs: Tensor) -> dict[str, float]:
        """Train the weight in place, with a fresh Adam."""
        batch_size = min(max(len(x) // 50, 32), 128) if self.batch_size == "auto" else self.batch_size
        steps = math.ceil(len(x) / batch_size)
        turns = batches.replay_turns(self.replay, steps, None if self.replay_classes == "all" else self.replay_classes)
        real = batches.real_batches(x, labels, batch_size, self.epochs, self._random("shuffle"))
        replayed, drawn = self._replay_batches(turns, steps), self._hinge_batches(pairs, steps)
        hinge = partial(cosine_hinge, margin=self.margin)
        if self.hinge == "euclidean":
            hinge = partial(euclidean_hinge, margin=self.margin, pairs=len(pairs))

        adam, text = Adam(self.weight), self.text.to(self._dtype)
        for epoch in range(self.epochs):
            lr = self.lr * 0.1 ** sum(epoch >= drop for drop in _LR_DROPS)
            losses = []
            for _ in range(steps):
                rows, row_labels = zip(next(real), *([next(replayed)] if replayed else []), strict=True)
                row_pairs = None
                if drawn:
                    hinge_rows, row_pairs = next(drawn)
                    rows += (hinge_rows,)
                loss, gradient = loss_and_gradient(
                    self.weight.to(self._dtype), text, torch.cat(rows), torch.cat(row_labels), row_pairs, hinge
                )
                adam.step(gradient, lr)
                losses.append(loss)

        last_loss = float(torch.stack(losses).mean())
        if not math.isfinite(last_loss) or not self.weight.norm().isfinite():
            raise RapfError("Training diverged: the adapter is no longer finite. Lower lr, or scale the features down.")
        return {"batch_size": batch_size, "replayed_classes": min(turns, len(self.ids)), "loss": last_loss}

    def _replay_batches(self, turns: int, steps: int) -> batches.Batches | None:
        if not self.ids or not self.replay:
            return None
        random = self._random("replay")
        return batches.replay_batches(self.gaussians, self.replay, turns, steps, self.epochs, random, self._dtype)

    def _hinge_batches(self, pairs: Tensor, steps: int) -> batches.Batches | None:
        if not len(pairs):
            return None
        rest = steps * self.epochs, self._random("hinge"), self._dtype
        if self.hinge_rows == 0:
            return batches.fresh_hinge_batches(self.gaussians, pairs, self.hinge_draws, *rest)
        rows = min(self.hinge_rows, len(pairs) * self.hinge_draws)
        return batches.pooled_hinge_batches(self.gaussians, pairs, rows, *rest)

    def warnings(self) -> dict[str, str]:
        found = {}
        replayed, old = min(
            ((task["replayed_classes"], task["old_classes"]) for task in self.history[1:]),
            key=lambda counts: counts[0] / counts[1],
            default=(0, 0),
        )
        if replayed < old / 2:
            found["starved replay"] = (
                f"Replay is starved: an epoch replays only {replayed} of {old} old classes, so they will be "
                "forgotten. Raise replay or replay_classes (`all` is safe), or lower batch_size."
            )
        if self.pairs != "none":
            pairs, possible = (int(sum(task[key] for task in self.history)) for key in ("pairs", "possible_pairs"))
            if message := threshold_warning(self.text, self.alpha, pairs, possible):
                found["misfit threshold"] = message
        return found
