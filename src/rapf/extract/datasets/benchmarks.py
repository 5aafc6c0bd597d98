"""The paper's datasets: finding each in its usual layouts, or else downloading it."""

import csv
import io
import json
import re
import shutil
import tarfile
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from rapf.cache import limits
from rapf.cache.sources import image_files, is_image, subfolders
from rapf.errors import RapfError, missing_extra, reason, some
from rapf.extract.folders import class_items, read_folder
from rapf.extract.images import ImageSet, Item, Member
from rapf.extract.imports.stored import PICKLE_FAULTS, as_text, unpickle
from rapf.extract.text_tables import has_papers_names
from rapf.files import acquire, file_hash, read_text
from rapf.terminal import log


@dataclass(frozen=True)
class Archive:
    url: str
    md5: str
    folder: str  # the folder that it unpacks to


ARCHIVES = {
    "cifar100": Archive(
        "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",
        "eb9058c3a382ffc7106e4002c42a8d85",
        "cifar-100-python",
    ),
    "cub200": Archive(
        "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
        "97eceeb196236b17998738112f37df78",
        "CUB_200_2011",
    ),
    "imagenet-r": Archive(
        "https://people.eecs.berkeley.edu/~hendrycks/imagenet-r.tar", "a61312130a589d0ca1a8fca1f2bd3337", "imagenet-r"
    ),
}

_OTHER_SPLIT = (
    "This copy of CUB-200 does not have the official split, which the paper uses; one of 9,430 and 2,358 images is "
    "common, and its accuracies are not comparable. Use CUB_200_2011.tgz, whose train_test_split.txt gives the split."
)
_OTHER_NUMBERS = (
    "These folders lack CUB-200's numbers (001.Black_footed_Albatross), so the classes are numbered in another order "
    "than in the authors' order file."
)
_OTHER_NAMES = (
    "These names of ImageNet-R's classes are not the paper's, so its accuracies are not comparable with the paper's. "
    "Give the authors' imagenet_R_classes.txt with --class-file."
)
_SPLITS = "train", "test"
_WNID = re.compile(r"n\d{8}")
_HOMES = "imagenet(1k|2012)?|ilsvrc(2012|12)|imagenetobjectlocalizationchallenge"
_BELOW_HOME = ".", "ILSVRC/Data/CLS-LOC", "Data/CLS-LOC", "CLS-LOC"
_TRAIN = "train", "ILSVRC2012_img_train", "ILSVRC2012_img_train.tar"
_VAL = "val", "valid", "validation", "ILSVRC2012_img_val", "ILSVRC2012_img_val.tar", "test"
_DEVKIT = re.compile(r"(ILSVRC201[2-7]_)?devkit(_t12)?(\.tar\.gz|\.tgz|\.tar)?")
_TRUTH = re.compile(r"ILSVRC(2012|\d+_clsloc)_validation_ground_truth\.txt")
_IDS = re.compile(r"map_clsloc\.txt|meta(_clsloc)?\.mat")


def places(root: Path, names: str, depth: int = 2) -> list[Path]:
    """Return where a dataset may lie: in folders whose letters and digits match `names`, and then in `root` itself."""
    inner = subfolders(root) if depth and root.is_dir() else {}
    homes = [path for name, path in inner.items() if re.fullmatch(names, re.sub(r"[\W_]", "", name.lower()))]
    return [*(place for home in homes for place in places(home, names, depth - 1)), root]


def fetch(dataset: str, root: Path, may_fetch: bool) -> Path:
    """Unpack the archive in `root`, downloading it if it is not there. The folder appears whole or not at all."""
    if not may_fetch:
        raise RapfError(f"{dataset} is not in {root}.")
    archive = ARCHIVES[dataset]
    file, folder = root / archive.url.rpartition("/")[2], root / archive.folder
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise RapfError(f"{folder} does not hold the dataset in a known layout. Move it away, and it will be fetched.")
    root.mkdir(parents=True, exist_ok=True)
    with acquire(root / f".{file.name}.lock", f"fetching {file.name}"):
        if folder.is_dir() and any(folder.iterdir()):  # another process fetched it meanwhile
            return folder
        if not file.exists():
            _download(archive, file)
        elif file_hash(file, "md5") != archive.md5:
            raise RapfError(
                f"{file} does not have the published MD5, {archive.md5}. Delete it, and it will be downloaded again."
            )
        return _unpack(file, folder)


