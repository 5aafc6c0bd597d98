"""Parameter fusion: keep what a task changed much, and pull back what it changed little."""

import torch
from torch import Tensor


def plain_fusion(old: Tensor, new: Tensor, bias: float) -> Tensor:
    """Mix two matrices entry by entry. The more an entry moved, the more of the new value it keeps."""
    moved = (new - old).abs()
    keep = (moved / moved.max().clamp(min=torch.finfo(moved.dtype).tiny) + bias).clamp(max=1)
    return (1 - keep) * old + keep * new


def svd_fusion(old: Tensor, new: Tensor, bias: float) -> Tensor:
    """Mix in the basis of the old matrix's left singular vectors (eq. 7 to 11)."""
    basis = torch.linalg.svd(old, full_matrices=True).U
    fused: Tensor = basis @ plain_fusion(basis.T @ old, basis.T @ new, bias)
    return fused
