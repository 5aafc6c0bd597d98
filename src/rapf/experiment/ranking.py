"""A sweep's rows, and the choice among them. Only validation rows choose."""

import shlex
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Literal

from rapf.experiment.request import Request
from rapf.experiment.result import Summary

Metric = Literal["last", "avg"]


@dataclass(frozen=True)
class Row:
    """A setting that finished."""

    request: Request
    summary: Summary

    def command(self) -> str:
        """Return the `rapf run` command for this setting. It trains on every training row."""
        request, run = self.request, self.summary.runs[0]
        words = ["rapf", "run", "--cache", run.cache.path, "--method", run.method]
        words += ["--base", str(run.base), "--increment", str(run.increment)]
        words += [word for path in request.order_files for word in ("--order-file", str(path))]
        options = {
            "--orders": request.orders,
            "--seed": run.seed,
            "--preset": request.preset,
            "--label-noise": request.label_noise,
            "--device": request.device != "auto" and request.device,
        }
        words += [word for flag, value in options.items() if value for word in (flag, str(value))]
        for name in request.params:
            words += ["--alpha", str(run.params[name])] if name == "alpha" else ["--set", f"{name}={run.params[name]}"]
        return shlex.join(words)


@dataclass(frozen=True)
class Stop:
    """A setting that failed, or was pruned."""

    request: Request
    cache: str
    reason: str

    def to_dict(self) -> dict[str, Any]:
        asked = {name: getattr(self.request, name) for name in ("method", "params", "base", "increment", "label_noise")}
        return {**asked, "cache": self.cache, "reason": self.reason}


@dataclass(frozen=True)
class Sweep:
    rows: list[Row]  # in the order of the grid, or of the trials
    failed: list[Stop]
    pruned: list[Stop]
    metric: Metric
    trained: int
    reused: int

    def contests(self) -> list[list[Row]]:
        """Return the rows that can be compared with each other, best first where there are validation rows."""
        alike = defaultdict(list)
        for row in self.rows:
            run = row.summary.runs[0]
            alike[run.cache.sha256, run.base, run.increment, run.label_noise].append(row)
        return [sorted(rows, key=self._merit, reverse=True) for rows in alike.values()]

    def winners(self) -> list[Row]:
        return [rows[0] for rows in self.contests() if rows[0].summary.validation]

    def to_dict(self) -> dict[str, Any]:
        """Return what `rapf sweep --json` prints."""
        winners = self.winners()
        return {
            "rows": [row.summary.to_dict() for row in self.rows],
            "chosen_by": f"validation {self.metric}" if winners else None,
            "best": [{"row": self.rows.index(row), "command": row.command()} for row in winners],
            "failed": [stop.to_dict() for stop in self.failed],
            "pruned": [stop.to_dict() for stop in self.pruned],
            "trained": self.trained,
            "reused": self.reused,
        }

    def _merit(self, row: Row) -> tuple[float, ...]:
        """References come last. The other validation metric breaks a tie, and after it the grid's order."""
        scores, incremental = row.summary.validation, not row.summary.runs[0].is_reference
        return (incremental, scores[self.metric].mean, scores["last"].mean + scores["avg"].mean) if scores else ()