def _download(archive: Archive, file: Path) -> None:
    from huggingface_hub.file_download import http_get  # for any address: it times out, retries and resumes

    remedy = f"Try again, or put {file.name} in {file.parent} yourself (--root names another folder)."
    part = file.with_name(f"{file.name}.part")
    log.info("Downloading %s to %s.", archive.url, file.parent)
    try:
        with part.open("ab") as stream:
            http_get(archive.url, stream, resume_size=stream.tell(), headers={"Accept-Encoding": "identity"})
    except Exception as error:  # the kinds depend on the release of huggingface_hub
        kept = f"The next run resumes from {part.name}, unless you delete it."
        raise RapfError(f"Could not download {archive.url}: {reason(error)}. {remedy} {kept}") from error
    part.replace(file)
    if file_hash(file, "md5") != archive.md5:
        file.unlink()
        raise RapfError(f"What came from {archive.url} does not have the published MD5. {remedy}")


def _unpack(file: Path, folder: Path) -> Path:
    log.info("Unpacking %s.", file)
    scratch = folder.with_name(f".unpacking-{folder.name}")
    shutil.rmtree(scratch, ignore_errors=True)  # a killed run's
    try:
        with tarfile.open(file) as tar:
            tar.extractall(scratch, filter=_plain_member)
        return (scratch / folder.name).rename(folder)
    except (tarfile.TarError, EOFError, OSError) as error:
        raise RapfError(f"Could not unpack {file}: {reason(error)}. Check the free space, or delete it.") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _plain_member(member: tarfile.TarInfo, destination: str) -> tarfile.TarInfo:
    """The datasets hold no links, and links are how archives have got past the standard filter."""
    if not (member.isfile() or member.isdir()):
        raise tarfile.TarError(f"{member.name} is neither a file nor a folder")
    return tarfile.data_filter(member, destination)


def read_cub200(root: Path, may_fetch: bool) -> ImageSet:
    images = _find_cub(root, may_fetch)
    if not all(re.match(r"\d+\.", class_id) for class_id in images.ids):
        images = replace(images, caveats={"classes": _OTHER_NUMBERS})
    if images.split != "official" and (len(images.train), len(images.test)) != (5_994, 5_794):
        images = replace(images, caveats=images.caveats | {"split": _OTHER_SPLIT})
    return replace(images, names=tuple(re.sub(r"^\d+\.", "", class_id) for class_id in images.ids))


def _find_cub(root: Path, may_fetch: bool) -> ImageSet:
    for folder in places(root, "cub(200)?(2011)?"):
        if (folder / "images.txt").is_file():
            return _read_cub_lists(folder)
        if _has_birds(folder / "train") or _has_birds(folder):
            return read_folder(folder)
        if _has_birds(folder / "images"):
            return read_folder(folder / "images")
    return _read_cub_lists(fetch("cub200", root, may_fetch))


def _has_birds(folder: Path) -> bool:
    return folder.is_dir() and any(re.match(r"(001\.)?Black.footed", name, re.I) for name in subfolders(folder))


def _read_cub_lists(folder: Path) -> ImageSet:
    folder = folder.resolve()
    splits: dict[str, list[Item]] = {"1": [], "0": []}
    try:
        tables = "classes", "images", "image_class_labels", "train_test_split"
        classes, paths, image_class, is_train = (_cub_list(folder / f"{name}.txt") for name in tables)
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


def _cub_list(path: Path) -> dict[str, str]:
    return dict(re.findall(r"(?m)^ *(\d+)[ \t]+(.*\S)", read_text(path, "CUB-200 list")))


def read_imagenet_r(root: Path, may_fetch: bool) -> ImageSet:
    """ImageNet-R has no official split, so it comes back unsplit unless its folders are split already."""
    homes = places(root, "imagenetr")
    folder = next((home for home in homes if 0 < len(_wnids(home) or _wnids(home / "train")) <= 200), None)
    folder = folder or fetch("imagenet-r", root, may_fetch)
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


