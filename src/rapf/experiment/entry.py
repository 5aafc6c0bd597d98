"""A place in an experiment file's tables, and the runs that fill it."""

from dataclasses import dataclass, field

from rapf.cache.embeddings import Cache
from rapf.experiment.ranking import Row
from rapf.experiment.request import Request

Column = tuple[str, str]  # the names of a dataset and of a scenario


@dataclass
class Entry:
    """One row of a table, under one dataset and scenario."""

    in_ablation: bool
    row: str
    column: Column
    cache: Cache
    requests: list[Request]  # several, if there are values to choose from
    varied: list[str]  # the parameters that have several values
    tried: list[Row] = field(default_factory=list)  # the runs that chose, with validation rows held out
    final: Row | None = None  # None if it failed

    @property
    def chosen(self) -> dict[str, object]:
        params = self.final.summary.runs[0].params if self.final else {}
        return {name: value for name, value in params.items() if name in self.varied}

    def to_dict(self) -> dict[str, object]:
        """Return what `--json` adds to its row."""
        return {
            "table": "ablation" if self.in_ablation else "main",
            "name": self.row,
            "dataset": self.column[0],
            "scenario": self.column[1],
            "chosen": self.chosen,
            "tried": [row.summary.to_dict() for row in self.tried],
        }

    def __str__(self) -> str:
        return f"{self.row} on {', '.join(self.column)}"
