"""What a user asks for, and the fully settled runs that come of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rapf.errors import RapfError
from rapf.incremental.scenario import Scenario


@dataclass(frozen=True, kw_only=True)
class Request:
    """One setting, on some orders and seeds. None leaves the choice to rapf."""

    method: str = "rapf"
    params: Mapping[str, object] = field(default_factory=dict)
    orders: int | None = None
    order_files: tuple[Path, ...] = ()
    base: int | None = None
    increment: int | None = None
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
        if self.orders is not None and self.orders < 1:
            raise RapfError(f"There cannot be {self.orders} orders. Give --orders 1 or more.")
        if self.order_files and self.orders not in (None, len(self.order_files)):
            raise RapfError(
                f"--orders {self.orders} disagrees with the {len(self.order_files)} given by --order-file. "
                "Leave out --orders: each file is one order."
            )

    @property
    def runs(self) -> int:
        return (len(self.order_files) or self.orders or 1) * len(self.seeds)


@dataclass(frozen=True)
class Setting:
    """A method with every parameter filled in, for one kind of device."""

    method: str
    version: int
    params: dict[str, Any]
    device: str
    trains_together: bool  # with other settings of its method, it takes less time


@dataclass(frozen=True)
class Course:
    """What a learner is taken through. Runs on one course see the same rows, and can share work."""

    scenario: Scenario
    seed: int
    label_noise: float
    validation: float


@dataclass(frozen=True)
class Job:
    """One run."""

    setting: Setting
    course: Course
    preset: str | None
