"""The rows of an experiment file that do not run here: logs, rows of the RAPF paper, and figures with a source.

Each fills only the cells of its own dataset and scenario.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rapf.cache.embeddings import Cache
from rapf.errors import RapfError, some, within
from rapf.experiment.experiment_file import ExperimentFile, FileRow
from rapf.experiment.published import CITATION, CLASSES, TEST_ROWS, Published, published_as
from rapf.experiment.selection import gather
from rapf.extract.options import DEFAULT_MODEL
from rapf.files import user_path
from rapf.incremental.scenario import USUAL_INCREMENT, Scenario, scenario_options
from rapf.report.groups import Row
from rapf.report.layout import Entry, Layout, Quote
from rapf.report.logs import LoggedRun, is_called, logged_rows, read_logs
from rapf.terminal import log

_OTHER_SPLIT = 0.05  # a copy of a dataset has its number of test images, within this fraction


@dataclass(frozen=True)
class Dataset:
    """What is known of a dataset even before it is extracted."""

    name: str
    benchmark: str | None
    classes: int
    test_rows: int
    caveats: Mapping[str, str] = field(default_factory=dict)  # how it differs from the published one
    parts: Sequence[int] = ()  # the classes of each, if it joins several

    @classmethod
    def of(cls, cache: Cache) -> "Dataset":
        origin, sizes = cache.provenance, (len(cache.train.ids), len(cache.test.labels))
        return cls(origin.dataset, origin.benchmark, *sizes, origin.caveats, [size for _, size in origin.parts])


@dataclass(frozen=True)
class _Column:
    names: tuple[str, str]
    data: Dataset
    scenario: Scenario

    def mismatch(self, dataset: str, classes: int, scenario: Scenario) -> str:
        """Say why figures on this dataset and scenario do not belong here, if they do not."""
        data, name = self.data, self.names[0]
        if data.benchmark != dataset:
            if data.benchmark or not any(is_called(ours, data.classes, dataset) for ours in (data.name, name)):
                return f"{name} is not {dataset}"
            if classes == CLASSES.get(dataset) and abs(data.test_rows / TEST_ROWS[dataset] - 1) > _OTHER_SPLIT:
                return f"{name} has {data.test_rows:,} test rows, and {dataset} has {TEST_ROWS[dataset]:,}"
        if data.classes != classes:
            return f"{name} has {data.classes:,} classes, not {classes:,}"
        return "" if scenario == self.scenario else f"{', '.join(self.names)} is not {scenario}"

    @property
    def caveats(self) -> tuple[str, ...]:
        return tuple(f"{self.names[0]}: {text}" for topic, text in self.data.caveats.items() if topic != "names")


def plan_layout(file: ExperimentFile, folder: Path, datasets: Mapping[str, Dataset]) -> Layout:
    """Return the file's tables with all that is quoted in place. Our own runs are entered when they have finished."""
    columns = {}
    for name, data in datasets.items():
        for scenario, given in file.datasets[name].scenarios.items():
            with within(f"The tasks on {name}, {scenario}"):
                usual = USUAL_INCREMENT.get(data.benchmark or "")
                tasks = Scenario.of(scenario_options(given), data.classes, data.parts, usual)
            columns[name, scenario] = _Column((name, scenario), data, tasks)

    entries = []
    for table, part in file.tables.items():
        shown = [columns[names] for names in file.columns(table)]
        for name, row in part.rows.items():
            empty = {column.names: Entry(table, name, column.names) for column in shown}
            with within(name):
                entries += _filled(row, [(column, empty[column.names]) for column in shown], folder)
    captions = {table: (part.caption, part.label) for table, part in file.tables.items()}
    return Layout(captions, entries, file.choose, file.validation)


Cells = Sequence[tuple[_Column, Entry]]


