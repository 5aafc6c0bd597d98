"""Each protocol and measure against a small example that is worked out by hand."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import blobs
from learners import ON_FEATURES, SMALL, spy_on

import rapf
from rapf import RapfError

ORDER = [5, 0, 3, 1, 4, 2]


@pytest.fixture
def cache(make_cache):
    Path("order").write_text(" ".join(map(str, ORDER)))
    return rapf.load_cache(make_cache(arrays=blobs(rows=32)))


def counts(cache, call=rapf.run, **options):
    """Return the rows that each class is given, in order of arrival."""
    spy, _ = spy_on(call, cache, order_files="order", **options)
    return torch.cat([task.y for task in spy.tasks]).bincount().tolist()


def given(cache, call=rapf.run, **options):
    return {tuple(row) for task in spy_on(call, cache, **options)[0].tasks for row in task.x.tolist()}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"base": 4, "increment": 1, "shots": 5}, [32, 32, 32, 32, 5, 5]),
        ({"base": 2, "increment": 2, "shots": 5}, [32, 32, 5, 5, 5, 5]),
        ({"base": 0, "increment": 2, "shots": 5}, [5] * 6),
        ({"tasks": "1+3+2", "shots": 1}, [32, 1, 1, 1, 1, 1]),
        ({"shots": 100}, [32] * 6),
        ({"imbalance": 32, "tail": "last"}, [32, 16, 8, 4, 2, 1]),  # 32 x 32^(-r / 5)
        ({"imbalance": 100, "tail": "last"}, [32, 12, 5, 2, 1, 1]),  # 12.7, 5.07, 2.02, 0.80, 0.32
        ({"imbalance": 32, "tail": "last", "base": 2, "increment": 2, "shots": 3}, [32, 16, 3, 3, 2, 1]),
    ],
)
def test_rows_a_class(cache, options, expected):
    assert counts(cache, **options) == expected


def test_a_shuffled_tail_has_the_same_sizes_elsewhere(cache):
    found = counts(cache, imbalance=32)
    assert sorted(found, reverse=True) == [32, 16, 8, 4, 2, 1] != found


@pytest.mark.parametrize("protocol", [{"shots": 3}, {"imbalance": 8}], ids=str)
def test_the_rows_kept_depend_on_the_class_order_alone(cache, protocol):
    assert given(cache, **protocol) == given(cache, seed=7, **protocol) != given(cache, order_files="order", **protocol)


def test_validation_leaves_a_class_its_shots(cache):
    assert counts(cache, rapf.sweep, base=2, increment=2, shots=5, validation=0.25) == [24, 24, 5, 5, 5, 5]
    assert given(cache, rapf.sweep, shots=5) == given(cache, shots=5)


def test_tasks_of_any_sizes(cache):
    spy, summary = spy_on(rapf.run, cache, tasks="1+3+2", order_files="order")
    assert [task.names for task in spy.tasks] == [[f"class {c}" for c in its] for its in ([5], [0, 3, 1], [4, 2])]
    (run,) = summary.runs
    assert (run.classes, run.test_rows, run.train_rows) == ([1, 4, 6], [10, 30, 20], [32, 96, 64])
    assert rapf.load_result(summary.files[0]) == run
    assert (
        rapf.run(cache, method="ncm", tasks=[4, 1, 1]).files == rapf.run(cache, method="ncm", base=4, increment=1).files
    )


class Scripted(rapf.Learner):
    """After task t, answers with each row's column t."""

    def learn(self, task):
        self.task, self.classes = task.number, task.classes_so_far
        self.kept = {"means": torch.zeros(self.classes, 4), "counts": [np.zeros(self.classes, np.int64)]}

    def scores(self, x):
        return torch.nn.functional.one_hot(x[:, self.task].long(), self.classes)


def test_measures():
    table = np.array([
        # label, answer after task 1, 2, 3
        [0, 0, 0, 0], [0, 0, 0, 2], [0, 0, 1, 2], [0, 0, 1, 1],  # 4, 2, then 1 of 4 are right
        [1, 0, 1, 1], [1, 0, 0, 1],  # 1, then 2 of 2
        [2, 0, 0, 2], [2, 0, 0, 0], [2, 0, 0, 1],  # 1 of 3
    ])  # fmt: skip
    Path("order").write_text("0 1 2")
    cache = rapf.cache_from_arrays(np.ones((12, 4)), np.arange(12) % 3, np.c_[table[:, 1:], np.ones(9)], table[:, 0])
    summary = rapf.run(cache, method=Scripted, increment=1, order_files="order", imbalance=4, tail="last")
    (run,) = json.loads(json.dumps(summary.to_dict()))["runs"]
    assert run["matrix"] == [[100], [50, 50], [25, 100, pytest.approx(100 / 3)]]
    assert run["backward_transfer"] == ((25 - 100) + (100 - 50)) / 2
    assert (run["base_accuracy"], run["new_accuracy"]) == (25, 60)
    assert run["harmonic_mean"] == pytest.approx(2 * 25 * 60 / 85)
    assert run["group_accuracy"] == pytest.approx({"head": 25, "middle": 100, "tail": 100 / 3})
    assert (run["train_rows"], run["state_bytes"]) == ([4, 2, 1], 3 * 4 * 4 + 3 * 8)


