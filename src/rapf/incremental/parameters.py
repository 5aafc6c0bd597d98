"""A method's parameters: the annotated fields of its class that hold plain values."""

import ast
import inspect
import sys
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import MISSING
from functools import cache
from typing import Any, ClassVar, get_origin

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from rapf.errors import RapfError, nearest

_adapter = cache(TypeAdapter)
# `Learner`'s own fields, which are no parameters even if a subclass annotates them.
_RESERVED = {"seed", "device", "merges", "keeps_rows", "uses_text", "logit_scale", "version"}
_RESERVED |= {"is_reference", "machine_parameters", "stored_arrays", "presets"}


class UnknownParameterError(RapfError):
    """A method was given a parameter that it does not have."""


def parameter_types(kind: type) -> dict[str, Any]:
    """Return the type of each parameter, the parents' first."""
    if "_parameter_types" not in vars(kind):  # kept on the class, with which it travels to workers that lack its module
        types: dict[str, Any] = {}
        for parent in reversed(kind.__mro__):
            if parent.__module__.startswith("torch."):  # nn.Module annotates fields of its own
                continue
            for name, hint in inspect.get_annotations(parent).items():
                if not name.startswith("_") and name not in _RESERVED and (plain := _plain_type(hint, parent)):
                    types[name] = plain
        kind._parameter_types = types  # type: ignore[attr-defined]
    return dict(vars(kind)["_parameter_types"])


def _plain_type(hint: Any, kind: type) -> Any:
    """Return the type if JSON can hold its values. A tensor, a module or a function is not a parameter."""
    with suppress(NameError, PydanticUserError):  # a name that is imported only for type checkers is no plain type
        if isinstance(hint, str):
            hint = eval(hint, getattr(sys.modules.get(kind.__module__), "__dict__", {}), dict(vars(kind)))
        if ClassVar not in (hint, get_origin(hint)):
            _adapter(hint).json_schema()
            return hint
    return None


def checked_parameters(kind: type, given: Mapping[str, object], method: str) -> dict[str, Any]:
    """Return every parameter's value. One may be given as text, as it is typed on the command line."""
    types = parameter_types(kind)
    for name in given.keys() - types.keys():
        remedy = f"Choose from: {', '.join(types)}." if types else "It has no parameters, so leave that out."
        if name not in _RESERVED and isinstance(getattr(kind, name, None), int | float | str):
            remedy = f"Annotate the field to make it one: `{name}: {type(getattr(kind, name)).__name__} = ...`."
        raise UnknownParameterError(f"The method {method} has no parameter '{name}'.{nearest(name, types)} {remedy}")
    values = {}
    for name, hint in types.items():
        default = _default(kind, name)
        if (value := given.get(name, default)) is MISSING:
            raise RapfError(f"{method}.{name} has no value. Give the field a default, or --set {name}=VALUE.")
        values[name] = None if value is None and default is None else _checked(name, hint, deepcopy(value))
    return values


def _default(kind: type, name: str) -> Any:
    factory = getattr(getattr(kind, "__dataclass_fields__", {}).get(name), "default_factory", None)
    return getattr(kind, name, factory() if callable(factory) else MISSING)


def _checked(name: str, hint: Any, value: object) -> Any:
    try:
        return _adapter(hint).validate_python(value)
    except ValidationError as error:
        with suppress(ValueError, SyntaxError):  # None, a list or a tuple, typed as in Python
            return _adapter(hint).validate_python(ast.literal_eval(value if isinstance(value, str) else ""))
        with suppress(ValueError):  # or as in JSON, which is how reports print them
            return _adapter(hint).validate_json(str(value))
        wanted = (fault["msg"].removeprefix("Input should be ").split(", unable")[0] for fault in error.errors())
        raise RapfError(f"{name} cannot be '{value}'. It should be {', or '.join(wanted)}.") from error


def parameters_of(learner: object) -> dict[str, Any]:
    """Return a learner's parameters as JSON holds them."""
    types = parameter_types(type(learner))
    return {
        name: _adapter(hint).dump_python(getattr(learner, name), mode="json", warnings=False)
        for name, hint in types.items()
    }
