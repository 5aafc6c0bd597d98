"""Gaussian discriminant analysis joined to CLIP's zero-shot scores (Wang et al., ICLR 2024)."""

from functools import cached_property, partial
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import normalize

from rapf.devices import by_blocks, one_thread
from rapf.incremental.baselines.tuning import log_losses, some_rows
from rapf.incremental.learner import CLIP_SCALE, History, Learner, Task
from rapf.incremental.statistics import (
    ClassSizes,
    ClassStatistics,
    add_rows,
    are_unequal,
    centre_of,
    fitted_fraction,
    move_rows,
    other_classes,
    padded,
    pooled_covariance,
    remove_rows,
    scatter_less,
)

# The weights that are tried for each term. At 1 a term is a log-likelihood as it stands.
_TEXT_WEIGHTS = 2 ** torch.arange(-5, 1.5, 0.5)
_GAUSSIAN_WEIGHTS = 2 ** torch.arange(-7, 1.5, 0.5)
_LEANING_ON_TEXT = [1.0, 2**-6]  # the two weights while no row can be held out


def discriminants(u: Tensor, means: Tensor, precision: Tensor) -> Tensor:
    """Return the [rows, classes] log-likelihoods u' P m - m' P m / 2, up to a constant for each row."""
    centre = means.mean(dim=0)  # CLIP's features share a large offset, which would cost float32 its digits
    directions = (means - centre) @ precision
    return (u - centre) @ directions.T - (directions * (means - centre)).sum(dim=1) / 2


def left_out_discriminants(
    u: Tensor, labels: Tensor, counts: Tensor, means: Tensor, scatter: Tensor, row_weights: Tensor | float = 1.0
) -> Tensor:
    """Return each row's discriminants as if it had been left out of its class's mean and of the scatter.

    Leaving a row out changes the scatter by rank one, so Sherman and Morrison's formula gives them all at once.
    """
    covariance, factor = pooled_covariance(counts, scatter)
    precision = torch.linalg.inv(covariance)
    growth = counts[labels] / (counts[labels] - row_weights)  # of a row's distance to its mean, once it is left out
    lost, growth = (factor * row_weights * growth)[:, None], growth[:, None]  # the covariance loses `lost` times r r'
    residuals, centred = u - means[labels], means - means.mean(dim=0)
    pulled = residuals @ precision
    own = (pulled * residuals).sum(dim=1, keepdim=True)  # r' P r
    towards = (pulled * centred[labels]).sum(dim=1, keepdim=True) - pulled @ centred.T  # r' P (m_own - m)
    gram = centred @ precision @ centred.T
    between = gram.diagonal()[labels, None] + gram.diagonal() - 2 * gram[labels]  # (m_own - m)' P (m_own - m)
    kept = (1 - lost * own).clamp(min=1e-6)
    distances: Tensor = own + 2 * towards + between + lost * (own + towards) ** 2 / kept
    return -distances.scatter(1, labels[:, None], growth**2 * own / kept) / 2


