"""Dividing images into training and test: by a seed, or by the authors' kind of split file."""

import hashlib
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

from rapf.errors import RapfError, some
from rapf.extract.folders import IMAGE_ENDINGS, canonical
from rapf.extract.images import ImageSet, Item
from rapf.files import read_text
from rapf.terminal import log


def seeded_split(images: ImageSet, test_fraction: float, seed: int) -> ImageSet:
    """Hold out a share of each class. A class with two or more images is on both sides.

    Images are ranked by a hash of seed and name, so the split is the same on any system and with any library.
    """
    if not 0 < test_fraction < 1:
        raise RapfError(f"The test fraction cannot be {test_fraction}. Give a share between 0 and 1, such as 0.2.")
    keys = defaultdict(list)
    for item in images.train:
        keys[item.label].append(item.key)
    held_out = set()
    for members in keys.values():
        members.sort(key=lambda key: hashlib.sha256(f"{seed}/{key}".encode()).digest())
        held_out.update(members[: min(max(round(test_fraction * len(members)), 1), len(members) - 1)])
    return replace(
        images,
        train=[item for item in images.train if item.key not in held_out],
        test=[item for item in images.train if item.key in held_out],
        split=f"{test_fraction:.0%} of each class held out, seed {seed}",
    )


def file_split(images: ImageSet, path: Path) -> ImageSet:
    """Divide the images as a file says: a line `train`, a path a line, a line `test`, a path a line."""
    listed = _read_split_file(path)
    everything = [*images.train, *images.test]
    by_key: dict[str, Item] = {item.key: item for item in everything}
    if len(by_key) < len(everything):
        raise RapfError(
            f"The training and test folders share file names, so the paths in {path} are ambiguous. "
            "Leave out --split-file, or use it on the unsplit dataset."
        )
    wanted = [*listed["train"], *listed["test"]]
    if absent := [key for key in wanted if key not in by_key]:
        raise RapfError(
            f"The split file {path} lists images that the dataset lacks: {some(absent)}. "
            "Its paths must read <class folder>/<file>. Check that the dataset is complete."
        )
    if unlisted := sorted(by_key.keys() - set(wanted)):
        log.warning("These images are not in the split file and are left out: %s.", some(unlisted))
    train, test = ([by_key[key] for key in sorted(listed[side])] for side in ("train", "test"))
    return replace(images, train=train, test=test, split=f"the file {canonical(path.name)}")


def _read_split_file(path: Path) -> dict[str, list[str]]:
    remedy = "It should have a line `train`, image paths, a line `test`, and image paths."
    listed: dict[str, list[str]] = {"train": [], "test": []}
    side, stray = None, []
    for raw in read_text(path, "split file").splitlines():
        line = canonical(raw.strip().strip('"')).replace("\\", "/").removeprefix("./")
        if line.lower() in listed:
            side = line.lower()
        elif line.lower().endswith(IMAGE_ENDINGS):
            if side is None:
                raise RapfError(f"The split file {path} lists {line} under no heading. {remedy}")
            listed[side].append(line)
        elif line:
            stray.append(line)
    if not all(listed.values()):
        raise RapfError(f"The split file {path} does not list both training and test images. {remedy}")
    if repeated := [key for key, times in Counter([*listed["train"], *listed["test"]]).items() if times > 1]:
        raise RapfError(f"The split file {path} lists {some(repeated)} more than once. List each image once.")
    if stray:
        log.info("These lines of the split file name no image and are passed over: %s.", some(stray))
    return listed
