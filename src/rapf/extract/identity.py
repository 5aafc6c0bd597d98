"""What a cache records of its images, so that it knows them again anywhere: their keys, and hashes of their bytes."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rapf.cache.embeddings import Provenance
from rapf.cache.extras import packed_keys
from rapf.cache.places import place_of
from rapf.cache.sources import DIGEST_BYTES, folder_content, folder_listing
from rapf.extract.images import ImageSet, Item, digests


class Identity:
    """Each image is read at most once for it, and none if an `earlier` cache saw the same files at the same times."""

    def __init__(self, images: ImageSet, earlier: Iterable[Provenance]) -> None:
        self._images, self._state = images, images.digest()
        self._earlier = next((origin for origin in earlier if origin.images_state == self._state), None)

    @cached_property
    def content(self) -> str:
        """A hash that changes with any image, label or side of the split, and not with where the dataset lies."""
        if self._earlier and self._earlier.images_content:
            return self._earlier.images_content
        images = self._images
        digest = hashlib.sha256(repr((len(images.train), images.benchmark is None)).encode())
        for item in *images.train, *images.test:
            digest.update(repr((images.key_of(item), item.label, self._digests[id(item)])).encode())
        return digest.hexdigest()

    def extras(self, items: list[Item]) -> dict[str, list[NDArray[np.uint8]]]:
        """Return the cache's arrays that say which images these rows are of."""
        joined = np.frombuffer(b"".join(self._digests[id(item)] for item in items), np.uint8)
        return {"images": [packed_keys(map(self._images.key_of, items))], "digests": [joined.reshape(-1, DIGEST_BYTES)]}

    def recorded_in(self, origin: Provenance, cache: Path) -> Provenance:
        """Return the provenance of a cache of these images, as they lie now."""
        images, earlier, listing, content = self._images, self._earlier, None, None
        if earlier and earlier.folder_state == images.folder_state:
            listing, content = earlier.folder_listing, earlier.folder_content
        elif images.source and images.folder:
            known = {str(item.source): self._digests[id(item)] for item in (*images.train, *images.test)}
            listing, content = folder_listing(images.folder), folder_content(images.folder, known)
        return replace(
            origin,
            dataset=images.dataset,
            source=images.source,
            files=images.files,
            places=(place_of(images.source or images.root or "", images.benchmark, cache),),
            folder_state=images.folder_state,
            folder_listing=listing,
            folder_content=content,
            images_state=self._state,
            images_content=self.content,
        )

    @cached_property
    def _digests(self) -> dict[int, bytes]:
        """By each item's id, since its pixels cannot be hashed and its key may be on both sides of the split."""
        items = [*self._images.train, *self._images.test]
        return {id(item): digest.tobytes() for item, digest in zip(items, digests(items), strict=True)}
