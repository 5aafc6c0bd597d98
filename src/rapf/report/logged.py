"""Placing other toolboxes' runs beside ours, and naming what does not match."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

from rapf.errors import RapfError, some
from rapf.experiment.result import Result, Summary
from rapf.experiment.selection import gather
from rapf.report.layout import assignments, counted
from rapf.report.logs import LoggedRun, read_log
from rapf.report.settings import SettingGroup, SettingRuns, varied_parameters
from rapf.terminal import log


def with_logs(groups: list[SettingGroup], paths: Sequence[Path]) -> tuple[list[SettingGroup], list[str]]:
    """Add the logs' runs to each group of their dataset and tasks, or to a new one. Return notes on those left out."""
    runs, left_out = [], []
    for path in {path.resolve(): path for path in paths}.values():
        finished, notes = read_log(path)
        runs += finished
        left_out += notes
    for note in left_out:
        log.warning("%s", note)
    if not runs and not groups:
        raise RapfError(f"There is no finished run in {some(paths)}. Let one finish, and run the command again.")
    ours, apart = list(groups), []
    for alike in gather(runs, lambda run: (run.cache.dataset, *run.classes)):
        settings, notes = _settings(alike)
        mismatches = [_mismatch(alike[0], group.first) for group in groups]
        for place, group in enumerate(groups):
            if not mismatches[place]:
                checks = [note for setting in settings for note in _order_mismatch(setting, group)]
                ours[place] = replace(group, logged=settings, log_notes=notes + checks)
        if all(mismatches):
            if groups:
                notes.append(f"In a table apart from rapf's runs: {some(dict.fromkeys(mismatches))}.")
                log.warning("%s: %s", alike[0].where, notes[-1])
            apart.append(SettingGroup([], 0, "last", logged=settings, log_notes=notes))
    return ours + apart, left_out


def _settings(runs: list[LoggedRun]) -> tuple[list[SettingRuns], list[str]]:
    """Gather runs by method and config. A seed's second run, with other figures, begins another row."""
    settings, notes = [], []
    for of_method in gather(runs, lambda run: run.method):
        varied = sorted(varied_parameters(list(of_method)))
        for alike in gather(of_method, lambda run: frozenset(run.params.items())):
            first = alike[0]
            label = " ".join([first.method, *assignments({name: first.params.get(name) for name in varied})])
            distinct = [copies[0] for copies in gather(alike, lambda run: (run.order, run.seed, *run.curve))]
            seeds = gather(distinct, lambda run: (run.order, run.seed))
            repeats = max(map(len, seeds))
            for repeat in range(repeats):
                own = tuple(seed[repeat] for seed in seeds if repeat < len(seed))
                name = label + f", repeat {repeat + 1}" * (repeats > 1)
                settings.append(SettingRuns(Summary(own), first.method, (), name))
                notes.append(f"{name} is {some(f'{run.where} (seed {run.seed})' for run in own)}.")
            if repeats > 1:
                notes.append("Repeats of one seed are not class orders, so they are not averaged.")
    return settings, list(dict.fromkeys(reversed(notes)))[::-1]


def _mismatch(theirs: LoggedRun, ours: Result) -> str:
    """Say how the dataset or tasks differ. Our dataset's name may go on, as "cifar100-dinov2" does."""
    beginnings = accumulate(re.findall(r"[a-z0-9]+", ours.cache.dataset.lower()))
    names = {name + classes for name in beginnings for classes in ("", str(ours.classes[-1]))}
    if re.sub(r"[^a-z0-9]", "", theirs.cache.dataset) not in names:
        return f"the dataset is {theirs.cache.dataset}, not {ours.cache.dataset}"
    if theirs.classes[-1] != ours.classes[-1]:
        return f"the dataset has {theirs.classes[-1]} classes, not {ours.classes[-1]}"
    if theirs.classes != ours.classes:
        return f"the task sizes are {theirs.scenario}, not {ours.scenario}"
    if ours.protocol or ours.label_noise:
        return f"the protocol is {theirs.scenario}, not {ours.scenario}"
    return ""


def _order_mismatch(setting: SettingRuns, group: SettingGroup) -> list[str]:
    ours = group.orders
    if setting.orders == ours:
        return []
    note = (
        f"The class orders differ: {setting.label} has {counted(len(setting.orders), 'order')}, and shares "
        f"{len(setting.orders & ours)} with the {len(ours)} of rapf's runs on {group.title}."
    )
    log.warning("%s", note)
    return [note]
