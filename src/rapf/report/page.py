"""A report as one HTML page that has no script and loads nothing."""

from base64 import b64encode
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from rapf.report.contents import Chapter, Report
from rapf.report.measures import group_tables
from rapf.report.tables import class_tables
from rapf.terminal import plain


def render(template: str, **values: object) -> str:
    """Fill in a template. Every value is escaped."""
    templates = Environment(
        loader=PackageLoader("rapf.report", "templates"),
        autoescape=True,
        finalize=lambda value: plain(value).plain if type(value) is str else value,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template(template).render(values)


def page(report: Report) -> str:
    chapters = [_parts(chapter, report.marks) for chapter in report.chapters]
    return render("page.html", tables=report.tables, notes=report.notes, chapters=chapters)


def _parts(chapter: Chapter, marks: bool) -> dict[str, Any]:
    from rapf.report.figures import draw  # imports matplotlib

    images = [(plot, b64encode(files["svg"]).decode()) for plot, files in draw(chapter, ["svg"])]
    swept = any(plot.name.startswith("sensitivity") for plot, _ in images)
    table, *further = group_tables(chapter.group, marks, chapter.compared.settings)
    tables = {"table": table, "tables": class_tables(chapter)}
    return vars(chapter) | tables | {"further": further, "images": images, "swept": swept}
