"""The tables that papers print: methods as rows, and datasets by scenarios as columns."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from rich.console import Console, ConsoleOptions, Group, RenderResult
from rich.table import Table
from rich.text import Text

from rapf.experiment.result import Summary
from rapf.experiment.selection import gather, on_shared_orders, paired_difference, tied_with_best
from rapf.experiment.spec import MAIN_CAPTION, Experiment, Outcome
from rapf.report.layout import assignments, columns, counted
from rapf.report.logs import LoggedRun
from rapf.report.results import method_notes
from rapf.report.settings import SettingGroup, SettingRuns
from rapf.report.tables import UNDECIDED, Cell, TextTable
from rapf.terminal import plain

Column = tuple[str, str]  # the names of a dataset and of a scenario
Columns = Mapping[Column, Mapping[str, Summary]]  # in each, the runs of each row that has any

_MOST_SCENARIOS = 6  # across a page
_ABSENT = "\N{EN DASH}"
_MARKS = {
    "†": "Keeps exemplars: training rows of old classes.",
    "§": "Not incremental: a reference, never in bold.",
    "‡": "The rows of this column share no class order, so none is in bold.",
    "¶": "From another toolbox's log, with its own backbone and test images: never in bold.",
    "#": "Over other class orders than the column's first row.",
}


def report_tables(groups: Sequence[SettingGroup]) -> list[TextTable]:
    """Return the main table of saved results, if they are of several datasets or scenarios."""
    if len({(*_cache(group), *group.first.scenario.flags()) for group in groups}) < 2:
        return []
    found: dict[Column, dict[str, Summary]] = {}
    notes = ["A method's parameters may differ between columns. The table of each dataset and scenario gives them."]
    varied = {(s.method, name) for group in groups if not group.validation for s in group.settings for name in s.varied}
    for caches in gather(gather(groups, _cache), lambda own: own[0].first.cache.dataset):
        for group in (group for own in caches for group in own):
            cache, scenario = group.first.cache, str(group.first.scenario)
            dataset = cache.dataset + (f" ({cache.sha256[:8] or 'logs'})" if len(caches) > 1 else "")
            logged = {setting.label: setting.summary for setting in group.logged}
            if group.validation:  # the rows are ranked, so the first of each method is its best
                best = [own[0] for own in gather(group.rows, lambda setting: setting.method)]
                scenario += f", validation {group.validation:g}"
                found[dataset, scenario] = {setting.method: setting.summary for setting in best} | logged
            else:
                found[dataset, scenario] = {_label(setting, varied): setting.summary for setting in group.rows} | logged
    if any(group.validation for group in groups):
        notes.append("Where validation rows were held out, they were not trained on, and chose each method's setting.")
    rows = list(dict.fromkeys(row for column in found.values() for row in column))
    return _tables(MAIN_CAPTION, "tab:main", rows, found, notes)


def _cache(group: SettingGroup) -> tuple[str, str]:
    return group.first.cache.sha256, group.first.cache.dataset  # a log has no hash


def _label(setting: SettingRuns, varied: set[tuple[str, str]]) -> str:
    """Name each parameter that varies in any column, so that one setting is one row across them all."""
    return replace(setting, varied=tuple(name for name in setting.params if (setting.method, name) in varied)).label


def file_tables(experiment: Experiment, outcomes: Sequence[Outcome]) -> list[TextTable]:
    """Return the tables that an experiment names: a file's main table, and its ablation if it has one."""
    tables = []
    for table, (caption, label) in experiment.captions.items():
        asked = [setting for setting in experiment.settings if setting.table == table]
        ours = {
            (each.setting.row, each.setting.column): each
            for each in outcomes
            if each.setting.table == table and not each.reason
        }
        found: dict[Column, dict[str, Summary]] = {setting.column: {} for setting in asked}
        choices = defaultdict(list)
        for setting in asked:
            if outcome := ours.get((setting.row, setting.column)):
                found[setting.column][setting.row] = outcome.summary
                if outcome.chosen:
                    choices[setting.row, setting.validation].append(
                        f"{' '.join(assignments(outcome.chosen))} on {', '.join(setting.column)}"
                    )
        notes = [
            f"{row} was chosen by {experiment.choose.title()} on {100 * validation:g}% of the training rows, held out, "
            f"and then trained on all of them: {'; '.join(chosen)}."
            for (row, validation), chosen in choices.items()
        ]
        rows = list(dict.fromkeys(setting.row for setting in asked))
        tables += _tables(caption, label, rows, found, notes, table == "ablation")
    return tables


def _tables(
    caption: str, label: str, rows: list[str], found: Columns, notes: list[str], changes: bool = False
) -> list[TextTable]:
    """Return the table, in several parts if a page is too narrow for it."""
    tables, every = [], list(found)
    for number, start in enumerate(range(0, len(every), _MOST_SCENARIOS), start=1):
        table = _table(rows, {column: found[column] for column in every[start : start + _MOST_SCENARIOS]}, changes)
        title, name = (caption, label) if number == 1 else (f"{caption} Part {number}.", f"{label}-{number}")
        tables.append(replace(table, title=title, label=name, notes=table.notes + notes))
    return tables


