"""Which test images a setting's runs got wrong, when each was forgotten, and which class took it.

An image is forgotten in a run if it was right after some task and is wrong after the last. It was forgotten at the task
from which it stayed wrong, and lost to the class that it was taken for then. Tasks count from 1, as in every table.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from rapf.experiment.predictions import NOT_SCORED
from rapf.experiment.result import Result
from rapf.experiment.selection import gather
from rapf.report.answers import Answers, class_labels

FORGOTTEN, NEVER_RIGHT, WRONG = "forgotten", "never right", "wrong"  # the last where earlier tasks are not known


@dataclass(frozen=True)
class Mistake:
    """A test image that is wrong after the last task of one run. The fields are the columns of the CSV."""

    order: int | str
    seed: int
    row: int
    image: str | None
    label: str
    status: str
    task: int | None  # at which it was forgotten
    predicted: str  # after that task, or else after the last
    confidence: float | None
    neighbours: bool  # `label` and `predicted` were a neighbour pair in this run
    last_predicted: str


@dataclass(frozen=True)
class Confusion:
    label: str
    count: int
    neighbours: bool  # in a run in which it took an image


@dataclass(frozen=True)
class ClassErrors:
    """Counts are sums over the runs. Accuracies are their means, in percent."""

    label: str
    rows: int
    wrong: int
    forgotten: int | None
    first_accuracy: float | None  # just after the class's own task
    last_accuracy: float
    lost_to: list[Confusion]  # the classes that took its forgotten images, most first
    taken_for: list[Confusion]  # and those that took any of its images, forgotten or not


def neighbour_pairs(run: Result) -> set[tuple[int, int]]:
    """Return each pair both ways round. Pairs that were drawn at random are no neighbours."""
    pairs = [] if run.pairing == "random" else run.neighbours
    return {pair for old, new, _ in pairs for pair in ((old, new), (new, old))}


def mistakes(run: Result, answers: Answers, order: int | str, keys: Sequence[str] | None) -> Iterator[Mistake]:
    (classes, confidences), labels, pairs = answers.by_task, np.array(run.labels), neighbour_pairs(run)
    right, names, tasks = classes == labels, class_labels(run.names), len(classes)
    was_right, wrong_since = right.any(axis=0), tasks - right[::-1].argmax(axis=0)  # from 0
    for row in np.flatnonzero(~right[-1]).tolist():
        task = int(wrong_since[row]) if was_right[row] else tasks - 1
        label, predicted = run.labels[row], int(classes[task, row])
        yield Mistake(
            order=order,
            seed=run.seed,
            row=row,
            image=keys[row] if keys else None,
            label=names[label],
            status=FORGOTTEN if was_right[row] else WRONG if answers.lacking and tasks > 1 else NEVER_RIGHT,
            task=task + 1 if was_right[row] else None,
            predicted=names[predicted],
            confidence=None if answers.lacking else float(confidences[task, row]),
            neighbours=(label, predicted) in pairs,
            last_predicted=names[classes[-1, row]],
        )


def right_at_first(run: Result, answers: Answers) -> Counter[str]:
    """Count each class's test rows that were right just after its own task."""
    classes, labels, names = answers.by_task.classes, np.array(run.labels), class_labels(run.names)
    first = classes[(classes != NOT_SCORED).argmax(axis=0), np.arange(len(labels))]
    return Counter(names[label] for label in labels[first == labels])


def by_image(found: Iterable[Mistake]) -> list[list[Mistake]]:
    """Gather each image's mistakes. Those made in most runs come first, and among them the most confident."""
    images = gather(found, lambda mistake: mistake.row)
    return sorted(images, key=lambda runs: (-len(runs), -fmean(each.confidence or 0 for each in runs), runs[0].row))


def by_class(runs: Sequence[Result], found: Iterable[Mistake], first: Counter[str] | None) -> list[ClassErrors]:
    """Return the classes that have test rows, from the one that lost most. `first` sums `right_at_first`, if known."""
    names, classes = class_labels(runs[0].names), []
    of_class = {alike[0].label: alike for alike in gather(found, lambda mistake: mistake.label)}
    for number, count in sorted(Counter(runs[0].labels).items()):
        label, rows = names[number], count * len(runs)
        wrong = of_class.get(label, [])
        forgotten = [mistake for mistake in wrong if mistake.status == FORGOTTEN]
        classes.append(
            ClassErrors(
                label=label,
                rows=rows,
                wrong=len(wrong),
                forgotten=None if first is None else len(forgotten),
                first_accuracy=None if first is None else 100 * first[label] / rows,
                last_accuracy=100 * (rows - len(wrong)) / rows,
                lost_to=_confusions(forgotten),
                taken_for=_confusions(wrong),
            )
        )
    return sorted(classes, key=lambda each: (-(each.forgotten or 0), -each.wrong, each.last_accuracy))


def _confusions(found: Iterable[Mistake]) -> list[Confusion]:
    confusions = [
        Confusion(alike[0].predicted, len(alike), any(mistake.neighbours for mistake in alike))
        for alike in gather(found, lambda mistake: mistake.predicted)
    ]
    return sorted(confusions, key=lambda each: (-each.count, each.label))
