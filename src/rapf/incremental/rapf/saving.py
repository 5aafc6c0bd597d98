"""RAPF's state in a model file: plain tensors, which no change to a class here can make unreadable."""

from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from rapf.incremental.learner import Learner
from rapf.incremental.rapf.adapter import Linear
from rapf.incremental.rapf.gaussians import Gaussian
from rapf.incremental.sizes import array_bytes

if TYPE_CHECKING:
    from rapf.incremental.rapf.definition import RAPF


def state(learner: "RAPF") -> dict[str, Any]:
    saved = Learner.state(learner)
    for name in "adapter", "previous":
        if type(saved.get(name)) is Linear:
            saved[name] = saved[name].weight.detach()
    if type(learner).__module__.startswith("rapf."):
        saved["previous"] = None  # only a subclass can need it between tasks
    gaussians, nothing = learner.gaussians, [torch.empty(0)]
    saved["gaussians"] = {
        "means": torch.cat([each.mean[None] for each in gaussians] or nothing),
        "factors": torch.cat([each.factor for each in gaussians] or nothing),
        "ranks": torch.tensor([each.rank for each in gaussians], dtype=torch.long),
        "spreads": torch.tensor([(each.across, each.along) for each in gaussians], dtype=torch.float64),
    }
    return saved


def state_bytes(learner: "RAPF") -> int:
    """The next task replaces the previous adapter, and the pairs are kept only for reports."""
    passing = "previous", "neighbours", "_all_neighbours"
    return array_bytes({name: value for name, value in Learner.state(learner).items() if name not in passing})


def restore(learner: "RAPF", state: dict[str, Any]) -> None:
    saved = dict(state) if "gaussians" in state else _from_model_version_1(state)
    for name in "adapter", "previous":
        if isinstance(weight := saved.get(name), torch.Tensor):
            saved[name] = learner.make_adapter(weight.shape[1], weight.shape[0]).to(learner.device).eval()
            saved[name].weight = nn.Parameter(weight, requires_grad=name == "adapter")
    packed = saved["gaussians"]
    parts = zip(packed["means"], packed["factors"].split(packed["ranks"].tolist()), packed["spreads"], strict=True)
    saved["gaussians"] = [Gaussian(mean, factor, *spreads.tolist()) for mean, factor, spreads in parts]
    Learner.restore(learner, saved)


def _from_model_version_1(state: dict[str, Any]) -> dict[str, Any]:
    return {
        "adapter": state["weight"],
        "text": state["text"],
        "gaussians": {name: state[name] for name in ("means", "factors", "ranks", "spreads")},
        "_all_neighbours": state["separated"],
        "_variances": state["variances"].tolist(),
    }
