"""Which old classes a new class is likely to be confused with."""

import numpy as np
import torch
from torch import Tensor

_AUTO_SHARE = 0.05
_MOST_NEIGHBOURS = 0.25  # beyond this share of all pairs, "neighbour" no longer singles anything out


def neighbour_pairs(old_text: Tensor, new_text: Tensor, alpha: float) -> Tensor:
    """Return the [P, 2] (old, new) indices of classes whose unit text features lie within alpha (eq. 3, 4)."""
    return (torch.cdist(old_text, new_text) < alpha).nonzero()


def auto_threshold(text: Tensor) -> float:
    """Return the distance within which a small, fixed share of the pairs of these unit text features lie."""
    return float(np.quantile(torch.pdist(text.cpu()).numpy(), _AUTO_SHARE)) if len(text) > 1 else 0.0


def random_pairs(old_classes: int, new_classes: int, count: int, random: np.random.Generator) -> Tensor:
    """Return `count` different (old, new) indices, chosen at random."""
    chosen = random.choice(old_classes * new_classes, count, replace=False)
    return torch.as_tensor(np.stack(np.divmod(chosen, new_classes), axis=1))


def threshold_warning(text: Tensor, alpha: float, pairs: int, possible: int) -> str | None:
    """Say so if alpha made neighbours of none of the `possible` pairs, or of too many."""
    if possible == 0 or 0 < pairs <= _MOST_NEIGHBOURS * possible:
        return None
    low, high = np.quantile(torch.pdist(text.cpu()).numpy(), [0.03, 0.15])
    found = (
        f"{pairs / possible:.0%} of (old, new) pairs are neighbours, so the hinge singles out nothing"
        if pairs
        else "no (old, new) pair is a neighbour, so the hinge is never used"
    )
    return (
        f"The threshold alpha={alpha:g} does not fit these text features: {found}. "
        f"An alpha from {low:.2f} to {high:.2f} takes 3% to 15% of the pairs, and alpha=auto picks one."
    )
