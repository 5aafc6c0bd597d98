"""A report's tables, as plain text that each format then escapes."""

from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import groupby
from statistics import fmean

from rapf.errors import some
from rapf.experiment.selection import gather, tied_with_best, tied_with_winner
from rapf.report.comparison import Comparison, hinge_fates
from rapf.report.contents import Chapter
from rapf.report.layout import TOO_FEW, assignments, counted, describe_cache, describe_margin, describe_weights
from rapf.report.results import method_notes
from rapf.report.settings import SettingGroup, SettingRuns

MOST_ROWS = 12  # of a table of classes

_MARKS = {
    "†": "Keeps exemplars: training rows of old classes.",
    "§": "Not incremental: a reference, neither ranked nor in bold.",
    "‡": "Not over the same class orders as the unmarked rows, so not ranked among them, nor in bold.",
    "¶": "From another toolbox's log, with its own backbone and test images: neither ranked nor in bold.",
}
UNDECIDED = "*"
_UNDECIDED_NOTE = (
    f"{UNDECIDED} Below the column's best, but the class orders are too few to tell whether the gap is real (paired "
    "t-test, 5% level). On validation rows, and where the runs allow no test, it also marks a gap within the margin of "
    "error of the rows."
)


@dataclass(frozen=True)
class Cell:
    text: str
    bold: bool = False
    marks: str = ""  # explained in the notes


@dataclass(frozen=True)
class TextTable:
    title: str
    columns: list[tuple[str, str]]  # each a heading that neighbouring columns may share, or "", and its own name
    rows: list[list[Cell]]
    word_columns: int = 1  # the first columns hold words, and the rest numbers
    notes: list[str] = field(default_factory=list)
    datasets: list[str] = field(default_factory=list)  # for each column, a heading above its shared one
    label: str = ""  # for LaTeX. By default, it is made from the title

    @property
    def spans(self) -> list[list[tuple[str, int]]]:
        """Each row of shared headings, from the top, with their widths."""
        above = self.datasets or [""] * len(self.columns)
        within = [(dataset, heading) for dataset, (heading, _) in zip(above, self.columns, strict=True)]
        top = [(dataset, len(list(run))) for dataset, run in groupby(above)]
        below = [(heading, len(list(run))) for (_, heading), run in groupby(within)]
        return [row for row in (top, below) if any(heading for heading, _ in row)]

    def with_marks(self, marks: bool) -> "TextTable":
        """Return the table as it is shown: with a note on its undecided gaps, or without their marks."""
        if not marks:
            rows = [[replace(cell, marks=cell.marks.replace(UNDECIDED, "")) for cell in row] for row in self.rows]
            return replace(self, rows=rows)
        used = any(UNDECIDED in cell.marks for row in self.rows for cell in row)
        return replace(self, notes=[*self.notes[:1], *[_UNDECIDED_NOTE] * used, *self.notes[1:]])


def _cells(*values: object) -> list[Cell]:
    return [Cell(str(value)) for value in values]


def results_table(group: SettingGroup) -> TextTable:
    """Return a row for each setting."""
    metrics = list((group.settings or group.logged)[0].scores)
    best = {metric: _best(group, metric) for metric in metrics}
    tied = {metric: _tied(group, metric) - best[metric] for metric in metrics}
    comparable = set(group.comparable)
    rows = []
    for setting in group.rows:
        summary = setting.summary
        applies = setting.first.keeps_rows, setting.first.is_reference, setting not in comparable, False
        row = [Cell(setting.label, marks="".join(mark for mark, true in zip(_MARKS, applies, strict=True) if true))]
        row.append(Cell(_runs(setting)))
        for metric, score in setting.scores.items():
            mark = UNDECIDED * (setting in tied[metric])
            row.append(Cell(score.text(len(setting.runs)), setting in best[metric], mark))
        weights = "n/a" if summary.trained_weights is None else f"{summary.trained_weights:,}"
        rows.append([*row, Cell(weights), Cell(f"{summary.seconds:.2f}")])
    rows += [_logged_row(setting, group, metrics) for setting in group.logged]
    scores = [(rows_scored, name) for rows_scored, name in map(str.split, metrics)]
    columns = [("", "Setting"), ("", "Runs"), *scores, ("", "Weights"), ("", "Seconds")]
    marks = [f"{mark} {meaning}" for mark, meaning in _MARKS.items() if any(mark in row[0].marks for row in rows)]
    learners = set(_learners(group))
    if idle := [setting.label for setting in group.ranked if setting not in learners]:
        marks.append(f"Learned too little for low forgetting to count: {some(idle)}.")
    notes = [_choice(group), *marks, *group.log_notes, *(_provenance(group) if group.settings else [])]
    return TextTable(group.title, columns, rows, notes=notes)


