"""Logistic regression on every row so far: what a linear classifier reaches when nothing is forgotten."""

from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import cross_entropy, nll_loss, normalize, pad

from rapf.devices import eigh, map_on_threads, one_thread
from rapf.incremental.baselines.tuning import a_fifth, hill_climb
from rapf.incremental.learner import Learner, Task
from rapf.incremental.statistics import ClassStatistics, add_rows, other_classes, padded
from rapf.incremental.task import random_stream

_STEPS = range(-4, 11)  # c is 10 ** (step / 2)
_CURVATURE = 0.1  # a guess at p (1 - p) for a row's own class. It affects only the speed
_MOST_STEPS = 300
_MOST_PARTS, _LEAST_ROWS_A_PART = 32, 1024


class Joint(Learner):
    """Keeps every row at unit length, and fits them all after each task. `c` is scikit-learn's C."""

    merges = True
    uses_text = "never"
    keeps_rows = True
    is_reference = True
    stored_arrays = "rows", "labels", "weights", "choice"

    c: Annotated[float, Field(ge=1e-6, le=1e6)] | Literal["auto"] = "auto"

    def __init__(self) -> None:
        self.rows = torch.empty(0, device=self.device)  # [rows so far, width]
        self.labels = torch.empty(0, dtype=torch.long, device=self.device)  # [rows so far]
        self.weights = torch.empty(0, device=self.device)  # [width + 1, classes so far]: the biases are last
        self.choice = torch.tensor([4, 0], device=self.device)  # the step of c, and the rows when it was chosen

    def class_statistics(self, counts: Tensor) -> ClassStatistics:
        _, means, deviations = add_rows(self.labels[:0], self.rows[:0], self.rows, self.labels)
        return ClassStatistics(means, is_unit=True, deviations=deviations)

    def trained_weights(self) -> int:
        return self.weights.numel()

    def caveat(self) -> str:
        return "Keeps every training row, so it is a reference and not an incremental method."

    def learn(self, task: Task) -> None:
        self.rows = torch.cat([self.rows, normalize(task.x)])
        self.labels = torch.cat([self.labels, task.y])
        start = padded(self.weights, self.rows.shape[1] + 1, task.classes_so_far)
        task.figures["c"] = self._fit(task.random("held out"), start)

    def forget_rows(self, x: Tensor, y: Tensor) -> None:
        kept = torch.ones_like(self.labels, dtype=torch.bool)
        for row, label in zip(normalize(x), y, strict=True):  # features vary in their last bits
            own = (kept & (self.labels == label)).nonzero()[:, 0]
            kept[own[(self.rows[own] - row).norm(dim=1).argmin()]] = False
        self._fit_anew(self.rows[kept], self.labels[kept], self.weights)

    def forget_classes(self, classes: list[int]) -> None:
        others = self.labels.new_tensor(other_classes(classes, self.weights.shape[1]))
        kept = torch.isin(self.labels, others)
        self._fit_anew(self.rows[kept], torch.searchsorted(others, self.labels[kept]), self.weights[:, others])

    def merge_classes(self, old: int, into: int) -> None:
        self.labels[self.labels == old] = into
        self.forget_classes([old])

    def _fit_anew(self, rows: Tensor, labels: Tensor, weights: Tensor) -> None:
        self.rows, self.labels, self.choice[1] = rows, labels, 0  # so that c is chosen again
        self._fit(random_stream(self.seed, 0, "held out"), torch.zeros_like(weights))

    def _fit(self, random: np.random.Generator, start: Tensor) -> float:
        c = self._choose_c(random, torch.zeros_like(start)) if self.c == "auto" else self.c
        self.weights = fit_logistic(self.rows, self.labels, c, start)
        return c

    def _choose_c(self, random: np.random.Generator, start: Tensor) -> float:
        """Choose again once the rows have doubled. `start` must not have seen the rows that are held out."""
        step, chosen_on = self.choice.tolist()
        if len(self.rows) >= 2 * chosen_on and (held := a_fifth(self.labels, random)).any():
            u, labels = self.rows[~held], self.labels[~held]

            def losses(tried: int) -> Tensor:
                weights = fit_logistic(u, labels, 10 ** (tried / 2), start)
                return cross_entropy(logits(self.rows[held], weights), self.labels[held], reduction="none")

            step = hill_climb(_STEPS, step, losses)
            self.choice = self.choice.new_tensor([step, len(self.rows)])
        return float(10 ** (step / 2))

    def scores(self, x: Tensor) -> Tensor:
        return logits(normalize(x), self.weights)


def logits(x: Tensor, weights: Tensor) -> Tensor:
    """Apply [width + 1, classes] weights, whose last row holds the biases."""
    return torch.addmm(weights[-1], x, weights[:-1])


def fit_logistic(x: Tensor, labels: Tensor, c: float, start: Tensor) -> Tensor:
    """Minimise scikit-learn's objective, c x the summed cross-entropy + |w|^2 / 2. The biases are not penalised."""
    threads = torch.get_num_threads()
    with one_thread():  # L-BFGS magnifies rounding, so each thread takes fixed parts of the rows
        return _fit(x, labels, c, start, threads)


def _fit(x: Tensor, labels: Tensor, c: float, start: Tensor, threads: int) -> Tensor:
    rows, classes, mean = len(x), start.shape[1], x.mean(dim=0)
    centred, penalty = x - mean, 1 / (c * rows)
    # In these coordinates the loss curves about equally in every direction, so far fewer steps are needed.
    variances, axes = (part.to(x.device) for part in eigh((centred.T @ centred / rows).cpu()))
    curvature = _CURVATURE / classes
    stretch = (curvature * variances.clamp(min=0) + penalty).rsqrt()[:, None]
    white = pad(centred @ (axes * stretch.T), (0, 1), value=curvature**-0.5)
    penalties = pad(penalty * stretch**2, (0, 0, 0, 1))
    v = torch.cat([axes.T @ start[:-1] / stretch, logits(mean[None], start) * curvature**0.5])
    count = min(rows // _LEAST_ROWS_A_PART + 1, _MOST_PARTS) if x.is_cpu else 1
    parts = list(zip(white.tensor_split(count), labels.tensor_split(count), strict=True))

    def of_part(part: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        z, truth = part
        log_p = (z @ v).log_softmax(dim=1)
        loss = nll_loss(log_p, truth, reduction="sum")
        errors = log_p.clamp_(min=-40).exp_()  # subnormal numbers would slow the product many times over
        errors[torch.arange(len(z), device=z.device), truth] -= 1
        return loss, z.T @ errors

    def loss_with_gradient() -> Tensor:
        losses, gradients = zip(*map_on_threads(of_part, parts, x.device, threads), strict=True)
        v.grad = penalties * v + torch.stack(gradients).sum(dim=0) / rows
        return torch.stack(losses).sum() / rows + (penalties * v**2).sum() / 2

    options = {"history_size": 10, "tolerance_change": 1e-6, "line_search_fn": "strong_wolfe"}
    torch.optim.LBFGS([v], max_iter=_MOST_STEPS, **options).step(loss_with_gradient)  # type: ignore[arg-type]
    weights = axes @ (v[:-1] * stretch)
    return torch.cat([weights, v[-1:] / curvature**0.5 - mean @ weights])
