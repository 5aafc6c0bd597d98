"""Folders of class folders, already split or not."""

import re
from collections.abc import Iterable
from pathlib import Path

from rapf.cache.sources import all_files, image_files, is_image, loose_images, subfolders
from rapf.errors import RapfError, some
from rapf.extract.images import ImageSet, Item
from rapf.files import canonical
from rapf.terminal import log

_CLUTTER_ENDINGS = ".db", ".ini", ".txt", ".md", ".csv", ".json", ".xml", ".xmp", ".aae", ".py", ":zone.identifier"

TRAIN_WORDS = "train", "training"
TEST_WORDS = "test", "testing", "val", "valid", "validation", "eval", "evaluation", "dev", "holdout"  # best first


def _images_among(files: Iterable[tuple[str, str]], folder: Path) -> list[tuple[str, str]]:
    """Keep the (name, path) of images, and warn of any other file that might be one."""
    images, others = [], []
    for file in files:
        if is_image(file[0]):
            images.append(file)
        elif not file[0].lower().endswith(_CLUTTER_ENDINGS):
            others.append(file[0])
    if others:
        log.warning("These files in %s do not have an image's ending and are left out: %s.", folder, some(others))
    return images


def folder_items(folder: Path) -> list[Item]:
    """Return the images in `folder` at any depth, all with the label 0."""
    return [Item(name, 0, path) for name, path in _images_among(all_files(folder, ()), folder)]


def _has_images(folder: Path) -> bool:
    return next(image_files(folder), None) is not None


def class_items(folder: Path, ids: Iterable[str]) -> list[Item]:
    """Return the images of `folder/<id>` for each id that has a folder, labelled by the id's position."""
    present = subfolders(folder)
    classes = {path.resolve() for path in present.values()}
    labels = {class_id: label for label, class_id in enumerate(ids) if class_id in present}
    files = (
        (f"{class_id}/{name}", path) for class_id in labels for name, path in all_files(present[class_id], classes)
    )
    return [Item(key, labels[key.partition("/")[0]], path) for key, path in _images_among(files, folder)]


def class_ids(folder: Path) -> tuple[str, ...]:
    """Return the names of the folders in `folder` that hold an image."""
    filled = {name: _has_images(path) for name, path in subfolders(folder).items()}
    if empty := [name for name, has_images in filled.items() if not has_images]:
        log.warning("These folders in %s hold no images and are not classes: %s.", folder, some(empty))
    return tuple(name for name, has_images in filled.items() if has_images)


def split_folders(folder: Path) -> tuple[Path, Path | None] | None:
    """Return the training and test folders if `folder` is split, and None if it holds the classes itself."""
    present = subfolders(folder)
    trains = [path for path in _called(present, TRAIN_WORDS) if _filled(path)]  # else it is a class, as in CIFAR-100
    if not trains:
        return None
    train = next((path for path in trains if path.name.lower() in TRAIN_WORDS), trains[0])
    tests = _called(present, TEST_WORDS)
    classes, is_plain = _filled(train), train.name.lower() in TRAIN_WORDS
    # A test folder with loose images, or with one folder such as unknown/, has no labels.
    test = next((path for path in tests if path != train and (len(its := _filled(path)) > 1 or its & classes)), None)
    if not is_plain and not (test and _filled(test) & classes) and len(present) > len(tests) + 1:
        return None  # a class such as train_station
    if len(trains) > 1 and not is_plain:
        raise RapfError(f"{folder} has several training folders: {some(p.name for p in trains)}. Keep one.")
    unused = [path for path in present.values() if path not in (train, test)]
    if test is None and (others := [path.name for path in unused if path not in tests and _has_images(path)]):
        raise RapfError(
            f"{folder} is ambiguous: {train.name} may be a class beside {some(others)}, or may hold "
            f"the classes. If it holds them, call the folder to test on `test`, or give {train} itself. "
            "If it is a class, move its images out of their subfolders."
        )
    if unused:
        log.warning("In %s, these folders are left out: %s.", folder, some(path.name for path in unused))
    return train, test


def _called(present: dict[str, Path], words: tuple[str, ...]) -> list[Path]:
    """Return the folders that have one of these words in their names (val, seg_test, TrainSet), best first."""
    parts = {name: words_in(name) for name in present}
    names = [name for word in words for name in sorted(present, key=len) if word in parts[name]]
    return [present[name] for name in dict.fromkeys(names)]


