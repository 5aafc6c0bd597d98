"""Nearest class mean in each of the model's inner layers, with the cosines added up.

rapf extract --dataset photos --layers cls10,cls12,mean8,mean11
rapf sweep --method ncm,layers.py:LayerMeans
"""

import torch
from torch.nn.functional import normalize

import rapf


class LayerMeans(rapf.Learner):
    inputs = "layers"  # so x is [rows, layers, inner width]

    def learn(self, task):
        if task.number == 0:
            self.centre, self.means = task.x.mean(0), task.x[:0]  # inner tokens share a large constant part
        x = normalize(task.x - self.centre, dim=2)
        self.means = torch.cat([self.means, *(rows.mean(0, keepdim=True) for rows in task.by_class(x))])

    def scores(self, x):
        return normalize(x - self.centre, dim=2).flatten(1) @ normalize(self.means, dim=2).flatten(1).T
