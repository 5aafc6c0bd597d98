"""Which stored array is which, and how its shape and labels are meant. What has two readings is refused."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rapf.cache import limits
from rapf.cache.embeddings import Backbone, Embeddings, Floats, Integers, check_finite
from rapf.cache.extras import Extra
from rapf.errors import RapfError, some
from rapf.extract.imports.extras import EXTRA_ROLES, read_stack, with_row_extras
from rapf.extract.imports.stored import READERS, StoredArray, as_text, entries
from rapf.extract.text_tables import read_class_file
from rapf.terminal import log

Labels = NDArray[Any]  # [rows], whole numbers or strings

ROLES = "train_x", "train_y", "test_x", "test_y", "x", "y", "text", "names", *EXTRA_ROLES

_VECTORS = r"(f|feats?|features?|embs?|embeds?|embeddings?|vectors?)"
_X = rf"(all|clip)?(images?|imgs?|visual)?{_VECTORS}|x|data|images?|imgs?"
_Y = r"(all|class)?(y|l|lbls?|labels?|targets?|labelids?)|classids?"
_SPLITS = {"train": "train(ing)?|trn?", "test": "test(ing)?|te|tst", "val": "val(id(ation)?)?|eval|dev"}
_PATTERNS = {
    f"{split}_{kind}": rf"({words})(set)?({pattern}|{position})|({pattern})({words})"
    for split, words in _SPLITS.items()
    for kind, pattern, position in (("x", _X, 0), ("y", _Y, 1))  # the place in a pair (features, labels)
} | {
    "text": rf"(clip|class)?(text|txt|prompt){_VECTORS}?|class{_VECTORS}|(text|clip|zeroshot)(weights|classifier)",
    "names": r"(class|label|target|category)?names|classes|categories|(class|label)(to|2)idx?|idx?(to|2)(class|label)",
    "train_views": rf"({_SPLITS['train']})?views",
    "train_layers": rf"({_SPLITS['train']})layers",
    "test_layers": rf"({_SPLITS['test']})layers",
    "layers": "layers|layernames",
    "prompts": "prompts",
    "x": f"{_X}|0",
    "y": f"{_Y}|1",
}
_TIP_ADAPTER = re.compile(r"(keys|values)_(\d+shots)")  # its keys are width x rows, and its values one-hot
_SHARED = "text", "names", "prompts", "layers"
_CLASS_FILE_ENDINGS = ".txt", ".csv", ".tsv"


def find_arrays(source: Path, keys: Mapping[str, str]) -> dict[str, StoredArray]:
    """Return the source's arrays by role. `keys` names the array for any role, in place of the usual names."""
    stored = _list(source, keys)
    holds = f"it holds {some(dict.fromkeys(entry.name for entry in stored), 12) or 'no arrays'}"
    claims = defaultdict(list)
    for entry in stored:
        if entry.name not in keys.values() and (role := _role(entry.name)):
            claims[role].append(entry)
    for role, name in keys.items():
        if role not in ROLES:
            raise RapfError(f"There is no role '{role}' for --key. Choose from: {', '.join(ROLES)}.")
        claims[role] = [entry for entry in stored if entry.name == name]
        if not claims[role]:
            raise RapfError(f"{source} has no array called {name}; {holds}. Give --key one of those.")
    test = "test" if "test_y" in claims or not {"val_x", "val_y"} <= claims.keys() or "test_x" in keys else "val"
    wanted = {"train_x": "train_x", "train_y": "train_y", "test_x": f"{test}_x", "test_y": f"{test}_y"}
    if not claims.keys() & set(wanted.values()) and claims.keys() & {"x", "y"}:
        wanted = {"x": "x", "y": "y"}
    if missing := [role for role, claim in wanted.items() if claim not in claims]:
        raise RapfError(
            f"{source} lacks {some(missing)}; {holds}. Say which array is which, as in --key {missing[0]}=NAME. "
            "If they lie in several files, give the folder."
        )
    wanted |= {role: role for role in ("text", "names") if role in claims}
    wanted |= {role: role for role in _extras_among(claims, keys)}
    # People save `classes` beside `class_to_idx`, and the mapping says more.
    if len(claims["names"]) > 1:
        claims["names"] = [entry for entry in claims["names"] if entry.array.shape[1:] == (2,)] or claims["names"]
    for role, claim in wanted.items():
        first, *others = claims[claim]
        # Each split's file may hold the same text features and names.
        if any(role not in _SHARED or not np.array_equal(other.array, first.array) for other in others):
            rivals = some(entry.name for entry in claims[claim])
            raise RapfError(f"In {source}, {rivals} could each be {role}. Choose with --key {role}={first.name}.")
    found = {role: claims[claim][0] for role, claim in wanted.items()}
    if renamed := [f"{entry.name} as {role}" for role, entry in found.items() if entry.name != role]:
        log.info("Reading %s.", ", ".join(renamed))
    if unused := [entry.name for entry in stored if entry not in found.values()]:
        log.info("These arrays are not used: %s.", some(unused))
    return found


