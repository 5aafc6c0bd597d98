"""CUB-200-2011, with its official split."""

import re
from dataclasses import replace
from pathlib import Path

from rapf.errors import RapfError, reason
from rapf.extract.download import Archive, fetch
from rapf.extract.folders import read_folder, subfolders
from rapf.extract.images import ImageSet, Item
from rapf.files import read_text

ARCHIVE = Archive(
    "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
    "97eceeb196236b17998738112f37df78",
    "CUB_200_2011",
)


def read_cub200(root: Path) -> ImageSet:
    images = _find(root)
    return replace(images, names=tuple(re.sub(r"^\d+\.", "", class_id) for class_id in images.ids))


def _find(root: Path) -> ImageSet:
    for folder in (root / ARCHIVE.folder / ARCHIVE.folder, root / ARCHIVE.folder, root, root / "cub200", root / "cub"):
        if (folder / "images.txt").is_file():
            return _read_tables(folder)
        if (folder / "train").is_dir() and any(name.startswith("001.") for name in subfolders(folder / "train")):
            return read_folder(folder)
    return _read_tables(fetch(ARCHIVE, root))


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
