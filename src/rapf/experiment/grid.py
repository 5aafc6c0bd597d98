"""What a sweep is asked to try: lists and ranges of values, as they are typed."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal, InvalidOperation
from typing import TypeVar

from rapf.errors import RapfError
from rapf.experiment.request import Request

T = TypeVar("T")

_FORMS = "Write a list A,B,C, steps LOW:HIGH:STEP or, with --trials, a range LOW:HIGH or LOW:HIGH:log."
_MOST_STEPS = 1_000_000


@dataclass(frozen=True)
class Range:
    """Values for a search to draw from. The ends are as typed, since the method says what type they have."""

    low: str
    high: str
    log: bool


Values = list[str] | Range


def parse_values(name: str, text: str) -> Values:
    """Read `A,B,C`, where an item may be `LOW:HIGH:STEP`, or else a range."""
    items = [item.strip() for item in text.split(",")]
    if not all(items):
        raise RapfError(f"{name} is given an empty value in '{text}'. {_FORMS}")
    values = []
    for item in items:
        parsed = _parse_range(name, item) if ":" in item else [item]
        if isinstance(parsed, Range):
            if len(items) > 1:
                raise RapfError(f"{name} mixes a range with a list in '{text}'. {_FORMS}")
            return parsed
        values += parsed
    return list(dict.fromkeys(values))


def parse_list(flag: str, text: str, kind: Callable[[str], T]) -> list[T]:
    """Read the values of an option that cannot be searched."""
    values = parse_values(flag, text)
    if isinstance(values, Range):
        raise RapfError(f"{flag} cannot be searched over a range. Give a list, such as 5,10.")
    try:
        return list(dict.fromkeys(map(kind, values)))
    except ValueError as error:
        wanted = "whole numbers" if kind is int else "numbers"
        raise RapfError(f"{flag} cannot be '{text}'. Give {wanted}, with commas between them.") from error


def _parse_range(name: str, text: str) -> Values:
    low_text, high_text, *rest = (part.strip() for part in text.split(":"))
    log = rest == ["log"]
    try:
        low, high, *steps = map(Decimal, [low_text, high_text, *([] if log else rest)])
    except InvalidOperation as error:
        raise RapfError(f"{name} cannot be '{text}': a range needs a number at each end. {_FORMS}") from error
    if len(steps) > 1 or not all(number.is_finite() for number in (low, high, *steps)):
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
    return [f"{low + number * steps[0]:f}" for number in range(int((high - low) / steps[0]) + 1)]


@dataclass(frozen=True, kw_only=True)
class Grid:
    """Every combination of these, the last changing fastest. A parameter `method.name` is for that method alone."""

    common: Request  # its orders, seeds, device and validation share hold for every setting
    bases: Sequence[int | None] = (None,)
    increments: Sequence[int | None] = (None,)
    label_noises: Sequence[float] = (0.0,)
    methods: Sequence[str] = ("rapf",)
    presets: Sequence[str | None] = (None,)
    params: Mapping[str, Values]

    def __post_init__(self) -> None:
        for name in self.params:
            method, dot, plain = name.rpartition(".")
            if dot and method not in self.methods:
                raise RapfError(f"{name} is for a method that is not swept. Choose from: {', '.join(self.methods)}.")
            if dot and plain in self.params:
                raise RapfError(f"{plain} is given twice, once as {name}. Keep one.")

    def spaces(self) -> Iterator[tuple[Request, dict[str, Values]]]:
        """Yield a request for each scenario, noise, method and preset, with the values that its parameters take."""
        for base, increment, noise, method in itertools.product(
            self.bases, self.increments, self.label_noises, self.methods
        ):
            own = {name.removeprefix(f"{method}."): values for name, values in self.params.items()}
            request = replace(self.common, base=base, increment=increment, label_noise=noise, method=method)
            for preset in self.presets if method == "rapf" or "rapf" not in self.methods else [None]:
                yield replace(request, preset=preset), {name: own[name] for name in own if "." not in name}

    def explain(self, error: RapfError) -> RapfError:
        """Add the remedy for a parameter that only some of the methods have."""
        if len(self.methods) > 1 and "has no parameter" in str(error):
            return RapfError(f"{error} To set it for one method alone, write --set METHOD.NAME=VALUES.")
        return RapfError(str(error))

    def size(self) -> int:
        """Count the settings without making them."""
        return sum(math.prod(map(len, _lists(space).values())) for _, space in self.spaces())

    def requests(self) -> Iterator[Request]:
        for request, space in self.spaces():
            for values in itertools.product(*_lists(space).values()):
                yield replace(request, params=dict(zip(space, values, strict=True)))


def _lists(space: dict[str, Values]) -> dict[str, list[str]]:
    for name, values in space.items():
        if isinstance(values, Range):
            raise RapfError(
                f"{name} is given a range, and a grid needs values. "
                f"Add --trials N to search it, or add a step: {values.low}:{values.high}:STEP."
            )
    return {name: values for name, values in space.items() if isinstance(values, list)}
