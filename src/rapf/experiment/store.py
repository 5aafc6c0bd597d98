"""Results on disk: one JSON file a run, as docs/formats.md describes it."""

import json
import os
from pathlib import Path

from pydantic import TypeAdapter

from rapf.errors import RapfError, reason
from rapf.experiment.result import Result
from rapf.files import PathLike, fingerprint, publish, user_path

FORMAT = "rapf-result"
VERSION = 1

_RESULT = TypeAdapter(Result)
_IDENTITY = "method", "method_version", "params", "seed", "base", "increment", "order", "device", "versions"


def runs_folder(folder: PathLike | None) -> Path:
    return user_path(folder or os.environ.get("RAPF_RUNS_DIR") or "runs")


def save_result(result: Result, folder: Path) -> Path:
    """Write a result atomically. Only a repeat of the same run, with the same outcome, replaces it."""
    content = _RESULT.dump_python(result, mode="json")
    key = fingerprint([result.cache.sha256, result.correct, *(content[name] for name in _IDENTITY)])
    path = folder / f"{result.method}-{key[:16]}.json"
    envelope = {"format": FORMAT, "format_version": VERSION, "sha256": fingerprint(content), "result": content}
    with publish(path) as temporary:
        temporary.write_text(json.dumps(envelope, separators=(",", ":")), encoding="utf-8")
    return path


def read_result(path: Path) -> Result:
    """Read a result, and verify it."""
    try:
        envelope = json.loads(path.read_bytes())
        if not isinstance(envelope, dict) or envelope.get("format") != FORMAT:
            raise RapfError(f"{path} is not a rapf result. Give one of the files that `rapf run` saves.")
        if envelope["format_version"] > VERSION:
            raise RapfError(f"{path} was written by a newer rapf. Upgrade rapf.")
        if fingerprint(envelope["result"]) != envelope["sha256"]:
            raise ValueError("it does not match its checksum")
        return _RESULT.validate_python(envelope["result"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise RapfError(
            f"Could not read the result {path}: {reason(error)}. Check the path, or run it again."
        ) from error
