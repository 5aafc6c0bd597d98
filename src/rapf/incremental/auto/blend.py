"""Weights for a few terms of a score, fitted on held-out rows a task at a time."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from rapf.cache.embeddings import Floats, Integers
from rapf.incremental.rows import ranks_in_class

_FOLDS = 8
_MOST_ROWS_A_CLASS = 100
_MOST_ROWS = 4000


def held_out_folds(labels: Integers, totals: Integers, random: np.random.Generator) -> list[Integers]:
    """Return the rows of each fold: an eighth of every class, until enough rows have been held out.

    `totals` counts each class's rows, earlier ones included. A class's only row is never held out.
    """
    ranks = ranks_in_class(labels, random)
    in_turn = np.lexsort((labels, ranks))
    chosen = in_turn[(ranks[in_turn] < _MOST_ROWS_A_CLASS) & (totals[labels[in_turn]] > 1)][:_MOST_ROWS]
    folds = ranks[chosen] * _FOLDS // np.bincount(labels)[labels[chosen]]
    return [chosen[folds == fold] for fold in np.unique(folds)]


def fewer_weights(weights: Tensor, precision: Tensor, kept: list[int]) -> Tensor:
    """Return the weights with which the `kept` terms alone come closest to the whole blend."""
    best: Tensor = torch.linalg.solve(precision[kept][:, kept], precision[kept] @ weights)
    return best.clamp(min=0)


def update_weights(
    weights: Tensor, precision: Tensor, terms: Tensor, labels: Tensor, row_weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Update a Gaussian belief about [k] weights, none below 0, from held-out [rows, classes, k] terms (eq. 5).

    Each class counts alike. The loss's curvature joins the [k, k] precision, which carries these rows to later tasks.
    """
    from scipy.optimize import minimize  # slow to import, and the other methods do without it

    terms, labels, before, belief = (
        terms.cpu().double(),
        labels.cpu(),
        weights.cpu().double(),
        precision.cpu().double(),
    )
    shares = torch.ones(len(labels), dtype=torch.float64) if row_weights is None else row_weights.cpu().double()
    shares = shares / labels.bincount(shares)[labels]
    shares /= shares.mean()
    own = terms[torch.arange(len(labels)), labels]

    def objective(values: Floats) -> tuple[float, Floats]:
        tried = torch.tensor(values)
        logits, pull = terms @ tried, belief @ (tried - before)
        loss = shares @ cross_entropy(logits, labels, reduction="none") + (tried - before) @ pull / 2
        expected = (logits.softmax(dim=1)[:, None] @ terms)[:, 0]
        return float(loss), (shares @ (expected - own) + pull).numpy()

    bounds = [(0, None)] * len(weights)
    after = torch.tensor(minimize(objective, before.numpy(), jac=True, method="L-BFGS-B", bounds=bounds).x)
    chances = (terms @ after).softmax(dim=1)
    centred = terms - chances[:, None] @ terms
    curvature = (centred * (chances * shares[:, None])[:, :, None]).flatten(0, 1).T @ centred.flatten(0, 1)
    return after.to(weights), (belief + curvature).to(precision)
