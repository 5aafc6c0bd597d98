"""Writing a report in the format that its file's ending names."""

from pathlib import Path
from pkgutil import resolve_name

from rapf.errors import RapfError
from rapf.files import publish
from rapf.report.contents import Report
from rapf.terminal import log

# By name, so that jinja2 and pylatexenc are imported only for their own formats.
_FORMATS = {".html": "page:page", ".md": "text_formats:markdown", ".csv": "records:csv_table", ".tex": "latex:latex"}


def check_destinations(out: Path | None, figures: Path | None) -> None:
    """Refuse a place that cannot take what is asked, before any result is read."""
    if out and out.is_dir():
        raise RapfError(f"{out} is a folder. Name a file, such as {out / 'report.html'}.")
    if out and out.suffix.lower() not in _FORMATS:
        raise RapfError(f"The ending of {out} names no format. Choose from: {', '.join(_FORMATS)}.")
    if figures and figures.exists() and not figures.is_dir():
        raise RapfError(f"--figures {figures} is a file. Name a folder.")


def write_report(report: Report, out: Path) -> None:
    text = resolve_name(f"rapf.report.{_FORMATS[out.suffix.lower()]}")(report)
    with publish(out) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="")


def write_figures(report: Report, folder: Path) -> None:
    from rapf.report.figures import save_figures  # imports matplotlib

    log.info("Saved %d figures in %s, each as PDF and PNG.", save_figures(report, folder), folder)
