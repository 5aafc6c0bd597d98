"""Which device to compute on, in what precision, on how many threads, and by which matrix product."""

import platform
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rapf.errors import RapfError, reason
from rapf.terminal import log

Item = TypeVar("Item")
Value = TypeVar("Value")

_FACTORISATIONS = {torch.linalg.cholesky, torch.linalg.cholesky_ex, torch.linalg.qr, torch.linalg.eigh}


def pick_device(name: str, *, prefer_mps: bool = False) -> torch.device:
    """Return the named device if this machine has it. `auto` is CUDA where there is a GPU that torch can use."""
    if name == "cpu":  # asking after GPUs starts CUDA, which a forked process cannot do
        return torch.device(name)
    gpus, mps = gpu_faults(), torch.backends.mps.is_available()
    usable = [f"cuda:{index}" for index, fault in enumerate(gpus) if not fault]
    faults = {f"cuda:{index}": fault for index, fault in enumerate(gpus) if fault}
    if name in ("auto", "cuda") and usable:
        return torch.device(usable[0] if gpus[0] else "cuda")
    if name == "auto":
        if faults:
            _warn_once(f"The CPU is used, since torch cannot use the GPU: {gpus[0]}")
        return torch.device("mps" if mps and prefer_mps else "cpu")
    if fault := faults.get("cuda:0" if name == "cuda" else name):
        raise RapfError(f"torch cannot use the device '{name}': {fault} Or give --device cpu.")
    present = ["cpu", *(["cuda", *usable] if usable else []), *(["mps"] if mps else [])]
    if name not in present:
        raise RapfError(f"This machine has no device '{name}'. Set --device to one of: auto, {', '.join(present)}.")
    return torch.device(name)


def gpu_faults() -> list[str | None]:
    """Return, for each visible GPU, why torch cannot use it and the remedy, or None. It takes no memory on any."""
    return [_gpu_fault(index) for index in range(torch.cuda.device_count())]


def _gpu_fault(index: int) -> str | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # torch's own, of the same faults
            major, minor = torch.cuda.get_device_capability(index)
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        return f"CUDA does not start ({reason(error)}). Update the driver, or install a build of torch for it."
    # A compiled kernel (sm) runs on later cards of its major version, and PTX (compute) on all later ones.
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))  # ROCm has neither
    fits = [(int(a), int(b)) <= (major, minor) and (kind == "compute" or int(a) == major) for kind, a, b in builds]
    if fits and not any(fits):
        return (
            f"torch {torch.__version__} has no kernels for its compute capability, {major}.{minor}. "
            "Install a build of torch that has."
        )
    return None


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def has_bfloat16(device: torch.device) -> bool:
    """Say whether the device has bfloat16 instructions. Emulated, bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.cpu._is_avx512_bf16_supported()  # all that an older torch offers


def has_int8(device: torch.device) -> bool:
    """Say whether oneDNN multiplies 8-bit integers here, which on x86 is quicker than float32."""
    is_x86 = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return is_x86 and torch.backends.mkldnn.is_available() and hasattr(torch.ops.onednn, "qlinear_pointwise")


def check_precision(precision: str, device: torch.device, *, to_train: bool = True) -> torch.dtype:
    """Return the dtype of that name, if the device computes in it."""
    native = {"float32": True, "bfloat16": has_bfloat16(device), "float16": device.type == "cuda"}
    native["int8"] = not to_train and has_int8(device)
    if not native.get(precision):
        choices = ", ".join(name for name, present in native.items() if present)
        raise RapfError(f"The device '{device}' does not compute in '{precision}'. Choose from: auto, {choices}.")
    dtype: torch.dtype = getattr(torch, precision)
    return dtype


def cpu_fallback(device: torch.device) -> AbstractContextManager[Any]:
    """Within this, the CPU does the factorisations for a device such as MPS, and whatever else that lacks.

    PYTORCH_ENABLE_MPS_FALLBACK would come too late for a program that has imported torch before rapf.
    """
    return nullcontext() if device.type in ("cpu", "cuda") else _CpuFallback(device)


class _CpuFallback(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function.__name__.endswith("_") or "out" in kwargs:  # on the CPU it would change only a copy
            return function(*args, **kwargs)
        if function not in _FACTORISATIONS:
            with suppress(NotImplementedError):
                return function(*args, **kwargs)
        if function in _FACTORISATIONS and all(getattr(given, "is_cpu", True) for given in [*args, *kwargs.values()]):
            return function(*args, **kwargs)  # so the result stays on the CPU too
        options = {name: _moved(value, "cpu") for name, value in kwargs.items()}
        return _moved(function(*_moved(args, "cpu"), **options), self._device)


def _moved(value: Any, device: torch.device | str) -> Any:
    if isinstance(value, list | tuple):
        return type(value)([_moved(item, device) for item in value])
    return value.to(device) if isinstance(value, torch.Tensor) else value


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Move a tensor to the device, unless it is in float64 and the device, like MPS, has none."""
    return tensor if tensor.dtype == torch.float64 and device.type != "cuda" else tensor.to(device)


def empty_rows(count: int, like: Tensor) -> Tensor:
    """Return room for so many rows like this one. NumPy asks for huge pages, which are twice as quick to fill."""
    if not like.is_cpu or like.dtype != torch.float32:
        return like.new_empty(count, len(like))
    return torch.from_numpy(np.empty((count, len(like)), np.float32))


def eigh(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a symmetric matrix's eigenvalues and vectors. Given rows of zeros, float32 often fails, or gives NaN."""
    with suppress(torch.linalg.LinAlgError):  # type: ignore[attr-defined]
        values, vectors = torch.linalg.eigh(matrix)
        if values.isfinite().all() and vectors.isfinite().all():
            return values, vectors
    values, vectors = torch.linalg.eigh(matrix.cpu().double())
    return values.to(matrix.dtype).to(matrix.device), vectors.to(matrix.dtype).to(matrix.device)


@contextmanager
def one_thread() -> Iterator[None]:
    """Compute on one thread. Factorisations and long sums round differently with each number of threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def limited_threads(threads: int) -> Iterator[None]:
    """Compute on at most so many threads: torch, and NumPy and SciPy too."""
    before = torch.get_num_threads()
    torch.set_num_threads(min(threads, before))
    try:
        with threadpool_limits(min(threads, before), user_api="blas"):
            yield
    finally:
        torch.set_num_threads(before)


def map_on_threads(
    work: Callable[[Item], Value], items: Sequence[Item], device: torch.device, threads: int = 0
) -> list[Value]:
    """Give each of the CPU's threads whole items, which keeps them busier than a part of every small operation."""
    threads = min(threads or torch.get_num_threads(), len(items))
    if threads < 2 or device.type != "cpu":
        with one_thread():
            return [work(item) for item in items]
    with one_thread(), ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        return list(pool.map(work, items))


def by_blocks(work: Callable[[torch.Tensor], torch.Tensor], rows: torch.Tensor) -> torch.Tensor:
    """Work on blocks of rows and join the results, which then round alike on any number of threads."""
    return torch.cat(map_on_threads(work, rows.split(512), rows.device))


_LONG_SUM = 1024


def product(a: Tensor, b: Tensor) -> Tensor:
    """Return a @ b: by oneDNN where that is quicker, which is on AMD's processors with AVX-512."""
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
