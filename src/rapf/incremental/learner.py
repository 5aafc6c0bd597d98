"""The interface of every method, built in or a user's own."""

import inspect
from abc import ABCMeta, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, is_dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from rapf.errors import RapfError
from rapf.incremental.identity import note_definition
from rapf.incremental.parameters import checked_parameters
from rapf.incremental.state import array_bytes
from rapf.incremental.statistics import ClassStatistics
from rapf.incremental.task import DataProfile as DataProfile  # a method imports its whole interface from here
from rapf.incremental.task import Task as Task

if TYPE_CHECKING:  # only a method on images loads these
    from rapf.incremental.backbone.images import Images
    from rapf.incremental.backbone.network import Network
    from rapf.incremental.backbone.workload import TaskSize, Workload

CLIP_SCALE = 100.0  # turns CLIP's cosines into logits

History = Sequence[Mapping[str, float]]  # each task's metrics


@dataclass(frozen=True)
class Diagnosis:
    """What a learner has to say of its own training."""

    warnings: dict[str, str] = field(default_factory=dict)  # why the result may be poor, each under a short name
    neighbours: list[tuple[int, int, float]] = field(default_factory=list)  # (old, new, text distance)
    text_distances: list[int] = field(default_factory=list)  # a histogram over all (old, new) pairs
    remedy: str = "Try --method auto, which needs few rows."  # for a poor result. Empty if it is not meant to learn


class Learning(NamedTuple):
    """A learner and its next task, as `learn_many` is given them."""

    learner: Any
    task: Task  # its rows may be shared with other learners, and must not be changed
    calling: Callable[[str], AbstractContextManager[None]]  # surrounds a call of a step that a user may have written


class LearnerType(ABCMeta):
    """Sets a learner's seed, device and parameters before its `__init__` runs, so that `__init__` needs no argument."""

    def __init__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any], **options: Any) -> None:
        super().__init__(name, bases, namespace, **options)
        if cls.__module__.startswith("rapf.incremental."):
            note_definition(cls)

    def __call__(cls, *, seed: int = 0, device: torch.device | str = "cpu", **given: object) -> Any:
        return cls.with_checked(checked_parameters(cls, given, cls.__name__), seed, device)

    def with_checked(cls, params: dict[str, Any], seed: int, device: torch.device | str) -> Any:
        """Return a new learner, given a value for every parameter."""
        learner: Any = object.__new__(cls)  # type: ignore[arg-type]
        values = params | {"seed": seed, "device": torch.device(device)}
        vars(learner).update(values)
        if isinstance(learner, torch.nn.Module):
            torch.nn.Module.__init__(learner)
        if is_dataclass(cls):  # the `__init__` that @dataclass writes does not call its parent's
            parent: Any = next(kind for kind in cls.__mro__ if not is_dataclass(kind))
            parent.__init__(learner)
        named = inspect.signature(learner.__init__).parameters
        learner.__init__(**{name: value for name, value in values.items() if name in named})
        for name, value in params.items():
            if value != "auto" and getattr(learner, name) != value:
                raise RapfError(
                    f"{cls.__name__}.__init__ changes the parameter {name}, so results would be stored under a value "
                    "that was not asked for. Keep what it works out under another name."
                )
        return learner


