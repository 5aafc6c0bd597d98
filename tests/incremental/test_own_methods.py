"""A user's class works wherever a built-in method does, in any ordinary style."""

import json
import shlex
import shutil
import subprocess
import sys
import traceback
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import REPOSITORY

import rapf

STYLES = """
from __future__ import annotations

import enum, functools, logging, random
from dataclasses import dataclass, field
from typing import Literal, Optional

import numpy as np
import torch
from sklearn.preprocessing import normalize
from torch import Tensor, nn

import rapf
import beside

log, SHIFT = logging.getLogger(__name__), torch.zeros(16)


class Kind(enum.Enum):
    NEAR = "near"
    FAR = "far"


@functools.lru_cache
def one():
    return beside.ONE


class Halving:
    keep: float = 0.5

    def fuse(self, old, new):
        return old.lerp(new, self.keep)


class Mixed(Halving, rapf.RAPF):
    epochs = 1

    def stats(self):
        return self.text.mean()


@dataclass
class Data(rapf.RAPF):
    epochs: int = 1
    sizes: list[int] = field(default_factory=lambda: [1, 2])

    def loss(self, batch):
        return super().loss(batch) * sum(self.sizes)


class Module(rapf.Learner, nn.Module):
    def learn(self, task):
        self.head = nn.Linear(16, task.classes_so_far)

    def scores(self, x):
        return self.head(x)


class Everything(rapf.Learner):
    kind: Kind = Kind.NEAR
    widths: tuple[int, ...] = (1, 2)
    limit: Optional[int] = 3
    metric: Literal["l1", "l2"] = "l2"
    noisy: bool = True
    keeps_rows: bool = False
    means: Tensor | None = None

    def __init__(self, seed):
        self.parts, self.log, self.squash = [], log, torch.tanh

    @staticmethod
    def centre(rows):
        return torch.tensor(normalize(rows.numpy())).mean(dim=0)

    @property
    def sign(self):
        return -one() if self.kind is Kind.NEAR else one()

    @functools.cached_property
    def shift(self):
        return SHIFT

    @torch.no_grad()
    def learn(self, task):
        from later import TINY

        log.debug("learning")
        noise = TINY * (torch.rand(16) + np.random.rand() + random.random())
        self.parts += [self.centre(rows) + self.noisy * noise for rows in task.by_class()]
        task.figures["noise"] = noise.sum()

    def scores(self, x):
        return self.sign * (x[:, None] - torch.stack(self.parts) + self.shift).norm(dim=2)

    def score(self, x, y):
        return (self.scores(x).argmax(dim=1) == y).float().mean()
"""
FAULTY = """
import rapf

class Faulty(rapf.RAPF):
    def loss(self, batch):
        {line}
"""


@pytest.fixture
def cache(make_cache):
    shutil.copy(REPOSITORY / "examples/ideas.py", ".")
    return make_cache()


@pytest.fixture
def styles():
    Path("my ideas").mkdir()
    for name, text in ("styles", STYLES), ("beside", "ONE = 1"), ("later", "TINY = 0.01"):
        Path(f"my ideas/{name}.py").write_text(text)
    return [f"my ideas/styles.py:{name}" for name in ("Mixed", "Data", "Module", "Everything")]


def by_method(results):
    return {each.runs[0].method: (each.runs[0].predictions, each.runs[0].tasks) for each in results.summaries}


def test_every_style_gives_the_same_here_and_on_workers(cache, styles):
    here = rapf.sweep(cache, method=styles, increment=2)
    there = rapf.sweep(cache, method=styles, increment=2, workers=2, runs_dir="there")
    assert (here.trained, there.trained) == (4, 4)
    assert by_method(here) == by_method(there)
    assert rapf.sweep(cache, method=styles, increment=2, reuse=True).reused == 4


def test_a_scripts_own_classes_run_on_workers(cache):
    script = f"""
def made():
    class Inner(Prototypes):
        pass
    return Inner

if __name__ == "__main__":
    methods = [Prototypes, made(), type("Typed", (Prototypes,), {{}})]
    print(*(rapf.sweep({str(cache)!r}, method=methods, workers=workers, reuse=True).reused for workers in (1, None)))
"""
    Path("script.py").write_text(Path("ideas.py").read_text() + script)
    ran = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert ran.stdout.split() == ["0", "3"], ran.stderr


@pytest.mark.parametrize("number", range(4))
def test_every_style_can_be_saved(cache, styles, number):
    rapf.learn("m.rapf", cache, method=styles[number])
    (fresh := rapf.Classifier(method=styles[number])).learn(cache)
    rows = rapf.load_cache(cache)
    assert rapf.Classifier.load("m.rapf", method=styles[number]).predict(rows) == fresh.predict(rows)


def test_parameters_of_every_type_are_typed_as_text(cli, cache, styles):
    sets = [f"--set={each}" for each in ("kind=far", "widths=(3,4)", "limit=None", "metric=l1", "noisy=false")]
    ran = cli("run", "--cache", cache, "--method", styles[3], *sets, "--json")
    expected = {"kind": "far", "widths": [3, 4], "limit": None, "metric": "l1", "noisy": False}
    assert json.loads(ran.out)["params"] == expected


@pytest.mark.parametrize("place", ["ideas.py", "ideas"])
def test_the_printed_best_command_gives_the_best_setting(cli, cache, place):
    words = "--cache", cache, "--increment", 2, "--set", "epochs=1"
    swept = cli("sweep", *words, "--method", f"{place}:Distilled", "--set", "Distilled.strength=0.1,10")
    command = next(line for line in (swept.out + swept.err).splitlines() if "rapf run" in line)
    ran = cli(*shlex.split(command.partition("rapf ")[2]), "--json", "--runs-dir", "again")
    assert json.loads(ran.out)["params"] == rapf.load_results("runs").best.runs[0].params
    assert "Distilled" in cli("report", "runs").out


