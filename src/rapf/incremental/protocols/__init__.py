"""Protocols that give a learner only some of the training rows. Test rows stay whole.

A new one is a file in this folder with a subclass of Protocol. Its fields become options of `run`, `sweep` and
`ablate`, keywords in Python, and keys of an experiment file.
"""

import pkgutil
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import import_module
from typing import Any, ClassVar

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.fields import FieldInfo

from rapf.cache.embeddings import Integers
from rapf.errors import RapfError
from rapf.incremental.scenario import Scenario


class Protocol(BaseModel):
    """A field's `title` stands for its value in the help, and its `description` is the help. `str` gives a heading."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)
    sets_base_apart: ClassVar[bool] = True  # if not, B10 Inc10 is the scenario B0 Inc10

    def rows_kept(self, counts: Integers, scenario: Scenario) -> Integers:
        """Return how many of each class's `counts` training rows are kept. Only the scenario may decide."""
        raise NotImplementedError

    def class_groups(self, kept: Integers) -> dict[str, Integers]:
        """Name sets of classes whose final accuracy is reported."""
        return {}


@cache
def _kinds() -> list[type[Protocol]]:
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    return Protocol.__subclasses__()


def protocol_options() -> dict[str, FieldInfo]:
    return {name: field for kind in _kinds() for name, field in kind.model_fields.items()}


def protocols_of(options: Mapping[str, Any]) -> tuple[Protocol, ...]:
    """Return the protocols that these options ask for. None leaves an option out.

    `none`, in a list of values, switches a protocol off, whatever its other options are.
    """
    found = []
    for kind in _kinds():
        if any(options.get(name) == "none" and field.is_required() for name, field in kind.model_fields.items()):
            continue
        if given := {name: options[name] for name in kind.model_fields if options.get(name) not in (None, "none")}:
            try:
                found.append(kind(**given))
            except ValidationError as error:
                fault = error.errors()[0]
                name, wanted = fault["loc"][0], fault["msg"].removeprefix("Input should be ").split(", unable")[0]
                if fault["type"] == "missing":
                    raise RapfError(f"--{next(iter(given))} goes with --{name}. Give that too.") from error
                raise RapfError(f"--{name} cannot be '{fault['input']}'. It should be {wanted}.") from error
    return tuple(found)


def rows_kept(protocols: Iterable[Protocol], counts: Integers, scenario: Scenario) -> Integers:
    """Return how many of each class's training rows all these protocols keep."""
    kept: Integers = np.min([counts, *(protocol.rows_kept(counts, scenario) for protocol in protocols)], axis=0)
    return kept


def options_of(protocols: Iterable[Protocol]) -> dict[str, Any]:
    return {name: value for protocol in protocols for name, value in protocol.model_dump().items()}
