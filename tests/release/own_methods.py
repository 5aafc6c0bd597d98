"""Methods that a user of 0.2 could have written from its docs. Stored models hold their state, so do not edit them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize

import rapf


class Network(rapf.Learner, nn.Module):
    """It is itself a module, and keeps one optimiser through all tasks."""

    hidden: int = 6
    uses_text = "always"
    logit_scale = 5.0

    def learn(self, task):
        if task.number == 0:
            width = task.x.shape[1]
            layers = (
                nn.Linear(width, self.hidden),
                nn.BatchNorm1d(self.hidden),
                nn.Tanh(),
                nn.Linear(self.hidden, width),
            )
            self.body = nn.Sequential(*layers)
            self.register_buffer("text", task.text[:0])
            self.optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
        self.text = torch.cat([self.text, task.text])
        self.train()
        for _ in range(8):
            self.optimizer.zero_grad()
            cross_entropy(self.logit_scale * self.scores(task.x), task.y).backward()
            self.optimizer.step()
        self.eval()

    def scores(self, x):
        return self.text_scores(x, self.text)

    def text_scores(self, x, text):
        return normalize(x + self.body(x)) @ text.T


@dataclass
class Tally:
    total: torch.Tensor
    rows: float


class Diary:
    def __init__(self):
        self.names, self.sizes, self.shapes = set(), np.zeros(0, np.int16), {}


class Tallies(rapf.Learner):
    """It keeps instances of its own classes and plain values, and has every step of the corrections."""

    temperature: float = 0.2
    merges = takes_weights = True
    uses_text = "never"

    def __init__(self):
        self.tallies, self.diary, self.mistakes = [], Diary(), None

    @cached_property
    def rule(self):
        return lambda cosines: cosines / self.temperature

    def learn(self, task):
        self.tallies += [Tally(torch.zeros_like(task.x[0]), 0.0) for _ in range(task.old_classes, task.classes_so_far)]
        self.add(task.x, task.y, torch.ones(len(task.y)) if task.weights is None else task.weights)
        self.diary.names.update(task.names)
        self.diary.sizes = np.append(self.diary.sizes, [len(rows) for rows in task.by_class()]).astype(np.int16)
        self.diary.shapes[task.number] = (tuple(task.x.shape), task.aligned)
        task.figures["diary_lines"] = len(self.diary.sizes)

    def add(self, x, y, weights):
        for row, label, weight in zip(x, y.tolist(), weights.tolist(), strict=True):
            tally = self.tallies[label]
            tally.total, tally.rows = tally.total + weight * row, tally.rows + weight

    def scores(self, x):
        means = torch.stack([tally.total / (tally.rows + 1) for tally in self.tallies])
        return self.rule(normalize(x) @ means.T) / (len(self.diary.names) + len(self.diary.shapes))

    def forget_rows(self, x, y):
        self.add(x, y, -torch.ones(len(y)))

    def forget_classes(self, classes):
        self.tallies = [tally for number, tally in enumerate(self.tallies) if number not in classes]

    def merge_classes(self, old, into):
        first, second = self.tallies[old], self.tallies[into]
        self.tallies[into] = Tally(first.total + second.total, first.rows + second.rows)
        self.forget_classes([old])

    def discount_task(self, number, share, history):
        self.mistakes = (number, share, history[number]["diary_lines"])


class Steps(rapf.RAPF):
    """It overrides the steps that the examples do not, and keeps state of its own beside RAPF's."""

    def find_pairs(self, old_text, new_text):
        self.cosines = old_text @ new_text.T
        return self.cosines == self.cosines.max(dim=0).values

    def draw(self, classes):
        means = torch.stack([old.mean for old in self.gaussians])
        spreads = torch.stack([old.covariance.diagonal().sqrt() for old in self.gaussians])
        return means[classes] + 0.1 * spreads[classes]

    def hinge_loss(self, batch):
        old, new = self.text[batch.hinge_pairs].unbind(dim=1)
        return (self.adapter(batch.hinge_x) * (new - old)).sum(dim=1).relu().mean()


class Sharp(rapf.RAPF):
    """It changes the answers, and not the training."""

    def scores(self, x):
        return 0.1 * super().scores(x)
