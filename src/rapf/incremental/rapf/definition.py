"""RAPF (Huang, Cao, Lu and Liu, ECCV 2024), step by step. Equation numbers are the paper's.

To try an idea, derive a class from RAPF and override a step. docs/method.md explains each parameter.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, relu

from rapf.devices import check_precision, has_bfloat16
from rapf.incremental.learner import CLIP_SCALE, Learner, Learning
from rapf.incremental.rapf import diagnostics, saving
from rapf.incremental.rapf.adapter import Linear, left_singular_vectors
from rapf.incremental.rapf.batches import Batch, batches
from rapf.incremental.rapf.fast.autograd import Adam, one_product
from rapf.incremental.rapf.gaussians import SAMPLERS, Gaussian, fit_gaussians, known_gaussians
from rapf.incremental.rapf.neighbours import auto_threshold, listed_pairs, random_pairs
from rapf.incremental.rapf.presets import PRESETS, defaults_for
from rapf.incremental.task import DataProfile, Task, random_stream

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

    uses_text = "always"
    machine_parameters = ("precision",)
    presets = PRESETS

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
        diagnostics.record(self, task, losses)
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
        old_text, new_text = self.text, task.new_text()
        self.text, self._noise = torch.cat([old_text, new_text]), task.random("draw")
        if task.number == 0:
            diagnostics.check_start(self, task)
            self.adapter = self.make_adapter(task.x.shape[1], new_text.shape[1]).to(self.device).eval()
            return
        self.previous = deepcopy(self.adapter).requires_grad_(False)
        if self.pairs != "none" and self.sampler not in ("pass", "napa"):  # Table 8's other samplers have no hinge
            pairs = listed_pairs(self.find_pairs(old_text, new_text), len(old_text), len(new_text))
            if self.pairs == "random":  # Table 5: as many pairs, chosen at random
                pairs = random_pairs(len(old_text), len(new_text), len(pairs), task.random("pairs"))
            self.neighbours = (pairs + torch.tensor([0, len(old_text)])).to(self.device)
            self._all_neighbours = torch.cat([self._all_neighbours, self.neighbours])

    def _train(self, task: Task) -> list[float]:
        """Return each epoch's mean loss."""
        optimizer = self.make_optimizer(list(self.adapter.parameters()))
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, milestones=[4, 10], gamma=0.1)
        self.adapter.train()
        means = []
        for epoch in batches(self, task):
            losses = []
            for batch in epoch:
                with one_product(self.adapter, batch.x, batch.hinge_x):  # it only saves time
                    loss = self.loss(batch)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                losses.append(loss.detach())
            schedule.step()
            means.append(float(torch.stack(losses).mean()))
        self.adapter.eval()
        return means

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

    @classmethod
    def defaults_for(cls, data: DataProfile, given: Mapping[str, object]) -> dict[str, object]:
        return defaults_for(data, given)

    @property
    def learns_together(self) -> bool:
        from rapf.incremental.rapf.fast import accelerator

        return accelerator.applies(self)

    @classmethod
    def learn_many(cls, runs: Sequence[Learning]) -> None:
        from rapf.incremental.rapf.fast import accelerator

        accelerator.learn(runs)

    @classmethod
    def precompute(
        cls, rows_of: Callable[[int], Tensor], classes: int, settings: Sequence[Mapping[str, Any]], device: torch.device
    ) -> Any:
        shrinkages = {params["shrinkage"] for params in settings if params["sampler"] == "gaussian"}
        return known_gaussians(rows_of, classes, shrinkages, device) if shrinkages else None

    # What is saved and reported, which is not the paper's concern.
    state, restore, state_bytes, text_scores = saving.state, saving.restore, saving.state_bytes, diagnostics.text_scores
    diagnose, caveat, trained_weights = diagnostics.diagnose, diagnostics.caveat, diagnostics.trained_weights
