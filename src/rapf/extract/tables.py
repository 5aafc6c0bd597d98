"""Tables of `path,label`, as scripts write them and spreadsheets save them."""

import csv
import io
import os
import re
from collections import Counter
from pathlib import Path
from unicodedata import normalize

from rapf.cache import limits
from rapf.cache.sources import is_image
from rapf.errors import RapfError, reason, some
from rapf.extract.images import ImageSet, labelled_images
from rapf.files import read_text
from rapf.terminal import log

TABLE_ENDINGS = ".csv", ".tsv", ".txt"
WORKBOOK_ENDINGS = ".xlsx", ".xls", ".ods", ".numbers"

_REMEDY = "Give a line for each image, under the heading `path,label`, with paths relative to the table."
_LABEL_HEADING = re.compile(r"(label|class|category)([ _]?name)?", re.IGNORECASE)
_WHOLE_NUMBER = re.compile(r"^(-?\d+)\.0$")  # pandas writes 12 as 12.0 once its column has had a gap
_NO_VALUE = re.compile(r"n/?a|nan|null|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)  # as programs and spreadsheets write it

Rows = dict[int, dict[int, str]]  # the cells that are not empty, by line and by column


def read_table(table: Path) -> ImageSet:
    """List a table's images. Lines above the first image are its title and heading."""
    if table.suffix.lower() in WORKBOOK_ENDINGS:
        raise RapfError(f"{table} is a workbook. Save its sheet as CSV. {_REMEDY}")
    limits.TEXT_FILE.check_file(table)
    text = read_text(table, "table")
    try:
        rows = max((_split(text, mark) for mark in ",;\t|"), key=lambda rows: _fit(rows, table))
    except csv.Error as error:
        raise RapfError(f"Could not read the table {table}: {reason(error)}. {_REMEDY}") from error
    if not (columns := _path_columns(rows, table)):
        raise RapfError(f"The table {table} has no line with both an image and a label. {_REMEDY}")
    paths = columns.most_common(1)[0][0]
    first = next(line for line, row in rows.items() if _names_image(row.get(paths, ""), table))
    top = max((line for line, row in rows.items() if line < first and paths in row and len(row) > 1), default=0)
    heading = rows.get(top, {})
    body = {line: row for line, row in rows.items() if (line > top if top else line >= first) and row != heading}
    labels = _label_column(heading, body, paths, table)
    for line, row in body.items():
        if not {paths, labels} <= row.keys() or (heading and max(row) > max(heading)):
            raise RapfError(
                f"Line {line} of {table} is not one path and one label: {some(map(repr, row.values()))}. "
                "Complete it or remove it, and put quotes round any cell that has a comma."
            )
    if unread := [title for column, title in heading.items() if column not in (paths, labels)]:
        log.warning("Every line of %s is used, and these columns are not read: %s.", table, some(unread))
    names = {line: _WHOLE_NUMBER.sub(r"\1", row[labels]) for line, row in body.items()}
    _warn_of_slips(names, table)
    return labelled_images(((_locate(row[paths], table), names[line]) for line, row in body.items()), str(table))


def _warn_of_slips(labels: dict[int, str], table: Path) -> None:
    """Labels are taken as they are written, since `A` and `a` may be two classes. More often one is a slip."""
    spellings: dict[str, str] = {}
    doubts: dict[str, str] = {}
    for line, label in labels.items():
        bare = re.sub(r"[\s\0]|\.$", "", normalize("NFKC", label).casefold())
        first = spellings.setdefault(bare, label)
        if normalize("NFC", first) != normalize("NFC", label):
            doubts.setdefault(label, f"{label!r} on line {line} is much like {first!r}")
        elif _NO_VALUE.fullmatch(label):
            doubts.setdefault(label, f"{label!r} on line {line} may mean that the label is missing")
    if doubts:
        log.warning("In %s, %s. Each counts as a class of its own.", table, some(doubts.values(), 3))


def _split(text: str, delimiter: str) -> Rows:
    reader, rows = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True), {}
    for cells in reader:
        if row := {column: cell.strip() for column, cell in enumerate(cells) if cell.strip()}:
            rows[reader.line_num] = row
    return rows


def _fit(rows: Rows, table: Path) -> tuple[int, int]:
    """Rate a delimiter by the cells that it makes into files, and then by those that it makes into images' names."""
    cells = [cell for row in list(rows.values())[:100] if len(row) > 1 for cell in row.values()]
    return sum(_is_file(cell, table) for cell in cells), sum(map(is_image, cells))


def _path_columns(rows: Rows, table: Path) -> Counter[int]:
    """Count each column's images. A file that is there counts for more than a name alone."""
    columns = Counter[int]()
    for row in list(rows.values())[:100]:
        for column, cell in row.items():
            if len(row) > 1 and _names_image(cell, table):
                columns[column] += 1 + _is_file(cell, table)
    return columns


def _label_column(heading: dict[int, str], body: Rows, paths: int, table: Path) -> int:
    others = sorted({column for row in body.values() for column in row} - {paths})
    titled = [column for column, title in heading.items() if _LABEL_HEADING.fullmatch(title)]
    exact = [column for column in titled if heading[column].lower() == "label"]
    if len(found := exact or titled or others) != 1:
        raise RapfError(
            f"The table {table} is ambiguous: {len(found)} columns may hold the labels. Head one of them `label`, "
            "and put quotes round any cell that has a comma."
        )
    return found[0]


def _names_image(cell: str, table: Path) -> bool:
    return is_image(cell) or _is_file(cell, table)


def _is_file(cell: str, table: Path) -> bool:
    return os.path.isfile(_locate(cell, table))  # noqa: PTH113 (is_file raises on a long name)


def _locate(cell: str, table: Path) -> Path:
    """A table that was made on Windows has backslashes."""
    path = table.absolute().parent / os.path.expanduser(cell)  # noqa: PTH111
    return path if os.path.exists(path) else Path(str(path).replace("\\", "/"))  # noqa: PTH110