def _extras_among(claims: Mapping[str, list[StoredArray]], keys: Mapping[str, str]) -> list[str]:
    """An array that only has such a name, as the prompts' own words do, is passed over unless `keys` names it."""

    def is_stack(role: str) -> bool:
        return role != "layers" and any(e.array.ndim == 3 and e.array.dtype.kind == "f" for e in claims[role])

    roles = [role for role in EXTRA_ROLES if role in keys or (role in claims and is_stack(role))]
    return [*roles, "layers"] if "train_layers" in roles and "layers" in claims else roles


def _list(source: Path, keys: Mapping[str, str]) -> list[StoredArray]:
    """List the arrays of a file, or of a folder and its splits' subfolders. A file's name counts as an array's."""
    if not source.exists():
        raise RapfError(f"There is no file or folder at {source}. Check the path.")
    shots = _TIP_ADAPTER.fullmatch(source.stem)  # one of its files stands for the folder, with that number of shots
    if source.is_file() and not shots:
        return entries(source)
    folder, found, unread = source.parent if shots else source, [], []
    splits = [path for path in folder.iterdir() if re.fullmatch("|".join(_SPLITS.values()), path.name.lower())]
    for file in sorted(file for parent in (folder, *splits) for file in parent.glob("[!.]*")):
        name = file.relative_to(folder).with_suffix("").as_posix()
        role = next((role for role in keys if keys[role] == name), _role(name))
        if shots and (its := _TIP_ADAPTER.fullmatch(name)) and its[2] != shots[2]:
            continue
        if file.is_dir():  # clip-retrieval's text_emb/ has a caption for each image, so it is not the text
            if role not in ("text", "names") and (parts := _numbered_parts(file)):
                found.append(StoredArray(name, file, partial(_join_parts, parts)))
        elif file.suffix.lower() in _CLASS_FILE_ENDINGS and role == "names":
            found.append(StoredArray(name, file, partial(_names_in, file)))
        elif file.suffix.lower() not in READERS:
            unread.append(file.relative_to(folder))
        else:
            try:
                inner = entries(file, name)
                found += [replace(inner[0], name=name)] if len(inner) == 1 and role else inner
            except RapfError:
                if role or _role(f"{name}/x") != "x":  # its name gives a role or a split, so it is needed
                    raise
                log.warning("%s holds no arrays that can be read, and is passed over.", file)  # a checkpoint, say
    if unread:
        log.info("These files are not of a kind that holds arrays, and are passed over: %s.", some(unread))
    return found


def _numbered_parts(folder: Path) -> list[Path]:
    """Return NAME/NAME_0.npy, NAME_1.npy and so on."""
    parts = [file for file in folder.glob("*.npy") if re.fullmatch(rf"{re.escape(folder.name)}_\d+", file.stem)]
    return sorted(parts, key=lambda file: int(file.stem.rpartition("_")[2]))


def _join_parts(parts: list[Path]) -> NDArray[Any]:
    return np.concatenate([entries(file)[0].array for file in parts])


def _names_in(class_file: Path) -> list[str]:
    return list(read_class_file(class_file, set()).names)


