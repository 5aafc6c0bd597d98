"""Parameter fusion: keep what a task changed much, and pull back what it changed little."""

import torch
from torch import Tensor

from rapf.devices import one_thread


def plain_fusion(old: Tensor, new: Tensor, bias: float) -> Tensor:
    """Mix two matrices entry by entry. The more an entry moved, the more of the new value it keeps."""
    moved = (new - old).abs()
    keep = (moved / moved.max().clamp(min=torch.finfo(moved.dtype).tiny) + bias).clamp(max=1)
    return (1 - keep) * old + keep * new


@one_thread()
def left_singular_vectors(matrix: Tensor) -> Tensor:
    """Return the full square U of the matrix's SVD (eq. 7)."""
    basis: Tensor = torch.linalg.svd(matrix, full_matrices=True).U
    return basis


def svd_fusion(old: Tensor, new: Tensor, bias: float, basis: Tensor | None = None) -> Tensor:
    """Mix in the basis of the old matrix's left singular vectors (eq. 8 to 11), which may be known already."""
    basis = left_singular_vectors(old) if basis is None else basis
    return basis @ plain_fusion(basis.T @ old, basis.T @ new, bias)
