"""A report's figures. Importing this imports matplotlib."""

import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import matplotlib.style

from rapf.files import fingerprint, publish
from rapf.report.contents import Chapter, Report
from rapf.report.figures.accuracy import accuracy_plot, cost_plot
from rapf.report.figures.classes import confusion_plot, distance_plot, hinge_plot
from rapf.report.figures.style import STYLE, Plot, palette
from rapf.report.figures.sweeps import sweep_plots
from rapf.report.settings import SettingGroup

# With no date in it, the same results give the same file.
_METADATA: dict[str, dict[str, str | None]] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}, "png": {}}


def _plots(chapter: Chapter) -> Iterator[Plot]:
    colours = palette(chapter.series)
    yield accuracy_plot(chapter.group, colours)
    if not chapter.group.settings:  # a log has only its curves
        return
    yield cost_plot(chapter.group, colours)
    yield from sweep_plots(chapter.group, colours)
    yield confusion_plot(chapter.compared)
    if chapter.neighbours and any(chapter.neighbours.results[0].text_distances):
        yield distance_plot(chapter.neighbours)
    if chapter.hinge:
        yield hinge_plot(chapter.hinge)


def draw(chapter: Chapter, formats: Sequence[str]) -> list[tuple[Plot, dict[str, bytes]]]:
    """Return each figure for which the chapter has the runs, with its file in each format."""
    drawn = []
    with matplotlib.style.context(["default", STYLE]):  # whatever the user's matplotlibrc says
        for plot in _plots(chapter):
            files = {}
            for ending in formats:
                plot.figure.savefig(buffer := io.BytesIO(), format=ending, metadata=_METADATA[ending])
                files[ending] = buffer.getvalue()
            drawn.append((plot, files))
    return drawn


def _file_name(group: SettingGroup, plot: Plot) -> str:
    """Return a name of its own for each figure, in characters that every file system and LaTeX take."""
    first = group.first
    words = [first.cache.dataset[:40], first.cache.sha256[:8], f"b{first.base}", f"inc{first.increment}"]
    words += [f"noise{first.label_noise}"] if first.label_noise else []
    words += [f"{name}{value}" for name, value in first.protocol.items()]
    words += [fingerprint(first.scenario.flags())[:8]] if first.task_sizes else []
    words += [f"validation{group.validation}"] if group.validation else []
    words.append(plot.name[:80])
    if not re.fullmatch(r"[a-z0-9-]{,80}", plot.name):  # two users' methods may differ only in what is left out
        words.append(fingerprint(plot.name)[:6])
    return re.sub(r"[^a-z0-9]+", "-", " ".join(words).lower()).strip("-")


def save_figures(report: Report, folder: Path) -> int:
    """Save every figure as PDF and PNG, and return how many there are."""
    count = 0
    for chapter in report.chapters:
        for plot, files in draw(chapter, ["pdf", "png"]):
            count += 1
            for ending, content in files.items():
                with publish(folder / f"{_file_name(chapter.group, plot)}.{ending}") as temporary:
                    temporary.write_bytes(content)
    return count
