"""Fetching and unpacking a dataset's archive."""

import tarfile
import tempfile
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from urllib.request import Request, urlopen

from rapf.errors import RapfError, reason
from rapf.files import file_hash, publish
from rapf.terminal import log, progress


@dataclass(frozen=True)
class Archive:
    url: str
    md5: str
    folder: str  # the folder that it unpacks to

    @property
    def file_name(self) -> str:
        return self.url.rpartition("/")[2]


def fetch(archive: Archive, root: Path) -> Path:
    """Unpack the archive in `root`, downloading it if it is not there. The folder appears whole or not at all."""
    file = root / archive.file_name
    if not file.exists():
        _download(archive, file)
    elif file_hash(file, "md5") != archive.md5:
        raise RapfError(
            f"{file} does not have the published MD5, {archive.md5}. Delete it, and it will be downloaded again."
        )
    log.info("Unpacking %s.", file)
    with tempfile.TemporaryDirectory(dir=root, prefix=".unpacking-") as scratch, tarfile.open(file) as tar:
        tar.extractall(scratch, filter="data")
        return Path(scratch, archive.folder).rename(root / archive.folder)


def _download(archive: Archive, file: Path) -> None:
    by_hand = f"Try again, or put {archive.file_name} in {file.parent} yourself (--root names another folder)."
    log.info("Downloading %s to %s.", archive.url, file.parent)
    with publish(file) as temporary:
        try:
            with (
                urlopen(Request(archive.url, headers={"User-Agent": "rapf"}), timeout=60) as source,
                temporary.open("wb") as sink,
            ):
                megabytes = -(-int(source.headers.get("Content-Length", 0)) // 2**20)
                with progress("Downloading", megabytes, "MB") as advance:
                    while block := source.read(2**20):
                        sink.write(block)
                        advance(1)
        except (OSError, HTTPException) as error:
            raise RapfError(f"Could not download {archive.url}: {reason(error)}. {by_hand}") from error
        if file_hash(temporary, "md5") != archive.md5:
            raise RapfError(f"What came from {archive.url} does not have the published MD5, {archive.md5}. {by_hand}")
