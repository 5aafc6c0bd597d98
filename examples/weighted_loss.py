"""A loss that replaces RAPF's own: replayed rows weigh more than real ones in the cross-entropy.

rapf sweep --method weighted_loss.py:Weighted --set replay_weight=1,4
"""

import torch
from torch.nn.functional import cross_entropy

import rapf


class Weighted(rapf.RAPF):
    replay_weight: float = 4.0  # at 1, this is stock RAPF

    def loss(self, batch):
        by_row = cross_entropy(self.scores(batch.x), batch.y, reduction="none")
        weights = torch.where(batch.replayed, self.replay_weight, 1.0)
        loss = (weights * by_row).sum() / weights.sum()
        if len(batch.hinge_x):  # the task has neighbour pairs
            loss = loss + self.hinge_loss(batch)
        return loss
