"""The folder of caches: naming them, listing them, and choosing one."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import h5py

from rapf.cache.container import reading
from rapf.cache.embeddings import Provenance
from rapf.cache.hdf5 import CacheHeader, read_header
from rapf.cache.places import Folder, changed_source, source_name
from rapf.cache.sources import changed_files, is_empty
from rapf.errors import RapfError, some
from rapf.files import PathLike, user_path
from rapf.terminal import log

SAMPLE = Path(__file__).with_name("sample") / "fashion-mnist.h5"


def cache_folder(folder: PathLike | None) -> Path:
    return user_path(folder or os.environ.get("RAPF_CACHE_DIR") or "cache")


def cache_name(*parts: str) -> str:
    """Return a file name made of these parts that is safe on any system and in any shell."""
    return "-".join(re.sub(r"[^\w.]+", "-", part).strip("-.")[:32] or "x" for part in parts) + ".h5"


def list_caches(folder: Path) -> list[Path]:
    """Return the folder's caches, the one made last first."""
    paths = [path for ending in ("h5", "hdf5") for path in folder.glob(f"[!.]*.{ending}") if path.is_file()]
    return sorted(paths, key=lambda path: (path.stat().st_mtime_ns, path.name), reverse=True)


def headers(folder: Path) -> Iterator[tuple[Path, CacheHeader]]:
    """Yield the folder's caches, the one made last first, and warn of any that cannot be read."""
    return read_headers(list_caches(folder))


def read_headers(paths: list[Path]) -> Iterator[tuple[Path, CacheHeader]]:
    for path in paths:
        try:
            yield path, read_header(path)
        except RapfError as error:
            log.warning("%s", error)


def find_cache(folder: Path, dataset: str | None = None) -> Path:
    """Return the cache made last, of this dataset if one is named, and else the bundled sample."""
    if dataset is not None:
        path = latest_cache_of(dataset, folder)
        if change := _source_change(path, user_path(dataset)):
            raise RapfError(f"{change}, or use the old features with --cache {shlex.quote(str(path))}")
        return path
    for path in list_caches(folder):
        if _is_foreign(path):
            log.warning("%s is not a rapf cache, so it is passed over.", path)
            continue
        log.info("Using the cache made last, %s.", path)
        if change := _source_change(path):
            log.warning("%s.", change)
        return path
    log.info(
        "No cache in %s, so this uses the bundled sample: part of Fashion-MNIST (Zalando, MIT licence), "
        "in features that are not CLIP's. Make your own with `rapf extract`.",
        folder,
    )
    return SAMPLE


def _source_change(path: Path, given: Path | None = None) -> str | None:
    """Return a message with the remedy if the cache's source has changed since it was made."""
    origin = read_header(path).provenance
    if given and (is_empty(given) or str(given) == path.stem != origin.dataset):
        given = None  # it was the cache's name, or the dataset's
    if not (source := changed_source(origin, path, given)):
        if edited := changed_files(origin):  # only a warning, as the file may now serve another dataset
            log.warning("%s has changed since %s was made. Run `rapf extract` again to use it.", some(edited), path)
        return None
    command = "extract" if origin.images_key else "import"
    return f"{source} has changed since its cache was made. Run `rapf {command}` on it again"


def _is_foreign(path: Path) -> bool:
    """Say whether this is another program's file. A damaged cache is not, so that it is reported and not skipped."""
    if not h5py.is_hdf5(path):
        return True
    try:
        with reading(path) as file:
            return "header_sha256" not in file.attrs and "format_version" not in file.attrs
    except (OSError, KeyError, RuntimeError):
        return False


def latest_cache_of(dataset: str, folder: Path) -> Path:
    """Return the newest cache of a dataset, given by the path of its source or a copy, or by a name that fits one."""
    origins = {path: header.provenance for path, header in headers(folder)}
    source = source_name(dataset)
    exact = [path for path, origin in origins.items() if origin.benchmark == dataset]
    exact += [path for path, origin in origins.items() if origin.source == source or path.stem == dataset]
    if exact:
        return exact[0]
    if copy := _cache_of_copy(user_path(dataset), origins):
        return copy
    named = {path: origin.source for path, origin in origins.items() if origin.dataset == Path(source).name}
    sources = sorted({origins[path].folder_content or its: its for path, its in named.items() if its}.values())
    is_here = Path(source).is_dir() and any(Path(its).name == dataset for its in sources)
    if named and dataset == Path(dataset).name and not is_here:
        if len(sources) > 1:
            raise RapfError(
                f"{folder} has caches of several datasets called '{dataset}': {some(sources)}. "
                "Give one of those paths, or name the cache's file."
            )
        return next(iter(named))
    if named:
        first = next(iter(named))
        differs = (
            ", whose images differ or have changed" if origins[first].folder_content and Path(source).is_dir() else ""
        )
        raise RapfError(
            f"{folder} has no cache made from {source}. {first} has the same name, but is of "
            f"{named[first] or 'a source that it does not record'}{differs}. "
            "Make one with `rapf extract`, or name that file if it is the one that you mean."
        )
    present = sorted({origin.dataset for origin in origins.values()})
    others = f", or choose from: {some(present, 20)}" if present else ""
    raise RapfError(f"{folder} has no cache of the dataset '{dataset}'. Make one with `rapf extract`{others}.")


def _cache_of_copy(given: Path, origins: dict[Path, Provenance]) -> Path | None:
    """Return the newest cache that was made from the same images elsewhere, under any name."""
    comparable = [path for path, origin in origins.items() if origin.folder_content]
    with suppress(OSError):
        if comparable and not is_empty(given):
            folder = Folder(given)
            return next((path for path in comparable if folder.is_source_of(origins[path], path)), None)
    return None
