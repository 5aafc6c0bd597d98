"""Tables of `path,label`, as scripts write them and spreadsheets save them."""

import os
import re
from pathlib import Path
from unicodedata import normalize

from rapf.cache import limits
from rapf.cache.sources import is_image
from rapf.errors import RapfError, some
from rapf.extract.images import ImageSet, labelled_images
from rapf.extract.text_tables import parse_table, whole_number
from rapf.files import read_text
from rapf.terminal import log

TABLE_ENDINGS = ".csv", ".tsv", ".txt"
WORKBOOK_ENDINGS = ".xlsx", ".xls", ".ods", ".numbers"

_TABLE_REMEDY = "Give a line for each image, under the heading `path,label`, with paths relative to the table."
_LABEL_HEADING = re.compile(r"(label|class|category)([ _]?name)?", re.IGNORECASE)
_NO_VALUE = re.compile(r"n/?a|nan|null|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)  # as programs and spreadsheets write it


def read_table(path: Path) -> ImageSet:
    """List the images of a table of `path,label`. Lines above the first image are its title and heading."""

    def names_image(cell: str) -> bool:
        return is_image(cell) or os.path.isfile(_locate(cell, path))  # noqa: PTH113 (is_file raises on a long name)

    if path.suffix.lower() in WORKBOOK_ENDINGS:
        raise RapfError(f"{path} is a workbook. Save its sheet as CSV. {_TABLE_REMEDY}")
    limits.TEXT_FILE.check_file(path)
    table = parse_table(read_text(path, "table"), path, names_image)
    rows = {line: cells for line, cells in table.items() if len(cells) > 1}
    if not (first := next((line for line, cells in rows.items() if any(map(names_image, cells))), 0)):
        raise RapfError(f"The table {path} has no line with both an image and a label. {_TABLE_REMEDY}")
    named = [column for column, cell in enumerate(table[first]) if names_image(cell)]
    paths = max(named, key=lambda column: _locate(table[first][column], path).exists())  # not a column of bare names
    top = max((line for line, cells in rows.items() if line < first and any(cells[paths : paths + 1])), default=0)
    heading = table.get(top, [])
    body = {line: cells for line, cells in table.items() if line > (top or first - 1) and cells != heading}
    labels = _label_column(heading, max(map(len, body.values())), paths, path)
    for line, cells in body.items():
        if not (max(paths, labels) < len(cells) <= len(heading or cells) and cells[paths] and cells[labels]):
            raise RapfError(
                f"Line {line} of {path} is not one path and one label: {some(map(repr, cells))}. "
                "Complete it or remove it, and put quotes round any cell that has a comma."
            )
    if unread := [title for column, title in enumerate(heading) if title and column not in (paths, labels)]:
        log.warning("Every line of %s is used, and these columns are not read: %s.", path, some(unread))
    names = {line: whole_number(cells[labels]) for line, cells in body.items()}
    _warn_of_slips(names, path)
    return labelled_images(((_locate(cells[paths], path), names[line]) for line, cells in body.items()), str(path))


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


def _label_column(heading: list[str], width: int, paths: int, table: Path) -> int:
    titled = [column for column, title in enumerate(heading) if _LABEL_HEADING.fullmatch(title)]
    exact = [column for column in titled if heading[column].lower() == "label"]
    others = [column for column in range(width) if column != paths]
    if len(found := exact or titled or others) != 1:
        raise RapfError(
            f"The table {table} is ambiguous: {len(found)} columns may hold the labels. Head one of them `label`, "
            "and put quotes round any cell that has a comma."
        )
    return found[0]


def _locate(cell: str, table: Path) -> Path:
    """A table that was made on Windows has backslashes."""
    path = table.absolute().parent / os.path.expanduser(cell)  # noqa: PTH111
    return path if os.path.exists(path) else Path(str(path).replace("\\", "/"))  # noqa: PTH110
