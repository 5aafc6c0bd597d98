"""The renderers for files: Markdown, HTML, LaTeX and CSV. In each, users' text stays text."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from rapf.report.table import Cell, Table
from rapf.terminal import plain

Chapters = Sequence[Sequence[Table]]  # in each, a table of settings and the tables that follow it

# An underscore within a word is plain text. The last three would make a link or an emoji.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", re.IGNORECASE)

_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")  # and their full-width forms

_PREAMBLE = r"""\documentclass{article}
\usepackage[T1]{fontenc}
\IfFileExists{lmodern.sty}{\usepackage{lmodern}}{}
\usepackage[margin=15mm]{geometry}
\usepackage{array,booktabs,graphicx,longtable}
\usepackage[font=normalsize,skip=4pt]{caption}
\begin{document}"""
_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"  # shrinks a table that is too wide
_LINES_ON_A_PAGE = 55
_LINE = 128  # digits of \footnotesize across the page
_LONGEST_TEXT = 2000  # a cell or a note is a box, and TeX limits a box's size
# Beyond Latin, Greek and punctuation, pylatexenc's macros need packages and fonts that many installations lack.
_NO_FONT = re.compile("[^\x20-\u0148\u014a-\u017f\u0391-\u03ce\u2012-\u2026\u2212]")
_OWN_MACROS = {'"': r"\textquotedbl", "`": r"\textasciigrave", "[": "[", "*": "*", "\N{MINUS SIGN}": "$-$"}
_LIGATURE = re.compile(r"([-',])(?=\1)")


def csv_of_records(records: Sequence[Mapping[str, object]]) -> str:
    """Return a row for each record, under a column for each key that any has."""
    columns = list(dict.fromkeys(column for record in records for column in record))
    return csv_text([columns, *([record.get(column) for column in columns] for record in records)])


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """Return rows as CSV. Numbers are bare, text is quoted, and None is empty."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows(map(_csv_cell, row) for row in rows)
    return buffer.getvalue()


