"""A report for the terminal, as Markdown and as CSV."""

import re
from dataclasses import dataclass

from rich import box
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Column, Table
from rich.text import Text

from rapf.report.grids import Cell, Grid, class_grids, results_grid
from rapf.report.safe_csv import csv_text
from rapf.report.study import Report
from rapf.terminal import plain

# An underscore within a word is plain text. The last three would make a link or an emoji.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", re.IGNORECASE)
_METRICS = "Validation Avg", "Validation Last", "Test Avg", "Test Last", "Test Forgetting"


@dataclass(frozen=True)
class _TerminalGrid:
    """A table of settings. In a narrow terminal, it puts each ± below its mean and leaves out the costs."""

    grid: Grid

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        table = self._table(narrow=False)
        fits = console.measure(table, options=options.update_width(10_000)).maximum <= options.max_width
        yield table if fits else self._table(narrow=True)

    def _table(self, narrow: bool) -> Table:
        shown = slice(-2 if narrow else None)
        words, *numbers = (f"{heading}\n{name}".strip() for heading, name in self.grid.columns[shown])
        columns = (Column(title, justify="right", no_wrap=True) for title in numbers)
        table = Table(Column(words, overflow="fold"), *columns, box=box.SIMPLE_HEAD, pad_edge=False)
        table.padding = (0, 0 if narrow else 1)
        for label, *cells in (row[shown] for row in self.grid.rows):
            figures = (Text(cell.text.replace(" ± ", "\n±" if narrow else " ± "), "bold" * cell.bold) for cell in cells)
            table.add_row(plain(f"{label.text} {label.marks}".strip()), *figures)
        return table


def terminal_tables(report: Report) -> Group:
    parts: list[RenderableType] = []
    for study in report.studies:
        grid = results_grid(study.group)
        parts += [plain(grid.title, "bold"), _TerminalGrid(grid), *map(plain, grid.notes), ""]
    return Group(*parts, *map(plain, report.notes))


def markdown(report: Report) -> str:
    blocks = ["# Results", *map(_escape, report.notes)]
    for study in report.studies:
        blocks += _markdown_grid(results_grid(study.group), "##")
        for grid in class_grids(study).values():
            blocks += _markdown_grid(grid, "###")
    return "\n\n".join(blocks) + "\n"


def _escape(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", plain(text).plain)


def _markdown_grid(grid: Grid, level: str) -> list[str]:
    def cell_text(cell: Cell) -> str:
        return f"{'**' * cell.bold}{_escape(cell.text)}{'**' * cell.bold} {cell.marks}".strip()

    rule = ["---" if column < grid.word_columns else "--:" for column in range(len(grid.columns))]
    rows = [[" ".join(column).strip() for column in grid.columns], rule, *(map(cell_text, row) for row in grid.rows)]
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return [f"{level} {_escape(grid.title)}", table, *map(_escape, grid.notes)]


def csv_table(report: Report) -> str:
    """Return a row for each setting, with every parameter and unrounded figures."""
    rows = []
    for group in (study.group for study in report.studies):
        comparable = set(group.comparable)
        ranks = {setting: rank for rank, setting in enumerate(group.ranked, start=1) if group.validation}
        for setting in group.rows:
            first = setting.first
            row = {
                "dataset": first.cache.dataset,
                "cache_sha256": first.cache.sha256,
                "base": first.base,
                "increment": first.increment,
                "label_noise": first.label_noise,
                "validation_fraction": group.validation,
                "setting": setting.label,
                "method": first.method,
                "method_version": first.method_version,
                "runs": len(setting.runs),
                "orders": setting.orders,
                "seeds": setting.seeds,
                "same_orders": setting in comparable,
                "validation_rank": ranks.get(setting),
            }
            for metric in _METRICS:
                score, column = setting.scores.get(metric), metric.lower().replace(" ", "_")
                row[f"{column}_mean"] = score.mean if score else None
                row[f"{column}_std"] = score.std if score and len(setting.runs) > 1 else None
            row |= {"trained_weights": setting.trained_weights, "seconds": setting.seconds}
            row |= {"keeps_exemplars": first.keeps_rows, "caveat": first.caveat}
            rows.append(row | {f"param_{name}": value for name, value in first.params.items()})
    columns = list(dict.fromkeys(column for row in rows for column in row))
    return csv_text([columns, *(map(row.get, columns) for row in rows)])
