"""Files that give each class the name to put in its prompt, in the forms that docs/class-files.md states."""

import ast
import json
import re
from collections import Counter
from collections.abc import Collection, Hashable
from itertools import dropwhile
from pathlib import Path

import yaml

from rapf.cache import limits
from rapf.errors import RapfError, brief, reason, some
from rapf.files import composed, read_text
from rapf.terminal import log

Rows = list[list[str]]

_CODE = re.compile(r"n?\d+")  # a number, or a WordNet id
# What stands before a list, a tuple or a dict of Python or JSON: any comments, and a name that it is given.
_LITERAL = re.compile(r"""\A(\s*+#.*+)*+\s*+(\w+(: *\S+)? *= *)?(?=([\[({](\s|#.*+)*+)++(u?['"]|\d+ *[:,]))""")
_PART_OF_LITERAL = re.compile(r"""(.*= *)?[\[{]|[\]}],?|\[[^\]]*,.*|(\d+: *)?'[^']*' *[,\]}]""")
_EMPTY_LAST_CELL = re.compile(r'[\t,;]("")? *\r?$', re.MULTILINE)
_HEADING = re.compile(r"(((class|label|category)[ _]?)?names?|class(es)?|labels?|categor(y|ies)):?", re.IGNORECASE)
_LIKE_HEADING = re.compile(rf"(.*[\W_])?({_HEADING.pattern}|species|id|type|title|folder)|.*:", re.IGNORECASE)


def read_class_names(path: Path, ids: tuple[str, ...], *, spare: bool = False) -> tuple[str, ...]:
    """Return a name for each id. Lines are matched by folder name, else by number (from 0 or 1), else by position.

    With `spare`, the ids are only some of the user's classes, so a number that is a folder's name is never a position.
    """
    rows = read_rows(path, ids)
    given = [row[-1] for row in rows]
    if all(re.fullmatch(r"-?\d[\d.,]*%?", name) for name in given) and not set(ids) <= set(given):
        raise _refusal(path, f"has numbers where the names belong: {some(given)}. Folders with names need no file")
    names = _by_position(given, ids, path) if len(rows[0]) == 1 else _by_key(rows, ids, path, spare)
    log.info("Names from %s: %s.", path, some((f"{key} is '{name}'" for key, name in zip(ids, names, strict=True)), 3))
    return names


def read_rows(path: Path, ids: tuple[str, ...] = ()) -> Rows:
    """Return a row for each class, with no heading: any number, then any of the folders `ids`, then the name."""
    limits.TEXT_FILE.check_file(path)
    text = composed(read_text(path, "class file"))
    parse = _entries if path.suffix.lower() in (".json", ".yaml", ".yml") or _LITERAL.match(text) else _columns
    if not (rows := parse(text, set(ids), path)):
        raise _refusal(path, "is empty")
    if uneven := [" ".join(row) for row in rows if len(row) != len(rows[0]) or len(row) > 3 or not all(row)]:
        raise _refusal(path, f"has lines that lack a name, or do not fit its columns: {some(uneven)}")
    first = rows[0][0] if len(rows[0]) == 1 and rows[0][0] not in ids[:1] else ""
    if _HEADING.fullmatch(first) and len(rows) > 1:
        log.info("The first line of %s, '%s', is taken for a heading.", path, rows.pop(0)[0])
    elif _LIKE_HEADING.fullmatch(first):
        log.warning("The first line of %s, '%s', is taken for a name and not for a heading.", path, brief(first))
    names = tuple(row[-1] for row in rows)
    if names == ids and _are_wordnet_ids(ids):
        raise _refusal(path, "has the folders' codes, and no names beside them")
    if names == ids and _EMPTY_LAST_CELL.search(text):
        log.warning("%s only repeats the folders' names or the labels, since its last column is empty.", path)
    if not _mostly_differ(names):
        log.warning("%s gives several classes the name '%s'.", path, brief(Counter(names).most_common(1)[0][0]))
    return [[*row[:-1], " ".join(row[-1].split())] for row in rows]


def _refusal(path: Path, fault: str) -> RapfError:
    return RapfError(f"The class file {path} {fault}. Write each line as `folder<tab>name` or `number<tab>name`.")


