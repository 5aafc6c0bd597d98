"""Reading the runs in a log of LAMDA-PILOT or PyCIL, and placing them beside ours."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import fmean

from rapf.cache import limits
from rapf.cache.embeddings import Backbone
from rapf.errors import RapfError, some
from rapf.experiment.result import Result, Source, Summary
from rapf.experiment.selection import gather
from rapf.files import read_text
from rapf.report.groups import Group, Row, varied_parameters
from rapf.report.table import assignments, counted
from rapf.terminal import log

_MESSAGE = re.compile(r"\[[\w.]+\] => (.*)")
_NUMPY_NUMBER = re.compile(r"\b(?:np|numpy)\.\w+\(([^()]*)\)")
_SETTING = re.compile(r"(\w+):\s*(.*)")
_ORDER = re.compile(r"\[\d{1,9}(, ?\d{1,9})*\]")
_TASK = re.compile(r"Learning on \d+-(\d{1,9})")
_NUMBER = r"\d{1,3}(?:\.\d+)?"
_NUMBERS = re.compile(rf"{_NUMBER}(?:, ?{_NUMBER})*")
_CURVE = re.compile(r"(.*?)[ _]?top[-_ ]?1[ _]curve([^:]*): *\[([^]]+)\]", re.IGNORECASE)  # named before or after
_GROUPS = re.compile(r"([^:]+): (\{.*\})")
_GROUP = re.compile(rf"'(\d{{1,9}})-\d+': ({_NUMBER})")

_OLD_KEYS = {"Seed": "seed", "Model": "model_name", "Convnet": "convnet_type", "Dataset": "dataset"}
_DATASETS = {"cifar224": "cifar100", "imagenetr": "imagenet-r", "cub": "cub200", "imagenet1000": "imagenet1k"}
_NOT_PARAMETERS = {"config", "seed", "device", "nb_classes", "nb_tasks", "dataset", "init_cls", "increment"}
_WITHOUT_EXEMPLARS = {"finetune", "lwf", "ewc"}  # whatever memory their configs give
_REPEAT = ", repeat "


@dataclass(frozen=True)
class LoggedRun(Result):
    """One classifier of another toolbox's run. A log has percentages, and no counts of rows."""

    curve: list[float] = field(default_factory=list)
    task_accuracies: list[list[float]] = field(default_factory=list)  # empty unless the log scores each task apart
    where: str = ""  # such as "run 2 of icarl.log"

    @property
    def accuracy(self) -> list[float]:
        return self.curve

    @property
    def matrix(self) -> list[list[float]]:
        return self.task_accuracies

    @property
    def forgetting(self) -> float:
        *earlier, final = self.task_accuracies
        return fmean([max(row[task] for row in earlier[task:]) - final[task] for task in range(len(earlier))] or [0])


@dataclass
class _Printed:
    """What one run printed."""

    config: dict[str, str] = field(default_factory=dict)
    order: tuple[int, ...] = ()
    ends: list[int] = field(default_factory=list)  # [task begun]: the classes so far
    curves: dict[str, list[float]] = field(default_factory=dict)  # by classifier, as is the next
    groups: dict[str, list[dict[int, float]]] = field(default_factory=dict)  # [task]: accuracy, by first class
    mixed: bool = False  # it has lines of another run, which wrote to the file at the same time

    def add_curve(self, classifier: str, numbers: str) -> None:
        """Each curve of a run extends its previous one by a task. A first curve has an accuracy for each task begun."""
        before = self.curves.setdefault(classifier, [])
        if not _NUMBERS.fullmatch(numbers):
            return
        curve = [float(number) for number in numbers.split(",")]
        self.mixed |= before not in (curve, curve[:-1]) and (bool(before) or len(curve) != len(self.ends))
        self.curves[classifier] = curve

    def number(self, key: str) -> int:
        text = self.config.get(key, "")
        return int(text) if re.fullmatch(r"\d{1,10}", text) else 0

    def task_ends(self) -> list[int]:
        """Return the classes so far after each planned task. The last task takes what is left."""
        classes, increment = len(self.order), self.number("increment")
        return [*range(self.number("init_cls") or increment, classes, increment), classes] if increment else self.ends


