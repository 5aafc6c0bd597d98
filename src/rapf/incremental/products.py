"""Matrix products for training, by the quicker of torch's two libraries for a CPU.

torch leaves float32 to Intel's MKL, which does not use AVX-512 on AMD's CPUs. oneDNN does, in the same precision.
It compiles a kernel for each new shape, so it pays only for products that are large or are often repeated.
"""

import platform
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

_LONG_SUM = 1024


def product(a: Tensor, b: Tensor) -> Tensor:
    """Return a @ b."""
    if a.is_cpu and a.dtype == torch.bfloat16 and a.shape[-1] > _LONG_SUM:
        a = a.contiguous()  # or threads would share each sum, and their number would change its rounding
    if not _suits_onednn(a, b):
        return a @ b
    matrix = b.reshape(b.shape[-2:])
    weight = matrix.contiguous().T if matrix.stride(1) == 1 else matrix.T.contiguous()  # gaps make oneDNN very slow
    result: Tensor = torch.ops.mkldnn._linear_pointwise(a, weight, None, "none", [], "")
    return result


def add_product(total: Tensor, a: Tensor, b: Tensor, alpha: float = 1) -> Tensor:
    """Add alpha times a @ b to `total`, in place."""
    if _suits_onednn(a, b):
        return total.add_(product(a, b), alpha=alpha)
    if total.ndim == 3:
        return total.baddbmm_(a, b.expand(len(a), -1, -1), alpha=alpha)
    return total.addmm_(a, b, alpha=alpha)


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    if not (_is_amd_with_avx512() and a.is_cpu and a.dtype == b.dtype == torch.float32):
        return False
    needs_gradient = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    is_by_one_matrix = a.ndim >= b.ndim >= 2 and b.shape[:-2].numel() == 1
    return is_by_one_matrix and not needs_gradient and a.numel() > 0 and b.numel() > 0


@cache
def _is_amd_with_avx512() -> bool:
    if not torch.backends.mkldnn.is_available() or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    if not hasattr(torch.ops.mkldnn, "_linear_pointwise"):  # it is private, so a later torch may drop it
        return False
    linux = Path("/proc/cpuinfo")
    return "AuthenticAMD" in (linux.read_text() if linux.exists() else platform.processor())
