"""A fusion that builds on the paper's: of the fused change, it keeps only the strongest directions.

Only `fuse` is overridden, so this trains on the accelerator, as stock RAPF does.

rapf sweep --method rapf,low_rank_fusion.py:LowRank --set LowRank.rank=2,16
"""

import torch
from pydantic import PositiveInt

import rapf


class LowRank(rapf.RAPF):
    rank: PositiveInt = 16  # the annotation refuses --set rank=0

    def fuse(self, old, new):
        change = super().fuse(old, new) - old
        left, strengths, right = torch.linalg.svd(change, full_matrices=False)
        strengths[self.rank :] = 0
        return old + (left * strengths) @ right
