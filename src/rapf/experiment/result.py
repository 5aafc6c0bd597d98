"""What a run counted, and the metrics that follow from it. Accuracies are in percent."""

import hashlib
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from html import escape
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from rapf.cache.embeddings import Backbone, Cache
from rapf.errors import RapfError
from rapf.experiment.predictions import TaskPredictions
from rapf.incremental.scenario import Scenario

PAIRING = "pairs"  # the parameter of a method that says how it pairs old with new classes
_HASH_DIGITS = 8
Unsaved = Annotated[Any, Field(exclude=True)]  # a field that the JSON does not hold
# The attributes of a result that JSON gives once, and for each run.
_SETTING_KEYS = (
    *("method", "params", "preset", "paper_values", "seed", "base", "increment", "label_noise", "protocol"),
    *("device", "versions", "method_code", "trained_weights", "keeps_rows", "caveat"),
)
_RUN_KEYS = (
    *("seed", "accuracy", "avg", "weighted_avg", "last", "forgetting", "pairs", "seconds", "warnings", "matrix"),
    *("backward_transfer", "base_accuracy", "new_accuracy", "harmonic_mean", "group_accuracy", "state_bytes"),
    *("train_rows", "also_scored"),
)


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


@dataclass(frozen=True)
class Retention:
    """Accuracy on another cache's test rows, labelled by its text features alone."""

    sha256: str
    zero_shot: float | None  # of the frozen features. None if the text does not share their space
    accuracy: list[float]  # after each task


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
    tasks: list[dict[str, int | float]] = field(repr=False)  # [task]: the method's own metrics
    warnings: dict[str, str] = field(repr=False)
    names: tuple[str, ...] = field(repr=False)  # [class], in the cache's numbering, as are the next two
    labels: list[int] = field(repr=False)  # [test row]
    predictions: list[int] = field(repr=False)  # [test row], after the last task
    label_noise: float = 0.0  # the fraction of training labels that were made wrong
    validation: Validation | None = field(default=None, repr=False)  # None if every training row was trained on
    trained_weights: int | None = None
    keeps_rows: bool = False  # the method stores exemplars
    caveat: str | None = None  # how the method differs from the published one
    neighbours: list[tuple[int, int, float]] = field(default_factory=list, repr=False)  # (old, new, text distance)
    text_distances: list[int] = field(default_factory=list, repr=False)  # all (old, new) pairs: a histogram from 0 to 2
    runs_together: int = 1  # how many runs were trained at once. They divide their time by the rows each trained on
    # A digest of the method's code: None if it was not recorded, and "unidentified-..." if none was found.
    method_code: str | None = None
    method_source: str | None = None  # where a user's method came from, as "ideas.py:Distilled". Only for showing
    is_reference: bool = False  # the method is not incremental, so it is shown beside the others but never ranked
    task_sizes: tuple[int, ...] = ()  # where a base and an increment cannot describe them
    protocol: dict[str, Any] = field(default_factory=dict)  # the options that limited the training rows
    train_rows: list[int] | None = field(default=None, repr=False)  # [task]
    state_bytes: int | None = None  # of the arrays that the method keeps, after the last task
    group_accuracy: dict[str, float] = field(default_factory=dict, repr=False)  # final, on a protocol's sets of classes
    zero_shot: float | None = field(default=None, repr=False)  # its Last, if the text shares the images' space
    retention: dict[str, Retention] = field(default_factory=dict, repr=False)  # by dataset
    paper_values: dict[str, Any] = field(default_factory=dict, repr=False)  # where defaults followed the data instead
    predictions_sha256: str | None = field(default=None, repr=False)  # of the file with every task's predictions
    predictions_file: Unsaved = field(default=None, repr=False, compare=False)  # that file's bytes, or its path
    state: Unsaved = field(default=None, repr=False, compare=False)  # what the learner saved, if a model is wanted

    def by_task(self) -> TaskPredictions:
        """Return the predictions and confidences after every task."""
        return TaskPredictions.unpacked(self.packed_predictions())

    def packed_predictions(self) -> bytes:
        if self.predictions_sha256 is None:
            raise RapfError(
                f"This run of {self.method} was stored with only its last task's predictions. Run it again."
            )
        content = self.predictions_file
        if isinstance(content, Path):
            content = content.read_bytes() if content.is_file() else b""
        if not isinstance(content, bytes) or hashlib.sha256(content).hexdigest() != self.predictions_sha256:
            raise RapfError(f"The predictions {self.predictions_file} are missing or damaged. Run it again.")
        return content

    @property
    def accuracy(self) -> list[float]:
        """A_t: after each task, the fraction of test rows of all classes so far that were right."""
        return _accuracy(self.correct, self.test_rows)

    @property
    def avg(self) -> float:
        return statistics.fmean(self.accuracy)

    @property
    def weighted_avg(self) -> float:
        """Avg as the paper takes it: each A_t counts by the classes that its task brought."""
        brought = [after - before for before, after in pairwise([0, *self.classes])]
        return statistics.fmean(self.accuracy, brought)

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
    def matrix(self) -> list[list[float]]:
        """[t][s]: the accuracy on the test rows of task s after task t, for s up to t."""
        return [[100 * right / rows for right, rows in zip(row, self.test_rows, strict=False)] for row in self.correct]

    @property
    def backward_transfer(self) -> float:
        """The mean, over every task but the last, of its final accuracy less that just after it was learned."""
        *earlier, final = self.matrix
        return statistics.fmean([final[task] - row[task] for task, row in enumerate(earlier)] or [0])

    @property
    def base_accuracy(self) -> float:
        """The final accuracy on the first task's classes."""
        return self.matrix[-1][0]

    @property
    def new_accuracy(self) -> float | None:
        """The final accuracy on the classes of all later tasks, if there are any."""
        return 100 * sum(self.correct[-1][1:]) / sum(self.test_rows[1:]) if len(self.correct) > 1 else None

    @property
    def harmonic_mean(self) -> float | None:
        """Of the accuracies on base and on new classes."""
        new = self.new_accuracy
        return None if new is None else float(statistics.harmonic_mean([self.base_accuracy, new]))

    @property
    def also_scored(self) -> dict[str, list[float]]:
        return {name: retention.accuracy for name, retention in self.retention.items()}

    @property
    def scenario(self) -> Scenario:
        return Scenario(self.base, self.increment, self.task_sizes, self.label_noise, **self.protocol)

    @property
    def preset_name(self) -> str:
        """Where its defaults came from, as tables say it."""
        return self.preset or ("data" if self.paper_values else "the method's defaults")

    @property
    def defaults_note(self) -> str | None:
        """Say where the defaults left the paper's."""
        changes = [f"{name}={self.params[name]} (paper: {value})" for name, value in self.paper_values.items()]
        return f"Defaults that follow the data: {', '.join(changes)}." if changes else None

    @property
    def version(self) -> tuple[str, int, str | None]:
        """The method as it was when it ran. Runs of two versions are never averaged."""
        return self.method, self.method_version, self.method_code

    @property
    def conditions(self) -> tuple[str, tuple[str, ...], float]:
        """The cache, scenario and validation fraction. Only runs that share them are compared."""
        held_out = self.validation.fraction if self.validation else 0
        return self.cache.sha256, tuple(self.scenario.flags()), held_out

    @property
    def classes(self) -> list[int]:
        """The number of classes so far, after each task."""
        regular = [self.base or self.increment, *[self.increment] * (len(self.correct) - 1)]
        return list(accumulate(self.task_sizes or regular))

    @property
    def pairs(self) -> list[int]:
        """The number of neighbour pairs in each task."""
        return [int(task.get("pairs", 0)) for task in self.tasks]

    @property
    def pairing(self) -> object:
        """How `neighbours` were chosen, if the method has any: "text" (nearer than `threshold`), "random" or "none"."""
        return self.params.get(PAIRING)

    @property
    def threshold(self) -> object:
        return self.params.get("alpha")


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
    def weighted_avg(self) -> Spread:
        return Spread.of([run.weighted_avg for run in self.runs])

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

    def measures(self) -> dict[str, Spread]:
        """Return the further measures that every run has, by the names that tables give them."""
        each = []
        for run in self.runs:
            found = {"Backward transfer": run.backward_transfer, "Base classes": run.base_accuracy}
            found |= {f"{name.title()} classes": accuracy for name, accuracy in run.group_accuracy.items()}
            optional = {"New classes": run.new_accuracy, "Harmonic mean": run.harmonic_mean}
            found |= {name: value for name, value in optional.items() if value is not None}
            each.append(found | {f"On {name}": accuracies[-1] for name, accuracies in run.also_scored.items()})
        shared = [name for name in each[0] if all(name in found for found in each)]
        return {name: Spread.of([found[name] for found in each]) for name in shared}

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

    @property
    def state_bytes(self) -> int | None:
        return max((run.state_bytes for run in self.runs if run.state_bytes is not None), default=None)

    def _repr_html_(self) -> str:
        """Return the table that Jupyter shows."""
        first = self.runs[0]
        rows = {
            "Method": " ".join([first.method, *(f"{name}={value}" for name, value in first.params.items())]),
            "Scenario": f"{first.cache.dataset}, {first.scenario}",
            "Runs": str(len(self.runs)),
        }
        rows |= {"Note": first.defaults_note} if first.defaults_note else {}
        rows |= {f"Validation {name.title()}": score.text(len(self.runs)) for name, score in self.validation.items()}
        for name in "avg", "last", "forgetting":
            rows[f"Test {name.title()}"] = getattr(self, name).text(len(self.runs))
        # MathJax would take the text between two $ for a formula.
        cells = "".join(f"<tr><th>{name}</th><td>{escape(text)}</td></tr>" for name, text in rows.items())
        return f'<table class="tex2jax_ignore mathjax_ignore">{cells}</table>'

    def to_dict(self) -> dict[str, Any]:
        """Return what `rapf run --json` prints."""
        first = self.runs[0]
        return {
            **{name: getattr(first, name) for name in _SETTING_KEYS},
            "cache": asdict(first.cache),
            "classes": first.classes,
            "zero_shot": first.zero_shot,
            "also_zero_shot": {name: retention.zero_shot for name, retention in first.retention.items()},
            "scored_on": "test",
            "validation": {name: asdict(spread) for name, spread in self.validation.items()} or None,
            **{name: asdict(getattr(self, name)) for name in ("avg", "weighted_avg", "last", "forgetting")},
            "runs": [
                {"order": list(run.order), **{name: getattr(run, name) for name in _RUN_KEYS}} for run in self.runs
            ],
            "files": [str(path) for path in self.files],
        }


def distinct_names(caches: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Return a distinct name for each (name, hash), by hash. Of two names for one cache, the first counts."""
    names: dict[str, str] = {}
    for name, sha256 in caches:
        names.setdefault(sha256, name.removesuffix(f" {sha256[:_HASH_DIGITS]}"))
    taken = list(names.values())
    return {
        sha256: name if taken.count(name) == 1 else f"{name} {sha256[:_HASH_DIGITS]}" for sha256, name in names.items()
    }


def named_alike(results: Sequence[Result]) -> list[Result]:
    """Name the caches so that a name means the same one in every result. Their accuracies are averaged by name."""
    names = distinct_names((name, each.sha256) for result in results for name, each in result.retention.items())
    return [replace(run, retention={names[each.sha256]: each for each in run.retention.values()}) for run in results]
