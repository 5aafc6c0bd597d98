"""The weights of the terms: a prior that follows the number of rows, moved by the evidence of held-out rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_ROWS = [1, 4, 16, 256]  # a class
_RIVALS = 100  # the likeliest classes for a row, beyond which its loss hardly changes
_COMMON_STD = 0.4  # of a factor on all weights at once
_SCALE_STD, _FREEDOM = 0.15, 4  # of Student's t, the prior of the factor that then calibrates them
_SCALES = 0.25, 4  # its range


class Prior(NamedTuple):
    """Of one term's weight: its deviation and its means at 1, 4, 16 and 256 rows a class, chosen on validation rows."""

    std: Sequence[float]
    with_text: Sequence[float] = (0, 0, 0, 0)
    without_text: Sequence[float] = (0, 0, 0, 0)


SHAPE_TERMS = "angle", "distance", "spread"
PRIORS = {
    "angle": Prior((3, 3, 4, 5), (-2, -2, -2, -4), (6, 17, 15, 0)),
    "distance": Prior((1, 2, 3, 4), (0, 1, 5, 9), (0, 2, 6, 9)),
    "spread": Prior((1, 2, 3, 4), (0, 3, 8, 12), (0, 2, 7, 13)),
    "regression": Prior((0.3, 0.4, 0.7, 1), (0.5, 1, 1.4, 2.6), (2, 0.6, 0.9, 2.6)),
    "crowding": Prior((0.5, 0.5, 0.5, 0.5), (0, 0, 0, 0), (3, 3.5, 2, 0)),
    "text": Prior((15, 15, 15, 15), (88, 68, 44, 10)),
    "prototype": Prior((2, 2, 2, 2), (8.5, 8.5, 6.5, 3)),
    "correction": Prior((0.25, 0.25, 0.25, 0.25), (1.7, 1, 0.5, 0)),
    # Views and layers count for nothing until held-out rows speak for them.
    **{f"{source}_{name}": Prior((0.5, 2, 4, 6)) for source in ("views", "layers") for name in SHAPE_TERMS},
    "layers_regression": Prior((0.1, 0.5, 1, 1.5)),
}
# Between classes of unlike sizes, only terms that can be made fair to the smaller one are used.
COARSE_PRIORS = {
    "angle": Prior((4, 4, 4, 4), (3, 12, 21, 24), (15, 23, 28, 28)),
    "text": Prior((15, 15, 15, 15), (115, 85, 58, 30)),
    "correction": Prior((0.25, 0.25, 0.25, 0.25), (2.2, 1.1, 0.5, 0.2)),
}


