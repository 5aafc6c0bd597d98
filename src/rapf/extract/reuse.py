"""What earlier caches hold that an extraction need not encode again."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rapf.cache import container
from rapf.cache.embeddings import Floats
from rapf.cache.extras import packed_keys, unpacked_keys
from rapf.cache.hdf5 import CACHE, CacheHeader, read_header, read_rows, verify_cache
from rapf.errors import RapfError
from rapf.extract.encode import Text


class Donor(NamedTuple):
    path: Path
    header: CacheHeader

    @property
    def views(self) -> int:
        record = self.header.arrays.get("train/views")
        return record.shape[1] if record else 0

    def columns(self, split: str, name: str, chosen: Sequence[int]) -> Iterator[Floats]:
        """Yield these of each row's views or layers, in blocks of rows."""
        return (block[:, list(chosen)] for block in read_rows(self.path, split).extras[name])

    def keys(self, split: str) -> set[str]:
        return {key for block in read_rows(self.path, split).extras["images"] for key in unpacked_keys(block)}


class Earlier:
    """Caches that may serve, the likeliest first. Only one that is verified does."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.caches: list[Donor] = []
        self._verified: set[Path] = set()
        for path in dict.fromkeys(paths):
            with suppress(RapfError):  # absent or damaged, so of no use
                self.caches.append(Donor(path, read_header(path)))

    def first(self, wanted: Callable[[Donor], bool]) -> Donor | None:
        return next((donor for donor in self.caches if wanted(donor) and self._is_intact(donor.path)), None)

    def text(self, text_key: str) -> Text | None:
        for path, header in self.caches:
            if header.provenance.text_key == text_key:
                with suppress(RapfError), container.opened(path, CACHE) as file:
                    records = {name: record for name, record in header.arrays.items() if name in ("text", "prompts")}
                    arrays = container.verified_arrays(file, records)
                    return Text(arrays["text"], arrays.get("prompts", arrays["text"][:, None]))
        return None

    def with_features(self, images_keys: Sequence[str], layers: tuple[str, ...]) -> Donor | None:
        """Return a cache of the same images and encoder, which has at least these layers."""
        return self.first(
            lambda donor: donor.header.provenance.images_key in images_keys and {*layers} <= {*donor.header.layer_names}
        )

    def with_views(self, images_key: str, seed: int, keys: Iterable[str]) -> Donor | None:
        """Return the cache with the most views of this seed, among those whose training rows are these images."""
        rows = container.ArrayRecord.of(packed_keys(keys))
        for donor in sorted(self.caches, key=lambda donor: -donor.views):
            origin = donor.header.provenance
            its = origin.images_key, origin.view_seed, donor.header.arrays.get("train/images")
            if donor.views and its == (images_key, seed, rows) and self._is_intact(donor.path):
                return donor
        return None

    def _is_intact(self, path: Path) -> bool:
        if path not in self._verified:
            with suppress(RapfError):
                verify_cache(path)
                self._verified.add(path)
        return path in self._verified


def side_by_side(left: Iterable[Floats], right: Iterable[Floats]) -> Iterator[Floats]:
    """Join two arrays of the same rows along their second axis. Each comes in blocks of its own sizes."""
    rows = (row for block in right for row in block)
    for block in left:
        yield np.concatenate([block, [next(rows) for _ in block]], axis=1)