def _logged_row(setting: SettingRuns, group: SettingGroup, metrics: list[str]) -> list[Cell]:
    other_orders = setting.orders != group.orders
    scores = [setting.scores[name].text(len(setting.runs)) if name in setting.scores else "n/a" for name in metrics]
    label = Cell(setting.label, marks="†" * setting.first.keeps_rows + "‡" * other_orders + "¶")
    return [label, *_cells(_runs(setting), *scores, "n/a", "n/a")]


def shared_orders_table(group: SettingGroup) -> TextTable | None:
    """Return the table again on the class orders that its rows share, if they have others too."""
    shared = group.on_shared_orders()
    if shared is None:
        return None
    table, orders = results_table(shared), counted(len(shared.orders), "class order")
    note = f"The rows of the table before, on only the {orders} that they share. Its marks mean the same."
    return replace(table, title=f"{group.title}, on shared orders", notes=[note])


def _best(group: SettingGroup, metric: str) -> set[SettingRuns]:
    """Return the settings whose figure is set in bold."""
    if len(group.ranked) < 2:
        return set()
    rivals, sign = (_learners(group), -1) if "Forgetting" in metric else (group.ranked, 1)
    merits = {setting: sign * round(setting.scores[metric].mean, 2) for setting in rivals}
    best = max(merits.values(), default=None)
    return {setting for setting, merit in merits.items() if merit == best}


def _tied(group: SettingGroup, metric: str) -> set[SettingRuns]:
    rows_scored, name = metric.lower().split()
    if name == "forgetting" or len(group.ranked) < 2:
        return set()
    ties = tied_with_best([setting.summary for setting in group.ranked], name, rows_scored == "validation")
    return {setting for setting, tied in zip(group.ranked, ties, strict=True) if tied}


def _learners(group: SettingGroup) -> list[SettingRuns]:
    """Return the ranked settings that had something to forget.

    Their Last, and their accuracy on each new task just after it, reach half the best Last and 1.5 times chance.
    """
    best = max((setting.scores["Test Last"].mean for setting in group.ranked), default=0)
    least = max(best / 2, 1.5 * 100 / group.first.classes[-1])
    learners = []
    for setting in group.ranked:
        just_learned = [row[-1] for run in setting.summary.runs for row in run.matrix[1:] or run.matrix]
        if min(setting.scores["Test Last"].mean, fmean(just_learned)) >= least:
            learners.append(setting)
    return learners


def _runs(setting: SettingRuns) -> str:
    runs, orders, seeds = len(setting.runs), setting.summary.orders, len(setting.summary.seeds)
    product = f"{orders} \N{MULTIPLICATION SIGN} {seeds}"
    return product if runs == orders * seeds else f"{runs} of {product}"


def _choice(group: SettingGroup) -> str:
    if not group.validation:
        return (
            "Every figure is on test rows, so no winner is named. "
            "To choose a setting, use rapf sweep, which holds out validation rows."
        )
    winners = ""
    for ranking in group.rankings:
        if rivals := [setting for setting in ranking if not setting.first.is_reference]:
            among = f" of the {counted(len(rivals), 'row')} over {counted(rivals[0].summary.orders, 'order')}"
            by = f"by validation {group.metric.title()}{among * (len(group.rankings) > 1)}: {rivals[0].label}"
            if tied := [setting.label for setting in tied_with_winner(rivals, group.metric)]:
                margin = describe_margin(rivals[0].summary, group.metric)
                winners += f"No clear winner {by} leads, but {TOO_FEW} {some(tied)}. {margin} "
            else:
                winners += f"Winner {by}. "
    return (
        f"{winners}Validation figures are on the {100 * group.validation:g}% of training rows that were held out, "
        "and rank the table. Test figures choose nothing."
    )


def _provenance(group: SettingGroup) -> list[str]:
    cache, results = group.first.cache, [result for setting in group.settings for result in setting.summary.runs]
    notes = [
        "Accuracies are in percent: mean ± sample standard deviation over the runs (orders \N{MULTIPLICATION SIGN} "
        "seeds). Bold is a column's best. Weights are those trained. Seconds are for one run, on "
        f"{' and '.join(sorted({result.device for result in results}))}.",
        f"Cache: {describe_cache(cache)}. Backbone: {describe_weights(cache.backbone)}.",
    ]
    for settings in gather(group.settings, lambda setting: setting.method):
        first, method = settings[0].first, settings[0].method
        if first.method_source or method != first.method:
            notes.append(f"{method} is {first.method_source or 'built in'}, with {_code(first.method_code)}.")
        varied = {name for setting in settings for name in setting.varied}
        if fixed := assignments({name: value for name, value in first.params.items() if name not in varied}):
            notes.append(f"Every row of {method} has {' '.join(fixed)}.")
    if named := [setting for setting in group.settings if setting.label == setting.name != setting.method]:
        meanings = [f"{setting.name} is {' '.join([setting.method, *setting.own_values])}" for setting in named]
        notes.append(f"Of the rows, {'; '.join(meanings)}.")
    if any(setting.method != setting.first.method for setting in group.settings):
        notes.append("Versions of a method are never averaged. The newest code is that of the result saved last.")
    notes += method_notes(results)
    for runs in gather([(name, result) for result in results for name in result.warnings], lambda pair: pair[0]):
        name, result = runs[0]
        notes.append(f"Warning in {counted(len(runs), 'run')}, such as: {result.warnings[name]}")
    if any(result.runs_together > 1 for result in results):
        notes.append("Runs that were trained together divide their time by the rows that each trained on.")
    if group.repeats:
        notes.append(f"Left out: {counted(group.repeats, 'older result')} of the same setting, order and seed.")
    return notes


