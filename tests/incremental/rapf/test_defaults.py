"""With no option RAPF learns, however few the rows. Presets and the user's own values stay exact."""

import json
from dataclasses import replace

import numpy as np
import pytest
from helpers import blobs, shared

import rapf

PAPER = {"alpha": 0.65, "start": "random", "replay": 2000, "lr": 0.001, "fusion_bias": 0.6}


def values(cache, **options):
    (run,) = rapf.run(cache, epochs=1, save=False, **options).runs
    return {name: run.params[name] for name in PAPER}


@pytest.mark.parametrize("shots", [1, 5])
def test_few_rows_end_above_zero_shot_with_no_warning(shots):
    (run,) = rapf.run(rapf.import_features(shared("data/dtd-clip-b32.npz")), shots=shots).runs
    assert run.last > run.zero_shot + 3
    assert run.warnings == {}
    assert 0 < sum(run.pairs) < 0.1 * 47 * 46 / 2


def test_the_last_task_of_an_easy_set_is_learned():
    (run,) = rapf.run(rapf.import_features(shared("cases/new-task-unlearned/easy.npz"))).runs
    assert min(row[-1] for row in run.matrix) >= 90 and run.warnings == {}


def test_few_rows_are_learned_where_the_text_is_not_aligned():
    arrays = blobs(rows=5) | {"text": np.random.default_rng(1).normal(size=(6, 12))}
    (run,) = rapf.run(rapf.cache_from_arrays(**arrays)).runs
    assert run.params["start"] == "random" and run.last >= 90


def test_many_rows_keep_the_papers_values():
    arrays = blobs(classes=12, rows=200)
    arrays["text"] += 15 * np.eye(16)[np.arange(12) // 3]  # the classes come in threes of neighbours
    summary = rapf.run(rapf.cache_from_arrays(**arrays), epochs=1)
    assert PAPER.items() <= summary.runs[0].params.items() and summary.to_dict()["paper_values"] == {}


def test_presets_and_given_values_are_exact(make_cache):
    cache = make_cache()
    assert values(cache, preset="paper") == values(cache, **PAPER) == PAPER
    assert values(cache, preset="cifar100", increment=2) == PAPER  # the authors have no such scenario
    assert values(cache, preset="few-rows") == PAPER | {"fusion_bias": 0.8}
    assert values(cache, replay=2000) == values(cache) | {"replay": 2000} != values(cache)


def test_a_random_start_gets_a_higher_rate_whoever_chose_it(make_cache):
    class OwnAdapter(rapf.RAPF):
        def make_adapter(self, image_width, text_width):
            return super().make_adapter(image_width, text_width)

    cache = make_cache()
    assert values(cache)["lr"] <= 0.001 < values(cache, start="random")["lr"]
    assert values(cache, method=OwnAdapter) == values(cache, start="random")


def test_the_poorest_task_decides_and_every_order_has_the_same_defaults(make_cache):
    summary = rapf.run(make_cache(arrays=blobs(rows=250)), base=4, increment=1, shots=1, orders=2, epochs=1)
    assert summary.runs[0].params == summary.runs[1].params and summary.runs[0].params["start"] == "identity"


def test_output_and_tables_say_where_the_defaults_left_the_papers(cli, make_cache):
    make_cache()
    for command in "run", "sweep", "ablate", "report":
        assert "start=identity (paper: random)" in " ".join(cli(command).out.split()), command
    assert json.loads(cli("run", "--json").out)["paper_values"]["start"] == "random"
    assert "(paper:" not in cli("run", "--preset", "paper").out


def test_a_million_orders_are_refused_at_once(cli):
    refused = cli("run", "--orders", 1_000_000)
    assert refused.code == 1 and "over the limit" in refused.err


def test_a_classifier_and_an_estimator_take_their_defaults_from_the_first_task(make_cache):
    arrays = blobs(rows=3)
    rapf.learn("model.h5", make_cache(arrays=arrays), method="rapf")
    assert rapf.Classifier.load("model.h5").evaluate(make_cache(arrays=arrays)).accuracy == 100
    estimator = rapf.Estimator("rapf", text=dict(enumerate(arrays["text"])), aligned=True)
    assert estimator.fit(arrays["train_x"], arrays["train_y"]).score(arrays["test_x"], arrays["test_y"]) == 1


def test_a_named_dataset_gets_the_authors_preset_only_with_all_its_rows():
    cache = rapf.cache_from_arrays(**blobs(classes=100, rows=3))
    cache = replace(cache, provenance=replace(cache.provenance, benchmark="cifar100"))
    presets = [rapf.run(cache, epochs=1, shots=shots).runs[0].preset for shots in (None, 1)]
    assert presets == ["cifar100-b0-inc10", None]


def test_small_tasks_are_learned_after_a_large_first_one():
    with np.load(shared("data/cifar100-clip-b16.npz")) as data:
        x, y, text, test_x, test_y = (data[name] for name in ("train_x", "train_y", "text", "test_x", "test_y"))
    estimator = rapf.Estimator("rapf", text=dict(enumerate(text)), aligned=True)
    for first, count in (0, 250), (10, 5), (20, 5):
        rows = np.concatenate([np.flatnonzero(y == c)[:count] for c in range(first, first + 10)])
        estimator.partial_fit(x[rows], y[rows])
    last_task = test_y // 10 == 2
    assert estimator.score(test_x[last_task], test_y[last_task]) > 0.6


def test_a_subclass_with_presets_keeps_its_own_defaults(make_cache):
    class Own(rapf.RAPF):
        presets: dict = {"quick": {"lr": 0.05}}  # noqa: RUF012
        lr = 0.02

    (run,) = rapf.run(make_cache(), method=Own, epochs=1).runs
    assert run.params["lr"] == 0.02 and "presets" not in run.params
    assert values(make_cache(), method=Own, preset="quick")["lr"] == 0.05
