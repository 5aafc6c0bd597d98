"""The files in examples/ and the README's commands do what they say."""

import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import REPOSITORY, blobs

import rapf

EXAMPLES = REPOSITORY / "examples"
README = (REPOSITORY / "README.md").read_text(encoding="utf-8")
FIRST_COMMAND = shlex.split(re.search("^scripts/rapf (.*)", README, re.MULTILINE)[1], comments=True)
QUICK = {"epochs": 3, "replay": 100, "lr": 0.02, "precision": "float32", "start": "random"}
ON_RAPF = "ideas.py:Distilled", "ideas.py:Averaged", "weighted_loss.py:Weighted", "low_rank_fusion.py:LowRank"
METHODS = dict.fromkeys([*ON_RAPF, "mlp_adapter.py:MLP"], QUICK)
METHODS |= {"ideas.py:Prototypes": {}, "least_squares.py:LeastSquares": {}}


def learners(method, **params):
    """Return the summary of a small run, and its learner."""
    seen = []
    cache, method = rapf.cache_from_arrays(**blobs()), method if method == "rapf" else f"{EXAMPLES}/{method}"
    summary = rapf.run(cache, method=method, params=params, on_task=lambda learner, _: seen.append(learner))
    return summary, seen[-1]


@pytest.mark.parametrize("method", METHODS)
def test_an_example_keeps_the_contract(method):
    rapf.check_method(f"{EXAMPLES}/{method}", METHODS[method])


@pytest.mark.parametrize("file", sorted({method.partition(":")[0] for method in METHODS}))
def test_the_sweep_in_an_examples_docstring_runs(file, make_cache, cli):
    make_cache()
    shutil.copy(EXAMPLES / file, file)
    command = re.search("^rapf (sweep .*)", Path(file).read_text(), re.MULTILINE)[1]
    quick = [] if file == "least_squares.py" else ["--set=epochs=2", "--set=replay=50"]
    done = cli(*shlex.split(command), *quick)
    assert done.code == 0
    results = rapf.load_results()
    assert len([summary for summary in results.summaries if summary.runs[0].method_source]) >= 2
    assert "failed" not in done.out + done.err


def test_the_weighted_loss_is_rapfs_at_a_weight_of_one_and_only_then():
    stock = learners("rapf", alpha=1.2, **QUICK)[1].adapter.weight
    for weight, is_stock in (1, True), (4, False):
        summary, learner = learners("weighted_loss.py:Weighted", alpha=1.2, replay_weight=weight, **QUICK)
        assert sum(summary.runs[0].pairs) > 0
        assert torch.allclose(learner.adapter.weight, stock, atol=1e-3) == is_stock


def test_the_low_rank_fusion_changes_the_adapter_in_that_many_directions():
    _, learner = learners("low_rank_fusion.py:LowRank", rank=2, **QUICK)
    assert torch.linalg.matrix_rank(learner.adapter.weight - learner.previous.weight, atol=1e-4) == 2


def test_the_mlp_adapter_trains_both_layers():
    summary, learner = learners("mlp_adapter.py:MLP", hidden=8, **QUICK)
    assert summary.trained_weights == (16 + 1) * 8 + (8 + 1) * 16
    for old, new in zip(learner.previous.parameters(), learner.adapter.parameters(), strict=True):
        assert not torch.equal(old, new)


def test_least_squares_records_its_metric():
    summary, _ = learners("least_squares.py:LeastSquares")
    assert summary.last.mean > 90
    assert all(0 < task["squared_error"] < 0.25 for task in summary.runs[0].tasks)


def test_tensorboard_reads_what_was_logged(make_cache):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    make_cache()
    run = runpy.run_path(str(EXAMPLES / "log_to_tensorboard.py"))["summary"].runs[0]
    logged = events.EventAccumulator("logs").Reload()
    assert [event.value for event in logged.Scalars("accuracy")] == pytest.approx(run.accuracy)
    losses = logged.Scalars("loss")
    assert [event.step for event in losses] == list(range(15 * len(run.tasks)))
    assert losses[-1].value == pytest.approx(run.tasks[-1]["loss"])
    assert logged.Tags()["histograms"] == ["adapter"]