def _entries(text: str, known: set[str], path: Path) -> Rows:
    """Return the rows of a list of names, or of a mapping from a folder or a number to a name."""
    form = {".json": "JSON", ".yaml": "YAML", ".yml": "YAML"}.get(path.suffix.lower(), "one Python or JSON list")
    try:
        content = _parse(text, form)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError, yaml.YAMLError) as error:
        raise _refusal(path, f"is not {form}: {reason(error)}") from error
    if isinstance(content, dict):
        lists = [key for key in content if isinstance(content[key], list | dict) and not _is_key(key, known)]
        if chosen := [key for key in lists if _HEADING.fullmatch(key) or len(content) == 1]:
            content = content[chosen[0]]
        elif len(lists) > 1 and known.isdisjoint(content):
            raise RapfError(f"The class file {path} holds several lists: {some(lists)}. Save one in a file of its own.")
    if isinstance(content, dict):
        rows = [[key, *value] if isinstance(value, list) else [key, value] for key, value in content.items()]
    else:
        rows = [[entry] for entry in content] if isinstance(content, list) else []
    if not all(isinstance(cell, str | int) for row in rows for cell in row):
        raise _refusal(path, "is neither a list of names nor a mapping to names, or a name is missing")
    return _key_first([[composed(str(cell).strip()) for cell in row] for row in rows], known)


def _parse(text: str, form: str) -> object:
    if form == "YAML":
        return yaml.load(text.expandtabs(), yaml.BaseLoader)
    if form != "JSON":  # the literal is read, and no code is run
        text = json.dumps(ast.literal_eval(_LITERAL.sub("", text).rstrip().removesuffix(";")))
    return json.loads(text)


def _columns(text: str, known: set[str], path: Path) -> Rows:
    """Split lines into columns. A comma or a space may be part of a name, so they divide only beside a key."""
    text = re.sub(r"^(\d+)[.,]0+(?=[\t;])|^(\d+)\.0+(?=,)", r"\1\2", text, flags=re.MULTILINE)  # 7.0 is 7
    # A line break within a quoted cell becomes a space.
    text = re.sub(r'(?<![^\t,;\n])"[^"\t]*"(?![^\t,;\r\n])', lambda cell: " ".join(cell[0].splitlines()), text)
    lines = [line for line in text.splitlines() if line.strip().strip(',;"\t ') and not re.match(r"\s*#|sep=.$", line)]
    if {line.strip() for line in lines} <= known:
        return [[line.strip()] for line in lines]
    if code := [line for line in lines if _PART_OF_LITERAL.fullmatch(line.strip())]:
        raise _refusal(path, f"looks like a part of a Python or JSON list, as in `{brief(code[0].strip())}`")
    marks = "\t" if any("\t" in line.strip() for line in lines) else ",;|: "
    tables = {mark: _split(lines, mark, known) for mark in marks}
    mark, rows = max(tables.items(), key=lambda table: sum(_keyed(table[1], known)))
    keyed = _keyed(rows, known)
    folders = {key for key in known if mark != " " or _CODE.fullmatch(key)}  # that no name would begin with
    if 2 * sum(keyed) >= len(rows) or any(len(row) > 1 and _plain(row[0]) in folders for row in rows):
        first = keyed.index(True)  # below any title or heading
        if mark != " " or not rows[first][0].isdecimal() or _are_numbered(rows[first:], known, path):
            return _keys_and_names(rows[:first], rows[first:], mark, known, folders, path)
    elif mark == "\t" or any(all(len(row) > 1 for row in tables[each]) for each in ",;|:"):
        fault = "but the first holds neither numbers nor the folders' exact names. If a line is one name, quote it"
        raise _refusal(path, f"has columns, as in '{brief(lines[-1])}', {fault}")
    return [[_plain(re.sub(r'(?<![,;])([,;]("")?)+$', "", line.strip()))] for line in lines]


def _split(lines: list[str], mark: str, known: set[str]) -> Rows:
    """Return the cells as typed, so that the parts of a name can be joined again. Empty columns are left out."""
    cells = re.compile(rf'[{mark}]( *"(?:[^"]|"")*" *(?![^{mark}])|[^{mark}]*)')
    if mark == " ":
        return [[cell for cell in cells.findall(" " + " ".join(line.split())) if _plain(cell)] for line in lines]
    rows = [cells.findall(mark + line.rstrip(f"{mark}\t ")) for line in lines]
    filled = [[column for column, cell in enumerate(row) if _plain(cell)] for row in rows]
    used = {column for columns in filled if len(columns) > 1 for column in columns}
    return _key_first([[cell for column, cell in enumerate(row) if column in used] for row in rows], known)


def _plain(cell: str) -> str:
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', cell.strip())
    return (quoted[1].replace('""', '"') if quoted else cell).strip()


def _is_key(cell: str, known: set[str]) -> bool:
    return cell.isdecimal() or cell in known


def _keyed(rows: Rows, known: set[str], column: int = 0) -> list[bool]:
    """Mark the rows that have a folder or a number in this column, and something beside it."""
    return [len(row) > 1 and _is_key(_plain(row[column]), known) for row in rows]


