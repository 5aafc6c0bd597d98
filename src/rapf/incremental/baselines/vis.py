"""VIS (arXiv 2609.37888): ridge regression on a random projection of class tokens, mixed as the first task teaches."""

from functools import partial
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import cross_entropy, gelu, layer_norm, linear, one_hot

from rapf.devices import by_blocks, one_thread, product
from rapf.errors import RapfError
from rapf.incremental.baselines.ranpac import Columns
from rapf.incremental.baselines.tuning import best_scale, some_rows
from rapf.incremental.learner import Learner, Task
from rapf.incremental.ridge import Fit, Solver, Sums, projection

_LAMBDAS = np.logspace(-6, 4, 16).tolist()
_HIDDEN, _BATCH, _RATE, _MOMENTUM, _PULL = 256, 64, 0.01, 0.9, 0.01


class Vis(Learner):
    """docs/wide.md explains each field."""

    inputs = "layers"
    merges = True
    uses_text = "never"
    stored_arrays = "tokens", "down", "up", "factor", "gram", "targets", "weights", "chosen", "scale"

    columns: Columns = 15_000
    epochs: Annotated[int, Field(ge=0, le=1000)] = 5
    norm: Literal["on", "off"] = "on"

    def __init__(self) -> None:
        self.tokens = torch.empty(0, dtype=torch.long, device=self.device)  # the class tokens' places, deepest last
        self.down, self.up = (torch.empty(0, device=self.device) for _ in range(2))  # the mixer: [V, a] and [U, b]
        self.factor, self.gram, self.targets = (torch.empty(0, device=self.device) for _ in range(3))  # see `Sums`
        self.weights = torch.empty(0, device=self.device)  # [columns + 1, classes]
        self.chosen = torch.tensor(len(_LAMBDAS) - 1, device=self.device)  # the place of lambda
        self.scale = torch.tensor(10.0, device=self.device)  # turns predictions into logits

    def learn(self, task: Task) -> None:
        if not task.number:
            self.tokens = torch.tensor(_class_tokens(task.layer_names), device=self.device)
            self._train_mixer(task)
        # The paper's targets of +1 and -1 give the same answers: they only add a term that all classes share.
        labels, y = task.y, one_hot(task.y, task.classes_so_far).float()
        held = some_rows(labels.bincount()[labels] > 1, task.random("held out"))
        sums = Sums(self.factor, self.gram, self.targets)
        sums, solve = sums.with_rows(partial(by_blocks, self._lift), task.x, y, held)
        if not task.number and len(held):
            errors = [float(fit.errors.square().sum()) if (fit := solve(each / 10)) else np.inf for each in _LAMBDAS]
            self.chosen = self.chosen.new_tensor(int(np.argmin(errors)))
        fit = self._fit(solve)
        self.factor, self.gram, self.targets = sums.factor, sums.gram, sums.targets
        self.weights = fit.weights.contiguous()
        self.scale = best_scale(self.scale, y[held] - fit.errors, labels[held])
        task.figures["lambda"] = _LAMBDAS[int(self.chosen)]

    def _fit(self, solve: Solver) -> Fit:
        """Solve with the first task's lambda. It rises only if float32 has no solution."""
        for place in range(int(self.chosen), len(_LAMBDAS)):
            if fit := solve(_LAMBDAS[place] / 10):
                self.chosen = self.chosen.new_tensor(place)
                return fit
        raise RapfError("vis has no solution for these layers, even at its largest lambda. Try --set norm=on.")

    @one_thread()
    def _train_mixer(self, task: Task) -> None:
        tokens, random = self._tokens(task.x), task.random("mixer")
        width = tokens.shape[2]

        def started(outputs: int, inputs: int) -> Tensor:
            """Return a linear layer, with its bias as the last column, drawn as torch draws one."""
            return tokens.new_tensor(random.uniform(-1, 1, (outputs, inputs + 1)) / inputs**0.5).requires_grad_()

        down, head = started(_HIDDEN, tokens[0].numel()), started(task.classes_so_far, width)
        up = tokens.new_zeros(width, _HIDDEN + 1).requires_grad_()
        optimiser = torch.optim.SGD([down, up, head], lr=_RATE, momentum=_MOMENTUM)
        for _ in range(self.epochs):
            for rows in torch.as_tensor(random.permutation(len(tokens)), device=self.device).split(_BATCH):
                change = _affine(gelu(_affine(tokens[rows].flatten(1), down)), up)
                loss = cross_entropy(_affine(tokens[rows, -1] + change, head), task.y[rows])
                optimiser.zero_grad()
                (loss + _PULL * change.square().sum(dim=1).mean()).backward()
                optimiser.step()
        self.down, self.up = down.detach(), up.detach()

    def _tokens(self, x: Tensor) -> Tensor:
        tokens = x[:, self.tokens]
        return layer_norm(tokens, tokens.shape[2:]) if self.norm == "on" else tokens

    def _lift(self, x: Tensor) -> Tensor:
        tokens, width = self._tokens(x), x.shape[2]
        u = tokens[:, -1] + _affine(gelu(_affine(tokens.flatten(1), self.down)), self.up)
        h = product(u / width**0.5, projection(self.seed, width, self.columns, self.device)).relu_()
        return torch.cat([h, torch.ones_like(h[:, :1])], dim=1)

    def scores(self, x: Tensor) -> Tensor:
        return self.scale * by_blocks(lambda rows: self._lift(rows) @ self.weights, x)

    def working_bytes(self) -> int:
        return 4 * 4 * self.columns**2

    def trained_weights(self) -> int:
        return self.weights.numel() + self.down.numel() + self.up.numel()

    def caveat(self) -> str:
        return "Written from the paper's description, which leaves the tokens' norm, the momentum and R's scale open."


def _affine(x: Tensor, layer: Tensor) -> Tensor:
    return linear(x, layer[:, :-1], layer[:, -1])


def _class_tokens(names: tuple[str, ...]) -> list[int]:
    """Return the places of the layers that are class tokens, from the shallowest block."""
    blocks = {int(name[3:]): place for place, name in enumerate(names) if name[:3] == "cls" and name[3:].isdecimal()}
    if not blocks:
        raise RapfError(
            f"vis reads class tokens, and the cache's layers are {', '.join(names)}. "
            "Extract it with --layers cls6,cls8,cls10,cls12."
        )
    return [blocks[block] for block in sorted(blocks)]
