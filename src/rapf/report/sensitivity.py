"""Sensitivity to swept parameters (the paper's Figure 6): a curve for each, and heat maps for pairs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from rapf.experiment.selection import comparable_key, gather
from rapf.report.groups import Group, Row, value_order
from rapf.report.style import WIDTH, Plot, drawable, new_figure, tint

_FEWEST_SEARCHED = 6  # fewer settings, no two of which differ in one parameter alone, are presets and not a search
_GREY = "#999999"
_MOST_TICKS = 7
_MOST_HEAT_MAPS = 3
_MOST_WRITTEN_CELLS = 8  # along a side of a heat map


@dataclass(frozen=True)
class SweptMethod:
    """The settings of one method that were run over the same orders."""

    settings: list[Row]
    names: list[str]  # the swept parameters
    anchor: Row  # slices pass through it: the best by validation or, with none, where the grid is fullest

    def lines(self, name: str) -> list[list[Row]]:
        """Return the sets of settings that are equal but for this parameter, each sorted by it."""
        having = [setting for setting in self.settings if name in setting.params]
        having.sort(key=lambda setting: value_order(setting.params[name]))
        return gather(having, lambda setting: setting.apart_from(name))

    def planes(self) -> list[tuple[str, str, list[Row]]]:
        """Return the slices through the anchor along two parameters that fill most of a grid, largest first."""
        planes = []
        for names in combinations([name for name in self.names if name in self.anchor.params], 2):
            key = self.anchor.apart_from(*names)
            cells = [s for s in self.settings if s.params.keys() >= set(names) and s.apart_from(*names) == key]
            across, down = (len({value_order(setting.params[name]) for setting in cells}) for name in names)
            if min(across, down) > 1 and len(cells) > 0.75 * across * down:
                planes.append((*names, cells))
        return sorted(planes, key=lambda plane: -len(plane[2]))


def _find_sweeps(group: Group) -> list[SweptMethod]:
    sweeps = []
    for own in gather(group.rows, lambda setting: setting.method):
        settings = max(gather(own, comparable_key), key=len)
        varied = dict.fromkeys(name for setting in settings for name in setting.varied)
        in_line_with, names = dict.fromkeys(settings, 0), []  # how many settings share a line with each
        for name in varied:
            having = [setting for setting in settings if name in setting.params]
            lines = SweptMethod(having, [], settings[0]).lines(name)
            values = {value_order(setting.params[name]) for setting in having}
            if len(lines) < len(having) or (len(having) >= _FEWEST_SEARCHED and len(values) > 1):
                names.append(name)
            for line in lines:
                for setting in line:
                    in_line_with[setting] += len(line)
        if names:
            anchor = settings[0] if group.validation else max(in_line_with, key=in_line_with.__getitem__)
            sweeps.append(SweptMethod(settings, names, anchor))
    return sweeps


def sweep_plots(group: Group, colours: dict[str, str]) -> Iterator[Plot]:
    metrics = [f"{rows} {group.metric.title()}" for rows in (["Validation", "Test"] if group.validation else ["Test"])]
    for sweep in _find_sweeps(group):
        chosen = "its best by validation" if group.validation else "where the grid is fullest"
        through = f"{sweep.anchor.label}, {chosen}"
        yield _curves(sweep, metrics, through, (colours[sweep.anchor.series], _GREY))
        if planes := sweep.planes()[:_MOST_HEAT_MAPS]:
            yield _heat_maps(sweep, planes, metrics, through)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _text(value: object) -> str:
    return f"{value:g}" if _is_number(value) else drawable(value, 12)


def _suits_log_scale(numbers: list[float]) -> bool:
    """Say whether sorted numbers go by factors, as 1, 2, 4 and 0, 0.1, 1, 10 do, and 1, 5, 10 do not."""
    positive = np.array([number for number in numbers if number > 0])
    if len(positive) < 3 or numbers[0] < 0 or positive[-1] < 4 * positive[0]:
        return False
    steps, factors = np.diff(positive), np.diff(np.log(positive))
    return bool(factors.std() / factors.mean() < steps.std() / steps.mean())


def _lay_out(axes: Axes, values: list[Any]) -> dict[Any, float]:
    """Return each value's place on the x axis: numbers to scale, or to a log scale, then words."""
    numbers = sorted({value for value in values if _is_number(value)})
    words = sorted({value for value in values if not _is_number(value)}, key=str)
    log = _suits_log_scale(numbers)
    place = {number: math.log10(number) if log else number for number in numbers if number or not log}
    if log and 0 in numbers:  # a step below the least
        place = {0: min(place.values()) - np.diff(list(place.values())).mean()} | place
    ticks = {x: _text(number) for number, x in place.items()}
    low, high = min(ticks, default=0), max(ticks, default=0)
    if len(numbers) > 2 and np.diff(list(ticks)).min() < (high - low) / _MOST_TICKS:
        least = place[numbers[1]] if log and 0 in numbers else low
        even = MaxNLocator(4, integer=log, min_n_ticks=1).tick_values(low, high)
        ticks = {x: f"{10.0**x if log else round(x, 12):g}" for x in even if least - 1e-9 <= x <= high + 1e-9}
        ticks |= {low: "0"} if least > low else {}
        if len(ticks) < 2:
            ticks = {place[number]: f"{number:.3g}" for number in (numbers[0], numbers[-1])}
    gap = (high - low) / 4 or 1
    for step, word in enumerate(words, start=1):
        place[word] = high + step * gap
        ticks[place[word]] = _text(word)
    if log:
        axes.set_xscale("log")
        axes.minorticks_off()
        place, ticks = {value: 10.0**x for value, x in place.items()}, {10.0**x: text for x, text in ticks.items()}
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.margins(x=0.1)
    return place


