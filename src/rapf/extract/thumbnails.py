"""Small pictures of a cache's test images, for a page."""

import io
from collections.abc import Sequence

from PIL import Image

from rapf.cache.embeddings import Cache
from rapf.errors import RapfError
from rapf.extract.images import try_decode
from rapf.extract.locate import find_images, is_upright
from rapf.files import PathLike

_LONGEST_SIDE = 192  # pixels


def make_thumbnails(cache: Cache, rows: Sequence[int], root: PathLike | None) -> dict[int, bytes]:
    """Return a JPEG file for each of these test rows, turned as it was for the encoder."""
    upright, found = is_upright(cache), {}
    for row, item in zip(rows, find_images(cache, "test", rows, root), strict=True):
        if isinstance(picture := try_decode(item, upright), str):
            raise RapfError(f"Could not read {picture}.")
        picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE), Image.Resampling.LANCZOS)
        picture.info.clear()  # a page is passed on, and a photo's comments should not go with it
        is_tiny = max(picture.size) <= _LONGEST_SIDE // 2  # the page enlarges it, and so any artefact
        picture.save(stream := io.BytesIO(), "JPEG", quality=95 if is_tiny else 75, subsampling=0 if is_tiny else 2)
        found[row] = stream.getvalue()
    return found
