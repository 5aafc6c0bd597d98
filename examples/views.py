"""Nearest class mean, in a space where whatever a crop or a flip changes counts for less.

rapf extract --dataset photos --views 4
rapf sweep --method ncm,views.py:Invariant --shots 2
"""

import torch
from torch.nn.functional import normalize

import rapf


class Invariant(rapf.Learner):
    ridge: float = 1.0

    def learn(self, task):
        x, views = normalize(task.x), normalize(task.views, dim=2)  # views: [rows, views, width]
        moves = (views - x[:, None]).flatten(0, 1)
        if task.number == 0:
            self.scatter, self.means = 0, x[:0]
        self.scatter = self.scatter + moves.T @ moves
        self.means = torch.cat([self.means, *(rows.mean(0, keepdim=True) for rows in task.by_class(x))])
        floor = self.ridge * self.scatter.diag().mean() * torch.eye(x.shape[1], device=self.device)
        self.whiten = torch.linalg.cholesky(torch.linalg.inv(self.scatter + floor))

    def scores(self, x):
        return -torch.cdist(normalize(x) @ self.whiten, self.means @ self.whiten)
