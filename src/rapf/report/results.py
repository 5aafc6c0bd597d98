"""Results, laid out for the terminal."""

import statistics
from collections.abc import Sequence
from functools import partial

from rich import box
from rich.console import Group
from rich.table import Column, Table

from rapf.experiment.result import Spread, Summary
from rapf.report.caches import describe_weights, facts_table


def spread_text(value: Spread, runs: int, sign: str = "") -> str:
    return f"{value.mean:{sign}.2f}" + (f" ± {value.std:.2f}" if runs > 1 else "")


def columns(words: Sequence[str], figures: Sequence[str]) -> Table:
    """Return an empty table with columns of words, and then columns of figures."""
    return Table(
        *(Column(title, overflow="fold") for title in words),
        *(Column(title, justify="right", overflow="fold", no_wrap=len(figures) <= 3) for title in figures),
        box=box.SIMPLE_HEAD,
        pad_edge=False,
    )


def course_facts(summary: Summary) -> list[tuple[str, object]]:
    """Say what a setting was run on."""
    first, seeds = summary.runs[0], list(dict.fromkeys(str(run.seed) for run in summary.runs))
    orders = len(summary.runs) // len(seeds)
    repeats = f"{orders} order{'s' * (orders > 1)}, seed{'s' * (len(seeds) > 1)} {', '.join(seeds)}"
    return [
        ("Cache", f"{first.cache.path} ({first.cache.dataset}, sha256 {first.cache.sha256[:12]})"),
        ("Weights", describe_weights(first.cache.backbone)),
        ("Scenario", f"B{first.base} Inc{first.increment}, {repeats}"),
        ("Label noise", first.label_noise and f"{100 * first.label_noise:g}% of training rows"),
    ]


def method_notes(summaries: Sequence[Summary]) -> list[str]:
    """Return what a reader must know of these methods, once each."""
    firsts = [summary.runs[0] for summary in summaries]
    return list(dict.fromkeys(f"{run.method}: {run.caveat}" for run in firsts if run.caveat))


def summary_tables(summary: Summary) -> Group:
    """Show what was run, accuracy by task, and the totals."""
    first, spread = summary.runs[0], partial(spread_text, runs=len(summary.runs))
    setting = [
        *course_facts(summary),
        ("Method", " ".join([first.method, *(f"{name}={value}" for name, value in first.params.items())])),
        ("Note", first.caveat),
        ("Preset", first.preset or "none"),
    ]

    has_pairs = "pairs" in first.tasks[0]
    titles = ["Task", "Classes", "Test accuracy, %", *(["Neighbour pairs"] if has_pairs else [])]
    tasks = columns([], titles)
    accuracies = zip(*(run.accuracy for run in summary.runs), strict=True)
    pairs = [statistics.fmean(counts) for counts in zip(*(run.pairs for run in summary.runs), strict=True)]
    for task, accuracy in enumerate(accuracies):
        classes = (first.base or first.increment) + task * first.increment
        cells = [str(task + 1), str(classes), spread(Spread.of(accuracy)), f"{round(pairs[task], 1):g}"]
        tasks.add_row(*cells[: len(titles)])

    totals = [
        ("Avg", spread(summary.avg)),
        ("Last", spread(summary.last)),
        ("Forgetting", spread(summary.forgetting)),
        ("Time", f"{statistics.fmean(run.seconds for run in summary.runs):.2f} s an order on {first.device}"),
        ("Saved", summary.files and f"in {summary.files[0].parent}"),
    ]
    return Group(facts_table(setting), tasks, facts_table(totals))
