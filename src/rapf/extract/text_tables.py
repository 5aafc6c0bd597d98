"""The one reader of text tables, the class files and order files that it reads, and a check of the paper's names."""

import ast
import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import dropwhile, islice, zip_longest
from pathlib import Path
from typing import NamedTuple

import yaml

from rapf.cache import limits
from rapf.errors import RapfError, brief, reason, some
from rapf.files import composed, fingerprint, listed, read_text
from rapf.terminal import log

Table = dict[int, list[str]]  # the cells of each line that has any, by its number

_CODE = re.compile(r"n?\d+")  # a number, or a WordNet id
_HEADING = re.compile(r"(((class|label|category)[ _]?)?names?|class(es)?|labels?|categor(y|ies)):?", re.IGNORECASE)
_LIKE_HEADING = re.compile(rf"(.*[\W_])?({_HEADING.pattern}|species|id|type|title|folder)|.*:", re.IGNORECASE)
# The start of a Python or JSON list, tuple or dict, with any `name =` before it
_LITERAL = re.compile(r"""\A\s*+(\w+(: *\S+)? *= *)?(?=([\[({](\s|#.*+)*+)++(u?['"]|\d+ *[:,]))""")
_PART_OF_LITERAL = re.compile(r"""^ *((.*= *)?[\[{]|[\]}],?|\[[^\]\n]*,.*|(\d+: *)?'[^'\n]*' *[,\]}]) *\r?$""", re.M)
_CLASS_NUMBER = re.compile(r"\d{1,9}(\.\d+)?([eE]\+0\d)?")  # as typed, or as a spreadsheet or numpy.savetxt writes it


def parse_table(text: str, path: Path, is_key: Callable[[str], bool]) -> Table:
    """Split the text of `path` into cells. `is_key` says whether the caller knows a cell, such as a folder's name.

    Names and paths may hold commas, so a mark is the delimiter only if it divides half the lines and sets keys apart.
    With no such mark, each line is one cell.
    """

    def keyed_lines(table: Table) -> int:
        sample = list(islice(table.values(), 1000))
        divided = [cells for cells in sample if sum(map(bool, cells)) > 1]
        return sum(any(map(is_key, cells)) for cells in divided) if 2 * len(divided) >= len(sample) else 0

    text = re.sub(r"\Asep=.(?=[\r\n])", "", text)  # Excel's hint
    best = max((_split(text, path, mark) for mark in "\t;,|" if mark in text), key=keyed_lines, default={})
    if keyed_lines(best):
        return best
    return _split(re.sub(r'(?<![,;"])("?)([,;]("")?)++ *(?=\r?$)', r"\1", text, flags=re.MULTILINE), path, "\t")


def _split(text: str, path: Path, delimiter: str) -> Table:
    """Leave out empty lines, empty columns, and the empty cells at the end of a line."""
    reader, table = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True), {}
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                table[reader.line_num] = cells
    except csv.Error as error:
        raise RapfError(f"Could not read line {reader.line_num} of {path}: {reason(error)}. Save it as CSV.") from error
    used = {column for cells in table.values() for column, cell in enumerate(cells) if cell}
    if len(used) > max(used, default=0):
        return table
    return {line: [cell for column, cell in enumerate(cells) if column in used] for line, cells in table.items()}


