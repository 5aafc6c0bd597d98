"""The table across datasets and scenarios, and what must hold across a report's figures."""

import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from report_inputs import HOSTILE, SOURCE, plots, result, save
from rich.console import Console

import rapf
from rapf.experiment.result import Summary
from rapf.experiment.spec import Experiment, Outcome, Setting
from rapf.report.layout import Entry, Layout
from rapf.report.table import in_terminal

CARS = replace(SOURCE, path="/home/me/cars.h5", sha256="c" * 64, dataset="cars")


def over_orders(lasts, **changes):
    return [result(last, order=order, **changes) for order, last in enumerate(lasts)]


def last_column(table, column):
    return {row[0].text: (row[column].text, row[column].bold, row[column].marks) for row in table.cells}


def test_the_best_is_bold_ties_are_marked_and_only_shared_orders_count(cli):
    save(*over_orders([80, 82, 84]), *over_orders([82, 79, 82], method="gda"), *over_orders([60, 61, 65], method="ncm"))
    save(*over_orders([90, 90, 90], method="joint"))
    save(*over_orders([50, 99], cache=CARS), *over_orders([70], method="ncm", cache=CARS))
    (table,) = rapf.load_results().main_tables()
    assert table.spans == [[("", 1), ("cars", 2), ("pets", 2)], [("", 1), ("B0 Inc2", 2), ("B0 Inc2", 2)]]
    assert last_column(table, 4) == {
        "rapf": ("82.00 ± 2.00", True, ""),
        "gda": ("81.00 ± 1.73", False, "*"),
        "ncm": ("62.00 ± 2.65", False, ""),
        "joint": ("90.00 ± 0.00", False, ""),
    }
    on_cars = last_column(table, 2)
    assert [on_cars[name][:2] for name in ("rapf", "ncm", "gda")] == [
        ("50.00", False),
        ("70.00", True),
        ("\u2013", False),
    ]
    assert cli("report").out.startswith("Test accuracy (%)")


def test_validation_and_never_test_accuracy_chooses_a_methods_row():
    save(result(90, held_out=10, params={"alpha": 0.5}), result(40, held_out=20), result(cache=CARS))
    (table,) = rapf.load_results().main_tables()
    assert [cell.text for cell in table.cells[0]] == ["rapf", "70.00", "50.00", "65.00", "40.00"]


def test_latex_has_a_label_for_each_table_and_no_local_path():
    own = [{"method": "Mine", "method_source": f"/home/me/{name}.py:Mine", "method_code": name * 20} for name in "ab"]
    save(result(), *(result(cache=CARS, **changes) for changes in own))
    Path("runs/damaged.json").write_text("{")
    tex = rapf.load_results().save_report("a.tex").read_text()
    assert not re.search(r"/home|\.h5|\.py|\.json", tex)
    labels = re.findall(r"\\label\{(.*?)\}", tex)
    assert len(set(labels)) == tex.count(r"\caption{") >= 3


def test_users_names_stay_text_and_the_ablation_pairs_its_rows():
    rows = dict.fromkeys(HOSTILE[:2], "ncm")
    runs = over_orders([50, 60]), over_orders([49, 57], method="ncm")
    summaries = [Summary(tuple(own), tuple(save(*own))) for own in runs]
    outcomes = [
        Outcome(Setting(cache=None, method=None, table=table, row=name, column=(HOSTILE[0], HOSTILE[1])), summary)
        for table in ("main", "ablation")
        for name, summary in zip(rows, summaries, strict=True)
    ]
    captions = {table: (HOSTILE[2], f"tab:{table}") for table in ("main", "ablation")}
    layout = Layout(captions, [Entry(*each.setting.place) for each in outcomes])
    results = rapf.Results.of(Experiment(settings=[]), outcomes, 0, 4, layout)
    page = results.save_report("a.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert "\N{MINUS SIGN}2.00 ± 1.41" in page
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not installed")
    subprocess.run(["pdflatex", "-halt-on-error", results.save_report("a.tex")], check=True, capture_output=True)


def test_a_method_keeps_its_colour_whatever_stands_beside_it():
    mine = {"method": "Mine", "method_source": "a.py:Mine"}
    save(result(), result(method="ncm"), result(**mine), result(cache=CARS), result(cache=CARS, **mine))
    colours = []
    for (legend,) in (plot.figure.legends for plot in plots() if plot.kind in ("accuracy", "cost")):
        colours += zip(
            (t.get_text() for t in legend.texts), (h.get_color() for h in legend.legend_handles), strict=True
        )
    assert len(set(colours)) == len({colour for _, colour in colours}) == 3


@pytest.mark.parametrize(
    ("values", "scale"), [([1, 2, 4], "log"), ([0, 0.1, 1, 10], "log"), ([1, 5, 10], "linear"), ([-1, 1, 10], "linear")]
)
def test_values_that_go_by_factors_get_a_log_axis(values, scale):
    save(*(result(params={"alpha": value}) for value in values))
    axes = plots()[2].figure.axes[0]
    assert axes.get_xscale() == scale
    assert [float(label.get_text()) for label in axes.get_xticklabels()] == values


def test_one_setting_is_one_row_and_a_narrow_terminal_folds_no_figure():
    save(result(), result(40, params={"alpha": 0.5}), *(result(cache=CARS, label_noise=n / 10) for n in range(4)))
    tables = rapf.load_results().main_tables()
    assert [row[0].text for row in tables[0].cells] == ["rapf alpha=0.65", "rapf alpha=0.5"]
    assert in_terminal(tables, Console(width=60)).split().count("50.00") == 5
