"""The tables that a paper prints, across datasets and scenarios: accuracy, its ablation, and cost."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rapf.errors import some
from rapf.experiment.result import Result, Summary
from rapf.experiment.selection import gather, paired_difference
from rapf.experiment.spec import MAIN_CAPTION
from rapf.report.groups import Group, Row
from rapf.report.layout import Layout, Quote
from rapf.report.table import Cell, Table, counted
from rapf.report.tables import (
    COSTS,
    EXEMPLARS,
    QUOTED,
    cost_cells,
    cost_note,
    label_cell,
    mark_notes,
    method_notes,
    rows_on_shared_orders,
    score_cells,
)

Column = Mapping[str, Row | Quote]  # by the row's name
Columns = Mapping[tuple[str, str], Column]  # by dataset and scenario

KINDS = "main", "ablation", "cost"
_METRICS = {"avg": "Avg", "weighted_avg": "Weighted Avg", "last": "Last"}
_ABSENT = "\N{EN DASH}"
_MOST_SCENARIOS = 6  # across a page
_COST_CAPTION = "The cost of one run: trained weights, state kept between tasks, and time."


@dataclass(frozen=True)
class Sheet:
    """A table's contents, before they are laid out."""

    kind: str  # one of KINDS
    head: Table  # its title, notes and label
    names: list[str]  # of the rows
    columns: Columns

    def costs(self) -> "Sheet":
        """Return the sheet of what its own runs cost."""
        columns = {key: own for key, column in self.columns.items() if (own := _ours(column))}
        names = [name for name in self.names if any(name in column for column in columns.values())]
        return Sheet("cost", Table(_COST_CAPTION, label=f"{self.head.label}-cost"), names, columns)

    def tables(self, marks: bool) -> list[Table]:
        """Return the table, in several parts if a page is too narrow."""
        tables, items, head = [], list(self.columns.items()), self.head
        for number, start in enumerate(range(0, len(items), _MOST_SCENARIOS), start=1):
            columns = dict(items[start : start + _MOST_SCENARIOS])
            if self.kind == "cost":
                table = _cost_table(self.names, columns)
            else:
                table = _accuracy_table(self.names, columns, marks, changes=self.kind == "ablation")
            title, label = f"{head.title} Part {number}.", f"{head.label}-{number}"
            table = replace(table, title=title if start else head.title, label=label if start else head.label)
            tables.append(replace(table, notes=list(dict.fromkeys([*table.notes, *head.notes]))))
        return tables

    def records(self) -> Iterator[dict[str, Any]]:
        """Yield each cell's unrounded figures."""
        for names, column in self.columns.items():
            for name, cell in {**column, **_comparable(column)}.items():
                place = {"table": self.kind, "column": ", ".join(names), "setting": name}
                yield place | (_quote_record(cell) if isinstance(cell, Quote) else _run_record(cell))


def sheet_of_groups(groups: Sequence[Group], title: str = "") -> Sheet:
    """Return a main table with a row for each method, or for each of its settings where none was chosen."""
    caches = {(group.first.cache.dataset, group.first.cache.sha256) for group in groups}  # a log has no hash
    # A label has each parameter that varies in any column, so that one setting is one row across them all.
    unranked = [row for group in groups if not group.validation for row in group.settings]
    varied = {(row.method, name) for row in unranked for name in row.varied}
    columns = {}
    for group in (group for own in gather(groups, lambda group: group.first.cache.dataset) for group in own):
        dataset, scenario = group.first.cache.dataset, str(group.first.scenario)
        if sum(name == dataset for name, _ in caches) > 1:
            dataset += f" ({group.first.cache.sha256[:8] or 'logs'})"
        if group.validation:  # the rows are ranked, so the first of each method is its best
            scenario += f", validation {group.validation:g}"
            rows = [replace(own[0], name="", varied=()) for own in gather(group.rows, lambda row: row.method)]
        else:
            rows = [
                replace(row, name="", varied=tuple(name for name in row.params if (row.method, name) in varied))
                for row in group.rows
            ]
        columns[dataset, scenario] = {row.label: row for row in rows + group.logged}
    notes = ["A method's parameters may differ between columns. The table of each dataset and scenario gives them."]
    if any(group.validation for group in groups):
        notes.append("Where validation rows were held out, they were not trained on, and chose each method's setting.")
    names = list(dict.fromkeys(name for column in columns.values() for name in column))
    return Sheet("main", Table(title + MAIN_CAPTION, notes=notes, label="tab:main"), names, columns)


