"""Finding the settings that a user names: by an experiment file's name for the row, or by METHOD NAME=VALUE."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from rapf.errors import RapfError, some
from rapf.report.groups import Group, Row
from rapf.terminal import log


def find_setting(groups: list[Group], words: str | None, table: str | None = None) -> tuple[Group, Row]:
    """Return the setting that these words name, or without words the only one. `table` has words of a table's title."""
    group = _group_with(groups, [words or ""], table)
    return group, _named_row(group, words or "")


def find_pair(groups: list[Group], a: str, b: str, table: str | None) -> tuple[Group, list[Row]]:
    """Return two settings whose runs can be paired."""
    group = _group_with(groups, [a, b], table)
    return group, _named_pair(group, (a, b))


def with_asked(groups: list[Group], names: Sequence[str]) -> list[Group]:
    """Give each group the two settings of --compare, if it has them."""
    asked, faults = {}, []
    for group in (group for group in groups if group.settings):
        try:
            asked[group] = _named_pair(group, names)
        except RapfError as error:
            faults.append(f"--compare: {error}")
    faults = list(dict.fromkeys(faults))
    if not asked:
        raise RapfError(" ".join(faults[:3]) or "Logs hold no predictions to compare. Leave out --compare.")
    for fault in faults:
        log.warning("%s That table keeps its usual comparison.", fault)
    return [replace(group, asked=asked.get(group, ())) for group in groups]


def group_name(group: Group) -> str:
    return f"{group.title}, cache {group.first.cache.sha256[:8]}"


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _has(row: Row, word: str) -> bool:
    name, equals, text = word.partition("=")
    if not equals:
        return word in (row.first.method, *row.method.split())
    value = ({"method_version": row.first.method_version} | row.params).get(name.replace("-", "_"))
    if isinstance(value, int | float):
        with suppress(ValueError):
            return float(text) == value
    return value is not None and str(value) == text


def _called(group: Group, name: str) -> list[Row]:
    """Return the rows to which an experiment file gives this name."""
    found = [row for row in group.rows if row.name and _words(row.label) == _words(name)]
    return found or [row for row in group.rows if _words(name) in map(_words, row.other_names)]


def _matching(group: Group, words: str) -> list[Row]:
    """Return the rows that have this name or label, or else those with all these words: METHOD and NAME=VALUE."""
    asked = _words(words)
    if (found := _called(group, words)) or asked in map(_words, group.quoted):
        return found
    found = [row for row in group.rows if _words(replace(row, name="").label) == asked]
    return found or [row for row in group.rows if all(_has(row, word) for word in asked)]


def _labels(rows: Sequence[Row]) -> str:
    return some(dict.fromkeys(f"'{row.label}'" for row in rows), 20)


def _absent(groups: Sequence[Group], words: str, fault: str) -> RapfError:
    if any(_words(words) == _words(name) for group in groups for name in group.quoted):
        fault = f"'{words}' is quoted, so it has no runs to test or to look into"
    return RapfError(f"{fault}. Choose from: {_labels([row for group in groups for row in group.rows])}.")


def _named_row(group: Group, words: str) -> Row:
    if not (found := _matching(group, words)):
        raise _absent([group], words, f"'{words}' matches no setting of {group.title}")
    if len(found) > 1:
        fault = f"'{words}' matches {len(found)} settings" if words else f"There are {len(found)} settings"
        raise RapfError(f"{fault} of {group.title}. Choose from: {_labels(found)}.")
    return found[0]


def _named_pair(group: Group, names: Sequence[str]) -> list[Row]:
    a, b = (_named_row(group, words) for words in names)
    if a is b:
        raise RapfError(f"'{a.label}' is named twice. Name two different settings.")
    if not a.runs.keys() & b.runs.keys():
        raise RapfError(
            f"'{a.label}' and '{b.label}' share no class order and seed. Run both with the same --orders and --seed."
        )
    return [a, b]


def _titled(groups: list[Group], table: str) -> list[Group]:
    """Return the groups that have this title, or else these words in a title."""

    def words(text: str) -> set[str]:
        return set(_words(text.lower()))

    asked = words(table)
    exact = [group for group in groups if asked in map(words, (*group.titles, group_name(group)))]
    return exact or [group for group in groups if asked <= words(" ".join([*group.titles, group_name(group)]))]


def _group_with(groups: list[Group], names: Sequence[str], table: str | None) -> Group:
    """Return the one group that has a setting of each name."""

    def titles(groups: list[Group]) -> str:
        return some((f"'{group_name(group)}'" for group in groups), 20)

    if table:
        if not (found := _titled(groups, table)):
            raise RapfError(f"There is no table '{table}'. Choose from: {titles(groups)}.")
        groups = found
    for name in names:
        if not any(_matching(group, name) for group in groups):
            raise _absent(groups, name, f"There is no setting '{name}'")
    named = " and ".join(f"'{name}'" for name in names if name)
    if not (found := [group for group in groups if all(_matching(group, name) for name in names)]):
        raise RapfError(
            f"{named} are in different tables, so their runs cannot be paired. "
            "Run both on the same cache, scenario and validation fraction."
        )
    found = [group for group in found if all(_called(group, name) for name in names)] or found
    if len(found) > 1:
        raise RapfError(f"{len(found)} tables have {named or 'settings'}. Choose one with --table: {titles(found)}.")
    return found[0]
