"""Gaussian discriminant analysis joined to CLIP's zero-shot scores (Wang et al., ICLR 2024)."""

from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import normalize

from rapf.devices import one_thread
from rapf.incremental.baselines.tuning import log_losses, some_rows
from rapf.incremental.learner import CLIP_SCALE, Learner
from rapf.incremental.moments import add_rows, grown, pooled_covariance
from rapf.incremental.task import Task

# The weights that are tried for each term. At 1 a term is a log-likelihood as it stands.
_TEXT_WEIGHTS = 2 ** torch.arange(-5, 1.5, 0.5)
_GAUSSIAN_WEIGHTS = 2 ** torch.arange(-7, 1.5, 0.5)


def discriminants(u: Tensor, means: Tensor, precision: Tensor) -> Tensor:
    """Return the [rows, classes] log-likelihoods u' P m - m' P m / 2, up to a constant for each row."""
    centre = means.mean(dim=0)  # CLIP's features share a large offset, which would cost float32 its digits
    directions = (means - centre) @ precision
    return (u - centre) @ directions.T - (directions * (means - centre)).sum(dim=1) / 2


def left_out_discriminants(u: Tensor, labels: Tensor, counts: Tensor, means: Tensor, scatter: Tensor) -> Tensor:
    """Return each row's discriminants as if it had been left out of its class's mean and of the scatter.

    Leaving a row out changes the scatter by rank one, so Sherman and Morrison's formula gives them all at once.
    """
    covariance, factor = pooled_covariance(counts, scatter)
    precision = torch.linalg.inv(covariance)
    growth = (counts[labels] / (counts[labels] - 1))[:, None]  # of a row's distance to its mean, once it is left out
    residuals, centred = u - means[labels], means - means.mean(dim=0)
    pulled = residuals @ precision
    own = (pulled * residuals).sum(dim=1, keepdim=True)  # r' P r
    towards = (pulled * centred[labels]).sum(dim=1, keepdim=True) - pulled @ centred.T  # r' P (m_own - m)
    gram = centred @ precision @ centred.T
    between = gram.diagonal()[labels, None] + gram.diagonal() - 2 * gram[labels]  # (m_own - m)' P (m_own - m)
    kept = (1 - factor * growth * own).clamp(min=1e-6)
    distances: Tensor = own + 2 * towards + between + factor * growth * (own + towards) ** 2 / kept
    return -distances.scatter(1, labels[:, None], growth**2 * own / kept) / 2


class Gda(Learner):
    """A Gaussian for each class of unit-length features, all with one covariance. docs/methods.md explains `a`."""

    merges = True
    uses_text = "aligned"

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

    @one_thread()  # it is quick, and then the same for any number of workers
    def learn(self, task: Task) -> None:
        u, labels = normalize(task.x), task.y
        width = u.shape[1]
        if task.aligned:
            self.text = torch.cat([self.text, task.new_text()])
        self.counts, self.means, deviations = add_rows(self.counts, self.means, u, labels)
        self.scatter = grown(self.scatter, width, width).addmm_(deviations.T, deviations)
        covariance, factor = pooled_covariance(self.counts, self.scatter)
        self.precision = torch.linalg.inv(covariance).contiguous()

        unit = width * factor or 1.0  # the published P, width inv(S + ...), is this many times the precision
        if self.a == "auto":
            held = some_rows(self.counts[labels] > 1, task.random("held out"))
            self._choose_weights(u[held], labels[held])
        else:
            self.weights = self.weights.new_tensor([1.0, self.a * unit])
        task.figures["a"] = float(self.weights[1] / self.weights[0]) / unit

    def _choose_weights(self, u: Tensor, labels: Tensor) -> None:
        gaussian = left_out_discriminants(u, labels, self.counts, self.means, self.scatter)
        if len(self.text):
            text = CLIP_SCALE * u @ self.text.T
            losses = torch.stack([log_losses(_GAUSSIAN_WEIGHTS, gaussian, labels, w * text) for w in _TEXT_WEIGHTS])
        else:
            losses = log_losses(_GAUSSIAN_WEIGHTS, gaussian, labels)
        self.losses = self.losses + losses
        row, column = divmod(int(self.losses.argmin()), len(_GAUSSIAN_WEIGHTS))
        self.weights = torch.stack([_TEXT_WEIGHTS[row], _GAUSSIAN_WEIGHTS[column]]).to(self.device)

    def trained_weights(self) -> int:
        return 0

    def scores(self, x: Tensor) -> Tensor:
        u = normalize(x)
        scores = self.weights[1] * discriminants(u, self.means, self.precision)
        return scores + self.weights[0] * CLIP_SCALE * u @ self.text.T if len(self.text) else scores