def _table(rows: list[str], found: Columns, changes: bool) -> TextTable:
    headings, datasets, notes = [("", "Setting" if changes else "Method")], [""], []
    cells, counts = {row: list[Cell]() for row in rows}, dict[str, None]()
    for (dataset, scenario), column_rows in found.items():
        logged = {row: summary for row, summary in column_rows.items() if isinstance(summary.runs[0], LoggedRun)}
        summaries = {row: summary for row, summary in column_rows.items() if row not in logged}
        shared = dict(zip(summaries, on_shared_orders(list(summaries.values())), strict=False))
        if any(summary.orders < summaries[row].orders for row, summary in shared.items()):
            notes.append(f"Under {dataset}, {scenario}, only the class orders that all rows share are used.")
        figures = {name: _figures(shared or summaries, name.lower(), bool(shared)) for name in ("Avg", "Last")}
        for row, summary in logged.items():
            usual = next(iter((shared or column_rows).values()))
            mark = "#" * ({run.order for run in summary.runs} != {run.order for run in usual.runs})
            figures["Avg"][row] = Cell(summary.avg.text(len(summary.runs)), marks=mark)
            figures["Last"][row] = Cell(summary.last.text(len(summary.runs)), marks=mark)
        if changes:
            figures["Δ Last"] = _changes(summaries, rows[0])
        for name, column in figures.items():
            headings.append((scenario, name))
            datasets.append(dataset)
            for row in rows:
                cells[row].append(column.get(row, Cell(_ABSENT)))
        counts |= {_repeats(summary): None for summary in (shared or column_rows).values()}

    runs = {row: [column[row].runs[0] for column in found.values() if row in column] for row in rows}
    body = []
    for row in rows:
        marks = "†" * any(run.keeps_rows for run in runs[row]) + "§" * any(run.is_reference for run in runs[row])
        marks += "¶" * any(isinstance(run, LoggedRun) for run in runs[row])
        body.append([Cell(row, marks=marks), *cells[row]])
    used = "".join(cell.marks for row in body for cell in row)
    notes = [
        f"Mean ± sample standard deviation over {' or '.join(counts)}. Bold is a column's best."
        + " Δ is taken within each order and seed." * changes
        + f" {_ABSENT} has no result." * any(cell.text == _ABSENT for row in body for cell in row),
        *(f"{mark} {meaning}" for mark, meaning in _MARKS.items() if mark in used),
        *notes,
        *method_notes(run for own in runs.values() for run in own),
    ]
    return TextTable("", headings, body, notes=notes, datasets=datasets)


def _repeats(summary: Summary) -> str:
    seeds = len(summary.seeds)
    return counted(summary.orders, "class order") + f" with {seeds} seeds" * (seeds > 1)


def _figures(summaries: Mapping[str, Summary], metric: str, comparable: bool) -> dict[str, Cell]:
    scores = {row: getattr(summary, metric) for row, summary in summaries.items()}
    cells = {row: Cell(scores[row].text(len(s.runs)), marks="" if comparable else "‡") for row, s in summaries.items()}
    rivals = [row for row, summary in summaries.items() if not summary.runs[0].is_reference]
    if comparable and len(rivals) > 1:
        best = max(round(scores[row].mean, 2) for row in rivals)
        for row, tied in zip(rivals, tied_with_best([summaries[row] for row in rivals], metric), strict=True):
            is_best = round(scores[row].mean, 2) == best
            cells[row] = Cell(cells[row].text, is_best, UNDECIDED * (tied and not is_best))
    return cells


def _changes(summaries: Mapping[str, Summary], first: str) -> dict[str, Cell]:
    if first not in summaries:
        return {}
    cells = {first: Cell("")}
    for row, summary in summaries.items():
        if row != first and (change := paired_difference(summary, summaries[first])):
            cells[row] = Cell(change.spread.text(change.pairs, sign="+").replace("-", "\N{MINUS SIGN}"))
    return cells


def in_terminal(tables: Sequence[TextTable]) -> Group:
    return Group(*map(_TerminalTable, tables))


@dataclass(frozen=True)
class _TerminalTable:
    """Shows as many scenarios side by side as the terminal has room for, and the rest below."""

    table: TextTable

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        table, unlimited = self.table, options.update_width(10_000)
        yield plain(table.title, "bold")
        shown = list[int]()
        for scenario in gather(range(1, len(table.columns)), lambda at: (table.datasets[at], table.columns[at][0])):
            if shown and console.measure(self._part(shown + scenario), options=unlimited).maximum > options.max_width:
                yield self._part(shown)
                shown = []
            shown += scenario
        yield self._part(shown)
        yield from map(plain, [*table.notes, ""])

    def _part(self, shown: list[int]) -> Table:
        table, part = self.table, columns([""], [""] * len(shown), most_unwrapped=len(shown))
        for column, at in zip(part.columns, [0, *shown], strict=True):
            scenario, name = table.columns[at]
            words = [table.datasets[at], scenario, name] if name == "Avg" else [name]
            column.header = Text("\n").join(map(plain, words))
        for row in table.rows:
            part.add_row(*(plain(row[at].text + row[at].marks, "bold" * row[at].bold) for at in [0, *shown]))
        return part
