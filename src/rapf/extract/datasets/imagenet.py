"""ImageNet-1K, its first hundred classes, and ImageNet-R."""

import csv
import io
import re
import tarfile
from dataclasses import replace
from pathlib import Path

from rapf.cache.sources import image_files, subfolders
from rapf.errors import RapfError, reason, some
from rapf.extract.download import Archive, fetch, places
from rapf.extract.folders import class_items, read_folder
from rapf.extract.images import ImageSet, Item
from rapf.files import read_text

R_ARCHIVE = Archive(
    "https://people.eecs.berkeley.edu/~hendrycks/imagenet-r.tar", "a61312130a589d0ca1a8fca1f2bd3337", "imagenet-r"
)

_OTHER_NAMES = (
    "ImageNet-R's README.txt is missing or names no classes, so they have ImageNet's names, which are not the paper's. "
    "Give the authors' imagenet_R_classes.txt with --class-file."
)
_WNID = re.compile(r"n\d{8}")
_KAGGLE = "ILSVRC/Data/CLS-LOC"
_DEVKIT = "ILSVRC2012_devkit_t12"
_DEVKIT_FILES = "data/meta.mat", "data/ILSVRC2012_validation_ground_truth.txt"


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
    names = dict(re.findall(r"^(n\d{8})[ \t]+(.*\S)", readme, re.MULTILINE))
    if names.keys() >= set(images.ids):
        return replace(images, names=tuple(names[wnid] for wnid in images.ids))
    known = _clip_names()
    return replace(images, names=tuple(known.get(wnid, wnid) for wnid in images.ids), caveats={"names": _OTHER_NAMES})


def _clip_names() -> dict[str, str]:
    """Return the names that CLIP is evaluated with, by WordNet id, in sorted order."""
    from open_clip import IMAGENET_CLASSNAMES
    from timm.data import ImageNetInfo

    return dict(zip(ImageNetInfo().label_names(), IMAGENET_CLASSNAMES, strict=True))


def _wnids(folder: Path) -> list[str]:
    return [name for name in subfolders(folder) if _WNID.fullmatch(name)] if folder.is_dir() else []


def _read_imagenet(root: Path, dataset: str, classes: int) -> ImageSet:
    # The whole of ImageNet comes before a folder called imagenet100, which may well be another hundred.
    homes = places(root, "imagenet(1k|2012)?|ilsvrc(2012|12)|imagenetobjectlocalizationchallenge")[:-1]
    homes += places(root, dataset)
    found = [(home, folder) for home in homes for folder in (home, home / _KAGGLE) if _wnids(folder / "train")]
    if not found:
        raise RapfError(
            f"ImageNet is not in {root}, and its licence rules out an automatic download. From https://image-net.org, "
            f"fetch ILSVRC2012_img_train.tar, ILSVRC2012_img_val.tar and {_DEVKIT}.tar.gz. Unpack the images to "
            f"{root / 'imagenet'}/train/<wnid>/ and {root / 'imagenet'}/val/, and leave the devkit beside those two "
            "folders. If you have a copy, Kaggle's included, name its folder with --root."
        )
    home, folder = (path.resolve() for path in found[0])
    names = _clip_names()
    ids, caveats = tuple(_wnids(folder / "train")[:classes]), {}
    if others := sorted(set(ids) - set(list(names)[:classes])):
        caveats["classes"] = (
            f"These are not the classes of the paper's {dataset}, which are the first {classes} of ImageNet's sorted "
            f"ids: {len(others)} are others ({some(others, 3)}). Accuracies are not comparable with the paper's. "
            "For its classes, point --root at the whole of ImageNet."
        )
    train, test = class_items(folder / "train", ids), _validation_items(home, folder, ids)
    return ImageSet(
        dataset, ids, tuple(names.get(wnid, wnid) for wnid in ids), train, test, "official", caveats=caveats
    )


def _validation_items(home: Path, folder: Path, ids: tuple[str, ...]) -> list[Item]:
    names = "val", "valid", "validation", "ILSVRC2012_img_val", "test"
    candidates = [folder / name for name in names if (folder / name).is_dir()]
    if not candidates:
        raise RapfError(f"{folder} has no val folder. Unpack ILSVRC2012_img_val.tar to {folder / 'val'}.")
    if _wnids(candidates[0]):
        return class_items(candidates[0], ids)
    truth, labels = _validation_truth(home, folder), {wnid: label for label, wnid in enumerate(ids)}
    items = []
    for name, path in image_files(candidates[0]):
        if (wnid := truth.get(Path(name).stem)) is None:
            raise RapfError(f"ImageNet's validation labels do not cover {path}. Remove it, or fetch the labels again.")
        if wnid in labels:
            items.append(Item(f"{wnid}/{name}", labels[wnid], path))
    return sorted(items, key=lambda item: item.key)


def _validation_truth(home: Path, folder: Path) -> dict[str, str]:
    """Return the WordNet id of each validation image, for a val folder that is not sorted into classes."""
    kaggle_home = Path(str(folder).removesuffix(str(Path(_KAGGLE))))
    try:
        if (solution := kaggle_home / "LOC_val_solution.csv").is_file():
            rows = csv.DictReader(read_text(solution, "list of labels").splitlines())
            return {row["ImageId"]: row["PredictionString"].split()[0] for row in rows}
        if (home / _DEVKIT).is_dir():
            return _devkit_truth(*((home / _DEVKIT / name).read_bytes() for name in _DEVKIT_FILES))
        if (archive := home / f"{_DEVKIT}.tar.gz").is_file():
            with tarfile.open(archive) as tar:
                return _devkit_truth(
                    *((tar.extractfile(f"{_DEVKIT}/{name}") or io.BytesIO()).read() for name in _DEVKIT_FILES)
                )
    except (LookupError, ValueError, EOFError, tarfile.TarError) as error:
        raise RapfError(
            f"Could not read ImageNet's validation labels in {home}: {reason(error)}. Fetch them again."
        ) from error
    raise RapfError(
        f"The validation images in {folder} are not sorted into class folders, and their labels are missing. "
        f"Put {_DEVKIT}.tar.gz, or Kaggle's LOC_val_solution.csv, in {kaggle_home}."
    )


def _devkit_truth(meta: bytes, ground_truth: bytes) -> dict[str, str]:
    """The ground truth holds the devkit's own ids, which are not ranks in sorted order."""
    from scipy.io import loadmat

    synsets = loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
    wnids = {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
    return {f"ILSVRC2012_val_{image:08}": wnids[int(word)] for image, word in enumerate(ground_truth.split(), start=1)}
