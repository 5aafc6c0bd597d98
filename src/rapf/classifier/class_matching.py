"""Which classes of a folder or a cache are ones that a model knows."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from rapf.cache import limits
from rapf.classifier.model import KnownClass
from rapf.errors import RapfError, some
from rapf.files import fingerprint
from rapf.terminal import log

_HOW_MATCHED = "To be one class, they need the same folder name or, if imported, the same entry in `names`."


def identify(
    ids: Sequence[str], names: Sequence[str], imported: str | None = None, *, folders: bool = False
) -> tuple[KnownClass, ...]:
    """Give a source's classes ids that mean the same in any other source. `imported` is an imported cache's hash.

    A folder's name is such an id, even in digits; `folders` says that the ids are a user's folders. A mere number is
    not, so the class's name stands in. A name that repeats holds only for sources with the same list of names, and an
    imported class with no name only for its own cache.
    """
    if imported is not None and _only_number(ids, names):
        ids = [f"{imported[:16]}/{position}" for position in range(len(names))]
    elif imported is not None or (not folders and all(class_id.isdecimal() for class_id in ids)):
        times, scope = Counter(names), fingerprint(list(names))[:16]
        ids = [name if times[name] == 1 else f"{scope}/{position}" for position, name in enumerate(names)]
    return tuple(KnownClass(class_id, name, name) for class_id, name in zip(ids, names, strict=True))


def _only_number(ids: Sequence[str], names: Sequence[str]) -> bool:
    """Say whether names just repeat the numeric labels, or count from 0 or 1. Others, such as years, are real."""
    if not all(re.fullmatch(r"-?\d+(\.0*)?", name) for name in names):
        return False
    numbers = [name.partition(".")[0] for name in names]
    counts = ({str(start + n) for n in range(len(names))} for start in (0, 1))
    return numbers == list(ids) or set(numbers) in counts


def match(known: Sequence[KnownClass], given: Sequence[KnownClass]) -> list[KnownClass]:
    """Return the known class that each given one is, or else the given one with a label that is not taken.

    Classes match by id. A class whose id is just its name also matches the only class of that name.
    A known id that class files have named in two ways is refused.
    """
    by_id, given_ids = {c.id: c for c in known}, {c.id for c in given}
    known_times, given_times = Counter(c.name for c in known), Counter(c.name for c in given)
    by_name = {c.name: c for c in known if known_times[c.name] == given_times[c.name] == 1 and c.id not in given_ids}
    _check_names([(by_id[new.id], new) for new in given if new.id in by_id])
    labels, reserved = {c.label for c in known}, {c.name for c in given}
    matched = []
    for new in given:
        namesake = by_name.get(new.name) if new.id == new.name or "/" not in new.id else None  # not if nameless
        if new.id in by_id:
            matched.append(by_id[new.id])
        elif namesake is not None and new.name in (new.id, namesake.id):
            matched.append(namesake)
        else:
            label, number = new.name, 1
            while label in labels or (number > 1 and label in reserved):
                label = f"{new.name} ({(number := number + 1)})"
            labels.add(label)
            matched.append(replace(new, label=label))
    return matched


def _check_names(pairs: list[tuple[KnownClass, KnownClass]]) -> None:
    named = [(old, new) for old, new in pairs if old.id not in (old.name, new.name) and not old.renamed]
    if renamed := [f"{a.id} was '{a.name}' and is now '{b.name}'" for a, b in named if _key(a.name) != _key(b.name)]:
        raise RapfError(
            f"The model knows these folders as other classes: {some(renamed, 3)}. Nothing was changed. "
            "Give a new class a folder name of its own, and a known class the name that it had."
        )


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def warn_of_additions(known: Sequence[KnownClass], added: Sequence[KnownClass]) -> None:
    """Refuse too many classes, and warn of separate ones whose names differ at most in case and punctuation."""
    limits.CLASSES.check(len(known) + len(added), "With these, the model")
    first = {_key(c.name): c.label for c in reversed(known)}
    for c in added:
        if other := first.get(_key(c.name)):
            log.warning("%s is added as a class of its own, beside %s. %s", c.label, other, _HOW_MATCHED)