def _key_first(rows: Rows, known: set[str]) -> Rows:
    """Turn a table of `name, key` round."""
    turn = all(len(row) <= 2 for row in rows) and sum(_keyed(rows, known, -1)) > sum(_keyed(rows, known))
    return [row[::-1] for row in rows] if turn else rows


def _are_numbered(rows: Rows, known: set[str], path: Path) -> bool:
    """Say whether the numbers before these names number the classes, or belong to the names, as in `1 euro coin`."""
    numbers = {_plain(row[0]) for row in rows}
    values, from_one = {number.lstrip("0") for number in numbers}, range(1, max(len(rows), len(known), 2) + 1)
    surely = "" in values or (_are_wordnet_ids(known) and len(numbers) == len(rows))
    perhaps = values == set(map(str, from_one)) or (bool(known) and known <= numbers)
    numbered = (surely or perhaps) and _mostly_differ([tuple(row[1:]) for row in rows])
    if numbered:
        taken = "the class's number, and is left out of the name"
        is_plain = surely or all(known.intersection(row[1:2]) for row in rows)
    else:
        taken, is_plain = "a part of the name", not perhaps and values.isdisjoint({"", "1"})
    announce = log.info if is_plain else log.warning
    announce("In %s, the number in lines such as '%s' is taken for %s.", path, brief(" ".join(rows[0])), taken)
    return numbered


def _are_wordnet_ids(ids: Collection[str]) -> bool:
    return bool(ids) and all(re.fullmatch(r"n\d+", key) for key in ids)


def _mostly_differ(names: Collection[Hashable]) -> bool:
    return len(set(names)) > 0.9 * len(names)  # ImageNet repeats a few


def _keys_and_names(above: Rows, typed: Rows, mark: str, known: set[str], folders: set[str], path: Path) -> Rows:
    """Keep a table's keys, which are one column or `number, folder`, and its names."""
    rows, width = [list(map(_plain, row)) for row in typed], max(map(len, typed))
    seconds = {row[1] if len(row) > 1 and row[0].isdecimal() else "" for row in rows}
    keys = 2 if width > 2 and (seconds <= known or (seconds & folders and min(map(len, rows)) > 2)) else 1
    if mark == " " and (words := [row for row in rows if row[keys - 1] in known - folders]):
        raise _refusal(path, f"is ambiguous: '{words[0][keys - 1]}' may be the class's folder or a part of its name")
    for heading in above if mark != " " else ():
        titled = [n for n, title in enumerate(heading) if n and _HEADING.fullmatch(_plain(title))]
        columns = [n for n in titled if "name" in heading[n].lower()] or [n for n in titled if n >= keys]
        if len(columns) == 1 and len(heading) >= width:
            return [[*row[: min(keys, columns[0])], "".join(row[columns[0] :][:1])] for row in rows]
    has_numbers = all(len(row) > 2 and row[1].isdecimal() and not row[0].isdecimal() for row in rows)
    start = 2 if has_numbers and _are_numbered([row[1:] for row in rows], known, path) else keys
    wide = [row[start:] for row in rows if len(row) > start + 1 and (mark != "\t" or all(row[start : start + 2]))]
    if mark != " " and wide and (len(wide) == len(rows) or mark == "\t"):
        fault = "Head its column `name`, or quote the whole name"
        raise _refusal(path, f"is ambiguous: any of {some(wide[0])} may be the name. {fault}")
    return [[*map(_plain, row[:keys]), _plain(mark.join(row[start:]).strip(mark))] for row in typed]


def _by_key(rows: Rows, ids: tuple[str, ...], path: Path, spare: bool) -> tuple[str, ...]:
    times = Counter(row[-2] for row in rows)
    lacking = [class_id for class_id in ids if class_id not in times]
    are_folders = not lacking or (len(lacking) < len(ids) and (spare or len(rows) != len(ids)))
    if not are_folders and all(key.isdecimal() and len(key) < 10 for key in times):
        rows = sorted(rows, key=lambda row: int(row[-2]))
        if not _count_up([row[-2] for row in rows]):
            raise _refusal(path, f"has the numbers {some(row[-2] for row in rows)}, which do not count from 0 or 1")
        return _by_position([row[-1] for row in rows], ids, path)
    faults = {"repeats": [class_id for class_id in ids if times[class_id] > 1], "lacks": lacking}
    if found := [f"{fault} class {some(which)}" for fault, which in faults.items() if which]:
        raise _refusal(path, " and ".join(found))
    by_id = {row[-2]: row for row in rows}
    if len(rows[0]) == 3 and len(rows) == len(ids) and not spare and not _count_up([by_id[key][0] for key in ids]):
        given = some((f"{key} the number {by_id[key][0]}" for key in ids), 3)  # order files count on the numbering
        raise _refusal(path, f"gives {given}, but classes are numbered in the sorted order of their folders")
    return tuple(by_id[class_id][-1] for class_id in ids)


