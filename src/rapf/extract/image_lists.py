"""Lists of images: tables of `path,label`, and the division into training and test by a seed or by split files."""

import hashlib
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Container
from dataclasses import replace
from pathlib import Path
from unicodedata import normalize

from rapf.cache import limits
from rapf.cache.sources import is_image
from rapf.errors import RapfError, brief, reason, some
from rapf.extract.folders import TEST_WORDS, TRAIN_WORDS, words_in
from rapf.extract.images import ImageSet, Item, labelled_images
from rapf.extract.overlap import first_of_same_bytes
from rapf.extract.text_tables import parse_table, whole_number
from rapf.files import canonical, composed, read_text
from rapf.terminal import log

TABLE_ENDINGS = ".csv", ".tsv", ".txt"
WORKBOOK_ENDINGS = ".xlsx", ".xls", ".ods", ".numbers"

_TABLE_REMEDY = "Give a line for each image, under the heading `path,label`, with paths relative to the table."
_LABEL_HEADING = re.compile(r"(label|class|category)([ _]?name)?", re.IGNORECASE)
_NO_VALUE = re.compile(r"n/?a|nan|null|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)  # as programs and spreadsheets write it

_SIDES = dict.fromkeys(TRAIN_WORDS, "train") | {word: "test" if "test" in word else "val" for word in TEST_WORDS}
_SPLIT_TITLE = re.compile(r"(data[ _]?)?(split|subset|set|part(ition)?|phase|usage)([ _]?name)?")
_LABEL_TITLE = re.compile(r"(label|class|category|target)([ _]?name)?|name")
_SPLIT_REMEDY = "List image paths under the lines `train` and `test`, as `path,split`, or in train.txt and test.txt."


def seeded_split(images: ImageSet, test_fraction: float, seed: int) -> ImageSet:
    """Hold out a fraction of each class. A class with two or more images is on both sides, and equal files on one.

    Images are ranked by a hash of seed and name, so the split is the same on any system and with any library.
    """
    if not 0 < test_fraction < 1:
        raise RapfError(f"The test fraction cannot be {test_fraction}. Give a number between 0 and 1, such as 0.2.")
    keys, first = defaultdict(list), first_of_same_bytes(images.train)
    for item in images.train:
        if first[item.key] == item.key:
            keys[item.label].append(item.key)
    held_out = set()
    for members in keys.values():
        members.sort(key=lambda key: hashlib.sha256(f"{seed}/{key}".encode()).digest())
        held_out.update(members[: min(max(round(test_fraction * len(members)), 1), len(members) - 1)])
    return replace(
        images,
        train=[item for item in images.train if first[item.key] not in held_out],
        test=[item for item in images.train if first[item.key] in held_out],
        split=f"{test_fraction:.0%} of each class held out, seed {seed}",
    )


def file_split(images: ImageSet, *paths: Path) -> ImageSet:
    """Divide the images into training and test as the files say."""
    by_key: dict[str, Item] = {item.key: item for item in [*images.train, *images.test]}
    if len(by_key) < len(images.train) + len(images.test):
        raise RapfError(
            "The training and test folders share file names, so a split file's paths are ambiguous. "
            "Leave out --split-file, or use it on the unsplit dataset."
        )
    listed = defaultdict(list)
    # Files such as train.csv and test.csv are each one side, whatever their columns say.
    named = [_side_in_name(path) for path in paths]
    by_name = all(named) and {"train"} < set(named)
    for path, named_side in zip(paths, named, strict=True):
        for side, image in _read_split_file(path, by_key):
            listed[named_side if by_name else side].append(_image_key(image, by_key))
    train, test, split = listed["train"], listed["test"] or listed["val"], f"The split in {some(paths)}"
    if not (train and test):
        raise RapfError(f"{split} does not list both training and test images. {_SPLIT_REMEDY}")
    if repeated := [key for key, times in Counter(train + test).items() if times > 1]:
        raise RapfError(f"{split} lists {some(repeated)} more than once. List each image once.")
    if absent := [key for key in train + test if key not in by_key]:
        raise RapfError(
            f"{split} lists images that the dataset lacks: {some(absent)}. "
            "Its paths must read <class folder>/<file>. Check that the dataset is complete."
        )
    if unlisted := sorted(by_key.keys() - {*train, *test}):
        log.warning(
            "These images are listed neither for training nor for testing, and are left out: %s.", some(unlisted)
        )
    train_items, test_items = ([by_key[key] for key in sorted(keys)] for keys in (train, test))
    names = " and ".join(sorted(canonical(path.name) for path in paths))
    split = f"the files {names}" if len(paths) > 1 else f"the file {names}"
    return replace(images, train=train_items, test=test_items, split=split)


def _image_key(path: str, keys: Container[str]) -> str:
    """Drop the folders above the class's, which depend on where the writer kept the images."""
    parts = path.replace("\\", "/").split("/")
    return next((key for start in range(len(parts)) if (key := "/".join(parts[start:])) in keys), path)


def _read_split_file(path: Path, keys: Container[str]) -> list[tuple[str, str]]:
    """Return (side, image) pairs. Until a heading comes, the file's name gives the side, as train_list.txt does."""
    limits.TEXT_FILE.check_file(path)
    text = composed(read_text(path, "split file"))
    if re.match(r'\s*[{[]\s*\[?\s*"', text):
        return _from_json(text, path)
    text = re.sub(r"(?m)(\.\w{3,4}) +\d+ *(?=\r?$)", r"\1", text)  # `cat/1.jpg 3`: the folder gives the label
    table = parse_table(text, path, lambda cell: cell.lower() in _SIDES or _image_key(cell, keys) in keys)
    heading, listed, stray, ignored = "", list[tuple[str, str]](), [], set[int]()
    named = _side_in_name(path)
    for cells in table.values():
        images, line = [cell for cell in cells if is_image(cell)], ", ".join(cells)
        sides = [_SIDES[cell.lower()] for n, cell in enumerate(cells) if cell.lower() in _SIDES and n not in ignored]
        if (word := line.lower().strip("[]#: ")) in _SIDES:
            heading = _SIDES[word]
        elif line.startswith("#") and "/" not in line.partition(" ")[0]:
            continue
        elif len(images) == 1 and len(sides) <= 1:
            if not (side := sides[0] if sides else heading or named):
                raise RapfError(f"{path} has '{brief(line)}' under no heading and with no split. {_SPLIT_REMEDY}")
            listed.append((side, images[0]))
        elif images or (heading and not re.search(r"[/\\]", line)):  # it may be a heading, of a part that is neither
            raise RapfError(f"The line '{brief(line)}' of {path} is neither a heading nor one image. {_SPLIT_REMEDY}")
        else:
            stray.append(line)
            if not listed:  # the columns' titles: a class may be called `train`, so a label never gives the side
                splits = {n for n, title in enumerate(cells) if _SPLIT_TITLE.fullmatch(title.lower())}
                labels = {n for n, title in enumerate(cells) if _LABEL_TITLE.fullmatch(title.lower())}
                ignored = set(range(len(cells))) - splits if splits else labels
    if stray and not listed:
        raise RapfError(
            f"{path} names no image: {some(stray, 2)}. Give each as <class folder>/<file>, with its ending."
        )
    if stray:
        log.info("These lines of %s name no image and are passed over: %s.", path, some(stray))
    return listed


def _side_in_name(path: Path) -> str:
    """Return the one side that the file's name gives, if any. Whole words go first, as in retrieval_train.txt."""
    words = re.sub("train ?val", "train", " ".join(words_in(path.stem)))
    found = _SIDES.keys() & words.split() or re.findall("|".join(_SIDES), words)
    sides = {_SIDES[word] for word in found}
    return sides.pop() if len(sides) == 1 else ""


def _from_json(text: str, path: Path) -> list[tuple[str, str]]:
    """Read a list for each side, of paths or of CoOp's [path, label, name]."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RapfError(f"The split file {path} is not JSON: {reason(error)}. {_SPLIT_REMEDY}") from error
    content = content if isinstance(content, dict) else {_side_in_name(path): content}
    lists = {key: entries for key, entries in content.items() if key.lower() in _SIDES}
    if not lists or not all(isinstance(entries, list) for entries in lists.values()):
        raise RapfError(f"The split file {path} does not hold a list under `train` or `test`. {_SPLIT_REMEDY}")
    log.info("Only the paths in %s are read. The folders give the classes, and --class-file their names.", path)
    pairs = [(_SIDES[key.lower()], entry) for key, entries in lists.items() for entry in entries]
    return [(side, composed(str(entry[0] if entry and isinstance(entry, list) else entry))) for side, entry in pairs]


def read_table(path: Path) -> ImageSet:
    """List the images of a table of `path,label`. Lines above the first image are its title and heading."""

    def names_image(cell: str) -> bool:
        return is_image(cell) or os.path.isfile(_locate(cell, path))  # noqa: PTH113 (is_file raises on a long name)

    if path.suffix.lower() in WORKBOOK_ENDINGS:
        raise RapfError(f"{path} is a workbook. Save its sheet as CSV. {_TABLE_REMEDY}")
    limits.TEXT_FILE.check_file(path)
    table = parse_table(read_text(path, "table"), path, names_image)
    rows = {line: cells for line, cells in table.items() if len(cells) > 1}
    if not (first := next((line for line, cells in rows.items() if any(map(names_image, cells))), 0)):
        raise RapfError(f"The table {path} has no line with both an image and a label. {_TABLE_REMEDY}")
    named = [column for column, cell in enumerate(table[first]) if names_image(cell)]
    paths = max(named, key=lambda column: _locate(table[first][column], path).exists())  # not a column of bare names
    top = max((line for line, cells in rows.items() if line < first and any(cells[paths : paths + 1])), default=0)
    heading = table.get(top, [])
    body = {line: cells for line, cells in table.items() if line > (top or first - 1) and cells != heading}
    labels = _label_column(heading, max(map(len, body.values())), paths, path)
    for line, cells in body.items():
        if not (max(paths, labels) < len(cells) <= len(heading or cells) and cells[paths] and cells[labels]):
            raise RapfError(
                f"Line {line} of {path} is not one path and one label: {some(map(repr, cells))}. "
                "Complete it or remove it, and put quotes round any cell that has a comma."
            )
    if unread := [title for column, title in enumerate(heading) if title and column not in (paths, labels)]:
        log.warning("Every line of %s is used, and these columns are not read: %s.", path, some(unread))
    names = {line: whole_number(cells[labels]) for line, cells in body.items()}
    _warn_of_typos(names, path)
    return labelled_images(((_locate(cells[paths], path), names[line]) for line, cells in body.items()), str(path))


def _warn_of_typos(labels: dict[int, str], table: Path) -> None:
    """Labels are taken as they are written, since `A` and `a` may be two classes. More often one is a typo."""
    spellings: dict[str, str] = {}
    suspects: dict[str, str] = {}
    for line, label in labels.items():
        bare = re.sub(r"[\s\0]|\.$", "", normalize("NFKC", label).casefold())
        first = spellings.setdefault(bare, label)
        if normalize("NFC", first) != normalize("NFC", label):
            suspects.setdefault(label, f"{label!r} on line {line} is much like {first!r}")
        elif _NO_VALUE.fullmatch(label):
            suspects.setdefault(label, f"{label!r} on line {line} may mean that the label is missing")
    if suspects:
        log.warning("In %s, %s. Each counts as a class of its own.", table, some(suspects.values(), 3))


def _label_column(heading: list[str], width: int, paths: int, table: Path) -> int:
    titled = [column for column, title in enumerate(heading) if _LABEL_HEADING.fullmatch(title)]
    exact = [column for column in titled if heading[column].lower() == "label"]
    others = [column for column in range(width) if column != paths]
    if len(found := exact or titled or others) != 1:
        raise RapfError(
            f"The table {table} is ambiguous: {len(found)} columns may hold the labels. Head one of them `label`, "
            "and put quotes round any cell that has a comma."
        )
    return found[0]


def _locate(cell: str, table: Path) -> Path:
    """A table that was made on Windows has backslashes."""
    path = table.absolute().parent / os.path.expanduser(cell)  # noqa: PTH111
    return path if os.path.exists(path) else Path(str(path).replace("\\", "/"))  # noqa: PTH110
