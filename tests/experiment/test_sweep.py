"""Sweeps and searches: what is run, what chooses, and what is kept."""

import json
import shlex
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import optuna
import pytest
from helpers import blobs
from learners import spy_on

import rapf
from rapf.experiment import search
from rapf.experiment.options import grid_settings, parse_values
from rapf.experiment.spec import Range, RunSpec

QUICK = "--set epochs=2 --set replay=50"


@pytest.fixture
def cache(make_cache):
    return make_cache(arrays=blobs(noise=2))


@pytest.fixture
def sweep(cli):
    def call(options):
        done = cli("sweep", "--json", *options.split())
        assert done.code == 0, done.err
        return json.loads(done.out) | {"said": done.err}

    return call


def figures(printed):
    return [
        (row["params"], row["validation"], [(run["order"], run["seed"], run["accuracy"]) for run in row["runs"]])
        for row in printed["rows"]
    ]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("0.5", ["0.5"]),
        (" a, b ,a", ["a", "b"]),
        ("0.4:0.7:0.1,auto", ["0.4", "0.5", "0.6", "0.7", "auto"]),
        ("100:350:100", ["100", "200", "300"]),
        ("1e-4:1e-2:log", Range("1e-4", "1e-2", log=True)),
    ],
)
def test_values(text, values):
    assert parse_values("x", text) == values


def test_rows_come_in_grid_order_and_average_orders_and_seeds(cache, sweep):
    rows = sweep(f"--alpha 0.9,0.5,0.50 --set fusion_bias=0.5,0.8 --orders 2 --seed 3,4 {QUICK}")["rows"]
    settings = [(row["params"]["alpha"], row["params"]["fusion_bias"]) for row in rows]
    assert settings == [(0.9, 0.5), (0.9, 0.8), (0.5, 0.5), (0.5, 0.8)]
    assert [run["seed"] for run in rows[0]["runs"]] == [3, 4, 3, 4]
    assert rows[0]["last"]["mean"] == pytest.approx(np.mean([run["last"] for run in rows[0]["runs"]]))


def test_without_validation_a_sweep_gives_runs_own_results_and_chooses_nothing(cache, sweep):
    printed = sweep("--method ncm,rapf --set rapf.alpha=0.5,2 --set rapf.epochs=2 --validation 0")
    alone = [rapf.run(cache, save=False, **options) for options in ({"method": "ncm"}, {"alpha": 0.5, "epochs": 2})]
    assert [row["runs"][0]["accuracy"] for row in printed["rows"][:2]] == [its.runs[0].accuracy for its in alone]
    assert (len(printed["rows"]), printed["best"], printed["chosen_by"]) == (3, [], None)


def test_validation_rows_are_training_rows_that_are_not_trained_on(cache):
    spy, _ = spy_on(rapf.sweep, cache, validation=0.25, label_noise=0.2)
    train = rapf.load_cache(cache).train
    everything = dict(zip(map(tuple, train.features), train.labels, strict=True))
    learned, held = {tuple(row) for task in spy.tasks for row in task.x.numpy()}, set(map(tuple, spy.scored[-1]))
    assert learned | held == everything.keys()
    assert not learned & held
    assert np.bincount([everything[row] for row in held]).tolist() == [5] * 6


def test_test_rows_never_pick_the_winner(make_cache, sweep, cli):
    # The text fits the test rows alone, so zero-shot wins on those and ncm on validation rows.
    arrays = blobs()
    path = make_cache("my [data], it's", arrays=arrays, train_y=(arrays["train_y"] + 1) % 6)
    path = rapf.import_features("my [data], it's.npz", out="my [data], it's.h5", aligned=True)
    printed = json.loads(cli("sweep", "--cache", path, "--method", "zero-shot,ncm", "--json").out)
    assert [row["last"]["mean"] for row in printed["rows"]] == [100, 0]
    assert [row["validation"]["last"]["mean"] for row in printed["rows"]] == [0, 100]
    ((best,), table) = printed["best"], cli("sweep", "--cache", path, "--method", "zero-shot,ncm").out
    assert best["row"] == 1
    assert ["1", "ncm", "100.00", "0.00"] in [line.split()[:3] + line.split()[4:5] for line in table.splitlines()]
    assert best["command"] in table
    assert json.loads(cli(*shlex.split(best["command"])[1:], "--json").out)["method"] == "ncm"