def _read_log(path: Path) -> tuple[list[LoggedRun], list[str]]:
    """Return each classifier of each finished run, and a note on each run that is left out."""
    limits.TEXT_FILE.check_file(path)
    printed = [run for run in _split(read_text(path, "log")) if "model_name" in run.config]
    if not printed:
        raise RapfError(
            f"{path} is not a log of LAMDA-PILOT or PyCIL: it has no line such as '[trainer.py] => model_name: icarl'. "
            "Give the whole file that the toolbox wrote under logs/."
        )
    runs, notes = [], []
    for number, run in enumerate(printed, start=1):
        where, ends = f"run {number} of {path.name}", run.task_ends()
        done = max(map(len, run.curves.values()), default=0)
        if done and not run.order:
            notes.append(f"Left out, as it prints no class order: {where}.")
        elif run.mixed:
            notes.append(f"Left out, as several runs wrote to the file at once: {where}. Give each its own prefix.")
        elif not done or done < len(ends) or ends[-1:] != [len(run.order)]:
            notes.append(f"Left out, as it is unfinished: {where}, which stops after task {done}.")
        elif done > len(ends) or run.ends != ends[: len(run.ends)]:
            notes.append(f"Left out, as its tasks are not those of its init_cls and increment: {where}.")
        else:
            for name, curve in run.curves.items():
                if len(curve) == done:
                    runs.append(_logged(run, name, where))
                else:
                    notes.append(f"Left out, as it lacks an accuracy for some task: the curve '{name}' of {where}.")
    return runs, notes


def _split(text: str) -> list[_Printed]:
    """The toolboxes append runs to one file. Each begins by printing its config, with the same first key."""
    runs = [_Printed()]
    for message in _MESSAGE.findall(text.replace("\r", "\n")):
        message, run = _NUMPY_NUMBER.sub(r"\1", message).strip(), runs[-1]
        if found := _CURVE.match(message):
            run.add_curve((found[1] + found[2]).strip(), found[3])
        elif (found := _GROUPS.match(message)) and _GROUP.search(found[2]):
            groups = {int(first): float(accuracy) for first, accuracy in _GROUP.findall(found[2])}
            run.groups.setdefault(found[1], []).append(groups)
        elif found := _TASK.match(message):
            run.ends.append(int(found[1]))
        elif _ORDER.fullmatch(message) and not run.order:
            run.order = tuple(int(number) for number in message[1:-1].split(","))
        elif found := _SETTING.fullmatch(message):
            key = _OLD_KEYS.get(found[1], found[1])
            if key in ("config", next(iter(run.config), "prefix")):
                runs.append(_Printed({key: found[2]}))
            elif not (run.order or run.ends):
                run.config[key] = found[2]
    return runs


def _memory(run: _Printed) -> str | None:
    if run.config["model_name"].lower() in _WITHOUT_EXEMPLARS and "NME" not in run.curves:
        return None
    if run.config.get("fixed_memory") == "True":
        return f"{each} exemplars a class" if (each := run.number("memory_per_class")) else None
    return f"{size} exemplars" if (size := run.number("memory_size")) else None


def _logged(run: _Printed, classifier: str, where: str) -> LoggedRun:
    config, starts = run.config, [0, *run.task_ends()]
    backbone = config.get("backbone_type") or config.get("convnet_type") or "unknown backbone"
    # Early versions of LAMDA-PILOT have PyCIL's key.
    toolbox = "LAMDA-PILOT" if "backbone_type" in config or "vit" in backbone else "PyCIL"
    memory = _memory(run) or ("no exemplars" if "memory_size" in config else "unknown memory")
    name = f"{config['model_name']} {classifier}".rstrip() if len(run.curves) > 1 else config["model_name"]
    dataset = config.get("dataset", "unknown dataset").lower()
    first, *later = sizes = [end - start for start, end in pairwise(starts)]
    increment = later[0] if later else first
    groups = run.groups.get(classifier, [])
    scores_each_task = [list(group) for group in groups] == [starts[: task + 1] for task in range(len(sizes))]
    return LoggedRun(
        method=f"{name} ({toolbox}, {backbone}, {memory})",
        method_version=1,
        params={key: value for key, value in config.items() if key not in _NOT_PARAMETERS},
        preset=None,
        seed=run.number("seed"),
        base=0 if len(set(sizes)) == 1 else first,
        increment=increment,
        task_sizes=tuple(sizes) if len(set(later)) > 1 else (),
        order=run.order,
        cache=Source("", "", _DATASETS.get(dataset, dataset), Backbone(backbone)),
        device="",
        versions={},
        seconds=0,
        test_rows=[],
        correct=[[] for _ in sizes],
        tasks=[],
        warnings={},
        names=(),
        labels=[],
        predictions=[],
        keeps_rows=_memory(run) is not None,
        curve=run.curves[classifier],
        task_accuracies=[list(group.values()) for group in groups] if scores_each_task else [],
        where=where,
    )