def _curve(axes: Axes, sweep: SweptMethod, name: str, metrics: list[str], colours: tuple[str, str]) -> None:
    lines = sweep.lines(name)
    place = _lay_out(axes, [setting.params[name] for line in lines for setting in line])
    numeric = any(map(_is_number, place))

    def points(line: list[Row], metric: str) -> np.ndarray:
        """Return [setting, 3]: x, mean and standard deviation."""
        rows = [(place[s.params[name]], s.scores[metric].mean, s.scores[metric].std) for s in line]
        return np.array(rows).reshape(-1, 3)

    def joined(line: list[Row]) -> list[Row]:
        """A word such as "auto" lies on no line of numbers."""
        return [setting for setting in line if _is_number(setting.params[name]) == numeric]

    own = next((line for line in lines if sweep.anchor in line), [])
    others = [line for line in lines if line is not own]
    if others:  # of the first metric alone, as two clouds would hide each other
        faint = [points(joined(line), metrics[0])[:, :2] for line in others if len(joined(line)) > 1]
        axes.add_collection(LineCollection(faint, colors=tint(colours[0]), linewidths=0.4, zorder=1))
        x, mean, _ = points([setting for line in others for setting in line], metrics[0]).T
        axes.plot(x, mean, ".", color=tint(colours[0]), markersize=5, markeredgewidth=0, zorder=1)
    for metric, colour, marker in zip(metrics, colours, "os", strict=False):
        axes.errorbar(*points(own, metric).T, color=colour, marker=marker, linestyle="none", elinewidth=0.6, capsize=2)
        axes.plot(*points(joined(own), metric).T[:2], "-" if numeric else ":", color=colour)
    axes.set_xlabel(drawable(name))
    axes.grid()


def _curves(sweep: SweptMethod, metrics: list[str], through: str, colours: tuple[str, str]) -> Plot:
    count = len(sweep.names)
    across = 2 if count == 4 else min(count, 3)
    down = math.ceil(count / across)
    figure = new_figure(2.1 * down + 0.3, WIDTH if count > 1 else WIDTH / 2)
    panels = figure.subplots(down, across, sharey=True, squeeze=False)
    for axes, name in zip(panels.flat, sweep.names, strict=False):
        _curve(axes, sweep, name, metrics, colours)
    for axes in panels.flat[count:]:
        axes.remove()
    low, high = panels[0, 0].get_ylim()
    panels[0, 0].set_ylim(min(low, (low + high - 1) / 2), max(high, (low + high + 1) / 2))  # a point at least
    for axes in panels[:, 0]:
        axes.set_ylabel(f"{metrics[0].split()[1]} (%)")
    handles = [Line2D([], [], color=colour, marker=marker) for colour, marker in zip(colours, "os", strict=False)]
    figure.legend(handles[: len(metrics)], metrics, loc="outside upper center", ncols=2)
    method = sweep.anchor.method
    caption = (
        f"Sensitivity of {method}. The strong marks vary one parameter of {through}; a bar is ± one standard deviation."
    )
    if count > 1:
        caption += f" Faint marks are the other settings' {metrics[0]}, joined where only that parameter differs."
    return Plot(f"sensitivity-{method}", figure, caption)


def _heat_map(axes: Axes, across: str, down: str, cells: list[Row], metric: str, span: float) -> None:
    columns, rows = (sorted({s.params[name] for s in cells}, key=value_order) for name in (across, down))
    means = np.full((len(rows), len(columns)), np.nan)
    for setting in cells:
        means[rows.index(setting.params[down]), columns.index(setting.params[across])] = setting.scores[metric].mean
    top = np.nanmax(means)
    image = axes.imshow(means, vmin=top - span, vmax=top, origin="lower", aspect="auto", interpolation="none")
    for axis, values in (axes.xaxis, columns), (axes.yaxis, rows):
        step = math.ceil(len(values) / _MOST_WRITTEN_CELLS)
        axis.set_ticks(range(0, len(values), step), [_text(value) for value in values[::step]])
    if max(means.shape) <= _MOST_WRITTEN_CELLS:
        for row, column in np.argwhere(~np.isnan(means)):
            mean = means[row, column]
            colour = "black" if mean > top - 0.45 * span else "white"
            axes.text(column, row, f"{mean:.1f}", ha="center", va="center", size=7, color=colour, in_layout=False)
    else:
        axes.figure.colorbar(image, ax=axes)
    axes.set(xlabel=drawable(across), ylabel=drawable(down), title=f"{metric} (%)")
    axes.spines[:].set_visible(False)


def _heat_maps(sweep: SweptMethod, planes: list[tuple[str, str, list[Row]]], metrics: list[str], through: str) -> Plot:
    figure = new_figure(2.2 * len(planes), WIDTH / 2 * len(metrics))
    for row, plane in zip(figure.subplots(len(planes), len(metrics), squeeze=False), planes, strict=True):
        # One span for both maps, and a point at least, so that a tiny difference does not look large.
        span = max(1, *(np.ptp([setting.scores[metric].mean for setting in plane[2]]) for metric in metrics))
        for axes, metric in zip(row, metrics, strict=True):
            _heat_map(axes, *plane, metric, span)
    method = sweep.anchor.method
    held = f" Other parameters are those of {through}." if len(sweep.names) > 2 else ""
    return Plot(f"heat-{method}", figure, f"Two parameters of {method} at a time. Yellow is each map's highest.{held}")