def test_the_readmes_first_command_gives_the_accuracy_that_it_shows(cli):
    done = cli(*FIRST_COMMAND)
    assert done.code == 0
    (summary,) = rapf.load_results().summaries
    shown = float(re.search(r"^ *Last +([\d.]+)", README, re.MULTILINE)[1])
    assert summary.last.mean == pytest.approx(shown, abs=1)  # precision and hardware move it a little


def test_the_readmes_first_command_gives_no_warning(cli):
    done = cli(*FIRST_COMMAND)
    assert "Warning" not in done.out + done.err
    assert not any(run.warnings for run in rapf.load_results().summaries[0].runs)


def test_the_readmes_idea_runs(make_cache, cli):
    make_cache()
    blocks = re.findall("```python\n(.*?)```", README, re.DOTALL)
    Path("idea.py").write_text(next(block for block in blocks if "rapf.RAPF" in block))
    command = re.search("^rapf (sweep .*idea.py.*)", README, re.MULTILINE)[1]
    assert cli(*shlex.split(command), "--set=epochs=2", "--set=replay=50").code == 0
    assert {summary.runs[0].method for summary in rapf.load_results().summaries} == {"rapf", "Distilled"}


def last(arrays, method, **options):
    method = f"{EXAMPLES}/{method}" if ":" in method else method
    return rapf.run(rapf.cache_from_arrays(**arrays), method=method, increment=2, save=False, **options).last.mean


def test_the_views_example_ignores_what_views_change():
    arrays, random = blobs(noise=0.1), np.random.default_rng(1)
    nuisance = random.normal(size=(2, 16))
    arrays["train_views"] = arrays["train_x"][:, None] + random.normal(size=(120, 4, 2)) @ nuisance
    arrays["test_x"] = arrays["test_x"] + 1.5 * random.normal(size=(60, 2)) @ nuisance
    assert last(arrays, "views.py:Invariant", ridge=0.1) > last(arrays, "ncm") + 10


def test_the_descriptions_example_prefers_those_that_fit():
    arrays = blobs()
    right = arrays.pop("text")
    arrays["prompts"] = np.stack([np.roll(right, 1, axis=0), right, np.roll(right, 1, axis=0), 0 * right], axis=1)
    frozen = {"start": "identity", "lr": 1e-6, "epochs": 1}
    arrays["aligned"] = True
    assert last(arrays, "descriptions.py:Described", **frozen) > 90
    assert last(arrays, "descriptions.py:Described", sharpness=0, **frozen) == last(arrays, "rapf", **frozen) < 30


def test_the_layers_example_reads_the_layers():
    arrays, clean = blobs(noise=20), blobs(noise=0.3)
    arrays |= {f"{split}_layers": np.stack([clean[f"{split}_x"] + 50] * 2, axis=1) for split in ("train", "test")}
    assert last(arrays, "layers.py:LayerMeans") > 90 > 50 > last(arrays, "ncm")


@pytest.mark.parametrize("file", ["views.py", "descriptions.py", "layers.py"])
def test_an_example_of_a_caches_extras_is_short_and_its_commands_run(file, photos, tiny_clip, cli):
    text = Path(shutil.copy(EXAMPLES / file, file)).read_text()
    assert len(text.splitlines()) < 30
    sentences = {name: [f"a {name} with {n} legs" for n in range(len(name))] for name in ("ant", "bee", "cat fish")}
    Path("descriptions.json").write_text(json.dumps(sentences))
    extract, sweep = (shlex.split(line) for line in re.findall("^rapf (.*)", text, re.MULTILINE))
    extract = [re.sub("cls10.*", "cls1,mean2", word) for word in extract]  # this model has two blocks
    assert cli(*extract, "--model", tiny_clip, "--decoders", 0).code == 0
    done = cli(*sweep, "--base", 2, "--increment", 1, "--workers", 1)
    assert (done.code, "failed" in done.out + done.err) == (0, False)
    assert len(rapf.load_results().summaries) == 2
