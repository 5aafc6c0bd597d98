"""A learner's state as arrays and a JSON layout, and back.

A built-in method needs no layout. A user's may keep any attributes, and the layout says how the arrays make them up.
Rebuilding imports nothing. A layout can name only torch's modules, optimisers and distributions, and the classes and
functions of the method that the user has passed again.
"""

import inspect
import math
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from enum import Enum
from logging import Logger
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rapf.devices import to_device
from rapf.errors import RapfError

_SEQUENCES = list, tuple, set, frozenset, deque, torch.Size
_MAPPINGS = dict, OrderedDict, defaultdict, Counter
_BY_BARE_NAME = {kind.__name__: kind for kind in (*_SEQUENCES, *_MAPPINGS, int, float)}
_TORCH_PARTS = "torch.nn.", "torch.optim.", "torch.distributions."
_TORCH_OBJECTS = (
    nn.Module,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.distributions.Distribution,
)


class Saved(NamedTuple):
    arrays: dict[str, NDArray[Any]]  # by their place in the state, such as `means` or `head._parameters.weight`
    layout: dict[str, Any] | None  # a node for each attribute. None: each array is the tensor of its name


def flatten(state: Mapping[str, Any], own: Mapping[str, Any]) -> Saved:
    """Return a copy of the state. `own` holds the method's own classes and functions, by name."""
    flattener = _Flattener(own)
    return Saved(flattener.arrays, {name: flattener.node(value, name) for name, value in state.items()})


def rebuild(saved: Saved, own: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """Return the state, with its tensors on the device. It shares no memory with `saved`."""
    if saved.layout is None:
        return {name: to_device(torch.tensor(array), device) for name, array in saved.arrays.items()}
    rebuilder = _Rebuilder(saved.arrays, own, device)
    return {name: rebuilder.value(node) for name, node in saved.layout.items()}


def _named(name: str, own: Mapping[str, Any]) -> Any:
    """Return the class or function of that name, if a layout may name it."""
    if found := own.get(name) or _BY_BARE_NAME.get(name):
        return found
    module, _, bare = name.rpartition(".")
    found = vars(sys.modules[module]).get(bare) if module.startswith(_TORCH_PARTS) and module in sys.modules else None
    is_object = isinstance(found, type) and issubclass(found, _TORCH_OBJECTS)
    is_function = module == "torch.nn.functional" and inspect.isroutine(found) and not bare.startswith("_")
    return found if is_object or is_function else None


class _Flattener:
    """A node is a plain value, or a dictionary that says what stood at a place."""

    def __init__(self, own: Mapping[str, Any]) -> None:
        self.arrays: dict[str, NDArray[Any]] = {}
        self._own = own
        self._seen: dict[int, tuple[str, Any]] = {}  # by id: an object's place, and the object, lest its id be reused

    def node(self, value: Any, place: str) -> Any:
        if type(value) is float and not math.isfinite(value):  # JSON has no such number
            return {"is": "float", "place": place, "text": str(value)}
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) in self._seen:  # an optimiser, for one, holds its module's parameters
            return {"is": "same", "place": self._seen[id(value)][0]}
        self._seen[id(value)] = place, value
        return {"place": place, **self._describe(value, place)}

    def _describe(self, value: Any, place: str) -> dict[str, Any]:
        if isinstance(value, Tensor):
            self.arrays[place] = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True).copy()
            kind = "parameter" if isinstance(value, nn.Parameter) else "tensor"
            return {"is": kind, "dtype": str(value.dtype), "trained": value.requires_grad and value.is_leaf}
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            self.arrays[place] = np.array(value, order="C")
            return {"is": "array" if isinstance(value, np.ndarray) else "number"}
        if isinstance(value, torch.dtype | torch.device):
            return {"is": type(value).__name__, "dtype": str(value)}
        if isinstance(value, np.random.Generator):
            return {"is": "generator", "state": value.bit_generator.state}
        if isinstance(value, torch.Generator):
            self.arrays[place] = value.get_state().numpy()
            return {"is": "torch generator", "device": value.device.type}
        if isinstance(value, Enum):
            return {"is": "member", "type": self._name(type(value), place), "member": value.name}
        if hasattr(value, "__qualname__"):
            return {"is": "code", "type": self._name(value, place)}

        found: dict[str, Any] = {"is": "object", "type": self._name(type(value), place)}
        if isinstance(value, _SEQUENCES):
            found["items"] = [self.node(item, f"{place}.{number}") for number, item in enumerate(value)]
        elif isinstance(value, dict):
            found["pairs"] = [self._pair(key, item, place, number) for number, (key, item) in enumerate(value.items())]
        else:
            slots = getattr(value, "__slots__", ())
            attributes = {name: getattr(value, name) for name in slots} or value.__getstate__() or {}
            found["attributes"] = {name: self.node(item, f"{place}.{name}") for name, item in attributes.items()}
        for option in "maxlen", "default_factory":
            if isinstance(value, deque | defaultdict) and hasattr(value, option):
                found[option] = self.node(getattr(value, option), f"{place}:{option}")
        return found

    def _pair(self, key: Any, item: Any, place: str, number: int) -> list[Any]:
        label = key if isinstance(key, str) and key.isidentifier() else number
        return [self.node(key, f"{place}.{label}:key"), self.node(item, f"{place}.{label}")]

    def _name(self, code: Any, place: str) -> str:
        names = code.__qualname__, f"{code.__module__}.{code.__name__}", f"torch.nn.functional.{code.__name__}"
        for name in names:
            if _named(name, self._own) is code:
                return str(name)
        raise RapfError(
            f"The learner cannot be saved: self.{place} is a {code.__name__}. Keep tensors, arrays, modules, plain "
            "values and your own classes, or make it a functools.cached_property, which is not saved."
        )