def _count_up(numbers: list[str]) -> bool:
    first = 1 if numbers[0].strip("0") else 0
    return all(given.lstrip("0") == str(number).lstrip("0") for number, given in enumerate(numbers, first))


def _by_position(names: list[str], ids: tuple[str, ...], path: Path) -> tuple[str, ...]:
    """Names without their folders are paired by order, so refuse wherever the writer may have meant another."""
    if len(names) != len(ids):
        raise _refusal(path, f"names {len(names)} classes, but the dataset has {len(ids)}")
    folders = {_letters(class_id) for class_id in ids} - {""}
    strays = [(name, key) for name, key in zip(names, ids, strict=True) if _letters(name) != _letters(key)]
    if swapped := [f"{key} would be '{name}'" for name, key in strays if _names_another(name, key, folders)]:
        fault = f"{some(swapped, 3)}. Only `rapf run --order-file` sets the order of learning"
        raise _refusal(path, f"lists the dataset's own classes in another order: {fault}")
    as_shown = sorted(ids, key=lambda key: re.sub(r"\d+", lambda digits: digits[0].zfill(20), key.casefold()))
    if strays and (disputed := [(ours, shown) for ours, shown in zip(ids, as_shown, strict=True) if ours != shown]):
        fault = f"{disputed[0][0]} comes before {disputed[0][1]} as text, but after it in a file manager"
        raise _refusal(path, f"is ambiguous: it does not name the folders, and they sort in two ways ({fault})")
    return tuple(names)


def _names_another(name: str, own: str, folders: set[str]) -> bool:
    """Say whether a name is another folder's, or begins or ends with one and makes no mention of its own."""
    words = re.split(r"[\s,;|:]+", name)
    ends = {_letters(word) for word in (words[0], words[-1]) if not word.isdecimal()}
    return _letters(name) in folders or (_letters(own) not in _letters(name) and not ends.isdisjoint(folders))


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


_CLASS_NUMBER = re.compile(r"\d{1,9}(\.\d+)?([eE]\+0\d)?")  # as typed, or as a spreadsheet or numpy.savetxt writes it


def read_order(path: Path, classes: int) -> tuple[int, ...]:
    """Read class numbers from the authors' `class_order: [...]` YAML, JSON, a row or a column."""
    remedy = f"List each number from 0 to {classes - 1} once, bare or as `class_order: [...]`."
    limits.ORDER_FILE.check_file(path)
    try:
        words = _order_words(read_text(path, "order file"))
    except (yaml.YAMLError, RecursionError) as error:
        raise RapfError(f"Could not read the order file {path}: {reason(error)}. {remedy}") from error
    if not words:
        raise RapfError(f"The order file {path} holds no class order. {remedy}")
    if strange := [repr(word[:20]) for word in words if not _CLASS_NUMBER.fullmatch(word) or float(word) % 1]:
        raise RapfError(f"The order file {path} holds {some(strange)} where class numbers belong. {remedy}")
    order = Counter(int(float(word)) for word in words)
    if sorted(order.elements()) == list(range(1, classes + 1)):
        remedy = "It seems to count from 1, and classes are numbered from 0: take 1 from each number."
    faults = {
        "repeats": [c for c, times in order.items() if times > 1],
        "lacks": [c for c in range(classes) if c not in order],
        "has the unknown": [c for c in order if c >= classes],
    }
    if found := [f"{fault} class {some(which)}" for fault, which in faults.items() if which]:
        raise RapfError(f"The order file {path} {' and '.join(found)}. {remedy}")
    return tuple(order)


def _order_words(text: str) -> list[str]:
    """Return the entries of the order: its key's value in a configuration, or else all that follows any heading."""
    if re.search(r"""order["']?\s*:""", text):
        content = yaml.load(text.expandtabs(), yaml.BaseLoader)  # all strings, so that 010 is ten
        entries = content.get("class_order", content.get("order", [])) if isinstance(content, dict) else []
        text = " ".join(
            e if isinstance(e, str) else "[...]" for e in (entries if isinstance(entries, list) else [entries])
        )
        return re.findall(r"[^\s,;]+", text)
    text = re.sub(r"#.*|^\s*-+(?=\s)|^\s*\w*order\s*=", "", text, flags=re.MULTILINE)
    lines = [re.findall(r"""[^\s,;|"'\[\]()]+""", line) for line in text.splitlines()]
    body = dropwhile(lambda line: not line or not line[0][0].isdecimal(), lines)
    return [word for line in body for word in line]