def _role(name: str) -> str | None:
    """Try the whole name, and then without its first words, which may be a file's, a model's or a dataset's."""
    if shots := _TIP_ADAPTER.fullmatch(name):
        return "train_x" if shots[1] == "keys" else "train_y"
    parts = name.lower().split("/")
    words = re.findall(r"[a-z0-9]+", name.lower())
    sides = {split for split, pattern in _SPLITS.items() for word in words if re.fullmatch(pattern, word)}
    if len(parts) > 1 and len(sides) == 1 and (role := _role(parts[-1])) in ("x", "y"):
        return f"{sides.pop()}_{role}"  # train_features.npz may hold features and labels
    tails = [words[start:] for start in range(len(words))]
    for tail in tails:
        for role, pattern in _PATTERNS.items():
            # A part of a name is enough only with a split in it: file_names are not class names.
            is_whole = tail in (words, re.findall(r"[a-z0-9]+", parts[-1]))
            if (is_whole or "_" in role) and re.fullmatch(pattern, "".join(tail)):
                return role
    return None


def read_splits(arrays: dict[str, StoredArray]) -> list[Embeddings]:
    """Return the training and test rows, or the one set of `x` and `y`, with classes numbered from 0."""
    prefixes = [""] if "x" in arrays else ["train_", "test_"]
    labels = [_read_labels(arrays[f"{prefix}y"]) for prefix in prefixes]
    limits.CLASSES.check(len(np.unique(labels[0])), "The list of labels")
    names, numbers = _read_names(arrays["names"], labels[0]) if "names" in arrays else ([], [])
    labels = _same_kind(labels, names)
    features = _read_features([arrays[f"{prefix}x"] for prefix in prefixes], list(map(len, labels)))
    values = np.unique(np.concatenate(labels))
    text, prompts = _read_text_and_prompts(arrays, len(names or values), features[0].shape[1])
    if untrained := np.setdiff1d(values, labels[0]).tolist():
        raise RapfError(
            f"These classes have no training rows: {some(untrained)}. "
            "Check that both splits are labelled in one way; then add rows, or remove the classes."
        )

    count = len(names) or (len(values) if text is None else len(text))  # of the classes that the file describes
    if values.dtype.kind == "U" and text is not None and not names:
        raise RapfError(
            "The labels are strings, so nothing says which row of the text features is which class's. "
            "Add an array `names` in the order of those rows."
        )
    if text is not None and len(text) != count:
        raise RapfError(
            f"The text features have the shape {text.shape}, but there are {count} classes by their names. "
            "Give one row a class."
        )
    # Each label's place among the names and the text features
    if values.dtype.kind == "U":
        places = _look_up(values, names or values.tolist())
    else:
        places = _look_up(values, numbers) if numbers else _by_number(values, count, list(map(len, labels)))
    kept = np.sort(places)
    ids = tuple(map(str, kept if values.dtype.kind == "U" and names else values[np.argsort(places)]))
    class_names = tuple(names[place] for place in kept) if names else ids
    if spoilt := [key for key, name in zip(ids, class_names, strict=True) if not name.strip() or "\ufffd" in name]:
        log.warning("These classes' names are empty, or are bytes that are not UTF-8: %s.", some(spoilt))
    if absent := np.setdiff1d(np.arange(count), kept).tolist():
        log.warning("These classes have no rows and are left out: %s.", some(names[c] if names else c for c in absent))
    if values.dtype.kind != "U" and values[-1] >= len(values):
        log.info("The labels %s become the classes 0 to %d, in that order.", some(values), len(values) - 1)
    number = np.searchsorted(kept, places).astype(np.int64)
    classes = ids, class_names, None if text is None else text[kept], Backbone("imported")
    extras = {"prompts": Extra.of(prompts[kept])} if prompts is not None and prompts.shape[1] > 1 else {}
    rows = zip(features, (number[np.searchsorted(values, y)] for y in labels), strict=True)
    return with_row_extras([Embeddings(x, y, *classes, extras) for x, y in rows], arrays)


