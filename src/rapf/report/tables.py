"""A report's tables of each group's settings, and the cells, marks and notes that all tables share."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import PurePath
from statistics import fmean

import numpy as np

from rapf.errors import some
from rapf.experiment.result import Result, Source, Summary
from rapf.experiment.selection import (
    gather,
    margin_of_error,
    on_shared_orders,
    tied_with_best,
    tied_with_winner,
)
from rapf.report.groups import Group, Row
from rapf.report.table import Cell, Table, assignments, counted, describe_weights

TOO_FEW = "the class orders or validation rows are too few to tell it from"
COSTS = "Weights", "State, MB", "Seconds"
UNDECIDED, EXEMPLARS, QUOTED = "*", "†", "‖"
_MARKS = {
    UNDECIDED: "Below the column's best, but the class orders are too few to tell whether the gap is real (paired "
    "t-test, 5% level). On validation rows, and where the runs allow no test, it also marks a gap within the margin of "
    "error of the rows.",
    EXEMPLARS: "Keeps exemplars: training rows of old classes.",
    "§": "Not incremental: a reference, neither ranked nor in bold.",
    "‡": "Not over the same class orders as the other rows, so not ranked among them, nor in bold.",
    "¶": "From another toolbox's log, with its own backbone and test images: neither ranked nor in bold.",
    QUOTED: "Quoted as published, on its own class orders, and not run here: neither tested nor in bold.",
}
_MOST_TASKS = 12  # of a matrix


def score_cells(rows: Sequence[Row], metric: str, rivals: Sequence[Row], marks: bool) -> list[Cell]:
    """Return a column. The best of the rivals is bold and, with `marks`, those too close to it to tell are marked."""
    split, name = metric.lower().replace(" ", "_").split("_", 1)
    spreads = {row: spread for row in rows if (spread := row.score(metric))}
    contenders, sign = (_learners(rivals), -1) if name == "forgetting" else (rivals, 1)
    merits = {row: sign * round(spreads[row].mean, 2) for row in contenders if len(rivals) > 1}
    most = max(merits.values(), default=None)
    best, tied = {row for row, merit in merits.items() if merit == most}, set[Row]()
    if marks and merits and name != "forgetting":
        ties = tied_with_best([row.summary for row in rivals], name, split == "validation")
        tied = {row for row, is_tied in zip(rivals, ties, strict=True) if is_tied} - best
    texts = {row: spreads[row].text(len(row.runs)) if row in spreads else "n/a" for row in rows}
    return [Cell(texts[row], row in best, UNDECIDED if row in tied else "") for row in rows]


def label_cell(label: str, row: Row, has_usual_orders: bool = True) -> Cell:
    marks = {
        EXEMPLARS: row.first.keeps_rows,
        "§": row.first.is_reference,
        "‡": not has_usual_orders,
        "¶": row.is_logged,
    }
    return Cell(label, marks="".join(mark for mark, applies in marks.items() if applies))


def mark_notes(rows: Iterable[Iterable[object]]) -> list[str]:
    used = "".join(cell.marks for row in rows for cell in row if isinstance(cell, Cell))
    return [f"{mark} {meaning}" for mark, meaning in _MARKS.items() if mark in used]


def _learners(rows: Sequence[Row]) -> list[Row]:
    """Return the rows that had something to forget.

    Their Last, and their accuracy on each new task just after it, reach half the best Last and 1.5 times chance.
    """
    best = max((row.scores["Test Last"].mean for row in rows), default=0)
    learners = []
    for row in rows:
        just_learned = [tasks[-1] for run in row.summary.runs for tasks in run.matrix[1:] or run.matrix]
        if min(row.scores["Test Last"].mean, fmean(just_learned)) >= max(best / 2, 1.5 * 100 / row.first.classes[-1]):
            learners.append(row)
    return learners


def group_tables(group: Group, marks: bool, paths: bool = True) -> list[Table]:
    """Return a group's table of settings, and those that follow it. Without `paths`, its notes name no file."""
    table = _settings_table(group, marks)
    notes = [_choice(group), *table.notes]
    if idle := set(group.ranked) - set(_learners(group.ranked)):
        labels = [row.label for row in group.ranked if row in idle]
        notes.append(f"Learned too little for low forgetting to count: {some(labels)}.")
    notes += [*group.log_notes, *(_provenance(group, paths) if group.settings else [])]
    measures = _measures_table(group) if group.settings else None
    tables = [replace(table, notes=notes), _shared_orders_table(group, marks), measures]
    return [table for table in tables if table]