def whole_number(cell: str) -> str:
    """pandas writes 12 as 12.0 once its column has had a gap."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", cell)


class ClassFile(NamedTuple):
    names: Sequence[str]
    keys: Sequence[str] = ()  # each name's folder or number, unless the file is a plain list
    numbers: Sequence[str] = ()  # in a file of `number, folder, name`


def read_class_names(path: Path, ids: tuple[str, ...], *, spare: bool = False) -> tuple[str, ...]:
    """Return a name for each id. Lines are matched by folder name, else by number (from 0 or 1), else by position.

    With `spare`, the ids are only some of the user's classes, so a number that is a folder's name is never a position.
    """
    file = read_class_file(path, set(ids))
    if all(re.fullmatch(r"-?\d[\d.,]*%?", name) for name in file.names) and not set(ids) <= set(file.names):
        raise _refusal(path, f"has numbers where the names belong: {some(file.names)}. Folders with names need no file")
    names = _by_key(file, ids, path, spare) if file.keys else _by_position(file.names, ids, path)
    if names == ids and all(re.fullmatch(r"n\d+", name) for name in names):
        raise _refusal(path, "has the folders' codes, and no names beside them")
    log.info("Names from %s: %s.", path, some((f"{key} is '{name}'" for key, name in zip(ids, names, strict=True)), 3))
    return names


def read_class_file(path: Path, known: set[str]) -> ClassFile:
    """Read a class file in any of its forms. `known` holds the folders' names or the labels."""

    def is_key(cell: str) -> bool:
        return cell in known or bool(_CODE.fullmatch(whole_number(cell)))

    limits.TEXT_FILE.check_file(path)
    text = re.sub(r"(?m)^[ \t]*#.*", "", composed(read_text(path, "class file")))
    if path.suffix.lower() in (".json", ".yaml", ".yml") or _LITERAL.match(text):
        rows = _literal_rows(text, path)
    elif code := _PART_OF_LITERAL.search(text):
        raise _refusal(path, f"looks like a part of a Python or JSON list, as in `{brief(code[0].strip())}`")
    else:
        rows = list(parse_table(text, path, is_key).values())
        if all(len(row) == 1 for row in rows) and not {row[0] for row in rows} <= known:
            rows = _rows_with_spaces(text, known, path) or rows
    if not rows:
        raise _refusal(path, "is empty")
    file = _name_column(rows, known, is_key, path) if max(map(len, rows)) > 1 else _plain_list(rows, known, path)
    if not all(file.names):
        raise _refusal(path, f"has entries that lack a name, such as number {file.names.index('') + 1} of its list")
    if _many_repeat(file.names):
        log.warning("%s gives several classes the name '%s'.", path, brief(Counter(file.names).most_common(1)[0][0]))
    return file._replace(names=[" ".join(name.split()) for name in file.names])


def _refusal(path: Path, fault: str) -> RapfError:
    return RapfError(f"The class file {path} {fault}. Write each line as `folder<tab>name` or `number<tab>name`.")


def _many_repeat(names: Collection[str]) -> bool:
    return len(set(names)) <= 0.9 * len(names)  # ImageNet repeats a few


def _literal_rows(text: str, path: Path) -> list[list[str]]:
    """Return the rows of a list of names, or of a mapping to names. No code is run."""
    form = {".json": "JSON", ".yaml": "YAML", ".yml": "YAML"}.get(path.suffix.lower(), "one Python or JSON list")
    try:
        if form == "YAML":
            content = yaml.load(text.expandtabs(), yaml.BaseLoader)
        else:
            content = json.loads(text) if form == "JSON" else ast.literal_eval(_LITERAL.sub("", text).rstrip("; \r\n"))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError, yaml.YAMLError) as error:
        raise _refusal(path, f"is not {form}: {reason(error)}") from error
    if isinstance(content, dict):  # the names may be one entry of a configuration
        inner = (key for key, value in content.items() if isinstance(value, list | dict))
        content = next((content[key] for key in inner if _HEADING.fullmatch(str(key)) or len(content) == 1), content)
    if isinstance(content, dict):
        rows = [[key, *value] if isinstance(value, list) else [key, value] for key, value in content.items()]
    else:
        rows = [[entry] for entry in content] if isinstance(content, list | tuple) else [[content]]
    if not all(isinstance(cell, str | int) for row in rows for cell in row):
        raise _refusal(path, "is neither a list of names nor a mapping to names, or a name is missing")
    return [[composed(str(cell).strip()) for cell in row] for row in rows]


