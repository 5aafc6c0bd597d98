"""A method's parameters: the annotated fields of its class that hold plain values."""

import ast
import inspect
import sys
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from functools import cache
from typing import Any, ClassVar, get_origin

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from rapf.errors import RapfError

_adapter = cache(TypeAdapter)


class UnknownParameterError(RapfError):
    """A method was given a parameter that it does not have."""


def parameter_types(kind: type) -> dict[str, Any]:
    """Return the type of each parameter, the parents' first."""
    if "_parameter_types" not in vars(kind):  # kept on the class, with which it travels to workers that lack its module
        types: dict[str, Any] = {}
        for parent in reversed(kind.__bases__):
            if isinstance(parent, type(kind)) or not parent.__module__.startswith(("torch.", "builtins")):
                types |= parameter_types(parent)
        for name, hint in inspect.get_annotations(kind).items():
            if not name.startswith("_") and name not in ("seed", "device") and (plain := _plain_type(hint, kind)):
                types[name] = plain
        kind._parameter_types = types  # type: ignore[attr-defined]
    return dict(vars(kind)["_parameter_types"])


def _plain_type(hint: Any, kind: type) -> Any:
    """Return the type if JSON can hold its values. A tensor, a module or a function is not a parameter."""
    with suppress(NameError, PydanticUserError):  # a name that is imported only for type checkers is no plain type
        if isinstance(hint, str):
            hint = eval(hint, vars(sys.modules[kind.__module__]), dict(vars(kind)))
        if ClassVar not in (hint, get_origin(hint)):
            _adapter(hint).json_schema()
            return hint
    return None


def checked_parameters(kind: type, given: Mapping[str, object], method: str) -> dict[str, Any]:
    """Return every parameter's value. One may be given as text, as it is typed on the command line."""
    types = parameter_types(kind)
    for name in given.keys() - types.keys():
        remedy = f"Choose from: {', '.join(types)}." if types else "It has no parameters, so leave that out."
        raise UnknownParameterError(f"The method {method} has no parameter '{name}'. {remedy}")
    values = {}
    for name, hint in types.items():
        if name not in given and not hasattr(kind, name):
            raise RapfError(f"{method}.{name} has no value. Give the field a default, or --set {name}=VALUE.")
        value = given[name] if name in given else getattr(kind, name)
        is_none_by_default = value is None and getattr(kind, name, ...) is None
        values[name] = None if is_none_by_default else _checked(name, hint, deepcopy(value))
    return values


def _checked(name: str, hint: Any, value: object) -> Any:
    try:
        return _adapter(hint).validate_python(value)
    except ValidationError as error:
        with suppress(ValueError, SyntaxError):  # None, a list or a tuple, typed as in Python
            return _adapter(hint).validate_python(ast.literal_eval(value if isinstance(value, str) else ""))
        wanted = (fault["msg"].removeprefix("Input should be ").split(", unable")[0] for fault in error.errors())
        raise RapfError(f"{name} cannot be '{value}'. It should be {', or '.join(wanted)}.") from error


def parameters_of(learner: object) -> dict[str, Any]:
    """Return a learner's parameters as JSON holds them."""
    types = parameter_types(type(learner))
    return {
        name: _adapter(hint).dump_python(getattr(learner, name), mode="json", warnings=False)
        for name, hint in types.items()
    }
