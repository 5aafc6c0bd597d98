"""The words and the terminal tables that every kind of output shares."""

from collections.abc import Mapping, Sequence

from rich import box
from rich.table import Column, Table

from rapf.cache.embeddings import Backbone
from rapf.experiment.result import Source, Summary
from rapf.experiment.selection import margin_of_error
from rapf.terminal import plain

TOO_FEW = "the class orders or validation rows are too few to tell it from"


def counted(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'s' * (number != 1)}"


def assignments(params: Mapping[str, object]) -> list[str]:
    return [f"{name}={value}" for name, value in params.items()]


def describe_cache(cache: Source) -> str:
    place = "features in memory, which no file has" if cache.in_memory else cache.path
    return f"{place} ({cache.dataset}, sha256 {cache.sha256[:12]})"


def describe_weights(backbone: Backbone) -> str:
    """Name the models behind a cache's features, in one line."""
    if backbone.weights_sha256 is None:
        return "not known (imported features)"
    facts = ", ".join(filter(None, [backbone.activation, backbone.precision, f"sha256 {backbone.weights_sha256[:12]}"]))
    text = "" if backbone.aligned else f"; text from {backbone.text_model}"
    return f"{backbone.model} ({facts}){text}"


def describe_margin(winner: Summary, metric: str) -> str:
    """Say how finely the validation rows measure."""
    check = winner.runs[0].validation
    rows = counted(sum(check.rows) if check else 0, "validation row")
    return f"On {rows}, the margin of error is {margin_of_error(winner, metric, validation=True):.1f} points."


def facts_table(facts: Sequence[tuple[str, object]]) -> Table:
    """Lay out labelled facts, leaving out the empty ones."""
    table = Table.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for label, fact in facts:
        if fact:
            table.add_row(label, plain(fact))
    return table


def columns(words: Sequence[str], figures: Sequence[str], most_unwrapped: int = 3) -> Table:
    """Return an empty table with columns of words, and then columns of figures, which wrap if they are many."""
    return Table(
        *(Column(title, overflow="fold") for title in words),
        *(Column(title, justify="right", overflow="fold", no_wrap=len(figures) <= most_unwrapped) for title in figures),
        box=box.SIMPLE_HEAD,
        pad_edge=False,
    )
