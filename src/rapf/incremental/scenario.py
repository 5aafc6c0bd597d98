"""Which classes arrive when."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, dropwhile, pairwise
from pathlib import Path

import numpy as np
import yaml

from rapf.cache import limits
from rapf.errors import RapfError, reason, some
from rapf.files import read_text

BY_DATASET = "by-dataset"

_WHOLE_NUMBER = re.compile(r"\d{1,9}(\.\d+)?([eE]\+0\d)?")  # as typed, or as a spreadsheet or numpy.savetxt writes it


@dataclass(frozen=True)
class Scenario:
    """The field's "B50 Inc10": `base` classes first, then `increment` a task. A base of 0 means no larger start."""

    base: int
    increment: int
    order: tuple[int, ...]
    sizes: tuple[int, ...] = ()  # of every task, where a base and an increment cannot describe them

    def __post_init__(self) -> None:
        classes = len(self.order)
        if self.sizes:
            return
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
        return scenario_name(self.base, self.increment, self.sizes)

    def tasks(self) -> list[tuple[int, ...]]:
        """Return each task's classes."""
        ends = list(
            accumulate(self.sizes)
            if self.sizes
            else range(self.base or self.increment, len(self.order) + 1, self.increment)
        )
        return [self.order[start:end] for start, end in pairwise([0, *ends])]


def scenario_name(base: int, increment: int, sizes: Sequence[int]) -> str:
    """Tasks that are datasets have sizes, and no base."""
    return "+".join(map(str, sizes)) + " by dataset" * (not base) if sizes else f"B{base} Inc{increment}"


def read_sizes(text: str, classes: int, datasets: Sequence[int]) -> list[int]:
    """Read --tasks: `98+98+47`, or `by-dataset` for the sizes of the cache's datasets."""
    if text == BY_DATASET:
        if not datasets:
            raise RapfError(f"--tasks {BY_DATASET} needs a cache of several datasets. Make one with `rapf concat`.")
        return list(datasets)
    if not re.fullmatch(r"0*[1-9]\d{0,8}(\+0*[1-9]\d{0,8})*", text.replace(" ", ""), re.ASCII):
        raise RapfError(f"--tasks cannot be '{text[:80]}'. Give each task's classes, as in 98+98+47, or {BY_DATASET}.")
    if sum(sizes := [int(size) for size in text.split("+")]) != classes:
        raise RapfError(
            f"--tasks adds up to {sum(sizes)} classes, and the cache has {classes}. Make them add up to that."
        )
    return sizes


def grouped_by_dataset(order: tuple[int, ...], datasets: Sequence[int]) -> tuple[int, ...]:
    """Let the datasets arrive as the cache has them. The order still decides within each."""
    dataset_of_class = np.repeat(np.arange(len(datasets)), datasets)
    return tuple(sorted(order, key=lambda c: dataset_of_class[c]))


def task_sizes(classes: int, base: int | None, increment: int | None, usual: int | None = None) -> tuple[int, int]:
    """Fill in the base and increment that were not given: the `usual` increment, or about ten tasks."""
    if increment is None:
        increment = min(classes, usual or max(2, classes // 10))
        if base is not None:
            increment = max(size for size in range(1, increment + 1) if (classes - base) % size == 0)
        elif classes % increment:
            base = increment + classes % increment
    return base or 0, increment


def seeded_order(classes: int, number: int) -> tuple[int, ...]:
    """Return order `number`. Order 0 is the field's convention, which needs NumPy's legacy generator."""
    return tuple(np.random.RandomState(1993 + number).permutation(classes).tolist())


def read_order(path: Path, classes: int) -> tuple[int, ...]:
    """Read class numbers from the authors' `class_order: [...]` YAML, JSON, a row or a column."""
    remedy = f"List each number from 0 to {classes - 1} once, bare or as `class_order: [...]`."
    limits.ORDER_FILE.check_file(path)
    try:
        words = _order_words(read_text(path, "order file"))
    except (yaml.YAMLError, RecursionError) as error:
        raise RapfError(f"Could not read the order file {path}: {reason(error)}. {remedy}") from error
    if not words:
        raise RapfError(f"The order file {path} holds no class order. {remedy}")
    if strange := [repr(word[:20]) for word in words if not _WHOLE_NUMBER.fullmatch(word) or float(word) % 1]:
        raise RapfError(f"The order file {path} holds {some(strange)} where class numbers belong. {remedy}")
    order = Counter(int(float(word)) for word in words)
    if sorted(order.elements()) == list(range(1, classes + 1)):
        remedy = "It seems to count from 1, and classes are numbered from 0: take 1 from each number."
    faults = {
        "repeats": [c for c, times in order.items() if times > 1],
        "lacks": [c for c in range(classes) if c not in order],
        "has the unknown": [c for c in order if c >= classes],
    }
    if found := [f"{fault} class {some(which)}" for fault, which in faults.items() if which]:
        raise RapfError(f"The order file {path} {' and '.join(found)}. {remedy}")
    return tuple(order)


def _order_words(text: str) -> list[str]:
    """Return the entries of the order: its key's value in a configuration, or else all that follows any heading."""
    if re.search(r"""order["']?\s*:""", text):
        content = yaml.load(text.expandtabs(), yaml.BaseLoader)  # all strings, so that 010 is ten
        entries = content.get("class_order", content.get("order", [])) if isinstance(content, dict) else []
        text = " ".join(
            e if isinstance(e, str) else "[...]" for e in (entries if isinstance(entries, list) else [entries])
        )
        return re.findall(r"[^\s,;]+", text)
    text = re.sub(r"#.*|^\s*-+(?=\s)|^\s*\w*order\s*=", "", text, flags=re.MULTILINE)
    lines = [re.findall(r"""[^\s,;|"'\[\]()]+""", line) for line in text.splitlines()]
    body = dropwhile(lambda line: not line or not line[0][0].isdecimal(), lines)
    return [word for line in body for word in line]
