"""DualPrompt (Wang et al., ECCV 2022): a general prompt in the first blocks, and each task's expert in the next."""

from pydantic import PositiveInt
from torch import Tensor, nn

from rapf.incremental.backbone.method import check_blocks
from rapf.incremental.backbone.model import cosines
from rapf.incremental.backbone.network import Network
from rapf.incremental.backbone.prompts import Prefixes, Prompted, from_0_to_1
from rapf.incremental.learner import Task


class DualPrompt(Prompted):
    """Training uses the task's own expert. A test image takes, in each block, the expert with the nearest key."""

    general_blocks: PositiveInt = 2
    expert_blocks: PositiveInt = 3
    general_length: PositiveInt = 3  # so many keys, and so many values
    expert_length: PositiveInt = 10
    pool: PositiveInt = 10  # experts, or one for each task if that is more. Untrained ones can be chosen too

    def prepare_prompts(self, task: Task, network: Network) -> None:
        if task.number == 0:
            random, inner, pool = task.random("prompts"), network.blocks[0].width, max(self.pool, task.tasks)
            self.prompts = nn.ParameterDict(
                {
                    "general": from_0_to_1(random, self.general_blocks, 2 * self.general_length, inner),
                    "experts": from_0_to_1(random, self.expert_blocks, pool, 2 * self.expert_length, inner),
                    "expert_keys": from_0_to_1(random, self.expert_blocks, pool, network.width),
                }
            )

    def with_general(self, experts: list[Tensor]) -> Prefixes:
        general = [prompt.expand(len(experts[0]), -1, -1) for prompt in self.prompts["general"]]
        return dict(enumerate([*general, *experts]))

    def prefixes(self, queries: Tensor) -> Prefixes:
        blocks = zip(self.prompts["experts"], self.prompts["expert_keys"], strict=True)
        return self.with_general([experts[cosines(queries, keys).argmax(dim=1)] for experts, keys in blocks])

    def training_prefixes(self, queries: Tensor, task: Task) -> tuple[Prefixes, Tensor]:
        experts = [expert.expand(len(queries), -1, -1) for expert in self.prompts["experts"][:, task.number]]
        return self.with_general(experts), (1 - cosines(queries, self.prompts["expert_keys"][:, task.number])).sum()

    def check_backbone(self, network: Network) -> None:
        check_blocks(network, self.general_blocks + self.expert_blocks, "--set general_blocks or expert_blocks")
