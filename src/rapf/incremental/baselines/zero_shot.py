"""Zero-shot classification over the classes so far (Continual-CLIP)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from rapf.cache.embeddings import Embeddings
from rapf.errors import RapfError
from rapf.incremental.learner import Learner


@dataclass(kw_only=True, eq=False)
class ZeroShot(Learner):
    """Scores a row by its cosine to each class's text feature. Training rows are not used."""

    merges = True
    logit_scale = 100.0  # CLIP's

    def __post_init__(self) -> None:
        super().__post_init__()
        self.text = torch.empty(0, device=self.device)  # [classes so far, width], unit rows

    def _learn(self, task: Embeddings) -> dict[str, float]:
        text = self._text_with(self.text, task)
        if not task.backbone.aligned:
            raise RapfError(
                "zero-shot needs image and text features that share a space, and this cache's do not. "
                "Extract with a CLIP model, or use --method rapf or ncm."
            )
        self.text = text
        return {}

    def _scores(self, x: Tensor) -> Tensor:
        return normalize(x) @ self.text.T
