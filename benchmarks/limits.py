"""Time each refusal past a limit, and see how listing and reading grow with the input. Fails if a bound is passed.

Each refusal is a whole command in a process of its own, imports included.
"""

import argparse
import io
import json
import logging
import os
import struct
import subprocess
import sys
import tempfile
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import rapf
from rapf.extract.folders import read_folder
from rapf.extract.image_lists import file_split
from rapf.extract.text_tables import read_class_names, read_order

MOST_SECONDS = 5
MOST_GB = 1
MOST_GROWTH = 20  # for ten times the input, where work in proportion gives 10 and quadratic work 100

# The limits that the docs give.
CLASSES, WIDTH = 50_000, 32_768
IMAGE_BYTES, TEXT_BYTES, DATA_BYTES = 10**9, 200 * 10**6, 64 * 10**9

SMALL = {"train_x": np.eye(2), "train_y": np.arange(2), "test_x": np.eye(2) + 1, "test_y": np.arange(2)}
DECODE = """
import sys
from rapf.extract.images import Item, decode
try:
    decode(Item("", 0, sys.argv[1]), True)
except Exception as error:
    sys.exit(str(error))
"""
EXPANDED = """
import torch
torch.save({"train_x": torch.ones(2, 2), "train_y": torch.zeros(1).expand(10**10),
            "test_x": torch.ones(2, 2), "test_y": torch.arange(2)}, "expanded.pt")
"""


def sparse(name: str, size: int) -> str:
    with Path(name).open("wb") as file:
        file.truncate(size)
    return name


def png(name: str, width: int, height: int) -> str:
    def chunk(content: bytes) -> bytes:
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    Path(name).write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT" + zlib.compress(bytes(99))) + chunk(b"IEND"))
    return name


def npz(name: str, **arrays: np.ndarray) -> str:
    np.savez(name, **SMALL | arrays)
    return name


def declaring(name: str, rows: int, zeros: int) -> str:
    """Write an .npz whose labels declare `rows`, followed by this many megabytes of compressed zeros."""
    np.savez(name, **{key: array for key, array in SMALL.items() if key != "train_y"})
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<i8", "fortran_order": False, "shape": (rows,)})
    with (
        zipfile.ZipFile(name, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("train_y.npy", "w") as member,
    ):
        member.write(header.getvalue())
        for _ in range(zeros):
            member.write(bytes(10**6))
    return name


def tree(folder: Path, classes: int, files: int) -> Path:
    for label in range(classes):
        (folder / f"n{label:06}").mkdir(parents=True)
        for n in range(files):
            os.close(os.open(folder / f"n{label:06}" / f"{n}.jpg", os.O_CREAT))
    return folder


def refusals() -> Iterator[tuple[str, list[object], str]]:
    """Yield what is refused, the Python command that meets it, and words that its message must have."""
    command, over = ["-m", "rapf"], CLASSES + 1
    yield "image of 8 billion pixels", ["-c", DECODE, png("large.png", 90_000, 90_000)], "limit"
    yield "image of 1 by 100,000", ["-c", DECODE, png("thin.png", 1, 100_000)], "limit"
    yield "image file too long", ["-c", DECODE, sparse("long.png", IMAGE_BYTES + 1)], "limit"
    yield "too many class folders", [*command, "extract", "--dataset", tree(Path("many"), over, 0)], "limit"
    extract = [*command, "extract", "--dataset", tree(Path("few"), 2, 2)]
    for option in "--class-file", "--split-file":
        yield f"{option} too long", [*extract, option, sparse("long.txt", TEXT_BYTES + 1)], "limit"
    cache = rapf.import_features(npz("small.npz"))
    run = [*command, "run", "--method", "ncm", "--cache"]
    yield "--order-file too long", [*run, cache, "--order-file", "long.txt"], "limit"
    os.truncate(long := rapf.import_features("small.npz", out="long.h5"), DATA_BYTES + 1)
    yield "cache too long", [*run, long], "limit"

    command.append("import")
    yield "too many labels", [*command, npz("a.npz", train_x=np.ones((over, 2)), train_y=np.arange(over))], "limit"
    yield "features too wide", [*command, npz("b.npz", train_x=np.ones((2, WIDTH + 1)))], "limit"
    yield ".npz too long", [*command, sparse("long.npz", DATA_BYTES + 1)], "limit"
    yield ".npz that declares 8 TB", [*command, declaring("c.npz", 10**12, 0)], "declares"
    yield ".npz that unpacks to 1.2 GB", [*command, declaring("d.npz", 150 * 10**6, 1200)], "declares"
    subprocess.run([sys.executable, "-c", EXPANDED], check=True)
    yield ".pt that declares 40 GB", [*command, "expanded.pt"], "declares"
    header = json.dumps({"train_x": {"dtype": "F32", "shape": [10**9, 512], "data_offsets": [0, 2048 * 10**9]}})
    Path("e.safetensors").write_bytes(struct.pack("<Q", len(header)) + header.encode())
    yield "safetensors that declares 2 TB", [*command, "e.safetensors"], "Could not read"


def refuse(words: list[object], expected: str) -> tuple[float, float]:
    """Return the seconds and the peak memory in GB of a command that must fail with one message."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, words)], stderr=subprocess.PIPE, text=True) as process:
        said = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if not status or expected not in said or "Traceback" in said:
        raise SystemExit(f"Not refused as expected: {words}\n{said}")
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def readers(classes: int, rows: int) -> dict[str, Callable[[], object]]:
    """Make inputs with so many classes and files or rows a class, and return the calls that read them."""
    name = f"{classes}x{rows}"
    folder = tree(Path(name), classes, rows)
    images = read_folder(folder)
    keys = [item.key for item in images.train]
    split, names, order = (Path(f"{name}-{kind}.txt") for kind in ("split", "names", "order"))
    split.write_text("\n".join(["train", *keys[::2], "test", *keys[1::2]]))
    names.write_text("\n".join(f"{key}\tname of {key}" for key in images.ids))
    order.write_text(f"class_order: {list(range(classes))}")
    random, labels = np.random.default_rng(0), np.arange(classes * rows) % classes
    x = random.normal(size=(len(labels), 512)).astype(np.float16)
    file = npz(f"{name}.npz", train_x=x, train_y=labels, test_x=-x[:classes], test_y=labels[:classes], text=x[:classes])
    cache = rapf.import_features(file)
    return {
        "list a folder": lambda: read_folder(folder).digest(),
        "split file": lambda: file_split(images, split),
        "class file": lambda: read_class_names(names, images.ids),
        "order file": lambda: read_order(order, classes),
        "import": lambda: rapf.import_features(file),
        "read a cache": lambda: rapf.load_cache(cache),
    }


def best_seconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    logging.getLogger("rapf").setLevel(logging.ERROR)
    os.environ.pop("RAPF_CACHE_DIR", None)
    passed = True
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for what, words, expected in refusals():
            seconds, peak = refuse(words, expected)
            print(f"{what:32} refused in {seconds:.2f} s and {peak:.2f} GB")
            passed &= seconds < MOST_SECONDS and peak < MOST_GB

        usual = {what: best_seconds(call) for what, call in readers(200, 30).items()}
        for more, sizes in ("files", (200, 300)), ("classes", (2_000, 30)):
            for what, call in readers(*sizes).items():
                seconds = best_seconds(call)
                growth = seconds / usual[what]
                print(f"{what:14} with 10 times the {more:8} {seconds:.3f} s, {growth:.1f} times as long")
                passed &= growth < MOST_GROWTH
        os.chdir(Path(scratch).parent)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
