"""Which stored array is which, going by the names that people give them."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from rapf.errors import RapfError, some
from rapf.extract.imports.stored import CLASS_FILE_ENDINGS, ENDINGS, StoredArray, class_file_entry, entries, parts_entry
from rapf.terminal import log

ROLES = "train_x", "train_y", "test_x", "test_y", "x", "y", "text", "names"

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
    "x": f"{_X}|0",
    "y": f"{_Y}|1",
}
_TIP_ADAPTER = re.compile(r"(keys|values)_(\d+shots)")  # its keys are width x rows, and its values one-hot


def is_tip_adapter(entry: StoredArray) -> bool:
    return _TIP_ADAPTER.fullmatch(entry.name) is not None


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
    # People save `classes` beside `class_to_idx`, and the mapping says more.
    if len(claims["names"]) > 1:
        claims["names"] = [entry for entry in claims["names"] if entry.shape[1:] == (2,)] or claims["names"]
    for role, claim in wanted.items():
        if len(claims[claim]) > 1 and not (role in ("text", "names") and _are_copies(claims[claim])):
            rivals = [entry.name for entry in claims[claim]]
            raise RapfError(f"In {source}, {some(rivals)} could each be {role}. Choose with --key {role}={rivals[0]}.")
    found = {role: claims[claim][0] for role, claim in wanted.items()}
    if renamed := [f"{entry.name} as {role}" for role, entry in found.items() if entry.name != role]:
        log.info("Reading %s.", ", ".join(renamed))
    if unused := [entry.name for entry in stored if entry not in found.values()]:
        log.info("These arrays are not used: %s.", some(unused))
    return found


def _are_copies(rivals: list[StoredArray]) -> bool:
    """Each split's file may hold the same text features and names."""
    return all(entry.shape == rivals[0].shape and np.array_equal(entry.array, rivals[0].array) for entry in rivals)


def _list(source: Path, keys: Mapping[str, str]) -> list[StoredArray]:
    if not source.exists():
        raise RapfError(f"There is no file or folder at {source}. Check the path.")
    shots = _TIP_ADAPTER.fullmatch(source.stem)
    if source.is_file() and not shots:
        return entries(source)
    folder = source.parent if shots else source
    files = sorted(file for pattern in ("[!.]*", "[!.]*/[!.]*") for file in folder.glob(pattern))
    found, unread = [], []
    for file in files:
        name = file.relative_to(folder).with_suffix("").as_posix()
        if file.parent != folder and not re.fullmatch("|".join(_SPLITS.values()), file.parent.name.lower()):
            continue
        if shots and (its := _TIP_ADAPTER.fullmatch(name)) and its[2] != shots[2]:
            continue
        if not file.is_file():  # text_emb/ is no array of ours: clip-retrieval has a caption there for each image
            found += (
                parts_entry(file, name) if (_role(name) or "").endswith(("x", "y")) or name in keys.values() else []
            )
            continue
        if file.suffix.lower() in CLASS_FILE_ENDINGS and _is_names(name, keys):
            found.append(class_file_entry(file, name))
        elif file.suffix.lower() not in ENDINGS:
            unread.append(file.relative_to(folder))
        else:
            try:
                inner = entries(file, name)
                found += [replace(inner[0], name=name)] if len(inner) == 1 and _role(name) else inner
            except RapfError:
                if _role(name) or _role(f"{name}/x") != "x" or name in keys.values():
                    raise
                log.warning("%s holds no arrays that can be read, and is passed over.", file)  # a checkpoint, say
    if unread:
        log.info("These files are not of a kind that holds arrays, and are passed over: %s.", some(unread))
    if len(counts := sorted({entry.name for entry in found if is_tip_adapter(entry) and "keys" in entry.name})) > 1:
        raise RapfError(
            f"{folder} holds several numbers of shots: {some(counts)}. Give one file, such as {folder / counts[0]}.pt."
        )
    return found


def _is_names(name: str, keys: Mapping[str, str]) -> bool:
    """--key may choose this file for the names, or for another role, or choose another file."""
    return keys["names"] == name if "names" in keys else _role(name) == "names" and name not in keys.values()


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
