"""Dividing images into training and test: by a seed, or by the authors' kind of split file."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Container
from dataclasses import replace
from pathlib import Path

from rapf.cache import limits
from rapf.cache.sources import is_image
from rapf.errors import RapfError, some
from rapf.extract.folders import TEST_WORDS, TRAIN_WORDS
from rapf.extract.images import ImageSet, Item
from rapf.files import canonical, read_text
from rapf.terminal import log

_SIDES = dict.fromkeys(TRAIN_WORDS, "train") | {word: "test" if "test" in word else "val" for word in TEST_WORDS}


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
    listed = {side: [_key(line, by_key) for line in lines] for side, lines in listed.items()}
    wanted = [*listed["train"], *listed["test"]]
    if repeated := [key for key, times in Counter(wanted).items() if times > 1]:
        raise RapfError(f"The split file {path} lists {some(repeated)} more than once. List each image once.")
    if absent := [key for key in wanted if key not in by_key]:
        raise RapfError(
            f"The split file {path} lists images that the dataset lacks: {some(absent)}. "
            "Its paths must read <class folder>/<file>. Check that the dataset is complete."
        )
    if unlisted := sorted(by_key.keys() - set(wanted)):
        log.warning("These images are not in the split file and are left out: %s.", some(unlisted))
    train, test = ([by_key[key] for key in sorted(listed[side])] for side in ("train", "test"))
    return replace(images, train=train, test=test, split=f"the file {canonical(path.name)}")


def _key(line: str, keys: Container[str]) -> str:
    """Drop the folders above the class's, which depend on where the file's writer kept the dataset."""
    parts = line.split("/")
    return next((key for start in range(len(parts)) if (key := "/".join(parts[start:])) in keys), line)


def _read_split_file(path: Path) -> dict[str, list[str]]:
    remedy = "It should have a line `train`, image paths, a line `test`, and image paths; or `path,split` on each line."
    limits.TEXT_FILE.check_file(path)
    listed: dict[str, list[str]] = {"train": [], "test": [], "val": []}
    heading, stray = None, []
    for line in filter(None, (canonical(raw).strip() for raw in read_text(path, "split file").splitlines())):
        cells = _cells(line)
        sides = [_SIDES[word] for cell in cells if (word := cell.lower().strip("[]#: ")) in _SIDES]
        images = [cell for cell in cells if is_image(cell)]
        if len(sides) == len(cells) == 1:
            heading = sides[0]
        elif not cells or (line.startswith("#") and "/" not in line.partition(" ")[0]):
            continue
        elif len(images) == 1 and len(sides) <= 1:
            if (side := sides[0] if sides else heading) is None:
                raise RapfError(f"The split file {path} has '{line}' under no heading and with no split. {remedy}")
            listed[side].append(images[0].replace("\\", "/"))
        elif images or (heading and not re.search(r"[/\\]", line)):  # it may be a heading, of a part that is neither
            raise RapfError(f"The line '{line}' of the split file {path} is neither a heading nor one image. {remedy}")
        else:
            stray.append(line)
    if not (listed["train"] and (listed["test"] or listed["val"])):
        raise RapfError(f"The split file {path} does not list both training and test images. {remedy}")
    if stray:
        log.info("These lines of the split file name no image and are passed over: %s.", some(stray))
    return {"train": listed["train"], "test": listed["test"] or listed["val"]}


def _cells(line: str) -> list[str]:
    """Split a spreadsheet's line. A comma or a semicolon may be in a file's name, so a path is looked for first."""
    line = re.sub(r"(?<=\.\w{3})\s+\d+$|(?<=\.\w{4})\s+\d+$", "", line)  # `path 3`: the folder gives the label
    whole = line.strip(',;"\t ')
    cells = [cell.strip().strip('"') for cell in re.split(r'[\t,;](?=(?:[^"]*"[^"]*")*[^"]*$)', line)]
    cells = [cell for cell in cells if cell]
    has_columns = cells and (cells[0].lower() in _SIDES or cells[0].isdecimal() or is_image(cells[0]))
    return [whole] if is_image(whole) and not has_columns else cells