class _Rebuilder:
    def __init__(self, arrays: Mapping[str, NDArray[Any]], own: Mapping[str, Any], device: torch.device) -> None:
        self._arrays, self._own, self._device = arrays, own, device
        self._made: dict[str, Any] = {}  # by place

    def value(self, node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if node["is"] != "same":
            self._made[node["place"]] = self._make(node)
        return self._made[node["place"]]

    def _make(self, node: dict[str, Any]) -> Any:
        match node["is"]:
            case "tensor" | "parameter":
                tensor = to_device(torch.tensor(self._arrays[node["place"]]).to(_dtype(node)), self._device)
                trained = node["trained"]
                return nn.Parameter(tensor, trained) if node["is"] == "parameter" else tensor.requires_grad_(trained)
            case "array":
                return self._arrays[node["place"]].copy()
            case "number":
                return self._arrays[node["place"]][()]
            case "float":
                return float(node["text"])
            case "torch generator":
                return torch.Generator(node["device"]).set_state(torch.tensor(self._arrays[node["place"]]))
            case "dtype":
                return _dtype(node)
            case "device":
                return self._device
            case "generator":
                generator = np.random.default_rng()
                generator.bit_generator.state = node["state"]
                return generator
        if (code := _named(node["type"], self._own)) is None:
            raise RapfError(
                f"The model holds a {node['type'][:200]}, which is no part of its method. "
                "Give the class as it was when it made the model."
            )
        if node["is"] == "object":
            return self._object(code, node)
        return code[node["member"]] if node["is"] == "member" else code

    def _object(self, kind: Any, node: dict[str, Any]) -> Any:
        if issubclass(kind, _SEQUENCES):
            items = [self.value(item) for item in node["items"]]
            return deque(items, node["maxlen"]) if kind is deque else getattr(kind, "_make", kind)(items)
        made = self._made[node["place"]] = dict.__new__(kind) if issubclass(kind, dict) else object.__new__(kind)
        if isinstance(made, dict):
            for key, item in node["pairs"]:
                key = self.value(key)
                made[key] = self.value(item)
            if isinstance(made, defaultdict):
                made.default_factory = self.value(node["default_factory"])
        else:
            attributes = {name: self.value(item) for name, item in node["attributes"].items()}
            if hasattr(made, "__setstate__") and not getattr(kind, "__slots__", ()):
                made.__setstate__(attributes)
            else:
                for name, item in attributes.items():
                    object.__setattr__(made, name, item)
        return made


def _dtype(node: dict[str, Any]) -> torch.dtype:
    return {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}[node["dtype"]]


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
