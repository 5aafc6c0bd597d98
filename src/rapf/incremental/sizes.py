"""How much memory a learner's state takes."""

from collections import deque
from collections.abc import Mapping
from logging import Logger
from types import ModuleType

import numpy as np
from torch import Tensor


def array_bytes(state: object) -> int:
    """Count the bytes of the tensors and arrays in containers, modules and other objects, each array once."""
    total, seen, waiting = 0, set(), [state]
    while waiting:
        value = waiting.pop()
        if id(value) in seen or isinstance(value, type | ModuleType | Logger):
            continue
        seen.add(id(value))
        if isinstance(value, Tensor | np.ndarray):
            total += value.nbytes
        elif isinstance(value, Mapping):
            waiting += value.values()
        elif isinstance(value, list | tuple | set | frozenset | deque):
            waiting += value
        else:
            waiting += getattr(value, "__dict__", {}).values()
    return total
