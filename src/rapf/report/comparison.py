"""Which two runs are laid side by side, and what their final predictions say."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from rapf.cache.embeddings import Integers
from rapf.errors import RapfError, some
from rapf.experiment.result import Result
from rapf.experiment.store import read_result
from rapf.incremental.scenario import seeded_order
from rapf.report.settings import OrderAndSeed, SettingGroup, SettingRuns


@dataclass(frozen=True)
class Comparison:
    """A run each of two settings (or of a group's only one), on the same class order and seed."""

    settings: tuple[SettingRuns, ...]
    results: tuple[Result, ...]  # with their test rows
    why: str  # how the settings were chosen

    @property
    def where(self) -> str:
        first = self.results[0]
        number = _order_number(first.order)
        order = f"the order {some(first.order)}" if number is None else f"order {number}"
        return f"{order}, seed {first.seed}"


_NUMBERED_ORDERS = 10


def _order_number(order: tuple[int, ...]) -> int | None:
    return next((number for number in range(_NUMBERED_ORDERS) if seeded_order(len(order), number) == order), None)


def _shared_runs(settings: Sequence[SettingRuns]) -> list[OrderAndSeed]:
    return [key for key in settings[0].runs if all(key in setting.runs for setting in settings)]


def _compare(settings: Sequence[SettingRuns], why: str, keys: Sequence[OrderAndSeed] = ()) -> Comparison:
    """Read the runs of the lowest-numbered order that the settings share."""
    keys = keys or _shared_runs(settings)
    numbers = {order: _order_number(order) for order, _ in keys}
    key = min(keys, key=lambda key: (numbers[key[0]] is None, numbers[key[0]], key[1]))
    return Comparison(tuple(settings), tuple(_whole(setting, key) for setting in settings), why)


def _whole(setting: SettingRuns, key: OrderAndSeed) -> Result:
    """Return a run with its test rows, from its file if it was read in brief."""
    run = setting.runs[key]
    return run if run.labels else read_result(setting.summary.files[setting.summary.runs.index(run)])


def _has(setting: SettingRuns, word: str) -> bool:
    name, equals, text = word.partition("=")
    if not equals:
        return word in (setting.first.method, *setting.method.split())
    value = ({"method_version": setting.first.method_version} | setting.params).get(name.replace("-", "_"))
    if isinstance(value, int | float):
        with suppress(ValueError):
            return float(text) == value
    return value is not None and str(value) == text


def matching(group: SettingGroup, words: str) -> list[SettingRuns]:
    """Return the setting that has this label, or else those with all these words: METHOD and NAME=VALUE."""
    wanted = words.replace(",", " ").split()
    found = [setting for setting in group.rows if setting.label.replace(",", " ").split() == wanted]
    return found or [setting for setting in group.rows if all(_has(setting, word) for word in wanted)]


def _select(group: SettingGroup, words: str) -> SettingRuns:
    found = matching(group, words)
    if len(found) != 1:
        fault = f"{len(found)} settings" if found else "no setting"
        choices = some(f"'{setting.label}'" for setting in found or group.rows)
        raise RapfError(f"--compare '{words}' matches {fault} of {group.title}. Choose from: {choices}.")
    return found[0]


def asked_comparison(group: SettingGroup, choices: Sequence[str]) -> Comparison:
    """Compare the two settings that the user named."""
    a, b = (_select(group, words) for words in choices)
    if a is b:
        raise RapfError(f"--compare names '{a.label}' twice. Name two different settings.")
    if not _shared_runs([a, b]):
        raise RapfError(
            f"'{a.label}' and '{b.label}' share no class order and seed, so their errors cannot be compared. "
            "Run both with the same --orders and --seed."
        )
    return _compare([a, b], "chosen by --compare")


def usual_comparison(group: SettingGroup) -> Comparison:
    """Compare the first row of the table with the next that shares an order and a seed. No test figure chooses."""
    if not group.settings:
        return Comparison((), (), "logs hold no predictions")
    first, *rest = group.rows
    second = next((setting for setting in rest if _shared_runs([first, setting])), None)
    if second is None:
        return _compare([first], "the table's first row")
    if [first, second] == group.ranked[:2] and group.validation:
        return _compare([second, first], "the runner-up and the winner by validation")
    return _compare([first, second], "the first rows of the table that share a run")


def hinge_comparison(group: SettingGroup, preferred: Sequence[SettingRuns] = ()) -> Comparison | None:
    """Compare settings that are equal but for pairs=none and pairs=text, in that order, if there are such."""
    without = {setting.apart_from("pairs"): setting for setting in group.rows if setting.params.get("pairs") == "none"}
    for setting in (*preferred, *group.rows):
        if setting.params.get("pairs") == "text" and (twin := without.get(setting.apart_from("pairs"))):
            keys = [key for key in _shared_runs([setting, twin]) if setting.runs[key].neighbours]
            if keys:
                return _compare([twin, setting], "without and with the hinge", keys)
    return None


def neighbour_run(group: SettingGroup) -> Comparison | None:
    """Return a run that recorded text distances, of the first row that found neighbours by them or else of any."""
    measured = [setting for setting in group.rows if any(setting.first.text_distances)]
    for setting in measured:
        keys = [key for key, run in setting.runs.items() if run.neighbours]
        if keys and setting.params.get("pairs") == "text":
            return _compare([setting], "the first row with neighbours", keys)
    return _compare(measured[:1], "the first row with text distances") if measured else None


def confusion(result: Result, block: int = 1) -> Integers:
    """Return [true, predicted] counts of test rows, with classes in order of arrival and merged `block` at a time."""
    place = np.argsort(result.order) // block
    size = int(place.max()) + 1
    cells = place[result.labels] * size + place[result.predictions]
    return np.bincount(cells, minlength=size * size).reshape(size, size)


def error_fates(result: Result, neighbours: Sequence[tuple[int, int, float]]) -> Integers:
    """Return [class, 3] counts of test rows: right, taken for one of the class's new neighbours, taken for another."""
    classes, labels, predictions = len(result.names), np.array(result.labels), np.array(result.predictions)
    to_neighbour = np.isin(labels * classes + predictions, [old * classes + new for old, new, _ in neighbours])
    fate = np.where(labels == predictions, 0, np.where(to_neighbour, 1, 2))
    return np.bincount(labels * 3 + fate, minlength=classes * 3).reshape(classes, 3)


def hinge_fates(hinge: Comparison) -> tuple[list[int], Integers]:
    """Return the old classes that have a neighbour, and their [2, old class, 3] fates without and with the hinge.

    Classes are sorted by rows lost to neighbours in both runs together. Sorting by one run would flatter the other.
    """
    neighbours = hinge.results[1].neighbours
    fates = np.stack([error_fates(result, neighbours) for result in hinge.results])
    old = sorted({old for old, _, _ in neighbours}, key=lambda old: (-fates[:, old, 1].sum(), old))
    return old, fates[:, old]