def sheets_of_file(layout: Layout, saved: Mapping[str, tuple[Path, Result]], named: bool) -> list[Sheet]:
    """Return an experiment file's tables. `saved` has runs by their files' names. If `named`, a note names the file."""
    sheets = []
    for kind, (caption, label) in layout.captions.items():
        entries = [entry for entry in layout.entries if entry.table == kind]
        columns: dict[tuple[str, str], dict[str, Row | Quote]] = {entry.column: {} for entry in entries}
        choices, gone = defaultdict(list), []
        for entry in entries:
            if not all(name in saved for name in entry.runs):
                gone.append(f"{entry.row} under {', '.join(entry.column)}")
            elif entry.runs:
                files, runs = zip(*(saved[name] for name in entry.runs), strict=True)
                columns[entry.column][entry.row] = Row(Summary(runs, files))
                if entry.chosen:
                    choices[entry.row].append(f"{entry.chosen} on {', '.join(entry.column)}")
            elif entry.logged or entry.quote:
                columns[entry.column][entry.row] = entry.quote or entry.logged_row
        notes = [note for entry in entries for note in entry.notes]
        notes += [
            f"{row} was chosen by {layout.choose.title()} on {100 * layout.validation:g}% of the training rows, held "
            f"out, and then trained on all of them: {'; '.join(values)}."
            for row, values in choices.items()
        ]
        if gone:
            notes.append(f"Runs are missing of {some(gone)}. Run rapf sweep on the experiment file again.")
        notes += [f"This table is that of {layout.name}."] if named else []
        names = list(dict.fromkeys(entry.row for entry in entries))
        sheets.append(Sheet(kind, Table(caption, notes=notes, label=label), names, columns))
    return sheets


def _ours(column: Column) -> dict[str, Row]:
    return {name: row for name, row in column.items() if isinstance(row, Row) and not row.is_logged}


def _comparable(column: Column) -> dict[str, Row]:
    """Return our rows on the class orders that they all share, or nothing if they share none."""
    ours = _ours(column)
    return dict(zip(ours, rows_on_shared_orders(list(ours.values())), strict=False))


def _grid(names: list[str], columns: Columns, cells_of: Callable[[Column], dict[str, dict[str, Cell]]]) -> Table:
    """Return a row for each name. `cells_of` gives a scenario's cells, by their heading and then by the row's name."""
    headings: list[tuple[str, ...]] = [("Method",)]
    body = {name: [Cell(name)] for name in names}
    for place, column in columns.items():
        for heading, by_name in cells_of(column).items():
            headings.append((*place, heading))
            for name in names:
                body[name].append(by_name.get(name, Cell(_ABSENT)))
        for name, row in column.items():
            if isinstance(row, Row):
                label = label_cell(name, row)
            else:
                label = Cell(name, marks=(EXEMPLARS if row.keeps_rows else "") + QUOTED)
            body[name][0] = max(body[name][0], label, key=lambda cell: len(cell.marks))
    return Table("", headings, list(body.values()), mark_notes(body.values()))


def _cost_table(names: list[str], columns: Columns) -> Table:
    def cells_of(column: Column) -> dict[str, dict[str, Cell]]:
        costs = {name: cost_cells(row.summary) for name, row in _ours(column).items()}
        return {heading: {name: Cell(own[heading]) for name, own in costs.items()} for heading in COSTS}

    table = _grid(names, columns, cells_of)
    runs = [run for column in columns.values() for row in _ours(column).values() for run in row.summary.runs]
    caveats = [f"{run.method}: {run.caveat}" for run in runs if run.caveat]
    return replace(table, notes=[cost_note(runs), *table.notes, *caveats])


def _accuracy_table(names: list[str], columns: Columns, marks: bool, changes: bool) -> Table:
    """With `changes`, each scenario also has Last less that of the first row."""

    def cells_of(column: Column) -> dict[str, dict[str, Cell]]:
        cells = _accuracy_cells(column, marks)
        return cells | {"Δ Last": _changes(_ours(column), names[0])} if changes else cells

    table, repeats, notes = _grid(names, columns, cells_of), [], []
    for (dataset, scenario), column in columns.items():
        ours, shared = _ours(column), _comparable(column)
        if any(row.orders != ours[name].orders for name, row in shared.items()):
            notes.append(f"Under {dataset}, {scenario}, only the class orders that all rows share are used.")
        for row in (row for row in (shared or column).values() if isinstance(row, Row)):
            seeds = len(row.summary.seeds)
            repeats.append(counted(len(row.orders), "class order") + (f" with {seeds} seeds" if seeds > 1 else ""))

    key = f"Mean ± sample standard deviation over {' or '.join(dict.fromkeys(repeats))}. " if repeats else ""
    key += "Bold is a column's best." + (" Δ is taken within each order and seed." if changes else "")
    key += f" {_ABSENT} has no result." if any(Cell(_ABSENT) in row[1:] for row in table.cells) else ""
    if any(heading[-1] == _METRICS["weighted_avg"] for heading in table.headings):
        key += " In Weighted Avg, each task counts by the classes that it brought, as in the RAPF paper."
    rows = [cell for name in names for column in columns.values() if isinstance(cell := column.get(name), Row)]
    notes = [key, *table.notes, *_source_notes(columns), *notes, *method_notes(row.first for row in rows)]
    return replace(table, columns=[("Setting" if changes else "Method",), *table.columns[1:]], notes=notes)