def _rows_with_spaces(text: str, known: set[str], path: Path) -> list[list[str]] | None:
    """Return the rows of lines such as `0 heron` or `n01440764 tench`, and None if each line is one name."""
    rows = [[first.removesuffix(":"), *rest] for first, *rest in _split(text, path, " ").values()]
    keyed = [row for row in rows if len(row) > 1 and _CODE.fullmatch(row[0])]
    codes = [row[0] for row in keyed]
    are_folders = any(code[0] == "n" and code in known for code in codes) or (bool(known) and known <= set(codes))
    are_numbers = "0" in codes or (len(codes) in (len(rows), len(known)) and _count_up(sorted(codes, key=_natural_key)))
    if not (keyed and (are_folders or are_numbers)):
        if all(len(row) > 1 and row[0] in known for row in rows):
            raise _refusal(path, f"is ambiguous: '{rows[0][0]}' may be the class's folder or a part of its name")
        if any(all(len(row) > 1 for row in _split(text, path, mark).values()) for mark in ",;|:"):
            fault = "but none holds numbers or the folders' exact names. If a line is one name, quote it"
            raise _refusal(path, f"has columns, as in '{brief(' '.join(rows[-1]))}', {fault}")
        return None
    # A WordNet id may stand beside a number, as in ImageNet's map_clsloc.txt.
    has_both = all(len(row) > 2 and re.fullmatch(r"n\d+ \d+|\d+ n\d+", " ".join(row[:2])) for row in keyed)
    keys = 2 if has_both and not _many_repeat([row[1] for row in keyed]) else 1
    if keys == 1 and all(len(row) > 2 and row[1] in known for row in keyed):
        raise _refusal(path, f"is ambiguous: '{keyed[0][1]}' may be the class's folder or a part of its name")
    if are_numbers and _many_repeat([" ".join(row[keys:]) for row in keyed]):
        raise _refusal(path, f"is ambiguous: the number in '{brief(' '.join(keyed[0]))}' may be a part of the name")
    if are_numbers and "0" not in codes and keyed[0][1] not in known:
        log.warning("In %s, the number in '%s' is taken for the class's number.", path, brief(" ".join(keyed[0])))
    return [[*row[:keys], " ".join(row[keys:])] for row in rows]


def _plain_list(rows: list[list[str]], known: set[str], path: Path) -> ClassFile:
    first, *others = [name for (name,) in rows]
    if first not in known and _HEADING.fullmatch(first) and others:
        log.info("The first line of %s, '%s', is taken for a heading.", path, first)
        return ClassFile(others)
    if first not in known and _LIKE_HEADING.fullmatch(first):
        log.warning("The first line of %s, '%s', is taken for a name and not for a heading.", path, brief(first))
    return ClassFile([first, *others])


def _name_column(rows: list[list[str]], known: set[str], is_key: Callable[[str], bool], path: Path) -> ClassFile:
    """Find the names and their keys in a table. The lines above the first key are its title and heading."""
    top = next((n for n, row in enumerate(rows) if sum(map(bool, row)) > 1 and any(map(is_key, row))), None)
    if top is None:
        raise _refusal(path, f"has several columns or lists, as in {some(rows[-1], 3)}, and no numbers or folders")
    heading, columns = rows[top - 1] if top else [], list(zip_longest(*rows[top:], fillvalue=""))
    key_counts = [sum(map(is_key, column)) for column in columns]
    titled = [n for n, title in enumerate(heading) if _HEADING.fullmatch(title)]
    titled = [n for n in titled if "name" in heading[n].lower()] or titled
    if len(titled) == 1 and len(heading) >= max(len(columns), 3):
        names = columns.pop(titled[0]) if titled[0] < len(columns) else ("",)
    elif len(columns) == 2:
        names = columns.pop(0 if key_counts[1] > key_counts[0] else 1)
    elif len(columns) == 3 and 2 * min(key_counts[:2]) > len(rows) - top and all(columns[2]):
        names = columns.pop()
    else:
        fault = "Head the names' column `name`, and put quotes round a name that has a comma"
        raise _refusal(path, f"is ambiguous: any of {some(max(rows[top:], key=len)[1:])} may be the name. {fault}")
    columns.sort(key=lambda column: not any(map(is_key, column)))  # notes go last
    first, *others = ([cell if cell in known else whole_number(cell) for cell in column] for column in columns)
    if others and len(known.intersection(others[0])) >= max(len(known.intersection(first)), 1):
        return ClassFile(names, others[0], first)
    return ClassFile(names, first)


