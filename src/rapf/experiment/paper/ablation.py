"""The paper's Table 5: RAPF's parts, added one at a time."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from rapf.errors import RapfError
from rapf.experiment.request import Request
from rapf.experiment.result import Spread, Summary
from rapf.experiment.statistics import paired_difference

STEPS = {
    "baseline": {"pairs": "none", "fusion": "none"},
    "random pairs": {"pairs": "random", "fusion": "none"},
    "text pairs": {"pairs": "text", "fusion": "none"},
    "text pairs + plain fusion": {"pairs": "text", "fusion": "plain"},
    "text pairs + SVD fusion": {"pairs": "text", "fusion": "svd"},
}


def step_requests(request: Request) -> list[Request]:
    """Return the request once for each of the table's rows."""
    if not request.method.is_rapf:
        raise RapfError(f"The ablation is of RAPF's parts, which {request.method} lacks. Give a subclass of rapf.RAPF.")
    if taken := [name for name in ("pairs", "fusion") if name in request.params]:
        raise RapfError(f"The ablation sets {' and '.join(taken)} itself. Leave that out, or use `rapf sweep`.")
    if request.params.get("sampler") in ("pass", "napa"):
        raise RapfError("That sampler has no hinge to ablate. Leave it out, or use `rapf sweep`.")
    return [replace(request, params={**request.params, **step}) for step in STEPS.values()]


@dataclass(frozen=True)
class Ablation:
    summaries: list[Summary]  # for each of STEPS

    def differences(self, row: int) -> dict[str, Spread]:
        """Compare a row's Last with the first row's and with the one above."""
        others = {"from_baseline": 0, "from_previous": row - 1} if row else {}
        found = {name: paired_difference(self.summaries[row], self.summaries[other]) for name, other in others.items()}
        return {name: difference.spread for name, difference in found.items() if difference}

    def to_dict(self) -> dict[str, Any]:
        """Return what `rapf ablate --json` prints."""
        return {
            "rows": [
                {
                    "name": name,
                    **summary.to_dict(),
                    "last_difference": {key: asdict(spread) for key, spread in self.differences(row).items()},
                }
                for row, (name, summary) in enumerate(zip(STEPS, self.summaries, strict=True))
            ]
        }
