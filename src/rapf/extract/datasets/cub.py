"""CUB-200-2011, with its official split."""

import re
from dataclasses import replace
from pathlib import Path

from rapf.cache.sources import subfolders
from rapf.errors import RapfError, reason
from rapf.extract.download import Archive, fetch, places
from rapf.extract.folders import read_folder
from rapf.extract.images import ImageSet, Item
from rapf.files import read_text

ARCHIVE = Archive(
    "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
    "97eceeb196236b17998738112f37df78",
    "CUB_200_2011",
)

_OTHER_SPLIT = (
    "This copy of CUB-200 does not have the official split, which the paper uses; one of 9,430 and 2,358 images is "
    "common, and its accuracies are not comparable. Use CUB_200_2011.tgz, whose train_test_split.txt gives the split."
)
_OTHER_NUMBERS = (
    "These folders lack CUB-200's numbers (001.Black_footed_Albatross), so the classes are numbered in another order "
    "than in the authors' order file."
)


def read_cub200(root: Path) -> ImageSet:
    images = _find(root)
    if not all(re.match(r"\d+\.", class_id) for class_id in images.ids):
        images = replace(images, caveats={"classes": _OTHER_NUMBERS})
    if images.split != "official" and (len(images.train), len(images.test)) != (5_994, 5_794):
        images = replace(images, caveats=images.caveats | {"split": _OTHER_SPLIT})
    return replace(images, names=tuple(re.sub(r"^\d+\.", "", class_id) for class_id in images.ids))


def _find(root: Path) -> ImageSet:
    for folder in places(root, "cub(200)?(2011)?"):
        if (folder / "images.txt").is_file():
            return _read_tables(folder)
        if _has_classes(folder / "train") or _has_classes(folder):
            return read_folder(folder)
        if _has_classes(folder / "images"):
            return read_folder(folder / "images")
    return _read_tables(fetch(ARCHIVE, root))


def _has_classes(folder: Path) -> bool:
    return folder.is_dir() and any(re.match(r"(001\.)?Black.footed", name, re.I) for name in subfolders(folder))


def _read_tables(folder: Path) -> ImageSet:
    folder = folder.resolve()
    splits: dict[str, list[Item]] = {"1": [], "0": []}
    try:
        tables = "classes", "images", "image_class_labels", "train_test_split"
        classes, paths, image_class, is_train = (_table(folder / f"{name}.txt") for name in tables)
        numbers = sorted(classes, key=int)
        labels = {number: label for label, number in enumerate(numbers)}
        for image, path in paths.items():
            splits[is_train[image]].append(Item(path, labels[image_class[image]], str(folder / "images" / path)))
    except (KeyError, ValueError) as error:
        raise RapfError(
            f"The lists in {folder} do not agree with each other (at {reason(error)}). Unpack CUB_200_2011.tgz again."
        ) from error
    ids = tuple(classes[number] for number in numbers)
    return ImageSet("cub200", ids, ids, splits["1"], splits["0"], "official")


def _table(path: Path) -> dict[str, str]:
    rows = (line.strip().split(maxsplit=1) for line in read_text(path, "CUB-200 list").splitlines() if line.strip())
    return dict(rows)
