"""Files that give each class the name to put in its prompt."""

import csv
import json
import re
from collections import Counter
from pathlib import Path

import yaml

from rapf.cache import limits
from rapf.errors import RapfError, reason, some
from rapf.files import canonical, read_text
from rapf.terminal import log

_REMEDY = "Give one line a class: `number<tab>name`, `number<tab>folder<tab>name`, `folder<tab>name`, or just the name."
_BY_FOLDER = "Write each line as `folder<tab>name`."
_CODE = re.compile(r"n?\d+")  # a number, or a WordNet id
_HEADING = re.compile(r"((class|label|category)[ _]?)?names?|class(es)?|labels?|categor(y|ies)", re.IGNORECASE)


def read_class_names(path: Path, ids: tuple[str, ...], *, spare: bool = False) -> tuple[str, ...]:
    """Return a name for each id. Lines are matched by folder name, else by number (from 0 or 1), else by position.

    With `spare`, a file that names the folders may name others too.
    """
    rows = read_rows(path, ids)
    if all(re.fullmatch(r"-?\d[\d.,]*%?", row[-1]) for row in rows) and not set(ids) <= {row[-1] for row in rows}:
        raise RapfError(
            f"The class file {path} has numbers where the names belong: {some(row[-1] for row in rows)}. "
            f"If the folders' names are the classes', leave out --class-file. {_BY_FOLDER}"
        )
    names = _by_position([row[0] for row in rows], ids, path) if len(rows[0]) == 1 else _by_key(rows, ids, path, spare)
    log.info("Names from %s: %s.", path, some((f"{key} is '{name}'" for key, name in zip(ids, names, strict=True)), 3))
    return names


def read_rows(path: Path, ids: tuple[str, ...] = ()) -> list[list[str]]:
    """Return a row for each class, with no heading: any number, then any of the folders `ids`, then the name."""
    limits.TEXT_FILE.check_file(path)
    text, known = read_text(path, "class file"), set(ids)
    try:
        structured = path.suffix.lower() in (".json", ".yaml", ".yml")
        rows = _key_first(_entries(text, path), known) if structured else _columns(_lines(text), known, path)
    except (ValueError, RecursionError, csv.Error, yaml.YAMLError) as error:
        raise RapfError(f"Could not read the class file {path}: {reason(error)}. {_REMEDY}") from error
    if not rows:
        raise RapfError(f"The class file {path} is empty. {_REMEDY}")
    if uneven := [" ".join(row) for row in rows if len(row) != len(rows[0]) or len(row) > 3 or not all(row)]:
        raise RapfError(f"The class file {path} has lines that do not fit its columns: {some(uneven)}. {_REMEDY}")
    headed = len(rows) > 1 == len(rows[0]) and _HEADING.fullmatch(rows[0][0]) and rows[0][0] not in ids[:1]
    return [[*row[:-1], " ".join(row[-1].split())] for row in rows[bool(headed) :]]


def _entries(text: str, path: Path) -> list[list[str]]:
    """Return the rows of a list of names, or of a mapping from a folder or a number to a name."""
    content = json.loads(text) if path.suffix.lower() == ".json" else yaml.load(text.expandtabs(), yaml.BaseLoader)
    if isinstance(content, dict):
        content = next((inner for key, inner in content.items() if _is_listing(key, inner)), content)
    if isinstance(content, dict):
        rows = [[key, *value] if isinstance(value, list) else [key, value] for key, value in content.items()]
    else:
        rows = [[entry] for entry in content] if isinstance(content, list) else []
    if not all(isinstance(cell, str | int) and str(cell).strip() for row in rows for cell in row):
        raise ValueError("it is neither a list of names nor a mapping to names, or a name is missing")
    return [[canonical(str(cell).strip()) for cell in row] for row in rows]


def _is_listing(key: str, value: object) -> bool:
    return isinstance(value, list | dict) and _HEADING.fullmatch(key) is not None


