"""The model of every table that rapf shows, and how a terminal draws it. formats.py has the other renderers."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from rich import box
from rich import table as rich
from rich.console import Console, RenderableType
from rich.text import Text

from rapf.cache.embeddings import Backbone
from rapf.terminal import plain

Facts = Sequence[tuple[str, object]]  # each with its label. An empty one is not shown


@dataclass(frozen=True)
class Cell:
    text: str
    bold: bool = False
    marks: str = ""  # explained in the notes


@dataclass(frozen=True)
class Table:
    """All of it is plain text, which each renderer escapes."""

    title: str = ""
    columns: Sequence[str | tuple[str, ...]] = ()  # each a name, or shared headings from the top and then the name
    rows: Sequence[Sequence[object]] = ()  # of cells, or of values to print
    notes: Sequence[str] = ()
    words: Collection[int] = (0,)  # the columns that hold words. The others hold numbers
    facts: Facts = ()  # above the rows, in a terminal
    totals: Facts = ()  # below them
    optional: int = 0  # how many of the last columns a narrow terminal leaves out
    label: str = ""  # for LaTeX. By default, it is made from the title

    @property
    def headings(self) -> list[tuple[str, ...]]:
        """The columns' headings, padded at the top to one depth."""
        headings = [(column,) if isinstance(column, str) else column for column in self.columns]
        depth = max(map(len, headings), default=0)
        return [("",) * (depth - len(heading)) + heading for heading in headings]

    @property
    def spans(self) -> list[list[tuple[str, int]]]:
        """Each row of shared headings, from the top, with their widths in columns."""
        headings = self.headings
        levels = [[heading[:depth] for heading in headings] for depth in range(1, len(headings[0]))]
        return [[(shared[-1], len(list(run))) for shared, run in groupby(level)] for level in levels]

    @property
    def cells(self) -> list[list[Cell]]:
        return [[value if isinstance(value, Cell) else Cell(str(value)) for value in row] for row in self.rows]


def in_terminal(blocks: Iterable[object], console: Console) -> str:
    """Return tables and lines of text as this console would print them."""
    with console.capture() as captured:
        for block in blocks:
            for part in _parts(block, console) if isinstance(block, Table) else [plain(block)]:
                console.print(part)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def _parts(table: Table, console: Console) -> Iterator[RenderableType]:
    if table.title:
        yield plain(table.title, "bold")
    yield _facts(table.facts)
    if table.columns:
        yield from _fitted(table, console)
    yield _facts(table.totals)
    yield from map(plain, table.notes)


def _facts(facts: Facts) -> rich.Table:
    grid = rich.Table.grid(rich.Column(style="bold", no_wrap=True), rich.Column(overflow="fold"), padding=(0, 2))
    for label, fact in facts:
        if fact:
            grid.add_row(plain(label), plain(fact))
    return grid


def _fitted(table: Table, console: Console) -> list[rich.Table]:
    """Fit the rows to the terminal: datasets and scenarios go below each other, and other tables get narrower."""

    def fits(grid: rich.Table) -> bool:
        return console.measure(grid, options=console.options.update_width(10_000)).maximum <= console.width

    every = range(len(table.columns))
    if fits(whole := _grid(table, every)):
        return [whole]
    if len(table.spans) < 2:
        return [_grid(table, every[: len(every) - table.optional], narrow=True)]
    parts, headings = [[0]], table.headings
    for _, run in groupby(every[1:], lambda column: headings[column][:-1]):
        scenario = list(run)
        if len(parts[-1]) > 1 and not fits(_grid(table, parts[-1] + scenario)):
            parts.append([0])
        parts[-1] += scenario
    return [_grid(table, part) for part in parts]


def _grid(table: Table, shown: Sequence[int], narrow: bool = False) -> rich.Table:
    """Lay out these columns. A narrow table has a heading's words below each other, and each ± below its mean."""
    grid, headings = rich.Table(box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 0 if narrow else 1)), table.headings
    for column in shown:
        *shared, name = headings[column]
        if len(shared) > 1 and headings[column - 1][:-1] == tuple(shared):  # a scenario is named once
            shared = []
        lines = " ".join([*shared, name]).split() if narrow else filter(None, [*shared, name])
        heading, is_words = Text("\n").join(map(plain, lines)), column in table.words
        grid.add_column(heading, justify="left" if is_words else "right", overflow="fold", no_wrap=not is_words)

    def text(cell: Cell, is_words: bool) -> Text:
        if is_words:
            return plain(f"{cell.text} {cell.marks}" if cell.marks else cell.text)
        number = plain(cell.marks + cell.text).plain  # with marks in front, digits stay in line
        return Text(number.replace(" ± ", "\n±") if narrow else number, "bold" if cell.bold else "")

    for row in table.cells:
        grid.add_row(*(text(row[column], column in table.words) for column in shown))
    return grid


# Words that several tables share.


def counted(number: int, thing: str) -> str:
    plural = f"{thing}es" if thing.endswith("s") else f"{thing}s"
    return f"{number:,} {thing if number == 1 else plural}"


def assignments(params: Mapping[str, object]) -> list[str]:
    return [f"{name}={value}" for name, value in params.items()]


def describe_weights(backbone: Backbone) -> str:
    """Name the models behind a cache's features, in one line."""
    if backbone.weights_sha256 is None:
        return "not known (imported features)"
    facts = ", ".join(filter(None, [backbone.activation, backbone.precision, f"sha256 {backbone.weights_sha256[:12]}"]))
    text = "" if backbone.aligned else f"; text from {backbone.text_model}"
    return f"{backbone.model} ({facts}){text}"