class Gda(Learner):
    """A Gaussian for each class of unit-length features, all with one covariance. docs/methods.md explains `a`."""

    merges = True
    takes_names = True
    takes_weights = True
    uses_text = "aligned"
    version = 2
    stored_arrays = "counts", "means", "scatter", "precision", "text", "weights", "losses", "task_losses"

    a: Annotated[float, Field(gt=0, allow_inf_nan=False)] | Literal["auto"] = "auto"

    def __init__(self) -> None:
        self.counts = torch.empty(0, dtype=torch.long, device=self.device)  # [classes so far]
        self.means = torch.empty(0, device=self.device)  # [classes so far, width]
        self.scatter = torch.empty(0, device=self.device)  # [width, width]
        self.precision = torch.empty(0, device=self.device)  # [width, width]
        self.text = torch.empty(0, device=self.device)  # [classes so far, width], or empty without aligned text
        self.weights = torch.ones(2, device=self.device)  # of the text term and the Gaussian term
        # The held-out loss of each pair of weights over all tasks so far. It starts as a weak preference for (1, 1).
        self.losses = ((_TEXT_WEIGHTS.log()[:, None] ** 2 + _GAUSSIAN_WEIGHTS.log() ** 2) / 2).to(self.device)
        self.task_losses = self.losses[None][:0]  # each task's part of them

    @one_thread()  # it is quick, and then the same for any number of workers
    def learn(self, task: Task) -> None:
        u, labels = normalize(task.x), task.y
        width = u.shape[1]
        if task.aligned:
            self.text = torch.cat([self.text, task.new_text()])
        counts = padded(self.counts, task.classes_so_far)
        self.counts, self.means, deviations = add_rows(counts, self.means, u, labels, task.weights)
        self.scatter = padded(self.scatter, width, width).addmm_(deviations.T, deviations)
        losses = torch.zeros_like(self.losses)
        if self.a == "auto":
            row_weights = u.new_ones(len(u)) if task.weights is None else task.weights
            has_others = self.counts[labels] > 1.001 * row_weights  # in its class, by more than rounding
            held = some_rows(has_others, task.random("held out"))
            losses += self._held_out_losses(u[held], labels[held], row_weights[held])
        self.losses, self.task_losses = self.losses + losses, torch.cat([self.task_losses, losses[None]])
        task.figures["a"] = self._solve()

    def forget_rows(self, x: Tensor, y: Tensor) -> None:
        self.counts, self.means, deviations = remove_rows(self.counts, self.means, normalize(x), y)
        self.scatter = scatter_less(self.scatter, deviations.T @ deviations, self.counts)
        self._solve()

    def forget_classes(self, classes: list[int]) -> None:
        """A class's own scatter is not kept, so the pooled one loses the class's fraction of it."""
        kept, freedom = other_classes(classes, len(self.counts)), (self.counts - 1).clamp(min=0)
        self.scatter = self.scatter * (freedom[kept].sum() / freedom.sum().clamp(min=1))
        self.counts, self.means = self.counts[kept], self.means[kept]
        self.text = self.text[kept] if len(self.text) else self.text
        self._solve()

    def merge_classes(self, old: int, into: int) -> None:
        self.counts, self.means, gap = move_rows(self.counts, self.means, old, into)
        self.scatter = self.scatter + gap.T @ gap
        self.forget_classes([old])

    def discount_task(self, number: int, share: float, history: History) -> None:
        self.losses = self.losses - share * self.task_losses[number]
        self.task_losses[number] *= 1 - share
        self._solve()

    def class_statistics(self, counts: Tensor) -> ClassStatistics:
        return ClassStatistics(self.means, is_unit=True, scatter=self.scatter, text=self.text)

    def _solve(self) -> float:
        """Bring the precision and the weights up to date, and return the published `a` that they amount to."""
        covariance, factor = pooled_covariance(self.counts, self.scatter)
        self.precision = torch.linalg.inv(covariance).contiguous()
        vars(self).pop("_sizes", None)
        unit = len(covariance) * factor or 1.0  # the published P, width inv(S + ...), is this many times the precision
        self.weights = self._best_weights() if self.a == "auto" else self.weights.new_tensor([1.0, self.a * unit])
        return float(self.weights[1] / self.weights[0]) / unit

    def _held_out_losses(self, u: Tensor, labels: Tensor, row_weights: Tensor) -> Tensor:
        gaussian = left_out_discriminants(u, labels, self.counts, self.means, self.scatter, row_weights)
        losses_with = partial(log_losses, _GAUSSIAN_WEIGHTS, gaussian, labels, weights=row_weights)
        if not len(self.text):
            return losses_with()
        text = CLIP_SCALE * u @ self.text.T
        return torch.stack([losses_with(w * text) for w in _TEXT_WEIGHTS])

    def _best_weights(self) -> Tensor:
        row, column = divmod(int(self.losses.argmin()), len(_GAUSSIAN_WEIGHTS))
        best = torch.stack([_TEXT_WEIGHTS[row], _GAUSSIAN_WEIGHTS[column]]).to(self.device)
        return best.new_tensor(_LEANING_ON_TEXT).lerp(best, fitted_fraction(self.counts)) if len(self.text) else best

    def trained_weights(self) -> int:
        return 0

    def scores(self, x: Tensor) -> Tensor:
        sizes = self._sizes
        return by_blocks(lambda rows: self._scores(normalize(rows), sizes), x)

    def _scores(self, u: Tensor, sizes: ClassSizes | None) -> Tensor:
        text_weight, gaussian_weight = self.weights[0], self.weights[1]
        gaussian = discriminants(u, self.means, self.precision)
        text_cosines = u @ self.text.T if len(self.text) else torch.zeros_like(gaussian)
        text = text_weight * CLIP_SCALE * text_cosines
        fine = gaussian_weight * gaussian + text
        if sizes is None:
            return fine
        return sizes.fair(fine, coarse=gaussian_weight * self._corrected(sizes, u, text_cosines) + text)

    def _corrected(self, sizes: ClassSizes, u: Tensor, text_cosines: Tensor) -> Tensor:
        """Return the discriminants as if all whitened means were of one length, and of the largest class's noise."""
        centre = centre_of(self.counts, self.means)
        rows, means = u - centre, self.means - centre
        pulled_rows, pulled_means = rows @ self.precision, means @ self.precision
        lengths = (pulled_rows * rows).sum(dim=1, keepdim=True).sqrt()
        mean_lengths = (pulled_means * means).sum(dim=1).sqrt()
        cosines = rows @ pulled_means.T / (lengths * mean_lengths).clamp(min=1e-12)
        return lengths * sizes.mean_length * sizes.corrected(cosines, text_cosines)

    @cached_property
    @one_thread()
    def _sizes(self) -> ClassSizes | None:
        if self.a != "auto" or not are_unequal(self.counts):  # a fixed `a` gives the published scores
            return None
        text, (_, factor) = self.text if len(self.text) else None, pooled_covariance(self.counts, self.scatter)
        return ClassSizes.of(self.counts, self.means, text, self.scatter, self.precision, factor)
