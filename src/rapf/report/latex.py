"""A report as a LaTeX document of booktabs tables, each of which can be copied into a paper."""

import re
import unicodedata
from collections import Counter
from dataclasses import replace
from pathlib import PurePath

from pylatexenc.latexencode import get_builtin_uni2latex_dict

from rapf.report.contents import Report
from rapf.report.layout import describe_cache
from rapf.report.measures import group_tables
from rapf.report.tables import Cell, TextTable, class_tables
from rapf.terminal import plain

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
    paths, labels = _local_paths(report), Counter[str]()

    def labelled(table: TextTable, where: str = "") -> str:
        title = _without(paths, table.title + where)
        label = table.label or "tab:" + re.sub(r"[^a-z0-9]+", "-", title.lower())[:80].strip("-")
        labels[label] += 1
        label += f":{labels[label]}" if labels[label] > 1 else ""
        rows = [[replace(cell, text=_without(paths, cell.text)) for cell in row] for row in table.rows]
        columns = [(_without(paths, over), _without(paths, name)) for over, name in table.columns]
        notes = [_without(paths, note) for note in table.notes]
        return _table(replace(table, title=title, label=label, columns=columns, rows=rows, notes=notes))

    blocks = [_PREAMBLE, *map(labelled, report.tables), *[r"\clearpage"] * bool(report.tables)]
    blocks += [rf"\noindent {escape(_without(paths, note))}" for note in report.notes]
    for chapter in report.chapters:
        blocks += map(labelled, group_tables(chapter.group, report.marks, chapter.compared.settings))
        blocks += [labelled(table, f" ({chapter.group.title})") for table in class_tables(chapter).values()]
        blocks.append(r"\clearpage")
    return "\n\n".join([*blocks, r"\end{document}"]) + "\n"


def _local_paths(report: Report) -> dict[str, str]:
    """Return the words that name a place on the author's machine, each with what a paper says instead."""
    paths = {f": {path}": ": one file." for path in report.left_out}
    for run in (setting.first for chapter in report.chapters for setting in chapter.group.settings):
        paths[describe_cache(run.cache)] = f"{run.cache.dataset}, sha256 {run.cache.sha256[:12]}"
        for model in run.cache.backbone.model, run.cache.backbone.text_model:
            if model and PurePath(model).is_absolute():
                paths[model] = PurePath(model).name
        if run.method_source:
            paths[f"is {run.method_source},"] = "is not built in,"
            paths[run.method_source] = f"{run.method} ({(run.method_code or '')[-6:]})"
    return paths


def _without(paths: dict[str, str], text: str) -> str:
    for path in sorted(paths, key=len, reverse=True):
        text = text.replace(path, paths[path])
    return text


def _cell(cell: Cell, is_number: bool) -> str:
    mean, sign, std = cell.text.partition(" ± ") if is_number else (cell.text, "", "")
    text = rf"\textbf{{{escape(mean)}}}" if cell.bold else escape(mean)
    text += rf"{{\scriptsize\,$\pm$\,{escape(std)}}}" if sign else ""
    marks = rf"\textsuperscript{{{escape(cell.marks)}}}" if cell.marks else ""
    return text + (rf"\rlap{{{marks}}}" if marks and is_number else marks)  # digits stay in line


def _column_types(table: TextTable) -> str:
    """Align words left and numbers right. If the words would run off the page, wrap them."""
    widths = [
        max(len(name), *(len(row[column].text) + 7 * sum(c > "\u2027" for c in row[column].text) for row in table.rows))
        for column, (_, name) in enumerate(table.columns)
    ]
    words, numbers = widths[: table.word_columns], widths[table.word_columns :]
    room = max(_LINE - sum(numbers) - 2 * len(widths), _LINE // 4)
    wrapped = rf">{{\raggedright\arraybackslash}}p{{{room / len(words) / _LINE:.2f}\textwidth}}"
    return ("l" if sum(words) <= room else wrapped) * len(words) + "r" * len(numbers)


def _head(table: TextTable) -> list[str]:
    spans = []
    for row in table.spans:
        cells, rules, start = [], [], 1
        for heading, width in row:
            cells.append(rf"\multicolumn{{{width}}}{{c}}{{{escape(heading)}}}")
            rules += [rf"\cmidrule(lr){{{start}-{start + width - 1}}}"] if heading else []
            start += width
        spans += [" & ".join(cells) + r" \\", " ".join(rules)]
    return [r"\toprule", *spans, " & ".join(escape(name) for _, name in table.columns) + r" \\", r"\midrule"]


def _table(table: TextTable) -> str:
    """Return a float or, for more than a page may hold, a longtable."""
    caption = rf"\caption{{{escape(table.title)}}}\label{{{table.label}}}"
    types = f"@{{}}{_column_types(table)}"
    size, head = r"\footnotesize\setlength{\tabcolsep}{4pt}", _head(table)
    cells = ([_cell(cell, column >= table.word_columns) for column, cell in enumerate(row)] for row in table.rows)
    body = [*(" & ".join(row) + r" \\" for row in cells), r"\bottomrule"]
    notes = [r"{\raggedright\scriptsize", *(rf"{escape(note)}\par" for note in table.notes), "}"]
    rows = len(table.rows) * (3 if "p{" in types else 1)
    if rows + sum(len(note) // _LINE + 1 for note in notes) > _LINES_ON_A_PAGE:
        start = [r"\begingroup" + size, rf"\begin{{longtable}}{{{types}}}", caption + r" \\"]
        lines = [*start, *head, r"\endfirsthead", *head, r"\endhead", *body, r"\end{longtable}", *notes, r"\endgroup"]
    else:
        start = [r"\begin{table}[!ht]", r"\centering" + size, caption, _FIT, rf"\begin{{tabular}}{{{types}}}"]
        lines = [*start, *head, *body, r"\end{tabular}}\par\smallskip", *notes, r"\end{table}"]
    return "\n".join(lines)
