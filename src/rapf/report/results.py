"""Results, laid out for the terminal."""

import statistics

from rich import box
from rich.console import Group
from rich.table import Column, Table

from rapf.experiment.result import Spread, Summary
from rapf.report.caches import describe_weights, facts_table


def summary_tables(summary: Summary) -> Group:
    """Show what was run, accuracy by task, and the totals."""
    first, orders = summary.runs[0], len(summary.runs)

    def spread(value: Spread) -> str:
        return f"{value.mean:.2f} ± {value.std:.2f}" if orders > 1 else f"{value.mean:.2f}"

    setting = [
        ("Cache", f"{first.cache.path} ({first.cache.dataset}, sha256 {first.cache.sha256[:12]})"),
        ("Weights", describe_weights(first.cache.backbone)),
        ("Scenario", f"B{first.base} Inc{first.increment}, {orders} order{'s' * (orders > 1)}, seed {first.seed}"),
        ("Method", " ".join([first.method, *(f"{name}={value}" for name, value in first.params.items())])),
        ("Preset", first.preset or "none"),
    ]

    has_pairs = "pairs" in first.tasks[0]
    titles = ["Task", "Classes", "Test accuracy, %", *(["Neighbour pairs"] if has_pairs else [])]
    tasks = Table(*(Column(title, justify="right") for title in titles), box=box.SIMPLE_HEAD, pad_edge=False)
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
