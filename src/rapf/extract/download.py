"""Finding a dataset's folder, or else fetching and unpacking its archive."""

import re
import shutil
import tarfile
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPException, IncompleteRead
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from rapf import files
from rapf.cache import limits
from rapf.cache.sources import subfolders
from rapf.errors import RapfError, reason
from rapf.files import file_hash
from rapf.terminal import log, progress

_ATTEMPTS = 5
_MB = 2**20


@dataclass(frozen=True)
class Archive:
    url: str
    md5: str
    folder: str  # the folder that it unpacks to

    @property
    def file_name(self) -> str:
        return self.url.rpartition("/")[2]


def places(root: Path, names: str, depth: int = 2) -> list[Path]:
    """Return where a dataset may lie: in folders whose letters and digits match `names`, and then in `root` itself."""
    inner = subfolders(root) if depth and root.is_dir() else {}
    homes = [path for name, path in inner.items() if re.fullmatch(names, re.sub(r"[\W_]", "", name.lower()))]
    return [*(place for home in homes for place in places(home, names, depth - 1)), root]


def fetch(archive: Archive, root: Path) -> Path:
    """Unpack the archive in `root`, downloading it if it is not there. The folder appears whole or not at all."""
    file, folder = root / archive.file_name, root / archive.folder
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise RapfError(f"{folder} does not hold the dataset in a known layout. Move it away, and it will be fetched.")
    root.mkdir(parents=True, exist_ok=True)
    with files.acquire(root / f".{archive.file_name}.lock", f"fetching {archive.file_name}"):
        if folder.is_dir() and any(folder.iterdir()):  # another process fetched it meanwhile
            return folder
        if not file.exists():
            _download(archive, file)
        elif file_hash(file, "md5") != archive.md5:
            raise RapfError(
                f"{file} does not have the published MD5, {archive.md5}. Delete it, and it will be downloaded again."
            )
        return _unpack(file, folder)


def _unpack(file: Path, folder: Path) -> Path:
    log.info("Unpacking %s.", file)
    scratch = folder.with_name(f".unpacking-{folder.name}")
    shutil.rmtree(scratch, ignore_errors=True)  # a killed run's
    try:
        with tarfile.open(file) as tar:
            tar.extractall(scratch, filter=_plain_member)
        return (scratch / folder.name).rename(folder)
    except (tarfile.TarError, EOFError, OSError) as error:
        raise RapfError(f"Could not unpack {file}: {reason(error)}. Check the free space, or delete it.") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _plain_member(member: tarfile.TarInfo, destination: str) -> tarfile.TarInfo:
    """The datasets hold no links, and links are how archives have got past the standard filter."""
    if not (member.isfile() or member.isdir()):
        raise tarfile.TarError(f"{member.name} is neither a file nor a folder")
    return tarfile.data_filter(member, destination)


def _download(archive: Archive, file: Path) -> None:
    """What has come is kept in a .part file, so that a later attempt, or a later run, asks only for the rest."""
    by_hand = f"Try again, or put {archive.file_name} in {file.parent} yourself (--root names another folder)."
    part = file.with_name(f"{file.name}.part")
    log.info("Downloading %s to %s.", archive.url, file.parent)
    for _ in range(_ATTEMPTS):
        try:
            resumed = _receive(archive.url, part)
        except (OSError, HTTPException) as error:
            cause = f"Could not download {archive.url}: {reason(error)}."
            if not isinstance(error, IncompleteRead | ConnectionError | TimeoutError):
                break
            continue
        if file_hash(part, "md5") == archive.md5:
            part.replace(file)
            return
        part.unlink()
        cause = f"What came from {archive.url} does not have the published MD5, {archive.md5}."
        if not resumed:  # else the earlier part may have been at fault
            break
    raise RapfError(f"{cause} {by_hand}")


def _receive(url: str, part: Path) -> bool:
    """Complete `part`, and say whether its earlier bytes were kept. A server may send the whole file again."""
    start = part.stat().st_size if part.exists() else 0
    headers = {"User-Agent": "rapf"} | ({"Range": f"bytes={start}-"} if start else {})
    try:
        source = urlopen(Request(url, headers=headers), timeout=60)
    except HTTPError as error:
        if start and error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # nothing is left to send
            return True
        raise
    with source:
        start = start if source.status == HTTPStatus.PARTIAL_CONTENT else 0
        total = start + (source.length or 0)
        limits.DATA_FILE.check(total, url)
        with (
            part.open("ab" if start else "wb") as sink,
            progress("Downloading", -(-total // _MB), "MB", start // _MB) as advance,
        ):
            while block := source.read(_MB):
                sink.write(block)
                limits.DATA_FILE.check(sink.tell(), url)
                advance(1)
        if source.length:  # read() does not raise when the connection closes early
            raise IncompleteRead(b"", source.length)
    return start > 0
