"""RAPF (Huang, Cao, Lu and Liu, ECCV 2024), step by step. Equation numbers are the paper's.

To try an idea, derive a class from RAPF and override a step. docs/methods.md explains each parameter, and
defaults.py has the presets.

Stock RAPF trains on accelerator.py, in place of `learn`. The accelerator first learns two tiny tasks both ways, and is
not used if an edit of this file has changed the result or added a parameter. Set ACCELERATED to False for an edit that
tiny tasks would not show.
"""

import math
from collections.abc import Iterable
from copy import deepcopy
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize, relu

from rapf.devices import check_precision, has_bfloat16
from rapf.errors import RapfError
from rapf.incremental.learner import CLIP_SCALE, Learner, Task
from rapf.incremental.rapf.adapter import Adam, Linear, left_singular_vectors
from rapf.incremental.rapf.batches import Batch, HingeRows, Schedule, TaskRows
from rapf.incremental.rapf.gaussians import SAMPLERS, Gaussian, fit_gaussians
from rapf.incremental.rapf.shortcuts import Shortcuts, may_be_known
from rapf.incremental.task import random_stream

ACCELERATED = True

NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class RAPF(Learner):
    """A linear adapter on frozen features, trained with Gaussian replay and a hinge, and fused after each task."""

    alpha: NonNegative | Literal["auto"] = 0.65  # the neighbour threshold: see `find_pairs`
    pairs: Literal["text", "random", "none"] = "text"
    fusion: Literal["svd", "plain", "none"] = "svd"
    fusion_bias: Annotated[float, Field(ge=0, le=1)] = 0.6  # b in eq. 7
    replay: Annotated[int, Field(ge=0, le=1_000_000)] | Literal["balanced"] = 2000  # draws an epoch
    replay_classes: PositiveInt | Literal["all"] = "all"  # old classes a step
    sampler: Literal["gaussian", "pass", "napa", "exemplars"] = "gaussian"
    shrinkage: Literal["on", "off", "auto"] = "auto"
    hinge: Literal["cosine", "euclidean"] = "cosine"
    hinge_draws: Annotated[int, Field(gt=0, le=1000)] = 20  # a pair a step
    hinge_rows: Annotated[int, Field(ge=0, le=10_000)] = 32  # at most, a step; 0 for all
    margin: NonNegative = 0.1  # m in eq. 5
    batch_size: PositiveInt | Literal["auto"] = "auto"
    epochs: Annotated[int, Field(gt=0, le=10_000)] = 15
    lr: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1e-3
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    start: Literal["random", "identity"] = "random"
    exemplars: PositiveInt = 20  # rows kept of a class, with that sampler
    views: NonNegativeInt | Literal["all"] = 0  # each epoch takes a real row as it is, or as one of this many views

    uses_text = "always"
    machine_parameters = ("precision",)

    adapter: nn.Module  # made in the first task

    def __init__(self) -> None:
        if self.precision == "auto":
            self.precision = "bfloat16" if has_bfloat16(self.device) else "float32"
        check_precision(self.precision, self.device)
        if self.sampler == "exemplars":
            self.keeps_rows = True  # type: ignore[misc]
        self.previous: nn.Module | None = None  # a frozen copy of the adapter from the task's start
        self.text = torch.empty(0, device=self.device)  # [classes so far, text width], unit rows
        self.gaussians: list[Gaussian] = []  # of each old class
        self.neighbours = torch.empty(0, 2, dtype=torch.long, device=self.device)  # this task's (old, new) classes
        self._all_neighbours = self.neighbours  # of every task so far
        self._variances: list[float] = []  # of the old classes, for those that have only one row
        self._noise = np.random.default_rng(self.seed)  # where `draw` takes its random numbers from

    def learn(self, task: Task) -> None:
        self._start_task(task)
        losses = self._train(task)
        self._record(task, losses)
        self._fuse_adapter()
        self._remember_classes(task)

    def scores(self, x: Tensor) -> Tensor:
        return CLIP_SCALE * self._cosines(x)

    def _cosines(self, x: Tensor) -> Tensor:
        """Eq. 1: the [rows, classes so far] cosines between the adapted features and each class's text feature."""
        adapted: Tensor = self.adapter(x)
        length: Tensor = torch.linalg.vector_norm(adapted, dim=1, keepdim=True)
        return adapted @ self.text.T / length.clamp(min=1e-12)

    # The steps to override.

    def make_text(self, task: Task) -> Tensor:
        """Eq. 1's text feature of each of the task's classes: the cache's, which is the mean of `task.prompts`."""
        return task.new_text()

    def make_adapter(self, image_width: int, text_width: int) -> nn.Module:
        """Eq. 1's adapter: one matrix W with no bias, started at random as torch.nn.Linear is."""
        if self.start == "identity":
            return Linear(torch.eye(image_width), self.precision)
        start = random_stream(self.seed, 0, "start").uniform(-1, 1, (text_width, image_width)) / image_width**0.5
        return Linear(torch.tensor(start, dtype=torch.float32), self.precision)

    def make_optimizer(self, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        """Each task gets a fresh one."""
        return Adam(parameters, lr=self.lr, fused=True)

    def find_pairs(self, old_text: Tensor, new_text: Tensor) -> Tensor:
        """Return [pairs, 2] rows of `old_text` and of `new_text`: the classes that are likely to be confused."""
        alpha = auto_threshold(torch.cat([old_text, new_text])) if self.alpha == "auto" else self.alpha
        distances = torch.cdist(old_text, new_text)  # eq. 3
        return (distances < alpha).nonzero()  # eq. 4

    def draw(self, classes: Tensor) -> Tensor:
        """Return a made-up row for each entry of `classes`, which are old ones. Replay and the hinge both use this."""
        return SAMPLERS[self.sampler](self.gaussians, classes, self._noise)

    @may_be_known  # which only saves time
    def loss(self, batch: Batch) -> Tensor:
        """Eq. 6: the cross-entropy of the real and replayed rows, plus the hinge of the neighbour pairs."""
        loss = cross_entropy(CLIP_SCALE * self._cosines(batch.x), batch.y)  # eq. 2
        if len(batch.hinge_x):
            loss = loss + self.hinge_loss(batch)
        return loss

    def hinge_loss(self, batch: Batch) -> Tensor:
        """Eq. 5: a draw of an old class must be nearer its own text than its new neighbour's, by the margin."""
        cosines = self._cosines(batch.hinge_x).gather(1, batch.hinge_pairs)
        if self.hinge == "euclidean":  # as the paper prints it: distances, summed over the pairs
            to_old, to_new = (2 - 2 * cosines).clamp(min=1e-6).sqrt().unbind(dim=1)
            return len(self.neighbours) * relu(self.margin + to_old - to_new).mean()
        return relu(self.margin - cosines[:, 0] + cosines[:, 1]).mean()  # as the authors trained it

    def fuse(self, old: Tensor, new: Tensor) -> Tensor:
        """Mix one parameter from before and after the task. The more an entry moved, the more of its move it keeps."""
        basis = left_singular_vectors(old) if self.fusion == "svd" and old.ndim == 2 else None  # eq. 8
        if basis is not None:
            old, new = basis.T @ old, basis.T @ new  # eq. 9
        moved = (new - old).abs()
        mask = (moved / moved.max().clamp(min=torch.finfo(moved.dtype).tiny) + self.fusion_bias).clamp(max=1)  # eq. 7
        fused = (1 - mask) * old + mask * new  # eq. 10
        return fused if basis is None else basis @ fused  # eq. 11

    # How a task goes through those steps.

    def _start_task(self, task: Task) -> None:
        old_text, new_text = self.text, unit_text(self.make_text(task), task)
        self.text, self._noise = torch.cat([old_text, new_text]), task.random("draw")
        if task.number == 0:
            if self.start == "identity" and not (task.aligned and new_text.shape[1] == task.x.shape[1]):
                raise RapfError(
                    "start=identity needs image and text features that share a space, and these do not. "
                    "Extract with a CLIP model, or leave that setting out."
                )
            self.adapter = self.make_adapter(task.x.shape[1], new_text.shape[1]).to(self.device).eval()
            return
        self.previous = deepcopy(self.adapter).requires_grad_(False)
        if self._has_hinge():
            pairs = listed_pairs(self.find_pairs(old_text, new_text), len(old_text), len(new_text))
            if self.pairs == "random":  # Table 5: as many pairs, chosen at random
                pairs = random_pairs(len(old_text), len(new_text), len(pairs), task.random("pairs"))
            self.neighbours = (pairs + torch.tensor([0, len(old_text)])).to(self.device)
            self._all_neighbours = torch.cat([self._all_neighbours, self.neighbours])

    def _has_hinge(self) -> bool:
        return self.pairs != "none" and self.sampler not in ("pass", "napa")  # Table 8's other samplers have none

    def _train(self, task: Task) -> list[float]:
        """Return each epoch's mean loss."""
        optimizer = self.make_optimizer(list(self.adapter.parameters()))
        rates = torch.optim.lr_scheduler.LambdaLR(optimizer, rate_factor)
        hinge = self._hinge_rows()
        rows = TaskRows(task, self._schedule(task), [hinge], self._draw_from, task.x.dtype)
        self.adapter.train()
        shortcuts, means = Shortcuts(self, rows), []
        for epoch in rows.batches(hinge):
            losses = []
            for batch in epoch:
                with shortcuts.within(batch):  # they only save time
                    loss = self.loss(batch)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                losses.append(loss.detach())
            rates.step()
            means.append(float(torch.stack(losses).mean()))
        self.adapter.eval()
        return means

    def _has_stock_loss(self) -> bool:
        """Say whether the kernel computes what `loss` does here. Only the accelerator can tell."""
        return False

    def _schedule(self, task: Task) -> Schedule:
        return Schedule.of(task, self.epochs, self.batch_size, self.replay, self.replay_classes, self.views)

    def _hinge_rows(self) -> HingeRows:
        return HingeRows.of(self.neighbours, self.hinge_draws, self.hinge_rows)

    def _draw_from(self, classes: Tensor, random: np.random.Generator) -> Tensor:
        """Call `draw` with the generator of replay or of the hinge, so that neither changes the other's draws."""
        own, self._noise = self._noise, random
        rows = self.draw(classes)
        self._noise = own
        return rows

    def _record(self, task: Task, losses: list[float]) -> None:
        """Record the metrics of the task's training, unless it has diverged."""
        if not math.isfinite(losses[-1]) or not all(weight.norm().isfinite() for weight in self.adapter.parameters()):
            raise RapfError("Training diverged: the adapter is no longer finite. Lower lr, or scale the features down.")
        schedule, hinge = self._schedule(task), self._hinge_rows()
        task.figures |= {
            "old_classes": task.old_classes,
            "replayed_classes": min(schedule.groups, task.old_classes),
            "alpha": auto_threshold(self.text) if self.alpha == "auto" else self.alpha,
            "pairs": len(self.neighbours),
            "possible_pairs": task.old_classes * len(task.classes),
            "batch_size": schedule.batch_size,
            "trained_rows": schedule.epochs * (len(task.x) + schedule.draws + schedule.steps * hinge.rows),
            "loss": losses[-1],
            "losses": losses,
        }

    def _fuse_adapter(self) -> None:
        if self.previous is not None and self.fusion != "none":
            for old, new in zip(self.previous.parameters(), self.adapter.parameters(), strict=True):
                fused = self.fuse(old.detach().clone(), new.detach().clone())
                new.detach().copy_(fused.detach().view_as(new))

    def _remember_classes(self, task: Task) -> None:
        gaussians, self._variances = fit_gaussians(
            task.by_class(), self._variances, self.sampler, self.shrinkage, self.exemplars, task.precomputed
        )
        self.gaussians = [*self.gaussians, *gaussians]


def rate_factor(epoch: int) -> float:
    """The learning rate falls tenfold after 4 epochs, and again after 10."""
    return 1.0 if epoch < 4 else 0.1 if epoch < 10 else 0.01


def auto_threshold(text: Tensor) -> float:
    """Return the distance within which 5% of the pairs of these unit text features lie."""
    return float(np.quantile(torch.pdist(text.cpu()).numpy(), 0.05)) if len(text) > 1 else 0.0


def unit_text(made: Tensor, task: Task) -> Tensor:
    """Return what `make_text` gave, which may be an array of any length, as unit rows on the task's device."""
    text, classes = torch.as_tensor(made).detach().to(task.x), task.classes_so_far - task.old_classes
    if text.ndim != 2 or len(text) != classes or not (text.isfinite().all() and text.any(dim=1).all()):
        raise RapfError(
            f"make_text returned the shape {tuple(text.shape)}, or rows of zeros or NaN. "
            f"Return a text feature for each of the task's {classes} classes."
        )
    return text if torch.allclose(text.norm(dim=1), text.new_ones(())) else normalize(text)


def listed_pairs(found: Tensor, old_classes: int, new_classes: int) -> Tensor:
    """Return what `find_pairs` gave, which may be a list or a mask, as [pairs, 2] indices on the CPU."""
    pairs = torch.as_tensor(found).cpu()
    if pairs.dtype == torch.bool and pairs.shape == (old_classes, new_classes):
        return pairs.nonzero()
    if not pairs.numel():
        return torch.empty(0, 2, dtype=torch.long)
    are_indices = pairs.shape[1:] == (2,) and not pairs.is_floating_point() and pairs.min() >= 0
    if not are_indices or (pairs >= torch.tensor([old_classes, new_classes])).any():
        raise RapfError(
            f"find_pairs returned something other than pairs. Return [pairs, 2] whole numbers: a row of old_text "
            f"(0 to {old_classes - 1}), and a row of new_text (0 to {new_classes - 1})."
        )
    return pairs.long()


def random_pairs(old_classes: int, new_classes: int, count: int, random: np.random.Generator) -> Tensor:
    """Return `count` different (old, new) indices, chosen at random."""
    chosen = random.choice(old_classes * new_classes, count, replace=count > old_classes * new_classes)
    return torch.as_tensor(np.stack(np.divmod(chosen, new_classes), axis=1))
