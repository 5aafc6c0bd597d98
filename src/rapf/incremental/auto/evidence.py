"""What each task told of the blend's weights, kept so that a task whose rows are forgotten can be taken back.

A Gaussian belief about weights w with precision L is held as the [k, k + 1] matrix [L, L w], in which evidence adds up.
"""

import torch
from torch import Tensor

from rapf.incremental.auto.blend import update_weights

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


def evidence_of(first: Tensor, before: Tensor, after: Tensor, terms: Tensor, labels: Tensor) -> Tensor:
    """Return what a task's held-out terms tell by themselves. They took the belief from `before` to `after`.

    That difference holds only near the weights that it led to. If earlier tasks kept those far below what this one asks
    for, as wrong labels do, it is fitted again from the `first` belief.
    """
    alone = first + after - before
    if not _is_shrunk(weights_of(after), weights_of(alone), alone):
        return after - before
    return belief_of(*update_weights(weights_of(first), first[:, :-1], terms, labels)) - first


def discounted(evidence: Tensor, task: int, share: float, past: Tensor) -> Tensor:
    """Return the evidence without a share of one task's. It is a starting belief, and then that of each task since.

    A model of version 1 starts with the belief that its tasks led to, and has only the [tasks, k] `past` weights after
    each. If one of those tasks shrank the weights, they go back to what they were before it.
    """
    place, evidence = task - len(past) + len(evidence), evidence.clone()
    start = evidence[0]
    if place > 0:
        evidence[place] *= 1 - share
    elif task and share >= _LEAST_SHARE:
        before = past[task - 1]
        if _is_shrunk(past[task], before, start) and _is_shrunk(weights_of(start), before, start):
            evidence[0] = belief_of(before, start[:, :-1])
    return evidence


def _is_shrunk(weights: Tensor, other: Tensor, belief: Tensor) -> bool:
    """Say whether the weights give much smaller logits than the other weights."""
    precision = belief[:, :-1]
    return bool(weights @ precision @ weights < _MISLED**2 * (other @ precision @ other))