def test_printed_commands_carry_parameters_of_every_type(cli, cache, styles):
    sets = "--set", "widths=(3,4),(5,)", "--set", "limit=None", "--set", "kind=near,far", "--set", "noisy=false"
    swept = cli("sweep", "--cache", cache, "--method", styles[3], *sets)
    command = next(line for line in (swept.out + swept.err).splitlines() if "rapf run" in line)
    params = json.loads(cli(*shlex.split(command.partition("rapf ")[2]), "--json").out)["params"]
    assert (params["kind"], params["limit"], params["noisy"]) == ("near", None, False)
    assert params["widths"] in ([3, 4], [5])


def test_a_search_and_an_ablation_take_a_class(cli, cache):
    options = {"method": "ideas.py:Averaged", "increment": 2, "epochs": 1, "keep": "0.1:0.9", "trials": 3}
    results = rapf.sweep(cache, **options)
    assert results.to_frame("run")["keep"].between(0.1, 0.9).sum() == 3
    assert "Averaged" in results.save_report("paper.tex").read_text()
    assert rapf.sweep(cache, **options, reuse=True).reused == 3
    ablated = cli(
        "ablate", "--cache", cache, "--method", "ideas.py:Averaged", "--set", "epochs=1", "--runs-dir", "ablated"
    )
    assert ablated.code == 0, ablated.err
    assert {each.runs[0].method for each in rapf.load_results("ablated").summaries} == {"Averaged"}


def test_prototypes_equals_ncm(make_cache, cache):
    noisy = rapf.load_cache(make_cache("noisy", train_x=rapf.load_cache(cache).train.features[::-1].copy()))
    own, ncm = (rapf.run(noisy, method=name, increment=2).runs[0] for name in ("ideas.py:Prototypes", "ncm"))
    assert own.predictions == ncm.predictions != own.labels


def test_a_subclass_inherits_presets_and_its_own_default_wins(cache):
    class Child(rapf.RAPF):
        epochs = 1

    def params(method, **more):
        return rapf.run(cache, method=method, preset="few-rows", increment=2, **more).runs[0].params

    stock = params("rapf", epochs=1)
    assert params(Child) == stock and stock["fusion_bias"] == 0.8
    assert params(type("Own", (Child,), {"fusion_bias": 1}))["fusion_bias"] == 1


def test_runs_of_a_sweep_each_train_with_their_own_parameter(cache):
    losses = {}

    def note(learner, figures):
        losses[learner.strength] = figures["losses"]

    with torch.inference_mode():
        rapf.sweep(cache, method="ideas.py:Distilled", increment=2, epochs=2, lr=0.1, strength=[0, 50], on_task=note)
    assert len(losses[0]) == len(losses[50]) == 2 and losses[0] != losses[50]


@pytest.mark.parametrize(
    "body",
    [
        "def _learn(self, task): return super()._learn(task)",
        "def _scores(self, x): return x",
        "def fues(self, old, new): return old",
        "@staticmethod\n    def fues(old, new): return old",
        "def Loss(self, batch): return 0",
        "def find_pair(self, a, b): return a",
    ],
)
def test_a_misspelt_override_is_refused(cache, body):
    Path("slip.py").write_text(f"import rapf\nclass Slip(rapf.RAPF):\n    {body}")
    with pytest.raises(rapf.RapfError, match="would be ignored"):
        rapf.run(cache, method="slip.py:Slip")


def test_a_mixin_that_rapf_would_hide_is_refused(cache):
    class Keeping:
        def fuse(self, old, new):
            return old

    class Late(rapf.RAPF, Keeping):
        pass

    with pytest.raises(rapf.RapfError, match="Put Keeping first"):
        rapf.run(cache, method=Late)


def test_a_field_without_an_annotation_is_explained(cache):
    with pytest.raises(rapf.RapfError, match="Annotate the field"):
        rapf.run(cache, method=type("Bare", (rapf.RAPF,), {"strength": 1.0}), strength=2)


TYPO, NO_FILE, NO_MODULE = (
    ("return batch.z", AttributeError),
    ("open('absent.txt')", OSError),
    ("import absent_module", ImportError),
)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        *(
            (fault, words)
            for fault in (TYPO, NO_FILE, NO_MODULE)
            for words in ("run", "sweep --set lr=0.1:1 --trials 2")
        ),
        (NO_FILE, "learn m.rapf"),
        (NO_FILE, "sweep --workers 1"),
    ],
    ids=str,
)
def test_a_fault_in_the_method_keeps_its_traceback(cli, cache, fault, words):
    line, kind = fault
    Path("faulty.py").write_text(FAULTY.format(line=line))
    with pytest.raises(kind) as raised:
        cli(*words.split(), *([] if "learn" in words else ["--cache"]), cache, "--method", "faulty.py:Faulty")
    assert 'faulty.py", line 6' in "".join(traceback.format_exception(raised.value))


def test_features_changed_in_memory_do_not_pass_for_the_file(cache):
    true, loaded = rapf.sweep(cache, method="ncm").best.runs[0], rapf.load_cache(cache)
    changed = replace(loaded, train=replace(loaded.train, features=-loaded.train.features))
    assert rapf.sweep(changed, method="ncm").best.runs[0].correct != true.correct
    again = rapf.sweep(cache, method="ncm")
    assert (again.reused, again.best.runs[0].correct) == (1, true.correct)
