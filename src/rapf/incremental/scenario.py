"""Which classes arrive when, and how many of their training rows they keep. Test rows stay whole.

A new protocol is a field of `Scenario` and a line of `OPTIONS`, which makes it a flag, a keyword and a key of an
experiment file.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveInt, TypeAdapter, ValidationError

from rapf.cache.embeddings import Integers
from rapf.errors import RapfError, some

BY_DATASET = "by-dataset"
USUAL_INCREMENT = {"cifar100": 10, "imagenet100": 10, "imagenet-r": 20, "cub200": 20, "imagenet1k": 100}

Order = tuple[int, ...]  # every class, as it arrives
Fraction = Annotated[float, Field(ge=0, lt=1)]

# Each option's type, and its placeholder and text in the help.
OPTIONS: dict[str, tuple[Any, str, str]] = {
    "base": (int, "N", "Classes in the first task; 0 for as many as in the rest."),
    "increment": (int, "N", "Classes in each task.  [default: for about ten tasks]"),
    "tasks": (str, "N+N+...", "Each task's classes, or by-dataset for a cache from `rapf concat`."),
    "label_noise": (Fraction, "P", "Give this fraction of training rows a wrong label."),
    "shots": (PositiveInt, "K", "Classes after the base task keep K rows. With --base 0, all do."),
    "imbalance": (
        Annotated[float, Field(ge=1, allow_inf_nan=False)],
        "R",
        "The largest class keeps R times the rows of the smallest.",
    ),
    "tail": (Literal["shuffled", "last"], "shuffled|last", "When the small classes arrive.  [default: shuffled]"),
}


def checked_option(name: str, value: object, kind: Any) -> Any:
    """Return a plain Python value of this type, given any kind, such as NumPy's, or its text."""
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        wanted = error.errors()[0]["msg"].removeprefix("Input should be ").split(",")[0]
        wanted = wanted.replace("valid integer", "whole number")
        if kind is Fraction:
            wanted = "from 0 to below 1: 0.1 is 10%"
        raise RapfError(f"--{name.replace('_', '-')} cannot be '{value}'. It should be {wanted}.") from error


def scenario_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Check one value each of `OPTIONS`. None, or `none` in a sweep's list, leaves an option out."""
    options = {name: value for name, value in given.items() if value is not None}
    if "tasks" in options:
        is_list = isinstance(options["tasks"], Iterable) and not isinstance(options["tasks"], str)
        options["tasks"] = "+".join(map(str, options["tasks"] if is_list else [options["tasks"]]))
        if options.keys() & {"base", "increment"}:
            raise RapfError("--tasks gives every task's size. Leave out --base and --increment, or leave out --tasks.")
    if options.get("imbalance") == "none":
        options.pop("tail", None)
    options = {
        name: checked_option(name, value, OPTIONS[name][0]) for name, value in options.items() if value != "none"
    }
    if "tail" in options and "imbalance" not in options:
        raise RapfError("--tail goes with --imbalance. Give that too.")
    return options


