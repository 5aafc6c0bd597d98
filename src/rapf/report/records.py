"""Results as flat records of unrounded figures: the rows of the CSV report, and of pandas frames."""

from collections.abc import Iterator
from typing import Any

from rapf.errors import RapfError
from rapf.experiment.result import Result, Spread
from rapf.experiment.selection import tied_with_winner
from rapf.report.contents import Report
from rapf.report.safe_csv import csv_text
from rapf.report.settings import SettingGroup, SettingRuns

Record = dict[str, Any]

_METRICS = "Validation Avg", "Validation Last", "Test Avg", "Test Last", "Test Forgetting"


def _names(group: SettingGroup, setting: SettingRuns) -> Record:
    first = setting.first
    return {
        "dataset": first.cache.dataset,
        "cache_sha256": first.cache.sha256,
        "base": first.base,
        "increment": first.increment,
        "label_noise": first.label_noise,
        "validation_fraction": group.validation,
        "setting": setting.label,
        "method": first.method,
        "method_version": first.method_version,
    }


def _setting_figures(group: SettingGroup, setting: SettingRuns) -> Record:
    summary = setting.summary
    record: Record = {"runs": len(summary.runs), "orders": summary.orders, "seeds": len(summary.seeds)}
    record["same_orders"] = setting in group.comparable
    is_ranked = group.validation and setting in group.ranked
    record["validation_rank"] = group.ranked.index(setting) + 1 if is_ranked else None
    for metric in _METRICS:
        score, column = setting.scores.get(metric), metric.lower().replace(" ", "_")
        record[f"{column}_mean"] = score.mean if score else None
        record[f"{column}_std"] = score.std if score and len(summary.runs) > 1 else None
    record |= {"trained_weights": summary.trained_weights, "seconds": summary.seconds}
    return record | {"keeps_exemplars": setting.first.keeps_rows, "caveat": setting.first.caveat}


def _scenario(run: Result) -> Record:
    return {"scenario": str(run.scenario), **run.protocol}


def _measures(run: Result) -> Record:
    names = "backward_transfer", "base_accuracy", "new_accuracy", "harmonic_mean"
    record = {name: getattr(run, name) for name in names}
    record |= {f"{name}_accuracy": accuracy for name, accuracy in run.group_accuracy.items()}
    return record | {f"also_scored_{name}": accuracies[-1] for name, accuracies in run.also_scored.items()}


def _setting_measures(setting: SettingRuns) -> Record:
    each = [_measures(run) for run in setting.summary.runs]
    record: Record = {"state_bytes": setting.state_bytes}
    for name in each[0]:
        values = [measures[name] for measures in each if measures.get(name) is not None]
        spread = Spread.of(values) if len(values) == len(each) else None
        record[f"{name}_mean"] = spread.mean if spread else None
        record[f"{name}_std"] = spread.std if spread and len(each) > 1 else None
    return record


def csv_table(report: Report) -> str:
    """Return a row for each setting, with every parameter. The columns of rapf's first release come first."""
    released, later = [], []
    for group in (chapter.group for chapter in report.chapters):
        leaders = {*group.ranked[:1], *tied_with_winner(group.ranked, group.metric)}
        for setting in group.rows:
            params = {f"param_{name}": value for name, value in setting.first.params.items()}
            figures = _setting_figures(group, setting)
            released.append(_names(group, setting) | figures | params)
            tie = {"tied_with_best": setting in leaders if figures["validation_rank"] else None}
            code = {"method_code": setting.first.method_code}
            later.append(code | _scenario(setting.first) | tie | _setting_measures(setting))
        for setting in group.logged:
            same_orders = setting.orders == group.orders
            figures = _setting_figures(group, setting) | {"same_orders": same_orders, "seconds": None}
            released.append(_names(group, setting) | figures)
            later.append({"method_code": None, **_scenario(setting.first), "from_log": True})
    columns = list(dict.fromkeys(column for row in released + later for column in row))
    rows = [first | rest for first, rest in zip(released, later, strict=True)]
    return csv_text([columns, *(list(map(row.get, columns)) for row in rows)])


def _by_setting(group: SettingGroup, setting: SettingRuns) -> Iterator[Record]:
    figures = _setting_figures(group, setting) | _setting_measures(setting)
    yield {column.removeprefix("test_").removesuffix("_mean"): value for column, value in figures.items()}


def _by_run(group: SettingGroup, setting: SettingRuns) -> Iterator[Record]:
    for run in setting.summary.runs:
        record: Record = {name: getattr(run, name) for name in ("order", "seed", "avg", "last", "forgetting")}
        record |= {f"validation_{name}": getattr(run.validation, name, None) for name in ("avg", "last")}
        record |= {"trained_weights": run.trained_weights, "seconds": run.seconds, "state_bytes": run.state_bytes}
        yield record | _measures(run)


def _by_task(group: SettingGroup, setting: SettingRuns) -> Iterator[Record]:
    for run in setting.summary.runs:
        for task, (accuracy, by_task) in enumerate(zip(run.accuracy, run.matrix, strict=True)):
            record = {"order": run.order, "seed": run.seed, "task": task, "classes": run.classes[task]}
            record |= {"accuracy": accuracy, "validation_accuracy": run.validation and run.validation.accuracy[task]}
            record |= {"accuracy_by_task": by_task, "train_rows": run.train_rows and run.train_rows[task]}
            record |= {f"also_scored_{name}": accuracies[task] for name, accuracies in run.also_scored.items()}
            yield record | {f"task_{name}": figure for name, figure in run.tasks[task].items()}


_ROWS = {"setting": _by_setting, "run": _by_run, "task": _by_task}


def frame_records(groups: list[SettingGroup], per: str) -> list[Record]:
    """Return a record for each setting, run or task. A parameter with the name of another column is `param_NAME`."""
    if per not in _ROWS:
        raise RapfError(f"A frame cannot have a row for each '{per}'. Choose from: {', '.join(_ROWS)}.")
    found = []
    for group in groups:
        for setting in group.settings:
            # `method` tells versions apart here, so that grouping by it does not average them.
            names = _names(group, setting) | {"method": setting.method, "method_code": setting.first.method_code}
            names |= _scenario(setting.first)
            for figures in _ROWS[per](group, setting):
                taken = names | figures
                params = {f"param_{n}" if n in taken else n: value for n, value in setting.first.params.items()}
                found.append((params, figures | names))
    first_columns = dict.fromkeys(["method", *(name for params, _ in found for name in params)])
    return [first_columns | params | rest for params, rest in found]
