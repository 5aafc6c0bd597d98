"""How every figure looks, and users' text made safe to draw."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from itertools import cycle

from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, get_font

from rapf.incremental.methods import METHODS
from rapf.terminal import plain

WIDTH = 7.0  # inches: the text width of a two-column paper
COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"),
    *("#882255", "#999933", "#777777", "#7b3fb5", "#8c510a", "#e7298a", "#1b5e20"),
)
MARKERS = "osD^vP<X>*"

_FONT = "DejaVu Sans"  # comes with matplotlib, so a figure is the same on every machine
STYLE = {
    "font.family": _FONT,
    "font.size": 8,
    "axes.titlesize": 8,
    "legend.fontsize": 7,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8e8e8",
    "grid.linewidth": 0.6,
    "legend.frameon": False,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
    "text.parse_math": False,  # a $ in a name is a $
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "svg.hashsalt": "rapf",
    "savefig.dpi": 200,
}


@dataclass(frozen=True)
class Plot:
    name: str  # ends its file's name
    figure: Figure
    caption: str
    files: dict[str, bytes] = field(default_factory=dict)  # by format

    @property
    def kind(self) -> str:
        return self.name.partition("-")[0]


def new_figure(height: float, width: float = WIDTH) -> Figure:
    return Figure(figsize=(width, height), layout="constrained")


def palette(series: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Give a colour to each (name, method) of a report. A built-in method has the same in every report."""
    own, methods = dict(zip(METHODS, cycle(COLOURS))), dict(series)
    colours = {}
    for name in sorted(methods, key=lambda name: name != methods[name]):
        if methods[name] in own:
            colours[name] = own.pop(methods[name])
    spare = cycle([*COLOURS[len(METHODS) :], *own.values()] or COLOURS)
    return {name: colours.get(name) or next(spare) for name in methods}


def tint(colour: str, white: float = 0.68) -> str:
    """Return a pale version. Unlike a transparent one, it stays pale where hundreds of marks overlap."""
    red, green, blue = (white + (1 - white) * part for part in to_rgb(colour))
    return to_hex((red, green, blue))


@cache
def _glyphs() -> frozenset[int]:
    return frozenset(get_font(findfont(_FONT)).get_charmap())


def drawable(text: object, most: int = 60) -> str:
    """Return at most `most` characters of text. One that the font lacks is spelled as [U+732B]."""
    characters = plain(unicodedata.normalize("NFC", str(text))).plain
    spelled = "".join(c if ord(c) in _glyphs() else f"[U+{ord(c):04X}]" for c in characters)
    return spelled if len(spelled) <= most else f"{spelled[: most - 1]}…"
