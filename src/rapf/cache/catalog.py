"""The folder of caches: naming them, listing them, and choosing one."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from rapf.cache.hdf5 import Header, read_header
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


def headers(folder: Path) -> Iterator[tuple[Path, Header]]:
    """Yield the folder's caches, the one made last first, and warn of any that cannot be read."""
    for path in list_caches(folder):
        try:
            yield path, read_header(path)
        except RapfError as error:
            log.warning("%s", error)


def find_cache(folder: Path, dataset: str | None = None) -> Path:
    """Return the cache made last, of this dataset if one is named, and else the bundled sample."""
    if dataset is None:
        if paths := list_caches(folder):
            log.info("Using the cache made last, %s.", paths[0])
            return paths[0]
        log.info(
            "No cache in %s, so this uses the bundled sample: part of Fashion-MNIST (Zalando, MIT licence), "
            "in features that are not CLIP's. Make your own with `rapf extract`.",
            folder,
        )
        return SAMPLE
    present = set()
    for path, header in headers(folder):
        name = header.provenance.dataset
        if {dataset, user_path(dataset).resolve().name} & {name, path.stem}:
            return path
        present.add(name)
    others = f", or choose from: {some(sorted(present), 20)}" if present else ""
    raise RapfError(f"{folder} has no cache of the dataset '{dataset}'. Make one with `rapf extract`{others}.")