def read_imagenet(root: Path, dataset: str, classes: int) -> ImageSet:
    """Read the first `classes` ids in sorted order. The paper's ImageNet-100 is the first hundred."""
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
        tars = _members(train) if train.is_file() and train.suffix else {tar.name: tar for tar in train.glob("*.tar")}
        archives: dict[str, Path | Member] = {Path(its).stem: tars[its] for its in tars if _WNID.match(its)}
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
        found = image_files(val) if val.is_dir() else _members(val).items()
        if images := [(name, source) for name, source in found if is_image(name)]:
            break
    else:
        raise RapfError(f"{folder} has no validation images. Put ILSVRC2012_img_val.tar there, or unpack it to val/.")
    above = folder.parents[:3] if folder.name == "CLS-LOC" else ()  # Kaggle's labels lie beside ILSVRC/
    truth, labels = _validation_labels([folder, *above, *homes], val), {wnid: label for label, wnid in enumerate(ids)}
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
                infos = {Path(info.name).name: info for info in tar if info.isfile()}
    except tarfile.TarError as error:
        raise RapfError(f"{path} is cut short or is not a plain tar ({reason(error)}). Fetch it again.") from error
    return {name: Member(path, infos[name].offset_data, infos[name].size) for name in sorted(infos) if name[0] != "."}


def _validation_labels(folders: list[Path], images: Path) -> dict[str, str]:
    """Return each image's WordNet id by the stem of its name, from Kaggle's table or a devkit in one of `folders`."""
    tables = [path for folder in folders if (path := folder / "LOC_val_solution.csv").is_file()]
    devkits = [path for folder in folders for path in sorted(folder.glob("*devkit*")) if _DEVKIT.fullmatch(path.name)]
    for path in *tables, *devkits:
        try:
            if labels := _kaggle_labels(path) if path in tables else _devkit_labels(_devkit_files(path)):
                return labels
        except (LookupError, ValueError, EOFError, tarfile.TarError) as error:
            raise RapfError(
                f"Could not read ImageNet's validation labels in {path}: {reason(error)}. Fetch them again."
            ) from error
    lacking = f"{devkits[0]} lacks their labels" if devkits else "their labels are missing"
    raise RapfError(
        f"The validation images in {images} are not sorted into class folders, and {lacking}. "
        f"Put ILSVRC2012_devkit_t12.tar.gz, or Kaggle's LOC_val_solution.csv, in {folders[0]}."
    )


def _kaggle_labels(path: Path) -> dict[str, str]:
    rows = csv.DictReader(read_text(path, "list of labels").splitlines(), restval="")
    return {row["ImageId"]: row["PredictionString"].split()[0] for row in rows}


def _devkit_files(devkit: Path) -> dict[str, bytes]:
    """Return the files that give the labels by name, from the devkit's folder or its archive."""

    def wanted(name: str) -> bool:
        return bool(_TRUTH.fullmatch(name) or _IDS.fullmatch(name))

    if devkit.is_dir():
        return {path.name: path.read_bytes() for path in devkit.rglob("*") if wanted(path.name)}
    with tarfile.open(devkit) as tar:
        members = {name: info for info in tar if wanted(name := Path(info.name).name)}
        return {name: (tar.extractfile(info) or io.BytesIO()).read() for name, info in members.items()}


def _devkit_labels(contents: dict[str, bytes]) -> dict[str, str]:
    """The ground truth holds the devkit's own ids, which are not ranks in sorted order."""
    from scipy.io import loadmat

    truth, ids = (min(filter(pattern.fullmatch, contents), default="") for pattern in (_TRUTH, _IDS))
    if not (truth and ids):
        return {}
    if ids.endswith(".txt"):
        lines = [line.split() for line in contents[ids].decode("utf-8-sig").strip().splitlines()]
        wnids = {int(line[1]): line[0] for line in lines}
    else:
        synsets = loadmat(io.BytesIO(contents[ids]), squeeze_me=True)["synsets"]
        wnids = {int(synset[0]): str(synset["WNID"]) for synset in synsets}
    return {f"ILSVRC2012_val_{n:08}": wnids[int(word)] for n, word in enumerate(contents[truth].split(), start=1)}


def read_cifar100(root: Path, may_fetch: bool) -> ImageSet:
    images = _find_cifar(root, may_fetch)
    return replace(images, names=tuple("crab" if name == "cra" else name for name in images.names))  # a common slip


def _find_cifar(root: Path, may_fetch: bool) -> ImageSet:
    for folder in places(root, "cifar100(python|dataset|images|png|parquet)?|data"):
        if (folder / "meta").is_file():
            return _read_pickles(folder)
        if (folder / "train" / "apple").is_dir() or all((folder / name).is_dir() for name in ("apple", "baby")):
            return read_folder(folder)
        if any(folder.glob("train*.parquet")):
            return _read_parquet(folder)
    return _read_pickles(fetch("cifar100", root, may_fetch))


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