def _by_key(file: ClassFile, ids: tuple[str, ...], path: Path, spare: bool) -> tuple[str, ...]:
    times, names = Counter(file.keys), dict(zip(file.keys, file.names, strict=True))
    lacking = [class_id for class_id in ids if class_id not in times]
    are_folders = not lacking or (len(lacking) < len(ids) and (spare or len(file.keys) != len(ids)))
    if not are_folders and all(key.isdecimal() for key in times):
        if not _count_up(numbers := sorted(file.keys, key=_natural_key)):
            raise _refusal(path, f"has the numbers {some(numbers)}, which do not count from 0 or 1")
        return _by_position([names[number] for number in numbers], ids, path)
    faults = {"repeats": [class_id for class_id in ids if times[class_id] > 1], "lacks": lacking}
    if found := [f"{fault} class {some(which)}" for fault, which in faults.items() if which]:
        raise _refusal(path, " and ".join(found))
    number = dict(zip(file.keys, file.numbers, strict=False))
    if len(number) == len(ids) and not spare and not _count_up([number[key] for key in ids]):
        given = some((f"{key} the number {number[key]}" for key in ids), 3)  # order files count on the numbering
        raise _refusal(path, f"gives {given}, but classes are numbered in the sorted order of their folders")
    return tuple(names[class_id] for class_id in ids)


def _natural_key(text: str) -> str:
    """Return a key that sorts as a file manager does: 2 before 10, and in any letter case."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), text.casefold())


def _count_up(numbers: list[str]) -> bool:
    padded = list(map(_natural_key, numbers))
    return any(padded == [f"{start + n:020}" for n in range(len(numbers))] for start in (0, 1))


def _by_position(names: Sequence[str], ids: tuple[str, ...], path: Path) -> tuple[str, ...]:
    """Names without their folders are paired by order, so refuse wherever the writer may have meant another."""
    if len(names) != len(ids):
        raise _refusal(path, f"names {len(names)} classes, but the dataset has {len(ids)}")
    folders = {_letters(class_id) for class_id in ids} - {""}
    renamed = [(name, key) for name, key in zip(names, ids, strict=True) if _letters(name) != _letters(key)]
    if swapped := [f"{key} would be '{name}'" for name, key in renamed if _names_another(name, key, folders)]:
        fault = f"{some(swapped, 3)}. Only `rapf run --order-file` sets the order of learning"
        raise _refusal(path, f"lists the dataset's own classes in another order: {fault}")
    disputed = [(ours, shown) for ours, shown in zip(ids, sorted(ids, key=_natural_key), strict=True) if ours != shown]
    if renamed and disputed:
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


def read_order(path: Path, classes: int) -> tuple[int, ...]:
    """Read class numbers from the authors' `class_order: [...]` YAML, JSON, a row or a column."""
    remedy = f"List each number from 0 to {classes - 1} once, bare or as `class_order: [...]`."
    limits.ORDER_FILE.check_file(path)
    try:
        words = _order_words(read_text(path, "order file"), path)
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


def _order_words(text: str, path: Path) -> list[str]:
    """Return the entries of the order: its key's value in a configuration, or else all that follows any heading."""
    if re.search(r"""order["']?\s*:""", text):
        content = yaml.load(text.expandtabs(), yaml.BaseLoader)  # all strings, so that 010 is ten
        entries = content.get("class_order", content.get("order", [])) if isinstance(content, dict) else []
        words = (entry if isinstance(entry, str) else "[...]" for entry in listed(entries))
        return re.findall(r"[^\s,;]+", " ".join(words))
    # Comments, YAML's dashes, `order =`, brackets and every delimiter all become spaces.
    text = re.sub(r"""#.*|^ *-+(?=\s)|^ *\w*order *=|[\t\xa0,;|'\[\]()]""", " ", text, flags=re.MULTILINE)
    rows = (" ".join(cells).split() for cells in _split(text, path, " ").values())
    return [word for row in dropwhile(lambda row: not row[0][0].isdecimal(), rows) for word in row]


# The authors' lists may not be shipped. They released none for ImageNet-1K, which has the names that CLIP is tested on.
_DIGESTS = {
    "cifar100": "407f97f9f231f1a9",
    "imagenet100": "31d7809bdd53fc77",
    "imagenet-r": "03062846d34ea577",
    "cub200": "accf3752c9554456",
    "imagenet1k": "1c754aa75f75210d",
}


def has_papers_names(dataset: str, names: Iterable[str]) -> bool:
    """Compare names as CLIP's tokenizer does: it ignores case, but tells an underscore from a space."""
    return fingerprint([name.lower() for name in names]).startswith(_DIGESTS[dataset])