def _settings_table(group: Group, marks: bool) -> Table:
    rows = group.rows + group.logged
    metrics = list(rows[0].scores)
    scores = zip(*(score_cells(rows, metric, group.ranked, marks) for metric in metrics), strict=True)
    body = []
    for row, cells in zip(rows, scores, strict=True):
        runs, orders, seeds = len(row.runs), row.summary.orders, len(row.summary.seeds)
        product = f"{orders} \N{MULTIPLICATION SIGN} {seeds}"
        repeats = product if runs == orders * seeds else f"{runs} of {product}"
        costs = ["n/a"] * len(COSTS) if row.is_logged else list(cost_cells(row.summary).values())
        body.append([label_cell(row.label, row, group.has_usual_orders(row)), repeats, *cells, *costs])
    headings = [tuple(metric.split()) for metric in metrics]
    return Table(group.title, ["Setting", "Runs", *headings, *COSTS], body, mark_notes(body), optional=len(COSTS))


def cost_cells(summary: Summary) -> dict[str, str]:
    weights, state = summary.trained_weights, summary.state_bytes
    texts = "n/a" if weights is None else f"{weights:,}", "n/a" if state is None else f"{state / 1e6:,.2f}"
    return dict(zip(COSTS, (*texts, f"{summary.seconds:,.2f}"), strict=True))


def cost_note(runs: Iterable[Result]) -> str:
    return (
        "Weights are those trained, and State is what the method keeps between tasks. Seconds are for one run, on "
        f"{' and '.join(sorted({run.device for run in runs}))}, without the extraction of the cache."
    )


def rows_on_shared_orders(rows: Sequence[Row]) -> list[Row]:
    summaries = on_shared_orders([row.summary for row in rows])
    return [replace(row, summary=summary) for row, summary in zip(rows, summaries, strict=False)]


def _shared_orders_table(group: Group, marks: bool) -> Table | None:
    """Return the table again on the class orders that its rows share, if some have others too."""
    rows = [row for row in group.settings + group.logged if row.orders & group.orders]
    if all(row.orders == rows[0].orders for row in rows) or not (shared := rows_on_shared_orders(rows)):
        return None
    ours = sum(not row.is_logged for row in shared)
    table = _settings_table(replace(group, settings=shared[:ours], logged=shared[ours:]), marks)
    note = f"The rows of the table before, on only the {counted(len(shared[0].orders), 'class order')} that they share."
    return replace(table, title=f"{group.title}, on shared orders", notes=[note, *table.notes])


def _measures_table(group: Group) -> Table:
    measured = {row: row.summary.measures() for row in group.rows}
    names = list(dict.fromkeys(name for measures in measured.values() for name in measures))
    body = []
    for row, measures in measured.items():
        cells = [measures[name].text(len(row.runs)) if name in measures else "n/a" for name in names]
        body.append([row.label, *cells])
    notes = [
        "Accuracies are on test rows after the last task. Base classes are the first task's, and new classes the rest. "
        "Backward transfer is the mean change on a task since it was learned."
    ]
    others = {name: kept.zero_shot for row in group.rows for name, kept in row.first.retention.items()}
    notes += [f"Zero-shot accuracy on {name} is {score:.2f}." for name, score in others.items() if score is not None]
    return Table(f"Further measures of {group.title}", ["Setting", *names], body, notes)


def matrix_table(group: Group, row: Row) -> Table:
    """Return the accuracy on each task after each task, as a mean over the runs."""
    matrices = [run.matrix for run in row.summary.runs]
    tasks = len(matrices[0])
    shown = np.linspace(0, tasks - 1, min(tasks, _MOST_TASKS)).round().astype(int).tolist()
    body = []
    for after in shown:
        means = np.mean([matrix[after] for matrix in matrices], axis=0)
        body.append([after + 1, *(f"{means[on]:.1f}" if on <= after else "" for on in shown)])
    headings = [("On task", str(on + 1)) for on in shown]
    note = f"Test accuracy on one task's classes among all classes so far: the mean of {counted(len(matrices), 'run')}."
    if len(shown) < tasks:
        note += f" {len(shown)} of the {tasks:,} tasks are shown."
    return Table(f"Accuracy matrix of {row.label} ({group.title})", ["After task", *headings], body, [note])


