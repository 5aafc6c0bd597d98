"""Small pictures of a cache's test images, for a page."""

import io
from collections.abc import Sequence

from PIL import Image

from rapf.cache.embeddings import Cache
from rapf.extract.images import try_decode
from rapf.extract.locate import is_upright, look_for_images
from rapf.files import PathLike

_LONGEST_SIDE = 192  # pixels


def make_thumbnails(cache: Cache, rows: Sequence[int], root: PathLike | None) -> tuple[dict[int, bytes], list[str]]:
    """Return a JPEG file for each of these test rows, turned as it was for the encoder, and why any has none."""
    (items, faults), found = look_for_images(cache, "test", rows, root), {}
    for position, item in items.items():
        if isinstance(picture := try_decode(item, is_upright(cache, item)), str):
            faults.append(f"Could not read {picture}.")
            continue
        picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE), Image.Resampling.LANCZOS)
        picture.info.clear()  # a page is passed on, and a photo's comments should not go with it
        is_tiny = max(picture.size) <= _LONGEST_SIDE // 2  # the page enlarges it, and so any artefact
        picture.save(stream := io.BytesIO(), "JPEG", quality=95 if is_tiny else 75, subsampling=0 if is_tiny else 2)
        found[rows[position]] = stream.getvalue()
    return found, faults