def read_logs(paths: Sequence[Path]) -> tuple[list[LoggedRun], list[str]]:
    """Return the logs' finished runs, and notes on those that are left out."""
    runs, left_out = [], []
    for path in {path.resolve(): path for path in paths}.values():
        finished, notes = _read_log(path)
        runs += finished
        left_out += notes
    for note in left_out:
        log.warning("%s", note)
    return runs, left_out


def with_logs(groups: list[Group], paths: Sequence[Path]) -> tuple[list[Group], list[str]]:
    """Add the logs' runs to each group of their dataset and tasks, or to a new one. Return notes on those left out."""
    runs, left_out = read_logs(paths)
    if not runs and not groups:
        raise RapfError(f"There is no finished run in {some(paths)}. Let one finish, and run the command again.")
    ours, apart = list(groups), []
    for alike in gather(runs, lambda run: (run.cache.dataset, *run.classes)):
        settings = logged_rows(alike)
        notes = [f"{setting.label} is {setting.source}." for setting in settings]
        if any(_REPEAT in setting.label for setting in settings):
            notes.append("Repeats of one seed are not class orders, so they are not averaged.")
        mismatches = [_mismatch(alike[0], group.first) for group in groups]
        for place, group in enumerate(groups):
            if not mismatches[place]:
                checks = [note for setting in settings for note in _order_mismatch(setting, group)]
                logged, every_note = [*group.logged, *settings], [*group.log_notes, *notes, *checks]
                ours[place] = replace(group, logged=logged, log_notes=every_note)
        if all(mismatches):
            if groups:
                notes.append(f"In a table apart from rapf's runs: {some(dict.fromkeys(mismatches))}.")
                log.warning("%s: %s", alike[0].where, notes[-1])
            apart.append(Group([], logged=settings, log_notes=notes))
    return ours + apart, left_out


def row_of(runs: tuple[LoggedRun, ...], name: str) -> Row:
    source = some(f"{run.where} (seed {run.seed})" for run in runs)
    return Row(Summary(runs), runs[0].method, name=name, source=source)


def logged_rows(runs: list[LoggedRun]) -> list[Row]:
    """Gather runs by method and config. A seed's second run, with other accuracies, begins another row."""
    settings = []
    for of_method in gather(runs, lambda run: run.method):
        varied = sorted(varied_parameters(of_method))
        for alike in gather(of_method, lambda run: frozenset(run.params.items())):
            first = alike[0]
            label = " ".join([first.method, *assignments({name: first.params.get(name) for name in varied})])
            distinct = [copies[0] for copies in gather(alike, lambda run: (run.order, run.seed, *run.curve))]
            seeds = gather(distinct, lambda run: (run.order, run.seed))
            repeats = max(map(len, seeds))
            for repeat in range(repeats):
                own = tuple(seed[repeat] for seed in seeds if repeat < len(seed))
                settings.append(row_of(own, f"{label}{_REPEAT}{repeat + 1}" if repeats > 1 else label))
    return settings


def is_called(ours: str, classes: int, theirs: str) -> bool:
    """Say whether our dataset has their name. Ours may go on, as "cifar100-dinov2" does."""
    beginnings = accumulate(re.findall(r"[a-z0-9]+", ours.lower()))
    return re.sub(r"[^a-z0-9]", "", theirs) in {name + count for name in beginnings for count in ("", str(classes))}


def _mismatch(theirs: LoggedRun, ours: Result) -> str:
    """Say how the dataset or tasks differ."""
    if not is_called(ours.cache.dataset, ours.classes[-1], theirs.cache.dataset):
        return f"the dataset is {theirs.cache.dataset}, not {ours.cache.dataset}"
    if theirs.classes[-1] != ours.classes[-1]:
        return f"the dataset has {theirs.classes[-1]} classes, not {ours.classes[-1]}"
    if theirs.classes != ours.classes:
        return f"the task sizes are {theirs.scenario}, not {ours.scenario}"
    if ours.protocol or ours.label_noise:
        return f"the protocol is {theirs.scenario}, not {ours.scenario}"
    return ""


def _order_mismatch(setting: Row, group: Group) -> list[str]:
    ours = group.orders
    if setting.orders == ours:
        return []
    note = (
        f"The class orders differ: {setting.label} has {counted(len(setting.orders), 'order')}, and shares "
        f"{len(setting.orders & ours)} with the {len(ours)} of rapf's runs on {group.title}."
    )
    log.warning("%s", note)
    return [note]
