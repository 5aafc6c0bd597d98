"""Training steps by kernel.c, which is compiled at its first use. Without a compiler, torch takes the same steps."""

import ctypes
import os
import platform
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from rapf.errors import RapfError, reason
from rapf.files import fingerprint, publish
from rapf.incremental.identity import SOURCES_AT_IMPORT
from rapf.incremental.learner import CLIP_SCALE
from rapf.incremental.products import add_product, product
from rapf.incremental.rapf.batches import HingeBatches
from rapf.incremental.rapf.fast.stack import Stack
from rapf.terminal import log

_SOURCE = Path(__file__).with_name("kernel.c")
_FOLDER = _SOURCE.with_name("__pycache__")
_FLAGS = "-O3 -shared -fPIC -fopenmp-simd -fno-math-errno -fno-trapping-math"
_INSTRUCTIONS = {"AVX2": "-mavx2 -mfma", "AVX512": "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma"}


def kernel_for(device: torch.device, precision: str) -> ctypes.CDLL | None:
    """Return the kernel, if it can be had on this machine."""
    instructions = _INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability())
    if device.type != "cpu" or sys.platform != "linux" or not instructions or os.environ.get("RAPF_KERNEL") == "0":
        return None
    return _compiled(f"{_FLAGS} {instructions} -D{precision.upper()}")


@cache
def _compiled(flags: str) -> ctypes.CDLL | None:
    """Keep the library beside Python's own compiled files, or make it anew in each process if that is not allowed."""
    source = SOURCES_AT_IMPORT[_SOURCE]
    kept = _FOLDER / f"kernel-{fingerprint([source.decode(), flags, platform.libc_ver()])[:16]}.so"
    with suppress(OSError):
        _FOLDER.mkdir(exist_ok=True)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            path = kept if kept.exists() or os.access(_FOLDER, os.W_OK) else Path(scratch, kept.name)
            if not path.exists():
                with publish(path) as temporary:
                    command = ["cc", *flags.split(), "-o", str(temporary), "-x", "c", "-", "-lm"]
                    subprocess.run(command, input=source, capture_output=True, check=True, timeout=60)
            kernel = ctypes.CDLL(str(path))
    except (OSError, RapfError, subprocess.SubprocessError) as error:
        log.debug("Training goes without the compiled kernel: %s", reason(error))
        return None
    whole, real, array = ctypes.c_int64, ctypes.c_float, ctypes.c_void_p
    kernel.slopes.argtypes = [whole] * 4 + [real] * 2 + [array] * 7
    kernel.adam.argtypes, kernel.adam.restype = [whole] * 2 + [real] + [array] * 5, None
    return kernel


class CompiledStack(Stack):
    """One adapter on a CPU, with the cosine hinge."""

    def __init__(
        self, weights: Tensor, text: Tensor, margin: float, drawn: HingeBatches | None, kernel: ctypes.CDLL
    ) -> None:
        super().__init__(weights.float(), text, drawn)
        self._margin, self._kernel = margin, kernel
        self._copy = self._transposed[0].to(text.dtype)  # in float32, the weights themselves
        self._scratch = self._transposed.new_empty(2, len(text))

    def _step(self, lr: float, x: Tensor, labels: Tensor, shares: Tensor, pairs: Tensor | None = None) -> list[Tensor]:
        x = x[0]
        z = product(x, self._copy).contiguous()
        dots, losses = product(z, self._text.T).contiguous(), self._scratch.new_empty(1, len(x), 1)
        assert z.dtype == dots.dtype == self._text.dtype, "the kernel would read past their ends"
        pairs = labels.new_empty(0) if pairs is None else pairs
        arrays = z, dots, labels.contiguous(), shares.float().contiguous(), pairs.contiguous(), self._scratch, losses
        sizes = len(x), len(labels), z.shape[1], dots.shape[1]
        if self._kernel.slopes(*sizes, CLIP_SCALE, self._margin, *map(Tensor.data_ptr, arrays)):
            raise IndexError(f"A row or a pair is of a class beyond the {dots.shape[1]} that have text.")
        self._adam(lr, product(x.T, add_product(z, dots, self._text)).contiguous())
        return [losses]

    def _adam(self, lr: float, gradient: Tensor) -> None:
        if gradient.dtype == torch.float32:  # with nothing to convert, torch's is as quick, and uses every thread
            super()._adam(lr, gradient[None])
            return
        arrays = gradient, *self._moments, self._transposed, self._copy
        self._kernel.adam(gradient.numel(), int(self._steps.add_(1)), lr, *map(Tensor.data_ptr, arrays))
