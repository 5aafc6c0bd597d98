"""Results as flat records of unrounded figures: the rows of the CSV report, and of pandas frames."""

from collections.abc import Iterator
from typing import Any

from rapf.errors import RapfError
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


def csv_table(report: Report) -> str:
    """Return a row for each setting, with every parameter."""
    rows = []
    for group in (chapter.group for chapter in report.chapters):
        for setting in group.rows:
            params = {f"param_{name}": value for name, value in setting.first.params.items()}
            rows.append(_names(group, setting) | _setting_figures(group, setting) | params)
    codes = [setting.first.method_code for chapter in report.chapters for setting in chapter.group.rows]
    columns = list(dict.fromkeys(column for row in rows for column in row))
    cells = ([*map(row.get, columns), code] for row, code in zip(rows, codes, strict=True))
    return csv_text([[*columns, "method_code"], *cells])


def _by_setting(group: SettingGroup, setting: SettingRuns) -> Iterator[Record]:
    figures = _setting_figures(group, setting)
    yield {column.removeprefix("test_").removesuffix("_mean"): value for column, value in figures.items()}


def _by_run(group: SettingGroup, setting: SettingRuns) -> Iterator[Record]:
    for run in setting.summary.runs:
        record: Record = {name: getattr(run, name) for name in ("order", "seed", "avg", "last", "forgetting")}
        record |= {f"validation_{name}": getattr(run.validation, name, None) for name in ("avg", "last")}
        yield record | {"trained_weights": run.trained_weights, "seconds": run.seconds}


def _by_task(group: SettingGroup, setting: SettingRuns) -> Iterator[Record]:
    for run in setting.summary.runs:
        for task, accuracy in enumerate(run.accuracy):
            record = {"order": run.order, "seed": run.seed, "task": task, "classes": run.classes[task]}
            record |= {"accuracy": accuracy, "validation_accuracy": run.validation and run.validation.accuracy[task]}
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
            for figures in _ROWS[per](group, setting):
                taken = names | figures
                params = {f"param_{n}" if n in taken else n: value for n, value in setting.first.params.items()}
                found.append((params, figures | names))
    first_columns = dict.fromkeys(["method", *(name for params, _ in found for name in params)])
    return [first_columns | params | rest for params, rest in found]
