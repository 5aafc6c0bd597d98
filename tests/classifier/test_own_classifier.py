"""A user's learner is saved with no code from its author, and opening it imports nothing."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import blobs

import rapf
from rapf.incremental.state import Saved, rebuild

KEEPERS = """
import collections, dataclasses, pathlib
import numpy as np, torch, rapf
from torch import nn

pathlib.Path("imported").touch()
Pair = collections.namedtuple("Pair", "mean rows")


@dataclasses.dataclass(frozen=True, slots=True)
class Scale:
    by: torch.Tensor


@dataclasses.dataclass
class Note:
    best: float


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(16, 16), nn.BatchNorm1d(16), nn.GELU()])
        self.attention = nn.TransformerEncoderLayer(16, 2, 8, activation="gelu", batch_first=True)

    def forward(self, x):
        return x + self.attention(nn.Sequential(*self.layers)(x)[:, None])[:, 0]


class Keeper(rapf.Learner):
    def __init__(self):
        self.net, self.pairs, self.counts = Residual(), {}, collections.defaultdict(list)
        self.optimizer = torch.optim.AdamW(self.net.parameters(), lr=0.01)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 1)
        self.generator, self.random = torch.Generator().manual_seed(self.seed), np.random.default_rng(self.seed)
        self.scale, self.note = Scale(torch.tensor(0.1, dtype=torch.float64)), Note(float("inf"))
        self.odd = [torch.ones(2, dtype=kind) for kind in (torch.bool, torch.half, torch.bfloat16, torch.int32)]

    def learn(self, task):
        noise = torch.randn(16, generator=self.generator) + self.random.normal()
        self.net.train()(task.x + noise).square().mean().backward()
        self.optimizer.step(), self.optimizer.zero_grad(), self.schedule.step(), self.net.eval()
        for c, name, rows in zip(task.classes, task.names, task.by_class()):
            self.pairs[c] = Pair(rows.mean(dim=0).numpy(), np.int64(len(rows)))
            self.counts[name].append(len(rows))

    def scores(self, x):
        means = torch.tensor(np.stack([pair.mean for pair in self.pairs.values()]))
        return self.net(x) @ means.T * min(self.scale.by.item(), self.note.best)


class Deep(rapf.RAPF):
    epochs = 1

    def make_adapter(self, image_width, text_width):
        return nn.Sequential(nn.Linear(image_width, 8), nn.ReLU(), nn.Linear(8, text_width))
"""
GO_ON = """
import json, sys, rapf
answers = []
for name in "Keeper", "Deep":
    model = rapf.Classifier.load(f"{name}.rapf", method=f"keepers.py:{name}")
    model.learn(sys.argv[1])
    answers.append(repr(model.predict(rapf.load_cache(sys.argv[1]))))
print(json.dumps(answers))
"""


@pytest.fixture
def caches(make_cache):
    Path("keepers.py").write_text(KEEPERS)
    return make_cache(), make_cache("more", blobs(seed=1), names=np.array(list("uvwxyz")))


def test_learning_goes_on_in_another_process_as_if_never_saved(caches):
    from rapf.incremental.methods import find_method
    from rapf.incremental.trainer import Trainer

    first, second = caches
    expected = []
    for name in "Keeper", "Deep":
        model = rapf.Classifier(method=f"keepers.py:{name}")
        model.learn(first)
        model.save(f"{name}.rapf")
        model.learn(second)
        expected.append(repr(model.predict(rapf.load_cache(second))))
        live, restored = (Trainer(find_method(f"keepers.py:{name}"), {}, 0, torch.device("cpu")) for _ in range(2))
        rows = rapf.load_cache(first).train
        live.learn(rows.select([0, 1, 2]))
        restored.restore(live.save(), live.ids, live.history)
        for trainer in live, restored:
            trainer.learn(rows.select([3, 4, 5]))
        assert torch.equal(live.scores(rows.features), restored.scores(rows.features))
    ran = subprocess.run([sys.executable, "-c", GO_ON, second], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert json.loads(ran.stdout) == expected


def test_a_model_opens_only_with_its_class(cli, caches):
    assert cli("learn", "m.rapf", caches[0], "--method", "keepers.py:Keeper").code == 0
    Path("imported").unlink()
    refused = cli("predict", "m.rapf", caches[0])
    assert refused.code == 1 and "Give the class again" in refused.err
    assert cli("info", "m.rapf").code == 0
    assert not Path("imported").exists()
    assert "class 3" in cli("predict", "m.rapf", caches[0], "--method", "keepers.py:Keeper").out


@pytest.mark.parametrize(
    "name", ["os.getcwd", "pathlib.Path", "torch.load", "torch.fx.GraphModule", "torch.nn.functional.Tensor", "this.s"]
)
@pytest.mark.parametrize("kind", ["code", "object"])
def test_a_layout_that_names_other_code_is_refused(name, kind):
    layout = {"a": {"is": kind, "place": "a", "type": name, "attributes": {}}}
    with pytest.raises(rapf.RapfError, match="no part of its method"):
        rebuild(Saved({}, layout), {}, torch.device("cpu"))
    assert "this" not in sys.modules


class Remembering(rapf.RAPF):
    epochs = 1

    def learn(self, task):
        super().learn(task)
        self.kept = copy.deepcopy((self.adapter, self.gaussians[0]))

    def scores(self, x):
        adapter, gaussian = self.kept
        return super().scores(x) + adapter(x - gaussian.mean) @ self.text.T


def test_a_subclass_may_keep_its_parents_kinds_of_object(make_cache):
    assert rapf.learn("m.h5", cache := make_cache(), method=Remembering).estimate.rows
    assert len(rapf.Classifier.load("m.h5", method=Remembering).evaluate(cache).classes) == 6


def test_the_estimator_takes_a_class():
    from sklearn.base import clone

    class Nearest(rapf.Learner):
        sign: int = 1

        def learn(self, task):
            self.means = torch.stack([rows.mean(dim=0) for rows in task.by_class()])

        def scores(self, x):
            return self.sign * torch.cdist(x, self.means)

    a = blobs()
    estimator = clone(rapf.Estimator(Nearest, params={"sign": -1})).fit(a["train_x"], a["train_y"])
    assert estimator.score(a["test_x"], a["test_y"]) == 1
