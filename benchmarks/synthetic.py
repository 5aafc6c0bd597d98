"""Made-up caches with the shape of real ones. They serve for time and memory, never for accuracy."""

from pathlib import Path

import numpy as np

from rapf.cache.embeddings import Backbone, Provenance
from rapf.cache.hdf5 import Rows, write_cache

WIDTH = 512


def write_synthetic(path: Path, classes: int, rows: int, dtype: str = "float16") -> Path:
    """Write `rows` training and 50 test rows a class. At alpha 0.65, a few percent of the classes are neighbours."""
    random = np.random.default_rng(0)
    centres = random.standard_normal((classes, WIDTH), np.float32)
    families = random.standard_normal((25, WIDTH))
    text = families[np.arange(classes) % len(families)] + 0.4 * centres

    def split(count: int) -> Rows:
        blocks = (centre + 4 * random.standard_normal((count, WIDTH), np.float32) for centre in centres)
        return Rows(np.arange(classes).repeat(count), (block.astype(dtype) for block in blocks))

    ids = tuple(map(str, range(classes)))
    splits = {"train": split(rows), "test": split(50)}
    write_cache(path, splits, ids, ids, text, Backbone("synthetic"), Provenance("synthetic"))
    return path
