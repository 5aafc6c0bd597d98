"""The weights of the terms: a prior that follows the number of rows, moved by the evidence of held-out rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_ROWS = [1, 4, 16, 256]  # a class
_RIVALS = 100  # the likeliest classes for a row, beyond which its loss hardly changes
_COMMON_STD = 0.3  # of a factor on all weights at once


@dataclass(frozen=True)
class Prior:
    """Of one term's weight. The means are those at 1, 4, 16 and 256 rows a class, chosen on validation rows."""

    std: float
    with_text: Sequence[float] = (0, 0, 0, 0)
    without_text: Sequence[float] = (0, 0, 0, 0)


class Blend:
    """The terms that are present, and the prior of their weights.

    Evidence is a [terms, terms + 1] array over all the `priors`: the natural parameters [L, L w] of a Gaussian
    approximation of the likelihood. In that form, tasks add up.
    """

    def __init__(self, priors: Mapping[str, Prior], present: Sequence[str], counts: Tensor, trust: float) -> None:
        self.names = [name for name in priors if name in present]
        self._places = torch.tensor([list(priors).index(name) for name in self.names])
        rows, used = float(counts.log().mean()), [priors[name] for name in self.names]
        means = [trust * np.array(p.with_text) + (1 - trust) * np.array(p.without_text) for p in used]
        mean = torch.tensor([np.interp(rows, np.log(_ROWS), each) for each in means])
        covariance = torch.tensor([p.std**2 for p in used]).diag() + _COMMON_STD**2 * torch.outer(mean, mean)
        self._precision = torch.linalg.inv(covariance)
        self._shift = self._precision @ mean

    def weights(self, evidence: Tensor) -> dict[str, float]:
        return dict(zip(self.names, torch.linalg.solve(*self._posterior(evidence)).tolist(), strict=True))

    def with_rows(self, evidence: Tensor, terms: Mapping[str, Tensor], labels: Tensor, rivals: Tensor) -> Tensor:
        """Return the evidence with that of held-out rows, each set against the classes that `rivals` marks for it."""
        precision, shift = self._posterior(evidence)
        start, labels = torch.linalg.solve(precision, shift), labels.cpu()
        stacked = torch.stack([terms[name].cpu() for name in self.names], dim=2)
        barred = torch.where(rivals.cpu(), 0, -torch.inf)
        order = (stacked @ start.float() + barred).scatter(1, labels[:, None], torch.inf)
        kept = order.topk(min(_RIVALS, order.shape[1])).indices  # the row's own class comes first
        stacked, barred = stacked.take_along_dim(kept[:, :, None], dim=1), barred.gather(1, kept)
        balance = 1 / labels.bincount()[labels]  # each class counts alike

        loss = _Loss((stacked - stacked[:, :1]).double(), barred.double(), (balance / balance.mean()).double())
        weights = loss.least(start, precision)
        gradient, hessian = loss.derivatives(weights)
        added = torch.zeros(evidence.shape)
        added[self._places[:, None], self._places] = hessian.float()
        added[self._places, -1] = (hessian @ weights - gradient).float()
        return evidence + added.to(evidence.device)

    def _posterior(self, evidence: Tensor) -> tuple[Tensor, Tensor]:
        own = evidence.cpu().double()[self._places]
        return self._precision + own[:, self._places], self._shift + own[:, -1]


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
