"""What a sweep is asked to try: lists and ranges of values, as they are typed."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal, InvalidOperation
from typing import Any

from rapf.errors import RapfError
from rapf.experiment.request import Request, number, scenario_fields
from rapf.incremental.methods import Method, find_method
from rapf.incremental.parameters import UnknownParameterError
from rapf.incremental.protocols import protocol_options

_FORMS = "Write a list A,B,C, steps LOW:HIGH:STEP or, with --trials, a range LOW:HIGH or LOW:HIGH:log."
_MOST_STEPS = 1_000_000


@dataclass(frozen=True)
class Range:
    """Values for a search to draw from. The ends are as typed, since the method says what type they have."""

    low: str
    high: str
    log: bool


Values = list[Any] | Range


def parse_values(name: str, given: object) -> Values:
    """Read one value, several, or the text `A,B,C`, where an item may be `LOW:HIGH:STEP`, or else a range."""
    if not isinstance(given, str):
        several = list(given) if isinstance(given, Iterable) else [given]
        if not several:
            raise RapfError(f"{name} is given no value. Give one or more.")
        return [value.item() if hasattr(value, "item") else value for value in several]
    items = [item.strip() for item in re.split(r",(?![^\[(]*[\])])", given)]  # a comma in brackets divides nothing
    if not all(items):
        raise RapfError(f"{name} is given an empty value in '{given}'. {_FORMS}")
    values: list[str] = []
    for item in items:
        parsed = _parse_range(name, item) if ":" in item else [item]
        if isinstance(parsed, Range):
            if len(items) > 1:
                raise RapfError(f"{name} mixes a range with a list in '{given}'. {_FORMS}")
            return parsed
        values += parsed
    return list(dict.fromkeys(values))


def parse_list(flag: str, given: object, kind: type | None = None) -> list[Any]:
    """Read the values of an option that cannot be searched."""
    values = parse_values(flag, given)
    if isinstance(values, Range):
        raise RapfError(f"{flag} cannot be searched over a range. Give a list, such as 5,10.")
    try:
        return values if kind is None else list(dict.fromkeys(number(flag, value, kind) for value in values))
    except RapfError as error:
        wanted = "whole numbers" if kind is int else "numbers"
        raise RapfError(f"{flag} cannot be '{given}'. Give {wanted}, with commas between them.") from error


def parse_scenarios(options: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return every combination of the values of these scenario options."""
    kinds, lists = {"base": int, "increment": int, "label_noise": float}, {}
    for name, given in options.items():
        values = parse_list(f"--{name.replace('_', '-')}", given, kinds.get(name))
        if name == "tasks" and all(isinstance(size, int) for size in values):  # the sizes of one scenario
            values = [values]
        elif name in protocol_options() and len(values) > 1:
            values = ["none" if value is None else value for value in values]
        lists[name] = values
    return [scenario_fields(dict(zip(lists, values, strict=True))) for values in itertools.product(*lists.values())]


def parse_methods(given: Any) -> list[Method]:
    several = given.split(",") if isinstance(given, str) else given if isinstance(given, Iterable) else [given]
    methods = list(dict.fromkeys(find_method(each.strip() if isinstance(each, str) else each) for each in several))
    names = [method.name for method in methods]
    if not names or len(set(names)) < len(names):
        raise RapfError(f"The methods are called {names}. Give one or more, and each class a name of its own.")
    return methods


def own_params(method: Method, params: Mapping[str, Any], methods: Sequence[Method]) -> dict[str, Any]:
    """Return the parameters for one of the methods. One that is written `Method.name` is for that method alone."""
    own = {}
    for key, value in params.items():
        prefix, _, name = key.rpartition(".")
        if prefix and not any(prefix in (each.name, each.source) for each in methods):
            raise RapfError(f"{key} is for a method that is not swept. Choose from: {', '.join(map(str, methods))}.")
        if prefix and name in params:
            raise RapfError(f"{name} is given twice, once as {key}. Keep one.")
        if prefix in ("", method.name, method.source):
            own[name] = value
    return own


def _parse_range(name: str, text: str) -> Values:
    low_text, high_text, *rest = (part.strip() for part in text.split(":"))
    log = rest == ["log"]
    try:
        low, high, *steps = map(Decimal, [low_text, high_text, *([] if log else rest)])
    except InvalidOperation as error:
        raise RapfError(f"{name} cannot be '{text}': a range needs a number at each end. {_FORMS}") from error
    if len(steps) > 1 or not all(part.is_finite() for part in (low, high, *steps)):
        raise RapfError(f"{name} cannot be '{text}'. {_FORMS}")
    if low >= high:
        fault = "empty" if low == high else "reversed"
        raise RapfError(f"The range {text} of {name} is {fault}. Give a low end, then a higher one. {_FORMS}")
    if log and low <= 0:
        raise RapfError(f"The range {text} of {name} is logarithmic, so it cannot reach 0. Raise its low end.")
    if not steps:
        return Range(low_text, high_text, log)
    if steps[0] <= 0 or (high - low) / steps[0] > _MOST_STEPS:
        raise RapfError(f"The step of {name} in {text} is too small. Give a larger one, above 0.")
    return [f"{low + step * steps[0]:f}" for step in range(int((high - low) / steps[0]) + 1)]


@dataclass(frozen=True, kw_only=True)
class Grid:
    """Every combination of these, the last changing fastest."""

    common: Request  # its orders, seeds, device and validation share hold for every setting
    scenarios: Sequence[Mapping[str, Any]]  # each as `scenario_fields` has it
    methods: Sequence[Method]
    presets: Sequence[str | None] = (None,)
    params: Mapping[str, Values]

    def parts(self) -> Iterator[tuple[Request, dict[str, Values]]]:
        """Yield a request for each scenario, method and preset, with the values that its parameters take."""
        some_are_rapf = any(method.is_rapf for method in self.methods)
        for scenario, method in itertools.product(self.scenarios, self.methods):
            request = replace(self.common, method=method, **scenario)
            for preset in self.presets if method.is_rapf or not some_are_rapf else [None]:
                yield replace(request, preset=preset), own_params(method, self.params, self.methods)

    def explain(self, error: RapfError) -> RapfError:
        """Add the remedy for a parameter that only some of the methods have."""
        if len(self.methods) > 1 and isinstance(error, UnknownParameterError):
            return RapfError(f"{error} To set it for one method alone, write --set METHOD.NAME=VALUES.")
        return RapfError(str(error))

    def size(self) -> int:
        """Count the settings without making them."""
        return sum(math.prod(map(len, _lists(values_of).values())) for _, values_of in self.parts())

    def requests(self) -> Iterator[Request]:
        for request, values_of in self.parts():
            for values in itertools.product(*_lists(values_of).values()):
                yield replace(request, params=dict(zip(values_of, values, strict=True)))


def _lists(values_of: dict[str, Values]) -> dict[str, list[Any]]:
    for name, values in values_of.items():
        if isinstance(values, Range):
            raise RapfError(
                f"{name} is given a range, and a grid needs values. "
                f"Add --trials N to search it, or add a step: {values.low}:{values.high}:STEP."
            )
    return {name: values for name, values in values_of.items() if isinstance(values, list)}
