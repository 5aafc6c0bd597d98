"""Made-up caches with the shape of real ones. They serve for time and memory, never for accuracy."""

import tempfile
from pathlib import Path

import numpy as np
from commands import measure

TEST_ROWS = 50


def write_synthetic(path: Path, classes: int, rows: int, dtype: str = "float16", width: int = 512) -> Path:
    """Write `rows` training rows a class. At alpha 0.65, a few percent of the classes are neighbours.

    This process never holds more than a class, since a child's peak memory starts from its parent's.
    """
    random = np.random.default_rng(0)
    centres = random.standard_normal((classes, width), np.float32)
    families = random.standard_normal((25, width))
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        np.save(Path(folder, "text.npy"), families[np.arange(classes) % len(families)] + 0.4 * centres)
        for split, count in ("train", rows), ("test", TEST_ROWS):
            np.save(Path(folder, f"{split}_y.npy"), np.arange(classes).repeat(count))
            header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": (classes * count, width)}
            with Path(folder, f"{split}_x.npy").open("wb") as file:
                np.lib.format.write_array_header_1_0(file, header)
                for centre in centres:
                    file.write((centre + 4 * random.standard_normal((count, width), np.float32)).astype(dtype))
        measure("-m", "rapf", "import", folder, "--out", path, "--no-aligned")
    return path
