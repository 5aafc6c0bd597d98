"""Around the neighbour pairs of eq. 3 and 4: choosing the threshold, checking it, and pairs for an ablation."""

import numpy as np
import torch
from torch import Tensor

from rapf.errors import RapfError
from rapf.incremental.rapf.presets import MOST_NEIGHBOURS

_AUTO_SHARE = 0.05


def auto_threshold(text: Tensor) -> float:
    """Return the distance within which a small, fixed share of the pairs of these unit text features lie."""
    return float(np.quantile(torch.pdist(text.cpu()).numpy(), _AUTO_SHARE)) if len(text) > 1 else 0.0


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


def threshold_warning(text: Tensor, alpha: float, pairs: int, possible: int) -> str | None:
    """Say so if alpha made neighbours of none of the `possible` pairs, or of too many."""
    if possible == 0 or 0 < pairs <= MOST_NEIGHBOURS * possible:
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
