"""Results, laid out for the terminal."""

import statistics
from collections.abc import Iterable

from rich.console import Group

from rapf.experiment.result import Result, Spread, Summary
from rapf.report.layout import assignments, columns, counted, describe_cache, describe_weights, facts_table


def scenario_facts(summary: Summary) -> list[tuple[str, object]]:
    """Say what a setting was run on."""
    first, seeds = summary.runs[0], summary.seeds
    repeats = f"{counted(summary.orders, 'order')}, seed{'s' * (len(seeds) > 1)} {', '.join(map(str, seeds))}"
    return [
        ("Cache", describe_cache(first.cache)),
        ("Weights", describe_weights(first.cache.backbone)),
        ("Scenario", f"{first.scenario}, {repeats}"),
    ]


def method_notes(runs: Iterable[Result]) -> list[str]:
    """Return what a reader must know of these runs' methods, once each."""
    notes = []
    for run in runs:
        notes += [f"{run.method}: {run.caveat}"] if run.caveat else []
        if run.defaults_note:
            notes.append(f"{run.method} on {run.cache.dataset}, {run.scenario}: {run.defaults_note}")
    return list(dict.fromkeys(notes))


def summary_tables(summary: Summary) -> Group:
    """Show what was run, accuracy by task, and the totals."""
    first, runs = summary.runs[0], len(summary.runs)
    setting = [
        *scenario_facts(summary),
        ("Method", " ".join([first.method, *assignments(first.params)])),
        ("Code", first.method_source),
        ("Note", first.caveat),
        ("Preset", first.preset_name),
        ("Note", first.defaults_note),
    ]

    has_pairs = "pairs" in first.tasks[0]
    titles = ["Task", "Classes", "Test accuracy, %", *(["Neighbour pairs"] if has_pairs else [])]
    tasks = columns([], titles)
    accuracies = zip(*(run.accuracy for run in summary.runs), strict=True)
    pairs = [statistics.fmean(counts) for counts in zip(*(run.pairs for run in summary.runs), strict=True)]
    for task, accuracy in enumerate(accuracies):
        cells = [str(task + 1), str(first.classes[task]), Spread.of(accuracy).text(runs), f"{round(pairs[task], 1):g}"]
        tasks.add_row(*cells[: len(titles)])

    references = {
        f"On {name}": f" (zero-shot: {r.zero_shot:.2f})" for name, r in first.retention.items() if r.zero_shot
    }
    totals = [
        ("Avg", summary.avg.text(runs)),
        ("Last", summary.last.text(runs)),
        ("Forgetting", summary.forgetting.text(runs)),
        *((name, spread.text(runs) + references.get(name, "")) for name, spread in summary.measures().items()),
        ("Zero-shot", first.zero_shot and f"{first.zero_shot:.2f}"),
        ("State", first.state_bytes and f"{first.state_bytes / 1e6:,.2f} MB"),
        ("Time", f"{summary.seconds:.2f} s an order on {first.device}"),
        ("Saved", summary.files and f"in {summary.files[0].parent}"),
    ]
    return Group(facts_table(setting), tasks, facts_table(totals))
