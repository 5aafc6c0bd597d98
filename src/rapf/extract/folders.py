"""Folders of class folders, already split or not."""

import os
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from rapf.errors import RapfError, some
from rapf.extract.images import ImageSet, Item
from rapf.terminal import log

IMAGE_ENDINGS = (
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".webp",
    ".tif",
    ".tiff",
    ".bmp",
    ".gif",
    ".ppm",
    ".pgm",
    ".avif",
    ".heic",
)

_TRAIN_NAMES = "train", "training"
_TEST_NAMES = "test", "testing", "val", "valid", "validation"


def canonical(name: str) -> str:
    """Return a file name as the same text on every system. macOS stores accents as separate characters."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        shown = [entry for entry in entries if not entry.name.startswith(".") and entry.name != "__MACOSX"]
    return sorted(shown, key=lambda entry: canonical(entry.name))


def subfolders(folder: Path) -> dict[str, Path]:
    """Return the visible folders in `folder` by name, sorted."""
    return {canonical(entry.name): Path(entry) for entry in _visible(folder) if os.path.isdir(entry)}  # noqa: PTH112


def image_files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[tuple[str, str]]:
    """Yield (name below `folder`, path) for its images at any depth. Links are followed, but never back up."""
    above = (*above, folder.resolve(), folder.parent.resolve())
    for entry in _visible(folder):
        name = canonical(entry.name)
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112
            if not any(seen.is_relative_to(Path(entry).resolve()) for seen in above):
                yield from ((f"{name}/{inner}", path) for inner, path in image_files(Path(entry), above))
        elif name.lower().endswith(IMAGE_ENDINGS):
            yield name, entry.path


def class_items(folder: Path, ids: Iterable[str]) -> list[Item]:
    """Return the images of `folder/<id>` for each id that has a folder, labelled by the id's position."""
    present = subfolders(folder)
    return [
        Item(f"{class_id}/{name}", label, path)
        for label, class_id in enumerate(ids)
        if class_id in present
        for name, path in image_files(present[class_id])
    ]


def class_ids(folder: Path) -> tuple[str, ...]:
    """Return the names of the folders in `folder` that hold an image."""
    filled = {name: next(image_files(path), None) is not None for name, path in subfolders(folder).items()}
    if empty := [name for name, has_images in filled.items() if not has_images]:
        log.warning("These folders in %s hold no images and are not classes: %s.", folder, some(empty))
    return tuple(name for name, has_images in filled.items() if has_images)


def split_folders(folder: Path) -> tuple[Path, Path | None] | None:
    """Return the training and test folders if `folder` is split, and None if it holds the classes itself."""
    present = {name.lower(): path for name, path in subfolders(folder).items()}
    train = next((present[name] for name in _TRAIN_NAMES if name in present), None)
    tests = [present[name] for name in _TEST_NAMES if name in present]
    if train is None or not subfolders(train) or (not tests and len(present) > 1):
        return None  # "train" may be a class, as it is in CIFAR-100
    test = next((path for path in tests if subfolders(path)), None)
    if unused := [path.name for path in present.values() if path not in (train, test)]:
        log.warning("In %s, these folders are left out: %s.", folder, some(unused))
    return train, test


def read_folder(folder: Path) -> ImageSet:
    """List a folder of class folders. If it has no test folder, every image is returned as a training image."""
    folder = folder.resolve()
    train_folder, test_folder = split_folders(folder) or (folder, None)
    ids = class_ids(train_folder)
    if len(ids) < 2:
        raise RapfError(
            f"{train_folder} needs two or more folders of images, and has {f'only {ids[0]}' if ids else 'none'}. "
            "Name the folder that holds one folder a class, or the one that holds train/ and test/."
        )
    if loose := [entry.name for entry in _visible(train_folder) if entry.name.lower().endswith(IMAGE_ENDINGS)]:
        log.warning("These images in %s are in no class folder and are left out: %s.", train_folder, some(loose))
    test = []
    if test_folder is not None:
        if unknown := sorted(set(class_ids(test_folder)) - set(ids)):
            raise RapfError(
                f"These classes have images in {test_folder} but none in {train_folder}: {some(unknown)}. "
                "Give each class the same folder name in both, or remove it."
            )
        test = class_items(test_folder, ids)
    split = f"the folders {train_folder.name} and {test_folder.name}" if test_folder and test else "none"
    return ImageSet(canonical(folder.name), ids, ids, class_items(train_folder, ids), test, split)