def _lines(text: str) -> list[str]:
    text = re.sub(r"^(\d+)[.,]0+(?=[\t;])|^(\d+)\.0+(?=,)", r"\1\2", text, flags=re.MULTILINE)  # 7.0 is 7
    lines = (canonical(line.strip()) for line in text.splitlines())
    return [line for line in lines if line.strip(',;"\t ') and not re.match("#|sep=.$", line)]


def _keyed(rows: list[list[str]], known: set[str], column: int = 0) -> list[bool]:
    """Mark the rows that have a folder or a number in this column, and something beside it."""
    return [len(row) > 1 and (row[column].isdecimal() or row[column] in known) for row in rows]


def _key_first(rows: list[list[str]], known: set[str]) -> list[list[str]]:
    """Turn a table of `name, key` round."""
    turn = all(len(row) <= 2 for row in rows) and sum(_keyed(rows, known, -1)) > sum(_keyed(rows, known))
    return [row[::-1] for row in rows] if turn else rows


def _split(lines: list[str], delimiter: str, known: set[str]) -> list[list[str]]:
    # A quoted line break becomes a space.
    table = csv.reader((f"{line} " for line in lines), delimiter=delimiter, skipinitialspace=True)
    rows = [[cell.strip() for cell in row if cell.strip()] for row in table]
    return rows if delimiter == " " else _key_first(rows, known)


def _columns(lines: list[str], known: set[str], path: Path) -> list[list[str]]:
    """Split lines into columns. A comma or a space may be part of a name, so they divide only beside a key."""
    if set(lines) <= known:
        return [[line] for line in lines]
    delimiters = "\t" if any("\t" in line for line in lines) else ",;|: "
    tables = {delimiter: _split(lines, delimiter, known) for delimiter in delimiters}
    delimiter, rows = max(tables.items(), key=lambda table: sum(_keyed(table[1], known)))
    keyed = _keyed(rows, known)
    folders = {key for key in known if delimiter != " " or _CODE.fullmatch(key)}  # that no name would begin with
    if 2 * sum(keyed) >= len(rows) or any(len(row) > 1 and row[0] in folders for row in rows):
        first = keyed.index(True)  # below any title or heading
        return _keys_and_names(rows[:first], rows[first:], delimiter, known, folders, path)
    if delimiter == "\t" or any(all(len(row) > 1 for row in tables[mark]) for mark in ",;|:"):
        example = next((line for line in lines if "\t" in line), lines[-1])
        raise RapfError(
            f"The class file {path} has columns, as in '{example}', but the first holds neither numbers nor the "
            f"folders' exact names. If a line is one name, put it in quotes. {_BY_FOLDER}"
        )
    return [[re.sub(r'^"(.*)"$', r"\1", line.rstrip(",;")).strip()] for line in lines]


def _keys_and_names(
    above: list[list[str]], rows: list[list[str]], delimiter: str, known: set[str], folders: set[str], path: Path
) -> list[list[str]]:
    """Keep a table's keys, which are one column or `number, folder`, and its names."""
    seconds = {row[1] if len(row) > 2 and row[0].isdecimal() else "" for row in rows}
    start = 2 if "" not in seconds and (seconds <= known or seconds & folders) else 1
    if delimiter == " ":
        if words := [row for row in rows if row[start - 1] in known - folders]:
            raise RapfError(
                f"The class file {path} is ambiguous: in '{' '.join(words[0])}', the word '{words[0][start - 1]}' may "
                f"be the class's folder or a part of its name. {_BY_FOLDER}"
            )
        return [[*row[:start], " ".join(row[start:])] for row in rows]
    for heading in above if len({len(row) for row in rows}) == 1 else ():
        titled = [n for n, title in enumerate(heading) if n and _HEADING.fullmatch(title)]
        columns = [n for n in titled if "name" in heading[n].lower()] or [n for n in titled if n >= start]
        if len(columns) == 1 and len(heading) == len(rows[0]):
            return [[*row[: min(start, columns[0])], row[columns[0]]] for row in rows]
    wide = [row for row in rows if len(row) > start + 1]
    if len(wide) == len(rows) or (wide and delimiter == "\t"):
        raise RapfError(
            f"The class file {path} is ambiguous: any of {some(wide[0][start:])} may be the name. "
            f"Head its column `name`, or put the whole name in quotes. {_BY_FOLDER}"
        )
    return [[*row[:start], f"{delimiter} ".join(row[start:])] for row in rows]


