"""Which classes arrive when."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml

from rapf.errors import RapfError, reason, some
from rapf.files import read_text


@dataclass(frozen=True)
class Scenario:
    """The field's "B50 Inc10": `base` classes first, then `increment` a task. A base of 0 means no larger start."""

    base: int
    increment: int
    order: tuple[int, ...]

    def __post_init__(self) -> None:
        classes = len(self.order)
        if not 0 <= self.base <= classes or not 1 <= self.increment <= classes:
            raise RapfError(
                f"{self} does not fit {classes} classes. Give a --base from 0 to {classes} "
                f"and an --increment from 1 to {classes}."
            )
        rest = classes - self.base
        if left_over := rest % self.increment:
            fits = [size for size in range(1, rest + 1) if rest % size == 0]
            raise RapfError(
                f"{self} does not fit {classes} classes: {left_over} would be left over. "
                f"Use --base {self.base + left_over}, or an --increment of {some(fits, 20)}."
            )

    def __str__(self) -> str:
        return f"B{self.base} Inc{self.increment}"

    def tasks(self) -> list[tuple[int, ...]]:
        """Return each task's classes."""
        first = self.base or self.increment
        later = range(first, len(self.order), self.increment)
        return [self.order[:first], *(self.order[start : start + self.increment] for start in later)]


def task_sizes(classes: int, base: int | None, increment: int | None, usual: int | None = None) -> tuple[int, int]:
    """Fill in the base and increment that were not given: the `usual` increment, or about ten tasks."""
    if increment is None:
        increment = min(classes, usual or max(2, classes // 10))
        if base is not None:
            increment = max(size for size in range(1, increment + 1) if (classes - base) % size == 0)
        elif classes % increment:
            base = increment + classes % increment
    return (0 if base is None or base == increment else base), increment


def seeded_order(classes: int, number: int) -> tuple[int, ...]:
    """Return order `number`. Order 0 is the field's convention, which needs NumPy's legacy generator."""
    return tuple(np.random.RandomState(1993 + number).permutation(classes).tolist())


def read_order(path: Path, classes: int) -> tuple[int, ...]:
    """Read class numbers from the authors' `class_order: [...]` YAML, a JSON list, or a bare list."""
    remedy = f"List each number from 0 to {classes - 1} once, bare or as `class_order: [...]`."
    try:
        content = yaml.load(read_text(path, "order file").expandtabs(), yaml.BaseLoader)  # all strings: 010 is ten
    except yaml.YAMLError as error:
        raise RapfError(f"Could not read the order file {path}: {reason(error)}. {remedy}") from error
    if isinstance(content, dict):
        content = content.get("class_order")
    words = re.findall(r"[^\s,;]+", content) if isinstance(content, str) else content
    if not words or not isinstance(words, list):
        raise RapfError(f"The order file {path} holds no class order. {remedy}")
    if strange := [repr(word) for word in words if not str(word).isdecimal()]:
        raise RapfError(f"The order file {path} holds {some(strange)} where class numbers belong. {remedy}")
    order = Counter(map(int, words))
    faults = {
        "repeats": [c for c, times in order.items() if times > 1],
        "lacks": [c for c in range(classes) if c not in order],
        "has the unknown": [c for c in order if c >= classes],
    }
    if found := [f"{fault} class {some(which)}" for fault, which in faults.items() if which]:
        raise RapfError(f"The order file {path} {' and '.join(found)}. {remedy}")
    return tuple(order)
