"""What a user asks for, and the runs that come of it."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from rapf.cache.embeddings import Cache, Embeddings
from rapf.errors import RapfError
from rapf.files import PathLike, user_path
from rapf.incremental.methods import Method, find_method
from rapf.incremental.protocols import Protocol, protocol_options, protocols_of
from rapf.incremental.scenario import Scenario

Value = TypeVar("Value")

MOST_ORDERS = 10_000


@dataclass(frozen=True, kw_only=True)
class Request:
    """One setting, on some orders and seeds. None leaves the choice to rapf."""

    method: Method = field(default_factory=lambda: find_method("rapf"))
    params: Mapping[str, object] = field(default_factory=dict)
    orders: int | None = None
    order_files: tuple[Path, ...] = ()
    base: int | None = None
    increment: int | None = None
    tasks: str | None = None  # as --tasks has it, in place of a base and an increment
    protocols: tuple[Protocol, ...] = ()
    also_score: tuple[Cache, ...] = ()
    seeds: tuple[int, ...] = (0,)
    preset: str | None = None
    device: str = "auto"
    label_noise: float = 0.0
    validation: float = 0.0  # the share of training rows to hold out

    def __post_init__(self) -> None:
        if min(self.seeds) < 0:
            raise RapfError(f"The seed cannot be {min(self.seeds)}. Give a whole number from 0 up.")
        for flag, share in ("--label-noise", self.label_noise), ("--validation", self.validation):
            if not 0 <= share < 1:
                raise RapfError(f"{flag} cannot be {share:g}. Give a share from 0 to below 1: 0.1 is 10%.")
        if self.tasks is not None and (self.base, self.increment) != (None, None):
            raise RapfError("--tasks gives every task's size. Leave out --base and --increment, or leave out --tasks.")
        if self.orders is not None and self.orders < 1:
            raise RapfError(f"There cannot be {self.orders} orders. Give --orders 1 or more.")
        if self.orders is not None and self.orders > MOST_ORDERS:
            raise RapfError(
                f"{self.orders:,} orders are over the limit of {MOST_ORDERS:,}. Give fewer: 3 to 10 are usual."
            )
        if self.order_files and self.orders not in (None, len(self.order_files)):
            raise RapfError(
                f"--orders {self.orders} disagrees with the {len(self.order_files)} given by --order-file. "
                "Leave out --orders: each file is one order."
            )

    @property
    def runs(self) -> int:
        return (len(self.order_files) or self.orders or 1) * len(self.seeds)


def scenario_options() -> list[str]:
    """Name the options that make a scenario. A sweep has a table for each combination of their values."""
    return ["base", "increment", "tasks", "label_noise", *protocol_options()]


def scenario_fields(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of a Request for one value each of `scenario_options`."""
    tasks = options.get("tasks")
    is_list = isinstance(tasks, Iterable) and not isinstance(tasks, str)
    return {
        "base": number("base", options.get("base"), int),
        "increment": number("increment", options.get("increment"), int),
        "tasks": None if tasks is None else "+".join(map(str, tasks if is_list else [tasks])),
        "label_noise": number("label_noise", options.get("label_noise") or 0.0, float),
        "protocols": protocols_of(options),
    }


def number(name: str, value: object, kind: type[Value]) -> Any:
    """Return a plain Python number, given any kind, such as NumPy's, or its text. None stays None."""
    try:
        return None if value is None else TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise RapfError(f"{name} cannot be {value!r}. Give a {'whole ' * (kind is int)}number.") from error


def paths(given: PathLike | Iterable[PathLike] | None) -> tuple[Path, ...]:
    several = given if isinstance(given, Iterable) and not isinstance(given, str) else [given] if given else []
    return tuple(map(user_path, several))


@dataclass(frozen=True)
class Setting:
    """Every parameter of a method, filled in for one kind of device."""

    params: dict[str, Any]
    version: int
    device: str
    accelerated: bool  # with other such settings, it takes less time
    keeps_rows: bool
    working_bytes: int


@dataclass(frozen=True)
class Conditions:
    """What a learner is taken through. Runs under equal conditions see the same rows, and can share work."""

    scenario: Scenario
    seed: int
    label_noise: float
    validation: float
    protocols: tuple[Protocol, ...] = ()

    def rows_key(self) -> Hashable:
        """Return a key that conditions share if each class trains on the same rows under them."""
        chosen = (self.validation or self.protocols) and (self.validation, self.protocols, self.scenario)
        return chosen, self.label_noise and (self.label_noise, self.seed)


@dataclass(frozen=True)
class OtherTest:
    """Another cache's test rows, to be labelled by their text features alone."""

    name: str
    sha256: str
    rows: Embeddings


@dataclass(frozen=True)
class Job:
    """One run."""

    method: Method
    setting: Setting
    conditions: Conditions
    preset: str | None
    paper_values: dict[str, Any]  # of the parameters whose defaults followed the data away from them
    floors: tuple[float, ...] = ()  # in a search: after each task, the validation accuracy below which it is pruned
    also_score: tuple[OtherTest, ...] = ()

    def pruned_after(self, curve: Sequence[float]) -> int | None:
        """Return the first task after which these validation accuracies are below the floor, if there is one."""
        return next(
            (task for task, pair in enumerate(zip(curve, self.floors, strict=False)) if pair[0] < pair[1]), None
        )

    @property
    def tasks(self) -> int:
        return len(self.conditions.scenario.tasks())


@dataclass(frozen=True)
class Pruned:
    """A run that was stopped at its floor."""

    curve: list[float]  # its validation accuracy after each task until then
