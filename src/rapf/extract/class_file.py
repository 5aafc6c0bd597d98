"""Files that give each class the name to put in its prompt."""

import csv
import re
from collections import Counter
from pathlib import Path

from rapf.errors import RapfError, some
from rapf.extract.folders import canonical
from rapf.files import read_text

_REMEDY = "Give one line a class: `number<tab>name`, `number<tab>folder<tab>name`, `folder<tab>name`, or just the name."


def read_class_names(path: Path, ids: tuple[str, ...]) -> tuple[str, ...]:
    """Return a name for each id. Lines are matched by folder name, else by number (from 0 or 1), else by position."""
    text = re.sub(r"^(\d+)\.0+(?=[\t,;])", r"\1", read_text(path, "class file"), flags=re.MULTILINE)  # 7.0 is 7
    lines = [canonical(line.strip()) for line in text.splitlines()]
    rows = _columns([line for line in lines if line.strip(",;") and not line.startswith("#")], ids)
    if not rows:
        raise RapfError(f"The class file {path} is empty. {_REMEDY}")
    if uneven := [" ".join(row) for row in rows if len(row) != len(rows[0]) or len(row) > 3]:
        raise RapfError(f"The class file {path} has lines that do not fit its columns: {some(uneven)}. {_REMEDY}")
    if len(rows[0]) == 1:
        if len(rows) != len(ids):
            raise RapfError(
                f"The class file {path} names {len(rows)} classes, but the dataset has {len(ids)}. {_REMEDY}"
            )
        return _by_position([name for (name,) in rows], ids, path)

    keys = [row[-2] for row in rows]
    if set(keys) != set(ids) and all(key.isdecimal() for key in keys):
        labelled = dict(enumerate(ids, start=min(1, *map(int, keys))))
        keys = [labelled.get(int(key), f"number {key}") for key in keys]
    times = Counter(keys)
    faults = {
        "repeats": [key for key, count in times.items() if count > 1],
        "lacks": [class_id for class_id in ids if class_id not in times],
        "has the unknown": sorted(times.keys() - set(ids)),
    }
    if found := [f"{fault} class {some(which)}" for fault, which in faults.items() if which]:
        raise RapfError(f"The class file {path} {' and '.join(found)}. {_REMEDY}")
    by_id = dict(zip(keys, rows, strict=True))
    if len(rows[0]) == 3:
        _check_numbers([by_id[class_id] for class_id in ids], path)
    return tuple(by_id[class_id][-1] for class_id in ids)


def _columns(lines: list[str], ids: tuple[str, ...]) -> list[list[str]]:
    """Split lines into columns. A comma or a space may be part of a name, so they divide only after a key."""
    known = set(ids)

    def is_key(cell: str) -> bool:
        return cell.isdecimal() or cell in known

    for delimiter in "\t", ",", ";", " ":
        table = csv.reader((f"{line} " for line in lines), delimiter=delimiter)  # a quoted line break is a space
        rows = [[cell.strip() for cell in row if cell.strip()] for row in table]
        keyed = [len(row) > 1 and is_key(row[0]) for row in rows]
        if delimiter == "\t" and any(len(row) > 1 for row in rows):
            return rows[keyed.index(True) if any(keyed) else 0 :]  # from below any title or heading
        if all(keyed[1:]) and any(keyed) and not set(lines) <= known:
            rows = rows if keyed[0] else rows[1:]
            start = 2 if all(len(row) > 2 and row[0].isdecimal() and row[1] in known for row in rows) else 1
            joint = " " if delimiter == " " else f"{delimiter} "
            return [[*row[:start], joint.join(row[start:])] for row in rows]
    return [[re.sub(r'^"(.*)"$', r"\1", line)] for line in lines]


def _by_position(names: list[str], ids: tuple[str, ...], path: Path) -> tuple[str, ...]:
    if set(names) == set(ids) and tuple(names) != ids:
        raise RapfError(
            f"The class file {path} lists the dataset's own classes in another order, which would give classes "
            "each other's names. Leave out --class-file, and set the order with `rapf run --order-file`."
        )
    return tuple(names)


def _check_numbers(rows: list[list[str]], path: Path) -> None:
    """Order files count on the numbering, so a file that numbers the classes another way is refused."""
    first = 0 if any(row[0] == "0" for row in rows) else 1
    for number, (given, class_id, _) in enumerate(rows, start=first):
        if not given.isdecimal() or int(given) != number:
            raise RapfError(
                f"The class file {path} gives {class_id} the number {given}, but in sorted order it is {number}. "
                "Number the classes in the sorted order of their folders, or leave the numbers out."
            )
