"""RAPF, with each class's descriptions weighted by how well they fit its training images.

rapf extract --dataset photos --descriptions descriptions.json
rapf sweep --method rapf,descriptions.py:Described
"""

import torch
from torch.nn.functional import normalize

import rapf


class Described(rapf.RAPF):
    sharpness: float = 50.0  # 0 is the plain mean, which RAPF takes

    def make_text(self, task):
        prompts = task.prompts  # [classes, prompts, width], padded with rows of zeros
        means = torch.stack([normalize(rows).mean(0) for rows in task.by_class()])
        fit = torch.einsum("cpw,cw->cp", prompts, means)
        weights = (self.sharpness * fit).masked_fill(~prompts.any(2), -torch.inf).softmax(1)
        return torch.einsum("cp,cpw->cw", weights, prompts)
