"""Three ideas to try against RAPF: a new loss, a new fusion, and a whole new method.

rapf sweep --method rapf,ideas.py:Distilled --set Distilled.strength=0.1,1,10 --orders 3
"""

import torch
from torch.nn.functional import cosine_similarity, normalize

import rapf


class Distilled(rapf.RAPF):
    strength: float = 1.0  # an annotated field is a parameter

    def loss(self, batch):
        loss = super().loss(batch)
        if self.previous is None:
            return loss
        drift = 1 - cosine_similarity(self.adapter(batch.x), self.previous(batch.x))
        return loss + self.strength * drift.mean()


class Averaged(rapf.RAPF):
    keep: float = 0.5

    def fuse(self, old, new):
        return torch.lerp(old, new, self.keep)


class Prototypes(rapf.Learner):
    def learn(self, task):
        means = torch.stack([task.x[task.y == c].mean(dim=0) for c in task.classes])
        self.means = torch.cat([self.means, means]) if task.number else means

    def scores(self, x):
        return normalize(x) @ normalize(self.means).T