def _code(digest: str | None) -> str:
    if digest is None:
        return "code that was not recorded"
    return "code that could not be identified" if digest.startswith("unidentified-") else f"the code {digest[:12]}"


def changes_table(compared: Comparison) -> TextTable | None:
    """Return the confusions whose counts differ most between two runs."""
    if len(compared.results) < 2:
        return None
    a, b = (
        Counter(cell for cell in zip(result.labels, result.predictions, strict=True) if cell[0] != cell[1])
        for result in compared.results
    )
    changed = sorted((cell for cell in a | b if a[cell] != b[cell]), key=lambda cell: (-abs(b[cell] - a[cell]), cell))
    names = compared.results[0].names
    rows = []
    for cell in changed[:MOST_ROWS]:
        change = f"{b[cell] - a[cell]:+}".replace("-", "\N{MINUS SIGN}")
        rows.append(_cells(names[cell[0]], names[cell[1]], a[cell], b[cell], change))
    columns = [("", "Class"), ("", "Taken for"), ("Test rows", "A"), ("Test rows", "B"), ("Test rows", "Change")]
    first, second = (setting.label for setting in compared.settings)
    note = f"After the last task of {compared.where}. A is {first}, and B is {second}."
    return TextTable("The confusions that differ most", columns, rows, 2, [note]) if rows else None


def neighbours_table(run: Comparison) -> TextTable | None:
    """Return the nearest of a run's neighbour pairs."""
    result = run.results[0]
    if not result.neighbours or result.params.get("pairs") != "text":
        return None
    nearest = sorted(result.neighbours, key=lambda pair: pair[2])[:MOST_ROWS]
    rows = [_cells(result.names[old], result.names[new], f"{distance:.3f}") for old, new, distance in nearest]
    pairs = counted(sum(result.pairs), "pair")
    note = f"The nearest {len(rows)} of {pairs} of {run.settings[0].label}, in {run.where}."
    return TextTable("Neighbour pairs", [("", "Old class"), ("", "New class"), ("", "Text distance")], rows, 2, [note])


def hinge_table(hinge: Comparison) -> TextTable:
    """Return where the test rows of old classes with a neighbour went, without and with the hinge."""
    old, fates = hinge_fates(hinge)
    names, nearest = hinge.results[0].names, {}
    for old_class, new_class, _ in sorted(hinge.results[1].neighbours, key=lambda pair: -pair[2]):
        nearest[old_class] = names[new_class]
    rows = [_cells(names[c], nearest[c], *fates[:, row].T.ravel()) for row, c in enumerate(old[:MOST_ROWS])]
    rows.append(_cells(f"All {len(old):,} with a neighbour", "", *fates.sum(axis=1).T.ravel()))
    columns = [("", "Old class"), ("", "Nearest new class")]
    columns += [(fate, run) for fate in ("Right", "To a neighbour", "Elsewhere") for run in ("without", "with")]
    without, with_hinge = (setting.label for setting in hinge.settings)
    note = (
        f"Test rows after the last task of {hinge.where}: {without} against {with_hinge}. A neighbour is any new class "
        "paired with the old one. The classes shown lost most rows to neighbours in the two runs together."
    )
    if (listed := len(hinge.results[1].neighbours)) < (pairs := sum(hinge.results[1].pairs)):
        note += f" Only the nearest {listed:,} of the {pairs:,} pairs were saved, and count as neighbours here."
    return TextTable("Where old classes' test rows go, without and with the hinge", columns, rows, 2, [note])


def class_tables(chapter: Chapter) -> dict[str, TextTable]:
    """Return the tables of classes for which the chapter has the runs."""
    tables = {
        "changes": changes_table(chapter.compared),
        "neighbours": chapter.neighbours and neighbours_table(chapter.neighbours),
        "hinge": chapter.hinge and hinge_table(chapter.hinge),
    }
    return {name: table for name, table in tables.items() if table}
