"""PROOF (Zhou et al., arXiv 2305.19270): a projection for each task, and attention from images to classes."""

import math
from collections.abc import Callable
from typing import Annotated, Literal, NamedTuple

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor
from torch.nn.functional import cross_entropy, layer_norm, normalize
from torch.optim.sgd import sgd

from rapf.errors import RapfError
from rapf.incremental.learner import CLIP_SCALE, Learner, Task
from rapf.incremental.statistics import add_rows, herd
from rapf.incremental.task import split_by_class

_CONTEXTS = 3  # added by each task
_DROPOUT = 0.1
_MEMORY = 2000  # exemplars in all
_EPSILON = 1e-5  # layer norm's
_LENGTH = 10.0  # of CLIP's raw features. Length decides how much a map's bias counts, so all inputs get this one
_SGD = {"momentum": 0.9, "weight_decay": 0.05, "dampening": 0.0, "nesterov": False, "maximize": False}


def contrastive_loss(images: Tensor, texts: Tensor) -> Tensor:
    """CLIP's loss, for unit rows that are paired in order."""
    logits, pairs = CLIP_SCALE * images @ texts.T, torch.arange(len(images), device=images.device)
    return (cross_entropy(logits, pairs) + cross_entropy(logits.T, pairs)) / 2


def _project(u: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return normalize(_LENGTH * u @ weight + bias)


class _Weights(NamedTuple):
    image_map: Tensor  # [image width, text width]
    image_bias: Tensor  # [text width]
    text_map: Tensor  # [text width, text width]
    text_bias: Tensor  # [text width]
    contexts: Tensor  # [3 x tasks, text width]
    attention: Tensor  # [4, text width, text width]
    norm: Tensor  # [2, text width]


class Proof(Learner):
    """The tasks' maps are linear and their outputs are added, so only the maps' sums are kept."""

    keeps_rows = True
    uses_text = "always"
    version = 2
    stored_arrays = (*_Weights._fields, "scale", "text", "prototypes", "rows", "labels")

    exemplars: NonNegativeInt | Literal["auto"] = "auto"  # a class. With auto, the classes so far share 2,000
    batch_size: PositiveInt = 64
    epochs: PositiveInt = 5
    lr: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1e-3

    def __init__(self) -> None:
        self.image_map, self.image_bias, self.text_map, self.text_bias = (
            torch.zeros(1, device=self.device) for _ in range(4)
        )
        self.contexts, self.attention, self.norm = (torch.empty(0, device=self.device) for _ in range(3))
        self.scale = torch.ones((), device=self.device)  # of the product before attention. Learning sets it
        self.text = torch.empty(0, device=self.device)  # [classes so far, text width], unit rows
        self.prototypes = torch.empty(0, device=self.device)  # [classes so far, image width]
        self.rows = torch.empty(0, device=self.device)  # [exemplars so far, image width], unit rows
        self.labels = torch.empty(0, dtype=torch.long, device=self.device)  # [exemplars so far]

    def _weights(self) -> _Weights:
        return _Weights(*(getattr(self, name) for name in _Weights._fields))

    def trained_weights(self) -> int:
        sizes = [tensor.numel() for tensor in self._weights()]
        return len(self.contexts) // _CONTEXTS * sum(sizes[:4]) + sum(sizes[4:])

    def caveat(self) -> str:
        rows = (
            f"{_MEMORY:,} training rows in all"
            if self.exemplars == "auto"
            else f"{self.exemplars} training rows a class"
        )
        return f"Keeps up to {rows}. Each test row is scored alone, not with its batch."

    def scores(self, x: Tensor) -> Tensor:
        images, texts, to_texts, to_prototypes = self._forward(normalize(x), self._weights())
        return self.scale * images @ texts.T + to_texts + to_prototypes

    def text_scores(self, x: Tensor, text: Tensor) -> Tensor:
        """Unknown classes have no prototypes to attend to, so only the maps take part."""
        return _project(normalize(x), self.image_map, self.image_bias) @ _project(text, self.text_map, self.text_bias).T

    def _forward(self, u: Tensor, weights: _Weights, drop: Callable[[Tensor], Tensor] | None = None) -> list[Tensor]:
        """Return unit images and texts before attention, then the images' products with texts and prototypes after."""
        projected = _project(torch.cat([u, self.prototypes]), weights.image_map, weights.image_bias)
        images, prototypes = projected.tensor_split([len(u)])
        texts = _project(self.text, weights.text_map, weights.text_bias)
        tokens = torch.cat([texts, prototypes, weights.contexts])
        products = fused_products(images, tokens, 2 * len(texts), weights.attention, weights.norm, drop)
        return [images, texts, *products.chunk(2, dim=1)]

    def learn(self, task: Task) -> None:
        u = normalize(task.x)
        self.text = torch.cat([self.text, task.new_text()])
        _, means, _ = add_rows(task.y[:0], u[:0], u, task.y - task.old_classes)
        self.prototypes = torch.cat([self.prototypes, means])
        u, labels = torch.cat([self.rows, u]), torch.cat([self.labels, task.y])
        losses = self._train(task, u, labels)
        self.scale = u.new_tensor(CLIP_SCALE)  # as in the loss. At 1, the products after layer norm would drown it
        each = _MEMORY // task.classes_so_far if self.exemplars == "auto" else self.exemplars
        kept = [herd(rows, each) if each else rows[:0] for rows in split_by_class(u, labels, task.classes_so_far)]
        self.rows = torch.cat(kept)
        self.labels = labels.new_tensor([label for label, rows in enumerate(kept) for _ in range(len(rows))])
        task.figures |= {"loss": losses[-1], "losses": losses}

    def _train(self, task: Task, u: Tensor, labels: Tensor) -> list[float]:
        """Train the new image map and contexts, every text map, and the attention. Return each epoch's loss."""
        trained = _Weights(*(tensor.clone().requires_grad_() for tensor in self._start(task)))
        shuffle = task.random("shuffle")
        generator = torch.Generator(self.device).manual_seed(int(task.random("dropout").integers(2**63)))

        def drop(values: Tensor) -> Tensor:
            kept = torch.rand(values.shape, generator=generator, device=self.device) >= _DROPOUT
            return values * kept / (1 - _DROPOUT)

        momenta: list[Tensor | None] = [None] * len(trained)
        means = []
        for epoch in range(self.epochs):
            lr, losses = self.lr * (1 + math.cos(math.pi * epoch / self.epochs)) / 2, []
            for batch in torch.as_tensor(shuffle.permutation(len(u)), device=self.device).split(self.batch_size):
                images, texts, *products = self._forward(u[batch], self._with_frozen(trained), drop)
                loss = contrastive_loss(images, texts.index_select(0, labels[batch]))
                loss = loss + sum(cross_entropy(logits, labels[batch]) for logits in products)
                gradients = _Weights(*torch.autograd.grad(loss, trained))
                for gradient in gradients.text_map, gradients.text_bias:
                    gradient *= task.number + 1  # each text map takes the step, so their sum takes them all
                with torch.no_grad():
                    sgd(list(trained), list(gradients), momenta, lr=lr, **_SGD)  # type: ignore[arg-type]
                losses.append(loss.detach())
            means.append(float(torch.stack(losses).mean()))

        if not all(tensor.norm().isfinite() for tensor in trained):
            raise RapfError("Training diverged: the weights are no longer finite. Lower lr.")
        vars(self).update({name: tensor.detach() for name, tensor in self._with_frozen(trained)._asdict().items()})
        return means

    def _with_frozen(self, trained: _Weights) -> _Weights:
        """Add the earlier tasks' image maps and contexts."""
        return trained._replace(
            image_map=self.image_map + trained.image_map,
            image_bias=self.image_bias + trained.image_bias,
            contexts=torch.cat([self.contexts, trained.contexts]),
        )

    def _start(self, task: Task) -> _Weights:
        """Return the first values of what this task trains. New maps start as torch.nn.Linear does."""
        random, tensor, width = task.random("start"), task.x.new_tensor, self.text.shape[1]
        image, text = (tensor(random.uniform(-1, 1, (n + 1, width)) / n**0.5) for n in (task.x.shape[1], width))
        maps = image[:-1], image[-1], self.text_map + text[:-1], self.text_bias + text[-1]
        contexts = tensor(random.standard_normal((_CONTEXTS, width)))
        if task.number:
            return _Weights(*maps, contexts, self.attention, self.norm)
        attention = tensor(random.standard_normal((4, width, width)) / width**0.5)
        return _Weights(*maps, contexts, attention, tensor([[1.0], [0.0]]).repeat(1, width))


def fused_products(
    images: Tensor,
    tokens: Tensor,
    scored: int,
    maps: Tensor,
    norm: Tensor,
    drop: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Attend over [one image, the tokens], for many images at once. Return [images, scored] products of the outputs.

    Written plainly, each image would need its own copy of every token. But an image enters a token's output only
    through one attention weight, so the block is run once for the tokens and corrected for each image.

    `maps` is [4, width, width], for queries, keys, values and the output. `norm` is [2, width], layer norm's gain and
    bias. The first `scored` tokens are scored.

    Training gives a dropout, `drop`, for each image's attention weights and output layer. The tokens' outputs
    are then averaged over the images. That would average their own dropout away, so they get none.
    """
    count, width = images.shape
    rows, (to_query, to_key, to_value, to_output) = torch.cat([images, tokens]), maps.unbind()
    image_queries, token_queries = (rows[: count + scored] @ to_query / width**0.5).tensor_split([count])
    image_keys, token_keys = (rows @ to_key).tensor_split([count])
    image_values, token_values = (rows @ to_value @ to_output).tensor_split([count])

    to_itself = (image_queries * image_keys).sum(dim=1, keepdim=True)
    weights = torch.cat([to_itself, image_queries @ token_keys.T], dim=1).softmax(dim=1)
    weights = drop(weights) if drop else weights
    mixed = weights[:, :1] * image_values + weights[:, 1:] @ token_values
    fused = layer_norm(images + (drop(mixed) if drop else mixed), (width,), norm[0], norm[1], _EPSILON)

    # Before layer norm, a token's output is a + q b + p v: itself, its mix of the tokens, and the image's value.
    among_tokens = token_queries @ token_keys.T
    p = (image_keys @ token_queries.T - among_tokens.logsumexp(dim=1)).sigmoid()  # [images, scored]
    q = 1 - p
    parts = tokens[:scored], among_tokens.softmax(dim=1) @ token_values, image_values
    a, b, v = (part - part.mean(dim=1, keepdim=True) for part in parts)
    squares = (
        (a * a).sum(dim=1) + q * (2 * (a * b).sum(dim=1) + q * (b * b).sum(dim=1))
        + p * (2 * v @ a.T + 2 * q * (v @ b.T) + p * (v * v).sum(dim=1, keepdim=True))
    )  # fmt: skip
    scale, gained = (squares.clamp(min=0) / width + _EPSILON).rsqrt(), fused * norm[0]
    if drop:
        outputs = scale.sum(dim=0)[:, None] * a + (scale * q).sum(dim=0)[:, None] * b + (scale * p).T @ v
        products = gained @ outputs.T / count
    else:
        products = scale * (gained @ a.T + q * (gained @ b.T) + p * (gained * v).sum(dim=1, keepdim=True))
    scores: Tensor = (fused @ norm[1])[:, None] + products
    return scores