def _choice(group: Group) -> str:
    """Say which setting won on validation rows, or why none is named."""
    if not group.validation:
        return (
            "Every score is on test rows, so no winner is named. "
            "To choose a setting, use rapf sweep, which holds out validation rows."
        )
    winners = ""
    for ranking in group.rankings:
        if rivals := [row for row in ranking if not row.first.is_reference]:
            among = f" of the {counted(len(rivals), 'row')} over {counted(rivals[0].summary.orders, 'order')}"
            by = f"by validation {group.metric.title()}{among if len(group.rankings) > 1 else ''}: {rivals[0].label}"
            if tied := [row.label for row in tied_with_winner(rivals, group.metric)]:
                margin = describe_margin(rivals[0].summary, group.metric)
                winners += f"No clear winner {by} leads, but {TOO_FEW} {some(tied)}. {margin} "
            else:
                winners += f"Winner {by}. "
    return (
        f"{winners}Validation scores are on the {100 * group.validation:g}% of training rows that were held out, "
        "and rank the table. Test scores choose nothing."
    )


def describe_margin(winner: Summary, metric: str) -> str:
    """Say how finely the validation rows measure."""
    check = winner.runs[0].validation
    rows = counted(sum(check.rows) if check else 0, "validation row")
    return f"On {rows}, the margin of error is {margin_of_error(winner, metric, validation=True):.1f} points."


def describe_cache(cache: Source, paths: bool = True) -> str:
    place = "features in memory, which no file has" if cache.in_memory else cache.path
    what = f"{cache.dataset}, sha256 {cache.sha256[:12]}"
    return f"{place} ({what})" if paths else what


def method_notes(runs: Iterable[Result]) -> list[str]:
    """Return what a reader must know of these runs' methods, once each."""
    notes = []
    for run in runs:
        notes += [f"{run.method}: {run.caveat}"] if run.caveat else []
        if run.defaults_note:
            notes.append(f"{run.method} on {run.cache.dataset}, {run.scenario}: {run.defaults_note}")
    return list(dict.fromkeys(notes))


def _provenance(group: Group, paths: bool) -> list[str]:
    """Return the notes that say what was run, on what, and with which warnings."""
    cache, runs = group.first.cache, [run for row in group.settings for run in row.summary.runs]
    backbone = cache.backbone
    if not paths:
        backbone = replace(backbone, model=_last_part(backbone.model), text_model=_last_part(backbone.text_model or ""))
    notes = [
        "Accuracies are in percent: mean ± sample standard deviation over the runs (orders \N{MULTIPLICATION SIGN} "
        f"seeds). Bold is a column's best. {cost_note(runs)}",
        f"Cache: {describe_cache(cache, paths)}. Backbone: {describe_weights(backbone)}.",
    ]
    for rows in gather(group.settings, lambda row: row.method):
        first, method = rows[0].first, rows[0].method
        if first.method_source or method != first.method:
            source = (first.method_source if paths else "not built in") if first.method_source else "built in"
            notes.append(f"{method} is {source}, with {_code(first.method_code)}.")
        varied = {name for row in rows for name in row.varied}
        if fixed := assignments({name: value for name, value in first.params.items() if name not in varied}):
            notes.append(f"Every row of {method} has {' '.join(fixed)}.")
    if named := [row for row in group.settings if row.label == row.name != row.method]:
        meanings = [f"{row.name} is {' '.join([row.method, *row.own_values])}" for row in named]
        notes.append(f"Of the rows, {'; '.join(meanings)}.")
    if any(row.method != row.first.method for row in group.settings):
        notes.append("Versions of a method are never averaged. The newest code is that of the result saved last.")
    notes += method_notes(runs)
    for name in dict.fromkeys(name for run in runs for name in run.warnings):
        warnings = [run.warnings[name] for run in runs if name in run.warnings]
        notes.append(f"Warning in {counted(len(warnings), 'run')}, such as: {warnings[0]}")
    if any(run.runs_together > 1 for run in runs):
        notes.append("Runs that were trained together divide their time by the rows that each trained on.")
    if group.repeats:
        notes.append(f"Left out: {counted(group.repeats, 'older result')} of the same setting, order and seed.")
    return notes


def _last_part(model: str) -> str:
    return PurePath(model).name if PurePath(model).is_absolute() else model


def _code(digest: str | None) -> str:
    if digest is None:
        return "code that was not recorded"
    return "code that could not be identified" if digest.startswith("unidentified-") else f"the code {digest[:12]}"
