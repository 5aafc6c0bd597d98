"""The images and files that a cache is made from: finding them, and noticing when they have changed."""

import hashlib
import os
import re
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from rapf.cache import limits
from rapf.cache.embeddings import Provenance
from rapf.errors import RapfError
from rapf.files import canonical, file_hash, file_state, fingerprint
from rapf.terminal import log

DIGEST_BYTES = 8

_LARGEST_HASHED = 2**24  # bytes
_IMAGE_ENDING = re.compile(r"\.(jpe?g|jpe|jfif|png|webp|tiff?|bmp|gif|p[pgbn]m|avif|hei[cf]|jp2)\Z", re.IGNORECASE)

# Hidden files, and the folders in which systems keep thumbnails, deleted files and snapshots.
_SYSTEMS_OWN = re.compile(
    r"(?s:\..*)|__MACOSX|Network Trash Folder|Temporary Items|lost\+found|_vti_cnf"
    r"|(?i:\$recycle\.bin|[@#]recycle|[#~]snapshot)|RECYCLER|System Volume Information"
    r"|@eaDir|@tmp|@sharesnap|@__thumb|@Recently-Snapshot|@Transcode"
)


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        shown = [entry for entry in entries if not _SYSTEMS_OWN.fullmatch(entry.name)]
    return sorted(shown, key=lambda entry: canonical(entry.name))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112 (is_dir raises on a loop)


def subfolders(folder: Path) -> dict[str, Path]:
    """Return the visible folders in `folder` by name, sorted."""
    found: dict[str, Path] = {}
    entries = [entry for entry in _visible(folder) if _is_folder(entry)]
    limits.CLASSES.check(len(entries), folder)
    for path in map(Path, entries):
        if found.setdefault(canonical(path.name), path) != path:
            raise RapfError(
                f"{folder} has two folders called {canonical(path.name)}, which spell their accents differently. "
                "Move their contents into one."
            )
    return found


def all_files(folder: Path, barred: Container[Path]) -> Iterator[tuple[str, str]]:
    """Yield (name below `folder`, path) for its files. No link leads back up, or into a `barred` folder."""
    top, seen = folder.resolve(), set[Path]()
    above = {top, *top.parents, folder.parent.resolve(), *folder.parent.resolve().parents}

    def walk(current: Path, prefix: str) -> Iterator[tuple[str, str]]:
        for entry in _visible(current):
            name, is_link = prefix + canonical(entry.name), entry.is_symlink()
            if not _is_folder(entry):
                yield name, entry.path
                continue
            real = Path(entry).resolve()
            if real in seen or real in above or (is_link and real.is_relative_to(top)):
                continue
            if is_link and any(place in barred for place in (real, *real.parents)):
                log.warning("%s is a link into another class's folder, and is not followed.", entry.path)
                continue
            seen.add(real)
            yield from walk(Path(entry), f"{name}/")

    return walk(folder, "")


def is_image(name: str) -> bool:
    return bool(_IMAGE_ENDING.search(name))


def image_files(folder: Path) -> Iterator[tuple[str, str]]:
    """Yield (name below `folder`, path) for its images at any depth. Links are followed, but never back up."""
    return ((name, path) for name, path in all_files(folder, ()) if is_image(name))


def loose_images(folder: Path) -> list[str]:
    return [entry.name for entry in _visible(folder) if is_image(entry.name) and not _is_folder(entry)]


def is_empty(folder: Path) -> bool:
    """Say whether a folder is gone, out of reach, or as an unmounted disk leaves it."""
    with suppress(OSError, ValueError):
        return not _visible(folder)
    return True


def dataset_images(folder: Path) -> Iterator[tuple[str, str]]:
    """Yield (name below `folder`, path) for the images in its subfolders."""
    for subfolder, path in subfolders(folder).items():
        with suppress(PermissionError):
            yield from ((f"{subfolder}/{name}", file) for name, file in image_files(path))


def folder_state(folder: Path) -> str:
    """Return a hash of the names, sizes and times of a dataset's images, without opening any."""
    return _folder_hash(folder, lambda file: file_state(Path(file)))


def folder_listing(folder: Path) -> str:
    """Return a hash of their names and sizes, which a copy keeps."""
    return _folder_hash(folder, lambda file: Path(file).stat().st_size)


def folder_content(folder: Path, known: Mapping[str, bytes] | None = None) -> str:
    """Return a hash of their names and bytes. `known` has the digests of files that were just read, by path."""
    return _folder_hash(folder, lambda file: (known or {}).get(file) or file_digest(file))


def _folder_hash(folder: Path, fact: Callable[[str], object]) -> str:
    digest = hashlib.sha256()
    for name, file in dataset_images(folder):
        with suppress(OSError):  # a broken link
            digest.update(repr((name, fact(file))).encode())
    return digest.hexdigest()


def file_digest(path: str) -> bytes:
    """Return the start of a file's SHA-256, or zeros if it cannot be read, which decoding will report."""
    with suppress(OSError):
        if Path(path).is_file():  # opening a pipe would never return
            return bytes.fromhex(file_hash(Path(path)))[:DIGEST_BYTES]
    return bytes(DIGEST_BYTES)


def stamp(path: Path) -> str:
    """Return what changes when a file, or a folder of arrays, does. Only a small file is read for it."""
    if path.is_dir():
        return fingerprint([(part.name, stamp(part)) for part in sorted(path.glob("*.npy"))])
    size, written, _ = file_state(path)
    return file_hash(path) if size < _LARGEST_HASHED else f"{size} bytes at {written}"


def changed_files(origin: Provenance) -> list[str]:
    """Return the class, split or imported files of a cache that are still there, and are no longer as they were."""
    changed = []
    for path, then in origin.files.items():
        with suppress(OSError):
            if stamp(Path(path)) != then:
                changed.append(path)
    return changed