class Learner(metaclass=LearnerType):
    """A classifier that is given classes a task at a time. A method overrides `learn` and `scores`.

    Its annotated fields are its parameters. All its other attributes are what it has learned, and a model saves them.
    """

    seed: int
    device: torch.device

    # What `task.x`, and the `x` of `scores`, are: [rows, image width], or [rows, layers, inner width]. For "images",
    # `task.x` is a dataset that decodes on demand, and `scores` gets batches of [images, 3, height, width] pixels.
    inputs: ClassVar[Literal["features", "layers", "images"]] = "features"
    # It is called as `scores(x, layers)` and `forget_rows(x, y, layers)`, with None if the cache has no layers.
    takes_layers: ClassVar[bool] = False
    merges: ClassVar[bool] = False  # a task may bring more rows of a class that is known
    takes_names: ClassVar[bool] = False  # a task may bring a class with aligned text and no rows
    takes_weights: ClassVar[bool] = False  # it counts each row as `task.weights` says
    keeps_rows: ClassVar[bool] = False  # it stores single images, or their features
    uses_text: ClassVar[Literal["always", "aligned", "optional", "never"]] = "optional"  # aligned: only such text
    logit_scale: ClassVar[float] = 1.0  # turns scores into logits
    version: ClassVar[int] = 1  # raise it when saved models need this code, or newer, to answer rightly
    is_reference: ClassVar[bool] = False  # it is not incremental, so tables show it but never rank it
    machine_parameters: ClassVar[tuple[str, ...]] = ()  # those that a model chooses anew wherever it is opened
    stored_arrays: ClassVar[tuple[str, ...]] = ()  # if set, a model saves just these attributes. It is not inherited
    # Exact settings, by name. `DATASET-bBASE-incINCREMENT` is the default in that scenario. `--preset DATASET` takes
    # it too or, in a scenario that has none, `paper`.
    presets: ClassVar[Mapping[str, Mapping[str, object]]] = {}

    def __init__(self) -> None:
        """Set up what the first task starts from. The parameters, `seed` and `device` are set already."""

    @abstractmethod
    def learn(self, task: Task) -> None:
        """Add the task's classes."""

    @abstractmethod
    def scores(self, x: Tensor) -> Tensor:
        """Return [rows, classes so far] scores, higher for likelier classes."""

    def text_scores(self, x: Tensor, text: Tensor) -> Tensor | None:
        """Return [rows, len(text)] scores for classes that it has not learned, from their unit text features alone.

        None means that it leaves features and text as they are, so that it keeps their zero-shot accuracy.
        """
        return None

    @classmethod
    def defaults_for(cls, data: DataProfile, given: Mapping[str, object]) -> dict[str, object]:
        """Return values that suit this data better than the fields' own. No preset and nothing `given` is changed."""
        return {}

    def extras_used(self) -> tuple[str, ...]:
        """Name which of "views", "layers" and "prompts" it is sure to read. Its runs then share one copy of each."""
        return ("layers",) if self.inputs == "layers" or self.takes_layers else ()

    # A method on images may define these. The last two are asked of a new learner, before any training.

    def score_images(self, x: "Images") -> Tensor:
        """Return the scores of many images. Define it to use `x.features`, or what a frozen network gave before."""
        return x.map(self.scores)

    def check_backbone(self, network: "Network") -> None:
        """Raise a RapfError if it cannot use this backbone."""

    def workload(self, size: "TaskSize") -> "Workload":
        """Describe a task's work, for the estimates of time and memory. This one assumes plain training."""
        from rapf.incremental.backbone.workload import TRAINING_PASS, Workload

        epochs, batch = (
            value if isinstance(value := getattr(self, n, 1), int) else 1 for n in ("epochs", "batch_size")
        )
        return Workload(epochs * size.rows, TRAINING_PASS, min(batch, size.rows), copies=1)

    # A method that defines these does once what several runs have in common.

    @property
    def learns_together(self) -> bool:
        """Whether its next task goes to `learn_many`, in place of `learn`."""
        return False

    @classmethod
    def learn_many(cls, runs: Sequence[Learning]) -> None:
        """Do what `learn` does, for several learners on one device."""
        raise NotImplementedError

    @classmethod
    def precompute(
        cls, rows_of: Callable[[int], Tensor], classes: int, settings: Sequence[Mapping[str, Any]], device: torch.device
    ) -> Any:
        """Return what runs with these parameters can share, given each class's rows. It is their `task.precomputed`."""
        return None

    # A method that defines these can be corrected in a classifier. Without them, rapf says that it cannot.

    def forget_rows(self, x: Tensor, y: Tensor) -> None:
        """Take out rows that it has learned. A class that is left with none goes to `forget_classes` next."""
        raise NotImplementedError

    def forget_classes(self, classes: list[int]) -> None:
        """Remove these classes. The others keep their order, and are numbered anew."""
        raise NotImplementedError

    def merge_classes(self, old: int, into: int) -> None:
        """Make the class `old` part of `into`, and remove it as `forget_classes` would."""
        raise NotImplementedError

    def discount_task(self, number: int, share: float, history: History) -> None:
        """Give a task less weight in what it has tuned, since this fraction of the task's rows was a mistake."""
        raise NotImplementedError

    def class_statistics(self, counts: Tensor) -> ClassStatistics:
        """Describe the rows so far, of which each class has `counts`, for familiarity and for the check of harm."""
        return ClassStatistics()

    # What is saved and reported.

    def state(self) -> dict[str, Any]:
        """Return what a model saves."""
        names = vars(type(self)).get("stored_arrays")
        return {name: getattr(self, name) for name in names} if names else attributes_of(self)

    def restore(self, state: dict[str, Any]) -> None:
        """Take up a saved `state`. The learner has the same parameters."""
        for stale in vars(self).keys() - attributes_of(self).keys() - {"seed", "device"}:  # the cached properties
            delattr(self, stale)
        vars(self).update(state)

    def state_bytes(self) -> int:
        """Return the bytes of the arrays that it keeps between tasks."""
        return array_bytes(attributes_of(self))

    def working_bytes(self) -> int:
        """Return the memory that it needs beyond a few copies of a task's rows. Fewer runs then go side by side."""
        return 0

    def trained_weights(self) -> int | None:
        """Return how many numbers were fitted by optimising a loss, if that is known. Class statistics do not count."""
        return None

    def caveat(self) -> str | None:
        """Say how this differs from the published method of its name, or from a fair incremental one."""
        return None

    def diagnose(self, history: History) -> Diagnosis:
        return Diagnosis()


def attributes_of(learner: Learner) -> dict[str, Any]:
    """Return every attribute but the seed, the device and the cached properties, which can be worked out again."""
    return {
        name: value
        for name, value in vars(learner).items()
        if name not in ("seed", "device") and not isinstance(getattr(type(learner), name, None), cached_property)
    }


def has_step(kind: type[Learner], step: str) -> bool:
    """Say whether a method has this optional step. A parent's does not count if the method learns in its own way."""
    first = next(vars(each) for each in kind.__mro__ if vars(each).keys() & {step, "learn"})
    return step in first and getattr(kind, step) is not getattr(Learner, step)