def _csv_cell(value: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula, which quoting does not prevent."""
    if value is None or isinstance(value, int | float):
        return value
    text = str(value).encode(errors="backslashreplace").decode()  # a file's name need not be valid Unicode
    return f"'{text}" if text.startswith(("\t", "\r", "\n")) or text.lstrip().startswith(_FORMULA_STARTS) else text


def html(template: str, **values: object) -> str:
    """Fill in a template. Every value is escaped."""
    import jinja2

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("rapf.report", "templates"),
        autoescape=True,
        finalize=lambda value: plain(value).plain if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template(template).render(values)


def markdown(main: Sequence[Table], notes: Sequence[str], chapters: Chapters) -> str:
    blocks = ["# Results", *(_markdown_table(table, "##") for table in main), *map(_escape_markdown, notes)]
    for first, *further in chapters:
        blocks += [_markdown_table(first, "##"), *(_markdown_table(table, "###") for table in further)]
    return "\n\n".join(blocks) + "\n"


def _escape_markdown(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", plain(text).plain)


def _markdown_table(table: Table, level: str) -> str:
    def cell_text(cell: Cell) -> str:
        text = _escape_markdown(cell.text)
        return (f"**{text}** {cell.marks}" if cell.bold else f"{text} {cell.marks}").strip()

    head = [_escape_markdown(" ".join(heading).strip()) for heading in table.headings]
    rule = ["---" if column in table.words else "--:" for column in range(len(head))]
    body = [[cell_text(cell) for cell in row] for row in table.cells]
    lines = "\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *body))
    return "\n\n".join([f"{level} {_escape_markdown(table.title)}", lines, *map(_escape_markdown, table.notes)])


def latex(main: Sequence[Table], notes: Sequence[str], chapters: Chapters) -> str:
    """Return a document of booktabs tables, each of which can be copied into a paper."""
    labels = Counter[str]()

    def labelled(table: Table) -> str:
        label = table.label or "tab:" + re.sub(r"[^a-z0-9]+", "-", table.title.lower())[:80].strip("-")
        labels[label] += 1
        return _latex_table(table, f"{label}:{labels[label]}" if labels[label] > 1 else label)

    blocks = [_PREAMBLE, *map(labelled, main), r"\clearpage", *(rf"\noindent {escape_latex(note)}" for note in notes)]
    for tables in chapters:
        blocks += [*map(labelled, tables), r"\clearpage"]
    return "\n\n".join([*blocks, r"\end{document}"]) + "\n"


@cache
def _latex_encoder() -> Any:
    from pylatexenc import latexencode as encode

    def spelled(character: str) -> str:
        return rf"{{[}}U+{ord(character):04X}]\allowbreak{{}}"

    rules = [
        encode.UnicodeToLatexConversionRule(encode.RULE_REGEX, [(_NO_FONT, lambda found: spelled(found[0]))]),
        encode.UnicodeToLatexConversionRule(encode.RULE_DICT, {ord(c): macro for c, macro in _OWN_MACROS.items()}),
    ]
    return encode.UnicodeToLatexEncoder(
        conversion_rules=[*rules, "defaults"],
        replacement_latex_protection="braces-all",
        unknown_char_policy=spelled,
        unknown_char_warning=False,
    )


def escape_latex(text: str) -> str:
    """Return LaTeX that prints this text. A character that pdflatex has no font for is spelled as [U+732B]."""
    text = plain(unicodedata.normalize("NFC", text)).plain
    text = text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}..."
    return _LIGATURE.sub(r"\1{\\kern0pt}", _latex_encoder().unicode_to_latex(text))


def _latex_cell(cell: Cell, is_words: bool) -> str:
    mean, sign, std = (cell.text, "", "") if is_words else cell.text.partition(" ± ")
    text = rf"\textbf{{{escape_latex(mean)}}}" if cell.bold else escape_latex(mean)
    text += rf"{{\scriptsize\,$\pm$\,{escape_latex(std)}}}" if sign else ""
    marks = rf"\textsuperscript{{{escape_latex(cell.marks)}}}" if cell.marks else ""
    return text + (rf"\rlap{{{marks}}}" if marks and not is_words else marks)  # digits stay in line


def _column_types(table: Table) -> str:
    """Align words left and numbers right. If the words would run off the page, wrap them."""
    lines = [[heading[-1] for heading in table.headings], *([cell.text for cell in row] for row in table.cells)]
    spelled_out = 7  # further characters, as in [U+732B]
    widths = [
        max(len(text) + spelled_out * len(_NO_FONT.findall(text)) for text in column)
        for column in zip(*lines, strict=True)
    ]
    words = sum(widths[column] for column in table.words)
    room = max(_LINE - (sum(widths) - words) - 2 * len(widths), _LINE // 5)
    wrapped = rf">{{\raggedright\arraybackslash}}p{{{room / len(table.words) / _LINE:.2f}\textwidth}}"
    left = "l" if words <= room else wrapped
    return "".join(left if column in table.words else "r" for column in range(len(widths)))


def _latex_head(table: Table) -> list[str]:
    lines = [r"\toprule"]
    for spans in table.spans:
        cells, rules, start = [], [], 1
        for heading, width in spans:
            cells.append(rf"\multicolumn{{{width}}}{{c}}{{{escape_latex(heading)}}}")
            rules += [rf"\cmidrule(lr){{{start}-{start + width - 1}}}"] if heading else []
            start += width
        lines += [" & ".join(cells) + r" \\", " ".join(rules)]
    return [*lines, " & ".join(escape_latex(heading[-1]) for heading in table.headings) + r" \\", r"\midrule"]


def _latex_table(table: Table, label: str) -> str:
    """Return a float or, for more than a page may hold, a longtable."""
    caption = rf"\caption{{{escape_latex(table.title)}}}\label{{{label}}}"
    types = f"@{{}}{_column_types(table)}"
    size, head = r"\footnotesize\setlength{\tabcolsep}{4pt}", _latex_head(table)
    cells = ([_latex_cell(cell, column in table.words) for column, cell in enumerate(row)] for row in table.cells)
    body = [*(" & ".join(row) + r" \\" for row in cells), r"\bottomrule"]
    notes = [r"{\raggedright\scriptsize", *(rf"{escape_latex(note)}\par" for note in table.notes), "}"]
    rows = len(table.rows) * (3 if "p{" in types else 1)
    if rows + sum(len(note) // _LINE + 1 for note in notes) > _LINES_ON_A_PAGE:
        start = [r"\begingroup" + size, rf"\begin{{longtable}}{{{types}}}", caption + r" \\"]
        lines = [*start, *head, r"\endfirsthead", *head, r"\endhead", *body, r"\end{longtable}", *notes, r"\endgroup"]
    else:
        start = [r"\begin{table}[!ht]", r"\centering" + size, caption, _FIT, rf"\begin{{tabular}}{{{types}}}"]
        lines = [*start, *head, *body, r"\end{tabular}}\par\smallskip", *notes, r"\end{table}"]
    return "\n".join(lines)