def test_rapfs_state_is_its_adapter_text_and_gaussians(cache):
    (run,) = rapf.run(cache, epochs=1, alpha=0).runs
    assert run.state_bytes == 4 * (16 * 16 + 6 * 16 + 6 * (16 + 16 * 16))


@pytest.fixture
def other(make_cache):
    return make_cache("other", arrays=blobs(classes=4, seed=1, noise=1.5))


def test_retention_is_the_adapters_accuracy_by_the_other_caches_text(cache, other):
    test, expected = rapf.load_cache(other).test, []
    text = test.text / np.linalg.norm(test.text, axis=1, keepdims=True)

    def by_hand(learner, figures):
        answers = (test.features @ learner.adapter.weight.detach().numpy().T @ text.T).argmax(axis=1)
        expected.append(100 * np.mean(answers == test.labels))

    (run,) = rapf.run(cache, also_score=other, lr=0.02, epochs=2, on_task=by_hand, device="cpu").runs
    assert run.also_scored == {"other": pytest.approx(expected)}
    zero_shot = rapf.run(other, method="zero-shot").last.mean
    assert run.retention["other"].zero_shot == pytest.approx(zero_shot)
    assert expected[-1] != zero_shot
    assert rapf.run(cache, method="ncm", also_score=other).runs[0].also_scored["other"] == pytest.approx(
        [zero_shot] * 3
    )


def test_a_stored_run_is_reused_only_if_it_has_scored_the_other_cache(cache, other):
    trained = [rapf.sweep(cache, method="ncm", also_score=also).trained for also in ((), other, other, ())]
    assert trained == [1, 1, 0, 0]


def test_a_result_keeps_every_cache_that_it_has_scored(cache, other, make_cache):
    third = make_cache("third", arrays=blobs(seed=2))
    assert [rapf.sweep(cache, method="ncm", also_score=also).trained for also in (other, third, other)] == [1, 1, 0]
    for also in other, third, ():
        (path,) = rapf.run(cache, method="ncm", also_score=also).files
    assert set(rapf.load_result(path).also_scored) == {"other", "third"}


def test_two_other_caches_of_one_name_are_never_taken_for_one(cache, other, make_cache):
    first = rapf.load_cache(other)
    second = rapf.load_cache(make_cache("other", arrays=blobs(seed=2)))
    expected = []
    for seed, also in enumerate([first, second]):
        (run,) = rapf.run(cache, method="ncm", seed=seed, also_score=also).runs
        expected.append({f"other {also.sha256[:8]}": run.also_scored["other"]})
    (summary,) = rapf.load_results().summaries
    assert [run.also_scored for run in summary.runs] == expected
    assert "On other" not in summary.measures()


@pytest.mark.parametrize("command", ["sweep", "ablate"])
def test_a_sweep_and_an_ablation_print_what_they_also_scored(cache, other, cli, command):
    words = command, "--cache", cache.path, "--also-score", other, "--orders=1", "--set=epochs=1", "--set=replay=20"
    (run,) = json.loads(cli(*words, "--json").out)["rows"][0]["runs"]
    assert f"{run['also_scored']['other'][-1]:.2f}" in cli(*words).out.partition("other")[2]


class Means(rapf.Learner):
    def learn(self, task):
        means = torch.stack([rows.mean(dim=0) for rows in task.by_class()])
        self.means = torch.cat([self.means, means]) if task.number else means

    def scores(self, x):
        return x @ self.means.T


def test_a_users_method_is_warned_that_it_was_not_itself_scored_on_the_other_cache(cache, other):
    def warned(method, also):
        return "no text scores" in rapf.run(cache, method=method, also_score=also).runs[0].warnings

    assert [warned(Means, other), warned(Means, ()), warned("ncm", other)] == [True, False, False]


def test_datasets_as_tasks_are_not_taken_for_tasks_of_their_sizes(cache, other, make_cache, cli):
    three = rapf.concat_caches([cache, other, make_cache("third", arrays=blobs(classes=2, seed=2))], "three.h5")
    rapf.sweep(three, method="ncm", tasks="by-dataset,6+4+2", validation=0)
    (main,) = rapf.load_results().main_tables()
    assert {scenario for _, scenario, name in main.headings if name == "Last"} == {"6+4+2", "6+4+2 by dataset"}


