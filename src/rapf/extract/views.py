"""Random crops and flips: a cache's views of its training images, and the augmentation of methods on images."""

import hashlib
import math
from collections.abc import Iterator

import numpy as np
from PIL import Image

LEAST_AREA = 0.5  # of a view. A frozen encoder cannot learn to see through the tiny crops that training uses

_WIDEST = 4 / 3  # a crop's long side to its short one
_TRIES = 10


def random_crop(picture: Image.Image, least_area: float, random: np.random.Generator) -> Image.Image:
    """Return a part with sides from 3:4 to 4:3 and `least_area` of the picture or more, mirrored half of the time."""
    for _ in range(_TRIES):
        area = picture.width * picture.height * random.uniform(least_area, 1)
        aspect = _WIDEST ** random.uniform(-1, 1)
        width, height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < width <= picture.width and 0 < height <= picture.height:
            break
    else:  # the picture is long and thin, so take the largest part that fits
        width, height = (min(side, round(min(picture.size) * _WIDEST)) for side in picture.size)
    left, top = (int(random.integers(room + 1)) for room in (picture.width - width, picture.height - height))
    crop = picture.crop((left, top, left + width, top + height))
    return crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else crop


def views_of(picture: Image.Image, key: str, numbers: range, seed: int) -> Iterator[Image.Image]:
    """Yield these views of an image. Each has its own generator, so no other image or view has any effect on it."""
    for number in numbers:
        digest = hashlib.sha256(f"{seed} {number} {key}".encode(errors="backslashreplace")).digest()
        yield random_crop(picture, LEAST_AREA, np.random.default_rng(int.from_bytes(digest)))
