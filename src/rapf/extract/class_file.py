"""Files that give each class the name to put in its prompt."""

import csv
import json
import re
from collections import Counter
from pathlib import Path

import yaml

from rapf.cache import limits
from rapf.errors import RapfError, reason, some
from rapf.extract.folders import canonical
from rapf.files import read_text
from rapf.terminal import log

_REMEDY = "Give one line a class: `number<tab>name`, `number<tab>folder<tab>name`, `folder<tab>name`, or just the name."
_BY_FOLDER = "Write each line as `folder<tab>name`."
_HEADING = re.compile(r"((class|label|category)[ _]?)?names?|class(es)?|labels?|categor(y|ies)", re.IGNORECASE)


def read_class_names(path: Path, ids: tuple[str, ...]) -> tuple[str, ...]:
    """Return a name for each id. Lines are matched by folder name, else by number (from 0 or 1), else by position."""
    limits.TEXT_FILE.check_file(path)
    text = read_text(path, "class file")
    try:
        structured = path.suffix.lower() in (".json", ".yaml", ".yml")
        rows = _entries(text, path) if structured else _columns(_lines(text), ids, path)
    except (ValueError, RecursionError, csv.Error, yaml.YAMLError) as error:
        raise RapfError(f"Could not read the class file {path}: {reason(error)}. {_REMEDY}") from error
    if not rows:
        raise RapfError(f"The class file {path} is empty. {_REMEDY}")
    if uneven := [" ".join(row) for row in rows if len(row) != len(rows[0]) or not 0 < len(row) <= 3]:
        raise RapfError(f"The class file {path} has lines that do not fit its columns: {some(uneven)}. {_REMEDY}")
    names = _by_position([name for (name,) in rows], ids, path) if len(rows[0]) == 1 else _by_key(rows, ids, path)
    names = tuple(" ".join(name.split()) for name in names)
    log.info("Names from %s: %s.", path, some((f"{key} is '{name}'" for key, name in zip(ids, names, strict=True)), 3))
    return names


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


def _columns(lines: list[str], ids: tuple[str, ...], path: Path) -> list[list[str]]:
    """Split lines into columns. A comma or a space may be part of a name, so they divide only beside a key."""
    known = set(ids)

    def is_key(cell: str) -> bool:
        return cell.isdecimal() or cell in known

    for delimiter in "\t", ",", ";", "|", ":", " ":
        # A quoted line break becomes a space.
        table = csv.reader((f"{line} " for line in lines), delimiter=delimiter, skipinitialspace=True)
        rows = [[cell.strip() for cell in row if cell.strip()] for row in table]
        keyed = [len(row) > 1 and is_key(row[0]) for row in rows]
        if delimiter == "\t" and any(len(row) > 1 for row in rows):
            return rows[keyed.index(True) if any(keyed) else 0 :]  # from below any title or heading
        first = keyed.index(True) if any(keyed) else len(rows)
        below_title = first <= 1 or len(rows) - first == len(ids) > 1
        if not (rows[first:] and all(keyed[first:]) and below_title) or set(lines) <= known:
            if delimiter != " " and (turned := _name_first(rows, len(ids))):
                return turned
            continue
        heading, rows = rows[first - 1] if first else [], rows[first:]
        start = 2 if all(len(row) > 2 and row[0].isdecimal() and row[1] in known for row in rows) else 1
        if delimiter == " " and not all(re.fullmatch(r"n?\d+", row[start - 1]) for row in rows):
            raise RapfError(
                f"The class file {path} is ambiguous: in '{' '.join(rows[0])}', the word '{rows[0][start - 1]}' may "
                f"be the class's folder or a part of its name. {_BY_FOLDER}"
            )
        if delimiter != " " and all(len(row) > start + 1 for row in rows):
            return _named_column(heading, rows, start, path)
        joint = " " if delimiter == " " else f"{delimiter} "
        return [[*row[:start], joint.join(row[start:])] for row in rows]
    return [[re.sub(r'^"(.*)"$', r"\1", line.rstrip(",;")).strip()] for line in lines]


def _named_column(heading: list[str], rows: list[list[str]], start: int, path: Path) -> list[list[str]]:
    """Return the keys and the names of a table that has further columns."""
    columns = [n for n, title in enumerate(heading) if n >= start and _HEADING.fullmatch(title)]
    if len(columns) != 1 or any(len(row) != len(heading) for row in rows):
        raise RapfError(
            f"The class file {path} is ambiguous: any of {some(rows[0][start:])} may be the name. "
            f"Head its column `name`, or put the whole name in quotes. {_BY_FOLDER}"
        )
    return [[*row[:start], row[columns[0]]] for row in rows]


def _name_first(rows: list[list[str]], classes: int) -> list[list[str]]:
    """Return a table of `name, number` with the number first, and nothing if it is another table."""
    body = rows[1:] if len(rows) == classes + 1 else rows
    return [row[::-1] for row in body] if all(len(row) == 2 and row[1].isdecimal() for row in body) else []


def _by_key(rows: list[list[str]], ids: tuple[str, ...], path: Path) -> tuple[str, ...]:
    known = set(ids)
    if not any(row[-2].isdecimal() or row[-2] in known for row in rows):
        rows = _name_first(rows, len(ids)) or rows
    keys = [row[-2] for row in rows]
    if set(keys) != known and all(key.isdecimal() and len(key) < 10 for key in keys):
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
        "has the unknown": sorted(times.keys() - known),
    }
    if found := [f"{fault} class {some(which)}" for fault, which in faults.items() if which]:
        raise RapfError(f"The class file {path} {' and '.join(found)}. {_REMEDY}")
    by_id = dict(zip(keys, rows, strict=True))
    if len(rows[0]) == 3:
        _check_numbers([by_id[class_id] for class_id in ids], path)
    return tuple(by_id[class_id][-1] for class_id in ids)


def _by_position(names: list[str], ids: tuple[str, ...], path: Path) -> tuple[str, ...]:
    if _HEADING.fullmatch(names[0]) and names[0] != ids[0] and len(names) > 1:
        names = names[1:]
    if len(names) != len(ids):
        raise RapfError(f"The class file {path} names {len(names)} classes, but the dataset has {len(ids)}. {_REMEDY}")
    _check_order(names, ids, path)
    return tuple(names)


def _check_order(names: list[str], ids: tuple[str, ...], path: Path) -> None:
    """Names without their folders are paired by order, so refuse wherever the writer may have meant another."""
    folders = {_letters(class_id) for class_id in ids} - {""}
    strays = [(name, key) for name, key in zip(names, ids, strict=True) if _letters(name) != _letters(key)]
    if swapped := [f"{key} would be '{name}'" for name, key in strays if _letters(name) in folders]:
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
