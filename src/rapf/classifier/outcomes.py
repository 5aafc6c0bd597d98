"""What a classifier's methods return."""

from dataclasses import asdict, dataclass
from typing import Any

_Z = 1.96  # for 95%


@dataclass(frozen=True)
class Estimate:
    """The accuracy on rows that the model, or a copy of it, had not learned."""

    correct: int
    rows: int
    how: str

    @property
    def accuracy(self) -> float:
        return 100 * self.correct / self.rows

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval, in percent. Importing scipy.stats for it would slow every `rapf learn`."""
        right, rows = self.correct, self.rows
        centre = (right + _Z**2 / 2) / (rows + _Z**2)
        half = _Z * (right * (rows - right) / rows + _Z**2 / 4) ** 0.5 / (rows + _Z**2)
        return 100 * max(centre - half, 0), 100 * min(centre + half, 1)


@dataclass(frozen=True)
class ClassLesson:
    label: str
    new: bool
    rows: int  # learned now
    tested: int  # its part in the estimate
    correct: int
    confused_with: dict[str, float]  # older classes, by the mean confidence that this class's rows give them


@dataclass(frozen=True)
class Harm:
    """An old class's recall before and after a task, in percent, on sampled rows."""

    label: str
    before: float
    after: float
    lost_to: str  # the class that took most of them


@dataclass(frozen=True)
class Lesson:
    """What one call of `learn` did."""

    classes: tuple[ClassLesson, ...]  # empty if nothing was new
    estimate: Estimate | None
    repeats: int  # images or rows left out, as they had been learned
    unreadable: tuple[str, ...]
    conflicts: int = 0  # repeats that were given under another class than the one that they keep
    relabelled: int = 0  # images or rows that moved to another class
    harms: tuple[Harm, ...] | None = ()  # None if the method gives no way to tell
    method: str = ""
    labels: tuple[str, ...] = ()  # of all the model's classes, after it
    calibrated: bool = False  # the model, after it


@dataclass(frozen=True)
class Forgotten:
    """What one call of `forget` did."""

    rows: dict[str, int]  # how many each class lost, by its label
    removed: tuple[str, ...]  # classes that are gone
    not_learned: int  # images or rows of the source that the model did not have
    unreadable: tuple[str, ...]


@dataclass(frozen=True)
class ClassScore:
    label: str
    rows: int
    correct: int
    mistaken_for: dict[str, int]  # the commonest wrong answers, and how often each was given


@dataclass(frozen=True)
class Score:
    """How a model does on a labelled source. Accuracies are in percent."""

    classes: tuple[ClassScore, ...]  # those of the model that the source has rows of
    unknown_classes: dict[str, int]  # the source's others, with their rows, which are left out
    learned_rows: int  # scored rows that the model has learned
    unreadable: tuple[str, ...]

    @property
    def accuracy(self) -> float:
        return 100 * sum(c.correct for c in self.classes) / sum(c.rows for c in self.classes)

    @property
    def balanced_accuracy(self) -> float:
        """The mean of the classes' recalls."""
        return 100 * sum(c.correct / c.rows for c in self.classes) / len(self.classes)

    def to_dict(self) -> dict[str, Any]:
        return {"accuracy": self.accuracy, "balanced_accuracy": self.balanced_accuracy, **asdict(self)}


@dataclass(frozen=True)
class Prediction:
    """The likeliest classes of one image or row, best first. An image that could not be read has none."""

    source: str
    labels: tuple[str, ...] = ()
    confidences: tuple[float, ...] = ()
    error: str | None = None
    familiarity: float | None = None  # from 0 to 1: the fraction of the known classes' images that are less like them
    rejected: bool = False  # it is too unfamiliar to get a `label`

    @property
    def label(self) -> str | None:
        return self.labels[0] if self.labels and not self.rejected else None

    @property
    def confidence(self) -> float | None:
        return self.confidences[0] if self.confidences else None
