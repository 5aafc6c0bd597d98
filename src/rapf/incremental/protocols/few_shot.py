"""Few-shot class-incremental learning: a base task with all its rows, and then a few rows a class."""

from pydantic import Field

from rapf.cache.embeddings import Integers
from rapf.incremental.protocols import Protocol
from rapf.incremental.scenario import Scenario


class FewShot(Protocol):
    shots: int = Field(gt=0, title="K", description="Classes after the base task keep K rows. With --base 0, all do.")

    def __str__(self) -> str:
        return f"{self.shots}-shot"

    def rows_kept(self, counts: Integers, scenario: Scenario) -> Integers:
        kept, base = counts.clip(max=self.shots), list(scenario.order[: scenario.base])
        kept[base] = counts[base]
        return kept
