"""Small C files, compiled at their first use. Each does in one pass over memory what torch would do in several."""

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

from rapf.errors import RapfError, reason
from rapf.files import fingerprint, publish
from rapf.terminal import log

WHOLE, REAL, ARRAY = ctypes.c_int64, ctypes.c_float, ctypes.c_void_p  # the types of a kernel's arguments

_FOLDER = Path(__file__).with_name("__pycache__")
_SHARED = Path(__file__).with_name("kernels.h").read_text()
_FLAGS = "-O3 -shared -fPIC -fopenmp-simd -fno-math-errno -fno-trapping-math"
_INSTRUCTIONS = {"AVX2": "-mavx2 -mfma", "AVX512": "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma"}


def compiled(source: str, flags: str = "") -> ctypes.CDLL | None:
    """Return the library of this code, which follows kernels.h. None means that torch must do its work."""
    instructions = _INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability())
    if sys.platform != "linux" or not instructions or os.environ.get("RAPF_KERNEL") == "0":
        return None
    return _compiled(_SHARED + source, f"{_FLAGS} {instructions} {flags}")


@cache
def _compiled(source: str, flags: str) -> ctypes.CDLL | None:
    """Keep the library beside Python's own compiled files, or make it anew in each process if that is not allowed."""
    kept = _FOLDER / f"kernel-{fingerprint([source, flags, platform.libc_ver()])[:16]}.so"
    with suppress(OSError):
        _FOLDER.mkdir(exist_ok=True)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            path = kept if kept.exists() or os.access(_FOLDER, os.W_OK) else Path(scratch, kept.name)
            if not path.exists():
                with publish(path) as temporary:
                    command = ["cc", *flags.split(), "-o", str(temporary), "-x", "c", "-", "-lm"]
                    subprocess.run(command, input=source.encode(), capture_output=True, check=True, timeout=60)
            return ctypes.CDLL(str(path))
    except (OSError, RapfError, subprocess.SubprocessError) as error:
        log.debug("The work goes without its compiled kernel: %s", reason(error))
        return None