def _read_labels(entry: StoredArray) -> Labels:
    """Return one label a row, from a vector, a column, or one-hot rows."""
    array = entry.array
    if array.ndim == 2 and min(array.shape) > 1 and array.dtype.kind in "fiub":
        if len(bad := np.flatnonzero((np.count_nonzero(array, axis=1) != 1) | (array.max(axis=1) != 1))):
            raise RapfError(
                f"{entry.name} has the shape {array.shape} but is not one-hot, in row {some(bad)} (counting from 0). "
                "Give one label a row."
            )
        return np.asarray(array.argmax(axis=1), np.int64)
    if not array.size or array.size != max(array.shape, default=0):
        raise RapfError(f"{entry.name} has the shape {array.shape}. Give one label a row.")
    array = array.reshape(-1)
    if array.dtype.kind in "SU":
        return np.char.decode(array, errors="replace") if array.dtype.kind == "S" else array
    if array.dtype.kind not in "fiub" or not (abs(array.astype(float)) < 2**53).all() or (array % 1).any():
        raise RapfError(f"{entry.name} must hold whole numbers or class names, and no missing values. Correct it.")
    if array.min() < 0:
        raise RapfError(
            f"{entry.name} holds the label {int(array.min())}, which often means no label. "
            "Remove such rows, or number the classes from 0."
        )
    return array.astype(np.int64)


def _read_names(entry: StoredArray, labels: Labels) -> tuple[list[str], list[int]]:
    """Return the class names, and the label of each if they came as a mapping."""
    if entry.file and entry.file.suffix.lower() in _CLASS_FILE_ENDINGS:
        known = set(filter(str.isdecimal, map(str, np.unique(labels))))
        names, keys, _ = read_class_file(entry.file, known)
        if not all(key.isdecimal() for key in keys):
            raise RapfError(f"Not every line of {entry.file} is `number<tab>name`, or a name alone. Write them so.")
        log.info("Names from %s: %s.", entry.file, some((f"'{name}'" for name in names), 3))
    elif (array := entry.array).shape[1:] == (2,) and all(str(label).isdecimal() for label in array[:, 0]):
        keys, names = array.T.tolist()
    elif array.size == max(array.shape) and array.dtype.kind in "SUiu":
        limits.CLASSES.check(array.size, entry.name)
        keys, names = [], [as_text(name) for name in array.flat]
    else:
        raise RapfError(f"{entry.name} holds {array.dtype} in the shape {array.shape}. Give one name a class.")
    if not keys:
        return list(names), []
    table = sorted(zip(map(int, keys), map(as_text, names), strict=True))
    return [name for _, name in table], [label for label, _ in table]


def _same_kind(labels: list[Labels], names: list[str]) -> list[Labels]:
    """Read labels such as '7' as numbers, unless they are the class names."""
    words = {str(word) for part in labels if part.dtype.kind == "U" for word in np.unique(part)}
    if all(word.isdecimal() and len(word) < 16 for word in words) and not (words and words <= set(names)):
        return [part.astype(np.int64) for part in labels]
    if any(part.dtype.kind != "U" for part in labels):
        raise RapfError("One split is labelled with names and the other with numbers. Label both in one way.")
    return labels


def _look_up(values: Labels, listed: list[Any]) -> Integers:
    rows = {key: row for row, key in enumerate(listed)}
    if repeated := {key for row, key in enumerate(listed) if rows[key] != row}:
        raise RapfError(
            f"The names repeat {some(sorted(repeated))}, so labels cannot be matched. List each class once."
        )
    if unknown := [value for value in values.tolist() if value not in rows]:
        raise RapfError(
            f"These labels are not among the names: {some(unknown)}. "
            "Give each row its class's name as it is listed, or its position in that list."
        )
    return np.array([rows[value] for value in values.tolist()])


def _by_number(values: Integers, count: int, split_rows: list[int]) -> Integers:
    """With as many labels as classes, they correspond in order. With gaps from 0 on, labels are positions."""
    if count == len(values):
        return np.arange(len(values))
    has_gaps = values[-1] >= len(values)
    if values[0] == 0 and has_gaps and values[-1] < count and count not in (*split_rows, sum(split_rows)):
        return values
    raise RapfError(
        f"There are {len(values):,} different labels, from {values[0]} to {values[-1]}, but names or text features "
        f"for {count:,} classes, so it is not clear which is whose. Keep one for each label, in the labels' order."
    )


