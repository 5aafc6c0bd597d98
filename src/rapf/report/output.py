"""Writing a report in the format that its file's ending names."""

from collections.abc import Callable
from pathlib import Path

from rapf.errors import RapfError
from rapf.files import publish
from rapf.report.study import Report
from rapf.report.text_formats import csv_table, markdown


def _latex(report: Report) -> str:
    from rapf.report.latex import latex  # imports pylatexenc

    return latex(report)


def _page(report: Report) -> str:
    from rapf.report.page import page  # imports matplotlib

    return page(report)


_FORMATS: dict[str, Callable[[Report], str]] = {".html": _page, ".md": markdown, ".csv": csv_table, ".tex": _latex}


def check_destinations(out: Path | None, figures: Path | None) -> None:
    """Refuse a place that cannot take what is asked, before any result is read."""
    if out and out.is_dir():
        raise RapfError(f"--out {out} is a folder. Name a file, such as {out / 'report.html'}.")
    if out and out.suffix.lower() not in _FORMATS:
        raise RapfError(f"The ending of --out {out} names no format. Choose from: {', '.join(_FORMATS)}.")
    if figures and figures.exists() and not figures.is_dir():
        raise RapfError(f"--figures {figures} is a file. Name a folder.")


def write_report(report: Report, out: Path) -> None:
    text = _FORMATS[out.suffix.lower()](report)
    with publish(out) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="")
