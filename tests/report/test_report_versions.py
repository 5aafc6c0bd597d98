"""Users' methods in a report, and versions of one method kept apart."""

import csv
import os
from dataclasses import replace
from html import unescape
from pathlib import Path

import pytest
from report_inputs import HOSTILE, SOURCE, hinge_twins, plots, result, save, settings_tables

import rapf
from rapf.report.compare import class_tables, compared_rows
from rapf.report.formats import escape_latex

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def mine(last=50, code="a", **changes):
    return result(last, **{"method": "Mine", "method_source": "ideas.py:Mine", "method_code": code * 64} | changes)


def save_in_turn(*results):
    for second, path in enumerate(save(*results), start=1):
        os.utime(path, (second, second))


def compared_lasts(*names):
    return [row.first.last for row in compared_rows(rapf.load_results().comparing(names).groups[0])]


def lasts():
    return [(row[0].text, row[3].text) for table in settings_tables() for row in table.cells]


def test_each_version_of_the_code_is_a_row_and_the_newest_is_first():
    save_in_turn(mine(10, "c"), mine(20, "a", order=0), mine(30, "b"))
    assert lasts() == [
        ("Mine (newest code)", "30.00"),
        ("Mine (older code 1)", "10.00"),
        ("Mine (older code 2)", "20.00"),
    ]
    assert f"Mine (older code 1) is ideas.py:Mine, with the code {'c' * 12}." in settings_tables()[0].notes
    assert compared_lasts("Mine (older code 2)", "Mine (newest code)") == [20, 30]


def test_every_format_and_figure_tells_versions_apart(cli):
    save_in_turn(*(mine(code=code, params={"keep": keep}) for code in "ab" for keep in (1, 2)))
    labels = [f"Mine ({age}) keep={keep}" for age in ("newest code", "older code 1") for keep in (1, 2)]
    assert all(label in cli("report").out for label in labels)
    for out in "r.md", "r.tex", "r.html", "r.csv":
        cli("report", "--out", out)
        assert all(label in Path(out).read_text("utf-8") for label in labels)
    with Path("r.csv").open(newline="", encoding="utf-8") as file:
        assert [(row["method"], row["method_code"][0]) for row in csv.DictReader(file)] == [("Mine", c) for c in "bbaa"]
    figures = {plot.name: plot.figure for plot in plots()}
    assert [text.get_text() for text in figures["accuracy"].legends[0].get_texts()] == labels
    assert {"sensitivity-Mine (newest code)", "sensitivity-Mine (older code 1)"} <= set(figures)


def test_unrecorded_and_unidentified_code_is_averaged_with_no_other():
    codes = None, "unidentified-1", "unidentified-2", "a" * 64
    save_in_turn(*(result(10 * n, method_code=code, seed=n) for n, code in enumerate(codes)))
    assert [last for _, last in lasts()] == ["30.00", "0.00", "10.00", "20.00"]
    notes = settings_tables()[0].notes
    assert "rapf (older code 1) is built in, with code that was not recorded." in notes
    assert "rapf (older code 2) is built in, with code that could not be identified." in notes


def test_a_version_has_one_name_in_every_table():
    save_in_turn(mine(10, "a"), mine(20, "b", label_noise=0.1))
    assert lasts() == [("Mine (older code 1)", "10.00"), ("Mine (newest code)", "20.00")]


def test_classes_of_one_name_are_told_by_their_files_and_a_moved_file_is_the_same_method():
    save_in_turn(mine(10), mine(30, seed=1, method_source="a.py:Mine"), mine(50, "b", method_source="b.py:Mine"))
    assert lasts() == [("a.py:Mine", "20.00 ± 14.14"), ("b.py:Mine", "50.00")]


def test_the_hinge_is_not_compared_across_versions():
    without, with_hinge = hinge_twins()
    save(without, replace(with_hinge, method_code="a" * 64))
    assert "hinge" not in class_tables(rapf.load_results().groups[0])


def test_compare_takes_a_method_version():
    save(result(10), result(20, method_version=2))
    assert compared_lasts("method_version=2", "rapf method_version=1") == [20, 10]


def test_a_users_class_named_as_the_reference_is_ranked(cli):
    save(mine(method="joint", held_out=90), result(held_out=10))
    assert "Winner by validation Last: joint." in cli("report").out


def test_any_name_and_any_parameters_are_drawn(cli):
    names = "_Mine", "_mine", "猫" + HOSTILE[0] + HOSTILE[1]
    for name in names:
        for hidden in [64], [64, 32]:
            save(*(mine(method=name, params={"hidden": hidden, "clip": c, "x": {"a": 1}}) for c in (None, 1.5)))
    assert cli("report", "--out", "r.html").code == cli("report", "--out", "r.tex").code == 0
    page = Path("r.html").read_text("utf-8")
    assert "<script" not in page
    assert f"{names[2]} clip=None hidden=[64, 32]" in unescape(page)
    assert escape_latex(f"{names[2]} clip=None hidden=[64, 32]") in Path("r.tex").read_text("ascii")


def test_figures_of_methods_with_like_names_have_files_of_their_own(cli):
    names = "_Mine", "_mine", "猫", "犬"
    save(*(mine(method=name, params={"keep": keep}) for name in names for keep in (1, 2)))
    cli("report", "--figures", "figures")
    assert len(list(Path("figures").glob("*sensitivity*.png"))) == 4
    assert len(plots()[0].figure.legends[0].get_texts()) == 8


def test_features_in_memory_are_not_shown_as_a_files(cli):
    save(result(cache=replace(SOURCE, in_memory=True)))
    cli("report", "--out", "r.html")
    for text in cli("report").out, Path("r.html").read_text("utf-8"):
        assert "features in memory" in text
        assert SOURCE.path not in text
