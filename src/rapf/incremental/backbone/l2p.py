"""L2P++: Learning to Prompt (Wang et al., CVPR 2022), with prefixes in place of tokens (Smith et al., CVPR 2023)."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.functional import one_hot

from rapf.errors import RapfError
from rapf.incremental.backbone.method import check_blocks
from rapf.incremental.backbone.model import cosines
from rapf.incremental.backbone.network import Network
from rapf.incremental.backbone.prompts import Prefixes, Prompted, from_0_to_1
from rapf.incremental.learner import Task


class L2pPlusPlus(Prompted):
    """All tasks train one pool of prompts. An image takes those whose keys are nearest to its query, in block 0."""

    pool: PositiveInt = 30
    chosen: PositiveInt = 5
    length: PositiveInt = 10  # a prompt has so many keys, and so many values

    def __init__(self) -> None:
        super().__init__()
        if self.chosen > self.pool:
            raise RapfError(f"A pool of {self.pool} has no {self.chosen} prompts to choose. Lower --set chosen.")

    def prepare_prompts(self, task: Task, network: Network) -> None:
        if task.number == 0:
            random = task.random("prompts")
            pool = from_0_to_1(random, self.pool, 2, self.length, network.blocks[0].width)
            self.prompts = nn.ParameterDict({"pool": pool, "pool_keys": from_0_to_1(random, self.pool, network.width)})

    def choose(self, queries: Tensor) -> tuple[Prefixes, Tensor]:
        """Return the prefixes, and the [images, chosen] cosines of their keys."""
        nearness, picks = cosines(queries, self.prompts["pool_keys"]).topk(self.chosen)
        # A product, since the gradient of indexing is added up in another order each time.
        prompts = torch.einsum("icp,pklw->ikclw", one_hot(picks, self.pool).float(), self.prompts["pool"])
        return {0: prompts.flatten(1, 3)}, nearness  # all the chosen prompts' keys, then all their values

    def prefixes(self, queries: Tensor) -> Prefixes:
        return self.choose(queries)[0]

    def training_prefixes(self, queries: Tensor, task: Task) -> tuple[Prefixes, Tensor]:
        prefixes, nearness = self.choose(queries)
        return prefixes, (1 - nearness).sum()  # a key is pulled only towards the images that chose it

    def check_backbone(self, network: Network) -> None:
        check_blocks(network, 1)
