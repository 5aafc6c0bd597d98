"""`rapf.Results`: frames, the best setting, reports, and what a notebook shows."""

import subprocess
import sys
from html import unescape
from pathlib import Path

import pytest
from report_inputs import HOSTILE, LABELS, hostile_runs, result, save

import rapf
from rapf.experiment.result import Summary, Validation
from rapf.experiment.spec import Experiment, Outcome, Setting


def sweep_of(*runs, failed=()):
    outcomes = [
        Outcome(Setting(cache=None, method=None), Summary((run,), (number,))) for number, run in enumerate(runs)
    ]
    return rapf.Results.of(Experiment(settings=[]), [*outcomes, *failed], trained=2, reused=1)


def test_frames_have_a_row_for_each_setting_run_or_task():
    save(result(40, held_out=30), result(60, held_out=50, seed=1), result(20, held_out=10, method="ncm"))
    results = rapf.load_results("runs")
    settings = results.to_frame()
    assert list(settings["method"]) == [summary.runs[0].method for summary in results.summaries] == ["ncm", "rapf"]
    assert list(settings)[:4] == ["method", "alpha", "epochs", "pairs"]
    columns = ["alpha", "runs", "avg", "last", "forgetting", "validation_last", "validation_rank"]
    assert settings[columns].to_numpy()[1].tolist() == [0.65, 2, 70, 50, 40, 40, 1]
    assert settings["last_std"][1] == pytest.approx(200**0.5)
    runs = results.to_frame("run")[["seed", "avg", "last", "validation_last"]]
    assert runs.to_numpy().tolist() == [[0, 55, 20, 10], [0, 65, 40, 30], [1, 75, 60, 50]]
    tasks = results.to_frame("task").query("seed == 1")
    columns = ["task", "classes", "accuracy", "validation_accuracy", "pairs", "task_pairs"]
    assert tasks[columns].to_numpy().tolist() == [[0, 2, 90, 80, "text", 0], [1, 4, 60, 50, "text", 0]]
    with pytest.raises(rapf.RapfError, match="Choose from: setting, run, task"):
        results.to_frame("runs")


def test_a_parameter_hides_no_figure_and_versions_are_not_one_method():
    save(*(result(40, params={"last": 7}, method_code=code) for code in "ab"))
    frame = rapf.load_results().to_frame("run")
    assert frame[["last", "param_last"]].to_numpy().tolist() == [[40, 7]] * 2
    assert frame["method"].nunique() == 2


def test_a_frame_without_pandas_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(rapf.RapfError, match="`pandas` extra"):
        sweep_of(result()).to_frame()


def test_best_is_chosen_by_validation_and_is_whole():
    early = Validation(0.1, [100, 100], [[100], [45, 45]])
    files = save(result(10, held_out=50), result(90, validation=early, params={"alpha": 2}), result(99))
    save(result(99, held_out=99, method="joint"))
    best = rapf.load_results("runs").best
    assert (best.files, best.runs[0].predictions) == ((files[0],), LABELS)
    assert rapf.load_results("runs", choose="avg").best.files == (files[1],)


def test_a_best_setting_of_older_code_is_said_to_be(caplog):
    sweep = sweep_of(result(held_out=60, method_code="a"), result(held_out=50, method_code="b"))
    assert sweep.best.runs[0].method_code == "a"
    assert "The best setting is rapf (older code 1)." in caplog.text


def test_a_sweep_its_results_and_their_report_break_a_tie_alike():
    stop = Outcome.stopped(None, "It diverged.")
    results = sweep_of(*(result(held_out=50, params={"alpha": alpha}) for alpha in (3, 1, 2)), failed=[stop])
    assert results.best is results.summaries[0]
    assert "winner by validation Last: rapf alpha=3 leads" in results.save_report("r.md").read_text("utf-8")
    assert (results.failed, results.pruned, results.trained, results.reused) == ([stop], [], 2, 1)
    assert "Settings failed: 1." in repr(results)


def test_there_is_no_best_without_validation_or_across_scenarios():
    assert sweep_of(result(40)).best.last.mean == 40
    with pytest.raises(rapf.RapfError, match="No rows were held out"):
        _ = sweep_of(result(), result(method="ncm")).best
    results = sweep_of(result(40, held_out=50), result(30, held_out=60, label_noise=0.1))
    with pytest.raises(rapf.RapfError, match="`winners`"):
        _ = results.best
    assert [summary.last.mean for summary in results.winners] == [40, 30]


@pytest.mark.parametrize("ending", ["md", "csv", "tex", "html"])
def test_a_saved_report_is_the_commands(cli, ending):
    save(result(40), result(60, method="ncm"))
    cli("report", "--out", f"command.{ending}")
    assert (
        rapf.load_results("runs").save_report(f"out/r.{ending}").read_bytes() == Path(f"command.{ending}").read_bytes()
    )


def test_an_unknown_format_is_refused():
    with pytest.raises(rapf.RapfError, match="names no format"):
        sweep_of(result()).save_report("r.pdf")


def test_a_notebook_shows_names_as_text():
    save(*hostile_runs(), result(62, method=HOSTILE[0]))
    results = rapf.load_results("runs")
    for html in results._repr_html_(), results.summaries[-1]._repr_html_():
        assert "<script" not in html
        assert all(text in unescape(html) for text in ("<table", HOSTILE[0], "62.00"))
    assert "62.00" in repr(results)
    assert "\x1b" not in repr(results)


def test_a_script_needs_no_main_guard_and_loads_neither_torch_nor_the_method():
    save(*(result(seed=n, method="Mine", method_source="ideas.py:Mine") for n in range(4)))
    Path("ideas.py").write_text("print('imported')")
    Path("script.py").write_text(
        "import multiprocessing, sys, rapf\n"
        "multiprocessing.set_start_method('spawn', force=True)\n"
        "results = rapf.load_results('runs')\n"
        "results.save_report('r.md')\n"
        "print(len(results.best.runs), 'torch' in sys.modules)\n"
    )
    assert subprocess.run([sys.executable, "script.py"], capture_output=True, text=True).stdout == "4 False\n"
