"""A method that trains inside the backbone: LoRA on its attention in the first task, and class means from then on.

rapf sweep --method ncm,lora.py:Lora --set Lora.rank=4,16
"""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize

import rapf


class WithUpdate(nn.Module):
    """A frozen linear layer plus an update of low rank, which starts at 0."""

    def __init__(self, layer, rank):
        super().__init__()
        self.layer = layer
        self.down = nn.Linear(layer.in_features, rank, bias=False)
        self.up = nn.Linear(rank, layer.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.layer(x) + self.up(self.down(x))


class Lora(rapf.Learner):
    rank: int = 8
    epochs: int = 5
    batch_size: int = 32
    lr: float = 1e-3

    inputs = "images"  # task.x holds images, and `scores` gets pixels
    logit_scale = 50.0

    def check_backbone(self, network):
        if not network.blocks:
            raise rapf.RapfError(f"Lora needs a ViT, and {network.name} is not one.")

    def learn(self, task):
        if task.number == 0:
            self.network, self.means = task.backbone().requires_grad_(False), []
            self.adapt(task)
        self.means += [features.mean(dim=0) for features in task.by_class(task.x.map(self.network))]

    def adapt(self, task):
        for block in self.network.blocks:
            block.qkv = WithUpdate(block.qkv, self.rank).to(self.device)
        head = nn.Linear(self.network.width, len(task.classes)).to(self.device)
        optimiser = torch.optim.Adam([*self.network.parameters(), *head.parameters()], self.lr)
        random = task.random("batches")
        for _ in range(self.epochs):
            for pixels, y in task.x.batches(task.y, self.batch_size, random):  # shuffled, cropped and flipped
                optimiser.zero_grad()
                cross_entropy(head(self.network(pixels)), y).backward()
                optimiser.step()

    def scores(self, x):
        return normalize(self.network(x)) @ normalize(torch.stack(self.means)).T
