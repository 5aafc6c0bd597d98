"""A benchmark passes only if it measured something, and kept to its limits."""

import importlib
import json
from pathlib import Path

import numpy as np
import pytest

import rapf

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
CACHE = Path(__file__).parent / "release/stored/first.h5"


@pytest.fixture
def script(monkeypatch):
    """Import a benchmark, with these words on its command line."""
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setattr("logging.Logger.setLevel", lambda *_: None)

    def load(name, *words):
        monkeypatch.setattr("sys.argv", [name, *map(str, words)])
        return importlib.import_module(name)

    return load


def status(benchmark):
    with pytest.raises(SystemExit) as stop:
        benchmark.main()
    return stop.value.code


@pytest.mark.parametrize(
    "name",
    [
        "ablation",
        "accuracy",
        "auto",
        "corrections",
        "methods",
        "small_classes",
        "speed",
        "sweep",
        "threshold",
    ],
)
def test_a_benchmark_without_its_sets_fails_and_names_the_remedy(script, name):
    assert "--cache NAME=FILE" in status(script(name, "--shared=absent"))


def test_features_of_ones_own_need_no_shared_folder_and_meet_no_recorded_figure(script, capsys):
    assert not status(script("methods", "--shared=absent", f"--cache=mine={CACHE}", "--methods", "ncm"))
    assert f"/ {rapf.run(CACHE, method='ncm', save=False).last.mean:.1f} " in capsys.readouterr().out
    sets = script("sets")
    own = sets.own_set(f"dtd={CACHE}")
    assert (own.scenario, own.recorded) == (sets.SETS["dtd"].scenario, sets.Recorded())


def test_the_papers_table_needs_its_features_and_holds_rapf_and_proof_to_their_figures(script):
    paper = script("paper", "--shared=absent")
    assert "Nothing was measured" in status(paper)
    for name, gaps, missed in [
        ("RAPF", (3, -0.4), False),
        ("RAPF", (-0.6, 0), True),
        ("PROOF", (-1.9, 1.9), False),
        ("PROOF", (0, 2.1), True),
    ]:
        published, ours = (paper.Entry("cifar100", 0, 10, name, 80 + avg, 70 + last) for avg, last in ((0, 0), gaps))
        assert paper.is_missed(published, ours) == missed


def test_a_table_with_no_figure_fails(script):
    rows, labels = np.eye(4), np.arange(4)
    np.savez("bare.npz", train_x=rows, train_y=labels, test_x=-rows, test_y=labels)
    assert "Nothing was measured" in status(script("methods", "--cache=bare=bare.npz", "--methods", "zero-shot"))


def test_the_floor_counts_each_steps_real_and_replayed_rows(script, monkeypatch, capsys):
    floor = script("floor", rapf.run(CACHE, increment=2, epochs=3, batch_size=8, replay=40).files[0])
    monkeypatch.setattr(floor, "seconds_a_step", lambda rows, image_width, text_width: rows)
    floor.main()
    assert json.loads(capsys.readouterr().out) == 3 * (32 + 72 + 72)


@pytest.mark.parametrize(
    ("learning", "whole", "last", "passes"),
    [(10.9, 21, 70.4, True), (11.1, 21, 70, False), (10, 23, 70, False), (10, 20, 69.4, False), (10, 20, 70.6, False)],
)
def test_stock_rapf_must_keep_the_releases_time_and_accuracy(script, learning, whole, last, passes):
    release = script("release")
    ours, theirs = (
        release.Outcome(learning, whole, np.array([[80, last]])),
        release.Outcome(10, 20, np.array([[80, 70]])),
    )
    assert release.judge(release.CASES["stock"], [ours], [theirs])[1] == passes