class Blend:
    """The terms that are present, and the prior of their weights for classes of so many `rows`.

    Evidence is about the weights' departure d from the prior's mean, so it still holds once classes have more rows.
    It is [L, L d], over all the `priors`: the natural parameters of a Gaussian approximation of the likelihood.
    """

    def __init__(self, priors: Mapping[str, Prior], present: Sequence[str], rows: float, trust: float) -> None:
        self.names = [name for name in priors if name in present]
        self._size, self._places = len(priors), torch.tensor([list(priors).index(name) for name in self.names])
        stds, with_text, without_text = torch.tensor(
            [[np.interp(np.log(rows), np.log(_ROWS), values) for values in priors[name]] for name in self.names]
        ).T
        self._mean = without_text.lerp(with_text, trust)
        common = _COMMON_STD**2 * torch.outer(self._mean, self._mean)
        self._precision = torch.linalg.inv(stds.square().diag() + common)

    def weights(self, evidence: Tensor) -> dict[str, float]:
        return dict(zip(self.names, self._posterior(evidence)[0].tolist(), strict=True))

    def with_rows(self, evidence: Tensor, terms: Mapping[str, Tensor], labels: Tensor, rivals: Tensor) -> Tensor:
        """Add the evidence of held-out rows, against the classes that `rivals` marks for each."""
        start, precision = self._posterior(evidence)
        loss = self._loss(start, terms, labels, rivals)
        return evidence + self._evidence(loss, loss.least(start, precision)).to(evidence.device)

    def scale(self, evidence: Tensor, of_scale: Tensor) -> float:
        """Return the factor that calibrates the weights. It starts from the one that brings them nearest the prior."""
        weights, own = self._posterior(evidence)[0], of_scale.cpu().double()[self._places]
        along = weights @ own[:, self._places]
        precision = along @ weights + 1  # the 1 keeps the factor near 1 where rows say nothing
        usual, surprise = (along @ self._mean + 1) / precision, weights @ own[:, -1] / precision
        variance = (_FREEDOM * _SCALE_STD**2 + surprise**2) / (_FREEDOM + 1)  # so rows unlike the prior's overrule it
        return float((usual + surprise * precision / (precision + 1 / variance)).clamp(*_SCALES))

    def scale_with_rows(
        self, evidence: Tensor, of_scale: Tensor, terms: Mapping[str, Tensor], labels: Tensor, rivals: Tensor
    ) -> Tensor:
        """Add to the evidence for `scale`. These rows move no weight against another, so their rivals may be more."""
        weights = self.scale(evidence, of_scale) * self._posterior(evidence)[0]
        return of_scale + self._evidence(self._loss(weights, terms, labels, rivals), weights).to(of_scale.device)

    def _loss(self, weights: Tensor, terms: Mapping[str, Tensor], labels: Tensor, rivals: Tensor) -> "_Loss":
        """Return the rows' loss, among the rivals that these weights find likeliest."""
        labels = labels.cpu()
        stacked = torch.stack([terms[name].cpu() for name in self.names], dim=2)
        barred = torch.where(rivals.cpu(), 0, -torch.inf)
        order = (stacked @ weights.float() + barred).scatter(1, labels[:, None], torch.inf)
        kept = order.topk(min(_RIVALS, order.shape[1])).indices  # the row's own class comes first
        stacked, barred = stacked.take_along_dim(kept[:, :, None], dim=1), barred.gather(1, kept)
        balance = 1 / labels.bincount()[labels]  # each class counts alike
        return _Loss((stacked - stacked[:, :1]).double(), barred.double(), (balance / balance.mean()).double())

    def _evidence(self, loss: "_Loss", weights: Tensor) -> Tensor:
        """Return the loss as evidence, which is exact near these weights."""
        gradient, hessian = loss.derivatives(weights)
        evidence = torch.zeros(self._size, self._size + 1)
        evidence[self._places[:, None], self._places] = hessian.float()
        evidence[self._places, -1] = (hessian @ (weights - self._mean) - gradient).float()
        return evidence

    def _posterior(self, evidence: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weights' mean and precision."""
        own = evidence.cpu().double()[self._places]
        precision = self._precision + own[:, self._places]
        return self._mean + torch.linalg.solve(precision, own[:, -1]), precision


@dataclass(frozen=True, eq=False)
class _Loss:
    """The cross-entropy of rows whose own class is the first."""

    terms: Tensor  # [rows, rivals, terms], less those of the own class
    barred: Tensor  # [rows, rivals]: minus infinity for a class that is no rival
    balance: Tensor  # [rows]

    def derivatives(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = (self.terms @ weights + self.barred).softmax(dim=1)
        expected = probabilities[:, None] @ self.terms
        spread = ((self.terms - expected) * (probabilities * self.balance[:, None]).sqrt()[:, :, None]).flatten(0, 1)
        return self.balance @ expected[:, 0], spread.T @ spread

    def least(self, start: Tensor, precision: Tensor) -> Tensor:
        """Minimise it together with a Gaussian prior about `start`, by Newton's method."""

        def total(weights: Tensor) -> Tensor:
            losses = (self.terms @ weights + self.barred).logsumexp(dim=1)
            return self.balance @ losses + (weights - start) @ precision @ (weights - start) / 2

        weights, least = start, total(start)
        for _ in range(30):
            gradient, hessian = self.derivatives(weights)
            gradient += precision @ (weights - start)
            step = torch.linalg.solve(hessian + precision, gradient)
            if gradient @ step < 1e-4:
                break
            while (tried := total(weights - step)) > least:
                step /= 2
            weights, least = weights - step, tried
        return weights
