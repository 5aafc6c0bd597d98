"""What is asked for, and the runs that come of it: an `Experiment` has settings, and each expands to `RunSpec`s."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rapf.cache.embeddings import Cache, Embeddings
from rapf.errors import RapfError, brief
from rapf.experiment.checkpoints import Checkpoint
from rapf.experiment.result import Result, Source, Summary
from rapf.experiment.selection import check_metric
from rapf.files import PathLike, fingerprint
from rapf.incremental.methods import Method
from rapf.incremental.scenario import Order, Scenario

MOST_ORDERS = 10_000
MOST_RUNS = 10_000
MAIN_CAPTION = "Test accuracy (%), as the average over all tasks (Avg) and after the last (Last)."


class Range(NamedTuple):
    """Values for a search to draw from. The ends are as typed, since the method says what type they have."""

    low: str
    high: str
    log: bool


Values = list[Any] | Range
OnTask = Callable[[Any, dict[str, Any]], object]  # is given the learner and the task's metrics, after each task


@dataclass(frozen=True, kw_only=True, eq=False)
class Setting:
    """One method on one cache and scenario, over some orders and seeds. None leaves the choice to rapf."""

    cache: Cache = field(repr=False)
    method: Method
    params: Mapping[str, object] = field(default_factory=dict)
    varied: Mapping[str, Values] = field(default_factory=dict)  # further parameters, each with values to try
    preset: str | None = None
    scenario: Mapping[str, Any] = field(default_factory=dict)  # as `scenario_options` returns them
    orders: int | None = None
    order_files: tuple[Path, ...] = ()
    seeds: tuple[int, ...] = (0,)
    validation: float = 0.0  # the fraction of training rows to hold out
    also_score: tuple[Cache, ...] = field(default=(), repr=False)
    keeps_state: bool = False  # each result holds what its learner would save in a model
    # Its place, where the experiment names its tables' rows and columns.
    table: str = ""
    row: str = ""
    column: tuple[str, str] = ("", "")  # a dataset and a scenario

    def __post_init__(self) -> None:
        if min(self.seeds) < 0:
            raise RapfError(f"The seed cannot be {min(self.seeds)}. Give a whole number from 0 up.")
        if not 0 <= self.validation < 1:
            raise RapfError(
                f"--validation cannot be {self.validation:g}. Give a fraction from 0 to below 1: 0.1 is 10%."
            )
        if self.orders is not None and self.orders < 1:
            raise RapfError(f"There cannot be {self.orders} orders. Give --orders 1 or more.")
        if self.orders is not None and self.orders > MOST_ORDERS:
            raise RapfError(
                f"{self.orders:,} orders are over the limit of {MOST_ORDERS:,}. Give fewer, such as 3 or 10."
            )
        if self.order_files and self.orders not in (None, len(self.order_files)):
            raise RapfError(
                f"--orders {self.orders} disagrees with the {len(self.order_files)} given by --order-file. "
                "Leave out --orders: each file is one order."
            )

    @property
    def place(self) -> Hashable:
        return self.table, self.row, self.column

    def __str__(self) -> str:
        values = [f"{name}={brief(value, 40)}" for name, value in self.params.items()]
        if self.column[0]:
            return " ".join([self.row, *values, "on", ", ".join(self.column)])
        return " ".join([self.method.name, *values])

    def with_values(self, values: Mapping[str, object]) -> "Setting":
        return replace(self, params={**self.params, **values}, varied={}) if self.varied else self

    def grid(self) -> Iterator["Setting"]:
        """Yield a setting for each combination of the varied values, the last changing fastest."""
        for values in itertools.product(*self.varied.values()):
            yield self.with_values(dict(zip(self.varied, values, strict=True)))


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """What a command is asked to run, and where."""

    settings: Sequence[Setting]
    device: str = "auto"
    workers: int | None = None
    scheduler: str | None = None
    on_task: OnTask | None = None
    runs_dir: PathLike | None = None
    reuse: Literal["nothing", "built-in", "all"] = "built-in"  # whose stored runs are trusted
    save: bool = True
    root: PathLike | None = None  # where the images are now, for methods that read them
    needs_all: bool = False  # one setting's failure ends the command
    choose: str = "last"  # the validation metric that ranks settings
    refit: bool = False  # each grid's best setting is trained again on all rows, and stands for the grid
    trials: int | None = None  # search each setting's varied values, in place of trying their grid
    prune: bool = True
    large: bool = False  # it may have more than MOST_RUNS

    def __post_init__(self) -> None:
        check_metric(self.choose)
        if self.on_task and (self.scheduler is not None or (self.workers or 1) > 1):
            raise RapfError("on_task is called in this process, where no worker trains. Leave out one of the two.")
        runs = 0
        for setting in self.settings:
            if self.trials is not None and (self.trials < 1 or not setting.validation):
                raise RapfError(
                    "A search needs trials, and rows to judge them on. Give --trials and --validation above 0."
                )
            for name, values in setting.varied.items():
                if isinstance(values, Range) and not self.trials:
                    raise RapfError(
                        f"{name} is given a range, and a grid needs values. "
                        f"Add --trials N to search it, or add a step: {values.low}:{values.high}:STEP."
                    )
            repeats = (len(setting.order_files) or setting.orders or 1) * len(setting.seeds)
            runs += repeats * (self.trials or math.prod(map(len, setting.varied.values())))
        if runs > MOST_RUNS and not self.large:
            raise RapfError(
                f"This is {runs:,} runs, which is over {MOST_RUNS:,}. "
                "Narrow it. A sweep can also search it with --trials, or allow it with --large."
            )


@dataclass(frozen=True)
class Outcome:
    """What came of a setting: its runs, or the reason why it has none."""

    setting: Setting
    summary: Summary  # with no runs if it failed or was pruned
    reason: str = ""
    pruned: bool = False
    tried: Sequence[Summary] = ()  # in a refit: the settings among which validation rows chose
    chosen: Mapping[str, object] = field(default_factory=dict)  # and the values that won

    @classmethod
    def stopped(cls, setting: Setting, reason: object, pruned: bool = False) -> "Outcome":
        return cls(setting, Summary(()), str(reason), pruned)


class Resolved(NamedTuple):
    """A learner's parameters and traits, on the machine that is to train it."""

    params: dict[str, Any]  # every one, checked
    version: int
    device: str
    learns_together: bool
    keeps_rows: bool
    working_bytes: int
    extras: tuple[str, ...]  # the cache's optional arrays that it is sure to read
    on_images: bool


