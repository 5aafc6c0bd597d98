"""An adapter with a hidden layer, in place of the paper's one matrix. RAPF trains, fuses and saves each parameter.

rapf sweep --method rapf,mlp_adapter.py:MLP --set MLP.hidden=128,512
"""

import torch
from torch import nn

import rapf


class MLP(rapf.RAPF):
    hidden: int = 256
    weight_decay: float = 0.01

    def make_adapter(self, image_width, text_width):
        return nn.Sequential(nn.Linear(image_width, self.hidden), nn.GELU(), nn.Linear(self.hidden, text_width))

    def make_optimizer(self, parameters):
        return torch.optim.AdamW(parameters, lr=self.lr, weight_decay=self.weight_decay)
