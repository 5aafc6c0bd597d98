"""The tables of a report's further measures, and of its accuracy matrices."""

from collections.abc import Sequence

import numpy as np

from rapf.report.layout import counted
from rapf.report.settings import SettingGroup, SettingRuns
from rapf.report.tables import Cell, TextTable, results_table, shared_orders_table

_MOST_TASKS = 12  # of a matrix


def measures_table(group: SettingGroup) -> TextTable:
    """Return a row for each setting, with what the table of results leaves out."""
    measured = {setting: setting.summary.measures() for setting in group.rows}
    names = list(dict.fromkeys(name for measures in measured.values() for name in measures))
    rows = []
    for setting, measures in measured.items():
        figures = [measures[name].text(len(setting.runs)) if name in measures else "n/a" for name in names]
        state = "n/a" if setting.state_bytes is None else f"{setting.state_bytes:,}"
        rows.append([Cell(text) for text in (setting.label, *figures, state)])
    notes = [
        "Accuracies are on test rows after the last task. Base classes are the first task's, and new classes the rest. "
        "Backward transfer is the mean change on a task since it was learned. State is what the method keeps."
    ]
    others = {name: kept.zero_shot for setting in group.rows for name, kept in setting.first.retention.items()}
    notes += [f"Zero-shot accuracy on {name} is {score:.2f}." for name, score in others.items() if score is not None]
    columns = [("", name) for name in ("Setting", *names, "State bytes")]
    return TextTable(f"Further measures of {group.title}", columns, rows, notes=notes)


def matrix_table(group: SettingGroup, setting: SettingRuns) -> TextTable:
    """Return the accuracy on each task after each task, as a mean over the runs."""
    matrices = [run.matrix for run in setting.summary.runs]
    tasks = len(matrices[0])
    shown = np.linspace(0, tasks - 1, min(tasks, _MOST_TASKS)).round().astype(int).tolist()
    rows = []
    for after in shown:
        means = np.mean([matrix[after] for matrix in matrices], axis=0)
        rows.append([Cell(str(after + 1)), *(Cell(f"{means[on]:.1f}" if on <= after else "") for on in shown)])
    columns = [("", "After task"), *(("On task", str(on + 1)) for on in shown)]
    note = f"Test accuracy on one task's classes among all classes so far: the mean of {counted(len(matrices), 'run')}."
    if len(shown) < tasks:
        note += f" {len(shown)} of the {tasks:,} tasks are shown."
    return TextTable(f"Accuracy matrix of {setting.label} ({group.title})", columns, rows, notes=[note])


def group_tables(group: SettingGroup, marks: bool, matrices: Sequence[SettingRuns] = ()) -> list[TextTable]:
    """Return a group's results and the tables that follow them, with the accuracy matrices of these settings."""
    tables = [results_table(group), shared_orders_table(group), measures_table(group) if group.settings else None]
    tables += [matrix_table(group, setting) for setting in matrices]
    return [table.with_marks(marks) for table in tables if table]
