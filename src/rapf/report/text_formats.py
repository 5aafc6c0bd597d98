"""A report for the terminal, and as Markdown."""

import re
from dataclasses import dataclass, replace

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

from rapf.report.contents import Report
from rapf.report.layout import columns
from rapf.report.measures import group_tables
from rapf.report.settings import SettingGroup
from rapf.report.tables import Cell, TextTable, class_tables
from rapf.terminal import plain

# An underscore within a word is plain text. The last three would make a link or an emoji.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", re.IGNORECASE)


@dataclass(frozen=True)
class _TerminalTable:
    """A table of settings. In a narrow terminal, it puts each ± below its mean and leaves out the costs."""

    table: TextTable

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        wide = self._table(narrow=False)
        fits = console.measure(wide, options=options.update_width(10_000)).maximum <= options.max_width
        yield wide if fits else self._table(narrow=True)

    def _table(self, narrow: bool) -> Table:
        shown = slice(-2 if narrow and self.table.columns[-1] == ("", "Seconds") else None)
        words, *numbers = (
            "\n".join(plain(f"{heading} {name}").plain.split()) for heading, name in self.table.columns[shown]
        )
        laid_out = columns([words], numbers, most_unwrapped=len(numbers))
        laid_out.padding = (0, 0 if narrow else 1)
        for label, *cells in (row[shown] for row in self.table.rows):
            sign = "\n±" if narrow else " ± "
            figures = (Text(cell.marks + cell.text.replace(" ± ", sign), "bold" * cell.bold) for cell in cells)
            laid_out.add_row(plain(f"{label.text} {label.marks}".strip()), *figures)
        return laid_out


def terminal_tables(groups: list[SettingGroup], notes: list[str], marks: bool = True) -> Group:
    parts: list[RenderableType] = []
    for group in groups:
        for table in group_tables(group, marks):
            parts += [plain(table.title, "bold"), _TerminalTable(table), *map(plain, table.notes), ""]
    return Group(*parts, *map(plain, notes))


def markdown(report: Report) -> str:
    blocks = ["# Results"]
    for table in report.tables:
        headings = zip(table.datasets, table.columns, strict=True)
        names = [(_escape(f"{dataset} {scenario}"), name) for dataset, (scenario, name) in headings]
        blocks += _markdown_table(replace(table, columns=names), "##")
    blocks += map(_escape, report.notes)
    for chapter in report.chapters:
        results, *further = group_tables(chapter.group, report.marks, chapter.compared.settings)
        blocks += _markdown_table(results, "##")
        for table in *further, *class_tables(chapter).values():
            blocks += _markdown_table(table, "###")
    return "\n\n".join(blocks) + "\n"


def _escape(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", plain(text).plain)


def _markdown_table(table: TextTable, level: str) -> list[str]:
    def cell_text(cell: Cell) -> str:
        return f"{'**' * cell.bold}{_escape(cell.text)}{'**' * cell.bold} {cell.marks}".strip()

    rule = ["---" if column < table.word_columns else "--:" for column in range(len(table.columns))]
    rows = [
        [_escape(" ".join(column).strip()) for column in table.columns],
        rule,
        *(map(cell_text, row) for row in table.rows),
    ]
    lines = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return [f"{level} {_escape(table.title)}", lines, *map(_escape, table.notes)]