@pytest.mark.parametrize(
    ("options", "tables"),
    [
        ({"imbalance": "none,8", "tail": "last"}, ["B0 Inc2", "B0 Inc2, imbalance 8, tail last"]),
        ({"imbalance": [None, 8], "tail": "last"}, ["B0 Inc2", "B0 Inc2, imbalance 8, tail last"]),
        ({"imbalance": 8, "base": [0, 2], "increment": 2}, ["B0 Inc2, imbalance 8"]),
        ({"shots": 3, "base": [0, 2], "increment": 2}, ["B0 Inc2, 3-shot", "B2 Inc2, 3-shot"]),
        ({"tasks": np.array([1, 3, 2])}, ["1+3+2"]),
        ({"tasks": [[3, 3], [1, 5]]}, ["B0 Inc3", "B1 Inc5"]),
    ],
)
def test_the_scenarios_of_a_sweep(cache, options, tables):
    assert [str(each.runs[0].scenario) for each in rapf.sweep(cache, method="ncm", **options).summaries] == tables


def test_concat_and_a_task_for_each_dataset(cache, other, cli):
    assert cli("concat", other, cache.path, "--out", "both.h5").code == 0
    both, first = rapf.load_cache("both.h5"), rapf.load_cache(other)
    assert np.array_equal(both.test.features, np.vstack([first.test.features, cache.test.features]))
    assert np.array_equal(both.train.labels, np.r_[first.train.labels, cache.train.labels + 4])
    assert np.array_equal(both.train.text, np.vstack([first.train.text, cache.train.text]))
    runs = rapf.run(both, method="ncm", tasks="by-dataset", shots=16, orders=2).runs
    assert runs[0].order != runs[1].order
    for run in runs:
        assert (sorted(run.order[:4]), run.classes, run.train_rows) == ([0, 1, 2, 3], [4, 10], [64, 96])
    three = rapf.concat_caches(
        ["both.h5", replace(first, train=replace(first.train, features=-first.train.features))], "3.h5"
    )
    assert rapf.run(three, method="ncm", tasks="by-dataset").runs[0].classes == [4, 10, 14]


def test_caches_of_different_encoders_are_refused(cache, make_cache):
    def of_model(name):
        backbone = replace(cache.train.backbone, model=name, weights_sha256=name * 64)
        return replace(
            cache, train=replace(cache.train, backbone=backbone), test=replace(cache.test, backbone=backbone)
        )

    arrays = blobs(seed=1)
    for first, second, words in [
        (of_model("a"), of_model("b"), "the weights differ"),
        (cache, of_model("b"), "one is of imported features"),
        (cache, make_cache("wide", arrays=blobs(width=20)), "16 and 20 wide"),
        (
            cache,
            make_cache("long", arrays=arrays, train_x=10 * arrays["train_x"], test_x=10 * arrays["test_x"]),
            "long",
        ),
    ]:
        with pytest.raises(RapfError, match=words):
            rapf.concat_caches([first, second], "both.h5")
        with pytest.raises(RapfError, match=words):
            rapf.run(first, method="ncm", also_score=second)
    assert not Path("both.h5").exists()


@pytest.mark.parametrize("method", ON_FEATURES)
def test_every_method_runs_under_every_protocol(cache, other, method):
    params = SMALL.get(method, {}) | ({"epochs": 1} if method in ("rapf", "proof") else {})
    (run,) = rapf.run(cache, method=method, tasks="3+1+2", shots=2, imbalance=50, also_score=other, **params).runs
    assert len(run.accuracy) == len(run.also_scored["other"]) == 3


def test_a_sweep_has_a_table_for_each_protocol_and_its_commands_repeat_them(cache, cli):
    done = cli("sweep", "--method", "ncm,gda", "--shots", "none,2", "--tasks", "1+3+2,3+3", "--json")
    printed = json.loads(done.out)
    assert len(printed["best"]) == 4
    for best in printed["best"]:
        again, row = json.loads(cli(*shlex.split(best["command"])[1:], "--json").out), printed["rows"][best["row"]]
        assert (again["protocol"], again["classes"]) == (row["protocol"], row["classes"])
    assert "1+3+2, 2-shot" in cli("report").out


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--shots 0", "greater than 0"),
        ("--shots 2.5", "whole number"),
        ("--imbalance 0.01", "greater than or equal to 1"),
        ("--tail last", "goes with --imbalance"),
        ("--imbalance 2 --tail first", "'shuffled' or 'last'"),
        ("--tasks 3+2", "adds up to 5"),
        ("--tasks 3+0+3", "as in 98+98+47"),
        ("--tasks 3+3 --base 3", "Leave out --base"),
        ("--tasks by-dataset", "rapf concat"),
    ],
)
def test_bad_options_are_refused(cache, cli, options, words):
    done = cli("run", *options.split())
    assert (done.code, words in done.err) == (1, True), done.err
