"""The one exception that users are meant to see. Any other is a fault in code, and keeps its traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_FAULT = "The fault arose in "


class RapfError(Exception):
    """A fault that the user can put right. Its message gives the cause, then the remedy."""


@contextmanager
def faults_of(code: str) -> Iterator[None]:
    """Mark what a method's code raises, lest it be taken for a full disk or a lost connection."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, RapfError):
            error.add_note(f"{_FAULT}{code}.")
        raise


def is_methods_fault(error: BaseException) -> bool:
    return any(note.startswith(_FAULT) for note in getattr(error, "__notes__", ()))


def missing_extra(feature: str, extra: str) -> RapfError:
    """Return the error for a feature whose optional libraries are not installed."""
    return RapfError(f"{feature} needs the `{extra}` extra. In rapf's source folder, run: pip install '.[{extra}]'")


def some(items: Iterable[object], most: int = 5) -> str:
    """List the first few items for a message, and count the rest."""
    shown = [str(item) for item in items]
    rest = f" and {len(shown) - most:,} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


def nearest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the choice most like a misspelt word, or nothing if none is like it."""
    by_spelling = {choice.lower(): choice for choice in choices}
    found = difflib.get_close_matches(word.lower(), by_spelling, n=1)
    return f" Did you mean '{by_spelling[found[0]]}'?" if found else ""


def reason(error: BaseException) -> str:
    """Quote another library's error in one short line."""
    text = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    return text if len(text) <= 240 else f"{text[:240]}..."