def test_the_best_command_gives_the_same_setting(cache, sweep, cli):
    printed = sweep(f"--alpha 0.5,auto --preset none --increment 3 --seed 2 --label-noise 0.1 --orders 2 {QUICK}")
    (best,) = printed["best"]
    again, row = json.loads(cli(*shlex.split(best["command"])[1:], "--json").out), printed["rows"][best["row"]]
    assert all(again[key] == row[key] for key in ("params", "preset", "seed", "increment", "label_noise"))
    assert [run["order"] for run in again["runs"]] == [run["order"] for run in row["runs"]]


def test_each_cache_and_scenario_has_its_own_rows_and_winner(make_cache, sweep):
    paths = [make_cache(name, arrays=blobs(seed=seed)) for seed, name in enumerate("ab")]
    printed = sweep(f"--cache {paths[0]},{paths[1]} --increment 2,3 --method ncm,zero-shot")
    assert [(row["cache"]["dataset"], row["increment"]) for row in printed["rows"][::2]] == [
        ("a", 2), ("a", 3), ("b", 2), ("b", 3),
    ]  # fmt: skip
    assert [best["row"] // 2 for best in printed["best"]] == [0, 1, 2, 3]


def test_a_widened_sweep_trains_only_what_is_new_and_a_changed_method_all(cache, sweep, monkeypatch):
    first, wider = sweep(f"--alpha 0.5,0.9 {QUICK}"), sweep(f"--alpha 0.5,0.9,2 --orders 2 {QUICK}")
    assert [(printed["trained"], printed["reused"]) for printed in (first, wider)] == [(2, 0), (4, 2)]
    assert wider["rows"][0]["runs"][0] == first["rows"][0]["runs"][0]
    assert sweep(f"--alpha 0.5 --set margin=0.1 {QUICK}")["trained"] == 0  # the default, spelled out
    monkeypatch.setattr(rapf.RAPF, "logit_scale", 99.0)
    assert sweep(f"--alpha 0.5 {QUICK}")["trained"] == 1


@pytest.mark.parametrize("damage", [b"", b"[]", b'{"format": "rapf-result"'])
def test_a_damaged_result_is_named_and_computed_again(cache, sweep, damage):
    first = sweep(f"--alpha 0.5,0.9 {QUICK}")
    (path,) = first["rows"][1]["files"]
    Path(path).write_bytes(damage)
    again = sweep(f"--alpha 0.5,0.9 {QUICK}")
    assert path in again["said"]
    assert (again["trained"], figures(again)) == (1, figures(first))


def test_a_failing_setting_does_not_end_the_rest(cache, sweep, cli):
    printed = sweep(f"--set lr=0.001,1e30,0.01 {QUICK}")
    assert [row["params"]["lr"] for row in printed["rows"]] == [0.001, 0.01]
    assert [(stop["params"]["lr"], "diverged" in stop["reason"]) for stop in printed["failed"]] == [("1e30", True)]
    assert "lr=1e30" in printed["said"]
    assert cli("sweep", "--set", "lr=1e30").code == 1


def test_a_killed_sweep_resumes_to_the_same_rows(cache, sweep):
    options = "--alpha 0.5,0.9,2 --orders 4"
    command = ["-m", "rapf", "sweep", "--json", *options.split()]
    with subprocess.Popen([sys.executable, *command], stderr=subprocess.DEVNULL) as process:
        while not list(Path("runs").glob("*.json")) and process.poll() is None:
            time.sleep(0.001)
        process.kill()
    resumed = sweep(options)
    assert min(resumed["trained"], resumed["reused"]) > 0
    assert figures(resumed) == figures(sweep(f"{options} --runs-dir unbroken"))


def test_a_search_prunes_weak_trials_and_answers_again_without_training(make_cache, sweep, monkeypatch):
    make_cache(arrays=blobs(classes=12, rows=60))
    options = "--trials 14 --set lr=1e-6:0.1:log --set epochs=1:2 --alpha 0:1 --set fusion=svd,none --set replay=50"
    options += " --preset paper"
    first = sweep(options)
    assert len(first["rows"]) + len(first["pruned"]) == 14
    assert first["pruned"]
    best = first["rows"][first["best"][0]["row"]]
    assert best["validation"]["last"]["mean"] == max(row["validation"]["last"]["mean"] for row in first["rows"])
    assert best["params"]["lr"] > max(1e-3, np.median([stop["params"]["lr"] for stop in first["pruned"]]))
    assert all(0 < row["params"]["alpha"] < 1 for row in first["rows"])

    again = sweep(options)
    assert again["trained"] == 0
    assert (again["rows"], again["pruned"]) == (first["rows"], first["pruned"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--set colour=1,2", "Choose from: alpha, pairs"),
        ("--set fusion=svd,max", "'svd', 'plain' or 'none'"),
        ("--method rapf,magic", "There is no method 'magic'"),
        ("--method gda,ncm --alpha 0.5", "no parameter 'alpha'"),
        ("--set ncm.alpha=1", "not swept"),
        ("--alpha 1 --set rapf.alpha=2", "given twice"),
        ("--alpha 0.5,,0.6", "empty value"),
        ("--alpha 0.7:0.4 --trials 3", "reversed"),
        ("--alpha 0.4:0.4 --trials 3", "is empty"),
        ("--alpha 0.4:0.7", "Add --trials"),
        ("--alpha 0.4:0.7:0", "step"),
        ("--alpha a:b", "a number at each end"),
        ("--alpha 0:1:log --trials 3", "cannot reach 0"),
        ("--set fusion_bias=0:2 --trials 3", "less than or equal to 1"),
        ("--alpha 0:1 --trials 0", "above 0"),
        ("--alpha 0:1 --trials 2 --validation 0", "above 0"),
        ("--alpha 0:1:0.01 --set margin=0:1:0.01", "10,201 runs"),
        ("--increment 2,4", "does not fit"),
        ("--increment two", "whole number"),
        ("--label-noise 0,20", "0.1 is 10%"),
        ("--choose test", "last, avg"),
        ("--runs-dir blobs.npz", "--runs-dir"),
    ],
)
def test_bad_input_is_refused_before_any_training(cache, cli, options, message):
    done = cli("sweep", *options.split())
    assert (done.code, done.out, done.err.count("Error: ")) == (1, "", 1)
    assert message in done.err.splitlines()[-1]
    assert not Path("runs").exists()


NOISY = """
import torch, rapf

class Noisy(rapf.Learner):
    noise: float = 0  # of the class means, with seed 1. Seed 0 has none

    def learn(self, task):
        means = torch.stack([rows.mean(dim=0) for rows in task.by_class()])
        means += self.noise * self.seed * torch.randn_like(means)
        self.means = torch.cat([self.means, means]) if task.number else means

    def scores(self, x):
        return -torch.cdist(x, self.means)
"""


@pytest.fixture
def noisy_search(make_cache):
    make_cache(arrays=blobs(classes=12, rows=60))
    Path("noisy.py").write_text(NOISY)
    return "--method noisy.py:Noisy --trials 12 --seed 0,1 --set noise=0:5"


def test_a_pruned_trial_leaves_no_run_for_a_report(noisy_search, sweep):
    printed = sweep(noisy_search)
    assert any("in run 1" not in stop["reason"] for stop in printed["pruned"])
    assert {str(path) for path in Path("runs").glob("*.json")} == {f for row in printed["rows"] for f in row["files"]}


def test_a_search_checks_ranges_against_each_other_and_not_against_defaults(cache, sweep):
    printed = sweep("--method fecam --trials 3 --set a1=1:5 --set a2=0:1")
    assert len(printed["rows"]) == 3


def test_joint_is_a_reference_and_does_not_win(make_cache, sweep):
    arrays = blobs()
    make_cache(train_y=(arrays["train_y"] + 1) % 6)
    rapf.import_features("blobs.npz", out="a.h5", aligned=True)
    printed = sweep("--cache a.h5 --method joint,zero-shot")
    assert [row["validation"]["last"]["mean"] for row in printed["rows"]] == [100, 0]
    assert printed["best"][0]["row"] == 1


def test_runs_that_trained_together_divide_their_time_by_their_work(cache, sweep):
    short, long = (
        rapf.load_result(row["files"][0]) for row in sweep("--set epochs=1,4 --set replay=50 --workers 1")["rows"]
    )
    assert (short.runs_together, long.seconds / short.seconds) == (2, pytest.approx(4))


def test_a_search_gives_the_same_on_any_number_of_workers_and_need_not_prune(noisy_search, sweep):
    options = noisy_search
    one, three = (sweep(f"{options} --workers {count} --runs-dir runs{count}") for count in (1, 3))
    assert one["pruned"]
    assert (figures(one), one["pruned"]) == (figures(three), three["pruned"])
    unpruned = sweep(f"{options} --no-prune")
    assert (len(unpruned["rows"]), unpruned["pruned"]) == (12, [])


def test_pruning_is_optunas_median_rule_on_the_latest_accuracy():
    random, stops = np.random.default_rng(0), set()
    pruner = optuna.pruners.MedianPruner(search.TRIALS_BEFORE_PRUNING, search.TASKS_BEFORE_PRUNING)
    study, finished = optuna.create_study(direction="maximize", pruner=pruner), []
    for _ in range(60):
        curve = (90 - random.integers(5, size=8).cumsum()).tolist()
        trial, theirs = study.ask(), None
        for task, accuracy in enumerate(curve[:-1]):
            trial.report(1000 * task + accuracy, task)  # the offset makes the latest value the best so far
            if trial.should_prune():
                theirs = task
                break
        assert RunSpec(*[None] * 9, thresholds=search.median_thresholds(finished)).pruned_after(curve) == theirs
        stops.add(theirs)
        if theirs is None:
            finished.append(curve)
            study.tell(trial, curve[-1])
        else:
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
    assert {None, 2, 3} <= stops


SIGNED = NOISY.replace("-torch.cdist", "float(os.environ['SIGN']) * torch.cdist").replace(
    "torch, rapf", "os, torch, rapf"
)


def test_reused_runs_are_trained_again_once_another_shows_them_to_be_stale(make_cache, monkeypatch):
    Path("noisy.py").write_text(SIGNED)
    cache = make_cache()
    options = {"method": "noisy.py:Noisy", "validation": 0, "reuse": True, "workers": 1}
    monkeypatch.setenv("SIGN", "-1")
    rapf.sweep(cache, orders=2, **options)
    rapf.sweep(cache, also_score=cache, **options)
    monkeypatch.setenv("SIGN", "+1")
    both = rapf.sweep(cache, orders=2, also_score=cache, **options).best  # only order 1 lacks the other cache's scores
    assert [run.last for run in both.runs] == [0, 0]
    assert all(path.exists() for path in both.files)


def test_a_searchs_unfinished_trials_are_retired_too_and_it_names_reuse(cache, cli, monkeypatch):
    Path("noisy.py").write_text(f"{SIGNED}\n    def __init__(self):\n        if self.seed: raise KeyboardInterrupt\n")
    command = "sweep", "--method", "noisy.py:Noisy", "--trials", 1, "--seed", "0,1", "--workers", 1
    said = []
    for sign in "-1", "+1":
        monkeypatch.setenv("SIGN", sign)
        said.append(cli(*command).err)
    assert ["give --reuse" in each for each in said] == [False, True]
    assert len(list(Path("runs/.retired").glob("*.json"))) == 1


def test_output_names_no_preset_that_was_not_given(cache, cli):
    for command in "run", "sweep":
        assert "the method's defaults" in cli(command, "--method", "ncm").out


def test_run_finds_a_dataset_in_a_cache_folder(make_cache):
    make_cache("first"), make_cache("second")
    Path("cache").rename("elsewhere")
    assert rapf.run(dataset="first", cache_dir="elsewhere", method="ncm").runs[0].cache.dataset == "first"
    with pytest.raises(rapf.RapfError, match="Both a cache and a dataset"):
        rapf.run(rapf.load_cache(), dataset="first")


def test_an_experiment_files_failure_names_its_values(cache, cli):
    datasets = f"datasets: {{D: {{cache: {cache}, scenarios: {{S: {{increment: 3}}}}}}}}"
    Path("e.yaml").write_text(datasets + "\nrows: {Ours: {method: rapf, set: {lr: [1e30, 0.01], epochs: 1}}}")
    assert "Ours lr=1e30 epochs=1 on D, S failed" in cli("sweep", "e.yaml").err


class OwnPresets(rapf.Learner):
    presets = {"wide": {}}  # noqa: RUF012

    def learn(self, task): ...

    def scores(self, x): ...


def test_a_parameter_or_a_preset_goes_to_the_methods_that_have_it():
    settings = grid_settings([None], {}, ["rapf", "ncm", OwnPresets], "paper,wide", {"alpha": "0.5"}, {})
    assert [(each.method.name, each.preset, each.varied) for each in settings] == [
        ("rapf", "paper", {"alpha": ["0.5"]}),
        ("ncm", None, {}),
        ("OwnPresets", "wide", {}),
    ]