def words_in(name: str) -> list[str]:
    return re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])|set$", " ", name).lower())


def _filled(folder: Path) -> set[str]:
    return {name for name, path in subfolders(folder).items() if _has_images(path)}


def _check_names(folder: Path, ids: tuple[str, ...]) -> None:
    """Refuse splits in the place of classes, which would give a plausible but meaningless accuracy."""
    if {name.lower() for name in ids} <= {*TRAIN_WORDS, *TEST_WORDS}:
        raise RapfError(
            f"{some(ids)} in {folder} are splits and not classes. Put the images in {folder / 'train'}/<class>/ "
            "and likewise for test, or give the one folder that holds the class folders. "
            "If one is a class, rename it, as in `trains`."
        )


def _check_not_splits(folder: Path, ids: tuple[str, ...]) -> None:
    """Look for splits in the classes' place, and for splits or classes within the classes."""
    _check_names(folder, ids)
    paths = subfolders(folder)
    within = {name: _filled(paths[name]) for name in ids[:20]}
    for name, its in within.items():
        if all(any(part.lower() in words for part in its) for words in (TRAIN_WORDS, TEST_WORDS)):
            raise RapfError(
                f"{folder / name} holds splits: {some(sorted(its))}. If it is a class, lay the images out as "
                "train/<class>/ and test/<class>/. If it is the dataset, give that folder itself."
            )
    nested = {name: its for name, its in within.items() if len(its) > 1 or not loose_images(paths[name])}
    if len({inner for its in nested.values() for inner in its}) > 1:
        log.warning(
            "The classes are taken to be %s, although their images lie in further folders: %s. "
            "If those are the classes, move them up into %s.",
            some(ids),
            some(f"{name}/{inner}" for name, its in nested.items() for inner in sorted(its)),
            folder,
        )


def _check_one_class(folder: Path, class_id: str) -> None:
    """A lone folder may also be the wrapper that unzipping leaves, or a part of a class."""
    path = subfolders(folder)[class_id]
    if inner := _filled(path):
        raise RapfError(
            f"{path} is ambiguous: it may be one class, or hold the classes {some(sorted(inner))}. "
            "If it holds them, give that folder itself. If it is one class, move its images out of those folders."
        )
    if loose_images(folder):
        raise RapfError(
            f"{folder} is ambiguous: it holds images, and also the folder {class_id}. "
            "Put each class's images in one folder of its own, with no folder inside."
        )


def read_folder(folder: Path, *, adding: bool = False) -> ImageSet:
    """List a folder of class folders. If it has no test folder, every image is returned as a training image.

    When `adding` to a classifier's classes, it may have one class, which may be a folder of images alone, and may
    test classes that it does not train.
    """
    folder = folder.resolve()
    dataset = canonical(folder.name)
    train_folder, test_folder = split_folders(folder) or (folder, None)
    ids = class_ids(train_folder)
    if adding and not ids and (items := folder_items(folder)):
        _check_names(folder.parent, (dataset,))
        log.info("%s holds images and no class folders, so it is taken as one class, %s.", folder, dataset)
        return ImageSet(dataset, (dataset,), (dataset,), items, [], "none")
    if len(ids) < (1 if adding else 2):
        raise RapfError(
            f"{train_folder} needs {'one' if adding else 'two'} or more folders of images, "
            f"and has {f'only {ids[0]}' if ids else 'none'}. "
            "Name the folder that holds one folder a class, or the one that holds train/ and test/."
        )
    _check_not_splits(train_folder, ids)
    if len(ids) == 1:
        _check_one_class(train_folder, ids[0])
    for side in filter(None, (train_folder, test_folder)):
        if loose := loose_images(side):
            log.warning("These images in %s are in no class folder and are left out: %s.", side, some(loose))
    train, test = class_items(train_folder, ids), []
    if test_folder is not None:
        if (unknown := sorted(set(class_ids(test_folder)) - set(ids))) and not adding:
            raise RapfError(
                f"These classes have images in {test_folder} but none in {train_folder}: {some(unknown)}. "
                "Give each class the same folder name in both, or remove it."
            )
        ids = (*ids, *unknown)
        test = class_items(test_folder, ids)
    split = f"the folders {train_folder.name} and {test_folder.name}" if test_folder and test else "none"
    return ImageSet(dataset, ids, ids, train, test, split, folder=folder)
