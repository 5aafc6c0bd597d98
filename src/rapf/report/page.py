"""A report as one HTML page that has no script and loads nothing."""

from base64 import b64encode
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from rapf.report.figures import draw
from rapf.report.grids import Grid, class_grids, results_grid
from rapf.report.study import Report, Study
from rapf.terminal import plain

_PIXELS_AN_INCH = 145


@dataclass(frozen=True)
class _Image:
    source: str
    width: int
    caption: str


@dataclass(frozen=True)
class _Section:
    title: str
    images: list[_Image]
    grids: list[Grid]
    lacking: tuple[str, str] | None = None  # the runs that are missing, and the command that makes them


def page(report: Report) -> str:
    templates = Environment(
        loader=PackageLoader("rapf.report", "templates"),
        autoescape=True,
        finalize=lambda value: plain(value).plain if type(value) is str else value,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    chapters = [(results_grid(study.group), study.group.first.cache, _sections(study)) for study in report.studies]
    return templates.get_template("page.html").render(notes=report.notes, chapters=chapters)


def _sections(study: Study) -> list[_Section]:
    group, grids, plots = study.group, class_grids(study), draw(study, ["svg"])

    def section(title: str, names: str, lacking: tuple[str, str] | None = None) -> _Section:
        images = [
            _Image(
                f"data:image/svg+xml;base64,{b64encode(files['svg']).decode()}",
                round(plot.figure.get_figwidth() * _PIXELS_AN_INCH),
                plot.caption,
            )
            for plot, files in plots
            if plot.name.partition("-")[0] in names.split()
        ]
        return _Section(title, images, [grids[name] for name in names.split() if name in grids], lacking)

    twins = group.sweep_command("--alpha", "auto", "--set", "pairs=none,text")
    swept = any(plot.name.startswith("sensitivity") for plot, _ in plots)
    no_sweep = "No parameter was swept here.", group.sweep_command("--alpha", "0.45,0.55,0.65")
    no_second = "A difference needs two settings on the same order and seed.", twins
    no_pairs = "No run here found neighbour pairs.", twins
    no_twins = (
        "This needs runs of rapf that differ only in pairs=none and pairs=text, with an alpha that finds neighbours.",
        twins,
    )
    return [
        section("Accuracy by task", "accuracy"),
        section("Accuracy against cost", "cost"),
        section("Sensitivity", "sensitivity heat", None if swept else no_sweep),
        section("Confusion", "confusion changes", None if len(study.compared.results) > 1 else no_second),
        section("Neighbours", "distances neighbours", None if "neighbours" in grids else no_pairs),
        section("With and without the hinge", "hinge", None if study.hinge else no_twins),
    ]
