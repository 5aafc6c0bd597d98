"""A report's figures. Importing this imports matplotlib."""

import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import matplotlib.style

from rapf.files import publish
from rapf.report.figures.accuracy import accuracy_plot, cost_plot
from rapf.report.figures.classes import confusion_plot, distance_plot, hinge_plot
from rapf.report.figures.style import STYLE, Plot
from rapf.report.figures.sweeps import sweep_plots
from rapf.report.settings import Group
from rapf.report.study import Report, Study

# With no date in it, the same results give the same file.
_METADATA: dict[str, dict[str, str | None]] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}, "png": {}}


def _plots(study: Study) -> Iterator[Plot]:
    yield accuracy_plot(study.group)
    yield cost_plot(study.group)
    yield from sweep_plots(study.group)
    yield confusion_plot(study.compared)
    if study.neighbours and any(study.neighbours.results[0].text_distances):
        yield distance_plot(study.neighbours)
    if study.hinge:
        yield hinge_plot(study.hinge)


def draw(study: Study, formats: Sequence[str]) -> list[tuple[Plot, dict[str, bytes]]]:
    """Return each figure for which the study has the runs, with its file in each format."""
    drawn = []
    with matplotlib.style.context(["default", STYLE]):  # whatever the user's matplotlibrc says
        for plot in _plots(study):
            files = {}
            for ending in formats:
                plot.figure.savefig(buffer := io.BytesIO(), format=ending, metadata=_METADATA[ending])
                files[ending] = buffer.getvalue()
            drawn.append((plot, files))
    return drawn


def _file_name(group: Group, plot: Plot) -> str:
    """Return a name of its own for each figure, in characters that every file system and LaTeX take."""
    first = group.first
    words = [first.cache.dataset[:40], first.cache.sha256[:8], f"b{first.base}", f"inc{first.increment}"]
    words += [f"noise{first.label_noise}"] if first.label_noise else []
    words += [f"validation{group.validation}"] if group.validation else []
    return re.sub(r"[^a-z0-9]+", "-", " ".join([*words, plot.name]).lower()).strip("-")


def save_figures(report: Report, folder: Path) -> int:
    """Save every figure as PDF and PNG, and return how many there are."""
    count = 0
    for study in report.studies:
        for plot, files in draw(study, ["pdf", "png"]):
            count += 1
            for ending, content in files.items():
                with publish(folder / f"{_file_name(study.group, plot)}.{ending}") as temporary:
                    temporary.write_bytes(content)
    return count
