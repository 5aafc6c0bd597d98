"""From a cache's rows back to their images, wherever the dataset lies now. Nothing is downloaded."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rapf.cache.embeddings import Cache, Integers, Place
from rapf.cache.extras import lacks, part_of, unpacked_keys
from rapf.cache.places import folders_at, known_copies
from rapf.cache.sources import dataset_images, is_empty
from rapf.errors import RapfError, some
from rapf.extract.datasets import BENCHMARKS
from rapf.extract.images import Item, digests
from rapf.files import PathLike, user_path

_ROOT = "Say where the dataset is now with --root."


class Found(NamedTuple):
    items: dict[int, Item]  # by place among those asked for
    faults: list[str]  # why the others are not there, and what to do


def is_upright(cache: Cache, item: Item) -> bool:
    """Say whether an image of the cache was turned as its EXIF says, which a named dataset's are not."""
    places = cache.provenance.places
    return places[part_of(item.key, len(places))[0]].benchmark is None


def find_images(
    cache: Cache, split: str, rows: Sequence[int] | Integers | None = None, root: PathLike | None = None
) -> list[Item]:
    """Return the images of these rows of "train" or "test", once their bytes prove to be those that were encoded.

    `root` is the dataset's folder, or the one above it. Without it, the images are looked for where they were.
    """
    items, faults = look_for_images(cache, split, rows, root)
    if faults:
        raise RapfError(faults[0])
    return [items[position] for position in range(len(items))]


def look_for_images(cache: Cache, split: str, rows: Sequence[int] | Integers | None, root: PathLike | None) -> Found:
    """Do as `find_images` does, but return what there is if some images are missing or have changed."""
    chosen = cache.train if split == "train" else cache.test
    if not chosen.has("images"):
        raise RapfError(f"{cache.path} {lacks('images')}")
    rows = np.arange(len(chosen.labels)) if rows is None else np.asarray(rows, np.int64)
    keys, expected = unpacked_keys(chosen.extras["images"].take(rows).read()), chosen.extras["digests"].take(rows)
    places, by_part = cache.provenance.places, defaultdict(list)
    for position, key in enumerate(keys):
        part, own_key = part_of(key, len(places))
        by_part[part].append((position, own_key))
    found, labels = Found({}, []), chosen.labels[rows].tolist()
    for part, wanted in by_part.items():
        positions, own_keys = zip(*wanted, strict=True)
        if not (folders := _folders(cache, places[part], root)):
            found.faults.append(f"The images of {cache.path} are not in {root or places[part].path}. {_ROOT}")
            continue
        items, faults = _verified(places[part], folders, split, own_keys, expected.take(positions).read())
        found.faults.extend(faults)
        for at, item in items.items():
            found.items[positions[at]] = Item(keys[positions[at]], labels[positions[at]], item.source)
    return found


def _folders(cache: Cache, place: Place, root: PathLike | None) -> list[Path]:
    name, folders = Path(place.path).name, []
    if root is not None:
        if not (root := user_path(root)).is_dir():
            raise RapfError(f"There is no folder at {root}. {_ROOT}")
        folders += [root] if place.benchmark else [root / name, root]
    if root is None or len(cache.provenance.places) > 1:  # of joined datasets, only some may have moved
        usual = [Path("data")] if place.benchmark else [Path(name), Path("data", name)]
        folders += [*folders_at(place, cache.path), *known_copies(cache.provenance, cache.path), *usual]
    return list(dict.fromkeys(folder.resolve() for folder in folders if not is_empty(folder)))


def _verified(place: Place, folders: list[Path], split: str, keys: Sequence[str], expected: np.ndarray) -> Found:
    """Return the unchanged images of the first folder that has them all, or else of the one that comes nearest."""
    misses = []
    for folder in folders:
        known = dict(_benchmark_items(place, folder, split) if place.benchmark else _folder_items(folder, keys))
        there = [at for at, key in enumerate(keys) if key in known]
        is_same = (digests([known[keys[at]] for at in there]) == expected[there]).all(axis=1)
        found = Found({at: known[keys[at]] for at, same in zip(there, is_same, strict=True) if same}, [])
        if missing := [key for key in keys if key not in known]:
            found.faults.append(f"{folder} lacks these images of the cache: {some(missing, 3)}. {_ROOT}")
        if changed := [keys[at] for at in there if at not in found.items]:
            found.faults.append(
                f"These images in {folder} have changed since the cache was made: {some(changed, 3)}. "
                "Run `rapf extract` again, or give an unchanged copy with --root."
            )
        if not found.faults:
            return found
        misses.append((len(found.items), len(there), found))
    return max(misses, key=lambda miss: miss[:2])[2]


def _folder_items(folder: Path, keys: Sequence[str]) -> Iterator[tuple[str, Item]]:
    paths = {key: str(folder / key) for key in keys if _is_below(key) and (folder / key).is_file()}
    if len(paths) < len(set(keys)) and not all(key.isascii() and "\\" not in key for key in keys):
        paths = dict(dataset_images(folder)) | paths  # this system may spell a name's accents otherwise
    return ((key, Item(key, 0, path)) for key, path in paths.items())


def _is_below(key: str) -> bool:
    """A cache may come from anyone, so its keys lead nowhere but into the dataset."""
    return not Path(key).anchor and ".." not in Path(key).parts


def _benchmark_items(place: Place, root: Path, split: str) -> Iterator[tuple[str, Item]]:
    with suppress(RapfError):  # it is not there
        images = BENCHMARKS[str(place.benchmark)].read(root, False)
        for item in [*images.test, *images.train] if split == "train" else [*images.train, *images.test]:
            yield images.key_of(item), item
