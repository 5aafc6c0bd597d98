"""CIFAR-100: the official Python archive, or a copy as class folders or as Hugging Face's parquet files."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rapf.cache import limits
from rapf.errors import RapfError, missing_extra, reason
from rapf.extract.datasets.benchmarks import fetch, places
from rapf.extract.folders import read_folder
from rapf.extract.images import ImageSet, Item
from rapf.extract.imports.stored import PICKLE_FAULTS, as_text, unpickle

_SPLITS = "train", "test"


def read_cifar100(root: Path) -> ImageSet:
    images = _find_cifar(root)
    return replace(images, names=tuple("crab" if name == "cra" else name for name in images.names))  # a common slip


def _find_cifar(root: Path) -> ImageSet:
    for folder in places(root, "cifar100(python|dataset|images|png|parquet)?|data"):
        if (folder / "meta").is_file():
            return _read_pickles(folder)
        if (folder / "train" / "apple").is_dir() or all((folder / name).is_dir() for name in ("apple", "baby")):
            return read_folder(folder)
        if any(folder.glob("train*.parquet")):
            return _read_parquet(folder)
    return _read_pickles(fetch("cifar100", root))


def _read_pickles(folder: Path) -> ImageSet:
    try:
        names = tuple(map(as_text, _unpickle(folder / "meta")["fine_label_names"]))
        train, test = (_pickled_items(_unpickle(folder / split), split, names) for split in _SPLITS)
    except (OSError, *PICKLE_FAULTS) as error:
        raise RapfError(
            f"{folder} is not a whole copy of CIFAR-100 ({reason(error)}). Delete it, and it will be fetched again."
        ) from error
    return ImageSet("cifar100", names, names, train, test, "official")


def _unpickle(path: Path) -> dict[str, Any]:
    limits.TEXT_FILE.check_file(path)
    return {as_text(key): value for key, value in unpickle(path.read_bytes()).items()}


def _pickled_items(batch: dict[str, Any], split: str, names: tuple[str, ...]) -> list[Item]:
    pixels = np.asarray(batch["data"]).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return _items(split, names, batch["fine_labels"], pixels)


def _items(split: str, names: tuple[str, ...], labels: Any, images: Any) -> list[Item]:
    if not set(labels) <= set(range(len(names))):
        raise ValueError(f"some {split} images have no label")
    rows = enumerate(zip(labels, images, strict=True))
    return [Item(f"{names[label]}/{split}-{row}", int(label), image) for row, (label, image) in rows]


def _read_parquet(folder: Path) -> ImageSet:
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError as error:
        raise missing_extra("CIFAR-100 as parquet", "parquet") from error
    try:
        tables = {
            split: pyarrow.concat_tables(map(parquet.read_table, sorted(folder.glob(f"{split}*.parquet"))))
            for split in _SPLITS
        }
        names = _parquet_names(tables["train"].schema.metadata or {})
        train, test = (
            _items(split, names, table["fine_label"].to_pylist(), map(_encoded, table["img"].to_pylist()))
            for split, table in tables.items()
        )
    except (pyarrow.ArrowException, OSError, LookupError, ValueError, TypeError) as error:
        raise RapfError(
            f"{folder} is not a whole copy of CIFAR-100 ({reason(error)}). It needs train*.parquet and "
            "test*.parquet, with the columns img and fine_label. Fetch them again."
        ) from error
    return ImageSet("cifar100", names, names, train, test, "official")


def _encoded(cell: dict[str, bytes] | bytes) -> Any:
    return np.frombuffer(cell["bytes"] if isinstance(cell, dict) else cell, np.uint8)


def _parquet_names(metadata: dict[bytes, bytes]) -> tuple[str, ...]:
    """Hugging Face stores the names with the table. Other writers drop them, and the labels are then the official."""
    if b"huggingface" in metadata:
        return tuple(json.loads(metadata[b"huggingface"])["info"]["features"]["fine_label"]["names"])
    return tuple(Path(__file__).with_name("cifar100-classes.txt").read_text().split())
