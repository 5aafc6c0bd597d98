"""A report's figures: accuracy (the paper's Figure 3), cost (Figure 4), confusion (Figure 5) and neighbours."""

import io
import math
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from rapf.experiment.result import Result
from rapf.experiment.selection import gather
from rapf.files import fingerprint, publish
from rapf.report.compare import MOST_CLASSES, compared_rows, distance_rows, hinge_fates, hinge_rows, shared_runs
from rapf.report.groups import Group, Row
from rapf.report.sensitivity import sweep_plots
from rapf.report.style import COLOURS, MARKERS, STYLE, WIDTH, Plot, drawable, new_figure, palette, tint
from rapf.report.table import counted

_MOST_NAMED = 9  # settings in a legend
_MOST_CELLS = 200  # along a side of a confusion matrix; more would be too small to see
_MOST_NAMES = 20  # of classes along it
# With no date in it, the same results give the same file.
_METADATA: dict[str, dict[str, str | None]] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}, "png": {}}


def draw(groups: Sequence[Group], formats: Sequence[str]) -> Iterator[list[Plot]]:
    """Yield the figures of each group, with their files in these formats."""
    colours = palette((row.series, row.first.method) for group in groups for row in group.settings + group.logged)
    for group in groups:
        with matplotlib.style.context(["default", STYLE]):  # whatever the user's matplotlibrc says
            plots = list(_plots(group, colours))
            for plot in plots:
                for ending in formats:
                    plot.figure.savefig(buffer := io.BytesIO(), format=ending, metadata=_METADATA[ending])
                    plot.files[ending] = buffer.getvalue()
        yield plots


def _plots(group: Group, colours: dict[str, str]) -> Iterator[Plot]:
    """Yield each figure for which the group has the runs."""
    yield _accuracy_plot(group, colours)
    if not group.settings:  # a log has only its curves
        return
    yield _cost_plot(group, colours)
    yield from sweep_plots(group, colours)
    yield _confusion_plot(compared_rows(group))
    if rows := distance_rows(group):
        (*_, run), where = shared_runs(rows)
        if any(run.text_distances):
            yield _distance_plot(run, where)
    if rows := hinge_rows(group):
        yield _hinge_plot(*shared_runs(rows))


def save_figures(groups: Sequence[Group], folder: Path) -> int:
    """Save every figure as PDF and PNG, and return how many there are."""
    count = 0
    for group, plots in zip(groups, draw(groups, ["pdf", "png"]), strict=True):
        count += len(plots)
        for plot in plots:
            for ending, content in plot.files.items():
                with publish(folder / f"{_file_name(group, plot)}.{ending}") as temporary:
                    temporary.write_bytes(content)
    return count


def _file_name(group: Group, plot: Plot) -> str:
    """Return a distinct name for each figure, in characters that every file system and LaTeX take."""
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


@dataclass(frozen=True)
class _Series:
    """One entry of the legend: a setting that is named, or all of a method's other settings."""

    settings: list[Row]
    named: bool
    label: str
    colour: str
    marker: str


def _series(group: Group, colours: dict[str, str]) -> tuple[list[_Series], str]:
    """Return what to draw, and how it was chosen."""
    settings = group.rows
    methods = gather(settings, lambda setting: setting.series)
    if len(settings) <= _MOST_NAMED:
        named, choice = settings, ""
    elif group.validation:
        named = [own[0] for own in methods]
        choice = " Each method's best setting by validation is named, and its others are faint."
    else:
        named = [own[0] for own in methods if len(own) == 1]
        choice = " With no validation rows to choose by, all of a method's settings are faint."
    if others := len(settings) - len(group.comparable):
        choice += f" Settings over other class orders than the rest ({others:,} here) are not strictly comparable."

    series = []
    for setting in named:
        siblings = [other for other in named if other.series == setting.series]  # are shades of one colour
        place = siblings.index(setting)
        colour = tint(colours[setting.series], 0.7 * place / len(siblings))
        marker = MARKERS[(list(colours).index(setting.series) + place) % len(MARKERS)]
        series.append(_Series([setting], True, _legend_label(group, setting), colour, marker))
    for own in methods:
        if rest := [setting for setting in own if setting not in named]:
            label = f"{own[0].method}: {counted(len(rest), 'setting' if rest == own else 'other setting')}"
            series.append(_Series(rest, False, label, tint(colours[own[0].series]), "."))
    return series, choice


def _legend_label(group: Group, row: Row) -> str:
    keeps_rows = row.first.keeps_rows and "exemplars" not in row.label  # a log's own label says so
    kind = " (not incremental)" if row.first.is_reference else " (exemplars)" if keeps_rows else ""
    return row.label + kind + ("" if group.has_usual_orders(row) else " (other orders)")


def _legend(figure: Figure, series: list[_Series], line: Literal["-", "none"]) -> None:
    handles = [Line2D([], [], color=one.colour, marker=one.marker, linestyle=line) for one in series]
    labels = [textwrap.fill(drawable(one.label, 150), 40, break_on_hyphens=False) for one in series]
    lines = sum(label.count("\n") + 1.5 for label in labels)
    figure.set_figheight(max(figure.get_figheight(), 0.11 * lines + 0.3))
    figure.legend(handles, labels, loc="outside right center")


