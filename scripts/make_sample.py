"""Make the bundled sample: `rapf extract` on the first images of each Fashion-MNIST class.

Needs the `hf` extra, a CPU or GPU with bfloat16, and Fashion-MNIST's four IDX files
(Debian's dataset-fashion-mnist installs them where this looks by default).
"""

import argparse
import gzip
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from rapf.cache.hdf5 import Rows, read_cache, write_cache

SAMPLE = Path(__file__).parents[1] / "src/rapf/cache/sample/fashion-mnist.h5"
NAMES = "T-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot"
IMAGES_A_CLASS = {"train": 250, "test": 100}
IDX_PREFIX = {"train": "train", "test": "t10k"}


def read_idx(path: Path, header_bytes: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


def write_class_folders(source: Path, folder: Path) -> None:
    for split, count in IMAGES_A_CLASS.items():
        images = read_idx(source / f"{IDX_PREFIX[split]}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
        labels = read_idx(source / f"{IDX_PREFIX[split]}-labels-idx1-ubyte.gz", 8)
        for label, name in enumerate(NAMES):
            (folder / split / name).mkdir(parents=True)
            for row in np.flatnonzero(labels == label)[:count]:
                Image.fromarray(images[row]).save(folder / split / name / f"{row:05}.png")


def forget_source(path: Path) -> None:
    """The folder that the images lay in means nothing on another machine."""
    cache = read_cache(path)
    splits = {name: Rows(rows.labels, [rows.features]) for name, rows in (("train", cache.train), ("test", cache.test))}
    classes = cache.train.ids, cache.train.names, cache.train.text, cache.train.backbone
    write_cache(path, splits, *classes, replace(cache.provenance, source=None))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--out", type=Path, default=SAMPLE)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "fashion-mnist-sample")
        write_class_folders(args.source, folder)
        options = {
            "--dataset": folder,
            "--model": "facebook/dinov2-small",
            "--text-model": "sentence-transformers/all-MiniLM-L6-v2",
            "--template": "a good photo of a {}, a type of clothing.",
            "--precision": "bfloat16",  # stored as float16, which keeps the file under 3 MB
            "--out": args.out,
        }
        words = [str(word) for option in options.items() for word in option]
        subprocess.run([sys.executable, "-m", "rapf", "extract", *words], check=True)
    forget_source(args.out)


if __name__ == "__main__":
    main()