def _accuracy_cells(column: Column, marks: bool) -> dict[str, dict[str, Cell]]:
    """Return a scenario's columns. Only our own runs can be bold, or be tested against the best."""
    quotes = {name: quote for name, quote in column.items() if isinstance(quote, Quote)}
    shared = _comparable(column)
    shown = {name: row for name, row in column.items() if isinstance(row, Row)} | shared
    usual = next((row.orders for row in (shared or ({} if _ours(column) else shown)).values()), None)
    rivals = [row for row in shared.values() if not row.first.is_reference]
    cells = {}
    for metric, heading in _METRICS.items():
        quoted = {
            name: Cell(_text(*quote.metrics[metric])) for name, quote in quotes.items() if metric in quote.metrics
        }
        if quoted or metric != "weighted_avg":
            scores = zip(
                shown.items(), score_cells(list(shown.values()), f"Test {heading}", rivals, marks), strict=True
            )
            run = {name: cell if row.orders == usual else replace(cell, marks="‡") for (name, row), cell in scores}
            cells[heading] = run | quoted
    return cells


def _text(mean: float, std: float | None) -> str:
    return f"{mean:.2f}" + ("" if std is None else f" ± {std:.2f}")


def _changes(rows: Mapping[str, Row], first: str) -> dict[str, Cell]:
    if first not in rows:
        return {}
    cells = {first: Cell("")}
    for name, row in rows.items():
        if name != first and (change := paired_difference(row.summary, rows[first].summary)):
            cells[name] = Cell(change.spread.text(change.pairs, sign="+").replace("-", "\N{MINUS SIGN}"))
    return cells


def _source_notes(columns: Columns) -> list[str]:
    """Give each quote's source, and say where it is known to have another backbone than ours."""
    quoted, others = defaultdict[str, dict[str, None]](dict), defaultdict[tuple[str, str, str], dict[str, None]](dict)
    for (dataset, _), column in columns.items():
        ours = next((row.first.cache.backbone.model for row in _ours(column).values()), None)
        for name, quote in column.items():
            if isinstance(quote, Quote):
                quoted[quote.source][name] = None
                if ours and quote.model not in (None, ours):
                    others[dataset, ours, quote.model][name] = None
    notes = [f"Source of {', '.join(names)}: {source.rstrip('.')}." for source, names in quoted.items()]
    return notes + [
        f"Under {dataset}, the backbone of {', '.join(names)} is {theirs}. The features run here are {ours}."
        for (dataset, ours, theirs), names in others.items()
    ]


def _figures(metrics: Mapping[str, tuple[float, float | None]]) -> dict[str, float | None]:
    pairs = {name: zip(("mean", "std"), metrics.get(name, (None, None)), strict=True) for name in _METRICS}
    return {f"test_{name}_{part}": value for name, parts in pairs.items() for part, value in parts}


def _quote_record(quote: Quote) -> dict[str, Any]:
    scenario = quote.scenario
    record: dict[str, Any] = {"dataset": quote.dataset, "scenario": str(scenario), **scenario.protocol}
    record |= {"base": scenario.base, "increment": scenario.increment, "label_noise": scenario.label_noise}
    record |= {"keeps_exemplars": quote.keeps_rows, "quoted": True, "from_log": False, "source": quote.source}
    return record | _figures(quote.metrics)


def _run_record(row: Row) -> dict[str, Any]:
    summary, run, runs = row.summary, row.first, len(row.summary.runs)
    record: dict[str, Any] = {"dataset": run.cache.dataset, "scenario": str(run.scenario), **run.protocol}
    record |= {"base": run.base, "increment": run.increment, "label_noise": run.label_noise}
    record |= {"keeps_exemplars": run.keeps_rows, "quoted": False, "from_log": row.is_logged, "source": row.source}
    spreads = {name: getattr(summary, name) for name in _METRICS}
    record |= _figures({name: (each.mean, each.std if runs > 1 else None) for name, each in spreads.items()})
    record |= {"method": run.method, "runs": runs, "trained_weights": summary.trained_weights}
    return record | {"state_bytes": summary.state_bytes, "seconds": None if row.is_logged else summary.seconds}
