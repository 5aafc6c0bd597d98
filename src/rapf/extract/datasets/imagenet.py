"""ImageNet-1K, its first hundred classes, and ImageNet-R."""

import re
import tarfile
from dataclasses import replace
from itertools import product
from pathlib import Path

from rapf.cache.sources import image_files, is_image, subfolders
from rapf.errors import RapfError, reason, some
from rapf.extract.class_names import has_papers_names
from rapf.extract.datasets.imagenet_labels import validation_labels
from rapf.extract.download import Archive, fetch, places
from rapf.extract.folders import class_items, read_folder
from rapf.extract.images import ImageSet, Item, Member
from rapf.files import read_text

R_ARCHIVE = Archive(
    "https://people.eecs.berkeley.edu/~hendrycks/imagenet-r.tar", "a61312130a589d0ca1a8fca1f2bd3337", "imagenet-r"
)

_OTHER_NAMES = (
    "These names of ImageNet-R's classes are not the paper's, so its accuracies are not comparable with the paper's. "
    "Give the authors' imagenet_R_classes.txt with --class-file."
)
_WNID = re.compile(r"n\d{8}")
_HOMES = "imagenet(1k|2012)?|ilsvrc(2012|12)|imagenetobjectlocalizationchallenge"
_BELOW_HOME = ".", "ILSVRC/Data/CLS-LOC", "Data/CLS-LOC", "CLS-LOC"
_TRAIN = "train", "ILSVRC2012_img_train", "ILSVRC2012_img_train.tar"
_VAL = "val", "valid", "validation", "ILSVRC2012_img_val", "ILSVRC2012_img_val.tar", "test"


def read_imagenet1k(root: Path) -> ImageSet:
    return _read_imagenet(root, "imagenet1k", 1000)


def read_imagenet100(root: Path) -> ImageSet:
    """The paper's ImageNet-100 is the first hundred ids in sorted order. Other sets share the name."""
    return _read_imagenet(root, "imagenet100", 100)


def read_imagenet_r(root: Path) -> ImageSet:
    """ImageNet-R has no official split, so it comes back unsplit unless its folders are split already."""
    homes = places(root, "imagenetr")
    folder = next((home for home in homes if 0 < len(_wnids(home) or _wnids(home / "train")) <= 200), None)
    folder = folder or fetch(R_ARCHIVE, root)
    images = read_folder(folder)
    readme = read_text(folder / "README.txt", "README") if (folder / "README.txt").is_file() else ""
    listed = dict(re.findall(r"^(n\d{8})[ \t]+(.*\S)", readme, re.MULTILINE))
    known = listed if listed.keys() >= set(images.ids) else _clip_names()
    names = tuple(known.get(wnid, wnid) for wnid in images.ids)
    caveats = {} if has_papers_names("imagenet-r", names) else {"names": _OTHER_NAMES}
    return replace(images, names=names, caveats=images.caveats | caveats)


def _clip_names() -> dict[str, str]:
    """Return the names that CLIP is evaluated with, by WordNet id, in sorted order."""
    from open_clip import IMAGENET_CLASSNAMES
    from timm.data import ImageNetInfo

    return dict(zip(ImageNetInfo().label_names(), IMAGENET_CLASSNAMES, strict=True))


def _wnids(folder: Path) -> list[str]:
    return [name for name in subfolders(folder) if _WNID.fullmatch(name)] if folder.is_dir() else []


def _read_imagenet(root: Path, dataset: str, classes: int) -> ImageSet:
    home, train, archives = _find_training_images(root, dataset)
    names = _clip_names()
    ids, caveats = tuple(sorted({*_wnids(train), *archives})[:classes]), {}
    if others := sorted(set(ids) - set(list(names)[:classes])):
        caveats["classes"] = (
            f"These are not the classes of the paper's {dataset}, which are the first {classes} of ImageNet's sorted "
            f"ids: {len(others)} are others ({some(others, 3)}). Accuracies are not comparable with the paper's. "
            "For its classes, point --root at the whole of ImageNet."
        )
    items = class_items(train, ids) if train.is_dir() else []
    unpacked = {item.label for item in items}
    for label, wnid in enumerate(ids):
        if label not in unpacked and wnid in archives:
            members = _members(archives[wnid]).items()
            items += [Item(f"{wnid}/{name}", label, member) for name, member in members if is_image(name)]
    items.sort(key=lambda item: item.label)
    test = _validation_items(train.parent, ids, [home, root])
    return ImageSet(
        dataset, ids, tuple(names.get(wnid, wnid) for wnid in ids), items, test, "official", caveats=caveats
    )


def _find_training_images(root: Path, dataset: str) -> tuple[Path, Path, dict[str, Path | Member]]:
    """Return ImageNet's folder, the folder or archive of training images, and the classes' own archives in that."""
    # The whole of ImageNet comes before a folder called imagenet100, which may well be another hundred.
    homes = [*places(root, _HOMES)[:-1], *places(root, dataset), *([root.parent] if root.name in _TRAIN else [])]
    for home, below, name in product(homes, _BELOW_HOME, _TRAIN):
        train = (home / below).resolve() / name
        files = (
            _members(train) if train.suffix and train.is_file() else {path.name: path for path in train.glob("*.tar")}
        )
        archives: dict[str, Path | Member] = {
            wnid: file for its, file in files.items() if _WNID.fullmatch(wnid := its.removesuffix(".tar"))
        }
        if archives or _wnids(train):
            return home, train, archives
    raise RapfError(
        f"ImageNet is not in {root}, and its licence rules out an automatic download. From https://image-net.org, "
        f"fetch ILSVRC2012_img_train.tar, ILSVRC2012_img_val.tar and ILSVRC2012_devkit_t12.tar.gz to {root}; they "
        "need no unpacking. If you have a copy, Kaggle's included, name its folder with --root."
    )


def _validation_items(folder: Path, ids: tuple[str, ...], homes: list[Path]) -> list[Item]:
    for val in (folder / name for name in _VAL if (folder / name).exists()):
        if _wnids(val):
            return class_items(val, ids)
        files = image_files(val) if val.is_dir() else _members(val).items()
        if images := [(name, source) for name, source in files if is_image(name)]:
            break
    else:
        raise RapfError(f"{folder} has no validation images. Put ILSVRC2012_img_val.tar there, or unpack it to val/.")
    above = folder.parents[:3] if folder.name == "CLS-LOC" else ()  # Kaggle's labels lie beside ILSVRC/
    truth, labels = validation_labels([folder, *above, *homes], val), {wnid: label for label, wnid in enumerate(ids)}
    items = []
    for name, source in images:
        if (wnid := truth.get(Path(name).stem)) is None:
            raise RapfError(f"ImageNet's validation labels do not cover {val / name}. Remove it, or fetch them again.")
        if wnid in labels:
            items.append(Item(f"{wnid}/{name}", labels[wnid], source))
    return sorted(items, key=lambda item: item.key)


def _members(archive: Path | Member) -> dict[str, Member]:
    """Return the visible files of an uncompressed tar by name, sorted. The tar may itself lie within another."""
    path, start = (archive.archive, archive.offset) if isinstance(archive, Member) else (archive, 0)
    try:
        with path.open("rb") as file:
            file.seek(start)
            with tarfile.open(fileobj=file, mode="r:") as tar:
                files = {
                    Path(info.name).name: Member(path, info.offset_data, info.size) for info in tar if info.isfile()
                }
    except tarfile.TarError as error:
        raise RapfError(f"{path} is cut short or is not a plain tar ({reason(error)}). Fetch it again.") from error
    return {name: files[name] for name in sorted(files) if not name.startswith(".")}