def _by_key(rows: list[list[str]], ids: tuple[str, ...], path: Path, spare: bool) -> tuple[str, ...]:
    known, keys = set(ids), [row[-2] for row in rows]
    spare = spare and not known.isdisjoint(keys)  # the keys are folders, even if they are numbers
    if not spare and set(keys) != known and all(key.isdecimal() and len(key) < 10 for key in keys):
        first = min(1, *map(int, keys))
        if len(keys) == len(set(keys)) == len(ids):
            _check_order([row[-1] for row in sorted(rows, key=lambda row: int(row[-2]))], ids, path)
        if len(keys) == len(ids) or not set(keys) <= known:
            labelled = dict(enumerate(ids, start=first))
            keys = [labelled.get(int(key), f"number {key}") for key in keys]
    times = Counter(keys)
    faults = {
        "repeats": [key for key, count in times.items() if count > 1],
        "lacks": [class_id for class_id in ids if class_id not in times],
        "has the unknown": [] if spare else sorted(times.keys() - known),
    }
    if found := [f"{fault} class {some(which)}" for fault, which in faults.items() if which]:
        raise RapfError(f"The class file {path} {' and '.join(found)}. {_REMEDY}")
    by_id = dict(zip(keys, rows, strict=True))
    if len(rows[0]) == 3 and not spare:
        _check_numbers([by_id[class_id] for class_id in ids], path)
    return tuple(by_id[class_id][-1] for class_id in ids)


def _by_position(names: list[str], ids: tuple[str, ...], path: Path) -> tuple[str, ...]:
    if len(names) != len(ids):
        raise RapfError(f"The class file {path} names {len(names)} classes, but the dataset has {len(ids)}. {_REMEDY}")
    _check_order(names, ids, path)
    return tuple(names)


def _check_order(names: list[str], ids: tuple[str, ...], path: Path) -> None:
    """Names without their folders are paired by order, so refuse wherever the writer may have meant another."""
    folders = {_letters(class_id) for class_id in ids} - {""}
    strays = [(name, key) for name, key in zip(names, ids, strict=True) if _letters(name) != _letters(key)]
    if swapped := [f"{key} would be '{name}'" for name, key in strays if _names_another(name, key, folders)]:
        raise RapfError(
            f"The class file {path} lists the dataset's own classes in another order, which would give classes "
            f"each other's names: {some(swapped, 3)}. {_BY_FOLDER} `rapf run --order-file` sets the order of learning."
        )
    as_shown = sorted(ids, key=_file_managers_order)
    if strays and (disputed := [(ours, shown) for ours, shown in zip(ids, as_shown, strict=True) if ours != shown]):
        raise RapfError(
            f"The class file {path} is ambiguous: it does not name the folders, and they sort in two ways "
            f"({disputed[0][0]} comes before {disputed[0][1]} as text, but after it in a file manager). {_BY_FOLDER}"
        )


def _names_another(name: str, own: str, folders: set[str]) -> bool:
    """Say whether a name is another folder's, or begins or ends with one and makes no mention of its own."""
    words = re.split(r"[\s,;|:]+", name)
    ends = {_letters(word) for word in (words[0], words[-1]) if not word.isdecimal()}
    return _letters(name) in folders or (_letters(own) not in _letters(name) and not ends.isdisjoint(folders))


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


def _file_managers_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold())


def _check_numbers(rows: list[list[str]], path: Path) -> None:
    """Order files count on the numbering, so a file that numbers the classes another way is refused."""
    first = 0 if any(not row[0].strip("0") for row in rows) else 1
    for number, (given, class_id, _) in enumerate(rows, start=first):
        if given.lstrip("0") != str(number).lstrip("0"):
            raise RapfError(
                f"The class file {path} gives {class_id} the number {given}, but in sorted order it is {number}. "
                "Number the classes in the sorted order of their folders, or leave the numbers out."
            )
