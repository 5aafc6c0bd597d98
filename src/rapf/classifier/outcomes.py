"""What learning and predicting return."""

from dataclasses import dataclass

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
        """Wilson's 95% interval, in percent."""
        centre = self.correct + _Z**2 / 2
        half = _Z * (self.correct * (self.rows - self.correct) / self.rows + _Z**2 / 4) ** 0.5
        return max(100 * (centre - half) / (self.rows + _Z**2), 0), min(
            100 * (centre + half) / (self.rows + _Z**2), 100
        )


@dataclass(frozen=True)
class ClassLesson:
    label: str
    new: bool
    rows: int  # learned now
    tested: int  # its part in the estimate
    correct: int
    confused_with: dict[str, float]  # older classes, by the mean confidence that this class's rows give them


@dataclass(frozen=True)
class Lesson:
    """What one call of `learn` did."""

    classes: tuple[ClassLesson, ...]  # empty if nothing was new
    estimate: Estimate | None
    repeats: int  # images or rows left out, as they had been learned
    unreadable: tuple[str, ...]


@dataclass(frozen=True)
class Prediction:
    """The likeliest classes of one image or row, best first. An image that could not be read has none."""

    source: str
    labels: tuple[str, ...] = ()
    confidences: tuple[float, ...] = ()
    error: str | None = None

    @property
    def label(self) -> str | None:
        return self.labels[0] if self.labels else None

    @property
    def confidence(self) -> float | None:
        return self.confidences[0] if self.confidences else None
