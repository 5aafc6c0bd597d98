"""`Errors`: what `rapf errors` shows of one setting, as tables, a page, CSV and JSON."""

from base64 import b64encode
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from rich.console import Console

from rapf.errors import some
from rapf.experiment.result import Result
from rapf.experiment.selection import gather
from rapf.files import publish
from rapf.report import formats
from rapf.report.answers import answers
from rapf.report.compare import order_names
from rapf.report.forgetting import (
    FORGOTTEN,
    ClassErrors,
    Mistake,
    by_class,
    by_image,
    mistakes,
    neighbour_pairs,
    right_at_first,
)
from rapf.report.groups import Group, Row
from rapf.report.table import Table, counted, in_terminal
from rapf.report.tables import describe_cache
from rapf.terminal import log

NEIGHBOURS = "\N{DAGGER}"
_IN_TERMINAL = 10  # classes, and images
_CLASSES_ON_PAGE, _IMAGES_ON_PAGE, _IMAGES_A_CLASS = 20, 280, 42
_CONFUSIONS = 3  # of a class
_RUNS_AN_IMAGE = 3


@dataclass(frozen=True, repr=False, eq=False)
class Errors:
    """One setting's mistakes. Tables and the page show the forgotten images or, if there is none, the wrong ones."""

    setting: str
    table: str
    runs: Sequence[Result]
    classes: list[ClassErrors]  # from the one that lost most
    images: list[Mistake]  # one for each run and image that is wrong at the end, the forgotten ones first
    forgotten: int | None  # how many of those are. None if no earlier task's predictions are known
    lacking: Sequence[str] = ()  # what cannot be shown, and why
    thumbnails: Mapping[int, bytes] = field(default_factory=dict)  # JPEG files, by row

    @classmethod
    def of(cls, group: Group, row: Row, keys: Sequence[str] | None) -> "Errors":
        orders = order_names(row.summary.runs)
        runs = sorted(map(row.whole, row.summary.runs), key=lambda run: (list(orders).index(run.order), run.seed))
        answered = [(run, answers(run)) for run in runs]
        lacking = list(dict.fromkeys(each.lacking for _, each in answered if each.lacking))
        complete = [(run, each) for run, each in answered if not each.lacking]
        if complete and lacking:
            lacking[0] = f"{len(runs) - len(complete):,} of the {len(runs):,} runs had to be left out. {lacking[0]}"
        runs = [run for run, _ in complete or answered]

        found = [one for run, each in complete or answered for one in mistakes(run, each, orders[run.order], keys)]
        forgotten = [each for each in found if each.status == FORGOTTEN]
        others = [each for each in found if each.status != FORGOTTEN]
        images = [each for some_of in (forgotten, others) for image in by_image(some_of) for each in image]
        first = sum((right_at_first(*each) for each in complete), Counter[str]()) if complete else None
        classes = by_class(runs, found, first)
        return cls(row.label, group.title, runs, classes, images, len(forgotten) if complete else None, lacking)

    def to_dict(self) -> dict[str, Any]:
        """Return what `rapf errors --json` prints."""
        return {
            "setting": self.setting,
            "table": self.table,
            "runs": [{"order": self._orders[r.order], "seed": r.seed, "class_order": list(r.order)} for r in self.runs],
            "rows": self._rows,
            "wrong": len(self.images),
            "forgotten": self.forgotten,
            "forgotten_by_task": self._by_task,
            "classes": [asdict(each) for each in self.classes],
            "images": [dict(vars(each)) for each in self.images],
            "notes": [*self.lacking, *self._caveats()],
        }

    def tables(self) -> list[Table | str]:
        """Return the tables and notes that `rapf errors` prints."""
        totals = [("Wrong at the end", f"{len(self.images):,}, or {self._fraction(len(self.images))}")]
        if self.forgotten:
            at = (f"{count:,} at task {task}" for task, count in enumerate(self._by_task or [], start=1) if count)
            totals += [("Forgotten", f"{self.forgotten:,}, or {self._fraction(self.forgotten)}"), ("", some(at, 20))]
        blocks: list[Table | str] = [Table(facts=[*self._facts(), *totals]), ""]
        if self.images:
            blocks += [self._class_table(_IN_TERMINAL), self._image_table()]
        return [*blocks, *self._notes()]

    def __repr__(self) -> str:
        return in_terminal(self.tables(), Console(width=1000, color_system=None, force_jupyter=False))

    def _repr_html_(self) -> str:
        tables = [self._class_table(_IN_TERMINAL), self._image_table()] if self.images else []
        return formats.html("notebook.html", tables=tables, notes=[f"{self.setting} on {self.table}.", *self._notes()])

    @cached_property
    def gallery(self) -> list[tuple[ClassErrors, list[list[Mistake]], int]]:
        """The classes on the page, each with its images that are shown, and the number of those that are not."""
        classes = self._losers[:_CLASSES_ON_PAGE]
        most = min(_IMAGES_A_CLASS, _IMAGES_ON_PAGE // max(len(classes), 1))
        images = {alike[0][0].label: alike for alike in gather(self._shown, lambda image: image[0].label)}
        return [(each, images[each.label][:most], len(images[each.label][most:])) for each in classes]

    def write(self, out: Path) -> None:
        text = self._page() if out.suffix.lower() == ".html" else self._csv()
        with publish(out) as temporary:
            temporary.write_text(text, encoding="utf-8", newline="")
        for lack in self.lacking:
            log.warning("%s", lack)

    def _csv(self) -> str:
        return formats.csv_text([[each.name for each in fields(Mistake)], *(vars(m).values() for m in self.images)])

    def _page(self) -> str:
        """Return one HTML page that has no script and loads nothing."""
        return formats.html(
            "errors.html",
            errors=self,
            facts=self._facts(),
            fraction=self._fraction,
            by_task=self._by_task,
            losers=len(self._losers),
            table=self._class_table(_CLASSES_ON_PAGE),
            pictures={row: b64encode(jpeg).decode() for row, jpeg in self.thumbnails.items()},
            notes=self._notes(),
            run_name=self._run_name,
            runs_an_image=_RUNS_AN_IMAGE,
            most_confusions=_CONFUSIONS,
            mark=NEIGHBOURS,
        )

    @cached_property
    def _orders(self) -> dict[tuple[int, ...], int | str]:
        return order_names(self.runs)

    @property
    def _rows(self) -> int:
        return sum(each.rows for each in self.classes)

    @property
    def _by_task(self) -> list[int] | None:
        counts = Counter(each.task for each in self.images)
        return None if self.forgotten is None else [counts[task + 1] for task in range(len(self.runs[0].correct))]

    @cached_property
    def _shown(self) -> list[list[Mistake]]:
        return gather(self.images[: self.forgotten or None], lambda mistake: mistake.row)

    @property
    def _losers(self) -> list[ClassErrors]:
        return [each for each in self.classes if (each.forgotten if self.forgotten else each.wrong)]

    def _fraction(self, count: int) -> str:
        runs = f" \N{MULTIPLICATION SIGN} {len(self.runs):,} runs" if len(self.runs) > 1 else ""
        return f"{count / self._rows:.1%} of {counted(len(self.runs[0].labels), 'test image')}{runs}"

    def _run_name(self, order: int | str, seed: int) -> str:
        """Name a run by what tells it from the others."""
        words = [f"order {order}"] if len(self._orders) > 1 else []
        return ", ".join([*words, f"seed {seed}"] if len({run.seed for run in self.runs}) > 1 else words)

    def _facts(self) -> list[tuple[str, str]]:
        seeds = sorted({run.seed for run in self.runs})
        runs = f"{'orders' if len(self._orders) > 1 else 'order'} {some(self._orders.values(), 10)}; "
        runs += f"{'seeds' if len(seeds) > 1 else 'seed'} {some(seeds, 10)}"
        cache = describe_cache(self.runs[0].cache)
        return [("Setting", self.setting), ("Scenario", self.table), ("Cache", cache), ("Runs", runs)]

    def _class_table(self, most: int) -> Table:
        rows = []
        for each in self._losers[:most]:
            count, to = (each.forgotten, each.lost_to) if self.forgotten else (each.wrong, each.taken_for)
            others = some((f"{_marked(other.label, other.neighbours)} ({other.count:,})" for other in to), _CONFUSIONS)
            first = [f"{each.first_accuracy:.1f}"] if self.forgotten else []
            rows.append([each.label, f"{count:,} of {each.rows:,}", others, *first, f"{each.last_accuracy:.1f}"])
        if self.forgotten:
            accuracies = [("Accuracy", when) for when in ("when new", "at end")]
            return Table(
                "The classes that lost most", ["Class", "Forgotten", "Lost to", *accuracies], rows, words=(0, 2)
            )
        return Table("The classes with most mistakes", ["Class", "Wrong", "Taken for", "Accuracy"], rows, words=(0, 2))

    def _image_table(self) -> Table:
        """An image has a line for its first run."""
        rows = []
        for first, *others in self._shown[:_IN_TERMINAL]:
            cells: dict[str, object] = {"Image": first.image} if first.image else {"Test row": first.row}
            cells["Class"] = first.label
            if len(self.runs) > 1:
                cells |= {"In runs": f"{1 + len(others)} of {len(self.runs)}"}
                cells |= {"Such as": self._run_name(first.order, first.seed)}
            cells |= {"At task": first.task} if self.forgotten else {}
            cells["Taken for"] = _marked(first.predicted, first.neighbours)
            rows.append(cells | ({} if first.confidence is None else {"Confidence": f"{first.confidence:.2f}"}))
        title = f"{'Forgotten' if self.forgotten else 'Wrong'} images: {len(rows)} of {len(self._shown):,}"
        words = [place for place, name in enumerate(rows[0]) if name in ("Image", "Class", "Such as", "Taken for")]
        return Table(title, list(rows[0]), [list(row.values()) for row in rows], words=words)

    def _notes(self) -> list[str]:
        if not self.images:
            what = "Every test image is right after the last task."
        elif self.forgotten:
            what = (
                "A forgotten image was right after some task, and is wrong after the last. "
                "Its task is the one from which it stayed wrong, and it is lost to the class it was taken for then."
            )
        elif len(self.runs[0].correct) == 1:
            what = "With one task nothing can be forgotten, so these are the images that are wrong."
        elif self.forgotten == 0:
            what = "Nothing was forgotten. These images were never right."
        else:
            what = "These images are wrong after the last task. Which of them were right before is not known."
        notes = [what]
        if len(self.runs) > 1 and self.images:
            notes.append(f"Counts add up the {len(self.runs):,} runs, and accuracies are their means.")
        if any(mistake.neighbours for image in self._shown for mistake in image):
            notes.append(f"{NEIGHBOURS} The two classes were a neighbour pair.")
        return [*notes, *self._caveats(), *self.lacking]

    def _caveats(self) -> list[str]:
        notes = [f"Order {name} is {some(order, 8)}." for order, name in self._orders.items() if isinstance(name, str)]
        if cut := [run for run in self.runs if neighbour_pairs(run) and len(run.neighbours) < sum(run.pairs)]:
            notes.append(f"Only a run's {len(cut[0].neighbours):,} nearest pairs were saved, and count as neighbours.")
        if self.runs[0].label_noise:
            notes.append("Label noise changed only training labels. These test images have their true classes.")
        return notes


def _marked(label: str, neighbours: bool) -> str:
    return label + NEIGHBOURS if neighbours else label
