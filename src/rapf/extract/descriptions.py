"""Sentences about each class, from the JSON that CuPL and its successors publish: a name to a list of sentences."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rapf.cache import limits
from rapf.errors import RapfError, brief, nearest, reason, some
from rapf.extract.options import GivenDescriptions
from rapf.files import canonical, composed, read_text, user_path
from rapf.terminal import log

Entry = tuple[str, object]  # a key, and what it maps to

_FORM = 'Write it as {"heron": ["A heron has long legs.", ...], "gull": [...]}.'
_CODE_BEFORE_NAME = re.compile(r"^(n\d{8}[._ -]|\d+\.)(?=\D)")  # n02085620-Chihuahua, 001.Albatross


class Descriptions(NamedTuple):
    source: str  # the file's name
    sentences: tuple[tuple[str, ...], ...]  # [classes], one or more for each


class _Object(tuple[Entry, ...]):
    """A JSON object with every entry. A dict would silently keep only the last of a repeated key."""


def read_descriptions(given: GivenDescriptions, ids: Sequence[str], names: Sequence[str]) -> Descriptions:
    """Return each class's sentences. A file may describe other classes too, but must describe all of these."""
    entries: Sequence[Entry]
    if isinstance(given, Mapping):
        source, what, entries = "a mapping", "The mapping of descriptions", list(given.items())
    else:
        path = user_path(given)
        source, what, entries = canonical(path.name), f"The descriptions file {path}", _read_entries(path)
    matches = _matches([(composed(str(key)), value) for key, value in entries], ids, names)
    sentences = tuple(_sentences(found, name, what) for found, name in zip(matches, names, strict=True))
    used = {key for found in matches for key, _ in found}
    spare = [str(key) for key, _ in entries if composed(str(key)) not in used]
    if lacking := [name for name, its in zip(names, sentences, strict=True) if not its]:
        raise RapfError(
            f"{what} has no sentence for {len(lacking):,} of the {len(names):,} classes: {some(lacking)}."
            f"{nearest(lacking[0], spare)} List sentences under each class's name or folder."
        )
    counts = list(map(len, sentences))
    more = f" It also has {len(spare):,} other classes: {some(spare, 3)}." if spare else ""
    log.info("Descriptions from %s: %s to %s a class.%s", source, f"{min(counts):,}", f"{max(counts):,}", more)
    return Descriptions(source, sentences)


def _read_entries(path: Path) -> _Object:
    limits.TEXT_FILE.check_file(path)
    try:
        content = json.loads(read_text(path, "descriptions file"), object_pairs_hook=_Object, strict=False)
    except (ValueError, RecursionError) as error:
        raise RapfError(f"The descriptions file {path} is not JSON: {reason(error)}. {_FORM}") from error
    if not isinstance(content, _Object):
        raise RapfError(f"The descriptions file {path} does not map class names to sentences. {_FORM}")
    return content


def _matches(entries: list[Entry], ids: Sequence[str], names: Sequence[str]) -> list[list[Entry]]:
    """Return the entries for each class: those of its name or folder, or else of either in another spelling.

    Classes may share a name, and then their folders come first. One class's exact key never serves another.
    """
    times, known = Counter(names), {*names, *ids}
    exact: dict[str, list[Entry]] = defaultdict(list)
    loose: dict[str, list[Entry]] = defaultdict(list)
    for key, value in entries:
        exact[key].append((key, value))
        if key not in known and _spelling(key):
            loose[_spelling(key)].append((key, value))
    matches = []
    for class_id, name in zip(ids, names, strict=True):
        keys = [name] if class_id in times else [name, class_id] if times[name] == 1 else [class_id, name]
        candidates = [*(exact[key] for key in keys), *(loose[_spelling(key)] for key in keys)]
        matches.append(next(filter(None, candidates), []))
    return matches


def _spelling(name: str) -> str:
    """Lawn_mower, lawn-mower and lawnmower are alike. C and C++ are not."""
    return re.sub(r"[\s_\-'\u2019.,/()]", "", _CODE_BEFORE_NAME.sub("", name.strip()).casefold())


def _sentences(entries: list[Entry], name: str, what: str) -> tuple[str, ...]:
    if not entries:
        return ()
    (key, value), *others = entries
    if any(other != value for _, other in others):
        raise RapfError(
            f"{what} has several lists for the class '{name}', under {some(repr(key) for key, _ in entries)}. "
            "Join them. If two classes share the name, list each under its folder."
        )
    sentences = [value] if isinstance(value, str) else value
    if not (isinstance(sentences, Sequence) and all(isinstance(each, str) for each in sentences)):
        raise RapfError(f"{what} has something other than a list of sentences under '{brief(key)}'. {_FORM}")
    return tuple(" ".join(composed(sentence).split()) for sentence in sentences if sentence.strip())
