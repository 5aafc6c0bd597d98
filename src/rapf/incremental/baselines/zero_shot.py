"""Zero-shot classification over the classes so far (Continual-CLIP)."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from rapf.errors import RapfError
from rapf.incremental.learner import CLIP_SCALE, Diagnosis, History, Learner, Task
from rapf.incremental.statistics import ClassStatistics, other_classes


class ZeroShot(Learner):
    """Scores a row by its cosine to each class's text feature. Training rows are not used."""

    merges = True
    takes_names = True
    takes_weights = True
    uses_text = "always"
    logit_scale = CLIP_SCALE
    stored_arrays = ("text",)

    def __init__(self) -> None:
        self.text = torch.empty(0, device=self.device)  # [classes so far, width], unit rows

    def learn(self, task: Task) -> None:
        if not task.aligned:
            raise RapfError(
                "zero-shot needs image and text features that share a space, and this cache's do not. "
                "Extract with a CLIP model, or use --method rapf or ncm."
            )
        self.text = torch.cat([self.text, task.new_text()])

    def forget_rows(self, x: Tensor, y: Tensor) -> None:
        """It took nothing from them."""

    def forget_classes(self, classes: list[int]) -> None:
        self.text = self.text[other_classes(classes, len(self.text))]

    def merge_classes(self, old: int, into: int) -> None:
        self.forget_classes([old])

    def diagnose(self, history: History) -> Diagnosis:
        return Diagnosis(remedy="")

    def class_statistics(self, counts: Tensor) -> ClassStatistics:
        return ClassStatistics(text=self.text)

    def trained_weights(self) -> int:
        return 0

    def scores(self, x: Tensor) -> Tensor:
        return normalize(x) @ self.text.T