class TaskWork(NamedTuple):
    """A task on images. A pass is one image's forward pass through the backbone."""

    passes: int  # to learn it and to score it
    a_trained_image: float  # the passes that each image of a training batch takes


class OtherTest(NamedTuple):
    """Another cache's test rows, to be labelled by their text features alone."""

    name: str
    sha256: str
    rows: Embeddings


@dataclass(frozen=True, eq=False)
class RunSpec:
    """One run, with every parameter resolved."""

    source: Source
    method: Method
    resolved: Resolved
    preset: str | None
    paper_values: dict[str, Any]  # the paper's value of each parameter whose default changed to suit the data
    scenario: Scenario
    order: Order
    seed: int
    validation: float
    also_score: tuple[OtherTest, ...] = ()
    keeps_state: bool = False
    thresholds: tuple[float, ...] | None = None  # in a search: each task's pruning threshold, on validation rows
    # For a method on images:
    root: Path | None = None  # where the images are now
    checkpoint: Checkpoint | None = None  # None if it is not to resume
    work: tuple[TaskWork, ...] = ()  # [task], once it has been checked. A task that it resumes after has none

    @cached_property
    def name(self) -> str:
        """Its file's stem: a hash of all that decides its setting's results, and then one of its order and seed."""
        method, resolved = self.method, self.resolved
        learner = [method.name, method.code, resolved.version, resolved.params, resolved.device.partition(":")[0]]
        setting = fingerprint([self.source.sha256, learner, vars(self.scenario), float(self.validation)])
        return f"{method}-{setting[:16]}-{fingerprint([self.order, self.seed])[:12]}"

    @property
    def tasks(self) -> list[Order]:
        return self.scenario.tasks(self.order)

    def steps_after(self, tasks: int) -> int:
        """Return what the progress bar counts of so many tasks: passes for a method on images, and else the tasks."""
        return sum(task.passes for task in self.work[:tasks]) if self.resolved.on_images else tasks

    @property
    def steps(self) -> int:
        return self.steps_after(len(self.tasks))

    @property
    def task_key(self) -> Hashable:
        """Equal for runs that are given the same tasks."""
        return self.scenario, self.order, self.seed, self.validation

    @property
    def rows_key(self) -> Hashable:
        """Equal for runs in which each class trains on the same rows."""
        scenario = self.scenario
        subset = (self.validation, scenario, self.order) if self.validation or scenario.protocol else None
        noise = (scenario.label_noise, self.seed) if scenario.label_noise else None
        return subset, noise

    def pruned_after(self, curve: Iterable[float]) -> int | None:
        """Return the first task after which these validation accuracies are below the threshold, if there is one."""
        pairs = zip(curve, self.thresholds or (), strict=False)
        return next((task for task, (accuracy, threshold) in enumerate(pairs) if accuracy < threshold), None)


@dataclass(frozen=True)
class Pruned:
    """A run of a search that was stopped below its pruning threshold."""

    curve: list[float]  # its validation accuracy after each task until then


Ending = Result | Pruned | RapfError  # of a run
