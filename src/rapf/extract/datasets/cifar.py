"""CIFAR-100: the official Python archive, or a copy as class folders."""

import pickle
from dataclasses import replace
from pathlib import Path
from typing import Any

from rapf.errors import RapfError, reason
from rapf.extract.download import Archive, fetch
from rapf.extract.folders import read_folder
from rapf.extract.images import ImageSet, Item

ARCHIVE = Archive(
    "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz", "eb9058c3a382ffc7106e4002c42a8d85", "cifar-100-python"
)


class _ArrayUnpickler(pickle.Unpickler):
    """A pickle can run code. This one can only build NumPy arrays."""

    _ALLOWED = frozenset({
        ("numpy", "ndarray"),
        ("numpy", "dtype"),
        ("numpy._core.multiarray", "_reconstruct"),
        ("numpy._core.numeric", "_frombuffer"),
        ("_codecs", "encode"),
    })  # fmt: skip

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        if (module, name) not in self._ALLOWED:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}")
        return super().find_class(module, name)


def read_cifar100(root: Path) -> ImageSet:
    for folder in root / ARCHIVE.folder, root, root / "cifar100", root / "cifar-100":
        if (folder / "meta").is_file():
            return _read_pickles(folder)
        if (folder / "train" / "apple").is_dir():
            images = read_folder(folder)
            return replace(
                images, names=tuple("crab" if name == "cra" else name for name in images.names)
            )  # a common slip
    return _read_pickles(fetch(ARCHIVE, root))


def _read_pickles(folder: Path) -> ImageSet:
    try:
        names = tuple(map(_text, _unpickle(folder / "meta")["fine_label_names"]))
        train, test = (_items(_unpickle(folder / split), split, names) for split in ("train", "test"))
    except (OSError, EOFError, LookupError, ValueError, pickle.UnpicklingError) as error:
        raise RapfError(
            f"{folder} is not a whole copy of CIFAR-100 ({reason(error)}). Delete it, and it will be fetched again."
        ) from error
    return ImageSet("cifar100", names, names, train, test, "official")


def _items(batch: dict[str, Any], split: str, names: tuple[str, ...]) -> list[Item]:
    pixels = batch["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    rows = enumerate(zip(batch["fine_labels"], pixels, strict=True))
    return [Item(f"{names[label]}/{split}-{row}", int(label), image) for row, (label, image) in rows]


def _unpickle(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {_text(key): value for key, value in _ArrayUnpickler(file, encoding="bytes").load().items()}


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value