def _curves(setting: Row) -> np.ndarray:
    """Return [run, task] test accuracies."""
    return np.array([result.accuracy for result in setting.summary.runs])


def _accuracy_plot(group: Group, colours: dict[str, str]) -> Plot:
    series, choice = _series(group, colours)
    series += [_Series([row], True, _legend_label(group, row), colours[row.series], "x") for row in group.logged]
    figure = new_figure(3.0)
    axes = figure.subplots()
    classes = group.first.classes
    for one in series:
        if one.named:
            curves = _curves(one.settings[0])
            mean, line = curves.mean(axis=0), "--" if one.settings[0].first.is_reference else "-"
            axes.plot(classes, mean, line, color=one.colour, marker=one.marker, markevery=len(classes) // 25 + 1)
            if len(curves) > 1:
                std = curves.std(axis=0, ddof=1)
                axes.fill_between(classes, mean - std, mean + std, color=one.colour, alpha=0.13, linewidth=0)
        else:
            lines = [np.column_stack([classes, _curves(setting).mean(axis=0)]) for setting in one.settings]
            axes.add_collection(LineCollection(lines, colors=one.colour, linewidths=0.5, zorder=0.8))
            if len(classes) == 1:  # a line of one point draws nothing
                axes.plot(*np.concatenate(lines).T, ".", color=one.colour, zorder=0.8)
    axes.autoscale_view()
    if len(classes) <= 14:
        axes.set_xticks(classes)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="Classes so far", ylabel="Test accuracy (%)", title=drawable(group.title))
    axes.grid()
    _legend(figure, series, "-")
    orders = counted(len(group.orders), "class order")
    caption = f"Test accuracy after each task, over {orders}. A band is ± one standard deviation over a setting's runs."
    return Plot("accuracy", figure, caption + choice)


def _scatter(axes: Axes, series: list[_Series], cost: Callable[[Row], float | None]) -> None:
    for one in series:
        if known := [setting for setting in one.settings if cost(setting) is not None]:
            x, scores = np.array([cost(setting) for setting in known]), [s.scores["Test Last"] for s in known]
            y, std = [score.mean for score in scores], [score.std for score in scores]
            if one.named:
                axes.errorbar(x, y, std, color=one.colour, marker=one.marker, markersize=4.5, elinewidth=0.6, zorder=3)
            else:
                axes.plot(x, y, ".", color=one.colour, markersize=5, markeredgewidth=0)
    axes.grid()


def _cost_plot(group: Group, colours: dict[str, str]) -> Plot:
    series, choice = _series(group, colours)
    weights = [count for setting in group.rows if (count := setting.summary.trained_weights) is not None]
    figure = new_figure(2.7)
    *by_weights, by_time = figure.subplots(1, 2 if weights else 1, sharey=True, squeeze=False)[0]
    for axes in by_weights:
        _scatter(axes, series, lambda setting: setting.summary.trained_weights)
        trained = [count for count in weights if count] or [1]
        low, high = 10 ** np.floor(np.log10(min(trained))), 10 ** np.floor(np.log10(max(trained)) + 1)
        axes.set_xscale("symlog", linthresh=low, linscale=0.6)  # a log scale with a place for 0
        axes.set(xlabel="Trained weights", xlim=(-0.4 * low if 0 in weights else 0.9 * low, high))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    _scatter(by_time, series, lambda setting: setting.summary.seconds)
    by_time.set(xscale="log", xlabel="Seconds a run")
    low, high = by_time.get_xlim()
    by_time.set_xlim(low / 2.3, high * 2.3)
    by_time.xaxis.set_major_locator(LogLocator(subs=(1,) if high > 100 * low else (1, 2, 5)))
    by_time.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    by_time.xaxis.set_minor_formatter(NullFormatter())
    figure.axes[0].set_ylabel("Test Last (%)")
    _legend(figure, series, "none")
    against = "trained weights, where they were recorded, and " if weights else ""
    caption = (
        f"Final test accuracy against {against}the time of learning and scoring. A bar is ± one standard deviation."
    )
    return Plot("cost", figure, caption + choice)


def _confusion(run: Result, block: int) -> np.ndarray:
    """Return [true, predicted] test rows in percent of each row, by order of arrival, with `block` classes a cell."""
    place = np.argsort(run.order) // block
    counts = np.zeros((place.max() + 1, place.max() + 1))
    np.add.at(counts, (place[run.labels], place[run.predictions]), 1)
    return np.asarray(100 * counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))


def _label_classes(axes: Axes, result: Result, is_first: bool) -> None:
    classes = len(result.order)
    if classes <= _MOST_NAMES:
        names, middles = [drawable(result.names[c], 18) for c in result.order], np.arange(classes) + 0.5
        axes.set_xticks(middles, names, rotation=90, size=6)
        axes.set_yticks(middles, names, size=6)
    axes.set(xlabel="Predicted class", ylabel="True class" if is_first else "", xlim=(0, classes), ylim=(classes, 0))
    axes.spines[:].set_visible(True)


