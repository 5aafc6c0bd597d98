"""Long-tailed class-incremental learning: the classes' sizes fall exponentially."""

from typing import Literal

import numpy as np
from pydantic import Field

from rapf.cache.embeddings import Integers
from rapf.incremental.protocols import Protocol
from rapf.incremental.scenario import Scenario


class LongTail(Protocol):
    sets_base_apart = False
    imbalance: float = Field(ge=1, title="R", description="The largest class keeps R times the rows of the smallest.")
    tail: Literal["shuffled", "last"] = Field(
        "shuffled", title="shuffled|last", description="When the small classes arrive.  [default: shuffled]"
    )

    def __str__(self) -> str:
        return f"imbalance {self.imbalance:g}" + (", tail last" if self.tail == "last" else "")

    def rows_kept(self, counts: Integers, scenario: Scenario) -> Integers:
        """The class of rank r keeps n R^(-r / (C - 1)) rows, rounded down, where n is the largest class's count."""
        if self.tail == "last":
            ranks = np.argsort(scenario.order)
        else:
            ranks = np.random.default_rng([*b"tail", *scenario.order]).permutation(len(counts))
        wanted = counts.max() * self.imbalance ** (-ranks / max(len(counts) - 1, 1))
        kept: Integers = np.floor(wanted + 1e-9).astype(np.int64).clip(1, counts)  # 4.999... of rounding is 5
        return kept

    def class_groups(self, kept: Integers) -> dict[str, Integers]:
        """The thirds of the classes with the most, middling and the fewest rows."""
        return dict(zip(("head", "middle", "tail"), np.array_split((-kept).argsort(kind="stable"), 3), strict=True))
