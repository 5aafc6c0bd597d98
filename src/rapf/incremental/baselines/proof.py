"""PROOF (Zhou et al., arXiv 2305.19270): a projection for each task, and attention from images to classes."""

import math
from collections.abc import Callable
from typing import Annotated

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize
from torch.optim.sgd import sgd

from rapf.errors import RapfError
from rapf.incremental.baselines.attention import fused_products
from rapf.incremental.herding import herd
from rapf.incremental.learner import CLIP_SCALE, Learner
from rapf.incremental.moments import add_rows
from rapf.incremental.task import Task

_CONTEXTS = 3  # added by each task
_DROPOUT = 0.1
_SGD = {"momentum": 0.9, "weight_decay": 0.05, "dampening": 0.0, "nesterov": False, "maximize": False}


def contrastive_loss(images: Tensor, texts: Tensor) -> Tensor:
    """CLIP's loss, for unit rows that are paired in order."""
    logits, pairs = CLIP_SCALE * images @ texts.T, torch.arange(len(images), device=images.device)
    return (cross_entropy(logits, pairs) + cross_entropy(logits.T, pairs)) / 2


class Proof(Learner):
    """The tasks' maps are linear and their outputs are added, so only the maps' sums are kept."""

    keeps_rows = True
    uses_text = "always"

    exemplars: NonNegativeInt = 20
    batch_size: PositiveInt = 64
    epochs: PositiveInt = 5
    lr: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1e-3

    def __init__(self) -> None:
        self.image_map = torch.empty(0, device=self.device)  # [image width, text width]
        self.text_map = torch.empty(0, device=self.device)  # [text width, text width]
        self.contexts = torch.empty(0, device=self.device)  # [3 x tasks, text width]
        self.attention = torch.empty(0, device=self.device)  # [4, text width, text width]
        self.norm = torch.empty(0, device=self.device)  # [2, text width]
        self.text = torch.empty(0, device=self.device)  # [classes so far, text width], unit rows
        self.prototypes = torch.empty(0, device=self.device)  # [classes so far, image width]
        self.rows = torch.empty(0, device=self.device)  # [exemplars so far, image width], unit rows
        self.labels = torch.empty(0, dtype=torch.long, device=self.device)  # [exemplars so far]

    def trained_weights(self) -> int:
        maps = len(self.contexts) // _CONTEXTS * (self.image_map.numel() + self.text_map.numel())
        return maps + self.contexts.numel() + self.attention.numel() + self.norm.numel()

    def caveat(self) -> str:
        return f"Keeps up to {self.exemplars} training rows a class. Each test row is scored alone, not with its batch."

    def scores(self, x: Tensor) -> Tensor:
        learned = self.image_map, self.text_map, self.contexts, self.attention, self.norm
        images, texts, to_texts, to_prototypes = self._forward(normalize(x), *learned, lambda weights: weights)
        return images @ texts.T + to_texts + to_prototypes

    def text_scores(self, x: Tensor, text: Tensor) -> Tensor:
        """Unknown classes have no prototypes to attend to, so only the maps take part."""
        return normalize(normalize(x) @ self.image_map) @ normalize(text @ self.text_map).T

    def _forward(
        self,
        u: Tensor,
        image_map: Tensor,
        text_map: Tensor,
        contexts: Tensor,
        attention: Tensor,
        norm: Tensor,
        drop: Callable[[Tensor], Tensor],
    ) -> tuple[Tensor, ...]:
        """Return unit images and texts before attention, then the images' products with texts and prototypes after."""
        images, texts = normalize(u @ image_map), normalize(self.text @ text_map)
        tokens = torch.cat([texts, normalize(self.prototypes @ image_map), contexts])
        return images, texts, *fused_products(images, tokens, 2 * len(texts), attention, norm, drop).chunk(2, dim=1)

    def learn(self, task: Task) -> None:
        u, labels = normalize(task.x), task.y
        self.text = torch.cat([self.text, task.new_text()])
        _, means, _ = add_rows(labels[:0], u[:0], u, labels - task.old_classes)
        self.prototypes = torch.cat([self.prototypes, means])
        losses = self._train(task, torch.cat([self.rows, u]), torch.cat([self.labels, labels]))
        kept = [herd(rows, self.exemplars) for rows in task.by_class(u)]
        counts = labels.new_tensor([len(rows) for rows in kept])
        self.rows = torch.cat([self.rows, *kept])
        self.labels = torch.cat([self.labels, labels.new_tensor(task.classes).repeat_interleave(counts)])
        task.figures |= {"loss": losses[-1], "losses": losses}

    def _train(self, task: Task, u: Tensor, labels: Tensor) -> list[float]:
        """Train the new image map and contexts, every text map, and the attention. Return each epoch's loss."""
        trained = [tensor.clone().requires_grad_() for tensor in self._start(task, u.shape[1], self.text.shape[1])]
        new_map, text_map, new_contexts, attention, norm = trained
        old_map = self.image_map if task.number else 0.0
        shuffle = task.random("shuffle")
        generator = torch.Generator(self.device).manual_seed(int(task.random("dropout").integers(2**63)))

        def drop(weights: Tensor) -> Tensor:
            kept = torch.rand(weights.shape, generator=generator, device=self.device) >= _DROPOUT
            return weights * kept / (1 - _DROPOUT)

        momenta: list[Tensor | None] = [None] * len(trained)
        means = []
        for epoch in range(self.epochs):
            lr, losses = self.lr * (1 + math.cos(math.pi * epoch / self.epochs)) / 2, []
            for batch in torch.as_tensor(shuffle.permutation(len(u)), device=self.device).split(self.batch_size):
                learned = old_map + new_map, text_map, torch.cat([self.contexts, new_contexts]), attention, norm
                images, texts, *products = self._forward(u[batch], *learned, drop)
                loss = contrastive_loss(images, texts.index_select(0, labels[batch]))
                loss = loss + sum(cross_entropy(logits, labels[batch]) for logits in products)
                gradients = list(torch.autograd.grad(loss, trained))
                gradients[1] *= task.number + 1  # each text map takes the step, so their sum takes them all
                with torch.no_grad():
                    sgd(trained, gradients, momenta, lr=lr, **_SGD)  # type: ignore[arg-type]
                losses.append(loss.detach())
            means.append(float(torch.stack(losses).mean()))

        if not all(tensor.norm().isfinite() for tensor in trained):
            raise RapfError("Training diverged: the weights are no longer finite. Lower lr.")
        new_map, self.text_map, new_contexts, self.attention, self.norm = (tensor.detach() for tensor in trained)
        self.image_map, self.contexts = old_map + new_map, torch.cat([self.contexts, new_contexts])
        return means

    def _start(self, task: Task, image_width: int, width: int) -> list[Tensor]:
        """Return the first values of what this task trains. New maps start as torch.nn.Linear does."""
        random, tensor = task.random("start"), task.x.new_tensor
        new_map, text_map = (tensor(random.uniform(-1, 1, (n, width)) / n**0.5) for n in (image_width, width))
        contexts = tensor(random.standard_normal((_CONTEXTS, width)))
        if task.number:
            return [new_map, self.text_map + text_map, contexts, self.attention, self.norm]
        attention = tensor(random.standard_normal((4, width, width)) / width**0.5)
        return [new_map, text_map, contexts, attention, tensor([[1.0], [0.0]]).repeat(1, width)]