def _confusion_plot(compared: Sequence[Row]) -> Plot:
    runs, where = shared_runs(compared)
    first = runs[0]
    block = math.ceil(len(first.order) / _MOST_CELLS)
    matrices = [_confusion(run, block) for run in runs]
    side, two = len(matrices[0]) * block, len(matrices) == 2
    labels = zip(["A: ", "B: "] if two else [""], compared, strict=True)
    titles = [textwrap.fill(drawable(letter + setting.label, 100), 28) for letter, setting in labels]
    height = (3.3 if two else 4.2) + 0.14 * max(title.count("\n") for title in titles)
    if two and len(first.order) <= _MOST_NAMES:  # room for the classes' names
        height += 0.4
    figure = new_figure(height, WIDTH if two else WIDTH / 2)
    panels = figure.subplots(1, 3 if two else 1, sharey=True, squeeze=False)[0]
    layout = {"extent": (0, side, side, 0), "interpolation": "none", "aspect": "auto"}
    for axes, title, matrix in zip(panels, titles, matrices, strict=False):
        image = axes.imshow(matrix, cmap="Blues", norm=PowerNorm(0.5, 0, 100), **layout)
        axes.set_title(title)
    bar: dict[str, Any] = {"location": "bottom", "shrink": 0.8}
    figure.colorbar(
        image, ax=panels[:2], aspect=40, label="The class's test rows (%)", ticks=[0, 5, 25, 50, 100], **bar
    )
    if two:
        difference = matrices[1] - matrices[0]
        reach = max(5, np.abs(difference).max())
        image = panels[2].imshow(difference, cmap="RdBu", vmin=-reach, vmax=reach, **layout)
        panels[2].set_title("B \N{MINUS SIGN} A")
        figure.colorbar(image, ax=panels[2], aspect=20, label="Difference (points)", **bar)
    for axes in panels:
        _label_classes(axes, first, axes is panels[0])
    merged = f", {block} to a cell" if block > 1 else ""
    caption = (
        f"Test rows after the last task of {where}, with classes in order of arrival{merged}. Above the "
        "diagonal, a class is taken for a later one."
    )
    return Plot("confusion", figure, caption)


def _distance_plot(result: Result, where: str) -> Plot:
    counts = np.array(result.text_distances)
    edges, used = np.linspace(0, 2, len(counts) + 1), counts.nonzero()[0]
    shown = slice(max(used[0] - 2, 0), used[-1] + 3)
    figure = new_figure(2.2, WIDTH / 2)
    axes = figure.subplots()
    axes.stairs(counts[shown], edges[shown.start : shown.stop + 1], fill=True, color=COLOURS[0], alpha=0.75)
    axes.set(xlabel="Distance between unit text features", ylabel="(Old, new) pairs")
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    caption = f"Text distances of all {counts.sum():,} (old, new) pairs of {where}."
    if result.pairing == "text":
        alpha = result.threshold
        caption += f" With alpha={alpha}, {sum(result.pairs) / counts.sum():.1%} of them are neighbours."
        if isinstance(alpha, int | float):
            axes.legend([axes.axvline(alpha, color=COLOURS[1])], [f"alpha={alpha:g}"], loc="upper left")
        elif 0 < len(result.neighbours) == sum(result.pairs):
            farthest = axes.axvline(max(pair[2] for pair in result.neighbours), color=COLOURS[1], linestyle="--")
            axes.legend([farthest], ["farthest neighbour"], loc="upper left")
    return Plot("distances", figure, caption)


def _hinge_plot(runs: Sequence[Result], where: str) -> Plot:
    old, fates = hinge_fates(runs)
    old, fates = old[:MOST_CLASSES], fates[:, :MOST_CLASSES]
    figure = new_figure(0.9 + 0.2 * len(old))
    rows, panels = np.arange(len(old)), figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, fate, title in zip(panels, (1, 2), ("a neighbour", "another class"), strict=True):
        axes.barh(rows - 0.2, fates[0, :, fate], 0.4, color=COLOURS[1])
        axes.barh(rows + 0.2, fates[1, :, fate], 0.4, color=COLOURS[0])
        axes.set_xlabel(f"Test rows taken for {title}")
        axes.grid(axis="x")
    panels[0].set_yticks(rows, [drawable(runs[0].names[c], 48) for c in old])
    panels[0].set(ylim=(len(old) - 0.4, -0.6), xlim=(0, 1.05 * max(1, fates[..., 1:].max())))
    panels[0].xaxis.set_major_locator(MaxNLocator(6, integer=True))
    handles = [Patch(color=COLOURS[1]), Patch(color=COLOURS[0])]
    figure.legend(handles, ["Without the hinge", "With the hinge"], loc="outside upper center", ncols=2)
    caption = f"Errors in {where} of the old classes that lost most test rows to neighbours in the two runs together."
    return Plot("hinge", figure, caption)