def _filled(row: FileRow, cells: Cells, folder: Path) -> list[Entry]:
    if row.log:
        entries, mismatches = _from_logs(row, cells, folder)
    elif row.paper:
        entries, mismatches = _from_paper(published_as(row.paper), cells)
    else:
        return [replace(entry, quote=_as_given(row, column)) for column, entry in cells]
    if any(entry.logged or entry.quote for entry in entries):
        return entries
    note = f"{entries[0].row} has no figures for these datasets and scenarios: {some(dict.fromkeys(mismatches))}."
    log.warning("%s", note)
    return [replace(entry, notes=(note,)) for entry in entries]


def _as_given(row: FileRow, column: _Column) -> Quote | None:
    dataset, scenario = column.names
    if not (metrics := row.quote.get(dataset, {}).get(scenario)):
        return None
    return _quote(" ".join((row.source or "").split()), column, metrics, row.exemplars)


def _quote(source: str, column: _Column, metrics: Mapping[str, tuple[float, float | None]], keeps_rows: bool) -> Quote:
    metrics = dict(metrics)
    if len(set(map(len, column.scenario.tasks(tuple(range(column.data.classes)))))) == 1:  # the two Avgs are one
        metrics = {name.removeprefix("weighted_"): value for name, value in metrics.items()}
    return Quote(source, column.data.name, column.scenario, metrics, keeps_rows)


def _from_paper(rows: Sequence[tuple[str, Published]], cells: Cells) -> tuple[list[Entry], list[str]]:
    entries, mismatches = [], []
    for column, entry in cells:
        faults = [column.mismatch(row.dataset, CLASSES[row.dataset], row.scenario) for _, row in rows]
        if "" in faults:
            table, row = rows[faults.index("")]
            given = {"weighted_avg": row.avg, "last": row.last}
            metrics = {name: (value, None) for name, value in given.items() if value is not None}
            quote = _quote(f"{CITATION}, Table {table}", column, metrics, row.keeps_rows)
            entry = replace(entry, quote=replace(quote, model=DEFAULT_MODEL), notes=column.caveats)
        entries.append(entry)
        others = [f"{column.names[0]} is not {row.dataset}" for _, row in rows]
        nearest = [fault for fault, other in zip(faults, others, strict=True) if fault != other]
        mismatches += nearest or [f"{column.names[0]} is none of its datasets"]
    return entries, mismatches


def _from_logs(row: FileRow, cells: Cells, folder: Path) -> tuple[list[Entry], list[str]]:
    paths = [folder / user_path(path) for path in row.log]
    runs, _ = read_logs(paths)
    if not runs:
        raise RapfError(f"There is no finished run in {some(paths)}. Let one finish, or leave out the row.")
    every = [
        each for alike in gather(runs, lambda run: (run.cache.dataset, *run.classes)) for each in logged_rows(alike)
    ]
    if not (picked := [each for each in every if _words(row.pick or "") <= _words(each.label)]):
        raise RapfError(f"No run of its logs is '{row.pick}'. Give `pick` words of one of: {_labels(every)}.")

    entries, mismatches = [], []
    for column, entry in cells:
        faults = [
            column.mismatch(run.cache.dataset, run.classes[-1], run.scenario) for run in (r.first for r in picked)
        ]
        found = [each for each, fault in zip(picked, faults, strict=True) if not fault]
        found = [each for each in found if _words(each.label) == _words(row.pick or "")] or found
        if len(found) > 1:
            raise RapfError(
                f"Its logs have {len(found)} rows for {', '.join(column.names)}. "
                f"Add `pick`, with words of one: {_labels(found)}."
            )
        for each in found:
            own = tuple(run for run in each.summary.runs if isinstance(run, LoggedRun))
            note = f"{entry.row} under {', '.join(column.names)} is {each.label}, from {each.source}."
            entry = replace(entry, logged=own, notes=(note,))
        entries.append(entry)
        mismatches += faults
    return entries, mismatches


def _words(text: str) -> set[str]:
    """Return the words of a log's label. "repeat 1" is one, lest 1 be taken for another number."""
    return set(re.findall(r"repeat \d+|[^\s,()]+", text.lower()))


def _labels(rows: Sequence[Row]) -> str:
    return some(dict.fromkeys(f"'{row.label}'" for row in rows), 20)
