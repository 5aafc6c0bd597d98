"""Where a cache's images are now. A folder that was moved or copied is known by its content."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from rapf.cache.embeddings import Place, Provenance
from rapf.cache.sources import changed_files, folder_content, folder_listing, folder_state, is_empty
from rapf.files import PathLike, user_path
from rapf.terminal import log

_COPIES = ".copies"  # beside the caches: the path of each copy that was read through and found equal


def source_name(path: PathLike) -> str:
    """Return the one spelling of a file or folder under which a cache records it as its source."""
    return os.fsencode(user_path(path).resolve()).decode(errors="backslashreplace")


def place_of(folder: PathLike, benchmark: str | None, cache: Path) -> Place:
    path = from_cache = source_name(folder)
    with suppress(ValueError):  # on Windows, it may be on another drive
        from_cache = Path(os.path.relpath(path, source_name(cache.parent))).as_posix()
    return Place(path, from_cache, benchmark)


def folders_at(place: Place, cache: Path) -> list[Path]:
    """Return those that exist of the folder that came along with the cache, and the one that it was made from."""
    paths = dict.fromkeys([Path(os.path.normpath(cache.parent.resolve() / place.from_cache)), Path(place.path)])
    return [path for path in paths if not is_empty(path)]


def known_copies(origin: Provenance, cache: Path) -> Iterator[Path]:
    for note in sorted((cache.parent / _COPIES).glob(f"{str(origin.folder_content)[:32]}-*")):
        yield Path(os.fsdecode(note.read_bytes()))


class Folder:
    """A folder of images to compare with caches. Its images are read only if their names and sizes cannot tell."""

    def __init__(self, path: Path) -> None:
        self.path, self._state = path, folder_state(path)
        self._listing = ""

    def is_source_of(self, origin: Provenance, cache: Path) -> bool:
        if self._state == origin.folder_state or origin.folder_content is None:
            return self._state == origin.folder_state
        note = cache.parent / _COPIES / f"{origin.folder_content[:32]}-{self._state[:32]}"
        if note.exists():
            return True
        self._listing = self._listing or folder_listing(self.path)
        if self._listing != origin.folder_listing:
            return False
        if is_same := _content(self.path.resolve(), self._state) == origin.folder_content:
            with suppress(OSError):  # beside someone else's cache, each command reads them
                note.parent.mkdir(exist_ok=True)
                note.write_bytes(os.fsencode(self.path.resolve()))
        return is_same


@lru_cache
def _content(folder: Path, _state: str) -> str:
    log.info("Reading the images in %s, to see whether they are those of a cache.", folder)
    return folder_content(folder)


def changed_source(origin: Provenance, cache: Path, given: Path | None = None) -> str | None:
    """Return the folder or file that a cache was made from, if it is still there and is no longer as it was.

    `given` is a folder that the user has named as that source.
    """
    source = Path(origin.source or "")
    with suppress(OSError):  # it is out of reach, which a cache is meant to outlast
        if origin.folder_content is not None:
            folders = [given] if given else folders_at(origin.places[0], cache)
        else:  # an import, or a cache of version 1
            folders = [source] if source.is_absolute() and not (source.is_dir() and is_empty(source)) else []
        if origin.folder_state is None:
            return origin.source if folders and changed_files(origin) else None
        if folders and not any(Folder(folder).is_source_of(origin, cache) for folder in folders):
            return source_name(folders[0])
    return None
