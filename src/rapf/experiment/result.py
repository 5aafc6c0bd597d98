"""What a run counted, and the metrics that follow from it. Accuracies are in percent."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from html import escape
from pathlib import Path
from typing import Any

from rapf.cache.embeddings import Backbone, Cache


@dataclass(frozen=True)
class Source:
    """The cache that a result was measured on."""

    path: str
    sha256: str
    dataset: str
    backbone: Backbone
    in_memory: bool = False  # the features were changed in memory, or given as arrays: no file has them

    @classmethod
    def of(cls, cache: Cache) -> "Source":
        return cls(str(cache.path), cache.sha256, cache.provenance.dataset, cache.train.backbone, cache.in_memory)


@dataclass(frozen=True)
class Validation:
    """Scores on training rows that were held out, and so not trained on."""

    fraction: float
    rows: list[int]  # [task]
    correct: list[list[int]]  # [t][s], as for test rows

    @property
    def accuracy(self) -> list[float]:
        return _accuracy(self.correct, self.rows)

    @property
    def avg(self) -> float:
        return statistics.fmean(self.accuracy)

    @property
    def last(self) -> float:
        return self.accuracy[-1]


def _accuracy(correct: list[list[int]], rows: list[int]) -> list[float]:
    return [100 * sum(right) / sum(rows[: len(right)]) for right in correct]


@dataclass(frozen=True)
class Result:
    """One method with one setting, on one class order with one seed."""

    method: str
    method_version: int
    params: dict[str, Any]
    preset: str | None
    seed: int
    base: int
    increment: int
    order: tuple[int, ...] = field(repr=False)
    cache: Source = field(repr=False)
    device: str
    versions: dict[str, str] = field(repr=False)
    seconds: float  # all learning and scoring
    test_rows: list[int] = field(repr=False)  # [task]
    correct: list[list[int]] = field(repr=False)  # [t][s]: test rows of task s that were right after task t
    tasks: list[dict[str, int | float]] = field(repr=False)  # [task]: the method's own figures
    warnings: dict[str, str] = field(repr=False)
    names: tuple[str, ...] = field(repr=False)  # [class], in the cache's numbering, as are the next two
    labels: list[int] = field(repr=False)  # [test row]
    predictions: list[int] = field(repr=False)  # [test row], after the last task
    label_noise: float = 0.0  # the share of training labels that were made wrong
    validation: Validation | None = field(default=None, repr=False)  # None if every training row was trained on
    trained_weights: int | None = None
    keeps_rows: bool = False  # the method stores exemplars
    caveat: str | None = None  # how the method differs from the published one
    neighbours: list[tuple[int, int, float]] = field(default_factory=list, repr=False)  # (old, new, text distance)
    text_distances: list[int] = field(default_factory=list, repr=False)  # all (old, new) pairs: a histogram from 0 to 2
    runs_together: int = 1  # how many runs were trained at once. They divide their time by the rows each trained on
    # A digest of the method's code: None in results of rapf's first release, and "unidentified-..." if none was found.
    method_code: str | None = None
    method_source: str | None = None  # where a user's method came from, as "ideas.py:Distilled". Only for showing

    @property
    def accuracy(self) -> list[float]:
        """A_t: after each task, the share of test rows of all classes so far that were right."""
        return _accuracy(self.correct, self.test_rows)

    @property
    def avg(self) -> float:
        return statistics.fmean(self.accuracy)

    @property
    def last(self) -> float:
        return self.accuracy[-1]

    @property
    def forgetting(self) -> float:
        """The mean, over every task but the last, of its best earlier accuracy less its final one."""
        *earlier, final = self.correct
        drops = [
            100 * (max(right[task] for right in earlier[task:]) - final[task]) / self.test_rows[task]
            for task in range(len(earlier))
        ]
        return statistics.fmean(drops or [0])

    @property
    def is_reference(self) -> bool:
        """Whether the method is not incremental, and so is shown beside the others but never ranked among them."""
        return self.method == "joint" and self.method_source is None

    @property
    def version(self) -> tuple[str, int, str | None]:
        """The method as it was when it ran. Runs of two versions are never averaged."""
        return self.method, self.method_version, self.method_code

    @property
    def conditions(self) -> tuple[str, int, int, float, float]:
        """The cache, scenario, label noise and validation fraction. Only runs that share them are compared."""
        held_out = self.validation.fraction if self.validation else 0
        return self.cache.sha256, self.base, self.increment, self.label_noise, held_out

    @property
    def classes(self) -> list[int]:
        """The number of classes so far, after each task."""
        return [(self.base or self.increment) + task * self.increment for task in range(len(self.correct))]

    @property
    def pairs(self) -> list[int]:
        """The number of neighbour pairs in each task."""
        return [int(task.get("pairs", 0)) for task in self.tasks]


@dataclass(frozen=True)
class Spread:
    """A mean over orders, and their sample standard deviation (n - 1), which is 0 for one order."""

    mean: float
    std: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else 0.0)

    def text(self, runs: int, sign: str = "") -> str:
        return f"{self.mean:{sign}.2f}" + (f" ± {self.std:.2f}" if runs > 1 else "")


@dataclass(frozen=True)
class Summary:
    """One setting, over several class orders and seeds."""

    runs: tuple[Result, ...]
    files: tuple[Path, ...] = ()  # where each run was saved

    @property
    def avg(self) -> Spread:
        return Spread.of([run.avg for run in self.runs])

    @property
    def last(self) -> Spread:
        return Spread.of([run.last for run in self.runs])

    @property
    def forgetting(self) -> Spread:
        return Spread.of([run.forgetting for run in self.runs])

    @property
    def validation(self) -> dict[str, Spread]:
        """`avg` and `last` on validation rows, or nothing if none were held out."""
        checks = [run.validation for run in self.runs if run.validation]
        return {name: Spread.of([getattr(check, name) for check in checks]) for name in ("avg", "last") if checks}

    @property
    def orders(self) -> int:
        return len({run.order for run in self.runs})

    @property
    def seeds(self) -> list[int]:
        return list(dict.fromkeys(run.seed for run in self.runs))

    @property
    def seconds(self) -> float:
        return statistics.fmean(run.seconds for run in self.runs)

    @property
    def trained_weights(self) -> int | None:
        """The most that any run trained, or None if none recorded it."""
        return max((run.trained_weights for run in self.runs if run.trained_weights is not None), default=None)

    def _repr_html_(self) -> str:
        """Return the table that Jupyter shows."""
        first = self.runs[0]
        rows = {
            "Method": " ".join([first.method, *(f"{name}={value}" for name, value in first.params.items())]),
            "Scenario": f"{first.cache.dataset}, B{first.base} Inc{first.increment}",
            "Runs": str(len(self.runs)),
        }
        rows |= {f"Validation {name.title()}": score.text(len(self.runs)) for name, score in self.validation.items()}
        for name in "avg", "last", "forgetting":
            rows[f"Test {name.title()}"] = getattr(self, name).text(len(self.runs))
        # MathJax would take the text between two $ for a formula.
        cells = "".join(f"<tr><th>{name}</th><td>{escape(text)}</td></tr>" for name, text in rows.items())
        return f'<table class="tex2jax_ignore mathjax_ignore">{cells}</table>'

    def to_dict(self) -> dict[str, Any]:
        """Return what `rapf run --json` prints."""
        first = self.runs[0]
        setting = "method", "params", "preset", "seed", "base", "increment", "label_noise", "device", "versions"
        each = "seed", "accuracy", "avg", "last", "forgetting", "pairs", "seconds", "warnings"
        return {
            **{name: getattr(first, name) for name in setting},
            "cache": asdict(first.cache),
            **{name: getattr(first, name) for name in ("method_code", "trained_weights", "keeps_rows", "caveat")},
            "scored_on": "test",
            "validation": {name: asdict(spread) for name, spread in self.validation.items()} or None,
            **{name: asdict(getattr(self, name)) for name in ("avg", "last", "forgetting")},
            "runs": [{"order": list(run.order), **{name: getattr(run, name) for name in each}} for run in self.runs],
            "files": [str(path) for path in self.files],
        }
