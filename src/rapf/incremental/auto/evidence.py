"""What each task told of the blend's weights, kept so that a task whose rows are forgotten can be taken back.

A Gaussian belief about weights w with precision L is held as the [k, k + 1] matrix [L, L w], in which evidence adds up.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_LEAST_SHARE = 0.1  # of a task's rows: fewer cannot have misled it far
_MISLED = 0.8  # wrong labels shrink the logits, and right ones seldom take them below this share


def belief_of(weights: Tensor, precision: Tensor) -> Tensor:
    return torch.cat([precision, (precision @ weights)[:, None]], dim=1)


def weights_of(belief: Tensor) -> Tensor:
    """Return the likeliest weights, none below 0."""
    from scipy.optimize import nnls  # slow to import

    precision, pull = belief.cpu().double()[:, :-1], belief.cpu().double()[:, -1]
    root = torch.linalg.cholesky(precision)
    return belief.new_tensor(nnls(root.T.numpy(), torch.linalg.solve(root, pull).numpy())[0])


def discounted(
    belief: Tensor, evidence: Tensor, task: int, share: float, past_weights: Sequence[Tensor], was_tuned: bool
) -> tuple[Tensor, Tensor]:
    """Return the belief and the [tasks, k, k + 1] evidence without a share of one task's.

    Later tasks were fitted from where a misleading task left the weights, so they go with it, if an earlier task
    `was_tuned` on. A model of version 1 has no evidence of its first tasks, only the `past_weights` after each.
    """
    place, precision = task - (len(past_weights) - len(evidence)), belief[:, :-1]
    earlier, later = belief - evidence[max(place, 0) :].sum(dim=0), belief - evidence[place + 1 :].sum(dim=0)
    before, after = (weights_of(earlier), weights_of(later)) if place >= 0 else (past_weights[task - 1], past_weights[task])
    size_before, size_after, size_now = ((w @ precision @ w).sqrt() for w in (before, after, weights_of(belief)))
    evidence = evidence.clone()
    if was_tuned and share >= _LEAST_SHARE and size_after < _MISLED * size_before and size_now < size_before:
        evidence[max(place, 0) :] = 0
        return belief_of(before, earlier[:, :-1]), evidence
    if place >= 0:
        belief = belief - share * evidence[place]
        evidence[place] *= 1 - share
    return belief, evidence
