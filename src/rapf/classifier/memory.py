"""What a classifier says when memory runs out."""

from collections.abc import Iterator
from contextlib import contextmanager

from rapf.errors import RapfError, is_out_of_memory, reason


@contextmanager
def explaining_memory() -> Iterator[None]:
    """Surround, or decorate, a step that changes no model unless it succeeds."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise RapfError(
            f"The classifier ran out of memory ({reason(error)}), and is as it was. Give it fewer images at a time, "
            "free some memory, or in place of a GPU use --device cpu."
        ) from error