def _read_features(stored: list[StoredArray], rows: list[int]) -> list[Floats]:
    """Return each split's [rows, width] features, from those or their transpose."""
    arrays = [_floats(entry, count) for entry, count in zip(stored, rows, strict=True)]
    if _TIP_ADAPTER.fullmatch(stored[0].name):
        arrays[0] = arrays[0].T
    any_transposed = any(len(array) != count for array, count in zip(arrays, rows, strict=True))
    features = []
    for entry, array, count in zip(stored, arrays, rows, strict=True):
        if array.ndim != 2:
            raise RapfError(
                f"{entry.name} has the shape {entry.array.shape}. Give a matrix with a row for each image: "
                "join batches into one, and pool over tokens, crops or positions."
            )
        if count not in array.shape:
            raise RapfError(
                f"{entry.name} has {len(array):,} rows, but there are {count:,} labels. Give one label a row."
            )
        if any_transposed and array.shape[1] == count:  # so a square lies as the other split does
            array = array.T
        limits.WIDTH.check(array.shape[1], entry.name)
        if array.size and len(zero := np.flatnonzero(~array.any(axis=1))):
            raise RapfError(
                f"{entry.name} is all zeros in row {some(zero)} (counting from 0), as if it was never filled in. "
                "Compute those rows again, or remove them."
            )
        features.append(array)
    return features


def _read_text_and_prompts(
    arrays: dict[str, StoredArray], classes: int, image_width: int
) -> tuple[Floats | None, Floats | None]:
    """Without text features of its own, a class has the mean of its prompts."""
    text, prompts = _read_text(arrays["text"], classes, image_width) if "text" in arrays else (None, None)
    if "prompts" in arrays:
        count, width = (None, None) if text is None else text.shape
        shape = f"[{count or classes} classes, prompts, {width or 'text width'}]"
        prompts = unit_rows(read_stack(arrays["prompts"], shape, count, width))
        if len(empty := np.flatnonzero(~prompts.any(axis=(1, 2)))):
            raise RapfError(
                f"The prompts of class {some(empty)} (counting from 0) are all zeros. Give each one or more."
            )
        text = unit_rows(prompts.mean(axis=1)) if text is None else text
    return text, prompts


def _read_text(entry: StoredArray, classes: int, image_width: int) -> tuple[Floats, Floats | None]:
    """Return [classes or more, text width] features. Several prompts a class are averaged, and returned too."""
    text, prompts = _floats(entry, classes), None
    if text.ndim == 3 and text.shape[:2].count(classes) == 1:
        prompts = np.moveaxis(text, text.shape.index(classes), 0)
        check_finite(prompts.reshape(classes, -1), "text features")
        log.info("The %d prompts of each class are averaged.", prompts.shape[1])
        prompts = unit_rows(prompts)
        text = unit_rows(prompts.mean(axis=1))
    if text.ndim != 2:
        raise RapfError(
            f"The text features have the shape {text.shape}, and there are {classes} classes. Give one row a class."
        )
    if len(text) != classes and (text.shape[1] == classes or len(text) == image_width != text.shape[1]):
        text = text.T
    limits.WIDTH.check(text.shape[1], entry.name)
    return text, prompts


def _floats(entry: StoredArray, rows: int) -> Floats:
    """Return float16 or float32, without the axes of length 1 that a batch of one, or pooling, leaves behind."""
    array = entry.array
    if array.dtype.kind not in "fiu":
        hint = " NumPy saves bfloat16 as raw bytes, so convert it to float32." if array.dtype.kind == "V" else ""
        raise RapfError(f"{entry.name} holds {array.dtype} values. Features must be real numbers.{hint}")
    if array.ndim > 2:
        array = array.squeeze()[None] if rows == 1 else array.squeeze()
    half = array.dtype.kind == "f" and array.dtype.itemsize == 2
    with np.errstate(over="ignore"):  # an overflow is refused later, with its row
        return array.astype(np.float16 if half else np.float32, copy=False)


def unit_rows(vectors: Floats) -> Floats:
    vectors = vectors.astype(np.float32)
    _, exponents = np.frexp(np.abs(vectors).max(axis=-1, keepdims=True))
    vectors = np.ldexp(vectors, -exponents)  # which is exact, and keeps the squares within float32's range
    unit: Floats = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30)
    return unit
