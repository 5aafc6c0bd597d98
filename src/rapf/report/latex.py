"""A report as a LaTeX document of booktabs tables, each of which can be copied into a paper."""

import re
import unicodedata

from pylatexenc.latexencode import get_builtin_uni2latex_dict

from rapf.report.contents import Report
from rapf.report.tables import Cell, TextTable, class_tables, results_table
from rapf.terminal import plain

_PREAMBLE = r"""\documentclass{article}
\usepackage[T1]{fontenc}
\IfFileExists{lmodern.sty}{\usepackage{lmodern}}{}
\usepackage[margin=15mm]{geometry}
\usepackage{array,booktabs,longtable}
\usepackage[font=normalsize,skip=4pt]{caption}
\begin{document}"""

_LINES_ON_A_PAGE = 55
_LINE = 128  # digits of \footnotesize across the page
_LONGEST_TEXT = 2000  # a cell or a note is a box, and TeX limits a box's size

# Beyond Latin, Greek and punctuation, pylatexenc's macros need packages and fonts that many installations lack.
_RANGES = range(0x20, 0x180), range(0x391, 0x3CF), range(0x2012, 0x2027)
_MACROS = {
    chr(code): f"{{{macro}}}"
    for code, macro in get_builtin_uni2latex_dict().items()
    if any(code in known for known in _RANGES) and code != 0x149
}
_MACROS |= {"_": r"\_", '"': r"{\textquotedbl}", "`": r"{\textasciigrave}", "[": "{[}", "*": "{*}"}
_MACROS["\N{MINUS SIGN}"] = "$-$"
_LIGATURE = re.compile(r"([-',])(?=\1)")


def escape(text: str) -> str:
    """Return LaTeX that prints this text. A character that pdflatex has no font for is spelled as [U+732B]."""
    text = plain(unicodedata.normalize("NFC", text)).plain
    text = text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}..."
    spelled = "".join(_MACROS.get(c) or (c if c.isascii() else rf"{{[}}U+{ord(c):04X}]\allowbreak{{}}") for c in text)
    return _LIGATURE.sub(r"\1{\\kern0pt}", spelled)


def latex(report: Report) -> str:
    blocks = [_PREAMBLE, *(rf"\noindent {escape(note)}" for note in report.notes)]
    for chapter in report.chapters:
        blocks.append(_table(results_table(chapter.group)))
        blocks += [_table(table, f" ({chapter.group.title})") for table in class_tables(chapter).values()]
        blocks.append(r"\clearpage")
    return "\n\n".join([*blocks, r"\end{document}"]) + "\n"


def _cell(cell: Cell) -> str:
    mean, sign, std = cell.text.partition(" ± ") if cell.bold else (cell.text, "", "")
    text = rf"\textbf{{{escape(mean)}}}{escape(sign + std)}" if cell.bold else escape(cell.text)
    return text + (rf"\textsuperscript{{{escape(cell.marks)}}}" if cell.marks else "")


def _column_types(table: TextTable) -> str:
    """Align words left and numbers right. If the words would run off the page, wrap them."""
    widths = [
        max(len(name), *(len(row[column].text) + 7 * sum(c > "\u2027" for c in row[column].text) for row in table.rows))
        for column, (_, name) in enumerate(table.columns)
    ]
    words, numbers = widths[: table.word_columns], widths[table.word_columns :]
    room = _LINE - sum(numbers) - 2 * len(widths)
    wrapped = rf">{{\raggedright\arraybackslash}}p{{{room / len(words) / _LINE:.2f}\textwidth}}"
    return ("l" if sum(words) <= room else wrapped) * len(words) + "r" * len(numbers)


def _head(table: TextTable) -> list[str]:
    cells, rules, start = [], [], 1
    for heading, width in table.spans:
        cells.append(rf"\multicolumn{{{width}}}{{c}}{{{escape(heading)}}}")
        rules += [rf"\cmidrule(lr){{{start}-{start + width - 1}}}"] if heading else []
        start += width
    spans = [" & ".join(cells) + r" \\", " ".join(rules)] if cells else []
    return [r"\toprule", *spans, " & ".join(escape(name) for _, name in table.columns) + r" \\", r"\midrule"]


def _table(table: TextTable, where: str = "") -> str:
    """Return a float or, for more than a page may hold, a longtable."""
    caption, types = rf"\caption{{{escape(table.title + where)}}}", f"@{{}}{_column_types(table)}@{{}}"
    size, head = r"\footnotesize\setlength{\tabcolsep}{4pt}", _head(table)
    body = [*(" & ".join(map(_cell, row)) + r" \\" for row in table.rows), r"\bottomrule"]
    notes = [r"{\raggedright\scriptsize", *(rf"{escape(note)}\par" for note in table.notes), "}"]
    rows = len(table.rows) * (3 if "p{" in types else 1)
    if rows + sum(len(note) // _LINE + 1 for note in notes) > _LINES_ON_A_PAGE:
        start = [r"\begingroup" + size, rf"\begin{{longtable}}{{{types}}}", caption + r" \\"]
        lines = [*start, *head, r"\endfirsthead", *head, r"\endhead", *body, r"\end{longtable}", *notes, r"\endgroup"]
    else:
        start = [r"\begin{table}[!ht]", r"\centering" + size, caption, rf"\begin{{tabular}}{{{types}}}"]
        lines = [*start, *head, *body, r"\end{tabular}\par\smallskip", *notes, r"\end{table}"]
    return "\n".join(lines)
