"""Which classes of a folder or a cache are ones that a model knows."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from rapf.classifier.model import KnownClass
from rapf.files import fingerprint


def identify(ids: Sequence[str], names: Sequence[str], imported: str | None = None) -> tuple[KnownClass, ...]:
    """Give a source's classes ids that mean the same in any other source. `imported` is an imported cache's hash.

    A folder's name is such an id. A mere number is not, so the class's name stands in. A name that repeats
    holds only for sources with the same list of names, and an imported class with no name only for its own cache.
    """
    if imported is not None and all(re.fullmatch(r"-?\d+(\.0*)?", name) for name in names):
        ids = [f"{imported[:16]}/{position}" for position in range(len(names))]
    elif imported is not None or all(class_id.isdecimal() for class_id in ids):
        times, scope = Counter(names), fingerprint(list(names))[:16]
        ids = [name if times[name] == 1 else f"{scope}/{position}" for position, name in enumerate(names)]
    return tuple(KnownClass(class_id, name, name) for class_id, name in zip(ids, names, strict=True))


def match(known: Sequence[KnownClass], given: Sequence[KnownClass]) -> list[KnownClass]:
    """Return the known class that each given one is, or else the given one with a label that is not taken.

    Classes match by id. A class whose id is just its name also matches the only class of that name.
    """
    by_id, given_ids = {c.id: c for c in known}, {c.id for c in given}
    known_times, given_times = Counter(c.name for c in known), Counter(c.name for c in given)
    by_name = {c.name: c for c in known if known_times[c.name] == given_times[c.name] == 1 and c.id not in given_ids}
    labels, reserved = {c.label for c in known}, {c.name for c in given}
    matched = []
    for new in given:
        namesake = by_name.get(new.name)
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


def look_alikes(known: Sequence[KnownClass], added: Sequence[KnownClass]) -> list[tuple[str, str]]:
    """Return the (added, known) labels of separate classes whose names differ at most in case and punctuation."""

    def key(name: str) -> str:
        return re.sub(r"[\s_-]+", "", name).casefold()

    first = {key(c.name): c.label for c in reversed(known)}
    return [(c.label, first[key(c.name)]) for c in added if key(c.name) in first]
