"""What a classifier saves of RAPF, and what it reads off RAPF's Gaussians. Each function is a method of the class."""

from typing import Any

import torch
from torch import Tensor, nn

from rapf.incremental.learner import Learner, attributes_of
from rapf.incremental.rapf.adapter import Linear
from rapf.incremental.rapf.gaussians import Gaussian
from rapf.incremental.state import array_bytes
from rapf.incremental.statistics import ClassStatistics


def state(learner: Any) -> dict[str, Any]:
    """Return RAPF's named arrays. A user's subclass may need any attribute, so it saves them all."""
    gaussians, nothing = learner.gaussians, [torch.empty(0)]
    packed = {
        "means": torch.cat([each.mean[None] for each in gaussians] or nothing),
        "factors": torch.cat([each.factor for each in gaussians] or nothing),
        "ranks": torch.tensor([each.rank for each in gaussians], dtype=torch.long),
        "spreads": torch.tensor([(each.across, each.along) for each in gaussians], dtype=torch.float64),
    }
    if _is_built_in(learner):
        return packed | {
            "adapter": learner.adapter.weight.detach(),
            "text": learner.text,
            "neighbours": learner._all_neighbours,
            "variances": torch.tensor(learner._variances, dtype=torch.float64),
        }
    saved: dict[str, Any] = attributes_of(learner) | {"gaussians": packed}
    for name in "adapter", "previous":
        if type(saved.get(name)) is Linear:
            saved[name] = saved[name].weight.detach()
    return saved


def restore(learner: Any, state: dict[str, Any]) -> None:
    if _is_built_in(learner):
        packed, saved = state, {"adapter": state["adapter"], "text": state["text"]}
        saved |= {"_all_neighbours": state["neighbours"], "_variances": state["variances"].tolist()}
    else:
        packed, saved = state["gaussians"], dict(state)
    for name in "adapter", "previous":
        if isinstance(weight := saved.get(name), Tensor):
            saved[name] = learner.make_adapter(weight.shape[1], weight.shape[0]).to(learner.device).eval()
            saved[name].weight = nn.Parameter(weight, requires_grad=name == "adapter")
    parts = zip(packed["means"], packed["factors"].split(packed["ranks"].tolist()), packed["spreads"], strict=True)
    saved["gaussians"] = [Gaussian(mean, factor, *spreads.tolist()) for mean, factor, spreads in parts]
    Learner.restore(learner, saved)


def state_bytes(learner: Any) -> int:
    """The next task replaces the previous adapter, and the pairs are kept only for reports."""
    passing = "previous", "neighbours", "_all_neighbours"
    return array_bytes({name: value for name, value in attributes_of(learner).items() if name not in passing})


def class_statistics(learner: Any, counts: Tensor) -> ClassStatistics:
    if learner.sampler != "gaussian" or len(learner.gaussians) != len(counts):
        return ClassStatistics()
    pairs = zip(learner.gaussians, counts.tolist(), strict=True)
    deviations = torch.cat([gaussian.factor * (count - 1) ** 0.5 for gaussian, count in pairs])
    return ClassStatistics(torch.stack([gaussian.mean for gaussian in learner.gaussians]), deviations=deviations)


def _is_built_in(learner: Learner) -> bool:
    return type(learner).__module__.startswith("rapf.")
