"""Figures about classes: confusion matrices (the paper's Figure 5), text distances, and what the hinge changes."""

import math
import textwrap
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from rapf.experiment.result import Result
from rapf.report.comparison import Comparison, confusion, hinge_fates
from rapf.report.figures.style import COLOURS, WIDTH, Plot, drawable, new_figure
from rapf.report.tables import MOST_ROWS

_MOST_CELLS = 200  # along a side; more would be too small to see
_MOST_NAMES = 20


def _shares(result: Result, block: int) -> np.ndarray:
    """Return the confusion matrix in percent of each row. A class with no test rows has a row of zeros."""
    counts = confusion(result, block)
    return np.asarray(100 * counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))


def _label_classes(axes: Axes, result: Result, is_first: bool) -> None:
    classes = len(result.order)
    if classes <= _MOST_NAMES:
        names, middles = [drawable(result.names[c], 18) for c in result.order], np.arange(classes) + 0.5
        axes.set_xticks(middles, names, rotation=90, size=6)
        axes.set_yticks(middles, names, size=6)
    axes.set(xlabel="Predicted class", ylabel="True class" if is_first else "", xlim=(0, classes), ylim=(classes, 0))
    axes.spines[:].set_visible(True)


def confusion_plot(compared: Comparison) -> Plot:
    first = compared.results[0]
    block = math.ceil(len(first.order) / _MOST_CELLS)
    shares = [_shares(result, block) for result in compared.results]
    side, two = len(shares[0]) * block, len(shares) == 2
    labels = zip(["A: ", "B: "] if two else [""], compared.settings, strict=True)
    titles = [textwrap.fill(drawable(letter + setting.label, 100), 28) for letter, setting in labels]
    height = (3.3 if two else 4.2) + 0.14 * max(title.count("\n") for title in titles)
    figure = new_figure(height + 0.4 * (two and len(first.order) <= _MOST_NAMES), WIDTH if two else WIDTH / 2)
    panels = figure.subplots(1, 3 if two else 1, sharey=True, squeeze=False)[0]
    layout = {"extent": (0, side, side, 0), "interpolation": "none", "aspect": "auto"}
    for axes, title, matrix in zip(panels, titles, shares, strict=False):
        image = axes.imshow(matrix, cmap="Blues", norm=PowerNorm(0.5, 0, 100), **layout)
        axes.set_title(title)
    bar: dict[str, Any] = {"location": "bottom", "shrink": 0.8}
    figure.colorbar(
        image, ax=panels[:2], aspect=40, label="Share of the class's test rows (%)", ticks=[0, 5, 25, 50, 100], **bar
    )
    if two:
        difference = shares[1] - shares[0]
        reach = max(5, np.abs(difference).max())
        image = panels[2].imshow(difference, cmap="RdBu", vmin=-reach, vmax=reach, **layout)
        panels[2].set_title("B \N{MINUS SIGN} A")
        figure.colorbar(image, ax=panels[2], aspect=20, label="Difference (points)", **bar)
    for axes in panels:
        _label_classes(axes, first, axes is panels[0])
    merged = f", {block} to a cell" if block > 1 else ""
    caption = (
        f"Test rows after the last task of {compared.where}, with classes in order of arrival{merged}. Above the "
        f"diagonal, a class is taken for a later one. The runs are {compared.why}."
    )
    return Plot("confusion", figure, caption)


def distance_plot(run: Comparison) -> Plot:
    result = run.results[0]
    counts = np.array(result.text_distances)
    edges, used = np.linspace(0, 2, len(counts) + 1), counts.nonzero()[0]
    shown = slice(max(used[0] - 2, 0), used[-1] + 3)
    figure = new_figure(2.2, WIDTH / 2)
    axes = figure.subplots()
    axes.stairs(counts[shown], edges[shown.start : shown.stop + 1], fill=True, color=COLOURS[0], alpha=0.75)
    axes.set(xlabel="Distance between unit text features", ylabel="(Old, new) pairs")
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    caption = f"Text distances of all {counts.sum():,} (old, new) pairs of {run.where}."
    alpha = result.params.get("alpha")
    if result.params.get("pairs") == "text":
        caption += f" With alpha={alpha}, {sum(result.pairs) / counts.sum():.1%} of them are neighbours."
        if isinstance(alpha, int | float):
            axes.legend([axes.axvline(alpha, color=COLOURS[1])], [f"alpha={alpha:g}"], loc="upper left")
        elif 0 < len(result.neighbours) == sum(result.pairs):
            farthest = axes.axvline(max(pair[2] for pair in result.neighbours), color=COLOURS[1], linestyle="--")
            axes.legend([farthest], ["farthest neighbour"], loc="upper left")
    return Plot("distances", figure, caption)


def hinge_plot(hinge: Comparison) -> Plot:
    old, fates = hinge_fates(hinge)
    old, fates = old[:MOST_ROWS], fates[:, :MOST_ROWS]
    figure = new_figure(0.9 + 0.2 * len(old))
    rows, panels = np.arange(len(old)), figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, fate, title in zip(panels, (1, 2), ("a neighbour", "another class"), strict=True):
        axes.barh(rows - 0.2, fates[0, :, fate], 0.4, color=COLOURS[1])
        axes.barh(rows + 0.2, fates[1, :, fate], 0.4, color=COLOURS[0])
        axes.set_xlabel(f"Test rows taken for {title}")
        axes.grid(axis="x")
    panels[0].set_yticks(rows, [drawable(hinge.results[0].names[c], 48) for c in old])
    panels[0].set(ylim=(len(old) - 0.4, -0.6), xlim=(0, 1.05 * max(1, fates[..., 1:].max())))
    panels[0].xaxis.set_major_locator(MaxNLocator(6, integer=True))
    handles = [Patch(color=COLOURS[1]), Patch(color=COLOURS[0])]
    figure.legend(handles, ["Without the hinge", "With the hinge"], loc="outside upper center", ncols=2)
    caption = (
        f"Errors in {hinge.where} of the old classes that lost most test rows to neighbours in the two runs together."
    )
    return Plot("hinge", figure, caption)
