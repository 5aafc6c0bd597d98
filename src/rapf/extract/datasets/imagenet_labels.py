"""The classes of ImageNet's validation images, where those are not sorted into folders."""

import csv
import io
import re
import tarfile
from pathlib import Path

from rapf.errors import RapfError, reason
from rapf.files import read_text

_DEVKIT = re.compile(r"(ILSVRC201[2-7]_)?devkit(_t12)?(\.tar\.gz|\.tgz|\.tar)?")
_TRUTH = re.compile(r"ILSVRC(2012|\d+_clsloc)_validation_ground_truth\.txt")
_IDS = re.compile(r"map_clsloc\.txt|meta(_clsloc)?\.mat")


def validation_labels(folders: list[Path], images: Path) -> dict[str, str]:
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


def _devkit_labels(files: dict[str, bytes]) -> dict[str, str]:
    """The ground truth holds the devkit's own ids, which are not ranks in sorted order."""
    from scipy.io import loadmat

    truth, ids = (min(filter(pattern.fullmatch, files), default="") for pattern in (_TRUTH, _IDS))
    if not (truth and ids):
        return {}
    if ids.endswith(".txt"):
        lines = [line.split() for line in files[ids].decode("utf-8-sig").strip().splitlines()]
        wnids = {int(line[1]): line[0] for line in lines}
    else:
        synsets = loadmat(io.BytesIO(files[ids]), squeeze_me=True)["synsets"]
        wnids = {int(synset[0]): str(synset["WNID"]) for synset in synsets}
    return {f"ILSVRC2012_val_{image:08}": wnids[int(word)] for image, word in enumerate(files[truth].split(), start=1)}
