"""Accuracy by task (the paper's Figure 3), and against trained weights and time (its Figure 4)."""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from rapf.experiment.selection import gather
from rapf.report.figures.style import MARKERS, Plot, drawable, new_figure, tint
from rapf.report.layout import counted
from rapf.report.settings import SettingGroup, SettingRuns

_MOST_NAMED = 9


@dataclass(frozen=True)
class _Series:
    """One entry of the legend: a setting that is named, or a method's crowd of others."""

    settings: list[SettingRuns]
    named: bool
    label: str
    colour: str
    marker: str


def _series(group: SettingGroup, colours: dict[str, str]) -> tuple[list[_Series], str]:
    """Return what to draw, and how it was chosen."""
    settings, comparable = group.rows, set(group.comparable)
    methods = gather(settings, lambda setting: setting.series)
    if len(settings) <= _MOST_NAMED:
        named, choice = settings, ""
    elif group.validation:
        named = [own[0] for own in methods]
        choice = " Each method's best setting by validation is named, and its others are faint."
    else:
        named = [own[0] for own in methods if len(own) == 1]
        choice = " With no validation rows to choose by, all of a method's settings are faint."
    if others := len(settings) - len(comparable):
        choice += f" Settings over other class orders than the rest ({others:,} here) are not strictly comparable."

    series = []
    for setting in named:
        siblings = [other for other in named if other.series == setting.series]  # are shades of one colour
        place = siblings.index(setting)
        colour = tint(colours[setting.series], 0.7 * place / len(siblings))
        marker = MARKERS[(list(colours).index(setting.series) + place) % len(MARKERS)]
        kind = " (not incremental)" if setting.first.is_reference else " (exemplars)" * setting.first.keeps_rows
        kind += " (other orders)" * (setting not in comparable)
        series.append(_Series([setting], True, setting.label + kind, colour, marker))
    for own in methods:
        if crowd := [setting for setting in own if setting not in named]:
            label = f"{own[0].method}: {counted(len(crowd), 'other ' * (crowd != own) + 'setting')}"
            series.append(_Series(crowd, False, label, tint(colours[own[0].series]), "."))
    return series, choice


def _legend(figure: Figure, series: list[_Series], line: Literal["-", "none"]) -> None:
    handles = [Line2D([], [], color=one.colour, marker=one.marker, linestyle=line) for one in series]
    labels = [textwrap.fill(drawable(one.label, 150), 40, break_on_hyphens=False) for one in series]
    lines = sum(label.count("\n") + 1.5 for label in labels)
    figure.set_figheight(max(figure.get_figheight(), 0.11 * lines + 0.3))
    figure.legend(handles, labels, loc="outside right center")


def _curves(setting: SettingRuns) -> np.ndarray:
    """Return [run, task] test accuracies."""
    return np.array([result.accuracy for result in setting.summary.runs])


def accuracy_plot(group: SettingGroup, colours: dict[str, str]) -> Plot:
    series, choice = _series(group, colours)
    for setting in group.logged:
        label = setting.label + " (other orders)" * (setting.orders != group.orders)
        series.append(_Series([setting], True, label, colours[setting.series], "x"))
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


def _scatter(axes: Axes, series: list[_Series], cost: Callable[[SettingRuns], float | None]) -> None:
    for one in series:
        if known := [setting for setting in one.settings if cost(setting) is not None]:
            x, scores = np.array([cost(setting) for setting in known]), [s.scores["Test Last"] for s in known]
            y, std = [score.mean for score in scores], [score.std for score in scores]
            if one.named:
                axes.errorbar(x, y, std, color=one.colour, marker=one.marker, markersize=4.5, elinewidth=0.6, zorder=3)
            else:
                axes.plot(x, y, ".", color=one.colour, markersize=5, markeredgewidth=0)
    axes.grid()


def cost_plot(group: SettingGroup, colours: dict[str, str]) -> Plot:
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
    against = "trained weights, where they were recorded, and " * bool(weights)
    caption = (
        f"Final test accuracy against {against}the time of learning and scoring. A bar is ± one standard deviation."
    )
    return Plot("cost", figure, caption + choice)
