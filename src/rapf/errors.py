"""The one exception that users are meant to see. Any other is a fault in code, and keeps its traceback."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_FAULT = "The fault arose in "
_LONGEST_MESSAGE = 700
# In the words of CUDA and MPS, of torch's CPU allocator, of cuBLAS, cuDNN and cuSOLVER, and of C++
_NO_MEMORY = re.compile(
    r"out of memory|Invalid buffer size|DefaultCPUAllocator|can't allocate memory|not enough memory"
    r"|ALLOC(ATION)?_FAILED|bad_alloc"
)


class RapfError(Exception):
    """A fault that the user can put right. Its message gives the cause, then the remedy."""

    def __str__(self) -> str:
        """A value from a user's file may be of any length, so long quotations and long messages are cut."""
        message = re.sub(r"(?<= )'[^']+'", lambda quoted: brief(quoted[0], 200), super().__str__())
        return brief(message, _LONGEST_MESSAGE)


@contextmanager
def faults_of(code: str) -> Iterator[None]:
    """Mark what a method's code raises, lest it be taken for a full disk or a lost connection."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, RapfError):
            error.add_note(f"{_FAULT}{code}.")
        raise


@contextmanager
def within(place: object) -> Iterator[None]:
    """Say in an error where its cause is, if there is such a place."""
    try:
        yield
    except RapfError as error:
        if place is None:
            raise
        raise RapfError(f"{place}: {error}") from error


def is_methods_fault(error: BaseException) -> bool:
    return any(note.startswith(_FAULT) for note in getattr(error, "__notes__", ()))


def is_out_of_memory(error: BaseException) -> bool:
    """Whether memory ran out, on any device. torch mostly says so only in the text of a RuntimeError."""
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error))))


def missing_extra(feature: str, extra: str) -> RapfError:
    """Return the error for a feature whose optional libraries are not installed."""
    return RapfError(f"{feature} needs the `{extra}` extra. In rapf's source folder, run: pip install '.[{extra}]'")


def brief(value: object, most: int = 100) -> str:
    """Return a value as text for a message, without its middle if it is long."""
    text = str(value)
    return text if len(text) <= most else f"{text[: most // 2]}...{text[3 - most // 2 :]}"


def some(items: Iterable[object], most: int = 5) -> str:
    """List the first few items for a message, fewer if they are long, and count the rest."""
    listed = list(items)
    shown = [brief(item, 200) for item in listed[:most]]
    while len(", ".join(shown)) > max(300, 25 * most):
        shown.pop()
    rest = f" and {len(listed) - len(shown):,} more" if len(listed) > len(shown) else ""
    return ", ".join(shown) + rest


def nearest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the choice most like a misspelt word, or nothing if none is like it."""
    by_spelling = {choice.lower(): choice for choice in choices}
    found = difflib.get_close_matches(word.lower(), by_spelling, n=1)
    return f" Did you mean '{by_spelling[found[0]]}'?" if found else ""


def reason(error: BaseException) -> str:
    """Quote another library's error in one short line."""
    text = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    return text if len(text) <= 240 else f"{text[:240]}..."
