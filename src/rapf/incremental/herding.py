"""Choosing a class's exemplars, as iCaRL does."""

import torch
from torch import Tensor


def herd(rows: Tensor, count: int) -> Tensor:
    """Choose up to `count` of a class's rows, each so that the mean of those chosen comes closest to the class's."""
    if len(rows) <= count:
        return rows
    centred = rows - rows.mean(dim=0)
    lengths, total, chosen = centred.square().sum(dim=1), torch.zeros_like(rows[0]), []
    for _ in range(count):
        chosen.append(best := int((lengths + 2 * centred @ total).argmin()))
        lengths[best] = torch.inf
        total += centred[best]
    return rows[chosen]
