"""Results on disk: one JSON file a run, as docs/formats.md describes it."""

import glob
import json
import os
from collections.abc import Container
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from pydantic import TypeAdapter

from rapf.cache.embeddings import Cache
from rapf.errors import RapfError, reason
from rapf.experiment.request import Job
from rapf.experiment.result import Result
from rapf.files import PathLike, fingerprint, publish, user_path
from rapf.incremental.protocols import options_of

FORMAT = "rapf-result"
VERSION = 2
TRIALS = ".trials"  # a search's runs wait in this folder until the whole trial has finished
RETIRED = ".retired"  # runs of a setting that has since come out differently

_RESULT = TypeAdapter(Result)
_BEFORE_CONTENT = b', "result": '


def runs_folder(folder: PathLike | None) -> Path:
    return user_path(folder or os.environ.get("RAPF_RUNS_DIR") or "runs")


def check_writable(folder: Path) -> None:
    """Find out before training, and not after it, that results cannot be saved."""
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise RapfError(f"Results cannot be saved in {folder}. Name a folder that you can write to with --runs-dir.")


def result_path(folder: Path, cache: Cache, job: Job) -> Path:
    """Name a job's file by all that decides its result: first its setting, and then its order and seed."""
    setting, conditions, scenario = job.setting, job.conditions, job.conditions.scenario
    setting_key = fingerprint(
        [
            [VERSION, cache.sha256],
            [job.method.name, job.method.code, setting.version, setting.params, setting.device.partition(":")[0]],
            [scenario.base, scenario.increment, scenario.sizes, options_of(conditions.protocols)],
            [float(conditions.label_noise), float(conditions.validation)],
        ]
    )
    run_key = fingerprint([scenario.order, conditions.seed])
    return folder / f"{job.method}-{setting_key[:16]}-{run_key[:12]}.json"


def retire_setting(path: Path, but: Container[str]) -> int:
    """Move the stored runs of the setting of `path` to where no sweep or report finds them. Return how many."""
    pattern = f"{glob.escape(path.name.rpartition('-')[0])}-*"
    stale = [file for folder in (path.parent, path.parent / TRIALS) for file in folder.glob(pattern)]
    stale = [file for file in stale if file.stem not in but]
    for file in stale:
        (path.parent / RETIRED).mkdir(exist_ok=True)
        with suppress(FileNotFoundError):  # another command has moved it
            file.replace(path.parent / RETIRED / f"{file.stem}-{file.stat().st_mtime_ns}{file.suffix}")
    return len(stale)


def save_result(result: Result, path: Path) -> Path:
    """Write a result atomically."""
    content = json.dumps(_RESULT.dump_python(result, mode="json"), sort_keys=True).encode()  # as `fingerprint` has it
    envelope = json.dumps({"format": FORMAT, "format_version": VERSION, "sha256": sha256(content).hexdigest()})
    with publish(path) as temporary:
        temporary.write_bytes(envelope.encode()[:-1] + _BEFORE_CONTENT + content + b"}")
    return path


def read_result(path: Path) -> Result:
    """Read a result, and verify it."""
    try:
        data = path.read_bytes()
        envelope = json.loads(data)
        if not isinstance(envelope, dict) or envelope.get("format") != FORMAT:
            raise RapfError(f"{path} is not a rapf result. Give one of the files that `rapf run` saves.")
        if envelope["format_version"] > VERSION:
            raise RapfError(f"{path} was written by a newer rapf. Upgrade rapf.")
        as_written = sha256(data.partition(_BEFORE_CONTENT)[2][:-1]).hexdigest()  # much quicker, unless laid out anew
        if as_written != envelope["sha256"] and fingerprint(envelope["result"]) != envelope["sha256"]:
            raise ValueError("it does not match its checksum")
        return _RESULT.validate_python(envelope["result"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise RapfError(
            f"Could not read the result {path}: {reason(error)}. Check the path, or run it again."
        ) from error