@dataclass(frozen=True)
class Scenario:
    """The field's "B50 Inc10": `base` classes first, then `increment` a task. A base of 0 means no larger start."""

    base: int
    increment: int
    sizes: tuple[int, ...] = ()  # of every task, where those two cannot describe them. With no base, they are datasets
    label_noise: float = 0.0
    shots: int | None = None
    imbalance: float | None = None
    tail: str = "shuffled"

    @classmethod
    def of(
        cls, options: Mapping[str, Any], classes: int, datasets: Sequence[int] = (), usual_increment: int | None = None
    ) -> "Scenario":
        """Fill in `scenario_options` for so many classes. `datasets` has the classes of each part of a joined cache."""
        protocol = {name: value for name, value in options.items() if name not in ("base", "increment", "tasks")}
        if options.get("tasks") == BY_DATASET:
            if not datasets:
                raise RapfError(f"--tasks {BY_DATASET} needs a cache of several datasets. Make one with `rapf concat`.")
            return cls(0, datasets[min(1, len(datasets) - 1)], tuple(datasets), **protocol)
        if "tasks" in options:
            sizes = _read_sizes(options["tasks"], classes)
            base, increment = sizes[0], sizes[min(1, len(sizes) - 1)]
        else:
            sizes = ()
            base, increment = _regular(classes, options.get("base"), options.get("increment"), usual_increment)
        if base == increment and "shots" not in options:  # B10 Inc10 is B0 Inc10, unless the base keeps more rows
            base = 0
        if len(set(sizes[1:])) > 1:
            return cls(base or sizes[0], increment, sizes, **protocol)
        return cls(base, increment, (), **protocol)

    @property
    def protocol(self) -> dict[str, Any]:
        """The options that limit the training rows."""
        few_shot = {"shots": self.shots} if self.shots else {}
        return few_shot | ({"imbalance": self.imbalance, "tail": self.tail} if self.imbalance else {})

    def __str__(self) -> str:
        """Such as "B60 Inc5, 5-shot"."""
        parts = [f"B{self.base} Inc{self.increment}"]
        if self.sizes:
            parts = ["+".join(map(str, self.sizes)) + ("" if self.base else " by dataset")]
        if self.shots:
            parts.append(f"{self.shots}-shot")
        if self.imbalance:
            parts.append(f"imbalance {self.imbalance:g}" + (", tail last" if self.tail == "last" else ""))
        if self.label_noise:
            parts.append(f"label noise {self.label_noise:g}")
        return ", ".join(parts)

    def flags(self) -> list[str]:
        """Return the words of a command that ask for it."""
        options: dict[str, Any] = {"base": self.base, "increment": self.increment}
        if self.sizes:
            options = {"tasks": "+".join(map(str, self.sizes)) if self.base else BY_DATASET}
        options |= self.protocol | ({"label_noise": self.label_noise} if self.label_noise else {})
        return [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", str(value))]

    def arranged(self, order: Order) -> Order:
        """Where tasks are datasets, let those arrive as the cache has them. The order still decides within each."""
        if self.base or not self.sizes:
            return order
        dataset_of_class = np.repeat(np.arange(len(self.sizes)), self.sizes)
        return tuple(sorted(order, key=lambda c: dataset_of_class[c]))

    def tasks(self, order: Order) -> list[Order]:
        """Return each task's classes."""
        regular_ends = range(self.base or self.increment, len(order) + 1, self.increment)
        ends = accumulate(self.sizes) if self.sizes else regular_ends
        return [order[start:end] for start, end in pairwise([0, *ends])]

    def rows_kept(self, counts: Integers, order: Order) -> Integers:
        """Return how many of each class's `counts` training rows are kept."""
        kept, later = counts.copy(), list(order[self.base :])
        if self.shots:
            kept[later] = kept[later].clip(max=self.shots)
        if self.imbalance:  # of C classes, rank r keeps n R^(-r / (C - 1)) rows, where n is the largest class's count
            shuffled = np.random.default_rng([*b"tail", *order]).permutation(len(counts))
            ranks = np.argsort(order) if self.tail == "last" else shuffled
            wanted = counts.max() * self.imbalance ** (-ranks / max(len(counts) - 1, 1))
            kept = np.floor(wanted + 1e-9).astype(np.int64).clip(1, kept)  # 4.999... of rounding is 5
        return kept

    def class_groups(self, kept: Integers) -> dict[str, Integers]:
        """Name sets of classes whose final accuracy is reported: a long tail's thirds, by their rows."""
        if not self.imbalance:
            return {}
        return dict(zip(("head", "middle", "tail"), np.array_split((-kept).argsort(kind="stable"), 3), strict=True))


def seeded_order(classes: int, number: int) -> Order:
    """Return order `number`. Order 0 is the field's convention, which needs NumPy's legacy generator."""
    return tuple(np.random.RandomState(1993 + number).permutation(classes).tolist())


def _read_sizes(text: str, classes: int) -> tuple[int, ...]:
    if not re.fullmatch(r"0*[1-9]\d{0,8}(\+0*[1-9]\d{0,8})*", text.replace(" ", ""), re.ASCII):
        raise RapfError(f"--tasks cannot be '{text[:80]}'. Give each task's classes, as in 98+98+47, or {BY_DATASET}.")
    if sum(sizes := tuple(int(size) for size in text.split("+"))) != classes:
        raise RapfError(
            f"--tasks adds up to {sum(sizes)} classes, and the cache has {classes}. Make them add up to that."
        )
    return sizes


def _regular(classes: int, base: int | None, increment: int | None, usual: int | None) -> tuple[int, int]:
    """Fill in the base and increment that were not given: the `usual` increment, or about ten tasks."""
    if increment is None:
        increment = min(classes, usual or max(2, classes // 10))
        if base is not None:
            increment = max(size for size in range(1, increment + 1) if (classes - base) % size == 0)
        elif classes % increment:
            base = increment + classes % increment
    base = base or 0
    misfit = f"B{base} Inc{increment} does not fit {classes} classes"
    if not 0 <= base <= classes or not 1 <= increment <= classes:
        raise RapfError(f"{misfit}. Give a --base from 0 to {classes} and an --increment from 1 to {classes}.")
    if left_over := (classes - base) % increment:
        fits = [size for size in range(1, classes - base + 1) if (classes - base) % size == 0]
        raise RapfError(
            f"{misfit}: {left_over} would be left over. "
            f"Use --base {base + left_over}, or an --increment of {some(fits, 20)}."
        )
    return base, increment


class DividedRows(NamedTuple):
    labels: Integers  # [rows]: what each is learned as. A held-out row keeps its true label
    learned: NDArray[np.bool_]  # [rows]
    held_out: NDArray[np.bool_]  # [rows]
    kept: Integers  # [classes]: the rows that the protocol allows


def divide_rows(
    labels: Integers, kept: Integers, validation: float, order: tuple[int, ...], label_noise: float, seed: int
) -> DividedRows:
    """Choose `kept[c]` rows of each class c to learn, and a fraction of each class for validation.

    Validation takes the rows that are not kept first, so a few-shot class is left its shots if it has rows to spare.
    """
    held = held_out_rows(labels, validation, order)
    learned = (ranks_in_class(labels, np.random.default_rng(order)) >= (np.bincount(labels) - kept)[labels]) & ~held
    noisy = labels.copy()
    noisy[learned] = noisy_labels(labels[learned], label_noise, seed)
    return DividedRows(noisy, learned, held, kept)


def held_out_rows(labels: Integers, fraction: float, order: tuple[int, ...]) -> NDArray[np.bool_]:
    """Mark a fraction of each class for validation: at least one row, and never all.

    The choice depends on the class order alone. So settings are compared on the same rows, and more orders
    bring more rows.
    """
    counts = np.bincount(labels)
    wanted = np.minimum(np.maximum(np.rint(fraction * counts), fraction > 0), counts - 1)
    held: NDArray[np.bool_] = ranks_in_class(labels, np.random.default_rng(order)) < wanted[labels]
    return held


def noisy_labels(labels: Integers, fraction: float, seed: int) -> Integers:
    """Give a fraction of the rows another class's label, chosen evenly. Every class keeps a row of its own."""
    random, classes, count = np.random.default_rng([seed, *b"noise"]), labels.max() + 1, round(fraction * len(labels))
    spare = np.flatnonzero(ranks_in_class(labels, random) > 0)
    if count and (count > len(spare) or classes < 2):
        raise RapfError(f"There are too few rows or classes to mislabel {fraction:.0%} of them. Lower --label-noise.")
    wrong, noisy = random.choice(spare, count, replace=False), labels.copy()
    noisy[wrong] = (labels[wrong] + 1 + random.integers(max(classes - 1, 1), size=count)) % classes
    return noisy


def ranks_in_class(labels: Integers, random: np.random.Generator | None) -> Integers:
    """Number the rows of each class from 0, in a random order or, with no generator, as they lie."""
    shuffled = random.permutation(len(labels)) if random else np.arange(len(labels))
    by_class = shuffled[labels[shuffled].argsort(kind="stable")]
    counts = np.bincount(labels)
    ranks = np.empty_like(labels)
    ranks[by_class] = np.arange(len(labels)) - np.repeat(counts.cumsum() - counts, counts)
    return ranks
