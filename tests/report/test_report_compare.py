"""`rapf compare`, and the ties and further measures of a report."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import pytest
from report_inputs import SOURCE, result, save, settings_tables
from scipy.stats import ttest_rel


def test_compare_gives_a_less_b(cli):
    for order, (a, b) in enumerate([(50, 48), (61, 55), (57, 58)]):
        save(result(a, order=order), result(b, order=order, method="ncm"))
    save(result(99, seed=1))
    found, expected = json.loads(cli("compare", "rapf", "ncm", "--json").out), ttest_rel([50, 61, 57], [48, 55, 58])
    assert (found["pairs"], found["last"]["p"]) == (3, pytest.approx(expected.pvalue))
    assert [found[name]["difference"] for name in ("last", "avg")] == pytest.approx([7 / 3, 7 / 6])
    assert found["last"]["interval"] == pytest.approx(list(expected.confidence_interval()))
    assert "too few orders to tell" in cli("compare", "rapf", "ncm").out


@pytest.mark.parametrize(("orders", "interval", "p"), [(1, None, None), (2, [0, 0], 1)])
def test_no_variance_gives_no_nan(cli, orders, interval, p):
    save(*(result(order=order, method=method) for order in range(orders) for method in ("rapf", "ncm")))
    found = json.loads(cli("compare", "rapf", "ncm", "--json").out)["last"]
    assert (found["interval"], found["p"], found["significant"]) == (interval, p, False)
    assert "not tested" in cli("compare", "rapf", "ncm").out


def test_compare_lists_the_choices(cli):
    for cache, last in (SOURCE, 60), (replace(SOURCE, sha256="b" * 64, dataset="dtd"), 70):
        save(result(last, cache=cache), result(method="ncm", cache=cache))
    assert "Choose from: 'ncm', 'rapf'." in cli("compare", "rapf", "gda").err
    assert "--table: 'dtd, B0 Inc2, cache bbbbbbbb', 'pets, B0" in cli("compare", "rapf", "ncm").err
    assert json.loads(cli("compare", "rapf", "ncm", "--table", "dtd", "--json").out)["last"]["difference"] == 20


def test_a_tie_is_marked_and_names_no_winner():
    save(*(result(held_out=held, params={"alpha": a}) for a, held in enumerate([70, 66, 50])))
    table = settings_tables()[0]
    assert [(row[3].bold, row[3].marks) for row in table.cells] == [(True, ""), (False, "*"), (False, "")]
    assert "rows are too few to tell it from rapf alpha=1. On 200 validation rows" in table.notes[0]
    assert "margin of error is 6.4 points" in table.notes[0]


@pytest.mark.parametrize("correct", [[[25], [25, 25]], [[95], [95, 0]]])
def test_low_forgetting_is_not_bold_where_nothing_was_learned(correct):
    save(result(70), result(method="ncm", correct=correct))
    assert [(row[4].text, row[4].bold) for row in settings_tables()[0].cells] == [
        ("0.00", False),
        ("20.00", True),
    ]


def test_methods_are_compared_on_shared_orders():
    save(result(40), result(90, order=1), result(50, method="ncm"))
    rows = settings_tables()[1].cells
    assert [(row[0].text, row[3].text, row[3].bold) for row in rows] == [
        ("ncm", "50.00", True),
        ("rapf", "40.00", False),
    ]


def test_the_further_measures_are_reported(cli):
    save(result(correct=[[90], [60, 80]], protocol={"shots": 5}, state_bytes=1234567), result(method="ncm", order=1))
    for ending in "csv", "md", "tex":
        assert cli("report", "--out", f"r.{ending}").code == 0
    rows = {row["method"]: row for row in csv.DictReader(Path("r.csv").read_text("utf-8").splitlines())}
    names = "shots", "state_bytes", "backward_transfer_mean", "base_accuracy_mean", "new_accuracy_mean"
    assert [rows["rapf"][name] for name in names] == ["5", "1234567", "-30.0", "60.0", "80.0"]
    assert rows["ncm"]["state_bytes"] == ""
    assert "| rapf | -30.00 | 60.00 | 80.00 | 68.57 |" in Path("r.md").read_text("utf-8")
    assert "| n/a | 1.23 | 1.50 |" in Path("r.md").read_text("utf-8")
    assert "2 & 60.0 & 80.0" in Path("r.tex").read_text("utf-8")


def test_a_sweep_says_when_its_best_is_tied(cli, make_cache):
    make_cache()
    words = "sweep", "--method", "ncm,gda"  # both get every row right
    (best,) = json.loads(cli(*words, "--json").out)["best"]
    assert best["tied_with"] == [1 - best["row"]]
    marked, unmarked = (" ".join(cli(*words, *flags).out.split()) for flags in ([], ["--no-marks"]))
    assert "2* " in marked
    assert "too few to tell it from 1 other setting, marked *." in marked
    assert "too few to tell it from 1 other setting." in unmarked
    assert "*" not in unmarked
