"""CSV in which users' text stays text: a spreadsheet runs no cell as a formula."""

import csv
import io
from collections.abc import Iterable

_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")  # and their full-width forms


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """Return rows as CSV. Numbers are bare, text is quoted, and None is empty."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows(map(_cell, row) for row in rows)
    return buffer.getvalue()


def _cell(value: object) -> object:
    """Put an apostrophe before text that would be taken for a formula, which quoting does not prevent."""
    if value is None or isinstance(value, int | float):
        return value
    text = str(value).encode(errors="backslashreplace").decode()  # a file's name need not be valid Unicode
    return f"'{text}" if text.startswith(("\t", "\r", "\n")) or text.lstrip().startswith(_FORMULA_STARTS) else text
